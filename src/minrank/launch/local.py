"""The launchers for this machine."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from minrank.config.own_code import code_held
from minrank.errors import MinrankError, counted
from minrank.launch.plan import Launcher, PlannedRun, pack, stack_bytes
from minrank.launch.queue import active_jobs, repair_record
from minrank.launch.workers import RunGroup, can_fork, run_in_workers
from minrank.limits import Count, at_most_threads
from minrank.store.out import OutFolder
from minrank.training import interrupts
from minrank.training.devices import devices
from minrank.training.events import Emit
from minrank.training.runner import train_runs
from minrank.training.stack import why_not_stacked

# Past this, a stack gains no speed. It also keeps stacks within any GPU's memory.
_STACK_BYTES = 2**30
# A step this large keeps several threads busy.
_THREADED_BYTES = 2**24


class _Local(Launcher):
    def check(self, runs: Sequence[PlannedRun]) -> None:
        for accelerator in {run.spec.trainer.accelerator for run in runs}:
            devices(accelerator)

    def launch(self, runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit) -> None:
        self.refuse_queued(runs, folder)
        self.train(runs, folder, emit)

    def refuse_queued(self, runs: Sequence[PlannedRun], folder: OutFolder) -> None:
        repair_record(folder)
        queued = active_jobs(folder)
        if jobs := sorted({queued[r.spec.run_id] for r in runs if r.spec.run_id in queued}):
            raise MinrankError(
                f"SLURM job {jobs[0]} still has runs of this sweep. Wait for it, or scancel it."
            )

    @code_held()
    def train(self, runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit) -> None:
        with interrupts.deferred():
            for accelerator in sorted({run.spec.trainer.accelerator for run in runs}):
                own = [run for run in runs if run.spec.trainer.accelerator == accelerator]
                large = max(run.model_bytes for run in own) > _THREADED_BYTES
                with at_most_threads(_cores() if large else 1):
                    self._train(own, devices(accelerator, emit), folder, emit)

    def _train(
        self, runs: Sequence[PlannedRun], found: list[torch.device], folder: OutFolder, emit: Emit
    ) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Basic(_Local):
    """One ordinary Lightning fit after another, in this process."""

    def _train(
        self, runs: Sequence[PlannedRun], found: list[torch.device], folder: OutFolder, emit: Emit
    ) -> None:
        for run in runs:
            train_runs([run.spec], folder, found[0], emit, stacked=False)


@dataclass(frozen=True, kw_only=True)
class Stacked(_Local):
    """Many runs in each Lightning fit, spread over the cores or the GPUs."""

    workers: Count | None = None
    stack_size: Count = 64

    def _train(
        self, runs: Sequence[PlannedRun], found: list[torch.device], folder: OutFolder, emit: Emit
    ) -> None:
        memory = self.memory()
        workers = self._worker_count(runs, found, memory)
        reasons = {run.spec.run_id: why_not_stacked(run.spec) for run in runs}
        for reason, count in Counter(filter(None, reasons.values())).items():
            emit(f"{counted(count, 'run')} will train alone and not stacked, because {reason}.")
        stacks = pack(
            [run for run in runs if not reasons[run.spec.run_id]],
            size=self.stack_size,
            memory=min(_STACK_BYTES, memory / (2 * workers)),
            workers=workers,
        )
        groups = [RunGroup([run.spec for run in stack], stacked=True) for stack in stacks]
        groups += [RunGroup([run.spec], stacked=False) for run in runs if reasons[run.spec.run_id]]
        run_in_workers(groups, [found[i % len(found)] for i in range(workers)], folder, emit)

    def _worker_count(
        self, runs: Sequence[PlannedRun], found: list[torch.device], memory: int
    ) -> int:
        if not can_fork():
            return 1
        on_cpu = found[0].type == "cpu"
        slots = _cores() if on_cpu else len(found)
        few_and_large = (
            2 * len(runs) <= slots and min(r.model_bytes for r in runs) > _THREADED_BYTES
        )
        wanted = self.workers or (1 if on_cpu and few_and_large else slots)
        return max(1, min(wanted, len(runs), memory // max(stack_bytes([run]) for run in runs)))


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK") or cores))
