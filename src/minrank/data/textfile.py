"""Reads a text file as people save it, a piece at a time."""

import codecs
import glob
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import duckdb

from minrank.data.files import Decoder, damaged, open_bytes, reading, unpacked_size
from minrank.errors import MinrankError
from minrank.limits import available_memory

_BLOCK = 2**16
_SAVE_AGAIN = "Save it as plain text in UTF-8"
_CONTAINERS = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"PK\x03\x04": "a zip archive or an office document",
    b"\x1f\x8b": "compressed twice",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PAR1\x15": "a Parquet table",
}
_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_MOST_CONTROLS = 0.01
_JSON_LINES = (".jsonl", ".ndjson")
_LONGEST_FIRST_RECORD = 2**24
# Finding an encoding other than UTF-8 takes a few copies of the file.
_GROWTH, _MOST_DETECTED = 12, 500_000_000
_MOST_COMPRESSION = 20
_ROWS_AT_ONCE = 256
_DUCKDB: dict[str, Any] = {"autoinstall_known_extensions": False, "threads": 1}


@dataclass(frozen=True)
class TextFile:
    """A file that is known to hold text. Its encoding and its line endings leave no trace."""

    decoder: Decoder
    characters: int
    field: str | None = None
    """In a file of JSON records, the field that holds the text."""
    was_misread: bool = False

    @property
    def path(self) -> Path:
        return self.decoder.path

    @property
    def encoding(self) -> str:
        return self.decoder.encoding

    @property
    def notes(self) -> list[str]:
        """Sentences for the user on how the file was read."""
        return self.decoder.notes

    @property
    def revisions(self) -> list[str]:
        """A word for each way in which earlier releases misread this file. They enter a run's id."""
        return ["encoding"] if self.was_misread else []

    @classmethod
    def open(
        cls, path: Path, encoding: str | None = None, field: str | None = None, prefix: str = ""
    ) -> "TextFile":
        """Check a file from end to end.

        Args:
            path: plain text, or JSON records, one on each line or all in one list. It may be gzipped.
            encoding: its encoding. With None it is found, except that a very large file must be UTF-8.
            field: the records' field that holds the text. By default `text`.
            prefix: what stands before the keys `encoding` and `text_field`, for messages.
        """
        path = path.expanduser()
        with reading(path, "Check the path."):
            _refuse_other_formats(path)
            room = available_memory() // _GROWTH
            most = max(room, _MOST_COMPRESSION * path.stat().st_size)
            size = unpacked_size(path, most, "Unpack it.")
            if not encoding and (size > min(room, _MOST_DETECTED) or _is_utf8(path)):
                encoding = "utf-8"
            file = cls(Decoder.of(path, encoding, prefix), 0)
            if file._holds_records(field or "text"):
                file = replace(file, field=field or "text")
            return file._counted(prefix)

    def pieces(self, size: int = _BLOCK) -> Iterator[str]:
        return in_pieces(self.blocks(), size)

    def blocks(self, end: str = "\n") -> Iterator[str]:
        """Yield the text as it is stored. `end` stands for the line break that ends each record."""
        with self.decoder.open() as file:
            if self.field is None:
                yield from iter(lambda: file.read(_BLOCK), "")
                return
            for place, record in _records(file, self.path):
                text = _text_of(record, self.field)
                if text is None:
                    fields = ", ".join(record)[:200] if isinstance(record, dict) else "none"
                    raise _NoSuchField(
                        f"{place} of {self.path} has no text in a field `{self.field}`. Its "
                        f"fields: {fields}."
                    )
                # JSON can spell half of a surrogate pair, which no tokenizer takes.
                yield _document(text.encode(errors="replace").decode(), end)

    def _holds_records(self, field: str) -> bool:
        """It does if its name says so, or if it starts with a record that has the field."""
        suffix = Path(self.path.name.lower().removesuffix(".gz")).suffix
        if suffix in _JSON_LINES:
            return True
        with self.decoder.open() as file:
            start = _tidy(file.read(_LONGEST_FIRST_RECORD)).lstrip().removeprefix("[").lstrip()
        try:
            first, end = json.JSONDecoder().raw_decode(start)
        except (ValueError, RecursionError):
            return False
        several = suffix == ".json" and start[end:].lstrip().startswith(("{", ","))
        return isinstance(first, dict) and (several or _text_of(first, field) is not None)

    def _counted(self, prefix: str) -> "TextFile":
        characters, blank, misread = 0, True, False
        try:
            for piece in self.pieces():
                # Records that parse are no binary file, and those from the web hold all sorts.
                if self.field is None and _is_binary(piece):
                    raise MinrankError(
                        f"{self.path} is a binary file, not text: read as {self.encoding}, it has "
                        f"NUL or other control bytes. {_SAVE_AGAIN}."
                    )
                characters += len(piece)
                blank = blank and not piece.strip()
                misread = misread or self.decoder.was_misread(piece)
        except _NoSuchField as error:
            raise MinrankError(
                f"{error} Correct it, or name one with {prefix}text_field=."
            ) from error
        if blank:
            raise MinrankError(
                f"{self.path} is empty, or all white space. Give a file with text in it."
            )
        return replace(self, characters=characters, was_misread=misread)


@dataclass(frozen=True)
class ParquetText:
    """One column of a Parquet file, read like the records of a `TextFile`."""

    path: Path
    field: str
    characters: int = 0
    notes: tuple[str, ...] = ()
    revisions: tuple[str, ...] = ()

    @classmethod
    def open(cls, path: Path, field: str | None) -> "ParquetText":
        described = _parquet_rows(path, "DESCRIBE SELECT *")
        texts = [name for name, kind, *_ in described if kind == "VARCHAR"]
        wanted = field or "text"
        if not (named := [name for name in texts if name.strip().lower() == wanted.lower()]):
            raise MinrankError(
                f"{path} has no column of text named `{wanted}`. Its columns of text: "
                f"{', '.join(texts)[:200] or 'none'}. Name one with task.text_column=."
            )
        file = cls(path, named[0])
        return replace(file, characters=sum(map(len, in_pieces(file.blocks(), _BLOCK))))

    def blocks(self, end: str = "\n") -> Iterator[str]:
        quoted = self.field.replace('"', '""')
        for (text,) in _parquet_rows(self.path, f'SELECT "{quoted}"'):
            yield _document(text or "", end)


def _parquet_rows(path: Path, select: str) -> Iterator[tuple[Any, ...]]:
    query = f"{select} FROM read_parquet(?, hive_partitioning=false)"
    try:
        with duckdb.connect(config=_DUCKDB) as database:
            database.execute("SET enable_progress_bar = false")
            rows = database.execute(query, [glob.escape(path.absolute().as_posix())])
            while some := rows.fetchmany(_ROWS_AT_ONCE):
                yield from some
    except duckdb.Error as error:
        raise damaged(path, error) from error


def _document(text: str, end: str) -> str:
    return text and re.sub("\r\n?", "\n", text).removesuffix("\n") + end


def in_pieces(blocks: Iterable[str], size: int) -> Iterator[str]:
    """Yield about `size` characters at a time, broken before a space where there is one."""
    rest = ""
    for block in blocks:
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


def refuse_unused_field(
    field: str | None, files: Iterable[TextFile | ParquetText], prefix: str = ""
) -> None:
    if field and not any(file.field for file in files):
        raise MinrankError(
            f"{prefix}text_field={field} is for JSON records, and no file starts with a record that "
            "has that field. Check its name, or remove it."
        )


def _is_binary(piece: str) -> bool:
    return "\0" in piece or len(_CONTROLS.findall(piece)) > 1 + _MOST_CONTROLS * len(piece)


def _is_utf8(path: Path) -> bool:
    """UTF-16 with no byte-order mark may be valid UTF-8 too, but has NUL bytes."""
    try:
        with open_bytes(path) as file:
            blocks = codecs.iterdecode(iter(lambda: file.read(_BLOCK), b""), "utf-8")
            return not any("\0" in block for block in blocks)
    except UnicodeError:
        return False


class _NoSuchField(MinrankError):
    pass


def _refuse_other_formats(path: Path) -> None:
    if path.exists() and not path.is_file():
        what = "a folder" if path.is_dir() else "a pipe or a device"
        raise MinrankError(f"{path} is {what}. Give a text file.")
    with open_bytes(path) as file:
        start = file.read(512)
    if start[257:263] in (b"ustar\0", b"ustar "):
        raise MinrankError(f"{path} is a tar archive, not plain text. Unpack it.")
    for magic, kind in _CONTAINERS.items():
        if start.startswith(magic):
            raise MinrankError(f"{path} is {kind}, not plain text. {_SAVE_AGAIN}.")


def _records(file: IO[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record of JSON Lines, or of one JSON list, after words for its place."""
    for number, line in enumerate(map(_tidy, file), 1):
        try:
            if line.lstrip().startswith("[") or line.strip() == "{":
                # Indented JSON spreads a record over lines, so the rest is read whole.
                whole = json.loads(line + _tidy(file.read()), strict=False)
                records = whole if isinstance(whole, list) else [whole]
                yield from ((f"Record {n}", record) for n, record in enumerate(records, 1))
            elif line.strip():
                yield f"Line {number}", json.loads(line.rstrip(), strict=False)
        except (json.JSONDecodeError, RecursionError) as error:
            raise MinrankError(
                f"{path} is read as JSON records, and line {number + getattr(error, 'lineno', 1) - 1} "
                "is not valid JSON. Correct or remove that line, or save the text alone."
            ) from error


def _text_of(record: Any, field: str) -> str | None:
    """A record may be a bare string. The field's letter case is free, and null is no text."""
    if isinstance(record, dict):
        names = [field, *(name for name in record if name.strip().lower() == field.lower())]
        record = next((record[name] or "" for name in names if name in record), None)
    return record if isinstance(record, str) else None


def _tidy(text: str) -> str:
    """Drop the marks that joined files and DOS editors leave, and compose accents."""
    return unicodedata.normalize("NFC", text.replace("\ufeff", "").replace("\x1a", ""))
