"""The search with no target: compare a ladder of sizes with a reference, seed by seed."""

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from minrank.search.recipe import improves
from minrank.search.study import FINE_TUNING_RATE, Changes, Rounds, Study, Trial
from minrank.verdicts.baselines import weak_reference, without_attention_so_far
from minrank.verdicts.rules import SizeResult, SizeResults, judge_sizes

RATES = (1 / 3, 1.0, 0.1)
"""The learning rates to try, against the usual one. The architecture is chosen at the first."""


def tune(
    study: Study, choices: Mapping[str, Any], rates: Sequence[float], top: Callable[[Changes], int]
) -> Generator[list[Trial], None, Trial]:
    """Return the reference's first run: first its architecture is chosen, and then its rate.

    Args:
        study: the search.
        choices: for each key that the user left null, a value that may do better.
        rates: the multiples of the usual rate to try, or none if the user has set it.
        top: gives the reference's size, which may follow from its width.
    """
    variants = [
        changes
        for count in range(len(choices) + 1)
        for changes in itertools.combinations(choices.items(), count)
    ]
    rate = rates[0] if rates else 1.0
    trials = [Trial(top(changes), 0, rate, changes=changes) for changes in variants]
    best = trials[0]
    if len(trials) > 1:
        yield trials
        best = _simplest_of_the_best(study, trials)
    if rates:
        trials = [replace(best, rate=rate) for rate in rates]
        yield trials
        best = (study.best_first(trials) or trials)[0]
    return best


def _simplest_of_the_best(study: Study, trials: Sequence[Trial]) -> Trial:
    """A change to the user's model must gain more than the tolerance.

    A model that trails the linear fit may lack the order of the positions, and so keeps it.
    """
    usable, evidence = study.best_first(trials), study.evidence(trials)
    losses = {t: evidence.sign * evidence.value(study.runs[t], "validation") for t in usable}
    linear = study.fits.get("linear")
    if (
        usable
        and linear
        and losses[usable[0]] > evidence.sign * linear["validation"] + evidence.slack
    ):
        usable = [trial for trial in usable if study.runs[trial].sees_order] or usable
    good = [t for t in usable if losses[t] <= losses[usable[0]] + evidence.slack]
    return min(good, key=lambda trial: len(trial.changes), default=trials[0])


_FINE_TUNING = 0.15
_MOST_SEEDS = 16
# Each further size near the top is one more test that noise can fail.
_MOST_UPPER_STEPS = 2
_ATTENTION_OFF = ("model.attention", False)


@dataclass(kw_only=True)
class Ladder:
    """Every size gets the same effort as the reference, which is the largest.

    In a descent, the reference is trained from scratch and then fine-tuned. Each size is first a
    truncation of that, with no training, which adds no noise to the comparison. If that is not enough,
    it is truncated before the fine-tuning, and gets the same. Truncating step by step would let longer
    training pass for rank.
    """

    study: Study
    reference: Trial
    truncates: bool
    has_control: bool
    """Whether the model's attention can be switched off."""
    most_runs: int
    scouts: bool = False
    """Whether runs are so costly that one seed first finds the border, by bisection. Those runs
    only choose which sizes are judged."""
    retries: bool = False
    """Whether a size that seems too small gets twice the budget, if that helps it. The reference
    has been shown to gain nothing by that."""
    longer: dict[int, bool] = field(default_factory=dict)
    """Whether it helped, for each size that was retried."""
    seeds: dict[int, int] = field(default_factory=dict)
    """How many each size gets."""
    control_seeds: int = 0
    from_scratch: set[int] = field(default_factory=set)
    fine_tuned: set[int] = field(default_factory=set)
    """The sizes that are trained from scratch, and those that are fine-tuned."""

    def rounds(self) -> Rounds:
        top = self.reference.rank
        rungs = {self.study.at_least(2**power) for power in range(top.bit_length())}
        if self.scouts:
            rungs = yield from self._scout()
        self.seeds = dict.fromkeys(sorted({*rungs, top}), self.study.seeds)
        self.control_seeds = self.study.seeds if self.has_control else 0
        self.from_scratch, self.fine_tuned = {top}, {top}
        upper_steps = 0
        while True:
            yield self._starts() + self._controls()
            yield self._fine_tunings()
            yield self._truncations()
            evidence = self.study.evidence(self.judged(), self.controls())
            if top not in evidence.by_size or weak_reference(evidence, "validation"):
                return
            results = judge_sizes(evidence, "validation")
            doubted = {size for size, result in results.by_size.items() if not result.meets}
            if self.truncates and not doubted <= self.fine_tuned:
                self.fine_tuned |= doubted
                continue
            smallest = min(results.by_size.keys() - doubted)
            if self.scouts and (unlucky := {size for size in doubted if size > smallest}):
                # Sizes are tested from the top down, so one stuck seed would hide the answer.
                self.seeds = {s: count for s, count in self.seeds.items() if s not in unlucky}
                continue
            control = without_attention_so_far(evidence)
            if control and control.meets:  # Attention adds nothing, so no rank is worth more runs.
                return
            if control and self._add_control_seeds(control, results.target):
                continue
            may_help = (
                not control or evidence.sign * (control.interval.estimate - results.target) > 0
            )
            most_seeds = _MOST_SEEDS if may_help else _MOST_SEEDS // 2
            failing = _likely_too_small(results, evidence.sign)
            if failing and self._split_gap_under(min(s for s in self.seeds if s > failing)):
                continue
            if failing and self.retries and failing not in self.longer:
                yield from self._retry(failing)
                continue
            if self.scouts and not failing and self._split_gap_under(min(self.seeds)):
                continue
            assert results.enough is not None
            if (
                results.enough < top
                and upper_steps < _MOST_UPPER_STEPS
                and self._split_gap_under(results.enough)
            ):
                upper_steps += 1
                continue
            if failing and self._add_from_scratch(failing):
                self._add_from_scratch(self._next_to_start(failing, results.enough))
                continue
            if not self._add_seeds(results, most_seeds) and not self._add_from_scratch(
                results.enough
            ):
                return

    def _scout(self) -> Generator[list[Trial], None, set[int]]:
        """Return the sizes on each side of the border, and one well above it."""
        study, low, high = self.study, 0, self.reference.rank
        references = [replace(self.reference, seed=seed) for seed in range(study.seeds)]
        yield references
        evidence = study.evidence(references)
        if not evidence.by_size or weak_reference(evidence, "validation"):
            return {study.sizes[0]}
        worst = evidence.sign * evidence.mean(evidence.usable_runs, "validation") + evidence.slack
        while gap := study.between(low, high):
            size = min(gap, key=lambda size: abs(size**2 - max(low, 1) * high))
            yield [trial := replace(self.reference, rank=size)]
            is_usable = bool(study.best_first([trial]))
            if (
                is_usable
                and evidence.sign * evidence.value(study.runs[trial], "validation") <= worst
            ):
                high = size
            else:
                low = size
        return {low or high, high, study.at_least(2 * high)}

    def _retry(self, size: int) -> Rounds:
        """Its worst seed shows whether the size only learns slowly."""
        self.longer[size] = False
        for worst in self.study.best_first([t for t in self._starts() if t.rank == size])[-1:]:
            yield [longer := replace(worst, length=2 * worst.length)]
            self.longer[size] = improves(self.study, longer, worst)

    def judged(self) -> list[Trial]:
        asked = self._starts() + self._fine_tunings() + self._truncations()
        return [t for t in asked if t in self.study.runs and _ATTENTION_OFF not in t.changes]

    def _starts(self) -> list[Trial]:
        return [
            replace(self.reference, rank=size, seed=seed, length=times * self.reference.length)
            for size, count in self.seeds.items()
            for times in ((1, 2) if self.longer.get(size) else (1,))
            for seed in range(count)
            if size in self.from_scratch or not self.truncates
        ]

    def _controls(self) -> list[Trial]:
        changes = (*self.reference.changes, _ATTENTION_OFF)
        seeds = range(self.control_seeds)
        return [replace(self.reference, seed=seed, changes=changes) for seed in seeds]

    def controls(self) -> list[Trial]:
        return [trial for trial in self.study.runs if _ATTENTION_OFF in trial.changes]

    def _fine_tunings(self) -> list[Trial]:
        sources = [(control, control.rank) for control in self._controls()]
        for size in sorted(self.fine_tuned):
            sources += [
                (replace(self.reference, seed=seed), size) for seed in range(self.seeds[size])
            ]
        return [
            trial for start, size in sources for trial in self._continued(start, size, _FINE_TUNING)
        ]

    def _truncations(self) -> list[Trial]:
        top = self.reference.rank
        return [
            trial
            for size, count in self.seeds.items()
            if size != top
            for seed in range(count)
            for reference in self._continued(replace(self.reference, seed=seed), top, _FINE_TUNING)
            for trial in self._continued(reference, size, length=0)
        ]

    def _continued(self, source: Trial, size: int, length: float) -> list[Trial]:
        """Return the trial that goes on from another, or none if that has no usable run."""
        run = self.study.runs.get(source)
        if not self.truncates or run is None or run.status != "ok":
            return []
        rate = FINE_TUNING_RATE * self.reference.rate
        return [replace(source, rank=size, rate=rate, length=length, parent=run.run_id)]

    def _split_gap_under(self, size: int) -> bool:
        """Add the size halfway down to the next one tried. Return whether there was any."""
        gap = self.study.between(max((s for s in self.seeds if s < size), default=None), size)
        if gap:
            self.seeds[gap[len(gap) // 2]] = self.study.seeds
        return bool(gap)

    def _add_from_scratch(self, size: int) -> bool:
        is_new = self.truncates and size not in self.from_scratch
        self.from_scratch.add(size)
        return is_new

    def _next_to_start(self, failing: int, enough: int) -> int:
        """Return the size likeliest to need training from scratch next, so that two can train side by side."""
        if enough not in self.from_scratch:
            return enough
        return max((size for size in self.seeds if size < failing), default=failing)

    def _add_seeds(self, results: SizeResults, most: int) -> bool:
        """Double the seeds of an undecided size at either end, if by its estimate that decides it."""
        top = self.reference.rank
        for size in dict.fromkeys(results.undecided[-1:] + results.undecided[:1]):
            count = 2 * self.seeds[size]
            affordable = self.study.spent() + 3 * count <= self.most_runs
            decides = _twice_the_seeds_decide(results.by_size[size], results.target)
            if decides and count <= most and affordable:
                self.seeds[size], self.seeds[top] = count, max(count, self.seeds[top])
                return True
        return False

    def _add_control_seeds(self, control: SizeResult, target: float) -> bool:
        """The same for whether attention helps, which one stuck seed of the reference leaves open."""
        top, count = self.reference.rank, 2 * self.control_seeds
        affordable = self.study.spent() + 2 * count <= self.most_runs
        if _twice_the_seeds_decide(control, target) and count <= _MOST_SEEDS and affordable:
            self.control_seeds, self.seeds[top] = count, max(count, self.seeds[top])
            return True
        return False


def _twice_the_seeds_decide(result: SizeResult, target: float) -> bool:
    now, hoped = result.interval, result.interval.with_twice_the_seeds()
    return now.lower <= target <= now.upper and not hoped.lower <= target <= hoped.upper


def _likely_too_small(results: SizeResults, sign: int) -> int | None:
    """Return the largest size up to which every estimate misses the target."""

    def misses(size: int) -> bool:
        return sign * (results.by_size[size].interval.estimate - results.target) > 0

    return max(takewhile(misses, results.by_size), default=None)
