"""`find`: rounds of runs, until every question has two adjacent ranks."""

import time
from collections.abc import Callable, Sequence

from minrank.config.catalog import Settings
from minrank.config.complete import Hashes, refuse_unread_keys
from minrank.errors import MinrankError
from minrank.reports.answer import EFFORT
from minrank.reports.sweep import read_sweep
from minrank.results.files import write_json
from minrank.results.out import OutFolder, nearby
from minrank.results.run import is_faulty
from minrank.studies.collect import collect
from minrank.studies.execution import Execution, executing, unfinished
from minrank.studies.grid import Outcome
from minrank.studies.question import Question, Search
from minrank.studies.request import Request
from minrank.sweeps.plan import plan


def run_search(
    points: Sequence[Settings], search: Search, show: Callable[[str], None] | None
) -> Outcome:
    request = Request.of(points)
    launcher, questions = request.launcher, _questions(request, search)
    first = plan([q.settings(t) for q in questions for t in q.next()], launcher.memory())
    launcher.check(first)
    if launcher.only_previews:
        folder = request.folder(create=False)
        (show or print)(launcher.preview(unfinished(first, folder), folder))
        return Outcome(read_sweep(folder), [], succeeded=True)
    folder = request.folder(kind="search")
    with executing(folder, "search", launcher, request.logger, shown=bool(show)) as execution:
        stopped = _rounds(questions, search, execution, folder)
        sweep = collect(folder)
        if show:
            show(f"\n{sweep}\n\nReport: {nearby(folder.report)}")
    runs = [run for question in questions for run in question.runs.values()]
    sound = not any(map(is_faulty, runs))
    return Outcome(
        sweep, [run.run_id for run in runs], sound and (not stopped or not launcher.waits)
    )


def _questions(request: Request, search: Search) -> list[Question]:
    for key in ("seed", *EFFORT):
        if any(point.get(key) != request.points[0].get(key) for point in request.points):
            raise MinrankError(f"find varies {key} itself. Give it one value, to start from.")
    hashes: Hashes = {}
    asked = [Question(point, search, request.launcher.memory(), hashes) for point in request.points]
    refuse_unread_keys(request.points, [question.spec.settings for question in asked])
    for question in asked:
        # Among several tasks or models, each reads only some of the keys.
        question.point = {k: v for k, v in question.point.items() if k in question.spec.settings}
    return list({question.spec.run_id: question for question in asked}.values())


def _rounds(
    questions: list[Question], search: Search, execution: Execution, folder: OutFolder
) -> dict[Question, str]:
    """Return why each unfinished question stopped. The trials of all questions share each round."""
    stopped: dict[Question, str] = {}
    started = time.monotonic()
    while True:
        wanted = {q: trials for q in questions if q not in stopped and (trials := q.next())}
        for question, trials in wanted.items():
            if len(question.runs) + len(trials) > search.max_runs and question.runs:
                stopped[question] = f"it would pass find.max_runs={search.max_runs}"
            elif question.runs and time.monotonic() - started > 60 * (
                search.max_minutes or float("inf")
            ):
                stopped[question] = f"find.max_minutes={search.max_minutes:g} had passed"
        facts = [
            q.facts(
                stopped.get(q) or ("it is running, or was interrupted" if q in wanted else None)
            )
            for q in questions
        ]
        write_json(folder.search, {"questions": facts})
        round_ = [
            (q, t, plan([q.settings(t)], execution.launcher.memory())[0])
            for q in wanted
            if q not in stopped
            for t in wanted[q]
        ]
        if not round_:
            return stopped
        execution.train([planned for _, _, planned in round_])
        for question, trial, planned in round_:
            result = folder.run(planned.spec.run_id).read_result()
            if result is None:
                stopped[question] = "some of its runs have not ended"
                continue
            question.runs[trial] = result
            if result.status == "failed":
                stopped[question] = f"a run failed ({result.cause})"
