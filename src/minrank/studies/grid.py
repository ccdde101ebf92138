"""A sweep over a grid of settings, from the request to the published answer."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from minrank.config.catalog import Settings
from minrank.reports.sweep import Sweep, read_sweep
from minrank.results.out import nearby
from minrank.studies.collect import collect
from minrank.studies.execution import executing, unfinished
from minrank.studies.request import Request
from minrank.sweeps.plan import plan


@dataclass(frozen=True)
class Outcome:
    sweep: Sweep
    run_ids: list[str]
    """The runs that were asked for. The folder may hold others too."""
    succeeded: bool


def run_grid(points: Sequence[Settings], show: Callable[[str], None] | None) -> Outcome:
    """`show` is given the results as soon as they are stored. None also hides the progress."""
    request = Request.of(points)
    launcher = request.launcher
    runs = plan(request.points, launcher.memory())
    launcher.check(runs)
    run_ids = [run.spec.run_id for run in runs]
    if launcher.only_previews:
        folder = request.folder(create=False)
        (show or print)(launcher.preview(unfinished(runs, folder), folder))
        return Outcome(read_sweep(folder), run_ids, succeeded=True)
    folder = request.folder()
    with executing(folder, "sweep", launcher, request.logger, shown=bool(show)) as execution:
        execution.train(runs)
        sweep = collect(folder)
        if show and (launcher.waits or sweep.complete):
            show(f"\n{sweep}\n\nReport: {nearby(folder.report)}")
        elif show:
            show(f"Collect the results with: minrank report {shlex.quote(nearby(folder.path))}")
    statuses = {run.run_id: run.status for run in sweep.runs}
    own = {statuses.get(run_id, "pending") for run_id in run_ids}
    succeeded = not launcher.waits or ("ok" in own and own <= {"ok", "diverged"})
    return Outcome(sweep, run_ids, succeeded and not any(r.beats_its_bound for r in sweep.runs))
