"""The smallest rank that an estimated matrix could have, given its uncertainty."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor

from minrank.prediction.fits import inverse_root

LEVEL = 1e-3
"""The chance of reporting a direction that is not there."""

POWER = 0.9
_DRAWS = 16


@dataclass(frozen=True)
class RankTest:
    rank: int
    errors: Float[Tensor, "draws p k"]
    """Draws of the estimate's error."""
    detectable: float
    """The size, in standard errors, at which one more direction is found with chance POWER."""


def wald_test(
    estimate: Float[Tensor, "p k"], information: Float[Tensor, "p*k p*k"], noise: float
) -> RankTest:
    """Return the first rank whose trailing singular block could be zero.

    The covariance is `noise` times the inverse of `information @ information.T`.
    """
    p, k = estimate.shape
    covariance = torch.cholesky_inverse(information).mul_(noise).view(p, k, p, k)
    left = inverse_root(torch.einsum("ajbj->ab", covariance))
    right = inverse_root(torch.einsum("iaib->ab", covariance))
    u, _, vh = torch.linalg.svd(left @ estimate @ right)
    left, right = u.T @ left, vh @ right
    for rotation in (left, right, left, right):
        covariance = torch.tensordot(covariance, rotation, dims=([0], [1]))
    # In this order every trailing block is a prefix, so one factorisation serves all the ranks.
    order = (
        torch.minimum(torch.arange(p)[:, None], torch.arange(k))
        .flatten()
        .argsort(descending=True, stable=True)
    )
    factor = torch.linalg.cholesky(covariance.reshape(p * k, -1)[order[:, None], order])
    entries = (left @ estimate @ right.T).flatten()[order, None]
    totals = torch.linalg.solve_triangular(factor, entries, upper=False).square().cumsum(0)[:, 0]
    statistics = [totals[(p - r) * (k - r) - 1].item() for r in range(min(p, k))]
    errors = torch.linalg.solve_triangular(information.T, _gaussian(p * k, _DRAWS), upper=True)
    return _first_plausible(statistics, noise**0.5 * errors.T.reshape(-1, p, k))


def tail_test(
    estimate: Float[Tensor, "n n"], information: Float[Tensor, "n n"], noise: float
) -> RankTest:
    """The same test for a matrix whose rows are independent and share a covariance."""
    energy = torch.linalg.svdvals(estimate @ information).square() / noise
    errors = torch.linalg.solve_triangular(
        information, _gaussian(_DRAWS, *estimate.shape), upper=False, left=False
    )
    return _first_plausible(energy.flip(0).cumsum(0).flip(0).tolist(), noise**0.5 * errors)


def _first_plausible(statistics: list[float], errors: Tensor) -> RankTest:
    _, p, k = errors.shape
    freedom = [(p - r) * (k - r) for r in range(len(statistics))]
    critical = [float(special.chdtri(f, LEVEL)) for f in freedom]
    rank = next((r for r, s in enumerate(statistics) if s <= critical[r]), len(statistics))
    last = min(rank, len(statistics) - 1)
    return RankTest(
        rank, errors, float(special.chndtrinc(critical[last], freedom[last], 1 - POWER)) ** 0.5
    )


def _gaussian(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
