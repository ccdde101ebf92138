"""The stored form of an audit. Its tables and its page are derived from these files."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from minrank.errors import MinrankError, first_line
from minrank.limits import Count, NonNegative, Seed
from minrank.store.files import (
    FORMAT,
    Checksum,
    DamagedFile,
    blaming,
    checksum_of,
    csv_text,
    read_as,
    read_json,
    read_tensors,
    require_unchanged,
    write_atomic,
    write_json,
)
from minrank.store.out import OutFolder
from minrank.store.owned import OwnedFiles

Context = Annotated[int, Field(ge=8, le=10**6)]
Sharing = Literal["group", "head"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """A null follows from the model, except that null `tokens` means all of the text."""

    ranks: list[Count] | Count | None = None
    loss_budget: NonNegative | None = None
    share: Sharing | None = None
    context: Context | None = None
    tokens: Count | None = 8192
    device: str = "auto"
    dtype: Precision = "float32"
    seed: Seed = 0


if TYPE_CHECKING:
    from torch import Tensor

CutMethod = Literal["none", "plain", "whitened", "allotted"]
Row = dict[str, Any]

REALISED_TOKENS = 512
"""A causal model's realised matrices cover at most this much of a window: their cost is cubic."""


@dataclass(frozen=True, kw_only=True)
class Findings:
    """What was measured on one text."""

    tokens: dict[str, int]
    """How many were used to fit, to choose and to test."""
    check: dict[str, float]
    """How far the full-rank path was from the model's own output."""
    heads: list[Row]
    truncation: list[Row]
    budget: Row | None


@dataclass(frozen=True, kw_only=True)
class AuditedText(Findings):
    id: str
    """A hash of the model, the tokens and the settings. It names the text's files."""
    name: str
    path: str
    encoding: str
    characters: int
    whole: bool
    """Whether all of the text was used, and not a sample."""
    notes: list[str]
    field: str | None = None
    """The field that was read, if the file holds JSON records."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Audit:
    out: Path
    model: Row
    settings: Row
    texts: list[AuditedText]
    pending: list[str]
    """The names of the texts that have no result yet."""
    versions: dict[str, str]
    commit: str | None

    @property
    def complete(self) -> bool:
        return not self.pending

    @property
    def heads(self) -> list[Row]:
        """The rows of heads.csv, ready for `pandas.DataFrame`."""
        return [row | {"text": text.name} for text in self.texts for row in text.heads]

    @property
    def truncation(self) -> list[Row]:
        """The rows of truncation.csv."""
        return [row | {"text": text.name} for text in self.texts for row in text.truncation]

    def text(self, name: str | PathLike[str] | None = None) -> AuditedText:
        """Return the findings on one file, which need not be named if it is the only one."""
        if name is None and len(self.texts) == 1 and self.complete:
            return self.texts[0]
        for text in self.texts:
            if name and (fspath(name) == text.name or Path(name).absolute() == Path(text.path)):
                return text
        if not self.texts:
            raise MinrankError(f"The audit in {self.out} has not finished. Run it again.")
        names = ", ".join(text.name for text in self.texts)
        raise MinrankError(f"Give text=... as one of the audited files: {names}.")

    def __repr__(self) -> str:
        names = [text.name for text in self.texts]
        return f"Audit(checkpoint={self.model['checkpoint']!r}, texts={names}, out='{self.out}')"


class AuditFolder(OutFolder):
    """audit.json lists the texts. A text is pending until its findings are written, last."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.plan = self.path / "audit.json"
        self.heads = self.path / "heads.csv"
        self.truncation = self.path / "truncation.csv"

    @classmethod
    def open(cls, out: Path, follow_links: bool = True) -> "AuditFolder":
        folder = OutFolder.open(out, follow_links)
        if (kind := folder.read_manifest()["kind"]) != "audit":
            raise MinrankError(f"{out} holds a {kind}. Give the out of `minrank audit`.")
        if (folder.path / "texts").is_dir():
            folder.refuse_links(folder.path / "texts")
        return cls(out)

    def tables(self, audit: Audit) -> dict[Path, str]:
        return {
            self.heads: csv_text(audit.heads, first=("layer", "head", "text")),
            self.truncation: csv_text(audit.truncation, first=("method", "rank", "loss", "text")),
        }

    def require_ours(self) -> None:
        """Refuse a folder in which another audit would replace the user's work."""
        owned = OwnedFiles(self.path)
        with suppress(DamagedFile), blaming(self.path):
            owned.claim(self.tables(self.read_audit()))
        owned.require([self.heads, self.truncation])

    def findings(self, text_id: str) -> Path:
        return self.path / "texts" / f"{text_id}.json"

    def projections(self, text_id: str) -> Path:
        return self.path / "texts" / f"{text_id}.safetensors"

    def write_text(self, text_id: str, findings: Findings, tensors: "dict[str, Tensor]") -> None:
        from safetensors.torch import save

        write_atomic(self.projections(text_id), save(tensors, {"format": str(FORMAT)}))
        written = {"projections": asdict(checksum_of(self.projections(text_id)))}
        write_json(self.findings(text_id), asdict(findings) | written, sealed=True)

    def check_projections(self, text_id: str) -> None:
        """Where the findings hold no checksum, only a missing file shows."""
        path = self.projections(text_id)
        if written := read_json(self.findings(text_id)).get("projections"):
            with blaming(self.findings(text_id)):
                require_unchanged(path, Checksum(**written))
        elif not path.is_file():
            raise DamagedFile(path, "it is missing")

    def read_findings(self, text_id: str) -> Row:
        return vars(read_as(Findings, self.findings(text_id)))

    def read_projections(self, text_id: str) -> "dict[str, Tensor]":
        self.check_projections(text_id)
        return read_tensors(self.projections(text_id), "pt")[0]

    def read_audit(self) -> Audit:
        plan = read_json(self.plan)
        try:
            done = [text for text in plan["texts"] if self.findings(text["id"]).exists()]
            return Audit(
                out=self.path,
                texts=[AuditedText(**text, **self.read_findings(text["id"])) for text in done],
                pending=[text["name"] for text in plan["texts"] if text not in done],
                **{key: plan[key] for key in ("model", "settings", "versions", "commit")},
            )
        except (KeyError, TypeError) as error:
            raise DamagedFile(self.plan, first_line(error)) from error
