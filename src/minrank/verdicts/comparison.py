"""What a sweep was asked to compare, beyond its ranks: the keys `tune` and `against`."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from minrank.config.catalog import Settings
from minrank.config.run_settings import CODE, TASK_SIZES
from minrank.errors import MinrankError, did_you_mean
from minrank.store.run import Run
from minrank.store.sharing import for_sharing
from minrank.verdicts import statements as says
from minrank.verdicts.evidence import Evidence, HeldOut
from minrank.verdicts.intervals import difference_interval
from minrank.verdicts.judge import judge
from minrank.verdicts.labels import Labels, describe
from minrank.verdicts.rules import frontier
from minrank.verdicts.verdict import Verdict

Axis = Literal["parameters", "state_size"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    tune: str | None = None
    against: Axis | None = None
    skipped: dict[str, list[int]] = field(default_factory=dict)
    """For each model, the ranks that were asked for and that it rejects."""

    def check(self, runs: Sequence[Settings]) -> None:
        if self.tune is None:
            return
        if self.tune in ("rank", "seed") or is_task_key(self.tune):
            raise MinrankError(
                f"tune={self.tune} is not valid: tune a key of the model or of its training, such as optimizer.lr."
            )
        if self.tune not in (swept := Labels(runs).swept):
            raise MinrankError(
                f"tune={self.tune} names a key that is not swept.{did_you_mean(self.tune, swept)} "
                f"Add -m and {self.tune}=A,B,C."
            )


@dataclass(frozen=True, kw_only=True)
class Design:
    """One swept model, over its seeds."""

    settings: Settings
    """Its swept keys, and its rank."""
    size: int
    """Its parameters, or its state size."""
    median: float
    low: float
    high: float
    on_frontier: bool
    """Whether, on the validation set, it beat every smaller design and none of its own size beat it."""


@dataclass(frozen=True, kw_only=True)
class Frontier:
    """Every model that was swept on one task, along one axis."""

    designs: list[Design]
    verdict: Verdict
    """About the designs on the frontier. Each of its ranks is a size on the axis."""


def is_task_key(key: str) -> bool:
    return key.partition(".")[0] in ("task", *TASK_SIZES)


def tuned(evidence: Evidence, key: str) -> tuple[Evidence, says.Tuned]:
    """Keep, at each size, the runs with the value of `key` that did best on the validation set."""
    target = evidence.criterion["target"]

    def badness(runs: list[Run]) -> tuple[bool, int, float]:
        best = evidence.value(evidence.best(runs), "validation")
        solved = target is not None and evidence.sign * (best - target) <= 0
        return not solved, -len(runs), evidence.sign * evidence.mean(runs, "validation")

    values: dict[int, Any] = {
        size: min(replace(evidence, effort=[key]).recipes(runs), key=badness)[0].settings.get(key)
        for size, runs in evidence.by_size.items()
    }
    kept = [
        run
        for run in evidence.runs
        if evidence.size(run) not in values or run.settings.get(key) == values[evidence.size(run)]
    ]
    return replace(evidence, runs=kept), says.Tuned(key=key, values=values)


def frontiers(
    judged: Sequence[tuple[Settings, Evidence]],
    axis: Axis,
    with_baselines: Callable[[Evidence], Evidence] = lambda evidence: evidence,
) -> list[Frontier]:
    """Compare the runs behind a sweep's verdicts. Only models on the same task can be compared."""
    by_task = defaultdict(list)
    for settings, evidence in judged:
        task = json.dumps({key: value for key, value in settings.items() if is_task_key(key)})
        model = {key: value for key, value in settings.items() if not is_task_key(key)}
        for size, runs in evidence.by_size.items():
            if getattr(runs[0], axis) is not None:
                by_task[task].append((model | {evidence.size_key: size}, runs, evidence))
    return [
        _frontier(json.loads(task), models, axis, with_baselines)
        for task, models in by_task.items()
    ]


def _frontier(
    task: Settings,
    models: list[tuple[Settings, list[Run], Evidence]],
    axis: Axis,
    with_baselines: Callable[[Evidence], Evidence],
) -> Frontier:
    everything = Evidence(
        [run for _, runs, _ in models for run in runs],
        {run_id: scores for *_, own in models for run_id, scores in own.scores.items()},
        axis,
    )

    def loss(runs: list[Run]) -> float:
        return everything.sign * statistics.median(
            everything.value(run, "validation") for run in runs
        )

    by_size: dict[int, list[tuple[Settings, list[Run]]]] = defaultdict(list)
    for settings, runs, _ in sorted(models, key=lambda model: loss(model[1])):
        by_size[everything.size(runs[0])].append((settings, runs))
    kept = {s: by_size[s][0] for s in frontier({s: loss(m[0][1]) for s, m in by_size.items()})}
    designs = []
    for settings, runs, _ in models:
        size, values = everything.size(runs[0]), [everything.value(run) for run in runs]
        designs.append(
            Design(
                settings=settings,
                size=size,
                median=statistics.median(values),
                low=min(values),
                high=max(values),
                on_frontier=size in kept and loss(runs) == loss(kept[size][1]),
            )
        )
    # With no target, the largest design on the frontier is the best, and so the reference.
    on_frontier = replace(everything, runs=[run for _, runs in kept.values() for run in runs])
    verdict = judge(with_baselines(on_frontier), task)
    said = [] if len(kept) == 1 and verdict.relative else list(verdict.statements)
    if max(by_size) > max(kept):  # Larger models were trained, and did no better.
        levelled_off = says.LookElsewhere(because="levelled off")
        said = [s for s in said if not isinstance(s, says.TryLarger | says.LookElsewhere)]
        said += [levelled_off] * any(isinstance(s, says.Unsolved) for s in said)
    names = {
        size: " or ".join(describe(d.settings) for d in designs if d.on_frontier and d.size == size)
        for size in kept
    }
    said += [_at_equal_size(everything, *by_size[size][:2]) for size in kept if by_size[size][1:]]
    said.append(says.OnFrontier(designs=names, answer=verdict.smallest_solving_rank))
    if differences := _differences(models):
        said.append(says.BuiltDifferently(values=differences))
    return Frontier(designs=sorted(designs, key=lambda d: d.size), verdict=verdict.saying(said))


def _at_equal_size(
    evidence: Evidence, best: tuple[Settings, list[Run]], other: tuple[Settings, list[Run]]
) -> says.AtEqualSize:
    """Compare the two best models of one size, seed by seed and sequence by sequence."""
    part: HeldOut = "test" if evidence.has_test_set else "validation"
    ours, theirs = ({r.seed: evidence.sample(r, part) for r in runs} for _, runs in (other, best))
    found = difference_interval(ours, theirs).as_metric(evidence.sign)
    # A tie must not be broken by the rounding of a sum.
    difference, lower, upper = (round(x, 12) for x in (found.estimate, found.lower, found.upper))
    is_bounded = math.isfinite(upper - lower)
    return says.AtEqualSize(
        size=evidence.size(best[1][0]),
        best=describe(best[0]),
        other=describe(other[0]),
        difference=difference,
        lower=lower if is_bounded else None,
        upper=upper if is_bounded else None,
    )


def _differences(
    models: list[tuple[Settings, list[Run], Evidence]],
) -> dict[str, dict[str, list[Any]]]:
    """Compare the values that were built, since a null key has a default of its own in each model.

    A key that only one model has is part of what that model is.
    """
    values: dict[str, dict[str, list[Any]]] = defaultdict(dict)
    for settings, (run, *_), evidence in models:
        name = describe({k: v for k, v in settings.items() if k != evidence.size_key})
        for key, value in for_sharing(run.settings | (run.built or {})).items():
            if key.startswith("model.") and key not in (
                *settings,
                "model._target_",
                f"model.{CODE}",
            ):
                own = values[key].setdefault(name, [])
                own += [] if value in own else [value]
    return {
        key: by_model
        for key, by_model in values.items()
        if len(set(map(repr, by_model.values()))) > 1
    }
