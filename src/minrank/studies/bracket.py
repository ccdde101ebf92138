"""Which runs a search for the smallest rank needs next, as a pure function of those it has."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

# The learning rates, against the usual one, with which a rank gets its second chance.
_RATES = (1.0, 3.0, 1 / 3)
_LONGER = 2


@dataclass(frozen=True)
class Trial:
    rank: int
    seed: int
    rate: float = 1.0
    length: int = 1
    """The learning rate and the budget, as multiples of the usual."""


@dataclass(frozen=True, kw_only=True)
class Bracket:
    """Narrows to a rank that solves the task, beside one that failed its second chance.

    One success is enough, but a failure may be luck. So quick trials only steer, and the rank under
    the answer always gets new seeds, a longer budget and other learning rates.
    """

    ranks: Sequence[int]
    """The ranks that the model can take and that no proof excludes, in order."""
    start: Sequence[int]
    seeds: int
    guessed: bool = False
    """Whether `start` comes from a prediction."""

    def next(self, solved: Mapping[Trial, bool]) -> list[Trial]:
        """Return the trials to run, or none if the search is over."""
        probes = self._probes(solved) if solved else [Trial(rank, 0) for rank in self.start]
        if probes:
            distinct = dict.fromkeys(probes)
            return [replace(probe, seed=seed) for probe in distinct for seed in range(self.seeds)]
        doubted = self.failing(solved)
        return (
            [] if doubted is None else [t for t in self._second_chance(doubted) if t not in solved]
        )

    def solving(self, solved: Mapping[Trial, bool]) -> int | None:
        return min((trial.rank for trial, success in solved.items() if success), default=None)

    def failing(self, solved: Mapping[Trial, bool]) -> int | None:
        """Return the largest rank tried under the solving one."""
        top = self.solving(solved)
        return max((t.rank for t in solved if top is None or t.rank < top), default=None)

    def at_least(self, rank: int) -> int:
        return self.ranks[min(bisect_left(self.ranks, rank), len(self.ranks) - 1)]

    def _probes(self, solved: Mapping[Trial, bool]) -> list[Trial]:
        high = self.solving(solved)
        if high is None:
            low = max(trial.rank for trial in solved)
            # A guess that just missed is probably close.
            near = [low + 1] if self.guessed and low in self.start else []
            return [Trial(self.at_least(r), 0) for r in (*near, 2 * low) if low < self.ranks[-1]]
        # If only longer training solved it, the quick failures under it say little.
        winner = min((t for t in solved if solved[t] and t.rank == high), key=lambda t: t.length)
        low = max(
            (t.rank for t in solved if t.rank < high and t.length >= winner.length), default=0
        )
        gap = [rank for rank in self.ranks if low < rank < high]
        if not gap:
            return []
        # Such a winner is seldom far above the threshold, so the probe stays near it.
        index = 3 * len(gap) // 4 if winner.length > 1 else len(gap) // 2
        return [replace(winner, rank=gap[index], seed=0)]

    def _second_chance(self, rank: int) -> list[Trial]:
        return [
            Trial(rank, self.seeds * (1 + index) + seed, rate, _LONGER)
            for index, rate in enumerate(_RATES)
            for seed in range(self.seeds)
        ]
