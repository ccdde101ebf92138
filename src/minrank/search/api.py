"""Searches from Python."""

from collections.abc import Iterable, Mapping
from typing import Any

from minrank.config.catalog import LAUNCHER
from minrank.config.schema import build_section
from minrank.data.arrays import Arrays
from minrank.models.base import Model
from minrank.models.mixers.base import Mixer
from minrank.search.keys import Search
from minrank.search.rounds import run_search
from minrank.store.out import PathName
from minrank.sweeps.api import python_points
from minrank.sweeps.results import Sweep
from minrank.tasks.base import Task


def find(
    *,
    model: str | type[Model | Mixer] = "softmax",
    task: str | type[Task] | None = None,
    data: PathName | Arrays | None = None,
    settings: Mapping[str, Any] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: PathName | None = None,
    logger: str = "wandb",
    launcher: str = "stacked",
    progress: bool = True,
) -> Sweep:
    """Search for the smallest rank, for each combination of `grid`.

    Args:
        model: a name from conf/model, or a subclass of `Model` or `Mixer`.
        task: a name from conf/task, or a subclass of `Task`. By default `teacher`.
        data: a file or a pair of arrays (X, Y). It stands for `task=file`.
        settings: other keys of the command line, and the search's own, such as `find.seeds`.
        grid: keys to sweep, each with its values, such as `{"seq_len": [8, 16]}`.
        out: the folder for the results. The same one resumes. By default a new one under outputs/.
        logger: `wandb`, or `csv` for the files alone.
        launcher: `stacked`, `basic` or `slurm`.
        progress: whether to print progress and the verdicts.
    """
    fixed = {"model": model, "task": task, "out": out, "logger": logger, LAUNCHER: launcher}
    fixed |= {key: value for key, value in (settings or {}).items() if not key.startswith("find.")}
    own = {key: value for key, value in (settings or {}).items() if key not in fixed}
    search = build_section(own | {"find": "find"}, "find", Search)
    return run_search(
        python_points(fixed, grid or {}, data, "search"), search, print if progress else None
    ).sweep
