"""Decides what each column of a table is for, from the user's keys or else from its name."""

import json
import re
import shlex
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

from minrank.data.arrays import listed
from minrank.data.table import Column, FileTable
from minrank.errors import MinrankError, did_you_mean

Names = list[str] | str | None
Inputs = Literal["tokens", "vectors"] | None

# The names that are recognised where a key is null. Earlier patterns win.
USUAL_NAMES = {
    "sequence_column": (r"(sequence|seq)(_?id)?", r"(series|sample|example|sentence)(_?id)?|id"),
    "position_column": (r"position|pos|row|step|time_?step|time|timestamp|t",),
    "split_column": (r"split",),
    "target_columns": (r"labels?|targets?|class", r"y", r"(target|y)_?\d+"),
}
_USUAL_LISTS = (r"input_ids", r"x|inputs?|tokens")
COUNTERS = r"|id|index|idx|unnamed:_\d+|__index_level_\d+__"
_FORMS = " A row must be one position or, in JSON Lines and Parquet, a sequence in lists."
_MASKS = ("attention_mask", "mask")


@dataclass(frozen=True, kw_only=True)
class ColumnKeys:
    """The `task.*` keys that apply to tables alone."""

    sequence_column: str | None = None
    position_column: str | None = None
    input_columns: Names = None
    target_columns: Names = None
    split_column: str | None = None
    group_column: str | None = None
    text_column: str | None = None
    inputs: Inputs = None


@dataclass(frozen=True, kw_only=True)
class Roles:
    inputs: list[Column]
    targets: list[Column]
    masks: list[Column]
    sequence: Column | None
    """None if each row is a sequence."""
    position: Column | None
    split: Column | None
    group: Column | None


class Unclear(MinrankError):
    """The columns do not tell what the sequences or their targets are."""


def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFC", name).strip().lower())


def matching(columns: list[Column], *patterns: str) -> list[Column]:
    for pattern in patterns:
        if found := [
            column for column in columns if re.fullmatch(pattern, plain_name(column.name))
        ]:
            return found
    return []


def named(table: FileTable, key: str, names: list[str] | str) -> list[Column]:
    """A name is taken as typed, then in any letter case, and last as a pattern such as pixel*."""
    chosen: list[Column] = []
    for name in [names] if isinstance(names, str) else names:
        found = (
            [column for column in table.columns if column.name == name]
            or [column for column in table.columns if plain_name(column.name) == plain_name(name)]
            or [c for c in table.columns if fnmatchcase(plain_name(c.name), plain_name(name))]
        )
        if not found:
            known = [column.name for column in table.columns]
            raise MinrankError(
                f"{table.path} has no column {name}.{did_you_mean(name, known)} "
                f"Set task.{key} to one of {listed(known)}."
            )
        chosen += [column for column in found if column not in chosen]
    if len(chosen) != 1 and key.endswith("_column"):
        raise unclear(table, key, chosen)
    return chosen


def unclear(table: FileTable, key: str, candidates: list[Column]) -> Unclear:
    role = key.partition("_")[0]
    if candidates:
        return Unclear(
            f"In {table.path}, any of {listed([c.name for c in candidates])} may be the {role} "
            f"column. Choose with task.{key}=NAME."
        )
    form = _FORMS if role == "sequence" else ""
    return Unclear(
        f"It is not clear which is the {role} column of {table.path}. Name it with task.{key}=NAME. "
        f"The columns are {listed([column.name for column in table.columns])}.{form}"
    )


class Casting:
    """Hands out a table's columns: those that the keys name, and the others by their usual names."""

    def __init__(self, table: FileTable, keys: ColumnKeys) -> None:
        self.table = table
        self.given = {
            key: named(table, key, names)
            for key, names in vars(keys).items()
            if names is not None and key != "inputs"
        }
        self.free = [c for c in table.columns if not any(c in own for own in self.given.values())]

    def role(self, key: str, among: list[Column] | None = None) -> list[Column]:
        if key in self.given:
            return self.given[key]
        found = matching(self.free if among is None else among, *USUAL_NAMES[key])
        if len(found) > 1 and not all(column.name[-1].isdigit() for column in found):
            raise unclear(self.table, key, found)
        return self.take(found)

    def take(self, columns: list[Column]) -> list[Column]:
        self.free[:] = [column for column in self.free if column not in columns]
        return columns


def command(table: FileTable, *keys: str, task: str = "file") -> str:
    """Return a command to suggest, quoted for the shell and for Hydra."""
    path = table.path
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    words = [f"task={task}"]
    for key in (f"task.path={path}", *keys):
        name, _, value = key.partition("=")
        is_plain = re.fullmatch(r"[A-Za-z0-9_./*-]+", value)
        words.append(key if is_plain else f"{name}={json.dumps(value, ensure_ascii=False)}")
    return f"minrank find {shlex.join(words)}"


def assign_roles(table: FileTable, keys: ColumnKeys, next_token: bool) -> Roles:
    casting = Casting(table, keys)
    given, free, role = casting.given, casting.free, casting.role
    targets = role("target_columns", free)
    if "target_columns" not in given and matching(targets, "y") and matching(free, "z"):
        raise unclear(table, "target_columns", [])  # This y is a coordinate.
    if not targets and not next_token:
        raise unclear(table, "target_columns", [])
    masks = matching(free, "|".join(_MASKS))
    free[:] = [column for column in free if column not in masks]
    split = role("split_column", [column for column in free if not column.depth])
    inputs = given.get("input_columns")
    lists = [column for column in inputs or free if column.depth]
    sequence = position = None
    if not lists or "sequence_column" in given or names_repeat(table, free):
        if not (found := role("sequence_column", [c for c in free if not c.depth])):
            for column in inputs or free:
                table.require_one_depth(column)
            raise unclear(table, "sequence_column", [])
        sequence = found[0]
        position = next(iter(role("position_column", [c for c in free if not c.depth])), None)
        inputs = inputs or _usual_inputs(table, free)
    elif "position_column" in given:
        raise MinrankError(
            f"Each row of {table.path} is a whole sequence, so task.position_column has no use. "
            "Remove it, or set task.sequence_column."
        )
    elif not inputs:
        inputs = matching(lists, *_USUAL_LISTS) or lists
        if len(inputs) > 1:
            raise unclear(table, "input_columns", inputs)
    if not inputs:
        raise unclear(table, "input_columns", [])
    roles = Roles(
        inputs=inputs,
        targets=targets,
        masks=masks,
        sequence=sequence,
        position=position,
        split=next(iter(split), None),
        group=next(iter(given.get("group_column", [])), None),
    )
    _check_roles(table, roles, next_token)
    return roles


def names_repeat(table: FileTable, free: list[Column]) -> bool:
    """Whether rows share a sequence, so that a list in a row is one position's vector."""
    if matching([column for column in free if column.depth], "input_ids|tokens"):
        return False
    found = matching([c for c in free if not c.depth], *USUAL_NAMES["sequence_column"])
    return bool(found) and 1 < table.count_distinct(found[0]) <= len(table.row_numbers) / 2


def _usual_inputs(table: FileTable, free: list[Column]) -> list[Column]:
    """Return the columns with numbers, or else a lone one with text. Row counters are no inputs."""
    others = [column for column in free if not matching([column], COUNTERS)]
    if len(others) > 1 and matching(others, r"input_ids?|tokens?|token_ids?"):
        raise unclear(table, "input_columns", others)
    return [c for c in others if table.numeric_fraction(c)] or (others if len(others) == 1 else [])


def _check_roles(table: FileTable, roles: Roles, next_token: bool) -> None:
    depth = 0 if roles.sequence else 1
    if group := roles.group:
        table.require_one_depth(group)
        if group.depth:
            raise MinrankError(
                f"Column {group.name} of {table.path} holds lists, and a sequence has one group. "
                "Change task.group_column."
            )
        if group in roles.inputs:
            raise MinrankError(
                f"Column {group.name} of {table.path} is both the group and an input. "
                "Leave it out of task.input_columns."
            )
    for column in roles.inputs + roles.targets + roles.masks:
        table.require_one_depth(column)
        if column.depth > (depth if column in roles.masks else depth + 1):
            raise MinrankError(
                f"Column {column.name} of {table.path} has lists nested too deeply. "
                "A position has one number or one list of numbers."
            )
        if column.depth < depth and column not in roles.targets:
            raise MinrankError(
                f"Each row of {table.path} is a sequence, so column {column.name} must hold lists."
            )
        if column in roles.inputs and column in roles.targets and not next_token:
            raise MinrankError(
                f"Column {column.name} of {table.path} is both an input and a target. "
                "Change task.input_columns, or set task.next_token=true."
            )


def describe_roles(table: FileTable, roles: Roles) -> list[str]:
    uses: dict[str, Sequence[Column | None]] = {
        "sequences": [roles.sequence],
        "positions": [roles.position],
        "inputs": roles.inputs,
        "targets": roles.targets,
        "masks": roles.masks,
        "the split": [roles.split],
        "groups": [roles.group],
    }
    return describe_uses(table, uses)


def describe_uses(table: FileTable, uses: Mapping[str, Sequence[Column | None]]) -> list[str]:
    """Also refuse a column that is used, and has another's name."""
    names = [column.name for column in table.columns]
    for column in (column for columns in uses.values() for column in columns if column):
        if names.count(column.name) > 1:
            raise MinrankError(f"{table.path} has two columns named {column.name}. Rename one.")
    told = [
        f"{use} from {listed([column.name for column in columns if column])}"
        for use, columns in uses.items()
        if any(columns)
    ]
    unused = [
        column.name or "the unnamed first column"
        for column in table.columns
        if not any(column in columns for columns in uses.values())
    ]
    notes = [f"Took {'; '.join(told)}."]
    if unused:
        notes.append(f"Not used: {listed(unused)}.")
    return notes
