"""Floors on the relative excess risk of Y = A X V, for X with independent entries."""

import torch
from jaxtyping import Float
from torch import Tensor

_ROUNDING = 1e-10


def tail_floor(operator: Float[Tensor, "n n"], rank: int) -> float:
    """Return the share of A's energy that no fixed mixer of this rank can reach.

    >>> round(tail_floor(torch.diag(torch.tensor([3.0, 1.0])), rank=1), 6)
    0.1
    """
    energy = torch.linalg.svdvals(operator.double()).square()
    share = (energy[rank:].sum() / energy.sum()).item()
    return share if share > _ROUNDING else 0.0


def equivariant_floor(operator: Float[Tensor, "n n"]) -> float:
    """Return the share of A's energy that a model blind to the order of tokens cannot reach.

    The best such model applies A averaged over all permutations: one value on the diagonal, and one
    off it.
    """
    diagonal = torch.eye(len(operator), dtype=torch.bool)
    average = torch.where(diagonal, operator[diagonal].mean(), operator[~diagonal].mean())
    return ((operator - average).square().sum() / operator.square().sum()).item()
