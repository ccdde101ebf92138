"""A sweep's page, and each of its charts and tables by name, for exports."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from minrank.config.run_settings import TASK_SIZES
from minrank.errors import counted
from minrank.render.charts import Charts
from minrank.render.forecast_chart import forecast_chart
from minrank.render.page import Page
from minrank.render.rank_charts import (
    by_metric,
    drawable,
    frontier_chart,
    has_needed,
    heat_map,
    needed_curve,
    other_settings,
    rank_curve,
)
from minrank.render.results import name_suffixes
from minrank.render.run_charts import overlay, training_curves
from minrank.render.tables import Table, answers, as_table, frontier_table, rank_table
from minrank.store.run import Run
from minrank.store.sharing import for_sharing, without_folders
from minrank.sweeps.record import Sweep, problems, shared_settings
from minrank.verdicts.labels import describe, subject
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import STATES, size_name

_MOST_LINES, _MOST_HEAT_MAPS, _MOST_UNFINISHED = 10, 6, 16


def _shared_problems(sweep: Sweep) -> list[str]:
    """A file of the sweep is named from its folder, where the report is."""
    lines = [line.replace(f"{sweep.out}{os.sep}", "") for line in problems(sweep)]
    failed = {run.cause: run.settings for run in sweep.runs if run.status == "failed"}
    return [without_folders(line, *failed.values()) for line in lines]


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    verdict: Verdict
    runs: Sequence[Run]
    table_name: str
    table: Table
    charts: Charts

    @property
    def answer(self) -> int | None:
        """The first cell of the table's row that is marked."""
        return self.verdict.smallest_solving_rank


class SweepPage:
    def __init__(self, sweep: Sweep, run_ids: set[str] | None = None) -> None:
        """With `run_ids`, only the verdicts that those runs are part of are shown.

        Each is still judged on all of its runs, so that no filter can change an answer.
        """
        self.sweep, self._run_ids = sweep, run_ids
        self.lasting_names: dict[str, str] = {}
        self._is_final = not sweep.pending and all(v.settled for v in sweep.verdicts)
        self.sections = self._sections()
        self._frontiers = self._frontier_sections()
        self._overview = self._unfinished_chart() | self._overview_charts()

    def charts(self) -> Charts:
        sections = self._frontiers + self.sections
        return self._overview | {k: v for own in sections for k, v in own.charts.items()}

    @cached_property
    def tables(self) -> dict[str, Table]:
        ranks = [
            verdict.settings
            | {verdict.size_key: row.rank, "metric": verdict.metric, "median": row.median}
            | {"low": row.low, "high": row.high, "state": STATES.get(row.state or "")}
            | {"estimate": row.estimate, "lower": row.lower, "upper": row.upper}
            | {"solved": row.solved, "runs": row.runs, "proved limit": row.limit}
            for verdict, runs in ((own.verdict, own.runs) for own in self.sections)
            for row in verdict.ranks
            if self._run_ids is None
            or self._shows([run for run in runs if run.settings[verdict.size_key] == row.rank])
        ]
        pairs = zip(self.sweep.runs, self.sweep.rows(), strict=True)
        return {
            "answers": as_table(answers([own.verdict for own in self.sections], self._is_final)),
            "ranks": as_table(ranks),
            "runs": as_table([row for run, row in pairs if self._shows([run])]),
        } | {own.table_name: own.table for own in self._frontiers + self.sections}

    def page(self, most_charted: int, is_live: bool = False) -> Page:
        """Only the first `most_charted` verdicts get charts. A live page lists pending runs itself."""
        sweep = self.sweep
        origin = sweep.runs[0].versions | {"commit": sweep.runs[0].commit} if sweep.runs else {}
        runs = [run.settings for run in sweep._all_runs()]
        settings = shared_settings(sweep) if is_live else for_sharing(shared_settings(sweep))
        values = {
            "title": sweep.out.name,
            "subtitle": f"{subject(runs)} · {counted(len(runs), 'run')}".lstrip(" ·"),
            "problems": problems(sweep, with_pending=False) if is_live else _shared_problems(sweep),
            "so_far": f"So far, from {len(sweep.runs)} of {len(runs)} runs:"
            if sweep.pending
            else "",
            "overview": self._overview,
            "frontiers": self._frontiers,
            "sections": self.sections,
            "left_out": len(sweep.verdicts) - len(self.sections),
            "most_charted": most_charted,
            "tables": self.tables,
            "settings": [["key", "value"], *map(list, (settings | origin).items())],
        }
        return Page(__package__, "sweep.html", values)

    def _shows(self, runs: Sequence[Run]) -> bool:
        return self._run_ids is None or any(run.run_id in self._run_ids for run in runs)

    def _name(self, stem: str, suffix: str, number: int, runs: Sequence[Run]) -> str:
        """Names change when a sweep is extended, so an exhibit also answers to each of its runs."""
        self.lasting_names |= {f"{stem}-{run.run_id}": stem + suffix for run in runs}
        self.lasting_names[f"{stem}_{number}"] = stem + suffix
        return stem + suffix

    def _sections(self) -> list[Section]:
        found = []
        suffixes = name_suffixes([describe(verdict.settings) for verdict in self.sweep.verdicts])
        judged = zip(self.sweep.verdicts, self.sweep._judged, suffixes, strict=True)
        for index, (verdict, runs, suffix) in enumerate(judged, start=1):
            if not self._shows(runs):
                continue
            name = partial(self._name, suffix=suffix, number=index)
            charts: Charts = {
                name("rank_curve", runs=runs): partial(rank_curve, [verdict]),
                name("training_curves", runs=runs): partial(training_curves, runs, verdict),
            }
            if verdict.checkpoint and any((run.signature or {}).get("horizon") for run in runs):
                checkpoint = self.sweep.out / verdict.checkpoint
                charts[name("forecasts", runs=runs)] = partial(forecast_chart, checkpoint)
            found.append(
                Section(
                    title=describe(verdict.settings),
                    verdict=verdict,
                    runs=runs,
                    table_name=name("by_rank", runs=runs),
                    table=rank_table(verdict),
                    charts=charts if drawable(verdict) else {},
                )
            )
        return found

    def _frontier_sections(self) -> list[Section]:
        found = []
        suffixes = name_suffixes([describe(own.verdict.settings) for own in self.sweep.frontiers])
        for index, frontier in enumerate(self.sweep.frontiers, start=1):
            verdict = frontier.verdict
            runs = [
                run
                for run in self.sweep.runs
                if verdict.settings.items() <= self.sweep._labels.of(run.settings).items()
            ]
            if not self._shows(runs):
                continue
            name = self._name(f"against_{verdict.size_key}", suffixes[index - 1], index, runs)
            title = f"All models by {size_name(verdict.size_key)} {describe(verdict.settings)}"
            found.append(
                Section(
                    title=title.strip(),
                    verdict=verdict,
                    runs=runs,
                    table_name=name,
                    table=frontier_table(frontier),
                    charts={name: partial(frontier_chart, frontier)},
                )
            )
        return found

    def _unfinished_chart(self) -> Charts:
        begun = {
            self.sweep._labels.name(run.settings): run
            for run in self.sweep._unfinished
            if (self._run_ids is None or run.run_id in self._run_ids) and run.files.history.exists()
        }
        first = dict(list(begun.items())[:_MOST_UNFINISHED])
        title = "Unfinished runs" + (f", {len(first)} of {len(begun)}" if first != begun else "")
        return {"unfinished_runs": partial(overlay, first, "loss", title)} if begun else {}

    def _placed_by(self, key: str) -> list[Verdict]:
        """Return the verdicts in which a swept key is a number. A null counts as what was built."""
        placed = []
        for own in (own for own in self.sections if key in own.verdict.settings):
            value = own.verdict.settings[key]
            if value is None and own.runs:
                value = (own.runs[0].built or {}).get(key)
            if type(value) in (int, float):
                placed.append(replace(own.verdict, settings=own.verdict.settings | {key: value}))
        return placed if any(map(has_needed, placed)) and not key.endswith("seed") else []

    def _overview_charts(self) -> Charts:
        """The charts that span verdicts."""
        if len(self.sweep.verdicts) < 2:
            return {}
        charts: Charts = {}
        verdicts = [own.verdict for own in self.sections]
        for key in self.sweep._labels.swept:
            if placed := self._placed_by(key):
                name = f"rank_needed_by_{key.replace('.', '_')}"
                charts[name] = partial(needed_curve, placed, key)
        for key in (key for key in TASK_SIZES if key in self.sweep._labels.swept):
            alike = defaultdict(list)
            for own in self.sections:
                if own.verdict.settings.get(key) is not None and drawable(own.verdict):
                    alike[other_settings(own.verdict, key), own.verdict.metric].append(own)
            suffixes = name_suffixes([rest for rest, _ in alike])
            for index, ((rest, _), group) in enumerate(alike.items(), start=1):
                if index <= _MOST_HEAT_MAPS:
                    runs = [run for own in group for run in own.runs]
                    name = self._name(f"heat_map_{key}", suffixes[index - 1], index, runs)
                    mapped = [own.verdict for own in group]
                    charts[name] = partial(heat_map, mapped, key, rest and f"({rest})")
        return charts | {
            f"rank_curves_{metric}": partial(rank_curve, own)
            for metric, own in by_metric(verdicts).items()
            if 1 < len(own) <= _MOST_LINES
        }
