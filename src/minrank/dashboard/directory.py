"""Finds and reads the results under one folder, and nothing outside it."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from minrank.config.catalog import Settings
from minrank.config.run_settings import SHA, deciding
from minrank.errors import MinrankError
from minrank.render.results import Listing, Results, State, open_results
from minrank.store.out import OutFolder

_OWN_FOLDERS = ("runs", "wandb", "slurm", "figures", "tables")

_SECONDS_BETWEEN_ASKING_SLURM = 5


@dataclass(frozen=True, kw_only=True)
class FolderEntry:
    name: str
    state: State
    listing: Listing
    kind: str = ""
    created: str = ""
    about: str = ""
    command: str = ""
    comparable: bool = False
    records: list[Settings] = field(default_factory=list)
    """The settings and results of each run, or the settings of work that has no runs."""
    setting_keys: list[str] = field(default_factory=list)
    """Those of the records' keys that are settings which decide a result."""


class ResultsDirectory:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise MinrankError(f"{root} is not a folder. Give one that holds results.")
        self.root = root.resolve()
        self._cache = _ResultsCache()

    def entries(self) -> list[FolderEntry]:
        names = list(self._names())
        self._cache.keep_only({self.root / name for name in names})
        return sorted(map(self._entry, names), key=lambda entry: entry.created, reverse=True)

    def folder(self, name: str) -> OutFolder:
        """A link could lead anywhere, so none is followed."""
        path = Path(os.path.normpath(self.root / name))
        try:
            inside = (
                path.is_relative_to(self.root)
                and path.resolve() == path
                and (path / "minrank.json").exists()
            )
        except (OSError, ValueError, RuntimeError):
            inside = False
        if not inside:
            raise MinrankError(f"There are no results named {name} in this folder.")
        return OutFolder.open(path, follow_links=False)

    def results(self, name: str) -> Results:
        return self._cache.open(self.folder(name))

    def _names(self) -> Iterator[str]:
        for parent, folders, files in os.walk(self.root):
            is_result = "minrank.json" in files
            folders[:] = [
                f
                for f in folders
                if not f.startswith(".") and not (is_result and f in _OWN_FOLDERS)
            ]
            if is_result:
                yield Path(parent).relative_to(self.root).as_posix()

    def _entry(self, name: str) -> FolderEntry:
        try:
            results = self.results(name)
            manifest, runs = results.folder.read_manifest(), results.runs()
            settings = deciding(runs[0].run.settings) if runs else results.settings()
            return FolderEntry(
                name=name,
                state=results.state(),
                listing=results.listing(),
                kind=str(manifest["kind"]),
                created=str(manifest.get("created", ""))[:19].replace("T", " "),
                about=results.about(),
                command=next(map(str, filter(None, reversed(results.folder.commands()))), ""),
                comparable=results.comparable,
                records=[own.record for own in runs] or [settings],
                setting_keys=[key for key in settings if not key.endswith((SHA, "start_from"))],
            )
        except MinrankError as error:
            listing = Listing(state="unreadable", verdicts=[str(error)])
            return FolderEntry(name=name, state=listing.state, listing=listing)


class _ResultsCache:
    """Keeps what was read between requests, since a page and each of its charts ask for the same.

    It needs no lock: at worst, two requests both read a folder that is not held yet.
    """

    def __init__(self) -> None:
        self._held: dict[Path, tuple[list[object], float, Results]] = {}

    def open(self, folder: OutFolder) -> Results:
        # Taken first, so that a file that changes during the reading is read again next time.
        stamps = _stamps(folder)
        held, read_at, results = self._held.get(folder.path, (None, 0.0, None))
        is_old = time.monotonic() - read_at > _SECONDS_BETWEEN_ASKING_SLURM
        if results is None or held != stamps or (is_old and results.changes_unseen()):
            results = open_results(folder)
            self._held[folder.path] = stamps, time.monotonic(), results
        return results

    def keep_only(self, paths: Collection[Path]) -> None:
        # Another request may add to it meanwhile, hence the copy.
        self._held = {path: held for path, held in self._held.copy().items() if path in paths}


def _stamps(folder: OutFolder) -> list[object]:
    """Return something that changes whenever the reading of this folder would."""
    records = [*sorted(folder.path.glob("*.json")), *folder.slurm.glob("jobs.json")]
    stamps: list[object] = [_stamp(file) for file in records]
    with suppress(OSError), os.scandir(folder.path / "runs") as runs:
        for run in runs:
            stamps.append((run.name, run.is_symlink()))
            with suppress(OSError), os.scandir(run) as files:
                stamps += [(file.name, file.is_symlink() or _stamp(file)) for file in files]
    return stamps


def _stamp(file: os.PathLike[str]) -> tuple[int, ...] | None:
    try:
        found = os.lstat(file)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
