"""Random changes to bytes and to parsed values, and a way to run a command on the result."""

import contextlib
import copy
import io
import math
from collections.abc import Iterator
from random import Random
from typing import Any

from minrank.cli.main import main

ODD_VALUES = [
    *(None, True, False, "", "x", "1", "../x", "a\0b", "\ud800", "é" * 300),
    *(0, 1, 2, -1, 10**9, 2**63, 10**400, 0.0, 0.5, -0.5, 1e-320, 1e308, math.inf, math.nan),
    *([], [[]], [None], [1, "x"], {}, {"x": {}}),
]


def command(*arguments: str) -> tuple[int, str]:
    """Return the exit code, and all that was printed."""
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        return main(arguments), printed.getvalue()


def change_bytes(data: bytes, rng: Random) -> tuple[bytes, str]:
    """Return the data as a disk or a copy might leave it, and what was done."""
    start, size = rng.randrange(len(data) + 1), rng.choice([1, 1, 2, 8, 512])
    before, piece, after = data[:start], data[start : start + size], data[start + size :]
    changed = {
        "emptied": b"",
        "cut": before,
        "zeroed": before + bytes(len(piece)) + after,
        "scrambled": before + rng.randbytes(len(piece)) + after,
        "flipped": before + bytes(byte ^ 1 << rng.randrange(8) for byte in piece) + after,
        "dropped": before + after,
        "repeated": before + piece * rng.choice([2, 3, 2000]) + after,
    }
    how = rng.choice(list(changed))
    return changed[how], f"{how} at byte {start}"


def change_value(contents: Any, rng: Random) -> str:
    """Change one value in nested dicts and lists, in place. Return what was done."""
    places = list(_places(contents, "", rng))
    if not places:
        return "nothing"
    parent, key, name = rng.choice(places)
    value, how = parent[key], rng.random()
    if how < 0.15:
        del parent[key]
        return f"{name} removed"
    if how < 0.55:
        parent[key] = _near(value, rng)
    elif how < 0.6:
        other, other_key, _ = rng.choice(places)
        parent[key] = copy.deepcopy(other[other_key])
    else:
        parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
    return f"{name} = {parent[key]!a:.40}"


def _places(parent: Any, name: str, rng: Random) -> Iterator[tuple[Any, Any, str]]:
    """Yield every key, but one item of each list, so that long lists do not crowd out the rest."""
    keys: list[Any] = list(parent) if isinstance(parent, dict) else []
    if isinstance(parent, list) and parent:
        keys = [rng.randrange(len(parent))]
    for key in keys:
        yield parent, key, f"{name}/{key}"
        yield from _places(parent[key], f"{name}/{key}", rng)


def _near(value: Any, rng: Random) -> Any:
    """Return a value of the same type, which is likelier to get past a check of types."""
    match value:
        case bool():
            return not value
        case int():
            return rng.choice([value + 1, value - 1, 2 * value, value // 2, -value])
        case float():
            steps = [value + step for step in (1e-9, -1e-9, 1e-3, -1e-3)]
            return round(rng.choice([*steps, 2 * value, value / 2, -value]), 9)
        case str():
            return "".join(rng.sample(value, len(value)))
        case list():
            return rng.choice([value[::-1], value[1:], copy.deepcopy(value) + value[:1]])
        case dict():
            return value | {"unknown": 1}
    return rng.choice([1, 0.5, "x"])
