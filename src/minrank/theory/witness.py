"""The witness family's queries, and the search for a head of low rank that solves it.

Query a meets the complements of all the queries as keys. Its own complement has overlap 0.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.typing import NDArray

from minrank.errors import MinrankError
from minrank.theory.barrier import HALF, Proof
from minrank.theory.codes import Matrix, Words, count_gaps, hadamard

MOST_BITS = 256
_MOST_BITS_SEARCHED = 64
_RESTARTS, _ROUNDS, _STEPS = 3, 8, 150
_SCALE = 2**24


@dataclass(frozen=True, kw_only=True)
class Head:
    """Whole-number features for each query and each key. Other tokens have none.

    The value of a token w is w, and the readout at query x is <x, o> - `offset`.
    """

    query_features: list[list[int]]
    key_features: list[list[int]]
    offset: Fraction

    @property
    def rank(self) -> int:
        return len(self.query_features[0])


def witness_queries(bits: int) -> Words:
    """Return the first `bits` words of the Hadamard code: its rows, and one complement."""
    code = hadamard(bits) if 4 <= bits <= MOST_BITS else None
    if code is None:
        known = (size for size in range(4, MOST_BITS + 1, 4) if hadamard(size) is not None)
        raise MinrankError(
            f"The witness is built from a Hadamard matrix, and has none at bits={bits}. Most "
            f"multiples of 4 up to {MOST_BITS} have one; the nearest is "
            f"bits={min(known, key=lambda size: abs(size - bits))}."
        )
    return code[:bits]


@cache
def witness_proof(bits: int, seq_len: int) -> Proof:
    gaps = count_gaps(witness_queries(bits))
    return Proof(size=bits, gaps=gaps, seq_len=seq_len, chained=False)


def largest_error(head: Head, queries: Words, seq_len: int) -> Fraction | None:
    """Return the head's largest error, exactly, or None if it is no nonnegative kernel head."""
    kernel = np.array(head.query_features, object) @ np.array(head.key_features, object).T
    overlaps, weight = _overlaps(queries).tolist(), queries.shape[1] // 2
    if kernel.min() < 0:
        return None
    errors = []
    for a, (weights, gaps) in enumerate(zip(kernel, overlaps, strict=True)):
        own = weights[gaps.index(weight)] if weight in gaps else 0
        for other, gap in zip(weights, gaps, strict=True):
            for nearest, target in ((0, gap), (1, 0)):
                rest = (seq_len - 1 - nearest) * other
                if not (total := own + nearest * weights[a] + rest):
                    return None
                errors.append(Fraction(own * weight + rest * gap, total) - head.offset - target)
    return max(map(abs, errors))


@cache
def search_head(bits: int, seq_len: int, tolerance: Fraction = HALF, seed: int = 0) -> Head:
    """Return the head of least rank that the search finds and that passes the exact check."""
    queries, offset = witness_queries(bits), tolerance * Fraction(99, 100)
    low, high = _box(_overlaps(queries), seq_len, float(offset + tolerance))
    best = _one_feature_each(bits, seq_len, tolerance, offset)
    least = witness_proof(bits, seq_len).rank(tolerance) if bits <= _MOST_BITS_SEARCHED else bits
    rng = np.random.default_rng(seed)
    for rank in range(bits - 1, least - 1, -1):
        for left, right in _factors_near(low, high, rank, rng):
            head = Head(query_features=_whole(left), key_features=_whole(right), offset=offset)
            error = largest_error(head, queries, seq_len)
            if error is not None and error < tolerance:
                best = head
                break
        else:
            break
    return best


def _overlaps(queries: Words) -> NDArray[np.int64]:
    return queries.astype(np.int64) @ (1 - queries.T)


def _one_feature_each(bits: int, seq_len: int, tolerance: Fraction, offset: Fraction) -> Head:
    overlaps, large = _overlaps(witness_queries(bits)), int(seq_len * bits / tolerance) + 1
    weights = [[large ** (2 - 4 * gap // bits) for gap in row] for row in overlaps.T.tolist()]
    return Head(
        query_features=np.eye(bits, dtype=int).tolist(), key_features=weights, offset=offset
    )


def _box(overlaps: NDArray[np.int64], seq_len: int, room: float) -> tuple[Matrix, Matrix]:
    """Return limits on the kernel, with a margin, under which no output rises by `room`."""
    gap = overlaps.max() / 2
    most = 0.98 * min(1.0, room / max((seq_len - 2) * (gap - room), 1e-9))
    low, high = np.full(overlaps.shape, 0.01 * most), np.full(overlaps.shape, most)
    # Two queries are also keys. They meet themselves in every input, so that weight must be slight.
    slight = 0.005 * most * min(1.0, room / gap)
    own = overlaps == overlaps.max()
    low[own], high[own] = slight / 2, slight
    low[overlaps == 0] = high[overlaps == 0] = 1.0
    return low, high


def _factors_near(
    low: Matrix, high: Matrix, rank: int, rng: np.random.Generator
) -> Iterator[tuple[Matrix, Matrix]]:
    """Yield factors of matrices of this rank that lie in the box, or very nearly.

    Douglas-Rachford steps between the two sets get out of traps where plain projections stall.
    """
    for _ in range(_RESTARTS):
        state = rng.uniform(low, high)
        for _ in range(_ROUNDS):
            for _ in range(_STEPS):
                boxed = state.clip(low, high)
                mirrored = 2 * boxed - state
                right = np.linalg.eigh(mirrored.T @ mirrored)[1][:, -rank:]
                left = mirrored @ right
                state += (left @ right.T - boxed) / 2
            if abs(left @ right.T - boxed).max() < low.min():
                yield left, right


def _whole(features: Matrix) -> list[list[int]]:
    return [[round(value * _SCALE) for value in row] for row in features.tolist()]
