"""The tables and the chart of a stored prediction."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from minrank.reports.cells import Table, as_table
from minrank.reports.charts import Figure, figure
from minrank.reports.gallery import Charts


def prediction_contents(summary: Mapping[str, Any]) -> tuple[Charts, dict[str, Table]]:
    noise, spectrum = summary["noise_level"], list(enumerate(summary["singular_values"], start=1))
    tables = {
        "families": [
            {
                "family tried": "causal " * f["causal"] + f["mixer"],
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
