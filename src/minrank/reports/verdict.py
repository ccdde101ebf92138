"""From the runs of one problem to its smallest solving rank."""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minrank.config.catalog import Settings
from minrank.errors import counted
from minrank.results.run import Run

_LEAST_EXPLAINED = 0.05
_LEVEL = 0.05
_KIND = re.compile(r"(?:^|(?<=\.) )((?:Trained|Proved|Constructed|Predicted|Checkpoint):) ")


@dataclass(frozen=True, kw_only=True)
class RankRow:
    """One rank, over its seeds. The statistics are of the runs with status `ok`."""

    rank: int
    runs: int
    ok: int
    solved: int
    median: float | None
    low: float | None
    high: float | None
    limit: float | None
    """The best value that a proof allows at this rank."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What training showed for one combination of the swept keys other than rank and seed."""

    settings: Settings
    metric: str
    target: float | None
    """What the metric had to reach. If `relative`, this is the best run's plus the tolerance."""
    relative: bool
    ranks: list[RankRow]
    smallest_solving_rank: int | None
    largest_failing_rank: int | None
    """The largest rank under the solving one that trained and fell short. It is no lower bound."""
    untested_ranks: list[int]
    """The ranks between those two."""
    proven_lower_bound: int | None
    constructed_rank: int | None
    bound_name: str | None
    """What the task knows of this class of models with no training."""
    checkpoint: str | None
    """The best run at the solving rank, from the sweep's folder."""
    sentence: str
    maximize: bool = False
    predicted_rank: int | None = None
    settled: bool = True
    """False for a search that stopped before its end."""

    def meets(self, value: float | None) -> bool:
        if value is None or self.target is None:
            return False
        return value >= self.target if self.maximize else value <= self.target

    def is_met_by(self, run: Run) -> bool:
        return run.status == "ok" and self.meets(run.metrics.get(self.metric))


def judge(runs: Sequence[Run], settings: Settings) -> Verdict:
    """A rank solves the task if any seed does. Failed and diverged runs are evidence of nothing."""
    criterion = next((run.criterion for run in runs if run.criterion), None) or {
        "metric": "loss",
        "target": None,
        "maximize": False,
    }
    metric, sign = criterion["metric"], -1 if criterion["maximize"] else 1
    values: dict[int, list[float]] = {rank: [] for rank in sorted({run.rank for run in runs})}
    for run in runs:
        if run.status == "ok" and (value := run.metrics.get(metric)) is not None:
            values[run.rank].append(value)
    best = {rank: sign * min(sign * v for v in found) for rank, found in values.items() if found}
    relative, target = criterion["target"] is None, criterion["target"]
    refusal = _no_verdict(best, criterion)
    if relative and not refusal:
        slack = criterion["tolerance"] * (criterion["baseline"] if _by_variance(criterion) else 1.0)
        target = sign * (min(sign * value for value in best.values()) + slack)
    bounds = {run.rank: run.bound for run in runs if run.bound}
    known = next(iter(bounds.values()), {})
    rows = [
        RankRow(
            rank=rank,
            runs=sum(run.rank == rank for run in runs),
            ok=len(found),
            solved=sum(target is not None and sign * value <= sign * target for value in found),
            median=statistics.median(found) if found else None,
            low=min(found, default=None),
            high=max(found, default=None),
            limit=bounds.get(rank, {}).get("limit"),
        )
        for rank, found in values.items()
    ]
    solving = next((row for row in rows if row.solved), None)
    below = [rank for rank in best if solving is None or rank < solving.rank]
    failing = None if refusal else max(below, default=None)
    untested = (
        list(range(max((failing or 0) + 1, known.get("lower_bound") or 1), solving.rank))
        if solving
        else []
    )
    if refusal:
        sentence = refusal
    elif solving is None:
        sentence = _unsolved(best, metric, target)
    else:
        sentence = _solved(solving, failing, untested, rows, best, criterion)
    if all(run.settings.get("trainer.max_steps") == 0 for run in runs):
        sentence = sentence.replace("smallest trained rank", "smallest rank, with no training,")
    return Verdict(
        settings=settings,
        metric=metric,
        target=target,
        relative=relative,
        ranks=rows,
        smallest_solving_rank=solving.rank if solving else None,
        largest_failing_rank=failing,
        untested_ranks=untested,
        proven_lower_bound=known.get("lower_bound"),
        constructed_rank=known.get("constructed_rank"),
        bound_name=known.get("name"),
        maximize=criterion["maximize"],
        checkpoint=next(
            (
                f"runs/{run.run_id}/{run.checkpoint.name}"
                for run in runs
                if solving
                and (run.rank, run.metrics.get(metric)) == (solving.rank, best[solving.rank])
            ),
            None,
        ),
        sentence=" ".join(
            [sentence, *known_ranks(known.get("lower_bound"), known.get("constructed_rank"))]
        ),
    )


def known_ranks(lower: int | None, constructed: int | None) -> list[str]:
    """Return a sentence for each thing that is known with no training."""
    proved = [f"Proved: no rank under {lower} can solve it."] * ((lower or 0) > 1)
    return proved + [f"Constructed: rank {constructed} does solve it."] * bool(constructed)


def statements(sentence: str) -> list[tuple[str, str]]:
    """Split a verdict by the kind of each statement, where it names one.

    >>> statements("Rank 2 solves it. Predicted: rank 3.")
    [('', 'Rank 2 solves it.'), ('Predicted:', 'rank 3.')]
    """
    parts = ["", *_KIND.split(sentence)]
    return [(kind, text) for kind, text in zip(parts[::2], parts[1::2], strict=True) if text]


def metric_name(metric: str) -> str:
    return "held-out loss" if metric == "loss" else metric.replace("_", " ")


def _by_variance(criterion: dict[str, Any]) -> bool:
    return bool(criterion["baseline"]) and not criterion["absolute"]


def _whole(criterion: dict[str, Any]) -> str:
    return "Y's variance" if _by_variance(criterion) else "a constant guess's loss"


def _explained(best: dict[int, float], criterion: dict[str, Any]) -> float | None:
    if criterion["maximize"] or not criterion["baseline"]:
        return None
    return float(1 - min(best.values()) / criterion["baseline"])


def _no_verdict(best: dict[int, float], criterion: dict[str, Any]) -> str | None:
    if not best:
        return "There is no verdict, because every run failed or diverged."
    if criterion["target"] is not None:
        return None
    if len(best) == 1:
        return (
            f"There is no verdict: the task has no target, and rank {min(best)} has no other rank "
            "to be compared with (sweep the rank, or set task.target_loss)."
        )
    if (explained := _explained(best, criterion)) is not None and explained < _LEAST_EXPLAINED:
        return (
            f"There is no verdict: the best run explains only {max(explained, 0):.0%} of "
            f"{_whole(criterion)}, so this model found next to nothing in the data at any rank tried."
        )
    return None


def _unsolved(best: dict[int, float], metric: str, target: float) -> str:
    ranks = sorted(best)
    closest = min(ranks, key=lambda rank: abs(best[rank] - target))
    sentence = (
        f"No rank tried solves the task: the best {metric_name(metric)} is {best[closest]:.3g}, "
        f"at rank {closest}, against a target of {target:.3g}"
    )
    gaps = [abs(best[rank] - target) for rank in ranks]
    if len(ranks) > 1 and gaps[-1] > (1 - _LEVEL) * min(gaps[:-1]):
        return f"{sentence}; more rank has stopped helping, so look to the steps, data or model."
    return f"{sentence}; ranks above {ranks[-1]} are untested."


def _solved(
    solving: RankRow,
    failing: int | None,
    untested: list[int],
    rows: list[RankRow],
    best: dict[int, float],
    criterion: dict[str, Any],
) -> str:
    seeds = f"{solving.solved} of {counted(solving.runs, 'seed')}"
    if criterion["target"] is None:
        explained = _explained(best, criterion)
        unit = " of Y's variance" * _by_variance(criterion)
        clauses = [
            f"With no target the verdict is relative: rank {solving.rank} is the smallest trained "
            f"rank whose loss is within {criterion['tolerance']:g}{unit} of the best ({seeds})"
        ]
    else:
        explained = None
        clauses = [
            f"Rank {solving.rank} is the smallest trained rank that solves the task ({seeds})"
        ]
    if failing:
        clauses.append(f"rank {failing} fell short")
    if untested:
        span = (
            f"rank {untested[0]} is"
            if len(untested) == 1
            else f"ranks {untested[0]} to {untested[-1]} are"
        )
        broken = [str(row.rank) for row in rows if not row.ok and row.rank in untested]
        why = f" (every run at rank {', '.join(broken)} failed or diverged)" if broken else ""
        clauses.append(f"{span} untested{why}")
    if criterion["target"] is None and solving.rank == max(best):
        clauses.append("it is the largest rank tried, so a larger one may do better")
    if explained is not None:
        doubt = ", so the model may not suit the data" if explained < 0.5 else ""
        clauses.append(f"the best run explains {explained:.1%} of {_whole(criterion)}{doubt}")
    return "; ".join(clauses) + "."
