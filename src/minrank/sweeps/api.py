"""Sweeps from Python."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from minrank.config.catalog import LAUNCHER, Settings
from minrank.data.arrays import Arrays, pack
from minrank.errors import MinrankError
from minrank.models.base import Model
from minrank.models.mixers.base import Mixer
from minrank.render import vega
from minrank.render.results import open_results
from minrank.store.files import write_atomic
from minrank.store.out import OutFolder, PathName
from minrank.store.run import Run
from minrank.sweeps.grid import SweepOutcome, run_grid
from minrank.sweeps.record import Sweep
from minrank.sweeps.results import SweepResults
from minrank.tasks.base import Task


def sweep(
    *,
    rank: int | Iterable[int],
    model: str | type[Model | Mixer] = "softmax",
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

    Args:
        rank: the query-key size of a head, or several.
        seed: the model's start and the order of batches, or several.
        model: a name from conf/model, or a subclass of `Model` or `Mixer`.
        task: a name from conf/task, or a subclass of `Task`. By default `teacher`.
        data: a file or a pair of arrays (X, Y). It stands for `task=file`.
        settings: other keys of the command line, such as `{"task.true_rank": 3}`.
        grid: keys to sweep, each with its values, such as `{"seq_len": [8, 16]}`.
        out: the folder for the results. The same one resumes. By default a new one under outputs/.
        logger: `wandb`, or `csv` for the files alone.
        launcher: `stacked`, `basic`, `slurm`, or a Hydra plugin's, such as `joblib`.
        progress: whether to print progress and the verdicts.
    """
    axes = {"rank": rank, "seed": seed, **(grid or {})}
    fixed = {"model": model, "task": task, "out": out, "logger": logger, LAUNCHER: launcher}
    return _run(fixed | dict(settings or {}), axes, data, progress).sweep


def train(
    *,
    rank: int,
    model: str | type[Model | Mixer] = "softmax",
    task: str | type[Task] | None = None,
    data: PathName | Arrays | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    out: PathName | None = None,
    logger: str = "wandb",
    progress: bool = True,
) -> Run:
    """Train one run on this machine, and return its stored result.

    Args:
        rank: the query-key size of a head.
        seed: the model's start and the order of batches.
        model: a name from conf/model, or a subclass of `Model` or `Mixer`.
        task: a name from conf/task, or a subclass of `Task`. By default `teacher`.
        data: a file or a pair of arrays (X, Y). It stands for `task=file`.
        settings: other keys of the command line, such as `{"task.true_rank": 3}`.
        out: the folder for the results. The same one resumes. By default a new one under outputs/.
        logger: `wandb`, or `csv` for the files alone.
        progress: whether to print progress and the verdicts.
    """
    fixed = {"model": model, "task": task, "out": out, "logger": logger, "rank": rank, "seed": seed}
    outcome = _run(fixed | dict(settings or {}), {}, data, progress)
    for run in outcome.sweep.runs:
        if run.run_id in outcome.run_ids:
            return run
    raise MinrankError(f"The run has not finished. See {outcome.sweep.out}.")


def load_sweep(out: PathName) -> Sweep:
    """Read the folder of a sweep or a search, finished or not.

    Args:
        out: the folder that the command or the function wrote to.
    """
    results = open_results(OutFolder.open(Path(out)))
    return (results if isinstance(results, SweepResults) else SweepResults(results.folder)).read()


def python_points(
    fixed: Settings, axes: Mapping[str, Any], data: PathName | Arrays | None, kind: str
) -> list[Settings]:
    """Compose a Python call as the command line is. Arrays go into `out`, a folder of this `kind`."""
    from minrank.config.compose import Composer  # Hydra is slow to import, and only this needs it.

    vega.prefetch()
    fixed["task"] = fixed["task"] or ("teacher" if data is None else "file")
    if isinstance(data, str | PathLike):
        fixed["task.path"] = data
    elif data is not None:
        folder = OutFolder.create(fixed["out"] and Path(fixed["out"]), "data", kind)
        fixed |= {"out": folder.path, "task.path": _store(data, folder.path)}
    swept = {key: _values(values) for key, values in axes.items()}
    given = {key: [value] for key, value in fixed.items() if key not in swept} | swept
    return Composer(interpolate=False).points(given, multirun=True)


def _run(
    fixed: Settings, axes: Mapping[str, Any], data: PathName | Arrays | None, progress: bool
) -> SweepOutcome:
    return run_grid(python_points(fixed, axes, data, "sweep"), print if progress else None)


def _values(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _store(data: Arrays, folder: Path) -> Path:
    """Keep arrays beside their results, where a resumed sweep or a cluster can read them."""
    name, contents = pack(data)
    path = folder / name
    write_atomic(path, contents)
    return path
