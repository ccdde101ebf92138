"""Which directions of a vector to keep, and how many, when its errors have known costs.

For a vector with covariance C, where an error e costs e G e, the best directions come from the SVD
of G^1/2 C^1/2, and dropping one costs its squared singular value.
"""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import isotonic_regression
from torch import Tensor

from minrank.shrink.statistics import Statistics
from minrank.theory.cuts import roots

Blocks = Float[Tensor, "blocks d d"]
"""The diagonal blocks of a matrix that is zero elsewhere."""

_RIDGE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Directions:
    axes: Float[Tensor, "size size"]
    """Orthonormal columns. The first r of them span the best r directions."""
    metric: Blocks
    """G"""
    gains: Float[Tensor, "size"]
    """What dropping each direction costs. They never rise."""

    def narrow(self, rank: int) -> tuple[Float[Tensor, "rank size"], Float[Tensor, "size rank"]]:
        """Return `down` and `up`. In G, `up @ down @ x` is the nearest point to x among the kept."""
        up = self.axes[:, :rank].double()
        weighted = _times(self.metric, up).T
        return torch.linalg.solve(weighted @ up, weighted), up

    def balanced(self) -> tuple[Float[Tensor, "size size"], Float[Tensor, "size size"]]:
        """Return `down` and `up` for all directions, in which G is the identity and C is `gains`."""
        root, inverse = roots(self.metric)
        axes = torch.linalg.qr(_times(root, self.axes.double())).Q
        return _times(root, axes).T, _times(inverse, axes)


def best_directions(covariance: Float[Tensor, "size size"], metric: Blocks) -> Directions:
    covariance, metric = covariance.double(), metric.double()
    own = _diagonal_blocks(covariance, len(metric))
    # Every direction gets a small cost, so that G has an inverse and full rank stays exact.
    typical = _trace(metric @ own).mean().clamp(min=1e-30)
    variances = _trace(own).clamp(min=_RIDGE * _trace(own).mean().item() + 1e-30)
    metric = metric + (_RIDGE * typical / variances)[:, None, None] * torch.eye(metric.shape[-1])
    root, inverse = roots(metric)
    values, axes = torch.linalg.eigh(_times(root, _times(root, covariance).T))
    axes = torch.linalg.qr(_times(inverse, axes.flip(1))).Q
    return Directions(
        axes=axes.float().contiguous(),
        metric=(root @ root).contiguous(),
        gains=values.flip(0).clamp(min=0),
    )


def value_directions(found: Statistics, layer: int) -> list[Directions]:
    """For each unit. What must be kept is a head's output, which varies less than its values."""
    gradients, outputs = _by_unit(found, layer)
    return [best_directions(c, g[None] / 2) for c, g in zip(outputs, gradients, strict=True)]


def latent_directions(
    found: Statistics,
    layer: int,
    key_costs: Float[Tensor, "units d+1"],
    key_singular_values: Float[Tensor, "units d"],
    with_values: bool,
) -> Directions:
    """For all of a layer's keys, or keys and values, side by side. Each block is put in nats."""
    units, size = key_singular_values.shape
    energy = key_singular_values.double().square()
    # Match the cost that was measured at half rank. A head that loses nothing there has no such
    # scale, and a trace of the cost at rank 0 stands in.
    measured = key_costs[:, size // 2] + _RIDGE * key_costs[:, 0]
    predicted = energy[:, size // 2 :].sum(1) + _RIDGE * energy.sum(1)
    queries = found.queries[layer].unflatten(0, (units, -1)).mean(1)
    metric = queries * (measured / predicted.clamp(min=1e-30))[:, None, None]
    covariance = found.joint[layer]
    if not with_values:
        return best_directions(covariance[: units * size, : units * size], metric)
    gradients, outputs = _by_unit(found, layer)
    values = _diagonal_blocks(covariance, 2 * units)[units:].double()
    # Attention averages values, so only a part of their error reaches the output.
    # Counting that part twice, without the usual half, lowers the error measured at the output.
    reaching = _trace(gradients @ outputs) / _trace(gradients @ values).clamp(min=1e-30)
    return best_directions(covariance, torch.cat([metric, gradients * reaching[:, None, None]]))


def plain_directions(weight: Float[Tensor, "size width"], size: int) -> Directions:
    """The SVD of a weight, with no data."""
    weight = weight.cpu().float()
    values, axes = torch.linalg.eigh(weight @ weight.T)
    metric = torch.eye(size, dtype=torch.float64).expand(len(weight) // size, -1, -1)
    return Directions(axes=axes.flip(1), metric=metric, gains=values.flip(0))


def falling_gains(costs: Float[Tensor, "items d+1"]) -> Float[Tensor, "items d"]:
    """Return what each further direction saves, along the convex hull of the measured costs."""
    gains = -costs.diff().numpy()
    return torch.from_numpy(np.array([isotonic_regression(g, increasing=False).x for g in gains]))


def _by_unit(found: Statistics, layer: int) -> tuple[Blocks, Blocks]:
    """A unit's query heads add their errors: sum their G, and average their outputs' covariance."""
    grouped = (found.keys.shape[1], -1)
    gradients, outputs = found.gradients[layer], found.outputs[layer]
    return gradients.unflatten(0, grouped).sum(1), outputs.unflatten(0, grouped).mean(1)


def _times(blocks: Blocks, matrix: Tensor) -> Tensor:
    return (blocks @ matrix.unflatten(0, (len(blocks), -1))).flatten(0, 1)


def _diagonal_blocks(matrix: Tensor, count: int) -> Blocks:
    size = len(matrix) // count
    return torch.einsum("aiaj->aij", matrix.reshape(count, size, count, size))


def _trace(blocks: Blocks) -> Tensor:
    return torch.einsum("aii->a", blocks)
