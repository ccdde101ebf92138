"""The Entropic Bound's appendix: what a trained language model's static kernel rank follows."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import mean, median

import numpy as np

from minrank.render.charts import Figure
from minrank.reproduce.claims import (
    Claims,
    ClaimStatus,
    Finding,
    Lab,
    Measurements,
    holds_if,
)
from minrank.store.run import Run
from minrank.theory.attention import LOCAL_REACH, PARTS

_SOURCE = "The Entropic Bound, Appendix B; the model, corpora and thresholds are ours"
_RANK = "mean_energy_rank"
_CLEAR, _STRONG, _MOST = 0.5, 0.8, 0.5
# A model that keeps this fraction of the loss of bare byte frequencies has learned next to nothing.
_UNLEARNED = 0.95

CLAIMS = Claims("entropic_appendix", _SOURCE)


@CLAIMS.add(
    statement="A trained language model's static kernel rank falls as its text gets harder.",
    criterion=(
        f"Over the corpora, Spearman's correlation is at most -{_CLEAR} between complexity "
        "(the nats per byte that bzip2 needs) and the kernel's energy rank (the mean over "
        "heads and seeds). Inconclusive if corpora differ no more than seeds do."
    ),
)
def kernel_rank_against_complexity(lab: Lab) -> Finding:
    runs = _by_corpus(lab)
    complexities = [_final(own[0], "complexity") for own in runs.values()]
    ranks = [[_final(run, _RANK) for run in own] for own in runs.values()]
    means = [mean(own) for own in ranks]
    correlation = spearman(complexities, means)
    noisy = max(means) - min(means) <= median(max(own) - min(own) for own in ranks)
    listed = "; ".join(
        f"{corpus} {c:.2f} and {m:.1f}"
        for corpus, c, m in zip(runs, complexities, means, strict=True)
    )
    return _finding(
        runs,
        f"Spearman {correlation:+.2f} over {len(runs)} corpora. Complexity and rank: {listed}.",
        "inconclusive" if noisy else holds_if(correlation <= -_CLEAR),
        [
            {"corpus": corpus, "seed": run.seed, "kernel_energy_rank": _final(run, _RANK)}
            | {k: _final(run, k) for k in ("complexity", "loss", "mean_rank_99")}
            for corpus, own in runs.items()
            for run in own
        ],
        Figure(
            title="Kernel rank against corpus complexity",
            subtitle="complexity: bzip2's nats per byte; a dot for each seed",
            x="complexity",
            y="kernel_energy_rank",
            series="corpus",
        ),
    )


@CLAIMS.add(
    statement="The static kernel's rank follows the loss, and not the task.",
    criterion=(
        "During training, Spearman's correlation of the kernel's energy rank with the held-out "
        f"loss has one sign and a size of at least {_STRONG} on every corpus (the median over "
        "seeds). Over all checkpoints, it is stronger than the correlation with complexity."
    ),
)
def kernel_rank_follows_loss(lab: Lab) -> Finding:
    runs = _by_corpus(lab)
    rows: Measurements = []
    within = defaultdict(list)
    for corpus, own in runs.items():
        for run in own:
            history = [row for row in run.history()[1:] if _RANK in row]
            within[corpus].append(spearman(*([row[k] for row in history] for k in ("loss", _RANK))))
            rows += [
                {"corpus": corpus, "seed": run.seed, "kernel_energy_rank": row[_RANK]}
                | {key: row[key] for key in ("step", "loss", "complexity")}
                for row in history
            ]
    typical = {corpus: median(found) for corpus, found in within.items()}
    with_loss, with_task = (
        spearman([row[key] for row in rows], [row["kernel_energy_rank"] for row in rows])
        for key in ("loss", "complexity")
    )
    follows = min(typical.values()) >= _STRONG or max(typical.values()) <= -_STRONG
    return _finding(
        runs,
        "Spearman of rank with loss within a run: "
        + ", ".join(f"{corpus} {value:+.2f}" for corpus, value in typical.items())
        + f". Over all checkpoints: {with_loss:+.2f} with loss, {with_task:+.2f} with complexity.",
        holds_if(follows and abs(with_loss) > abs(with_task)),
        rows,
        Figure(
            title="Kernel rank against held-out loss during training",
            subtitle="training runs from right to left",
            x="loss",
            y="kernel_energy_rank",
            series="corpus",
        ),
    )


@CLAIMS.add(
    statement="Sinks, locality and position dominate a trained language model's attention.",
    criterion=(
        f"On every corpus, over {_MOST:.0%} of the attention on held-out text goes to the "
        f"first token, to tokens within {LOCAL_REACH} places, or where other texts put it too."
    ),
)
def attention_is_structural(lab: Lab) -> Finding:
    runs = _by_corpus(lab)
    fractions = {
        corpus: {part: mean(_final(run, f"{part}_share") for run in own) for part in PARTS}
        for corpus, own in runs.items()
    }
    starts = [run.history()[0] for own in runs.values() for run in own]
    untrained = {part: mean(row[f"{part}_share"] for row in starts) for part in PARTS}
    listed = "; ".join(
        f"{name} {1 - own['content']:.0%} ({own['sink']:.0%}, {own['local']:.0%}, "
        f"{own['position']:.0%})"
        for name, own in (fractions | {"before training": untrained}).items()
    )
    return _finding(
        runs,
        f"Structural fraction (sink, local, position): {listed}.",
        holds_if(all(1 - own["content"] > _MOST for own in fractions.values())),
        [
            {"corpus": corpus, "seed": run.seed, "part": p, "fraction": _final(run, f"{p}_share")}
            for corpus, own in runs.items()
            for run in own
            for p in PARTS
        ],
        Figure(
            title="Where attention goes after training", x="corpus", y="fraction", series="part"
        ),
    )


def spearman(a: Sequence[float], b: Sequence[float]) -> float:
    """Return the correlation of the ranks, ties sharing theirs, or 0 if either side is constant.

    >>> round(spearman([1, 2, 30], [9, 5, 4]), 6)
    -1.0
    """
    ranks = [np.sign(np.subtract.outer(values, values)).sum(1) for values in (a, b)]
    return float(np.corrcoef(*ranks)[0, 1]) if all(r.any() for r in ranks) else 0.0


def _by_corpus(lab: Lab) -> dict[str, list[Run]]:
    runs = defaultdict(list)
    for run in sorted(lab.sweep("corpora").runs, key=lambda run: _final(run, "complexity")):
        runs[run.settings["task.corpus"]].append(run)
    return runs


def _final(run: Run, metric: str) -> float:
    return float(run.metrics[metric] or 0)


def _finding(
    runs: dict[str, list[Run]],
    measured: str,
    verdict: ClaimStatus,
    rows: Measurements,
    figure: Figure,
) -> Finding:
    """A claim about trained models cannot be judged on models that did not learn their text."""
    unlearned = [
        corpus
        for corpus, own in runs.items()
        if any(
            run.status != "ok" or _final(run, "loss") > _UNLEARNED * _final(run, "frequency_loss")
            for run in own
        )
    ]
    if unlearned:
        verdict = "inconclusive"
        measured += f" On {', '.join(unlearned)}, a model barely beat the bytes' frequencies."
    return Finding(measured=measured, verdict=verdict, rows=rows, figure=figure)
