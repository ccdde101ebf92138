"""What a verdict can say, in the order in which it is said.

A `size` is a value of the key that the verdict is about, such as the rank.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

Doubt = Literal["sequences", "seeds", "runs", "border"]
"""What there is too little of to decide a size, or else that it lies almost on the border."""


@dataclass(frozen=True, kw_only=True)
class Explained:
    """The fraction of Y's variance, or else of a constant's loss, that a model removes."""

    fraction: float
    of_variance: bool
    of_text: bool = False
    """No model can remove most of a text's loss."""


@dataclass(frozen=True, kw_only=True)
class Effort:
    """What was spent on a size that turned out too small."""

    size: int
    runs: int
    learning_rates: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class ReferenceModel:
    """What sets the target where the task has none: the largest size or, with no test set, the best run."""

    size: int
    value: float
    seeds: int
    tolerance: float
    of_variance: bool
    explained: Explained | None


@dataclass(frozen=True, kw_only=True)
class Statement:
    basis: ClassVar[Literal["trained", "proved", "constructed", "predicted"]] = "trained"
    """How it is known."""


# The result.


@dataclass(frozen=True, kw_only=True)
class Unfinished(Statement):
    reason: str
    at_budget: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionAddsNothing(Statement):
    """Without attention, the reference is still within the tolerance."""


@dataclass(frozen=True, kw_only=True)
class NoUsableRun(Statement):
    """Every run failed or diverged."""


@dataclass(frozen=True, kw_only=True)
class NothingToCompare(Statement):
    """There is no target, and only one size."""

    size: int


@dataclass(frozen=True, kw_only=True)
class NothingLearned(Statement):
    explained: Explained
    by_chance: bool
    """Whether the gain would do, but the test set is too small to tell it from none."""


@dataclass(frozen=True, kw_only=True)
class NoBetterThanChance(Statement):
    """The metric of the run that validated best, and of guesses that know nothing of the inputs."""

    value: float
    chance: float


@dataclass(frozen=True, kw_only=True)
class WeakReference(Statement):
    """A baseline does so much better than the reference that there is no verdict."""

    baseline: Literal["linear", "no_attention"]
    size: int


@dataclass(frozen=True, kw_only=True)
class Unsolved(Statement):
    largest: Effort
    best: float
    best_size: int
    target: float


@dataclass(frozen=True, kw_only=True)
class Answer(Statement):
    enough: int | None
    is_reference: bool
    solved: tuple[int, int] | None
    """With no intervals: how many runs of that size met the target, and how many there were."""
    is_untrained: bool
    undecided: list[int]
    doubt: Doubt
    untried: list[int]
    scouted: list[int]
    """The sizes that a search trained only to choose which others to judge."""
    failed: list[int]
    """The sizes whose runs all failed or diverged."""
    too_small: Effort | None


# The scores.


@dataclass(frozen=True, kw_only=True)
class Score(Statement):
    """The metric of the size that is enough."""

    size: int
    best_of: int = 1
    """How many runs it is the best of, where it is one model's."""
    value: float
    target: float
    reference: ReferenceModel | None
    limit: float | None = None
    """The 95% limit on the target's side, and the test set behind it. None with no intervals."""
    sequences: int | None = None
    groups: int | None = None


@dataclass(frozen=True, kw_only=True)
class Baselines(Statement):
    """Test losses, in the data's units."""

    reference: float
    losses: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Accuracies(Statement):
    """On the test set: the reference's, and the baselines'."""

    reference: float
    baselines: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class WithoutAttention(Statement):
    """The reference with attention switched off, and how it compares."""

    value: float
    lower: float | None
    upper: float | None
    outcome: Literal["as well", "worse", "undecided", "too weak"]
    """It is "too weak" if the better of the two is no competent model."""


@dataclass(frozen=True, kw_only=True)
class Saves(Statement):
    """The `parameters` and the `state_size` at the answer and at the largest size, where they differ."""

    largest_size: int
    counts: dict[str, tuple[int, int]]
    run_ids: tuple[str, str] = ("", "")
    """A run of each size."""
    seconds: list[float] | None = None
    """Of a forward pass of one batch at each size, where that was measured."""


# What else is known.


@dataclass(frozen=True, kw_only=True)
class Skipped(Statement):
    """The sizes that the model does not take."""

    sizes: list[int]


@dataclass(frozen=True, kw_only=True)
class OnFrontier(Statement):
    designs: dict[int, str]
    """The settings of each model on the frontier, by its size."""
    answer: int | None


@dataclass(frozen=True, kw_only=True)
class AtEqualSize(Statement):
    """The metric of `other` less that of `best`, which did at least as well on the validation set."""

    size: int
    best: str
    other: str
    difference: float
    lower: float | None
    upper: float | None
    """Each a one-sided 95% limit, or None where the runs give none."""


@dataclass(frozen=True, kw_only=True)
class BuiltDifferently(Statement):
    """For each key that was not swept and yet differs between compared models, each model's values."""

    values: dict[str, dict[str, list[Any]]]


@dataclass(frozen=True, kw_only=True)
class FromScratch(Statement):
    runs: dict[int, tuple[int, int]]
    """How many runs from scratch succeeded, of how many: at the answer, and if none did, above it."""
    is_relative: bool
    is_fine_tuned: bool
    """Whether the verdict's checkpoint began as another run's model."""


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


@dataclass(frozen=True, kw_only=True)
class Tuned(Statement):
    """The value of a swept key that was chosen at each size."""

    key: str
    values: dict[int, Any]


@dataclass(frozen=True, kw_only=True)
class TunedReference(Statement):
    values: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class LinearIsBetter(Statement):
    """A linear fit beats the reference by more than the tolerance, though not so far as to void the verdict."""


@dataclass(frozen=True, kw_only=True)
class OneSeed(Statement):
    """The intervals cover the test set, but not the seeds."""


@dataclass(frozen=True, kw_only=True)
class Overfits(Statement):
    size: int
    runs: int
    best_step: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class StillImproving(Statement):
    """The reference gained from the last doubling of its steps that a search allows."""

    steps: int


@dataclass(frozen=True, kw_only=True)
class OrderBlind(Statement):
    """The model gives the same answers whatever the order of the positions."""


# What to do next.


@dataclass(frozen=True, kw_only=True)
class TrySizes(Statement):
    sizes: list[int]


@dataclass(frozen=True, kw_only=True)
class TryLarger(Statement):
    largest: int
    in_search: bool


@dataclass(frozen=True, kw_only=True)
class LookElsewhere(Statement):
    """A larger size will not help."""

    because: Literal["full", "levelled off"]


@dataclass(frozen=True, kw_only=True)
class MoreEvidence(Statement):
    """About how many seeds and test sequences would decide a size. With neither, no number in reach."""

    size: int
    seeds: int | None
    sequences: int | None
    groups: int | None
    """How many groups those sequences must come in, if they are not independent."""
    in_search: bool


@dataclass(frozen=True, kw_only=True)
class MoreGroups(Statement):
    """The test sequences are too few, or too dependent, for an interval. None were stored if 0."""

    groups: int
    sequences: int


@dataclass(frozen=True, kw_only=True)
class Checkpoint(Statement):
    path: str


@dataclass(frozen=True, kw_only=True)
class CheckpointOnText(Statement):
    """The test loss of that one model."""

    loss: float
    bits_per_byte: float | None
    stock_folder: str | None
    """Where transformers can load it."""


ORDER = Statement.__subclasses__()
