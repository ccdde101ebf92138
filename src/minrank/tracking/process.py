"""Runs the W&B client in a process of its own, which can be given up on."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from minrank.store.out import OutFolder

# These would put every run under one id, or attach to a notebook's own W&B service.
_NOT_INHERITED = (
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_SERVICE",
    "WANDB_NAME",
)


class Stalled(Exception):
    pass


class ClientProcess:
    """Its output is read line by line; its errors go to wandb/client.log."""

    def __init__(self, kind: str | None = None) -> None:
        """It only imports, until `begin`. With a `kind` of result, it imports that one's code too."""
        # A killed client cannot remove its own temporary files.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "minrank.tracking.standby", *([kind] if kind else [])],
            env=self._environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def begin(self, sweep: OutFolder, purpose: str) -> None:
        sweep.wandb.mkdir(exist_ok=True)
        self.log = sweep.wandb / "client.log"
        self.log.touch()
        # Tables are staged under WANDB_DATA_DIR, and an offline run needs them to sync.
        environment = self._environment() | {"WANDB_DATA_DIR": str(sweep.wandb / "data")}
        if purpose == "sync":
            environment["WANDB_MODE"] = "online"
        orders = {
            "out": str(sweep.path),
            "purpose": purpose,
            "log": str(self.log.absolute()),
            "working_folder": str(Path.cwd()),
            "environment": environment,
        }
        self.tell(json.dumps(orders))

    def _environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        # Looking a run up makes folders under WANDB_DIR. A run that is opened names its own place.
        scratch = {"TMPDIR": self._scratch.name, "WANDB_DIR": self._scratch.name}
        return {"WANDB_ERROR_REPORTING": "false"} | inherited | scratch | {"WANDB_SILENT": "true"}

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def lines(self, timeout: float) -> Iterator[str]:
        """Yield its output until it ends. Raises Stalled after `timeout` seconds of silence."""
        try:
            while line := self._lines.get(timeout=timeout):
                yield line.decode(errors="replace").strip()
        except queue.Empty:
            raise Stalled from None

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def kill(self) -> None:
        assert self._process.stdin
        if not self.has_ended():
            kill_descendants(self._process.pid)
            self._process.kill()
        self._process.wait()
        self._process.stdin.close()
        self._scratch.cleanup()

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as output:
            for line in output:
                self._lines.put(line)
        self._lines.put(b"")


_standing_by: list[ClientProcess] = []


@contextmanager
def head_start(points: Sequence[Mapping[str, object]], kind: str) -> Iterator[None]:
    """Let the client import W&B while this process imports torch, and a core is idle.

    Later, it would take those seconds from the training.
    """
    uses_wandb = any(point.get("logger._target_") == "minrank.WandbLogger" for point in points)
    if uses_wandb and "torch" not in sys.modules:
        with suppress(OSError):
            _standing_by.append(ClientProcess(kind))
    try:
        yield
    finally:
        while _standing_by:
            _standing_by.pop().kill()


def idle_client() -> ClientProcess:
    return _standing_by.pop() if _standing_by else ClientProcess()


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
