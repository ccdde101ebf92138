"""Fits a chart to its space: scales and ticks to its values, and the whole to a window or a paper."""

import json
import math
import re
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

Spec = dict[str, Any]

COLUMN_POINTS = 234
"""3.25 inches, a column of most two-column papers."""

_PAPER_HEIGHT, _TALLEST_MAP = 135, 330
_LETTERS_ON_SCREEN, _LETTERS_ON_PAPER = 66, 42
_SYMBOL_LETTERS = 6
_PIXELS_A_LETTER, _BESIDE_THE_PLOT = 6.4, 50
_LEGEND_ROW, _FEW_LEGEND_ROWS, _OTHER_LEGEND_ROWS = 11, 7, 4
_DASHES = [
    [1, 0],
    [6, 2],
    [1.5, 1.5],
    [6, 2, 1.5, 2],
    [3, 3],
    [10, 2],
    [1.5, 4],
    [6, 2, 1, 1, 1, 2],
]
_ZOOM = {
    "name": "zoom",
    # A plain wheel is left to scroll the page. A pinch counts as Ctrl.
    "select": {"type": "interval", "zoom": "wheel![event.ctrlKey || event.metaKey]"},
    "bind": "scales",
}

Spacing = Literal["log", "linear"]

_PADDING, _TICKS = 14, 5
_FEWEST_DIGITS, _MOST_DIGITS = 3, 5


@dataclass(frozen=True)
class View:
    spacing: Spacing | None = None
    """Of the y axis. None leaves it as drawn."""
    hidden: Collection[str] = ()
    """Curves, by their names in the legend."""
    zoom: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The ends of the `x` and the `y` axis."""
    width: int = 430
    """On a screen, in pixels."""


def for_screen(chart: Spec, view: View) -> Spec:
    """Its `usermeta` tells the page which controls apply."""
    spec = _applied(chart, view)
    _fit(spec, "container")
    curves = _curves(spec)
    for colour in curves:
        faint = {"expr": "indexof(hidden_curves, '' + datum.value) < 0 ? 1 : 0.3"}
        colour.setdefault("legend", {}).update(labelOpacity=faint, symbolOpacity=faint)
    spec.setdefault("params", []).append({"name": "hidden_curves", "value": list(view.hidden)})
    names = [str(name) for colour in curves[:1] for name in colour["scale"]["domain"]]
    spec["usermeta"] = {"curves": names, "spacing": None}
    if axes := _value_axes(spec):
        # Vega-Lite cannot zoom on a layer of medians.
        raw = (own for own in spec["layer"] if "aggregate" not in own["encoding"]["y"])
        next(raw)["params"] = [_ZOOM]
        is_linear = axes[0]["scale"].get("type", "linear") == "linear"
        spec["usermeta"]["spacing"] = "linear" if is_linear else "log"
    _fit_ticks(spec, view.width, font_size=10)
    wrap_text(spec, max(_LETTERS_ON_PAPER, int(view.width / _PIXELS_A_LETTER)))
    return spec


def for_paper(chart: Spec, view: View) -> Spec:
    """One column wide, in 8 and 9 point type, with the title left to the caption."""
    spec = _applied(chart, view)
    title = spec.pop("title", {})
    for shade in _channels(spec, "color"):
        # Only the title says what such a map's shades are.
        if shade.get("type") == "quantitative" and "title" not in shade:
            shade.setdefault("legend", {})["title"] = title.get("text")
    is_map = any(axis.get("type") == "ordinal" for axis in _channels(spec, "y"))
    spec |= {
        "height": min(spec["height"], _TALLEST_MAP if is_map else _PAPER_HEIGHT),
        "padding": 2,
    }
    _fit(spec, COLUMN_POINTS)
    config = spec["config"]
    type_sizes = {"labelFontSize": 8, "titleFontSize": 9, "titleFontWeight": "normal"}
    config["axis"] = config.get("axis", {}) | type_sizes
    config["legend"] |= type_sizes | {"symbolSize": 50, "offset": 6, "gradientLength": 150}
    for layer in spec.get("layer", []):
        if isinstance(mark := layer["mark"], dict) and mark["type"] in ("point", "circle"):
            mark.update(size=mark.get("size", 30) / 2, yOffset=mark.get("yOffset", 0) * 0.7)
    for colour in _curves(spec):
        shown = [name for name in colour["scale"]["domain"] if str(name) not in view.hidden]
        colour.setdefault("legend", {})["values"] = shown
    _dash_curves(spec)
    _fit_ticks(spec, COLUMN_POINTS, font_size=8)
    rows = wrap_text(spec, _LETTERS_ON_PAPER)
    if rows > _FEW_LEGEND_ROWS:
        rows = wrap_text(spec, _LETTERS_ON_PAPER, _values_alone(spec))
    return spec | {"height": max(spec["height"], _LEGEND_ROW * (rows + _OTHER_LEGEND_ROWS))}


def _dash_curves(spec: Spec) -> None:
    """Printed in grey, curves differ only by their dashes, and the legend must show those."""
    named = [colour for colour in _curves(spec) if colour["type"] == "nominal"]
    shaped = {shape.get("field") for shape in _channels(spec, "shape")}
    for layer in spec.get("layer", []):
        mark, encoding = layer["mark"], layer.get("encoding", {})
        is_line = (mark["type"] if isinstance(mark, dict) else mark) == "line"
        if is_line and (colour := encoding.get("color")) in named:
            scale = {"domain": colour["scale"]["domain"], "range": _DASHES}
            encoding["strokeDash"] = {"field": colour["field"], "type": "nominal", "scale": scale}
            encoding["strokeDash"] |= {"title": colour["title"]} if "title" in colour else {}
            for own in (own for own in named if own["field"] not in shaped):
                own["legend"].update(symbolType="stroke", symbolSize=300, clipHeight=8)


def _values_alone(spec: Spec) -> dict[str, str]:
    """Where every curve is named by the same keys, name those once, in the legend's title."""
    curves = _curves(spec)
    names = [str(name) for colour in curves[:1] for name in colour["scale"]["domain"]]
    keys = {tuple(re.findall(r"([\w.]+)=", name)) for name in names}
    if len(keys) != 1 or not (title := ", ".join(keys.pop())):
        return {}
    for channel in _channels(spec, "color", "shape", "strokeDash"):
        if channel.get("field") == curves[0]["field"]:
            channel["title"] = textwrap.wrap(title, _LETTERS_ON_PAPER)
    return {name: re.sub(r" ?[\w.]+=", ", ", name).removeprefix(", ") for name in names}


def _fit_ticks(spec: Spec, width: int, font_size: int) -> None:
    """Give every size its label: upright if they would touch, and else use round ticks."""
    room = width - _BESIDE_THE_PLOT - 2 * _PADDING
    for x in _channels(spec, "x"):
        axis, scale = x.get("axis") or {}, x.get("scale", {})
        if axis.get("labelOverlap") != "greedy" or len(sizes := axis.get("values", [])) < 2:
            continue
        places = [math.log(size) if scale["type"] == "log" else size for size in sizes]
        gaps = [room * (b - a) / (places[-1] - places[0]) for a, b in pairwise(places)]
        halves = [0.3 * font_size * len(f"{size:,.7g}") + 1 for size in sizes]
        if all(gap >= a + b for gap, (a, b) in zip(gaps, pairwise(halves), strict=True)):
            axis.update(labelOverlap=False, labelFlush=False)
        elif min(gaps) >= 0.9 * font_size:
            axis.update(labelOverlap=False, labelFlush=False, labelAngle=-90)
        else:
            del axis["values"]
            axis.update(ticks_for(sizes, scale["type"]))


def wrap_text(
    spec: Spec, letters: int = _LETTERS_ON_SCREEN, shorter: Mapping[str, str] = {}
) -> int:
    """Put the legends under the chart, and break long lines, so that no name is truncated.

    Return how many rows the legends take, with these `shorter` names.
    """
    if subtitle := spec.get("title", {}).get("subtitle"):
        spec["title"]["subtitle"] = [
            part for line in subtitle for part in textwrap.wrap(line, letters)
        ]
    spec.setdefault("config", {}).setdefault("legend", {}).update(labelLimit=0, titleLimit=0)
    long_names: dict[str, list[str]] = {}
    heights: dict[str, int] = {}
    for channel in _channels(spec, "color", "shape", "stroke"):
        if "field" not in channel or channel.get("legend", {}) is None:
            continue
        legend = channel.setdefault("legend", {})
        legend.update(orient="bottom", direction="horizontal")
        if channel["type"] == "quantitative":
            continue
        field = channel["field"]
        listed = [row[field] for rows in _datasets(spec) for row in rows if field in row]
        names = set(map(str, channel.get("scale", {}).get("domain", listed)))
        lines = {name: textwrap.wrap(shorter.get(name, name), letters) for name in sorted(names)}
        longest = max((len(shorter.get(name, name)) for name in names), default=0)
        symbol = _SYMBOL_LETTERS + 3 * ("clipHeight" in legend)
        legend["columns"] = max(1, (letters + _SYMBOL_LETTERS) // (longest + symbol))
        long_names |= {name: own for name, own in lines.items() if own[1:] or name in shorter}
        heights[field] = math.ceil(sum(map(len, lines.values())) / legend["columns"])
        # Names are users' text, so they reach the expression only as data.
        legend["labelExpr"] = "long_lines[indexof(long_names, datum.value)] || datum.label"
    wrapped = {"long_names": list(long_names), "long_lines": list(long_names.values())}
    spec["params"] = [param for param in spec.get("params", []) if param["name"] not in wrapped]
    spec["params"] += [{"name": name, "value": value} for name, value in wrapped.items()]
    return sum(heights.values())


def _fit(spec: Spec, width: int | str) -> None:
    spec |= {"width": width, "autosize": {"type": "fit-x", "contains": "padding"}}
    # Legends go under one another. Vega-Lite passes this on to Vega, though its schema lacks it.
    layout = {"bottom": {"direction": "vertical", "margin": 3}}
    spec.setdefault("config", {}).setdefault("legend", {})["layout"] = layout


def _applied(chart: Spec, view: View) -> Spec:
    # Unlike a deep copy, this also separates the layers that share an encoding.
    spec: Spec = json.loads(json.dumps(chart))
    for colour in _curves(spec)[:1]:
        field = colour["field"]
        # With every curve hidden there would be no scale left, and no legend to bring one back.
        if not set(map(str, colour["scale"]["domain"])) <= set(view.hidden):
            for rows in _datasets(spec):
                rows[:] = [row for row in rows if str(row.get(field)) not in view.hidden]
    if view.spacing:
        fields = {channel.get("field", "") for channel in _channels(spec, "y", "y2")}
        cells = (row.get(field) for rows in _datasets(spec) for row in rows for field in fields)
        values = [value for value in cells if value is not None]
        for axis in _value_axes(spec):
            axis.update(scale=scale_for(values, view.spacing), axis=ticks_for(values, view.spacing))
    if _value_axes(spec):
        for name, ends in view.zoom.items():
            _zoom(spec, name, ends)
    return spec


def _zoom(spec: Spec, name: str, ends: Sequence[float]) -> None:
    for channel in _channels(spec, name):
        if channel.get("type") != "quantitative":
            continue
        scale, axis = channel.setdefault("scale", {}), channel.get("axis") or {}
        if scale.get("type") == "log" and min(ends) <= 0:
            return
        scale.update(domain=sorted(ends), padding=0, nice=False, zero=False)
        inside = [tick for tick in axis.pop("values", []) if min(ends) <= tick <= max(ends)]
        if inside[1:]:
            axis["values"] = inside
        elif name == "y" and axis:
            axis.update(ticks_for([float(end) for end in ends], "linear"))
    for layer in spec["layer"]:
        mark = layer["mark"]
        layer["mark"] = (mark if isinstance(mark, dict) else {"type": mark}) | {"clip": True}


def _channels(spec: Spec, *names: str) -> Iterator[dict[str, Any]]:
    for part in (spec, *spec.get("layer", [])):
        encoding = part.get("encoding", {})
        yield from (encoding[name] for name in names if name in encoding)


def _datasets(spec: Spec) -> Iterator[list[dict[str, Any]]]:
    yield from spec.get("datasets", {}).values()
    for part in (spec, *spec.get("layer", [])):
        yield part.get("data", {}).get("values", [])


def _curves(spec: Spec) -> list[dict[str, Any]]:
    """Return the colour channels that tell curves apart."""
    return [
        colour
        for colour in _channels(spec, "color")
        if colour.get("type") in ("nominal", "ordinal") and "domain" in colour.get("scale", {})
    ]


def _value_axes(spec: Spec) -> list[dict[str, Any]]:
    """A heat map has none, and neither have bars, which stand on 0."""
    axes = _channels(spec, "y") if "layer" in spec else ()
    return [axis for axis in axes if axis.get("type") == "quantitative" and "scale" in axis]


def spacing_for(values: Sequence[float], spread: float = 10) -> Spacing:
    """Choose log for positive values of which the largest is over `spread` times the smallest."""
    is_wide = values and min(values) > 0 and max(values) > spread * min(values)
    return "log" if is_wide else "linear"


def scale_for(values: Sequence[float], spacing: Spacing) -> dict[str, Any]:
    # Rounding the ends outwards would take an accuracy's axis to 1.2.
    scale = {"type": spacing, "nice": False, "padding": _PADDING}
    if spacing == "linear":
        # Values that differ only by rounding must look equal.
        return scale | {"zero": digits_for(values) > _MOST_DIGITS}
    if min(values, default=1) <= 0:
        # This one is linear near 0, so that no point is lost.
        return scale | {"type": "symlog", "constant": 10.0 ** _decades(values)[0]}
    return scale


def ticks_for(values: Sequence[float], spacing: Spacing) -> dict[str, Any]:
    """Whole numbers, such as ranks, get whole ticks.

    >>> ticks_for([2, 3], "linear")["values"], ticks_for([1, 20], "log")["values"]
    ([2, 3], [1, 2, 4, 8, 16])
    """
    low, high = min(values, default=0), max(values, default=0)
    if spacing == "log" and low <= 0:
        powers = [10.0**power for power in _decades(values)]
        return {"format": "~g", "values": [*(-p for p in powers), 0, *powers], "labelOverlap": True}
    if not all(isinstance(value, int) for value in values) or high > 2**53:
        return {"format": f".{min(digits_for(values), _MOST_DIGITS)}~g", "tickCount": _TICKS}
    if high - low <= _TICKS:
        return {"format": ",d", "values": list(range(int(low), int(high) + 1))}
    if spacing == "linear":
        return {"format": ",d", "tickCount": _TICKS, "tickMinStep": 1}
    doublings = range(int(low).bit_length() - 1, int(high).bit_length())
    stride = math.ceil(len(doublings) / (_TICKS + 2))
    return {"format": ",d", "values": [2**power for power in doublings[::stride]]}


def digits_for(values: Sequence[float]) -> int:
    """Return the significant digits that tell apart the ticks among these values.

    >>> digits_for([0.1, 0.9]), digits_for([1.741, 1.748]), digits_for([0.2, 0.2])
    (3, 4, 3)
    """
    low, high = min(values, default=0), max(values, default=0)
    if not 0 < high - low < math.inf:
        return _FEWEST_DIGITS
    first = math.floor(math.log10(max(abs(low), abs(high))))
    last = math.floor(math.log10(high - low) - math.log10(_TICKS))
    return max(_FEWEST_DIGITS, first - last + 1)


def _decades(values: Sequence[float]) -> range:
    """Return the powers of ten from the largest value's down, over five decades at most."""
    powers = [math.floor(math.log10(abs(value))) for value in values if value] or [0]
    return range(max(min(powers), max(powers) - _TICKS), max(powers) + 1)
