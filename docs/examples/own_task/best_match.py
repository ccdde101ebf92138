"""A task of your own: minrank find --config-dir docs/examples/own_task task=best_match"""

import torch
from torch import Tensor

import minrank


class BestMatch(minrank.Task):
    """Average the tokens, weighted by how well their first `features` columns match the query's."""

    def __init__(self, *, seq_len: int = 6, features: int = 3, seed: int = 0) -> None:
        super().__init__()
        self.seq_len, self.features, self.seed = seq_len, features, seed

    def generate(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        generator = torch.Generator().manual_seed(1000 + self.seed)
        x = torch.randn(1200, self.seq_len, 8, generator=generator)
        looks = x[..., : self.features]
        y = (0.7 * looks @ looks.mT).softmax(-1) @ x
        return {"x": x[:1000], "y": y[:1000]}, {"x": x[1000:], "y": y[1000:]}

    @property
    def criterion(self) -> minrank.Criterion:
        return minrank.Criterion(metric="loss", target=1e-3)
