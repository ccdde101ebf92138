"""The list of results and the list of runs, filtered and sorted as a page's address asks."""

import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.dashboard.directory import FolderEntry
from minrank.errors import MinrankError, did_you_mean
from minrank.render.results import ListedRun, Results
from minrank.render.tables import Table, cell

_ENTRY_COLUMNS = ("name", "kind", "state", "runs", "trained_rank", "verdict", "started", "command")
_MOST_TELLING_COLUMNS, _MOST_VALUES = 3, 4

Item = TypeVar("Item")

_SIGN = "<=|>=|!=|==|=|<|>"
# A value goes on past a comma and spaces, unless another condition begins there.
_VALUES = rf"(?:[^\s,]|\s*,\s*(?![\w.]+\s*(?:{_SIGN}))(?=[^\s,]))*"
_TERM = re.compile(rf'([\w.]+)\s*({_SIGN})\s*("[^"]*"|{_VALUES})|("[^"]*"|[^\s,]\S*)')
_DATE = re.compile(r"\d{4}(-\d\d(-\d\d([ T]\d\d(:\d\d){0,2})?)?)?")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


@dataclass(frozen=True, kw_only=True)
class Asked:
    """What a reader has typed, sorted and ticked. It lives in the page's address."""

    filter: str = ""
    sort: str = ""
    columns: str = ""
    ticked: Collection[str] = ()


class FolderRun(NamedTuple):
    folder: str
    listed: ListedRun


@dataclass(frozen=True)
class _ListRow(Generic[Item]):
    key: str
    text: str
    cells: dict[str, Any]
    records: Sequence[Settings]
    item: Item

    def value(self, key: str) -> Any:
        if key in self.cells:
            return self.cells[key]
        return distinct(record[key] for record in self.records if record.get(key) is not None)

    def shown(self, key: str) -> str:
        value = self.value(key)
        if not isinstance(value, _ManyValues):
            return cell(value)
        if len(value) > _MOST_VALUES:
            return f"{cell(value[0])}, {cell(value[1])} … {cell(value[-1])}"
        return ", ".join(map(cell, value))


@dataclass(kw_only=True)
class Selection(Generic[Item]):
    total: int
    keys: list[str]
    """All that can be filtered on, or made a column."""
    columns: list[str]
    matching: list[_ListRow[Item]] = field(default_factory=list)
    rows: list[_ListRow[Item]] = field(default_factory=list)
    """Those, and the ticked ones."""
    problem: str = ""


def list_entries(entries: Sequence[FolderEntry], asked: Asked) -> Selection[FolderEntry]:
    rows = []
    for entry in entries:
        listing, verdict = entry.listing, " ".join(entry.listing.verdicts)
        own = (
            entry.name,
            entry.kind,
            entry.state,
            listing.runs,
            # What nothing solves needs more than any rank that was tried.
            _ManyValues([*listing.trained_ranks, *[math.inf] * listing.some_unsolved]),
        )
        cells = dict(
            zip(_ENTRY_COLUMNS, (*own, verdict, entry.created, entry.command), strict=True)
        )
        text = " ".join([entry.name, entry.kind, entry.state, entry.about, entry.command, verdict])
        rows.append(_ListRow(entry.name, text, cells, entry.records or [{}], entry))
    columns = ["rank", *_telling_keys(rows)]
    listed = _listed(rows, columns, asked, _ENTRY_COLUMNS)
    listed.columns = [key for key in listed.columns if key not in _ENTRY_COLUMNS]
    return listed


def list_runs(results: Mapping[str, Results], asked: Asked) -> Selection[FolderRun]:
    rows = []
    for name, own in results.items():
        for listed in own.runs():
            key, cells = listed.run.run_id, listed.cells
            if len(results) > 1:
                key, cells = f"{name}/{key}", cells | {"folder": name}
            text = " ".join(map(cell, cells.values())) if asked.filter else ""
            rows.append(_ListRow(key, text, cells, [listed.record], FolderRun(name, listed)))
    filled = {key for row in rows for key, value in row.cells.items() if value is not None}
    columns = [key for key in _keys(row.cells for row in rows) if key in filled]
    if len(results) > 1 and rows:
        columns.insert(1, columns.pop(columns.index("folder")))
    return _listed(rows, columns, asked, columns)


def runs_table(listed: Selection[FolderRun]) -> Table:
    """Return the finished runs that match, in the order and with the columns that the page has."""
    finished = [row for row in listed.matching if row.item.listed.run.result]
    records = ({**row.records[0], **row.cells} for row in finished)
    return [listed.columns, *([record.get(key) for key in listed.columns] for record in records)]


def runs_in(rows: Iterable[_ListRow[FolderRun]], name: str) -> list[ListedRun]:
    return [row.item.listed for row in rows if row.item.folder == name]


def _listed(
    rows: list[_ListRow[Item]], columns: list[str], asked: Asked, own: Collection[str]
) -> Selection[Item]:
    keys = _keys([dict.fromkeys(own), *(record for row in rows for record in row.records)])
    listed: Selection[Item] = Selection(total=len(rows), keys=keys, columns=list(columns))
    if asked.sort:
        rows = _ordered(rows, asked.sort, _ListRow.value)
    try:
        wanted = Filter(asked.filter, keys, [row.text for row in rows])
        matching = [
            row
            for row in rows
            if wanted.matches(row.text, (record | row.cells for record in row.records))
        ]
        for condition in wanted.conditions:
            condition.require_numbers(rows)
        listed.matching = matching
        added = asked.columns.replace(",", " ").split()
        for key in added + [condition.key for condition in wanted.conditions]:
            if key not in keys:
                raise _unknown_key(key, keys)
            if key not in listed.columns:
                listed.columns.append(key)
    except MinrankError as error:
        listed.problem = str(error)
    shown = {row.key for row in listed.matching} | set(asked.ticked)
    listed.rows = [row for row in rows if row.key in shown]
    return listed


def _keys(records: Iterable[Mapping[str, Any]]) -> list[str]:
    # The runs of a sweep mostly have the same keys.
    return list(dict.fromkeys(key for keys in dict.fromkeys(map(tuple, records)) for key in keys))


def _telling_keys(rows: Sequence[_ListRow[FolderEntry]]) -> list[str]:
    """Return the settings that most often tell apart the folders of one kind, model and task."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.item.kind, row.item.about].append(row)
    counts: Counter[str] = Counter()
    for group in (group for group in alike.values() if len(group) > 1):
        for key in group[0].item.setting_keys:
            counts[key] += len({row.shown(key) for row in group} - {""}) - 1
    telling = [key for key, count in counts.most_common() if count > 0 and key != "rank"]
    return telling[:_MOST_TELLING_COLUMNS]


class _ManyValues(tuple[Any, ...]):
    """The values of a cell that has more than one. Any of them can match."""


@dataclass(frozen=True)
class _Condition:
    key: str
    sign: str
    wanted: list[float | str]

    def holds(self, record: Mapping[str, Any]) -> bool:
        if self.key not in record:
            return False
        values = list(map(_plain, _values(record[self.key])))
        if self.key == "started":
            # A date stands for its whole year, month or day.
            values = [str(values[0])[: len(str(date))] for date in self.wanted]
        if ordering := _ORDERINGS.get(self.sign):
            return any(
                type(v) is type(self.wanted[0]) and ordering(v, self.wanted[0]) for v in values
            )
        return any((value in self.wanted) != (self.sign == "!=") for value in values)

    def require_numbers(self, rows: Sequence[_ListRow[Any]]) -> None:
        """Text is neither over nor under a number, and no rows would pass for an answer."""
        if self.sign in _ORDERINGS and self.key != "started":
            values = [v for row in rows for v in _values(row.value(self.key)) if v is not None]
            if values and all(isinstance(_plain(value), str) for value in values):
                raise MinrankError(
                    f"{self.key} holds text, so it takes = or !=, and not {self.sign}."
                )


class Filter:
    """Words to find, and conditions. All must hold.

    >>> wanted = Filter("Soft rank >= 4 seed=0,1", ["rank", "seed"], [])
    >>> [wanted.matches("softmax", [{"rank": _ManyValues([2, rank]), "seed": 1}]) for rank in (3, 16)]
    [False, True]
    """

    def __init__(self, typed: str, keys: Collection[str], texts: Collection[str]) -> None:
        """`keys` can be compared. `texts` are the rows' own, which may have `=` in them."""
        self.words: list[str] = []
        self.conditions: list[_Condition] = []
        known = {key.lower(): key for key in keys}
        for term in _TERM.finditer(typed):
            key, sign, value, word = term.groups()
            if key and key.lower() in known:
                self.conditions.append(_condition(known[key.lower()], sign, value))
            elif word or any(term[0].lower() in text.lower() for text in texts):
                self.words.append(term[0].strip('"').lower())
            else:
                raise _unknown_key(key, keys)

    def matches(self, text: str, records: Iterable[Mapping[str, Any]]) -> bool:
        """A row may have several records, as a sweep has runs. One must meet every condition."""
        return all(word in text.lower() for word in self.words) and any(
            all(condition.holds(record) for condition in self.conditions) for record in records
        )


def _unknown_key(key: str, keys: Collection[str]) -> MinrankError:
    return MinrankError(f"Nothing here has the key {key}.{did_you_mean(key, keys)}")


def _ordered(rows: Sequence[Item], sort: str, cell: Callable[[Item, str], Any]) -> list[Item]:
    """Sort by a key, or by `-key` from the largest down. Empty cells come last either way."""
    key, descending = sort.removeprefix("-"), sort.startswith("-")

    def rank(row: Item) -> list[tuple[bool, float | str]]:
        values = (value for value in _values(cell(row, key)) if value not in (None, ""))
        return sorted(((isinstance(v, str), v) for v in map(_plain, values)), reverse=descending)

    filled = sorted((row for row in rows if rank(row)), key=rank, reverse=descending)
    return filled + [row for row in rows if not rank(row)]


def distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return each value once, in order."""
    once = {show(value): value for value in values}
    return _ManyValues(_ordered(list(once.values()), "", lambda value, _: value))


def _condition(key: str, sign: str, value: str) -> _Condition:
    if not value:
        raise MinrankError(f"{key}{sign} needs a value.")
    choices = [value.strip('"')] if value[0] in '"[' else re.split(r"\s*,\s*", value)
    wanted = list(map(_plain, choices))
    if key == "started":
        if not all(map(_DATE.fullmatch, choices)) or (sign in _ORDERINGS and choices[1:]):
            raise MinrankError(f"started{sign} needs a date, such as 2025, 2025-03 or 2025-03-14.")
        wanted = [date.replace("T", " ") for date in choices]
    elif sign in _ORDERINGS and (len(wanted) > 1 or isinstance(wanted[0], str)):
        raise MinrankError(f"{key}{sign} needs one number, and {value} is not one.")
    return _Condition(key, sign, wanted)


def _values(cell: Any) -> Sequence[Any]:
    return cell if isinstance(cell, _ManyValues) else [cell]


def _plain(value: Any) -> float | str:
    text = show(value).lower()
    with suppress(ValueError):
        return float(text)
    return text
