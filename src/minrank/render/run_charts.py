"""Runs as charts: one alone, those of a verdict, and any that a reader chooses."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import altair as alt

from minrank.render.charts import (
    Charts,
    Figure,
    colours,
    figure,
    finish,
    is_finite,
    target_lines,
    value_axis,
)
from minrank.render.view import Spec
from minrank.store.run import Run, RunSoFar
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import metric_name, size_name

_KERNEL_RANKS = ("numerical_rank", "energy_rank", "rank_99")
_POINTS_PER_CHART = 6000


def run_charts(run: RunSoFar) -> Charts:
    history, result = run.intact_history(), run.result

    def curves(title: str, y: str, names: Sequence[str]) -> Spec:
        rows = [
            {"step": row["step"], y: row[name], "series": metric_name(name)}
            for name in names
            for row in history
            if name in row
        ]
        layout = Figure(title=title, x="step", y=y, series="series", target=_target(run, y))
        return figure(layout, rows)

    if not history and not (result and result.spectrum):
        return {}
    held_out = "scaled_loss" if history and "scaled_loss" in history[0] else "loss"
    charts: Charts = {"losses": partial(curves, "Losses", "loss", ["train_loss", held_out])}
    if result and result.criterion and (metric := result.criterion["metric"]) != "loss":
        charts["criterion"] = partial(curves, "What decides the verdict", metric, [metric])
    if any(name in row for row in history for name in _KERNEL_RANKS):
        charts["ranks"] = partial(curves, "Ranks of the learned kernel", "rank", _KERNEL_RANKS)
    if result and result.spectrum:
        rows = [
            {"direction": index, "singular_value": value, "head": f"head {head}"}
            for head, values in enumerate(result.spectrum)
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


def training_curves(runs: Sequence[Run], verdict: Verdict) -> Spec:
    points = [
        point | {"name": run.settings[verdict.size_key]}
        for run in runs
        for point in _curve(RunSoFar.of(run), verdict.metric, len(runs))
    ]
    colour = alt.Color("name:O", title=size_name(verdict.size_key)).scale(
        domain=sorted({point["name"] for point in points}),
        scheme=alt.SchemeParams("viridis", extent=[0, 0.9]),
    )
    targets = [] if verdict.target is None else [verdict.target]
    layers = _lines(points, verdict.metric, colour, targets)
    layers += target_lines(targets, verdict.relative)
    return finish(layers, "Training curves", "held out, a line for each run", points)


def overlay(runs: Mapping[str, RunSoFar], metric: str, title: str = "") -> Spec:
    """One metric against the step, for runs by their names."""
    points = [
        point | {"name": name}
        for name, run in runs.items()
        for point in _curve(run, metric, len(runs))
    ]
    names = list(dict.fromkeys(point["name"] for point in points))
    known = (_target(run, metric) for run in runs.values())
    targets = [target for target in known if target is not None]
    layers = _lines(points, metric, colours("name", names), targets) + target_lines(targets)
    missing = len(runs) - len(names)
    subtitle = f"not recorded by {missing} of the {len(runs)} runs" if missing else ""
    title = title or f"{metric_name(metric).capitalize()} by step"
    return finish(layers, title, subtitle, points)


def _target(run: RunSoFar, metric: str) -> float | None:
    criterion = run.result and run.result.criterion
    return criterion["target"] if criterion and criterion["metric"] == metric else None


def _curve(run: RunSoFar, metric: str, among: int) -> list[dict[str, Any]]:
    rows = [row for row in run.intact_history() if is_finite(row.get(metric))]
    stride = math.ceil(len(rows) / max(8, _POINTS_PER_CHART // among)) or 1
    diverged = run.result is not None and run.result.status != "ok"
    return [
        {"run": run.run_id, "seed": run.settings["seed"], "step": row["step"], "value": row[metric]}
        for row in rows[:-1:stride] + rows[-1:]
        # A diverged run would flatten all the others.
        if not diverged or row[metric] <= 100 * rows[0][metric]
    ]


def _lines(
    points: Sequence[dict[str, Any]], metric: str, colour: alt.Color, targets: Sequence[float]
) -> list[alt.Chart]:
    values = [*(point["value"] for point in points), *targets]
    base = alt.Chart(alt.NamedData("points")).encode(
        x=alt.X("step:Q", title="step").axis(tickCount=5, tickMinStep=1, format=",d"),
        y=value_axis(
            "value", metric_name(metric), values, math.inf if "accuracy" in metric else 10
        ),
        color=colour,
        detail="run:N",
        tooltip=["name:N", "seed:Q", "step:Q", alt.Tooltip("value:Q", format=".3~g"), "run:N"],
    )
    # A run with a single evaluation has no line.
    last = list({(point["run"], point["name"]): point for point in points}.values())
    ends = base.properties(data=alt.InlineData(last)).mark_point(filled=True, size=16, opacity=1)
    return [base.mark_line(strokeWidth=1.5, opacity=0.85), ends]
