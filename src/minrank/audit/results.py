"""An audit's tables, summary and page, from its stored files."""

from dataclasses import asdict, dataclass
from itertools import groupby
from statistics import median
from typing import TYPE_CHECKING, Any

from minrank.audit import wording as words
from minrank.audit.files import REALISED_TOKENS, Audit, AuditedText, AuditFolder, Row
from minrank.audit.wording import MATRICES, METHODS, SHARES
from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.render.charts import Charts
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.render.tables import as_table, cell
from minrank.render.view import Spec
from minrank.store.files import DamagedFile, blaming, json_text
from minrank.store.out import OutFolder
from minrank.store.owned import OwnedFiles, write_derived

if TYPE_CHECKING:
    from minrank.tracking.uploads import Uploads


class AuditResults(Results):
    def __init__(self, folder: OutFolder) -> None:
        super().__init__(folder)
        self.files = AuditFolder.open(folder.path, folder.follow_links)

    def summary(self) -> dict[str, Any]:
        """A text's findings can be lost after summary.json was written."""
        summary = super().summary()
        if summary.get("complete") and not (audit := self.files.read_audit()).complete:
            return summary | {"complete": False, "sentence": " ".join(words.unfinished(audit))}
        return summary

    def rebuild(self) -> tuple[str, bool]:
        with blaming(self.folder.path):
            audit = write_audit_reports(self.files)
            said = words.describe_audit(audit)
        try:
            for text in audit.texts:
                self.files.check_projections(text.id)
        except DamagedFile as error:
            return f"{said}\n\n{error} Run the command again with the same out.", False
        return said, audit.complete

    def settings(self) -> Settings:
        audit = self.files.read_audit()
        texts = [*(text.name for text in audit.texts), *audit.pending]
        with blaming(self.files.plan):
            named = {"checkpoint": audit.model["checkpoint"], "text": ",".join(texts)}
            return audit.settings | named

    def make_exhibits(self) -> Exhibits:
        audit = self.files.read_audit()
        suffixes = _suffixes(audit)
        charts: Charts = {c.key + suffixes[c.text]: c.spec.copy for c in charts_of(audit)}
        tables = {}
        for text in audit.texts:
            tables["added_loss" + suffixes[text.name]] = words.loss_table(audit, text)
            tables["median_ranks" + suffixes[text.name]] = words.rank_table(text)
        whole = {"truncation": as_table(audit.truncation), "heads": as_table(audit.heads)}
        return charts, tables | whole

    def lasting_names(self) -> dict[str, str]:
        audit = self.files.read_audit()
        with blaming(self.folder.path):
            suffixes = _suffixes(audit)
            stems = [*(chart.key for chart in charts_of(audit)), "added_loss", "median_ranks"]
            return {f"{s}-{t.id}": s + suffixes[t.name] for s in stems for t in audit.texts}

    def uploads(self, mode: str) -> "Uploads":
        from minrank.audit.uploads import AuditUploads

        return AuditUploads(self.folder, mode)


def _suffixes(audit: Audit) -> dict[str, str]:
    """Return what tells one text's exhibits from another's."""
    several = len(audit.texts) > 1
    return {text.name: f"_{n}" if several else "" for n, text in enumerate(audit.texts, start=1)}


def write_audit_reports(folder: AuditFolder) -> Audit:
    audit = folder.read_audit()
    summary = {
        "kind": "audit",
        "complete": audit.complete,
        "sentence": words.headline(audit),
        "model": audit.model,
        "settings": audit.settings,
        "texts": [_summary(folder, audit, text) for text in audit.texts],
        "pending": audit.pending,
        "versions": audit.versions,
        "commit": audit.commit,
    }
    write_derived(folder.summary, json_text(summary))
    write_derived(folder.report, _page(audit))
    OwnedFiles(folder.path).write(folder.tables(audit))
    return audit


def _summary(folder: AuditFolder, audit: Audit, text: AuditedText) -> dict[str, Any]:
    ranks = [f"{name}_{measure}" for name in words.MATRICES for measure in words.MEASURES]
    return {key: value for key, value in asdict(text).items() if key != "heads"} | {
        "loss": words.uncut(text)["loss"],
        "sentence": words.answer(audit, text),
        "saving": words.saving(audit, text),
        "median_ranks": {key: median(head[key] for head in text.heads) for key in ranks},
        "mean_shares": words.mean_shares(text),
        "projections": folder.projections(text.id).relative_to(folder.path).as_posix(),
    }


def _page(audit: Audit) -> str:
    charts = charts_of(audit)
    maps = [chart for chart in charts if chart.key != "loss"]
    # One text's maps flow across the page. Several texts get a row for each kind of map.
    several = len(audit.texts) > 1
    rows = {
        shares: [
            [chart.spec for chart in row]
            for _, row in groupby(
                (chart for chart in maps if chart.key.endswith("_share") == shares),
                key=lambda chart: several and chart.key,
            )
        ]
        for shares in (False, True)
    }
    heads, model = audit.heads, words.shared_model(audit.model)
    values = dict(
        title=f"Audit of {model['checkpoint']}",
        subtitle=words.describe_model(audit),
        audit=audit,
        problems=words.unfinished(audit) + [f"{t.name}: {n}" for t in audit.texts for n in t.notes],
        texts=[
            {
                "text": text,
                "answer": words.answer(audit, text),
                "saving": words.saving(audit, text),
                "rank": str((words.featured(audit, text) or {}).get("rank")),
                "basis": words.basis(audit, text),
                "losses": words.loss_table(audit, text),
                "ranks": words.rank_table(text),
                "shares": words.shares_sentence(text),
                "curves": chart.spec,
            }
            for text, chart in zip(audit.texts, charts, strict=False)
        ],
        rank_maps=rows[False],
        share_maps=rows[True],
        heads=[list(heads[0]), *([cell(v) for v in row.values()] for row in heads)]
        if heads
        else [],
        settings=[
            ["key", "value"],
            *(
                [key, show(value)]
                for part in (model, audit.settings, audit.versions, {"commit": audit.commit})
                for key, value in part.items()
            ),
        ],
    )
    return Page(__package__, "audit.html", values).standalone()


SCHEMA = "https://vega.github.io/schema/vega-lite/v6.json"
_COLOURS = ["#9aa3ad", "#4c78a8", "#e8862a"]
_MAP_WIDTH, _MAP_HEIGHT, _LARGEST_CELL, _SMALLEST_CELL = 255, 420, 30, 8
_SMALLEST_NUMBERED = 18


@dataclass(frozen=True, kw_only=True)
class Chart:
    key: str
    """`loss`, or the column of heads.csv that it draws."""
    text: str
    spec: Spec


def charts_of(audit: Audit) -> list[Chart]:
    """Return the loss curves, then the heat maps. The texts of one kind of chart are adjacent."""
    if not audit.texts:
        return []
    charts = [Chart(key="loss", text=t.name, spec=_loss_curves(audit, t)) for t in audit.texts]
    for column, (title, subtitle, top) in _maps(audit).items():
        # The weights do not depend on the text.
        for text in audit.texts[:1] if column.startswith("static") else audit.texts:
            named = len(audit.texts) > 1 and not column.startswith("static")
            heading = title_of(title, [subtitle, text.name] if named else [subtitle])
            spec = heat_map(text.heads, column, top) | {"title": heading}
            charts.append(Chart(key=column, text=text.name, spec=spec))
    return charts


def _maps(audit: Audit) -> dict[str, tuple[str, str, float]]:
    size, context = audit.model["head_size"], audit.settings["context"]
    context = min(context, REALISED_TOKENS) if audit.model["causal"] else context
    maps: dict[str, tuple[str, str, float]] = {}
    if audit.texts[0].budget:
        maps["chosen_rank"] = "Rank kept under the budget", f"of {size}", size
    elif ranks := [rank for rank in audit.settings["ranks"] if rank < size]:
        rank = ranks[len(ranks) // 2]
        maps[f"allotted_rank_at_{rank}"] = "Rank allotted", f"for a mean of {rank} of {size}", size
    for name, label in MATRICES.items():
        top = context if name in ("attention", "content") else size
        offset = ", at offset 0" if name == "static" and audit.model["rotary"] else ""
        title = "Content attention" if name == "content" else label.capitalize()
        maps[f"{name}_rank_99"] = title, f"99% rank, of {top}{offset}", top
    for part, meaning in SHARES.items():
        maps[f"{part}_share"] = f"{part.capitalize()} share, %", meaning, 1
    return maps


def title_of(text: str, subtitle: list[str]) -> dict[str, Any]:
    return {"text": text, "subtitle": subtitle, "anchor": "start", "limit": 460}


def heat_map(rows: list[Row], column: str, top: float) -> Spec:
    """Draw one column of rows that each have a `layer` and a `head`."""
    heads, layers = (1 + max(row[key] for row in rows) for key in ("head", "layer"))
    share = column.endswith("_share")
    unit = 100 if share else 1
    width, height = (
        max(_SMALLEST_CELL, min(_LARGEST_CELL, room // count))
        for room, count in ((_MAP_WIDTH, heads), (_MAP_HEIGHT, layers))
    )
    height = min(height, width)
    points = [
        {"layer": h["layer"], "head": h["head"], "value": round(unit * h[column], 2)} for h in rows
    ]
    scale = {"domain": [0, unit * top], "scheme": "oranges" if share else "blues"}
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


def _loss_curves(audit: Audit, text: AuditedText) -> Spec:
    points = [
        {
            "method": METHODS[row["method"]],
            "rank": row["rank"],
            "added": row["increase"],
            "low": row["increase"] - (row["standard_error"] or 0),
            "high": row["increase"] + (row["standard_error"] or 0),
            "loss": row["loss"],
        }
        for row in text.truncation
        if row["method"] != "none" and row["increase"] is not None
    ]
    # Texts that stand side by side share a scale.
    added = [
        (row["increase"] or 0) + side * (row["standard_error"] or 0)
        for row in audit.truncation
        for side in (-1, 1)
    ]
    added += [text.budget["loss_budget"]] if text.budget else []
    x = {
        "field": "rank",
        "type": "quantitative",
        "title": "rank (allotted: the mean over heads)",
        "scale": {"zero": False, "nice": False, "padding": 14},
        "axis": {"values": sorted({p["rank"] for p in points}), "format": "d"},
    }
    y = {
        "field": "added",
        "type": "quantitative",
        "title": "nats added to the held-out loss",
        "scale": {"domain": [min(added), max(added)], "nice": False, "padding": 14},
        "axis": {"format": ".3~g", "tickCount": 6},
    }
    colour = {
        "field": "method",
        "type": "nominal",
        "scale": {"domain": list(METHODS.values()), "range": _COLOURS},
        "legend": {"title": None, "orient": "top-right", "fillColor": "white", "padding": 4},
    }
    drawn = {"x": x, "y": y, "color": colour}
    tips = [{"field": key, "format": ".4~f"} for key in ("rank", "added", "loss")]
    layers: list[Spec] = [
        {"mark": "line", "encoding": drawn},
        {
            "mark": "rule",
            "encoding": drawn | {"y": y | {"field": "low"}, "y2": {"field": "high"}},
        },
        {
            "mark": {"type": "circle", "size": 55, "opacity": 1},
            "encoding": drawn | {"tooltip": tips},
        },
    ]
    subtitle = f"{text.name}; bars: one standard error"
    if text.budget:
        subtitle += "; dashed: the budget"
        layers.append(
            {
                "data": {"values": [{"added": text.budget["loss_budget"]}]},
                "mark": {"type": "rule", "color": "#c0392b", "strokeDash": [5, 4]},
                "encoding": {"y": y},
            }
        )
    return {
        "$schema": SCHEMA,
        "title": title_of("What a cut costs", [subtitle]),
        "width": 410,
        "height": 260,
        "data": {"values": points},
        "layer": layers,
        "config": {"axis": {"gridColor": "#eee"}},
    }
