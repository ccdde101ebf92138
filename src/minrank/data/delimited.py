"""Splits a CSV or TSV into rows, and tells a quote that opens a cell from one that is only text.

Two stray quotes are valid CSV, and any parser joins the rows between them into one cell.
"""

import re
import statistics
from collections.abc import Iterator
from pathlib import Path

from minrank.errors import MinrankError

_QUOTED = r'"((?:[^"]++|"")*+)"'
# The lines of a cell are rows of the table if this fraction of them look like its other rows.
_MOST_LINES = 0.75
_CELLS_TO_COMPARE = 20_000


def without_quotes(text: str) -> str:
    """Return the text with a letter for each quoted cell, so that only separators separate.

    >>> without_quotes('"a, b";5" disk')
    'x;5 disk'
    """
    return re.sub(rf"(?<![^,;|\t\n ]){_QUOTED}(?![^,;|\t\n ])", "x", text).replace('"', "")


class CsvRows:
    """Yields each row that is not blank as strict CSV, after its number in a spreadsheet."""

    def __init__(self, path: Path, text: str, separator: str) -> None:
        """`text` ends with a line break."""
        self._path, self._text, self._separator = path, text, separator
        self.stray_rows: list[int] = []
        """The rows with a quote that a strict parser would pair with another, and is text."""
        mark = re.escape(separator)
        self._cell = re.compile(rf" *+{_QUOTED} *+(?=[{mark}\n])")
        self._bare = re.compile(rf"[^{mark}\n]*")
        first = self._first_rows()
        self._widths = {len(cells) for cells in first if not _has_break(cells)}
        self._width = statistics.mode([len(cells) for cells in first if len(cells) > 1] or [1])
        self._seen = set().union(*(_shapes(cells) for cells in first if len(cells) == self._width))
        cell = rf'(?:{_QUOTED}|[^"{mark}]*+)'
        self._strict = re.compile(rf"{cell}(?:{mark}{cell}){{{self._width - 1}}}")

    def __iter__(self) -> Iterator[tuple[int, str]]:
        text, start, number = self._text, 0, 0
        while start < len(text):
            end, number = text.index("\n", start), number + 1
            row = text[start:end]
            if '"' in row and not self._strict.fullmatch(row):
                cells, end = self._row(start, end, number)
                row = self._separator.join(map(self._quoted, cells))
            if row.strip():
                yield number, row
            start = end + 1

    def _first_rows(self) -> list[list[str]]:
        """Return some rows as a strict parser has them, to show what a row looks like."""
        rows, end, count = [], -1, 0
        while end + 1 < len(self._text) and count < _CELLS_TO_COMPARE:
            cells, end = self._cells(end + 1, len(self._text))
            rows.append(cells)
            count += len(cells)
        return rows

    def _row(self, start: int, end: int, number: int) -> tuple[list[str], int]:
        """Return the cells of the row that starts on this line, and where it ends."""
        cells, last = self._cells(start, len(self._text))
        bare = self._text[start:end].split(self._separator)
        if last > end:
            lines = self._text[start:last].split("\n")
            widths = {line.count(self._separator) + 1 for line in lines}
            self._seen |= _shapes(cells)
            if any(map(self._holds_rows, cells)) or widths == {self._width} != {len(cells)}:
                self.stray_rows.append(number)
                return self._cells(start, end)
        elif len(cells) < len(bare) == self._width and self._likeness(bare) > self._likeness(cells):
            self.stray_rows.append(number)
            return bare, end
        elif end + 1 == len(self._text) and cells[-1] == bare[-1] and _is_unclosed(bare[-1]):
            raise MinrankError(
                f"{self._path} ends within the quotes of row {number}. If it is cut short, copy it "
                "again; else close them."
            )
        return cells, last

    def _cells(self, start: int, limit: int) -> tuple[list[str], int]:
        """A quote is text unless another closes it before `limit`, at the end of a cell."""
        cells = []
        while True:
            if found := self._cell.match(self._text, start, limit + 1):
                cells.append(found[1].replace('""', '"'))
            else:
                found = self._bare.match(self._text, start)
                assert found
                cells.append(found[0])
            if self._text[found.end()] == "\n":
                return cells, found.end()
            start = found.end() + 1

    def _quoted(self, cell: str) -> str:
        if '"' in cell or "\n" in cell or self._separator in cell:
            return '"' + cell.replace('"', '""') + '"'
        return cell

    def _holds_rows(self, cell: str) -> bool:
        """Whether a cell's lines are as wide as rows, and have cells like those of the columns."""
        if "\n" not in cell:
            return False
        first, *middle, last = cell.split("\n")
        # The cell would have the end of one row and the start of another, which make one.
        lines = [line for line in (f"{last}_{first}", *middle) if line.strip()]
        rows = [line.split(self._separator) for line in lines]
        alike = [self._likeness(row) for row in rows if len(row) > 1 and len(row) in self._widths]
        lone_quotes = "_" in rows[0]
        return sum(map(bool, alike)) >= _MOST_LINES * len(rows) and sum(alike) + lone_quotes > 1

    def _likeness(self, cells: list[str]) -> int:
        return len(self._seen & _shapes(cells))


def _has_break(cells: list[str]) -> bool:
    return any("\n" in cell for cell in cells)


def _is_unclosed(cell: str) -> bool:
    return bool(re.fullmatch(' *"[^"]+', cell))


def _shapes(cells: list[str]) -> set[tuple[int, str]]:
    """Return each cell's place and text, with all numbers alike."""
    shapes = (re.sub(r"[+-]?\d[\d.,]*", "0", cell.strip()) for cell in cells)
    return {(place, shape) for place, shape in enumerate(shapes) if shape}
