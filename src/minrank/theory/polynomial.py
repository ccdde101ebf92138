"""The search for a head of low rank that solves Min-IP on all inputs, from two polynomials.

A light query x gives a key z the score light(<x, z>). A heavy one gives it
decay^(bits - |z|) heavy(|z| - <x, z>). docs/explanation/three-token.md shows why that is enough. Linear programs
in floating point propose the polynomials, and `checker.py` has the last word.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from minrank.theory.barrier import HALF
from minrank.theory.checker import MOST_POLYNOMIAL_BITS, Polynomials, Refused, polynomial_rank
from minrank.theory.codes import Matrix, all_words

MOST_DEGREE = 32
# Each inequality is asked for with this much to spare, so that it survives rounding.
_MARGIN, _ROUNDING = 1.001, 10**5
_DECAY_POWERS = (1.2, 1.35, 1.5, 2)


@dataclass(frozen=True, kw_only=True)
class Construction:
    """Polynomials that passed the exact check."""

    rank: int
    polynomials: Polynomials


@cache
def search_polynomials(bits: int, seq_len: int, tolerance: Fraction = HALF) -> Construction | None:
    """Return the construction of least rank that is found, or None if none is under 2^bits.

    Its head keeps every error under `tolerance`, on all sequences of `seq_len` words of `bits` bits.

    >>> [search_polynomials(bits, 3).rank for bits in (5, 8, 12)]
    [6, 18, 80]
    """
    if seq_len < 3 or bits > MOST_POLYNOMIAL_BITS:
        return None
    programs = _Programs(seq_len, tolerance)
    lights: list[_Candidate] = []
    heavies: list[_Candidate] = []
    for degree in range(min(bits, MOST_DEGREE + 1)):
        lights.append(_widest(programs.light, degree, lights, bits))
        if lights[-1].width == bits:
            break
        heavies.append(_widest(programs.heavy, degree, heavies, bits - 1))
        if lights[-1].width + heavies[-1].width + 1 >= bits:
            break

    def rank(pair: tuple[_Candidate, _Candidate | None]) -> int:
        return sum(math.comb(bits, k) for fit in pair if fit for k in range(fit.degree + 1))

    pairs = [
        (light, heavy)
        for light, heavy in itertools.product(lights, [None, *heavies])
        if light.width + (heavy.width + 1 if heavy else 0) >= bits
    ]
    for light, heavy in sorted(pairs, key=rank):
        if rank((light, heavy)) >= 2**bits:
            break
        stated: dict[str, Any] = {"light": {"degree": light.degree, "values": light.whole_values()}}
        if heavy:
            values = heavy.whole_values()[: bits - light.width]
            decay = Decimal(str(heavy.growth))
            stated["heavy"] = {"degree": heavy.degree, "values": values, "decay": decay}
        try:
            polynomials = Polynomials.model_validate(stated)
            checked = polynomial_rank(polynomials, bits, seq_len, tolerance)
        except (Refused, ValidationError):
            continue
        return Construction(rank=checked, polynomials=polynomials)
    return None


def feature_tables(polynomials: Polynomials, bits: int, seq_len: int) -> tuple[Matrix, Matrix]:
    """Return the features of each of `all_words` as a query, and as a key.

    Their product is the kernel: the score, less 1 / seq_len of the query's score for itself.
    """
    words = all_words(bits)
    weights, light, heavy = words.sum(1, dtype=int), polynomials.light, polynomials.heavy
    is_light = (weights < len(light.values))[:, None]
    keys, sizes = _subsets_held(words, light.degree)
    queries = is_light * keys * np.array(_differences(light.values), float)[sizes]
    # The first feature is that of the empty set, which every key has.
    queries[:, 0] -= _scores(polynomials, bits)[weights, weights, weights] / seq_len
    if heavy is None:
        return queries, keys
    (held, sizes), (lacked, _) = (_subsets_held(w, heavy.degree) for w in (words, 1 - words))
    heavy_queries = ~is_light * lacked * np.array(_differences(heavy.values), float)[sizes]
    heavy_keys = float(heavy.decay) ** (bits - weights[:, None]) * held
    return np.hstack([queries, heavy_queries]), np.hstack([keys, heavy_keys])


def readout_table(polynomials: Polynomials, bits: int, seq_len: int) -> Matrix:
    """Return what a query reads from a key's value, by their two weights and their overlap."""
    table, others = np.zeros((bits + 1,) * 3), seq_len - 2
    for weight, scores in enumerate(_scores(polynomials, bits)):
        key_weights, overlaps = scores.nonzero()
        score, own = scores[key_weights, overlaps], scores[weight, weight] / seq_len
        # The mean overlap is furthest above the least when all keys but one are the same.
        rises = (overlaps - overlaps[:, None]) * others * score / (others * score + score[:, None])
        read = (score * overlaps - own * weight) / (score - own)
        table[weight, key_weights, overlaps] = read - rises.max() / 2
    return table


def _scores(polynomials: Polynomials, bits: int) -> Matrix:
    """Return the score by the query's weight, the key's, and their overlap; 0 if there is none."""
    scores, light, heavy = np.zeros((bits + 1,) * 3), polynomials.light, polynomials.heavy
    for query, key in itertools.product(range(bits + 1), repeat=2):
        for overlap in range(max(0, query + key - bits), min(query, key) + 1):
            if query < len(light.values):
                scores[query, key, overlap] = light.values[overlap]
            elif heavy:
                score = heavy.decay ** (bits - key) * heavy.values[key - overlap]
                scores[query, key, overlap] = score
    return scores


def _subsets_held(words: NDArray[np.uint8], most: int) -> tuple[Matrix, list[int]]:
    """Return whether each word holds each set of at most `most` bits, and the sets' sizes."""
    places = range(words.shape[1])
    subsets = [list(s) for size in range(most + 1) for s in itertools.combinations(places, size)]
    held = np.column_stack([words[:, subset].all(1) for subset in subsets])
    return held.astype(float), [len(subset) for subset in subsets]


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    """A polynomial in floating point. Its value at t is (basis @ coefficients)[t] growth^t."""

    basis: Matrix
    coefficients: Matrix
    growth: float

    @property
    def width(self) -> int:
        """The last t at which it is fit for use."""
        return len(self.basis) - 1

    @property
    def degree(self) -> int:
        return len(self.coefficients) - 1

    def whole_values(self) -> list[int]:
        """Return a multiple of it at 0, 1, ..., rounded to a polynomial of just this degree."""
        from scipy.linalg import qr

        # These are the points through which interpolation is stable.
        nodes = qr(self.basis.T, pivoting=True)[2][: self.degree + 1].tolist()
        scaled = (self.basis @ self.coefficients).tolist()
        values = [Fraction(y) * Fraction(self.growth) ** t for t, y in enumerate(scaled)]
        first = [
            sum(
                values[a] * math.prod(Fraction(t - b, a - b) for b in nodes if b != a)
                for a in nodes
            )
            for t in range(self.degree + 1)
        ]
        terms = [[math.comb(t, k) for k in range(self.degree + 1)] for t in range(self.width + 1)]
        scale = _ROUNDING * max(sum(row) / value for row, value in zip(terms, values, strict=True))
        newton = [round(scale * difference) for difference in _differences(first)]
        return [sum(c * term for c, term in zip(newton, row, strict=True)) for row in terms]


class _Programs:
    """The linear programs for a polynomial of some degree on 0, ..., width."""

    def __init__(self, seq_len: int, tolerance: Fraction) -> None:
        self.seq_len = seq_len
        # Two shorter steps imply any longer gap.
        self.gaps = np.arange(1, math.ceil(14 * tolerance) + 3)
        dominations = (seq_len - 2) * (self.gaps / float(2 * tolerance) - 1)
        self.factors = _MARGIN * np.maximum(dominations, 1 / seq_len)
        """How far a score must outweigh one that is each gap further on."""
        self.rate = float((self.factors ** (1 / self.gaps)).max())
        """The least factor by which scores can go on falling, for each step of overlap."""

    def light(self, degree: int, width: int) -> _Candidate | None:
        """Each value dominates those after it."""
        basis = _basis(degree, width, 1 / self.rate)
        steps = [
            factor / self.rate**gap * basis[gap:] - basis[:-gap]
            for gap, factor in zip(self.gaps[:width], self.factors, strict=False)
        ]
        return _solve(basis, 1 / self.rate, np.vstack(steps), np.zeros(sum(map(len, steps))))

    def heavy(self, degree: int, width: int) -> _Candidate | None:
        """The values follow decay^t so closely that decay^-overlap still dominates."""
        for power in _DECAY_POWERS:
            decay = float(f"{self.rate**power:.6g}")
            room = (self.gaps * math.log(decay) - np.log(self.factors)).min()
            most = np.full(width + 1, math.exp(room))
            most[0] = min(most[0], self.seq_len / _MARGIN)
            basis = _basis(degree, width, decay)
            if fit := _solve(basis, decay, basis, most):
                return fit
        return None


def _widest(
    program: Callable[[int, int], _Candidate | None],
    degree: int,
    earlier: list[_Candidate],
    most: int,
) -> _Candidate:
    """Return the fit that reaches furthest, up to `most`. `earlier` has those of lower degree."""
    constant = _Candidate(basis=np.ones((1, 1)), coefficients=np.ones(1), growth=1.0)
    best, step = earlier[-1] if earlier else constant, 1
    ceiling = most
    while best.width < ceiling:
        width = min(best.width + step, ceiling)
        if fit := program(min(degree, width), width):
            best, step = fit, 2 * step
        else:
            ceiling, step = width - 1, max(step // 2, 1)
    return best


def _basis(degree: int, width: int, growth: float) -> Matrix:
    """Return orthonormal columns p(t) / growth^t, for polynomials p of each degree (Arnoldi)."""
    t = np.arange(width + 1)
    logarithms = -t * math.log(growth)
    columns = [np.exp(logarithms - logarithms.max())]
    columns[0] /= np.linalg.norm(columns[0])
    for _ in range(degree):
        earlier, column = np.array(columns), columns[-1] * (t - logarithms.argmax())
        for _ in range(2):
            column = column - earlier.T @ (earlier @ column)
        columns.append(column / np.linalg.norm(column))
    return np.array(columns).T


def _solve(basis: Matrix, growth: float, rows: Matrix, most: Matrix) -> _Candidate | None:
    """Find coefficients c with basis @ c >= 1 and rows @ c <= most."""
    from scipy.optimize import linprog

    limits = np.concatenate([most, -np.ones(len(basis))])
    found = linprog(basis.sum(0), np.vstack([rows, -basis]), limits, bounds=(None, None))
    if not found.success or found.x is None:
        return None
    return _Candidate(basis=basis, coefficients=found.x, growth=growth)


def _differences(values: list[Any]) -> list[Any]:
    """Return the coefficients c of Newton's formula, p(t) = sum_k c_k C(t, k).

    >>> _differences([0, 1, 4, 9])
    [0, 1, 2, 0]
    """
    firsts = []
    while values:
        firsts.append(values[0])
        values = [b - a for a, b in itertools.pairwise(values)]
    return firsts
