"""A sweep as read from its folder: the one record behind the table, the page and W&B."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from minrank.config.catalog import Settings
from minrank.config.run_settings import without_implied
from minrank.errors import MinrankError, counted
from minrank.launch.queue import JobReport, describe_jobs
from minrank.render.next_step import NextStep
from minrank.render.tables import aligned, frontier_table, rank_table
from minrank.store.files import DamagedFile
from minrank.store.out import OutFolder, StoredRuns, Superseded
from minrank.store.run import Run, RunSoFar, Scores
from minrank.store.sharing import without_folders
from minrank.sweeps.judging import Judging
from minrank.verdicts.comparison import Frontier
from minrank.verdicts.labels import Labels, describe, in_common, sort_key
from minrank.verdicts.verdict import Verdict

_MOST_LISTED = 10


@dataclass(frozen=True, kw_only=True)
class Pending:
    run_id: str
    name: str
    cause: str


@dataclass(frozen=True, kw_only=True, repr=False)
class Sweep:
    """Everything in one `out` folder. Print it for the tables and the verdicts."""

    out: Path
    runs: list[Run]
    verdicts: list[Verdict]
    pending: list[Pending]
    damaged: list[str]
    """A message for each stored file that could not be read."""
    frontiers: list[Frontier] = field(default_factory=list)
    """With `against`, the comparison of all models on each task."""
    next_step: NextStep | None = None
    """What moves it on, if it is stopped or a verdict is open. Print it for the command."""
    _labels: Labels
    _superseded: list[Superseded] = field(default_factory=list)
    _judged: list[list[Run]] = field(default_factory=list)
    """The runs behind each verdict."""
    _judging: Judging = field(default_factory=Judging)
    _unfinished: list[RunSoFar] = field(default_factory=list)
    _jobs: dict[str, JobReport] = field(default_factory=dict)
    """The runs that are pending, and the SLURM jobs of those that have one."""

    @property
    def complete(self) -> bool:
        return not self.pending and not self.damaged and all(v.settled for v in self.verdicts)

    @property
    def smallest_solving_rank(self) -> int | None:
        """The answer of a sweep over rank and seed alone."""
        return self._only_verdict().smallest_solving_rank if self.verdicts else None

    @property
    def plausible_ranks(self) -> list[int | None] | None:
        """The smallest rank not shown to be too small, and the smallest shown to be enough."""
        return self._only_verdict().plausible_ranks if self.verdicts else None

    def _only_verdict(self) -> Verdict:
        if len(self.verdicts) > 1:
            raise MinrankError(f"This sweep has {len(self.verdicts)} verdicts. Read `verdicts`.")
        return self.verdicts[0]

    @property
    def superseded(self) -> "Sweep":
        """The finished runs that were made before a change of code, as a sweep of their own."""
        runs = [old.run.result for old in self._superseded if old.run.result]
        return assemble(OutFolder(self.out), StoredRuns(runs), self._judging)

    def only(self, run_ids: Collection[str]) -> "Sweep":
        """Return the sweep that these finished runs would make on their own."""
        chosen = set(run_ids)
        runs = [run for run in self.runs if run.run_id in chosen]
        return assemble(OutFolder(self.out), StoredRuns(runs), self._judging)

    def _all_runs(self) -> list[RunSoFar]:
        return [*map(RunSoFar.of, self.runs), *self._unfinished]

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of results.csv, ready for `pandas.DataFrame`."""
        varying = [key for key in self._labels.varying if key != "seq_len"]
        return [
            {
                "run_id": run.run_id,
                **{key: run.settings.get(key) for key in ("model", "task", "rank")},
                "seq_len": run.settings.get("seq_len") or (run.signature or {}).get("seq_len"),
                "bits": run.settings.get("bits"),
                "seed": run.seed,
                **{key: getattr(run, key) for key in ("status", "solved", "steps", "loss")},
                "best_step": run.best_step,
                "parameters": run.parameters,
                "state_size": run.state_size,
                **self._labels.of(run.settings, varying),
                **run.metrics,
                **_proved(run),
                "cause": run.cause and without_folders(run.cause, run.settings),
            }
            for run in self.runs
        ]

    def __repr__(self) -> str:
        blocks = []
        tables = [(verdict, rank_table(verdict)) for verdict in self.verdicts]
        for verdict, table in tables + [(f.verdict, frontier_table(f)) for f in self.frontiers]:
            title = [describe(verdict.settings)] if verdict.settings else []
            blocks.append("\n".join([*title, aligned(table), *map(str, verdict.lines())]))
        found = problems(self)
        if len(found) > _MOST_LISTED:
            found[_MOST_LISTED:] = [
                f"... and {len(found) - _MOST_LISTED} more, listed in report.html."
            ]
        blocks += ["\n".join(found), str(self.next_step or "")]
        return "\n\n".join(filter(None, blocks)) or "There are no runs."


def assemble(folder: OutFolder, contents: StoredRuns, judging: Judging) -> Sweep:
    asked = [run.settings for run in contents.runs] + [s.flat for s in contents.pending.values()]
    labels = Labels(without_implied(asked), judging.effort)

    def order(settings: Settings) -> tuple[Any, ...]:
        return sort_key(labels.group(settings)), settings["rank"], settings["seed"]

    runs = sorted(contents.runs, key=lambda run: order(run.settings))
    scores: dict[str, Scores] = {}
    for run in runs:
        if (files := folder.run(run.run_id)).scores.exists():
            with suppress(DamagedFile):  # It is among the folder's damage already.
                scores[run.run_id] = files.read_scores()
    judged = judging.verdicts(runs, scores, labels)
    jobs = describe_jobs(folder) if contents.pending else {}
    unfinished = [
        RunSoFar(folder.run(name).path, spec.flat) for name, spec in contents.pending.items()
    ]
    unfinished.sort(key=lambda run: order(run.settings))
    return Sweep(
        out=folder.path,
        runs=runs,
        verdicts=[verdict for verdict, _ in judged],
        frontiers=judging.frontiers(judged),
        pending=[
            Pending(
                run_id=run.run_id,
                name=labels.name(run.settings),
                cause=jobs[run.run_id].text if run.run_id in jobs else "not finished",
            )
            for run in unfinished
        ],
        damaged=contents.damaged,
        _labels=labels,
        _superseded=contents.superseded,
        _judged=[list(evidence.runs) for _, evidence in judged],
        _judging=judging,
        _unfinished=unfinished,
        _jobs={run_id: job for run_id, job in jobs.items() if run_id in contents.pending},
    )


def problems(sweep: Sweep, with_pending: bool = True) -> list[str]:
    """Return a line for each thing that a reader of the verdicts should know about."""
    lines = [
        f"BUG: {sweep._labels.name(run.settings)} ({run.run_id}) beats a proven bound. Either the "
        "model is outside the class that it claims, or the bound is wrong. Please report this."
        for run in sweep.runs
        if run.beats_its_bound
    ]
    pending = sweep.pending if with_pending else []
    if pending:
        total = len(sweep.pending) + len(sweep.runs)
        lines.append(f"The sweep is incomplete: {len(sweep.pending)} of {total} runs are pending.")
    lines += [
        f"{run.status}: {sweep._labels.name(run.settings)} ({run.run_id}): {run.cause}"
        for run in sweep.runs
        if run.status != "ok"
    ]
    if (axis := sweep._judging.comparison.against) and (
        uncounted := [r for r in sweep.runs if r.status == "ok" and getattr(r, axis) is None]
    ):
        models = ",".join(sorted({run.settings["model"] for run in uncounted}))
        lines.append(
            f"against={axis} leaves out {len(uncounted)} runs of model={models}, which record none."
        )
    lines += [f"pending: {run.name} ({run.run_id}): {run.cause}" for run in pending]
    lines += [
        f"Superseded, and left out: {counted(count, 'earlier run')}, because {reason}. "
        "summary.json lists them."
        for reason, count in Counter(old.reason for old in sweep._superseded).items()
    ]
    return lines + sweep.damaged


def _proved(run: Run) -> dict[str, Any]:
    bound = run.bound or {}
    return {
        f"proven_{key}": bound[key]
        for key in ("limit", "lower_bound")
        if bound.get(key) is not None
    }


def shared_settings(sweep: Sweep) -> Settings:
    return in_common([run.settings for run in sweep._all_runs()])
