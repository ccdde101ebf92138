"""A user's plain module or LightningModule, made by their function from a size."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from minrank.constructors import resolve
from minrank.data.batches import (
    call,
    logits,
    own_loss,
    shapes,
    target_argument,
    through_hooks,
    unpack,
    users_code,
)
from minrank.data.metrics import class_logits
from minrank.errors import MinrankError, UnsupportedRank
from minrank.models.base import Model
from minrank.signature import Signature

built_here: set[str] = set()
"""The functions that this process has called for a model, by name."""


def arguments_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those that a `functools.partial` has set come last."""
    listed, taken = inspect.signature(function).parameters, getattr(function, "keywords", {})
    return {name: listed[name] for name in sorted(listed, key=lambda name: name in taken)}


def size_argument(function: Callable[..., Any]) -> inspect.Parameter:
    arguments = arguments_of(function)
    if not arguments:
        raise MinrankError(
            "The model's function takes no size. Write it as lambda rank: Net(head_dim=rank)."
        )
    return arguments.get("rank") or next(iter(arguments.values()))


def defines(module: nn.Module, hook: str) -> bool:
    """Whether it has this Lightning hook of its own, in `lightning` or in `pytorch_lightning`."""
    home = getattr(getattr(type(module), hook, None), "__module__", "lightning.")
    return not home.startswith(("lightning.", "pytorch_lightning."))


class UserModel(Model):
    """Holds it as `module`. One with its own `training_step` is what the Trainer is given."""

    accepts = ("vectors", "bits", "tokens")
    is_timed = skips_rejected_sizes = True

    def __init__(self, *, signature: Signature, rank: int, _function: str, **given: Any) -> None:
        super().__init__(signature=signature, rank=rank)
        function: Any = resolve(_function)
        size = size_argument(function)
        built_here.add(_function)
        self.size_name = "rank" if size.kind is size.VAR_KEYWORD else size.name
        self.takes_rank = self.size_name not in given
        by_place = size.kind in (size.POSITIONAL_ONLY, size.VAR_POSITIONAL)
        named = given if by_place else {self.size_name: rank} | given
        settings = " ".join(f"{key}={value}" for key, value in (named or {"rank": rank}).items())
        with users_code(f"The model cannot be built with {settings}", UnsupportedRank):
            module = function(*[rank] * by_place, **named)
        if not isinstance(module, nn.Module):
            raise MinrankError(
                f"The model's function returns {shapes(module)}. Make it return a torch.nn.Module."
            )
        self.module = _for_our_trainer(module) if _is_lightning(module) else module
        self.trains_itself = _is_lightning(module) and defines(module, "training_step")
        self.has_own_optimizer = _is_lightning(module) and defines(module, "configure_optimizers")
        if self.has_own_optimizer and not self.trains_itself:
            raise MinrankError(f"{type(module).__name__} has no training_step. Give it one.")
        self.numbers_held = 0
        """For one sequence in training, once that has been measured."""

    def for_trainer(self) -> LightningModule:
        if not self.trains_itself:
            return self
        if not self.has_own_optimizer:
            vars(self.module)["configure_optimizers"] = self.configure_optimizers
        assert isinstance(self.module, LightningModule)
        return self.module

    def forward(self, x: Tensor) -> Tensor:
        """Return the prediction in the form that a task with a signature expects."""
        y, signature = logits(self.module(x)), self.signature
        places = x.shape[: 1 if signature.per_sequence else 2]
        if signature.outputs == "labels":
            y = class_logits(y, torch.zeros(()).expand(places))
            if y.shape[-1] >= signature.output_size:
                return y
        elif y.squeeze().shape == tuple(n for n in (*places, signature.output_size) if n > 1):
            return y.reshape(*places, signature.output_size)
        raise MinrankError(
            f"The model returns {shapes(y)} for {shapes(x)}, and the task needs "
            f"{[*places, signature.output_size]}. Change the model's output."
        )

    def on_own_batch(self, batch: Any) -> tuple[Tensor, Any, Tensor | None]:
        """Return the prediction, the target, and the loss that the module made of that, if any."""
        module = self.module
        if isinstance(module, LightningModule):
            batch = through_hooks(module, batch)
        output = call(module, batch, with_target=True)
        loss = own_loss(output) if target_argument(module, batch) else None
        return logits(output), unpack(batch).target, loss

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        task: Any = self.task
        if not task.streams:
            return super().training_step(batch, batch_idx)
        return self.loss_on(task, batch)

    def loss_on(self, task: Any, batch: Any) -> Tensor:
        """Return what training minimises on a batch of the user's loaders."""
        prediction, target, loss = self.on_own_batch(batch)
        if loss is None or task.own_loss:
            loss = task.loss(*task.aligned(prediction, target))
        return loss

    def activations(self) -> int:
        return self.numbers_held or super().activations()

    def describe_architecture(self) -> str:
        said = f"your {type(self.module).__name__}"
        if self.takes_rank:
            said += f", with the rank as the argument {self.size_name}"
        if self.trains_itself:
            said += f". Its own training_step{' and optimizer' * self.has_own_optimizer} "
            said += "will train it, and its forward is what is judged"
        return said


def _is_lightning(module: nn.Module) -> bool:
    return any(cls.__name__ == "LightningModule" for cls in type(module).__mro__)


def _for_our_trainer(module: nn.Module) -> nn.Module:
    """`pytorch_lightning` is the same code under another name, whose modules a Trainer refuses."""
    if not isinstance(module, LightningModule):
        cls = type(module)
        twin = next(own for own in cls.__mro__[::-1] if own.__name__ == "LightningModule")
        both = type("LightningModule", (LightningModule, twin), {})
        module.__class__ = type(cls.__name__, (cls, both), {"__module__": cls.__module__})
    return module
