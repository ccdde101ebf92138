"""Builds the task, the model and the optimizer that a run's settings describe."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from torch import Tensor

from minrank.config.catalog import flatten, nest
from minrank.config.run_settings import (
    Choice,
    RunSettings,
    TaskSettings,
    TrainerSettings,
    hash_file,
)
from minrank.config.schema import locate, show
from minrank.constructors import parameters
from minrank.data.loaders import OwnDraws
from minrank.data.shards import shards_of, text_shards_of
from minrank.errors import OUR_BUG, MinrankError, did_you_mean, first_line
from minrank.limits import require_memory
from minrank.models.base import Model, cosine
from minrank.models.hybrid import MIXERS, Hybrid
from minrank.models.mixers.base import Mixer
from minrank.models.user import UserModel
from minrank.signature import Signature
from minrank.tasks.base import Task
from minrank.tasks.loaders import Loaders
from minrank.tasks.text import Text

_TOO_LARGE = re.compile("overflow|memory|allocate|too (big|large)|exceed", re.IGNORECASE)
_TASKS_KEPT = 2
_recent_tasks: list[tuple[TaskSettings, Task]] = []
_revisions: dict[str, tuple[str | None, dict[str, float]]] = {}


def build_task(settings: TaskSettings) -> Task:
    """Return the task. Runs that meet the same data share one."""
    cls = locate("task", settings.target)
    if "revision" not in parameters(cls):
        given = {key: value for key, value in settings.arguments.items() if key != "revision"}
        settings = replace(settings, arguments=given)
    for held, recent in _recent_tasks:
        if held == settings:
            return recent
    for name, sha in settings.hashes.items():
        if hash_argument(cls, name, Path(settings.arguments[name])) != sha:
            raise MinrankError(
                f"{settings.arguments[name]} has changed since this run was planned. Run the command again."
            )
    task: Task = cls(**settings.arguments, **settings.sizes)
    _recent_tasks[:] = [(settings, task), *_recent_tasks][:_TASKS_KEPT]
    return task


def hash_argument(task: type, name: str, path: Path) -> str:
    """Hash the files that the task will read. In a folder, a text's are not a table's."""
    return hash_file(f"task.{name}", path, text_shards_of if issubclass(task, Text) else shards_of)


def checked_task(settings: TaskSettings, memory: int) -> Task:
    name = f"task={settings.name}"
    sizes = [f"{key}={show(value)}" for key, value in settings.sizes.items()]
    with building(name, built_in=is_built_in(settings)):
        task = build_task(settings)
        require_memory(
            task.memory(), memory, " ".join([name, *sizes]), "Lower seq_len or the task's sizes."
        )
        _ = task.signature
    return task


def revision_and_recipe(settings: TaskSettings, memory: int) -> tuple[str | None, dict[str, float]]:
    """A task that has no revision is not built, and no other is built twice."""
    cls: Any = locate("task", settings.target)
    if cls.revision is Task.revision or "revision" in parameters(cls):
        return None, {}
    if (key := repr(settings)) not in _revisions:
        task = checked_task(settings, memory)
        with building(f"task={settings.name}", built_in=is_built_in(settings)):
            _revisions[key] = task.revision, task.recipe
    return _revisions[key]


def steps_in_a_pass(task: Task, trainer: TrainerSettings) -> int | None:
    """Return the steps of one pass over the training data, or None for a stream of unknown length."""
    if isinstance(task, Loaders):
        batches = task.parts(trainer.validation)[0].batched(trainer.batch_size).length
    else:
        train = (
            task.train_validation_test(trainer.validation) if trainer.validation else task.splits
        )
        batches = max(1, len(train[0]["x"]) // trainer.batch_size)
    return batches and math.ceil(batches / trainer.accumulate_grad_batches)


def forget_tasks() -> None:
    _recent_tasks.clear()
    _revisions.clear()


@contextmanager
def building(what: str, *, built_in: bool = False) -> Iterator[None]:
    """A built-in class checks its settings, so any failure but one of size is a bug of ours."""
    try:
        yield
    except MinrankError:
        raise
    except Exception as error:
        if OUR_BUG in getattr(error, "__notes__", ()):
            raise
        if built_in and not isinstance(error, OSError) and not _TOO_LARGE.search(repr(error)):
            error.add_note(OUR_BUG)
            raise
        raise MinrankError(
            f"{what} cannot be built with these settings: {first_line(error)}"
        ) from error


def is_built_in(*choices: Choice) -> bool:
    """Whether these models and tasks, and any mixers that they name, are all minrank's."""
    return all(
        choice.target.startswith("minrank.")
        and all(mixer in MIXERS for mixer in choice.arguments.get("mixers") or ())
        for choice in choices
    )


def model_class(target: object) -> tuple[type[Model], dict[str, Any]]:
    """Return the model that a `_target_` stands for, and the arguments that come with it.

    A mixer stands for the backbone with that mixer in every layer.
    """
    cls = locate("model", target)
    if is_users_module(cls):
        return UserModel, {"_function": target}
    if issubclass(cls, Mixer):
        return Hybrid, {"mixers": [cls]}
    if not issubclass(cls, Model):
        raise MinrankError(
            f"The model {target} must subclass Model, Mixer or torch.nn.Module, and it does not."
        )
    return cls, {}


def is_users_module(model: object) -> bool:
    """Whether it is a function that makes a module, or a module's class that is not built on ours."""
    if isinstance(model, torch.nn.Module):
        raise MinrankError(
            "model= is a module of one size. Give its class, or a function from a size to a module, "
            "such as lambda rank: Net(head_dim=rank)."
        )
    if isinstance(model, type):
        return issubclass(model, torch.nn.Module) and not issubclass(model, Model | Mixer)
    return callable(model)


def build_model(spec: RunSettings, signature: Signature) -> Model:
    """Return the model at its start. It is given the task's signature and nothing else of it."""
    cls, implied = model_class(spec.model.target)
    arguments = nest(flatten("model", spec.model.name, spec.model.arguments)).get("model", {})
    # A user's constructor may also draw from NumPy or Python.
    with OwnDraws(spec.seed).drawing() if cls is UserModel else torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.seed)
        return cls(signature=signature, rank=spec.rank, **implied, **arguments)


def build_optimizer(spec: RunSettings, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    cls = locate("optimizer", spec.optimizer.target)
    arguments = spec.optimizer.arguments | {"lr": spec.optimizer.lr}
    if _warmup_steps(spec) is not None:
        arguments.pop("warmup_steps", None)
    weights = list(weights)
    fusable = cls in (torch.optim.Adam, torch.optim.AdamW) and all(
        w.is_floating_point() for w in weights
    )
    # Lightning will not clip the gradients of a fused optimizer under mixed precision.
    fusable = fusable and not spec.trainer.precision.endswith("-mixed")
    if fusable and not arguments.keys() & {"fused", "foreach", "differentiable"}:
        arguments["fused"] = True
    optimizer: torch.optim.Optimizer = cls(weights, **arguments)
    return optimizer


def learning_rate(spec: RunSettings, step: int) -> float:
    """The rate rises in a line over the warm-up. The schedule then takes the rest of the budget."""
    warmup = _warmup_steps(spec) or 0
    if step < warmup:
        return spec.optimizer.lr * (step + 1) / warmup
    if spec.optimizer.schedule == "constant":
        return spec.optimizer.lr
    return spec.optimizer.lr * cosine((step - warmup) / (spec.trainer.max_steps - warmup))


def _warmup_steps(spec: RunSettings) -> int | None:
    """None if the optimizer takes that argument, and so warms up by itself."""
    if _warms_up_itself(spec.optimizer.target):
        return None
    return int(spec.optimizer.arguments.get("warmup_steps", 0))


@cache
def _warms_up_itself(optimizer: str) -> bool:
    return "warmup_steps" in parameters(locate("optimizer", optimizer))


def build_callbacks(spec: RunSettings) -> list[Callback]:
    return [_callback(config) for config in callback_configs(spec.trainer)]


def callback_configs(trainer: TrainerSettings) -> list[dict[str, Any]]:
    given = trainer.callbacks or []
    return list(given.values() if isinstance(given, dict) else given)


def _callback(config: dict[str, Any]) -> Callback:
    from hydra.utils import instantiate  # Hydra is slow to import.

    target = config["_target_"]
    cls = locate("callback", target)
    known = parameters(cls).keys()
    if not issubclass(cls, Callback):
        raise MinrankError(
            f"{target} is in trainer.callbacks, so it must subclass lightning.pytorch.Callback."
        )
    try:
        callback: Callback = instantiate(config, _convert_="all")
    except Exception as error:  # A constructor can raise anything.
        cause = error.__cause__ or error
        unknown = sorted(key for key in config.keys() - known if key[0] != "_")
        hint = did_you_mean(unknown[0], known) if unknown else ""
        raise MinrankError(
            f"The callback {target} cannot be built ({first_line(cause)}).{hint} Check trainer.callbacks."
        ) from error
    return callback
