"""Sweeps from Python."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from minrank.config.catalog import LAUNCHER, Settings
from minrank.errors import MinrankError
from minrank.render import vega
from minrank.render.results import open_results
from minrank.store.out import OutFolder, PathName
from minrank.store.run import Run
from minrank.sweeps.given import AnyModel, Data, Measure, task_keys
from minrank.sweeps.grid import SweepOutcome, run_grid
from minrank.sweeps.record import Sweep
from minrank.sweeps.results import SweepResults
from minrank.tasks.base import Task


def sweep(
    *,
    rank: int | Iterable[int],
    model: AnyModel = "softmax",
    task: str | type[Task] | None = None,
    data: Data | None = None,
    loss: Measure | None = None,
    metric: str | Measure | None = None,
    higher_is_better: bool | None = None,
    target: float | None = None,
    tolerance: float | None = None,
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
        model: a name from conf/model, a function from a size to a module, or a module's class.
        task: a name from conf/task, or a subclass of `Task`. By default `teacher`.
        data: a file, a pair of arrays (X, Y), a Dataset, a DataLoader, a dict of those under
            `train`, `validation` and `test`, a LightningDataModule, or a function that returns any
            of the last four.
        loss: a function of (prediction, target). By default it follows the targets' type.
        metric: what is judged: such a function, a torchmetrics `Metric`, or `accuracy`, `f1`,
            `auroc` or `mae`. By default it is the loss.
        higher_is_better: by default the metric is tried on right and wrong predictions.
        target: the test metric that counts as solved.
        tolerance: with no target, how far a size may trail the reference.
        settings: other keys of the command line, such as `{"task.true_rank": 3}`.
        grid: keys to sweep, each with its values, such as `{"seq_len": [8, 16]}`.
        out: the folder for the results. The same one resumes. By default a new one under outputs/.
        logger: `wandb`, or `csv` for the files alone.
        launcher: `stacked`, `basic`, `slurm`, or a Hydra plugin's, such as `joblib`.
        progress: whether to print progress and the verdicts.
    """
    axes = {"rank": rank, "seed": seed, **(grid or {})}
    judging: Settings = {"loss": loss, "metric": metric, "higher_is_better": higher_is_better}
    judging |= {"target": target, "tolerance": tolerance}
    fixed = {"model": model, "task": task, "out": out, "logger": logger, LAUNCHER: launcher}
    return _run(fixed | dict(settings or {}), axes, data, judging, progress).sweep


def train(
    *,
    rank: int,
    model: AnyModel = "softmax",
    task: str | type[Task] | None = None,
    data: Data | None = None,
    loss: Measure | None = None,
    metric: str | Measure | None = None,
    higher_is_better: bool | None = None,
    target: float | None = None,
    tolerance: float | None = None,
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
        model: a name from conf/model, a function from a size to a module, or a module's class.
        task: a name from conf/task, or a subclass of `Task`. By default `teacher`.
        data: a file, a pair of arrays (X, Y), a Dataset, a DataLoader, a dict of those under
            `train`, `validation` and `test`, a LightningDataModule, or a function that returns any
            of the last four.
        loss: a function of (prediction, target). By default it follows the targets' type.
        metric: what is judged: such a function, a torchmetrics `Metric`, or `accuracy`, `f1`,
            `auroc` or `mae`. By default it is the loss.
        higher_is_better: by default the metric is tried on right and wrong predictions.
        target: the test metric that counts as solved.
        tolerance: with no target, how far a size may trail the reference.
        settings: other keys of the command line, such as `{"task.true_rank": 3}`.
        out: the folder for the results. The same one resumes. By default a new one under outputs/.
        logger: `wandb`, or `csv` for the files alone.
        progress: whether to print progress and the verdicts.
    """
    judging: Settings = {"loss": loss, "metric": metric, "higher_is_better": higher_is_better}
    judging |= {"target": target, "tolerance": tolerance}
    fixed = {"model": model, "task": task, "out": out, "logger": logger, "rank": rank, "seed": seed}
    outcome = _run(fixed | dict(settings or {}), {}, data, judging, progress)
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
    fixed: Settings, axes: Mapping[str, Any], data: Data | None, judging: Settings, kind: str
) -> list[Settings]:
    """Compose a Python call as the command line is, for a folder of this `kind`."""
    from minrank.config.compose import Composer  # Hydra is slow to import, and only this needs it.

    vega.prefetch()
    fixed = fixed | task_keys(fixed, data, judging, kind)
    swept = {key: _values(values) for key, values in axes.items()}
    given = {key: [value] for key, value in fixed.items() if key not in swept} | swept
    return Composer(interpolate=False).points(given, multirun=True)


def _run(
    fixed: Settings, axes: Mapping[str, Any], data: Data | None, judging: Settings, progress: bool
) -> SweepOutcome:
    return run_grid(python_points(fixed, axes, data, judging, "sweep"), print if progress else None)


def _values(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )
