"""Tunes the reference of a search with no target, on the second part of the data."""

import itertools
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from minrank.search.course import Changes, Course, Trial

_MIDDLE_RATE, _OTHER_RATES = 1 / 3, (1.0, 0.1)


def tune(
    course: Course, choices: Mapping[str, Any], tune_rate: bool, top: Callable[[Changes], int]
) -> Generator[list[Trial], None, Trial]:
    """Return the reference's first run: first its architecture is chosen, and then its rate.

    Args:
        course: the search.
        choices: for each key that the user left null, a value that may do better.
        tune_rate: whether the user left the learning rate null.
        top: gives the reference's size, which may follow from its width.
    """
    variants = [
        changes
        for count in range(len(choices) + 1)
        for changes in itertools.combinations(choices.items(), count)
    ]
    rate = _MIDDLE_RATE if tune_rate else 1.0
    trials = [Trial(top(changes), 0, rate, changes=changes) for changes in variants]
    best = trials[0]
    if len(trials) > 1:
        yield trials
        best = _simplest_of_the_best(course, trials)
    if tune_rate:
        trials = [best, *(replace(best, rate=other) for other in _OTHER_RATES)]
        yield trials
        best = (course.best_first(trials) or trials)[0]
    return best


def _simplest_of_the_best(course: Course, trials: Sequence[Trial]) -> Trial:
    """A change to the user's model must gain more than the tolerance.

    A model that trails the linear fit may lack the order of the positions, and so keeps it.
    """
    sound, evidence = course.best_first(trials), course.evidence(trials)
    losses = {t: evidence.sign * evidence.value(course.runs[t], "second") for t in sound}
    linear = course.fits.get("linear")
    if sound and linear and losses[sound[0]] > evidence.sign * linear["second"] + evidence.slack:
        sound = [trial for trial in sound if course.runs[trial].sees_order] or sound
    good = [t for t in sound if losses[t] <= losses[sound[0]] + evidence.slack]
    return min(good, key=lambda trial: len(trial.changes), default=trials[0])
