"""A shrink's settings and results, and the folder that stores them. Its reports are derived."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Whole
from minrank.pretrained.files import PretrainedFolder, PretrainedRecord, PretrainedSettings, Row
from minrank.store.files import (
    Checksum,
    DamagedFile,
    blaming,
    checksum_of,
    csv_text,
    parsed,
    read_json,
    remove_half_written,
    require_unchanged,
    write_json,
)
from minrank.store.owned import OwnedFiles

Kept = Annotated[float, Field(gt=0, le=1)]
"""A fraction of the whole key-value cache."""
CacheSharing = Literal["layer", "head"]
CacheParts = Literal["both", "keys"]
CurveMethod = Literal["saved", "fitted", "plain_keys", "plain_both", "audit"]
"""The saved model; its method at other fractions, not refined or distilled; and three baselines."""

TABLES = ("losses", "bits", "curve", "sizes", "speed")
BLOCK = 32
"""In a cache of 8 or 4 bits, so many numbers share a scale."""


@dataclass(frozen=True, kw_only=True)
class ShrinkSettings(PretrainedSettings):
    """`shrink_model` explains each."""

    cache: Kept | None = None
    loss_budget: Positive | None = None
    share: CacheSharing = "layer"
    parts: CacheParts = "both"
    distill_steps: Whole = 0
    distill_lr: Positive = 0.003
    curve: list[Kept] | Kept | None = None
    tokens: Count | None = 16384

    def __post_init__(self) -> None:
        if (self.cache is None) == (self.loss_budget is None):
            raise MinrankError(
                "Give exactly one of cache=, the fraction of the cache to keep, and loss_budget=, "
                "the nats that may be added. For example: cache=0.5"
            )
        if self.distill_lr != ShrinkSettings.distill_lr and not self.distill_steps:
            raise MinrankError(
                "distill_lr does nothing without distill_steps. Add those, or remove it."
            )


@dataclass(frozen=True, kw_only=True)
class ShrinkFindings:
    cache: float
    """The fraction of the key-value cache that the saved model keeps, as measured."""
    confirmed: bool | None
    """Whether every row of `losses` is within the loss budget. None without a budget."""
    losses: list[Row]
    """The saved model against the original, for each test text and context."""
    bits: list[Row] = field(default_factory=list)
    """The original and the saved model with caches of 16, 8 and 4 bits, on the test set."""
    curve: list[Row]
    """Each method at each fraction of the cache, on some of the test set."""
    sizes: list[Row]
    """What each layer, or each head, keeps."""
    speed: list[Row]
    before: Row
    """The original's cache bytes and weights."""
    after: Row
    search: list[Row]
    """The fractions that were tried for a loss budget, on the validation set."""
    distillation: Row | None
    tokens: dict[str, int]
    check: dict[str, float]
    """How far the model moved when it was rebuilt with its whole cache."""
    files: dict[str, Row]
    """The checksum of each file of the saved model."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Shrink(PretrainedRecord):
    id: str
    """A hash of the model, the tokens and the settings."""
    texts: list[Row]
    notes: list[str]
    findings: ShrinkFindings | None
    """None until the shrunk model is saved and measured."""

    @property
    def folder(self) -> Path:
        """The shrunk model, for `minrank.load_pretrained`."""
        return self.out / "model"

    @property
    def missed_budget(self) -> bool:
        return self.findings is not None and self.findings.confirmed is False

    def __repr__(self) -> str:
        cache = self.findings and round(self.findings.cache, 4)
        return f"Shrink(checkpoint={self.model['checkpoint']!r}, cache={cache}, out='{self.out}')"


class ShrinkFolder(PretrainedFolder):
    kind, contents = "shrink", ("model", "fit", "shrink.json", *(f"{name}.csv" for name in TABLES))

    def __init__(self, path: Path, follow_links: bool = True) -> None:
        super().__init__(path, follow_links)
        self.record = self.path / "shrink.json"
        self.model = self.path / "model"
        self.draft = self.path / ".model.new"
        self.fits = self.path / "fit"

    def read_shrink(self) -> Shrink:
        return parsed(Shrink, self.record, read_json(self.record) | {"out": self.path})

    def write_shrink(self, shrink: Shrink) -> None:
        write_json(
            self.record, {k: v for k, v in asdict(shrink).items() if k != "out"}, sealed=True
        )

    def tables(self, shrink: Shrink) -> dict[Path, str]:
        found = shrink.findings
        return {self.path / f"{name}.csv": csv_text(getattr(found, name, [])) for name in TABLES}

    def require_ours(self, earlier: Shrink | None) -> None:
        """Refuse a folder in which another shrink would replace the user's work on its model."""
        owned = OwnedFiles(self.path)
        if (
            earlier
            and earlier.findings
            and not all(owned.knows(self.model / name) for name in earlier.findings.files)
        ):
            # An earlier release kept no record but these checksums.
            files = {self.model / name: own for name, own in earlier.findings.files.items()}
            owned.claim_files(
                path
                for path, own in files.items()
                if path.is_file() and asdict(checksum_of(path)) == own
            )
        owned.require_folder(self.model)

    def clear_leftovers(self) -> None:
        """Remove what a killed command was writing. Only the holder of the lock may."""
        shutil.rmtree(self.draft, ignore_errors=True)
        for fit in self.fits.glob("*/"):
            remove_half_written(fit)

    def model_damage(self, findings: ShrinkFindings) -> DamagedFile | None:
        """Browsing reads no weights, so it notices only a file that is gone or of another size."""
        self.refuse_links(self.model)
        try:
            with blaming(self.record):
                for name, written in findings.files.items():
                    path = self.model / Path(name).name
                    size_only = not self.follow_links and path.suffix == ".safetensors"
                    require_unchanged(path, Checksum(**written), size_only=size_only)
        except DamagedFile as error:
            return error
        return None


def checksums(folder: Path) -> dict[str, Row]:
    return {
        path.name: asdict(checksum_of(path)) for path in sorted(folder.iterdir()) if path.is_file()
    }
