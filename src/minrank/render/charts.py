"""What every chart is made of. Charts are Vega-Lite specs, which serve pages and files alike."""

import colorsys
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import altair as alt

from minrank.render.tables import cell
from minrank.render.view import Spec, scale_for, spacing_for, ticks_for, wrap_text

Charts = dict[str, Callable[[], Spec]]
"""Each is drawn only when it is asked for."""

TARGET, PROVED, PLAIN = "#c0392b", "#2e7d32", "#4c78a8"
FRONTIER = "frontier"
"""The one guide that is a band, and not a dashed line."""
BARS_LEGEND = {
    "field": "bars",
    "type": "nominal",
    "title": None,
    "scale": {"range": [1, 1]},
    "legend": {
        "orient": "bottom",
        "symbolType": "M-.5,-1H.5M0,-1V1M-.5,1H.5",
        "symbolStrokeColor": "#5b6675",
    },
}
"""An opacity that changes nothing, and lists the text of the field `bars`."""

_WIDTH, _HEIGHT = 420, 250
_MOST_NAMED_TICKS = 16
# Red is left to the target.
_PALETTE = [PLAIN, "#f58518", "#54a24b", "#b279a2", "#72b7b2", "#9d755d", "#d4b106", "#ff9da6"]


@dataclass(frozen=True, kw_only=True)
class Figure:
    """Which columns of a table to draw."""

    title: str
    x: str
    y: str
    series: str | None = None
    subtitle: str = ""
    from_zero: bool = False
    """Whether a linear y axis starts at 0, so that nearly equal values look it."""
    target: float | None = None


def figure(layout: Figure, rows: Sequence[Mapping[str, Any]]) -> Spec:
    """A dot for each row, and lines through their medians (ticks, if x is text)."""
    points: list[dict[str, Any]] = [
        {"x": row[layout.x], "y": row[layout.y], "series": str(row.get(layout.series or "", ""))}
        | {"value": cell(row[layout.y])}
        for row in rows
        if row.get(layout.x) is not None and is_finite(row.get(layout.y))
    ]
    xs = list(dict.fromkeys(point["x"] for point in points))
    numeric = all(isinstance(x, int | float) for x in xs)
    if numeric:
        x = size_axis("x", axis_title(layout.x), xs)
    else:
        x = alt.X("x:N", title=axis_title(layout.x), sort=xs)
        x = x.axis(labelAngle=0 if len(xs) <= 3 else -30, labelLimit=200)
    targets = [] if layout.target is None else [layout.target]
    values = [*(point["y"] for point in points), *targets]
    y = value_axis("y", axis_title(layout.y), values, spread=30, from_zero=layout.from_zero)
    base = alt.Chart(alt.NamedData("points")).encode(x=x)
    names = list(dict.fromkeys(point["series"] for point in points))
    if layout.series:
        base = base.encode(color=colours("series", names))
        if not numeric:
            base = base.encode(xOffset=alt.XOffset("series:N", sort=names))
    dots = base.mark_point(filled=True, size=40, opacity=0.6).encode(
        y=y, tooltip=["series:N", "x:N", "value:N"]
    )
    line = base.mark_line()
    if layout.series:
        line = line.encode(strokeDash=dashes("series", names))
    middle = line if numeric else base.mark_tick(thickness=2)
    layers = [middle.encode(y=y.aggregate("median")), dots, *target_lines(targets)]
    return finish(layers, layout.title, layout.subtitle, points)


def axis_title(key: str) -> str:
    return "sequence length" if key == "seq_len" else key.replace("_", " ")


def is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def size_axis(field: str, title: str, sizes: Sequence[float], spread: float = 30) -> alt.X:
    """Return an x axis with a tick at each size, if they are few."""
    spacing, distinct = spacing_for(sizes, spread), sorted(set(sizes))
    ticks = ticks_for(sizes, spacing)
    if len(distinct) <= _MOST_NAMED_TICKS:
        ticks = {"format": ",.7~g", "values": distinct}
    ticks.update(labelOverlap="greedy", labelSeparation=4)
    scale = scale_for(sizes, spacing)
    return alt.X(f"{field}:Q", title=title).scale(**scale).axis(**ticks)


def value_axis(
    field: str, title: str, values: Sequence[Any], spread: float = 10, from_zero: bool = False
) -> alt.Y:
    spacing = spacing_for(values, spread)
    scale = scale_for(values, spacing)
    if from_zero and spacing == "linear":
        scale["zero"] = True
    return alt.Y(f"{field}:Q", title=title).scale(**scale).axis(**ticks_for(values, spacing))


def colours(field: str, names: Sequence[str]) -> alt.Color:
    """Give each name a colour of its own, however many there are."""
    palette = _PALETTE[: len(names)]
    if len(names) > len(_PALETTE):
        shades = (
            colorsys.hls_to_rgb((0.6 + index / len(names)) % 1, (0.33, 0.47, 0.62)[index % 3], 0.65)
            for index in range(len(names))
        )
        palette = ["#" + bytes(round(255 * part) for part in shade).hex() for shade in shades]
    return alt.Color(f"{field}:N", title=None).scale(domain=list(names), range=palette)


def dashes(field: str, names: Sequence[str]) -> alt.StrokeDash:
    """Curves often coincide, as a run and its floor do. Dashes let the lower one show."""
    return alt.StrokeDash(f"{field}:N", title=None).scale(domain=list(names))


def guide(rows: Sequence[dict[str, Any]], name: str, colour: str) -> alt.Chart:
    """Start a layer of lines that are no results, such as a target. `finish` lists it in a legend."""
    named = alt.InlineData([row | {"guide": name, "guide_colour": colour} for row in rows])
    stroke = alt.Stroke("guide:N", title=None)
    is_band = f"datum.value == '{FRONTIER}'"
    symbol: dict[str, Any] = {
        "symbolDash": alt.expr(f"{is_band} ? [1, 0] : [4, 2]"),
        "symbolStrokeWidth": alt.expr(f"{is_band} ? 6 : 1.5"),
    }
    return alt.Chart(named).encode(stroke=stroke.legend(symbolType="stroke", **symbol))


def bars(base: alt.Chart, points: Sequence[Mapping[str, Any]], meaning: str) -> list[alt.Chart]:
    """Draw each point's `low` to `high`. A figure has no subtitle, so a legend says what they are."""
    if all(point["low"] == point["high"] for point in points):
        return []
    rules = base.transform_calculate(bars=repr(meaning)).mark_rule()
    return [rules.encode(y="low:Q", y2="high:Q", opacity=BARS_LEGEND)]


def _colour_guides(spec: Spec) -> None:
    """Layers share one scale, so each must know the colours of all."""
    rows = (row for rows in spec.get("datasets", {}).values() for row in rows if "guide" in row)
    named = {row["guide"]: row["guide_colour"] for row in rows}
    for layer in spec["layer"]:
        if (stroke := layer.get("encoding", {}).get("stroke", {})).get("field") == "guide":
            stroke["scale"] = {"domain": list(named), "range": list(named.values())}


def target_lines(targets: Sequence[float], relative: bool = False) -> list[alt.Chart]:
    name = "reference + tolerance" if relative else "target"
    rows = [{"target": target} for target in sorted(set(targets))]
    line = guide(rows, name, TARGET).mark_rule(strokeDash=[5, 4]).encode(y="target:Q")
    return [line] if rows else []


def finish(layers: Sequence[Any], title: str, subtitle: str, points: Sequence[Any]) -> Spec:
    heading = alt.Title(title, subtitle=subtitle.splitlines() or "", anchor="start")
    height = _HEIGHT
    if not points:
        note = alt.Chart(alt.InlineData([{}])).mark_text(text="Nothing to draw", color="#5b6675")
        layers, height = [note], _HEIGHT // 4
    chart = alt.layer(*layers).properties(width=_WIDTH, height=height, title=heading)
    spec: Spec = chart.configure_axis(gridColor="#eee").to_dict(validate=False)
    _colour_guides(spec)
    # Altair would walk and copy every point.
    spec.setdefault("datasets", {})["points"] = points
    wrap_text(spec)
    return spec
