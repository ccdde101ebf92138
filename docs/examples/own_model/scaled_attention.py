"""A model of your own: minrank find --config-dir docs/examples/own_model model=scaled"""

from torch import Tensor, nn

import minrank


class ScaledAttention(minrank.Model):
    """One head of softmax attention with the usual 1/sqrt(rank)."""

    def __init__(
        self, *, signature: minrank.Signature, rank: int, temperature: float = 1.0
    ) -> None:
        super().__init__(signature=signature, rank=rank)
        self.scale = 1 / (temperature * rank**0.5)
        self.query = nn.Linear(signature.input_size, rank)
        self.key = nn.Linear(signature.input_size, rank, bias=False)
        self.value = nn.Linear(signature.input_size, signature.output_size)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.scale * self.query(x) @ self.key(x).mT
        return scores.softmax(-1) @ self.value(x)

    @property
    def full_rank(self) -> int:
        return self.signature.input_size
