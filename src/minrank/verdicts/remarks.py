"""What a reader of a verdict with intervals should also know."""

import math
from collections.abc import Sequence

from minrank.store.run import OVERFITTED, Run
from minrank.verdicts import statements as says
from minrank.verdicts.calls import Calls
from minrank.verdicts.evidence import Evidence
from minrank.verdicts.intervals import Interval

_MOST_TIMES_MORE = 100
_OVERFIT = 0.05


def remarks(evidence: Evidence, calls: Calls) -> list[says.Statement]:
    said: list[says.Statement] = []
    if calls.undecided:
        size = calls.undecided[-1]
        call = calls.by_size[size]
        tested = evidence.sample(call.runs[0], "third")
        if math.isinf(call.interval.upper - call.interval.lower):
            said.append(says.TooFewGroups(groups=tested.groups, sequences=tested.sequences))
        else:
            said += _narrowing(size, call.interval, calls.target)
    if evidence.is_relative and any(len(call.runs) == 1 for call in calls.by_size.values()):
        said.append(says.OneSeed())
    return said + model_remarks(evidence)


def model_remarks(evidence: Evidence) -> list[says.Statement]:
    """Return what is amiss with the largest model, which may matter more than its size."""
    largest = max(evidence.by_size)
    runs = [run for run in evidence.by_size[largest] if run.validation]
    said: list[says.Statement] = [*_overfitting(largest, runs)]
    if any(run.sees_order is False for run in runs):
        said.append(says.OrderBlind())
    return said


def _narrowing(size: int, interval: Interval, target: float) -> list[says.Narrowing]:
    """A margin's square falls as one over its count. Ask for more of the noisier source, if that will do."""
    gap = target - interval.estimate
    squares = sorted(
        (((noise.above if gap >= 0 else noise.below) ** 2, noise) for noise in interval.noises),
        key=lambda pair: -pair[0],
    )
    total, rest = (sum(square for square, _ in own) for own in (squares, squares[1:]))
    if total <= gap**2 or math.isinf(total):
        return []
    times = total / gap**2 if gap else math.inf
    if rest < gap**2 / 2:
        squares, times = squares[:1], squares[0][0] / (gap**2 - rest)
    wanted = {
        noise.source: _rounded_up(noise.count * times)
        for _, noise in squares
        if times < _MOST_TIMES_MORE
    }
    return [says.Narrowing(size=size, seeds=wanted.get("seeds"), sequences=wanted.get("sequences"))]


def _rounded_up(count: float) -> int:
    """Keep two digits, since the count is itself an estimate.

    >>> _rounded_up(7.2), _rounded_up(1234.0)
    (8, 1300)
    """
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(unit * math.ceil(count / unit))


def _overfitting(size: int, runs: Sequence[Run]) -> list[says.Overfits]:
    longest = max((run.settings["trainer.max_steps"] for run in runs), default=0)
    full = [run for run in runs if run.settings["trainer.max_steps"] == longest]
    worse = [run for run in full if run.cause == OVERFITTED or _ends_worse(run)]
    if 2 * len(worse) <= len(full):
        return []
    best_step = sorted(run.best_step or 0 for run in worse)[len(worse) // 2]
    return [says.Overfits(size=size, runs=len(worse), best_step=best_step, steps=longest)]


def _ends_worse(run: Run) -> bool:
    best, last = (run.choosing_metrics.get(key) for key in ("loss", "last_loss"))
    return best is not None and last is not None and last > (1 + _OVERFIT) * best
