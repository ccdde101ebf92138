"""Opens and closes the W&B runs of one `out` folder, several at a time."""

import hashlib
import json
import os
import re
import shutil
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import wandb

from minrank.config.catalog import Settings
from minrank.errors import MinrankError, first_line
from minrank.store.out import OutFolder
from minrank.store.sharing import for_sharing
from minrank.tracking import publisher as agent
from minrank.tracking import server as ledger
from minrank.tracking.loggers import WandbLogger
from minrank.tracking.server import Destination, Entry, Server

_AT_ONCE, _MOST_STUCK, _MOST_SUFFIXES = 8, 64, 20
_YEAR_SECONDS = 365 * 24 * 3600.0


@dataclass(frozen=True)
class _Upload:
    thread: threading.Thread
    started: float


class Uploads:
    """A subclass knows what one kind of folder holds.

    A *key* names something to publish, such as a `run_id`. It is also the id in W&B, if that is free.
    """

    def __init__(self, folder: OutFolder, mode: str) -> None:
        self.folder, self.mode = folder, mode
        self.manifest = folder.read_manifest()
        self.logger = WandbLogger(**self.manifest["wandb"] or {})
        self.group = f"{self.manifest['name'][:100]}-{self.manifest['id'][:6]}"
        self.purpose = "follow"
        """What the client was started for. See `tracking/client.py`."""
        self.failed: set[str] = set()
        self._server = Server(lambda reason: say(trouble=reason))
        self._uploads: dict[str, _Upload] = {}
        self._opened: dict[str, tuple[str, Entry]] = {}

    def follow(self) -> None:
        """Publish what has appeared while the command is still working."""

    def finish(self) -> None:
        """Publish the rest."""
        raise NotImplementedError

    def wait(self) -> None:
        """Wait until everything is taken. Giving up is for the command to do."""
        while waiting := self._under_way():
            say(waiting=list(waiting))
            while len(self._under_way()) == len(waiting):
                time.sleep(0.02)

    def _start(self, key: str, publish: Callable[[], object]) -> None:
        """Publish in the background, after any earlier work on this key."""
        self._drain(_AT_ONCE - 1)
        earlier = self._uploads.get(key)

        def work() -> None:
            if earlier:
                earlier.thread.join()
            try:
                publish()
            except Exception as error:
                self.failed.add(key)
                say(problem=first_line(error))

        self._uploads[key] = _Upload(threading.Thread(target=work, daemon=True), time.monotonic())
        self._uploads[key].thread.start()

    def _under_way(self) -> dict[str, _Upload]:
        self._uploads = {k: own for k, own in self._uploads.items() if own.thread.is_alive()}
        return self._uploads

    def _drain(self, left: int) -> None:
        """Wait until at most `left` uploads are under way, not counting those that seem stuck."""
        while True:
            uploads, since = self._under_way(), time.monotonic() - self.logger.timeout / 3
            moving = [own for own in uploads.values() if own.started > since]
            if len(moving) <= left and len(uploads) - len(moving) <= _MOST_STUCK:
                return
            time.sleep(0.005)

    def _published(self, key: str) -> str | None:
        """Return the digest of what need not be published again."""
        entry = ledger.read_entry(self.folder, key)
        if entry is None or entry.destination not in (None, self._destination(entry)):
            return None
        folders = ledger.run_folders(self.folder, entry.id or key)
        if self.purpose == "sync" and any(map(agent.is_unsynced, folders)):
            return None
        return entry.digest

    def _is_wanted(self, key: str) -> bool:
        """After a command with logger=csv, only what an earlier one began is W&B's."""
        return self.manifest["wandb"] is not None or bool(ledger.read_entry(self.folder, key))

    def _destination(self, earlier: Entry | None) -> Destination:
        """`minrank report` may run without the WANDB_PROJECT of the command, and moves no run."""
        usual = Destination("minrank")
        if self.purpose != "follow" and earlier and earlier.destination:
            usual = earlier.destination
        return Destination(
            self.logger.project or os.environ.get("WANDB_PROJECT") or usual.project,
            self.logger.entity or os.environ.get("WANDB_ENTITY") or usual.entity,
            list(self.logger.tags) or usual.tags,
        )

    def _take_id(self, key: str, destination: Destination, held: str | None) -> str:
        """Return the first id that is neither deleted nor another folder's. `held` was taken before."""
        suffixed = f"{key}-{self.manifest['id'][:6]}"
        ids = [key, suffixed, *(f"{suffixed}-{n}" for n in range(2, _MOST_SUFFIXES))]
        for run_id in ids[ids.index(held) if held in ids else 0 :]:
            group = self._server.group_of(destination, run_id)
            if group in (None, self.group) or (run_id == held and not group):
                # Noted first, since a new run has no group to be known by until it is opened.
                ledger.write_entry(self.folder, key, Entry(destination=destination, id=run_id))
                if self._server.claim(destination, run_id):
                    return run_id
        raise MinrankError(f"the server takes no id for run {key}. Choose another logger.project")

    def _open(self, key: str, name: str, job_type: str, config: Settings) -> wandb.Run:
        earlier = ledger.read_entry(self.folder, key) or Entry()
        destination = self._destination(earlier)
        run_id = earlier.id if earlier.destination == destination else None
        trial = agent.trial_of(key) if self.purpose == "follow" else None
        if trial and trial.wandb_id:
            run_id = trial.wandb_id
        elif self.mode == "online":
            run_id = self._take_id(key, destination, run_id)
        config = for_sharing(config) | (trial.parameters if trial else {})
        entry = Entry(destination=destination, id=run_id)
        ledger.write_entry(self.folder, key, entry)
        for pattern in (key, f"{key}-{self.manifest['id'][:6]}*"):
            for stale in ledger.run_folders(self.folder, pattern):
                shutil.rmtree(stale)
        run = wandb.init(
            id=run_id or key,
            name=name,
            job_type=job_type,
            dir=self.folder.path,
            group=self.group,
            project=destination.project,
            entity=destination.entity,
            tags=destination.tags or None,
            config={key: value for key, value in config.items() if not key.endswith("._target_")},
            reinit="create_new",
            # The machine and the code of this process say nothing about the run.
            settings=wandb.Settings(
                mode=self.mode,  # type: ignore[arg-type]
                sweep_id=trial.sweep_id if trial else None,
                init_timeout=_YEAR_SECONDS,
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_disable_machine_info=True,
                x_save_requirements=False,
            ),
        )
        self._opened[run.id] = key, entry
        return run

    def _close(self, run: wandb.Run, digest: str, exit_code: int) -> None:
        url = run.project_url if self.mode == "online" else None
        key, entry = self._opened.pop(run.id)
        run.finish(exit_code=exit_code)
        ledger.write_entry(self.folder, key, replace(entry, digest=digest))
        say(taken=key, url=url)


def with_sortable_keys(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Repeat each value under a name that W&B can sort and filter by, if its own is not one.

    >>> with_sortable_keys({"rank (lr=0.1)": 4, "rank (lr=0,1)": 8})
    {'rank (lr=0.1)': 4, 'rank (lr=0,1)': 8, 'rank_lr_0_1': 4, 'rank_lr_0_1_2': 8}
    """
    values = dict(summary)
    for key, value in summary.items():
        if not (key.isascii() and key.isidentifier()):
            name = plain = re.sub(r"^(?=\d|$)", "_", "_".join(re.findall(r"\w+", key, re.ASCII)))
            count = 1
            while name in values:
                count += 1
                name = f"{plain}_{count}"
            values[name] = value
    return values


def table_of(rows: Sequence[Mapping[str, Any]]) -> wandb.Table:
    columns: list[str | int] = list(dict.fromkeys(key for row in rows for key in row))
    data = [[row.get(str(column)) for column in columns] for row in rows]
    return wandb.Table(columns=columns, data=data, allow_mixed_types=True)


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def say(**state: Any) -> None:
    """Tell the command. Anything but `trouble` or `waiting` counts as progress."""
    os.write(sys.stdout.fileno(), json.dumps({"minrank": state}).encode() + b"\n")
