"""Hashes the rows of sequences, so that equal ones can be found by sorting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from minrank.data.lazy import chunks

_BASE = np.uint64(0x9E3779B97F4A7C15)
_HASHES_HELD, _SAMPLED_SEQUENCES = 2**20, 32
LAGS = 2
"""A shape compares each value with this many that follow it."""
_SHAPE_COLUMNS = 8


@dataclass(frozen=True)
class Rows:
    """Sequences of tokens or vectors, which may be mapped from disk."""

    x: np.ndarray
    hiding: tuple[np.ndarray, ...] = ()
    """Masks that are 0 at padding."""
    only: np.ndarray | None = None
    """The sequences of `x` that count, if not all do."""

    def __len__(self) -> int:
        return len(self.x if self.only is None else self.only)

    def sample(self, share: float) -> Self:
        rng, count = np.random.default_rng(0), math.ceil(share * len(self.x))
        return replace(self, only=np.sort(rng.choice(len(self.x), count, replace=False)))

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each sequence begins, and its length without padding."""
        count, length = len(self), self.x.shape[1]
        first, lengths = np.zeros(count, int), np.full(count, length)
        for own in chunks(np.arange(count), length) if self.hiding else ():
            kept = np.logical_and.reduce([mask[self._stored(own)] != 0 for mask in self.hiding])
            first[own] = kept.argmax(1)
            lengths[own] = (length - kept[:, ::-1].argmax(1) - first[own]) * kept.any(1)
        return first, lengths

    def read(self, chosen: np.ndarray, places: np.ndarray) -> np.ndarray:
        """Return a vector for each place in each sequence."""
        rows = self.x[self._stored(chosen)[:, None], places].reshape(*places.shape, -1)
        return np.asarray(rows if self._columns.all() else rows[..., self._columns])

    def hashes(
        self, chosen: np.ndarray, steps: np.ndarray, *, from_end: bool = False
    ) -> np.ndarray:
        """Return a hash for each step into each sequence. Past its end, the last row repeats."""
        found = [np.zeros((len(steps), 0), np.uint64)]
        for own in chunks(chosen, len(steps) * math.prod(self.x.shape[2:])):
            first, last = self.extent[0][own, None], (self.extent[1][own, None] - 1).clip(0)
            inward = np.minimum(steps, last)
            rows = self.read(own, first + (last - inward if from_end else inward))
            # Adding zero turns -0.0 into 0.0.
            bits = np.add(rows, 0.0, dtype=np.float64, order="C").view(np.uint64)
            bits ^= bits >> np.uint64(32)
            weights = _mixed(np.arange(1, bits.shape[2] + 1, dtype=np.uint64) * _BASE)
            found.append(_mixed(bits @ (weights | np.uint64(1)) + _BASE).T)
        return np.hstack(found)

    def whole(self) -> "Stretches":
        steps, hashes, runs = np.arange(self.x.shape[1]), [], []
        for own in chunks(np.arange(len(self)), len(steps)):
            rows = self.hashes(own, steps)
            runs.append(1 + (rows[1:] != rows[:-1]).sum(0))
            placed = _mixed(rows + steps[:, None].astype(np.uint64) * _BASE)
            hashes.append(placed.sum(0, where=steps[:, None] < self.extent[1][own]))
        return Stretches(np.concatenate(hashes), np.concatenate(runs))

    def _stored(self, chosen: np.ndarray) -> np.ndarray:
        return chosen if self.only is None else self.only[chosen]

    @cached_property
    def _columns(self) -> np.ndarray:
        """False for a column that only tells the place in the window."""
        some = self.x[:: math.ceil(len(self.x) / _SAMPLED_SEQUENCES)]
        some = some.reshape(*some.shape[:2], -1)
        places = (some == some[0]).all((0, 1)) & (some != some[:, :1]).any((0, 1))
        return np.asarray(~places | places.all())


class Shapes(Rows):
    """Where each column rises and falls, which neither an offset nor a scale changes."""

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        first, lengths = Rows(self.x, self.hiding, self.only).extent
        return first, (lengths - LAGS).clip(0)

    def read(self, chosen: np.ndarray, places: np.ndarray) -> np.ndarray:
        places = places.clip(max=self.x.shape[1] - 1 - LAGS)
        now, *later = (
            Rows.read(self, chosen, places + lag)[..., :_SHAPE_COLUMNS] for lag in range(LAGS + 1)
        )
        return np.concatenate([(own > now).view(np.int8) - (own < now) for own in later], axis=-1)


@dataclass(frozen=True)
class Stretches:
    """Some rows of each sequence: its first, its last or all."""

    hash: np.ndarray
    runs: np.ndarray
    """How many runs of equal rows they are. Padding and silence are one run, however long."""


def starts_and_ends(parts: Sequence[Rows]) -> Iterator[tuple[int, Stretches, Stretches]]:
    """Yield each length, with the start and the end of that length of every sequence."""
    count = sum(map(len, parts))
    longest = max(int(part.extent[1].max()) for part in parts)
    start = end = Stretches(np.zeros(count, np.uint64), np.zeros(count, int))
    last_head = last_tail = np.zeros(count, np.uint64)
    step, power = max(1, _HASHES_HELD // (2 * count)), np.ones(1, np.uint64)
    for done in range(0, longest - 1, step):
        steps = np.arange(done, min(done + step, longest - 1))
        heads, tails = (
            np.hstack([part.hashes(np.arange(len(part)), steps, from_end=side) for part in parts])
            for side in (False, True)
        )
        for size, head, tail in zip((steps + 1).tolist(), heads, tails, strict=True):
            start = Stretches(start.hash * _BASE + head, start.runs + (head != last_head))
            end = Stretches(end.hash + power * tail, end.runs + (tail != last_tail))
            last_head, last_tail, power = head, tail, power * _BASE
            yield size, start, end


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))
