"""The Entropic Bound's claims about trained models."""

import statistics
from collections.abc import Iterable
from typing import Any

import torch

from minrank.config.build import build_task
from minrank.config.run_settings import RunSettings
from minrank.render.charts import Figure
from minrank.reproduce.claims import (
    Claims,
    Finding,
    Lab,
    Measurements,
    holds_if,
    span,
)
from minrank.tasks.planted import FixedOperator

PAPER = "Yoon, The Entropic Bound for Transformers, arXiv 2607.23050"
_OURS = "minrank's control"
_RISK = "relative_excess_risk"
_SMALL_INIT = 0.01
_SOLVED = "Every run at or above the true rank has a relative excess risk under 1e-3."
_RECOVERED = (
    "With scarce data, every small initialisation ends at a 99% rank of r*, and no large one does."
)

CLAIMS = Claims("entropic_bound", PAPER)


@CLAIMS.add(
    statement="Under the true rank, the surrogate keeps the tail energy as excess risk.",
    criterion="Every run under the true rank is within 2% of the tail floor.",
)
def surrogate_deficiency(lab: Lab) -> Finding:
    rows = [row for row in _rows(lab, "surrogate") if row["rank"] < row["true_rank"]]
    gaps = [100 * (row[_RISK] / row["proven_limit"] - 1) for row in rows]
    floors = [
        {"rank": r["rank"], _RISK: r["proven_limit"], "model": "proved tail floor"} for r in rows
    ]
    return Finding(
        measured=f"{len(rows)} runs under the true rank end {span(gaps)}% above the floor.",
        verdict=holds_if(all(abs(gap) < 2 for gap in gaps)),
        rows=rows + floors,
        figure=_by_rank("The surrogate meets its tail floor"),
    )


@CLAIMS.add(
    statement="From the true rank up, the surrogate reaches the noise floor.", criterion=_SOLVED
)
def surrogate_achievability(lab: Lab) -> Finding:
    return _achievability(lab, "surrogate", "surrogate")


@CLAIMS.add(
    statement="Descent from a small initialisation gives an oversized surrogate the true rank.",
    criterion=_RECOVERED,
)
def surrogate_recovery(lab: Lab) -> Finding:
    return _recovery(lab, "surrogate_scarce")


@CLAIMS.add(
    statement="Recovery comes from a bias toward the least nuclear norm.",
    criterion="Small initialisations end within 5% of the least norm that fits, and large ones over 1.5 times it.",
)
def nuclear_norm(lab: Lab) -> Finding:
    rows = []
    for run in lab.sweep("surrogate_scarce").runs:
        task = build_task(RunSettings.from_flat(run.settings).task)
        assert isinstance(task, FixedOperator)
        x, y = (
            array.double().transpose(0, 1).flatten(1)
            for array in (task.splits[0]["x"], task.splits[0]["y"])
        )
        # Of all A with A X = Y, this one has the least of every unitarily invariant norm.
        least = torch.linalg.matrix_norm(y @ torch.linalg.pinv(x), ord="nuc").item()
        ratio = (run.metrics["nuclear_norm"] or 0) / least
        rows.append(
            {"init_scale": run.settings["model.init_scale"], "nuclear_norm_over_least": ratio}
        )
    small = [row["nuclear_norm_over_least"] for row in rows if row["init_scale"] <= _SMALL_INIT]
    large = [row["nuclear_norm_over_least"] for row in rows if row["init_scale"] > _SMALL_INIT]
    return Finding(
        measured=f"The nuclear norm is {span(small, 4)} times the least that fits the data from a "
        f"small initialisation, and {span(large)} times from a large one.",
        verdict=holds_if(all(abs(ratio - 1) < 0.05 for ratio in small) and min(large) > 1.5),
        rows=rows,
        figure=Figure(
            title="The bias toward least nuclear norm", x="init_scale", y="nuclear_norm_over_least"
        ),
    )


@CLAIMS.add(
    statement="The bound breaks as soon as the mixer depends on the input, and stays broken.",
    criterion="At full rank B0 is solved, and B1 to B3 keep a relative excess over 0.1.",
)
def ladder(lab: Lab) -> Finding:
    rows = _ladder_rows(lab)
    rungs = {
        rung: _risks(r for r in rows if r["rung"] == rung)
        for rung in dict.fromkeys(r["rung"] for r in rows)
    }
    return Finding(
        measured="At full rank: "
        + "; ".join(f"{rung} {span(risks)}" for rung, risks in rungs.items())
        + ".",
        verdict=holds_if(
            all(r["solved"] if r["model"] == "surrogate" else r[_RISK] > 0.1 for r in rows)
        ),
        rows=rows,
        figure=Figure(title="The bound breaks at B1", x="rung", y=_RISK),
    )


@CLAIMS.add(
    source=_OURS,
    statement="B1 to B3 fail because they cannot tell positions apart.",
    criterion="No run is more than three standard errors under the equivariant floor.",
)
def ladder_equivariance(lab: Lab) -> Finding:
    rows = [row for row in _ladder_rows(lab) if row["model"] != "surrogate"]
    margins = [(row[_RISK] - row["proven_limit"]) / row["standard_error"] for row in rows]
    floor = {"rung": "proved floor", _RISK: rows[0]["proven_limit"]}
    return Finding(
        measured=f"The floor is {floor[_RISK]:.3g}; B1 to B3 end {span(margins)} standard errors above it.",
        verdict=holds_if(min(margins) > -3),
        rows=[floor, *rows],
        figure=Figure(title="Blind to order, B1 to B3 have a floor", x="rung", y=_RISK),
    )


@CLAIMS.add(
    source=_OURS,
    statement="Given positions, B1 needs exactly the true rank.",
    criterion="Every B1 run from the true rank up is solved, and none under it.",
)
def ladder_positions(lab: Lab) -> Finding:
    rows = _rows(lab, "ladder_positions")
    linear, true_rank = [row for row in rows if row["model"] == "linear_qk"], rows[0]["true_rank"]
    below, at = (
        _risks(r for r in linear if r["rank"] == rank) for rank in (true_rank - 1, true_rank)
    )
    softmax = min(_risks(row for row in rows if row["model"] == "softmax"))
    return Finding(
        measured=f"B1 with positions has {span(below)} at rank {true_rank - 1} and {span(at)} at "
        f"{true_rank}. B2 with positions reaches only {softmax:.3g}.",
        verdict=holds_if(all(row["solved"] == (row["rank"] >= true_rank) for row in linear)),
        rows=rows,
        figure=_by_rank("Positions restore the bound for B1"),
    )


def _add_student_claims(name: str, model: str) -> None:
    @CLAIMS.add(
        name=f"{name}_deficiency",
        statement=f"Under its teacher's rank, a {name} student keeps an excess risk.",
        criterion="Every run under the true rank keeps a relative excess over 0.1.",
    )
    def deficiency(lab: Lab) -> Finding:
        rows = _rows(lab, "teachers", model)
        risks = _risks(row for row in rows if row["rank"] < row["true_rank"])
        return Finding(
            measured=f"{len(risks)} runs under the true rank keep a relative excess of {span(risks)}.",
            verdict=holds_if(min(risks) > 0.1),
            rows=rows,
            figure=_by_rank("Too small a rank keeps an excess risk"),
        )

    @CLAIMS.add(
        name=f"{name}_achievability",
        statement=f"From its teacher's rank up, a {name} student reaches the noise floor.",
        criterion=_SOLVED,
    )
    def achievability(lab: Lab) -> Finding:
        return _achievability(lab, "teachers", model)

    @CLAIMS.add(
        name=f"{name}_recovery",
        statement=f"Descent from a small initialisation gives an oversized {name} student the true rank.",
        criterion=_RECOVERED,
    )
    def recovery(lab: Lab) -> Finding:
        return _recovery(lab, f"{name}_scarce")


_add_student_claims("linear", "linear_qk")
_add_student_claims("softmax", "softmax")


@CLAIMS.add(
    statement="Softmax leaves less excess risk than linear attention at too small a rank.",
    criterion="The median relative excess is lower for softmax at every rank under the true one.",
)
def softmax_shrinks_excess(lab: Lab) -> Finding:
    rows = [row for row in _rows(lab, "teachers") if row["rank"] < row["true_rank"]]
    ranks = sorted({row["rank"] for row in rows})
    linear, softmax = (
        [
            statistics.median(_risks(r for r in rows if (r["model"], r["rank"]) == (model, rank)))
            for rank in ranks
        ]
        for model in ("linear_qk", "softmax")
    )
    pairs = list(zip(ranks, softmax, linear, strict=True))
    return Finding(
        measured="Softmax against linear: "
        + "; ".join(f"rank {r}, {s:.3g} and {o:.3g}" for r, s, o in pairs)
        + ".",
        verdict=holds_if(all(ours < other for _, ours, other in pairs)),
        rows=rows,
        figure=_by_rank("Softmax shrinks the excess risk"),
    )


@CLAIMS.add(
    statement="On trained softmax students the energy rank is robust, and the numerical rank is not.",
    criterion="On a flat spectrum the energy rank is always within 10% of r*, and the numerical rank is not.",
)
def energy_rank_is_robust(lab: Lab) -> Finding:
    rows: Measurements = [
        {
            "true_rank": r["true_rank"],
            "noise": r["task.noise"],
            "name": name,
            "measured_rank": r[name],
        }
        | {"measure": f"{name}, noise {r['task.noise']}"}
        for r in _rows(lab, "student_spectra")
        for name in ("energy_rank", "numerical_rank")
    ]
    close: dict[str, list[bool]] = {}
    for row in rows:
        close.setdefault(row["measure"], []).append(
            abs(row["measured_rank"] / row["true_rank"] - 1) <= 0.1
        )
    energy, numerical = (
        [all(v) for k, v in close.items() if k.startswith(name)] for name in ("energy", "numerical")
    )
    return Finding(
        measured="Within 10% of the true rank: "
        + "; ".join(f"{k}: {sum(v)} of {len(v)}" for k, v in close.items())
        + ".",
        verdict=holds_if(all(energy) and not all(numerical)),
        rows=rows,
        figure=Figure(
            title="Ranks of trained softmax students",
            x="true_rank",
            y="measured_rank",
            series="measure",
        ),
    )


def _rows(lab: Lab, preset: str, model: str | None = None) -> Measurements:
    sweep = lab.sweep(preset)
    return [
        row
        | {
            "true_rank": run.settings["task.true_rank"],
            "init_scale": run.settings["model.init_scale"],
        }
        for row, run in zip(sweep.rows(), sweep.runs, strict=True)
        if model in (None, row["model"])
    ]


def _risks(rows: Iterable[dict[str, Any]]) -> list[float]:
    return [row[_RISK] for row in rows]


def _by_rank(title: str) -> Figure:
    return Figure(title=title, x="rank", y=_RISK, series="model")


def _achievability(lab: Lab, preset: str, model: str) -> Finding:
    rows = _rows(lab, preset, model)
    enough = [row for row in rows if row["rank"] >= row["true_rank"]]
    return Finding(
        measured=f"{len(enough)} runs from the true rank up reach {span(_risks(enough))}.",
        verdict=holds_if(all(row["solved"] for row in enough)),
        rows=rows,
        figure=_by_rank("The true rank reaches the noise floor"),
    )


def _recovery(lab: Lab, preset: str) -> Finding:
    rows = _rows(lab, preset)
    small = [row["rank_99"] for row in rows if row["init_scale"] <= _SMALL_INIT]
    large = [row["rank_99"] for row in rows if row["init_scale"] > _SMALL_INIT]
    true_rank = rows[0]["true_rank"]
    return Finding(
        measured=f"With true rank {true_rank} and scarce data, the 99% rank ends at {span(small)} "
        f"from a small initialisation ({len(small)} runs) and at {span(large)} from a large one ({len(large)}).",
        verdict=holds_if(set(small) == {true_rank} and min(large) > true_rank),
        rows=rows,
        figure=Figure(
            title="A small initialisation recovers the rank", x="init_scale", y="rank_99"
        ),
    )


def _ladder_rows(lab: Lab) -> Measurements:
    rungs = ("surrogate", "linear_qk", "softmax", "block")
    rows = sorted(_rows(lab, "ladder"), key=lambda row: rungs.index(row["model"]))
    return [row | {"rung": f"B{rungs.index(row['model'])} {row['model']}"} for row in rows]
