"""Finds and reads the results under one folder, and nothing outside it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from minrank.dashboard.cache import SweepCache
from minrank.errors import MinrankError, counted
from minrank.reports.labels import describe
from minrank.reports.stored import Contents, contents_of
from minrank.reports.sweep import Sweep
from minrank.reports.tables import shared_settings
from minrank.reports.verdict import Verdict, statements
from minrank.results.files import read_json
from minrank.results.out import WITH_RUNS, OutFolder
from minrank.results.run import is_faulty

_OWN_FOLDERS = ("runs", "wandb", "slurm", "figures", "tables")
_MOST_VERDICTS = 4


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    kind: str = ""
    created: str = ""
    state: str
    about: str = ""
    runs: int | None = None
    trained_rank: str = ""
    verdicts: list[str]


class Library:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise MinrankError(
                f"{root} is not a folder. Give one that holds results, such as outputs."
            )
        self.root = root.resolve()
        self._sweeps = SweepCache()

    def entries(self) -> list[Entry]:
        names = list(self._names())
        self._sweeps.keep_only({self.root / name for name in names})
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

    def sweep(self, name: str) -> Sweep:
        return self._sweeps.read(self.folder(name))

    def contents(self, name: str) -> Contents:
        return contents_of(self.folder(name), self._sweeps.read)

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

    def _entry(self, name: str) -> Entry:
        try:
            folder = self.folder(name)
            manifest, running = folder.read_manifest(), folder.is_locked()
            if manifest["kind"] in WITH_RUNS:
                entry = _sweep_entry(name, self._sweeps.read(folder))
            else:
                summary = read_json(folder.summary) if folder.summary.exists() else {}
                entry = Entry(
                    name=name,
                    state="finished" if summary.get("complete") else "unfinished",
                    verdicts=[str(summary.get("sentence", ""))],
                )
        except MinrankError as error:
            return Entry(name=name, state="unreadable", verdicts=[str(error)])
        return replace(
            entry,
            kind=str(manifest["kind"]),
            created=str(manifest.get("created", ""))[:19].replace("T", " "),
            state="running" if running else entry.state,
        )


def _sweep_entry(name: str, sweep: Sweep) -> Entry:
    shared = shared_settings(sweep)
    verdicts = [_brief(verdict) for verdict in sweep.verdicts]
    if len(verdicts) > _MOST_VERDICTS:
        verdicts[_MOST_VERDICTS - 1 :] = [
            f"... and {len(verdicts) - _MOST_VERDICTS + 1} more verdicts."
        ]
    if sweep.pending:
        verdicts.append(f"Waiting for {counted(len(sweep.pending), 'run')}.")
    ranks = sorted({v.smallest_solving_rank or 0 for v in sweep.verdicts} - {0})
    flawed = sweep.damaged or any(map(is_faulty, sweep.runs))
    return Entry(
        name=name,
        state="has problems" if flawed else "finished" if sweep.complete else "unfinished",
        about=describe({key: shared[key] for key in ("model", "task") if key in shared}),
        runs=len(sweep.runs),
        trained_rank=" to ".join(map(str, dict.fromkeys(ranks[:1] + ranks[-1:]))),
        verdicts=verdicts,
    )


def _brief(verdict: Verdict) -> str:
    said = [
        f"{kind} {text}" for kind, text in statements(verdict.sentence) if kind != "Checkpoint:"
    ]
    return f"{describe(verdict.settings)}: {' '.join(said).strip()}".removeprefix(": ")
