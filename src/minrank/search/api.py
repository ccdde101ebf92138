"""`find`: rounds of runs, until every search has come to its end."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from minrank.config.build import is_users_module
from minrank.config.catalog import LAUNCHER, Settings
from minrank.config.complete import Hashes, refuse_unread_keys
from minrank.config.hosting import Host
from minrank.config.own_code import code_held
from minrank.config.schema import from_keys
from minrank.errors import MinrankError
from minrank.launch.plan import PlannedRun
from minrank.models.user import size_argument
from minrank.search.keys import SearchKeys
from minrank.search.results import RUNNING, SearchResults
from minrank.search.state import SearchState
from minrank.search.study import Trial
from minrank.store.files import DamagedFile
from minrank.store.out import PathName, nearby
from minrank.store.run import is_faulty
from minrank.sweeps.api import python_points
from minrank.sweeps.evaluation import confirm, score_again, stored_fits
from minrank.sweeps.execution import Execution, Request, executing, unfinished
from minrank.sweeps.given import AnyModel, Data, Measure
from minrank.sweeps.grid import SweepOutcome
from minrank.sweeps.record import Sweep
from minrank.sweeps.timing import time_answers
from minrank.tasks.base import Task
from minrank.verdicts.evidence import EFFORT, SearchFacts


def find(
    *,
    model: AnyModel = "softmax",
    task: str | type[Task] | None = None,
    data: Data | None = None,
    loss: Measure | None = None,
    metric: str | Measure | None = None,
    higher_is_better: bool | None = None,
    target: float | None = None,
    tolerance: float | None = None,
    settings: Mapping[str, Any] | None = None,
    grid: Mapping[str, Iterable[Any]] | None = None,
    out: PathName | None = None,
    logger: str = "wandb",
    launcher: str = "stacked",
    progress: bool = True,
) -> Sweep:
    """Search for the smallest rank, for each combination of `grid`.

    Args:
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
        settings: other keys of the command line, and the search's own, such as `find.seeds`.
        grid: keys to sweep, each with its values, such as `{"seq_len": [8, 16]}`.
        out: the folder for the results. The same one resumes. By default a new one under outputs/.
        logger: `wandb`, or `csv` for the files alone.
        launcher: `stacked`, `basic` or `slurm`.
        progress: whether to print progress and the verdicts.
    """
    judging: Settings = {"loss": loss, "metric": metric, "higher_is_better": higher_is_better}
    judging |= {"target": target, "tolerance": tolerance}
    fixed: Settings = {
        "model": model,
        "task": task,
        "out": out,
        "logger": logger,
        LAUNCHER: launcher,
    }
    fixed |= {key: value for key, value in (settings or {}).items() if not key.startswith("find.")}
    own = {key: value for key, value in (settings or {}).items() if key not in fixed}
    search = from_keys(SearchKeys, own, "find")
    if search.key != "rank" and callable(model) and is_users_module(model):
        # The argument that gets the rank keeps its own default.
        default = size_argument(model).default
        fixed = ({"rank": default} if type(default) is int else {}) | fixed
    return run_search(
        python_points(fixed, grid or {}, data, judging, "search"),
        search,
        print if progress else None,
    ).sweep


@code_held()
def run_search(
    points: Sequence[Settings],
    search: SearchKeys,
    show: Callable[[str], None] | None,
    host: Host | None = None,
) -> SweepOutcome:
    request = Request.of(points)
    launcher, earlier = request.launcher, _earlier_searches(request)
    states = _states(request, search, earlier)
    first = launcher.plan([state.settings(t) for state in states for t in state.next()])
    launcher.check(first)
    if launcher.only_previews:
        folder = request.folder(create=False)
        (show or print)(launcher.preview(unfinished(first, folder), folder))
        return SweepOutcome(SearchResults(folder).read(), [], succeeded=True)
    results = SearchResults(request.folder(kind="search"))
    with executing(results, launcher, request.logger, shown=bool(show)) as execution:
        for state in states:
            if state.why_bracket and not state.is_users:
                execution.note(
                    f"Each size trains from scratch (find.method=bracket), because {state.why_bracket}."
                )
        stopped = (host or Host()).call(
            results.folder.path,
            points,
            lambda: _rounds(states, search, execution, results, earlier),
        )
        sweep = results.collect()
        if show:
            show(f"\n{sweep}\n\nReport: {nearby(results.folder.report)}")
    runs = [run for state in states for run in state.study.runs.values()]
    is_intact = not any(map(is_faulty, runs))
    return SweepOutcome(
        sweep, [run.run_id for run in runs], is_intact and (not stopped or not launcher.waits)
    )


def _earlier_searches(request: Request) -> list[SearchFacts]:
    try:
        return SearchResults(request.folder(create=False)).read_facts()
    except DamagedFile:
        return []  # The search writes it again, from the runs.


def _states(request: Request, search: SearchKeys, earlier: list[SearchFacts]) -> list[SearchState]:
    if request.comparison.tune or request.comparison.against:
        raise MinrankError(
            "tune and against are for `train -m`. Remove them: find tunes by itself."
        )
    if any(point.get("trainer.start_from") for point in request.points):
        raise MinrankError("find chooses trainer.start_from itself. Remove it.")
    for key in (search.key, "seed", *EFFORT):
        if any(point.get(key) != request.points[0].get(key) for point in request.points):
            raise MinrankError(f"find varies {key} itself. Give it one value, to start from.")
    hashes: Hashes = {}
    asked = [
        SearchState(point, search, request.launcher.memory(), hashes, earlier)
        for point in request.points
    ]
    refuse_unread_keys(request.points, [state.spec.flat for state in asked])
    for state in asked:
        # Among several tasks or models, each reads only some of the keys.
        state.point = {k: v for k, v in state.point.items() if k in state.spec.flat}
    return list({state.question: state for state in asked}.values())


def _rounds(
    states: list[SearchState],
    search: SearchKeys,
    execution: Execution,
    results: SearchResults,
    earlier: list[SearchFacts],
) -> dict[SearchState, str]:
    """Return why each unfinished search stopped. The trials of all of them share each round."""
    stopped: dict[SearchState, str] = {}
    started, trained = time.monotonic(), list[PlannedRun]()
    for state in states:
        if state.relative or state.adapts:
            state.study.fits = stored_fits(results.folder, state.spec, execution.note)

    def write_facts(running: Collection[SearchState]) -> None:
        unfinished = dict.fromkeys(running, RUNNING) | stopped
        results.write_facts([state.facts(unfinished.get(state)) for state in states], earlier)

    while True:
        wanted = {
            state: trials for state in states if state not in stopped and (trials := state.next())
        }
        for state, trials in wanted.items():
            if state.study.spent(trials) > search.max_runs and state.study.runs:
                stopped[state] = f"it would pass find.max_runs={search.max_runs}"
            elif state.study.runs and time.monotonic() - started > 60 * (
                search.max_minutes or float("inf")
            ):
                stopped[state] = f"find.max_minutes={search.max_minutes:g} had passed"
        answered = [state for state in states if state not in wanted and state not in stopped]
        write_facts([*wanted, *answered])
        for state in answered:
            if trials := _after_the_answer(state, results):
                wanted[state] = trials
        write_facts(wanted)
        round_ = [
            (state, t, execution.launcher.plan([state.settings(t)])[0])
            for state in wanted
            if state not in stopped
            for t in wanted[state]
        ]
        if not round_:
            time_answers(results, trained)
            return stopped
        execution.train([planned for _, _, planned in round_])
        trained += [planned for _, _, planned in round_]
        score_again(results.folder, [planned.spec for _, _, planned in round_])
        for state, trial, planned in round_:
            files = results.folder.run(planned.spec.run_id)
            result = files.read_result()
            if result is None:
                stopped[state] = "some of its runs have not ended"
                continue
            state.study.add(trial, result, files.read_scores())
            if result.status == "failed":
                stopped[state] = f"a run failed ({result.cause})"


def _after_the_answer(state: SearchState, results: SearchResults) -> list[Trial]:
    """Score the runs on a test set, and return the trials that are still owed."""
    runs = state.study.runs
    if state.confirms:
        confirm(results.folder, [run.run_id for run in runs.values()])
    verdict = results.verdict_of(state.facts(None))
    return state.next_from_scratch(verdict) if verdict else []
