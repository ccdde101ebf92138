"""Which runs of a folder are judged together."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from minrank.config.catalog import Settings
from minrank.config.run_settings import identifying
from minrank.store.files import DamagedFile
from minrank.store.out import HOW_TO_REPAIR, OutFolder, baselines_folder, read_fits, read_times
from minrank.store.run import Run, Scores
from minrank.verdicts.comparison import Comparison, Frontier, frontiers, tuned
from minrank.verdicts.evidence import Evidence
from minrank.verdicts.judge import judge
from minrank.verdicts.labels import Labels
from minrank.verdicts.verdict import Verdict

Judged = list[tuple[Verdict, Evidence]]


@dataclass
class StoredBaselines:
    """Reads what `out/baselines` holds for each verdict that asks, and notes any damage."""

    out: OutFolder
    damaged: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._folder = baselines_folder(self.out)
        contents = self._folder.read()
        self.damaged += contents.damaged
        self._controls = {_but_for_attention(run.settings): run for run in contents.runs}
        self._times = read_times(self.out)

    def add_to(self, evidence: Evidence) -> Evidence:
        evidence = replace(evidence, seconds=self._times)
        if not evidence.is_relative or not evidence.by_size:
            return evidence
        largest, fits = evidence.by_size[max(evidence.by_size)], None
        try:
            fits = read_fits(self.out, largest[0].settings)
        except DamagedFile as error:
            self.damaged.append(f"{error} {HOW_TO_REPAIR}")
        controls = list(evidence.controls) or self._controls_of(largest)
        scores = dict(evidence.scores) | self._scores([r for r in controls if self._holds(r)])
        return replace(evidence, fits=fits or {}, controls=controls, scores=scores)

    def _controls_of(self, runs: Sequence[Run]) -> list[Run]:
        found = (self._controls.get(_but_for_attention(run.settings)) for run in runs)
        return [control for control in found if control]

    def _holds(self, run: Run) -> bool:
        return run.folder.is_relative_to(self._folder.path)

    def _scores(self, runs: Sequence[Run]) -> dict[str, Scores]:
        scores = {}
        for run in runs:
            with suppress(DamagedFile):  # It is among the damage already.
                scores[run.run_id] = self._folder.run(run.run_id).read_scores()
        return scores


def _but_for_attention(settings: Settings) -> str:
    return json.dumps(identifying(settings | {"model.attention": None}), sort_keys=True)


@dataclass(frozen=True)
class Judging:
    """A verdict for each combination of the swept keys, other than rank, seed and a tuned key."""

    comparison: Comparison = field(default_factory=Comparison)
    baselines: StoredBaselines | None = None

    def with_baselines(self, evidence: Evidence) -> Evidence:
        return self.baselines.add_to(evidence) if self.baselines else evidence

    @property
    def effort(self) -> Sequence[str]:
        """The keys that, like the seed, vary within one verdict."""
        return ["trainer.start_from", *filter(None, [self.comparison.tune])]

    def verdicts(self, runs: Sequence[Run], scores: Mapping[str, Scores], labels: Labels) -> Judged:
        groups = defaultdict(list)
        for run in runs:
            groups[json.dumps(labels.group(run.settings))].append(run)
        judged = []
        for group, members in groups.items():
            skipped = {*self.comparison.skipped.get(members[0].settings["model"], [])}
            rejected = sorted(skipped - {run.rank for run in members})
            evidence, said = Evidence(members, scores, effort=self.effort, rejected=rejected), []
            if self.comparison.tune and evidence.by_size:
                evidence, choice = tuned(evidence, self.comparison.tune)
                said.append(choice)
            evidence = self.with_baselines(evidence)
            judged.append((judge(evidence, json.loads(group)).adding(*said), evidence))
        return judged

    def frontiers(self, judged: Judged) -> list[Frontier]:
        if self.comparison.against is None:
            return []
        pairs = [(verdict.settings, evidence) for verdict, evidence in judged]
        return frontiers(pairs, self.comparison.against, self.with_baselines)
