"""A folder of runs, as `report`, the dashboard and W&B see it."""

import json
import sys
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from minrank.config.catalog import Settings
from minrank.errors import counted
from minrank.render.page import Page
from minrank.render.results import Exhibits, ListedRun, Listing, Progress, Results, State
from minrank.store.files import DamagedFile, read_json, write_json
from minrank.store.owned import write_derived
from minrank.store.run import Run, RunSoFar, is_faulty
from minrank.sweeps import activity
from minrank.sweeps.files import write_tables
from minrank.sweeps.judging import Judged, Judging, StoredBaselines
from minrank.sweeps.page import SweepPage
from minrank.sweeps.record import Sweep, assemble, shared_settings
from minrank.verdicts.comparison import Comparison
from minrank.verdicts.labels import describe, subject
from minrank.verdicts.statements import Checkpoint
from minrank.verdicts.verdict import Verdict

if TYPE_CHECKING:
    from minrank.tracking.uploads import Uploads

__all__ = ["Judged", "Judging", "StoredBaselines", "Sweep", "SweepResults", "assemble"]

_MOST_CHARTED, _MOST_LISTED = 100, 4


class SweepResults(Results):
    kind = "sweep"
    comparable = True

    @property
    def comparison_file(self) -> Path:
        return self.folder.path / "comparison.json"

    def write_comparison(self, comparison: Comparison) -> None:
        if comparison != Comparison() or self.comparison_file.exists() or self._had_comparison():
            write_json(self.comparison_file, asdict(comparison), sealed=True)

    def _had_comparison(self) -> bool:
        with suppress(DamagedFile):
            return bool(self.summary().get("has_comparison"))
        return False

    def judging(self) -> Judging:
        if not self.comparison_file.exists():
            if self._had_comparison():
                raise DamagedFile(self.comparison_file, "it is missing")
            return Judging()
        try:
            return Judging(TypeAdapter(Comparison).validate_python(read_json(self.comparison_file)))
        except ValueError as error:
            raise DamagedFile(self.comparison_file, "a key is wrong") from error

    def read(self) -> Sweep:
        baselines = StoredBaselines(self.folder)
        judging = replace(self.judging(), baselines=baselines)
        sweep = assemble(self.folder, self.folder.read(), judging)
        return replace(sweep, damaged=sweep.damaged + list(dict.fromkeys(baselines.damaged)))

    def references(self) -> set[str]:
        """Return the runs, finished or not, of the largest size in each comparison of sizes."""
        sweep, groups = self.read(), defaultdict(list)
        for run in sweep._all_runs():
            groups[json.dumps(sweep._labels.group(run.settings))].append(run)
        found = set()
        for runs in groups.values():
            ranks = {run.settings["rank"] for run in runs}
            if len(ranks) > 1 or sweep._judging.comparison.against:
                found |= {run.run_id for run in runs if run.settings["rank"] == max(ranks)}
        return found

    @cached_property
    def sweep(self) -> Sweep:
        """The folder as it was when first asked for."""
        return self.read()

    def collect(self) -> Sweep:
        """Read the runs, and write the tables and the page that follow from them."""
        sweep = self.read()
        self.write_tables(sweep)
        write_derived(self.folder.report, SweepPage(sweep).page(_MOST_CHARTED).standalone())
        return sweep

    def write_tables(self, sweep: Sweep) -> None:
        write_tables(sweep, self.kind, has_comparison=self.comparison_file.exists())

    def rebuild(self) -> tuple[str, bool]:
        self.sweep = self.collect()
        return str(self.sweep), self.sweep.complete and not any(map(is_faulty, self.sweep.runs))

    def listing(self) -> Listing:
        sweep = self.sweep
        verdicts = [_brief(verdict) for verdict in sweep.verdicts]
        if len(verdicts) > _MOST_LISTED:
            verdicts[_MOST_LISTED - 1 :] = [
                f"... and {len(verdicts) - _MOST_LISTED + 1} more verdicts."
            ]
        if sweep.pending:
            verdicts.append(f"It lacks {counted(len(sweep.pending), 'run')}.")
        flawed = sweep.damaged or any(map(is_faulty, sweep.runs))
        return Listing(
            state="has problems" if flawed else "finished" if sweep.complete else "unfinished",
            runs=len(sweep.runs),
            trained_ranks=sorted({v.smallest_solving_rank or 0 for v in sweep.verdicts} - {0}),
            some_unsolved=any(v.smallest_solving_rank is None for v in sweep.verdicts),
            verdicts=verdicts,
        )

    def state(self) -> State:
        return activity.sweep_state(self.sweep, self.folder.is_locked()) or super().state()

    def settings(self) -> Settings:
        return shared_settings(self.sweep)

    def about(self) -> str:
        return subject([run.settings for run in self.sweep._all_runs()])

    def runs(self) -> list[ListedRun]:
        unfinished = activity.unfinished_runs(self.sweep, self.folder.is_locked())
        return self._finished_runs + unfinished + activity.superseded_runs(self.sweep)

    @cached_property
    def _finished_runs(self) -> list[ListedRun]:
        pairs = zip(self.sweep.runs, self.sweep.rows(), strict=True)
        return [ListedRun(run=RunSoFar.of(run), cells=row) for run, row in pairs]

    def progress(self) -> Progress | None:
        return activity.progress(self.sweep)

    def narrowed(self, run_ids: Collection[str]) -> "SweepResults":
        narrow = copy(self)
        narrow._shown = SweepPage(self.sweep, set(run_ids))
        return narrow

    @cached_property
    def _shown(self) -> SweepPage:
        return SweepPage(self.sweep)

    def verdicts(self) -> list[tuple[Verdict, Settings]]:
        # A search's later runs have budgets of their own, and its first run has the user's.
        return [
            (own.verdict, min(own.runs, key=_order_in_search).settings)
            for own in self._shown.sections
        ]

    def make_exhibits(self) -> Exhibits:
        return self._shown.charts(), self._shown.tables

    def lasting_names(self) -> dict[str, str]:
        return self._shown.lasting_names

    def page(self) -> Page:
        return self._shown.page(most_charted=sys.maxsize, is_live=True)

    def changes_unseen(self) -> bool:
        """What is said of a submitted run comes from SLURM."""
        return any(job.state != "ended" for job in self.sweep._jobs.values())

    def uploads(self, mode: str) -> "Uploads":
        from minrank.sweeps.uploads import SweepUploads

        return SweepUploads(self.folder, mode, self.read)


def _order_in_search(run: Run) -> tuple[bool, int]:
    return bool(run.settings.get("trainer.start_from")), -run.rank


def _brief(verdict: Verdict) -> str:
    brief = verdict.saying(s for s in verdict.statements if not isinstance(s, Checkpoint))
    return f"{describe(verdict.settings)}: {brief.sentence}".removeprefix(": ")
