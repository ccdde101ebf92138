"""Fits one family of mixers to the data, and says whether it suits them.

It does if its residuals look like noise. A wrong model would give a confident wrong rank.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction import Family
from minrank.prediction.fits import (
    NOISE_FLOOR,
    AttentionFit,
    KernelFit,
    fit_fixed_operator,
    inverse_root,
    least_squares,
)
from minrank.prediction.rank_test import RankTest, tail_test, wald_test
from minrank.theory.spectra import energy_rank

_REWEIGHTINGS = 2
_BEATEN = 1.5
_LEAST_F_RATIO = 6.0
_MIXERS_MEASURED = 64

_ROUNDING = 1e-6
"""A residual under this fraction of Y's power is rounding error, which need not look like noise."""

_LIMIT = 5.0
"""The most standard deviations that a check may be off by."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Data in standard units, where Y has power 1."""

    x: Float[Tensor, "s n d"]
    y: Float[Tensor, "s n e"]
    value: Float[Tensor, "d e"] | None


@dataclass(frozen=True, kw_only=True)
class Attempt:
    family: Family
    causal: bool
    fit: KernelFit
    weighting: Float[Tensor, "e e"]
    """The fit is of Y times this, which evens out the noise."""
    unexplained: float
    """The fraction of Y's variance that the fit leaves, corrected for its number of parameters."""
    objection: str | None
    mixer_energy_rank: float

    def rank_test(self) -> RankTest:
        assert self.fit.information is not None
        # Rounding error is not independent noise, so it gets a margin.
        noise = max(self.fit.noise * (10 if self.unexplained < _ROUNDING else 1), NOISE_FLOOR)
        test = tail_test if self.family == "fixed_operator" else wald_test
        return test(self.fit.kernel, self.fit.information, noise)


def attempt(problem: Problem, family: Family, causal: bool, rival: float) -> Attempt:
    """`rival` is the fraction left by a family that already fits. Fits far above it end early."""
    x, y = problem.x, problem.y

    def give_up(fit: KernelFit, gain: float) -> bool:
        beaten = gain < 0.05 and fit.noise > _BEATEN * rival
        stuck = gain < 0.002 and fit.noise > _ROUNDING
        return beaten or (stuck and (_by_chance(fit, fit.noise) or _misfit(x, fit)[0] > 4 * _LIMIT))

    weighting, start = torch.eye(y.shape[-1], dtype=y.dtype), None
    for round_number in range(_REWEIGHTINGS + 1):
        if family == "fixed_operator":
            fit = fit_fixed_operator(x, y @ weighting)
            mixers = fit.kernel
        else:
            value = None if problem.value is None else problem.value @ weighting
            fitter = AttentionFit(
                x, y @ weighting, mixer=family, causal=causal, affine=value is None, value=value
            )
            fit = fitter.run(give_up, start)
            mixers, start = fitter.mixer_matrix(fit.kernel, slice(_MIXERS_MEASURED)), fit.kernel
        if round_number == 0:
            unexplained = fit.noise
        if (
            round_number == _REWEIGHTINGS
            or not _ROUNDING <= unexplained <= _BEATEN * rival
            or not fit.converged
            or (whitening := _noise_whitening(fit)) is None
        ):
            break
        weighting = weighting @ whitening
        weighting = weighting / (y @ weighting).square().mean().sqrt()
    return Attempt(
        family=family,
        causal=causal,
        fit=fit,
        weighting=weighting,
        unexplained=unexplained,
        objection=_objection(x, fit, unexplained),
        mixer_energy_rank=energy_rank(torch.linalg.svdvals(mixers)).mean().item(),
    )


def mask_could_win(problem: Problem, found: Attempt, rival: float) -> bool:
    """Whether a mask comes near the fraction `rival`, with the kernel found or uniform attention."""
    if found.family == "fixed_operator":
        return False
    value = problem.value
    fitter = AttentionFit(
        problem.x, problem.y, mixer=found.family, causal=True, affine=value is None, value=value
    )
    kernels = [found.fit.kernel]
    if not fitter.linear:
        kernels.append(torch.zeros_like(found.fit.kernel))
    return any(fitter.evaluate(kernel)[0].noise < _BEATEN * rival for kernel in kernels)


def _noise_whitening(fit: KernelFit) -> Tensor | None:
    """Return a map that evens the noise over Y's columns, if it is more uneven than chance."""
    flat = fit.residual.flatten(0, 1)
    covariance = flat.T @ flat / len(flat)
    values = torch.linalg.eigvalsh(covariance)
    # The Marchenko-Pastur law gives the spread that even noise would show.
    root = (flat.shape[1] ** 2 / (flat.numel() - fit.parameters)) ** 0.5
    if root > 0.5 or values[-1] < 1.2 * ((1 + root) / (1 - root)) ** 2 * values[0]:
        return None
    return inverse_root(covariance, floor=NOISE_FLOOR)


def _by_chance(fit: KernelFit, unexplained: float) -> bool:
    """Searching over K explains about three times as much of pure noise as a linear fit would."""
    count = fit.residual.numel()
    explained = count - unexplained * (count - fit.parameters)
    return explained < _LEAST_F_RATIO * fit.parameters * unexplained


def _objection(x: Tensor, fit: KernelFit, unexplained: float) -> str | None:
    if _by_chance(fit, unexplained):
        return "it explains no more of Y than chance would"
    if unexplained > _ROUNDING and (worst := _misfit(x, fit))[0] > _LIMIT:
        return f"{worst[1]} ({worst[0]:.0f} standard deviations)"
    return None if fit.converged else "the fit did not converge"


def _misfit(x: Float[Tensor, "s n d"], fit: KernelFit) -> tuple[float, str]:
    """Return the worst check, in standard deviations, and what it found."""
    return max(_checks(x, fit))


def _checks(x: Tensor, fit: KernelFit) -> Iterator[tuple[float, str]]:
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
