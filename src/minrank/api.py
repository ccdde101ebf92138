"""Sweeps from Python, with the defaults and the checks of the command line and without Hydra."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from numpy.typing import ArrayLike

from minrank.config.catalog import GROUPS, LAUNCHER, Settings, flatten, read_choice, read_root
from minrank.config.schema import build_section, check_value
from minrank.errors import MinrankError
from minrank.estimators.choices import Method, Mixer
from minrank.estimators.predict import Prediction
from minrank.models.base import Model
from minrank.reports import vega
from minrank.reports.sweep import Sweep, read_sweep
from minrank.results.files import write_atomic
from minrank.results.out import OutFolder, PathName
from minrank.results.run import Run, RunFolder
from minrank.studies.grid import Outcome, run_grid
from minrank.studies.prediction import predict_arrays, predict_task
from minrank.studies.question import Search
from minrank.studies.search import run_search
from minrank.tasks.arrays import as_numbers
from minrank.tasks.base import Task
from minrank.tasks.file import FileTask
from minrank.training.trained import TrainedModel, load_trained

Arrays = tuple[ArrayLike | torch.Tensor, ArrayLike | torch.Tensor]


def sweep(
    *,
    rank: int | Iterable[int],
    model: str | type[Model] = "softmax",
    task: str | type[Task] | None = None,
    data: PathName | Arrays | None = None,
    seed: int | Iterable[int] = 0,
    settings: Mapping[str, Any] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: PathName | None = None,
    logger: str = "wandb",
    launcher: str = "stacked",
    progress: bool = True,
) -> Sweep:
    """Train every combination of `rank`, `seed` and `grid`, and return what `out` then holds.

    `settings` and `grid` take the keys of the command line, such as `task.true_rank`. `data` is a
    file or a pair (X, Y), and stands for `task=file`; without it the task is `teacher`.
    """
    axes = {"rank": _values(rank), "seed": _values(seed)}
    axes |= {key: _values(values) for key, values in (grid or {}).items()}
    fixed = {"model": model, "task": task, "out": out, "logger": logger, LAUNCHER: launcher}
    return _run(fixed | dict(settings or {}), axes, data, progress).sweep


def train(
    *,
    rank: int,
    model: str | type[Model] = "softmax",
    task: str | type[Task] | None = None,
    data: PathName | Arrays | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    out: PathName | None = None,
    logger: str = "wandb",
    progress: bool = True,
) -> Run:
    """Train one run on this machine. The arguments are those of `sweep`."""
    fixed = {"model": model, "task": task, "out": out, "logger": logger, "rank": rank, "seed": seed}
    outcome = _run(fixed | dict(settings or {}), {}, data, progress)
    for run in outcome.sweep.runs:
        if run.run_id in outcome.run_ids:
            return run
    raise MinrankError(f"The run has not finished. See {outcome.sweep.out}.")


def find(
    *,
    model: str | type[Model] = "softmax",
    task: str | type[Task] | None = None,
    data: PathName | Arrays | None = None,
    settings: Mapping[str, Any] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: PathName | None = None,
    logger: str = "wandb",
    launcher: str = "stacked",
    progress: bool = True,
) -> Sweep:
    """Search for the smallest rank, for each combination of `grid`. `settings` takes `find.*` too."""
    fixed = {"model": model, "task": task, "out": out, "logger": logger, LAUNCHER: launcher}
    fixed |= {key: value for key, value in (settings or {}).items() if not key.startswith("find.")}
    own = {key: value for key, value in (settings or {}).items() if key not in fixed}
    search = build_section(own | {"find": "find"}, "find", Search)
    axes = {key: _values(values) for key, values in (grid or {}).items()}
    return run_search(
        _points(fixed, axes, data, "search"), search, print if progress else None
    ).sweep


def predict(
    data: PathName | Arrays | Task,
    *,
    mixer: Mixer = "auto",
    causal: bool | None = None,
    value: ArrayLike | torch.Tensor | None = None,
    method: Method = "gauss_newton",
) -> Prediction:
    """Estimate the rank from a file, a pair (X, Y) or a task's data. It writes no files.

    `value` is V, where that is known. The other arguments are the keys of `minrank predict`.
    """
    options: dict[str, Any] = {
        "mixer": check_value("mixer", mixer, Mixer),
        "method": check_value("method", method, Method),
        "causal": causal,
        "value": None if value is None else as_numbers("value", value),
    }
    if isinstance(data, str | PathLike):
        data = FileTask(path=os.fspath(data))
    if isinstance(data, Task):
        return predict_task(data, **options)
    return predict_arrays(*_pair(data), **options)


def load_sweep(out: PathName) -> Sweep:
    """Read a sweep's folder, finished or not."""
    return read_sweep(OutFolder.open(Path(out)))


def load_model(run: Run | PathName) -> TrainedModel:
    """Load the model of a run, a run's folder or a checkpoint, on the CPU."""
    path = run.folder if isinstance(run, Run) else Path(run)
    return load_trained(RunFolder(path).checkpoint if path.is_dir() else path)


def _run(
    fixed: Settings, axes: dict[str, list[Any]], data: PathName | Arrays | None, progress: bool
) -> Outcome:
    return run_grid(_points(fixed, axes, data, "sweep"), print if progress else None)


def _points(
    fixed: Settings, axes: dict[str, list[Any]], data: PathName | Arrays | None, kind: str
) -> list[Settings]:
    vega.prefetch()
    fixed["task"] = fixed["task"] or ("teacher" if data is None else "file")
    if isinstance(data, str | PathLike):
        fixed["task.path"] = data
    elif data is not None:
        folder = OutFolder.create(fixed["out"] and Path(fixed["out"]), "data", kind)
        fixed |= {"out": folder.path, "task.path": _store(data, folder.path)}
    groups, root = read_root()
    choices: dict[tuple[str, object], Settings] = {}
    points = []
    for values in itertools.product(*axes.values()):
        given = groups | fixed | dict(zip(axes, values, strict=True))
        point = dict(root)
        for group in GROUPS:
            choice = given.pop(group)
            if (group, choice) not in choices:
                choices[group, choice] = _choose(group, choice)
            point |= choices[group, choice]
        points.append(point | given)
    return points


def _choose(group: str, choice: str | type) -> Settings:
    if isinstance(choice, type):
        return flatten(
            group, choice.__name__, {"_target_": f"{choice.__module__}.{choice.__qualname__}"}
        )
    if not isinstance(choice, str):
        raise MinrankError(f"{group} must be a name or a class. Give its arguments in `settings`.")
    return read_choice(group, choice)


def _values(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _pair(data: Arrays) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise MinrankError("data must be a path, or a pair of arrays (X, Y).")
    return as_numbers("X", data[0]), as_numbers("Y", data[1])


def _store(data: Arrays, folder: Path) -> Path:
    """Keep arrays beside their results, where a resumed sweep or a cluster can read them."""
    contents = safetensors.torch.save(
        {n: a.clone() for n, a in zip("XY", _pair(data), strict=True)}
    )
    path = folder / f"data-{hashlib.sha256(contents).hexdigest()[:12]}.safetensors"
    write_atomic(path, contents)
    return path
