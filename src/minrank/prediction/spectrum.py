"""A fitted kernel's singular values beside their noise, in the user's units."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor

POWER = 0.9

_NUMBERS_DRAWN, _FEWEST_DRAWS, _MOST_DRAWS = 2**16, 2, 16


@dataclass(frozen=True, kw_only=True)
class Spectrum:
    """What the data show of one head."""

    rank: int
    singular_values: list[float]
    """Of the fitted kernel, in X's units. If it can trade a scale with V, V has unit columns."""
    noise_level: float
    """The largest singular value that estimation error alone would give."""
    weakest_detectable: float
    """A further direction this strong would have been found nine times in ten."""


@dataclass(frozen=True, kw_only=True)
class KernelEstimate:
    rank: int
    kernel: Float[Tensor, "p k"]
    """With no limit on its rank."""
    errors: Float[Tensor, "draws p k"]
    """Draws of its error."""
    detectable: float
    """The size, in standard errors, at which one more direction is found with chance POWER."""

    def spectrum(self, in_user_units: Callable[[Tensor], Tensor]) -> Spectrum:
        errors = in_user_units(self.errors)
        u, values, vh = torch.linalg.svd(in_user_units(self.kernel))
        values = values[: min(self.kernel.shape)]
        found = min(self.rank, len(values) - 1)
        error = (u[:, found:].T @ errors @ vh[found:].T).square().mean().sqrt().item()
        return Spectrum(
            rank=self.rank,
            singular_values=values.tolist(),
            noise_level=torch.linalg.matrix_norm(errors, ord=2).mean().item(),
            weakest_detectable=self.detectable * error,
        )


def draws_for(width: int) -> int:
    return min(max(_NUMBERS_DRAWN // width**2, _FEWEST_DRAWS), _MOST_DRAWS)


def detectable_spike(threshold: float, p: int, k: int) -> float:
    """Return the size of a direction that passes `threshold` in p x k unit noise, with chance POWER.

    One of squared size t shows as a singular value with the square (t + p)(t + k) / t, give or take 1.
    """
    middle = ((threshold**0.5 + float(special.ndtri(POWER))) ** 2 - p - k) / 2
    return float(middle + (middle**2 - p * k) ** 0.5) ** 0.5
