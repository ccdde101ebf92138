"""Trains each run as a job of a Hydra launcher plugin. The jobs share the command's `out`.

A job writes only its own run's folder. The command waits, and then makes the tables and W&B runs.
"""

import logging
import multiprocessing
import os
import re
import sys
import threading
import time
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from minrank.config.complete import Hashes, complete
from minrank.config.run_settings import TrainerSettings
from minrank.launch.local import Basic, Stacked
from minrank.launch.plan import Hardware, Launcher, PlannedRun, announce_ended, require_one_node
from minrank.launch.workers import require_importable
from minrank.limits import available_memory
from minrank.store.out import OutFolder
from minrank.training.events import Emit, Event

if TYPE_CHECKING:
    from minrank.config.jobs import PluginLauncher

_POLL_SECONDS = 0.5
_log = logging.getLogger(__name__)


class ThroughPlugin(Launcher):
    def __init__(self, name: str, plugin: "PluginLauncher") -> None:
        self.name, self.plugin, self.settings = name, plugin, plugin.settings()
        self.is_basic = str(self.settings["_target_"]).endswith(".BasicLauncher")

    def memory(self) -> int:
        gigabytes = self.settings.get("mem_gb")
        return int(gigabytes * 2**30) if isinstance(gigabytes, int | float) else available_memory()

    def hardware(self, trainer: TrainerSettings) -> Hardware:
        if re.search("Basic|Joblib|LocalLauncher", str(self.settings["_target_"])):
            return Basic().hardware(trainer)
        require_one_node(trainer)
        asked = any(value for key, value in self.settings.items() if re.search("gpu|gres", key))
        return Hardware.of_a_job(trainer, has_gpus=asked)

    def check(self, runs: Sequence[PlannedRun]) -> None:
        if not self.is_basic:
            require_importable((run.spec for run in runs), f"A job of hydra/launcher={self.name}")

    def launch(self, runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit) -> None:
        task = _TrainOne(runs, folder.path, stacked=not self.is_basic)
        Basic().refuse_queued(runs, folder)
        if self.is_basic:
            task.emit = emit
            self.plugin.launch(self._overrides(runs), task, folder.path)
            return
        ended = threading.Event()
        watcher = threading.Thread(target=_watch, args=(runs, folder, emit, ended), daemon=True)
        watcher.start()
        try:
            self.plugin.launch(self._overrides(runs), task, folder.path)
        finally:
            ended.set()
            watcher.join()

    def _overrides(self, runs: Sequence[PlannedRun]) -> list[list[str]]:
        """Return what Hydra records for each run's job. A search makes runs that no one typed."""
        from minrank.config.arguments import as_text  # It imports Hydra, which is slow.

        hashes: Hashes = {}
        jobs = [(complete(job.point, hashes), job.overrides) for job in self.plugin.jobs]
        typed = {spec.run_id: overrides for spec, overrides in reversed(jobs)}
        for spec in (run.spec for run in runs if run.spec.run_id not in typed):
            choices = spec.model.name, spec.task.name
            alike = (job for job in jobs if (job[0].model.name, job[0].task.name) == choices)
            near, overrides = next(alike, jobs[0])
            typed[spec.run_id] = overrides + [
                f"++{key}={as_text(value)}"
                for key, value in spec.flat.items()
                if value != near.flat.get(key) and key not in ("model", "task", "optimizer")
            ]
        return [typed[run.spec.run_id] for run in runs]


class _TrainOne:
    """What each job calls. It is sent to every job, so it holds ids and not settings."""

    def __init__(self, runs: Sequence[PlannedRun], out: Path, *, stacked: bool) -> None:
        self.runs = [(run.spec.run_id, run.model_bytes, run.gpu_bytes) for run in runs]
        self.out, self.stacked, self.command = out, stacked, os.getpid()
        self.import_path = [str(Path(entry).absolute()) for entry in sys.path]
        self.emit: Emit = _note

    def __call__(self, index: int) -> Any:
        sys.path += [entry for entry in self.import_path if entry not in sys.path]
        # This names the process that started a worker, even if that has since been killed.
        if (parent := multiprocessing.parent_process()) and parent.pid == self.command:
            _end_with(self.command)
        run_id, model_bytes, gpu_bytes = self.runs[index]
        folder = OutFolder(self.out)
        files = folder.run(run_id)
        # A cluster job outlives a killed command, and may still have this run when it is resumed.
        with FileLock(files.path / ".lock"):
            if not files.result.exists():
                spec = files.read_settings()
                launcher = Stacked(workers=1) if self.stacked else Basic()
                run = PlannedRun(spec, model_bytes, 0, gpu_bytes=gpu_bytes)
                launcher.train([run], folder, self.emit, turn=_turn(index) if self.stacked else 0)
        result = files.read_result()
        return result and result.objective


def _turn(job: int) -> int:
    """The workers of a pool are numbered in a row, and each keeps to one GPU for all its jobs."""
    numbered = re.search(r"\d+$", multiprocessing.current_process().name)
    return int(numbered[0]) if numbered else job


def _note(event: Event) -> None:
    if isinstance(event, str):
        _log.info(event)


@cache
def _end_with(parent: int) -> None:
    """A worker would otherwise train on after its command was killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _watch(
    runs: Sequence[PlannedRun], folder: OutFolder, emit: Emit, ended: threading.Event
) -> None:
    waiting, is_last_look = {run.spec.run_id for run in runs}, False
    while not is_last_look:
        is_last_look = ended.wait(_POLL_SECONDS + len(waiting) / 1000)
        waiting -= announce_ended(waiting, folder, emit)
