"""report.html: one file that opens offline."""

from functools import cache
from operator import call
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from minrank.errors import counted
from minrank.reports import vega
from minrank.reports.cells import cell
from minrank.reports.gallery import overview_charts, sections, sweep_tables
from minrank.reports.labels import describe
from minrank.reports.sweep import Sweep, problems
from minrank.reports.tables import shared_settings
from minrank.reports.verdict import statements
from minrank.results.files import FORMAT

_MOST_CHARTED = 100


@cache
def templates(*packages: str) -> Environment:
    """Templates of the packages named come first, so they can replace the report's own."""
    loader = ChoiceLoader([PackageLoader(package) for package in (*packages, "minrank.reports")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters.update(cell=cell, drawn=call, statements=statements)
    environment.globals["format"] = FORMAT
    return environment


def render(template: str, **values: Any) -> str:
    return templates().get_template(template).render(vega=vega.bundle(), **values)


def sweep_page(sweep: Sweep) -> str:
    return render("sweep.html", most_charted=_MOST_CHARTED, **sweep_contents(sweep))


def sweep_contents(sweep: Sweep) -> dict[str, Any]:
    shared, count = shared_settings(sweep), len(sweep.runs)
    origin = sweep.runs[0].versions | {"commit": sweep.runs[0].commit} if sweep.runs else {}
    headline = describe(
        {key: shared[key] for key in ("model", "task", "task.path") if key in shared}
    )
    return {
        "title": sweep.out.name,
        "subtitle": f"{headline} · {counted(count, 'run')}".lstrip(" ·"),
        "problems": problems(sweep),
        "overview": overview_charts(sweep),
        "sections": sections(sweep),
        "tables": sweep_tables(sweep),
        "settings": [["key", "value"], *map(list, (shared | origin).items())],
    }
