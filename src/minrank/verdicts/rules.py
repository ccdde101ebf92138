"""When a size is enough, too small or undecided. The docs on verdicts give the reasons."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from minrank.store.run import Run
from minrank.verdicts.evidence import Evidence, HeldOut, is_from_scratch
from minrank.verdicts.intervals import Interval, difference_interval, mean_interval


@dataclass(frozen=True, kw_only=True)
class SizeResult:
    """What the runs of one size show on their own."""

    runs: list[Run]
    """Those that the validation set chose: one model against a target, and else one recipe's seeds."""
    interval: Interval
    """In the metric's units."""
    meets: bool
    """Whether their whole interval meets the target."""
    misses: bool
    """Whether the whole interval misses it, for these runs and for all others of the size."""


@dataclass(frozen=True, kw_only=True)
class SizeResults:
    by_size: dict[int, SizeResult]
    target: float
    enough: int | None
    """The smallest size that is shown to be enough."""
    too_small: int | None
    """The largest that is shown to be too small."""
    reference: list[Run]
    """The runs that set the target, where the task has none."""

    @property
    def undecided(self) -> list[int]:
        return [
            size
            for size in self.by_size
            if size > (self.too_small or 0) and (self.enough is None or size < self.enough)
        ]


def judge_sizes(evidence: Evidence, part: HeldOut = "test") -> SizeResults:
    """Test for enough from the top down, and for too small from the bottom up, each until it fails.

    The order is fixed before the test set is read, so many sizes need no wider intervals than one.
    With no test set there are no intervals either, and any run that meets the target counts.
    """
    target, reference = evidence.criterion["target"], []
    compares = evidence.is_relative and evidence.has_test_set
    if evidence.is_relative:
        reference = reference_runs(evidence) if compares else [evidence.best(evidence.usable_runs)]
        target = evidence.mean(reference, part) + evidence.sign * evidence.slack
    results = {
        size: against_reference(evidence, runs, reference, part)
        if compares
        else _against_target(evidence, runs, target, part)
        for size, runs in evidence.by_size.items()
    }
    tested = list(results)
    if not compares:
        # One unlucky run at a large size must not hide a smaller model that meets the target.
        tested = frontier(
            {s: evidence.sign * evidence.mean(r.runs, "validation") for s, r in results.items()}
        )
    enough = min(takewhile(lambda size: results[size].meets, reversed(tested)), default=None)
    missing = takewhile(lambda size: results[size].misses and size != enough, results)
    # A truncated model that misses says little until training from scratch has missed too.
    too_small = max(
        (s for s in missing if any(map(is_from_scratch, evidence.by_size[s]))), default=None
    )
    return SizeResults(
        by_size=results, target=target, enough=enough, too_small=too_small, reference=reference
    )


def frontier(losses: dict[int, float]) -> list[int]:
    """Return the sizes that do better than every smaller one.

    >>> frontier({1: 0.9, 2: 0.5, 3: 0.6, 4: 0.5, 8: 0.1})
    [1, 2, 8]
    """
    kept: list[int] = []
    for size in sorted(losses):
        if not kept or losses[size] < losses[kept[-1]]:
            kept.append(size)
    return kept


def reference_runs(evidence: Evidence) -> list[Run]:
    """Return the seeds of the largest size, trained in the way that did best on the validation set."""
    recipes = evidence.recipes(evidence.by_size[max(evidence.by_size)])
    most = max(map(len, recipes))
    return min(
        (runs for runs in recipes if len(runs) == most),
        key=lambda runs: evidence.sign * evidence.mean(runs, "validation"),
    )


def against_reference(
    evidence: Evidence, runs: Sequence[Run], reference: Sequence[Run], part: HeldOut
) -> SizeResult:
    """Compare runs with the reference, sequence by sequence."""

    def excess(recipe: Sequence[Run], part: HeldOut) -> Interval:
        own, theirs = (
            {run.seed: evidence.sample(run, part) for run in group} for group in (recipe, reference)
        )
        return difference_interval(own, theirs)

    def doubt(recipe: Sequence[Run]) -> tuple[bool, float, float]:
        # One surviving seed shows no noise, and must not win by that.
        found = excess(recipe, "validation")
        return len(recipe) < 2, found.upper, found.estimate

    recipes = evidence.recipes(runs)
    if reference in recipes:
        exact = Interval(estimate=evidence.mean(reference, part))
        return SizeResult(runs=list(reference), interval=exact, meets=True, misses=False)
    chosen = min(recipes, key=doubt)
    # A truncated model with no fine-tuning varies widely from seed to seed, which is no sign that it might do.
    trained = [recipe for recipe in recipes if recipe[0].settings["trainer.max_steps"]]
    found = excess(chosen, part)
    return SizeResult(
        runs=chosen,
        interval=found.as_metric(evidence.sign, evidence.mean(reference, part)),
        meets=found.upper <= evidence.slack,
        misses=all(excess(recipe, part).lower > evidence.slack for recipe in [chosen, *trained]),
    )


def _against_target(
    evidence: Evidence, runs: Sequence[Run], target: float, part: HeldOut
) -> SizeResult:
    """One model that meets a fixed target is all that a size needs."""
    sign, chosen = evidence.sign, evidence.best(runs)
    extremes = (min(0, sign), max(0, sign)) if evidence.metric.endswith("accuracy") else None

    def loss(run: Run) -> Interval:
        if not evidence.has_test_set:
            return Interval(estimate=sign * evidence.value(run, part))
        sample = evidence.sample(run, part)
        is_fraction = extremes and extremes[0] <= sample.estimate <= extremes[1]
        return mean_interval(sample, extremes if is_fraction else None)

    return SizeResult(
        runs=[chosen],
        interval=loss(chosen).as_metric(sign),
        meets=loss(chosen).upper <= sign * target,
        misses=all(loss(run).lower > sign * target for run in runs),
    )
