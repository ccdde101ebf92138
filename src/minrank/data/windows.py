"""Finds sequences that were cut from one series with overlap, and puts them back in order.

Two windows overlap where the last m rows of one are the first m of another. Independent sequences do
that by chance too, so their own chance matches are the control. If starts and ends are drawn from any
p and q, then sum(p q) <= (sum(p p) + sum(q q)) / 2: of the stretches that occur just twice, at most half
are one end and one start. Windows at a stride make nearly all of them so, at that stride's overlap.

Windows that were each normalised share no row, but they rise and fall together, and are found by that.

Each row is hashed a few times and each length takes one sort, so the time is about linear in the data.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from minrank.data.arrays import chunks

_BASE = np.uint64(0x9E3779B97F4A7C15)
_HASHES_HELD, _SAMPLED_SEQUENCES = 2**20, 32
LAGS = 2
"""A shape compares each value with this many that follow it."""
_SHAPE_COLUMNS = 8
# A length shows overlap if its matches are this many times the control's, and this many more.
_TIMES_CHANCE, _FEWEST_MATCHES = 4, 10
# With no such length, as at random strides, this fraction of token sequences must match beyond doubt.
_WIDESPREAD = 0.25
# A stretch that more sequences have links none of them, and one that many more have is padding.
_MOST_SHARING, _MOST_TIED = 3, 32
# The fraction of sequences that may have a start in common, at the length that tells them apart.
_ALIKE = 0.01
# Bits beyond those that single out a sequence, or a pair of them.
_SPARE_BITS = 6
_SAMPLED_ROWS, _MANY_ROWS = 2**16, 64
# Larger data are first sampled, so that windows would still leave this many pairs of neighbours.
_MOST_NUMBERS, _SAMPLED_PAIRS = 2**22, 2000
_PAIRS_CHECKED, _SAME_SHAPE = 32, 1 - 1e-6


@dataclass(frozen=True)
class SequenceRows:
    """Sequences of tokens or vectors, which may be mapped from disk."""

    x: np.ndarray
    hiding: tuple[np.ndarray, ...] = ()
    """Masks that are 0 at padding."""
    only: np.ndarray | None = None
    """The sequences of `x` that count, if not all do."""

    def __len__(self) -> int:
        return len(self.x if self.only is None else self.only)

    def sample(self, fraction: float) -> Self:
        rng, count = np.random.default_rng(0), math.ceil(fraction * len(self.x))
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


class Shapes(SequenceRows):
    """Where each column rises and falls, which neither an offset nor a scale changes."""

    @cached_property
    def extent(self) -> tuple[np.ndarray, np.ndarray]:
        first, lengths = SequenceRows(self.x, self.hiding, self.only).extent
        return first, (lengths - LAGS).clip(0)

    def read(self, chosen: np.ndarray, places: np.ndarray) -> np.ndarray:
        places = places.clip(max=self.x.shape[1] - 1 - LAGS)
        now, *later = (
            SequenceRows.read(self, chosen, places + lag)[..., :_SHAPE_COLUMNS]
            for lag in range(LAGS + 1)
        )
        return np.concatenate([(own > now).view(np.int8) - (own < now) for own in later], axis=-1)


@dataclass(frozen=True)
class Stretches:
    """Some rows of each sequence: its first, its last or all."""

    hash: np.ndarray
    runs: np.ndarray
    """How many runs of equal rows they are. Padding and silence are one run, however long."""


def starts_and_ends(parts: Sequence[SequenceRows]) -> Iterator[tuple[int, Stretches, Stretches]]:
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


@dataclass(frozen=True)
class Placement:
    """Where each sequence lies, for those of all sets in turn."""

    series: np.ndarray
    start: np.ndarray
    """The place of its first row in its series."""
    length: np.ndarray
    tie: np.ndarray
    """Equal for sequences that share rows in no known order, as around a passage that recurs."""

    def neighbours(self, among: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each of the first so many windows that a later one follows, that one, and the stride."""
        order = np.lexsort((self.start[:among], self.series[:among]))
        strides = np.diff(self.start[order])
        at = np.flatnonzero((np.diff(self.series[order]) == 0) & (strides > 0))
        return order[at], order[at + 1], strides[at]


def components(count: int, one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Label each of `count` nodes by the connected part of the graph with these edges that it is in."""
    from scipy.sparse import coo_array  # Slow to import, and built-in tasks do not need it.
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(one), bool), (one, other)), shape=(count, count))
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)


def first_equal(values: np.ndarray) -> np.ndarray:
    """Return for each value the index at which it first occurs."""
    _, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])


def find_windows(parts: Sequence[SequenceRows]) -> Placement:
    """Return where the sequences lie, by their shared rows or else by their shapes."""
    count, first = sum(map(len, parts)), parts[0]
    exact = _matched(parts, scan=_may_overlap(parts))
    found = len(exact.neighbours(count)[0])
    if 2 * found > count or any(p.x.ndim != 3 or p.x.shape[1] <= 2 * LAGS for p in parts):
        return exact
    shapes = [Shapes(part.x, part.hiding) for part in parts]
    if _may_overlap(shapes):
        similar = _matched(shapes)
        if len(similar.neighbours(count)[0]) > 2 * found and _are_rescaled(first, similar):
            return replace(similar, length=exact.length)
    return exact


def _may_overlap(parts: Sequence[SequenceRows]) -> bool:
    """False if the data are large, and a sample shows that they are not worth a search."""
    fraction = math.sqrt(_SAMPLED_PAIRS / sum(map(len, parts)))
    if fraction > 1 / 2 or sum(part.x.size for part in parts) <= _MOST_NUMBERS:
        return True
    sample = _matched([part.sample(fraction) for part in parts])
    return len(sample.neighbours(len(sample.start))[0]) > 0


def _are_rescaled(part: SequenceRows, windows: Placement) -> bool:
    """Whether windows whose shapes match hold the same values, up to an offset and a scale."""
    pairs, agree = np.transpose(windows.neighbours(len(part))), []
    for one, other, stride in pairs[:: max(1, len(pairs) // _PAIRS_CHECKED)]:
        both, (first, lengths) = np.array([one, other]), part.extent
        shared = np.arange(min(lengths[one] - stride, lengths[other]))
        if len(shared) > LAGS:
            rows = part.read(both, (first[both] + [stride, 0])[:, None] + shared).astype(float)
            a, b = rows - rows.mean(1, keepdims=True)
            most = np.linalg.norm(a, axis=0) * np.linalg.norm(b, axis=0)
            agree.append(((a * b).sum(0) >= _SAME_SHAPE * most).all())
    return sum(agree) >= max(_FEWEST_MATCHES, len(agree) / 2)


def _matched(parts: Sequence[SequenceRows], *, scan: bool = True) -> Placement:
    """Without `scan`, only copies are found."""
    length = np.concatenate([part.extent[1] for part in parts])
    wholes, everyone = [part.whole() for part in parts], np.arange(len(length))
    original = first_equal(np.concatenate([whole.hash for whole in wholes]))
    runs = np.concatenate([whole.runs for whole in wholes])
    information = _Information(_bits_per_row(parts, original == everyone), len(length))
    # Inputs from a small space recur by chance. They stay apart, and so count in the control.
    original = np.where(information.singles_out_a_pair(length, runs), original, everyone)
    matches = _Matches(length, information, original == everyone)
    for size, starts, ends in starts_and_ends(parts) if scan else ():
        matches.compare(size, starts, ends)
    series, start, tie = matches.arrange()
    return Placement(series[original], start[original], length, tie[original])


@dataclass(frozen=True)
class _Information:
    """Rules out stretches too plain to mean anything, such as one spike among zeros."""

    bits_per_row: float
    count: int

    def singles_out_one(self, length: np.ndarray | int, runs: np.ndarray) -> np.ndarray:
        return self._bits(length, runs) >= math.log2(self.count) + _SPARE_BITS

    def singles_out_a_pair(self, length: np.ndarray | int, runs: np.ndarray) -> np.ndarray:
        enough = self._bits(length, runs) >= 2 * (math.log2(self.count) + _SPARE_BITS)
        return np.asarray(enough & (runs >= np.minimum(length, 2)))

    def _bits(self, length: np.ndarray | int, runs: np.ndarray) -> np.ndarray:
        """What it takes to give each run's row and length."""
        return np.asarray(runs * (self.bits_per_row + np.log2(np.maximum(length, 1) / runs)))


class _Matches:
    """Keeps the longest match of each sequence's start, and of its end."""

    def __init__(self, length: np.ndarray, information: _Information, distinct: np.ndarray) -> None:
        self.length, self.information, self.distinct = length, information, distinct
        count, copies = len(length), (~distinct).sum()
        # Copies are missing from the control, so chance may give about as many more matches.
        self.enough = _FEWEST_MATCHES + min(_TIMES_CHANCE * copies, _WIDESPREAD * (count - copies))
        # Starts come first in these, and then ends.
        self.hash, self.size = np.zeros(2 * count, np.uint64), np.zeros(2 * count, int)
        self.certain = np.zeros(2 * count, bool)
        self.container, self.inset = np.arange(count), np.zeros(count, int)
        """A longer sequence that begins or ends with the whole of this one, and its place there."""
        self.excess = np.zeros(length.max() + 1, int)
        """For each length, how far its matches pass those of the control."""
        self.telling = math.inf
        """The length that tells sequences apart, at which chance matches about end."""
        self.usual = (0, np.zeros(0, int), np.zeros(0, int))
        """The usual overlap, the starts and ends that match at that length, and a label for each."""

    def compare(self, size: int, starts: Stretches, ends: Stretches) -> None:
        longer = np.flatnonzero(self.distinct & (self.length > size))
        hashes = np.concatenate([starts.hash[longer], ends.hash[longer]])
        ordered = np.sort(hashes)
        self._find_containers(size, starts, longer, hashes)
        alike = 0
        if (ordered[1:] == ordered[:-1]).any():
            value = np.unique(hashes, return_inverse=True)[1]
            halves = value.reshape(2, -1)
            as_start, as_end = (np.bincount(half, minlength=len(value))[value] for half in halves)
            alike = min((as_start[: len(longer)] > 1).sum(), (as_end[len(longer) :] > 1).sum())
            runs = np.concatenate([starts.runs[longer], ends.runs[longer]])
            twice = as_start + as_end == 2
            matched = (as_start > 0) & (as_end > 0) & ~(twice & np.tile(halves[0] == halves[1], 2))
            at = np.concatenate([longer, longer + len(self.length)])
            usual = matched & (as_start + as_end <= _MOST_TIED)
            matched &= self.information.singles_out_one(size, runs)
            control = (twice & (as_start != 1)).sum()
            self.excess[size] = ((twice & matched).sum() - _TIMES_CHANCE * control) // 2
            if self.excess[size] >= max(self.enough, self.excess.max() / 2):
                self.usual = (size, at[usual], value[usual])
            certain = self._is_certain(size, runs)
            matched &= certain | (np.maximum(as_start, as_end) <= _MOST_SHARING)
            at = at[matched]
            self.hash[at], self.size[at], self.certain[at] = hashes[matched], size, certain[matched]
        if alike <= _ALIKE * len(longer):
            self.telling = min(self.telling, size)

    def arrange(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each sequence's series, its place there, and its tie."""
        count, (size, usual, label) = len(self.length), self.usual
        inside = self.container != np.arange(count)
        certain = self.certain | np.tile(inside, 2)
        is_cut = size > 0 or certain.sum() >= 2 * _WIDESPREAD * self.distinct.sum()
        # A text repeats a passage here and there. Measurements do not.
        if not is_cut and self.information.bits_per_row < math.inf:
            return np.arange(count), np.zeros(count, int), np.arange(count)
        likely = (self.excess > 0)[self.size] | (self.size >= self.telling)
        at = np.flatnonzero(self.certain | (is_cut & likely))
        at = at[~inside[at % count]]
        value = first_equal(self.hash[at])
        is_end = at >= count
        as_start, as_end = (np.bincount(value[own], minlength=len(at)) for own in (~is_end, is_end))
        # A match counts only if it is the longest for both sequences.
        mutual, alone = (as_start * as_end)[value] > 0, (as_start * as_end)[value] == 1
        sequence, first = at % count, at[value] % count
        linked, tied = alone & is_end & (sequence != first), mutual & ~alone
        ties = [[sequence[tied], first[tied]]]
        before, after, overlap = sequence[linked], first[linked], self.size[at[linked]]
        series, start = _chains(count, before, after, self.length[before] - overlap)
        outer, inset = _chains(
            count, self.container[inside], np.flatnonzero(inside), self.inset[inside]
        )
        series, start = series[outer], start[outer] + inset
        # Where a series stands still or repeats itself, a window's neighbour is one of several.
        sequence, first = usual % count, first_equal(label)
        place = start[sequence] + np.where(usual >= count, self.length[sequence] - size, 0)
        apart = (series[sequence] != series[sequence[first]]) | (place != place[first])
        tied = np.isin(label, label[apart])
        ties.append([sequence[tied], sequence[first[tied]]])
        return series, start, components(count, *np.hstack(ties))

    def _is_certain(self, size: int, runs: np.ndarray) -> np.ndarray:
        """Matches of twice the telling length are far beyond chance."""
        return (runs > 2 * self.telling) & self.information.singles_out_a_pair(size, runs)

    def _find_containers(
        self, size: int, starts: Stretches, longer: np.ndarray, hashes: np.ndarray
    ) -> None:
        """Windows that grow, or that a series' end cuts short, lie wholly in another."""
        whole = np.flatnonzero(self.distinct & (self.length == size))
        whole = whole[self._is_certain(size, starts.runs[whole])]
        if len(whole) and len(longer):
            found = first_equal(np.concatenate([hashes, starts.hash[whole]]))[len(hashes) :]
            inside = found < len(hashes)
            at_end, outer = np.divmod(found[inside], len(longer))
            self.container[whole[inside]] = longer[outer]
            self.inset[whole[inside]] = at_end * (self.length[longer[outer]] - size)


def _bits_per_row(parts: Sequence[SequenceRows], distinct: np.ndarray) -> float:
    """Return the logarithm of the alphabet's size. Measurements have no alphabet."""
    length, rows, sampled = parts[0].x.shape[1], [], 0
    every = math.ceil(distinct.sum() * length / _SAMPLED_ROWS)
    borders = np.cumsum([len(part) for part in parts])[:-1]
    for part, own in zip(parts, np.split(distinct, borders), strict=True):
        chosen = np.flatnonzero(own)[::every]
        rows.append(part.hashes(chosen, np.arange(length)).ravel())
        sampled += len(chosen)
    kinds = len(np.unique(np.concatenate(rows)))
    many = max(sampled / 2, min(_MANY_ROWS, sampled * length / 2))
    is_measured = parts[0].x.ndim > 2 and kinds >= many and not isinstance(parts[0], Shapes)
    return math.inf if is_measured else math.log2(kinds)


def _chains(
    count: int, before: np.ndarray, after: np.ndarray, stride: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the first window of each one's series, and its place there. One link leads to each."""
    series = components(count, before, after)
    previous, start = np.arange(count), np.zeros(count, int)
    previous[after], start[after] = before, stride
    # A periodic series closes on itself. Open it at any window.
    closed = np.bincount(series[after], minlength=count) == np.bincount(series, minlength=count)
    opened = np.unique(series, return_index=True)[1]
    opened = opened[closed[series[opened]]]
    previous[opened], start[opened] = opened, 0
    while (previous != previous[previous]).any():
        start, previous = start + start[previous], previous[previous]
    return previous, start
