"""Imitate a random attention head whose rank is known."""

from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.limits import Count, NonNegative, Positive, Seed
from minrank.tasks.base import Criterion, Signature, Split, Task
from minrank.theory.attention import MIXERS

_SCORES_AT_ONCE = 2**24


class Teacher(Task):
    """Y = mixer(X K X^T) X V + noise, with Gaussian X and a kernel K of rank `true_rank`.

    >>> task = Teacher(true_rank=2, dim=6, seq_len=5)
    >>> task.splits[0]["y"].shape
    torch.Size([1000, 5, 6])
    >>> torch.linalg.matrix_rank(task.weights()[0]).item()
    2
    """

    def __init__(
        self,
        *,
        seq_len: Count = 8,
        mixer: Literal["softmax", "linear_qk"] = "softmax",
        true_rank: Count = 4,
        dim: Count = 16,
        noise: NonNegative = 0.1,
        spectrum: Literal["flat", "decay"] = "flat",
        kernel_norm: Positive = 1.5,
        causal: bool = False,
        train_size: Count = 1000,
        held_out_size: Count = 500,
        tolerance: Positive = 1e-3,
        seed: Seed = 0,
    ) -> None:
        super().__init__()
        if true_rank > dim:
            raise MinrankError(
                f"task.true_rank={true_rank} is larger than task.dim={dim}. "
                "Lower it, or raise task.dim."
            )
        self.seq_len, self.dim, self.mixer, self.causal = seq_len, dim, mixer, causal
        self.true_rank, self.spectrum, self.kernel_norm = true_rank, spectrum, kernel_norm
        self.train_size, self.held_out_size = train_size, held_out_size
        self.noise, self.tolerance, self.seed = noise, tolerance, seed

    @property
    def signature(self) -> Signature:
        return Signature(
            seq_len=self.seq_len, input_size=self.dim, output_size=self.dim, causal=self.causal
        )

    @property
    def size(self) -> int:
        return self.train_size

    @property
    def criterion(self) -> Criterion:
        return Criterion(metric="relative_excess_risk", target=self.tolerance)

    def memory(self) -> int:
        numbers = (self.train_size + self.held_out_size) * self.seq_len * self.dim
        return 4 * (5 * numbers + 3 * self.seq_len**2 + 10 * self.dim**2)

    def weights(self) -> tuple[Float[Tensor, "d d"], Float[Tensor, "d d"]]:
        """Return the teacher's K and V."""
        left, right, value = self._gaussian(0, 3, self.dim, self.dim)
        left, right = (torch.linalg.qr(m[:, : self.true_rank]).Q for m in (left, right))
        spectrum = torch.logspace(0, -1 if self.spectrum == "decay" else 0, self.true_rank)
        spectrum *= self.kernel_norm / spectrum.norm()
        return (left * spectrum) @ right.T, value / self.dim**0.5

    def generate(self) -> tuple[Split, Split]:
        train, held_out = self._draw(1, self.train_size), self._draw(3, self.held_out_size)
        del train["noise_free"]
        return train, held_out

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        excess = (prediction - batch["noise_free"]).square().mean()
        return {
            "excess_risk": excess.item(),
            "relative_excess_risk": (excess / batch["noise_free"].square().mean()).item(),
        }

    def _draw(self, stream: int, size: int) -> Split:
        kernel, value = self.weights()
        x = self._gaussian(stream, size, self.seq_len, self.dim)
        parts = x.split(max(1, _SCORES_AT_ONCE // self.seq_len**2))
        mix = MIXERS[self.mixer]
        clean = torch.cat([mix(p @ kernel @ p.mT, self.causal) @ p @ value for p in parts])
        noise = self.noise * self._gaussian(stream + 1, *clean.shape)
        return {"x": x, "y": clean + noise, "noise_free": clean}

    def _gaussian(self, stream: int, *shape: int) -> Tensor:
        # Not torch's generator: a student with the same seed would start at the teacher's weights.
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[stream]))
        return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))
