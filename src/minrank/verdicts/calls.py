"""Calls each size enough, short or undecided. docs/verdicts.md gives the reasons for these rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from minrank.store.run import Run
from minrank.verdicts.evidence import Evidence, Part, is_fresh
from minrank.verdicts.intervals import Interval, difference_interval, mean_interval


@dataclass(frozen=True, kw_only=True)
class Call:
    """What the runs of one size show on their own."""

    runs: list[Run]
    """Those that the second part chose: one model against a target, and else one recipe's seeds."""
    interval: Interval
    """In the metric's units."""
    meets: bool
    """Whether their whole interval meets the target."""
    misses: bool
    """Whether the whole interval misses it, for these runs and for all others of the size."""


@dataclass(frozen=True, kw_only=True)
class Calls:
    by_size: dict[int, Call]
    target: float
    enough: int | None
    """The smallest size that is shown to be enough."""
    short: int | None
    """The largest that is shown to be short."""

    @property
    def undecided(self) -> list[int]:
        return [
            size
            for size in self.by_size
            if size > (self.short or 0) and (self.enough is None or size < self.enough)
        ]


def call_sizes(evidence: Evidence, part: Part = "third") -> Calls:
    """Test for enough from the top down, and for short from the bottom up, each until it fails.

    The order is fixed before the third part is read, so many sizes need no wider intervals than one.
    """
    if evidence.is_relative:
        reference = reference_runs(evidence)
        target = evidence.mean(reference, part) + evidence.sign * evidence.slack
        calls = {
            size: call_against(evidence, runs, reference, part)
            for size, runs in evidence.by_size.items()
        }
        tested = list(calls)
    else:
        target = evidence.criterion["target"]
        calls = {size: _call_best(evidence, runs, part) for size, runs in evidence.by_size.items()}
        # One unlucky run at a large size must not hide a smaller model that meets the target.
        tested = frontier(
            {s: evidence.sign * evidence.mean(c.runs, "second") for s, c in calls.items()}
        )
    enough = min(takewhile(lambda size: calls[size].meets, reversed(tested)), default=None)
    missing = takewhile(lambda size: calls[size].misses and size != enough, calls)
    # A cut that did not recover says little until fresh starts have failed too.
    short = max((s for s in missing if any(map(is_fresh, evidence.by_size[s]))), default=None)
    return Calls(by_size=calls, target=target, enough=enough, short=short)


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
    """Return the seeds of the largest size, trained in the way that did best on the second part."""
    recipes = evidence.recipes(evidence.by_size[max(evidence.by_size)])
    most = max(map(len, recipes))
    return min(
        (runs for runs in recipes if len(runs) == most),
        key=lambda runs: evidence.sign * evidence.mean(runs, "second"),
    )


def call_against(
    evidence: Evidence, runs: Sequence[Run], reference: Sequence[Run], part: Part
) -> Call:
    """Compare runs with the reference, sequence by sequence."""

    def excess(recipe: Sequence[Run], part: Part) -> Interval:
        own, theirs = (
            {run.seed: evidence.sample(run, part) for run in group} for group in (recipe, reference)
        )
        return difference_interval(own, theirs)

    def doubt(recipe: Sequence[Run]) -> tuple[bool, float, float]:
        # One surviving seed shows no noise, and must not win by that.
        found = excess(recipe, "second")
        return len(recipe) < 2, found.upper, found.estimate

    recipes = evidence.recipes(runs)
    if reference in recipes:
        exact = Interval(estimate=evidence.mean(reference, part))
        return Call(runs=list(reference), interval=exact, meets=True, misses=False)
    chosen = min(recipes, key=doubt)
    # A cut with no training varies widely from seed to seed, which is no sign that it might do.
    trained = [recipe for recipe in recipes if recipe[0].settings["trainer.max_steps"]]
    found = excess(chosen, part)
    return Call(
        runs=chosen,
        interval=found.as_metric(evidence.sign, evidence.mean(reference, part)),
        meets=found.upper <= evidence.slack,
        misses=all(excess(recipe, part).lower > evidence.slack for recipe in [chosen, *trained]),
    )


def _call_best(evidence: Evidence, runs: Sequence[Run], part: Part) -> Call:
    """One model that meets a fixed target is all that a size needs."""
    sign, chosen = evidence.sign, evidence.best(runs)
    target = sign * evidence.criterion["target"]
    extremes = (min(0, sign), max(0, sign)) if evidence.metric.endswith("accuracy") else None

    def loss(run: Run) -> Interval:
        sample = evidence.sample(run, part)
        is_share = extremes and extremes[0] <= sample.estimate <= extremes[1]
        return mean_interval(sample, extremes if is_share else None)

    return Call(
        runs=[chosen],
        interval=loss(chosen).as_metric(sign),
        meets=loss(chosen).upper <= target,
        misses=all(loss(run).lower > target for run in runs),
    )
