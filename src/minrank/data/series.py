"""Reads a table of one or more long series, in the order of time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from minrank.data.arrays import listed
from minrank.data.columns import require_room_to_read, split_suffixes, validation_source
from minrank.data.roles import (
    COUNTERS,
    USUAL_NAMES,
    Casting,
    ColumnKeys,
    command,
    describe_uses,
    matching,
    names_repeat,
    unclear,
)
from minrank.data.table import Column, FileTable
from minrank.data.times import Clock, gaps, is_time_of_day, read_clock, time_candidates
from minrank.errors import MinrankError, counted

_SERIES_NAMES = (*USUAL_NAMES["sequence_column"], r"(unique|item)_?id")
_SHARED = 0.75
_SUGGESTED_LENGTH, _SUGGESTED_HORIZON, _ROWS_TO_A_STEP_AHEAD = 96, 24, 200


@dataclass(frozen=True, kw_only=True)
class Series:
    """Each array has an entry for each row: one series after another, and each in the order of time."""

    values: np.ndarray
    """The input columns. NaN is missing."""
    names: list[str]
    targets: tuple[int, ...]
    """The columns of `values` to forecast."""
    series: np.ndarray
    stretch: np.ndarray
    """A number that changes with the series, and at each gap."""
    times: np.ndarray
    """Comparable between series. Without a column for them, how far along its series a row is."""
    suffixes: np.ndarray | None
    """The set that a split column puts the row in."""
    notes: list[str]
    validation_source: str
    reading_bytes: int


def read_series(table: FileTable, keys: ColumnKeys, max_gap: float | None) -> Series:
    reading_bytes, casting = require_room_to_read(table), Casting(table, keys)
    split = next(iter(casting.role("split_column")), None)
    targets = casting.role("target_columns")
    name, clock = _name_and_clock(casting)
    inputs, targets, notes = _inputs_and_targets(casting, targets)
    if max_gap is not None and clock.column is None:
        raise MinrankError(
            f"task.max_gap needs dates or times, and {table.path} has none. Remove it."
        )
    ids = _numbered(table, name)
    order = np.lexsort((clock.times, ids))
    ids, times = ids[order], clock.times[order]
    same = np.diff(ids) == 0
    breaks = ~same
    if clock.column or len(table.columns) == 1:
        breaks[same] = gaps(np.diff(times)[same], max_gap)
    notes += _describe_time(table, clock, order[1:][breaks & same])
    if clock.column is None:
        sizes = np.bincount(ids)
        times = (np.arange(len(ids)) - (sizes.cumsum() - sizes)[ids]) / sizes[ids]
    fix = "leave that column out of task.input_columns"
    values = [table.values(c, fix="" if c in targets else fix, gaps=True)[order] for c in inputs]
    table.check_decimal_marks(inputs)
    suffixes = split_suffixes(table, split)
    uses: dict[str, Sequence[Column | None]] = {
        "series": [name],
        "times": [clock.column, clock.time_of_day],
        "inputs": inputs,
        "targets": targets,
        "the split": [split],
    }
    return Series(
        values=np.column_stack(values),
        names=[column.name for column in inputs],
        targets=tuple(map(inputs.index, targets)),
        series=ids,
        stretch=np.append(0, breaks.cumsum()),
        times=times,
        suffixes=suffixes[order] if split else None,
        notes=table.notes + describe_uses(table, uses) + notes,
        validation_source=validation_source(table, split, suffixes),
        reading_bytes=reading_bytes,
    )


def _name_and_clock(casting: Casting) -> tuple[Column | None, Clock]:
    """Return the column that tells series apart, and the times. No series has a time twice."""
    table, given, rows = casting.table, casting.given, len(casting.table.row_numbers)
    plain = [c for c in casting.free if not c.depth and table.count_distinct(c) <= rows / 2]
    name = next(iter(given.get("sequence_column") or matching(plain, *_SERIES_NAMES)), None)
    casting.take([name] if name else [])
    ids = _numbered(table, name)
    for column in given.get("position_column") or time_candidates(table, casting.free):
        clock = read_clock(table, column)
        if (repeat := _first_repeat(ids, clock.times)) is None:
            casting.take([column])
            return name, clock
        for other in (c for c in casting.free if c != column and is_time_of_day(table, c)):
            clock = read_clock(table, column, other)
            if _first_repeat(ids, clock.times) is None:
                casting.take([column, other])
                return name, replace(clock, time_of_day=other)
        # A few repeated times are slips, and no sign of several series.
        is_shared = not name and len(np.unique(clock.times)) <= _SHARED * rows
        for other in (c for c in plain if is_shared and c != column and _has_names(table, c)):
            if _first_repeat(_numbered(table, other), clock.times) is None:
                casting.take([column, other])
                return other, clock
        # A column named day or month that repeats is a measurement of the calendar.
        if "position_column" in given or not matching([column], "day|week|month|quarter|year"):
            raise table.fault(
                column,
                repeat,
                "repeats an earlier time. Drop the repeated row, or give each time its offset from "
                "UTC. If the table has several series, name their column in task.sequence_column; "
                "if the time is in another column, name that in task.position_column.",
            )
    # A table of one column has an empty row where a value is missing.
    return name, Clock(np.diff(table.row_numbers, prepend=0).clip(min=1).cumsum())


def _has_names(table: FileTable, column: Column) -> bool:
    return all(any(map(str.isalpha, text)) for text in table.first_texts(column) or [""])


def _numbered(table: FileTable, name: Column | None) -> np.ndarray:
    if name is None:
        return np.zeros(len(table.row_numbers), np.int64)
    return np.unique(table.texts(name), return_inverse=True)[1]


def _first_repeat(ids: np.ndarray, times: np.ndarray) -> int | None:
    order = np.lexsort((times, ids))
    twice = (np.diff(ids[order]) == 0) & (np.diff(times[order]) == 0)
    return int(order[1:][twice].min()) if twice.any() else None


def _inputs_and_targets(
    casting: Casting, targets: list[Column]
) -> tuple[list[Column], list[Column], list[str]]:
    table, notes = casting.table, []
    inputs = casting.given.get("input_columns")
    measured = _measurements(table, casting.free) if inputs is None else inputs
    if not targets and len(measured) != 1:
        raise unclear(table, "target_columns", measured)
    targets = targets or measured
    if inputs is None:
        inputs = [column for column in table.columns if column in measured + targets]
    elif added := [column for column in targets if column not in inputs]:
        inputs = inputs + added
        notes.append(
            f"A forecast needs the past of {listed([c.name for c in added])}, so that is an input too."
        )
    for column in inputs:
        if column.depth:
            raise MinrankError(
                f"Column {column.name} of {table.path} holds lists. For a forecast, give a row "
                "for each time, with one number in each cell."
            )
    return inputs, targets, notes


def _measurements(table: FileTable, free: list[Column]) -> list[Column]:
    others = [column for column in free if not column.depth and not matching([column], COUNTERS)]
    return [column for column in others if table.numeric_fraction(column)]


def _describe_time(table: FileTable, clock: Clock, after_gaps: np.ndarray) -> list[str]:
    notes = ["No row falls on a weekend, so those are no gaps."] if clock.skips_weekends else []
    if clock.column is None:
        notes.append("No column has dates, so time goes by the order of the rows.")
    if len(after_gaps):
        row = after_gaps[0]
        where = (
            table.strings(clock.column)[row] if clock.column else f"row {table.row_numbers[row]}"
        )
        notes.append(
            f"The times have {counted(len(after_gaps), 'gap')}, the first before {where}, and no "
            "window spans one."
        )
    return notes


def refuse_long_series(table: FileTable, keys: ColumnKeys) -> None:
    """Raise if a table that holds no sequences looks like a series that was given no horizon."""
    casting, rows = Casting(table, keys), len(table.row_numbers)
    times = casting.given.get("position_column") or time_candidates(table, casting.free)
    targets = casting.given.get("target_columns") or matching(casting.free, "targets?", "y")
    measured = _measurements(table, [c for c in casting.free if c not in times[:1]])
    has_sequences = keys.sequence_column or names_repeat(table, casting.free)
    has_labels = matching(casting.free, "labels?|class") or any(c.depth for c in table.columns)
    if (has_sequences and (targets or not times)) or has_labels or not (targets or measured):
        return
    horizon = max(1, min(_SUGGESTED_HORIZON, rows // _ROWS_TO_A_STEP_AHEAD))
    meant = command(
        table,
        f"task.target_columns={(targets or measured)[-1].name}",
        f"seq_len={max(8, horizon * _SUGGESTED_LENGTH // _SUGGESTED_HORIZON)}",
        f"task.horizon={horizon}",
    )
    raise MinrankError(
        f"{table.path} looks like a long series, and there is no task.horizon. To forecast it: "
        f"`{meant}`\nIf its rows are the positions of many sequences, name their columns with "
        f"task.sequence_column=NAME and task.target_columns=NAME. The columns are "
        f"{listed([column.name for column in table.columns])}."
    )
