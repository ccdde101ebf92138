"""The exceptions that users see, and help with wording messages."""

import errno
import io
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from pathlib import Path

OUR_BUG = "This is a bug in minrank, and no fault of your file or settings. Please report it."
"""The note on an exception that must reach the user with its traceback."""


class MinrankError(Exception):
    """Something that the user can fix. The message names the cause and the fix."""


class UnsupportedRank(MinrankError):
    """The model cannot be built at this rank. The message says which ranks it can take."""


class UnreadLength(MinrankError):
    """A file holds whole sequences, whose length `seq_len` cannot set."""


class ChangedCode(MinrankError):
    """A user's code is not what a stored run was made with."""


class WriteError(MinrankError):
    """The disk refused a write. This stops the command, and is no run's failure."""

    @classmethod
    def of(cls, path: Path | str, error: OSError) -> "WriteError":
        return cls(
            f"Cannot write {path}: {error.strerror}. Finished runs are kept: free space or fix "
            "the permissions, then run the command again with the same out."
        )


class Help(Exception):
    """Ends a command whose help was asked for. The message is the help."""


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Name the file, or else its folder `path`, that a library was writing when the disk was full."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        # An error in writing or closing has no filename, but the frame that raised it has the file.
        frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
        files = [v for v in frame.f_locals.values() if isinstance(v, io.IOBase)]
        name = error.filename or (len(files) == 1 and getattr(files[0], "name", None))
        raise WriteError.of(name if isinstance(name, str) else path, error) from error


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or nothing if none is near.

    >>> did_you_mean("true_rank", ["rank", "task.true_rank"])
    ' Did you mean task.true_rank?'
    >>> did_you_mean("model.tie_embeddings", ["model.negative_eigenvalues"])
    ''
    """
    group, _, name = word.lower().rpartition(".")
    near = []
    for choice in choices:
        own_group, _, own = choice.lower().rpartition(".")
        # A shared group makes any two keys look alike, so the names are compared without it.
        fits_group = not group or _is_slip(group, own_group)
        if own == name or (fits_group and _is_slip(name, own)):
            near.append((own != name, -_likeness(word, choice), choice))
    return f" Did you mean {min(near)[-1]}?" if near else ""


def _is_slip(typed: str, meant: str) -> bool:
    """Whether most letters agree, or all do in another order, or one abbreviates the other."""
    short, long = sorted((typed, meant), key=len)
    return (
        _likeness(typed, meant) >= (0.65 if len(long) <= 5 and typed[:2] == meant[:2] else 0.75)
        or sorted(typed) == sorted(meant)
        or (len(short) > 2 and (long.startswith(short) or short in long.split("_")))
    )


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(a=one, b=other).ratio()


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
