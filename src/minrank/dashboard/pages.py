"""What each page shows, for the results that its address names."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.dashboard.directory import ResultsDirectory
from minrank.dashboard.lists import (
    Asked,
    FolderRun,
    Selection,
    distinct,
    list_runs,
    runs_in,
    runs_table,
)
from minrank.errors import MinrankError, counted
from minrank.render.charts import Charts
from minrank.render.rank_charts import drawable, rank_curve
from minrank.render.results import Exhibits, Progress, Results, State
from minrank.render.run_charts import overlay, run_charts
from minrank.render.tables import answers, as_table, pairs
from minrank.store.files import DamagedFile
from minrank.store.run import RunSoFar
from minrank.verdicts.labels import Labels, describe, subject
from minrank.verdicts.verdict import Verdict

_MOST_SWEPT = 8
_FACTS = ("status", "solved", "steps", "best_step", "parameters", "state_size", "device", "commit")

_MEANINGS: dict[State, str] = {
    "running": "Answers are from the runs that have finished so far.",
    "queued": "It is waiting in SLURM's queue.",
    "killed": "It stopped before its end, so what it shows is not final.",
    "stopped": "It stopped between two rounds, at its budget or for SLURM, so what it shows is not final.",
    "unfinished": "It was submitted to SLURM, which cannot be asked about it from here.",
}


@dataclass(frozen=True, kw_only=True)
class Shown:
    template: str
    values: dict[str, Any]
    exhibits: Exhibits
    packages: tuple[str, ...] = ()
    """The packages whose templates the page needs."""
    lasting_names: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class WorkStatus:
    """What a page says of work that has not finished."""

    state: State
    meaning: str
    progress: Progress | None
    time_left: str | None
    commands: list[str]


class PaceWatcher:
    """Takes the pace of each running folder from the steps that it has been seen to store."""

    def __init__(self) -> None:
        self._first_seen: dict[Path, Progress] = {}

    def status(self, results: Results) -> WorkStatus:
        folder, state, progress = results.folder, results.state(), results.progress()
        return WorkStatus(
            state=state,
            meaning="" if state == "running" and not progress else _MEANINGS.get(state, ""),
            progress=progress,
            time_left=self._time_left(folder.path, progress if state == "running" else None),
            commands=[str(command) for command in folder.commands() if command],
        )

    def _time_left(self, path: Path, now: Progress | None) -> str | None:
        first = self._first_seen.get(path)
        # Steps that were stored before the folder's latest command began say nothing of its pace.
        if now is None or now.as_of < (path / "minrank.json").stat().st_mtime:
            self._first_seen.pop(path, None)
            return None
        if first is None or first.runs != now.runs or first.steps_left < now.steps_left:
            self._first_seen[path] = first = now
        if first.steps_left == now.steps_left or now.as_of <= first.as_of:
            return None
        pace = (first.steps_left - now.steps_left) / (now.as_of - first.as_of)
        return _duration(now.steps_left / pace)


class Pages:
    def __init__(
        self, directory: ResultsDirectory, watcher: PaceWatcher, names: Sequence[str], asked: Asked
    ) -> None:
        if not names:
            raise MinrankError("Tick the sweeps to compare, or open one, in the list of results.")
        self._watcher, self._asked = watcher, asked
        self._all: dict[str, Results] = {}
        self._unread: list[MinrankError] = []
        for name in names:
            try:
                self._all[name] = directory.results(name)
            except MinrankError as error:
                self._unread.append(error)
        if not self._all:
            raise self._unread[0]
        self._name = next(iter(self._all))

    def results(self) -> Shown:
        found = self._narrowed(self._name)
        status, page, (charts, tables) = self._watcher.status(found), found.page(), found.exhibits()
        if self._runs.total:
            tables = tables | {"runs": runs_table(self._runs)}
        step = None if status.state in ("running", "queued") else found.next_step()
        values = {
            "own_template": page.template,
            "status": status,
            "next_step": step and step.instruction(),
            "runs": self._runs,
            "swept": self._swept(),
            "has_report": found.folder.report.exists(),
        }
        return Shown(
            template="results.html",
            values=page.values | values,
            exhibits=(charts, tables),
            packages=(page.package,),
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
        tables = {"result": pairs("result", facts), "settings": pairs("setting", run.settings)}
        return Shown(template="run.html", values=values, exhibits=(run_charts(run), tables))

    def compare(self) -> Shown:
        comparison = _SideBySide({name: self._narrowed(name) for name in self._all})
        charts, tables = comparison.exhibits()
        values = {
            "title": "Comparison",
            "subtitle": subject([row.records[0] for row in self._runs.rows]),
            "warnings": [*map(str, self._unread), *comparison.warnings()],
            "runs": self._runs,
        }
        exhibits = charts, tables | {"runs": runs_table(self._runs)}
        return Shown(template="compare.html", values=values, exhibits=exhibits)

    def overlay(self, metric: str) -> Shown:
        rows = [row for row in self._runs.rows if row.key in self._asked.ticked]
        if not rows:
            raise MinrankError("Tick the runs to overlay first.")
        overlay = _Overlay([(row.item.folder, row.item.listed.run) for row in rows])
        differences = [
            {"run_id": row.cells["run_id"], "folder": row.cells.get("folder")}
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
    def _runs(self) -> Selection[FolderRun]:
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
            values = distinct(run[key] for run in runs if key in run)
            if len(values) > 1 and key not in ("model", "task", "trainer.start_from"):
                swept[key] = _listed(values)
        return describe(swept)


def _listed(values: Sequence[Any]) -> str:
    shown = list(map(show, distinct(values)))
    if len(shown) > _MOST_SWEPT:
        shown[_MOST_SWEPT - 2 : -1] = ["…"]
    return ",".join(shown)


class _SideBySide:
    """Several sweeps' verdicts, each named by the settings that set it apart."""

    def __init__(self, folders: Mapping[str, Results]) -> None:
        self._results = folders
        self._states = {name: results.state() for name, results in folders.items()}
        found = [(name, *pair) for name, results in folders.items() for pair in results.verdicts()]
        labels = Labels([runs[0] for _, _, runs in found], ["trainer.start_from"])
        named = [labels.group(runs[0]) | verdict.settings for _, verdict, runs in found]
        # Seeds and ranks vary within a verdict, so they name only those that nothing else does.
        for key in ("seed", "rank"):
            values = [_listed([run[key] for run in runs]) for _, _, runs in found]
            alike = defaultdict(set)
            for settings, value in zip(named, values, strict=True):
                alike[describe(settings)].add(value)
            named = [
                settings | {key: value} if len(alike[describe(settings)]) > 1 else settings
                for settings, value in zip(named, values, strict=True)
            ]
        self._verdicts = [
            (name, verdict, describe(settings))
            for (name, verdict, _), settings in zip(found, named, strict=True)
        ]

    def warnings(self) -> list[str]:
        lines = [
            f"{name} is {state}: its answers are not final."
            for name, state in self._states.items()
            if self._is_unfinished(name)
        ]
        groups = self._by_metric().values()
        if len(groups) > 1:
            lines.append(
                "These sweeps are judged by different metrics, so each metric has a chart."
            )
        if any(len({verdict.target for verdict in group.values()}) > 1 for group in groups):
            lines.append("The targets differ, so an equal rank need not mean an equal result.")
        return lines

    def exhibits(self) -> Exhibits:
        charts: Charts = {
            f"comparison_{metric}": partial(rank_curve, list(group.values()), list(group))
            for metric, group in self._by_metric().items()
        }
        rows = []
        for name, verdict, differences in self._verdicts:
            (answer,) = answers([verdict], is_final=not self._is_unfinished(name))
            about = {"folder": name, "state": self._states[name], "setting": None}
            rows.append(
                about | {"target": verdict.target} | answer | {"setting": differences or None}
            )
        silent = self._results.keys() - {name for name, _, _ in self._verdicts}
        rows += [{"folder": name, "state": self._states[name]} for name in sorted(silent)]
        return charts, {"comparison": as_table(rows)}

    def _is_unfinished(self, name: str) -> bool:
        return self._states[name] not in ("finished", "has problems")

    def _by_metric(self) -> dict[str, dict[str, Verdict]]:
        groups: dict[str, dict[str, Verdict]] = defaultdict(dict)
        for name, verdict, differences in self._verdicts:
            if drawable(verdict):
                source = f"{name}, {self._states[name]}" if self._is_unfinished(name) else name
                label = f"{differences} ({source})" if differences else source
                groups[verdict.metric][label] = verdict
        return groups


class _Overlay:
    """Runs on one chart, each named by the settings that set it apart."""

    def __init__(self, runs: Sequence[tuple[str, RunSoFar]]) -> None:
        """Each run comes with its folder's name."""
        labels = Labels([run.settings for _, run in runs])
        self.differences: list[Settings] = [labels.of(run.settings) for _, run in runs]
        names = list(map(describe, self.differences))
        counts = Counter(names)
        self._runs = {
            name if name and counts[name] == 1 else f"{name} ({folder} {run.run_id})".strip(): run
            for name, (folder, run) in zip(names, runs, strict=True)
        }
        recorded = (key for _, run in runs for row in run.intact_history() for key in row)
        self.metrics = [key for key in dict.fromkeys(recorded) if key != "step"]

    def charts(self, metric: str) -> Charts:
        return {"overlay": partial(overlay, self._runs, metric)}


def _duration(seconds: float) -> str:
    """Round a time to one unit.

    >>> _duration(0.2), _duration(100), _duration(30_000)
    ('1 second', '2 minutes', '8 hours')
    """
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 1.5 * size:
            return counted(round(seconds / size), unit)
    return counted(max(1, round(seconds)), "second")
