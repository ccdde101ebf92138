"""Every chart and table of a sweep, by name. The report, the dashboard and exports all use these."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from minrank.config.spec import TASK_SIZES
from minrank.reports.cells import Table, as_table
from minrank.reports.charts import (
    Figure,
    Spec,
    figure,
    needed_curve,
    other_settings,
    rank_curve,
    training_curves,
)
from minrank.reports.heatmap import heat_map
from minrank.reports.labels import describe
from minrank.reports.sweep import Sweep, table
from minrank.reports.verdict import Verdict, metric_name
from minrank.results.files import DamagedFile
from minrank.results.run import Run

Charts = dict[str, Callable[[], Spec]]
"""Each is drawn only when it is asked for."""

_MOST_LINES, _MOST_HEAT_MAPS = 10, 6
_KERNEL_RANKS = ("numerical_rank", "energy_rank", "rank_99")


@dataclass(frozen=True)
class Section:
    title: str
    verdict: Verdict
    table: Table
    charts: Charts


def sections(sweep: Sweep) -> list[Section]:
    runs = defaultdict(list)
    for run in sweep.runs:
        runs[describe(sweep._labels.group(run.settings))].append(run)
    found = []
    for index, verdict in enumerate(sweep.verdicts, start=1):
        title, suffix = describe(verdict.settings), f"_{index}" * (len(sweep.verdicts) > 1)
        charts: Charts = {
            f"rank_curve{suffix}": partial(rank_curve, [verdict]),
            f"training_curves{suffix}": partial(training_curves, runs[title], verdict),
        }
        found.append(Section(title, verdict, table(verdict), charts if _drawable(verdict) else {}))
    return found


def overview_charts(sweep: Sweep) -> Charts:
    """The charts that span verdicts."""
    charts: Charts = {}
    for key in (key for key in TASK_SIZES if key in sweep._labels.swept):
        charts[f"rank_needed_by_{key}"] = partial(needed_curve, sweep.verdicts, key)
        alike = defaultdict(list)
        for verdict in sweep.verdicts:
            if key in verdict.settings and _drawable(verdict):
                alike[other_settings(verdict, key), verdict.metric].append(verdict)
        for index, ((rest, _), own) in enumerate(list(alike.items())[:_MOST_HEAT_MAPS], start=1):
            charts[f"heat_map_{key}_{index}"] = partial(heat_map, own, key, rest and f"({rest})")
    overlays = _by_metric(sweep.verdicts).items()
    return charts | {
        f"rank_curves_{m}": partial(rank_curve, v) for m, v in overlays if 1 < len(v) <= _MOST_LINES
    }


def sweep_charts(sweep: Sweep) -> Charts:
    return overview_charts(sweep) | {
        k: v for section in sections(sweep) for k, v in section.charts.items()
    }


def comparison_charts(sweeps: dict[str, Sweep]) -> Charts:
    named = [
        replace(verdict, settings={"sweep": name} | verdict.settings)
        for name, sweep in sweeps.items()
        for verdict in sweep.verdicts
    ]
    return {
        f"comparison_{metric}": partial(rank_curve, own)
        for metric, own in _by_metric(named).items()
    }


def run_charts(run: Run) -> Charts:
    history = []
    with suppress(DamagedFile):
        history = run.history()

    def curves(title: str, y: str, names: Sequence[str]) -> Spec:
        rows = [
            {"step": r["step"], y: r[n], "series": metric_name(n)}
            for n in names
            for r in history
            if n in r
        ]
        return figure(Figure(title=title, x="step", y=y, series="series"), rows)

    charts: Charts = {"losses": partial(curves, "Losses", "loss", ["train_loss", "loss"])}
    if run.criterion and (metric := run.criterion["metric"]) != "loss":
        charts["criterion"] = partial(curves, "What decides the verdict", metric, [metric])
    if any(name in run.metrics for name in _KERNEL_RANKS):
        charts["ranks"] = partial(curves, "Ranks of the learned kernel", "rank", _KERNEL_RANKS)
    if run.spectrum:
        rows = [
            {"direction": index, "singular_value": value, "head": f"head {head}"}
            for head, values in enumerate(run.spectrum)
            for index, value in enumerate(values, start=1)
        ]
        layout = Figure(
            title="Spectrum of the learned kernel",
            x="direction",
            y="singular_value",
            series="head",
            from_zero=True,
        )
        charts["spectrum"] = partial(figure, layout, rows)
    return charts


def answers(sweep: Sweep) -> list[dict[str, Any]]:
    return [
        {
            "setting": describe(verdict.settings) or None,
            "trained: smallest solving rank": verdict.smallest_solving_rank or "none",
            "largest that fell short": verdict.largest_failing_rank,
            "proved lower bound": verdict.proven_lower_bound,
            "constructed": verdict.constructed_rank,
            "predicted": verdict.predicted_rank,
        }
        for verdict in sweep.verdicts
    ]


def sweep_tables(sweep: Sweep) -> dict[str, Table]:
    ranks = [
        verdict.settings
        | {
            "rank": row.rank,
            "metric": verdict.metric,
            "median": row.median,
            "low": row.low,
            "high": row.high,
        }
        | {"solved": row.solved, "runs": row.runs, "proved limit": row.limit}
        for verdict in sweep.verdicts
        for row in verdict.ranks
    ]
    return {
        "answers": as_table(answers(sweep)),
        "ranks": as_table(ranks),
        "runs": as_table(sweep.rows()),
    }


def _drawable(verdict: Verdict) -> bool:
    return any(row.ok for row in verdict.ranks)


def _by_metric(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    groups = defaultdict(list)
    for verdict in filter(_drawable, verdicts):
        groups[verdict.metric].append(verdict)
    return groups
