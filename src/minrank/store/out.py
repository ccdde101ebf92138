"""The `out` folder of a command: its manifest, its runs and its baselines."""

import hashlib
import itertools
import json
import os
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from minrank.config.catalog import Settings
from minrank.config.run_settings import (
    TASK_SIZES,
    Current,
    RunSettings,
    identifying,
    outdated_key,
    subject,
    why_superseded,
)
from minrank.errors import MinrankError
from minrank.limits import Positive
from minrank.registry import KINDS
from minrank.store.files import (
    WRONG_CONTENTS,
    DamagedFile,
    parsed,
    read_as,
    read_json,
    remove_half_written,
    write_json,
)
from minrank.store.provenance import Invocation, current_invocation
from minrank.store.run import Run, RunFolder, RunSoFar

PathName = str | os.PathLike[str]
Fits = dict[str, dict[str, float]]
"""For `constant` and `linear`: the metric on the `validation` and `test` part, and the test `loss`."""
Times = dict[str, list[float]]
"""For two runs' ids with a space between, the seconds of a forward pass of each."""

_SHARED_FILES = ("results.csv", "summary.json", "report.html")
_READ_BACK = {
    *("minrank.json", "summary.json", "report.html", "search.json", "comparison.json"),
    *("audit.json", "certificate.json", "runs", "texts"),
}
HOW_TO_REPAIR = "Run its command again, with the same out, to repair it."
# Asking whether a folder is locked takes its lock, which another thread that asks would see.
_probing = threading.Lock()


@dataclass
class _WandbKeys:
    project: str | None
    entity: str | None
    tags: list[str]
    timeout: Positive


@dataclass
class _Manifest:
    id: str
    name: str
    kind: str
    wandb: _WandbKeys | None
    commands: list[Invocation | None] = field(default_factory=list)
    current: dict[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Superseded:
    """A run, finished or not, in whose place a command with the same keys takes another."""

    run: RunSoFar
    reason: str


@dataclass
class StoredRuns:
    runs: list[Run] = field(default_factory=list)
    pending: dict[str, RunSettings] = field(default_factory=dict)
    damaged: list[str] = field(default_factory=list)
    superseded: list[Superseded] = field(default_factory=list)
    """These are in none of the above."""


class OutFolder:
    """Holds every run that any command put there. Tables and pages are derived from those."""

    def __init__(self, path: Path, follow_links: bool = True) -> None:
        self.follow_links = follow_links
        """False is for browsing many folders: nothing is read through a link, and no weights at all."""
        self.path = path.expanduser().absolute()
        self.manifest = self.path / "minrank.json"
        self.table = self.path / "results.csv"
        self.summary = self.path / "summary.json"
        self.report = self.path / "report.html"
        self.log = self.path / "sweep.log"
        self.wandb = self.path / "wandb"
        self.slurm = self.path / "slurm"

    @classmethod
    def create(
        cls, out: Path | None, name: str, kind: str, files: Sequence[str] = ()
    ) -> "OutFolder":
        """Make `out`, or a new folder under outputs/, unless it holds other work.

        `files` are those that this kind of result writes, besides the table, summary and report.
        """
        try:
            folder = cls(out or _new_folder(name))
            folder.path.mkdir(parents=True, exist_ok=True)
            taken = [name for name in (*_SHARED_FILES, *files) if (folder.path / name).exists()]
        except (OSError, ValueError, RuntimeError) as error:
            raise _unwritable(out or Path("outputs"), error) from error
        if taken and not folder.manifest.exists() and not folder._held_kind():
            raise MinrankError(
                f"{folder.path} has a {taken[0]} that is not from minrank, and it would be "
                "overwritten. Choose another out."
            )
        if (held := folder._held_kind()) and held != kind:
            raise MinrankError(
                f"{folder.path} holds the results of another command ({held}). Choose another out."
            )
        return folder

    def _held_kind(self) -> str | None:
        """Where minrank.json is lost or damaged, our own summary.json still tells."""
        with suppress(DamagedFile):
            return str(self.read_manifest()["kind"])
        with suppress(MinrankError):
            summary = read_json(self.summary)
            if "complete" in summary and summary.get("kind") in tuple(KINDS):
                return str(summary["kind"])
        return None

    @classmethod
    def open(cls, out: Path, follow_links: bool = True) -> "OutFolder":
        folder = cls(out, follow_links)
        folder.refuse_links(folder.path, _READ_BACK)
        if not folder.manifest.is_file():
            if folder._held_kind():
                raise MinrankError(
                    f"{DamagedFile(folder.manifest, 'it is missing')} {HOW_TO_REPAIR}"
                )
            raise MinrankError(
                f"{out} has no minrank.json. Give the folder that a command used as out."
            )
        try:
            folder.read_manifest()
        except DamagedFile as error:
            raise MinrankError(f"{error} {HOW_TO_REPAIR}") from error
        return folder

    @contextmanager
    def locked(self, waiting: Callable[[str], None]) -> Iterator[None]:
        """Let one command at a time add runs. The lock ends with its process, however that ends."""
        lock = FileLock(self.path / ".lock")
        try:
            try:
                lock.acquire(timeout=0)
            except Timeout:
                waiting(f"Another command is using {self.path}. Waiting for it to end.")
                lock.acquire()
        except OSError as error:
            raise _unwritable(self.path, error) from error
        try:
            remove_half_written(self.path)
            yield
        finally:
            lock.release()

    def is_locked(self) -> bool:
        """Whether a command is working here now."""
        file = self.path / ".lock"
        try:
            with _probing, FileLock(file, timeout=0) if file.exists() else nullcontext():
                return False
        except OSError as error:
            return isinstance(error, Timeout)

    def read_manifest(self) -> dict[str, Any]:
        manifest = read_json(self.manifest)
        parsed(_Manifest, self.manifest, manifest)
        return manifest

    def write_manifest(self, kind: str, wandb: dict[str, Any] | None = None) -> None:
        try:
            manifest = self.read_manifest()
        except DamagedFile:
            created = datetime.now().astimezone().isoformat(timespec="seconds")
            manifest = {"id": uuid.uuid4().hex[:12], "name": self.path.name, "created": created}
        latest, stored = current_invocation(), manifest.get("commands", [])
        earlier = parsed(list[Invocation | None], self.manifest, stored)
        # A command that is given again moves to the end, and keeps its runs.
        commands = sorted(
            [*earlier, *[latest] * (latest not in earlier)], key=lambda c: c == latest
        )
        manifest |= {"kind": kind, "wandb": wandb}
        self._write_commands(manifest, commands)

    def record_runs(self, run_ids: Collection[str]) -> None:
        """Note that the latest command asked for these runs, so that it can be offered to go on with them."""
        commands = self.commands()
        if commands and (latest := commands[-1]) and not {*run_ids} <= {*latest.runs}:
            commands[-1] = replace(latest, runs=sorted({*latest.runs, *run_ids}))
            self._write_commands(self.read_manifest(), commands)

    def _write_commands(self, manifest: dict[str, Any], commands: list[Invocation | None]) -> None:
        write_json(self.manifest, manifest | {"commands": [c and asdict(c) for c in commands]})

    def make_current(self, runs: Sequence[RunSettings]) -> None:
        """Let these runs supersede those that other code made of their model, task or training."""
        before = self._current()
        recorded = {name.partition(" ")[0] for name in before}
        asked = {
            subject(spec.flat, key): spec.flat.get(key)
            for spec in runs
            for key in spec.derived_keys
            if key in spec.flat or key in recorded
        }
        current = {**before, **{k: v for k, v in asked.items() if v or k in before}}
        if current != before:
            write_json(self.manifest, self.read_manifest() | {"current": current})

    def _current(self) -> Current:
        """Without it, runs that differ in a derived key still get verdicts of their own."""
        with suppress(MinrankError):
            return dict(self.read_manifest().get("current", {}))
        return {}

    def commands(self) -> list[Invocation | None]:
        """Return those that worked here, the latest last. None is a call from Python."""
        return read_as(_Manifest, self.manifest).commands

    def run(self, run_id: str) -> RunFolder:
        """A run that was stored under a class's private path keeps the id which that gave it."""
        path = self.path / "runs" / run_id
        if not path.exists():
            path = self.path / "runs" / self._former_ids.get(run_id, run_id)
        return RunFolder(path)

    @cached_property
    def _former_ids(self) -> dict[str, str]:
        former = {}
        folders = [RunFolder(self.path / "runs" / name) for name in self.run_ids()]
        for folder in sorted(folders, key=lambda folder: folder.result.exists()):
            with suppress(MinrankError):
                self._refuse_links_in_run(folder)
                former[folder.read_settings().run_id] = folder.path.name
        return former

    def _is_repeat(self, run: RunSoFar) -> bool:
        """Whether a command finds another folder for these settings."""
        with suppress(*WRONG_CONTENTS):
            return self.run(RunSettings.from_flat(run.settings).run_id).path != run.folder
        return False

    def run_ids(self) -> list[str]:
        return sorted(path.name for path in (self.path / "runs").glob("*/"))

    def read(self) -> StoredRuns:
        contents, current = StoredRuns(), self._current()
        found: list[RunSoFar] = []
        for folder in map(self.run, self.run_ids()):
            try:
                self._refuse_links_in_run(folder)
                if any(file.exists() for file in (folder.result, folder.config, folder.history)):
                    found.append(folder.read_so_far())
            except DamagedFile as error:
                contents.damaged.append(f"{error} {HOW_TO_REPAIR}")
            except MinrankError as error:
                contents.damaged.append(str(error))
        identities = [json.dumps(identifying(run.settings), sort_keys=True) for run in found]
        counts = Counter(identities)
        for run, identity in zip(found, identities, strict=True):
            if key := outdated_key(run.settings, current):
                contents.superseded.append(Superseded(run, why_superseded(run.settings, key)))
            elif counts[identity] > 1 and self._is_repeat(run):
                contents.superseded.append(Superseded(run, "the same run is stored twice"))
            elif run.result:
                # Its measurements still hold, whatever became of its other files.
                contents.runs.append(run.result)
                try:
                    damage = run.files.damage(run.result, read_weights=self.follow_links)
                    contents.damaged += [f"{error} {HOW_TO_REPAIR}" for error in damage]
                except MinrankError as error:
                    contents.damaged.append(str(error))
            else:
                contents.pending[run.run_id] = RunSettings.from_flat(run.settings)
        return contents

    def read_run(self, run_id: str) -> RunSoFar:
        """Read a run, finished or not."""
        folder = self.run(run_id)
        if not run_id.isalnum() or not (folder.result.exists() or folder.config.exists()):
            raise MinrankError(f"There is no run {run_id} in {self.path.name}.")
        self._refuse_links_in_run(folder)
        return folder.read_so_far()

    def refuse_links(self, folder: Path, names: Collection[str] | None = None) -> None:
        """When browsing, raise if a folder is a link, or holds one under `names` (by default, any)."""
        if self.follow_links:
            return
        links = [str(folder)] if folder.is_symlink() else []
        with suppress(OSError), os.scandir(folder) as entries:
            links += [e.path for e in entries if e.is_symlink() and (not names or e.name in names)]
        if links:
            raise MinrankError(f"{links[0]} is a link, and the dashboard follows none.")

    def _refuse_links_in_run(self, folder: RunFolder) -> None:
        read = (folder.result, folder.config, folder.history, folder.scores, folder.error)
        self.refuse_links(folder.path, [file.name for file in read])


def out_path(out: PathName | None) -> Path | None:
    """An empty name is usually an unset shell variable, and would mean the working folder."""
    if out == "":
        raise MinrankError("out is empty. Name a folder, or leave it out for a new one.")
    return None if out is None else Path(out)


def nearby(path: Path) -> str:
    """Return a path from the working folder if it lies inside it."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def new_folder_name(name: str) -> Path:
    return Path("outputs", f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}")


def _new_folder(name: str) -> Path:
    path = first = new_folder_name(name)
    first.parent.mkdir(exist_ok=True)
    for attempt in itertools.count(2):
        try:
            path.mkdir()
            break
        except FileExistsError:
            path = first.with_name(f"{first.name}_{attempt}")
    return path


def _unwritable(path: Path, error: Exception) -> MinrankError:
    reason = (
        "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", error)
    )
    return MinrankError(f"Cannot write to out={path}: {reason}. Choose another out.")


def baselines_folder(out: OutFolder) -> OutFolder:
    """Its runs are the controls of a sweep, which are no part of the grid that was asked for."""
    out.refuse_links(out.path, ["baselines"])
    return OutFolder(out.path / "baselines", out.follow_links)


def fits_file(out: OutFolder, settings: Settings) -> Path:
    """Runs that meet the same parts of the same data share one."""
    data = {
        key: value
        for key, value in identifying(settings).items()
        if key.startswith("task.") or key in (*TASK_SIZES, "trainer.validation")
    }
    name = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
    return baselines_folder(out).path / f"{name}.json"


def write_fits(out: OutFolder, settings: Settings, fits: Fits) -> None:
    write_json(fits_file(out, settings), {"fits": fits}, sealed=True)


def read_fits(out: OutFolder, settings: Settings) -> Fits | None:
    file = fits_file(out, settings)
    if not file.exists():
        return None
    out.refuse_links(file.parent, [file.name])
    return parsed(Fits, file, read_json(file).get("fits"))


def write_times(out: OutFolder, times: Times) -> None:
    write_json(baselines_folder(out).path / "times.json", {"times": times}, sealed=True)


def read_times(out: OutFolder) -> Times:
    """Return none from a damaged file, so that they are measured again."""
    file = baselines_folder(out).path / "times.json"
    with suppress(DamagedFile):
        if file.exists() and not file.is_symlink():
            return parsed(Times, file, read_json(file).get("times"))
    return {}
