"""Losses and metrics of `(prediction, target)`, and the resamples that give a metric its interval."""

import math
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torchmetrics
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torchmetrics.functional.classification import multiclass_auroc, multiclass_f1_score

from minrank.data.batches import shapes, users_code
from minrank.errors import MinrankError, check_among
from minrank.signature import IGNORED

_RESAMPLES = 200
# Resamples of more numbers than this take fewer groups, though no fewer than these.
_MOST_RESAMPLED_NUMBERS, _FEWEST_RESAMPLED_GROUPS = 2**20, 200


def class_logits(prediction: Tensor, labels: Tensor) -> Tensor:
    """Return logits of the labels' shape, with the classes on one more axis at the end.

    The model may have them last, second as torch's losses do, or as one logit for two classes.
    """
    if (
        prediction.numel() == labels.numel()
        and prediction.squeeze().shape == labels.squeeze().shape
    ):
        one = prediction.reshape(labels.shape)
        return torch.stack([torch.zeros_like(one), one], -1)
    if prediction.shape[:-1].numel() == labels.numel() and (
        prediction.ndim <= 2 or prediction.shape[:-1] == labels.shape
    ):
        return prediction.reshape(*labels.shape, -1)
    if prediction.ndim > 2 and prediction.movedim(1, -1).shape[:-1] == labels.shape:
        return prediction.movedim(1, -1)
    raise _mismatch(prediction, labels)


def _like(target: Tensor, prediction: Tensor) -> Tensor:
    """Broadcasting [n, 1] against [n] would compare every prediction with every target."""
    if prediction.squeeze().shape != target.squeeze().shape:
        raise _mismatch(prediction, target)
    return prediction.reshape(target.shape)


def _mismatch(prediction: Tensor, target: Tensor) -> MinrankError:
    return MinrankError(
        f"The model's prediction, {shapes(prediction)}, does not fit the target, {shapes(target)}. "
        "Whole numbers need a logit for each class, and floats the same shape. Change the model's "
        "output, or give your own loss= and metric=."
    )


def usual_losses(prediction: Tensor, target: Tensor, *, binary: bool = False) -> Tensor:
    """Return each target's loss: cross-entropy for whole numbers, 0 where negative, and else squared error.

    With `binary`, floats are 0 or 1, and the prediction is their logit.
    """
    if target.is_floating_point():
        prediction, target = _like(target, prediction), target.to(prediction.dtype)
        if binary:
            return functional.binary_cross_entropy_with_logits(prediction, target, reduction="none")
        return (prediction - target).square()
    scores = class_logits(prediction, target).reshape(target.numel(), -1)
    labels = target.flatten().long()
    losses = functional.cross_entropy(scores, labels.where(labels >= 0, IGNORED), reduction="none")
    return losses.view(target.shape)


def _is_binary(target: Tensor) -> bool:
    return bool(((target == 0) | (target == 1)).all())


def _scored(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits and the label of each position that has one."""
    if target.is_floating_point() and not _is_binary(target):
        raise MinrankError("This metric needs labels, and the targets are numbers. Choose mae.")
    counts = target >= 0
    return class_logits(prediction, target)[counts], target[counts].long()


def accuracy(prediction: Tensor, target: Tensor) -> Tensor:
    scores, labels = _scored(prediction, target)
    return (scores.argmax(-1) == labels).double().mean()


def f1(prediction: Tensor, target: Tensor) -> Tensor:
    """The mean over the classes that occur or are predicted."""
    scores, labels = _scored(prediction, target)
    present, both = torch.stack([scores.argmax(-1), labels]).unique(return_inverse=True)
    return multiclass_f1_score(both[0], both[1], max(2, len(present)), "macro", validate_args=False)


def auroc(prediction: Tensor, target: Tensor) -> Tensor:
    """Each class that occurs against the rest, and the mean of those."""
    scores, labels = _scored(prediction, target)
    present, labels = labels.unique(return_inverse=True)
    if len(present) < 2:
        return torch.tensor(math.nan)
    chances = scores.double().softmax(-1)[:, present]
    return multiclass_auroc(chances, labels, len(present), "macro", validate_args=False)


def mae(prediction: Tensor, target: Tensor) -> Tensor:
    return (_like(target, prediction).double() - target).abs().mean()


NAMED = {"accuracy": accuracy, "f1": f1, "auroc": auroc, "mae": mae}


@dataclass(frozen=True)
class Metric:
    """A user's metric. It is given all predictions of a part at once, since F1 is no mean of batches."""

    function: Any
    name: str
    higher_is_better: bool | None
    """None until `directed` has found out."""

    @classmethod
    def of(cls, given: Any, higher_is_better: bool | None = None) -> "Metric":
        """Take a name in `NAMED`, a function of `(prediction, target)`, or a torchmetrics `Metric`."""
        known = getattr(given, "higher_is_better", None)
        if isinstance(given, str):
            check_among("metric", given, list(NAMED))
            given, known = NAMED[given], given != "mae"
        elif isinstance(given, type) or not callable(given):
            raise MinrankError(
                f"metric={given!r} is not a function of (prediction, target), or a torchmetrics "
                "Metric. If it is a class, give an instance."
            )
        named = getattr(given, "func", given)
        name = getattr(named, "__name__", type(named).__name__).replace("<lambda>", "metric")
        if isinstance(given, torchmetrics.Metric):
            given = given.clone().cpu()
        return cls(given, name, known if higher_is_better is None else higher_is_better)

    def __call__(self, prediction: Tensor, target: Tensor) -> float:
        function = self.function
        with warnings.catch_warnings(action="ignore"):
            if not isinstance(function, torchmetrics.Metric):
                return _number(self.name, function(prediction, target))
            if prediction.squeeze().shape == target.squeeze().shape:
                prediction = prediction.reshape(target.shape)
            elif ".classification." in type(function).__module__ and prediction.ndim > 2:
                prediction, target = _scored(prediction, target)
            function.reset()
            function.update(prediction, target)
            return _number(self.name, function.compute())

    def checked(self, prediction: Tensor, target: Tensor) -> float:
        """Return the metric, or say with the shapes and the user's line why there is none."""
        given = f"the prediction {shapes(prediction)} and the target {shapes(target)}"
        with users_code(f"The metric {self.name} cannot take {given}"):
            value = self(prediction, target)
        if math.isnan(value):
            raise MinrankError(
                f"The metric {self.name} is NaN on {given}. Make it return a number, also for a "
                "model that has not learned yet."
            )
        return value

    def directed(self, prediction: Tensor, target: Tensor) -> "Metric":
        """Find out which way is better, from perfect predictions in the form of these, and wrong ones."""
        if self.higher_is_better is not None:
            return self
        with suppress(Exception):  # The metric may refuse predictions that no model made.
            perfect = _perfect(prediction, target)
            order = torch.from_numpy(np.random.default_rng(0).permutation(len(perfect)))
            best = self(perfect, target)
            gains = [best - self(wrong, target) for wrong in (perfect[order], prediction)]
            if any(gains) and (all(g >= 0 for g in gains) or all(g <= 0 for g in gains)):
                return Metric(self.function, self.name, sum(gains) > 0)
        raise MinrankError(
            f"It is not clear which way the metric {self.name} is better. Give higher_is_better=."
        )

    def span(self, prediction: Tensor, target: Tensor) -> float:
        """Return how far a metric of classes falls from all right to all wrong. Others never jump."""
        if target.is_floating_point() and not _is_binary(target):
            return 0.0
        with suppress(Exception):  # The metric may refuse predictions that no model made.
            perfect = _perfect(prediction, target)
            return abs(self(perfect, target) - self(-perfect, target))
        return 0.0

    def resamples(
        self, prediction: Tensor, target: Tensor, groups: NDArray[np.int64] | None = None
    ) -> NDArray[np.float64]:
        """Return the metric on resamples that are the same for every model, and so can be paired."""
        return resampled(lambda own, rows: self(own, target[rows]), prediction, target, groups)


def _number(name: str, value: Any) -> float:
    if isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,)):
        return float(value.item() if hasattr(value, "item") else value)
    raise MinrankError(f"The metric {name} returns {shapes(value)}. Make it return one number.")


def _perfect(prediction: Tensor, target: Tensor) -> Tensor:
    if prediction.numel() == target.numel():
        right = target.to(prediction.dtype).reshape(prediction.shape)
        return 10 * right - 5 if _is_binary(right) else right
    perfect = torch.full_like(prediction, -5).contiguous()
    class_logits(perfect, target).scatter_(-1, target.long().clamp(min=0)[..., None], 5)
    return perfect


def joined(pairs: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, NDArray[np.int64]]:
    """Join the predictions and targets of many batches. Return too the example that each row is of.

    Where the batches differ in length, each position becomes a row of length 1, so that nothing is padded.
    """
    predictions, targets = map(list, zip(*pairs, strict=True))
    if len({target.shape[1:] for target in targets}) == 1:
        return torch.cat(predictions), torch.cat(targets), np.arange(sum(map(len, targets)))
    lengths = [target.shape[1] for target in targets for _ in range(len(target))]
    return (
        torch.cat([own.flatten(0, 1)[:, None] for own in predictions]),
        torch.cat([own.flatten(0, 1)[:, None] for own in targets]),
        np.repeat(np.arange(len(lengths)), lengths),
    )


def resampled(
    metric: Callable[[Tensor, Tensor], float],
    prediction: Tensor,
    target: Tensor,
    groups: NDArray[np.int64] | None = None,
) -> NDArray[np.float64]:
    """Return `metric(prediction[rows], rows)` on bootstrap resamples of the groups, numbered from 0."""
    rows = np.arange(len(prediction))
    groups, value = rows if groups is None else groups, metric(prediction, torch.from_numpy(rows))
    if not target.dtype.is_floating_point and prediction.shape[:-1] == target.shape:
        # One more sequence, answered wrongly, so that a few right answers do not pass for certainty.
        prediction = torch.cat([prediction, prediction[:1].roll(1, dims=-1)])
        groups, rows = np.append(groups, groups.max() + 1), np.append(rows, 0)
    rng, count, found = np.random.default_rng(0), int(groups.max()) + 1, []
    affordable = count * _MOST_RESAMPLED_NUMBERS // prediction.numel()
    size = min(count, max(_FEWEST_RESAMPLED_GROUPS, affordable))
    for _ in range(_RESAMPLES):
        times = np.bincount(rng.integers(count, size=size), minlength=count)[groups]
        drawn = np.repeat(np.arange(len(groups)), times)
        try:
            found.append(metric(prediction[drawn], torch.from_numpy(rows[drawn])))
        except (ValueError, ZeroDivisionError):  # Such as an area under a curve, with one class.
            found.append(math.nan)
    # A resample on which the metric is undefined counts as the farthest of the others.
    deviations = (np.array(found) - value) * math.sqrt(size / count)
    defined = deviations[np.isfinite(deviations)]
    farthest = defined[abs(defined).argmax()] if len(defined) else math.inf
    return value + np.where(np.isfinite(deviations), deviations, farthest)
