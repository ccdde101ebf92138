"""The polynomial head for Min-IP, against brute force that knows only its definition."""

import itertools
import random
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from minrank.theory import polynomial
from minrank.theory.certificates import constructed_rank, counted_code
from minrank.theory.checker import Polynomials, Refused, polynomial_rank
from minrank.theory.polynomial import feature_tables, readout_table, search_polynomials

HALF = Fraction(1, 2)


def kernel_and_errors(stated, bits, n):
    """Return the kernel, and each query's errors on every input, before the offset. Both exactly."""

    def score(x, z):
        if x.bit_count() < len(stated.light.values):
            return Fraction(stated.light.values[(x & z).bit_count()])
        missed = (z & ~x).bit_count()
        return stated.heavy.decay ** (bits - z.bit_count()) * stated.heavy.values[missed]

    kernel, errors, words = [], [], range(2**bits)
    for x in words:
        own, overlaps = score(x, x) / n, [(x & z).bit_count() for z in words]
        kernel.append(weights := [score(x, z) - own for z in words])
        if min(weights) <= 0:
            return kernel, None
        reads = [(score(x, z) * overlaps[z] - own * x.bit_count()) / weights[z] for z in words]
        # Keys that are alike to this query need to be tried only once.
        kinds = sorted(set(zip(weights, reads, overlaps, strict=True)))
        errors.append([])
        for others in itertools.combinations_with_replacement(kinds, n - 1):
            tokens = [(weights[x], reads[x], overlaps[x]), *others]
            output = sum(w * read for w, read, _ in tokens) / sum(w for w, _, _ in tokens)
            errors[-1].append(output - min(overlap for _, _, overlap in tokens))
    return kernel, errors


def is_right(errors, tolerance):
    """An offset for each query can centre its errors."""
    return errors is not None and all(max(own) - min(own) < 2 * tolerance for own in errors)


def rank_modulo_a_prime(kernel, prime=2**31 - 1):
    rows = np.array(
        [[v.numerator * pow(v.denominator, -1, prime) % prime for v in r] for r in kernel]
    )
    rank = 0
    while rows.any():
        i, j = np.argwhere(rows)[0]
        rows = (rows * rows[i, j] - np.outer(rows[:, j], rows[i])) % prime
        rank += 1
    return rank


@pytest.mark.parametrize(
    ("bits", "n", "tolerance"),
    [
        *((bits, 3, HALF) for bits in (1, 2, 3, 4, 6, 8)),
        *((6, 4, HALF), (4, 6, HALF), (6, 3, Fraction(1, 5)), (7, 3, Fraction(5, 4))),
    ],
)
def test_the_head_is_right_on_every_input_and_has_the_stated_rank(bits, n, tolerance):
    found = search_polynomials(bits, n, tolerance)
    kernel, errors = kernel_and_errors(found.polynomials, bits, n)
    assert is_right(errors, tolerance)
    assert rank_modulo_a_prime(kernel) <= found.rank < 2**bits
    queries, keys = feature_tables(found.polynomials, bits, n)
    assert queries.shape == keys.shape == (2**bits, found.rank)
    assert queries @ keys.T == pytest.approx(np.array(kernel, float), rel=1e-8)


def test_the_tables_are_right_on_all_16_million_inputs_of_8_bits():
    stated, words = search_polynomials(8, 3).polynomials, np.arange(256)
    (queries, keys), table = feature_tables(stated, 8, 3), readout_table(stated, 8, 3)
    for x, weights in enumerate(queries @ keys.T):
        overlaps = np.bitwise_count(x & words)
        terms = weights * table[x.bit_count(), np.bitwise_count(words), overlaps]
        outputs = (terms[x] + terms + terms[:, None]) / (weights[x] + weights + weights[:, None])
        assert abs(outputs - np.minimum(overlaps, overlaps[:, None])).max() < 0.5


def test_the_checker_accepts_no_random_polynomials_that_brute_force_faults():
    rng, accepted = random.Random(0), 0
    for _ in range(300):
        n, tolerance = rng.choice([3, 4]), Fraction(rng.randint(2, 8), 8)
        width, decay = rng.randint(0, 4), rng.randint(1, 6)
        light = [round(rng.uniform(3, 9) * decay ** (width - t)) for t in range(width + 1)]
        heavy = [round(rng.uniform(3, 9) * decay**missed) for missed in range(4 - width)]
        parts = {"light": {"degree": width, "values": light}}
        if heavy:
            parts["heavy"] = {"degree": 3 - width, "values": heavy, "decay": Decimal(decay)}
        stated = Polynomials.model_validate(parts)
        try:
            polynomial_rank(stated, 4, n, tolerance)
        except Refused:
            # With no heavy queries, the check is also necessary.
            assert heavy or not is_right(kernel_and_errors(stated, 4, n)[1], tolerance)
        else:
            assert is_right(kernel_and_errors(stated, 4, n)[1], tolerance)
            accepted += 1
    assert 50 < accepted < 250


@pytest.mark.filterwarnings("error")
def test_no_construction_is_under_a_proved_bound():
    rng = random.Random(0)
    for _ in range(20):
        bits, n = rng.randint(1, 30), rng.choice([3, 4, 9, 1000, 10**9])
        tolerance = Fraction(rng.choice(["0.001", "0.2", "0.5", "0.75", "3", "4096"]))
        proved = counted_code(bits, n, tolerance).proof.rank(tolerance)
        assert proved <= constructed_rank(bits, n, tolerance) <= 2**bits


def test_polynomials_that_fail_the_exact_check_are_not_used(monkeypatch):
    monkeypatch.setattr(polynomial, "_MARGIN", 0.5)
    assert search_polynomials.__wrapped__(24, 3) is None
