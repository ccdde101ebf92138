"""The three-token theorem as numbers: from a code to a least rank, in exact rationals.

docs/explanation/three-token.md has the proof. `checker.py` derives the same bounds on its own.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np

from minrank.theory.codes import Gaps

HALF = Fraction(1, 2)
Spread = list[tuple[Fraction, int]]
"""Pairs of a limit, and how many entries off a matrix's unit diagonal lie between 0 and it."""
Roots = tuple[Fraction, Fraction]

_FLOOR_STEP = Fraction(1, 1000)
_ROOT_DIGITS = 10**6


def domination(gap: int, seq_len: int, tolerance: Fraction) -> Fraction | None:
    """Return the factor by which a key must outweigh one whose overlap is larger by `gap`.

    >>> domination(6, 3, HALF), domination(1, 3, HALF)
    (Fraction(5, 1), None)
    """
    factor = max(seq_len - 2, 0) * (gap / (2 * tolerance) - 1)
    # Under 1, the query's weight on itself could make up the difference.
    return factor if factor >= 1 else None


def amplification(gap: int, seq_len: int, tolerance: Fraction) -> Fraction | None:
    """Return the largest product of dominations along a chain of keys that spans `gap`.

    >>> [int(amplification(gap, 3, HALF)) for gap in (3, 8, 12, 24)]
    [2, 9, 27, 768]
    """
    if seq_len < 3:
        return None
    shortest = math.ceil(2 * tolerance * (seq_len - 1) / (seq_len - 2))
    if gap < shortest:
        return None

    # The logarithm of a domination is concave in its gap. So steps are best as equal as can be, and
    # their product first rises and then falls with their number.
    def product(steps: int) -> Fraction:
        size, longer = divmod(gap, steps)
        short, long = (domination(size + extra, seq_len, tolerance) for extra in (0, 1))
        assert short and long
        return short ** (steps - longer) * long**longer

    counts = range(1, gap // shortest)
    return product(1 + bisect_left(counts, True, key=lambda k: product(k + 1) < product(k)))


def shifted_rank(size: int, spread: Spread, shift: Fraction) -> Fraction:
    """Return a lower bound on the matrix's rank, from its distance to the constant `shift`."""
    stray = sum(count * max(shift, limit - shift) ** 2 for limit, count in spread)
    return size**2 / (size + stray / (1 - shift) ** 2)


def best_shifted_rank(size: int, spread: Spread) -> Fraction:
    """Return `shifted_rank` at its best shift.

    In t = 1 / (1 - shift), an entry's part of the denominator is the square of
    max(t - 1, 1 - (1 - limit) t). The sum is convex, and quadratic between the entries' kinks.
    """
    slope = sum(count * (1 - limit) for limit, count in spread)
    curvature = sum(count * (1 - limit) ** 2 for limit, count in spread)
    t = Fraction(1)
    for limit, count in sorted(spread):
        kink = 2 / (2 - limit)
        if slope <= kink * curvature:
            break
        t, slope, curvature = kink, slope + count * limit, curvature + count * limit * (2 - limit)
    if curvature:
        t = max(t, slope / Fraction(curvature))
    return shifted_rank(size, spread, 1 - 1 / t)


def quadratic_rank(size: int, spread: Spread, roots: Roots) -> int:
    """Return a lower bound on the rank r, from a quadratic with these roots, applied entrywise.

    The result has rank at most (r + 1)(r + 2) / 2, and is much nearer to the identity.
    """
    a, b = roots
    stray = sum(
        count * max(abs((t - a) * (t - b)) for t in (0, limit, min(limit, (a + b) / 2))) ** 2
        for limit, count in spread
    )
    needed = math.ceil(size**2 / (size + stray / ((1 - a) * (1 - b)) ** 2))
    # The least r with (r + 1)(r + 2) / 2 >= needed, that is, with (2r + 3)^2 > 8 needed.
    return (math.isqrt(8 * needed) - 1) // 2


def search_roots(spread: Spread) -> Roots:
    """Return good roots for `quadratic_rank`, from a grid."""
    limit, count = (np.array(column, dtype=float) for column in zip(*spread, strict=True))
    grid = np.linspace(0, min(limit.max(), 0.99), 160)
    a, b = grid[:, None, None], grid[None, :, None]
    vertex = np.minimum(limit, (a + b) / 2)
    worst = np.maximum(a * b, np.maximum(*(abs((t - a) * (t - b)) for t in (limit, vertex))))
    stray = ((worst / ((1 - a) * (1 - b))) ** 2) @ count
    first, second = (
        Fraction(round(float(grid[index]) * _ROOT_DIGITS), _ROOT_DIGITS)
        for index in np.unravel_index(stray.argmin(), stray.shape)
    )
    return first, second


@dataclass(frozen=True, kw_only=True)
class Proof:
    """What a code of `size` queries, with their complements as keys, proves at one length."""

    size: int
    gaps: Gaps
    seq_len: int
    chained: bool = True
    """Whether the inputs hold the keys between two overlaps, which amplification needs."""
    roots: Roots | None = None
    _ranks: dict[Fraction, int] = field(default_factory=dict, init=False, compare=False, repr=False)

    def spread(self, tolerance: Fraction) -> Spread | None:
        """Return None if some pair of words is too near to prove anything."""
        factor_at = amplification if self.chained else domination
        spread = []
        for gap, count in sorted(self.gaps.items()):
            if (factor := factor_at(gap, self.seq_len, tolerance)) is None:
                return None
            spread.append((1 / factor, count))
        return spread

    def rank(self, tolerance: Fraction = HALF) -> int:
        """Return the rank that a head needs to keep every error under `tolerance`."""
        if tolerance not in self._ranks:
            self._ranks[tolerance] = 1
            if spread := self.spread(tolerance):
                self._ranks[tolerance] = max(
                    math.ceil(best_shifted_rank(self.size, spread)),
                    quadratic_rank(self.size, spread, self.roots) if self.roots else 1,
                )
        return self._ranks[tolerance]

    def sharpened(self, tolerance: Fraction = HALF) -> "Proof":
        """Return this proof with a quadratic, if one raises the bound."""
        spread = self.spread(tolerance)
        if not spread or math.comb(self.rank(tolerance) + 2, 2) >= self.size:
            return self
        squared = replace(self, roots=search_roots(spread))
        return squared if squared.rank(tolerance) > self.rank(tolerance) else self

    def error_floor(self, rank: int) -> Fraction:
        """Return an error that every head of this rank reaches on some input, rounded down."""
        if rank >= self.size:
            return Fraction(0)
        steps = range(1, int(min(self.gaps) / (2 * _FLOOR_STEP)) + 1)
        return _FLOOR_STEP * bisect_left(
            steps, True, key=lambda step: self.rank(step * _FLOOR_STEP) <= rank
        )
