"""Turns requested settings into checked runs, before anything trains."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from minrank.config.build import build_model, build_optimizer, build_task
from minrank.config.catalog import Settings, section
from minrank.config.schema import (
    Schedule,
    Training,
    check_section,
    check_value,
    locate,
    parameters,
    show,
    unread_key,
)
from minrank.config.spec import SHA, TASK_SIZES, RunSpec, hash_file
from minrank.errors import MinrankError, first_line
from minrank.limits import Count, Positive, Seed, require_memory
from minrank.models.base import Model
from minrank.tasks.base import Task
from minrank.training.active import EVALUATION_NUMBERS

# Weights, gradients and two moments, each in the run and in its stack, and a checkpoint.
_COPIES_OF_WEIGHTS = 10


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSpec
    model_bytes: int
    data_bytes: int
    """Shared by the runs of one task."""


def plan(points: Iterable[Mapping[str, Any]], memory: int) -> list[PlannedRun]:
    """Return a run for each distinct point. Raises on the first thing that could not work."""
    specs: dict[str, RunSpec] = {}
    given: dict[str, None] = {}
    read: set[str] = set()
    hashes: dict[Path, str] = {}
    for point in points:
        spec = _complete(point, hashes)
        specs.setdefault(spec.run_id, spec)
        given |= {key: None for key in point if key not in TASK_SIZES or point[key] is not None}
        read |= spec.settings.keys()
    for key in given:
        if key not in read:
            group = "task" if key in TASK_SIZES else key.partition(".")[0]
            names = sorted({spec.settings.get(group, "") for spec in specs.values()})
            raise unread_key(key, f"{group}={','.join(names)}", read)
    sizes: dict[tuple[str, ...], tuple[int, int]] = {}
    for spec in sorted(specs.values(), key=lambda spec: spec.task_key):
        if _kind(spec) not in sizes:
            sizes[_kind(spec)] = _try_out(spec, memory)
    return [PlannedRun(spec, *sizes[_kind(spec)]) for spec in specs.values()]


def _kind(spec: RunSpec) -> tuple[str, ...]:
    return spec.task_key, spec.model_key, spec.optimizer_key


def _complete(point: Mapping[str, Any], hashes: dict[Path, str]) -> RunSpec:
    model = _subclass(point, "model", Model)
    task = _subclass(point, "task", Task)
    optimizer = _subclass(point, "optimizer", torch.optim.Optimizer)
    recipe = {
        "trainer.max_steps": task.max_steps,
        "trainer.batch_size": task.batch_size,
        "trainer.gradient_clip": task.gradient_clip,
        "optimizer.lr": task.lr,
    }
    point = dict(point) | {key: value for key, value in recipe.items() if point.get(key) is None}

    settings: Settings = {
        "rank": check_value("rank", point["rank"], Count),
        "seed": check_value("seed", point["seed"], Seed),
    }
    for key in TASK_SIZES:
        if key in parameters(task):
            hint, default = parameters(task)[key]
            settings[key] = check_value(
                key, default if point.get(key) is None else point[key], hint
            )
    for group in ("model", "task", "optimizer"):
        settings |= {key: point[key] for key in (group, f"{group}._target_")}
    settings |= check_section(point, "model", model, skip=("signature", "rank"))
    settings |= check_section(point, "task", task, skip=TASK_SIZES)
    # torch's own defaults stay out of the id, since its releases add arguments.
    unset = parameters(optimizer).keys() - section(point, "optimizer").keys()
    settings |= check_section(point, "optimizer", optimizer, skip={*unset, "params", "lr"})
    settings["optimizer.lr"] = check_value("optimizer.lr", point["optimizer.lr"], Positive)
    schedule = point.get("optimizer.schedule", "cosine")
    settings["optimizer.schedule"] = check_value("optimizer.schedule", schedule, Schedule)
    settings |= check_section(point, "trainer", Training)
    for key in (f"task.{name}" for name in task.files):
        if settings[key] is not None:
            path = Path(settings[key]).expanduser().absolute()
            if path not in hashes:
                hashes[path] = hash_file(key, path)
            settings |= {key: str(path), key + SHA: hashes[path]}
    return RunSpec(settings)


def _subclass(point: Mapping[str, Any], group: str, base: type) -> Any:
    cls = locate(group, point.get(f"{group}._target_"))
    if not issubclass(cls, base):
        raise MinrankError(
            f"{group}={point[group]} must subclass {base.__name__}, and {cls.__name__} does not."
        )
    return cls


def _try_out(spec: RunSpec, memory: int) -> tuple[int, int]:
    """Build the run's parts, and return the bytes that its model and its data need."""
    settings = spec.settings
    model_name, task_name = f"model={settings['model']}", f"task={settings['task']}"
    with _blaming(task_name):
        task = build_task(spec)
        sizes = " ".join(f"{key}={show(settings[key])}" for key in TASK_SIZES if key in settings)
        require_memory(
            task.memory(),
            memory,
            f"{task_name} {sizes}".strip(),
            "Lower seq_len or the task's sizes.",
        )
        signature = task.signature
        data_bytes = task.memory() or sum(a.nbytes for split in task.splits for a in split.values())
    accepts = _subclass(settings, "model", Model).accepts
    if signature.inputs not in accepts:
        raise MinrankError(
            f"{model_name} reads {' or '.join(accepts)}, and {task_name} gives {signature.inputs}. "
            "Choose another model or task."
        )
    with _blaming(model_name):
        try:
            with torch.device("meta"):
                model = build_model(spec, signature)
        except (NotImplementedError, RuntimeError):  # Some constructors read their tensors' values.
            model = build_model(spec, signature)
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    batch_size = min(spec.training.batch_size, task.size)
    model_bytes = _COPIES_OF_WEIGHTS * weights + 4 * batch_size * model.activations()
    require_memory(
        model_bytes + data_bytes + 4 * EVALUATION_NUMBERS,
        memory,
        f"{model_name} at rank={settings['rank']}, seq_len={signature.seq_len} "
        f"and {batch_size} sequences a batch",
        "Lower rank, seq_len or trainer.batch_size.",
    )
    with _blaming(f"optimizer={settings['optimizer']}"):
        build_optimizer(spec, [torch.zeros(1, 1, requires_grad=True)])
    return model_bytes, data_bytes


@contextmanager
def _blaming(what: str) -> Iterator[None]:
    try:
        yield
    except MinrankError:
        raise
    except Exception as error:
        raise MinrankError(
            f"{what} cannot be built with these settings: {first_line(error)}"
        ) from error
