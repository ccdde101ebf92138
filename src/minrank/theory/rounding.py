"""Numbers for proved statements: exact, or rounded to the side on which the statement stays true."""

import re
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal
from fractions import Fraction
from typing import ClassVar

_MOST_IN_FULL = 10**12


class _Limit(float):
    """A number that is rounded to one side, whichever table or sentence shortens it."""

    _ROUNDING: ClassVar[str]

    def __format__(self, spec: str) -> str:
        if not (shortened := re.search(r"(?:\.(\d+))?([efg%])$", spec)):
            return super().__format__(spec)
        digits, value = int(shortened[1] or 6), Decimal(str(self))
        decimals = {
            "e": digits - value.adjusted(),
            "f": digits,
            "g": max(digits, 1) - 1 - value.adjusted(),
            "%": digits + 2,
        }[shortened[2]]
        kept = value.scaleb(decimals).to_integral_value(self._ROUNDING).scaleb(-decimals)
        return format(float(kept), spec)


class Floor(_Limit):
    """A proved floor, which is rounded down.

    >>> f"{Floor(1.349):.3g}, {Floor(2 / 3):.1%}, {Floor(0.53):.4f}, {Floor(1.349)}"
    '1.34, 66.6%, 0.5300, 1.349'
    """

    _ROUNDING = ROUND_FLOOR


class Ceiling(_Limit):
    """A proved ceiling, which is rounded up.

    >>> f"{Ceiling(4 / 27):.3g}"
    '0.149'
    """

    _ROUNDING = ROUND_CEILING


def exact(value: float | Fraction) -> str:
    """Write every digit of a number that has a short decimal form.

    >>> exact(0.4999999), exact(Fraction(1, 10**9)), exact(1000.0)
    ('0.4999999', '0.000000001', '1000')
    """
    fraction = Fraction(str(value))
    return f"{Context(prec=40).divide(fraction.numerator, fraction.denominator):f}"


def abbreviated(count: int, *, up: bool) -> str:
    """Write a large count as a power of 2 if it is one, and otherwise to four digits.

    >>> abbreviated(2**64, up=True), abbreviated(10**15 + 1, up=False), abbreviated(10**15 + 1, up=True)
    ('2^64', '1.000e15', '1.001e15')
    """
    if count < _MOST_IN_FULL:
        return f"{count:,}"
    if count.bit_count() == 1:
        return f"2^{count.bit_length() - 1}"
    kept = Context(prec=4, rounding=ROUND_CEILING if up else ROUND_FLOOR).create_decimal(count)
    return f"{kept:.3e}".replace("+", "")
