"""The search with no target: compare a ladder of sizes with a reference, seed by seed."""

from dataclasses import dataclass, field, replace
from itertools import takewhile

from minrank.search.course import RECOVERY_RATE, Course, Rounds, Trial
from minrank.verdicts.baselines import outdone
from minrank.verdicts.calls import Calls, call_sizes

_RECOVERY = 0.15
_MOST_SEEDS = 16
# Each further size near the top is one more test that noise can fail.
_MOST_UPPER_STEPS = 2
_ATTENTION_OFF = ("model.attention", False)


@dataclass(kw_only=True)
class Ladder:
    """Every size gets the same effort as the reference, which is the largest.

    In a descent, the reference is a fresh start and a recovery. Each size is first cut from that, with
    no training, which adds no noise to the comparison. If that is not enough, it is cut from the fresh
    start and gets the same recovery. Cutting step by step would let longer training pass for rank.
    """

    course: Course
    reference: Trial
    cuts: bool
    has_control: bool
    """Whether the model's attention can be switched off."""
    most_runs: int
    seeds: dict[int, int] = field(default_factory=dict)
    """How many each size gets."""
    fresh: set[int] = field(default_factory=set)
    recovered: set[int] = field(default_factory=set)
    """The sizes that get fresh starts, and those that get a recovery."""

    def rounds(self) -> Rounds:
        top = self.reference.rank
        rungs = {self.course.at_least(2**power) for power in range(top.bit_length())}
        self.seeds = dict.fromkeys(sorted({*rungs, top}), self.course.seeds)
        self.fresh, self.recovered = {top}, {top}
        upper_steps = 0
        while True:
            yield self._starts() + self._controls()
            yield self._recoveries()
            yield self._plain_cuts()
            evidence = self.course.evidence(self.judged(), self.controls())
            if top not in evidence.by_size or outdone(evidence, "second"):
                return
            calls = call_sizes(evidence, "second")
            doubted = {size for size, call in calls.by_size.items() if not call.meets}
            if self.cuts and not doubted <= self.recovered:
                self.recovered |= doubted
                continue
            failing = _likely_short(calls, evidence.sign)
            if failing and self._split_gap_under(min(s for s in self.seeds if s > failing)):
                continue
            assert calls.enough is not None
            if (
                calls.enough < top
                and upper_steps < _MOST_UPPER_STEPS
                and self._split_gap_under(calls.enough)
            ):
                upper_steps += 1
                continue
            if failing and self._start_fresh(failing):
                self._start_fresh(self._next_to_start(failing, calls.enough))
                continue
            if not self._add_seeds(calls) and not self._start_fresh(calls.enough):
                return

    def judged(self) -> list[Trial]:
        asked = self._starts() + self._recoveries() + self._plain_cuts()
        return [t for t in asked if t in self.course.runs and _ATTENTION_OFF not in t.changes]

    def _starts(self) -> list[Trial]:
        return [
            replace(self.reference, rank=size, seed=seed)
            for size, count in self.seeds.items()
            for seed in range(count)
            if size in self.fresh or not self.cuts
        ]

    def _controls(self) -> list[Trial]:
        changes = (*self.reference.changes, _ATTENTION_OFF)
        seeds = range(self.course.seeds if self.has_control else 0)
        return [replace(self.reference, seed=seed, changes=changes) for seed in seeds]

    def controls(self) -> list[Trial]:
        return [trial for trial in self.course.runs if _ATTENTION_OFF in trial.changes]

    def _recoveries(self) -> list[Trial]:
        sources = [(control, control.rank) for control in self._controls()]
        for size in sorted(self.recovered):
            sources += [
                (replace(self.reference, seed=seed), size) for seed in range(self.seeds[size])
            ]
        return [cut for start, size in sources for cut in self._cut(start, size, _RECOVERY)]

    def _plain_cuts(self) -> list[Trial]:
        top = self.reference.rank
        return [
            cut
            for size, count in self.seeds.items()
            if size != top
            for seed in range(count)
            for reference in self._cut(replace(self.reference, seed=seed), top, _RECOVERY)
            for cut in self._cut(reference, size, length=0)
        ]

    def _cut(self, source: Trial, size: int, length: float) -> list[Trial]:
        """Return the trial that goes on from another, or none if that has no sound run."""
        run = self.course.runs.get(source)
        if not self.cuts or run is None or run.status != "ok":
            return []
        rate = RECOVERY_RATE * self.reference.rate
        return [replace(source, rank=size, rate=rate, length=length, parent=run.run_id)]

    def _split_gap_under(self, size: int) -> bool:
        """Add the size halfway down to the next one tried. Return whether there was any."""
        gap = self.course.between(max((s for s in self.seeds if s < size), default=None), size)
        if gap:
            self.seeds[gap[len(gap) // 2]] = self.course.seeds
        return bool(gap)

    def _start_fresh(self, size: int) -> bool:
        is_new = self.cuts and size not in self.fresh
        self.fresh.add(size)
        return is_new

    def _next_to_start(self, failing: int, enough: int) -> int:
        """Return the size likeliest to need fresh starts next, so that two can train side by side."""
        if enough not in self.fresh:
            return enough
        return max((size for size in self.seeds if size < failing), default=failing)

    def _add_seeds(self, calls: Calls) -> bool:
        """Double the seeds of an undecided size at either end, if by its estimate that decides it."""
        top = self.reference.rank
        for size in dict.fromkeys(calls.undecided[-1:] + calls.undecided[:1]):
            interval, count = calls.by_size[size].interval, 2 * self.seeds[size]
            hoped = interval.with_twice_the_seeds()
            decides = not hoped.lower <= calls.target <= hoped.upper
            was_open = interval.lower <= calls.target <= interval.upper
            affordable = self.course.spent() + 3 * count <= self.most_runs
            if was_open and decides and count <= _MOST_SEEDS and affordable:
                self.seeds[size], self.seeds[top] = count, max(count, self.seeds[top])
                return True
        return False


def _likely_short(calls: Calls, sign: int) -> int | None:
    """Return the largest size up to which every estimate misses the target."""

    def misses(size: int) -> bool:
        return sign * (calls.by_size[size].interval.estimate - calls.target) > 0

    return max(takewhile(misses, calls.by_size), default=None)
