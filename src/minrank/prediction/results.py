"""A stored prediction, with its tables and its chart."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from minrank.render.charts import Charts, Figure, figure
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.render.tables import aligned, as_table
from minrank.store.files import blaming, json_text
from minrank.store.owned import write_derived
from minrank.store.provenance import provenance

_SHOWN_PAST_THE_RANK = 3


class PredictionResults(Results):
    def store(self, prediction: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
        self.folder.write_manifest("prediction")
        stored = {"kind": "prediction", "complete": True, **prediction, "settings": settings}
        write_derived(self.folder.summary, json_text(stored | provenance(), sealed=True))
        self.rebuild()

    def rebuild(self) -> tuple[str, bool]:
        if not (stored := self.summary()):
            return "The prediction has not finished: run the command again.", False
        with blaming(self.folder.summary):
            charts, tables = prediction_exhibits(stored)
            values = {
                "title": self.folder.path.name,
                "subtitle": self.about(),
                "sentence": stored["sentence"],
                "charts": charts,
                "tables": tables,
            }
            page = Page(__package__, "prediction.html", values).standalone()
            said = describe_prediction(stored)
        write_derived(self.folder.report, page)
        return said, True

    def make_exhibits(self) -> Exhibits:
        return prediction_exhibits(summary) if (summary := self.summary()) else ({}, {})


def describe_prediction(summary: Mapping[str, Any]) -> str:
    """Return what the command prints."""
    tables = prediction_exhibits(summary)[1]
    if "spectrum" in tables:
        del tables["spectrum"][1 + (summary["predicted_rank"] or 0) + _SHOWN_PAST_THE_RANK :]
    noise = f"The noise level is {summary['noise_level']:.3g}.\n" if summary["noise_level"] else ""
    return "\n\n".join([*map(aligned, tables.values()), noise + summary["sentence"]])


def prediction_exhibits(summary: Mapping[str, Any]) -> Exhibits:
    noise, spectrum = summary["noise_level"], list(enumerate(summary["singular_values"], start=1))
    tables = {
        "families": [
            {
                "family tried": f"causal {f['mixer']}" if f["causal"] else f["mixer"],
                "share of Y left": f["unexplained"],
                "outcome": f["objection"] or "fits",
            }
            for f in summary["families"]
        ],
        "spectrum": [
            {"direction": index, "singular value": value, "times the noise level": value / noise}
            for index, value in spectrum
        ],
        "baselines": [
            {"other estimate": k, "rank": v}
            for k, v in summary["baselines"].items()
            if v is not None
        ],
    }
    points = [
        {"direction": index, "singular_value": value, "series": name}
        for index, own in spectrum
        for name, value in (("fitted kernel", own), ("noise level", noise))
    ]
    layout = Figure(
        title="Spectrum against noise", x="direction", y="singular_value", series="series"
    )
    charts: Charts = {"spectrum": partial(figure, layout, points)} if points else {}
    return charts, {name: as_table(rows) for name, rows in tables.items() if rows}
