"""A stored prediction, with its tables and its chart."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from minrank.render.charts import Charts, Figure, figure
from minrank.render.results import Exhibits, Results
from minrank.render.tables import aligned, as_table
from minrank.store.files import blaming
from minrank.store.owned import write_derived

_SHOWN_PAST_THE_RANK = 3


class PredictionResults(Results):
    note = "This is predicted from the data. It is neither proved nor confirmed by training."

    def store(self, prediction: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self.folder.write_manifest("prediction")
        self.write_summary(prediction | {"settings": settings})
        self.rebuild()

    def rebuild(self) -> tuple[str, bool]:
        if not (stored := self.summary()):
            return "The prediction has not finished: run the command again.", False
        with blaming(self.folder.summary):
            page = self.plain_page(_exhibits(stored), self.about()).standalone()
            said = describe_prediction(stored)
        write_derived(self.folder.report, page)
        return said, True

    def make_exhibits(self) -> Exhibits:
        return _exhibits(summary) if (summary := self.summary()) else ({}, {})


def describe_prediction(summary: Mapping[str, Any]) -> str:
    """Return what the command prints."""
    tables = _exhibits(summary)[1]
    if "spectrum" in tables:
        del tables["spectrum"][1 + (summary["predicted_rank"] or 0) + _SHOWN_PAST_THE_RANK :]
    noise = f"The noise level is {summary['noise_level']:.3g}.\n" if summary["noise_level"] else ""
    return "\n\n".join([*map(aligned, tables.values()), noise + summary["sentence"]])


def _exhibits(summary: Mapping[str, Any]) -> Exhibits:
    noise, spectrum = summary["noise_level"], list(enumerate(summary["singular_values"], start=1))
    tables = {
        "families": [
            {
                "family tried": f"causal {f['mixer']}" if f["causal"] else f["mixer"],
                "fraction of Y left": f["unexplained"],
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
