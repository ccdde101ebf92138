"""A search's folder: a sweep's, and search.json with what the runs alone do not tell."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from minrank.config.catalog import Settings
from minrank.config.run_settings import ADDED_KEYS, deciding
from minrank.render.next_step import NextStep, Repeat
from minrank.render.results import State
from minrank.search.keys import SearchKeys
from minrank.store.files import DamagedFile, parsed, read_json, write_json
from minrank.store.out import StoredRuns
from minrank.store.run import Run, Scores
from minrank.store.upgrade import upgrade_search_settings
from minrank.sweeps.advice import Commands, advising, owners, resuming
from minrank.sweeps.judging import Judged, Judging, StoredBaselines
from minrank.sweeps.record import Sweep, assemble
from minrank.sweeps.results import SweepResults
from minrank.verdicts.evidence import EFFORT, Evidence, SearchFacts
from minrank.verdicts.judge import judge
from minrank.verdicts.labels import Labels, sort_key
from minrank.verdicts.verdict import Verdict

RUNNING = "it is running, or was interrupted"
"""What a search stores as `stopped` during a round."""


def question_of(settings: Settings, size_key: str) -> str:
    """Return text that is equal for the runs of one search, and for searches that ask the same."""
    asked = {
        key: value
        for key, value in deciding(settings).items()
        if key not in (size_key, "seed", *EFFORT) and value not in (None, ADDED_KEYS.get(key))
    }
    return json.dumps([size_key, asked], sort_keys=True)


def question_asked(facts: SearchFacts) -> str:
    return question_of(facts.settings or {}, facts.size_key)


@dataclass(frozen=True)
class SearchJudging(Judging):
    """A verdict for each search. It is named by the settings that the user gave."""

    searches: Sequence[SearchFacts] = ()

    @property
    def effort(self) -> Sequence[str]:
        return EFFORT

    def verdicts(self, runs: Sequence[Run], scores: Mapping[str, Scores], labels: Labels) -> Judged:
        searches = [facts for facts in self.searches if facts.settings]
        held = {run.run_id for run in runs}
        # A search whose runs are all superseded has no verdict to be told apart from.
        named = [facts for facts in searches if not facts.all_ids or held & {*facts.all_ids}]
        names = Labels([facts.settings or {} for facts in named or searches], EFFORT)
        claimed = {run_id for facts in searches for run_id in facts.all_ids}
        others = [run for run in runs if run.run_id not in claimed]
        judged = []
        for facts in searches:
            assert facts.settings is not None
            question, own = question_asked(facts), set(facts.all_ids)
            # These ended after search.json was last written.
            late = [run for run in others if question_of(run.settings, facts.size_key) == question]
            members = [run for run in runs if run.run_id in own] + late
            others = [run for run in others if run not in late]
            name = names.group(facts.settings)
            if facts.size_key != "rank" and "rank" in names.swept:
                name = {"rank": facts.settings["rank"]} | name
            if members:
                evidence = self.with_baselines(Evidence.of_search(facts, members, scores))
                judged.append((judge(evidence, name), evidence))
        judged.sort(key=lambda pair: sort_key(pair[0].settings))
        if any(facts.stopped for facts in searches):
            return judged  # The others are from a round that has not ended.
        return judged + super().verdicts(others, scores, labels)


class SearchResults(SweepResults):
    kind = "search"

    @property
    def facts_file(self) -> Path:
        return self.folder.path / "search.json"

    def read_facts(self) -> list[SearchFacts]:
        if not self.facts_file.exists():
            if self.folder.run_ids():  # It is written before the first run.
                raise DamagedFile(self.facts_file, "it is missing")
            return []
        stored = read_json(self.facts_file).get("questions")
        return [
            replace(
                own, settings=upgrade_search_settings(own.settings, own.run_ids, self._settings)
            )
            for own in parsed(list[SearchFacts], self.facts_file, stored)
        ]

    def _settings(self, run_id: str) -> Settings:
        return self.folder.run(run_id).read_settings().flat

    def write_facts(self, searches: Sequence[SearchFacts], earlier: Sequence[SearchFacts]) -> None:
        """Store this command's searches, and those of earlier commands that it does not ask again."""
        kept = {question_asked(facts): facts for facts in earlier if facts.settings}
        for facts in searches:
            question = question_asked(facts)
            kept[question] = _continuing(facts, kept[question]) if question in kept else facts
        write_json(self.facts_file, {"questions": list(map(asdict, kept.values()))}, sealed=True)

    def verdict_of(self, facts: SearchFacts) -> Verdict | None:
        """Judge one of the stored searches as the folder now stands."""
        (stored,) = (
            own for own in self.read_facts() if question_asked(own) == question_asked(facts)
        )
        runs = [
            run for run_id in stored.all_ids if (run := self.folder.run(run_id).read_result_alone())
        ]
        judging = SearchJudging(searches=[stored], baselines=StoredBaselines(self.folder))
        return next(iter(assemble(self.folder, StoredRuns(runs), judging).verdicts), None)

    def step_after(self, sweep: Sweep, commands: Commands) -> NextStep | None:
        stopped = [facts for facts in self.read_facts() if facts.stopped]
        if not stopped:
            return resuming(sweep, commands) or advising(sweep, commands, SearchKeys.max_runs)
        budgets = sorted({own.spent_budget[0] for own in stopped if own.spent_budget})
        most_runs = max(map(_larger_budget, stopped))
        changes = {key: most_runs if key == "find.max_runs" else None for key in budgets}
        run_ids = [[*own.all_ids, *(run.run_id for run in sweep.pending)] for own in stopped]
        askers = [owners(own, commands)[-1] for own in run_ids]
        repeats = [Repeat(own, changes) for own in commands or askers[:1] if own in askers]
        purpose = "To resume it with a larger budget" if budgets else "To resume it"
        if not budgets and (step := resuming(sweep, commands)):
            purpose = step.purpose
        return NextStep(purpose, sweep.out, repeats)

    def state(self) -> State:
        state = super().state()
        if state != "killed" or self.sweep.pending:
            return state
        was_cut_short = any(own.stopped == RUNNING for own in self.read_facts())
        return "killed" if was_cut_short else "stopped"

    def judging(self) -> Judging:
        return SearchJudging(searches=self.read_facts())


def _larger_budget(facts: SearchFacts) -> int:
    key, value = facts.spent_budget or (None, 0)
    allowed = int(value) if key == "find.max_runs" else 0
    return max(SearchKeys.max_runs, 2 * allowed, 2 * (facts.runs_needed or 2 * len(facts.all_ids)))


def _continuing(facts: SearchFacts, before: SearchFacts) -> SearchFacts:
    """Keep the runs of the same search with other `find.*` keys, seeds or budgets.

    They count against a fixed target, where any model will do. A comparison needs equal effort.
    """
    extra = [run_id for run_id in before.all_ids if run_id not in facts.all_ids]
    later = [run_id for run_id in extra if run_id in before.scratch_ids]
    facts = replace(facts, scratch_ids=facts.scratch_ids + later)
    extra = [run_id for run_id in extra if run_id not in later]
    if facts.compares or before.compares:
        return replace(facts, unjudged_ids=facts.unjudged_ids + extra)
    return replace(facts, run_ids=facts.run_ids + extra)
