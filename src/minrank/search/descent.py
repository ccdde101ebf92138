"""The search for a fixed target: solve the task at a generous rank, then cut and recover."""

import math
from collections.abc import Generator, Sequence

from minrank.search.bracket import Bracket, second_chance
from minrank.search.course import RECOVERY_RATE, Course, Rounds, Trial
from minrank.training.stopping import SAFE_MARGIN
from minrank.verdicts.verdict import Verdict

# Budgets of a recovery, against a fresh start's.
_BRIEF, _PATIENT = 0.2, 0.6
_GENEROUS = 32
# In standard errors. The best of many evaluations looks better than it is, hence more than is safe.
_PAST_DOUBT = 3 * SAFE_MARGIN


def descend(course: Course, predicted: int | None, bracket: Bracket) -> Rounds:
    """`bracket` takes over if no generous rank solves the task, since a smaller one still may."""
    if predicted:
        yield _fresh(course, course.at_least(predicted))
        if course.reached() and not (yield from _solves_under(course, thorough=True)):
            return
    if not course.reached():
        yield from _climb(course)
    if not course.reached():
        yield from bracket_rounds(course, bracket)
        return
    yield from _cut_down(course)
    while (yield from _solves_under(course, thorough=False)):
        yield from _cut_down(course)
    reached = course.reached()
    assert reached is not None
    if not any(trial.rank == reached and not trial.parent for trial in course.runs):
        yield _fresh(course, reached)


def bracket_rounds(course: Course, bracket: Bracket) -> Rounds:
    """The bracket is told only of the runs that it asked for."""
    asked: set[Trial] = set()
    while trials := bracket.next({t: met for t, met in course.solved().items() if t in asked}):
        asked.update(trials)
        yield trials


def make_safe(course: Course, cuts: bool) -> Rounds:
    """Prepare the winners for other data, which judge them from the largest rank down.

    One that only just meets the target trains on. Unless it is then past doubt, the ranks that the
    descent skipped above it get models too, so that the answer need not fall back over them.
    """
    winners = sorted({trial.rank for trial, met in course.solved().items() if met}, reverse=True)
    for above, rank in zip([None, *winners], winners, strict=False):
        margin = _margin(course, rank)
        if margin is None and rank != winners[-1]:
            continue
        if margin is None or margin < SAFE_MARGIN:
            yield _recoveries(course, rank, rank, _PATIENT)[:1]
        if (margin := _margin(course, rank)) is None:
            return
        if cuts and above and margin < _PAST_DOUBT:
            yield from _fill(course, rank, above)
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


def _fill(course: Course, low: int, high: int) -> Rounds:
    for rank in reversed(course.between(low, high)):
        yield _recoveries(course, high, rank, _BRIEF)
        if (_margin(course, rank) or 0) < SAFE_MARGIN:
            yield _recoveries(course, rank, rank, _PATIENT)[:1]
        if (_margin(course, rank) or 0) < SAFE_MARGIN:
            return
        high = rank


def _margin(course: Course, rank: int) -> float | None:
    """Return by how many standard errors the rank's best run passes the target, if that is known."""
    for trial in course.best_first([trial for trial in course.runs if trial.rank == rank]):
        criterion, metrics = course.runs[trial].criterion, course.runs[trial].choosing_metrics
        assert criterion is not None
        if (error := metrics.get("standard_error")) is None:
            return None
        lead = metrics[criterion["metric"]] - criterion["target"]
        lead = lead if criterion["maximize"] else -lead
        return lead / error if error else math.copysign(math.inf, lead)
    return None


def _fresh(course: Course, rank: int) -> list[Trial]:
    return [Trial(rank, seed) for seed in range(course.seeds)]


def _climb(course: Course) -> Rounds:
    """Double the rank until a run solves the task. A near miss gets to train on first."""
    rank = course.at_least(max(_GENEROUS, 1.5 * course.sizes[0]))
    while True:
        yield _fresh(course, rank)
        if not course.reached():
            yield _recoveries(course, rank, rank, _PATIENT)
        if course.reached() or rank == course.sizes[-1]:
            return
        rank = course.at_least(2 * rank)


def _cut_down(course: Course) -> Rounds:
    """Cut off a quarter at a time, and after each failure half as much, down to one rank."""
    stride = len(course.sizes)
    while (reached := course.reached()) and (under := course.between(None, reached)):
        stride = min(stride, max(1, reached // 4), len(under))
        rank = under[-stride]
        yield _recoveries(course, reached, rank, _BRIEF)
        if course.reached() == reached and stride == 1:
            yield _recoveries(course, rank, rank, _PATIENT)
        if course.reached() == reached:
            if stride == 1:
                return
            stride //= 2


def _recoveries(course: Course, source: int, rank: int, length: float) -> list[Trial]:
    """Each seed goes on from one of the best runs at the rank `source`."""
    parents = course.best_first([trial for trial in course.runs if trial.rank == source])
    solved = course.solved()
    parents = [trial for trial in parents if solved[trial]] or parents
    return [
        Trial(rank, seed, RECOVERY_RATE, length, course.runs[parents[seed % len(parents)]].run_id)
        for seed in range(course.seeds if parents else 0)
    ]


def _solves_under(course: Course, thorough: bool) -> Generator[list[Trial], None, bool]:
    """Give the rank under the one reached its fresh starts, and return whether any solved the task.

    Where cuts have failed at that rank already, a third of a second chance is enough.
    """
    reached = course.reached()
    assert reached is not None
    if not (under := course.between(None, reached)):
        return False
    yield second_chance(under[-1], course.seeds)[: None if thorough else course.seeds]
    return course.reached() != reached
