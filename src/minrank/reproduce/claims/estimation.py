"""The Entropic Bound's claims about the rank from data alone, and its open problem."""

import statistics
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from minrank.launch.plan import plan_task
from minrank.prediction.api import predict
from minrank.render.charts import Figure
from minrank.reproduce.claims import (
    Claims,
    Finding,
    Lab,
    Measurements,
    holds_if,
    span,
)
from minrank.reproduce.claims.capacity import PAPER
from minrank.theory.spectra import RANK_MEASURES

_TRUE_RANKS = (1, 2, 4, 8, 12, 16)
_SEEDS = 3
_EXACT = "The rank test gives the true rank for at least 95% of the teachers."

CLAIMS = Claims("entropic_bound", PAPER)


@CLAIMS.add(
    statement="The rank of linear attention can be read from the data when V is known.",
    criterion=_EXACT,
)
def linear_prediction(lab: Lab) -> Finding:
    return _linear(lab, known=True)


@CLAIMS.add(statement="With enough data, that holds when V is unknown too.", criterion=_EXACT)
def linear_prediction_unknown_v(lab: Lab) -> Finding:
    return _linear(lab, known=False)


@CLAIMS.add(
    statement="On softmax data, the numerical rank of a fitted linear kernel saturates.",
    criterion="Its median is above 16 for every true rank, and varies by less than half.",
)
def numerical_rank_saturates(lab: Lab) -> Finding:
    rows = _estimates(lab, "softmax", "flat")
    found = [_median(rows, "numerical_rank", rank) for rank in _TRUE_RANKS]
    return Finding(
        measured=f"For true ranks {span(_TRUE_RANKS)}, the median numerical rank is {span(found)}.",
        verdict=holds_if(min(found) > max(_TRUE_RANKS) and max(found) < 1.5 * min(found)),
        rows=_long(rows, "true_rank", "numerical_rank"),
        figure=_figure("The numerical rank saturates on softmax"),
    )


@CLAIMS.add(
    statement="On softmax data, the energy rank is too high for small r* and too low for large.",
    criterion="The energy rank or the 99% rank is half a rank too high at 1 and too low at 16.",
)
def energy_rank_is_biased(lab: Lab) -> Finding:
    rows = _estimates(lab, "softmax", "flat")
    low, high = min(_TRUE_RANKS), max(_TRUE_RANKS)
    ends = {
        name: (_median(rows, name, low), _median(rows, name, high))
        for name in ("energy_rank", "rank_99")
    }
    return Finding(
        measured=f"At true ranks {low} and {high}, "
        + " and ".join(f"the median {k} is {a:.3g} and {b:.3g}" for k, (a, b) in ends.items())
        + ".",
        verdict=holds_if(any(a >= low + 0.5 and b <= high - 0.5 for a, b in ends.values())),
        rows=_long(rows, "true_rank", "energy_rank", "rank_99"),
        figure=_figure("Energy measures on softmax"),
    )


@CLAIMS.add(
    statement="For linear teachers, the realised mixer's energy rank saturates.",
    criterion="At true rank 16 it is under 8, and under 1.5 times its value at true rank 8.",
)
def mixer_rank_saturates(lab: Lab) -> Finding:
    rows = _estimates(lab, "linear_qk", "flat")
    half, full = (_median(rows, "mixer_energy_rank", rank) for rank in (8, 16))
    return Finding(
        measured=f"From true rank 8 to 16, the mixer's energy rank goes from {half:.3g} to {full:.3g}.",
        verdict=holds_if(full < 8 and full < 1.5 * half),
        rows=_long(rows, "true_rank", "mixer_energy_rank"),
        figure=_figure("The realised mixer of linear teachers"),
    )


@CLAIMS.add(
    statement="For softmax teachers of large rank, the realised mixer's energy rank helps.",
    criterion="At true rank 16 it is nearer the truth than the fitted kernel's energy rank.",
)
def mixer_rank_helps(lab: Lab) -> Finding:
    rows = _estimates(lab, "softmax", "flat")
    mixer, kernel = (_median(rows, name, 16) for name in ("mixer_energy_rank", "energy_rank"))
    return Finding(
        measured=f"At true rank 16, the mixer's energy rank is {mixer:.3g} and the kernel's {kernel:.3g}.",
        verdict=holds_if(abs(mixer - 16) < abs(kernel - 16)),
        rows=_long(rows, "true_rank", "mixer_energy_rank", "energy_rank"),
        figure=_figure("The realised mixer of softmax teachers"),
    )


@CLAIMS.add(
    source="minrank, on the paper's open problem",
    statement="A least-squares fit and a rank test find the rank of softmax data, with V unknown.",
    criterion=_EXACT,
)
def softmax_prediction(lab: Lab) -> Finding:
    rows, names = _estimates(lab, "softmax", "decay"), ("rank_test", "closed_form", *RANK_MEASURES)
    return _exactness(rows, names, names, "Softmax teachers with decaying spectra")


def _estimates(lab: Lab, mixer: str, spectrum: str, known: bool = False) -> Measurements:
    """Return a row for each teacher, with every estimate of its rank."""
    points = lab.points(
        "estimation",
        f"task.mixer={mixer}",
        f"task.spectrum={spectrum}",
        f"task.values={'identity' if known else 'gaussian'}",
        f"task.true_rank={','.join(map(str, _TRUE_RANKS))}",
        f"task.seed=range({_SEEDS})",
    )
    return [
        _estimate(tuple((k, v) for k, v in p.items() if k.startswith(("task", "seq_len"))))
        for p in points
    ]


@cache
def _estimate(point: tuple[tuple[str, Any], ...]) -> dict[str, Any]:
    task, settings = plan_task(dict(point))
    value = torch.eye(settings["task.dim"]) if settings["task.values"] == "identity" else None
    found = predict((task.splits[0]["x"], task.splits[0]["y"]), value=value)
    teacher = {name: settings[f"task.{name}"] for name in ("true_rank", "seed", "mixer")}
    return (
        teacher
        | dict.fromkeys((*RANK_MEASURES, "mixer_energy_rank"))
        | found.baselines
        | {"rank_test": found.predicted_rank}
    )


def _long(rows: Measurements, *names: str) -> Measurements:
    return [
        {"true_rank": r["true_rank"], "seed": r["seed"], "estimator": name, "estimate": r.get(name)}
        for name in names
        for r in rows
    ]


def _figure(title: str) -> Figure:
    return Figure(title=title, x="true_rank", y="estimate", series="estimator")


def _exactness(
    rows: Measurements, counted: Sequence[str], drawn: Sequence[str], title: str
) -> Finding:
    exact = {name: sum(round(r.get(name) or 0) == r["true_rank"] for r in rows) for name in counted}
    return Finding(
        measured=f"Exact of {len(rows)}: " + ", ".join(f"{k} {v}" for k, v in exact.items()) + ".",
        verdict=holds_if(exact["rank_test"] >= 0.95 * len(rows)),
        rows=_long(rows, *drawn),
        figure=_figure(title),
    )


def _median(rows: Measurements, name: str, true_rank: int) -> float:
    return float(statistics.median(row[name] or 0 for row in rows if row["true_rank"] == true_rank))


def _linear(lab: Lab, known: bool) -> Finding:
    rows = _estimates(lab, "linear_qk", "flat", known)
    title = f"Linear teachers, V {'known' if known else 'unknown'}"
    return _exactness(
        rows, ("rank_test", *RANK_MEASURES), ("true_rank", "rank_test", "energy_rank"), title
    )
