"""Tables as rows of cells, for the terminal, the pages and the exports, and those of verdicts."""

from collections.abc import Sequence
from typing import Any

from minrank.config.schema import show
from minrank.verdicts.comparison import Frontier
from minrank.verdicts.labels import describe
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import STATES, metric_name, size_name

Table = list[list[Any]]
"""A header, then the rows."""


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


def rank_table(verdict: Verdict) -> list[list[str]]:
    """Return a header and a row for each rank."""
    rows = [
        [
            size_name(verdict.size_key),
            f"median {metric_name(verdict.metric)}",
            "range",
            "within tolerance" if verdict.relative else "solved",
        ]
    ]
    for row in verdict.ranks:
        lost = f" ({row.runs - row.ok} failed or diverged)" if row.ok < row.runs else ""
        rows.append(
            [
                str(row.rank),
                f"{row.median:.3g}" if row.ok else "-",
                f"{row.low:.3g} to {row.high:.3g}" if row.ok > 1 else "-",
                ("-" if verdict.target is None else f"{row.solved}/{row.runs}") + lost,
            ]
        )
    if verdict.has_intervals:
        for cells, more in zip(rows, _interval_columns(verdict), strict=True):
            cells += more
    if any(row.limit is not None for row in verdict.ranks):
        limits = ["-" if row.limit is None else f"{row.limit:.3g}" for row in verdict.ranks]
        for cells, limit in zip(rows, [f"proved {verdict.bound_name}", *limits], strict=True):
            cells.append(limit)
    return rows


def _interval_columns(verdict: Verdict) -> list[list[str]]:
    """A relative verdict is about the difference from its reference, which is its largest size."""
    level, style, heading = 0.0, ".4g", "chosen model (95% limits)"
    if verdict.relative:
        level = next(row.estimate for row in reversed(verdict.ranks) if row.estimate is not None)
        style, heading = "+.2g", "over the reference (95% limits)"
    columns = [[heading, "result"]]
    for row in verdict.ranks:
        if row.state is None or row.estimate is None:
            columns.append(["-", "-"])
            continue
        shown = [
            "?" if value is None else format(value - level, style)
            for value in (row.estimate, row.lower, row.upper)
        ]
        is_reference = verdict.relative and row.lower == row.upper == level
        columns.append(
            ["reference" if is_reference else "{} ({} to {})".format(*shown), STATES[row.state]]
        )
    return columns


def frontier_table(frontier: Frontier) -> list[list[str]]:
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
            str(design.size),
            describe(design.settings),
            f"{design.median:.3g}",
            f"{design.low:.3g} to {design.high:.3g}" if design.low < design.high else "-",
            STATES.get(verdict.row(design.size).state or "", "yes") if design.on_frontier else "",
        ]
        for design in frontier.designs
    ]
    return [header, *rows]


def plausible_range(verdict: Verdict) -> str | None:
    if verdict.plausible_ranks is None:
        return None
    low, high = verdict.plausible_ranks
    if high is None:
        return f"{low} or more"
    return str(high) if low == high else f"{low} to {high}"


def answers(verdicts: Sequence[Verdict], is_final: bool = True) -> list[dict[str, Any]]:
    return [
        {
            "setting": describe(verdict.settings) or None,
            f"trained: smallest solving {size_name(verdict.size_key)}": (
                (verdict.smallest_solving_rank or "none")
                if is_final
                else f"{verdict.smallest_solving_rank or 'none'} so far"
            ),
            "plausible": plausible_range(verdict),
            "largest too small in training": verdict.largest_failing_rank,
            "proved lower bound": verdict.proven_lower_bound,
            "constructed": verdict.constructed_rank,
            "predicted": verdict.predicted_rank,
        }
        for verdict in verdicts
    ]
