"""Keeps dependent sequences on one side of each split, and says which count as one.

`Groups` serves a file's data, and `OwnSplit` what a user's own task generates.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import torch
from torch import Tensor

from minrank.data.arrays import chunks
from minrank.data.windows import Placement, SequenceRows, components, find_windows, first_equal
from minrank.errors import MinrankError, counted
from minrank.signature import Split

# A series is split by time if it has over this fraction of a set, and is this many windows long.
_DOMINANT, _LONG = 0.1, 5
# Blocks of time, in windows' lengths: as long as the first, or as the second where that gives few.
_BLOCK, _SHORTEST_BLOCK = 4, 2
_FEW_BLOCKS, _MOST_BLOCKS = 12, 30
# The most that may be set aside of a given split: of its earlier set, and of its later one.
_MOST_OF_EARLIER, _MOST_OF_LATER = 0.25, 0.5
_PAIRS_TRIED, _MOST_COLUMNS = 8, 1000
# From this many groups, two are held out at least, since one gives no interval.
_ENOUGH_FOR_TWO = 5


@dataclass(frozen=True)
class Groups:
    """How the sequences of one set depend on each other, and on those of other sets."""

    group: np.ndarray
    """Equal for sequences that overlap, are copies or have one name, directly or through others."""
    name: np.ndarray
    """The group that the user gave, as a number, or -1."""
    start: np.ndarray
    stop: np.ndarray
    """Where it lies, targets included, with all series laid end to end."""
    reach: np.ndarray
    """The steps that its inputs span, or its targets if those are more."""
    tie: np.ndarray
    linked: np.ndarray
    """Whether its group is named, or is more than the copies of one input."""
    timed: np.ndarray
    """Whether its group is a long series, which is split by time."""

    def __getitem__(self, chosen: np.ndarray) -> "Groups":
        return Groups(*(getattr(self, field.name)[chosen] for field in fields(self)))

    @property
    def count(self) -> int:
        return len(np.unique(self.group))

    @property
    def independent(self) -> bool:
        return self.count == len(self.group)

    def with_copies(self, fingerprints: np.ndarray) -> "Groups":
        """Also join the copies of an input that recurs by chance, where it is in no other group."""
        free, group = ~self.linked, self.group.copy()
        group[free] = group[free][first_equal(fingerprints[free])]
        return replace(self, group=group)

    def divide(
        self, fraction: float, seed: int, most: float = math.inf
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return which sequences remain and which are held out. Some between the two are neither.

        A random fraction of the groups is held out, and the end of each long series.
        """
        held, size = np.zeros(len(self.group), bool), len(self.group)
        # Copies count once, since they lie at one place.
        places = np.unique(self.start, return_index=True)[1]
        sizes = np.bincount(self.group[places], minlength=self.group.max() + 1)[self.group]
        # A group that is most of the data would leave too little to train on.
        drawn = ~self.timed & ~(self.linked & (2 * sizes > len(places)))
        if drawn.any():
            _, first, own = np.unique(self.group[drawn], return_index=True, return_inverse=True)
            weight = np.where(self.linked, sizes, 1)[drawn][first].mean()
            fewest = 2 if self.linked.any() and len(first) >= _ENOUGH_FOR_TWO else 1
            count = max(round(min(fraction * len(first), most / weight)), fewest)
            order = np.random.default_rng(seed).permutation(len(first))
            held[drawn] = order[first.argsort().argsort()[own]] < min(count, len(first) - 1)
        for series in self._timed_series():
            starts = np.sort(self.start[series])
            count = max(1, round(min(fraction, most / size) * len(starts)))
            held[series] = self.start[series] >= starts[-count]
        return ~held & ~self.shares_with(self[held]), held

    def shares_with(self, other: "Groups") -> np.ndarray:
        """Return which sequences have a row or a name in common with any of the others."""
        tied = np.isin(self.tie, other.tie)
        starts = np.sort(np.concatenate([other.start, self.start[tied]]))
        stops = np.sort(np.concatenate([other.stop, self.stop[tied]]))
        overlaps = starts.searchsorted(self.stop) > stops.searchsorted(self.start, "right")
        return np.asarray(overlaps | tied | np.isin(self.name, other.name[other.name >= 0]))

    def labels(self) -> np.ndarray:
        """Number from 0 what intervals count: groups, and in a long series its blocks of time."""
        block = np.zeros(len(self.group), np.int64)
        for series in self._timed_series():
            time = self.start[series] - self.start[series].min()
            span, window = time.max() + 1, self.reach[series].max()
            few = min(span // (_SHORTEST_BLOCK * window), _FEW_BLOCKS)
            count = max(min(span // (_BLOCK * window), _MOST_BLOCKS), few, 1)
            block[series] = time * count // span
        firsts = first_equal(self.group * _MOST_BLOCKS + block)
        return np.unique(firsts, return_inverse=True)[1].astype(np.int64)

    def _timed_series(self) -> list[np.ndarray]:
        return [self.group == group for group in np.unique(self.group[self.timed])]


def find_groups(
    inputs: Sequence[SequenceRows],
    targets: Sequence[np.ndarray],
    names: Sequence[np.ndarray | None],
) -> list[Groups]:
    """Return the groups of each set, given its inputs, its targets and the user's own groups."""
    windows, sizes = find_windows(inputs), [len(part) for part in inputs]
    name = np.full(sum(sizes), -1)
    if given := [own for own in names if own is not None]:
        named = np.repeat([own is not None for own in names], sizes)
        name[named] = np.unique(np.concatenate(given), return_inverse=True)[1]
    everyone = np.arange(len(name))
    same_name = np.where(name < 0, everyone, first_equal(name))
    others = [first_equal(windows.series), first_equal(windows.tie), same_name]
    group = components(len(name), np.tile(everyone, 3), np.concatenate(others))
    horizon = _horizon(windows, targets[0])
    length, reach = windows.length + horizon, np.maximum(windows.length, horizon)
    start = _laid_out(windows.series, windows.start, length, group)
    first = first_equal(group)
    linked = (name >= 0) | (start != start[first]) | (length != length[first])
    linked = np.isin(group, group[linked])
    timed = np.zeros_like(linked)
    whole = Groups(group, name, start, start + length, reach, windows.tie, linked, timed)
    parts = [whole[own] for own in np.split(everyone, np.cumsum(sizes)[:-1])]
    long = [_long_series(part, y) for part, y in zip(parts, targets, strict=True)]
    return [
        replace(part, timed=np.isin(part.group, long[0] + own))
        for part, own in zip(parts, long, strict=True)
    ]


def without_leaks(
    parts: Sequence[Groups], titles: Sequence[str], source: str, fix: str
) -> tuple[list[np.ndarray], list[str]]:
    """Return which sequences of a given split to keep, and sentences on those that are set aside.

    Of two sets that share something, the one that loses the smaller fraction gives way.
    """
    kept, notes = [np.ones(len(part.group), bool) for part in parts], []
    for later in range(1, len(parts)):
        for earlier in range(later):
            leaks = {
                one: kept[one] & parts[one].shares_with(parts[other][kept[other]])
                for one, other in ((earlier, later), (later, earlier))
            }
            if not leaks[later].any():
                continue
            limits = {later: _MOST_OF_LATER, earlier: _MOST_OF_EARLIER}
            lost = {one: (leaks[one] | ~kept[one]).mean() for one in limits}
            what = "a group or rows" if (parts[later].name >= 0).any() else "rows"
            if not (able := [one for one in limits if lost[one] <= limits[one]]):
                raise MinrankError(
                    f"In {source}, {leaks[later].sum():,} of the {len(kept[later]):,} "
                    f"{titles[later]} sequences share {what} with {titles[earlier]} sequences, so "
                    f"a model could pass by memory. {fix}"
                )
            one = min(able, key=lost.__getitem__)
            kept[one] &= ~leaks[one]
            notes.append(
                f"Set aside {counted(int(leaks[one].sum()), titles[one] + ' sequence')} for "
                f"sharing {what} with the {titles[earlier + later - one]} set."
            )
    return kept, notes


def require_groups(source: str, parts: Sequence[Groups]) -> None:
    """Refuse a division that left a side empty, since its sequences belong together."""
    if not all(len(part.group) for part in parts) and any(part.linked.any() for part in parts):
        raise MinrankError(
            f"The sequences of {source} overlap or share groups, and too few are independent of "
            "each other for a training, a validation and a test set. Give more groups or "
            "recordings, or a series that is many windows long."
        )


def describe_groups(parts: Sequence[Groups]) -> list[str]:
    """Return sentences on the sequences that belong together, if any do beyond copies."""
    group, name, linked, timed = (
        np.concatenate([getattr(part, key) for part in parts])
        for key in ("group", "name", "linked", "timed")
    )
    notes = []
    if (whole := linked & ~timed).any():
        how = "share a group or rows" if (name >= 0).any() else "overlap"
        notes.append(
            f"Sequences that {how} stay on one side of each split and count as one: "
            f"{whole.sum():,} form {counted(len(np.unique(group[whole])), 'group')}."
        )
    if timed.any():
        notes.append(
            f"{timed.sum():,} sequences are overlapping windows of {len(np.unique(group[timed]))} "
            "long series. minrank's own splits go by time and drop the windows on a border, and "
            "intervals count blocks of time."
        )
    return notes


def _laid_out(
    series: np.ndarray, start: np.ndarray, length: np.ndarray, group: np.ndarray
) -> np.ndarray:
    """Return each start on one line, where the series of a group follow each other."""
    first = np.unique(series, return_index=True)[1]
    spans, order = np.zeros(len(first), int), np.lexsort((first, group[first]))
    own = np.searchsorted(series[first], series)
    np.maximum.at(spans, own, start + length)
    offsets = np.empty_like(spans)
    offsets[order] = spans[order].cumsum() - spans[order]
    return np.asarray(offsets[own] + start)


def _horizon(windows: Placement, y: np.ndarray) -> int:
    """Return how many steps past a window its targets may lie, as they do in a forecast."""
    pairs, longest = np.transpose(windows.neighbours(len(y))), int(windows.length.max())
    if y.ndim == 1 or not len(pairs):
        return 1
    pairs = pairs[:: max(1, len(pairs) // _PAIRS_TRIED)]
    # Targets that are windows too show their span, also with several columns laid side by side.
    for columns in range(1, min(_MOST_COLUMNS, y.shape[1] // int(pairs[:, 2].max() + 1)) + 1):
        if all(
            np.array_equal(y[one, columns * stride :], y[other, : -columns * stride])
            for one, other, stride in pairs
        ):
            return int(y.shape[1] // columns)
    return min(y.shape[1], longest) if y.ndim == 2 else 1


def _long_series(part: Groups, y: np.ndarray) -> list[int]:
    """Return the groups to split by time: those that are too large a fraction to hold out whole."""
    found = []
    for group in np.flatnonzero(np.bincount(part.group) > _DOMINANT * len(part.group)):
        rows = np.flatnonzero(part.group == group)
        own = part[rows]
        is_long = own.stop.max() - own.start.min() >= _LONG * own.reach.max()
        # With one label for a whole recording, its start would give away the answer at its end.
        varies = ((y[some] != y[rows[0]]).any() for some in chunks(rows, y[0].size))
        if is_long and (own.name < 0).all() and any(varies):
            found.append(int(group))
    return found


@dataclass(frozen=True)
class OwnSplit:
    train: Split
    held_out: Split
    groups: Groups | None = None
    """Of the training set, unless its sequences are independent."""
    notes: tuple[str, ...] = ()

    def divide(self, fraction: float, source: str) -> tuple[Split, Split]:
        """Return the training set less a fraction, and that fraction."""
        assert self.groups is not None
        rest, held = self.groups.divide(fraction, seed=0)
        require_groups(source, [self.groups[rest], self.groups[held]])
        return _only(self.train, rest), with_groups(_only(self.train, held), self.groups[held])


def checked_split(train: Split, held_out: Split, source: str) -> OwnSplit:
    """Set aside what the two sets share, and say which test sequences count as one."""
    parts = (train, held_out)
    # Equal sets are all the inputs there are, and so no sample.
    if not all(map(_has_sequences, parts)) or torch.equal(train["x"], held_out["x"]):
        return OwnSplit(train, held_out)
    found = find_groups(
        [SequenceRows(_array(part["x"])) for part in parts],
        [_array(part["y"]) for part in parts],
        [_names(part, source) for part in parts],
    )
    kept, notes = without_leaks(
        found,
        ["training", "test"],
        source,
        "Make generate() hold out whole recordings or groups, or the end of a series. If the "
        "sequences are independent draws, set may_overlap = False in the class.",
    )
    train, held_out = map(_only, parts, kept)
    groups = found[0][kept[0]]
    return OwnSplit(
        train,
        with_groups(held_out, found[1][kept[1]]),
        None if groups.independent else groups,
        (*describe_groups(found), *notes),
    )


def with_groups(split: Split, groups: Groups) -> Split:
    """Tell intervals which sequences count as one, unless all are independent."""
    return split if groups.independent else split | {"group": torch.from_numpy(groups.labels())}


def _has_sequences(part: Split) -> bool:
    x, y = part["x"], part["y"]
    return x.ndim > 1 and x.numel() > 0 and y.shape[:1] == x.shape[:1] and not x.is_complex()


def _names(part: Split, source: str) -> np.ndarray | None:
    if "group" in part and part["group"].shape != part["x"].shape[:1]:
        raise MinrankError(
            f'"group" in {source} has shape {tuple(part["group"].shape)}, and there are '
            f"{len(part['x'])} sequences. Give one number for each."
        )
    return _array(part["group"]) if "group" in part else None


def _only(part: Split, chosen: np.ndarray) -> Split:
    rows = torch.from_numpy(np.flatnonzero(chosen))
    return part if chosen.all() else {name: array[rows] for name, array in part.items()}


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
