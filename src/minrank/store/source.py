"""`out/source`: copies of a user's code. They are for people, and minrank runs none of them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from minrank.config.own_code import codes, source_files
from minrank.config.run_settings import RunSettings
from minrank.store.files import write_atomic
from minrank.store.out import OutFolder, nearby
from minrank.store.run import RunFolder


def keep_source(out: OutFolder, specs: Iterable[RunSettings], runs: OutFolder) -> None:
    """Copy into `out` the source of those runs that lack a copy. Their own folders are in `runs`."""
    copies: dict[str, Path | None] = {}
    for spec in specs:
        if (code := codes(spec.flat)) and not copy_for(run := runs.run(spec.run_id)):
            if (key := json.dumps(code)) not in copies:
                copies[key] = _write_copy(out, source_files(spec.flat))
            if copy := copies[key]:
                upwards = [".."] * len(run.path.relative_to(out.path).parts)
                write_atomic(run.source, "/".join([*upwards, *copy.parts[-2:]]) + "\n")


def _write_copy(out: OutFolder, files: dict[str, str]) -> Path | None:
    """A copy is named by its contents, so none is ever overwritten."""
    name = hashlib.sha256(json.dumps(files, sort_keys=True).encode()).hexdigest()[:12]
    folder = out.path / "source" / name
    for path, text in files.items():
        if not (folder / path).exists():
            write_atomic(folder / path, text)
    return folder if files else None


def copy_for(run: RunFolder) -> Path | None:
    with suppress(OSError, ValueError):
        if (folder := (run.path / run.source.read_text().strip()).resolve()).is_dir():
            return folder
    return None


def where_is_copy(run: RunFolder) -> str:
    """Return a sentence for an error about changed code."""
    if copy := copy_for(run):
        return f"The copy that trained it is in {nearby(copy)}."
    return "The copy that trained it would be under source/ in its out, and is not at hand."
