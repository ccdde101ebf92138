"""The verdict of a search, which keeps proved, trained, constructed and predicted apart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from minrank.config.catalog import Settings
from minrank.store.run import Run, Scores
from minrank.verdicts import statements as says
from minrank.verdicts.evidence import Evidence, is_fresh
from minrank.verdicts.judge import counting_from_scratch, judge
from minrank.verdicts.verdict import Verdict

EFFORT = ("optimizer.lr", "trainer.max_steps", "trainer.start_from")
"""The keys that a search varies on its way to one verdict."""


@dataclass(frozen=True, kw_only=True)
class SearchFacts:
    """What a verdict needs to know of a search, beyond its runs. The defaults are format 1's."""

    run_ids: list[str]
    """The runs that are judged."""
    ranks: list[int]
    """The sizes that it could try."""
    full_rank: int | None
    predicted_rank: int | None
    stopped: str | None
    """Why it has not come to its end."""
    settings: Settings | None = None
    """The run that it started from."""
    size_key: str = "rank"
    method: Literal["descent", "bracket"] = "bracket"
    compares: bool = False
    """Whether it compares sizes with a reference, seed by seed."""
    control_ids: list[str] = field(default_factory=list)
    """The reference's runs with attention switched off."""
    unjudged_ids: list[str] = field(default_factory=list)
    """Runs that lost in tuning, and those that only an earlier search in this folder asked for."""
    scratch_ids: list[str] = field(default_factory=list)
    """Runs from scratch that were added once the answer was known. They do not change it."""
    tuned: Settings = field(default_factory=dict)
    """The value that tuning chose, for each key that it tried."""

    @property
    def all_ids(self) -> list[str]:
        return self.run_ids + self.control_ids + self.unjudged_ids + self.scratch_ids


def judge_search(
    facts: SearchFacts,
    runs: Sequence[Run],
    scores: Mapping[str, Scores],
    settings: Settings,
    with_baselines: Callable[[Evidence], Evidence],
) -> tuple[Verdict, Evidence]:
    """Judge the runs as a sweep's, and add what the search that made them knows."""
    apart = {*facts.control_ids, *facts.unjudged_ids, *facts.scratch_ids}
    judged = [run for run in runs if run.run_id not in apart]
    controls = [run for run in runs if run.run_id in facts.control_ids]
    evidence = with_baselines(Evidence(judged or runs, scores, facts.size_key, EFFORT, controls))
    verdict = _within(judge(evidence, settings), facts)
    if later := [run for run in runs if run.run_id in facts.scratch_ids]:
        verdict = counting_from_scratch(verdict, replace(evidence, runs=[*judged, *later]))
    trained = [statement for statement in verdict.statements if statement.basis == "trained"]
    said = [restated for own in trained for restated in _answer(own, verdict, evidence, facts)]
    if "model.positions" in facts.tuned:  # Positions were tried, and did not help.
        said = [statement for statement in said if not isinstance(statement, says.OrderBlind)]
    if facts.stopped:
        said.insert(0, says.SearchUnfinished(reason=facts.stopped))
    said += _from_scratch(verdict, evidence)
    if facts.tuned:
        said.append(says.TunedReference(values=facts.tuned))
    top = verdict.ranks[-1]
    if (
        (verdict.proven_lower_bound or 1) <= 1
        and top.limit is not None
        and not verdict.meets(top.limit)
    ):
        said.append(says.ProvedLimit(size=top.rank, bound_name=verdict.bound_name, limit=top.limit))
    said += [statement for statement in verdict.statements if statement.basis != "trained"]
    if verdict.predicted_rank:
        said.append(says.Predicted(size=verdict.predicted_rank))
    if verdict.checkpoint:
        said.append(says.Checkpoint(path=verdict.checkpoint))
    return verdict.saying(said), evidence


def _within(verdict: Verdict, facts: SearchFacts) -> Verdict:
    """Leave out the sizes that the model cannot take."""
    plausible = verdict.plausible_ranks
    if plausible:
        low, high = plausible
        assert low is not None
        low = next((size for size in facts.ranks if size >= low), low)
        plausible = [min(low, high or low), high]
    return replace(
        verdict,
        plausible_ranks=plausible,
        predicted_rank=facts.predicted_rank,
        untested_ranks=sorted(set(verdict.untested_ranks) & set(facts.ranks)),
        settled=not facts.stopped,
    )


def _answer(
    first: says.Statement, verdict: Verdict, evidence: Evidence, facts: SearchFacts
) -> list[says.Statement]:
    """Restate a sweep's answer with the effort that the search spent."""
    short = _fell_short(verdict.largest_failing_rank, evidence)
    match first:
        case says.Plausible():
            assert verdict.plausible_ranks is not None
            return [replace(first, low=verdict.plausible_ranks[0] or 1, effort=short)]
        case says.Solved():
            return [
                says.SearchSolved(
                    size=first.size,
                    solved=first.solved,
                    runs=first.runs,
                    short=short,
                    untested=len(verdict.untested_ranks),
                    relative=first.relative,
                    largest_size=verdict.ranks[-1].rank,
                )
            ]
        case says.Unsolved() if short:
            ending: Literal["stopped", "full", "largest searched"] = "largest searched"
            if facts.stopped:
                ending = "stopped"
            elif facts.full_rank and short.size >= facts.full_rank:
                ending = "full"
            return [says.SearchUnsolved(short=short, ending=ending)]
    return [first]


def _fell_short(size: int | None, evidence: Evidence) -> says.FellShort | None:
    if size is None:
        return None
    own = [run for run in evidence.runs if evidence.size(run) == size]
    return says.FellShort(
        size=size,
        runs=len(own),
        learning_rates=len({run.settings["optimizer.lr"] for run in own}),
        steps=max(run.settings["trainer.max_steps"] for run in own),
    )


def _from_scratch(verdict: Verdict, evidence: Evidence) -> list[says.FromScratch]:
    """A size that a descent reaches may not train from scratch."""
    size = verdict.smallest_solving_rank
    if size is None or (all(map(is_fresh, evidence.runs)) and not evidence.has_three_parts):
        return []
    starts = verdict.from_scratch
    shown = [s for s in starts if size <= s <= (verdict.smallest_from_scratch or max(starts))]
    return (
        [
            says.FromScratch(
                starts={s: (starts[s].solved, starts[s].runs) for s in shown},
                reached_by_cut=not any(
                    is_fresh(run) for run in evidence.runs if run.run_id in str(verdict.checkpoint)
                ),
            )
        ]
        if shown
        else []
    )
