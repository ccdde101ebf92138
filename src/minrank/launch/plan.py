"""Checks runs before anything trains, packs them into stacks, and says what a launcher of them is."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from minrank.config.build import (
    build_callbacks,
    build_model,
    build_optimizer,
    building,
    checked_task,
    is_built_in,
    model_class,
)
from minrank.config.catalog import Settings
from minrank.config.complete import (
    Hashes,
    Point,
    complete_task,
    draft,
    refuse_unread_keys,
    revised,
)
from minrank.config.run_settings import (
    EXECUTION_KEYS,
    TASK_SIZES,
    RunSettings,
    TrainerSettings,
    flat_task,
)
from minrank.config.schema import show
from minrank.errors import MinrankError, UnsupportedRank
from minrank.limits import available_memory, require_memory
from minrank.models.base import Model
from minrank.models.user import UserModel
from minrank.signature import Signature, Split
from minrank.store.out import OutFolder
from minrank.tasks.base import Task
from minrank.tasks.loaders import Loaders
from minrank.training.evaluation import (
    activations,
    has_position_means,
    sequences_at_once,
    splits_of,
)
from minrank.training.events import Emit, Finished
from minrank.training.own_batches import (
    require_divisible,
    require_fit,
    require_optimizer_is_used,
    tried_module,
)
from minrank.training.probing import require_causal

# Weights, gradients and two moments, each in the run and in its stack, and a checkpoint.
_COPIES_OF_WEIGHTS = 10
# Of those, a GPU holds the weights, gradients and moments, and the model that is measured.
_COPIES_ON_A_GPU = 5
_TRAINER_BYTES = 2**22

# A step's fixed cost, as the activations that would take as long.
_OVERHEAD_BYTES = 2**20


@dataclass(frozen=True)
class Hardware:
    """What a launcher gives one run on each node."""

    devices: int = 1
    gpu_bytes: float | None = None
    """What is free on each GPU. It is None where the host's memory holds all."""

    @classmethod
    def of_a_job(cls, trainer: TrainerSettings, *, has_gpus: bool) -> "Hardware":
        """A cluster's GPUs are unknown here, so the job checks their memory when it starts."""
        on_gpus = trainer.accelerator in ("gpu", "cuda") or (
            has_gpus and trainer.accelerator == "auto"
        )
        return cls(trainer.device_count or 1, math.inf if on_gpus else None)


def require_one_node(trainer: TrainerSettings) -> None:
    if trainer.num_nodes > 1:
        raise MinrankError(
            f"trainer.num_nodes={trainer.num_nodes} needs a launcher that starts processes on "
            "other nodes. Add -m hydra/launcher=slurm, or remove it."
        )


@dataclass(frozen=True)
class PlannedRun:
    spec: RunSettings
    model_bytes: int
    """Weights and activations, for one device."""
    data_bytes: int
    """Shared by the runs of one task."""
    notes: tuple[str, ...] = ()
    """How the data were understood, and which model was built."""
    working_bytes: int = 0
    """For evaluation and the trainer. The runs of a stack take turns with them."""
    is_relative: bool = False
    """Whether its task has no target."""
    is_timed: bool = False
    gpu_bytes: int = 0
    """The part of the estimate that a GPU holds."""
    devices: int = 1
    """Its processes on one node."""

    @property
    def host_bytes(self) -> int:
        """Each process may build its own data."""
        return self.devices * (self.estimate - self.gpu_bytes)

    @property
    def estimate(self) -> int:
        """The most bytes that a process of this run is expected to take, beyond the imported libraries."""
        return self.model_bytes + self.data_bytes + self.working_bytes


class Launcher:
    """Takes planned runs to stored results. Its constructor's arguments are `hydra.launcher.*`."""

    def memory(self) -> int:
        """Return the bytes that one run may need."""
        return available_memory()

    def hardware(self, trainer: TrainerSettings) -> Hardware:
        """Raises if there is none for these settings."""
        return Hardware()

    def plan(
        self,
        points: Sequence[Point],
        others: Sequence[Settings] = (),
        skipped: list[RunSettings] | None = None,
    ) -> list[PlannedRun]:
        return plan(points, self.memory(), others, skipped, self.hardware)

    def check(self, runs: Sequence[PlannedRun]) -> None:
        """Raise, before anything is written, if these runs cannot be launched."""

    @property
    def only_previews(self) -> bool:
        """Whether this is a dry run, which prints `preview` and writes nothing."""
        return False

    def preview(self, runs: Sequence[PlannedRun], folder: OutFolder) -> str:
        raise NotImplementedError

    def launch(self, runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit) -> None:
        raise NotImplementedError

    @property
    def waits(self) -> bool:
        """Whether `launch` returns only when the runs have ended."""
        return True


def plan(
    points: Sequence[Point],
    memory: int,
    others: Sequence[Settings] = (),
    skipped: list[RunSettings] | None = None,
    hardware: Callable[[TrainerSettings], Hardware] = lambda trainer: Hardware(),
) -> list[PlannedRun]:
    """Return a run for each distinct point. Raises on the first thing that could not work.

    A key may go unread here if one of the `others`, the rest of the same sweep, reads it. The runs
    that a model which `skips_rejected_sizes` rejects go into `skipped`, unless none is left.
    """
    hashes: Hashes = {}
    drafts = [draft(point, hashes) for point in points]
    refuse_unread_keys(points, [*others, *(spec.flat for spec in drafts)])
    tried: dict[tuple[str, ...], PlannedRun] = {}
    rejected: dict[tuple[str, ...], UnsupportedRank] = {}
    # Task by task, so that each one's data are read once.
    for index in sorted(range(len(drafts)), key=lambda index: drafts[index].task_key):
        spec = drafts[index] = revised(drafts[index], points[index], memory)
        if _kind(spec) not in tried and _kind(spec) not in rejected:
            try:
                tried[_kind(spec)] = _try_out(spec, memory, hardware(spec.trainer))
            except UnsupportedRank as error:
                if skipped is None or not model_class(spec.model.target)[0].skips_rejected_sizes:
                    raise
                rejected[_kind(spec)] = error
    # Only a file's contents tell whether it reads seq_len.
    refuse_unread_keys(points, [*others, *(spec.flat for spec in drafts)])
    if skipped is not None:
        skipped += [spec for spec in drafts if _kind(spec) in rejected]
        taken = {spec.model.name for spec in drafts if _kind(spec) in tried}
        for spec in (spec for spec in skipped if spec.model.name not in taken and not others):
            raise rejected[_kind(spec)]
    specs = {spec.run_id: spec for spec in drafts if _kind(spec) in tried}
    for spec in drafts:
        _refuse_one_run_twice(spec, specs.get(spec.run_id, spec))
    return [replace(tried[_kind(spec)], spec=spec) for spec in specs.values()]


def _refuse_one_run_twice(spec: RunSettings, other: RunSettings) -> None:
    for key in (key for key in EXECUTION_KEYS if spec.flat[key] != other.flat[key]):
        raise MinrankError(
            f"{key}={show(spec.flat[key])} and {show(other.flat[key])} are the same run, trained "
            "in another way. Give one value, or each its own out."
        )


def plan_task(point: Point) -> tuple[Task, Settings]:
    """Check and build the task alone, for a command that trains nothing."""
    own = {k: v for k, v in point.items() if k.partition(".")[0] in ("task", *TASK_SIZES)}
    settings = complete_task(own, {})
    refuse_unread_keys([own], [flat_task(settings)])
    return checked_task(settings, available_memory()), flat_task(settings)


def tried_model(spec: RunSettings, task: Task) -> Model:
    """Return the model, or raise UnsupportedRank. Only a user's module gets weights and a batch."""
    if model_class(spec.model.target)[0] is UserModel:
        return tried_module(spec, task)
    return meta_model(spec, task.signature)


def meta_model(spec: RunSettings, signature: Signature) -> Model:
    """Return the model without memory for its weights, to read its sizes and traits."""
    name = f"model={spec.model.name}"
    accepts = model_class(spec.model.target)[0].accepts
    if signature.inputs not in accepts:
        raise MinrankError(
            f"{name} reads {' or '.join(accepts)}, and task={spec.task.name} gives "
            f"{signature.inputs}. Choose another model or task."
        )
    with building(name, built_in=is_built_in(spec.model, spec.task)):
        try:
            with torch.device("meta"):
                return build_model(spec, signature)
        except (NotImplementedError, RuntimeError):  # Some constructors read their tensors' values.
            return build_model(spec, signature)


def _kind(spec: RunSettings) -> tuple[str, ...]:
    return spec.task_key, spec.model_key, spec.optimizer_key


def _try_out(spec: RunSettings, memory: int, hardware: Hardware) -> PlannedRun:
    """Build the run's parts, and work out the memory that they need."""
    task = checked_task(spec.task, memory)
    model, predicted_bytes = tried_model(spec, task), 0
    if isinstance(model, UserModel):
        require_optimizer_is_used(spec, model, task)
        predicted_bytes = require_fit(model, task)
    elif task.streams:
        predicted_bytes = require_fit(build_model(spec, task.signature), task)
    data_bytes = task.memory() or sum(_held(a) for split in task.splits for a in split.values())
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    built_in = is_built_in(spec.model, spec.task)
    with building(f"task={spec.task.name}", built_in=built_in):
        splits = splits_of(task, model, spec.trainer.validation)
    train = splits.train
    batch_size = min(spec.trainer.batch_size, sys.maxsize if task.streams else len(train["x"]))
    processes = hardware.devices * spec.trainer.num_nodes
    _require_even(spec.trainer, processes)
    if processes > 1 and (task.streams or isinstance(model, UserModel)):
        require_divisible(build_model(spec, task.signature), task, processes)
    rows, width = math.ceil(batch_size / processes), 1 + (spec.trainer.precision == "64-true")
    model_bytes = width * (_COPIES_OF_WEIGHTS * weights + 4 * rows * activations(model, train))
    evaluated = max(
        _evaluation_bytes(task, model, part) for part in (splits.validation, splits.test) if part
    )
    if isinstance(task, Loaders) and not has_position_means(task):
        examples = max(part.examples or 0 for part in task.parts(spec.trainer.validation)[1:])
        require_memory(
            (evaluated := 3 * predicted_bytes * examples),
            memory,
            f"Giving your metric or loss all {examples:,} predictions at once",
            "Give smaller validation and test parts, or judge by the usual loss or by 'accuracy'.",
        )
    run = PlannedRun(spec, model_bytes, data_bytes, working_bytes=evaluated + _TRAINER_BYTES)
    if hardware.gpu_bytes is not None:
        on_the_host = width * (_COPIES_OF_WEIGHTS - _COPIES_ON_A_GPU) * weights
        run = replace(run, gpu_bytes=model_bytes - on_the_host + evaluated)
    run = replace(run, devices=hardware.devices)
    what = (
        f"model={spec.model.name} at rank={model.rank}, seq_len={task.signature.seq_len} "
        f"and {batch_size} sequences a batch"
    )
    fix = "Lower rank, seq_len or trainer.batch_size."
    require_memory(run.gpu_bytes, hardware.gpu_bytes or 0, f"On its GPU, {what}", fix)
    where = f", in {run.devices} processes," if run.devices > 1 else ""
    require_memory(run.host_bytes, memory, what + where, fix)
    with building(f"model={spec.model.name}", built_in=built_in):
        if not (task.streams and isinstance(model, UserModel)):
            require_causal(spec, model, train)
    with building(f"optimizer={spec.optimizer.name}"):
        build_optimizer(spec, [torch.zeros(1, 1, requires_grad=True)])
    build_callbacks(spec)
    built = f"model={spec.model.name}: {model.describe_architecture()}"
    return replace(
        run,
        is_relative=task.criterion.target is None,
        is_timed=model.is_timed or task.is_timed,
        notes=tuple(filter(None, [task.describe(), *task.split_notes, built])),
    )


def _held(array: torch.Tensor) -> int:
    """Overlapping windows are views of one tensor, and take no more than it does."""
    if not isinstance(array, torch.Tensor):
        return array.nbytes
    return min(array.nbytes, array.untyped_storage().nbytes())


def _require_even(trainer: TrainerSettings, processes: int) -> None:
    if trainer.batch_size % processes:
        raise MinrankError(
            f"trainer.batch_size={trainer.batch_size} is the whole batch, and does not divide over "
            f"{processes} devices. Use a multiple of {processes}, such as "
            f"{processes * math.ceil(trainer.batch_size / processes)}."
        )
    if processes > 1 and trainer.precision == "16-true":
        # Its weights change their type at each step, which would cut them off from DDP.
        raise MinrankError(
            "trainer.precision=16-true trains on one device only. Use 16-mixed or bf16-true."
        )


def _evaluation_bytes(task: Task, model: Model, split: Split) -> int:
    count, signature = len(split["x"]), model.signature
    numbers = min(count, sequences_at_once(model, split)) * activations(model, split)
    if not has_position_means(task):
        # Its own loss or metrics need every prediction at once, and a few copies of them.
        positions = 1 if signature.per_sequence else split["x"].shape[1]
        numbers += 3 * count * positions * signature.output_size
    return 4 * numbers


def pack(
    runs: Sequence[PlannedRun], *, size: int, memory: float, workers: int
) -> list[list[PlannedRun]]:
    """Return stacks of about equal work, enough for all workers, with equal shapes together."""
    if not runs:
        return []
    runs = sorted(runs, key=_shape_first)
    count = workers * math.ceil(len(runs) / (size * workers))
    each = sum(map(_work, runs)) / count
    stacks: list[list[PlannedRun]] = [[]]
    done, part = 0.0, 0
    for run in runs:
        belongs = int((done + _work(run) / 2) / each)
        last = stacks[-1]
        if last and (belongs > part or len(last) == size or stack_bytes([*last, run]) > memory):
            stacks.append([])
        stacks[-1].append(run)
        done, part = done + _work(run), belongs
    return stacks


def stack_bytes(stack: Sequence[PlannedRun]) -> int:
    data = {run.spec.task_key: run.data_bytes for run in stack}
    return sum(run.model_bytes for run in stack) + sum(data.values())


def _work(run: PlannedRun) -> float:
    return (run.spec.trainer.max_steps + 1) * (run.model_bytes + _OVERHEAD_BYTES)


def _shape_first(run: PlannedRun) -> tuple[int, str, str, str]:
    return run.model_bytes, run.spec.model_key, run.spec.task_key, run.spec.optimizer_key


def announce_ended(run_ids: set[str], folder: OutFolder, emit: Emit) -> set[str]:
    """Report and return those of the runs whose results other processes have written."""
    ended = {run_id for run_id in run_ids if folder.run(run_id).result.exists()}
    for run_id in sorted(ended):
        emit(Finished(run_id))
    return ended
