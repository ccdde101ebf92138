"""A sweep as read from its folder: the one record behind the table, the page and W&B."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minrank.config.catalog import Settings
from minrank.errors import MinrankError
from minrank.reports.answer import EFFORT, answer, read_questions
from minrank.reports.cells import aligned
from minrank.reports.labels import Labels, describe, sort_key
from minrank.reports.verdict import Verdict, judge, metric_name, statements
from minrank.results.out import Contents, OutFolder
from minrank.results.run import Run
from minrank.sweeps.queue import describe_jobs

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
    _labels: Labels

    @property
    def complete(self) -> bool:
        return not self.pending and not self.damaged and all(v.settled for v in self.verdicts)

    @property
    def smallest_solving_rank(self) -> int | None:
        """The answer of a sweep over rank and seed alone."""
        if len(self.verdicts) > 1:
            raise MinrankError(f"This sweep has {len(self.verdicts)} verdicts. Read `verdicts`.")
        return self.verdicts[0].smallest_solving_rank if self.verdicts else None

    def only(self, run_ids: Collection[str]) -> "Sweep":
        """Return the sweep that these finished runs would make on their own."""
        chosen = set(run_ids)
        return _assemble(
            OutFolder(self.out), Contents([r for r in self.runs if r.run_id in chosen])
        )

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of results.csv, ready for `pandas.DataFrame`."""
        return [
            {
                "run_id": run.run_id,
                **{key: run.settings.get(key) for key in ("model", "task", "rank")},
                "seq_len": run.settings.get("seq_len") or (run.signature or {}).get("seq_len"),
                "bits": run.settings.get("bits"),
                "seed": run.seed,
                **{key: getattr(run, key) for key in ("status", "solved", "steps", "loss")},
                **self._labels.of(run.settings),
                **run.metrics,
                **_proved(run),
                "cause": run.cause,
            }
            for run in self.runs
        ]

    def __repr__(self) -> str:
        blocks = []
        for verdict in self.verdicts:
            title = [describe(verdict.settings)] if verdict.settings else []
            said = [" ".join(statement).strip() for statement in statements(verdict.sentence)]
            blocks.append("\n".join([*title, aligned(table(verdict)), *said]))
        found = problems(self)
        if len(found) > _MOST_LISTED:
            found[_MOST_LISTED:] = [
                f"... and {len(found) - _MOST_LISTED} more, listed in report.html."
            ]
        return "\n\n".join(blocks + (["\n".join(found)] if found else [])) or "There are no runs."


def read_sweep(folder: OutFolder) -> Sweep:
    return _assemble(folder, folder.read())


def _assemble(folder: OutFolder, contents: Contents) -> Sweep:
    questions = read_questions(folder)
    labels = Labels(
        [run.settings for run in contents.runs] + [s.settings for s in contents.pending],
        () if questions is None else EFFORT,
    )

    def order(settings: Settings) -> tuple[Any, ...]:
        return sort_key(labels.group(settings)), settings["rank"], settings["seed"]

    runs = sorted(contents.runs, key=lambda run: order(run.settings))
    groups = defaultdict(list)
    for run in runs:
        groups[json.dumps(labels.group(run.settings))].append(run)
    jobs = describe_jobs(folder) if contents.pending else {}
    return Sweep(
        out=folder.path,
        runs=runs,
        verdicts=[
            answer(judge(members, json.loads(key)), members, questions or [])
            for key, members in groups.items()
        ],
        pending=[
            Pending(
                run_id=spec.run_id,
                name=labels.name(spec.settings),
                cause=jobs.get(spec.run_id, "not finished"),
            )
            for spec in sorted(contents.pending, key=lambda spec: order(spec.settings))
        ],
        damaged=contents.damaged,
        _labels=labels,
    )


def table(verdict: Verdict) -> list[list[str]]:
    """Return a header and a row for each rank."""
    rows = [
        [
            "rank",
            f"median {metric_name(verdict.metric)}",
            "range",
            "within tolerance" if verdict.relative else "solved",
        ]
    ]
    for row in verdict.ranks:
        lost = f" ({row.runs - row.ok} failed or diverged)" if row.ok < row.runs else ""
        rows.append(
            [
                str(row.rank),
                f"{row.median:.3g}" if row.ok else "-",
                f"{row.low:.3g} to {row.high:.3g}" if row.ok > 1 else "-",
                ("-" if verdict.target is None else f"{row.solved}/{row.runs}") + lost,
            ]
        )
    if any(row.limit is not None for row in verdict.ranks):
        limits = ["-" if row.limit is None else f"{row.limit:.3g}" for row in verdict.ranks]
        for cells, limit in zip(rows, [f"proved {verdict.bound_name}", *limits], strict=True):
            cells.append(limit)
    return rows


def problems(sweep: Sweep) -> list[str]:
    """Return a line for each thing that a reader of the verdicts should know about."""
    lines = [
        f"BUG: {sweep._labels.name(run.settings)} ({run.run_id}) beats a proven bound. Either the "
        "model is outside the class that it claims, or the bound is wrong. Please report this."
        for run in sweep.runs
        if run.beats_its_bound
    ]
    if sweep.pending:
        total = len(sweep.pending) + len(sweep.runs)
        lines.append(f"The sweep is incomplete: {len(sweep.pending)} of {total} runs are pending.")
    lines += [
        f"{run.status}: {sweep._labels.name(run.settings)} ({run.run_id}): {run.cause}"
        for run in sweep.runs
        if run.status != "ok"
    ]
    lines += [f"pending: {run.name} ({run.run_id}): {run.cause}" for run in sweep.pending]
    return lines + sweep.damaged


def _proved(run: Run) -> dict[str, Any]:
    bound = run.bound or {}
    return {
        f"proven_{key}": bound[key]
        for key in ("limit", "lower_bound")
        if bound.get(key) is not None
    }
