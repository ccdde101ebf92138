"""Judging a task by a metric that the user names or gives."""

from torch import Tensor

from minrank.constructors import resolve
from minrank.data.batches import users_code
from minrank.data.metrics import Metric
from minrank.tasks.base import Criterion

_TOLERANCE = 0.01
# A run's own measurements, which a metric of the same name would replace.
_TAKEN = ("loss", "train_loss", "relative_loss", "step", "steps", "objective", "rank", "solved")


def named_metric(name: str, higher_is_better: bool | None) -> Metric:
    """`name` is one of ours, or the import path of a function or a torchmetrics `Metric`."""
    with users_code(f"task.metric={name} cannot be imported"):
        metric = Metric.of(resolve(name) if "." in name else name, higher_is_better)
    if metric.name in _TAKEN:
        return Metric(metric.function, "metric", metric.higher_is_better)
    return metric


def metric_criterion(
    metric: Metric, target: float | None, tolerance: float | None, guess: Tensor, y: Tensor
) -> Criterion:
    """`guess` is a prediction of the targets `y` that knows nothing of the inputs.

    The usual tolerance is 0.01, and for an error in the targets' units, 1% of that guess's.
    """
    level = metric.checked(guess, y)
    maximize = bool(metric.directed(guess, y).higher_is_better)
    has_units = y.is_floating_point() and not maximize and level
    usual = float(f"{_TOLERANCE * abs(level):.2g}") if has_units else _TOLERANCE
    return Criterion(
        metric=metric.name,
        target=target,
        maximize=maximize,
        tolerance=tolerance or usual,
        absolute=True,
    )
