"""Finds the smallest cut that stays within a loss budget."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from minrank.audit.files import CutMethod
from minrank.pretrained.losses import Loss

_METHODS: tuple[CutMethod, ...] = ("allotted", "whitened")


def choose_cut(score: Callable[[CutMethod, int], Loss], size: int, budget: float) -> dict[str, Any]:
    """Bisect on the mean rank, allotted and uniform. The smaller rank wins, then the lower loss."""
    trials: dict[tuple[CutMethod, int], Loss] = {}

    def fits(method: CutMethod, rank: int) -> bool:
        if rank == size:
            return True
        if (method, rank) not in trials:
            trials[method, rank] = score(method, rank)
        return trials[method, rank].safely_within(budget)

    def smallest(method: CutMethod, fitting: int) -> int:
        return 1 + bisect_left(range(1, fitting), True, key=lambda rank: fits(method, rank))

    rank = smallest("allotted", size)
    if rank > 1 and fits("whitened", rank - 1):
        rank = smallest("whitened", rank - 1)
    method: CutMethod = "whitened"
    if rank < size:
        method = min((m for m in _METHODS if fits(m, rank)), key=lambda m: trials[m, rank].loss)
    return {
        "method": method,
        "rank": rank,
        "trials": [{"method": m, "rank": r, **asdict(loss)} for (m, r), loss in trials.items()],
    }
