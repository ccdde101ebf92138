"""From the runs of one problem to its verdict, for a sweep and for a search alike."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from minrank.config.catalog import Settings
from minrank.store.run import Run
from minrank.verdicts import remarks
from minrank.verdicts import statements as says
from minrank.verdicts.baselines import (
    accuracies,
    baseline_losses,
    control_runs,
    explained,
    mean_loss,
    no_better_than_chance,
    nothing_learned,
    trails_linear,
    weak_reference,
    without_attention,
)
from minrank.verdicts.evidence import COUNTED_SIZES, Evidence, is_from_scratch
from minrank.verdicts.rules import SizeResults, judge_sizes, reference_runs
from minrank.verdicts.verdict import RankRow, ScratchRuns, SizeState, Verdict


def judge(evidence: Evidence, settings: Settings) -> Verdict:
    """`settings` name the verdict among those of its folder."""
    verdict = _without_training(evidence, settings)
    if refusal := _refusal(evidence):
        verdict = replace(verdict, ranks=_rows(evidence, verdict)).adding(refusal)
    else:
        results = judge_sizes(evidence)
        verdict = _with_answer(verdict, evidence, results)
        verdict = verdict.adding(*_answer(verdict, evidence, results))
        verdict = verdict.adding(*remarks.next_steps(verdict, evidence, results))
    if evidence.is_relative and evidence.by_size:
        verdict = _with_baselines(verdict, evidence)
    return verdict.adding(*remarks.cautions(evidence), *_other_facts(verdict, evidence))


def _without_training(evidence: Evidence, settings: Settings) -> Verdict:
    known, search = next(iter(_bounds(evidence).values()), {}), evidence.search
    return Verdict(
        settings=settings,
        size_key=evidence.size_key,
        metric=evidence.metric,
        maximize=evidence.criterion["maximize"],
        target=evidence.criterion["target"],
        relative=evidence.is_relative,
        proven_lower_bound=known.get("lower_bound"),
        constructed_rank=known.get("constructed_rank"),
        all_inputs_bound=known.get("all_inputs_bound"),
        bound_name=known.get("name"),
        predicted_rank=search.predicted_rank if search else None,
        settled=not (search and search.stopped),
        skipped_ranks=list(evidence.rejected),
    )


def _bounds(evidence: Evidence) -> dict[int, Settings]:
    """The proofs are about the rank."""
    return {r.rank: r.bound for r in evidence.runs if r.bound and evidence.size_key == "rank"}


def _refusal(evidence: Evidence) -> says.Statement | None:
    if not evidence.by_size:
        return says.NoUsableRun()
    if not evidence.is_relative:
        return None
    if len(evidence.by_size) == 1:
        return says.NothingToCompare(size=min(evidence.by_size))
    # The validation set may refuse a verdict too, since a search stops on what that shows.
    weak = weak_reference(evidence, "test") or weak_reference(evidence, "validation")
    return weak or nothing_learned(evidence) or no_better_than_chance(evidence)


def _with_answer(verdict: Verdict, evidence: Evidence, results: SizeResults) -> Verdict:
    enough = results.enough
    low = max((results.too_small or 0) + 1, verdict.proven_lower_bound or 1)
    sizes = evidence.possible_sizes(low, enough or 0)
    low = next(iter(evidence.possible_sizes(low)), low)
    verdict = replace(verdict, target=results.target)
    rows = _rows(evidence, verdict)
    later = [*evidence.runs, *evidence.later_runs]
    from_scratch = {
        row.rank: ScratchRuns(runs=row.runs, solved=row.solved)
        for row in _rows(replace(evidence, runs=list(filter(is_from_scratch, later))), verdict)
    }
    working = (
        size for size, own in from_scratch.items() if enough and size >= enough and own.solved
    )
    return replace(
        verdict,
        ranks=[_with_interval(row, results) for row in rows] if evidence.has_test_set else rows,
        smallest_solving_rank=enough,
        largest_failing_rank=results.too_small,
        plausible_ranks=[min(low, enough or low), enough],
        untested_ranks=[size for size in sizes if size not in evidence.by_size],
        checkpoint=_path(evidence, evidence.best(results.by_size[enough].runs)) if enough else None,
        from_scratch=from_scratch,
        smallest_from_scratch=next(working, None),
    )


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


def _with_interval(row: RankRow, results: SizeResults) -> RankRow:
    if row.rank not in results.by_size:
        return row
    state: SizeState = "enough"
    if row.rank in results.undecided:
        state = "undecided"
    elif row.rank <= (results.too_small or 0):
        state = "short"
    found = results.by_size[row.rank].interval
    lower, upper = (limit if math.isfinite(limit) else None for limit in (found.lower, found.upper))
    return replace(row, state=state, estimate=found.estimate, lower=lower, upper=upper)


def _answer(verdict: Verdict, evidence: Evidence, results: SizeResults) -> Iterator[says.Statement]:
    enough, largest = results.enough, max(results.by_size)
    too_small = _effort(evidence, results.too_small) if results.too_small else None
    if too_small and too_small.size == largest:
        values = {size: own.interval.estimate for size, own in results.by_size.items()}
        best = min(values, key=lambda size: evidence.sign * values[size])
        yield says.Unsolved(
            largest=too_small, best=values[best], best_size=best, target=results.target
        )
        return
    row = verdict.row(enough) if enough and not evidence.has_test_set else None
    failed = [row.rank for row in verdict.ranks if row.rank in verdict.untested_ranks]
    unjudged = [size for size in verdict.untested_ranks if size not in failed]
    scouted = evidence.search.scouted if evidence.search else []
    yield says.Answer(
        enough=enough,
        is_reference=evidence.is_relative and enough == largest,
        solved=(row.solved, row.runs) if row else None,
        is_untrained=all(run.settings.get("trainer.max_steps") == 0 for run in evidence.runs),
        undecided=results.undecided,
        doubt=remarks.doubt(results),
        untried=[size for size in unjudged if size not in scouted],
        scouted=[size for size in unjudged if size in scouted],
        failed=failed,
        too_small=too_small,
    )
    if enough:
        yield _score(evidence, results, enough)
        yield from _saves(evidence, enough, largest)


def _effort(evidence: Evidence, size: int) -> says.Effort:
    own = [run.settings for run in evidence.by_size[size]]
    return says.Effort(
        size=size,
        runs=len(own),
        learning_rates=len({settings["optimizer.lr"] for settings in own}),
        steps=max(settings["trainer.max_steps"] for settings in own),
    )


def _score(evidence: Evidence, results: SizeResults, size: int) -> says.Score:
    interval, reference = results.by_size[size].interval, None
    if runs := results.reference:
        value = evidence.mean(runs, "test")
        reference = says.ReferenceModel(
            size=evidence.size(runs[0]),
            value=value,
            seeds=len(runs),
            tolerance=evidence.criterion["tolerance"],
            of_variance=evidence.by_variance,
            explained=explained(evidence, value),
        )
    score = says.Score(
        size=size,
        best_of=1
        if evidence.is_relative and evidence.has_test_set
        else len(evidence.by_size[size]),
        value=interval.estimate,
        target=results.target,
        reference=reference,
    )
    if not evidence.has_test_set:
        return score
    tested = evidence.sample(results.by_size[size].runs[0], "test")
    limit = interval.upper if evidence.sign > 0 else interval.lower
    return replace(score, limit=limit, sequences=tested.sequences, groups=tested.groups)


def _saves(evidence: Evidence, size: int, largest: int) -> Iterator[says.Saves]:
    counts = {}
    for key in COUNTED_SIZES:
        own, most = (getattr(evidence.by_size[each][0], key) for each in (size, largest))
        if own and most and own < most:
            counts[key] = own, most
    if counts:
        ids = evidence.by_size[size][0].run_id, evidence.by_size[largest][0].run_id
        seconds = evidence.seconds.get(" ".join(ids))
        yield says.Saves(largest_size=largest, counts=counts, run_ids=ids, seconds=seconds)


def _with_baselines(verdict: Verdict, evidence: Evidence) -> Verdict:
    losses, reference_loss = baseline_losses(evidence), mean_loss(reference_runs(evidence))
    known = {name: loss for name, loss in reversed(losses.items()) if loss is not None}
    if known and reference_loss is not None:
        verdict = verdict.adding(says.Baselines(reference=reference_loss, losses=known))
    if right := accuracies(evidence):
        verdict = verdict.adding(says.Accuracies(reference=right.pop("reference"), baselines=right))
    if verdict.smallest_solving_rank and trails_linear(evidence):
        verdict = verdict.adding(says.LinearIsBetter())
    helps = None
    in_vain = says.NothingLearned, says.NoBetterThanChance
    learned = not any(isinstance(said, in_vain) for said in verdict.statements)
    if learned and (control := without_attention(evidence)):
        helps = {"as well": False, "worse": True}.get(control.outcome)
        verdict = verdict.adding(control, *[says.AttentionAddsNothing()] * (helps is False))
    if helps is False:  # Then no rank is worth more seeds or data.
        verdict = verdict.saying(s for s in verdict.statements if type(s) is not says.MoreEvidence)
    best = evidence.best([*evidence.usable_runs, *control_runs(evidence)])
    return replace(
        verdict,
        baselines=losses,
        reference_loss=reference_loss,
        attention_helps=helps,
        checkpoint=verdict.checkpoint or _path(evidence, best),
    )


def _path(evidence: Evidence, run: Run) -> str:
    """Return its checkpoint, from the sweep's folder."""
    own = f"runs/{run.run_id}/{run.checkpoint.name}"
    is_apart = run.folder.parent.parent != evidence.runs[0].folder.parent.parent
    return f"baselines/{own}" if is_apart else own


def _other_facts(verdict: Verdict, evidence: Evidence) -> Iterator[says.Statement]:
    top = verdict.ranks[-1]
    if verdict.proven_lower_bound and verdict.proven_lower_bound > 1:
        yield says.LowerBound(size=verdict.proven_lower_bound)
    elif top.limit is not None and verdict.target is not None and not verdict.meets(top.limit):
        yield says.ProvedLimit(size=top.rank, bound_name=verdict.bound_name, limit=top.limit)
    if verdict.skipped_ranks:
        yield says.Skipped(sizes=verdict.skipped_ranks)
    if verdict.constructed_rank:
        yield says.Constructed(size=verdict.constructed_rank)
    if verdict.predicted_rank:
        yield says.Predicted(size=verdict.predicted_rank)
    if verdict.checkpoint:
        yield says.Checkpoint(path=verdict.checkpoint)
        yield from _on_text(verdict.checkpoint, [*evidence.runs, *evidence.controls])
    if search := evidence.search:
        yield from _from_scratch(verdict, evidence.runs)
        if search.stopped:
            yield says.Unfinished(reason=search.stopped, at_budget=bool(search.spent_budget))
        built = max(evidence.runs, key=evidence.size).built
        tuned = {key: built.get(key) if own is None else own for key, own in search.tuned.items()}
        if tuned:
            yield says.TunedReference(values=tuned)


def _on_text(checkpoint: str, runs: Sequence[Run]) -> Iterator[says.CheckpointOnText]:
    for run in (run for run in runs if run.run_id in checkpoint):
        bits = run.metrics.get("bits_per_byte")
        is_stock = run.settings.get("model._target_") == "minrank.Transformers"
        if run.loss is not None and (bits or is_stock):
            yield says.CheckpointOnText(
                loss=run.loss,
                bits_per_byte=bits,
                stock_folder=f"{checkpoint.rpartition('/')[0]}/hf" if is_stock else None,
            )


def _from_scratch(verdict: Verdict, runs: Sequence[Run]) -> Iterator[says.FromScratch]:
    """A size that was reached by truncating a larger model may not train from scratch."""
    size, counts = verdict.smallest_solving_rank, verdict.from_scratch
    if size is None or (all(map(is_from_scratch, runs)) and not verdict.has_intervals):
        return
    last = verdict.smallest_from_scratch or math.inf
    if shown := {s: (own.solved, own.runs) for s, own in counts.items() if size <= s <= last}:
        (chosen,) = (run for run in runs if run.run_id in str(verdict.checkpoint))
        yield says.FromScratch(
            runs={size: (0, 0)} | shown,
            is_relative=verdict.relative,
            is_fine_tuned=not is_from_scratch(chosen),
        )
