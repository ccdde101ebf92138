"""A user's module or loaders in a run: calling the one on the other, and checking that they fit."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from torch.overrides import TorchFunctionMode

from minrank.config.build import build_model
from minrank.config.run_settings import RunSettings
from minrank.data.batches import examples_in, leaves, shapes, tensors, unpack, users_code
from minrank.data.loaders import OwnDraws
from minrank.data.metrics import joined
from minrank.errors import MinrankError, UnsupportedRank
from minrank.models.base import Model
from minrank.models.user import UserModel
from minrank.signature import Split
from minrank.tasks.base import Task, scored_counts, take
from minrank.tasks.loaders import Loaders
from minrank.training import fitting, processes

_CPU = torch.device("cpu")
_SEQUENCES_TRIED = 8
_ROUNDING = 1e-4


class UnfitBatch(UnsupportedRank):
    """The module was built, and then failed on a batch."""


def as_trained_on(model: Model, task: Task, batch: Any) -> Any:
    """Return one of the task's batches in the form that this model's steps take."""
    if not isinstance(model, UserModel):
        return task.plain(batch) if isinstance(task, Loaders) else batch
    return (batch["x"], batch["y"]) if model.trains_itself and not task.streams else batch


def predicted(
    model: Model, task: Task, batch: Any, device: torch.device = _CPU
) -> tuple[Tensor, Split]:
    """Return the prediction for one of the task's batches, and its targets, on the CPU."""
    if not isinstance(task, Loaders):
        return model(batch["x"].to(device)).cpu(), batch
    if isinstance(model, UserModel):
        prediction, target, _ = model.on_own_batch(move_data_to_device(batch, device))
        return task.aligned(prediction.cpu(), target.cpu())
    plain = task.plain(batch)
    return task.in_users_form(model(plain["x"].to(device)).cpu(), plain)


def scored_in(task: Task, batch: Any) -> Tensor:
    """Return what the loss on a training batch is a mean over."""
    if not isinstance(task, Loaders):
        return fitting.scored_positions(batch)
    is_plain = isinstance(batch, Mapping) and batch.keys() == {"x", "y"}
    return scored_counts(batch if is_plain else task.plain(batch)).sum()


def first_batch(task: Task) -> Any:
    if isinstance(task, Loaders):
        return task.parts()[0].first
    train = task.splits[0]
    return take(train, torch.arange(min(_SEQUENCES_TRIED, len(train["x"]))))


@torch.no_grad()
def _output(model: Model, task: Task) -> Tensor:
    batch = first_batch(task)
    with (
        users_code(f"The model cannot take the batch {shapes(batch)}", UnfitBatch),
        OwnDraws(0).drawing(),
    ):
        return predicted(model.eval(), task, batch)[0]


def tried_module(spec: RunSettings, task: Task) -> Model:
    """Return a user's module that has taken a batch. Some sizes fail only there, in a reshape."""
    model = build_model(spec, task.signature)
    _output(model, task)
    return model


def require_size_matters(spec: RunSettings, task: Task, key: str = "rank") -> None:
    """Refuse a function whose modules are the same at other sizes, or share what they train."""
    model, size = tried_module(spec, task), spec.flat[key]
    if _trained_ids(model) & _trained_ids(build_model(spec, task.signature)):
        raise MinrankError(
            "The model's function returns the same weights each time, so it ignores the size or one "
            "run would train another. Build new layers in it, or copy.deepcopy those that it reuses."
        )
    alike = []
    for other in sorted({1, 2, 8, 64, max(1, size // 2), 2 * size} - {size}):
        with suppress(UnsupportedRank):
            changed = tried_module(with_size(spec, {key: other}), task)
            if _layout(changed) != _layout(model) or not torch.allclose(
                _output(changed, task), _output(model, task), rtol=0, atol=0, equal_nan=True
            ):
                return
            alike.append(other)
    if alike:
        raise MinrankError(
            f"The model's function ignores the size: {key}={size} and {key}={alike[-1]} give the "
            "same model. Pass it on, as in lambda rank: Net(head_dim=rank)."
        )


def with_size(spec: RunSettings, changes: Mapping[str, Any]) -> RunSettings:
    """Return the run with other values of `rank` or of `model.*` keys."""
    given = {key.removeprefix("model."): value for key, value in changes.items()}
    rank = given.pop("rank", spec.rank)
    return replace(
        spec, rank=rank, model=replace(spec.model, arguments=spec.model.arguments | given)
    )


def _trained_ids(model: Model) -> set[int]:
    return {id(weight) for weight in model.parameters() if weight.requires_grad}


def _layout(model: Model) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors(model.state_dict())]


def require_fit(model: Model, task: Task) -> int:
    """Take a training step's loss, and once the whole metric. Return an example's predicted bytes."""
    batch, held = first_batch(task), list[int]()
    own = unpack(batch)
    if (
        task.streams
        and not isinstance(model, UserModel)
        and len([*leaves([own.args, own.kwargs])]) > 1
    ):
        raise MinrankError(
            f"A built-in model takes one input, and a batch is {shapes(batch)}. Give your own model."
        )

    def keep(tensor: Tensor) -> Tensor:
        held.append(tensor.numel())
        return tensor

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        OwnDraws(0).drawing(),
    ):
        with users_code(f"The model cannot take the batch {shapes(batch)}"):
            prediction, targets = predicted(model.train(), task, batch)
        given = f"the prediction {shapes(prediction)} and the target {shapes(targets['y'])}"
        with users_code(f"The loss cannot take {given}"):
            loss = task.loss(prediction, targets)
    if isinstance(model, UserModel):
        # A backward pass makes about as many again, and the allocator keeps some.
        model.numbers_held = 3 * sum(held) // len(prediction)
        if not (loss.requires_grad or model.trains_itself):
            raise MinrankError("The loss has no gradient. Give it as metric=, or make it smooth.")
    if isinstance(task, Loaders) and task.metric and not task.has_met_a_model:
        _require_metric(model, task)
    return prediction.nbytes // len(prediction)


@torch.no_grad()
def _require_metric(model: Model, task: Loaders) -> None:
    """One batch is too little for some metrics, such as an area under a curve."""
    assert task.metric is not None
    pairs = []
    for batch in task.parts()[1].spread(len(task.splits[1]["y"])):
        with users_code(f"The model cannot take the validation batch {shapes(batch)}"):
            prediction, targets = predicted(model.eval(), task, batch)
        pairs.append((prediction, targets["y"]))
        if sum(own.nbytes for own, _ in pairs) > task.memory():
            break
    task.metric.checked(*joined(pairs)[:2])
    task.has_met_a_model = True


@torch.no_grad()
def require_divisible(model: Model, task: Task, count: int) -> None:
    """Refuse a batch whose parts get other predictions than the whole, as when time comes first."""
    generator = torch.Generator().manual_seed(0)
    for weight in model.eval().parameters():
        if weight.requires_grad:
            # A path that starts with zero weights would open only in training.
            weight.add_(0.02 * torch.randn(weight.shape, generator=generator))
    batch = first_batch(task)
    parts = processes.divided(batch, count)
    whole = predicted(model, task, batch)[0]
    is_random = not torch.equal(whole, predicted(model, task, batch)[0])
    with users_code("The model cannot take a part of a batch, as each device would give it"):
        first = predicted(model, task, parts[0])[0]
    expected = whole[: len(first)]
    if first.shape != expected.shape or (
        not is_random and (first - expected).abs().max() > _ROUNDING * whole.abs().max()
    ):
        raise processes.indivisible(f"the model mixes the rows of {shapes(batch)}")


def require_optimizer_is_used(spec: RunSettings, model: UserModel, task: Task) -> None:
    optimizer = spec.optimizer
    is_usual = (optimizer.name, optimizer.lr, optimizer.schedule) == ("adam", task.lr, "cosine")
    extras = any(optimizer.arguments.get(key) for key in ("warmup_steps", "weight_decay"))
    if model.has_own_optimizer and (extras or not is_usual):
        raise MinrankError(
            "The model has its own configure_optimizers, so optimizer and optimizer.* would do "
            "nothing. Remove one of them."
        )


class _KeysAndValues(TorchFunctionMode):
    """Counts them in torch's attention, and in the products on each side of a softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.numbers = 0
        self._product, self._keys = (0, 0), 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = tensors([args, kwargs or {}])
        if name == "scaled_dot_product_attention":
            self.numbers += given[1].numel() + given[2].numel()
        elif name == "multi_head_attention_forward":
            self.numbers += 2 * given[1].shape[:-1].numel() * given[0].shape[-1]
        elif name in ("matmul", "__matmul__", "bmm", "einsum"):
            self.numbers += self._keys and self._keys + given[-1].numel()
            self._product, self._keys = (result.numel(), given[-1].numel()), 0
        elif name == "softmax" and result.ndim > 2 and result.numel() == self._product[0]:
            self._keys = self._product[1]
        return result


@torch.no_grad()
def keys_and_values(model: UserModel, task: Task) -> int | None:
    """Return their numbers for one example of the first batch, which is the state of attention."""
    batch = first_batch(task)
    with _KeysAndValues() as counter:
        predicted(model, task, batch, model.device)
    return counter.numbers // (examples_in(batch) if task.streams else len(batch["x"])) or None
