"""Turns a table's columns into arrays. A row is a position, or a whole sequence held in lists."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from minrank.data.arrays import NamedArrays, padded, padded_lengths
from minrank.data.files import MAP_INSTEAD
from minrank.data.layout import Targets
from minrank.data.roles import (
    ColumnKeys,
    Inputs,
    Roles,
    Unclear,
    assign_roles,
    describe_roles,
    plain_name,
)
from minrank.data.spelling import LARGEST_EXACT, first_gap
from minrank.data.table import Column, FileTable
from minrank.errors import MinrankError, counted
from minrank.limits import available_memory, require_memory
from minrank.signature import IGNORED

# What holds for this fraction of a table is its rule, and an exception is more likely a slip.
_NEARLY_ALL = 0.9
# DuckDB's copy of a value, and ours in float64 as they are gathered, ordered and padded.
_BYTES_TO_READ_A_VALUE = 40
_SUFFIXES = {"train": "", "training": "", "test": "_test"} | dict.fromkeys(
    ("val", "valid", "validation", "dev"), "_val"
)

# Whether a lone column may hold labels or tokens: as the user said, as its values tell, or not.
_AreNames = Literal["said", "maybe", "no"]


@dataclass(frozen=True)
class _RowOrder:
    lengths: np.ndarray
    first_rows: np.ndarray
    order: np.ndarray
    """Puts a value for each position in the order of the sequences and their positions."""


def table_arrays(
    table: FileTable,
    keys: ColumnKeys,
    *,
    targets: Targets,
    per_sequence: bool | None,
    next_token: bool,
) -> NamedArrays:
    """Return the arrays that a file of the same data would hold."""
    roles = assign_roles(table, keys, next_token)
    reading_bytes = require_room_to_read(table)
    suffixes, notes = split_suffixes(table, roles.split), describe_roles(table, roles)
    if roles.sequence:
        sequences = _by_position(table, roles.sequence, roles.position, suffixes)
        if not roles.position and (np.diff(sequences.order) != 1).any():
            notes.append(
                f"Rows with the same {roles.sequence.name} lie apart, and were joined in the "
                "file's order."
            )
    else:
        lengths = table.lengths(roles.inputs[0])
        sequences = _RowOrder(lengths, np.arange(len(lengths)), np.arange(lengths.sum()))
        for column in roles.inputs + roles.masks:
            _require_lengths(table, column, lengths, roles.inputs[0].name)
    by_position = {plain_name(column.name): table.values(column) for column in roles.masks}
    by_position["X"] = _inputs(table, roles, keys.inputs, list(by_position.values()))
    by_position = {name: values[sequences.order] for name, values in by_position.items()}
    notes += describe_gaps(by_position["X"], "input", "filled with the training mean and marked")
    by_sequence: dict[str, np.ndarray] = {}
    kept = np.ones(len(sequences.lengths), bool)
    if roles.targets:
        y, per_sequence = _targets(table, roles, sequences, targets, per_sequence)
        notes += describe_gaps(missing := missing_targets(y), "target", "not scored")
        kept = ~missing if per_sequence else kept
        y = np.where(y == "", str(IGNORED), y) if y.dtype.kind == "U" else y
        (by_sequence if per_sequence else by_position)["Y"] = y
    if roles.group:
        by_sequence["groups"] = _groups(table, roles, roles.group, sequences)
    if np.ptp(sequences.lengths):
        by_position.setdefault("attention_mask", np.ones(sequences.lengths.sum(), bool))
    arrays = _sets(table, by_position, by_sequence, sequences, suffixes, kept)
    sources = {name: own for name, own in (("X", roles.inputs), ("Y", roles.targets)) if own}
    numeric = [c for name, own in sources.items() if arrays[name].dtype.kind != "U" for c in own]
    table.check_decimal_marks(numeric)
    columns = {
        name: [column.name for column in own]
        for name, own in sources.items()
        if all(column.depth == (0 if roles.sequence else 1) for column in own)
    }
    if per_sequence and not roles.sequence:
        columns.pop("Y", None)
    read = roles.inputs + roles.targets if keys.input_columns else table.columns
    others = (roles.sequence, roles.position, roles.group)
    if any(table.is_numbers_with_underscores(column) for column in read if column not in others):
        table.revisions.add("labels")
    notes, revisions = table.notes + notes, sorted(table.revisions)
    source = validation_source(table, roles.split, suffixes)
    return NamedArrays(
        arrays, notes, per_sequence, columns, reading_bytes, revisions, source, has_gaps=True
    )


def require_room_to_read(table: FileTable) -> int:
    """Return the bytes that it takes."""
    reading_bytes = _BYTES_TO_READ_A_VALUE * sum(map(table.count_values, table.columns))
    require_memory(reading_bytes, available_memory(), f"Reading {table.path}", MAP_INSTEAD)
    return reading_bytes


def describe_gaps(values: np.ndarray, noun: str, fate: str) -> list[str]:
    """`values` are true or NaN where one is missing."""
    gaps = np.isnan(values) if values.dtype.kind == "f" else values
    count = int(gaps.sum()) if gaps.dtype == bool else 0
    verb = "is missing, and is" if count == 1 else "are missing, and are"
    return [f"{counted(count, noun)} {verb} {fate}."] if count else []


def missing_targets(y: np.ndarray) -> np.ndarray:
    """Return which rows lack their label, or any of their numbers."""
    gaps = y == "" if y.dtype.kind == "U" else np.isnan(y)
    return np.asarray(gaps.reshape(len(y), -1).any(1))


def validation_source(table: FileTable, split: Column | None, suffixes: np.ndarray) -> str:
    if split is None or "_val" not in suffixes:
        return ""
    words = np.unique(np.char.strip(table.texts(split)[suffixes == "_val"]))
    return f"whose {split.name} is {' or '.join(words)}"


def split_suffixes(table: FileTable, split: Column | None) -> np.ndarray:
    """Return how the names of the arrays end that each row goes into."""
    if split is None:
        return np.full(len(table.row_numbers), "")
    written = np.char.strip(table.texts(split))
    words, first, rows = np.unique(written, return_index=True, return_inverse=True)
    for word, row in zip(words.tolist(), first, strict=True):
        if word.lower() not in _SUFFIXES:
            raise table.fault(split, row, f"holds {word!r}. Write train, validation or test.")
    return np.array([_SUFFIXES[word.lower()] for word in words])[rows]


def _by_position(
    table: FileTable, sequence: Column, position: Column | None, suffixes: np.ndarray
) -> _RowOrder:
    """Sequences keep the file's order. If their rows are mixed, they are sorted by name."""
    names = table.texts(sequence)
    _, first, ids = np.unique(np.char.add(names, suffixes), return_index=True, return_inverse=True)
    if len(first) == len(ids):
        raise Unclear(
            f"No two rows of {table.path} have the same {sequence.name}, so every sequence would "
            "have one position. Give a row for each position, and set task.sequence_column."
        )
    numbered = table.is_number(sequence)
    stray = ~numbered & (np.bincount(ids)[ids] == 1)
    if stray.any() and numbered.mean() > _NEARLY_ALL and numbered[~stray].all():
        row = int(stray.argmax())
        raise table.fault(
            sequence,
            row,
            f"holds {str(names[row])!r}, and the other sequences have numbers. "
            "Correct it or drop the row.",
        )
    if np.count_nonzero(np.diff(ids)) < len(first):
        rank = first.argsort().argsort()
    else:
        rank = np.lexsort((names[first], np.char.str_len(names[first]))).argsort()
    ids = rank[ids]
    places = np.arange(len(ids)) if position is None else table.order(position)
    order = np.lexsort((places, ids))
    twice = (np.diff(ids[order]) == 0) & (np.diff(places[order]) == 0)
    if position and twice.any():
        row = order[twice.argmax() + 1]
        raise table.fault(
            position,
            row,
            f"repeats a position of sequence {names[row]}. Drop the repeated row. If that column "
            "is not the position, name it in task.input_columns.",
        )
    clock = table.clock_order(position) if position else None
    if clock is not None and (np.lexsort((clock, ids)) != order).any():
        table.revisions.add("offsets")
    lengths = np.bincount(ids)
    return _RowOrder(lengths, order[lengths.cumsum() - lengths], order)


def _groups(table: FileTable, roles: Roles, group: Column, sequences: _RowOrder) -> np.ndarray:
    """Return a number for each sequence, which is equal where the column's value is."""
    names = table.texts(group)
    if roles.sequence:
        firsts = sequences.first_rows.repeat(sequences.lengths)
        if (other := names[sequences.order] != names[firsts]).any():
            row, first = sequences.order[other.argmax()], firsts[other.argmax()]
            raise table.fault(
                group,
                row,
                f"holds {str(names[row])!r}, and row {table.row_numbers[first]} of the same "
                f"sequence holds {str(names[first])!r}. A sequence has one group: correct one.",
            )
    return np.unique(names[sequences.first_rows], return_inverse=True)[1]


def _require_lengths(table: FileTable, column: Column, lengths: np.ndarray, whose: str) -> None:
    own = table.lengths(column)
    if (own != lengths).any():
        row = int((own != lengths).argmax())
        raise table.fault(
            column,
            row,
            f"has {counted(own[row], 'value')}, and {whose} has {lengths[row]}. "
            "Their lengths must match.",
        )


def _lone_column(
    table: FileTable, column: Column, names: _AreNames, fix: str, targets: bool
) -> np.ndarray:
    """Return labels or tokens as text, unless numbers tell them apart as well.

    A missing number is NaN, and a missing label is empty.
    """
    if not table.is_number(column).all():
        # Among words, a few numbers are words too. Among numbers, a word is a mistake.
        if names == "said" or table.numeric_fraction(column) <= 0.5:
            cells = np.array(table.strings(column))
            if names == "said" or first_gap(cells, targets=targets) is None:
                return cells if targets and "" in cells else table.texts(column)
        return table.values(column, fix=fix, gaps=True)
    numbers = table.values(column)
    whole = (numbers == numbers.round()).all()
    # 1.0 is only how some programs write 1, but 01 beside 1 is a code.
    pattern = r"\d" if names == "said" else r"^0\d"
    spelled = (whole or names == "said") and table.has_spellings(column, pattern)
    if spelled:
        table.revisions.add("labels")
    elif names == "maybe" or (whole and np.abs(numbers).max() <= LARGEST_EXACT):
        return numbers
    texts = table.texts(column)
    if not targets:
        return texts
    texts = np.where(numbers == IGNORED, str(IGNORED), texts)
    with suppress(ValueError, OverflowError):
        return texts if spelled else texts.astype(np.int64)
    return texts


def _values(
    table: FileTable,
    columns: list[Column],
    depth: int,
    names: _AreNames,
    fix: str,
    *,
    targets: bool,
) -> np.ndarray:
    """Return the columns side by side. Lists deeper than `depth` are vectors."""
    values = []
    for column in columns:
        if names != "no" and len(columns) == 1 and column.depth == depth:
            own = _lone_column(table, column, names, fix, targets)
        else:
            own = table.values(column, fix=fix, gaps=True)
        if column.depth == 1 and depth == 0:
            lengths = table.lengths(column)
            _require_lengths(table, column, np.full_like(lengths, lengths[0]), "the first row")
            own = own.reshape(len(lengths), -1)
        elif column.depth:
            table.lengths(column)
        values.append(own)
    return values[0] if len(values) == 1 else np.column_stack(values)


def _inputs(table: FileTable, roles: Roles, kind: Inputs, masks: list[np.ndarray]) -> np.ndarray:
    """A lone column of whole numbers or of text is tokens, unless `kind` says otherwise."""
    lone = len(roles.inputs) == 1
    names: _AreNames = "maybe" if kind is None else "said" if kind == "tokens" else "no"
    fix = "set task.inputs=tokens" if lone else "leave that column out of task.input_columns"
    x = _values(table, roles.inputs, 0 if roles.sequence else 1, names, fix, targets=False)
    if kind == "tokens" and x.ndim > 1:
        raise MinrankError(
            f"task.inputs=tokens needs one value at each position, and {table.path} gives "
            f"{x.shape[1]}. Name one column in task.input_columns."
        )
    if x.ndim > 1 or kind == "tokens" or x.dtype.kind == "U":
        return x
    read = x[np.all(masks, axis=0)] if masks else x  # Padding may be -1.
    read = read[~np.isnan(read)]
    ids = (read == read.round()).all() and (read >= 0).all()
    if ids and kind is None:  # A token has no mean to stand in for it.
        table.values(roles.inputs[0], fix="set task.inputs=vectors if these are measurements")
    return x if ids and kind is None else x[:, None]


def _targets(
    table: FileTable,
    roles: Roles,
    sequences: _RowOrder,
    targets: Targets,
    per_sequence: bool | None,
) -> tuple[np.ndarray, bool]:
    """Return the targets, and whether there is one for each sequence."""
    first, lengths = roles.targets[0], sequences.lengths
    if roles.sequence:
        y = target_values(table, roles.targets, targets)
        whole = _filled_within_sequences(y, sequences, said=bool(per_sequence))
        may_repeat = per_sequence is not False
        if (
            may_repeat
            and whole is not None
            and _is_repeated(table, roles, whole, sequences, per_sequence)
        ):
            return whole[sequences.first_rows], True
        return y[sequences.order], False
    if per_sequence is None and first.depth == 1:
        own = table.lengths(first)
        per_sequence = not np.ptp(own) and bool((own != lengths).any())
    if first.depth == 0 or (per_sequence and first.depth == 1):
        if per_sequence is False:
            raise MinrankError(
                f"Column {first.name} of {table.path} has one target for each sequence, "
                "and task.per_sequence is false. Remove that key."
            )
        return target_values(table, roles.targets, targets), True
    for column in roles.targets:
        _require_lengths(table, column, lengths, roles.inputs[0].name)
    return target_values(table, roles.targets, targets, depth=1), False


def target_values(
    table: FileTable, columns: list[Column], targets: Targets, depth: int = 0
) -> np.ndarray:
    names: _AreNames = "maybe" if targets == "auto" else "said" if targets == "labels" else "no"
    fix = "set task.targets=labels if these are classes" if len(columns) == 1 else ""
    y = _values(table, columns, depth, names, fix, targets=True)
    if missing_targets(y).all():
        raise MinrankError(f"No row of {table.path} has a target. Check task.target_columns.")
    return y


def _filled_within_sequences(y: np.ndarray, sequences: _RowOrder, said: bool) -> np.ndarray | None:
    """A sequence's one target may be written in only some of its rows: several, the first or the last."""
    missing, lengths = missing_targets(y)[sequences.order], sequences.lengths
    if not missing.any():
        return y
    places, starts = np.where(missing, -1, np.arange(len(y))), lengths.cumsum() - lengths
    latest = np.maximum.reduceat(places, starts)
    at_an_end = any(
        ((latest < 0) | (latest == end)).all() for end in (starts, starts + lengths - 1)
    )
    if not at_an_end and not said and (~missing).sum() == (latest >= 0).sum():
        return None
    known = latest.repeat(lengths)
    gaps, filled = missing & (known >= 0), y.copy()
    filled[sequences.order[gaps]] = y[sequences.order[known[gaps]]]
    return filled


def _is_repeated(
    table: FileTable, roles: Roles, y: np.ndarray, sequences: _RowOrder, expected: bool | None
) -> bool:
    """Whether all rows of each sequence have the same target. A few exceptions are refused."""
    lengths, firsts = sequences.lengths, y[sequences.first_rows]
    changes = (y[sequences.order] != firsts.repeat(lengths, axis=0)).reshape(len(y), -1).any(1)
    changes &= ~missing_targets(y)[sequences.order]
    if not changes.any():
        return True
    steady = ~np.logical_or.reduceat(changes, lengths.cumsum() - lengths)
    if steady.mean() > _NEARLY_ALL:
        # Rare events also leave most sequences steady, but all at one value.
        is_slip = (firsts[steady] != firsts[steady][0]).any()
    else:  # With ten sequences or fewer, even a lone exception is a tenth of them.
        is_slip = steady.any() and (~steady).sum() == 1
    if expected or is_slip:
        rows = np.arange(len(y))[sequences.order]
        place = int(changes.argmax())
        raise table.fault(
            roles.targets[0],
            rows[place],
            f"differs from row {table.row_numbers[rows[place - 1]]}, in the same sequence. "
            "Correct one, or set task.per_sequence=false for a target at each position.",
        )
    return False


def set_members(table: FileTable, suffixes: np.ndarray, kept: np.ndarray) -> dict[str, np.ndarray]:
    """Return which sequences each set has."""
    if "" not in suffixes[kept]:
        raise MinrankError(f"No row of {table.path} has the split train. Mark some rows so.")
    return {suffix: kept & (suffixes == suffix) for suffix in np.unique(suffixes[kept]).tolist()}


def _sets(
    table: FileTable,
    by_position: dict[str, np.ndarray],
    by_sequence: dict[str, np.ndarray],
    sequences: _RowOrder,
    suffixes: np.ndarray,
    kept: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return the arrays of each set, with a row for each sequence that is `kept`."""
    lengths = sequences.lengths
    chosen = set_members(table, suffixes[sequences.first_rows], kept)
    arrays = {}
    for suffix, length in padded_lengths({s: lengths[own] for s, own in chosen.items()}).items():
        own = chosen[suffix]
        for name, values in by_position.items():
            arrays[name + suffix] = padded(values[own.repeat(lengths)], lengths[own], length)
        arrays |= {name + suffix: values[own] for name, values in by_sequence.items()}
    return arrays
