"""Finds the column that orders a series, and the gaps in it."""

import re
from dataclasses import dataclass

import numpy as np

from minrank.data.roles import matching
from minrank.data.spelling import DateError, time_readings
from minrank.data.table import Column, FileTable

_USUAL_NAMES = (
    r"date|date_?time|time_?stamp|ds",
    r"time|t|time_?step|step|position|pos|row|time_?idx|period",
    r"day|week|month|quarter|year",
)
_DAY = 86400.0
_SATURDAY = 2  # Days since Thursday, 1 January 1970.
_DAYS_BEFORE_1970 = 719163
_COMPACT_DATE = r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:[0-2]\d|3[01])?"
_TIME_OF_DAY = r"\d\d?:\d\d(:[\d.]+)?( ?[AaPp][Mm])?"
_QUARTER = r"(\d{4})[ -]?[Qq]([1-4])"
_FEWEST_TO_MISS_WEEKENDS = 15


@dataclass(frozen=True)
class Clock:
    """The time of each row, as a number whose differences are lengths of time."""

    times: np.ndarray
    column: Column | None = None
    skips_weekends: bool = False
    time_of_day: Column | None = None


def time_candidates(table: FileTable, free: list[Column]) -> list[Column]:
    """Return the columns that may hold the time, the likeliest first."""
    plain = [column for column in free if not column.depth]
    named = [column for pattern in _USUAL_NAMES for column in matching(plain, pattern)]
    dates = [column for column in dict.fromkeys(named + plain) if has_dates(table, column)]
    return dates + [c for c in named if c not in dates and table.numeric_fraction(c) > 0.5]


def has_dates(table: FileTable, column: Column) -> bool:
    texts = table.first_texts(column, 5)
    if not texts or table.numeric_fraction(column) > 0.5:
        return False
    if all(re.fullmatch(_QUARTER, text) for text in texts):
        return True
    try:
        return bool(time_readings(texts[:1])) and any(map(str.isdigit, texts[0]))
    except DateError:
        return False


def is_time_of_day(table: FileTable, column: Column) -> bool:
    return all(re.fullmatch(_TIME_OF_DAY, text) for text in table.first_texts(column, 5) or [""])


def read_clock(table: FileTable, column: Column, time_of_day: Column | None = None) -> Clock:
    if time_of_day is None and (microseconds := table.iso_times(column)) is not None:
        return _dated(microseconds / 1e6, column)
    cells = table.texts(column)
    if time_of_day:
        cells = np.char.add(np.char.add(cells, " "), table.texts(time_of_day))
    written, places = np.unique(cells, return_inverse=True)
    texts = written.tolist()
    if all(re.fullmatch(_COMPACT_DATE, text) for text in texts):
        texts = [f"{text[:4]}-{text[4:6]}-{text[6:] or '01'}" for text in texts]
    elif all(re.fullmatch(_QUARTER, text) for text in texts):
        return Clock(
            np.array([4 * int(text[:4]) + int(text[-1]) for text in texts])[places], column
        )
    elif table.numeric_fraction(column) > 0.5:
        fix = "choose another column with task.position_column"
        return Clock(table.values(column, fix=fix), column)
    try:
        readings = [np.array(own, float) / 1e9 for own in time_readings(texts)]
    except DateError:
        return Clock(table.order(column), column)  # It reads durations, and words any fault.
    # 01.02.2024 and 01.03.2024 are a month or a day apart, and the evener reading is meant.
    seconds = min(readings, key=lambda own: int(gaps(np.diff(np.sort(own)), None).sum()))
    return _dated(seconds[places] - _DAYS_BEFORE_1970 * _DAY, column)


def _dated(seconds: np.ndarray, column: Column) -> Clock:
    """A series of working days has no gap at each weekend."""
    weeks, day = np.divmod(seconds - _SATURDAY * _DAY, 7 * _DAY)
    steps = np.diff(np.unique(seconds))
    is_daily = len(steps) >= _FEWEST_TO_MISS_WEEKENDS and np.median(steps) <= _DAY
    if is_daily and np.ptp(weeks) > 1 and (day >= 2 * _DAY).all():
        return Clock(seconds - weeks * 2 * _DAY, column, skips_weekends=True)
    return Clock(seconds, column)


def gaps(steps: np.ndarray, max_gap: float | None) -> np.ndarray:
    """Return which steps between rows are longer than `max_gap` of the usual one.

    The half step to spare allows for months of unequal length, and for a logger's jitter.

    >>> gaps(np.array([31, 28, 31, 61, 30]), None).tolist()
    [False, False, False, True, False]
    """
    usual = np.quantile(steps, 0.5, method="lower") if len(steps) else 0
    return np.asarray(steps > ((max_gap or 1) + 0.5) * usual)
