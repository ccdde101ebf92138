"""The launcher for a SLURM cluster, and what each task of its job arrays runs."""

import os
import re
import shlex
import shutil
import signal
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import submitit
from submitit.core.job_environment import JobEnvironment
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.helpers import Checkpointable
from submitit.slurm.slurm import _make_sbatch_string

from minrank.config.run_settings import TrainerSettings
from minrank.config.schema import show
from minrank.errors import MinrankError, counted, first_line, naming
from minrank.launch import queue
from minrank.launch.local import Stacked
from minrank.launch.plan import Hardware, Launcher, PlannedRun, announce_ended, pack
from minrank.launch.workers import ONLY_NODE, Node, require_importable
from minrank.limits import Count, Positive, Whole
from minrank.store.files import remove
from minrank.store.out import OutFolder
from minrank.training import interrupts
from minrank.training.events import Emit, Event, Finished

_DEFAULT_ARRAY_LIMIT = 1001
_LONGEST_POLL_SECONDS = 15.0
_PATIENCE_SECONDS = 600.0
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_BYTES = {"K": 2**10, "": 2**20, "M": 2**20, "G": 2**30, "T": 2**40}

# With a GraceTime, SLURM signals a preempted job early, and requeues it only if it is still there
# when that time is up. This is in the script, so that it also covers a task that was still starting.
_OUTLAST_THE_GRACE_TIME = """\
is_preempted() {
  SLURM_TIME_FORMAT=standard scontrol --oneliner show job \\
    "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}" |
    grep -q 'JobState=RUNNING.* PreemptTime=[0-9]'
}
trap 'while is_preempted; do sleep 5; done' ERR"""


@dataclass(frozen=True, kw_only=True)
class Slurm(Launcher):
    """Stacks packed into job arrays. conf/hydra/launcher/slurm.yaml explains each key."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    constraint: str | None = None
    timeout_min: Count = 60
    mem_gb: Positive | None = 4
    cpus_per_task: Count = 1
    gpus_per_node: Whole = 0
    setup: Sequence[str] = ()
    additional_parameters: dict[str, Any] | None = None
    runs_per_task: Count = 64
    array_parallelism: Count = 256
    max_array_size: Count | None = None
    max_requeues: Whole = 20
    signal_delay_s: Count = 60
    wait: bool = True
    dry_run: bool = False

    @property
    def waits(self) -> bool:
        return self.wait

    @property
    def only_previews(self) -> bool:
        return self.dry_run

    def memory(self) -> int:
        """Where the cluster decides, this machine's memory stands in."""
        extra = self._additional()
        asked = [name for name in _MEMORY_OPTIONS if name in extra]
        if not asked:
            return int(self.mem_gb * 2**30) if self.mem_gb else super().memory()
        if len(asked) > 1:
            raise MinrankError(
                f"SLURM takes only one of {' and '.join(asked)}. Remove the other from "
                "hydra.launcher.additional_parameters."
            )
        size = re.fullmatch(r"(\d+)([KMGT]?)B?", str(extra[asked[0]]).upper())
        if size is None:
            raise MinrankError(
                f"{asked[0]}={extra[asked[0]]} is no size that SLURM takes, such as 4G."
            )
        times = {"mem-per-cpu": self._cpus(), "mem-per-gpu": self._gpus() or 1}.get(asked[0], 1)
        return int(size[1]) * _BYTES[size[2]] * times or super().memory()

    def _additional(self) -> dict[str, Any]:
        """Return the user's sbatch options, spelt as sbatch does."""
        given = self.additional_parameters or {}
        return {name.lstrip("-").replace("_", "-"): value for name, value in given.items()}

    def _cpus(self) -> int:
        return int(self._additional().get("cpus-per-task", self.cpus_per_task))

    def _gpus(self) -> int:
        """Return those of a node."""
        extra = self._additional()
        for name in ("gpus-per-node", "gpus-per-task", "gpus"):
            if name in extra:
                count = str(extra[name]).rpartition(":")[2]
                return int(count) if count.isdigit() else 1
        if gres := re.search(r"\bgpu\b[^,]*?(?::(\d+))?(?:,|$)", str(extra.get("gres"))):
            return int(gres[1] or 1)
        return self.gpus_per_node

    def hardware(self, trainer: TrainerSettings) -> Hardware:
        asked, gpus = f"trainer.devices={show(trainer.devices)}", self._gpus()
        for name in ("nodes", "ntasks", "ntasks-per-node"):
            given = self._additional().get(name)
            if given is not None and (str(given) != "1" or trainer.num_nodes > 1):
                raise MinrankError(
                    f"Remove {name} from hydra.launcher.additional_parameters. trainer.num_nodes "
                    "and trainer.devices say how many nodes and processes a run gets."
                )
        if trainer.num_nodes > 1 and trainer.device_count is None:
            raise MinrankError(f"{asked} may differ between nodes. Give the number for each node.")
        if trainer.accelerator != "cpu" and 0 < gpus < (trainer.device_count or 0):
            raise MinrankError(
                f"{asked}, but a job asks for {counted(gpus, 'GPU')} on each node. Raise "
                "hydra.launcher.gpus_per_node."
            )
        found = Hardware.of_a_job(trainer, has_gpus=gpus > 0)
        return replace(found, devices=trainer.device_count or (gpus if found.gpu_bytes else 0) or 1)

    def check(self, runs: Sequence[PlannedRun]) -> None:
        missing = [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]
        if missing and not self.dry_run:
            raise MinrankError(
                f"There is no SLURM on this machine ({missing[0]} is not on PATH). Submit from a "
                "cluster's login node, or leave out hydra/launcher=slurm to train here."
            )
        require_importable((run.spec for run in runs), "A SLURM job")

    def preview(self, runs: Sequence[PlannedRun], folder: OutFolder) -> str:
        command = shlex.join(
            [sys.executable, "-u", "-m", "submitit.core._submit", str(folder.slurm)]
        )
        queued = queue.active_jobs(folder)
        arrays = self._arrays([run for run in runs if run.spec.run_id not in queued])
        lines = [f"Dry run: {counted(len(arrays), 'job array')} would be submitted."]
        for number, tasks in enumerate(arrays, start=1):
            lines.append(f"\nArray {number}:")
            for index, task in enumerate(tasks):
                lines.append(f"  task {index}: {' '.join(run.spec.run_id for run in task)}")
            count = len(tasks) if len(tasks) > 1 else None
            lines += [
                "",
                _make_sbatch_string(command, folder.slurm, map_count=count, **self._options(tasks)),
            ]
        return "\n".join(lines)

    def launch(self, runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit) -> None:
        if found := re.search(r"""[%\\"'\n]""", str(folder.path)):
            raise MinrankError(
                f"SLURM misreads {found[0]!r} in a log's path. Choose an out without it."
            )
        queue.repair_record(folder, self._clusters())
        queued = queue.active_jobs(folder)
        fresh = [run for run in runs if run.spec.run_id not in queued]
        if len(fresh) < len(runs):
            emit(f"Skipping {counted(len(runs) - len(fresh), 'run')} already in the queue.")
        for tasks in self._arrays(fresh):
            self._submit(tasks, folder, emit)
        if self.wait:
            emit("Waiting for SLURM. The jobs go on if you press Ctrl-C or log out.")
            _wait({run.spec.run_id for run in runs}, folder, emit)

    def _arrays(self, runs: Sequence[PlannedRun]) -> list[list[list[PlannedRun]]]:
        by_shape = defaultdict(list)
        for run in runs:
            by_shape[self._shape(run)].append(run)
        try:
            limit = self.max_array_size or _cluster_array_limit(self._clusters())
        except MinrankError:
            if not self.dry_run:
                raise
            limit = _DEFAULT_ARRAY_LIMIT
        arrays = []
        for shape, own in by_shape.items():
            # A task splits its runs into stacks that fit, so only its duration limits its size.
            size = self.runs_per_task if shape == (1, 1) else 1
            tasks = pack(own, size=size, memory=float("inf"), workers=1)
            arrays += [tasks[start : start + limit] for start in range(0, len(tasks), limit)]
        return arrays

    def _shape(self, run: PlannedRun) -> tuple[int, int]:
        """Return the run's nodes, and its devices on each."""
        return run.spec.trainer.num_nodes, self.hardware(run.spec.trainer).devices

    def _clusters(self) -> str:
        """Return the clusters that sbatch may choose among, or nothing for this one."""
        named = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
        extra = self._additional()
        return str(extra.get("clusters") or extra.get("cluster") or named or "")

    def _options(self, tasks: list[list[PlannedRun]]) -> dict[str, Any]:
        """Each node has one SLURM task, which starts a process for each of its devices."""
        nodes, devices = self._shape(tasks[0][0])
        extra, cpus = self._additional(), max(self._cpus(), devices)
        extra.pop("cpus-per-task", None)
        mem_gb = None if extra.keys() & _MEMORY_OPTIONS else self.mem_gb
        return {
            "job_name": "minrank",
            "partition": self.partition,
            "account": self.account,
            "qos": self.qos,
            "constraint": self.constraint,
            "time": self.timeout_min,
            "mem": mem_gb and f"{round(mem_gb * 1024)}MB",
            "nodes": nodes,
            "ntasks_per_node": 1,
            "cpus_per_task": cpus,
            "gpus_per_node": self.gpus_per_node or None,
            "setup": [*self.setup, _OUTLAST_THE_GRACE_TIME],
            "array_parallelism": self.array_parallelism,
            "signal_delay_s": min(self.signal_delay_s, self.timeout_min * 60 // 4),
            "stderr_to_stdout": True,
            # srun does not inherit this from sbatch in SLURM 22.05.
            "srun_args": [
                f"--cpus-per-task={cpus}",
                *(["--kill-on-bad-exit"] if nodes > 1 else []),
            ],
            # Clusters that track wckeys refuse submitit's default one.
            "wckey": None,
            "additional_parameters": extra if "no-requeue" in extra else {"requeue": True} | extra,
        }

    def _overruled_variables(self) -> list[str]:
        """sbatch lets a variable such as SBATCH_PARTITION win over the script, and so over a key."""
        named = [key for key in ("partition", "account", "qos", "constraint") if getattr(self, key)]
        named += self._additional()
        variables = [f"SBATCH_{name.upper().replace('-', '_')}" for name in named]
        return [*variables, "SLURM_CLUSTERS"] if "clusters" in named else variables

    def _submit(self, tasks: list[list[PlannedRun]], folder: OutFolder, emit: Emit) -> None:
        executor = submitit.SlurmExecutor(folder.slurm, max_num_timeout=self.max_requeues)
        executor.update_parameters(**self._options(tasks))
        try:
            with _hiding([*_surrounding_job(), *self._overruled_variables()]), naming(folder.slurm):
                jobs = executor.submit_array([ArrayTask(task, folder.path) for task in tasks])
        except (FailedJobError, FailedSubmissionError, OSError) as error:
            reasons = re.findall(r"sbatch: (?:error: )?(.*)", str(error)) or [first_line(error)]
            raise MinrankError(
                f"SLURM refused the job: {'; '.join(reasons)}. Check the hydra.launcher keys."
            ) from error
        owners = zip(jobs, tasks, strict=True)
        owned = {run.spec.run_id: job.job_id for job, task in owners for run in task}
        queue.record(folder, owned, self._clusters())
        emit(
            f"Submitted SLURM job {jobs[0].job_id.partition('_')[0]}: "
            f"{counted(sum(map(len, tasks)), 'run')} in {counted(len(tasks), 'task')}."
        )


def _surrounding_job() -> list[str]:
    """Return the variables of a job that this runs in, which srun in a new job would obey."""
    if "SLURM_JOB_ID" not in os.environ:
        return []
    kept = ("SLURM_CONF", "SLURM_CLUSTERS")
    return [name for name in os.environ if name.startswith("SLURM_") and not name.startswith(kept)]


@contextmanager
def _hiding(variables: Sequence[str]) -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in variables if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


def _cluster_array_limit(clusters: str) -> int:
    if not shutil.which("scontrol"):
        return _DEFAULT_ARRAY_LIMIT
    # scontrol asks one cluster at a time.
    names = [] if clusters in ("", "all") else clusters.split(",")
    config = "\n".join(queue.ask("scontrol", name, "show", "config") for name in names or [""])
    found = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)
    return max(1, min(map(int, found), default=_DEFAULT_ARRAY_LIMIT))


def _wait(run_ids: set[str], folder: OutFolder, emit: Emit) -> None:
    pause, answered, idle_polls = 0.5, time.monotonic(), 0
    # A job can look ended for a moment while it is being requeued.
    while run_ids and idle_polls < 2:
        time.sleep(pause)
        pause = min(1.1 * pause, _LONGEST_POLL_SECONDS)
        try:
            idle_polls = 0 if run_ids & queue.active_jobs(folder).keys() else idle_polls + 1
            answered = time.monotonic()
        except MinrankError:
            if time.monotonic() - answered > _PATIENCE_SECONDS:
                raise
        run_ids -= announce_ended(run_ids, folder, emit)


class ArrayTask(Checkpointable):
    """All progress is in the runs' folders, so a requeued task is the same call again."""

    def __init__(self, runs: Sequence[PlannedRun], out: Path) -> None:
        self.runs, self.out, self.name = runs, out, uuid.uuid4().hex
        self.import_path = [str(Path(entry).absolute()) for entry in sys.path]

    def __call__(self) -> None:
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        folder = OutFolder(self.out)
        runs = [run for run in self.runs if not folder.run(run.spec.run_id).result.exists()]
        out_of_time, node = signal.Signals[f"SIG{JobEnvironment.USR_SIG}"], self._node(folder)
        try:
            with interrupts.deferred(out_of_time):
                Stacked().train(runs, folder, _log, node=node)
        except interrupts.Interrupted as interrupt:
            _log(f"Saved after {interrupt}.")
            if node.index:
                return  # A bad exit would end the first node, which asks for the requeue.
            if interrupt.signum == out_of_time:
                # submitit's handler is back in place, and asks SLURM for the requeue.
                signal.raise_signal(out_of_time)
            # If this was a preemption, the job's script now waits to be requeued.
            sys.exit(128 + interrupt.signum)
        finally:
            if node.meeting and not node.index:
                remove(node.meeting)
        if node.count > 1 and any(_has_failed(run, folder) for run in runs):
            sys.exit(1)  # SLURM then ends the other nodes, whose GPUs would wait for this one.

    def _node(self, folder: OutFolder) -> Node:
        if (count := self.runs[0].spec.trainer.num_nodes) == 1:
            return ONLY_NODE
        attempt = os.environ.get("SLURM_RESTART_COUNT", "0")
        return Node(JobEnvironment().node, count, folder.slurm / f".{self.name}.{attempt}")


def _has_failed(run: PlannedRun, folder: OutFolder) -> bool:
    result = folder.run(run.spec.run_id).read_result_alone()
    return result is not None and result.status == "failed"


def _log(event: Event) -> None:
    if isinstance(event, Finished):
        print(f"Run {event.run_id} has ended.", flush=True)
    elif isinstance(event, str):
        print(event, flush=True)
