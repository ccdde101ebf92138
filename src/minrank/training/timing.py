"""Times several forward passes side by side."""

import time
from collections.abc import Callable, Sequence

import torch

_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 1.0, 3, 30


@torch.no_grad()
def least_seconds(passes: Sequence[Callable[[], object]]) -> list[float]:
    """They take turns, so that other work on the machine slows all alike."""
    times, end = [list[float]() for _ in passes], time.monotonic() + _SECONDS
    for round_ in range(_MOST_ROUNDS):
        for own, forward in zip(times, passes, strict=True):
            started = time.perf_counter()
            forward()
            own.append(time.perf_counter() - started)
        if round_ >= _FEWEST_ROUNDS and time.monotonic() > end:
            break
    return list(map(min, times))
