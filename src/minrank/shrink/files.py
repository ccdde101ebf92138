"""A shrink's settings and results, and the folder that stores them. Its reports are derived."""

import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Seed, Whole
from minrank.pretrained.files import (
    Dtype,
    PretrainedFolder,
    PretrainedRecord,
    PretrainedSettings,
    Row,
)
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
OutputKind = Literal["auto", "logits", "features"]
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
class ModuleSettings:
    """Those of a shrink with `data`. `shrink_model` explains each."""

    rank: Count | None = None
    tolerance: Positive | None = None
    output: OutputKind = "auto"
    curve: list[Count] | Count | None = None
    train_examples: Count | None = 512
    test_examples: Count | None = 4096
    context: Annotated[int, Field(ge=8, le=10**6)] | None = None
    device: str = "auto"
    dtype: Dtype = "float32"
    seed: Seed = 0

    def __post_init__(self) -> None:
        if (self.rank is None) == (self.tolerance is None):
            raise MinrankError(
                "Give exactly one of rank=, the size of every head, and tolerance=, how much of "
                "the metric may be lost. For example: rank=16"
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
        """The shrunk model: for `minrank.load_pretrained`, or with `data`, as `model.pt2`."""
        return self.out / "model"

    @property
    def missed_budget(self) -> bool:
        return self.findings is not None and self.findings.confirmed is False

    def __repr__(self) -> str:
        cache = self.findings and round(self.findings.cache, 4)
        return f"Shrink(checkpoint={self.model['checkpoint']!r}, cache={cache}, out='{self.out}')"


@dataclass(frozen=True, kw_only=True)
class ModuleFindings:
    head_size: float
    """The mean over the layers."""
    confirmed: bool | None
    """Whether the test set's upper limit is within the tolerance. None without a tolerance."""
    losses: list[Row]
    """The saved model against the original, on the test set and then on any validation set."""
    curve: list[Row]
    """Each method at each head size, on some of the test set."""
    sizes: list[Row]
    """Each layer's name and head size."""
    left_alone: list[Row]
    """Attention that was seen and not truncated, with the reason."""
    speed: list[Row]
    before: Row
    """The original's weights."""
    after: Row
    search: list[Row]
    """The mean sizes that were tried for a tolerance, on the validation set."""
    examples: dict[str, int]
    check: dict[str, float]
    """How far the output moved when every head was rotated, and folded at full size."""
    call: str
    """The arguments that the saved model takes."""
    files: dict[str, Row]


@dataclass(frozen=True, kw_only=True, repr=False)
class ModuleShrink(Shrink):
    """The shrink of any module. Its `folder` holds `model.pt2` and `truncation.safetensors`."""

    findings: ModuleFindings | None  # type: ignore[assignment]

    def __repr__(self) -> str:
        size = self.findings and round(self.findings.head_size, 2)
        return (
            f"Shrink(checkpoint={self.model['checkpoint']!r}, head_size={size}, out='{self.out}')"
        )


class ShrinkFolder(PretrainedFolder):
    kind, contents = "shrink", ("model", "fit", "shrink.json", *(f"{name}.csv" for name in TABLES))

    def __init__(self, path: Path, follow_links: bool = True) -> None:
        super().__init__(path, follow_links)
        self.record = self.path / "shrink.json"
        self.model = self.path / "model"
        self.draft = self.path / ".model.new"
        self.fits = self.path / "fit"

    def read_shrink(self) -> Shrink:
        stored = read_json(self.record)
        has_rank = isinstance(stored.get("settings"), dict) and "rank" in stored["settings"]
        return parsed(
            ModuleShrink if has_rank else Shrink, self.record, stored | {"out": self.path}
        )

    def write_shrink(self, shrink: Shrink) -> None:
        write_json(
            self.record, {k: v for k, v in asdict(shrink).items() if k != "out"}, sealed=True
        )

    def tables(self, shrink: Shrink) -> dict[Path, str]:
        found, paths = shrink.findings, {name: self.path / f"{name}.csv" for name in TABLES}
        if isinstance(shrink, ModuleShrink) and not paths["bits"].exists():
            del paths["bits"]
        return {path: csv_text(getattr(found, name, [])) for name, path in paths.items()}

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
                    size_only = not self.follow_links and path.suffix in (".safetensors", ".pt2")
                    require_unchanged(path, Checksum(**written), size_only=size_only)
        except DamagedFile as error:
            return error
        return None


def wrong_key(key: str, has_data: bool) -> MinrankError:
    """Refuse a key of the other kind of shrink."""
    cache = "shrinking a causal language model's cache takes text= with cache= or loss_budget="
    heads = "narrowing the heads of any model takes data= with rank= or tolerance="
    given, own, other = ("with", cache, heads) if has_data else ("without", heads, cache)
    return MinrankError(f"{key} does nothing {given} data: {own}, and {other}.")


def checksums(folder: Path) -> dict[str, Row]:
    return {
        path.name: asdict(checksum_of(path)) for path in sorted(folder.iterdir()) if path.is_file()
    }
