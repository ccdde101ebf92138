"""The charts, as Vega-Lite specs that serve pages and files alike."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import altair as alt

from minrank.reports.labels import describe
from minrank.reports.verdict import Verdict, metric_name
from minrank.results.files import DamagedFile
from minrank.results.run import Run

Spec = dict[str, Any]

_POINTS_PER_CHART = 6000
_WIDTH, _HEIGHT = 400, 260
_TARGET = "#c0392b"


def rank_curve(verdicts: Sequence[Verdict]) -> Spec:
    """The median and the range by rank, a line for each verdict. They must share a metric."""
    points = [
        {
            "setting": describe(verdict.settings),
            "rank": row.rank,
            "median": row.median,
            "low": row.low,
            "high": row.high,
            "solved": f"{row.solved} of {row.runs}",
            "outcome": "solved" if row.solved else "not solved",
        }
        for verdict in verdicts
        for row in verdict.ranks
        if row.ok
    ]
    ranks = sorted({row.rank for verdict in verdicts for row in verdict.ranks})
    targets = {verdict.target for verdict in verdicts if verdict.target is not None}
    scale = _scale([*(p[key] for p in points for key in ("low", "high")), *targets])
    base = alt.Chart(alt.NamedData("points")).encode(
        x=alt.X("rank:Q", title="rank")
        .scale(
            type="log" if ranks[-1] > 16 else "linear",
            domain=[ranks[0], ranks[-1]],
            nice=False,
            padding=14,
            zero=False,
        )
        .axis(values=ranks, format="d", labelOverlap=True)
    )
    if len(verdicts) > 1:
        names = [describe(verdict.settings) for verdict in verdicts]
        base = base.encode(
            color=alt.Color("setting:N", title=None, sort=names).legend(labelLimit=420)
        )
    y = (
        alt.Y("median:Q", title=metric_name(verdicts[0].metric))
        .scale(**scale)
        .axis(format=".3~g", tickCount=5)
    )
    layers = [
        base.mark_line().encode(y=y),
        base.mark_rule(color="#4c78a8").encode(y="low:Q", y2="high:Q"),
        base.mark_point(size=70, filled=True, opacity=1).encode(
            y=y,
            shape=alt.Shape("outcome:N", title=None).scale(
                domain=["solved", "not solved"], range=["circle", "cross"]
            ),
            angle=alt.value(45),
            tooltip=["rank:Q", alt.Tooltip("median:Q", format=".3~g"), "solved:N"],
        ),
        *_target_line(targets, verdicts[0].relative),
    ]
    return _finish(layers, "Rank curve", "median and range over seeds", points)


def training_curves(runs: Sequence[Run], verdict: Verdict) -> Spec:
    points = []
    for run in runs:
        with suppress(DamagedFile):
            rows = [row for row in run.history() if verdict.metric in row]
            stride = math.ceil(len(rows) / max(8, _POINTS_PER_CHART // len(runs))) or 1
            points += [
                {
                    "run": run.run_id,
                    "rank": run.rank,
                    "seed": run.seed,
                    "step": row["step"],
                    "value": row[verdict.metric],
                }
                for row in rows[:-1:stride] + rows[-1:]
                # A diverged run would flatten all the others.
                if row[verdict.metric] <= 100 * rows[0][verdict.metric] or run.status == "ok"
            ]
    targets = set() if verdict.target is None else {verdict.target}
    lines = (
        alt.Chart(alt.NamedData("points"))
        .mark_line(strokeWidth=1.5, opacity=0.85)
        .encode(
            x=alt.X("step:Q", title="step"),
            y=alt.Y("value:Q", title=metric_name(verdict.metric))
            .scale(**_scale([*(point["value"] for point in points), *targets]))
            .axis(format=".3~g", tickCount=5),
            color=alt.Color("rank:O").scale(scheme=alt.SchemeParams("viridis", extent=[0, 0.9])),
            detail="run:N",
            tooltip=["rank:Q", "seed:Q", "step:Q", alt.Tooltip("value:Q", format=".3~g"), "run:N"],
        )
    )
    layers = [lines, *_target_line(targets, verdict.relative)]
    return _finish(layers, "Training curves", "on held-out data, a line for each run", points)


def _scale(values: Sequence[Any]) -> dict[str, Any]:
    if values and min(values) > 0 and max(values) > 10 * min(values):
        return {"type": "log", "nice": False, "padding": 14}
    return {"zero": False, "padding": 14}


def _target_line(targets: set[float], relative: bool) -> list[Any]:
    if len(targets) != 1:
        return []
    line = alt.Chart(alt.InlineData([{"target": min(targets)}])).encode(y="target:Q")
    label = alt.value("best + tolerance" if relative else "target")
    return [
        line.mark_rule(color=_TARGET, strokeDash=[5, 4]),
        line.mark_text(color=_TARGET, align="left", dx=4, dy=-7).encode(x=alt.value(0), text=label),
    ]


def _finish(layers: Sequence[Any], title: str, subtitle: str, points: Sequence[Any]) -> Spec:
    chart = alt.layer(*layers).properties(
        width=_WIDTH, height=_HEIGHT, title=alt.Title(title, subtitle=subtitle, anchor="start")
    )
    spec: Spec = chart.configure_axis(gridColor="#eee").to_dict(validate=False)
    # Altair would walk and copy every point.
    spec.setdefault("datasets", {})["points"] = points
    return spec
