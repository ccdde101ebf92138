"""What singular values tell: a matrix's rank, the floor under a lower one, and the best truncation."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

_ROUNDING = 1e-10

# Keeps a head invertible when it does not use all its directions, so that full rank stays exact.
_RIDGE = 1e-7

Square = Float[Tensor, "... d d"]


def factored_singular_values(
    left: Float[Tensor, "... m r"], right: Float[Tensor, "... n r"]
) -> Float[Tensor, "... k"]:
    """Return the singular values of left @ right.T without forming it."""
    return torch.linalg.svdvals(torch.linalg.qr(left).R @ torch.linalg.qr(right).R.mT)


def numerical_rank(
    singular_values: Float[Tensor, "... k"], fraction: float = 0.01
) -> Int[Tensor, "..."]:
    """Return how many values exceed a fraction of the largest.

    >>> numerical_rank(torch.tensor([1.0, 0.1, 0.001])).item()
    2
    """
    return (singular_values > fraction * singular_values[..., :1]).sum(-1)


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


def tail_floor(operator: Float[Tensor, "n n"], rank: int) -> float:
    """Return the fraction of A's energy that no fixed mixer of this rank can reach.

    It is a floor on the relative excess risk of Y = A X V, for X with independent entries.

    >>> round(tail_floor(torch.diag(torch.tensor([3.0, 1.0])), rank=1), 6)
    0.1
    """
    energy = torch.linalg.svdvals(operator.double()).square()
    fraction = (energy[rank:].sum() / energy.sum()).item()
    return fraction if fraction > _ROUNDING else 0.0


def equivariant_floor(operator: Float[Tensor, "n n"]) -> float:
    """Return the fraction of A's energy that a model blind to the order of tokens cannot reach.

    The best such model applies A averaged over all permutations: one value on the diagonal, and one
    off it.
    """
    diagonal = torch.eye(len(operator), dtype=torch.bool)
    average = torch.where(diagonal, operator[diagonal].mean(), operator[~diagonal].mean())
    return ((operator - average).square().sum() / operator.square().sum()).item()


def whitened_svd(queries: Square, keys: Square) -> tuple[Square, Square, Float[Tensor, "... d"]]:
    """Return A, B and the singular values of Sq^1/2 Sk^1/2, from those two second moments.

    With the first r columns of A and B, (q A) . (k B) has the least mean squared error from q . k.
    """
    (q_root, q_inverse), (k_root, k_inverse) = roots(queries), roots(keys)
    left, values, right = torch.linalg.svd(q_root @ k_root)
    scale = values.sqrt()[..., None, :]
    return q_inverse @ left * scale, k_inverse @ right.mT * scale, values


def allot(gains: Float[Tensor, "*items d"], total: int) -> Int[Tensor, "*items"]:
    """Give each item one direction, and the rest of `total` to the largest gains anywhere.

    Each item then has the rank that minimises cost + price * rank, at the price that spends `total`.
    """
    spare = gains[..., 1:]
    order = spare.flatten().argsort(descending=True, stable=True)
    kept = torch.zeros(spare.numel(), dtype=torch.long)
    kept[order[: total - gains[..., 0].numel()]] = 1
    return 1 + kept.view(spare.shape).sum(-1)


def roots(covariance: Square, ridge: float = _RIDGE) -> tuple[Square, Square]:
    """Return the square root and its inverse, in float64."""
    values, axes = torch.linalg.eigh(covariance.double())
    size = values.mean(-1, keepdim=True)
    root = (values.clamp(min=0) + ridge * torch.where(size > 0, size, ridge)).sqrt()[..., None, :]
    return (axes * root) @ axes.mT, (axes / root) @ axes.mT
