"""The command's side of W&B. Nothing here can fail a sweep or hold up its results."""

import json
import os
import queue
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from minrank.errors import MinrankError, counted, first_line
from minrank.store.out import OutFolder, nearby
from minrank.tracking.loggers import WandbLogger

# The client inherits none of the agent's own variables, which would hold for every run in `out`.
_VARIABLE = "MINRANK_AGENT_TRIAL"


@dataclass(frozen=True)
class Trial:
    run_id: str
    sweep_id: str
    wandb_id: str | None
    parameters: dict[str, Any]
    """What the sweep proposed. It reads them back from the run's config."""


def is_under_agent() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


@contextmanager
def joining_agent(run_id: str) -> Iterator[None]:
    """Have a client that starts inside publish this run as the agent's."""
    ids = os.environ["WANDB_SWEEP_ID"], os.environ.get("WANDB_RUN_ID")
    os.environ[_VARIABLE] = json.dumps(asdict(Trial(run_id, *ids, _proposed())), default=str)
    try:
        yield
    finally:
        del os.environ[_VARIABLE]


def trial_of(run_id: str) -> Trial | None:
    trial = Trial(**json.loads(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None
    return trial if trial and trial.run_id == run_id else None


def _proposed() -> dict[str, Any]:
    file = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    written = yaml.safe_load(file.read_bytes()) if file.is_file() else None
    return {k: v.get("value") for k, v in (written or {}).items() if isinstance(v, dict)}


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


Note = Callable[[str], None]

# Offline work waits on no server, only on imports and the disk.
_OFFLINE_TIMEOUT = 60.0
_MOST_NAMED = 3


class Publisher:
    """Copies runs to W&B as their files appear, from when it is made until `finish`."""

    def __init__(self, sweep: OutFolder, *, offline: bool = False) -> None:
        self.sweep, self.offline = sweep, offline
        self.client = None
        if sweep.read_manifest()["wandb"] is not None:
            self.client = _Client(sweep, "offline" if offline else "follow")

    def finish(self, note: Note) -> None:
        """Publish what is left and the summary. What the server does not take is kept offline."""
        if self.client is None:
            return
        client = self.client.wait()
        was_online = client.mode == "online"
        if client.problem and client.mode != "offline" and not self.offline:
            note(f"W&B did not take every run ({client.problem}). The rest are kept offline.")
            client = _Client(self.sweep, "offline").wait()
        if client.problem:
            note(f"W&B failed ({client.problem}). The local results do not depend on it.")
        elif client.url:
            note(f"W&B: {client.url}")
        if unsynced(self.sweep) and client.mode != "disabled":
            command = f"minrank report {shlex.quote(nearby(self.sweep.path))} sync=true"
            login = "" if was_online else "wandb login && "
            note(f"W&B runs are offline. To sync them: {login}{command}")

    def close(self) -> None:
        if self.client:
            self.client.close()


def is_unsynced(run: Path) -> bool:
    """`wandb sync` leaves a mark on what it has uploaded."""
    return run.name.startswith("offline-") and not any(run.glob("*.wandb.synced"))


def unsynced(sweep: OutFolder) -> list[Path]:
    return sorted(filter(is_unsynced, sweep.wandb.glob("offline-run-*")))


def sync(sweep: OutFolder, note: Note) -> None:
    """Upload what the server lacks, and give up when that stops making progress.

    The runs are logged afresh from the stored results. `wandb sync` could change no id, and finds a
    table only where the folder once was.
    """
    if sweep.read_manifest()["wandb"] is None and not unsynced(sweep):
        raise MinrankError(
            "These results were made with logger=csv, and have no W&B runs. Run their command again with "
            "logger=wandb and the same out; nothing is computed twice."
        )
    client = _Client(sweep, "sync").wait()
    if client.problem:
        _Client(sweep, "offline").wait()
        left = len(unsynced(sweep))
        raise MinrankError(
            f"W&B did not take {left} of {left + client.taken} runs ({client.problem}). "
            "They are kept, to be synced again."
        )
    note(f"Synced {counted(client.taken, 'W&B run')}." + (f" {client.url}" if client.url else ""))
    if orphans := unsynced(sweep):
        note(
            f"Left {counted(len(orphans), 'offline run')} whose stored results are damaged or gone. "
            f"To upload one as it is: wandb sync {shlex.quote(nearby(orphans[0]))}"
        )


class _Client:
    """A process of `tracking/client.py`, and what it has reported."""

    def __init__(self, folder: OutFolder, purpose: str) -> None:
        self.folder = folder
        self.timeout = WandbLogger(**folder.read_manifest()["wandb"] or {}).timeout
        self.mode: str | None = None
        self.url: str | None = None
        self.problem: str | None = None
        self.taken = 0
        self._process: ClientProcess | None = None
        try:
            self._process = idle_client()
            self._process.begin(folder, purpose)
        except OSError as error:
            self.close()
            self._process, self.problem = None, first_line(error)

    def wait(self) -> "_Client":
        if self._process is None:
            return self
        self._process.tell("finish")
        state: dict[str, Any] = {}
        try:
            self._listen(self._process, state)
            self.problem = state.get("problem")
        except Stalled:
            self.problem = state.get("problem") or self._why_stalled(state)
        finally:
            self.close()
        return self

    def close(self) -> None:
        if self._process:
            self._process.kill()

    @property
    def _patience(self) -> float:
        return self.timeout if self.mode == "online" else _OFFLINE_TIMEOUT

    def _listen(self, process: ClientProcess, state: dict[str, Any]) -> None:
        progressed = time.monotonic()
        while not state.get("done"):
            left = max(0, progressed + self._patience - time.monotonic())
            line = next(process.lines(left), None)
            if line is None:
                state.setdefault("problem", f"its client ended early; see {process.log}")
                return
            if line.startswith('{"minrank"'):
                news = json.loads(line)["minrank"]
                state |= {key: value for key, value in news.items() if value is not None}
                self.mode, self.url = state.get("mode"), state.get("url")
                self.taken += "taken" in news
                if not news.keys() & {"trouble", "waiting"}:
                    progressed = time.monotonic()
                    state.pop("trouble", None)

    def _why_stalled(self, state: dict[str, Any]) -> str:
        text = f"no progress for {self._patience:g} s"
        if 0 < len(waiting := state.get("waiting", [])) <= _MOST_NAMED:
            text += f" on {', '.join(waiting)}"
        if self.mode == "online":
            text += f": {state.get('trouble') or self._last_retry() or 'the server did not answer'}"
        return text

    def _last_retry(self) -> str | None:
        """While the client repeats a request for an open run, only its log tells why."""
        with suppress(OSError, ValueError):
            logs = self.folder.wandb.glob("run-*/logs/debug-internal.log")
            newest = max(logs, key=lambda log: log.stat().st_mtime)
            for event in map(json.loads, reversed(newest.read_bytes().splitlines())):
                if "retrying" in event.get("msg", ""):
                    status = f"the server answered {event['status']}: " if "status" in event else ""
                    return f"{status}{event.get('body') or event.get('error')}"[:300]
        return None
