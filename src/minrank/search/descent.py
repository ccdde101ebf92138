"""The search for a fixed target: solve the task at a generous rank, then truncate and fine-tune."""

import math
from collections.abc import Generator, Sequence

from minrank.search.bracket import Bracket, retries
from minrank.search.study import FINE_TUNING_RATE, Rounds, Study, Trial
from minrank.training.stopping import SAFE_MARGIN
from minrank.verdicts.verdict import Verdict

# Budgets of fine-tuning, against a run from scratch.
_BRIEF, _PATIENT = 0.2, 0.6
_GENEROUS = 32
# In standard errors. The best of many evaluations looks better than it is, hence more than is safe.
_PAST_DOUBT = 3 * SAFE_MARGIN


def descend(study: Study, predicted: int | None, bracket: Bracket) -> Rounds:
    """`bracket` takes over if no generous rank solves the task, since a smaller one still may."""
    if predicted:
        yield _from_scratch(study, study.at_least(predicted))
        if study.reached() and not (yield from _solves_under(study, thorough=True)):
            return
    if not study.reached():
        yield from _climb(study)
    if not study.reached():
        yield from bracket_rounds(study, bracket)
        return
    yield from _truncate(study)
    while (yield from _solves_under(study, thorough=False)):
        yield from _truncate(study)
    reached = study.reached()
    assert reached is not None
    if not any(trial.rank == reached and not trial.parent for trial in study.runs):
        yield _from_scratch(study, reached)


def bracket_rounds(study: Study, bracket: Bracket) -> Rounds:
    """The bracket is told only of the runs that it asked for."""
    asked: set[Trial] = set()
    while trials := bracket.next({t: met for t, met in study.solved().items() if t in asked}):
        asked.update(trials)
        yield trials


def make_safe(study: Study, truncates: bool) -> Rounds:
    """Prepare the winners for other data, which judge them from the largest rank down.

    One that only just meets the target trains on. Unless it is then past doubt, the ranks that the
    descent skipped above it get models too, so that the answer need not fall back over them.
    """
    winners = sorted({trial.rank for trial, met in study.solved().items() if met}, reverse=True)
    for above, rank in zip([None, *winners], winners, strict=False):
        margin = _margin(study, rank)
        if margin is None and rank != winners[-1]:
            continue
        if margin is None or margin < SAFE_MARGIN:
            yield _fine_tunings(study, rank, rank, _PATIENT)[:1]
        if (margin := _margin(study, rank)) is None:
            return
        if truncates and above and margin < _PAST_DOUBT:
            yield from _fill(study, rank, above)
        if margin < SAFE_MARGIN:
            return


def next_size_from_scratch(verdict: Verdict, sizes: Sequence[int]) -> int | None:
    """Try the answer itself. After a failure, go up in growing strides, and then bisect."""
    answer, works = verdict.smallest_solving_rank, verdict.smallest_from_scratch
    if answer is None or answer not in verdict.from_scratch:
        return answer
    above = [size for size in sizes if answer <= size < (works or math.inf)]
    failed = max((i for i, size in enumerate(above) if size in verdict.from_scratch), default=0)
    gap = above[failed + 1 :]
    return gap[min(failed, len(gap) // 2)] if gap else None


def _fill(study: Study, low: int, high: int) -> Rounds:
    for rank in reversed(study.between(low, high)):
        yield _fine_tunings(study, high, rank, _BRIEF)
        if (_margin(study, rank) or 0) < SAFE_MARGIN:
            yield _fine_tunings(study, rank, rank, _PATIENT)[:1]
        if (_margin(study, rank) or 0) < SAFE_MARGIN:
            return
        high = rank


def _margin(study: Study, rank: int) -> float | None:
    """Return by how many standard errors the rank's best run passes the target, if that is known."""
    for trial in study.best_first([trial for trial in study.runs if trial.rank == rank]):
        criterion, metrics = study.runs[trial].criterion, study.runs[trial].choosing_metrics
        assert criterion is not None
        if (error := metrics.get("standard_error")) is None:
            return None
        lead = metrics[criterion["metric"]] - criterion["target"]
        lead = lead if criterion["maximize"] else -lead
        return lead / error if error else math.copysign(math.inf, lead)
    return None


def _from_scratch(study: Study, rank: int) -> list[Trial]:
    return [Trial(rank, seed) for seed in range(study.seeds)]


def _climb(study: Study) -> Rounds:
    """Double the rank until a run solves the task. A near miss gets to train on first."""
    rank = study.at_least(max(_GENEROUS, 1.5 * study.sizes[0]))
    while True:
        yield _from_scratch(study, rank)
        if not study.reached():
            yield _fine_tunings(study, rank, rank, _PATIENT)
        if study.reached() or rank == study.sizes[-1]:
            return
        rank = study.at_least(2 * rank)


def _truncate(study: Study) -> Rounds:
    """Drop a quarter at a time, and after each failure half as much, down to one rank."""
    stride = len(study.sizes)
    while (reached := study.reached()) and (under := study.between(None, reached)):
        stride = min(stride, max(1, reached // 4), len(under))
        rank = under[-stride]
        yield _fine_tunings(study, reached, rank, _BRIEF)
        if study.reached() == reached and stride == 1:
            yield _fine_tunings(study, rank, rank, _PATIENT)
        if study.reached() == reached:
            if stride == 1:
                return
            stride //= 2


def _fine_tunings(study: Study, source: int, rank: int, length: float) -> list[Trial]:
    """Each seed goes on from one of the best runs at the rank `source`."""
    parents = study.best_first([trial for trial in study.runs if trial.rank == source])
    solved = study.solved()
    parents = [trial for trial in parents if solved[trial]] or parents
    return [
        Trial(rank, seed, FINE_TUNING_RATE, length, study.runs[parents[seed % len(parents)]].run_id)
        for seed in range(study.seeds if parents else 0)
    ]


def _solves_under(study: Study, thorough: bool) -> Generator[list[Trial], None, bool]:
    """Train the rank under the one reached from scratch, and return whether that solved the task.

    Where truncation has failed at that rank already, a third of the retries is enough.
    """
    reached = study.reached()
    assert reached is not None
    if not (under := study.between(None, reached)):
        return False
    yield retries(under[-1], study.seeds)[: None if thorough else study.seeds]
    return study.reached() != reached
