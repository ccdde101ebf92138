"""Mix positions with one fixed matrix of known rank."""

from typing import Any, Literal

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.limits import Count
from minrank.signature import EQUIVARIANT, FIXED_MIXER, Bound, Traits
from minrank.tasks.planted import HELD_OUT, Planted, Spectrum
from minrank.theory.spectra import equivariant_floor, tail_floor

_LARGEST_SINGULAR_VALUE = 2.0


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
