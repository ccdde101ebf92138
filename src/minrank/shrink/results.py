"""A shrink's tables, charts, summary, page and W&B run, from its stored files."""

from dataclasses import asdict, replace
from typing import Any

from minrank.config.catalog import Settings
from minrank.errors import MinrankError
from minrank.pretrained.files import Row
from minrank.pretrained.results import (
    PretrainedResults,
    Publication,
    bars_by_layer,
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
from minrank.render.results import Exhibits, Listing
from minrank.render.view import Spec
from minrank.shrink import wording as words
from minrank.shrink.choice import choose
from minrank.shrink.files import TABLES, ModuleShrink, Shrink, ShrinkFindings, ShrinkFolder
from minrank.shrink.modules import report as module_report
from minrank.shrink.modules import wording as module_words
from minrank.store.files import blaming, json_text
from minrank.store.out import OutFolder
from minrank.store.owned import OwnedFiles, write_derived

_COLOURS = {
    "saved": "#1c2430",
    "fitted": "#e8862a",
    "plain_keys": "#6b7480",
    "plain_both": "#b3bac2",
    "audit": "#4c78a8",
}
# The loss axis is linear up to about here, and logarithmic above.
_LINEAR_BELOW = 0.01


class ShrinkResults(PretrainedResults):
    def __init__(self, folder: OutFolder) -> None:
        super().__init__(folder)
        self.files = ShrinkFolder.open(folder.path, folder.follow_links)

    def rebuild(self) -> tuple[str, bool]:
        with blaming(self.files.record):
            shrink = write_shrink_reports(self.files)
            text = words_for(shrink).describe_shrink(shrink)
        if shrink.findings is None:
            return text, False
        if changed := _model_changed(self.files, shrink, str(self.files.model)):
            return f"{text}\n\n{changed}", False
        return text, not shrink.missed_budget

    def listing(self) -> Listing:
        listing = super().listing()
        if listing.state != "finished":
            return listing
        shrink = self.files.read_shrink()
        if changed := _model_changed(self.files, shrink, "model/"):
            return replace(listing, state="has problems", verdicts=[*listing.verdicts, changed])
        return replace(listing, state="has problems") if shrink.missed_budget else listing

    def page(self, shared: bool = False) -> Page:
        with blaming(self.files.record):
            return _page(self.files, "model" if shared else str(self.files.model))

    def next_step(self) -> NextStep | None:
        with blaming(self.files.record):
            shrink = self.files.read_shrink()
            rerun = words_for(shrink).rerun(shrink)
        return self.again(*rerun) if rerun else None

    def settings(self) -> Settings:
        shrink = self.files.read_shrink()
        with blaming(self.files.record):
            texts = ",".join(text["name"] for text in shrink.texts)
            key = "data" if isinstance(shrink, ModuleShrink) else "text"
            return shrink.settings | {"checkpoint": shrink.model["checkpoint"], key: texts}

    def make_exhibits(self) -> Exhibits:
        return _exhibits(self.files.read_shrink())

    def publication(self) -> Publication | None:
        """Each budget gets a run of its own."""
        shrink = self.files.read_shrink()
        if isinstance(shrink, ModuleShrink):
            return module_report.publication(shrink)
        if (found := shrink.findings) is None:
            return None
        test, keys = found.losses[0], ("text", "test_text")
        return Publication(
            record=shrink,
            identity=shrink.id,
            suffix=f"-{shrink.id[:8]}",
            texts={key: [own["name"] for own in shrink.texts if own["key"] == key] for key in keys},
            tables={name: getattr(found, name) for name in TABLES},
            charts={f"charts/{name}": [spec] for name, spec in charts_of(shrink).items()},
            summary={"verdict": words.headline(shrink), "choice": choose(shrink)[1]}
            | {"cache_kept": found.cache, "confirmed": found.confirmed}
            | {key: test[key] for key in ("original_loss", "loss", "increase", "standard_error")}
            | {f"{key}_before": value for key, value in found.before.items()}
            | {f"{key}_after": value for key, value in found.after.items()}
            | {f"speedup_at_batch_{row['batch']}": row["speedup"] for row in found.speed},
        )


def words_for(shrink: Shrink) -> Any:
    """Return the module that words this kind of shrink. Both have the same functions."""
    return module_words if isinstance(shrink, ModuleShrink) else words


def write_shrink_reports(folder: ShrinkFolder) -> Shrink:
    shrink = folder.read_shrink()
    plan = {key: value for key, value in asdict(shrink).items() if key != "out"}
    findings = plan.pop("findings") or {}
    state: dict[str, Any] = {"kind": "shrink", "complete": bool(findings)}
    state["sentence"] = words_for(shrink).headline(shrink)
    if findings and not isinstance(shrink, ModuleShrink):
        chosen, reason = choose(shrink)
        state |= {"choice": chosen and {key: chosen[key] for key in ("model", "bits")}}
        state |= {"choice_sentence": reason}
    write_derived(folder.summary, json_text(state | findings | plan))
    ShrinkResults(folder).write_report()
    OwnedFiles(folder.path).write(folder.tables(shrink))
    return shrink


def _model_changed(folder: ShrinkFolder, shrink: Shrink, name: str) -> str | None:
    try:
        damage = shrink.findings and folder.model_damage(shrink.findings)
    except MinrankError as link:
        return str(link)
    return words.model_changed(name, damage) if damage else None


def _page(folder: ShrinkFolder, model: str) -> Page:
    """The page of the report and of the dashboard. `model` is the path that it gives to load."""
    shrink = folder.read_shrink()
    found, (charts, tables) = shrink.findings, _exhibits(shrink)
    name = shared_model(shrink.model)["checkpoint"]
    values: dict[str, Any] = dict(
        title=f"Shrink of {name}",
        subtitle=f"{name}: {words_for(shrink).describe_model(shrink)}",
        shrink=shrink,
        changed=_model_changed(folder, shrink, model),
        statements=words_for(shrink).statements(shrink, model),
        charts=charts,
        tables=tables,
        settings=settings_table(shrink),
        folder=model,
    )
    if isinstance(shrink, ModuleShrink):
        if shrink.findings:
            values |= module_report.page_values(shrink, shrink.findings, model)
        return Page(__package__, "shrink_module.html", values)
    if found:
        chosen = choose(shrink)[0]
        values.update(
            basis=words.basis(shrink, found),
            bits_basis=words.bits_basis(found),
            chosen=chosen and words.bits_label(chosen),
            kept=words.percent(found.cache),
            size_sentence=words.size_sentence(found),
            folder_in_python=repr(model),
        )
    return Page(__package__, "shrink.html", values)


def _exhibits(shrink: Shrink) -> Exhibits:
    if isinstance(shrink, ModuleShrink):
        return module_report.exhibits(shrink)
    if (found := shrink.findings) is None:
        return {}, {}
    charts: Charts = {name: spec.copy for name, spec in charts_of(shrink).items()}
    tables = {"losses": words.loss_table(found), "footprint": words.footprint_table(found)}
    if found.bits:
        tables["bits"] = words.bits_table(found)
    if found.curve:
        tables["curve"] = words.curve_table(found)
    return charts, tables | {"sizes": words.size_table(found)}


def charts_of(shrink: Shrink) -> dict[str, Spec]:
    found = shrink.findings
    if found is None:
        return {}
    budget = shrink.settings["loss_budget"]
    charts = {"loss": _loss_curves(found, budget)} if found.curve else {}
    if found.bits:
        charts["bits"] = _bits_curves(found, budget)
    if "latent_size" in found.sizes[0]:
        titles = "Latent size of each layer", "numbers cached for a token"
        return charts | {"latent_size": bars_by_layer(found.sizes, "latent_size", *titles)}
    full = found.sizes[0]["full_size"]
    for column, name in (("key_size", "Key size"), ("value_size", "Value size")):
        title = title_of(f"{name} of each head", [f"of {full}"])
        charts[column] = heat_map(found.sizes, column, full) | {"title": title}
    return charts


def _loss_curves(found: ShrinkFindings, budget: float | None) -> Spec:
    drawn = {row["method"] for row in found.curve}
    methods = {m: (label, _COLOURS[m]) for m, label in words.METHODS.items() if m in drawn}
    title, subtitle = "What a smaller cache costs", f"on {found.tokens['curve']:,} tokens"
    # The saved model is drawn last, on top.
    rows = found.curve[::-1]
    axes = _axes(rows, "cache", "key-value cache kept", budget)
    return loss_curves(rows, methods, **axes, budget=budget, title=title, subtitle=subtitle)


def _bits_curves(found: ShrinkFindings, budget: float | None) -> Spec:
    rows = [row | {"method": row["model"]} for row in found.bits]
    methods = {"original": ("original", "#4c78a8"), "shrunk": ("shrunk", _COLOURS["saved"])}
    axes = _axes(rows, "of_16_bit", "bytes, of the original's 16-bit cache", budget)
    title, subtitle = "A shrink, fewer bits, and both", "from the right: 16, 8 and 4 bits"
    return loss_curves(rows, methods, **axes, budget=budget, title=title, subtitle=subtitle)


def _axes(rows: list[Row], field: str, title: str, budget: float | None) -> dict[str, Spec]:
    x = {
        "field": field,
        "title": title,
        "scale": {"domain": [0, max(1, *(row[field] for row in rows))]},
        "axis": {"format": ".0%", "values": [0, 0.25, 0.5, 0.75, 1]},
    }
    domain = loss_span(rows, 0, budget or _LINEAR_BELOW)
    scale = {"type": "symlog", "constant": _LINEAR_BELOW, "domain": domain}
    y = {
        "scale": scale | {"nice": False, "padding": 12},
        "axis": {"values": [-1, -0.1, -0.01, 0, 0.01, 0.03, 0.1, 0.3, 1, 3, 10], "format": "~g"},
    }
    return {"x": x, "y": y}
