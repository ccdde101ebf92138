"""The one exception that users see, and help with wording messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

OUR_BUG = "This is a bug in minrank, and no fault of your file. Please report it."
"""The note on an exception that must reach the user with its traceback."""


class MinrankError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class UnsupportedRank(MinrankError):
    """The model cannot be built at this rank. The message says which ranks it can take."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or nothing if none is near.

    >>> did_you_mean("true_rank", ["rank", "task.true_rank"])
    ' Did you mean task.true_rank?'
    """
    choices = sorted(choices)
    same_leaf = [c for c in choices if c.rpartition(".")[2] == word.rpartition(".")[2]]
    near = same_leaf or get_close_matches(word.lower(), choices, n=1)
    return f" Did you mean {near[0]}?" if near else ""


def check_among(key: str, name: object, known: Sequence[str]) -> None:
    if name not in known:
        raise MinrankError(
            f"{key}={name} does not exist.{did_you_mean(str(name), known)} "
            f"The choices are {', '.join(known)}."
        )


def counted(count: int, noun: str) -> str:
    """Return a count with its noun.

    >>> counted(1, "run"), counted(2, "run")
    ('1 run', '2 runs')
    """
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"


def first_line(error: BaseException) -> str:
    """Return the gist of an exception, short enough for a table cell."""
    lines = str(error).strip().splitlines()
    if isinstance(error, MinrankError):
        return " ".join(lines)
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
