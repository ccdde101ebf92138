"""Checks requested settings against the chosen classes, and fills in what was left out."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from minrank.config.catalog import Settings, section
from minrank.config.schema import (
    Schedule,
    Training,
    check_section,
    check_value,
    locate,
    parameters,
    unread_key,
)
from minrank.config.spec import SHA, TASK_SIZES, RunSpec, hash_file
from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Seed
from minrank.models.base import Model
from minrank.tasks.base import Task

Point = Mapping[str, Any]
Hashes = dict[Path, str]
"""The files that have been read already."""


def complete(point: Point, hashes: Hashes) -> RunSpec:
    """Return the run that a point describes, without the keys that it does not read."""
    model, task = subclass(point, "model", Model), subclass(point, "task", Task)
    optimizer = subclass(point, "optimizer", torch.optim.Optimizer)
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
        **_choice(point, "model"),
        **complete_task(point, hashes),
        **check_section(point, "model", model, skip=("signature", "rank")),
        **_choice(point, "optimizer"),
    }
    # torch's own defaults stay out of the id, since its releases add arguments.
    unset = parameters(optimizer).keys() - section(point, "optimizer").keys()
    settings |= check_section(point, "optimizer", optimizer, skip={*unset, "params", "lr"})
    settings["optimizer.lr"] = check_value("optimizer.lr", point["optimizer.lr"], Positive)
    schedule = point.get("optimizer.schedule", "cosine")
    settings["optimizer.schedule"] = check_value("optimizer.schedule", schedule, Schedule)
    return RunSpec(settings | check_section(point, "trainer", Training))


def complete_task(point: Point, hashes: Hashes) -> Settings:
    task = subclass(point, "task", Task)
    settings = _choice(point, "task")
    for key in TASK_SIZES:
        if key in parameters(task):
            hint, default = parameters(task)[key]
            settings[key] = check_value(
                key, default if point.get(key) is None else point[key], hint
            )
    settings |= check_section(point, "task", task, skip=TASK_SIZES)
    for key in (f"task.{name}" for name in task.files):
        if settings[key] is not None:
            path = Path(settings[key]).expanduser().absolute()
            if path not in hashes:
                hashes[path] = hash_file(key, path)
            settings |= {key: str(path), key + SHA: hashes[path]}
    return settings


def refuse_unread_keys(points: Iterable[Point], runs: Collection[Settings]) -> None:
    read = {key for settings in runs for key in settings}
    for point in points:
        for key, value in point.items():
            if key not in read and (key not in TASK_SIZES or value is not None):
                group = "task" if key in TASK_SIZES else key.partition(".")[0]
                names = sorted({settings.get(group, "") for settings in runs})
                raise unread_key(key, f"{group}={','.join(names)}", read)


def subclass(point: Point, group: str, base: type) -> Any:
    cls = locate(group, point.get(f"{group}._target_"))
    if not issubclass(cls, base):
        raise MinrankError(
            f"{group}={point[group]} must subclass {base.__name__}, and {cls.__name__} does not."
        )
    return cls


def _choice(point: Point, group: str) -> Settings:
    return {key: point[key] for key in (group, f"{group}._target_")}
