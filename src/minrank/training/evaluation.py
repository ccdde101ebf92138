"""Measures a model on one part of the data, in bounded memory."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minrank.models.base import Model, predict
from minrank.signature import Split
from minrank.tasks.base import Task, scored_counts, take
from minrank.training.parts import has_position_means

EVALUATION_NUMBERS = 2**22
"""The most activations that evaluation holds at once, unless a few sequences take more."""

_FEWEST_AT_ONCE = 4
_ROUNDING = 1e-3


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, float]
    """The loss in the data's units and, if the predictions are finite, the task's own metrics."""
    is_finite: bool
    scores: NDArray[np.float64] | None = None
    """A number for each sequence. Their mean is the criterion's metric, and their spread its noise."""


@torch.no_grad()
def measure(
    model: Model, task: Task, split: Split, device: torch.device, *, scores: bool
) -> Measured:
    """`scores` also asks for those, and their standard error, if the metric is a mean of them."""
    metric, totals, count = task.criterion.metric, defaultdict[str, float](float), 0.0
    by_sequence, is_finite = [], True
    for prediction, batch in predictions(model, task, split, device):
        found = {"loss": task.loss(prediction, batch).item()}
        is_finite = is_finite and bool(prediction.sum().isfinite())
        if is_finite:
            found |= task.metrics(prediction, batch)
        weight = float(scored_counts(batch).sum()) if has_position_means(task) else 1.0
        count += weight
        for name, value in found.items():
            totals[name] += weight * float(value)
        if scores and (own := task.sequence_scores(prediction, batch, metric)):
            by_sequence.append(own)
    scale = task.units.loss_scale if task.units else 1.0
    metrics = {name: total / (count or 1) for name, total in totals.items()}
    metrics["loss"] *= scale
    if not is_finite or not by_sequence:
        return Measured(metrics if is_finite else {"loss": metrics["loss"]}, is_finite)
    values, weights = (torch.cat(part).double() for part in zip(*by_sequence, strict=True))
    if metric == "loss":
        values = scale * values
    mean = (values * weights).sum() / weights.sum()
    if not math.isclose(mean, metrics[metric], rel_tol=_ROUNDING):
        # Such as a task's own loss that is a root mean square, or its own balanced accuracy.
        return Measured(metrics, is_finite)
    # The first-order effect of each sequence on a weighted mean.
    effects = ((values - mean) * weights / weights.mean()).numpy()
    by_group = np.bincount(groups_of(split), weights=effects)
    metrics["standard_error"] = float(np.linalg.norm(by_group)) / len(effects)
    return Measured(metrics, is_finite, metrics[metric] + effects)


def groups_of(split: Split) -> NDArray[np.int64]:
    """Return each sequence's group, numbered from 0. Sequences of different groups are independent."""
    if "group" not in split:
        return np.arange(len(split["x"]))
    return np.unique(split["group"].numpy(), return_inverse=True)[1]


def activations(model: Model, split: Split) -> int:
    """Return about how many numbers the model holds for one sequence of this data."""
    signature, numbers = model.signature, model.activations()
    if "at" in split:
        numbers -= 4 * (signature.seq_len - split["at"].shape[1]) * signature.output_size
    longer = max(1, split["x"].shape[1] / signature.seq_len)
    return max(1, int(numbers * longer**2))


def sequences_at_once(model: Model, split: Split) -> int:
    return max(_FEWEST_AT_ONCE, EVALUATION_NUMBERS // activations(model, split))


def predictions(
    model: Model, task: Task, split: Split, device: torch.device
) -> Iterator[tuple[Tensor, Split]]:
    """Yield a batch at a time if the task's measurements can be averaged, and else all at once."""
    rows = torch.arange(len(split["x"])).split(sequences_at_once(model, split))
    batches = (take(split, own) for own in rows)
    predicted = ((predict(model, inputs_on(batch, device)).cpu(), batch) for batch in batches)
    if has_position_means(task):
        yield from predicted
    else:
        yield torch.cat([prediction for prediction, _ in predicted]), split


def inputs_on(batch: Split, device: torch.device) -> Split:
    return {name: batch[name].to(device) for name in ("x", "at") if name in batch}
