"""Decides when differently written labels and tokens are the same, and when they are numbers."""

import re
import unicodedata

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
