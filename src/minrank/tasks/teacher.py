"""Imitate a random attention head whose rank is known."""

from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.limits import Positive
from minrank.tasks.planted import Planted
from minrank.theory.attention import MIXERS

_SCORES_AT_ONCE = 2**24


class Teacher(Planted):
    """Y = mixer(X K X^T) X V + noise, with Gaussian X and a kernel K of rank `true_rank`.

    >>> task = Teacher(true_rank=2, dim=6, seq_len=5)
    >>> task.splits[0]["y"].shape
    torch.Size([1000, 5, 6])
    >>> torch.linalg.matrix_rank(task.kernel()).item()
    2
    """

    def __init__(
        self,
        *,
        mixer: Literal["softmax", "linear_qk"] = "softmax",
        kernel_norm: Positive = 1.5,
        causal: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if self.true_rank > self.dim:
            raise MinrankError(
                f"task.true_rank={self.true_rank} is larger than task.dim={self.dim}. "
                "Lower it, or raise task.dim."
            )
        self.mixer, self.kernel_norm, self.causal = mixer, kernel_norm, causal

    def kernel(self) -> Float[Tensor, "d d"]:
        (left, right), spectrum = self.bases(self.dim), self.singular_values()
        return (left * (self.kernel_norm * spectrum / spectrum.norm())) @ right.T

    def mix(self, x: Tensor) -> Tensor:
        kernel, parts = self.kernel(), x.split(max(1, _SCORES_AT_ONCE // self.seq_len**2))
        return torch.cat([MIXERS[self.mixer](p @ kernel @ p.mT, self.causal) @ p for p in parts])
