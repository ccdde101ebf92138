"""Trains stacks in worker processes, which start with torch and Lightning already imported."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess

import torch

from minrank.config.run_settings import RunSettings
from minrank.errors import WriteError
from minrank.launch.forking import Forker, forker_for
from minrank.store.out import OutFolder
from minrank.store.provenance import provenance
from minrank.training import interrupts
from minrank.training.events import Emit
from minrank.training.run_state import store_failure
from minrank.training.runner import train_runs


@dataclass(frozen=True)
class Job:
    specs: Sequence[RunSettings]
    stacked: bool


@dataclass(frozen=True)
class _Worker:
    job: Job
    device: torch.device
    process: BaseProcess


def can_fork() -> bool:
    """Forking is unsafe on macOS, and absent on Windows."""
    return sys.platform == "linux" and not multiprocessing.current_process().daemon


def run_in_workers(
    jobs: Sequence[Job], slots: Sequence[torch.device], sweep: OutFolder, emit: Emit
) -> None:
    """Give each job a process of its own, one for each slot at a time."""
    provenance()
    forker = forker_for([spec for job in jobs for spec in job.specs], slots[0])
    if forker is None:
        emit(
            "Training in this process alone: it has started CUDA, and other processes cannot import "
            "a class from a script or notebook. Move the class to a module to train in parallel."
        )
        for job in jobs:
            train_runs(job.specs, sweep, slots[0], emit, stacked=job.stacked)
        return
    queue, free = deque(jobs), list(slots)
    working: dict[Connection, _Worker] = {}
    with interrupts.deferred():
        try:
            while working or (queue and not interrupts.requested()):
                while queue and free and not interrupts.requested():
                    working |= _start(forker, queue.popleft(), free.pop(), sweep)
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
                        queue.extend(_left_behind(worker, sweep, emit))
                        continue
                    if isinstance(message, WriteError):
                        raise message
                    emit(message)
        finally:
            for worker in working.values():
                worker.process.kill()
                worker.process.join()


def _start(
    forker: Forker, job: Job, device: torch.device, sweep: OutFolder
) -> dict[Connection, _Worker]:
    receive, send = multiprocessing.Pipe(duplex=False)
    process = forker(_work, job, device, sweep, send)
    send.close()
    return {receive: _Worker(job, device, process)}


def _work(job: Job, device: torch.device, sweep: OutFolder, pipe: Connection) -> None:
    # OpenMP's threads do not survive a fork, and asking for them again can hang.
    torch.set_num_threads(1)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(KeyboardInterrupt):
        try:
            train_runs(job.specs, sweep, device, pipe.send, stacked=job.stacked)
        except WriteError as error:
            pipe.send(error)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _left_behind(worker: _Worker, sweep: OutFolder, emit: Emit) -> list[Job]:
    """After a process died, try its runs one by one, so that only the run at fault fails."""
    specs = [spec for spec in worker.job.specs if not sweep.run(spec.run_id).result.exists()]
    code = worker.process.exitcode or 0
    # A clean exit with runs left means that a signal stopped the worker. They stay pending.
    if not specs or not code or interrupts.requested():
        return []
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    if len(worker.job.specs) > 1:
        emit(f"A worker {how}. Its {len(specs)} unfinished runs are tried one at a time.")
        return [Job([spec], worker.job.stacked) for spec in specs]
    guess = ", which may mean too little memory" if code == -signal.SIGKILL else ""
    store_failure(specs[0], sweep, emit, f"its process {how}{guess}")
    return []
