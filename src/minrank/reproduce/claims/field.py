"""Published results on other papers' tasks, and on what tells the recurrent mixers apart.

For the mixers, the sizes, the settings and the criteria are ours.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import mean, median
from typing import Any

from minrank.render.charts import Figure
from minrank.reproduce.claims import (
    Claims,
    Finding,
    Lab,
    holds_if,
    span,
)
from minrank.store.run import Run
from minrank.theory.witness import witness_proof

_SCHLAG = (
    "Schlag, Irie and Schmidhuber, Linear Transformers Are Secretly Fast Weight Programmers, 2021"
)
# The best losses in the authors' logs (github.com/ischlag/fast-weight-transformers), by key count.
_PUBLISHED = {
    "elu": {80: 0.108, 160: 0.301, 200: 0.342},
    "dpfp": {80: 0.0002, 160: 0.102, 200: 0.173},
}

_DELTA_RULES = ("deltanet", "gated_deltanet", "kda")

CLAIMS = Claims("field")


def _add_retrieval_claim(features: str) -> None:
    @CLAIMS.add(
        name=f"retrieval_{features}",
        source=_SCHLAG,
        statement=f"With {features} features, errors appear once keys outnumber the features.",
        criterion="Every run is within 0.02 of the published loss. One under its floor fails the sweep.",
    )
    def retrieval(lab: Lab) -> Finding:
        published = _PUBLISHED[features]
        runs = lab.sweep(f"retrieval_{features}").rows()
        losses = {
            keys: [r["loss"] for r in runs if r["task.num_keys"] == keys] for keys in published
        }
        rows = [
            {"keys": run["task.num_keys"], "seed": run["seed"], "series": series, "loss": loss}
            for run in runs
            for series, loss in (
                ("trained", run["loss"]),
                ("published", published[run["task.num_keys"]]),
                ("proved floor", run["proven_limit"]),
            )
        ]
        near = all(
            abs(loss - published[keys]) <= 0.02 for keys in published for loss in losses[keys]
        )
        return Finding(
            measured="; ".join(
                f"{k} keys: {span(losses[k])} against {published[k]}" for k in published
            )
            + ".",
            verdict=holds_if(near),
            rows=rows,
            figure=Figure(
                title=f"Retrieval with {features} features", x="keys", y="loss", series="series"
            ),
        )


_add_retrieval_claim("elu")
_add_retrieval_claim("dpfp")


@CLAIMS.add(
    source="Arora et al., Zoology, 2023",
    statement="Softmax attention solves associative recall where linear attention of its size does not.",
    criterion="Every softmax run has an accuracy of 0.99, and no run with elu features does.",
)
def mqar(lab: Lab) -> Finding:
    rows = lab.sweep("mqar").rows()
    dense, kernel = (
        [r["accuracy"] for r in rows if r["model"] == m] for m in ("softmax", "kernel")
    )
    return Finding(
        measured=f"At rank {rows[0]['rank']}, softmax has accuracy {span(dense)} and elu features {span(kernel)}.",
        verdict=holds_if(min(dense) >= 0.99 > max(kernel)),
        rows=rows,
        figure=Figure(title="Associative recall", x="model", y="accuracy"),
    )


@CLAIMS.add(
    source="Amsel, Yehudai and Bruna, arXiv 2407.16153",
    statement="One full-rank head finds the farthest point, and a head of lower rank cannot.",
    criterion="At 16 dimensions, the error is under 0.05 at full rank and five times that one rank below.",
)
def neighbour(lab: Lab) -> Finding:
    rows = lab.sweep("neighbour").rows()
    top = max(row["rank"] for row in rows)
    full, below = ([r["loss"] for r in rows if r["rank"] == rank] for rank in (top, top - 1))
    return Finding(
        measured=f"The error is {span(full)} at full rank, and {span(below)} one rank below.",
        verdict=holds_if(max(full) < 0.05 and min(below) >= 5 * max(full)),
        rows=rows,
        figure=Figure(title="Farthest neighbour", x="rank", y="loss"),
    )


@CLAIMS.add(
    source="Grazzi et al., arXiv 2411.12537",
    statement="DeltaNet keeps track of parity past its training length only with negative eigenvalues.",
    criterion=(
        "Trained at length 16, at least 4 seeds of 5 have an accuracy of 0.99 at length 64 "
        "with them, and none without."
    ),
)
def parity(lab: Lab) -> Finding:
    sweep, key = lab.sweep("parity"), "model.negative_eigenvalues"
    by_value = _grouped(sweep.runs, key)
    without, reflecting = by_value[False], by_value[True]
    return Finding(
        measured=f"With negative eigenvalues, {_outcome(reflecting)}. Without, {_outcome(without)}.",
        verdict=holds_if(_solved(reflecting) >= 4 and not _solved(without)),
        rows=[row | {"negative_eigenvalues": str(row[key]).lower()} for row in sweep.rows()],
        figure=Figure(
            title="Parity at length 64", x="negative_eigenvalues", y="accuracy", from_zero=True
        ),
    )


@CLAIMS.add(
    source="Siems et al., DeltaProduct, arXiv 2502.10297",
    statement="One DeltaNet layer needs two writes for each token to keep track of S3.",
    criterion=(
        "Trained at length 16 with negative eigenvalues, some seed of 3 has an accuracy of 0.99 "
        "at length 64 with two writes, and none with one."
    ),
)
def two_writes(lab: Lab) -> Finding:
    sweep = lab.sweep("s3")
    by_writes = _grouped(sweep.runs, "model.writes")
    one, two = by_writes[1], by_writes[2]
    return Finding(
        measured=f"With two writes, {_outcome(two)}. With one, {_outcome(one)}.",
        verdict=holds_if(_solved(two) > 0 and not _solved(one)),
        rows=[row | {"writes": str(row["model.writes"])} for row in sweep.rows()],
        figure=Figure(title="S3 at length 64", x="writes", y="accuracy", from_zero=True),
    )


@CLAIMS.add(
    source="the figure of recall against state size in Zoology's README",
    statement="The delta rule recalls more than additive mixers do with as large a state.",
    criterion=(
        "On MQAR, over three seeds at each mixer's best rate, every delta rule has a higher median "
        "accuracy than every additive mixer. All have the same convolution and state size."
    ),
)
def delta_rule(lab: Lab) -> Finding:
    runs = lab.sweep("delta_rule").runs
    tuned = {name: _at_best_rate(own) for name, own in _grouped(runs, "model").items()}
    medians = {name: median(map(_accuracy, own)) for name, own in tuned.items()}
    additive = [accuracy for name, accuracy in medians.items() if name not in _DELTA_RULES]
    listed = "; ".join(
        f"{name} {medians[name]:.3f} with a state of {own[0].state_size}"
        for name, own in tuned.items()
    )
    return Finding(
        measured=f"Median accuracy: {listed}.",
        verdict=holds_if(min(medians[name] for name in _DELTA_RULES) > max(additive)),
        rows=[
            _row(run, "accuracy") | {"lr": run.settings["optimizer.lr"]}
            for own in tuned.values()
            for run in own
        ],
        figure=Figure(title="Recall at an equal state", x="model", y="accuracy", from_zero=True),
    )


@CLAIMS.add(
    paper="three_token",
    source="this project; the paper leaves it open",
    statement="One head of a recurrent mixer solves the witness under the proved bound.",
    criterion=(
        "With no convolution or feed-forward layer, some run solves the causal witness at a rank "
        "under the bound. Otherwise the result is inconclusive."
    ),
)
def escape_recurrent(lab: Lab) -> Finding:
    runs, lower = lab.sweep("witness_recurrent").runs, witness_proof(24, 3).rank()
    outcomes = []
    for name, own in _grouped(runs, "model").items():
        errors = [error for run in own if (error := run.metrics.get("max_error")) is not None]
        best = f" (best error {min(errors):.2f})" if errors else ""
        outcomes.append(f"{name} solves it in {_solved(own)} of {len(own)} seeds{best}")
    escaped = any(run.solved and run.rank < lower for run in runs)
    return Finding(
        measured=f"At rank {runs[0].rank}, against a bound of {lower}: {'; '.join(outcomes)}.",
        # Runs that fail prove nothing about a mixer.
        verdict="holds" if escaped else "inconclusive",
        rows=[_row(run, "max_error") for run in runs],
        figure=Figure(
            title="The witness, with one recurrent head",
            subtitle="an error under 0.5 solves it",
            x="model",
            y="max_error",
            from_zero=True,
        ),
    )


def _grouped(runs: Iterable[Run], key: str) -> dict[Any, list[Run]]:
    """Group runs by a setting, from its smallest value up."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.settings[key]].append(run)
    return dict(sorted(groups.items()))


def _at_best_rate(runs: Sequence[Run]) -> list[Run]:
    """Choose on the validation data, which no reported accuracy comes from."""
    return max(
        _grouped(runs, "optimizer.lr").values(),
        key=lambda seeds: mean((run.validation or {}).get("accuracy") or 0.0 for run in seeds),
    )


def _accuracy(run: Run) -> float:
    """A run that diverged has nothing right."""
    return run.metrics.get("accuracy") or 0.0


def _solved(runs: Iterable[Run]) -> int:
    return sum(bool(run.solved) for run in runs)


def _outcome(runs: Sequence[Run]) -> str:
    return f"{_solved(runs)} of {len(runs)} seeds solve it (accuracy {span(map(_accuracy, runs))})"


def _row(run: Run, metric: str) -> dict[str, Any]:
    return {
        "model": run.settings["model"],
        "rank": run.rank,
        "state_size": run.state_size,
        "seed": run.seed,
        metric: run.metrics.get(metric),
    }
