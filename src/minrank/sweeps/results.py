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
from typing import Any

from minrank.config.catalog import Settings
from minrank.render.next_step import NextStep
from minrank.render.page import Page
from minrank.render.results import Exhibits, ListedRun, Listing, Progress, Results, State
from minrank.store.files import DamagedFile, csv_text, json_text, read_as, write_json
from minrank.store.owned import write_derived
from minrank.store.provenance import provenance
from minrank.store.run import Run, RunSoFar, is_faulty
from minrank.sweeps.advice import Commands, advising, resuming
from minrank.sweeps.judging import Judging, StoredBaselines
from minrank.sweeps.page import SweepPage
from minrank.sweeps.record import Sweep, assemble, shared_settings
from minrank.verdicts.comparison import Comparison
from minrank.verdicts.labels import describe, subject
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import sentence

COLUMNS = (
    "run_id",
    "model",
    "task",
    "rank",
    "seq_len",
    "bits",
    "seed",
    "status",
    "solved",
    "steps",
    "loss",
)
"""The first columns of results.csv."""

_MOST_CHARTED, _MOST_LISTED = 100, 4


class SweepResults(Results):
    kind = "sweep"
    comparable = True
    uploads = "minrank.sweeps.uploads:SweepUploads"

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
        return Judging(read_as(Comparison, self.comparison_file))

    def read(self) -> Sweep:
        baselines = StoredBaselines(self.folder)
        judging = replace(self.judging(), baselines=baselines)
        sweep = assemble(self.folder, self.folder.read(), judging)
        sweep = replace(sweep, damaged=sweep.damaged + list(dict.fromkeys(baselines.damaged)))
        with suppress(DamagedFile):
            return replace(sweep, next_step=self.step_after(sweep, self.folder.commands()))
        return sweep

    def step_after(self, sweep: Sweep, commands: Commands) -> NextStep | None:
        return resuming(sweep, commands) or advising(sweep, commands)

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
        fresh = type(self)(self.folder)
        self.write_tables(fresh.sweep)
        fresh.write_report()
        return fresh.sweep

    def write_tables(self, sweep: Sweep) -> None:
        summary = {"kind": self.kind, "has_comparison": self.comparison_file.exists()}
        write_derived(self.folder.summary, json_text(summary | _summary(sweep) | provenance()))
        write_derived(self.folder.table, csv_text(sweep.rows(), first=COLUMNS))

    def rebuild(self) -> tuple[str, bool]:
        self.sweep = self.collect()
        said = str(replace(self.sweep, next_step=None))
        return said, self.sweep.complete and not any(map(is_faulty, self.sweep.runs))

    def listing(self) -> Listing:
        sweep = self.sweep
        so_far = "So far: " if sweep.pending else ""
        verdicts = [so_far + _brief(verdict) for verdict in sweep.verdicts]
        if len(verdicts) > _MOST_LISTED:
            verdicts[_MOST_LISTED - 1 :] = [
                f"... and {len(verdicts) - _MOST_LISTED + 1} more verdicts."
            ]
        flawed = sweep.damaged or any(map(is_faulty, sweep.runs))
        return Listing(
            state="has problems" if flawed else "finished" if sweep.complete else "unfinished",
            runs=len(sweep.runs),
            pending_runs=len(sweep.pending),
            trained_ranks=sorted({v.smallest_solving_rank or 0 for v in sweep.verdicts} - {0}),
            some_unsolved=any(map(_is_unsolved, sweep.verdicts)),
            verdicts=verdicts,
        )

    def state(self) -> State:
        is_locked = self.folder.is_locked()
        states = {_run_state(self.sweep, run, is_locked) for run in self.sweep._unfinished}
        if "running" in states or "waiting" in states:
            return "running"
        ranked: tuple[State, ...] = ("queued", "unfinished", "killed")
        return next((state for state in ranked if state in states), None) or super().state()

    def settings(self) -> Settings:
        return shared_settings(self.sweep)

    def about(self) -> str:
        return subject([run.settings for run in self.sweep._all_runs()])

    def runs(self) -> list[ListedRun]:
        sweep, is_locked, listed = self.sweep, self.folder.is_locked(), list(self._finished_runs)
        for run in sweep._unfinished:
            latest, job = _latest(run), sweep._jobs.get(run.run_id)
            cells = {
                "status": _run_state(sweep, run, is_locked),
                "steps": latest.get("step", 0),
                "loss": latest.get("loss"),
                **sweep._labels.of(run.settings, sweep._labels.varying),
            }
            listed.append(_listed(run, cells | {"cause": job and job.text}))
        for old in sweep._superseded:
            result = old.run.result
            cells = {
                "status": "superseded",
                "steps": result and result.steps,
                "loss": result and result.loss,
            }
            listed.append(_listed(old.run, cells | {"cause": old.reason}))
        return listed

    @cached_property
    def _finished_runs(self) -> list[ListedRun]:
        pairs = zip(self.sweep.runs, self.sweep.rows(), strict=True)
        return [ListedRun(run=RunSoFar.of(run), cells=row) for run, row in pairs]

    def progress(self) -> Progress | None:
        sweep = self.sweep
        if not sweep._unfinished:
            return None
        done = [int(_latest(run).get("step", 0)) for run in sweep._unfinished]
        budget = sum(run.settings["trainer.max_steps"] for run in sweep._unfinished)
        as_of = 0.0
        for run in sweep._all_runs():
            with suppress(OSError):
                as_of = max(as_of, run.files.history.stat().st_mtime)
        return Progress(
            runs=len(sweep.runs) + len(sweep.pending),
            finished_runs=len(sweep.runs),
            steps=sum(run.steps for run in sweep.runs) + sum(done),
            steps_left=budget - sum(done),
            as_of=as_of,
        )

    def narrowed(self, run_ids: Collection[str]) -> "SweepResults":
        narrow = copy(self)
        narrow._shown = SweepPage(self.sweep, set(run_ids))
        return narrow

    @cached_property
    def _shown(self) -> SweepPage:
        return SweepPage(self.sweep)

    def verdicts(self) -> list[tuple[Verdict, list[Settings]]]:
        # A search's later runs have budgets of their own, and its first run has the user's.
        return [
            (own.verdict, [run.settings for run in sorted(own.runs, key=_order_in_search)])
            for own in self._shown.sections
        ]

    def make_exhibits(self) -> Exhibits:
        return self._shown.charts(), self._shown.tables

    def lasting_names(self) -> dict[str, str]:
        return self._shown.lasting_names

    def page(self, shared: bool = False) -> Page:
        return self._shown.page(_MOST_CHARTED if shared else sys.maxsize, is_live=not shared)

    def next_step(self) -> NextStep | None:
        return self.sweep.next_step

    def changes_unseen(self) -> bool:
        """What is said of a submitted run comes from SLURM."""
        return any(job.state != "ended" for job in self.sweep._jobs.values())


def _latest(run: RunSoFar) -> dict[str, Any]:
    return next(reversed(run.intact_history()), {})


def _listed(run: RunSoFar, cells: dict[str, Any]) -> ListedRun:
    keys = ("model", "task", "rank", "seq_len", "bits", "seed")
    named = {"run_id": run.run_id} | {key: run.settings.get(key) for key in keys}
    return ListedRun(run=run, cells=named | cells)


def _run_state(sweep: Sweep, run: RunSoFar, is_locked: bool) -> str:
    job = sweep._jobs.get(run.run_id)
    if job and job.state in ("queued", "running"):
        return job.state
    if is_locked:
        return "running" if run.files.history.exists() else "waiting"
    return "unfinished" if job and job.state == "unknown" else "killed"


def _order_in_search(run: Run) -> tuple[bool, int]:
    return bool(run.settings.get("trainer.start_from")), -run.rank


def _is_unsolved(verdict: Verdict) -> bool:
    """Whether it has a target, and no size that is enough."""
    return verdict.plausible_ranks is not None and verdict.smallest_solving_rank is None


def _brief(verdict: Verdict) -> str:
    return f"{describe(verdict.settings)}: {sentence(verdict.lines()[:1])}".removeprefix(": ")


def _summary(sweep: Sweep) -> dict[str, Any]:
    only = sweep.verdicts[0] if len(sweep.verdicts) == 1 else None
    return {
        "complete": sweep.complete,
        "smallest_solving_rank": only and only.smallest_solving_rank,
        "plausible_ranks": only and only.plausible_ranks,
        "from_scratch": only and asdict(only)["from_scratch"],
        "largest_failing_rank": only and only.largest_failing_rank,
        "proven_lower_bound": only and only.proven_lower_bound,
        "constructed_rank": only and only.constructed_rank,
        "predicted_rank": only and only.predicted_rank,
        "checkpoint": only and only.checkpoint and str(sweep.out / only.checkpoint),
        "smallest_from_scratch": only and only.smallest_from_scratch,
        "baselines": only and only.baselines,
        "reference_loss": only and only.reference_loss,
        "attention_helps": only and only.attention_helps,
        "beats_a_proven_bound": [run.run_id for run in sweep.runs if run.beats_its_bound],
        "runs": len(sweep.runs),
        "swept": sweep._labels.swept,
        "verdicts": [_stored(verdict) for verdict in sweep.verdicts],
        "frontiers": [
            {"designs": list(map(asdict, own.designs)), "verdict": _stored(own.verdict)}
            for own in sweep.frontiers
        ],
        "unsuccessful": [
            {"run_id": run.run_id, "status": run.status, "cause": run.cause}
            for run in sweep.runs
            if run.status != "ok"
        ],
        "pending": [asdict(run) for run in sweep.pending],
        "superseded": [
            {
                "run_id": old.run.run_id,
                "reason": old.reason,
                **{key: old.run.settings[key] for key in ("model", "task", "rank", "seed")},
                "loss": old.run.result and old.run.result.loss,
            }
            for old in sweep._superseded
        ],
        "damaged": sweep.damaged,
        "settings": shared_settings(sweep),
    }


def _stored(verdict: Verdict) -> dict[str, Any]:
    statements = [
        {"statement": type(s).__name__, "basis": s.basis} | asdict(s) for s in verdict.statements
    ]
    return asdict(verdict) | {"statements": statements}
