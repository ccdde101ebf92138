"""An audit's settings and results, and the folder that stores them. Its reports are derived."""

from dataclasses import asdict, dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field

from minrank.errors import MinrankError, first_line
from minrank.limits import Count, NonNegative
from minrank.pretrained.files import (
    PretrainedFolder,
    PretrainedRecord,
    PretrainedSettings,
    Row,
    TensorsByName,
    write_tensors,
)
from minrank.store.files import (
    Checksum,
    DamagedFile,
    blaming,
    checksum_of,
    csv_text,
    read_as,
    read_json,
    read_tensors,
    require_unchanged,
    write_json,
)

HeadSharing = Literal["group", "head"]
AuditMethod = Literal["none", "plain", "whitened", "allotted"]

REALISED_TOKENS = 512
"""A causal model's realised matrices cover at most this much of a window: their cost is cubic."""


@dataclass(frozen=True, kw_only=True)
class AuditSettings(PretrainedSettings):
    """`audit_model` explains each."""

    ranks: list[Count] | Count | None = None
    loss_budget: NonNegative | None = None
    share: HeadSharing | None = None


@dataclass(frozen=True, kw_only=True)
class TextFindings:
    """What was measured on one text."""

    tokens: dict[str, int]
    """How many are in the training (`fit`), validation (`choose`) and `test` splits."""
    check: dict[str, float]
    """How far the full-rank path was from the model's own output."""
    heads: Annotated[list[Row], Field(min_length=1)]
    truncation: Annotated[list[Row], Field(min_length=1)]
    budget: Row | None

    def __post_init__(self) -> None:
        has_original = any(row.get("method") == "none" for row in self.truncation)
        if not has_original or "loss_difference" not in self.check:
            raise ValueError("the findings lack the original's loss, or its check")


@dataclass(frozen=True, kw_only=True)
class AuditedText(TextFindings):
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
class Audit(PretrainedRecord):
    texts: list[AuditedText]
    pending: list[str]
    """The names of the texts that have no result yet."""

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


class AuditFolder(PretrainedFolder):
    """audit.json lists the texts. A text is pending until its findings are written, last."""

    kind, contents = "audit", ("heads.csv", "truncation.csv", "audit.json")

    def __init__(self, path: Path, follow_links: bool = True) -> None:
        super().__init__(path, follow_links)
        self.plan = self.path / "audit.json"
        self.heads = self.path / "heads.csv"
        self.truncation = self.path / "truncation.csv"

    @classmethod
    def open(cls, out: Path, follow_links: bool = True) -> Self:
        folder = super().open(out, follow_links)
        if (folder.path / "texts").is_dir():
            folder.refuse_links(folder.path / "texts")
        return folder

    def tables(self, audit: Audit) -> dict[Path, str]:
        return {
            self.heads: csv_text(audit.heads, first=("layer", "head", "text")),
            self.truncation: csv_text(audit.truncation, first=("method", "rank", "loss", "text")),
        }

    def findings(self, text_id: str) -> Path:
        return self.path / "texts" / f"{text_id}.json"

    def projections(self, text_id: str) -> Path:
        return self.path / "texts" / f"{text_id}.safetensors"

    def write_text(self, text_id: str, findings: TextFindings, tensors: TensorsByName) -> None:
        write_tensors(self.projections(text_id), tensors)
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
        return vars(read_as(TextFindings, self.findings(text_id)))

    def read_projections(self, text_id: str) -> TensorsByName:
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
