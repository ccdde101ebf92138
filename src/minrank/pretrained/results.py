"""What the reports of an audit and a shrink have in common: phrases, charts and the W&B run."""

import re
from dataclasses import dataclass, field
from typing import Any

from minrank.config.schema import show
from minrank.pretrained.files import PretrainedRecord, Row
from minrank.render.charts import BARS_LEGEND, TARGET
from minrank.render.results import Results, file_name
from minrank.render.tables import Number, Table
from minrank.render.view import Spec

SCHEMA = "https://vega.github.io/schema/vega-lite/v6.json"
_MAP_WIDTH, _MAP_HEIGHT, _LARGEST_CELL, _SMALLEST_CELL = 255, 420, 30, 8
_SMALLEST_NUMBERED = 18


@dataclass(frozen=True, kw_only=True)
class Publication:
    """What a finished result gives to its W&B run."""

    record: PretrainedRecord
    identity: object
    """The run is published again when this changes."""
    suffix: str = ""
    """It tells apart several runs of one folder."""
    texts: dict[str, list[str]]
    """The names of the files, by the key that gave them."""
    tables: dict[str, list[Row]]
    charts: dict[str, list[Spec]]
    """Those of one name are drawn side by side."""
    loss_by_rank: list[Row] = field(default_factory=list)
    summary: Row


class PretrainedResults(Results):
    uploads = "minrank.pretrained.uploads:PretrainedUploads"

    def publication(self) -> Publication | None:
        """Return None while there is nothing to publish."""
        raise NotImplementedError


def shared_model(model: Row) -> Row:
    """Describe the model for others: by its name on the hub, or by its folder's alone."""
    name = model["checkpoint"]
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return model | {"checkpoint": name if on_hub else file_name(name)}


def describe_shape(model: Row) -> str:
    grouped = f" on {model['key_heads']} key heads" if model["key_heads"] < model["heads"] else ""
    return (
        f"{model['type']}, {model['layers']} layers of {model['heads']} heads{grouped}, head size "
        f"{model['head_size']}"
    )


def added_loss(row: Row) -> Number:
    if row["increase"] is None:
        return Number("not finite")
    error = f" ± {row['standard_error']:.3f}" if row["standard_error"] else ""
    text = f"{round(row['increase'], 3) or 0:+.3f}{error}".removesuffix(" ± 0.000")
    return Number(text, row["increase"], standard_error=row["standard_error"])


def read_as(encoding: str, field: str | None) -> str:
    return f"read as {encoding}" + (f", from each record's `{field}`" if field else "")


def settings_table(record: PretrainedRecord) -> Table:
    model = shared_model(record.model)
    about = model | record.settings | record.versions | {"commit": record.commit}
    return [["key", "value"], *([key, show(value)] for key, value in about.items())]


def title_of(text: str, subtitle: list[str]) -> dict[str, Any]:
    return {"text": text, "subtitle": subtitle, "anchor": "start", "limit": 460}


def heat_map(rows: list[Row], column: str, top: float) -> Spec:
    """Draw one column of rows that each have a `layer` and a `head`."""
    heads, layers = (1 + max(row[key] for row in rows) for key in ("head", "layer"))
    is_fraction = column.endswith("_share")
    unit = 100 if is_fraction else 1
    width, height = (
        max(_SMALLEST_CELL, min(_LARGEST_CELL, room // count))
        for room, count in ((_MAP_WIDTH, heads), (_MAP_HEIGHT, layers))
    )
    height = min(height, width)
    points = [
        {"layer": h["layer"], "head": h["head"], "value": round(unit * h[column], 2)} for h in rows
    ]
    scale = {"domain": [0, unit * top], "scheme": "oranges" if is_fraction else "blues"}
    cells = {
        "mark": {"type": "rect", "tooltip": True},
        "encoding": {
            "color": {
                "field": "value",
                "type": "quantitative",
                "scale": scale,
                "legend": {"title": None, "gradientThickness": 10, "offset": 6},
            }
        },
    }
    numbers = {
        "mark": {"type": "text", "fontSize": 9},
        "encoding": {
            "text": {"field": "value", "type": "quantitative", "format": ".0f"},
            "color": {
                "condition": {"test": f"datum.value > {0.6 * unit * top}", "value": "white"},
                "value": "#1c2430",
            },
        },
    }
    axis = {"labelAngle": 0, "labelOverlap": True, "ticks": False, "domain": False}
    return {
        "$schema": SCHEMA,
        "width": width * heads,
        "height": height * layers,
        "data": {"values": points},
        "encoding": {
            "x": {"field": "head", "type": "ordinal", "axis": axis},
            "y": {"field": "layer", "type": "ordinal", "axis": axis},
        },
        "layer": [cells, numbers] if width >= _SMALLEST_NUMBERED and height >= 12 else [cells],
    }


def loss_span(rows: list[Row], *others: float) -> list[float]:
    """Return the ends of an axis that holds the error bars of `rows`, and `others`."""
    bars = [(row["increase"] or 0, row["standard_error"] or 0) for row in rows]
    ends = [*others, *(added + side * error for added, error in bars for side in (-1, 1))]
    return [min(ends), max(ends)]


def loss_curves(
    rows: list[Row],
    methods: dict[str, tuple[str, str]],
    *,
    x: Spec,
    y: Spec,
    budget: float | None,
    title: str,
    subtitle: str,
) -> Spec:
    """Draw the added loss against the field of `x`. `methods` gives each a label and a colour."""
    points = [
        {
            "method": methods[row["method"]][0],
            x["field"]: row[x["field"]],
            "added": row["increase"],
            "low": row["increase"] - (row["standard_error"] or 0),
            "high": row["increase"] + (row["standard_error"] or 0),
            "loss": row["loss"],
        }
        for row in rows
        if row["method"] in methods and row["increase"] is not None
    ]
    y = y | {"field": "added", "type": "quantitative", "title": "nats added to the test loss"}
    labels, colours = map(list, zip(*methods.values(), strict=True))
    colour = {
        "field": "method",
        "type": "nominal",
        "scale": {"domain": labels, "range": colours},
        "legend": {"title": None, "orient": "bottom", "columns": 2},
    }
    drawn = {"x": x | {"type": "quantitative"}, "y": y, "color": colour}
    tips = [{"field": key, "format": ".4~f"} for key in (x["field"], "added", "loss")]
    layers: list[Spec] = [
        {"mark": "line", "encoding": drawn},
        error_bars(drawn, "one standard error"),
        {
            "mark": {"type": "circle", "size": 55, "opacity": 1},
            "encoding": drawn | {"tooltip": [{"field": "method"}, *tips]},
        },
    ]
    if budget is not None:
        layers.append(limit_line(y, budget, "budget"))
    return panel(title, subtitle, points) | {"layer": layers}


def bars_by_layer(rows: list[Row], column: str, title: str, axis_title: str) -> Spec:
    """Draw one column of rows that each have a `layer` and a `full_size`."""
    full = max(row["full_size"] for row in rows)
    x = {"field": "layer", "type": "ordinal", "axis": {"labelAngle": 0, "labelOverlap": True}}
    scale = {"domain": [0, full], "nice": False}
    y = {"field": column, "type": "quantitative", "title": axis_title, "scale": scale}
    return panel(title, f"of {full}", rows) | {
        "height": 200,
        "mark": {"type": "bar", "color": "#4c78a8", "tooltip": True},
        "encoding": {"x": x, "y": y},
    }


def error_bars(encoding: Spec, meaning: str) -> Spec:
    """Return a layer that draws each point's `low` to `high`."""
    ends = {"y": encoding["y"] | {"field": "low"}, "y2": {"field": "high"}}
    return {
        "mark": "rule",
        "transform": [{"calculate": repr(meaning), "as": "bars"}],
        "encoding": encoding | ends | {"opacity": BARS_LEGEND},
    }


def limit_line(y: Spec, value: float, name: str) -> Spec:
    legend = {"title": None, "orient": "bottom", "symbolType": "stroke", "symbolDash": [4, 2]}
    stroke = {"field": "limit", "type": "nominal", "scale": {"range": [TARGET]}, "legend": legend}
    return {
        "data": {"values": [{y["field"]: value, "limit": name}]},
        "mark": {"type": "rule", "strokeDash": [5, 4]},
        "encoding": {"y": y, "stroke": stroke},
    }


def panel(title: str, subtitle: str, points: list[Row]) -> Spec:
    """Return a chart that lacks only its marks."""
    return {
        "$schema": SCHEMA,
        "title": title_of(title, [subtitle]),
        "width": 410,
        "height": 260,
        "data": {"values": points},
        "config": {"axis": {"gridColor": "#eee"}},
    }
