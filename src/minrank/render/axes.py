"""Scales and ticks that suit a chart's values."""

import math
from collections.abc import Sequence
from typing import Any, Literal

Spacing = Literal["log", "linear"]

_PADDING, _TICKS = 14, 5
_FEWEST_DIGITS, _MOST_DIGITS = 3, 5


def spacing_for(values: Sequence[float], spread: float = 10) -> Spacing:
    """Choose log for positive values of which the largest is over `spread` times the smallest."""
    is_wide = values and min(values) > 0 and max(values) > spread * min(values)
    return "log" if is_wide else "linear"


def scale_for(values: Sequence[float], spacing: Spacing) -> dict[str, Any]:
    # Rounding the ends outwards would take an accuracy's axis to 1.2.
    scale = {"type": spacing, "nice": False, "padding": _PADDING}
    if spacing == "linear":
        # Values that differ only by rounding must look equal.
        return scale | {"zero": _digits(values) > _MOST_DIGITS}
    if min(values, default=1) <= 0:
        # This one is linear near 0, so that no point is lost.
        return scale | {"type": "symlog", "constant": 10.0 ** _decades(values)[0]}
    return scale


def ticks_for(values: Sequence[float], spacing: Spacing) -> dict[str, Any]:
    """Whole numbers, such as ranks, get whole ticks.

    >>> ticks_for([2, 3], "linear")["values"], ticks_for([1, 20], "log")["values"]
    ([2, 3], [1, 2, 4, 8, 16])
    """
    low, high = min(values, default=0), max(values, default=0)
    if spacing == "log" and low <= 0:
        powers = [10.0**power for power in _decades(values)]
        return {"format": "~g", "values": [*(-p for p in powers), 0, *powers], "labelOverlap": True}
    if not all(isinstance(value, int) for value in values) or high > 2**53:
        return {"format": f".{min(_digits(values), _MOST_DIGITS)}~g", "tickCount": _TICKS}
    if high - low <= _TICKS:
        return {"format": ",d", "values": list(range(int(low), int(high) + 1))}
    if spacing == "linear":
        return {"format": ",d", "tickCount": _TICKS, "tickMinStep": 1}
    doublings = range(int(low).bit_length() - 1, int(high).bit_length())
    stride = math.ceil(len(doublings) / (_TICKS + 2))
    return {"format": ",d", "values": [2**power for power in doublings[::stride]]}


def _digits(values: Sequence[float]) -> int:
    """Return the significant digits that tell apart the ticks among these values.

    >>> _digits([0.1, 0.9]), _digits([1.741, 1.748]), _digits([0.2, 0.2])
    (3, 4, 3)
    """
    low, high = min(values, default=0), max(values, default=0)
    if not 0 < high - low < math.inf:
        return _FEWEST_DIGITS
    first = math.floor(math.log10(max(abs(low), abs(high))))
    last = math.floor(math.log10(high - low) - math.log10(_TICKS))
    return max(_FEWEST_DIGITS, first - last + 1)


def _decades(values: Sequence[float]) -> range:
    """Return the powers of ten from the largest value's down, over five decades at most."""
    powers = [math.floor(math.log10(abs(value))) for value in values if value] or [0]
    return range(max(min(powers), max(powers) - _TICKS), max(powers) + 1)
