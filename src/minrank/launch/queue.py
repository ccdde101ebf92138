"""Which SLURM job has which run, and what became of it. Needs squeue, and never sacct."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from minrank.errors import MinrankError, first_line
from minrank.store.files import DamagedFile, read_as, remove, write_json
from minrank.store.out import OutFolder

GONE = "no longer in the queue"
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", GONE),
}
_AT_WORK = {"RUNNING", "COMPLETING"}


@dataclass
class _Record:
    jobs: dict[str, str] = field(default_factory=dict)
    """The latest job of each run that was ever submitted."""
    clusters: dict[str, str] = field(default_factory=dict)
    """For each run, the clusters that its job may be on, or nothing for this one."""


@dataclass(frozen=True)
class _QueueRow:
    job: str
    state: str
    script: Path

    def is_from(self, folder: OutFolder) -> bool:
        return self.script.parent.resolve() == folder.slurm.resolve()


def _file(folder: OutFolder) -> Path:
    return folder.slurm / "jobs.json"


def _read(folder: OutFolder) -> _Record:
    if not _file(folder).exists():
        return _Record()
    return read_as(_Record, _file(folder))


def record(folder: OutFolder, jobs: Mapping[str, str], clusters: str) -> None:
    known = _read(folder)
    contents = {
        "jobs": known.jobs | dict(jobs),
        "clusters": known.clusters | dict.fromkeys(jobs, clusters),
    }
    write_json(_file(folder), contents, sealed=True)


def repair_record(folder: OutFolder, clusters: str = "") -> None:
    """If the record of jobs is damaged or lost, start a new one, unless this folder has a live job."""
    with suppress(DamagedFile):
        if _read(folder).jobs or not folder.slurm.exists():
            return
    for listed in _listing(clusters) if shutil.which("squeue") else []:
        if listed.state not in _ENDED and listed.is_from(folder):
            raise MinrankError(
                f"{_file(folder)} is damaged or missing, so the runs of SLURM job {listed.job} are "
                "unknown. Wait for that job, or scancel it."
            )
    remove(_file(folder))


def job_states(folder: OutFolder) -> dict[str, tuple[str, str]]:
    """Return the job and its state for each submitted run that has no result."""
    known, states = _read(folder), {}
    listings: dict[str, dict[str, str]] = {}
    for run, job in known.jobs.items():
        if not folder.run(run).result.exists():
            clusters = known.clusters.get(run, os.environ.get("SLURM_CLUSTERS", ""))
            if clusters not in listings:
                # Two clusters can use one id. This folder's job comes last, and so is the one kept.
                listed = sorted(_listing(clusters), key=lambda row: row.is_from(folder))
                listings[clusters] = {row.job: row.state for row in listed}
            states[run] = job, listings[clusters].get(job, GONE)
    return states


def _listing(clusters: str) -> list[_QueueRow]:
    options = "--noheader", "--array", "--all", "--states=all", "--me", "--format=%i %T %o"
    rows = (line.split(maxsplit=2) for line in ask("squeue", clusters, *options).splitlines())
    return [_QueueRow(row[0], row[1], Path("".join(row[2:]))) for row in rows if len(row) > 1]


def active_jobs(folder: OutFolder) -> dict[str, str]:
    """Return the job of each run that is still queued or running."""
    if not shutil.which("squeue"):
        return {}
    return {run: job for run, (job, state) in job_states(folder).items() if state not in _ENDED}


@dataclass(frozen=True)
class JobReport:
    state: Literal["queued", "running", "ended", "unknown"]
    text: str


def describe_jobs(folder: OutFolder) -> dict[str, JobReport]:
    """Return, for each submitted run that has no result, why."""
    try:
        states = job_states(folder)
    except DamagedFile:
        return {}
    except MinrankError:
        return {
            run: JobReport("unknown", f"SLURM job {job}, whose state is unknown here")
            for run, job in _read(folder).jobs.items()
        }
    reports = {}
    for run, (job, state) in states.items():
        text = f"SLURM job {job} is {state}"
        if state in _ENDED:
            reports[run] = JobReport(
                "ended", f"{text}; see its log in {folder.slurm}, and submit again"
            )
        else:
            reports[run] = JobReport("running" if state in _AT_WORK else "queued", text)
    return reports


def ask(program: str, clusters: str, *arguments: str) -> str:
    """Run one of SLURM's programs, without the variables by which a user narrows its answers."""
    command = [program, *([f"--clusters={clusters}"] if clusters else []), *arguments]
    narrowing = ("SQUEUE_", "SCONTROL_", "SLURM_CLUSTERS")
    variables = {name: text for name, text in os.environ.items() if not name.startswith(narrowing)}
    try:
        done = subprocess.run(
            command,
            env=variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=120,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MinrankError(f"SLURM's {command[0]} did not run ({first_line(error)}).") from error
    if done.returncode:
        reason = (done.stderr.strip().splitlines() or ["no reason given"])[-1]
        raise MinrankError(f"SLURM's {command[0]} failed: {reason}. Check that the cluster is up.")
    return done.stdout
