"""Fresh data at every step: minrank train --config-dir docs/examples/recipes task=fresh"""

from collections.abc import Iterator

import torch
from torch import Tensor

import minrank


def draw(count: int, generator: torch.Generator | None = None) -> dict[str, Tensor]:
    x = torch.randn(count, 6, 8, generator=generator)
    looks = x[..., :3]
    return {"x": x, "y": (0.7 * looks @ looks.mT).softmax(-1) @ x}


class Fresh(minrank.Task):
    def generate(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The training set gives only the shapes."""
        generator = torch.Generator().manual_seed(0)
        return draw(32, generator), draw(200, generator)

    def train_dataloader(self) -> Iterator[dict[str, Tensor]]:
        # minrank seeds torch before each batch, so a resumed run meets the same data.
        while True:
            yield draw(self.batch_size)

    @property
    def criterion(self) -> minrank.Criterion:
        return minrank.Criterion(target=1e-3)
