"""Opens a user's text or table as characters, whatever its encoding, and gzipped or not."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

import chardet

from minrank.errors import MinrankError, first_line

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Given more to choose from, the library takes a table with a few accents for Greek or Thai.
_CODE_PAGES = ["cp1252", "cp1250", "cp1251", "gb18030", "cp932", "cp949"]
_BLOCK = 2**20


@dataclass(frozen=True)
class Decoder:
    path: Path
    encoding: str
    guessed: bool = False
    prefix: str = ""
    """What stands before the key `encoding`, for messages."""

    @classmethod
    def of(cls, path: Path, encoding: str | None, prefix: str) -> "Decoder":
        """With no encoding, the file is read whole to find one."""
        if encoding:
            return cls(path, _known(encoding, prefix), False, prefix)
        with open_bytes(path) as file:
            data = file.read()
        found = _likeliest(data)
        if found is None or (_known(found, prefix) in _CODE_PAGES and _is_mixed(data)):
            raise MinrankError(
                f"{path} is not UTF-8 (see line {_first_bad_line(path, 'utf-8')}): it is binary, "
                "cut short, or in another encoding or a mix. Save it as plain text in UTF-8, or "
                f"name its encoding, as in {prefix}encoding=cp1253."
            )
        name = _known(found, prefix)
        return cls(path, "utf-8" if name in ("ascii", "utf-8-sig") else name, True, prefix)

    @property
    def notes(self) -> list[str]:
        if not self.guessed or self.encoding == "utf-8":
            return []
        return [
            f"{self.path.name} is not UTF-8, and was read as {self.encoding}. "
            f"If that is wrong, set {self.prefix}encoding."
        ]

    def was_misread(self, text: str) -> bool:
        """Whether runs of format 2 garbled this part, as they took any code page for cp1252."""
        if not self.guessed or self.encoding not in _CODE_PAGES:
            return False
        return text.encode(self.encoding, "replace").decode("cp1252", "replace") != text

    @contextmanager
    def open(self, newline: str | None = None) -> Iterator[IO[str]]:
        try:
            with open_bytes(self.path) as file:
                yield io.TextIOWrapper(file, self.encoding, newline=newline)
        except UnicodeError as error:
            raise MinrankError(
                f"Line {_first_bad_line(self.path, self.encoding)} of {self.path} is not "
                f"{self.encoding}: the file is cut short, binary or in another encoding. "
                f"Check {self.prefix}encoding."
            ) from error


def _is_gzipped(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with gzip.open(path) if _is_gzipped(path) else path.open("rb") as file:
            yield cast(IO[bytes], file)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise MinrankError(
            f"{path} is truncated or damaged ({first_line(error)}). Copy or save it again."
        ) from error


def unpacked_size(path: Path, most: int, fix: str) -> int:
    """Return the file's bytes once unpacked. A gzip that holds over `most` is refused.

    They are counted, since the size that gzip stores wraps at 4 GiB and covers only its last member.
    """
    if not _is_gzipped(path):
        return path.stat().st_size
    size = 0
    with open_bytes(path) as file:
        while block := file.read(_BLOCK):
            if (size := size + len(block)) > most:
                raise MinrankError(
                    f"{path} unpacks to over {most / 1e6:,.0f} MB, which is too much for the "
                    f"memory available. {fix}"
                )
    return size


def _likeliest(data: bytes) -> str | None:
    matches = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=_UNICODE + _CODE_PAGES,
        no_match_encoding=None,
    )
    # A few labels can leave a tie, as between niño and nińo. It goes to the commonest code page.
    best = max(matches, key=lambda m: (round(m["confidence"], 4), m["encoding"] == "Windows-1252"))
    return best["encoding"]


def _known(encoding: str, prefix: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError) as error:
        raise MinrankError(
            f"{prefix}encoding={encoding} is not a text encoding. Use one of Python's names, such "
            "as utf-8, cp1251 or gbk."
        ) from error
    return codecs.lookup(encoding).name


def _is_mixed(data: bytes) -> bool:
    """Whether most characters outside ASCII are valid UTF-8, which any code page would garble."""
    text = data.decode(errors="replace")
    return 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore"))


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    # UTF-16 with no byte-order mark fails whatever `errors` says.
    with suppress(UnicodeError), open_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        while block := text.read(_BLOCK):
            good, bad, _ = block.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    return line
