"""Three ways to read a rank from singular values, largest first."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def factored_singular_values(
    left: Float[Tensor, "... m r"], right: Float[Tensor, "... n r"]
) -> Float[Tensor, "... k"]:
    """Return the singular values of left @ right.T without forming it."""
    return torch.linalg.svdvals(torch.linalg.qr(left).R @ torch.linalg.qr(right).R.mT)


def numerical_rank(
    singular_values: Float[Tensor, "... k"], share: float = 0.01
) -> Int[Tensor, "..."]:
    """Return how many values exceed a share of the largest.

    >>> numerical_rank(torch.tensor([1.0, 0.1, 0.001])).item()
    2
    """
    return (singular_values > share * singular_values[..., :1]).sum(-1)


def energy_rank(singular_values: Float[Tensor, "... k"]) -> Float[Tensor, "..."]:
    """Return the number of equal directions that would spread the energy this evenly.

    >>> energy_rank(torch.tensor([2.0, 2.0, 0.0])).item()
    2.0
    """
    energy = (singular_values / singular_values[..., :1]).square()
    return (energy.sum(-1).square() / energy.square().sum(-1)).nan_to_num(0.0)


def rank_99(singular_values: Float[Tensor, "... k"]) -> Int[Tensor, "..."]:
    """Return how many directions hold 99% of the energy.

    >>> rank_99(torch.tensor([1.0, 0.5, 0.05])).item()
    2
    """
    energy = singular_values.square()
    before = energy.cumsum(-1) - energy
    return (before < 0.99 * energy.sum(-1, keepdim=True)).sum(-1)


RANK_MEASURES = {"numerical_rank": numerical_rank, "energy_rank": energy_rank, "rank_99": rank_99}
