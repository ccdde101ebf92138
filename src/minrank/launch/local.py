"""The launchers for this machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from minrank.config.own_code import code_held
from minrank.config.run_settings import TrainerSettings
from minrank.errors import MinrankError, counted
from minrank.launch.plan import Hardware, Launcher, PlannedRun, pack, require_one_node
from minrank.launch.queue import active_jobs, repair_record
from minrank.launch.workers import ONLY_NODE, Node, RunGroup, can_fork, run_in_workers
from minrank.limits import Count, at_most_threads
from minrank.store.out import OutFolder
from minrank.training import interrupts
from minrank.training.devices import Slot, cores, slots, try_gpu
from minrank.training.events import Emit
from minrank.training.run_state import store_failure
from minrank.training.stack import why_not_stacked

# Past this, a stack gains no speed. It also keeps stacks within any GPU's memory.
_STACK_BYTES = 2**30
# A step this large keeps several threads busy.
_THREADED_BYTES = 2**24


class _Local(Launcher):
    def hardware(self, trainer: TrainerSettings) -> Hardware:
        require_one_node(trainer)
        found = slots(trainer)
        if found[0][0].type != "cuda":
            return Hardware(len(found[0]))
        free = max(min(try_gpu(device.index).free_bytes for device in slot) for slot in found)
        return Hardware(len(found[0]), gpu_bytes=free)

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
    def train(
        self,
        runs: Sequence[PlannedRun],
        folder: OutFolder,
        emit: Emit,
        *,
        node: Node = ONLY_NODE,
        turn: int = 0,
    ) -> None:
        """Callers that share this machine each give another `turn`, and so begin on other GPUs."""
        alike = defaultdict(list)
        for run in _fitting(runs, folder, emit):
            alike[run.spec.trainer.accelerator, str(run.spec.trainer.devices)].append(run)
        with interrupts.deferred():
            for own in alike.values():
                found = slots(own[0].spec.trainer, max(run.gpu_bytes for run in own), emit)
                found = found[turn % len(found) :] + found[: turn % len(found)]
                found = self._taken(own, found)
                groups = [RunGroup([run.spec], stacked=False) for run in own]
                if len(found[0]) * node.count > 1:
                    emit(f"Each batch is divided over {_describe(found[0], node)}.")
                else:
                    groups = self._groups(own, len(found), emit)
                large = max(run.model_bytes for run in own) > _THREADED_BYTES
                with at_most_threads(cores() if large else 1):
                    run_in_workers(groups, found, folder, emit, node)

    def _taken(self, runs: Sequence[PlannedRun], found: list[Slot]) -> list[Slot]:
        """Return a slot for each group that trains at a time."""
        return found[:1]

    def _groups(self, runs: Sequence[PlannedRun], workers: int, emit: Emit) -> list[RunGroup]:
        return [RunGroup([run.spec], stacked=False) for run in runs]


def _fitting(runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit) -> Iterator[PlannedRun]:
    """A cluster's job sees its devices only now. A run that they cannot take fails alone."""
    for run in runs:
        try:
            slots(run.spec.trainer, run.gpu_bytes)
        except MinrankError as error:
            store_failure(run.spec, folder, emit, str(error))
        else:
            yield run


def _describe(slot: Slot, node: Node) -> str:
    devices = counted(len(slot), "GPU" if slot[0].type == "cuda" else "CPU core")
    return devices if node.count == 1 else f"{node.count} nodes, with {devices} on each"


@dataclass(frozen=True)
class Basic(_Local):
    """One ordinary Lightning fit after another. On one device, it is in this process."""


@dataclass(frozen=True, kw_only=True)
class Stacked(_Local):
    """Many runs in each Lightning fit, spread over the cores or the GPUs."""

    workers: Count | None = None
    stack_size: Count = 64

    def _taken(self, runs: Sequence[PlannedRun], found: list[Slot]) -> list[Slot]:
        if not can_fork():
            return found[:1]
        on_cpu = found[0][0].type == "cpu"
        few_and_large = (
            2 * len(runs) <= len(found) and min(r.model_bytes for r in runs) > _THREADED_BYTES
        )
        threads_suit = on_cpu and few_and_large and len(found[0]) == 1
        wanted = self.workers or (1 if threads_suit else len(found))
        fitting = self.memory() // max(1, *(run.host_bytes for run in runs))
        return [found[i % len(found)] for i in range(max(1, min(wanted, len(runs), fitting)))]

    def _groups(self, runs: Sequence[PlannedRun], workers: int, emit: Emit) -> list[RunGroup]:
        reasons = {run.spec.run_id: why_not_stacked(run.spec) for run in runs}
        for reason, count in Counter(filter(None, reasons.values())).items():
            emit(f"{counted(count, 'run')} will train alone and not stacked, because {reason}.")
        stacks = pack(
            [run for run in runs if not reasons[run.spec.run_id]],
            size=self.stack_size,
            memory=min(_STACK_BYTES, self.memory() / (2 * workers)),
            workers=workers,
        )
        groups = [RunGroup([run.spec for run in stack], stacked=True) for stack in stacks]
        groups += [RunGroup([run.spec], stacked=False) for run in runs if reasons[run.spec.run_id]]
        return groups
