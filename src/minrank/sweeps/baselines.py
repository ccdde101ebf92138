"""Makes the baselines of a folder's relative verdicts."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from minrank.config.build import build_task, model_class
from minrank.config.run_settings import RunSettings
from minrank.errors import MinrankError, first_line
from minrank.launch.plan import PlannedRun
from minrank.models.backbone import Backbone
from minrank.store.baselines import Fits, read_fits, write_fits
from minrank.store.files import DamagedFile
from minrank.store.out import OutFolder
from minrank.sweeps.execution import Execution
from minrank.training.baselines import fit_baselines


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


def control_of(spec: RunSettings) -> RunSettings | None:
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
        if control := control_of(run.spec):
            controls.append(replace(run, spec=control))
    execution.train_controls(controls)
