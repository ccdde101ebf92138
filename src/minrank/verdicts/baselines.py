"""Whether the reference of a relative verdict is competent, and whether its attention helps."""

import statistics
from dataclasses import replace
from typing import Literal

from minrank.store.run import Run
from minrank.verdicts import statements as says
from minrank.verdicts.evidence import Evidence, HeldOut
from minrank.verdicts.intervals import student_margin
from minrank.verdicts.rules import SizeResult, against_reference, reference_runs

_LEAST_EXPLAINED = 0.05
"""A model that removes less of a constant guess's loss has learned nothing."""

_MOST_GAIN_FORGONE, _MOST_TIMES_THE_ERROR = 0.25, 1.5


def baseline_losses(evidence: Evidence) -> dict[str, float | None]:
    """Return each baseline's test loss in the data's units, or None where there is no such baseline."""
    names = ["constant", *evidence.fits.keys() & {"last_value"}, "linear"]
    fitted = {name: evidence.fits.get(name, {}).get("loss") for name in names}
    return fitted | {"no_attention": mean_loss(control_runs(evidence))}


def accuracies(evidence: Evidence) -> dict[str, float]:
    """Return the test accuracy of the `reference` and of each baseline, if the targets are labels."""
    trained = {"reference": reference_runs(evidence), "no_attention": control_runs(evidence)}
    each = {name: [run.metrics.get("accuracy") for run in runs] for name, runs in trained.items()}
    each |= {name: [fit.get("accuracy")] for name, fit in reversed(evidence.fits.items())}
    known = {name: [own for own in values if own is not None] for name, values in each.items()}
    return {
        name: statistics.fmean(own) for name, own in known.items() if own and known["reference"]
    }


def without_attention_so_far(evidence: Evidence) -> SizeResult | None:
    """Compare the control with the reference on the validation set, which a search may read."""
    controls = control_runs(evidence)
    if not controls or not _have_intervals(evidence):
        return None
    return against_reference(evidence, controls, reference_runs(evidence), "validation")


def mean_loss(runs: list[Run]) -> float | None:
    losses = [run.loss for run in runs if run.loss is not None]
    return statistics.fmean(losses) if losses else None


def control_runs(evidence: Evidence) -> list[Run]:
    """Return the seeds without attention, trained in the way that did best on the validation set."""
    controls = replace(evidence, runs=evidence.controls)
    return reference_runs(controls) if controls.by_size else []


def weak_reference(evidence: Evidence, part: HeldOut) -> says.WeakReference | None:
    """Say if a baseline does so much better than the reference that no size can be judged."""
    reference, controls = reference_runs(evidence), control_runs(evidence)
    if _far_worse_than_linear(evidence, reference, part):
        return says.WeakReference(baseline="linear", size=max(evidence.by_size))
    if controls and (
        _far_worse(evidence, reference, evidence.mean(controls, part), part)
        or (
            _have_intervals(evidence)
            and against_reference(evidence, reference, controls, part).misses
        )
    ):
        return says.WeakReference(baseline="no_attention", size=max(evidence.by_size))
    return None


def trails_linear(evidence: Evidence) -> bool:
    linear = evidence.fits.get("linear")
    value = evidence.mean(reference_runs(evidence), "test")
    return linear is not None and evidence.sign * (value - linear["test"]) > evidence.slack


def nothing_learned(evidence: Evidence) -> says.NothingLearned | None:
    sample = evidence.sample(evidence.best(evidence.usable_runs), "test")
    if (gain := explained(evidence, sample.estimate)) is None:
        return None
    lead = (_constant_metric(evidence, "test") or 0) - sample.estimate
    if gain.fraction < _LEAST_EXPLAINED or lead <= student_margin(sample):
        return says.NothingLearned(explained=gain, by_chance=gain.fraction >= _LEAST_EXPLAINED)
    return None


def no_better_than_chance(evidence: Evidence) -> says.NoBetterThanChance | None:
    """The same for a metric that is better when higher. Random guesses beat a constant's F1."""
    best = evidence.best(evidence.usable_runs)
    levels = [evidence.by_chance(best), _constant_metric(evidence, "test")]
    chance = max((level for level in levels if level is not None), default=None)
    value, margin = evidence.value(best), student_margin(evidence.sample(best, "test"))
    if evidence.sign < 0 and chance is not None and value - chance <= max(margin, evidence.slack):
        return says.NoBetterThanChance(value=value, chance=chance)
    return None


def explained(evidence: Evidence, loss: float) -> says.Explained | None:
    constant = _constant_metric(evidence, "test")
    if evidence.criterion["maximize"] or not constant or constant < 0:
        return None
    is_text = evidence.runs[0].settings.get("task._target_") == "minrank.Text"
    return says.Explained(
        fraction=1 - loss / constant, of_variance=evidence.by_variance, of_text=is_text
    )


def without_attention(evidence: Evidence) -> says.WithoutAttention | None:
    """Compare the control with the reference. The one that comes out ahead must be competent."""
    reference, controls = reference_runs(evidence), control_runs(evidence)
    if not controls:
        return None
    value, lower, upper = evidence.mean(controls, "test"), None, None
    if _have_intervals(evidence):
        result = against_reference(evidence, controls, reference, "test")
        as_well, worse = result.meets, result.misses
        value, lower, upper = result.interval.estimate, result.interval.lower, result.interval.upper
    else:
        as_well = evidence.sign * (value - evidence.mean(reference, "test")) <= evidence.slack
        worse = not as_well
    outcome: Literal["as well", "worse", "undecided", "too weak"] = "undecided"
    if as_well or worse:
        outcome = "as well" if as_well else "worse"
    better = controls if as_well else reference
    # With no linear fit, nothing vouches for a control that a failed reference makes look good.
    unchecked = "linear" not in evidence.fits and weak_reference(evidence, "test")
    if unchecked or _far_worse_than_linear(evidence, better, "test"):
        outcome = "too weak"
    return says.WithoutAttention(value=value, lower=lower, upper=upper, outcome=outcome)


def _constant_metric(evidence: Evidence, part: HeldOut) -> float | None:
    """The task's own figure for the test set comes first, since its tolerance is a fraction of that."""
    stated: float | None = evidence.criterion["baseline"]
    fitted = evidence.fits.get("constant", {}).get(part)
    return (stated or fitted) if part == "test" else (fitted or stated)


def _have_intervals(evidence: Evidence) -> bool:
    return replace(evidence, runs=[*evidence.runs, *evidence.controls]).has_test_set


def _far_worse_than_linear(evidence: Evidence, runs: list[Run], part: HeldOut) -> bool:
    linear = evidence.fits.get("linear")
    return linear is not None and _far_worse(evidence, runs, linear[part], part)


def _far_worse(evidence: Evidence, runs: list[Run], rival: float, part: HeldOut) -> bool:
    """Whether the runs forgo much of what the rival gains on a constant, or have far more error.

    A cross-entropy is a logarithm already, so only other losses are compared by their ratio.
    """
    constant, value = _constant_metric(evidence, part), evidence.mean(runs, part)
    gap = evidence.sign * (value - rival)
    if constant is None or gap <= evidence.slack:
        return False
    gain = evidence.sign * (constant - rival)
    is_error = evidence.sign > 0 and (runs[0].signature or {}).get("outputs") == "vectors"
    return gain > _LEAST_EXPLAINED * abs(constant) and (
        gap > _MOST_GAIN_FORGONE * gain or (is_error and value > _MOST_TIMES_THE_ERROR * rival > 0)
    )
