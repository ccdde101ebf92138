"""The parts of a task's data that a run trains on, chooses on and is judged on."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from minrank.data.lazy import LazyTensor
from minrank.models.backbone import Backbone
from minrank.models.base import Model
from minrank.signature import IGNORED, Split
from minrank.tasks.base import Task
from minrank.tasks.overlaps import OverlapTask

_LABELS_AT_ONCE = 2**18


@dataclass(frozen=True)
class Parts:
    train: Split
    validation: Split
    """What is measured during training."""
    test: Split | None = None
    """What is read once, at the end. Without it the validation set is the held-out data."""


_known: WeakKeyDictionary[Task, dict[tuple[float | None, bool], Parts]] = WeakKeyDictionary()


def parts_of(task: Task, model: Model, validation: float | None) -> Parts:
    """Runs on one task share their parts."""
    known, key = _known.setdefault(task, {}), (validation, _can_narrow(model, task))
    if key not in known:
        splits = task.splits if validation is None else task.three_parts(validation)
        known[key] = Parts(*(narrowed(split, model, task) for split in splits))
    return known[key]


def narrowed(split: Split, model: Model, task: Task) -> Split:
    """Where few positions are scored, list those as `at` and keep only their targets.

    The model then predicts only there, which saves most of a step with a large vocabulary.
    """
    if not _can_narrow(model, task) or isinstance(split["y"], LazyTensor):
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
