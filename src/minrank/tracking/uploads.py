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
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, count
from typing import Any

import wandb

from minrank.config.catalog import Settings
from minrank.errors import MinrankError, first_line
from minrank.render.results import Results
from minrank.store.files import DamagedFile, read_as, write_json
from minrank.store.sharing import for_sharing
from minrank.tracking.loggers import WandbLogger
from minrank.tracking.publisher import Orders, unsynced
from minrank.tracking.server import Destination, Server

_AT_ONCE, _MOST_STUCK, _MOST_SUFFIXES = 8, 64, 20
_POLL_SECONDS = 0.3
_YEAR_SECONDS = 365 * 24 * 3600.0


@dataclass(frozen=True, kw_only=True)
class _Receipt:
    """What was sent to W&B for one key: wandb/published/KEY.json."""

    digest: str | None = None
    """A hash of what was published. None until all of it was taken."""
    destination: Destination | None = None
    id: str | None = None
    """The id that this folder took on the server. None if the run has only been offline."""


@dataclass(frozen=True)
class _Upload:
    thread: threading.Thread
    started: float


class Uploads:
    """A subclass knows what one kind of folder holds.

    A *key* names something to publish, such as a `run_id`. It is also the id in W&B, if that is free.
    """

    def __init__(self, results: Results, orders: Orders, mode: str) -> None:
        self.results, self.folder = results, results.folder
        self.purpose, self.mode = orders.purpose, mode
        self.trials = {trial.run_id: trial for trial in orders.trials}
        self.manifest = self.folder.read_manifest()
        self.logger = WandbLogger(**self.manifest["wandb"] or {})
        self.group = f"{self.manifest['name'][:100]}-{self.manifest['id'][:6]}"
        self._has_failed = False
        self._server = Server(lambda reason: say(trouble=reason))
        self._uploads: dict[str, _Upload] = {}
        self._opened: dict[str, tuple[str, _Receipt]] = {}

    def follow(self) -> None:
        """Publish what has appeared while the command is still working."""

    def finish(self) -> None:
        """Publish the rest."""
        raise NotImplementedError

    def publish(self, finish: threading.Event) -> None:
        """Follow the folder until `finish`, and wait until all is taken. The command may give up."""
        # The command's patience with the server starts here, after the imports.
        say(mode=self.mode)
        while not finish.wait(_POLL_SECONDS):
            self.follow()
        self.follow()
        self.finish()
        while waiting := self._under_way():
            say(waiting=list(waiting))
            while len(self._under_way()) == len(waiting):
                time.sleep(0.02)
        # This would wait for a run that was opened and then failed.
        if not self._has_failed:
            wandb.teardown()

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
                self._has_failed = True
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

    def _read_receipt(self, key: str) -> _Receipt | None:
        with suppress(DamagedFile):
            return read_as(_Receipt, self.folder.wandb / "published" / f"{key}.json")
        return None

    def _write_receipt(self, key: str, receipt: _Receipt) -> None:
        write_json(self.folder.wandb / "published" / f"{key}.json", asdict(receipt))

    def _published(self, key: str) -> str | None:
        """Return the digest of what need not be published again."""
        if (receipt := self._read_receipt(key)) is None:
            return None
        if self.purpose == "sync" and unsynced(self.folder, receipt.id or key):
            return None
        # Where no destination was noted, a command sends the run again, under the same id.
        if receipt.destination or self.purpose == "follow":
            return receipt.digest if receipt.destination == self._destination(receipt) else None
        return receipt.digest

    def _is_wanted(self, key: str) -> bool:
        """After a command with logger=csv, only what an earlier one began is W&B's."""
        return self.manifest["wandb"] is not None or bool(self._read_receipt(key))

    def _destination(self, earlier: _Receipt | None) -> Destination:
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
                self._write_receipt(key, _Receipt(destination=destination, id=run_id))
                if self._server.claim(destination, run_id):
                    return run_id
        raise MinrankError(f"the server takes no id for run {key}. Choose another logger.project")

    def _open(self, key: str, name: str, job_type: str, config: Settings) -> wandb.Run:
        earlier = self._read_receipt(key) or _Receipt()
        destination = self._destination(earlier)
        run_id = earlier.id if earlier.destination == destination else None
        trial = self.trials.get(key)
        if trial and trial.wandb_id:
            run_id = trial.wandb_id
        elif self.mode == "online":
            run_id = self._take_id(key, destination, run_id)
        config = for_sharing(config) | (trial.parameters if trial else {})
        receipt = _Receipt(destination=destination, id=run_id)
        self._write_receipt(key, receipt)
        for pattern in (key, f"{key}-{self.manifest['id'][:6]}*"):
            for stale in list(self.folder.wandb.glob(f"*run-*-{pattern}")):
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
            # This process's machine and code say nothing about the run. W&B may rename `x_` keys.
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
        self._opened[run.id] = key, receipt
        return run

    def _close(self, run: wandb.Run, digest: str, exit_code: int) -> None:
        url = run.project_url if self.mode == "online" else None
        key, receipt = self._opened.pop(run.id)
        run.finish(exit_code=exit_code)
        self._write_receipt(key, replace(receipt, digest=digest))
        say(taken=key, url=url)


def with_sortable_keys(summary: Mapping[str, Any]) -> dict[str, Any]:
    """W&B can sort and filter only by a key of letters, digits and underscores.

    >>> with_sortable_keys({"rank (lr=0.1)": 4, "rank (lr=0,1)": 8})
    {'rank_lr_0_1': 4, 'rank_lr_0_1_2': 8}
    """
    values: dict[str, Any] = {}
    for key, value in summary.items():
        plain = "_".join(re.findall(r"\w+", key, re.ASCII))
        names = chain([plain], (f"{plain}_{number}" for number in count(2)))
        values[next(name for name in names if name not in values)] = value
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
