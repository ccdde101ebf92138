"""A sweep over a grid of settings, from the request to the published answer."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from minrank.config.build import build_task, model_class
from minrank.config.catalog import Settings
from minrank.config.complete import Hashes, complete
from minrank.config.hosting import Host, Work
from minrank.config.own_code import code_held
from minrank.config.run_settings import RunSettings
from minrank.launch.plan import PlannedRun
from minrank.models.user import UserModel
from minrank.store.out import OutFolder, nearby
from minrank.sweeps.evaluation import add_baselines, confirm, score_again, score_held_out
from minrank.sweeps.execution import Request, executing, unfinished
from minrank.sweeps.record import Sweep
from minrank.sweeps.results import SweepResults
from minrank.sweeps.timing import time_answers
from minrank.training.own_batches import require_size_matters


@dataclass(frozen=True)
class SweepOutcome:
    sweep: Sweep
    run_ids: list[str]
    """The runs that were asked for. The folder may hold others too."""
    succeeded: bool


@code_held()
def run_grid(
    points: Sequence[Settings], show: Callable[[str], None] | None, host: Host | None = None
) -> SweepOutcome:
    """Check the whole sweep, then train it and publish the answer.

    Args:
        points: the settings of each run.
        show: it is given the results as soon as they are stored. None also hides the progress.
        host: Hydra, if it is to start the work. Its sweeper may then propose other points.
    """
    host, request = host or Host(), Request.of(points)
    skipped: list[RunSettings] = []
    launcher, runs = request.launcher, _checked(request, (), skipped)
    for spec in {run.spec.model.name: run.spec for run in runs}.values():
        if model_class(spec.model.target)[0] is UserModel:
            require_size_matters(spec, build_task(spec.task))
    request.comparison.check([run.spec.flat for run in runs])
    if host.is_tuning:
        criteria = [build_task(run.spec.task).criterion for run in runs]
        host.check_objective([criterion.maximize for criterion in criteria], launcher.waits)
    if launcher.only_previews:
        folder = request.folder(create=False)
        (show or print)(launcher.preview(unfinished(runs, folder), folder))
        return SweepOutcome(
            SweepResults(folder).read(), [run.spec.run_id for run in runs], succeeded=True
        )
    folder, run_ids, collected = request.folder(), list[str](), list[Sweep]()
    asked: list[PlannedRun] = []

    def stored_id(run: PlannedRun) -> str:
        return folder.run(run.spec.run_id).path.name

    def train(batch: Sequence[Settings]) -> None:
        planned = runs if batch is points else _checked(Request.of(batch), runs, skipped)
        run_ids.extend(map(stored_id, planned))
        asked.extend(planned)
        execution.train(planned)

    def finish() -> None:
        if relative := [run for run in asked if run.is_relative]:
            references = execution.results.references()
            add_baselines(execution, [run for run in relative if stored_id(run) in references])
        score_again(folder, [run.spec for run in asked])
        if request.comparison.tune:
            confirm(folder, run_ids)
        if request.comparison.against:
            score_held_out(folder, run_ids)
        time_answers(execution.results, asked)
        collected.append(sweep := execution.results.collect())
        if show and (launcher.waits or sweep.complete):
            show(f"\n{sweep}\n\nReport: {nearby(folder.report)}")
        elif show:
            show(f"Collect the results with: minrank report {shlex.quote(nearby(folder.path))}")

    with executing(SweepResults(folder), launcher, request.logger, shown=bool(show)) as execution:
        ranks = defaultdict[str, list[int]](list)
        for name, rank in sorted({(spec.model.name, spec.rank) for spec in skipped}):
            ranks[name].append(rank)
        execution.results.write_comparison(replace(request.comparison, skipped=dict(ranks)))
        objective = partial(_objective, folder, {})
        host.run(
            Work(folder=folder.path, points=points, train=train, finish=finish, objective=objective)
        )
    (sweep,) = collected
    statuses = {run.run_id: run.status for run in sweep.runs}
    own = {statuses.get(run_id, "pending") for run_id in run_ids}
    succeeded = not launcher.waits or ("ok" in own and own <= {"ok", "diverged"})
    return SweepOutcome(
        sweep, run_ids, succeeded and not any(r.beats_its_bound for r in sweep.runs)
    )


def _checked(
    request: Request, whole: Sequence[PlannedRun], skipped: list[RunSettings]
) -> list[PlannedRun]:
    """A batch may hold keys that only other runs of the `whole` sweep read."""
    runs = request.launcher.plan(request.points, [run.spec.flat for run in whole], skipped)
    request.launcher.check(runs)
    return runs


def _objective(folder: OutFolder, hashes: Hashes, point: Settings) -> float | None:
    result = folder.run(complete(point, hashes).run_id).read_result()
    return None if result is None else result.objective
