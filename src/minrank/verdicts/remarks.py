"""What a verdict cautions of, and what it advises to run next."""

import math
from collections.abc import Iterator, Sequence

from minrank.store.run import OVERFITTED, Run
from minrank.verdicts import statements as says
from minrank.verdicts.evidence import Evidence
from minrank.verdicts.intervals import Interval, Noise
from minrank.verdicts.rules import SizeResults
from minrank.verdicts.verdict import Verdict

_MOST_TIMES_MORE, _MOST_SIZES_ADVISED = 100, 3
_OVERFIT, _LEVELLED_OFF = 0.05, 0.05


def cautions(evidence: Evidence) -> Iterator[says.Statement]:
    """Say what is amiss with the largest model, which may matter more than its size."""
    largest = max(evidence.by_size, default=0)
    runs = [run for run in evidence.by_size.get(largest, []) if run.validation]
    yield from _overfitting(largest, runs)
    if evidence.search and evidence.search.still_improving:
        yield says.StillImproving(steps=evidence.search.tuned["trainer.max_steps"])
    tried_positions = evidence.search and "model.positions" in evidence.search.tuned
    if any(run.sees_order is False for run in runs) and not tried_positions:
        yield says.OrderBlind()


def _overfitting(size: int, runs: Sequence[Run]) -> Iterator[says.Overfits]:
    longest = max((run.settings["trainer.max_steps"] for run in runs), default=0)
    full = [run for run in runs if run.settings["trainer.max_steps"] == longest]
    worse = [run for run in full if run.cause == OVERFITTED or _ends_worse(run)]
    if 2 * len(worse) > len(full):
        best_step = sorted(run.best_step or 0 for run in worse)[len(worse) // 2]
        yield says.Overfits(size=size, runs=len(worse), best_step=best_step, steps=longest)


def _ends_worse(run: Run) -> bool:
    best, last = (run.choosing_metrics.get(key) for key in ("loss", "last_loss"))
    return best is not None and last is not None and last > (1 + _OVERFIT) * best


def next_steps(
    verdict: Verdict, evidence: Evidence, results: SizeResults
) -> Iterator[says.Statement]:
    search, largest = evidence.search, max(results.by_size)
    if search and search.stopped:
        return
    compares = evidence.is_relative and evidence.has_test_set
    if compares and any(len(own.runs) == 1 for own in results.by_size.values()):
        yield says.OneSeed()
    is_full = bool(search and search.full_rank and largest >= search.full_rank)
    if results.too_small == largest and (is_full or _has_levelled_off(results)):
        yield says.LookElsewhere(because="full" if is_full else "levelled off")
    elif results.undecided:
        yield from _more_evidence(evidence, results)
    elif (untried := verdict.untested_ranks) and not search:
        stride = math.ceil(len(untried) / _MOST_SIZES_ADVISED)
        yield says.TrySizes(sizes=untried[(stride - 1) // 2 :: stride])
    elif not is_full and largest in (results.too_small, evidence.is_relative and results.enough):
        yield says.TryLarger(largest=largest, in_search=bool(search))


def _has_levelled_off(results: SizeResults) -> bool:
    *smaller, largest = (
        abs(r.interval.estimate - results.target) for r in results.by_size.values()
    )
    return bool(smaller) and largest > (1 - _LEVELLED_OFF) * min(smaller)


def doubt(results: SizeResults) -> says.Doubt:
    """Return why the largest undecided size is so."""
    if not results.undecided:
        return "runs"
    interval = results.by_size[results.undecided[-1]].interval
    if not interval.lower < results.target < interval.upper:
        return "runs"
    if math.isfinite(interval.upper - interval.lower) and not _wanted(interval, results.target):
        return "border"
    return _noisiest_first(interval, results.target)[0][1].source


def _noisiest_first(interval: Interval, target: float) -> list[tuple[float, Noise]]:
    """Pair each source of error with the square of its margin on the target's side."""
    is_above = target >= interval.estimate
    squares = [((own.above if is_above else own.below) ** 2, own) for own in interval.noises]
    return sorted(squares, key=lambda pair: -pair[0])


def _wanted(interval: Interval, target: float) -> dict[str, float]:
    """Return how many times more of each source would decide it, or nothing if that is out of reach.

    A margin's square falls as one over its count. Ask only for the noisier source, if that will do.
    """
    allowed, squares = (target - interval.estimate) ** 2, _noisiest_first(interval, target)
    total, rest = (sum(square for square, _ in own) for own in (squares, squares[1:]))
    times = total / allowed if allowed else math.inf
    if rest < allowed / 2:
        squares, times = squares[:1], squares[0][0] / (allowed - rest)
    return {noise.source: times for _, noise in squares if times < _MOST_TIMES_MORE}


def _more_evidence(evidence: Evidence, results: SizeResults) -> Iterator[says.Statement]:
    size = results.undecided[-1]
    interval = results.by_size[size].interval
    tested = evidence.sample(results.by_size[size].runs[0], "test")
    if math.isinf(interval.upper - interval.lower):
        yield says.MoreGroups(groups=tested.groups, sequences=tested.sequences)
    elif interval.lower < results.target < interval.upper:
        times = _wanted(interval, results.target)
        wanted = {
            noise.source: _rounded_up(noise.count * times[noise.source])
            for noise in interval.noises
            if noise.source in times
        }
        needs_groups = "sequences" in wanted and tested.groups < tested.sequences
        yield says.MoreEvidence(
            size=size,
            seeds=wanted.get("seeds"),
            sequences=wanted.get("sequences"),
            groups=_rounded_up(tested.groups * times["sequences"]) if needs_groups else None,
            in_search=bool(evidence.search),
        )


def _rounded_up(count: float) -> int:
    """Keep two digits, since the count is itself an estimate.

    >>> _rounded_up(7.2), _rounded_up(1234.0)
    (8, 1300)
    """
    unit = 10 ** max(0, math.floor(math.log10(count)) - 1)
    return int(unit * math.ceil(count / unit))
