"""The list of results and the list of runs, as a page's address asks for them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from minrank.config.catalog import Settings
from minrank.dashboard.directory import Entry
from minrank.dashboard.query import Filter, Several, distinct, ordered, unknown_key
from minrank.errors import MinrankError
from minrank.render.results import ListedRun, Results
from minrank.render.tables import Table, cell

_ENTRY_COLUMNS = ("name", "kind", "state", "runs", "trained_rank", "verdict", "started", "command")
_MOST_TELLING_COLUMNS, _MOST_VALUES = 3, 4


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


Item = TypeVar("Item")


@dataclass(frozen=True)
class _Row(Generic[Item]):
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
        if not isinstance(value, Several):
            return cell(value)
        if len(value) > _MOST_VALUES:
            return f"{cell(value[0])}, {cell(value[1])} … {cell(value[-1])}"
        return ", ".join(map(cell, value))


@dataclass(kw_only=True)
class Listed(Generic[Item]):
    total: int
    keys: list[str]
    """All that can be filtered on, or made a column."""
    columns: list[str]
    matching: list[_Row[Item]] = field(default_factory=list)
    rows: list[_Row[Item]] = field(default_factory=list)
    """Those, and the ticked ones."""
    problem: str = ""


def list_entries(entries: Sequence[Entry], asked: Asked) -> Listed[Entry]:
    rows = []
    for entry in entries:
        listing, verdict = entry.listing, " ".join(entry.listing.verdicts)
        own = (entry.name, entry.kind, entry.state, listing.runs, Several(listing.trained_ranks))
        cells = dict(
            zip(_ENTRY_COLUMNS, (*own, verdict, entry.created, entry.command), strict=True)
        )
        text = " ".join([entry.name, entry.kind, entry.state, entry.about, entry.command, verdict])
        rows.append(_Row(entry.name, text, cells, entry.records or [{}], entry))
    columns = ["rank", *_telling_keys(rows)]
    listed = _listed(rows, columns, asked, _ENTRY_COLUMNS)
    listed.columns = [key for key in listed.columns if key not in _ENTRY_COLUMNS]
    return listed


def list_runs(results: Mapping[str, Results], asked: Asked) -> Listed[FolderRun]:
    rows = []
    for name, own in results.items():
        for listed in own.runs():
            key, cells = listed.run.run_id, listed.cells
            if len(results) > 1:
                key, cells = f"{name}/{key}", cells | {"sweep": name}
            text = " ".join(map(cell, cells.values())) if asked.filter else ""
            rows.append(_Row(key, text, cells, [listed.record], FolderRun(name, listed)))
    filled = {key for row in rows for key, value in row.cells.items() if value is not None}
    columns = [key for key in _keys(row.cells for row in rows) if key in filled]
    if len(results) > 1 and rows:
        columns.insert(1, columns.pop(columns.index("sweep")))
    return _listed(rows, columns, asked, columns)


def runs_table(listed: Listed[FolderRun]) -> Table:
    """Return the finished runs that match, in the order and with the columns that the page has."""
    finished = [row for row in listed.matching if row.item.listed.run.result]
    records = ({**row.records[0], **row.cells} for row in finished)
    return [listed.columns, *([record.get(key) for key in listed.columns] for record in records)]


def runs_in(rows: Iterable[_Row[FolderRun]], name: str) -> list[ListedRun]:
    return [row.item.listed for row in rows if row.item.folder == name]


def _listed(
    rows: list[_Row[Item]], columns: list[str], asked: Asked, own: Collection[str]
) -> Listed[Item]:
    keys = _keys([dict.fromkeys(own), *(record for row in rows for record in row.records)])
    listed: Listed[Item] = Listed(total=len(rows), keys=keys, columns=list(columns))
    if asked.sort:
        rows = ordered(rows, asked.sort, _Row.value)
    try:
        wanted = Filter(asked.filter, keys, [row.text for row in rows])
        listed.matching = [
            row
            for row in rows
            if wanted.matches(row.text, (record | row.cells for record in row.records))
        ]
        added = asked.columns.replace(",", " ").split()
        for key in added + [comparison.key for comparison in wanted.comparisons]:
            if key not in keys:
                raise unknown_key(key, keys)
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


def _telling_keys(rows: Sequence[_Row[Entry]]) -> list[str]:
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
