"""What a sweep's unfinished runs are doing."""

from contextlib import suppress

from minrank.render.results import ListedRun, Progress, State
from minrank.store.run import RunSoFar
from minrank.sweeps.record import Sweep


def sweep_state(sweep: Sweep, is_locked: bool) -> State | None:
    """Return None if no run is pending."""
    states = {_run_state(sweep, run, is_locked) for run in sweep._unfinished}
    if "running" in states or "waiting" in states:
        return "running"
    ranked: tuple[State, ...] = ("queued", "unfinished", "killed")
    return next((state for state in ranked if state in states), None)


def unfinished_runs(sweep: Sweep, is_locked: bool) -> list[ListedRun]:
    listed = []
    for run in sweep._unfinished:
        latest = next(reversed(run.sound_history()), {})
        cells = {
            "run_id": run.run_id,
            **{key: run.settings.get(key) for key in ("model", "task", "rank", "seq_len", "bits")},
            "seed": run.settings["seed"],
            "status": _run_state(sweep, run, is_locked),
            "steps": latest.get("step", 0),
            "loss": latest.get("loss"),
            **sweep._labels.of(run.settings, sweep._labels.varying),
            "cause": sweep._jobs[run.run_id].text if run.run_id in sweep._jobs else None,
        }
        listed.append(ListedRun(run=run, cells=cells))
    return listed


def superseded_runs(sweep: Sweep) -> list[ListedRun]:
    listed = []
    for old in sweep._superseded:
        run = old.run
        cells = {
            "run_id": run.run_id,
            **{key: run.settings.get(key) for key in ("model", "task", "rank", "seq_len", "bits")},
            "seed": run.settings["seed"],
            "status": "superseded",
            "steps": run.result and run.result.steps,
            "loss": run.result and run.result.loss,
            "cause": old.reason,
        }
        listed.append(ListedRun(run=run, cells=cells))
    return listed


def progress(sweep: Sweep) -> Progress | None:
    if not sweep._unfinished:
        return None
    steps, left, as_of = sum(run.steps for run in sweep.runs), 0, 0.0
    for run in sweep._unfinished:
        step = int(next(reversed(run.sound_history()), {}).get("step", 0))
        steps, left = steps + step, left + run.settings["trainer.max_steps"] - step
    for run in sweep._all_runs():
        with suppress(OSError):
            as_of = max(as_of, run.files.history.stat().st_mtime)
    return Progress(
        runs=len(sweep.runs) + len(sweep.pending),
        finished_runs=len(sweep.runs),
        steps=steps,
        steps_left=left,
        as_of=as_of,
    )


def _run_state(sweep: Sweep, run: RunSoFar, is_locked: bool) -> str:
    job = sweep._jobs.get(run.run_id)
    if job and job.state in ("queued", "running"):
        return job.state
    if is_locked:
        return "running" if run.files.history.exists() else "waiting"
    return "unfinished" if job and job.state == "unknown" else "killed"
