"""A shrink's tables, summary and page, from its stored files."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from minrank.audit.results import SCHEMA, heat_map, title_of
from minrank.audit.wording import shared_model
from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.render.charts import Charts
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.render.view import Spec
from minrank.shrink import wording as words
from minrank.shrink.files import Findings, Shrink, ShrinkFolder
from minrank.shrink.wording import METHODS
from minrank.store.files import blaming, json_text
from minrank.store.out import OutFolder
from minrank.store.owned import OwnedFiles, write_derived

if TYPE_CHECKING:
    from minrank.tracking.uploads import Uploads


class ShrinkResults(Results):
    def __init__(self, folder: OutFolder) -> None:
        super().__init__(folder)
        self.files = ShrinkFolder.open(folder.path, folder.follow_links)

    def rebuild(self) -> tuple[str, bool]:
        with blaming(self.files.record):
            shrink = write_shrink_reports(self.files)
            text = words.describe_shrink(shrink)
        if shrink.findings is None:
            return text, False
        if damage := self.files.model_damage(shrink.findings):
            return (
                f"{text}\n\n{self.files.model} is no longer the model that was measured: "
                f"{damage.path.name} differs ({damage.reason}). To have that one again, move the "
                "folder away and run the command again with the same out."
            ), False
        return text, not shrink.missed_budget

    def settings(self) -> Settings:
        shrink = self.files.read_shrink()
        with blaming(self.files.record):
            texts = ",".join(text["name"] for text in shrink.texts)
            return shrink.settings | {"checkpoint": shrink.model["checkpoint"], "text": texts}

    def make_exhibits(self) -> Exhibits:
        shrink = self.files.read_shrink()
        if (found := shrink.findings) is None:
            return {}, {}
        charts: Charts = {name: spec.copy for name, spec in charts_of(shrink).items()}
        tables = {"losses": words.loss_table(found), "footprint": words.footprint_table(found)}
        if found.curve:
            tables["curve"] = words.curve_table(found)
        return charts, tables | {"sizes": words.size_table(found)}

    def uploads(self, mode: str) -> "Uploads":
        from minrank.shrink.uploads import ShrinkUploads

        return ShrinkUploads(self.folder, mode)


def write_shrink_reports(folder: ShrinkFolder) -> Shrink:
    shrink = folder.read_shrink()
    plan = {key: value for key, value in asdict(shrink).items() if key != "out"}
    findings = plan.pop("findings") or {}
    state = {"kind": "shrink", "complete": bool(findings), "sentence": words.headline(shrink)}
    write_derived(folder.summary, json_text(state | findings | plan))
    write_derived(folder.report, _page(shrink))
    OwnedFiles(folder.path).write(folder.tables(shrink))
    return shrink


def _page(shrink: Shrink) -> str:
    charts, found = charts_of(shrink), shrink.findings
    model = shared_model(shrink.model)
    about = (model, shrink.settings, shrink.versions, {"commit": shrink.commit})
    values: dict[str, Any] = dict(
        title=f"Shrink of {model['checkpoint']}",
        subtitle=words.describe_model(shrink),
        shrink=shrink,
        answer=words.headline(shrink),
        curves=charts.pop("loss", None),
        size_charts=list(charts.values()),
        settings=[["key", "value"], *([k, show(v)] for part in about for k, v in part.items())],
    )
    if found:
        values.update(
            remarks=words.remarks(shrink, found),
            basis=words.basis(shrink, found),
            losses=words.loss_table(found),
            footprint=words.footprint_table(found),
            curve=words.curve_table(found),
            kept=words.percent(found.cache),
            sizes=words.size_table(found),
            size_sentence=words.size_sentence(found),
        )
    return Page(__package__, "shrink.html", values).standalone()


_COLOURS = {
    "saved": "#1c2430",
    "fitted": "#e8862a",
    "plain_keys": "#6b7480",
    "plain_both": "#b3bac2",
    "audit": "#4c78a8",
}
# The loss axis is linear up to about here, and logarithmic above.
_LINEAR_BELOW = 0.01


def charts_of(shrink: Shrink) -> dict[str, Spec]:
    found = shrink.findings
    if found is None:
        return {}
    charts = {"loss": _loss_curves(found, shrink.settings["loss_budget"])} if found.curve else {}
    if "latent_size" in found.sizes[0]:
        return charts | {"latent_size": _latent_sizes(found)}
    full = found.sizes[0]["full_size"]
    for column, name in (("key_size", "Key size"), ("value_size", "Value size")):
        title = title_of(f"{name} of each head", [f"of {full}"])
        charts[column] = heat_map(found.sizes, column, full) | {"title": title}
    return charts


def _loss_curves(found: Findings, budget: float | None) -> Spec:
    points = [
        {
            "method": METHODS[row["method"]],
            "cache": row["cache"],
            "added": row["increase"],
            "low": row["increase"] - (row["standard_error"] or 0),
            "high": row["increase"] + (row["standard_error"] or 0),
        }
        # The saved model is drawn last, on top.
        for row in reversed(found.curve)
        if row["increase"] is not None
    ]
    ends = [0, budget or _LINEAR_BELOW, *(p[end] for p in points for end in ("low", "high"))]
    ticks = [-1, -0.1, -0.01, 0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10]
    methods = [method for method in METHODS if any(row["method"] == method for row in found.curve)]
    x = {
        "field": "cache",
        "type": "quantitative",
        "title": "key-value cache kept",
        "scale": {"domain": [0, 1]},
        "axis": {"format": ".0%", "values": [0, 0.25, 0.5, 0.75, 1]},
    }
    scale = {"type": "symlog", "constant": _LINEAR_BELOW, "domain": [min(ends), max(ends)]}
    y = {
        "field": "added",
        "type": "quantitative",
        "title": "nats added to the held-out loss",
        "scale": scale | {"nice": False, "padding": 12},
        "axis": {"values": ticks, "format": "~g"},
    }
    colour = {
        "field": "method",
        "type": "nominal",
        "scale": {"domain": [METHODS[m] for m in methods], "range": [_COLOURS[m] for m in methods]},
        "legend": {"title": None, "orient": "bottom", "columns": 2},
    }
    drawn = {"x": x, "y": y, "color": colour}
    tips = [{"field": "method"}, *({"field": key, "format": ".4~f"} for key in ("cache", "added"))]
    layers: list[Spec] = [
        {"mark": "line", "encoding": drawn},
        {"mark": "rule", "encoding": drawn | {"y": y | {"field": "low"}, "y2": {"field": "high"}}},
        {
            "mark": {"type": "circle", "size": 55, "opacity": 1},
            "encoding": drawn | {"tooltip": tips},
        },
    ]
    subtitle = f"on {found.tokens['curve']:,} tokens; bars: one standard error"
    if budget:
        subtitle += "; dashed: the budget"
        line = {"type": "rule", "color": "#c0392b", "strokeDash": [5, 4]}
        layers.append({"data": {"values": [{"added": budget}]}, "mark": line, "encoding": {"y": y}})
    return {
        "$schema": SCHEMA,
        "title": title_of("What a smaller cache costs", [subtitle]),
        "width": 410,
        "height": 260,
        "data": {"values": points},
        "layer": layers,
        "config": {"axis": {"gridColor": "#eee"}},
    }


def _latent_sizes(found: Findings) -> Spec:
    full = found.sizes[0]["full_size"]
    return {
        "$schema": SCHEMA,
        "title": title_of("Latent size of each layer", [f"of {full}"]),
        "width": 410,
        "height": 200,
        "data": {"values": found.sizes},
        "mark": {"type": "bar", "color": "#4c78a8", "tooltip": True},
        "encoding": {
            "x": {
                "field": "layer",
                "type": "ordinal",
                "axis": {"labelAngle": 0, "labelOverlap": True},
            },
            "y": {
                "field": "latent_size",
                "type": "quantitative",
                "title": "numbers cached for a token",
                "scale": {"domain": [0, full], "nice": False},
            },
        },
        "config": {"axis": {"gridColor": "#eee"}},
    }
