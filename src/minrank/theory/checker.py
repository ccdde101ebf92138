"""Checks a certificate in exact rationals. docs/explanation/three-token.md has the proof that this follows.

It imports nothing of the search, on purpose: to trust a bound, read this file alone. numpy only
counts the bits in which words differ.
"""

import json
from bisect import bisect_left
from decimal import Decimal
from fractions import Fraction
from itertools import combinations, pairwise
from math import ceil, comb, isqrt
from operator import mul
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from minrank.errors import MinrankError

MOST_BYTES, MOST_WORDS, MOST_LISTED_BITS, MOST_BITS = 2**24, 40_000, 256, 4096
MOST_POLYNOMIAL_BITS = 256


class Refused(MinrankError):
    """The file does not prove what it states."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Refused(reason)


def _decimal(value: Any) -> Fraction:
    if type(value) not in (int, Decimal) or not 0 <= value <= 10**6 or value != round(value, 9):
        raise ValueError("it must be a number from 0 to 1,000,000, with at most 9 decimals")
    return Fraction(round(value, 9))


def _positive(value: Fraction) -> Fraction:
    if not value:
        raise ValueError("it must be above 0")
    return value


Number = Annotated[Fraction, BeforeValidator(_decimal)]
Error = Annotated[Number, AfterValidator(_positive)]
_StatedRank = Annotated[int, Field(ge=1)]
_FeatureTable = Annotated[
    list[list[Annotated[int, Field(gt=-(10**60), lt=10**60)]]], Field(min_length=1)
]


class ErrorFloor(BaseModel, strict=True, extra="forbid"):
    rank: _StatedRank
    error: Error


class StatedHead(BaseModel, strict=True, extra="forbid"):
    offset: Number
    query_features: _FeatureTable
    key_features: _FeatureTable


class Polynomial(BaseModel, strict=True, extra="forbid"):
    degree: int = Field(ge=0, le=MOST_POLYNOMIAL_BITS)
    values: list[Annotated[int, Field(gt=0, lt=10**300)]] = Field(min_length=1)


class HeavyPolynomial(Polynomial):
    decay: Number


class Polynomials(BaseModel, strict=True, extra="forbid"):
    light: Polynomial
    heavy: HeavyPolynomial | None = None


class Certificate(BaseModel, strict=True, extra="forbid"):
    format: int
    family: Literal["all_inputs", "witness"]
    kind: Literal["listed", "existence"]
    bits: int = Field(ge=1, le=MOST_BITS)
    seq_len: int = Field(ge=1, le=10**9)
    tolerance: Error
    lower_bound: _StatedRank
    codewords: list[str] = Field([], max_length=MOST_WORDS)
    least_gap: int | None = Field(None, ge=1, le=MOST_BITS)
    roots: list[Number] | None = Field(None, min_length=2, max_length=2)
    error_floors: list[ErrorFloor] = Field([], max_length=128)
    upper_bound: _StatedRank | None = None
    head: StatedHead | None = None
    polynomials: Polynomials | None = None
    code: str = ""
    provenance: dict[str, Any] = {}


def read_certificate(path: Path) -> Certificate:
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    _require(len(data) <= MOST_BYTES, f"it is too large: the limit is {MOST_BYTES >> 20} MiB")
    try:
        contents = json.loads(data, parse_float=Decimal, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError, ArithmeticError) as error:
        raise Refused(f"it is not valid JSON ({str(error)[:100]})") from error
    _require(isinstance(contents, dict) and "format" in contents, "it has no format version")
    _require(
        contents["format"] in (1, 2, 3), "its format is not 1 to 3; if it is newer, upgrade minrank"
    )
    try:
        return Certificate.model_validate(contents)
    except ValidationError as error:
        first = error.errors()[0]
        place = ascii(".".join(map(str, first["loc"]))[:60])
        raise Refused(f"{place}: {first['msg'].removeprefix('Value error, ')}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    _require(len(dict(pairs)) == len(pairs), "it gives the same key twice")
    return dict(pairs)


def check(c: Certificate) -> int:
    """Raise Refused unless both bounds and each error floor hold. Return the constructed rank."""
    size, pairs = _listed_pairs(c) if c.kind == "listed" else _counted_pairs(c)
    if c.family == "witness":
        words, half = c.codewords, c.bits // 2
        hadamard = size == c.bits == 2 * half and pairs.get(half // 2) == size * (size - 1) - 2
        _require(
            words and hadamard and pairs.get(half) == 2 and words[0].count("1") == half,
            "its codewords are not the witness's queries: a Hadamard code's rows and a complement",
        )
    _require(all(root < 1 for root in c.roots or []), "its roots must be under 1")
    proved = _least_rank(c, size, pairs, c.tolerance)
    void = any(_factor(c, gap, c.tolerance) == 0 for gap in pairs)
    why = " (two words are too near for this length and tolerance)" if void else ""
    _require(c.lower_bound == proved, f"its lower_bound is wrong: its code proves {proved}{why}")
    needed = 1
    for floor in sorted(c.error_floors, key=lambda floor: floor.error, reverse=True):
        # A rank that is needed at one error is needed at any smaller one, and deriving it is slow.
        if needed <= floor.rank:
            needed = _least_rank(c, size, pairs, floor.error)
        _require(
            needed > floor.rank,
            f"its code does not prove the error floor {float(floor.error)} at rank {floor.rank}",
        )
    upper = _constructed_rank(c)
    _require(c.upper_bound in (None, upper), f"its upper_bound is not the constructed {upper}")
    return upper


def _listed_pairs(c: Certificate) -> tuple[int, dict[int, int]]:
    """Return the number of words, and of ordered pairs at each gap (half their distance)."""
    _require(c.codewords and not c.least_gap, "a listed code needs codewords, and no least_gap")
    _require(c.bits <= MOST_LISTED_BITS, f"a listed code has at most {MOST_LISTED_BITS} bits")
    seen: dict[str, int] = {}
    for index, word in enumerate(c.codewords):
        name = f"codewords[{index}]"
        _require(len(word) == c.bits and not word.strip("01"), f"{name} is not {c.bits} 0s and 1s")
        _require(seen.setdefault(word, index) == index, f"{name} repeats codewords[{seen[word]}]")
        _require(word.count("1") == c.codewords[0].count("1"), f"{name} has another weight")
    limbs = [
        np.array([int(word[start : start + 64], 2) for word in c.codewords], dtype=np.uint64)
        for start in range(0, c.bits, 64)
    ]
    counts = np.zeros(c.bits + 1, dtype=np.int64)
    for index in range(1, len(seen)):
        parts = (np.bitwise_count(limb[:index] ^ limb[index]).astype(np.uint16) for limb in limbs)
        counts += np.bincount(sum(parts), minlength=c.bits + 1)
    return len(seen), {distance // 2: 2 * n for distance, n in enumerate(counts.tolist()) if n}


def _counted_pairs(c: Certificate) -> tuple[int, dict[int, int]]:
    """Picking balanced words greedily, each rules out only those within the least gap of it."""
    gap, ones = c.least_gap or 0, c.bits // 2
    _require(gap and not c.codewords, "an existence bound needs a least_gap, and no codewords")
    near = sum(comb(ones, k) * comb(c.bits - ones, k) for k in range(gap))
    size = ceil(Fraction(comb(c.bits, ones), near))
    return size, {gap: size * (size - 1)} if size > 1 else {}


def _factor(c: Certificate, gap: int, error: Fraction) -> Fraction:
    """Return how far a key outweighs one `gap` further on, or 0 if nothing is proved."""

    def chain(steps: int) -> Fraction:
        size, longer = divmod(gap, steps)
        short, long = ((c.seq_len - 2) * (g / (2 * error) - 1) for g in (size, size + 1))
        valid = c.seq_len > 2 and short >= 1
        return short ** (steps - longer) * long**longer if valid else Fraction(0)

    # Any number of steps is valid, but the witness has no keys in between, so it has one step.
    counts = range(1, 1 if c.family == "witness" else gap)
    return chain(1 + bisect_left(counts, True, key=lambda k: chain(k + 1) <= chain(k)))


def _least_rank(c: Certificate, size: int, pairs: dict[int, int], error: Fraction) -> int:
    """The kernel, with each row scaled, has a unit diagonal and other entries in [0, limit)."""
    factors = [(_factor(c, gap, error), count) for gap, count in pairs.items()]
    if not all(factor for factor, _ in factors):
        return 1
    entries = sorted((1 / factor, count) for factor, count in factors)

    def bound(distances: list[Fraction], diagonal: Fraction) -> int:
        stray = sum(d * d * count for d, (_, count) in zip(distances, entries, strict=True))
        return ceil(size**2 / (size + stray / diagonal**2))

    # Every shift in [0, 1) gives a true bound. Start at 0, and move to the best one.
    shift = Fraction(0)
    weight = sum(n * (1 - limit) for limit, n in entries)
    pull = sum(n * (1 - limit) * limit for limit, n in entries)
    for limit, n in entries:
        if weight and pull < weight * limit / 2:
            shift = max(shift, Fraction(pull) / weight)
            break
        shift, weight, pull = limit / 2, weight + n * limit, pull - n * (1 - limit) * limit
    rank = bound([max(shift, limit - shift) for limit, _ in entries], 1 - shift)
    if c.roots:
        a, b = c.roots
        ends = [(0, limit, min(limit, (a + b) / 2)) for limit, _ in entries]
        needed = bound([max(abs((t - a) * (t - b)) for t in ts) for ts in ends], (1 - a) * (1 - b))
        # The least r for which (r + 1)(r + 2) / 2 reaches that.
        rank = max(rank, (isqrt(8 * needed - 7) - 1) // 2)
    return rank


def _constructed_rank(c: Certificate) -> int:
    _require(not (c.head and c.polynomials), "it has both a head and polynomials")
    if c.head:
        return _head_rank(c, c.head)
    if c.polynomials:
        return polynomial_rank(c.polynomials, c.bits, c.seq_len, c.tolerance)
    return 1 if c.seq_len <= 2 else 2**c.bits


def polynomial_rank(stated: Polynomials, bits: int, n: int, tolerance: Fraction) -> int:
    """Return the features of the polynomials' head, if it is right on all inputs of length n."""
    light, heavy = stated.light, stated.heavy
    parts = [light, heavy] if heavy else [light]
    _require(
        n > 2 and bits <= MOST_POLYNOMIAL_BITS,
        f"polynomials are for a seq_len of 3 or more, and at most {MOST_POLYNOMIAL_BITS} bits",
    )
    _require(
        sum(len(part.values) for part in parts) == bits + 1,
        f"its polynomials need {bits + 1} values in all, one for each weight of a query",
    )
    for part in parts:
        differences = part.values
        for _ in range(part.degree + 1):
            differences = [b - a for a, b in pairwise(differences)]
        _require(not any(differences), f"its values are no polynomial of degree {part.degree}")

    # A score over the first keeps the answer right, and one over the second the kernel positive.
    needed = [max((n - 2) * (g / (2 * tolerance) - 1), Fraction(1, n)) for g in range(bits + 1)]
    for (s, nearer), (t, further) in combinations(enumerate(light.values), 2):
        _require(nearer > needed[t - s] * further, f"its light polynomial fails at {s} and {t}")
    if heavy:
        # A key's score is decay^(bits - overlap) times one of these, and the query's own the first.
        _require(heavy.decay >= 1, "its decay must be 1 or more")
        ripples = [value / heavy.decay**missed for missed, value in enumerate(heavy.values)]
        least, most = min(ripples), max(ripples)
        _require(n * least > ripples[0], "its heavy polynomial leaves the kernel not positive")
        for gap in range(1, bits + 1):
            dominates = heavy.decay**gap * least > needed[gap] * most
            _require(dominates, f"its heavy polynomial fails at a gap of {gap}")
    return sum(comb(bits, size) for part in parts for size in range(part.degree + 1))


def _head_rank(c: Certificate, head: StatedHead) -> int:
    """Run the head on each input of the witness. It ignores the order of the keys."""
    words, rank = [int(word, 2) for word in c.codewords], len(head.query_features[0])
    tables = (head.query_features, head.key_features)
    _require(c.family == "witness", "only a certificate of the witness has a head")
    _require(
        rank <= c.bits and all([len(row) for row in t] == [rank] * len(words) for t in tables),
        "its head needs the same number of features, at most bits, for each query and key",
    )
    keys = [word ^ (2**c.bits - 1) for word in words]
    for a, (x, query) in enumerate(zip(words, head.query_features, strict=True)):
        row = [sum(map(mul, query, key)) for key in head.key_features]
        _require(min(row) >= 0, f"its head's kernel is negative at query {a}")
        kernel = dict(zip(keys, row, strict=True))
        for y in keys:
            for nearest in (0, 1):
                held = [(x, 1), (keys[a], nearest), (y, c.seq_len - 1 - nearest)]
                tokens = [(n * kernel.get(w, 0), (x & w).bit_count()) for w, n in held if n > 0]
                total, target = sum(w for w, _ in tokens), min(overlap for _, overlap in tokens)
                output = total and Fraction(sum(w * overlap for w, overlap in tokens), total)
                right = total and abs(output - head.offset - target) < c.tolerance
                _require(right, f"its head is wrong on an input of query {a}")
    return rank
