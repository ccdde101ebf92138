"""An audit's tables, summary and page, from its stored files."""

from dataclasses import asdict
from itertools import groupby
from statistics import median
from typing import TYPE_CHECKING, Any

from minrank.audit import wording as words
from minrank.audit.charts import charts_of
from minrank.audit.files import Audit, AuditedText, AuditFolder
from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.render.charts import Charts
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.render.tables import as_table, cell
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
