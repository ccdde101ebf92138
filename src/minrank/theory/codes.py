"""Constant-weight binary codes, with a row of 0 and 1 for each word.

The gap of two words is half their Hamming distance: the overlap of one with the other's complement.
"""

import itertools
import math

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
Words = NDArray[np.uint8]
Gaps = dict[int, int]
"""The number of ordered pairs of distinct words at each gap."""

_GOLAY_GENERATOR = (1, 0, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1)


def hadamard(bits: int) -> Words | None:
    """Return the non-constant rows of a Hadamard matrix, then their complements.

    The matrix is one of Paley's, doubled as needed. None if there is no such matrix of this order.

    >>> count_gaps(hadamard(12))
    {3: 440, 6: 22}
    """
    signs = _hadamard_matrix(bits)
    if signs is None:
        return None
    rows = (signs * signs[0] > 0)[1:]
    return np.concatenate([rows, ~rows]).astype(np.uint8)


def golay() -> Words:
    """Return the 2,576 words of weight 12 in the extended Golay code."""
    shifts = np.array([np.pad(_GOLAY_GENERATOR, (shift, 11 - shift)) for shift in range(12)])
    return _balanced_span(np.column_stack([shifts, shifts.sum(1) % 2]))


def reed_muller(variables: int) -> Words:
    """Return the balanced words of RM(2, variables): truth tables of quadratic polynomials."""
    points = all_words(variables).T
    products = [a & b for a, b in itertools.combinations(points, 2)]
    return _balanced_span(np.array([np.ones_like(points[0]), *points, *products]))


def all_words(bits: int) -> Words:
    """Return every word, in lexicographic order."""
    return (np.arange(2**bits)[:, None] >> np.arange(bits)[::-1] & 1).astype(np.uint8)


def balanced_words(bits: int) -> Words:
    words = all_words(bits)
    return words[words.sum(1) == bits // 2]


def random_balanced_words(bits: int, count: int, seed: int) -> Words:
    word = (np.arange(bits) < bits // 2).astype(np.uint8)
    return np.random.default_rng(seed).permuted(np.tile(word, (count, 1)), axis=1)


def greedy(candidates: Words, least_gap: int) -> Words:
    """Keep each candidate that is at least `least_gap` from all those kept before it."""
    limbs, rows, kept = _pack(candidates), np.arange(len(candidates)), []
    while len(rows):
        kept.append(rows[0])
        far = _distances_from_first(limbs) >= 2 * least_gap
        if far[1:].all():
            limbs, rows = limbs[:, 1:], rows[1:]
        else:
            limbs, rows = limbs.compress(far, axis=1), rows[far]
    return candidates[kept]


def count_gaps(words: Words) -> Gaps:
    limbs, counts = _pack(words), np.zeros(words.shape[1] + 1, dtype=np.int64)
    for first in range(len(words) - 1):
        counts += np.bincount(_distances_from_first(limbs[:, first:])[1:], minlength=len(counts))
    return {distance // 2: 2 * int(count) for distance, count in enumerate(counts) if count}


def guaranteed_sizes(bits: int) -> dict[int, int]:
    """Return, for each least gap, how many balanced words `greedy` must keep of them all.

    This is the Gilbert-Varshamov bound: a kept word rules out only those nearer than the gap.
    """
    ones = bits // 2
    shells = (math.comb(ones, gap) * math.comb(bits - ones, gap) for gap in range(ones))
    total = math.comb(bits, ones)
    return {gap: -(-total // near) for gap, near in enumerate(itertools.accumulate(shells), 1)}


def _hadamard_matrix(order: int) -> NDArray[np.int64] | None:
    pair = np.array([[1, 1], [1, -1]])
    if order == 2:
        return pair
    if order % 4:
        return None
    if _is_prime(order - 1):
        return _conference_matrix(order - 1) + np.eye(order, dtype=np.int64)
    half = order // 2
    if half % 4 == 2 and _is_prime(half - 1):
        diagonal = np.kron(np.eye(half, dtype=np.int64), [[1, -1], [-1, -1]])
        return np.kron(_conference_matrix(half - 1), pair) + diagonal
    smaller = _hadamard_matrix(half)
    return None if smaller is None else np.kron(pair, smaller)


def _conference_matrix(prime: int) -> NDArray[np.int64]:
    places = np.arange(prime)
    character = np.full(prime, -1)
    character[places**2 % prime], character[0] = 1, 0
    matrix = np.zeros((prime + 1, prime + 1), dtype=np.int64)
    matrix[0, 1:], matrix[1:, 0] = 1, character[-1]
    matrix[1:, 1:] = character[(places - places[:, None]) % prime]
    return matrix


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % factor for factor in range(2, math.isqrt(number) + 1))


def _balanced_span(basis: NDArray[np.integer]) -> Words:
    words: Words = all_words(len(basis)) @ basis.astype(np.uint8) % 2
    return words[2 * words.sum(1) == words.shape[1]]


def _pack(words: Words) -> NDArray[np.uint64]:
    """Return a row for each 64 bits, and a column for each word."""
    padded = np.pad(words, ((0, 0), (0, -words.shape[1] % 64)))
    return np.ascontiguousarray(np.packbits(np.ascontiguousarray(padded), 1).view(np.uint64).T)


def _distances_from_first(limbs: NDArray[np.uint64]) -> NDArray[np.uint16]:
    distances: NDArray[np.uint16] = np.bitwise_count(limbs ^ limbs[:, :1]).sum(0, dtype=np.uint16)
    return distances
