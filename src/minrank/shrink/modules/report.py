"""The charts, tables, page and W&B run of a module's shrink."""

from typing import Any

from minrank.pretrained.files import Row
from minrank.pretrained.results import Publication, bars_by_layer, error_bars, limit_line, panel
from minrank.render.charts import Charts
from minrank.render.results import Exhibits
from minrank.render.view import Spec
from minrank.shrink.files import ModuleFindings, ModuleShrink
from minrank.shrink.modules import wording as words

_COLOURS = {"saved": "#1c2430", "fitted": "#e8862a", "weights": "#6b7480", "channels": "#4c78a8"}


def exhibits(shrink: ModuleShrink) -> Exhibits:
    if (found := shrink.findings) is None:
        return {}, {}
    charts: Charts = {name: spec.copy for name, spec in _charts(shrink, found).items()}
    tables = {"losses": words.loss_table(shrink, found), "footprint": words.footprint_table(found)}
    if found.curve:
        tables["curve"] = words.curve_table(found)
    return charts, tables | {"sizes": words.size_table(found)}


def page_values(shrink: ModuleShrink, found: ModuleFindings, folder: str) -> dict[str, Any]:
    return {
        "basis": words.basis(found),
        "measure": words.measure_name(shrink),
        "kept": words.number(found.head_size, 3),
        "export_in_python": repr(f"{folder}/model.pt2"),
    }


def publication(shrink: ModuleShrink) -> Publication | None:
    if (found := shrink.findings) is None:
        return None
    test = {key: value for key, value in found.losses[0].items() if key != "set"}
    tables = ("losses", "curve", "sizes", "speed", "left_alone")
    return Publication(
        record=shrink,
        identity=shrink.id,
        suffix=f"-{shrink.id[:8]}",
        texts={"data": [own["name"] for own in shrink.texts]},
        tables={name: getattr(found, name) for name in tables},
        charts={f"charts/{name}": [spec] for name, spec in _charts(shrink, found).items()},
        summary={"verdict": words.headline(shrink), "confirmed": found.confirmed}
        | {"head_size": found.head_size, "speedup": found.speed[0]["speedup"]}
        | test
        | {f"{key}_before": value for key, value in found.before.items()}
        | {f"{key}_after": value for key, value in found.after.items()},
    )


def _charts(shrink: ModuleShrink, found: ModuleFindings) -> dict[str, Spec]:
    charts = {"loss": _metric_by_size(shrink, found)} if found.curve else {}
    return charts | {"head_size": _size_by_layer(found)}


def _metric_by_size(shrink: ModuleShrink, found: ModuleFindings) -> Spec:
    name, full, tolerance = (
        words.measure_name(shrink),
        shrink.model["head_size"],
        shrink.settings["tolerance"],
    )
    original = found.curve[0]["original"]
    whole = {"head_size": full, "value": original, "standard_error": 0}
    ends: list[Row] = [whole | {"method": method} for method in list(words.METHODS)[1:]]
    # The saved model is drawn last, on top.
    points = [
        {
            "method": words.METHODS[row["method"]],
            "head_size": row["head_size"],
            "value": row["value"],
        }
        | {
            end: row["value"] + side * (row["standard_error"] or 0)
            for end, side in (("low", -1), ("high", 1))
        }
        for row in [*ends, *found.curve[::-1]]
        if row["value"] is not None
    ]
    sizes = sorted({round(point["head_size"]) for point in points})
    x = {"field": "head_size", "type": "quantitative", "title": "head size"}
    y = {"field": "value", "type": "quantitative", "title": name, "scale": {"zero": False}}
    drawn = {
        "x": x
        | {"scale": {"type": "log", "nice": False, "padding": 12}, "axis": {"values": sizes}},
        "y": y,
        "color": {
            "field": "method",
            "type": "nominal",
            "scale": {"domain": list(words.METHODS.values()), "range": list(_COLOURS.values())},
            "legend": {"title": None, "orient": "bottom", "columns": 2},
        },
    }
    layers: list[Spec] = [
        {"mark": "line", "encoding": drawn},
        error_bars(drawn, "one paired standard error"),
        {"mark": {"type": "circle", "size": 55, "opacity": 1, "tooltip": True}, "encoding": drawn},
    ]
    subtitle = f"on {found.curve[0]['examples']:,} test examples"
    if tolerance is not None and original is not None:
        limit = original + (-tolerance if shrink.settings["higher_is_better"] else tolerance)
        layers.append(limit_line(y, limit, "tolerance"))
    return panel("What smaller heads cost", subtitle, points) | {"layer": layers}


def _size_by_layer(found: ModuleFindings) -> Spec:
    return bars_by_layer(found.sizes, "size", "Head size of each layer", "size of each head")
