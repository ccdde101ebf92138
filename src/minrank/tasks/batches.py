"""The order of batches, as a pure function of the seed and the step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(kw_only=True)
class BatchOrder:
    """Yields the rows of each step from `start`: `steps` of them, or else one epoch.

    Step t gets the same rows however training got there, which makes a resumed run, a stacked run
    and a run on its own agree. Each epoch is a new shuffle and drops its incomplete batch.
    """

    size: int
    batch_size: int
    seed: int
    start: int = 0
    steps: int | None = None

    def __post_init__(self) -> None:
        self.batch_size = min(self.batch_size, self.size)

    def __len__(self) -> int:
        return self.size // self.batch_size if self.steps is None else self.steps

    def __iter__(self) -> Iterator[Tensor]:
        per_epoch = self.size // self.batch_size
        step, stop = self.start, self.start + len(self)
        if self.steps is None:
            self.start = stop
        while step < stop:
            epoch, offset = divmod(step, per_epoch)
            shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.size)
            batches = shuffled[: per_epoch * self.batch_size].reshape(per_epoch, -1)
            yield from torch.from_numpy(batches[offset : offset + stop - step])
            step += per_epoch - offset
