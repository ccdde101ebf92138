"""What each page shows, for the results that its address names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from minrank.config.schema import show
from minrank.dashboard.comparing import Comparison, Overlay
from minrank.dashboard.directory import ResultsDirectory
from minrank.dashboard.lists import Asked, FolderRun, Listed, list_runs, runs_in, runs_table
from minrank.dashboard.query import distinct
from minrank.dashboard.status import Watcher
from minrank.errors import MinrankError
from minrank.render.results import Exhibits, Results
from minrank.render.run_charts import run_charts
from minrank.render.tables import as_table
from minrank.store.files import DamagedFile
from minrank.verdicts.labels import describe, subject

_MOST_SWEPT = 8
_FACTS = ("status", "solved", "steps", "best_step", "parameters", "state_size", "device", "commit")


@dataclass(frozen=True, kw_only=True)
class Shown:
    template: str
    values: dict[str, Any]
    exhibits: Exhibits
    packages: tuple[str, ...] = ()
    """Features whose templates the page needs."""
    lasting_names: dict[str, str] = field(default_factory=dict)


class Pages:
    def __init__(
        self, directory: ResultsDirectory, watcher: Watcher, names: Sequence[str], asked: Asked
    ) -> None:
        if not names:
            raise MinrankError("Tick the sweeps to compare, or open one, in the list of results.")
        self._watcher, self._asked = watcher, asked
        self._name = names[0]
        self._all = {name: directory.results(name) for name in names}

    def results(self) -> Shown:
        found = self._narrowed(self._name)
        charts, tables = found.exhibits()
        values = {"status": self._watcher.status(found), "runs": self._runs}
        if self._runs.total:
            tables = tables | {"runs": runs_table(self._runs)}
        if own := found.page():
            template, packages = "results.html", [own.package]
            values |= own.values | {"own_template": own.template, "swept": self._swept()}
        else:
            template, packages = "other.html", []
            values |= {
                "title": found.folder.path.name,
                "subtitle": found.about(),
                "lines": found.lines(),
                "has_report": found.folder.report.exists(),
                "settings": [["key", "value"], *map(list, found.settings().items())],
            }
        return Shown(
            template=template,
            values=values,
            exhibits=(charts, tables),
            packages=tuple(packages),
            lasting_names=found.lasting_names(),
        )

    def run(self, run_id: str) -> Shown:
        results = self._all[self._name]
        run, problem = results.folder.read_run(run_id), None
        try:
            history = run.history()
        except DamagedFile as error:
            history, problem = [], str(error)
        if result := run.result:
            ends = {True: "solved", False: "not solved", None: "finished"}
            outcome = ends[result.solved] if result.status == "ok" else result.status
            steps, cause = result.steps, result.cause
            facts = {key: getattr(result, key) for key in _FACTS} | result.metrics
        else:
            cells = next((own.cells for own in results.runs() if own.run.run_id == run_id), {})
            outcome, cause = cells.get("status", "unfinished"), cells.get("cause")
            facts = dict(history[-1]) if history else {}
            steps = int(facts.get("step") or 0)
        size = describe({key: run.settings[key] for key in ("rank", "seed")})
        values = {
            "title": f"Run {run_id}",
            "headline": f"{subject([run.settings])} {size}: {outcome} after {steps:,} steps",
            "cause": cause,
            "problem": problem,
            "traceback": run.files.read_traceback(),
        }
        tables = {"result": _pairs("result", facts), "settings": _pairs("setting", run.settings)}
        return Shown(template="run.html", values=values, exhibits=(run_charts(run), tables))

    def compare(self) -> Shown:
        comparison = Comparison({name: self._narrowed(name) for name in self._all})
        charts, tables = comparison.exhibits()
        values = {
            "title": "Comparison",
            "subtitle": subject([row.records[0] for row in self._runs.rows]),
            "warnings": comparison.warnings(),
            "runs": self._runs,
        }
        exhibits = charts, tables | {"runs": runs_table(self._runs)}
        return Shown(template="compare.html", values=values, exhibits=exhibits)

    def overlay(self, metric: str) -> Shown:
        rows = [row for row in self._runs.rows if row.key in self._asked.ticked]
        if not rows:
            raise MinrankError("Tick the runs to overlay first.")
        overlay = Overlay([(row.item.folder, row.item.listed.run) for row in rows])
        differences = [
            {"run_id": row.cells["run_id"], "sweep": row.cells.get("sweep")}
            | own
            | {key: row.cells.get(key) for key in ("status", "solved", "steps", metric)}
            for row, own in zip(rows, overlay.differences, strict=True)
        ]
        values = {
            "title": "Overlay",
            "subtitle": subject([row.records[0] for row in rows]),
            "metric": metric,
            "metrics": list(dict.fromkeys([*overlay.metrics, metric])),
        }
        exhibits = overlay.charts(metric), {"overlaid_runs": as_table(differences)}
        return Shown(template="overlay.html", values=values, exhibits=exhibits)

    @cached_property
    def _runs(self) -> Listed[FolderRun]:
        return list_runs(self._all, self._asked)

    def _narrowed(self, name: str) -> Results:
        if not self._asked.filter.strip() or self._runs.problem:
            return self._all[name]
        return self._all[name].narrowed(
            [own.run.run_id for own in runs_in(self._runs.matching, name)]
        )

    def _swept(self) -> str:
        """Name the values of each key that differs between the runs."""
        runs = [own.run.settings for own in self._all[self._name].runs()]
        swept = {}
        for key in self._runs.columns:
            values = list(map(show, distinct(run[key] for run in runs if key in run)))
            if len(values) > _MOST_SWEPT:
                values[_MOST_SWEPT - 2 : -1] = ["…"]
            if len(values) > 1 and key not in ("model", "task", "trainer.start_from"):
                swept[key] = ",".join(values)
        return describe(swept)


def _pairs(noun: str, values: dict[str, Any]) -> list[list[Any]]:
    return [[noun, "value"], *([key, value] for key, value in values.items() if value is not None)]
