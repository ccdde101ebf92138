"""`find`: rounds of runs, until every search has come to its end."""

import time
from collections.abc import Callable, Collection, Sequence

from minrank.config.catalog import Settings
from minrank.config.code.own import code_held
from minrank.config.complete import Hashes, refuse_unread_keys
from minrank.config.hosting import Host
from minrank.errors import MinrankError
from minrank.launch.plan import plan
from minrank.search.course import Trial
from minrank.search.keys import Search
from minrank.search.results import SearchResults
from minrank.search.state import SearchState
from minrank.store.files import DamagedFile
from minrank.store.out import nearby
from minrank.store.run import is_faulty
from minrank.sweeps.api import (
    Execution,
    Request,
    SweepOutcome,
    add_baselines,
    confirm,
    executing,
    score_again,
    stored_fits,
    unfinished,
)
from minrank.verdicts.search import EFFORT, SearchFacts


@code_held()
def run_search(
    points: Sequence[Settings],
    search: Search,
    show: Callable[[str], None] | None,
    host: Host | None = None,
) -> SweepOutcome:
    request = Request.of(points)
    launcher, earlier = request.launcher, _earlier_searches(request)
    states = _states(request, search, earlier)
    first = plan([state.settings(t) for state in states for t in state.next()], launcher.memory())
    launcher.check(first)
    if launcher.only_previews:
        folder = request.folder(create=False)
        (show or print)(launcher.preview(unfinished(first, folder), folder))
        return SweepOutcome(SearchResults(folder).read(), [], succeeded=True)
    results = SearchResults(request.folder(kind="search"))
    with executing(results, launcher, request.logger, shown=bool(show)) as execution:
        for state in states:
            if state.why_bracket:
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
    runs = [run for state in states for run in state.course.runs.values()]
    sound = not any(map(is_faulty, runs))
    return SweepOutcome(
        sweep, [run.run_id for run in runs], sound and (not stopped or not launcher.waits)
    )


def _earlier_searches(request: Request) -> list[SearchFacts]:
    try:
        return SearchResults(request.folder(create=False)).read_facts()
    except DamagedFile:
        return []  # The search writes it again, from the runs.


def _states(request: Request, search: Search, earlier: list[SearchFacts]) -> list[SearchState]:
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
    search: Search,
    execution: Execution,
    results: SearchResults,
    earlier: list[SearchFacts],
) -> dict[SearchState, str]:
    """Return why each unfinished search stopped. The trials of all of them share each round."""
    stopped: dict[SearchState, str] = {}
    started = time.monotonic()
    for state in states:
        if state.relative:
            state.course.fits = stored_fits(results.folder, state.spec, execution.note)

    def write_facts(running: Collection[SearchState]) -> None:
        unfinished = dict.fromkeys(running, "it is running, or was interrupted") | stopped
        results.write_facts([state.facts(unfinished.get(state)) for state in states], earlier)

    while True:
        wanted = {
            state: trials for state in states if state not in stopped and (trials := state.next())
        }
        for state, trials in wanted.items():
            if state.course.spent(trials) > search.max_runs and state.course.runs:
                stopped[state] = f"it would pass find.max_runs={search.max_runs}"
            elif state.course.runs and time.monotonic() - started > 60 * (
                search.max_minutes or float("inf")
            ):
                stopped[state] = f"find.max_minutes={search.max_minutes:g} had passed"
        answered = [state for state in states if state not in wanted and state not in stopped]
        write_facts([*wanted, *answered])
        for state in answered:
            if trials := _after_the_answer(state, execution, results):
                wanted[state] = trials
        write_facts(wanted)
        round_ = [
            (state, t, plan([state.settings(t)], execution.launcher.memory())[0])
            for state in wanted
            if state not in stopped
            for t in wanted[state]
        ]
        if not round_:
            return stopped
        execution.train([planned for _, _, planned in round_])
        score_again(results.folder, [planned.spec for _, _, planned in round_])
        for state, trial, planned in round_:
            files = results.folder.run(planned.spec.run_id)
            result = files.read_result()
            if result is None:
                stopped[state] = "some of its runs have not ended"
                continue
            state.course.add(trial, result, files.read_scores())
            if result.status == "failed":
                stopped[state] = f"a run failed ({result.cause})"


def _after_the_answer(
    state: SearchState, execution: Execution, results: SearchResults
) -> list[Trial]:
    """Confirm the runs, give the reference its control, and return the trials that are still owed."""
    runs = state.course.runs
    if state.confirms:
        confirm(results.folder, [run.run_id for run in runs.values()])
    if state.relative and not state.compares:
        largest = max(trial.rank for trial in runs)
        points = [state.settings(trial) for trial in runs if trial.rank == largest]
        add_baselines(execution, plan(points, execution.launcher.memory()))
    verdict = results.verdict_of(state.facts(None))
    return state.next_from_scratch(verdict) if verdict else []
