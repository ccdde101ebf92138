"""Reads a text file as people save it, a piece at a time."""

import codecs
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from minrank.errors import MinrankError

_BLOCK = 2**16
_SAVE_AGAIN = "Save it as plain text in UTF-8."
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTAINERS = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\x1f\x8b": "compressed with gzip",
}
_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_MOST_CONTROLS = 0.01
_UNDECODED = re.compile("[\udc80-\udcff]+")
_DECODED = re.compile("[\x80-\ud7ff\ue000-\U0010ffff]")
# Western languages scatter single accents among ASCII letters. Other scripts come in runs.
_LONG_RUN, _MOST_IN_RUNS = 3, 0.3
# Two Windows-1252 characters in a row now and then spell a UTF-8 one.
_CHANCE_UTF8 = 0.02


@dataclass(frozen=True)
class TextFile:
    """A file that is known to hold text. Its encoding and its line endings leave no trace."""

    path: Path
    encoding: str
    characters: int

    @classmethod
    def open(cls, path: Path) -> "TextFile":
        path = path.expanduser()
        try:
            if path.exists() and not path.is_file():
                what = "a folder" if path.is_dir() else "a pipe or a device"
                raise MinrankError(f"{path} is {what}. Give a text file.")
            encoding = _encoding(path)
            return cls(path, encoding, _count(path, encoding))
        except OSError as error:
            raise MinrankError(f"Cannot read {path}: {error.strerror}. Check the path.") from error

    def pieces(self, size: int = _BLOCK) -> Iterator[str]:
        """Yield about `size` characters at a time, broken before a space where there is one."""
        rest = ""
        with self.path.open(encoding=self.encoding) as file:
            while block := file.read(_BLOCK):
                rest, start = _tidy(rest + block), 0
                # The last character may yet gain an accent from the next block.
                while len(rest) - start > size + 1:
                    piece = rest[start : start + size]
                    if (space := piece.rfind(" ", size // 2)) > 0:
                        piece = piece[:space].rstrip() or piece
                    yield piece
                    start += len(piece)
                rest = rest[start:]
        if rest:
            yield rest


def _tidy(text: str) -> str:
    """Drop the marks that joined files and DOS editors leave, and compose accents."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\x1a", ""))


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_BLOCK)
    for magic, kind in _CONTAINERS.items():
        if start.startswith(magic):
            raise MinrankError(f"{path} is {kind}, not plain text. {_SAVE_AGAIN}")
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < len(start) / 100:
        return "utf-16-be" if even > odd else "utf-16-le"
    if 0 in start:
        raise _binary(path)
    return _utf8_or_western(path)


def _utf8_or_western(path: Path) -> str:
    decoded = undecoded = in_runs = 0
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        while block := file.read(_BLOCK):
            if not block.isascii():
                _refuse_binary(path, block)
                runs = [len(run) for run in _UNDECODED.findall(block)]
                undecoded += sum(runs)
                in_runs += sum(run for run in runs if run >= _LONG_RUN)
                decoded += len(_DECODED.findall(block))
    if not undecoded:
        return "utf-8"
    if in_runs > _MOST_IN_RUNS * undecoded or decoded > _CHANCE_UTF8 * undecoded:
        raise MinrankError(
            f"{path} is neither UTF-8, UTF-16 nor Windows-1252: it has another encoding, or a mix "
            f"(see line {_first_bad_line(path, 'utf-8')}). {_SAVE_AGAIN}"
        )
    return "cp1252"


def _count(path: Path, encoding: str) -> int:
    characters, blank = 0, True
    try:
        for piece in TextFile(path, encoding, 0).pieces():
            _refuse_binary(path, piece)
            characters += len(piece)
            blank = blank and not piece.strip()
    except UnicodeError as error:
        raise MinrankError(
            f"{path} looks like {encoding}, but line {_first_bad_line(path, encoding)} is not: "
            f"the file is cut short, binary or in another encoding. {_SAVE_AGAIN}"
        ) from error
    if blank:
        raise MinrankError(f"{path} is empty, or all white space. Give a file with text in it.")
    return characters


def _first_bad_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as file:
        while block := file.read(_BLOCK):
            good, bad, _ = block.partition("\ufffd")
            line += good.count("\n")
            if bad:
                break
    return line


def _refuse_binary(path: Path, text: str) -> None:
    if "\0" in text or len(_CONTROLS.findall(text)) > 1 + _MOST_CONTROLS * len(text):
        raise _binary(path)


def _binary(path: Path) -> MinrankError:
    return MinrankError(
        f"{path} is a binary file, not text: it has NUL or other control bytes. {_SAVE_AGAIN}"
    )
