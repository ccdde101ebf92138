"""Each step of the proof, against brute force and against random kernels."""

import itertools
import math
from collections import Counter
from fractions import Fraction
from functools import cache

import numpy as np
import pytest
from scipy.optimize import linprog

from minrank.theory import codes
from minrank.theory.barrier import (
    HALF,
    Proof,
    amplification,
    best_shifted_rank,
    domination,
    quadratic_rank,
    search_roots,
    shifted_rank,
)
from minrank.theory.certificates import best_code, counted_code
from minrank.theory.witness import largest_error, search_head, witness_proof, witness_queries


def least_error(weights, inputs):
    """The least largest error of any values and affine readout, given one query's kernel.

    An input is a list of indices into `weights`, and its target.
    """
    mixes = np.array([np.bincount(held, weights[held], len(weights)) for held, _ in inputs])
    mixes /= mixes.sum(1, keepdims=True)
    targets, slack = np.array([t for _, t in inputs]), -np.ones((len(inputs), 1))
    return linprog(
        np.eye(len(weights) + 1)[-1],
        A_ub=np.block([[mixes, slack], [-mixes, slack]]),
        b_ub=np.concatenate([targets, -targets]),
        bounds=(None, None),
    ).fun


@pytest.mark.parametrize("positional", [False, True])
def test_a_random_kernel_that_is_right_obeys_gap_domination(positional):
    rng, ratios = np.random.default_rng(0), []
    for _ in range(150):
        n, gap = int(rng.integers(3, 7)), int(rng.integers(1, 7))
        y, z = (np.exp(rng.normal(size=n - 1 if positional else 1)) for _ in range(2))
        y *= np.exp(rng.uniform(0, 5))
        ys, zs = (start + np.arange(n - 1) % len(y) for start in (1, 1 + len(y)))
        mixed = [([0, *np.where(np.arange(n - 1) == j, ys, zs)], 0) for j in range(n - 1)]
        weights = np.concatenate([np.exp(rng.normal(-2, 3, 1)), y, z])
        error = least_error(weights, [([0, *ys], 0), ([0, *zs], gap), *mixed])
        if factor := domination(gap, n, Fraction(error + 1e-6)):
            ratios.append(y.sum() / z.sum() / factor)
    assert len(ratios) > 50
    assert 1 < min(ratios) < 1.1


@pytest.mark.quick
def test_a_factor_under_one_would_be_unsound():
    # The formula gives 1/2 for a gap of 3 at tolerance 1. A heavy query is right far under that.
    error = least_error(np.array([1e4, 0.01, 1]), [([0, 1, 1], 0), ([0, 2, 2], 3), ([0, 1, 2], 0)])
    assert error < 0.76
    assert domination(3, 3, Fraction(1)) is None


@pytest.mark.quick
@pytest.mark.parametrize("n", [2, 3, 4, 9])
@pytest.mark.parametrize("tolerance", ["1/10", "1/2", "0.77", "3/2"])
def test_amplification_is_the_best_of_all_splits(n, tolerance):
    @cache
    def best(gap):
        steps = ((g, (n - 2) * (g / (2 * Fraction(tolerance)) - 1)) for g in range(1, gap + 1))
        return max((f * best(gap - g) for g, f in steps if f >= 1), default=0) if gap else 1

    for gap in range(1, 40):
        assert (amplification(gap, n, Fraction(tolerance)) or 0) == best(gap)


def test_a_random_kernel_that_is_right_obeys_amplification():
    rng, chained = np.random.default_rng(1), 0
    pairs = list(itertools.combinations_with_replacement(range(9), 2))
    for _ in range(40):
        # The query, then a key at each overlap from 0 to 8.
        weights = np.exp(-np.r_[rng.uniform(0, 20), rng.uniform(0.3, 1.5, 9).cumsum()])
        error = least_error(weights, [([0, 1 + a, 1 + b], a) for a, b in pairs])
        factor, direct = (f(8, 3, Fraction(error + 1e-6)) or 0 for f in (amplification, domination))
        assert weights[1] > factor * weights[-1]
        chained += factor > direct
    assert chained > 10


def test_no_random_kernel_has_less_rank_than_the_lemmas_prove():
    rng, tight = np.random.default_rng(2), 0
    for _ in range(60):
        rank, size = int(rng.integers(2, 7)), int(rng.integers(2, 16))
        queries = rng.integers(0, 30, (size, rank)) ** int(rng.integers(1, 5)) + 1
        queries = queries / np.linalg.norm(queries, axis=1, keepdims=True)
        kernel = queries @ queries.T
        limits = np.minimum(np.ceil(kernel[~np.eye(size, dtype=bool)] * 20), 20).astype(int)
        spread = [(Fraction(int(k), 20), count) for k, count in Counter(limits).items()]
        best = best_shifted_rank(size, spread)
        assert max(shifted_rank(size, spread, Fraction(c, 50)) for c in range(50)) <= best <= rank
        assert quadratic_rank(size, spread, search_roots(spread)) <= rank
        tight += math.ceil(best) == rank
    assert tight


@pytest.mark.parametrize("side", [3, 5, 8])
def test_the_rank_lemma_is_tight_on_a_bipartite_kernel(side):
    across = np.kron(1 - np.eye(2), np.ones((side, side))) / side
    assert np.linalg.matrix_rank(np.eye(2 * side) + across) == 2 * side - 1
    spread = [(Fraction(1, side), 2 * side * (2 * side - 1))]
    assert 2 * side - 2 <= math.ceil(best_shifted_rank(2 * side, spread)) <= 2 * side - 1


@pytest.mark.parametrize("rank", [1, 2, 5])
def test_a_quadratic_of_a_random_kernel_has_just_the_rank_that_the_lemma_allows(rank):
    queries, keys = np.random.default_rng(rank).random((2, 40, rank))
    kernel = queries @ keys.T
    size = int(np.linalg.matrix_rank((kernel - 0.1) * (kernel - 0.3)))
    for words, needed in ((size, rank), (size + 1, rank + 1)):
        identity = [(Fraction(0), words * (words - 1))]
        assert quadratic_rank(words, identity, (Fraction(0), HALF)) == needed


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "bound"),
    [
        (lambda: codes.hadamard(12), 7),
        (lambda: codes.hadamard(20), 22),
        (lambda: codes.hadamard(24), 30),
        (lambda: codes.hadamard(32), 52),
        (lambda: codes.hadamard(48), 91),
        (codes.golay, 43),
        (lambda: codes.greedy(codes.balanced_words(16), 2), 8),
    ],
)
def test_bounds_of_known_codes(words, bound):
    assert Proof(size=len(words()), gaps=codes.count_gaps(words()), seq_len=3).rank() == bound


@pytest.mark.quick
def test_codes_have_their_known_distances():
    assert codes.count_gaps(codes.golay()) == {
        gap: 2576 * count for gap, count in {4: 495, 6: 1584, 8: 495, 12: 1}.items()
    }
    assert len(codes.reed_muller(5)) == 36518
    for bits in (4, 8, 16, 28, 36, 40, 76):
        size = 2 * bits - 2
        assert codes.count_gaps(codes.hadamard(bits)) == {
            bits // 4: size * (size - 2),
            bits // 2: size,
        }


@pytest.mark.parametrize("bits", [7, 12, 70])
def test_greedy_codes_keep_their_gap_and_their_guaranteed_size(bits):
    pool = codes.balanced_words(bits) if bits < 20 else codes.random_balanced_words(bits, 90, 0)
    for gap in (2, 3) if bits < 20 else (15,):
        words = codes.greedy(pool, gap).astype(int)
        overlaps = (words @ (1 - words.T))[~np.eye(len(words), dtype=bool)]
        assert codes.count_gaps(words.astype(np.uint8)) == Counter(overlaps.tolist())
        assert overlaps.min() >= gap
        assert bits > 20 or len(words) >= codes.guaranteed_sizes(bits)[gap]


@pytest.mark.parametrize("bits", [1, 2, 3, 6, 9, 14])
def test_the_bound_is_one_at_length_two_and_rises_to_at_most_all_words(bits):
    bounds = [best_code(bits, n).proof.rank() for n in (1, 2, 3, 4, 16, 10**6)]
    assert bounds[:2] == [1, 1]
    assert bounds == sorted(bounds)
    assert bounds[-1] <= 2**bits


def test_the_existence_bound_picks_the_best_gap():
    for bits, n in ((30, 3), (100, 3), (61, 8)):
        every = (
            Proof(size=size, gaps={gap: size * (size - 1)}, seq_len=n).rank()
            for gap, size in codes.guaranteed_sizes(bits).items()
        )
        assert counted_code(bits, n).proof.rank() == max(every)


def test_no_readout_takes_a_random_kernel_under_the_witness_floor():
    bits, rng = 12, np.random.default_rng(3)
    queries = witness_queries(bits).astype(int)
    overlaps = queries @ (1 - queries.T)
    for rank in (1, 2, 4, 6):
        features = rng.random((bits, rank)) ** 4 + 1e-3
        kernel, errors = features @ (features / (features**2).sum(1, keepdims=True)).T, []
        for a in range(bits):
            inputs = [([bits, b, b], overlaps[a, b]) for b in range(bits)]
            inputs += [([bits, a, b], 0) for b in range(bits)]
            errors.append(least_error(np.r_[kernel[a], rng.random()], inputs))
        assert max(errors) >= witness_proof(bits, 3).error_floor(rank) > 0


@pytest.mark.parametrize(("bits", "n"), [(4, 3), (8, 3), (12, 3), (16, 4), (24, 3), (24, 5)])
def test_searched_heads_are_right_and_respect_the_bound(bits, n):
    head, proof = search_head(bits, n), witness_proof(bits, n)
    assert proof.error_floor(head.rank) <= largest_error(head, witness_queries(bits), n) < HALF
    assert proof.rank() <= head.rank <= bits
