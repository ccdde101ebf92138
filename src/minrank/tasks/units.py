"""Standard units, so that one learning rate and one starting scale suit any data."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

# Directions with a smaller share of the variance hold only rounding error.
_NULL_VARIANCE = 1e-10


@dataclass(frozen=True, kw_only=True)
class Units:
    """An affine map that whitens X, and centres and scales Y. It works in float64.

    A head with biases can undo any invertible affine map at the same rank, so this changes how
    fast a model trains and not what it can express. Y has one scale for all its columns, which
    keeps the training loss a multiple of the user's mean squared error. Token ids and labels have
    no units, and pass unchanged.
    """

    x_mean: Float[Tensor, "d"] | None
    x_map: Float[Tensor, "d d"] | None
    y_mean: Float[Tensor, "e"] | None
    y_scale: float

    @classmethod
    def fit(cls, x: Tensor, y: Tensor) -> "Units":
        """`x` and `y` have a row for each position that counts."""
        vectors, regression = x.is_floating_point(), y.is_floating_point()
        return cls(
            x_mean=x.mean(0) if vectors else None,
            x_map=_whitening(x) if vectors else None,
            y_mean=y.mean(0) if regression else None,
            y_scale=y.var(0, correction=0).mean().sqrt().item() if regression else 1.0,
        )

    @property
    def loss_scale(self) -> float:
        return self.y_scale**2

    def encode_x(self, x: Tensor) -> Tensor:
        if self.x_mean is None or self.x_map is None:
            return x.long()
        return ((x.double() - self.x_mean.to(x.device)) @ self.x_map.to(x.device)).float()

    def encode_y(self, y: Tensor) -> Tensor:
        return y if self.y_mean is None else ((y.double() - self.y_mean) / self.y_scale).float()

    def decode_y(self, y: Tensor) -> Tensor:
        return y if self.y_mean is None else y.double() * self.y_scale + self.y_mean.to(y.device)


def _whitening(x: Float[Tensor, "t d"]) -> Float[Tensor, "d d"]:
    scale = torch.where(x.amax(0) > x.amin(0), 1 / x.std(0), 0.0)
    standard = (x - x.mean(0)) * scale
    variance, axes = torch.linalg.eigh(standard.T @ standard / len(x))
    gain = torch.where(variance > _NULL_VARIANCE * variance[-1], variance.rsqrt(), 0.0)
    return scale[:, None] * ((axes * gain) @ axes.T)
