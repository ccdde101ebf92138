"""The linear forecast: a baseline that is hard to beat, and where a forecaster's training starts."""

import math

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.signature import Signature, Split

# The last leaves the forecast as it is, for data that hold nothing linear.
_PENALTIES = (1e-7, 1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, math.inf)
_MOST_FEATURES, _MOST_WEIGHTS = 2048, 2**20
_LEAST_GAIN = 0.05
"""Other columns must lower the validation error by this fraction, since they often hurt on new data."""


def anchors(x: Float[Tensor, "b n d"], signature: Signature) -> Float[Tensor, "b 1 d"]:
    """Return the level to measure a window from: the last value where it drifts, and else the mean."""
    return x[:, -1:] * x.new_tensor([own > 0 for own in signature.drift])


def repeated(level: Float[Tensor, "b 1 d"], signature: Signature) -> Float[Tensor, "b outputs"]:
    """Return the forecast that each target stays at this level."""
    return level[:, 0, list(signature.target_columns)].tile(signature.horizon or 1)


class LinearForecast(nn.Module):
    """Linear in each target's own past and, where that helps, in the other columns'."""

    own: Float[Tensor, "targets n horizon"]
    others: Float[Tensor, "n*d outputs"]
    level: Float[Tensor, "outputs"]

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature, n, outputs = signature, signature.seq_len, signature.output_size
        targets, features = len(signature.target_columns), n * signature.input_size
        if features > _MOST_FEATURES or features * outputs > _MOST_WEIGHTS or features == n:
            features = 0
        self.register_buffer("own", torch.zeros(targets, n, outputs // targets))
        self.register_buffer("others", torch.zeros(features, outputs))
        self.register_buffer("level", torch.zeros(outputs))

    def forward(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b outputs"]:
        return repeated(anchors(x, self.signature), self.signature) + self.change(x)

    def change(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b outputs"]:
        """Return the forecast less its anchor."""
        x = x - anchors(x, self.signature)
        past = x[..., list(self.signature.target_columns)]
        y = torch.einsum("bnt,tnh->bht", past, self.own).flatten(1) + self.level
        return y + x.flatten(1) @ self.others if len(self.others) else y

    @torch.no_grad()
    def fit(self, train: Split, validation: Split) -> "LinearForecast":
        """Ridge regression, with the penalties that do best on the validation set."""
        signature, parts = self.signature, (train, validation)
        centred = [part["x"] - anchors(part["x"], signature) for part in parts]
        targets = len(signature.target_columns)
        errors = [self._errors(part) for part in parts]
        for target, column in enumerate(signature.target_columns):
            own = [error[:, target::targets] for error in errors]
            weight, level, _ = _ridge([x[..., column] for x in centred], own)
            self.own[target], self.level[target::targets] = weight, level
        if len(self.others):
            errors = [self._errors(part) for part in parts]
            weight, level, loss = _ridge([x.flatten(1) for x in centred], errors)
            if loss < (1 - _LEAST_GAIN) * errors[1].square().nanmean():
                self.others.copy_(weight)
                self.level += level
        return self

    def _errors(self, part: Split) -> Tensor:
        errors = part["y"] - self(part["x"])
        return errors.where(part["scored"], torch.nan) if "scored" in part else errors


def _ridge(xs: list[Tensor], ys: list[Tensor]) -> tuple[Tensor, Tensor, float]:
    """Take the training and the validation set. Return the weights, the level and the latter's loss.

    Missing targets are NaN. Each round gives them the last round's fit, so that they pull nowhere.
    """
    (x, held_x), (y, held_y) = ([part.double() for part in parts] for parts in (xs, ys))
    mean, missing = x.mean(0), y.isnan()
    x, held_x = x - mean, held_x - mean
    variances, axes = torch.linalg.eigh(x.T @ x / len(x))
    scale, x, held_x = variances.mean().clamp(min=1e-30), x @ axes, held_x @ axes
    variances, y = variances.clamp(min=0)[:, None], y.nan_to_num()
    for _ in range(8 if missing.any() else 1):
        level, fits = y.mean(0), []
        moments = x.T @ (y - level) / len(x)
        for penalty in _PENALTIES:
            weight = moments / (variances + penalty * scale)
            fits.append(((held_x @ weight + level - held_y).square().nanmean().item(), weight))
        loss, weight = min(fits, key=lambda fit: fit[0])
        y = y.where(~missing, x @ weight + level)
    weight = axes @ weight
    return weight.float(), (level - mean @ weight).float(), loss
