"""Published results on the tasks from other papers."""

from functools import partial

from minrank.render.charts import Figure
from minrank.reproduce.claim import Claim, Finding, Lab, holds_if, span

_SCHLAG = (
    "Schlag, Irie and Schmidhuber, Linear Transformers Are Secretly Fast Weight Programmers, 2021"
)
# The best losses in the authors' logs (github.com/ischlag/fast-weight-transformers), by key count.
_PUBLISHED = {
    "elu": {80: 0.108, 160: 0.301, 200: 0.342},
    "dpfp": {80: 0.0002, 160: 0.102, 200: 0.173},
}


def _retrieval(lab: Lab, features: str) -> Finding:
    published = _PUBLISHED[features]
    runs = lab.sweep(f"retrieval_{features}").rows()
    losses = {keys: [r["loss"] for r in runs if r["task.num_keys"] == keys] for keys in published}
    rows = [
        {"keys": run["task.num_keys"], "seed": run["seed"], "series": series, "loss": loss}
        for run in runs
        for series, loss in (
            ("trained", run["loss"]),
            ("published", published[run["task.num_keys"]]),
            ("proved floor", run["proven_limit"]),
        )
    ]
    near = all(abs(loss - published[keys]) <= 0.02 for keys in published for loss in losses[keys])
    return Finding(
        measured="; ".join(f"{k} keys: {span(losses[k])} against {published[k]}" for k in published)
        + ".",
        verdict=holds_if(near),
        rows=rows,
        figure=Figure(
            title=f"Retrieval with {features} features", x="keys", y="loss", series="series"
        ),
    )


def _mqar(lab: Lab) -> Finding:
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


def _neighbour(lab: Lab) -> Finding:
    rows = lab.sweep("neighbour").rows()
    top = max(row["rank"] for row in rows)
    full, below = ([r["loss"] for r in rows if r["rank"] == rank] for rank in (top, top - 1))
    return Finding(
        measured=f"The error is {span(full)} at full rank, and {span(below)} one rank below.",
        verdict=holds_if(max(full) < 0.05 and min(below) >= 5 * max(full)),
        rows=rows,
        figure=Figure(title="Farthest neighbour", x="rank", y="loss"),
    )


CLAIMS = [
    *(
        Claim(
            name=f"retrieval_{features}",
            paper="field",
            source=_SCHLAG,
            statement=f"With {features} features, errors appear once keys outnumber the features.",
            criterion="Every run is within 0.02 of the published loss. One under its floor fails the sweep.",
            measure=partial(_retrieval, features=features),
        )
        for features in _PUBLISHED
    ),
    Claim(
        name="mqar",
        paper="field",
        source="Arora et al., Zoology, 2023",
        statement="Softmax attention solves associative recall where linear attention of its size does not.",
        criterion="Every softmax run has an accuracy of 0.99, and no run with elu features does.",
        measure=_mqar,
    ),
    Claim(
        name="neighbour",
        paper="field",
        source="Amsel, Yehudai and Bruna, arXiv 2407.16153",
        statement="One full-rank head finds the farthest point, and a head of lower rank cannot.",
        criterion="At 16 dimensions, the error is under 0.05 at full rank and five times that one rank below.",
        measure=_neighbour,
    ),
]
