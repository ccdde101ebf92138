"""The command's side of W&B. Nothing here can fail a sweep or hold up its results."""

import json
import shlex
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from minrank.errors import MinrankError, counted, first_line
from minrank.store.out import OutFolder, nearby
from minrank.tracking.ledger import is_unsynced
from minrank.tracking.loggers import WandbLogger
from minrank.tracking.process import ClientProcess, Stalled, idle_client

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
