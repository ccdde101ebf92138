"""The command's side of W&B. Nothing here can fail a command or hold up its results.

W&B's library may wait on its server for ever, so it runs in a process of its own, `client.py`, which
can be given up on.
"""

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
from typing import IO, Any, Literal

import psutil
import yaml

from minrank.errors import MinrankError, counted, first_line
from minrank.store.out import OutFolder, nearby
from minrank.tracking.loggers import WandbLogger

Note = Callable[[str], None]
Purpose = Literal["follow", "offline", "sync"]
"""To publish beside a command that makes results, to keep the rest on disk, or to upload that."""

# Offline work waits on no server, only on imports and the disk.
_OFFLINE_TIMEOUT = 60.0
_MOST_NAMED = 3
# These would put every run under one id, or attach to a notebook's own W&B service.
_NOT_INHERITED = (
    "WANDB_RUN_ID",
    "WANDB_RESUME",
    "WANDB_SWEEP_ID",
    "WANDB_SWEEP_PARAM_PATH",
    "WANDB_SERVICE",
    "WANDB_NAME",
)


@dataclass(frozen=True)
class AgentTrial:
    """Under `wandb agent`, the command's run is the one that the agent announced to its sweep."""

    run_id: str
    sweep_id: str
    wandb_id: str | None
    parameters: dict[str, Any]
    """What the sweep proposed. It reads them back from the run's config."""


@dataclass(frozen=True)
class Orders:
    """What the client is told once its folder is known, which may be long after it started."""

    out: str
    purpose: Purpose
    trials: list[AgentTrial]
    working_folder: str
    environment: dict[str, str]


_trials: list[AgentTrial] = []
_standing_by: list["_Client"] = []


class Publisher:
    """Copies runs to W&B as their files appear, from when it is made until `finish`."""

    def __init__(self, folder: OutFolder, *, offline: bool = False) -> None:
        self.folder, self.offline = folder, offline
        self.client = None
        if folder.read_manifest()["wandb"] is not None:
            self.client = _begin(folder, "offline" if offline else "follow")

    def finish(self, note: Note) -> None:
        """Publish what is left and the summary. What the server does not take is kept offline."""
        if self.client is None:
            return
        client = self.client.wait()
        was_online = client.mode == "online"
        if client.problem and client.mode != "offline" and not self.offline:
            note(f"W&B did not take every run ({client.problem}). The rest are kept offline.")
            client = _begin(self.folder, "offline").wait()
        if client.problem:
            note(f"W&B failed ({client.problem}). The local results do not depend on it.")
        elif client.url:
            note(f"W&B: {client.url}")
        if unsynced(self.folder) and client.mode != "disabled":
            command = f"minrank report {shlex.quote(nearby(self.folder.path))} sync=true"
            login = "" if was_online else "wandb login && "
            note(f"W&B runs are offline. To sync them: {login}{command}")

    def close(self) -> None:
        if self.client:
            self.client.close()


def sync(folder: OutFolder, note: Note) -> None:
    """Upload what the server lacks, and give up when that stops making progress.

    The runs are logged afresh from the stored results. `wandb sync` could change no id, and finds a
    table only where the folder once was.
    """
    if folder.read_manifest()["wandb"] is None and not unsynced(folder):
        raise MinrankError(
            "These results were made with logger=csv, and have no W&B runs. Run their command "
            "again with logger=wandb and the same out; nothing is computed twice."
        )
    client = _begin(folder, "sync").wait()
    if client.problem:
        _begin(folder, "offline").wait()
        left = len(unsynced(folder))
        raise MinrankError(
            f"W&B did not take {left} of {left + client.taken} runs ({client.problem}). "
            "They are kept, to be synced again."
        )
    note(f"Synced {counted(client.taken, 'W&B run')}." + (f" {client.url}" if client.url else ""))
    if orphans := unsynced(folder):
        note(
            f"Left {counted(len(orphans), 'offline run')} whose stored results are damaged or gone. "
            f"To upload one as it is: wandb sync {shlex.quote(nearby(orphans[0]))}"
        )


def unsynced(folder: OutFolder, wandb_id: str = "*") -> list[Path]:
    """Return the offline runs that lack the mark which `wandb sync` leaves."""
    runs = folder.wandb.glob(f"offline-run-*-{wandb_id}")
    return sorted(run for run in runs if not any(run.glob("*.wandb.synced")))


def is_under_agent() -> bool:
    return bool(os.environ.get("WANDB_SWEEP_ID"))


@contextmanager
def joining_agent(run_id: str) -> Iterator[None]:
    """Have a client that begins inside publish this run as the agent's."""
    file = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    written = yaml.safe_load(file.read_bytes()) if file.is_file() else None
    proposed = {k: v.get("value") for k, v in (written or {}).items() if isinstance(v, dict)}
    ids = os.environ["WANDB_SWEEP_ID"], os.environ.get("WANDB_RUN_ID")
    _trials.append(AgentTrial(run_id, *ids, proposed))
    try:
        yield
    finally:
        _trials.pop()


@contextmanager
def head_start(points: Sequence[Mapping[str, object]], kind: str) -> Iterator[None]:
    """Let the client import W&B while this process imports torch, and a core is idle.

    W&B is the default logger, and its import would otherwise take seconds from every short sweep.
    """
    uses_wandb = any(point.get("logger._target_") == "minrank.WandbLogger" for point in points)
    if uses_wandb and "torch" not in sys.modules:
        _standing_by.append(_Client(kind))
    try:
        yield
    finally:
        while _standing_by:
            _standing_by.pop().close()


def _begin(folder: OutFolder, purpose: Purpose) -> "_Client":
    client = _standing_by.pop() if _standing_by else _Client()
    client.begin(folder, purpose)
    return client


class _Client:
    """A process of `client.py`, and what it has reported. Its errors go to wandb/client.log."""

    def __init__(self, kind: str = "") -> None:
        """It only imports until `begin`. With a `kind` of result, it imports that one's code too."""
        self.mode: str | None = None
        self.url: str | None = None
        self.problem: str | None = None
        self.taken = 0
        self._folder: OutFolder | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        try:
            # A killed client cannot remove its own temporary files.
            self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            self._errors = Path(self._scratch.name, "errors")
            with self._errors.open("wb") as errors:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", "minrank.tracking.client", kind],
                    env=self._environment(),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    bufsize=0,
                    start_new_session=True,
                )
        except OSError as error:
            self.problem = first_line(error)
        else:
            threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def begin(self, folder: OutFolder, purpose: Purpose) -> None:
        if self._process is None:
            return
        self._folder = folder
        self._timeout = WandbLogger(**folder.read_manifest()["wandb"] or {}).timeout
        # Tables are staged under WANDB_DATA_DIR, and an offline run needs them to sync.
        environment = self._environment() | {"WANDB_DATA_DIR": str(folder.wandb / "data")}
        if purpose == "sync":
            environment["WANDB_MODE"] = "online"
        trials = _trials if purpose == "follow" else []
        orders = Orders(str(folder.path), purpose, trials, str(Path.cwd()), environment)
        self._tell(json.dumps(asdict(orders), default=str))

    def wait(self) -> "_Client":
        """Have it publish the rest, and end it when it is done or has stopped making progress."""
        if self._process and self._folder:
            self._tell("finish")
            try:
                self.problem = self._listen(self._folder)
            finally:
                self.close()
        return self

    def close(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        if process.poll() is None:
            kill_descendants(process.pid)
            process.kill()
        process.wait()
        assert process.stdin
        process.stdin.close()
        if self._folder:
            with suppress(OSError):
                self._folder.wandb.mkdir(exist_ok=True)
                with (self._folder.wandb / "client.log").open("ab") as log:
                    log.write(self._errors.read_bytes())
        self._scratch.cleanup()

    def _environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        # Looking a run up makes folders under WANDB_DIR. A run that is opened names its own place.
        scratch = {"TMPDIR": self._scratch.name, "WANDB_DIR": self._scratch.name}
        return {"WANDB_ERROR_REPORTING": "false"} | inherited | scratch | {"WANDB_SILENT": "true"}

    def _tell(self, line: str) -> None:
        assert self._process and self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def _read(self, output: IO[bytes]) -> None:
        with output:
            for line in output:
                self._lines.put(line)
        self._lines.put(b"")

    def _listen(self, folder: OutFolder) -> str | None:
        """Take in its reports until the last, and return its problem if it had one."""
        state: dict[str, Any] = {}
        progressed = time.monotonic()
        while not state.get("done"):
            patience = self._timeout if self.mode == "online" else _OFFLINE_TIMEOUT
            try:
                line = self._lines.get(timeout=max(0, progressed + patience - time.monotonic()))
            except queue.Empty:
                return state.get("problem") or _why_stalled(folder, state, patience)
            if not line:
                state.setdefault(
                    "problem", f"its client ended early; see {folder.wandb}/client.log"
                )
                break
            if line.startswith(b'{"minrank"'):
                news = json.loads(line)["minrank"]
                state |= {key: value for key, value in news.items() if value is not None}
                self.mode, self.url = state.get("mode"), state.get("url")
                self.taken += "taken" in news
                if not news.keys() & {"trouble", "waiting"}:
                    progressed = time.monotonic()
                    state.pop("trouble", None)
        return state.get("problem")


def _why_stalled(folder: OutFolder, state: dict[str, Any], seconds: float) -> str:
    text = f"no progress for {seconds:g} s"
    if 0 < len(waiting := state.get("waiting", [])) <= _MOST_NAMED:
        text += f" on {', '.join(waiting)}"
    if state.get("mode") == "online":
        text += f": {state.get('trouble') or _last_retry(folder) or 'the server did not answer'}"
    return text


def _last_retry(folder: OutFolder) -> str | None:
    """While W&B repeats a request for an open run, only its log tells a rate limit from an outage."""
    with suppress(OSError, ValueError):
        logs = folder.wandb.glob("run-*/logs/debug-internal.log")
        newest = max(logs, key=lambda log: log.stat().st_mtime)
        for event in map(json.loads, reversed(newest.read_bytes().splitlines())):
            if "retrying" in event.get("msg", ""):
                status = f"the server answered {event['status']}: " if "status" in event else ""
                return f"{status}{event.get('body') or event.get('error')}"[:300]
    return None


def kill_descendants(pid: int) -> None:
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
