"""Whether a fit's residuals look like noise. A wrong model gives a confident wrong rank."""

from collections.abc import Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction.gauss_newton import Fit
from minrank.prediction.linalg import inverse_root, least_squares

ROUNDING = 1e-6
"""A residual under this share of Y's power is rounding error, which need not look like noise."""

LIMIT = 5.0
"""The most standard deviations that a check may be off by."""


def misfit(x: Float[Tensor, "s n d"], fit: Fit) -> tuple[float, str]:
    """Return the worst check, in standard deviations, and what it found."""
    return max(_checks(x, fit))


def _checks(x: Tensor, fit: Fit) -> Iterator[tuple[float, str]]:
    flat = fit.residual.flatten(0, 1)
    residual = fit.residual @ inverse_root(flat.T @ flat / len(flat))
    count, length, width = residual.shape

    energy = residual.square().sum(-1)
    together = residual.sum(1).square().sum(-1) - energy.sum(1)
    # Fitting removes some of what a sequence's residuals share, by at most this much.
    allowance = (length - 1) * fit.parameters / count
    shared = max(together.mean().item(), -together.mean().item() - allowance)
    yield shared / _standard_error(together), "residuals within a sequence are correlated"

    for features in (x, x.mean(1, keepdim=True).expand_as(x), x.roll(1, 1), x.roll(-1, 1)):
        explained = (features @ least_squares(features, residual)).square().sum().item()
        freedom = width * features.shape[-1]
        yield (
            (explained - freedom) / (2 * freedom) ** 0.5,
            "X still predicts the residuals linearly",
        )

    size = x.square().sum(-1).argsort(1).argsort(1) - (length - 1) / 2
    trend = (size * energy).sum(1)
    yield trend.mean().item() / _standard_error(trend), "residuals grow with the size of a token"


def _standard_error(values: Tensor) -> float:
    return max(values.std().item() / len(values) ** 0.5, torch.finfo(values.dtype).tiny)
