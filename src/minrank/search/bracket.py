"""The search that trains every size from scratch. Its next runs are a pure function of those it has."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from minrank.search.study import Trial

# The learning rates, against the usual one, with which a rank is retried.
_RATES = (1.0, 3.0, 1 / 3)
_LONGER = 2


def retries(rank: int, seeds: int) -> list[Trial]:
    """Return runs from scratch with new seeds, a longer budget, and each of the learning rates."""
    return [
        Trial(rank, seeds * (1 + index) + seed, rate, _LONGER)
        for index, rate in enumerate(_RATES)
        for seed in range(seeds)
    ]


@dataclass(frozen=True, kw_only=True)
class Bracket:
    """Narrows to a rank that solves the task, beside one that failed its retries.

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
        rescued = {trial.rank for trial, success in solved.items() if success and trial.length > 1}
        if rescued:
            doubted = self._under_rescued(solved, len(rescued))
        elif self.guessed and self.solving(solved) and not self.failing(solved):
            # The guess is probably right, so the rank under it goes straight to its retries.
            doubted = self._under_rescued(solved, 1)
        elif quick := self._quick(solved):
            return [
                Trial(rank, seed) for rank in dict.fromkeys(quick) for seed in range(self.seeds)
            ]
        else:
            doubted = self.failing(solved)
        wanted = [] if doubted is None else retries(doubted, self.seeds)
        return [trial for trial in wanted if trial not in solved]

    def solving(self, solved: Mapping[Trial, bool]) -> int | None:
        return min((trial.rank for trial, success in solved.items() if success), default=None)

    def failing(self, solved: Mapping[Trial, bool]) -> int | None:
        """Return the largest rank tried under the solving one."""
        top = self.solving(solved)
        return max((t.rank for t in solved if top is None or t.rank < top), default=None)

    def at_least(self, rank: int) -> int:
        return self.ranks[min(bisect_left(self.ranks, rank), len(self.ranks) - 1)]

    def _quick(self, solved: Mapping[Trial, bool]) -> Sequence[int]:
        """Double until a rank solves the task, then bisect."""
        if not solved:
            return self.start
        low, high = self.failing(solved) or 0, self.solving(solved)
        if high is None:
            # A guess that just missed is probably close.
            near = [low + 1] if self.guessed and low in self.start else []
            return [self.at_least(rank) for rank in (*near, 2 * low) if low < self.ranks[-1]]
        gap = [rank for rank in self.ranks if low < rank < high]
        return gap[len(gap) // 2 :][:1]

    def _under_rescued(self, solved: Mapping[Trial, bool], rescues: int) -> int | None:
        """Quick failures have misled, so only retries count: in growing strides, then bisecting."""
        high = self.solving(solved)
        assert high is not None
        low = max((t.rank for t in solved if t.rank < high and t.length > 1), default=0)
        gap = [rank for rank in self.ranks if low < rank < high]
        if not gap:
            return None
        return gap[len(gap) // 2] if low else gap[-min(2 ** (rescues - 1), len(gap))]
