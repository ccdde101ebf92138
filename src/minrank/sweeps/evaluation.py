"""What a verdict needs beyond its runs' own results: scores on a test set, and baselines."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from minrank.config.build import build_task, model_class
from minrank.config.run_settings import RunSettings
from minrank.errors import MinrankError, first_line
from minrank.launch.plan import PlannedRun
from minrank.limits import at_most_threads
from minrank.models.backbone import Backbone
from minrank.signature import Split
from minrank.store.files import DamagedFile
from minrank.store.out import Fits, OutFolder, read_fits, write_fits
from minrank.sweeps.execution import Execution
from minrank.training.baselines import fit_baselines
from minrank.training.evaluation import narrowed, score, score_splits, splits_of
from minrank.training.trained import load_trained

# More sequences than were chosen on, so that a model that just met the target can be confirmed.
_TIMES_HELD_OUT = 8
_MOST_NUMBERS = 2**20
_CPU = torch.device("cpu")


def confirm(folder: OutFolder, run_ids: Iterable[str]) -> None:
    """Store scores on a newly drawn test set, for each usable run that has none and whose task draws them."""
    draws: dict[str, Split | None] = {}
    for files in map(folder.run, run_ids):
        run = files.read_result()
        # The file alone may be from a command that was killed before the result could vouch for it.
        if run is None or run.status != "ok":
            continue
        if files.scores.name in run.checksums and "test" in files.read_scores():
            continue
        spec = RunSettings.from_flat(run.settings)
        task = build_task(spec.task)
        if spec.task_key not in draws:
            held_out = task.splits[1]["x"]
            size = min(_TIMES_HELD_OUT * len(held_out), _MOST_NUMBERS // held_out[0].numel())
            draws[spec.task_key] = task.fresh_draw(max(size, len(held_out)))
        if (fresh := draws[spec.task_key]) is not None:
            model = load_trained(files.checkpoint).model
            with at_most_threads(1):
                files.write_scores(
                    score(model, task, narrowed(fresh, model, task), _CPU, "test")[1]
                )


def score_held_out(folder: OutFolder, run_ids: Iterable[str]) -> None:
    """Store each held-out sequence's score where a run has none, so that two models can be paired."""
    for files in map(folder.run, run_ids):
        run = files.read_result()
        if run and run.status == "ok" and files.scores.name not in run.checksums:
            task = build_task(RunSettings.from_flat(run.settings).task)
            model = load_trained(files.checkpoint).model
            held_out = splits_of(task, model, None).validation
            with at_most_threads(1):
                files.write_scores(score(model, task, held_out, _CPU, "validation")[1])


def score_again(folder: OutFolder, specs: Iterable[RunSettings]) -> None:
    """Score a run from its checkpoint if its stored scores lack the groups or resamples that its task needs."""
    for spec in specs:
        files = folder.run(spec.run_id)
        run = files.read_result_alone()
        stored = files.read_scores() if run and run.validation else None
        if run is None or stored is None or "test_groups" in stored:
            continue
        task = build_task(spec.task)
        if not stored or "group" in task.splits[1]:
            model = load_trained(files.checkpoint).model
            splits = splits_of(task, model, spec.trainer.validation)
            files.write_scores(score_splits(model, task, splits, _CPU)[2])


def stored_fits(folder: OutFolder, spec: RunSettings, note: Callable[[str], None]) -> Fits:
    """Return the constant and the linear baseline of the run's data, fitting them the first time."""
    with suppress(DamagedFile):
        if (fits := read_fits(folder, spec.flat)) is not None:
            return fits
    try:
        fits = fit_baselines(build_task(spec.task), spec.trainer.validation)
    except MinrankError:
        raise
    except Exception as error:  # A user's loss may need something that only their model returns.
        note(
            f"task={spec.task.name} gets no linear baseline: fitting one raised {first_line(error)}"
        )
        return {}
    write_fits(folder, spec.flat, fits)
    return fits


def _control_of(spec: RunSettings) -> RunSettings | None:
    """Return the same run with attention switched off, if the model has that switch and it is on."""
    arguments = spec.model.arguments
    has_switch = issubclass(model_class(spec.model.target)[0], Backbone)
    if not has_switch or arguments.get("attention", False) is False or spec.trainer.start_from:
        return None
    return replace(spec, model=replace(spec.model, arguments=arguments | {"attention": False}))


def add_baselines(execution: Execution, references: Sequence[PlannedRun]) -> None:
    """Fit and train the baselines of these runs, each the reference of a relative verdict."""
    controls = []
    for run in sorted(references, key=lambda run: run.spec.task_key):
        stored_fits(execution.folder, run.spec, execution.note)
        if control := _control_of(run.spec):
            controls.append(replace(run, spec=control))
    execution.train_controls(controls)
