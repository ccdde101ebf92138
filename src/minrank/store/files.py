"""Single stored files: atomic writes, their format version, and checksums that show damage.

The checksums find accidents, not forgery.
"""

import csv
import io
import json
import math
import os
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from minrank.errors import MinrankError, WriteError, first_line

FORMAT = 3
"""What is written. `upgrade.py` brings earlier formats up to it."""

_SECONDS_FOR_READERS = 10.0
_CHUNK = 2**20
_TEXT = (".csv", ".yaml")

_T = TypeVar("_T")
_adapter = cache(TypeAdapter)

WRONG_CONTENTS = (
    *(LookupError, TypeError, ValueError, ArithmeticError),
    *(AttributeError, RecursionError, StopIteration),
)
"""What code raises when a stored value is not of the kind that was written."""


class DamagedFile(MinrankError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged ({reason}).")
        self.path, self.reason = path, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return DamagedFile, (self.path, self.reason)

    @classmethod
    def unreadable(cls, path: Path, error: Exception) -> "DamagedFile":
        missing = isinstance(error, FileNotFoundError)
        return cls(path, "it is missing" if missing else first_line(error))


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Report a failure, in code whose only input is what `path` stores.

    A checksum has vouched for a sealed file, so only one without it may be damaged.
    """
    try:
        yield
    except WRONG_CONTENTS as error:
        if _is_sealed(path):
            raise failed_on_intact(path, error) from error
        raise DamagedFile(path, f"a value is missing or wrong: {first_line(error)}") from error


def failed_on_intact(path: Path, error: Exception) -> MinrankError:
    return MinrankError(
        f"{path} is intact, and yet reading it raised {first_line(error)}. Unless a program "
        "rewrote it, this is a bug in minrank: please report it, with HYDRA_FULL_ERROR=1 set."
    )


def _is_sealed(path: Path) -> bool:
    """A folder is, if the release that wrote it sealed its records."""
    if path.is_dir():
        return any(map(_is_sealed, [*path.glob("*.json"), *path.glob("runs/*/result.json")]))
    with suppress(OSError, *WRONG_CONTENTS):
        contents = json.loads(path.read_bytes())
        return bool(contents.pop("checksum") == _checksum(contents))
    return False


def write_atomic(path: Path, data: bytes | str) -> None:
    """Replace a file so that a reader, or a crash, meets the old contents or the new."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("xb") as file:
                file.write(encoded(data))
                file.flush()
                os.fsync(file.fileno())
            _once_closed(lambda: temporary.replace(path))
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError.of(path, error) from error


def encoded(data: bytes | str) -> bytes:
    return data.encode(errors="backslashreplace") if isinstance(data, str) else data


def _once_closed(change: Callable[[], object]) -> None:
    """Windows will not replace or remove a file while a reader, such as the dashboard, has it open."""
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            change()
            return
        time.sleep(0.02)
    change()


def remove(path: Path) -> None:
    try:
        _once_closed(lambda: path.unlink(missing_ok=True))
    except OSError as error:
        raise WriteError(
            f"Cannot remove {path}: {error.strerror}. Move it away, then run the command again."
        ) from error


def remove_half_written(folder: Path) -> None:
    """Remove what `write_atomic` was writing in a folder when it was killed."""
    for leftover in folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):
        remove(leftover)


def write_json(path: Path, contents: Mapping[str, Any], *, sealed: bool = False) -> None:
    write_atomic(path, json_text(contents, sealed=sealed))


def json_text(contents: Mapping[str, Any], *, sealed: bool = False) -> str:
    """`sealed` adds a `checksum`, by which `read_json` notices any later change."""
    stored = {"format": FORMAT} | _finite(contents)
    if sealed:
        stored["checksum"] = _checksum(json.loads(json.dumps(stored)))
    return json.dumps(stored, indent=1) + "\n"


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = check_format(path, json.loads(path.read_bytes(), parse_constant=_not_json))
        if "checksum" in contents and contents.pop("checksum") != _checksum(contents):
            raise DamagedFile(path, "its contents have changed")
    except (OSError, ValueError, RecursionError) as error:
        raise DamagedFile.unreadable(path, error) from error
    return contents


def read_as(schema: type[_T], path: Path) -> _T:
    """Read a JSON file into a dataclass. Keys that it does not declare are left out."""
    return parsed(schema, path, read_json(path))


def parsed(schema: type[_T], path: Path, contents: object) -> _T:
    """Check what was read from `path` against a type, or raise DamagedFile."""
    try:
        value: _T = _adapter(schema).validate_python(contents)  # type: ignore[arg-type]
    except ValidationError as error:
        wrong = error.errors()[0]
        key = ".".join(map(str, wrong["loc"]))[:100] or "a value"
        state = "missing" if wrong["type"] == "missing" else "wrong"
        raise DamagedFile(path, f"{key} is {state}") from error
    return value


def read_tensors(path: Path, framework: str) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a safetensors file's tensors, for `numpy` or `pt`, and its metadata."""
    try:
        with safe_open(path, framework) as file:
            metadata, names = file.metadata() or {}, file.keys()
            check_format(path, {"format": int(metadata["format"])})
            return {name: file.get_tensor(name) for name in names}, metadata
    except (OSError, SafetensorError, *WRONG_CONTENTS) as error:
        raise DamagedFile(path, first_line(error)) from error


def _not_json(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}")


def _checksum(contents: Mapping[str, Any]) -> int:
    values = {key: value for key, value in contents.items() if key != "format"}
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())


def check_format(path: Path, contents: object) -> dict[str, Any]:
    """Return a stored mapping without its `format`, if this release can read it."""
    if not isinstance(contents, dict) or not isinstance(contents.get("format"), int):
        raise DamagedFile(path, "it has no format version")
    if contents["format"] > FORMAT:
        raise MinrankError(
            f"{path} has format {contents['format']}, and this minrank reads up to {FORMAT}. "
            "Upgrade minrank."
        )
    return {key: value for key, value in contents.items() if key != "format"}


def csv_text(rows: Iterable[Mapping[str, Any]], first: Sequence[str] = ()) -> str:
    """Return the columns `first`, then every other key of the rows, then `format`."""
    rows = list(rows)
    columns = list(dict.fromkeys([*first, *(key for row in rows for key in row)]))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*map(_cell, columns), "format"])
    writer.writerows([*(_cell(row.get(column)) for column in columns), FORMAT] for row in rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    if type(value) is float:  # Nearly every cell of a history is.
        return repr(value) if math.isfinite(value) else ""
    value = _finite(value)
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by null."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


@dataclass(frozen=True)
class Checksum:
    size: int
    crc32: int


def checksum_of(path: Path) -> Checksum:
    """Line endings in text do not count, since git and editors change them."""
    size, crc32, is_text = 0, 0, path.suffix in _TEXT
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_CHUNK):
            if is_text:
                chunk = chunk.replace(b"\r", b"")
            size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
    return Checksum(size, crc32)


def require_unchanged(path: Path, written: Checksum, *, size_only: bool = False) -> None:
    """Raise DamagedFile unless the file is as it was written."""
    try:
        found = Checksum(path.stat().st_size, written.crc32) if size_only else checksum_of(path)
    except OSError as error:
        raise DamagedFile.unreadable(path, error) from error
    if found.size != written.size:
        raise DamagedFile(path, f"it has {found.size:,} bytes, and had {written.size:,}")
    if found != written:
        raise DamagedFile(path, "its contents have changed")


def require_intact_archive(path: Path) -> None:
    """A checkpoint is a zip archive, with a checksum for each tensor that torch does not check."""
    try:
        with zipfile.ZipFile(path) as archive:
            changed = archive.testzip()
    except FileNotFoundError as error:
        raise DamagedFile.unreadable(path, error) from error
    except Exception as error:  # zipfile raises many kinds for a broken archive.
        raise DamagedFile(path, first_line(error)) from error
    if changed:
        raise DamagedFile(path, "its contents have changed")
