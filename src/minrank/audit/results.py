"""An audit's tables, charts, summary, page and W&B run, from its stored files."""

from collections import defaultdict
from dataclasses import asdict, dataclass
from statistics import median
from typing import Any

from minrank.audit import wording as words
from minrank.audit.files import REALISED_TOKENS, Audit, AuditedText, AuditFolder
from minrank.config.catalog import Settings
from minrank.pretrained.results import (
    PretrainedResults,
    Publication,
    heat_map,
    loss_curves,
    loss_span,
    settings_table,
    shared_model,
    title_of,
)
from minrank.render.charts import Charts
from minrank.render.next_step import NextStep
from minrank.render.page import Page
from minrank.render.results import Exhibits, name_suffixes
from minrank.render.tables import as_table
from minrank.render.view import Spec
from minrank.store.files import DamagedFile, blaming, json_text
from minrank.store.out import OutFolder
from minrank.store.owned import OwnedFiles, write_derived

_COLOURS = {"plain": "#9aa3ad", "whitened": "#4c78a8", "allotted": "#e8862a"}


class AuditResults(PretrainedResults):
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

    def page(self, shared: bool = False) -> Page:
        with blaming(self.folder.path):
            out = "." if shared else str(self.folder.path)
            return _page(self.files.read_audit(), self.exhibits(), out)

    def next_step(self) -> NextStep | None:
        audit = self.files.read_audit()
        with blaming(self.folder.path):
            rerun = words.rerun(audit)
        return self.again(*rerun) if rerun else None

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
            aliases = [(f"-{text.id}", text) for text in audit.texts]
            aliases += [(f"_{number}", text) for number, text in enumerate(audit.texts, start=1)]
            return {s + alias: s + suffixes[text.name] for s in stems for alias, text in aliases}

    def publication(self) -> Publication | None:
        audit = self.files.read_audit()
        if not audit.texts:
            return None
        summary, curves, maps = {"verdict": words.headline(audit)}, [], defaultdict(list)
        for text in audit.texts:
            suffix = f" ({text.name})" if len(audit.texts) > 1 else ""
            summary[f"verdict{suffix}"] = words.answer(audit, text)
            summary[f"loss{suffix}"] = words.original(text)["loss"]
            for key in ("method", "rank", "increase", "confirmed") if text.budget else ():
                summary[f"chosen_{key}{suffix}"] = (text.budget or {})[key]
            curves += [
                {"rank": row["rank"], "loss": row["loss"], "method": row["method"] + suffix}
                for row in text.truncation
            ]
        # W&B has curves of its own, but no heat map.
        for chart in charts_of(audit)[len(audit.texts) :]:
            maps[f"heat_maps/{chart.key}"].append(chart.spec)
        return Publication(
            record=audit,
            identity=[[text.id, text.name] for text in audit.texts],
            texts={"text": [text.name for text in audit.texts]},
            tables={"heads": audit.heads, "truncation": audit.truncation},
            charts=maps,
            loss_by_rank=curves,
            summary=summary,
        )


def _suffixes(audit: Audit) -> dict[str, str]:
    """Return what tells one text's exhibits from another's."""
    names = [text.name for text in audit.texts]
    return dict(zip(names, name_suffixes(names), strict=True))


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
    AuditResults(folder).write_report()
    OwnedFiles(folder.path).write(folder.tables(audit))
    return audit


def _summary(folder: AuditFolder, audit: Audit, text: AuditedText) -> dict[str, Any]:
    ranks = [f"{name}_{measure}" for name in words.MATRICES for measure in words.MEASURES]
    return {key: value for key, value in asdict(text).items() if key != "heads"} | {
        "loss": words.original(text)["loss"],
        "sentence": words.answer(audit, text),
        "saving": words.saving(audit, text),
        "median_ranks": {key: median(head[key] for head in text.heads) for key in ranks},
        "mean_shares": words.mean_fractions(text),
        "projections": folder.projections(text.id).relative_to(folder.path).as_posix(),
    }


def _page(audit: Audit, exhibits: Exhibits, out: str) -> Page:
    """`out` is the path that it gives for applying the truncation."""
    charts, tables = exhibits
    suffixes, name = _suffixes(audit), shared_model(audit.model)["checkpoint"]
    # One text's maps flow across the page. Several texts get a row for each kind of map.
    rows: dict[tuple[bool, str], Charts] = defaultdict(dict)
    for chart in (chart for chart in charts_of(audit) if chart.key != "loss"):
        row = chart.key.endswith("_share"), chart.key if len(audit.texts) > 1 else ""
        exported = chart.key + suffixes[chart.text]
        rows[row][exported] = charts[exported]
    values = dict(
        title=f"Audit of {name}",
        subtitle=f"{name}: {words.describe_model(audit)}",
        audit=audit,
        problems=words.unfinished(audit) + [f"{t.name}: {n}" for t in audit.texts for n in t.notes],
        texts=[
            {
                "text": text,
                "suffix": suffixes[text.name],
                "statements": words.statements(audit, text, out),
                "rank": (words.featured(audit, text) or {}).get("rank"),
                "basis": words.basis(audit, text),
                "attention": words.attention_sentence(text),
            }
            for text in audit.texts
        ],
        rank_maps=[row for (is_share, _), row in rows.items() if not is_share],
        attention_maps=[row for (is_share, _), row in rows.items() if is_share],
        charts=charts,
        tables=tables,
        settings=settings_table(audit),
    )
    return Page(__package__, "audit.html", values)


@dataclass(frozen=True, kw_only=True)
class AuditChart:
    key: str
    """`loss`, or the column of heads.csv that it draws."""
    text: str
    spec: Spec


def charts_of(audit: Audit) -> list[AuditChart]:
    """Return the loss curves, then the heat maps. The texts of one kind of chart are adjacent."""
    if not audit.texts:
        return []
    charts = [AuditChart(key="loss", text=t.name, spec=_loss_curves(audit, t)) for t in audit.texts]
    for column, (title, subtitle, top) in _maps(audit).items():
        # The weights do not depend on the text.
        for text in audit.texts[:1] if column.startswith("static") else audit.texts:
            named = len(audit.texts) > 1 and not column.startswith("static")
            heading = title_of(title, [subtitle, text.name] if named else [subtitle])
            spec = heat_map(text.heads, column, top) | {"title": heading}
            charts.append(AuditChart(key=column, text=text.name, spec=spec))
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
    for name, label in words.MATRICES.items():
        top = context if name in ("attention", "content") else size
        offset = ", at offset 0" if name == "static" and audit.model["rotary"] else ""
        title = "Rank of the content" if name == "content" else label.capitalize()
        maps[f"{name}_rank_99"] = title, f"99% rank, of {top}{offset}", top
    for part, meaning in words.DESTINATIONS.items():
        maps[f"{part}_share"] = f"{part.capitalize()} attention, %", meaning, 1
    return maps


def _loss_curves(audit: Audit, text: AuditedText) -> Spec:
    budget = text.budget["loss_budget"] if text.budget else None
    x = {
        "field": "rank",
        "title": "rank (allotted: the mean over heads)",
        "scale": {"zero": False, "nice": False, "padding": 14},
        "axis": {"values": sorted({row["rank"] for row in text.truncation}), "format": "d"},
    }
    # Texts that stand side by side share a scale.
    scale = {"domain": loss_span(audit.truncation, budget or 0), "nice": False, "padding": 14}
    y = {"scale": scale, "axis": {"format": ".3~g", "tickCount": 6}}
    methods = {method: (words.METHODS[method], colour) for method, colour in _COLOURS.items()}
    title = "What truncation costs"
    return loss_curves(
        text.truncation, methods, x=x, y=y, budget=budget, title=title, subtitle=text.name
    )
