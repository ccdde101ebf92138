"""Takes a list of runs to their stored results, in this process."""

from collections.abc import Sequence
from pathlib import Path

import torch

from minrank.config.own_code import code_held, has_changed
from minrank.config.run_settings import CODE_GROUPS, RunSettings
from minrank.errors import ChangedCode, WriteError, first_line
from minrank.store.out import OutFolder
from minrank.training import interrupts, processes
from minrank.training.devices import using_only
from minrank.training.events import Emit
from minrank.training.plain_steps import needs_no_trainer, take_plain_steps
from minrank.training.run_state import RunState, contained, store_failure
from minrank.training.single_run import train_alone
from minrank.training.stack import train_stack


@code_held()
def train_runs(
    specs: Sequence[RunSettings],
    out: OutFolder,
    device: torch.device,
    emit: Emit,
    *,
    stacked: bool,
) -> None:
    """Raises only Interrupted, after saving, or WriteError. Other failures become results."""
    with interrupts.deferred(), torch.enable_grad(), using_only(device):
        started = (_start(spec, out, device, emit) for spec in specs if not interrupts.requested())
        runs = [run for run in started if run and not run.done]
        if stacked and runs and not interrupts.requested():
            train_stack(runs)
        for run in runs:
            if not run.done and not interrupts.requested():
                with contained(run):
                    (take_plain_steps if needs_no_trainer(run) else train_alone)(run)
            if not run.done:
                run.save()


@code_held()
def train_with_others(
    spec: RunSettings, out: OutFolder, seat: processes.Seat, meeting: Path, emit: Emit
) -> None:
    """Be one of a run's processes. Any failure is raised, for their launcher to end them all."""
    device = seat.devices[seat.local_rank]
    with interrupts.deferred(), torch.enable_grad(), using_only(device):
        _require_planned_code(spec)
        processes.join(seat, meeting)
        run = RunState(spec, out, device, emit)
        if not run.done:
            train_alone(run)
        if not run.done:
            run.save()
        processes.leave()


def _require_planned_code(spec: RunSettings) -> None:
    """A job imports the user's files anew, and they may have been edited while it waited."""
    for group, noun in CODE_GROUPS.items():
        if has_changed(spec.flat, group):
            raise ChangedCode(
                f"The {noun}'s code has changed since this run was planned, or is other in its "
                "job than in the command. Run the command again."
            )


def _start(spec: RunSettings, out: OutFolder, device: torch.device, emit: Emit) -> RunState | None:
    try:
        _require_planned_code(spec)
        return RunState(spec, out, device, emit)
    except WriteError:
        raise
    except Exception as error:
        out.run(spec.run_id).write_traceback()
        store_failure(spec, out, emit, first_line(error))
        return None
