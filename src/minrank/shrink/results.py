"""A shrink's tables, summary and page, from its stored files."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from minrank.audit.wording import shared_model
from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.render.charts import Charts
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.shrink import wording as words
from minrank.shrink.charts import charts_of
from minrank.shrink.files import Shrink, ShrinkFolder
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
