"""Opens a CSV, JSON Lines or Parquet file with DuckDB, and reads its columns.

Queries name a column by its place and a file by a link of ours, so a user's text never enters one.
"""

import gzip
import re
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer
import duckdb
import numpy as np

from minrank.errors import MinrankError, first_line
from minrank.limits import available_memory
from minrank.tasks.arrays import Format, reading, require_room

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
# Cells stay text and short rows are filled out, so that a fault can be named by row and column.
_CSV = "header=false, all_varchar=true, null_padding=true, comment='', quote='\"', escape='\"'"
_ROWS_TO_FIND_THE_HEADER = 200
_SPARE_COLUMNS = 4  # For rows that are too long.
_MARKS = {"comma": ",", "point": "."}
_WITH_MARK = r"[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?"
_MAY_BE_THOUSANDS = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"


@dataclass(frozen=True)
class Column:
    name: str
    sql: str
    """Our own name for it."""
    kind: str
    """DuckDB's name for its type."""

    @property
    def depth(self) -> int:
        """0 for single values, 1 for lists, and 2 for lists of lists."""
        return self.kind[len(self.kind.rstrip("[]0123456789")) :].count("[")


class Table:
    """The rows of a file that are not empty. Errors give a row's number in the file."""

    def __init__(self, path: Path, database: duckdb.DuckDBPyConnection) -> None:
        self.path, self._database = path, database
        self.columns: list[Column] = []
        self.row_numbers = np.zeros(0, np.int64)
        self._likely_mark = "point"
        """The decimal mark that goes with the file's separator."""

    def fault(self, column: Column, row: int, problem: str) -> MinrankError:
        return MinrankError(
            f"In {self.path}, row {self.row_numbers[row]} of column {column.name} {problem}"
        )

    def lengths(self, column: Column) -> np.ndarray:
        """Return the length of the list in each row."""
        lengths = self._array(f"SELECT coalesce(len({column.sql}), 0) FROM rows")
        if not lengths.all():
            raise self.fault(column, int(lengths.argmin()), "is empty. Fill it in or drop the row.")
        return lengths

    def share_of_numbers(self, column: Column) -> float:
        """Return the share of the column's values that are numbers."""
        share = f"count({_number(column)}) / greatest(count(v), 1)"
        return float(self._array(f"SELECT {share} FROM {_cells(column)}")[0])

    def has_values(self, column: Column) -> bool:
        return bool(self._array(f"SELECT count({column.sql}) FROM rows")[0])

    def require_one_depth(self, column: Column) -> None:
        """Refuse a JSON field that holds a list in some rows and a single value in others."""
        if column.kind == "JSON":
            lists = self._array(f"SELECT coalesce(json_type({column.sql}), '') = 'ARRAY' FROM rows")
            if (other := lists != lists[0]).any():
                problem = "is not a list" if lists[0] else "is a list"
                raise self.fault(column, int(other.argmax()), f"{problem}, unlike the first row's.")

    def count_distinct(self, column: Column) -> int:
        return int(self._array(f"SELECT count(DISTINCT {column.sql}) FROM rows")[0])

    def count_values(self, column: Column) -> int:
        each = f"len({_flat(column)})" if column.depth else "1"
        return int(self._array(f"SELECT coalesce(sum({each}), 0)::BIGINT FROM rows")[0])

    def is_number(self, column: Column) -> np.ndarray:
        return np.isfinite(self._numbers(column))

    def values(self, column: Column, *, allow_text: bool = False, fix: str = "") -> np.ndarray:
        """Return the column as numbers, or as text if `allow_text`. Lists are joined end to end.

        `fix` says what else the user can do about a value that is not a number.
        """
        numbers = self._numbers(column)
        if (bad := ~np.isfinite(numbers)).any():
            texts = self.texts(column)
            if allow_text:
                return texts
            index = int(bad.argmax())
            raise self.fault(
                column,
                self.row_of(column, index),
                f"holds {str(texts[index])!r}, which is not a finite number. "
                f"Correct it{f', or {fix}' if fix else ' or drop the sequence'}.",
            )
        return numbers.reshape(-1, self._width(column)) if column.depth == 2 else numbers

    def texts(self, column: Column) -> np.ndarray:
        text = f"coalesce({_text(column)}, '')"
        texts = self._array(f"SELECT {text} FROM {_cells(column)}").astype(str)
        if (empty := texts == "").any():
            raise self.fault(
                column,
                self.row_of(column, int(empty.argmax())),
                f"{'has an empty entry' if column.depth else 'is empty'}. Fill it in or drop the sequence.",
            )
        return texts

    def order(self, column: Column) -> np.ndarray:
        """Return numbers that sort as the column's numbers, dates or times do."""
        if np.isfinite(numbers := self._numbers(column)).all():
            return numbers
        for kind in ("TIMESTAMP", "INTERVAL"):
            time = f"epoch(TRY_CAST({_text(column)} AS {kind}))"
            times = self._array(f"SELECT coalesce({time}, 'nan') FROM {_cells(column)}")
            if np.isfinite(times).all():
                return times
        fix = "write dates as 2024-01-31, or choose another column with task.position_column"
        return self.values(column, fix=fix)

    def check_decimal_marks(self, columns: Sequence[Column]) -> None:
        """Refuse numbers such as 1,234 or 1.234 where the mark may be there to group thousands."""
        columns = [column for column in columns if column.kind == "VARCHAR"]
        examples = {
            mark: example for mark in _MARKS if (example := self._number_with(mark, columns))
        }
        if len(examples) == 2:
            raise MinrankError(
                f"{self.path} has both {' and '.join(examples.values())}. Save it with "
                "one decimal mark, and no marks between thousands."
            )
        for mark in examples.keys() - {self._likely_mark}:
            if not self._number_with(mark, columns, unless=_MAY_BE_THOUSANDS):
                raise MinrankError(
                    f"In {self.path}, the {mark} of {examples[mark]} may mark decimals or "
                    f"thousands. Save it with decimal {self._likely_mark}s, and no marks between "
                    "thousands."
                )

    def row_of(self, column: Column, index: int) -> int:
        """Return the row that holds this entry of `values`."""
        if not column.depth:
            return index
        ends = self._array(f"SELECT coalesce(len({_flat(column)}), 0) FROM rows").cumsum()
        return int(np.searchsorted(ends, index, side="right"))

    def _array(self, query: str, *parameters: Any) -> np.ndarray:
        (array,) = self._database.execute(query, parameters).fetchnumpy().values()
        return np.asarray(array)

    def _width(self, column: Column) -> int:
        widths = self._array(
            f"SELECT coalesce(len(v), 0) FROM (SELECT unnest({column.sql}) v FROM rows)"
        )
        if (other := (widths != widths[0]) | (widths == 0)).any():
            index = int(other.argmax())
            raise self.fault(
                column,
                int(np.searchsorted(self.lengths(column).cumsum(), index, side="right")),
                f"has a vector of {widths[index]} numbers, and the first has {widths[0]}. "
                "Sequences may differ in length, but not in width.",
            )
        return int(widths[0])

    def _numbers(self, column: Column) -> np.ndarray:
        """NaN stands for whatever is not a number."""
        return self._array(f"SELECT coalesce({_number(column)}, 'nan') FROM {_cells(column)}")

    def _number_with(self, mark: str, columns: Sequence[Column], unless: str = "") -> str | None:
        """Return the first number that has this mark, and where it is."""
        for column in columns:
            found = self._array(
                f"SELECT {column.sql} FROM rows WHERE regexp_full_match({column.sql}, ?) "
                f"AND NOT regexp_full_match({column.sql}, ?) LIMIT 1",
                *(_WITH_MARK.format(mark=_MARKS[mark]), unless),
            )
            if len(found):
                return f"{found[0]} in column {column.name}"
        return None

    def _load_typed(self, source: str, file: Path, line_numbers: Sequence[int] | None) -> None:
        self._database.execute(f"CREATE TABLE cells AS FROM {source}", [str(file)])
        described = self._database.execute("DESCRIBE cells").fetchall()
        self.columns = [Column(c[0], f"c{place}", c[1]) for place, c in enumerate(described, 1)]
        self._keep([f"#{place}" for place in range(1, len(described) + 1)], 0, line_numbers)

    def _load_csv(self, file: Path, line_numbers: Sequence[int]) -> None:
        """The header is the first row that is as full as most, so a title above it is passed over."""
        run = self._database.execute
        sniffed = run(f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {_CSV})", [str(file)])
        separator, width = sniffed.fetchall()[0]
        # Titles are read too: DuckDB finds only some, and rows would lose their numbers.
        types = {f"c{place}": "VARCHAR" for place in range(width + _SPARE_COLUMNS)}
        source = f"read_csv(?, {_CSV}, delim=?, columns={types}, auto_detect=false, parallel=false)"
        run(f"CREATE TABLE cells AS FROM {source}", [str(file), separator])
        self._likely_mark = "comma" if separator == ";" else "point"
        top = run(f"FROM cells LIMIT {_ROWS_TO_FIND_THE_HEADER}").fetchall()
        # A table's index often has no name, so the first column is not counted.
        filled = [sum(bool(cell and cell.strip()) for cell in row[1:]) for row in top]
        if not any(filled):
            raise MinrankError(
                f"{self.path} is not a .npz, .safetensors, .pt, Parquet or JSON Lines file, nor a "
                "table with commas, semicolons or tabs between its columns."
            )
        usual = statistics.median_low(count for count in filled if count)
        header = next(index for index, count in enumerate(filled) if count >= usual)
        self.columns = [
            Column((name or "").strip(), f"c{place}", "VARCHAR")
            for place, name in enumerate(top[header], 1)
        ]
        cells = [f"nullif(trim(#{place}), '')" for place in range(1, len(top[0]) + 1)]
        self._keep(cells, header + 1, line_numbers)
        if not any(letter.isalpha() for column in self.columns for letter in column.name):
            raise MinrankError(
                f"In {self.path}, row {line_numbers[header]} is the first full row, and it holds no "
                "names. Give the table a header, and every row the same number of cells."
            )
        for column in self.columns[1:]:
            if not column.name and self.has_values(column):
                row = self._array(f"SELECT rowid FROM rows WHERE {column.sql} IS NOT NULL")[0]
                raise MinrankError(
                    f"In {self.path}, row {self.row_numbers[row]} has a cell in a column with no "
                    "name. Name the column, or put quotes around cells that hold a separator."
                )
        self.columns = [c for c in self.columns if c.name or self.has_values(c)]

    def _keep(self, cells: list[str], start: int, line_numbers: Sequence[int] | None) -> None:
        """Copy the rows from `start` that hold anything, under our own names for the columns."""
        named = ", ".join(f"{cell} AS c{place}" for place, cell in enumerate(cells, 1))
        holds = " OR ".join(f"{column.sql} IS NOT NULL" for column in self.columns)
        self._database.execute(
            f"CREATE TABLE rows AS FROM (SELECT {named}, row_number() OVER () - 1 AS place "
            f"FROM cells) WHERE place >= {start} AND ({holds}); DROP TABLE cells"
        )
        places = self._array("SELECT place FROM rows")
        if not len(places):
            raise MinrankError(f"{self.path} has no rows of data. Check the file.")
        self.row_numbers = places + 1 if line_numbers is None else np.take(line_numbers, places)


@contextmanager
def open_table(path: Path, kind: Format, encoding: str | None = None) -> Iterator[Table]:
    with (
        reading(path),
        tempfile.TemporaryDirectory() as folder,
        duckdb.connect(config={**_OFFLINE, "threads": 1, "temp_directory": folder}) as database,
    ):
        database.execute("SET enable_progress_bar = false")
        database.execute(f"SET memory_limit = '{available_memory() // 2}B'")
        table, file = Table(path, database), Path(folder, "table")
        require_room(path, path.stat().st_size)
        if kind == "parquet":
            file.symlink_to(path.absolute())
            table._load_typed("read_parquet(?, hive_partitioning=false)", file, None)
        else:
            _load_text(table, file)
        yield table


def _load_text(table: Table, file: Path) -> None:
    path = table.path
    line_numbers, start = _copy_as_utf8(path, file)
    try:
        if re.match(r"\[?\s*\{", start) or ".json" in path.name.lower():
            # In a JSON array, rows are counted and lines are not.
            source = "read_json(?, sample_size=-1, records=true, maximum_object_size=268435456)"
            table._load_typed(source, file, line_numbers if start[0] == "{" else None)
        else:
            table._load_csv(file, line_numbers)
    except (duckdb.InvalidInputException, duckdb.BinderException) as error:
        cause = first_line(error).split("Error: ", 1)[-1].replace(str(file), path.name)
        # DuckDB counts only the lines that it was given, and often one too many.
        cause = re.sub(r"at byte \d+ in (line|record/value)", "near line", cause)
        raise MinrankError(f"{path} cannot be read as a table: {cause}") from error


def _copy_as_utf8(path: Path, copy: Path) -> tuple[list[int], str]:
    """Copy the lines that are not blank. Return their numbers, and how the text starts."""
    data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        # The last four bytes give the unpacked size, modulo 4 GB.
        require_room(path, int.from_bytes(data[-4:], "little"))
        data = gzip.decompress(data)
    plausible = charset_normalizer.from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=0.5, preemptive_behaviour=False
    )
    # They come best first, but UTF-8 with a few signs can rank under Windows-1252.
    text = min(plausible, key=lambda match: match.encoding != "utf_8", default=None)
    if text is None:
        raise MinrankError(
            f"{path} is not a .npz, .safetensors, .pt or Parquet file, nor text in UTF-8, UTF-16 "
            "or Windows-1252. Save a table as CSV or JSON Lines, in UTF-8."
        )
    unmarked = str(text).replace("\ufeff", "").replace("\x1a", "")
    lines = re.sub("\r+\n|\r", "\n", unmarked).split("\n")
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    if not numbers:
        raise MinrankError(f"{path} is empty. Copy or save it again.")
    with copy.open("w", encoding="utf-8", newline="") as file:
        file.writelines(lines[number - 1] + "\n" for number in numbers)
    return numbers, "".join(lines[number - 1].strip() for number in numbers[:2])


def _flat(column: Column) -> str:
    return f"flatten({column.sql})" if column.depth == 2 else column.sql


def _cells(column: Column) -> str:
    """Return a query for the column's single values, named `v`."""
    return f"(SELECT {f'unnest({_flat(column)})' if column.depth else column.sql} v FROM rows)"


def _text(column: Column) -> str:
    return "(v ->> '$')" if column.kind.startswith("JSON") else "v::VARCHAR"


def _number(column: Column) -> str:
    if not column.kind.startswith(("VARCHAR", "JSON")):
        return "TRY_CAST(v AS DOUBLE)"
    text = _text(column)
    if column.kind == "VARCHAR":  # Spreadsheets write decimal commas, and true minus signs.
        text = f"replace(replace({text}, ',', '.'), '\u2212', '-')"
    truth = f"CASE lower({text}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
    return f"coalesce(TRY_CAST({text} AS DOUBLE), {truth})"
