"""report.html: one file that opens offline."""

from collections import defaultdict
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from minrank.config.schema import show
from minrank.config.spec import TASK_SIZES
from minrank.reports import vega
from minrank.reports.charts import needed_curve, rank_curve, training_curves
from minrank.reports.labels import describe
from minrank.reports.sweep import Sweep, problems, table
from minrank.reports.tables import shared_settings
from minrank.results.files import FORMAT

_MOST_LINES = 10
_MOST_CHARTED = 100


def render(template: str, **values: Any) -> str:
    loader = PackageLoader("minrank.reports")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return environment.get_template(template).render(vega=vega.bundle(), format=FORMAT, **values)


def sweep_page(sweep: Sweep) -> str:
    runs = defaultdict(list)
    for run in sweep.runs:
        runs[describe(sweep._labels.group(run.settings))].append(run)
    sections, by_metric = [], defaultdict(list)
    for index, verdict in enumerate(sweep.verdicts):
        title = describe(verdict.settings)
        drawn = index < _MOST_CHARTED and any(row.ok for row in verdict.ranks)
        charts = [rank_curve([verdict]), training_curves(runs[title], verdict)] if drawn else []
        sections.append(
            {"title": title, "verdict": verdict, "table": table(verdict), "charts": charts}
        )
        if drawn:
            by_metric[verdict.metric].append(verdict)
    shared = shared_settings(sweep)
    rows = sweep.rows()
    columns = list(dict.fromkeys(key for row in rows for key in row))
    origin = sweep.runs[0].versions | {"commit": sweep.runs[0].commit} if sweep.runs else {}
    headline = describe(
        {key: shared[key] for key in ("model", "task", "task.path") if key in shared}
    )
    return render(
        "sweep.html",
        title=sweep.out.name,
        subtitle=f"{headline} · {len(rows)} run{'s' * (len(rows) != 1)}".lstrip(" ·"),
        problems=problems(sweep),
        overview=_overview(sweep),
        overview_charts=[
            *(
                needed_curve(sweep.verdicts, key)
                for key in TASK_SIZES
                if key in sweep._labels.swept
            ),
            *(rank_curve(v) for v in by_metric.values() if 1 < len(v) <= _MOST_LINES),
        ],
        sections=sections,
        runs=[columns, *([cell(row.get(column)) for column in columns] for row in rows)],
        settings=[
            ["key", "value"],
            *([key, show(value)] for key, value in (shared | origin).items()),
        ],
    )


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else show(value)


def _overview(sweep: Sweep) -> list[list[str]] | None:
    if len(sweep.verdicts) < 2:
        return None
    return [
        ["setting", "smallest rank that trained to a solution", "largest that fell short"],
        *(
            [
                describe(v.settings),
                str(v.smallest_solving_rank or "none"),
                cell(v.largest_failing_rank),
            ]
            for v in sweep.verdicts
        ),
    ]
