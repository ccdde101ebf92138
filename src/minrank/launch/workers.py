"""Trains in worker processes: one for a stack, and one for each device of a run that has several.

A fork is cheapest, and keeps the user's classes and the data that are already built. But once anything
has woken CUDA's driver, even `torch.cuda.is_available()`, torch fails in a fork, on the CPU too.
"""

import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from minrank.config.run_settings import RunSettings
from minrank.constructors import is_unimportable
from minrank.errors import MinrankError, WriteError, first_line
from minrank.store.files import write_atomic
from minrank.store.out import OutFolder
from minrank.store.provenance import provenance
from minrank.training import interrupts, processes
from minrank.training.devices import Slot
from minrank.training.events import Emit, Event
from minrank.training.processes import Seat
from minrank.training.run_state import store_failure
from minrank.training.runner import train_runs, train_with_others

_TRIAL_SECONDS = 60.0
# When a process dies, the others lose their connections to it, and may say so before it is missed.
_CAUSE_SECONDS = 1.0

Forker = Callable[..., BaseProcess]
"""Starts a process that calls a function, which comes first, with the other arguments."""


@dataclass(frozen=True)
class RunGroup:
    """A stack, or a run that trains alone."""

    specs: Sequence[RunSettings]
    stacked: bool


@dataclass(frozen=True)
class Node:
    """This machine's place among those of a run."""

    index: int = 0
    count: int = 1
    meeting: Path | None = None
    """A new file that all of them can reach."""


ONLY_NODE = Node()


@dataclass(frozen=True)
class _Failure:
    cause: str
    traceback: str = ""


@dataclass(eq=False)
class _Job:
    group: RunGroup
    slot: Slot
    node: Node
    workers: dict[Connection, BaseProcess] = field(default_factory=dict)

    def end(self) -> None:
        for process in self.workers.values():
            process.kill()
        for pipe, process in self.workers.items():
            process.join()
            pipe.close()

    @property
    def death(self) -> str | None:
        """How one of its processes ended, if one has ended badly."""
        for place, process in enumerate(self.workers.values(), self.node.index * len(self.slot)):
            if code := process.exitcode:
                count = len(self.slot) * self.node.count
                who = "its process" if count == 1 else f"its process {place + 1} of {count}"
                if code > 0:
                    return f"{who} exited with code {code}"
                guess = ", which may mean too little memory" if code == -signal.SIGKILL else ""
                return f"{who} was killed by {signal.Signals(-code).name}{guess}"
        return None


def can_fork() -> bool:
    """Forking is unsafe on macOS, and absent on Windows."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def run_in_workers(
    groups: Sequence[RunGroup],
    slots: Sequence[Slot],
    folder: OutFolder,
    emit: Emit,
    node: Node = ONLY_NODE,
) -> None:
    """Train a group in each slot at a time, with a process for each device. A lone one is this one."""
    specs, device = [spec for group in groups for spec in group.specs], slots[0][0]
    is_divided = len(slots[0]) * node.count > 1
    forker = _forker_for(specs, device) if is_divided or len(slots) > 1 else None
    if forker is None:
        if is_divided:
            require_importable(
                specs, "Here, the processes of a run over several devices start afresh, and"
            )
        if len(slots) > 1:
            emit(
                "Training in this process alone: it has started CUDA, and other processes cannot "
                "import a class from a script or notebook. Move the class to a module to train in "
                "parallel."
            )
        for group in groups:
            train_runs(group.specs, folder, device, emit, stacked=group.stacked)
        return
    provenance()  # It is cached, so that no fork has to work it out.
    queue, free = deque(groups), list(reversed(slots))
    working: dict[Connection, _Job] = {}
    with interrupts.deferred(), tempfile.TemporaryDirectory(prefix="minrank-") as meetings:
        try:
            while working or (queue and not interrupts.requested()):
                while queue and free and not interrupts.requested():
                    job = _Job(queue.popleft(), free.pop(), node)
                    meeting = node.meeting or Path(meetings, job.group.specs[0].run_id)
                    for place in range(len(job.slot)):
                        working[_start(forker, job, place, meeting, folder)] = job
                if interrupts.requested():
                    for pipe, job in working.items():
                        job.workers[pipe].terminate()
                for ready in wait(list(working), timeout=0.2):
                    assert isinstance(ready, Connection)
                    if ready in working:
                        job = working[ready]
                        queue.extend(_hear(ready, working, folder, emit))
                        if job not in working.values():
                            free.append(job.slot)
        finally:
            for job in set(working.values()):
                job.end()


def _start(forker: Forker, job: _Job, place: int, meeting: Path, folder: OutFolder) -> Connection:
    receive, send = multiprocessing.Pipe(duplex=False)
    seat = Seat(job.slot, place, job.node.index, job.node.count)
    job.workers[receive] = forker(_work, job.group, seat, meeting, folder, send)
    send.close()
    return receive


def _hear(
    pipe: Connection, working: dict[Connection, _Job], folder: OutFolder, emit: Emit
) -> list[RunGroup]:
    """Act on a worker's next message, or on its end. Return what is to be tried again."""
    job = working[pipe]
    try:
        message = pipe.recv()
    except (EOFError, OSError):
        job.workers[pipe].join()
        if not job.death:
            # If it leaves runs behind, a signal has stopped it. They stay pending.
            del working[pipe]
            return []
        message = _Failure(job.death)
    if isinstance(message, WriteError):
        raise message
    if not isinstance(message, _Failure):
        emit(message)
        return []
    if message.traceback:
        by_sentinel: dict[Any, BaseProcess] = {own.sentinel: own for own in job.workers.values()}
        for ended in wait(list(by_sentinel), _CAUSE_SECONDS * min(job.node.count, 3)):
            by_sentinel[ended].join()
        message = _Failure(job.death) if job.death else message
    # The failure is stored first, and so before any other node sees its connections break.
    again = _left_behind(job.group, message, folder, emit)
    job.end()
    for own in job.workers:
        working.pop(own, None)
    return again


def _work(group: RunGroup, seat: Seat, meeting: Path, folder: OutFolder, pipe: Connection) -> None:
    device = seat.devices[seat.local_rank]
    _begin_on(device)
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def emit(event: Event) -> None:
        if processes.is_first():
            pipe.send(event)

    with suppress(KeyboardInterrupt):
        try:
            if len(seat.devices) * seat.nodes == 1:
                train_runs(group.specs, folder, device, emit, stacked=group.stacked)
            else:
                train_with_others(group.specs[0], folder, seat, meeting, emit)
        except WriteError as error:
            pipe.send(error)
        except Exception as error:
            pipe.send(_Failure(first_line(error), traceback.format_exc()))
            # If it left now, the run's other processes would fail too, and hide the cause.
            _end_with_parent()


def _begin_on(device: torch.device) -> None:
    # OpenMP's threads do not survive a fork, and asking for them again can hang.
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _left_behind(
    group: RunGroup, failure: _Failure, folder: OutFolder, emit: Emit
) -> list[RunGroup]:
    """Try a stack's runs one by one, so that only the run at fault fails."""
    specs = [spec for spec in group.specs if not folder.run(spec.run_id).result.exists()]
    if not specs or interrupts.requested():
        return []
    if len(group.specs) > 1:
        emit(
            f"A stack failed: {failure.cause}. "
            f"Its {len(specs)} unfinished runs are tried one at a time."
        )
        return [RunGroup([spec], group.stacked) for spec in specs]
    if failure.traceback:
        write_atomic(folder.run(specs[0].run_id).error, failure.traceback)
    store_failure(specs[0], folder, emit, failure.cause)
    return []


def _forker_for(specs: Sequence[RunSettings], device: torch.device) -> Forker | None:
    """Return how to start these runs' workers, or None if only this process can train them."""
    may_fork = can_fork() and not any(spec.trainer.strategy == "ddp_spawn" for spec in specs)
    if may_fork and not torch.cuda.is_initialized() and _a_fork_can_train(device):
        return _fork_this_process
    return None if any(map(_names_a_scripts_class, specs)) else _fork_a_fresh_process


def require_importable(specs: Iterable[RunSettings], who: str) -> None:
    if any(map(_names_a_scripts_class, specs)):
        raise MinrankError(
            f"{who} cannot import a class from a script or notebook, a lambda, or data in memory. "
            "Move the class or function to a module, and give data= as a function there."
        )


def _names_a_scripts_class(spec: RunSettings) -> bool:
    """Whether a run needs a class that another process could not import."""
    modules = (text.replace(":", ".").rpartition(".")[0] for text in _texts(spec.flat))
    return any(map(is_unimportable, _texts(spec.flat))) or any(
        name == "__main__"
        or (name in sys.modules and not getattr(sys.modules[name], "__spec__", None))
        for name in modules
    )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _a_fork_can_train(device: torch.device) -> bool:
    """torch cannot tell whether the driver is awake, since any library may have woken it. Trying can.

    Never forking would cost each sweep a second import of torch, and a notebook its workers.
    """
    trial = _fork_this_process(_take_a_step, device)
    try:
        trial.join(_TRIAL_SECONDS)
    finally:
        trial.kill()
        trial.join()
    return trial.exitcode == 0


def _take_a_step(device: torch.device) -> None:
    code = 1
    try:
        _begin_on(device)
        if torch.cuda.is_available():
            torch.cuda.init()
        with torch.enable_grad():
            weight = torch.ones(1, device=device, requires_grad=True)
            weight.sum().backward()
        torch.optim.Adam([weight]).step()
        code = 0
    finally:
        os._exit(code)


def _fork_this_process(work: Callable[..., None], *arguments: Any) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def _fork_a_fresh_process(work: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The server imports torch and Lightning once, and then lasts as long as this process."""
    context: Any = multiprocessing.get_context("forkserver" if can_fork() else "spawn")
    # Each worker's first optimizer would import the second, which takes seconds.
    multiprocessing.set_forkserver_preload([work.__module__, "torch._dynamo"])
    process: BaseProcess = context.Process(
        target=_with_environment, args=(dict(os.environ), work, *arguments)
    )
    # multiprocessing would run the user's script again in each worker, and the sweep with it.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script
    return process


def _with_environment(
    variables: dict[str, str], work: Callable[..., None], *arguments: Any
) -> None:
    """The server keeps the environment that it started with."""
    os.environ.clear()
    os.environ.update(variables)
    work(*arguments)
