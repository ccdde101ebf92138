"""Whether what a fit leaves looks like noise. A wrong model would give a confident wrong rank."""

from collections.abc import Iterator

import torch
from jaxtyping import Float, Int
from torch import Tensor

from minrank.prediction.layer import Fit, inverse_root, least_squares, with_one

_SEQUENCES_AT_ONCE = 32

_LIMIT = 5.0
"""The most standard deviations that a check may be off by."""


def misfit(
    x: Float[Tensor, "s n d"],
    residual: Float[Tensor, "s n e"],
    parameters: int,
    groups: Int[Tensor, "s"] | None,
    shared_leverage: float = 0.0,
) -> str | None:
    """Return what the worst check found, unless all pass."""
    flat = residual.flatten(0, 1)
    white = residual @ inverse_root(flat.T @ flat / len(flat))
    found = list(_checks(x, white, parameters, shared_leverage))
    if groups is not None:
        found.append((_within_groups(x, white, groups), "a group's sequences share residuals"))
    return _objection(*max(found))


def other_link(fit: Fit) -> str | None:
    """Object if a power of some head's scores would gain more than a larger kernel could.

    This sees any bias in the kernels, so it needs a settled fit with no ridge.
    """
    gains = fit.bending().double()
    scaling, powers = gains[..., 0], gains[..., 1:].flatten(1)
    powers = powers - scaling @ least_squares(scaling - scaling.mean(0), powers)
    worst = max(abs(own.mean().item()) / _standard_error(own) for own in powers.T)
    return _objection(worst, "the weights are another function of the scores")


def _objection(deviations: float, finding: str) -> str | None:
    return f"{finding} ({deviations:.0f} standard deviations)" if deviations > _LIMIT else None


def noise_whitening(residual: Float[Tensor, "s n e"], parameters: int) -> Tensor | None:
    """Return a map that evens the noise over Y's columns, if it is more uneven than chance."""
    flat = residual.flatten(0, 1)
    covariance = flat.T @ flat / len(flat)
    values = torch.linalg.eigvalsh(covariance)
    # The Marchenko-Pastur law gives the spread that even noise would show.
    root = (flat.shape[1] ** 2 / (flat.numel() - parameters)) ** 0.5
    if root > 0.5 or values[-1] < 1.2 * ((1 + root) / (1 - root)) ** 2 * values[0]:
        return None
    return inverse_root(covariance / values.mean(), floor=1e-6)


def _checks(
    x: Tensor, residual: Tensor, parameters: int, shared_leverage: float
) -> Iterator[tuple[float, str]]:
    count, length, width = residual.shape
    # Whitening has spread the fit's degrees of freedom over those that remain.
    inflation = residual.numel() / (residual.numel() - parameters)

    energy = residual.square().sum(-1)
    together = residual.sum(1).square().sum(-1) - energy.sum(1)
    # Fitting removes some of what a sequence's residuals share, and never more than `most`.
    removed = shared_leverage * width * inflation / count
    most = (length - 1) * parameters * inflation / count
    shared = max(together.mean().item() + removed, -together.mean().item() - most)
    yield shared / _standard_error(together), "residuals within a sequence are correlated"

    for features in (x, x.mean(1, keepdim=True).expand_as(x), x.roll(1, 1), x.roll(-1, 1)):
        explained = (features @ least_squares(features, residual)).square().sum().item()
        freedom = width * features.shape[-1]
        yield (
            (explained / inflation - freedom) / (2 * freedom) ** 0.5,
            "X still predicts the residuals linearly",
        )

    size = x.square().sum(-1).argsort(1).argsort(1) - (length - 1) / 2
    trend = (size * energy).sum(1)
    yield trend.mean().item() / _standard_error(trend), "residuals grow with the size of a token"


def _within_groups(x: Tensor, residual: Tensor, groups: Tensor) -> float:
    """Return how far the sequences of a group agree on a linear map from X to their residuals."""
    agreement = variance = 0.0
    for rows in groups.argsort().split(groups.unique(return_counts=True)[1].tolist()):
        if len(rows) > 1:
            features, own = with_one(x[rows]), residual[rows]
            total = features.flatten(0, 1).T @ own.flatten(0, 1)
            parts = zip(
                features.split(_SEQUENCES_AT_ONCE), own.split(_SEQUENCES_AT_ONCE), strict=True
            )
            alone = torch.cat([(f @ f.mT * (r @ r.mT)).sum((1, 2)) for f, r in parts]).double()
            agreement += (total.square().sum() - alone.sum()).item()
            variance += 2 * (alone.sum() ** 2 - alone.square().sum()).item() / total.numel()
    return agreement / variance**0.5 if variance else 0.0


def _standard_error(values: Tensor) -> float:
    return max(values.std().item() / len(values) ** 0.5, torch.finfo(values.dtype).tiny)
