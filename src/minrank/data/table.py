"""Opens a CSV, JSON Lines or Parquet file, or its shards, with DuckDB, and reads its columns.

Queries name a column by its place and a file by a parameter, so a user's text never enters one.
"""

import glob
import re
import statistics
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import duckdb
import numpy as np

from minrank.data.delimited import CsvRows, without_quotes
from minrank.data.files import Decoder, Format, damaged, format_of, reading, require_room, too_large
from minrank.data.shards import shard_name, shard_splits, shards_of
from minrank.data.spelling import DateError, composed, is_gap, is_missing, time_order
from minrank.errors import MinrankError, counted, first_line
from minrank.limits import available_memory

_OFFLINE = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
# Cells stay text and short rows are filled out, so that a fault can be named by row and column.
_CSV = "header=false, all_varchar=true, null_padding=true, comment='', quote='\"', escape='\"'"
# No cell holds this, so only what fills out a short row is null.
_CSV += ", nullstr='\x1a'"
# Dates stay text, since DuckDB would guess whether the day or the month comes first.
_JSON = "sample_size=-1, records=true, dateformat='none', timestampformat='none'"
_LARGEST_RECORD = "maximum_object_size=268435456"
# DuckDB's defaults: an object with more keys, or rarer ones, is a map and has no columns.
_MOST_KEYS, _RAREST_KEYS = 200, 0.1
_ISO_TIME = r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6})?"
_ISO_TIMES = (_ISO_TIME, _ISO_TIME + r"(Z|[+-]\d\d(:?\d\d)?)")
_DURATION = r"[+-]?([\d.]+:[\d:.]+|([\d.]+ ?[a-z]+ ?)+[\d:.]*)"
_ONLY_SENTENCES = r'(?i)"?(text|sentence|review)"?\n'
_LINES_TO_FIND_THE_SEPARATOR = 20480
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


class FileTable:
    """The rows of a file that are not empty. Errors give a row's number in the file."""

    def __init__(self, path: Path, database: duckdb.DuckDBPyConnection) -> None:
        self.path, self._database = path, database
        self.columns: list[Column] = []
        self.row_numbers = np.zeros(0, np.int64)
        self.notes: list[str] = []
        self.revisions: set[str] = set()
        """As in `NamedArrays`. Reading a column may add one."""
        self._decoder: Decoder | None = None
        self._shard_ends: dict[Path, int] = {}
        """How many rows there are up to the end of each shard."""
        self._likely_mark = "point"
        """The decimal mark that goes with the file's separator."""

    def fault(self, column: Column, row: int, problem: str) -> MinrankError:
        file = next((file for file, end in self._shard_ends.items() if row < end), self.path)
        return MinrankError(
            f"In {file}, row {self.row_numbers[row]} of column {column.name} {problem}"
        )

    def lengths(self, column: Column) -> np.ndarray:
        """Return the length of the list in each row."""
        lengths = self._array(f"SELECT coalesce(len({column.sql}), 0) FROM rows")
        if not lengths.all():
            raise self.fault(column, int(lengths.argmin()), "is empty. Fill it in or drop the row.")
        return lengths

    def numeric_fraction(self, column: Column) -> float:
        """Return the fraction of the column's values that are numbers."""
        fraction = f"count({_number(column)}) / greatest(count(v), 1)"
        return float(self._array(f"SELECT {fraction} FROM {_cells(column)}")[0])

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

    def values(self, column: Column, *, fix: str = "", gaps: bool = False) -> np.ndarray:
        """Return the column as numbers. Lists are joined end to end.

        `fix` says what else the user can do about a value that is not a number. With `gaps`, one
        that is missing is NaN.
        """
        numbers = self._numbers(column)
        if (bad := ~np.isfinite(numbers)).any():
            cells = self.strings(column) if gaps else self.texts(column)
            bad[bad] = [not (gaps and is_missing(cells[index])) for index in np.flatnonzero(bad)]
        if bad.any():
            index = int(bad.argmax())
            text = str(cells[index])
            remedy = "Fill it in or drop the sequence" if is_gap(text) else "Correct it"
            raise self.fault(
                column,
                self.row_of(column, index),
                f"holds {text!r}, which is not a finite number. {remedy}{f', or {fix}' if fix else ''}.",
            )
        return numbers.reshape(-1, self._width(column)) if column.depth == 2 else numbers

    def strings(self, column: Column) -> list[str]:
        """Return texts of any length, with their accents composed. A missing one is empty."""
        if not column.depth:
            short = self._array(f"SELECT short AND {column.sql} IS NULL FROM rows")
            if short.any():
                raise self.fault(
                    column,
                    int(short.argmax()),
                    "is empty, and that row has fewer cells than the header. Complete it or drop it.",
                )
        cells = self._array(f"SELECT coalesce({_text(column)}, '') FROM {_cells(column)}")
        return [unicodedata.normalize("NFC", cell) for cell in cells.tolist()]

    def first_texts(self, column: Column, count: int = 200) -> list[str]:
        """Return a few values, to tell what kind of column it is."""
        query = f"SELECT {_text(column)} FROM {_cells(column)} WHERE v IS NOT NULL LIMIT {count}"
        return [text for text in self._array(query).tolist() if isinstance(text, str)]

    def iso_times(self, column: Column) -> np.ndarray | None:
        """Return microseconds since 1970, if the column has only ISO times. It is far faster than a loop."""
        if any(self._all_match(column, form) for form in _ISO_TIMES):
            time = f"epoch_us(TRY(TRY_CAST({_text(column)} AS TIMESTAMPTZ)))"
            if np.isfinite(self._seconds(column, "TIMESTAMPTZ")).all():
                return self._array(f"SELECT {time} FROM {_cells(column)}")
        return None

    def texts(self, column: Column) -> np.ndarray:
        text = f"coalesce({_text(column)}, '')"
        texts = self._array(f"SELECT {text} FROM {_cells(column)}").astype(str)
        if (empty := texts == "").any():
            raise self.fault(
                column,
                self.row_of(column, int(empty.argmax())),
                f"{'has an empty entry' if column.depth else 'is empty'}. Fill it in or drop the sequence.",
            )
        decoder = self._decoder
        if decoder and decoder.notes and decoder.was_misread("".join(texts.tolist())):
            self.revisions.add("encoding")
        if (normal := composed(texts)) is not texts:
            self.revisions.add("unicode")
        return normal

    def has_spellings(self, column: Column, pattern: str) -> bool:
        """Whether one number is written in two ways, of which one matches the pattern."""
        if not column.kind.startswith(("VARCHAR", "JSON")):
            return False
        text = _text(column)
        query = (
            f"SELECT 1 FROM {_cells(column)} GROUP BY {_number(column)}, "
            f"TRY_CAST({_digits(column)} AS HUGEINT) "
            f"HAVING count(DISTINCT {text}) > 1 AND bool_or(regexp_matches({text}, ?)) LIMIT 1"
        )
        return bool(len(self._array(query, pattern)))

    def is_numbers_with_underscores(self, column: Column) -> bool:
        """Whether the column is all numbers only if 1_11 is taken for 111."""
        if not column.kind.startswith(("VARCHAR", "JSON")):
            return False
        text = _text(column)
        if not len(self._array(f"SELECT 1 FROM {_cells(column)} WHERE '_' IN {text} LIMIT 1")):
            return False
        number = f"coalesce({_number(column)}, TRY_CAST({text} AS DOUBLE))"
        return bool(self._array(f"SELECT count({number}) = count(*) FROM {_cells(column)}")[0])

    def order(self, column: Column) -> np.ndarray:
        """Return numbers that sort exactly as the column's numbers, dates or times do."""
        if np.isfinite(numbers := self._numbers(column)).all():
            if len(np.unique(numbers)) == self.count_distinct(column):
                return numbers
            # Nanoseconds since 1970 have more digits than float64.
            digits = self._array(f"SELECT {_digits(column)} FROM {_cells(column)}").astype(str)
            distinct, places = np.unique(digits, return_inverse=True)
            exact = np.array([Decimal(text) for text in distinct.tolist()])
            return np.asarray(np.unique(exact, return_inverse=True)[1][places])
        if (times := self.iso_times(column)) is not None:
            return times
        if self.numeric_fraction(column) > 0.5:
            return self.values(column, fix="choose another column with task.position_column")
        texts = self.texts(column)
        first, places = np.unique(texts, return_index=True, return_inverse=True)[1:]
        rows = np.sort(first)
        try:
            return np.array(time_order(texts[rows].tolist()))[first.argsort().argsort()[places]]
        except DateError as error:
            durations = self._seconds(column, "INTERVAL")
            if self._all_match(column, _DURATION) and np.isfinite(durations).all():
                return durations
            raise self.fault(
                column,
                rows[error.index],
                f"holds {str(texts[rows[error.index]])!r}, which {error}. Use numbers, write dates "
                "as 2024-01-31 14:30+01:00, or choose another column with task.position_column.",
            ) from error

    def clock_order(self, column: Column) -> np.ndarray | None:
        """Return the times as earlier releases took them: with no offset, and no AM or PM."""
        if not self.numeric_fraction(column):
            for kind in ("TIMESTAMP", "INTERVAL"):
                if np.isfinite(times := self._seconds(column, kind)).all():
                    return times
        return None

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

    def _all_match(self, column: Column, pattern: str) -> bool:
        matches = f"coalesce(regexp_full_match({_text(column)}, ?), false)"
        return bool(self._array(f"SELECT bool_and({matches}) FROM {_cells(column)}", pattern)[0])

    def _seconds(self, column: Column, kind: str) -> np.ndarray:
        time = f"epoch(TRY(TRY_CAST({_text(column)} AS {kind})))"
        return self._array(f"SELECT coalesce({time}, 'nan') FROM {_cells(column)}")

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

    def _parse(self, query: str, file: Path, *parameters: Any) -> list[tuple[Any, ...]]:
        """Run a query that reads a file. Only here is one of DuckDB's errors the file's fault."""
        # DuckDB takes a name for a pattern.
        name = glob.escape(file.absolute().as_posix())
        try:
            return self._database.execute(query, [name, *parameters]).fetchall()
        except (duckdb.OutOfMemoryException, duckdb.ParserException, duckdb.CatalogException):
            raise
        except duckdb.Error as error:
            if file == self.path:
                raise damaged(file, error) from error
            cause = first_line(error).split("Error: ", 1)[-1].replace(name, self.path.name)
            # DuckDB counts only the lines that it was given, and often one too many.
            cause = re.sub(r"at byte \d+ in (line|record/value)", "near line", cause)
            raise MinrankError(f"{self.path} cannot be read as a table: {cause}") from error

    def _load_typed(self, source: str, file: Path, line_numbers: Sequence[int] | None) -> None:
        self._parse(f"CREATE TABLE cells AS FROM {source}", file)
        described = self._database.execute("DESCRIBE cells").fetchall()
        self.columns = [
            Column(unicodedata.normalize("NFC", name), f"c{place}", kind)
            for place, (name, kind, *_) in enumerate(described, 1)
        ]
        self._keep(
            [f"#{place}" for place in range(1, len(described) + 1)], "false", 0, line_numbers
        )

    def _load_json(self, text: str, file: Path) -> None:
        lines = enumerate(text.split("\n"), 1)
        line_numbers = _write(file, ((number, line) for number, line in lines if line.strip()))
        records = f"(SELECT json_keys(json) AS keys FROM read_json_objects(?, {_LARGEST_RECORD}))"
        ((fields, usual),) = self._parse(
            f"WITH records AS MATERIALIZED {records} SELECT count(DISTINCT key), "
            "count(*) / (SELECT count(*) FROM records) FROM (SELECT unnest(keys) AS key FROM records)",
            file,
        )
        if not fields:
            raise MinrankError(
                f"{self.path} has no JSON records with named fields. Write a line such as "
                '{"input_ids": [5, 8], "label": 1} for each sequence.'
            )
        # Only as far as the records need, so that a map within one stays a single column.
        limits = (
            f"map_inference_threshold={max(_MOST_KEYS, fields + 1)}, "
            f"field_appearance_threshold={min(_RAREST_KEYS, usual / fields / 2)}"
        )
        source = f"read_json(?, {_JSON}, {_LARGEST_RECORD}, {limits})"
        # In a JSON array, rows are counted and lines are not.
        self._load_typed(source, file, line_numbers if re.match(r"\s*\{", text) else None)

    def _load_csv(self, text: str, file: Path) -> None:
        """The header is the first row that is as full as most, so a title above it is passed over."""
        run = self._database.execute
        start = re.match(rf"(.*\n){{0,{_LINES_TO_FIND_THE_SEPARATOR}}}+", text)
        lines = enumerate(without_quotes(start[0] if start else "").split("\n"))
        _write(sample := file.with_name("sample"), (line for line in lines if line[1].strip()))
        ((separator, width),) = self._parse(
            f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {_CSV})", sample
        )
        if re.match(_ONLY_SENTENCES, text):  # Their commas separate nothing.
            separator, width = "\x1f", 1
        rows = CsvRows(self.path, text, separator)
        line_numbers = _write(file, rows)
        if rows.stray_rows:
            self.revisions.add("quotes")
            self.notes.append(
                f"A quote in row {rows.stray_rows[0]} is taken as text, since it would join "
                "several rows or columns into one cell."
            )
        # Titles are read too: DuckDB finds only some, and rows would lose their numbers.
        types = {f"c{place}": "VARCHAR" for place in range(width + _SPARE_COLUMNS)}
        source = f"read_csv(?, {_CSV}, delim=?, columns={types}, auto_detect=false, parallel=false)"
        self._parse(f"CREATE TABLE cells AS FROM {source}", file, separator)
        self._likely_mark = "comma" if separator == ";" else "point"
        top = run(f"FROM cells LIMIT {_ROWS_TO_FIND_THE_HEADER}").fetchall()
        # A table's index often has no name, so the first column is not counted.
        filled = [sum(bool(cell and cell.strip()) for cell in row[1:]) for row in top]
        if not any(filled) and _is_one_column(self.path, top):
            filled, top = [1], [row[:1] for row in top]
        if not any(filled):
            raise MinrankError(
                f"{self.path} is not a .npz, .safetensors, .pt, Parquet or JSON Lines file, nor a "
                "table with commas, semicolons or tabs between its columns."
            )
        usual = statistics.median_low(count for count in filled if count)
        header = next(index for index, count in enumerate(filled) if count >= usual)
        self.columns = [
            Column(unicodedata.normalize("NFC", (name or "").strip()), f"c{place}", "VARCHAR")
            for place, name in enumerate(top[header], 1)
        ]
        cells = [f"nullif(trim(#{place}), '')" for place in range(1, len(top[0]) + 1)]
        last = max(place for place, column in enumerate(self.columns, 1) if column.name)
        self._keep(cells, f"#{last} IS NULL", header + 1, line_numbers)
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

    def _keep(
        self, cells: list[str], short: str, start: int, line_numbers: Sequence[int] | None
    ) -> None:
        """Copy the rows from `start` that hold anything, under our own names for the columns."""
        named = ", ".join(f"{cell} AS c{place}" for place, cell in enumerate(cells, 1))
        holds = " OR ".join(f"{column.sql} IS NOT NULL" for column in self.columns)
        self._database.execute(
            f"CREATE TABLE rows AS FROM (SELECT {named}, {short} AS short, "
            "row_number() OVER () - 1 AS place "
            f"FROM cells) WHERE place >= {start} AND ({holds}); DROP TABLE cells"
        )
        places = self._array("SELECT place FROM rows")
        if not len(places):
            raise MinrankError(f"{self.path} has no rows of data. Check the file.")
        self.row_numbers = places + 1 if line_numbers is None else np.take(line_numbers, places)

    def _load(self, kind: Format, encoding: str | None, copy: Path) -> None:
        if kind not in ("parquet", "text"):
            raise MinrankError(f"{self.path} holds arrays, and is no table. Leave it out.")
        if encoding and kind == "parquet":
            raise MinrankError(f"task.encoding is for text, and {self.path} is Parquet. Remove it.")
        require_room(self.path)
        if kind == "parquet":
            self._load_typed("read_parquet(?, hive_partitioning=false)", self.path, None)
        else:
            _load_text(self, Decoder.of(self.path, encoding, "task."), copy)

    def _load_shards(self, encoding: str | None, copy: Path) -> None:
        """Read each as a file of its own, and join them by their columns' names."""
        shards, run = shards_of(self.path), self._database.execute
        parts: list[FileTable] = []
        places: dict[str, str] = {}
        for index, shard in enumerate(shards):
            parts.append(part := FileTable(shard, self._database))
            part._load(format_of(shard), encoding, copy)
            _require_same_columns(parts[0], part)
            for column in part.columns:
                places.setdefault(column.name, f"c{len(places) + 1}")
            # A column with no values has no type to go by.
            cells = [
                f"{column.sql if part.has_values(column) else 'NULL'} AS {places[column.name]}"
                for column in part.columns
            ]
            run(
                f"CREATE TABLE shard{index} AS SELECT {', '.join(cells)}, short, {index} AS shard "
                "FROM rows; DROP TABLE rows"
            )
        self.notes.append(f"Joined {counted(len(shards), 'file')}.")
        split = ""
        if "split" not in map(str.lower, places) and (splits := shard_splits(self.path, shards)):
            places["split"], split = "c0", f", {splits}[shard + 1] AS c0"
            self.notes.append("Their names give the split.")
        joined = " UNION ALL BY NAME ".join(f"FROM shard{index}" for index in range(len(parts)))
        try:
            run(f"SET max_expression_depth = {1000 + 10 * len(parts)}")
            run(f"CREATE TABLE rows AS SELECT *{split} FROM ({joined})")
        except (duckdb.ConversionException, duckdb.BinderException) as error:
            raise MinrankError(
                f"The files of {self.path} give one column different types ({first_line(error)}). "
                "Save them alike."
            ) from error
        run("; ".join(f"DROP TABLE shard{index}" for index in range(len(parts))))
        kinds = {name: kind for name, kind, *_ in run("DESCRIBE rows").fetchall()}
        self.columns = [Column(name, sql, kinds[sql]) for name, sql in places.items()]
        self.row_numbers = np.concatenate([part.row_numbers for part in parts])
        ends = np.cumsum([len(part.row_numbers) for part in parts]).tolist()
        self._shard_ends = dict(zip(shards, ends, strict=True))
        self._likely_mark = parts[0]._likely_mark
        self.notes += [
            f"{shard_name(self.path, part.path)}: {note}" for part in parts for note in part.notes
        ]


def _require_same_columns(first: FileTable, other: FileTable) -> None:
    """JSON records may leave out a field, and so may all those of a shard."""
    names = [[column.name for column in table.columns] for table in (first, other)]
    if twice := [name for name in names[1] if names[1].count(name) > 1]:
        raise MinrankError(f"{other.path} has two columns named {twice[0]}. Rename one.")
    one, two = map(set, names)
    if one != two and not (".json" in other.path.name.lower() and len(one & two) > 1):
        raise MinrankError(
            f"{first.path} and {other.path} are not parts of one table: only one has the column "
            f"{min(one ^ two) or 'with no name'}. Choose the files with a pattern, such as 'train*'."
        )


def _is_one_column(path: Path, top: list[tuple[Any, ...]]) -> bool:
    """Only its ending and a short header tell such a table from a plain text."""
    name = (top[0][0] or "").split()
    return bool(re.search(r"\.[ct]sv\b", path.name.lower())) and 1 <= len(name) <= 2


@contextmanager
def open_table(path: Path, kind: Format, encoding: str | None = None) -> Iterator[FileTable]:
    """`encoding` is that of a CSV or of JSON. With None it is found from the file."""
    with (
        reading(path),
        tempfile.TemporaryDirectory() as folder,
        duckdb.connect(config={**_OFFLINE, "threads": 1, "temp_directory": folder}) as database,
    ):
        database.execute("SET enable_progress_bar = false; SET TimeZone = 'UTC'")
        database.execute(f"SET memory_limit = '{available_memory() // 2}B'")
        table = FileTable(path, database)
        try:
            if kind == "shards":
                table._load_shards(encoding, Path(folder, "table"))
            else:
                table._load(kind, encoding, Path(folder, "table"))
            yield table
        except duckdb.OutOfMemoryException as error:
            raise too_large(path) from error


def _load_text(table: FileTable, decoder: Decoder, copy: Path) -> None:
    with decoder.open(newline="") as file:
        text = file.read().replace("\ufeff", "").replace("\x1a", "")
    text = re.sub("\r+\n|\r", "\n", text).rstrip("\n") + "\n"
    if text.isspace():
        raise MinrankError(f"{table.path} is empty. Copy or save it again.")
    table.notes += decoder.notes
    table._decoder = decoder
    if re.match(r"\s*\[?\s*\{", text) or ".json" in table.path.name.lower():
        table._load_json(text, copy)
    else:
        table._load_csv(text, copy)


def _write(copy: Path, rows: Iterable[tuple[int, str]]) -> list[int]:
    """Write numbered rows in UTF-8 for DuckDB, and return their numbers."""
    numbers = []
    try:
        with copy.open("w", encoding="utf-8", newline="") as file:
            for number, row in rows:
                numbers.append(number)
                file.write(row + "\n")
    except OSError as error:
        raise MinrankError(
            f"Cannot write a working copy of the table to {copy}: {error.strerror}. Free some "
            "space, or set TMPDIR to another folder."
        ) from error
    return numbers


def _flat(column: Column) -> str:
    return f"flatten({column.sql})" if column.depth == 2 else column.sql


def _cells(column: Column) -> str:
    """Return a query for the column's single values, named `v`."""
    return f"(SELECT {f'unnest({_flat(column)})' if column.depth else column.sql} v FROM rows)"


def _text(column: Column) -> str:
    return "(v ->> '$')" if column.kind.startswith("JSON") else "v::VARCHAR"


def _digits(column: Column) -> str:
    """Return a query for each value as a program would write it, if it is a number."""
    text = _text(column)
    if column.kind == "VARCHAR":  # Spreadsheets write decimal commas, and true minus signs.
        text = f"replace(replace({text}, ',', '.'), '\u2212', '-')"
    return f"CASE lower({text}) WHEN 'true' THEN '1' WHEN 'false' THEN '0' ELSE {text} END"


def _number(column: Column) -> str:
    if not column.kind.startswith(("VARCHAR", "JSON")):
        return "TRY_CAST(v AS DOUBLE)"
    # DuckDB would take 1_11 for 111.
    return f"TRY_CAST(replace({_digits(column)}, '_', '?') AS DOUBLE)"
