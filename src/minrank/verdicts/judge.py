"""From the runs of one problem to its smallest solving size."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from minrank.config.catalog import Settings
from minrank.store.run import Run
from minrank.verdicts import statements as says
from minrank.verdicts.baselines import (
    LEAST_EXPLAINED,
    baseline_losses,
    constant_metric,
    control_runs,
    mean_loss,
    outdone,
    without_attention,
)
from minrank.verdicts.calls import Calls, call_sizes, reference_runs
from minrank.verdicts.evidence import Evidence, is_fresh
from minrank.verdicts.intervals import student_margin
from minrank.verdicts.remarks import model_remarks, remarks
from minrank.verdicts.verdict import FreshStarts, RankRow, State, Verdict

_LEVEL = 0.05


def judge(evidence: Evidence, settings: Settings) -> Verdict:
    """With three parts of data, intervals decide. With two, a size solves the task if any seed does."""
    verdict = _blank(evidence, settings)
    if refusal := _no_verdict(evidence):
        said = [refusal, *(model_remarks(evidence) if evidence.by_size else [])]
        verdict = replace(verdict, ranks=_rows(evidence, verdict))
    elif evidence.has_three_parts:
        verdict, said = _by_intervals(evidence, verdict)
    else:
        verdict, said = _by_best_run(evidence, verdict)
    if evidence.is_relative and evidence.by_size:
        verdict, said = _beside_baselines(evidence, verdict, said)
    return verdict.saying([*said, *_known_without_training(verdict)])


def _beside_baselines(
    evidence: Evidence, verdict: Verdict, said: list[says.Statement]
) -> tuple[Verdict, list[says.Statement]]:
    """Where attention adds nothing, that comes first."""
    losses, reference_loss = baseline_losses(evidence), mean_loss(reference_runs(evidence))
    known = {name: loss for name, loss in reversed(losses.items()) if loss is not None}
    if known and reference_loss is not None:
        said = [*said, says.Baselines(reference=reference_loss, losses=known)]
    control = None if isinstance(said[0], says.NothingLearned) else without_attention(evidence)
    helps = {"as well": False, "worse": True}.get(control.outcome) if control else None
    if control:
        said = [control, *said] if helps is False else [*said, control]
    sound = [run for runs in evidence.by_size.values() for run in runs]
    verdict = replace(
        verdict,
        baselines=losses,
        reference_loss=reference_loss,
        attention_helps=helps,
        checkpoint=verdict.checkpoint
        or _path(evidence, evidence.best(sound + control_runs(evidence))),
    )
    return verdict, said


def _path(evidence: Evidence, run: Run) -> str:
    """Return its checkpoint, from the sweep's folder."""
    own = f"runs/{run.run_id}/{run.checkpoint.name}"
    is_apart = run.folder.parent.parent != evidence.runs[0].folder.parent.parent
    return f"baselines/{own}" if is_apart else own


def _known_without_training(verdict: Verdict) -> list[says.Statement]:
    known: list[says.Statement] = []
    if verdict.proven_lower_bound and verdict.proven_lower_bound > 1:
        known.append(says.LowerBound(size=verdict.proven_lower_bound))
    if verdict.constructed_rank:
        known.append(says.Constructed(size=verdict.constructed_rank))
    return known


def _explained(evidence: Evidence, loss: float) -> says.Explained | None:
    constant = constant_metric(evidence, "third")
    if evidence.criterion["maximize"] or not constant or constant < 0:
        return None
    return says.Explained(share=1 - loss / constant, of_variance=evidence.by_variance)


def _blank(evidence: Evidence, settings: Settings) -> Verdict:
    """Return a verdict with all that does not follow from training."""
    known = next(iter(_bounds(evidence).values()), {})
    return Verdict(
        settings=settings,
        size_key=evidence.size_key,
        metric=evidence.metric,
        maximize=evidence.criterion["maximize"],
        target=evidence.criterion["target"],
        relative=evidence.is_relative,
        ranks=[],
        smallest_solving_rank=None,
        largest_failing_rank=None,
        untested_ranks=[],
        proven_lower_bound=known.get("lower_bound"),
        constructed_rank=known.get("constructed_rank"),
        all_inputs_bound=known.get("all_inputs_bound"),
        bound_name=known.get("name"),
        checkpoint=None,
    )


def _bounds(evidence: Evidence) -> dict[int, Settings]:
    """The proofs are about the rank."""
    return {r.rank: r.bound for r in evidence.runs if r.bound and evidence.size_key == "rank"}


def _by_best_run(evidence: Evidence, verdict: Verdict) -> tuple[Verdict, list[says.Statement]]:
    best = _best_values(evidence)
    least = min(best.values(), key=lambda value: evidence.sign * value)
    if verdict.relative:
        verdict = replace(verdict, target=least + evidence.sign * evidence.slack)
    solving = next((size for size, value in best.items() if verdict.meets(value)), None)
    failing = max((size for size in best if solving is None or size < solving), default=None)
    verdict = _answered(evidence, verdict, evidence.by_size.get(solving or 0, []), failing)
    if solving is None:
        return verdict, [_unsolved(best, verdict)]
    relative = None
    if verdict.relative:
        relative = _relative(evidence, solving, least)
    row = verdict.row(solving)
    solved = says.Solved(
        size=solving,
        solved=row.solved,
        runs=row.runs,
        short_size=failing,
        untested=verdict.untested_ranks,
        broken=[row.rank for row in verdict.ranks if row.rank in verdict.untested_ranks],
        any_steps=any(run.settings.get("trainer.max_steps") != 0 for run in evidence.runs),
        relative=relative,
    )
    return verdict, [solved]


def _by_intervals(evidence: Evidence, verdict: Verdict) -> tuple[Verdict, list[says.Statement]]:
    calls = call_sizes(evidence)
    winners = calls.by_size[calls.enough].runs if calls.enough else []
    verdict = _answered(evidence, replace(verdict, target=calls.target), winners, calls.short)
    verdict = replace(verdict, ranks=[_with_interval(row, calls) for row in verdict.ranks])
    largest = max(calls.by_size)
    if calls.short == largest:
        return verdict, [_unsolved(_best_values(evidence), verdict), *model_remarks(evidence)]
    assert verdict.plausible_ranks is not None
    said: list[says.Statement] = [
        says.Plausible(
            low=verdict.plausible_ranks[0] or 1,
            enough=calls.enough,
            short=calls.short,
            undecided=calls.undecided,
        )
    ]
    tested = evidence.sample(calls.by_size[largest].runs[0], "third")
    if verdict.relative:
        assert calls.enough is not None
        reference = calls.by_size[largest]
        relative = _relative(evidence, calls.enough, reference.interval.estimate)
        seeds = len(reference.runs)
        said.append(
            says.Reference(
                size=largest,
                seeds=seeds,
                sequences=tested.sequences,
                groups=tested.groups,
                relative=relative,
            )
        )
    elif calls.enough:
        interval = calls.by_size[calls.enough].interval
        said.append(
            says.Confirmed(
                size=calls.enough,
                value=interval.estimate,
                limit=interval.lower if verdict.maximize else interval.upper,
                target=calls.target,
                sequences=tested.sequences,
                groups=tested.groups,
            )
        )
    return verdict, said + remarks(evidence, calls)


def _answered(
    evidence: Evidence, verdict: Verdict, winners: Sequence[Run], failing: int | None
) -> Verdict:
    """Fill in the answer. `winners` are the runs that stand for the smallest solving size."""
    winner = evidence.best(winners) if winners else None
    solving = evidence.size(winner) if winner else None
    low = max((failing or 0) + 1, verdict.proven_lower_bound or 1)
    if evidence.size_key not in evidence.runs[0].settings:
        # A count such as the parameters takes only the values that were built.
        low = next((size for size in evidence.by_size if size >= low), low)
        untested = []
    else:
        untested = [size for size in range(low, solving or 0) if size not in evidence.by_size]
    answered = replace(
        verdict,
        ranks=_rows(evidence, verdict),
        smallest_solving_rank=solving,
        largest_failing_rank=failing,
        plausible_ranks=[min(low, solving or low), solving],
        untested_ranks=untested,
        checkpoint=_path(evidence, winner) if winner else None,
    )
    return counting_from_scratch(answered, evidence)


def counting_from_scratch(verdict: Verdict, evidence: Evidence) -> Verdict:
    fresh = replace(evidence, runs=[run for run in evidence.runs if is_fresh(run)])
    starts = {r.rank: FreshStarts(runs=r.runs, solved=r.solved) for r in _rows(fresh, verdict)}
    answer = verdict.smallest_solving_rank
    works = (size for size in starts if answer and size >= answer and starts[size].solved)
    return replace(verdict, from_scratch=starts, smallest_from_scratch=next(works, None))


def _rows(evidence: Evidence, verdict: Verdict) -> list[RankRow]:
    sizes, bounds, rows = [evidence.size(run) for run in evidence.runs], _bounds(evidence), []
    for size in sorted(set(sizes)):
        values = [evidence.value(run) for run in evidence.by_size.get(size, [])]
        rows.append(
            RankRow(
                rank=size,
                runs=sizes.count(size),
                ok=len(values),
                solved=sum(map(verdict.meets, values)),
                median=statistics.median(values) if values else None,
                low=min(values, default=None),
                high=max(values, default=None),
                limit=bounds.get(size, {}).get("limit"),
            )
        )
    return rows


def _with_interval(row: RankRow, calls: Calls) -> RankRow:
    if row.rank not in calls.by_size:
        return row
    state: State = "enough"
    if row.rank in calls.undecided:
        state = "undecided"
    elif row.rank <= (calls.short or 0):
        state = "short"
    found = calls.by_size[row.rank].interval
    lower, upper = (limit if math.isfinite(limit) else None for limit in (found.lower, found.upper))
    return replace(row, state=state, estimate=found.estimate, lower=lower, upper=upper)


def _best_values(evidence: Evidence) -> dict[int, float]:
    return {size: evidence.value(evidence.best(runs)) for size, runs in evidence.by_size.items()}


def _relative(evidence: Evidence, solving: int, loss: float) -> says.Relative:
    return says.Relative(
        value=loss,
        tolerance=evidence.criterion["tolerance"],
        of_variance=evidence.by_variance,
        is_largest=solving == max(evidence.by_size),
        explained=_explained(evidence, loss),
    )


def _no_verdict(evidence: Evidence) -> says.Statement | None:
    if not evidence.by_size:
        return says.NoSoundRun()
    if not evidence.is_relative:
        return None
    if len(evidence.by_size) == 1:
        return says.NothingToCompare(size=min(evidence.by_size))
    # The validation part may refuse a verdict too, since a search stops on what that shows.
    if baseline := outdone(evidence, "third") or outdone(evidence, "second"):
        return says.Outdone(baseline=baseline, size=max(evidence.by_size))
    best = evidence.best([run for runs in evidence.by_size.values() for run in runs])
    sample = evidence.sample(best, "third")
    explained = _explained(evidence, sample.estimate)
    if explained is None:
        return None
    lead = (constant_metric(evidence, "third") or 0) - sample.estimate
    by_chance = lead <= student_margin(sample)
    if explained.share < LEAST_EXPLAINED or by_chance:
        return says.NothingLearned(
            explained=explained, by_chance=explained.share >= LEAST_EXPLAINED
        )
    return None


def _unsolved(best: dict[int, float], verdict: Verdict) -> says.Unsolved:
    target = verdict.target
    assert target is not None
    closest = min(best, key=lambda size: abs(best[size] - target))
    *smaller, largest = (abs(value - target) for value in best.values())
    return says.Unsolved(
        best=best[closest],
        best_size=closest,
        target=target,
        largest_size=max(best),
        levelled_off=bool(smaller) and largest > (1 - _LEVEL) * min(smaller),
    )
