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
    keeps the training loss a multiple of the user's mean squared error.
    """

    x_mean: Float[Tensor, "d"]
    x_map: Float[Tensor, "d d"]
    y_mean: Float[Tensor, "e"]
    y_scale: Float[Tensor, ""]

    @classmethod
    def fit(cls, x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"]) -> "Units":
        x, y = x.flatten(0, -2), y.flatten(0, -2)
        varies = x.amax(0) > x.amin(0)
        scale = torch.where(varies, 1 / x.std(0), 0.0)
        standard = (x - x.mean(0)) * scale
        variance, axes = torch.linalg.eigh(standard.T @ standard / len(x))
        gain = torch.where(variance > _NULL_VARIANCE * variance[-1], variance.rsqrt(), 0.0)
        return cls(
            x_mean=x.mean(0),
            x_map=scale[:, None] * ((axes * gain) @ axes.T),
            y_mean=y.mean(0),
            y_scale=y.var(0, correction=0).mean().sqrt(),
        )

    @property
    def loss_scale(self) -> float:
        return self.y_scale.item() ** 2

    def encode_x(self, x: Tensor) -> Tensor:
        return ((x.double() - self.x_mean.to(x.device)) @ self.x_map.to(x.device)).float()

    def encode_y(self, y: Tensor) -> Tensor:
        return ((y.double() - self.y_mean) / self.y_scale).float()

    def decode_y(self, y: Tensor) -> Tensor:
        return y.double() * self.y_scale.to(y.device) + self.y_mean.to(y.device)
