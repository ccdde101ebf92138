"""Finds the rate and the budget that suit a user's own model or data, on the reference."""

import math
from collections.abc import Generator
from dataclasses import replace

from minrank.search.study import Study, Trial
from minrank.store.run import OVERFITTED
from minrank.verdicts.intervals import student_margin, weighted_sum

_RATE_STEP, _MOST_RATE_STEPS = 3, 2
LONGEST = 32
"""The most times the usual budget."""
# A model may sit this long on its starting plateau.
_PATIENCE = 4
_LOSS_GAINED, _GAP_CLOSED = 0.05, 0.1


def beyond_the_rates(study: Study, best: Trial) -> Generator[list[Trial], None, Trial]:
    """If the best rate is the highest or the lowest tried, go on that way while it clearly helps."""
    for _ in range(_MOST_RATE_STEPS):
        rates = {t.rate: t for t in study.runs if replace(t, rate=best.rate) == best}
        ordered = sorted(rates, reverse=best.rate == max(rates))
        if best.rate != ordered[0] or not improves(study, best, rates[ordered[1]]):
            break
        further = replace(
            best, rate=best.rate * _RATE_STEP ** (1 if best.rate > ordered[1] else -1)
        )
        yield [further]
        best = (study.best_first([best, further]) or [best])[0]
    return best


def lengthen(study: Study, best: Trial) -> Generator[list[Trial], None, Trial]:
    """Double the budget until that stops helping."""
    longer = best
    while longer.length < LONGEST and study.runs[longer].cause != OVERFITTED:
        if _has_nothing_to_gain(study, best):
            break
        longer = replace(longer, length=2 * longer.length)
        yield [longer]
        if improves(study, longer, best):
            best = longer
        elif longer.length >= _PATIENCE or _has_learned(study, best):
            break
    return best


def is_cut_short(study: Study, best: Trial) -> bool:
    """Whether `lengthen` ended only because it may go no further."""
    return best.length >= LONGEST and not _has_nothing_to_gain(study, best)


def improves(study: Study, trial: Trial, other: Trial) -> bool:
    """Whether a trial does better on the validation set, by more than noise and enough to matter."""
    usable = study.best_first([trial, other])
    if len(usable) < 2:
        return usable == [trial]
    evidence, runs = study.evidence(usable), (study.runs[other], study.runs[trial])
    before, after = (evidence.sample(run, "validation") for run in runs)
    gain = weighted_sum([(1, before), (-1, after)])
    least = evidence.slack / 2
    if not evidence.is_relative:
        least = _GAP_CLOSED * abs(before.estimate - evidence.sign * evidence.criterion["target"])
    # A metric such as F1 can stay flat while the model learns.
    lost, loses = (run.choosing_metrics["loss"] or 0 for run in runs)
    constant = abs(study.fits.get("constant", {}).get("loss", math.inf))
    is_better = gain.estimate > max(least, student_margin(gain) / 2)
    return is_better or (evidence.metric != "loss" and lost - loses > _LOSS_GAINED * constant)


def _has_nothing_to_gain(study: Study, trial: Trial) -> bool:
    """It meets the target, or its squared error is under half of the tolerance already."""
    evidence = study.evidence([trial])
    if not evidence.is_relative:
        return study.solved()[trial]
    if not (evidence.usable_runs and evidence.by_variance):
        return False
    return evidence.value(study.runs[trial], "validation") <= evidence.slack / 2


def _has_learned(study: Study, trial: Trial) -> bool:
    run = study.runs[trial]
    constant = study.fits.get("constant", {}).get("loss", math.inf)
    return run.status != "ok" or (run.choosing_metrics["loss"] or 0) < (1 - _LOSS_GAINED) * constant
