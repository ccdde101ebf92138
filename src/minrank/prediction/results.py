"""A stored prediction, with its tables and its chart."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from minrank.config.catalog import Settings
from minrank.render.charts import Charts, Figure, figure
from minrank.render.next_step import NextStep, Repeat
from minrank.render.results import Exhibits, Results
from minrank.render.tables import aligned, as_table
from minrank.render.view import Spec
from minrank.store.files import blaming

_SHOWN_PAST_THE_RANK = 3
_OWN_KEYS = ("mixer=", "causal=", "value=", "method=")


class PredictionResults(Results):
    note = "This is predicted from the data. It is neither proved nor confirmed by training."

    def store(self, prediction: dict[str, Any], settings: Mapping[str, Any]) -> None:
        self.folder.write_manifest("prediction")
        self.write_summary(prediction | {"settings": settings})
        self.rebuild()

    def rebuild(self) -> tuple[str, bool]:
        if not (stored := self.summary()):
            return "The prediction has not finished.", False
        with blaming(self.folder.summary):
            self.write_report()
            return describe_prediction(stored), True

    def next_step(self) -> NextStep | None:
        """Offer a search on the same task, in a folder inside this one."""
        found, command = self.summary(), next(reversed(self.folder.commands()), None)
        if not found or not command:
            return super().next_step()
        task = [
            word for word in command.arguments[1:] if not word.lstrip("+").startswith(_OWN_KEYS)
        ]
        search = Repeat(replace(command, arguments=["find", *task]), _model_like(found))
        purpose = "To confirm it by training" if found["predicted_rank"] else "To train for a rank"
        return NextStep(purpose, self.folder.path, [search], inside="trained")

    def make_exhibits(self) -> Exhibits:
        return _exhibits(summary) if (summary := self.summary()) else ({}, {})


def _model_like(found: Mapping[str, Any]) -> Settings:
    """Only a block has a path past its attention."""
    is_bare = found["mixer"] in ("softmax", "linear_qk") and not found.get("linear_path")
    heads = len(found.get("head_ranks") or [])
    keys = {"model.heads": heads > 1 and heads, "model.causal": found["causal"]}
    model = {"model": found["mixer"] if is_bare else "block"}
    return model | {key: value for key, value in keys.items() if value}


def describe_prediction(summary: Mapping[str, Any]) -> str:
    """Return what the command prints."""
    tables = _exhibits(summary, _SHOWN_PAST_THE_RANK)[1]
    heads = _heads(summary)
    noise = f"The noise level is {heads[0]['noise_level']:.3g}.\n" if len(heads) == 1 else ""
    note = f"\n{PredictionResults.note}" if summary["predicted_rank"] else ""
    return "\n\n".join([*map(aligned, tables.values()), noise + summary["sentence"] + note])


def _heads(summary: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """A summary without `heads` has one head's spectrum at its top level."""
    if "heads" in summary or not summary["singular_values"]:
        return list(summary.get("heads", []))
    return [{**summary, "rank": summary["predicted_rank"] or 0}]


def _exhibits(summary: Mapping[str, Any], past_the_rank: int | None = None) -> Exhibits:
    heads = _heads(summary)
    numbered = list(enumerate(heads, start=1))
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
            ({"head": number} if len(heads) > 1 else {})
            | {
                "direction": index,
                "singular value": value,
                "times the noise level": value / head["noise_level"],
            }
            for number, head in numbered
            for index, value in enumerate(head["singular_values"], start=1)
            if past_the_rank is None or index <= head["rank"] + past_the_rank
        ],
        "heads": [
            {
                "head": number,
                "rank": head["rank"],
                "noise level": head["noise_level"],
                "weakest detectable": head["weakest_detectable"],
            }
            for number, head in numbered
            if len(heads) > 1
        ],
        "baselines": [
            {"other estimate": k, "rank": v}
            for k, v in summary["baselines"].items()
            if v is not None
        ],
    }
    charts: Charts = {}
    for number, head in numbered:
        name, title = "spectrum", "Spectrum against noise"
        if len(heads) > 1:
            name, title = f"spectrum_head_{number}", f"Head {number}, of rank {head['rank']}"
        charts[name] = partial(_chart, head, title)
    return charts, {name: as_table(rows) for name, rows in tables.items() if rows}


def _chart(head: Mapping[str, Any], title: str) -> Spec:
    points = [
        {"direction": index, "singular_value": value, "series": name}
        for index, own in enumerate(head["singular_values"], start=1)
        for name, value in (("fitted kernel", own), ("noise level", head["noise_level"]))
    ]
    return figure(Figure(title=title, x="direction", y="singular_value", series="series"), points)
