"""How values are written: which labels are the same, which are numbers, and dates and times."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

LARGEST_EXACT = 2**53 - 1
"""Past this, float64 gives several whole numbers one value."""

_FIRST_ACCENT = 0x300
_GAP = re.compile(
    r"n[./]?a\.?|n\.d\.|[+-]?(nan|inf(inity)?)|<na>|nat|null|none|nil|missing|unknown|\\n"
    r"|[?.\N{EN DASH}\N{EM DASH}-]+|#.*[!?]|#n/a",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[+\N{MINUS SIGN}-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_FRACTION = re.compile(r"[.,]\d*[1-9]")
_MOST_NUMBERED_CLASSES = 20
_CLOCK = re.compile(
    r"T?(?<![\d:])(\d+):([0-5]\d)(?::([0-5]\d|60)(?:[.,](\d+))?)?(?: ?([AaPp])\.?[Mm]\b\.?)?"
    r"(?: ?(?:UTC|GMT)?([+-])(\d\d?):?(\d\d)?\b)?(?: ?([A-Z]\w+/[\w/+-]+|[A-Z]{1,5}\b))?"
)
_IDLE_WORDS = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(?<=\d)(st|nd|rd|th)\b|\bat\b")
_CLEAR = ("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_MONTHS = ("%Y %m", "%m %Y", "%b %Y")
_FIELD_ORDERS = {
    "day": ("%d %m %Y", "%d %m %y"),
    "month": ("%m %d %Y", "%m %d %y"),
    "year": ("%y %m %d",),
}
_ZONE_HOURS = {"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2}
_DAY, _NANOSECONDS = 86400, 10**9


def composed(texts: np.ndarray) -> np.ndarray:
    """Return text in Unicode's form NFC. An array that needs no change is returned itself.

    >>> composed(np.array(["e\\N{COMBINING ACUTE ACCENT}", "é"])).tolist()
    ['é', 'é']
    """
    if texts.dtype.kind != "U" or not texts.size:
        return texts
    if np.ascontiguousarray(texts).view(np.uint32).max() < _FIRST_ACCENT:
        return texts
    words, places = np.unique(texts, return_inverse=True)
    normal = np.array([unicodedata.normalize("NFC", word) for word in words.tolist()])
    return texts if (normal == words).all() else normal[places].reshape(texts.shape)


def is_gap(text: str) -> bool:
    """Whether the text is a usual mark for a missing number."""
    return bool(_GAP.fullmatch(text.strip()))


def is_missing(text: str) -> bool:
    """Whether the cell is empty or has such a mark. An infinity is a fault, and no gap."""
    return not text.strip() or (is_gap(text) and "inf" not in text.lower())


def first_gap(texts: np.ndarray, *, targets: bool) -> int | None:
    """Return where the first number is missing, if the texts are numbers with gaps and not names.

    That goes by the distinct values, since most rows may be gaps. Many whole numbers beside one
    word are gaps among targets, but are common among tokens.

    >>> first_gap(np.array(["0.5", "NA", "NA"]), targets=True)
    1
    >>> first_gap(np.array(["1", "other", "other"]), targets=True)
    """
    distinct = np.unique(texts).tolist()
    numbers = [text for text in distinct if _NUMBER.fullmatch(text) and text != "-100"]
    words = [text for text in distinct if text and not _NUMBER.fullmatch(text)]
    if not numbers or not words:
        return None
    measured = any(map(_FRACTION.search, numbers)) or (
        targets and len(words) == 1 and len(numbers) > _MOST_NUMBERED_CLASSES
    )
    if all(map(is_gap, words)) or (measured and len(numbers) > len(words)):
        return int(np.isin(texts, words).argmax())
    return None


def is_inexact(array: np.ndarray) -> bool:
    """Whether the array has whole numbers that float64 would round."""
    if array.dtype.kind not in "iu" or array.itemsize < 8 or not array.size:
        return False
    return max(int(array.max()), -int(array.min())) > LARGEST_EXACT


_ZONE_HOURS |= {"EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11, "EST": -5, "EDT": -4, "CST": -6}
_ZONE_HOURS |= {"CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


class DateError(ValueError):
    """The text at `index` is at fault. The message follows "which"."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def time_order(texts: Sequence[str]) -> list[int]:
    """Return numbers that sort as the times do. Days and months must leave only one order.

    >>> time_order(["13.03.2024", "02.04.2024", "11 Mar 2024"])
    [1, 2, 0]
    >>> time_order(["02:40+02:00", "02:20+01:00"])
    [0, 1]
    """
    return _ranks(time_readings(texts)[0])


def time_readings(texts: Sequence[str]) -> list[list[int]]:
    """Return the times in nanoseconds, for each way to read the dates. All give one order."""
    parts = [_split(text) for text in texts]
    readings: dict[str, dict[str, int | None]] = {}
    furthest = 0
    for first in _FIELD_ORDERS:
        days = {date: _day(date, first) for date in {part[0] for part in parts}}
        if None in days.values():
            bad = next(index for index, part in enumerate(parts) if days[part[0]] is None)
            furthest = max(furthest, bad)
        elif days not in readings.values():
            readings[first] = days
    if not readings:
        raise DateError(furthest, "is no date or time, or is not written as those before it are")
    _require_alike([not part[0] for part in parts], "a date")
    _require_alike([part[2] is None for part in parts], "an offset from UTC")
    instants = [_instants(parts, days) for days in readings.values()]
    orders = list(map(_ranks, instants))
    for first, order in zip(readings, orders, strict=True):
        if order != orders[0]:
            index = next(i for i, rank in enumerate(order) if rank != orders[0][i])
            raise DateError(
                index,
                f"may have the {next(iter(readings))} or the {first} first. Both fit all the "
                "dates, and they give different orders",
            )
    return instants


def _split(text: str) -> tuple[str, int, int | str | None]:
    """Return the date, the nanoseconds since midnight, and the zone's name or its seconds."""
    if not (clock := _CLOCK.search(text)):
        return text, 0, None
    hour, minute, second, fraction, half, sign, hours, minutes, name = clock.groups()
    hour = int(hour) % 12 + 12 * (half in "Pp") if half else int(hour)
    seconds = 3600 * hour + 60 * int(minute) + int(second or 0)
    zone = _ZONE_HOURS[name] * 3600 if name in _ZONE_HOURS else name
    if sign:
        zone = int(f"{sign}1") * (3600 * int(hours) + 60 * int(minutes or 0))
    date = f"{text[: clock.start()]} {text[clock.end() :]}".strip()
    return date, seconds * _NANOSECONDS + int((fraction or "").ljust(9, "0")[:9]), zone


def _day(date: str, first: str) -> int | None:
    """Return the day's number, with this field first where the date does not tell."""
    if elapsed := re.fullmatch(r"(?:(-?\d+) days?,?)?(?: \+)?", date):
        return int(elapsed[1] or 0)
    plain = " ".join(re.sub("[-./,_]", " ", _IDLE_WORDS.sub("", date.lower())).split())
    plain = re.sub(r"\bsept\b", "sep", plain)
    for form in (*_CLEAR, *_FIELD_ORDERS[first], *_MONTHS):
        for own in {form, form.replace("%b", "%B")}:
            with suppress(ValueError):
                return datetime.strptime(plain, own).toordinal()
    return None


def _instants(
    parts: list[tuple[str, int, int | str | None]], days: dict[str, int | None]
) -> list[int]:
    one_zone = len({zone for _, _, zone in parts}) == 1 and "/" not in str(parts[0][2])
    instants = []
    for index, (date, time, zone) in enumerate(parts):
        local = (days[date] or 0) * _DAY * _NANOSECONDS + time
        offset = 0 if one_zone else _offset(zone, local // (60 * _NANOSECONDS))
        if offset is None:
            raise DateError(index, "has a time zone that is not known")
        instants.append(local - offset * _NANOSECONDS)
    return instants


def _offset(zone: int | str | None, minute: int) -> int | None:
    if not isinstance(zone, str):
        return zone
    day, minute = divmod(minute, 24 * 60)
    try:
        local = datetime.fromordinal(day).replace(hour=minute // 60, minute=minute % 60)
        offset = ZoneInfo(zone).utcoffset(local)
    except (KeyError, ValueError, OSError):
        return None
    return None if offset is None else int(offset.total_seconds())


def _require_alike(lacking: list[bool], what: str) -> None:
    if len(set(lacking)) > 1:
        raise DateError(lacking.index(True), f"lacks {what}, unlike other rows")


def _ranks(values: list[int]) -> list[int]:
    rank = {value: place for place, value in enumerate(sorted(set(values)))}
    return [rank[value] for value in values]
