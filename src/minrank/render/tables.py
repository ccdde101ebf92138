"""Tables as rows of cells, for the terminal, the pages and the exports, and those of verdicts."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from minrank.config.schema import show
from minrank.verdicts.comparison import Frontier
from minrank.verdicts.labels import describe
from minrank.verdicts.verdict import RankRow, Verdict
from minrank.verdicts.wording import STATES, metric_name, size_name

Table = list[list[Any]]
"""A header, then the rows."""


class Number(str):
    """A cell that reads as `text`. A CSV has its `value` instead, and a column for each of `parts`."""

    value: float | None
    parts: dict[str, Any]

    def __new__(cls, text: str, value: float | None = None, **parts: Any) -> Self:
        number = super().__new__(cls, text)
        number.value, number.parts = value, parts
        return number

    @classmethod
    def of(cls, value: float | None, style: str) -> Self:
        return cls("-" if value is None else format(value, style), value)


def in_numbers(table: Table) -> Table:
    """Return the table with one number in each cell that had formatted ones.

    >>> in_numbers([["solved"], [Number("1/3", 1, runs=3)], ["-"]])
    [['solved', 'solved: runs'], [1, 3], ['-', None]]
    """
    columns = []
    for name, *cells in zip(*table, strict=True):
        values = [own.value if isinstance(own, Number) else own for own in cells]
        parts = [own.parts if isinstance(own, Number) else {} for own in cells]
        keys = dict.fromkeys(key for own in parts for key in own)
        if not keys or any(value is not None for value in values):
            columns.append([name, *values])
        for key in keys:
            columns.append([f"{name}: {key.replace('_', ' ')}", *(own.get(key) for own in parts)])
    return [list(row) for row in zip(*columns, strict=True)] or [[]]


def pairs(noun: str, values: Mapping[str, Any]) -> Table:
    return [[noun, "value"], *([key, value] for key, value in values.items() if value is not None)]


def as_table(rows: Sequence[dict[str, Any]]) -> Table:
    """Columns with nothing in them are left out."""
    filled = {key for row in rows for key, value in row.items() if value is not None}
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key in filled]
    return [columns, *([row.get(column) for column in columns] for row in rows)]


def cell(value: Any) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else show(value)


def aligned(table: Table) -> str:
    rows = [list(map(cell, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def plotted(row: RankRow) -> float | None:
    """Return the one statistic that stands for a size, in tables and charts alike."""
    return row.estimate if row.state else row.median


def rank_table(verdict: Verdict) -> Table:
    """With intervals a size has the value that its verdict is on, and else the median of its runs."""
    noun, metric = size_name(verdict.size_key), metric_name(verdict.metric)
    meets = "within tolerance" if verdict.relative else "solved"
    rows = []
    for row in verdict.ranks:
        if verdict.has_intervals:
            cells = {metric: Number.of(row.estimate, ".4g")} | _interval(verdict, row)
        else:
            cells = {f"median {metric}": Number.of(row.median, ".3g")}
            cells["range"] = _range(row.low, row.high, row.ok > 1)
        lost = f" ({row.runs - row.ok} failed or diverged)" if row.ok < row.runs else ""
        solved = None if verdict.target is None else row.solved
        count = "-" if solved is None else f"{solved}/{row.runs}"
        cells[meets] = Number(count + lost, solved, of_runs=row.runs, failed=row.runs - row.ok)
        if verdict.has_intervals:
            cells["result"] = STATES[row.state] if row.state else Number("-")
        if any(own.limit is not None for own in verdict.ranks):
            cells[f"proved {verdict.bound_name}"] = Number.of(row.limit, ".3g")
        rows.append({noun: row.rank} | cells)
    return as_table(rows)


def _range(low: float | None, high: float | None, is_shown: bool) -> Number:
    return Number(f"{low:.3g} to {high:.3g}" if is_shown else "-", low=low, high=high)


def _interval(verdict: Verdict, row: RankRow) -> dict[str, Any]:
    """A relative verdict is about the difference from its reference, which is its largest size."""
    level, style, heading = 0.0, ".4g", "95% limits"
    if verdict.relative:
        level = next(own.estimate for own in reversed(verdict.ranks) if own.estimate is not None)
        style, heading = "+.2g", "over the reference (95% limits)"
    if row.estimate is None:
        return {heading: Number("-")}
    lower, upper = (None if limit is None else limit - level for limit in (row.lower, row.upper))
    text = " to ".join("?" if limit is None else format(limit, style) for limit in (lower, upper))
    if not verdict.relative:
        return {heading: Number(text, lower=lower, upper=upper)}
    excess = row.estimate - level
    text = "reference" if lower == upper == 0 else f"{excess:{style}} ({text})"
    return {heading: Number(text, excess, lower=lower, upper=upper)}


def frontier_table(frontier: Frontier) -> Table:
    """Return a header and a row for each model, from the smallest up."""
    verdict = frontier.verdict
    header = [
        size_name(verdict.size_key),
        "model",
        f"median {metric_name(verdict.metric)}",
        "range",
        "frontier",
    ]
    rows = [
        [
            design.size,
            describe(design.settings),
            Number.of(design.median, ".3g"),
            _range(design.low, design.high, design.low < design.high),
            STATES.get(verdict.row(design.size).state or "", "yes") if design.on_frontier else "",
        ]
        for design in frontier.designs
    ]
    return [header, *rows]


def plausible_range(verdict: Verdict) -> Number | None:
    if verdict.plausible_ranks is None:
        return None
    low, high = verdict.plausible_ranks
    text = f"{low} or more" if high is None else str(high) if low == high else f"{low} to {high}"
    return Number(text, low=low, high=high)


def _trained(verdict: Verdict, is_final: bool) -> Number:
    size = verdict.smallest_solving_rank
    if is_final:
        return Number(str(size or "none"), size)
    return Number(f"{size or 'none'} so far", size, state="so far")


def answers(verdicts: Sequence[Verdict], is_final: bool = True) -> list[dict[str, Any]]:
    return [
        {
            "setting": describe(verdict.settings) or None,
            f"trained: smallest solving {size_name(verdict.size_key)}": _trained(verdict, is_final),
            "plausible": plausible_range(verdict),
            "largest too small in training": verdict.largest_failing_rank,
            "proved lower bound": verdict.proven_lower_bound,
            "constructed": verdict.constructed_rank,
            "predicted": verdict.predicted_rank,
        }
        for verdict in verdicts
    ]
