"""What the intervals of a verdict need to know of a finished model."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minrank.models.base import Model
from minrank.signature import Split
from minrank.store.run import Scores
from minrank.tasks.base import Task, take
from minrank.training.evaluation import groups_of, measure, predictions
from minrank.training.parts import Parts

_RESAMPLES = 200
# So many sequences lack a loss that one in a hundred has with a chance of 2%.
_SEEN_SEQUENCES = 400


def score_parts(
    model: Model, task: Task, parts: Parts, device: torch.device
) -> tuple[dict[str, float], dict[str, float], Scores]:
    """Return the metrics on the validation part and on the test part, and the scores to store."""
    assert parts.test is not None
    validation, scores = score(model, task, parts.validation, device, "validation")
    test, test_scores = score(model, task, parts.test, device, "test")
    missing = _SEEN_SEQUENCES - len(parts.validation["x"]) - len(parts.test["x"])
    # A lone training sequence says nothing of the spread of a group's mean.
    if missing > 1 and "group" not in parts.test and parts.train.keys() == parts.test.keys():
        rows = np.random.default_rng(0).permutation(len(parts.train["x"]))[:missing]
        some = take(parts.train, torch.from_numpy(rows))
        if (training := measure(model, task, some, device, scores=True).scores) is not None:
            scores["training"] = training
    return validation, test, scores | test_scores


def score(
    model: Model, task: Task, split: Split, device: torch.device, name: str
) -> tuple[dict[str, float], Scores]:
    """Return the metrics on one part of the data, and its scores under that part's `name`."""
    measured = measure(model, task, split, device, scores=True)
    value = measured.metrics.get(task.criterion.metric, math.nan)
    scores: Scores = {name: np.full(len(split["x"]), value)}
    if measured.scores is not None:
        scores[name] = measured.scores
    elif math.isfinite(value):
        scores[f"{name}_resampled"] = _resampled(model, task, split, device, value)
    if "group" in split:
        scores[f"{name}_groups"] = groups_of(split).astype(np.float64)
    return measured.metrics, scores


@torch.no_grad()
def _resampled(
    model: Model, task: Task, split: Split, device: torch.device, value: float
) -> NDArray[np.float64]:
    """Return the metric on bootstrap resamples of the groups. Every run gets the same resamples."""
    prediction = torch.cat([own for own, _ in predictions(model, task, split, device)])
    groups, rows = groups_of(split), np.arange(len(prediction))
    if not split["y"].is_floating_point() and prediction.shape[:-1] == split["y"].shape:
        # One more sequence, answered wrongly, so that a few right answers do not pass for certainty.
        prediction = torch.cat([prediction, prediction[:1].roll(1, dims=-1)])
        groups, rows = np.append(groups, groups.max() + 1), np.append(rows, 0)
    rng, count, found = np.random.default_rng(0), groups.max() + 1, []
    for _ in range(_RESAMPLES):
        times = np.bincount(rng.integers(count, size=count), minlength=count)[groups]
        drawn = np.repeat(np.arange(len(groups)), times)
        found.append(_metric(task, prediction[drawn], take(split, torch.from_numpy(rows[drawn]))))
    # A resample on which the metric is undefined counts as the farthest of the others.
    deviations = np.array(found) - value
    defined = deviations[np.isfinite(deviations)]
    farthest = defined[abs(defined).argmax()] if len(defined) else math.inf
    return value + np.where(np.isfinite(deviations), deviations, farthest)


def _metric(task: Task, prediction: Tensor, batch: Split) -> float:
    name = task.criterion.metric
    try:
        measured = {"loss": task.loss(prediction, batch).item()} | task.metrics(prediction, batch)
    except (ValueError, ZeroDivisionError):  # Such as an area under a curve, with one class drawn.
        return math.nan
    scale = task.units.loss_scale if task.units and name == "loss" else 1.0
    return scale * float(measured[name])
