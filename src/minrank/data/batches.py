"""A user's own batches: what in them is input and target, and how their model is called on one."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from minrank.errors import MinrankError, first_line

_TARGET_ARGUMENTS = ("labels", "targets", "target", "y")
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    str(Path(__file__).parents[1]),
    str(Path(torch.__file__).parents[1]),
)


@dataclass(frozen=True)
class Unpacked:
    """A batch, as the arguments of a model and the target, which is None if it has none."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any = None


def unpack(batch: Any, model: nn.Module | None = None) -> Unpacked:
    """Take `(x, y)`, `(x, mask, ..., y)`, `(x,)`, `x`, or a dict with the target as `labels`.

    An `x` that is itself a dict or a list is spread over the arguments of a `model` that has them.

    >>> unpack({"ids": 1, "labels": 2})
    Unpacked(args=(), kwargs={'ids': 1}, target=2)
    """
    if isinstance(batch, Mapping):
        return Unpacked((), {k: v for k, v in batch.items() if k != "labels"}, batch.get("labels"))
    if not isinstance(batch, list | tuple):
        return Unpacked((batch,), {})
    args, target = (tuple(batch[:-1]), batch[-1]) if len(batch) > 1 else (tuple(batch), None)
    if model is not None and len(args) == 1:
        x, names = args[0], _argument_names(type(model).forward)
        if isinstance(x, Mapping) and x.keys() & names:
            return Unpacked((), dict(x), target)
        if isinstance(x, list | tuple) and 1 < len(x) <= len(names):
            return Unpacked(tuple(x), {}, target)
    return Unpacked(args, {}, target)


@cache
def _argument_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def call(model: nn.Module, batch: Any, *, with_target: bool = False) -> Any:
    """Return the model's output. `with_target` also gives the target to a model that asks for it.

    nanoGPT predicts only the last position without it, and T5 needs it for its decoder.
    """
    own = unpack(batch, model)
    name = target_argument(model, batch) if with_target else None
    return model(*own.args, **own.kwargs, **({name: own.target} if name else {}))


def target_argument(model: nn.Module, batch: Any) -> str | None:
    """Return the argument by which the model asks for the target, unless an input fills it."""
    own = unpack(batch, model)
    free = set(_argument_names(type(model).forward)[len(own.args) :]) - own.kwargs.keys()
    return next((name for name in _TARGET_ARGUMENTS if name in free), None)


def logits(output: Any) -> Tensor:
    """Return the prediction: a tensor, the `logits` of an object or a dict, or a tuple's first array."""
    found = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", output)
    )
    if isinstance(found, list | tuple):
        found = next((item for item in found if isinstance(item, Tensor) and item.ndim), None)
    if not isinstance(found, Tensor):
        raise MinrankError(
            f"The model returns {shapes(output)}. Return a tensor, or an object with `logits`."
        )
    return found


def own_loss(output: Any) -> Tensor | None:
    """Return the loss that a model returned beside its prediction, if it did."""
    if isinstance(output, list | tuple):
        return next((item for item in output if isinstance(item, Tensor) and not item.ndim), None)
    found = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return found if isinstance(found, Tensor) else None


def leaves(value: Any) -> Iterator[Any]:
    """Yield all that nested dicts, lists and tuples hold."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from leaves(item)
    else:
        yield value


def tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def bytes_of(tensor: Tensor) -> NDArray[np.uint8]:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def through_hooks(module: Any, batch: Any) -> Any:
    """Apply the batch hooks of a LightningModule or a LightningDataModule."""
    return module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)


def examples_in(batch: Any) -> int:
    """The target counts them, since inputs may have time as their first axis."""
    found = [own for own in tensors(unpack(batch).target) or tensors(batch) if own.ndim]
    return len(found[0]) if found else 1


def shapes(value: Any) -> str:
    """Describe a batch or an output for a message.

    >>> shapes([torch.zeros(8, 3), {"mask": torch.ones(8).bool()}])
    '(float32[8, 3], {mask: bool[8]})'
    """
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {shapes(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple) and len(value) <= 6:
        return f"({', '.join(map(shapes, value))})"
    return type(value).__name__


@contextmanager
def users_code(what: str, kind: type[MinrankError] = MinrankError) -> Iterator[None]:
    """Turn a failure into a message: `what` went wrong, then the error and the user's own line."""
    try:
        yield
    except MinrankError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not f.filename.startswith((*_LIBRARIES, "<frozen"))]
        where = f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        line = f": {own[-1].line}" if own and own[-1].line else ""
        raise kind(f"{what} ({first_line(error)}){where}{line}") from error
