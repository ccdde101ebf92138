"""Measures a model on a run's validation or test set, in bounded memory, and scores it for intervals."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from minrank.config.run_settings import RunSettings
from minrank.data.batches import call
from minrank.data.metrics import joined, resampled
from minrank.models.backbone import Backbone
from minrank.models.base import Model, predict
from minrank.models.user import UserModel
from minrank.signature import IGNORED, Split
from minrank.store.run import Scores
from minrank.tasks.base import Task, loaded, scored_counts, take
from minrank.tasks.forecasts import examples
from minrank.tasks.loaders import Stream
from minrank.tasks.overlaps import OverlapTask
from minrank.training import processes
from minrank.training.own_batches import predicted

_LABELS_AT_ONCE = 2**18
EVALUATION_NUMBERS = 2**22
"""The most activations that evaluation holds at once, unless a few sequences take more."""
_FEWEST_AT_ONCE = 4
_ROUNDING = 1e-3
_SHUFFLES = 5
# So many sequences lack a loss that one in a hundred has with a chance of 2%.
_SEEN_SEQUENCES = 400


@dataclass(frozen=True)
class RunData:
    train: Split
    validation: Split
    """What is measured during training."""
    test: Split | None = None
    """What is read once, at the end. Without it the validation set is the held-out data."""

    def batched(self, size: int) -> "RunData":
        """Return a user's Datasets in batches of this size."""
        if not isinstance(self.train, Stream):
            return self
        streams: Any = filter(None, (self.train, self.validation, self.test))
        return RunData(*(Stream(own, own.part.batched(size)) for own in streams))


_known: WeakKeyDictionary[Task, dict[tuple[float | None, bool], RunData]] = WeakKeyDictionary()


def splits_of(task: Task, model: Model, validation: float | None) -> RunData:
    """Runs on one task use the same splits, which are made once."""
    known, key = _known.setdefault(task, {}), (validation, _can_narrow(model, task))
    if key not in known:
        splits = task.splits if validation is None else task.train_validation_test(validation)
        known[key] = RunData(*(narrowed(split, model, task) for split in splits))
    return known[key]


def narrowed(split: Split, model: Model, task: Task) -> Split:
    """Where few positions are scored, list those as `at` and keep only their targets.

    The model then predicts only there, which saves most of a step with a large vocabulary.
    """
    if not _can_narrow(model, task) or not isinstance(split["y"], Tensor):
        return split
    if isinstance(task, OverlapTask):
        return split | {"at": torch.tensor(task.only_scored).repeat(len(split["x"]), 1)}
    # In pieces, since a text's labels are overlapping views, far larger than their storage.
    length, most = split["y"].shape[1], 0
    pieces = split["y"].split(max(1, _LABELS_AT_ONCE // length))
    for piece in pieces:
        most = max(most, int((piece != IGNORED).sum(1).max()))
        if 2 * most > length:
            return split
    at = torch.empty(len(split["y"]), most, dtype=torch.long)
    for piece, places in zip(pieces, at.split(len(pieces[0])), strict=True):
        places.copy_((piece == IGNORED).to(torch.uint8).argsort(dim=1, stable=True)[:, :most])
    return split | {"at": at, "y": split["y"].gather(1, at)}


def has_position_means(task: Task) -> bool:
    return all(hasattr(method, "is_position_mean") for method in (task.loss, task.metrics))


def _can_narrow(model: Model, task: Task) -> bool:
    """A user's own forward, steps or objective may rely on a prediction at each position."""
    cls, signature = type(model), model.signature
    if (
        cls.forward is not Backbone.forward
        or (cls.training_step, cls.validation_step) != (Model.training_step, Model.validation_step)
        or type(task).train_dataloader is not Task.train_dataloader
    ):
        return False
    if isinstance(task, OverlapTask):
        return task.only_scored is not None
    return (
        signature.outputs == "labels"
        and not signature.per_sequence
        and has_position_means(task)
        and type(task).objective is Task.objective
    )


@dataclass(frozen=True)
class Measured:
    metrics: dict[str, float]
    """The loss in the data's units and, if the predictions are finite, the task's own metrics."""
    is_finite: bool
    scores: NDArray[np.float64] | None = None
    """A number for each sequence. Their mean is the criterion's metric, and their spread its noise."""
    count: int = 0
    """The sequences."""


@torch.no_grad()
def measure(
    model: Model, task: Task, split: Split, device: torch.device, *, scores: bool
) -> Measured:
    """`scores` also asks for those, and their standard error, if the metric is a mean of them."""
    metric, totals, count = task.criterion.metric, defaultdict[str, float](float), 0.0
    by_sequence, is_finite, sequences = [], True, 0
    for own in _by_parts(model, task, split, device, scores):
        is_finite, count = is_finite and own.is_finite, count + own.weight
        sequences += own.sequences
        for name, value in own.metrics.items():
            totals[name] += own.weight * value
        by_sequence += [own.scores] if own.scores else []
    scale = task.units.loss_scale if task.units else 1.0
    metrics = {name: total / (count or 1) for name, total in totals.items()}
    metrics["loss"] *= scale
    if not is_finite or not by_sequence:
        return Measured(
            metrics if is_finite else {"loss": metrics["loss"]}, is_finite, count=sequences
        )
    values, weights = (torch.cat(part).double() for part in zip(*by_sequence, strict=True))
    if metric == "loss":
        values = scale * values
    mean = (values * weights).sum() / weights.sum()
    if not math.isclose(mean, metrics[metric], rel_tol=_ROUNDING):
        # Such as a task's own loss that is a root mean square, or its own balanced accuracy.
        return Measured(metrics, is_finite, count=sequences)
    # The first-order effect of each sequence on a weighted mean.
    effects = ((values - mean) * weights / weights.mean()).numpy()
    by_group = np.bincount(groups_of(split, sequences), weights=effects)
    metrics["standard_error"] = float(np.linalg.norm(by_group)) / len(effects)
    return Measured(metrics, is_finite, metrics[metric] + effects, sequences)


@dataclass(frozen=True)
class _Part:
    """The measurements of one batch."""

    metrics: dict[str, float]
    is_finite: bool
    weight: float
    sequences: int
    scores: tuple[Tensor, Tensor] | None


def _by_parts(
    model: Model, task: Task, split: Split, device: torch.device, scores: bool
) -> list[_Part]:
    """Go by batches if the task's measurements can be averaged. A run's processes then take turns."""

    def measured(prediction: Tensor, batch: Split) -> _Part:
        found = {"loss": task.loss(prediction, batch).item()}
        if is_finite := bool(prediction.sum().isfinite()):
            found |= task.metrics(prediction, batch)
        return _Part(
            {name: float(value) for name, value in found.items()},
            is_finite,
            float(scored_counts(batch).sum()) if has_position_means(task) else 1.0,
            int(batch["example"][-1]) + 1 if "example" in batch else len(prediction),
            task.sequence_scores(prediction, batch, task.criterion.metric) if scores else None,
        )

    if has_position_means(task):
        own = _by_batch(model, task, split, device, processes.own_turns)
        return processes.in_turn(list(starmap(measured, own)))
    prediction, whole = _all_at_once(model, task, split, device)
    return [measured(prediction, loaded(whole))]


def groups_of(split: Split, count: int) -> NDArray[np.int64]:
    """Return each sequence's group, numbered from 0. Sequences of different groups are independent."""
    if isinstance(split, Stream):
        return split.part.groups(count)
    if "group" not in split:
        return np.arange(count)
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


def _by_batch(
    model: Model,
    task: Task,
    split: Split,
    device: torch.device,
    chosen: Callable[[Iterable[Any]], Iterator[Any]] = iter,
) -> Iterator[tuple[Tensor, Split]]:
    if isinstance(split, Stream):
        return (predicted(model, task, batch, device) for batch in chosen(split.part))
    rows = torch.arange(len(split["x"])).split(sequences_at_once(model, split))
    batches = (take(split, own) for own in chosen(rows))
    return ((predict(model, inputs_on(batch, device)).cpu(), batch) for batch in batches)


def _all_at_once(
    model: Model, task: Task, split: Split, device: torch.device
) -> tuple[Tensor, Split]:
    """Of a stream only the targets are kept, with the `example` that each row is of."""
    batches = _by_batch(model, task, split, device)
    if not isinstance(split, Stream):
        return torch.cat([prediction for prediction, _ in batches]), split
    prediction, y, examples = joined((own, batch["y"]) for own, batch in batches)
    return prediction, {"y": y, "example": torch.from_numpy(examples)}


def inputs_on(batch: Split, device: torch.device) -> Split:
    return {name: batch[name].to(device) for name in ("x", "at") if name in batch}


def score_splits(
    model: Model, task: Task, splits: RunData, device: torch.device
) -> tuple[dict[str, float], dict[str, float], Scores]:
    """Return the metrics on the validation set and on the test set, and the scores to store."""
    assert splits.test is not None
    validation, scores = score(model, task, splits.validation, device, "validation")
    test, test_scores = score(model, task, splits.test, device, "test")
    if task.signature.horizon:
        test_scores |= examples(lambda x: model(x.to(device)).cpu(), task, splits.test)
    missing = _SEEN_SEQUENCES - len(splits.validation["x"]) - len(splits.test["x"])
    # A lone training sequence says nothing of the spread of a group's mean.
    is_alike = "group" not in splits.test and splits.train.keys() == splits.test.keys()
    is_alike = is_alike and not task.streams
    if missing > 1 and is_alike and isinstance(splits.train["x"], Tensor):  # Not too large to load.
        rows = np.random.default_rng(0).permutation(len(splits.train["x"]))[:missing]
        some = take(splits.train, torch.from_numpy(rows))
        if (training := measure(model, task, some, device, scores=True).scores) is not None:
            scores["training"] = training
    return validation, test, scores | test_scores


def score(
    model: Model, task: Task, split: Split, device: torch.device, name: str
) -> tuple[dict[str, float], Scores]:
    """Return the metrics on one split, and its scores under `name`."""
    measured = measure(model, task, split, device, scores=True)
    value = measured.metrics.get(task.criterion.metric, math.nan)
    scores: Scores = {name: np.full(measured.count, value)}
    if measured.scores is not None:
        scores[name] = measured.scores
    elif math.isfinite(value):
        scores |= _resamples(model, task, split, device, name)
    if "group" in split or (isinstance(split, Stream) and split.part.span > 1):
        scores[f"{name}_groups"] = groups_of(split, measured.count).astype(np.float64)
    return measured.metrics, scores


@torch.no_grad()
def _resamples(model: Model, task: Task, split: Split, device: torch.device, name: str) -> Scores:
    """Return the metric on bootstrap resamples of the groups, and on shuffled predictions."""
    prediction, whole = _all_at_once(model, task, split, device)
    rows = torch.arange(len(prediction))
    examples = whole["example"] if task.streams else rows
    groups = groups_of(split, int(examples[-1]) + 1)[examples.numpy()]

    def metric(own: Tensor, rows: Tensor) -> float:
        return _metric(task, own, take(whole, rows))

    scores = {f"{name}_resampled": resampled(metric, prediction, whole["y"][:], groups)}
    if task.criterion.maximize and name == "test":
        orders = (np.random.default_rng(seed).permutation(len(rows)) for seed in range(_SHUFFLES))
        scores["test_shuffled"] = np.array([metric(prediction[own], rows) for own in orders])
    return scores


def _metric(task: Task, prediction: Tensor, batch: Split) -> float:
    name = task.criterion.metric
    measured = task.metrics(prediction, batch)
    if name not in measured:
        measured = {"loss": task.loss(prediction, batch).item()}
    scale = task.units.loss_scale if task.units and name == "loss" else 1.0
    return scale * float(measured[name])


def forward_pass(model: Model, task: Task, spec: RunSettings) -> Callable[[], object]:
    """Return a call of the model on one batch of the validation set, to be timed."""
    split = (
        splits_of(task, model, spec.trainer.validation).batched(spec.trainer.batch_size).validation
    )
    if isinstance(split, Stream) and isinstance(model, UserModel):
        return partial(call, model.module.eval(), split.part.first, with_target=True)
    batch = take(split, torch.arange(min(spec.trainer.batch_size, len(split["x"]))))
    return partial(predict, model.eval(), batch)
