"""Writes into a folder without losing the user's work.

A file that minrank did not write, or that was changed since, is renamed before its name is used
again. Only a folder of files that belong together, such as a shrunk model, stops the command.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from minrank.errors import MinrankError, WriteError
from minrank.store.files import encoded, remove, write_atomic

FileContents = Mapping[Path, bytes | str]

_CHUNK = 2**20
_MOST_NAMED = 3
# Earlier releases kept no record, and these differ each time that they are written.
_OURS_UNLESS_RECORDED = ("summary.json", "report.html")


class OwnedFiles:
    """The record has a line for each version of a file that was written here.

    A line is added before its file is, and never taken out. So no kill, and no second command,
    leaves a file of ours without its line.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, folder / ".written"
        self._lines: set[bytes] = set()
        self._read()

    def _read(self) -> None:
        with suppress(FileNotFoundError):
            self._lines.update(self.record.read_bytes().splitlines())

    def write(self, files: FileContents) -> None:
        """A file that already holds what would be written counts as ours, whoever wrote it."""
        changed = [path for path in files if self.holds_changes(path)]
        self._add(self._line(path, [encoded(data)]) for path, data in files.items())
        for path, data in files.items():
            if path in changed and self.holds_changes(path):
                set_aside(path)
            write_atomic(path, data)

    def holds_changes(self, path: Path) -> bool:
        if path.name in _OURS_UNLESS_RECORDED and not self.knows(path):
            return False
        return path.is_file() and not self._is_ours(path)

    def knows(self, path: Path) -> bool:
        """Whether any version of this file is on record."""
        return any(line.endswith(self._name(path)) for line in self._lines)

    def claim_files(self, paths: Iterable[Path]) -> None:
        """Count these files as ours as they now are."""
        self._add(self._line_of_file(path, path) for path in paths)

    def require_folder(self, folder: Path) -> None:
        """A file that was added to a folder may rest on the rest, as an adapter does on its model."""
        paths = [folder] if folder.is_file() else _entries(folder)
        if names := sorted(str(path) for path in paths if not self._is_ours(path)):
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            raise MinrankError(
                f"{', '.join(names[:_MOST_NAMED])}{more}: minrank replaces only what it wrote and "
                f"is unchanged. Move or delete {'them' if names[1:] else 'it'}, then run the "
                "command again."
            )

    def replace_folder(self, folder: Path, draft: Path) -> None:
        """Put the files of `draft` in the place of those of `folder`."""
        self.require_folder(folder)
        new = [path for path in draft.rglob("*") if path.is_file()]
        targets = [folder / path.relative_to(draft) for path in new]
        self._add(map(self._line_of_file, targets, new))
        for old in _entries(folder):
            remove(old)
        for path, target in zip(new, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)

    def _is_ours(self, path: Path) -> bool:
        if path.is_symlink():
            return False
        if (line := self._line_of_file(path, path)) not in self._lines:
            # Another command may have written it just now.
            self._read()
        return line in self._lines

    def _line_of_file(self, path: Path, source: Path) -> bytes:
        with source.open("rb") as file:
            is_table = path.suffix == ".csv"
            return self._line(
                path, [file.read()] if is_table else iter(partial(file.read, _CHUNK), b"")
            )

    def _line(self, path: Path, chunks: Iterable[bytes]) -> bytes:
        """Line endings do not count, since git changes them. Nor does a table's format version."""
        digest = hashlib.sha256()
        for chunk in chunks:
            chunk = chunk.replace(b"\r", b"")
            if path.suffix == ".csv" and re.match(rb".*,format\n", chunk):
                chunk = re.sub(rb",\d+\n", b"\n", chunk)
            digest.update(chunk)
        return digest.hexdigest().encode() + self._name(path)

    def _name(self, path: Path) -> bytes:
        return f" {path.relative_to(self.folder).as_posix()!a}".encode()

    def _add(self, lines: Iterable[bytes]) -> None:
        if not (new := set(lines) - self._lines):
            return
        try:
            with self.record.open("ab") as file:
                # The last line may have been cut short.
                file.write(b"".join(b"\n" + line for line in sorted(new)))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteError.of(self.record, error) from error
        self._lines |= new


def write_derived(path: Path, text: str) -> None:
    """Write a file at the top of an `out` folder."""
    OwnedFiles(path.parent).write({path: text})


def remove_derived(path: Path) -> None:
    (set_aside if OwnedFiles(path.parent).holds_changes(path) else remove)(path)


def set_aside(path: Path) -> None:
    """Free the name of a file that may hold the user's work."""
    if not path.is_file():
        return remove(path)
    names = (path.with_stem(f"{path.stem}.kept-{number}") for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        path.rename(kept)
    except OSError as error:
        raise WriteError(
            f"Cannot rename {path}: {error.strerror}. Move it away, then run the command again."
        ) from error
    print(f"{path} may hold changes of yours, so it is kept as {kept.name}.", file=sys.stderr)


def _entries(folder: Path) -> list[Path]:
    """What file managers and Python leave behind is neither in the way nor removed."""
    return [
        path
        for path in folder.rglob("*")
        if (path.is_symlink() or not path.is_dir())
        and not any(
            part.startswith((".", "__pycache__")) for part in path.relative_to(folder).parts
        )
    ]
