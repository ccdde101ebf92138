"""Verdicts as charts: the metric by rank, the rank needed by a swept number, and the frontier."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import altair as alt

from minrank.render.charts import (
    FRONTIER,
    PLAIN,
    PROVED,
    TARGET,
    axis_title,
    bars,
    colours,
    dashes,
    finish,
    guide,
    size_axis,
    target_lines,
    value_axis,
)
from minrank.render.tables import plotted
from minrank.render.view import Spec, digits_for, spacing_for
from minrank.verdicts.comparison import Frontier
from minrank.verdicts.labels import describe
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import STATES, metric_name, size_name

_CROSS = "M-1,-.7L-.7,-1L0,-.3L.7,-1L1,-.7L.3,0L1,.7L.7,1L0,.3L-.7,1L-1,.7L-.3,0Z"
_SHAPES = {
    "solved": "circle",
    "not solved": _CROSS,
    "enough": "circle",
    "undecided": "square",
    "too small": _CROSS,
}
_VALUE = alt.Tooltip("median:Q", title="value", format=".4~g")
_MODEL_SHAPES = ["circle", "cross", "triangle-up", "square", "diamond", "triangle-down"]
_RANGE = "median and range over seeds"
_UNSOLVED = "not solved: above the largest rank tried"

_EDGE_COLOURS = {"smallest that is enough": TARGET, "proved lower bound": PROVED}
_MOST_COUNTED_COLUMNS, _MOST_COUNTED_ROWS = 12, 20
_ROW_HEIGHT, _TALLEST = 36, 260


def drawable(verdict: Verdict) -> bool:
    return any(row.ok for row in verdict.ranks)


def by_metric(verdicts: Sequence[Verdict]) -> dict[str, list[Verdict]]:
    groups = defaultdict(list)
    for verdict in filter(drawable, verdicts):
        groups[verdict.metric].append(verdict)
    return groups


def rank_curve(verdicts: Sequence[Verdict], names: Sequence[str] = ()) -> Spec:
    """The metric by rank with its interval or range, a line for each verdict. They share a metric."""
    is_named = bool(names) or len(verdicts) > 1
    names = names or [describe(verdict.settings) for verdict in verdicts]
    named = list(zip(names, verdicts, strict=True))
    noun = " or ".join(dict.fromkeys(size_name(verdict.size_key) for verdict in verdicts))
    points = [
        {
            "setting": name,
            "rank": row.rank,
            "median": plotted(row),
            "low": row.lower if row.state else row.low,
            "high": row.upper if row.state else row.high,
            "solved": f"{row.solved} of {row.runs}",
            "outcome": STATES.get(row.state or "", "solved" if row.solved else "not solved"),
        }
        for name, verdict in named
        for row in verdict.ranks
        if row.ok
    ]
    ranks = sorted({row.rank for verdict in verdicts for row in verdict.ranks})
    targets = {name: verdict.target for name, verdict in named if verdict.target is not None}
    limits = [
        {"setting": name, "rank": row.rank, "limit": row.limit}
        for name, verdict in named
        for row in verdict.ranks
        if row.limit
    ]
    # Too small a test set leaves a limit open, and so draws no bar.
    ends = (p[key] for p in points for key in ("low", "median", "high") if p[key] is not None)
    values = [*ends, *(p["limit"] for p in limits)]
    x = size_axis("rank", noun, ranks, spread=15)
    y = value_axis("median", metric_name(verdicts[0].metric), [*values, *targets.values()])
    colour = colours("setting", names) if is_named else alt.value(PLAIN)
    base = alt.Chart(alt.NamedData("points")).encode(x=x, color=colour)
    outcomes = [name for name in _SHAPES if any(point["outcome"] == name for point in points)]
    shape = alt.Shape("outcome:N", title=None).legend(
        symbolFillColor="#5b6675", symbolStrokeWidth=0
    )
    meanings = ("one-sided 95% limits" if v.has_intervals else _RANGE for v in verdicts)
    subtitle = ", or ".join(dict.fromkeys(meanings))
    layers = [
        base.mark_line().encode(y=y),
        *bars(base, points, subtitle.replace("median and ", "")),
        base.mark_point(size=70, filled=True, opacity=1).encode(
            y=y,
            shape=shape.scale(domain=outcomes, range=[_SHAPES[outcome] for outcome in outcomes]),
            tooltip=["setting:N", "rank:Q", _VALUE, "solved:N"],
        ),
    ]
    if len(set(targets.values())) > 1:
        own = alt.InlineData([{"setting": name, "target": t} for name, t in targets.items()])
        layers.append(
            alt.Chart(own).mark_rule(strokeDash=[5, 4]).encode(y="target:Q", color=colour)
        )
        subtitle += "\nthe targets differ: each is dashed in its curve's colour"
    else:
        layers += target_lines(list(targets.values()), verdicts[0].relative)
    if limits:
        bound = next(verdict.bound_name for verdict in verdicts if verdict.bound_name)
        proved = guide(limits, f"proved {bound}", PROVED).encode(x=x, y="limit:Q")
        layers.append(proved.mark_line(strokeDash=[2, 3]).encode(detail="setting:N"))
        layers.append(proved.mark_tick(orient="horizontal", size=12))
    lower = verdicts[0].proven_lower_bound if len(verdicts) == 1 else None
    if lower and ranks[0] < lower <= ranks[-1]:
        line = guide([{"rank": lower}], f"proved: rank >= {lower}", "#6a3d9a")
        layers.append(line.mark_rule(strokeDash=[5, 4]).encode(x="rank:Q"))
    return finish(layers, f"{noun.capitalize()} curve", subtitle, points)


def needed_curve(verdicts: Sequence[Verdict], key: str) -> Spec:
    """The rank needed against a swept number, such as seq_len or a width, by each way of knowing it."""
    points: list[dict[str, Any]] = [
        point
        | {"x": verdict.settings[key], "series": f"{how} {other_settings(verdict, key)}".strip()}
        for verdict in verdicts
        if verdict.settings.get(key) is not None
        for how, point in _needed(verdict).items()
    ]
    names = list(dict.fromkeys(point["series"] for point in points))
    ranks = [point[end] for point in points for end in ("low", "y")]
    noun = size_name(verdicts[0].size_key) if verdicts else "rank"
    # An arrow stands on the largest rank tried, and needs room above it.
    room = [{"y": point["y"] + 1} for point in points if point["unsolved"]]
    ranks += [point["y"] for point in room]
    base = alt.Chart(alt.NamedData("points")).encode(
        x=size_axis("x", axis_title(key), [point["x"] for point in points], spread=10),
        y=value_axis("y", noun, ranks, spread=30),
        color=colours("series", names),
    )
    known, unsolved = (base.transform_filter(f"{sign}datum.unsolved") for sign in ("!", ""))
    tooltip = ["series:N", "x:N", "y:N"]
    layers = [
        known.mark_line().encode(strokeDash=dashes("series", names)),
        *bars(known, points, "the plausible range"),
        known.mark_point(filled=True, size=50, opacity=1).encode(tooltip=tooltip),
    ]
    if room:
        shape = alt.Shape("unsolved:N", title=None).scale(domain=[_UNSOLVED], range=["arrow"])
        arrows = unsolved.mark_point(size=400, filled=True, opacity=1, yOffset=-9)
        layers.append(arrows.encode(shape=shape.legend(symbolFillColor="#5b6675")))
        layers.append(alt.Chart(alt.InlineData(room)).mark_point(opacity=0).encode(y="y:Q"))
    subtitle = "bars: the plausible range" if any(p["low"] < p["y"] for p in points) else ""
    return finish(layers, f"{noun.capitalize()} needed against {key}", subtitle, points)


def has_needed(verdict: Verdict) -> bool:
    return bool(_needed(verdict))


def _needed(verdict: Verdict) -> dict[str, dict[str, Any]]:
    """Return a point for each way of knowing the rank."""
    scope = ", all inputs" if verdict.all_inputs_bound else ""
    tried = [row.rank for row in verdict.ranks if row.ok and verdict.target is not None]
    ranks = {
        "trained": verdict.smallest_solving_rank or max(tried, default=None),
        f"proved lower bound{scope}": verdict.all_inputs_bound or verdict.proven_lower_bound,
        "constructed": verdict.constructed_rank,
        "predicted": verdict.predicted_rank,
    }
    points: dict[str, dict[str, Any]] = {
        how: {"y": rank, "low": rank, "high": rank, "unsolved": ""}
        for how, rank in ranks.items()
        if rank
    }
    if verdict.smallest_solving_rank and verdict.plausible_ranks:
        points["trained"]["low"] = verdict.plausible_ranks[0]
    elif tried and not verdict.smallest_solving_rank:
        points["trained"]["unsolved"] = _UNSOLVED
    return points


def other_settings(verdict: Verdict, key: str) -> str:
    return describe({name: value for name, value in verdict.settings.items() if name != key})


def heat_map(verdicts: Sequence[Verdict], key: str, subtitle: str) -> Spec:
    """Rank against a size such as seq_len. The verdicts differ only in that `key`."""
    cells: list[dict[str, Any]] = [
        {
            key: v.settings[key],
            "rank": row.rank,
            "median": plotted(row),
            "solved": f"{row.solved}/{row.runs}",
        }
        for v in verdicts
        for row in v.ranks
        if row.ok
    ]
    # A line ends at each size that has no point of it, and a new `stretch` begins.
    ordered = sorted(verdicts, key=lambda verdict: verdict.settings[key])
    edges: list[dict[str, Any]] = []
    for line, found in zip(
        _EDGE_COLOURS, ("smallest_solving_rank", "proven_lower_bound"), strict=True
    ):
        marked = [getattr(verdict, found) for verdict in ordered]
        edges += [
            {key: v.settings[key], "rank": rank, "line": line, "stretch": marked[:at].count(None)}
            for at, (v, rank) in enumerate(zip(ordered, marked, strict=True))
            if rank
        ]
    ranks = sorted({point["rank"] for point in cells + edges}, reverse=True)
    sizes = sorted({verdict.settings[key] for verdict in verdicts})
    trained = {(cell[key], cell["rank"]) for cell in cells}
    gaps = [{key: size, "rank": r} for size in sizes for r in ranks if (size, r) not in trained]
    x = alt.X(f"{key}:O", title=axis_title(key)).axis(labelAngle=0, labelOverlap=True)
    y = alt.Y("rank:O", title=size_name(verdicts[0].size_key))
    y = y.scale(domain=ranks).axis(labelOverlap=True)
    values = [cell["median"] for cell in cells]
    statistic = "" if any(verdict.has_intervals for verdict in verdicts) else "median "
    shade = alt.Color("median:Q", title=statistic + metric_name(verdicts[0].metric))
    # The best results are the darkest, so that they cannot pass for empty cells.
    shade = shade.legend(gradientThickness=10, **_shade_labels(values)).scale(
        type=spacing_for(values),
        range=["#eaf2fb", "#5ba3d6"],
        reverse=not verdicts[0].maximize,
    )
    grid = alt.Chart(alt.NamedData("points")).encode(x=x, y=y)
    tooltip = [_VALUE, "solved:N"]
    layers = [grid.mark_rect(stroke="white").encode(color=shade, tooltip=tooltip)]
    if gaps:
        cross = alt.Shape("gap:N", title=None).scale(range=["M-1,-1L1,1M-1,1L1,-1"])
        layers.append(
            alt.Chart(alt.InlineData([gap | {"gap": "not trained"} for gap in gaps]))
            .mark_point(color="#9aa3ad", size=30, strokeWidth=1)
            .encode(x=x, y=y, shape=cross)
        )
    if edges:
        drawn = [line for line in _EDGE_COLOURS if any(edge["line"] == line for edge in edges)]
        stroke = alt.Stroke("line:N", title=None).legend(symbolType="square")
        stroke = stroke.scale(domain=drawn, range=[_EDGE_COLOURS[line] for line in drawn])
        # Where the two meet in one cell, the wider frame still shows.
        width = alt.when(alt.datum.line == "smallest that is enough").then(alt.value(2.5))
        layers.append(
            alt.Chart(alt.InlineData(edges))
            .mark_rect(filled=False)
            .encode(x=x, y=y, stroke=stroke, strokeWidth=width.otherwise(alt.value(1.2)))
        )
        # The frontier runs along the lower edges of those cells, clear of their counts.
        layers.append(
            alt.Chart(alt.InlineData(edges))
            .mark_line(interpolate="step", strokeWidth=1.2)
            .encode(x=x, y=y.bandPosition(1), stroke=stroke, detail="stretch:N")
        )
    if len(sizes) <= _MOST_COUNTED_COLUMNS and len(ranks) <= _MOST_COUNTED_ROWS:
        size = alt.expr("min(11, 0.5 * bandwidth('x'))")
        layers.append(grid.mark_text(fontSize=size).encode(text="solved:N"))
        subtitle = f"seeds solved in each cell {subtitle}".strip()
    height = min(_TALLEST, _ROW_HEIGHT * len(ranks))
    return finish(layers, f"Rank against {key}", subtitle, cells) | {"height": height}


def _shade_labels(values: Sequence[float]) -> dict[str, Any]:
    """Label the ends of a narrow range, with as many digits as tell them apart."""
    digits, ends = digits_for(values), sorted({min(values, default=0), max(values, default=0)})
    return {"format": f".{digits}~g"} | ({"values": ends} if digits > 3 or not ends[1:] else {})


def frontier_chart(frontier: Frontier) -> Spec:
    """Every swept model against its parameters or its state size, with the frontier marked."""
    verdict = frontier.verdict
    points = [
        {
            "model": describe({k: v for k, v in design.settings.items() if k != "rank"}),
            "rank": design.settings.get("rank"),
            "size": design.size,
            "median": design.median,
            "low": design.low,
            "high": design.high,
            "frontier": design.on_frontier,
        }
        for design in frontier.designs
    ]
    names = sorted({str(point["model"]) for point in points})
    targets = [] if verdict.target is None else [verdict.target]
    noun, metric = size_name(verdict.size_key), metric_name(verdict.metric)
    x = size_axis("size", noun, [design.size for design in frontier.designs], spread=4)
    values = [*(point[key] for point in points for key in ("low", "high")), *targets]
    y = value_axis("median", metric, values, spread=math.inf if verdict.maximize else 10)
    base = alt.Chart(alt.NamedData("points")).encode(x=x)
    models = base.encode(color=colours("model", names) if any(names) else alt.value(PLAIN))
    # Hollow marks of different shapes all show where models tie.
    dots = models.mark_point(size=60, filled=False, opacity=1, strokeWidth=1.5)
    if any(names):
        dots = dots.encode(
            shape=alt.Shape("model:N", title=None).scale(domain=names, range=_MODEL_SHAPES)
        )
    best = guide([point for point in points if point["frontier"]], FRONTIER, "#bbb")
    layers = [
        best.mark_line(strokeWidth=6, opacity=0.6, interpolate="step-after").encode(x=x, y=y),
        best.mark_point(size=260, strokeWidth=4, opacity=0.6).encode(x=x, y=y),
        models.mark_line(strokeWidth=1.5).encode(y=y),
        *bars(models, points, _RANGE.removeprefix("median and ")),
        dots.encode(y=y, tooltip=["model:N", "rank:Q", "size:Q", _VALUE]),
        *target_lines(targets, verdict.relative),
    ]
    return finish(layers, f"{metric.capitalize()} against {noun}", _RANGE, points)
