"""Judging a task by a metric that the user names or gives."""

import torch
from torch import Tensor

from minrank.constructors import resolve
from minrank.data.batches import users_code
from minrank.data.metrics import Metric
from minrank.errors import MinrankError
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


def jittered(prediction: Tensor, y: Tensor) -> Tensor:
    """A constant has no correlation with anything, and some metrics are NaN for it."""
    noise = torch.randn(prediction.shape, generator=torch.Generator().manual_seed(0))
    return prediction + 1e-3 * noise * (y.std().nan_to_num() if y.is_floating_point() else 1)


def metric_criterion(
    metric: Metric,
    target: float | None,
    tolerance: float | None,
    guess: Tensor | None = None,
    y: Tensor | None = None,
) -> Criterion:
    """`guess` is a constant prediction of the targets `y`, if there is one that the metric takes.

    The usual tolerance is 0.01, and for an error in the targets' units, 1% of that guess's.
    """
    usual = _TOLERANCE
    if guess is not None and y is not None:
        prediction = jittered(guess, y)
        level, metric = metric.checked(prediction, y), metric.directed(prediction, y)
        if y.is_floating_point() and not metric.higher_is_better and level:
            usual = float(f"{_TOLERANCE * abs(level):.2g}")
    elif metric.higher_is_better is None or not (metric.higher_is_better or tolerance or target):
        raise MinrankError(
            f"Which way and on what scale the metric {metric.name} is better cannot be told from "
            "these targets. Give higher_is_better=, and tolerance= or target=."
        )
    return Criterion(
        metric=metric.name,
        target=target,
        maximize=bool(metric.higher_is_better),
        tolerance=tolerance or usual,
        absolute=True,
    )
