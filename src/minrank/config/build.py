"""Builds the task, the model and the optimizer that a run's settings describe."""

import math
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minrank.config.catalog import section
from minrank.config.schema import locate, parameters
from minrank.config.spec import SHA, TASK_SIZES, RunSpec, hash_file
from minrank.errors import MinrankError
from minrank.models.base import Model
from minrank.tasks.base import Signature, Task


def build_task(spec: RunSpec) -> Task:
    """Return the run's task. Runs that meet the same data share one."""
    return _cached_task(_SameTask(spec.settings))


def forget_tasks() -> None:
    _cached_task.cache_clear()


def build_model(spec: RunSpec, signature: Signature) -> Model:
    """Return the model at its start. It is given the task's signature and nothing else of it."""
    cls, arguments = _constructor(spec, "model")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec.settings["seed"])
        model: Model = cls(signature=signature, rank=spec.settings["rank"], **arguments)
    return model


def build_optimizer(spec: RunSpec, weights: Iterable[Tensor]) -> torch.optim.Optimizer:
    cls, arguments = _constructor(spec, "optimizer")
    del arguments["schedule"]
    weights = list(weights)
    fusable = cls in (torch.optim.Adam, torch.optim.AdamW) and all(
        w.is_floating_point() for w in weights
    )
    if fusable and not arguments.keys() & {"fused", "foreach", "differentiable"}:
        arguments["fused"] = True
    optimizer: torch.optim.Optimizer = cls(weights, **arguments)
    return optimizer


def learning_rate(spec: RunSpec, step: int) -> float:
    lr: float = spec.settings["optimizer.lr"]
    if spec.settings["optimizer.schedule"] == "constant":
        return lr
    return lr * (1 + math.cos(math.pi * step / spec.training.max_steps)) / 2


class _SameTask(RunSpec):
    def __hash__(self) -> int:
        return hash(self.task_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunSpec) and self.task_key == other.task_key


@lru_cache(maxsize=2)
def _cached_task(spec: RunSpec) -> Task:
    cls, arguments = _constructor(spec, "task")
    for key in [key for key in arguments if key.endswith(SHA)]:
        name = key.removesuffix(SHA)
        if hash_file(f"task.{name}", Path(arguments[name])) != arguments.pop(key):
            raise MinrankError(
                f"{arguments[name]} has changed since this run was planned. Run the command again."
            )
    sizes = {key: spec.settings[key] for key in TASK_SIZES if key in parameters(cls)}
    task: Task = cls(**arguments, **sizes)
    return task


def _constructor(spec: RunSpec, group: str) -> tuple[type, dict[str, Any]]:
    arguments = section(spec.settings, group)
    return locate(group, arguments.pop("_target_")), arguments
