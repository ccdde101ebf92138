"""Tasks with a planted operator of known rank: an attention head, or one fixed matrix."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor

from minrank.errors import MinrankError
from minrank.limits import Count, NonNegative, Positive, Seed
from minrank.signature import EQUIVARIANT, FIXED_MIXER, Bound, Signature, Split, Traits
from minrank.tasks.base import Criterion, Task
from minrank.theory.attention import MIXERS
from minrank.theory.spectra import equivariant_floor, tail_floor

Spectrum = Literal["flat", "decay", "linear"]

_TRAIN, HELD_OUT, _FRESH = 1, 3, 7
_SCORES_AT_ONCE = 2**24
# The random streams of further heads start here, past those of the data.
_HEAD_STREAMS = 100
_LARGEST_SINGULAR_VALUE = 2.0


class Planted(Task):
    """Y = mix(X) V + noise, with Gaussian X. Subclasses write `mix`."""

    causal = False

    def __init__(
        self,
        *,
        seq_len: Count = 8,
        true_rank: Count = 4,
        dim: Count = 16,
        noise: NonNegative = 0.1,
        spectrum: Spectrum = "flat",
        values: Literal["gaussian", "identity"] = "gaussian",
        train_size: Count = 1000,
        held_out_size: Count = 500,
        tolerance: Positive = 1e-3,
        seed: Seed = 0,
    ) -> None:
        super().__init__()
        self.seq_len, self.dim, self.true_rank = seq_len, dim, true_rank
        self.spectrum, self.values, self.noise = spectrum, values, noise
        self.train_size, self.held_out_size = train_size, held_out_size
        self.tolerance, self.seed = tolerance, seed

    def mix(self, x: Float[Tensor, "s n d"]) -> Float[Tensor, "s n d"]:
        raise NotImplementedError

    def targets(self, x: Float[Tensor, "s n d"]) -> Float[Tensor, "s n d"]:
        """Return Y without its noise."""
        return self.mix(x) @ self.value()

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

    def singular_values(self, rank: int | None = None) -> Float[Tensor, "r"]:
        """Return the shape of the spectrum, from 1 down."""
        rank = rank or self.true_rank
        if self.spectrum == "linear":
            return torch.arange(rank, 0, -1) / rank
        return torch.logspace(0, -1 if self.spectrum == "decay" else 0, rank)

    def value(self) -> Float[Tensor, "d d"]:
        if self.values == "identity":
            return torch.eye(self.dim)
        return self.gaussian(5, self.dim, self.dim) / self.dim**0.5

    def bases(self, size: int, stream: int = 0) -> list[Float[Tensor, "size r"]]:
        """Return two random sets of orthonormal directions."""
        return [
            torch.linalg.qr(m[:, : self.true_rank]).Q for m in self.gaussian(stream, 2, size, size)
        ]

    def inputs(self, stream: int, size: int) -> Float[Tensor, "s n d"]:
        return self.gaussian(stream, size, self.seq_len, self.dim)

    def generate(self) -> tuple[Split, Split]:
        train, held_out = (
            self._draw(_TRAIN, self.train_size),
            self._draw(HELD_OUT, self.held_out_size),
        )
        del train["noise_free"]
        return train, held_out

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        train, validation, test = super().train_validation_test(fraction)
        return train, validation | {"noise_free": self.targets(validation["x"])}, test

    def fresh_draw(self, size: int) -> Split:
        return self._draw(_FRESH, size)

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        excess = (prediction - batch["noise_free"]).square().mean((1, 2))
        power = batch["noise_free"].square().mean((1, 2))
        relative = excess.mean() / power.mean()
        spread = (excess - relative * power).std(correction=0) / power.mean()
        return {
            "excess_risk": excess.mean().item(),
            "relative_excess_risk": relative.item(),
            "standard_error": spread.item() / len(power) ** 0.5,
        }

    def sequence_scores(
        self, prediction: Tensor, batch: Split, metric: str
    ) -> tuple[Tensor, Tensor] | None:
        if metric != "relative_excess_risk":
            return super().sequence_scores(prediction, batch, metric)
        power = batch["noise_free"].square().mean((1, 2))
        return (prediction - batch["noise_free"]).square().mean((1, 2)) / power, power

    def gaussian(self, stream: int, *shape: int) -> Tensor:
        # Not torch's generator: a student with the same seed would start at the planted weights.
        rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=[stream]))
        return torch.from_numpy(rng.standard_normal(shape, dtype=np.float32))

    def _draw(self, stream: int, size: int) -> Split:
        x = self.inputs(stream, size)
        clean = self.targets(x)
        noise = self.noise * self.gaussian(stream + 1, *clean.shape)
        return {"x": x, "y": clean + noise, "noise_free": clean}


class Teacher(Planted):
    """Y = mixer(X K X^T) X V + noise, with Gaussian X and a kernel K of rank `true_rank`.

    With `heads`, Y is the sum of that many such terms. A list as `true_rank` gives one head of each
    rank. With `value_size`, each V has that rank.

    >>> task = Teacher(true_rank=2, dim=6, seq_len=5)
    >>> task.splits[0]["y"].shape
    torch.Size([1000, 5, 6])
    >>> torch.linalg.matrix_rank(task.kernel()).item()
    2
    >>> Teacher(true_rank=[2, 5]).head_ranks
    [2, 5]
    """

    def __init__(
        self,
        *,
        mixer: Literal["softmax", "linear_qk"] = "softmax",
        true_rank: Count | Annotated[list[Count], Field(min_length=1)] = 4,
        kernel_norm: Positive = 1.5,
        causal: bool = False,
        heads: Count | None = None,
        value_size: Count | None = None,
        **options: Any,
    ) -> None:
        listed = np.atleast_1d(true_rank).tolist()
        if len(listed) > 1 and heads not in (None, len(listed)):
            raise MinrankError(
                f"task.true_rank lists {len(listed)} heads, and task.heads={heads}. Remove task.heads."
            )
        super().__init__(true_rank=max(listed), **options)
        for key, size in (("true_rank", self.true_rank), ("value_size", value_size)):
            if (size or 0) > self.dim:
                raise MinrankError(
                    f"task.{key}={size} is larger than task.dim={self.dim}. "
                    "Lower it, or raise task.dim."
                )
        self.mixer, self.kernel_norm, self.causal = mixer, kernel_norm, causal
        self.heads, self.value_size, self._ranks = heads or len(listed), value_size, listed

    @property
    def head_ranks(self) -> list[int]:
        return [self._rank(head) for head in range(self.heads)]

    def _rank(self, head: int) -> int:
        return self._ranks[head] if len(self._ranks) > 1 else self.true_rank

    def kernel(self, head: int = 0) -> Float[Tensor, "d d"]:
        rank = self._rank(head)
        left, right = (basis[:, :rank] for basis in self.bases(self.dim, _HEAD_STREAMS * head))
        spectrum = self.singular_values(rank)
        return (left * (self.kernel_norm * spectrum / spectrum.norm())) @ right.T

    def value(self, head: int = 0) -> Float[Tensor, "d d"]:
        value = super().value()
        if head and self.values == "gaussian":
            value = self.gaussian(_HEAD_STREAMS * head + 1, self.dim, self.dim) / self.dim**0.5
        if self.value_size is None:
            return value
        left, spectrum, right = torch.linalg.svd(value)
        return (left * spectrum)[:, : self.value_size] @ right[: self.value_size]

    def mix(self, x: Tensor, head: int = 0) -> Tensor:
        kernel, parts = self.kernel(head), x.split(max(1, _SCORES_AT_ONCE // self.seq_len**2))
        return torch.cat([MIXERS[self.mixer](p @ kernel @ p.mT, self.causal) @ p for p in parts])

    def targets(self, x: Tensor) -> Tensor:
        y = super().targets(x)
        for head in range(1, self.heads):
            y = y + self.mix(x, head) @ self.value(head)
        return y


class FixedOperator(Planted):
    """Y = A X V + noise, with Gaussian X and a seq_len x seq_len matrix A of rank `true_rank`.

    >>> task = FixedOperator()
    >>> [round(value, 3) for value in torch.linalg.svdvals(task.matrix())[:5].tolist()]
    [2.0, 1.5, 1.0, 0.5, 0.0]
    """

    def __init__(
        self,
        *,
        operator: Literal["psd", "generic"] = "psd",
        spectrum: Spectrum = "linear",
        held_out_size: Count = 1000,
        **options: Any,
    ) -> None:
        super().__init__(spectrum=spectrum, held_out_size=held_out_size, **options)
        if self.true_rank > self.seq_len:
            raise MinrankError(
                f"task.true_rank={self.true_rank} is larger than seq_len={self.seq_len}. "
                "Lower it, or raise seq_len."
            )
        self.operator = operator
        self.matched = held_out_size > self.seq_len * self.dim

    def matrix(self) -> Float[Tensor, "n n"]:
        left, right = self.bases(self.seq_len)
        scaled = left * (_LARGEST_SINGULAR_VALUE * self.singular_values())
        return scaled @ (left if self.operator == "psd" else right).T

    def mix(self, x: Tensor) -> Tensor:
        return self.matrix() @ x

    def inputs(self, stream: int, size: int) -> Tensor:
        """Held-out inputs get exactly the second moments of the distribution, if there are enough.

        A linear model's held-out risk is then its true risk, with no sampling error.
        """
        x = super().inputs(stream, size)
        if stream != HELD_OUT or not self.matched:
            return x
        u, _, vh = torch.linalg.svd(x.flatten(1).double(), full_matrices=False)
        return (size**0.5 * u @ vh).float().view_as(x)

    def bound(self, traits: Traits) -> Bound | None:
        # No `lower_bound` is given: it would hand the planted rank to a search.
        if FIXED_MIXER in traits.classes:
            return Bound(
                name="tail floor", limit=tail_floor(self.matrix(), traits.rank), exact=self.matched
            )
        if EQUIVARIANT in traits.classes:
            return Bound(
                name="equivariant floor", limit=equivariant_floor(self.matrix()), exact=False
            )
        return None
