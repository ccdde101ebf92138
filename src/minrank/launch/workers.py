"""Trains stacks in worker processes, which start with torch and Lightning already imported.

A fork is cheapest, and keeps the user's classes and the data that are already built. But once anything
has woken CUDA's driver, even `torch.cuda.is_available()`, torch fails in a fork, on the CPU too.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

import torch

from minrank.config.run_settings import RunSettings
from minrank.constructors import is_unimportable
from minrank.errors import MinrankError, WriteError
from minrank.store.out import OutFolder
from minrank.store.provenance import provenance
from minrank.training import interrupts
from minrank.training.events import Emit
from minrank.training.run_state import store_failure
from minrank.training.runner import train_runs

_TRIAL_SECONDS = 60.0

Forker = Callable[..., BaseProcess]
"""Starts a process that calls a function, which comes first, with the other arguments."""


@dataclass(frozen=True)
class RunGroup:
    """A stack, or a run that trains alone."""

    specs: Sequence[RunSettings]
    stacked: bool


@dataclass(frozen=True)
class _Worker:
    group: RunGroup
    device: torch.device
    process: BaseProcess


def can_fork() -> bool:
    """Forking is unsafe on macOS, and absent on Windows."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def run_in_workers(
    groups: Sequence[RunGroup], slots: Sequence[torch.device], folder: OutFolder, emit: Emit
) -> None:
    """Give each group a process of its own, one for each slot at a time. One slot is this process."""
    specs = [spec for group in groups for spec in group.specs]
    forker = _forker_for(specs, slots[0], emit) if len(slots) > 1 else None
    if forker is None:
        for group in groups:
            train_runs(group.specs, folder, slots[0], emit, stacked=group.stacked)
        return
    provenance()  # It is cached, so that no fork has to work it out.
    queue, free = deque(groups), list(slots)
    working: dict[Connection, _Worker] = {}
    with interrupts.deferred():
        try:
            while working or (queue and not interrupts.requested()):
                while queue and free and not interrupts.requested():
                    working |= _start(forker, queue.popleft(), free.pop(), folder)
                if interrupts.requested():
                    for worker in working.values():
                        worker.process.terminate()
                for pipe in wait(list(working), timeout=0.2):
                    assert isinstance(pipe, Connection)
                    try:
                        message = pipe.recv()
                    except (EOFError, OSError):
                        worker = working.pop(pipe)
                        worker.process.join()
                        free.append(worker.device)
                        queue.extend(_left_behind(worker, folder, emit))
                        continue
                    if isinstance(message, WriteError):
                        raise message
                    emit(message)
        finally:
            for worker in working.values():
                worker.process.kill()
                worker.process.join()


def _start(
    forker: Forker, group: RunGroup, device: torch.device, folder: OutFolder
) -> dict[Connection, _Worker]:
    receive, send = multiprocessing.Pipe(duplex=False)
    process = forker(_work, group, device, folder, send)
    send.close()
    return {receive: _Worker(group, device, process)}


def _work(group: RunGroup, device: torch.device, folder: OutFolder, pipe: Connection) -> None:
    # OpenMP's threads do not survive a fork, and asking for them again can hang.
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        try:
            train_runs(group.specs, folder, device, pipe.send, stacked=group.stacked)
        except WriteError as error:
            pipe.send(error)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _left_behind(worker: _Worker, folder: OutFolder, emit: Emit) -> list[RunGroup]:
    """After a process died, try its runs one by one, so that only the run at fault fails."""
    specs = [spec for spec in worker.group.specs if not folder.run(spec.run_id).result.exists()]
    code = worker.process.exitcode or 0
    # A clean exit with runs left means that a signal stopped the worker. They stay pending.
    if not specs or not code or interrupts.requested():
        return []
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    if len(worker.group.specs) > 1:
        emit(f"A worker {how}. Its {len(specs)} unfinished runs are tried one at a time.")
        return [RunGroup([spec], worker.group.stacked) for spec in specs]
    guess = ", which may mean too little memory" if code == -signal.SIGKILL else ""
    store_failure(specs[0], folder, emit, f"its process {how}{guess}")
    return []


def _forker_for(specs: Sequence[RunSettings], device: torch.device, emit: Emit) -> Forker | None:
    """Return how to start these runs' workers, or None if only this process can train them."""
    if not torch.cuda.is_initialized() and _a_fork_can_train(device):
        return _fork_this_process
    if not any(map(_names_a_scripts_class, specs)):
        return _fork_a_fresh_process
    emit(
        "Training in this process alone: it has started CUDA, and other processes cannot import "
        "a class from a script or notebook. Move the class to a module to train in parallel."
    )
    return None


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
        torch.set_num_threads(1)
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
    context = multiprocessing.get_context("forkserver")
    # Each worker's first optimizer would import the second, which takes seconds.
    context.set_forkserver_preload([work.__module__, "torch._dynamo"])
    process = context.Process(target=_with_environment, args=(dict(os.environ), work, *arguments))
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
