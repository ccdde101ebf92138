"""When a run ends. Each rule reads only the run's own history."""

import math

from minrank.config.run_settings import RunSettings
from minrank.store.run import OVERFITTED, History, Status
from minrank.tasks.base import Criterion

_BLOWN_UP = 100.0
_CLEAR = 0.5
_FAR = 10.0
_FLAT = 0.01
# Under 3% of a cosine schedule's summed learning rate comes after this fraction of its steps.
_LATE = 0.75
# Standard errors by which a run must pass the target, so that other data are likely to confirm it.
SAFE_MARGIN = 2.5
_OVERFIT = 0.05
_BY_HEART = 100.0


def is_solved(criterion: Criterion, value: float) -> bool | None:
    if criterion.target is None:
        return None
    return value >= criterion.target if criterion.maximize else value <= criterion.target


def best_row(criterion: Criterion, history: History) -> dict[str, float]:
    """Return the evaluation with the best metric, and among equals the least loss."""
    sign = -1 if criterion.maximize else 1
    finite = [row for row in history if math.isfinite(row.get(criterion.metric, math.nan))]
    return min(
        finite or history[:1], key=lambda row: (sign * row.get(criterion.metric, 0), _loss(row))
    )


def _loss(row: dict[str, float]) -> float:
    """The held-out loss that compares with train_loss. `loss` may weigh Y's columns by their units."""
    return row.get("scaled_loss", row["loss"])


def ending(
    spec: RunSettings, criterion: Criterion, history: History
) -> tuple[Status, str | None] | None:
    """Return the status and its cause if the run is over."""
    first, last = history[0], history[-1]
    step = int(last["step"])
    if not math.isfinite(last["loss"]) or not math.isfinite(last.get("train_loss", 0.0)):
        return "diverged", f"the loss was not finite by step {step}; try a lower optimizer.lr"
    if step >= spec.trainer.max_steps:
        if _loss(last) > _BLOWN_UP * _loss(first) > 0:
            return "diverged", (
                f"the held-out loss grew from {_loss(first):.3g} to {_loss(last):.3g}; "
                "try a lower optimizer.lr"
            )
        return "ok", None
    if not spec.trainer.early_stop:
        return None
    if spec.trainer.validation and (
        _overfits(spec, criterion, history) or _knows_by_heart(spec, criterion, history)
    ):
        return "ok", OVERFITTED
    if spec.trainer.start_from and _safely_solved(criterion, last):
        return "ok", "stopped early: solved"
    # With no target, the verdict compares the best losses, so a run that improves needs its whole budget.
    if criterion.target is not None and len(history) > 2:
        chooses = spec.trainer.validation or spec.trainer.start_from
        if all(_clearly_solved(criterion, row[criterion.metric]) for row in history[-2:]) and (
            not chooses or _safely_solved(criterion, last)
        ):
            return "ok", "stopped early: solved"
        if _out_of_reach(spec, criterion, history):
            return "ok", "stopped early: flat and far from the target, with the learning rate spent"
    return None


def _clearly_solved(criterion: Criterion, value: float) -> bool:
    assert criterion.target is not None
    return value >= criterion.target if criterion.maximize else value <= _CLEAR * criterion.target


def _safely_solved(criterion: Criterion, row: dict[str, float]) -> bool:
    margin = SAFE_MARGIN * row.get("standard_error", 0.0)
    return bool(
        is_solved(criterion, row[criterion.metric] + (-margin if criterion.maximize else margin))
    )


def _overfits(spec: RunSettings, criterion: Criterion, history: History) -> bool:
    """For a quarter of the budget, the loss has been well over its best, and twice the training loss."""
    best, since = best_row(criterion, history), history[-1]["step"] - spec.trainer.max_steps / 4
    recent = [row for row in history if row["step"] > since]
    return (
        best["step"] <= since
        and len(recent) > 2
        and all(
            _loss(row) > max((1 + _OVERFIT) * _loss(best), 2 * row.get("train_loss", math.inf))
            for row in recent
        )
    )


def _knows_by_heart(spec: RunSettings, criterion: Criterion, history: History) -> bool:
    """The training loss is a sliver of the loss, so hardly any gradient is left, and the run is flat.

    That must last for a twentieth of the budget, and for two evaluations.
    """
    if len(history) < 3:
        return False
    since = min(history[-1]["step"] - spec.trainer.max_steps / 20, history[-3]["step"])
    earlier = [row for row in history if row["step"] <= since]
    recent = history[len(earlier) :]
    if not earlier or any(_loss(r) <= _BY_HEART * r.get("train_loss", math.inf) for r in recent):
        return False
    before, now = (best_row(criterion, rows)[criterion.metric] for rows in (earlier, history))
    return now <= before if criterion.maximize else now >= (1 - _FLAT) * before


def _out_of_reach(spec: RunSettings, criterion: Criterion, history: History) -> bool:
    """Give up only on a run that has learned, levelled off, and has no learning rate left.

    A run still on its starting plateau may yet leave it, and so may any run at a constant rate.
    """
    assert criterion.target is not None
    budget, step = spec.trainer.max_steps, history[-1]["step"]
    if criterion.maximize or spec.optimizer.schedule != "cosine" or step < _LATE * budget:
        return False
    recent = [row[criterion.metric] for row in history if row["step"] >= step - budget / 4]
    return (
        len(recent) > 2
        and min(recent) > _FAR * criterion.target
        and max(recent) < (1 + _FLAT) * min(recent)
        and max(recent) < (1 - 5 * _FLAT) * history[0][criterion.metric]
    )
