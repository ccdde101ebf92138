"""What a verdict can say. A `size` is a value of the key that the verdict is about, such as rank."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal


@dataclass(frozen=True, kw_only=True)
class Statement:
    basis: ClassVar[Literal["trained", "proved", "constructed", "predicted"]] = "trained"
    """How it is known."""


@dataclass(frozen=True, kw_only=True)
class NoSoundRun(Statement):
    """Every run failed or diverged."""


@dataclass(frozen=True, kw_only=True)
class NothingToCompare(Statement):
    """There is no target, and only one size."""

    size: int


@dataclass(frozen=True, kw_only=True)
class Explained:
    """The share of Y's variance, or else of a constant guess's loss, that the best run removes."""

    share: float
    of_variance: bool


@dataclass(frozen=True, kw_only=True)
class NothingLearned(Statement):
    explained: Explained
    by_chance: bool = False
    """Whether the share would do, but the test sequences are too few to tell it from none."""


@dataclass(frozen=True, kw_only=True)
class Unsolved(Statement):
    best: float
    best_size: int
    target: float
    largest_size: int
    levelled_off: bool


@dataclass(frozen=True, kw_only=True)
class Relative:
    """How the reference, or else the best run, set the target."""

    value: float
    """Its own loss."""
    tolerance: float
    of_variance: bool
    is_largest: bool
    """Whether the size that came within the tolerance is the largest tried."""
    explained: Explained | None


@dataclass(frozen=True, kw_only=True)
class Solved(Statement):
    size: int
    solved: int
    runs: int
    short_size: int | None
    untested: list[int]
    broken: list[int]
    """The untested sizes that had runs, all of which failed or diverged."""
    any_steps: bool
    relative: Relative | None


@dataclass(frozen=True, kw_only=True)
class FellShort:
    """What a search spent on a size that did not solve the task."""

    size: int
    runs: int
    learning_rates: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class SearchUnfinished(Statement):
    reason: str


@dataclass(frozen=True, kw_only=True)
class SearchUnsolved(Statement):
    short: FellShort
    ending: Literal["stopped", "full", "largest searched"]


@dataclass(frozen=True, kw_only=True)
class SearchSolved(Statement):
    size: int
    solved: int
    runs: int
    short: FellShort | None
    untested: int
    relative: Relative | None
    largest_size: int


@dataclass(frozen=True, kw_only=True)
class Plausible(Statement):
    """The answer from intervals: the smallest size that is enough lies from `low` to `enough`."""

    low: int
    enough: int | None
    short: int | None
    undecided: list[int]
    effort: FellShort | None = None


@dataclass(frozen=True, kw_only=True)
class Reference(Statement):
    """The size that set the target, where the task has none."""

    size: int
    seeds: int
    sequences: int
    groups: int
    relative: Relative


@dataclass(frozen=True, kw_only=True)
class Confirmed(Statement):
    """The chosen model, on data that chose nothing."""

    size: int
    value: float
    limit: float
    target: float
    sequences: int
    groups: int


@dataclass(frozen=True, kw_only=True)
class Narrowing(Statement):
    """About how many seeds and test sequences would decide a size. With neither, no number in reach."""

    size: int
    seeds: int | None
    sequences: int | None


@dataclass(frozen=True, kw_only=True)
class OneSeed(Statement):
    """An interval covers the test sequences, but not the seeds."""


@dataclass(frozen=True, kw_only=True)
class Overfits(Statement):
    size: int
    runs: int
    best_step: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class OrderBlind(Statement):
    """The model gives the same answers whatever the order of the positions."""


@dataclass(frozen=True, kw_only=True)
class WithoutAttention(Statement):
    """The reference with attention switched off, and how it compares."""

    value: float
    lower: float | None
    upper: float | None
    outcome: Literal["as well", "worse", "undecided", "too weak"]
    """It is "too weak" if the better of the two is no competent model."""


@dataclass(frozen=True, kw_only=True)
class Outdone(Statement):
    """A baseline does so much better than the reference that no size is called."""

    baseline: Literal["linear", "no_attention"]
    size: int


@dataclass(frozen=True, kw_only=True)
class Baselines(Statement):
    """Test losses, in the data's units."""

    reference: float
    losses: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class TooFewGroups(Statement):
    """The test sequences are too few, or too dependent, for an interval. None were stored if 0."""

    groups: int
    sequences: int


@dataclass(frozen=True, kw_only=True)
class FromScratch(Statement):
    starts: dict[int, tuple[int, int]]
    """How many fresh starts met the target, of how many: at the answer, and if none did, above it."""
    reached_by_cut: bool


@dataclass(frozen=True, kw_only=True)
class Tuned(Statement):
    """The value of a swept key that was chosen at each size."""

    key: str
    values: dict[int, Any]


@dataclass(frozen=True, kw_only=True)
class TunedReference(Statement):
    values: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class OnFrontier(Statement):
    designs: dict[int, str]
    """The settings of each model on the frontier, by its size."""
    answer: int | None


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Statement):
    path: str


@dataclass(frozen=True, kw_only=True)
class LowerBound(Statement):
    basis = "proved"
    size: int


@dataclass(frozen=True, kw_only=True)
class ProvedLimit(Statement):
    basis = "proved"
    size: int
    bound_name: str | None
    limit: float


@dataclass(frozen=True, kw_only=True)
class Constructed(Statement):
    basis = "constructed"
    size: int


@dataclass(frozen=True, kw_only=True)
class Predicted(Statement):
    basis = "predicted"
    size: int
