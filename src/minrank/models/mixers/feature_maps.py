"""Feature maps: from a head's projected queries and keys to its `rank` features."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.errors import UnsupportedRank

FeatureName = Literal[
    "learned",
    "elu",
    "relu",
    "performer",
    "cosformer",
    "taylor",
    "hedgehog",
    "dpfp",
    "signed",
    "signed_normalised",
]
Projected = Float[Tensor, "b heads n d"]
Features = Float[Tensor, "b heads n r"]


@dataclass(frozen=True, kw_only=True)
class FeatureShape:
    rank: int
    heads: int
    seq_len: int
    key_size: int
    """The size of the projection, for a map whose rank does not fix it."""
    rolls: int = 1


class FeatureMap(nn.Module):
    """Maps projections of size `size` to features. Subclasses write `forward`."""

    logarithmic: ClassVar[bool] = False
    """Whether the features are positive and returned as logarithms, which cannot underflow."""
    nonnegative: ClassVar[bool] = True
    """Whether the kernel is never negative. The features may be."""
    normalised: ClassVar[bool] = True
    entrywise: ClassVar[bool] = False
    """Whether a feature can be dropped with its own projection, and leave the others as they are."""

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__()
        self.shape, self.size = shape, shape.rank

    def of_queries(self, u: Projected) -> Features:
        features: Tensor = self(u)
        return features


class Learned(FeatureMap):
    """softmax(u) for queries and exp(u) for keys."""

    logarithmic = entrywise = True

    def forward(self, u: Projected) -> Features:
        return u

    def of_queries(self, u: Projected) -> Features:
        return u - u.logsumexp(-1, keepdim=True)


class Elu(FeatureMap):
    """u + 1 for u >= 0, else exp(u)."""

    logarithmic = entrywise = True

    def forward(self, u: Projected) -> Features:
        # On a CPU, torch.where would take three times as long.
        return u * (u <= 0) + u.relu().log1p()


class Relu(FeatureMap):
    entrywise = True

    def forward(self, u: Projected) -> Features:
        return u.relu()


class Performer(FeatureMap):
    """Random features, whose kernel has the mean exp(<q, k> / sqrt(d))."""

    logarithmic = True
    directions: Tensor

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__(shape)
        self.size = shape.key_size
        self.register_buffer("directions", torch.randn(shape.heads, self.size, shape.rank))

    def forward(self, u: Projected) -> Features:
        u = u / self.size**0.25
        decay = (u.square().sum(-1, keepdim=True) + math.log(self.shape.rank)) / 2
        return u @ self.directions.to(u.dtype) - decay


class Cosformer(FeatureMap):
    """The relu kernel times cos(pi (i - j) / 2n), for positions i and j."""

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__(shape)
        self.size = _size_for("cosformer", shape.rank, "2d", lambda d: 2 * d)

    def forward(self, u: Projected) -> Features:
        n = u.shape[-2]
        step = math.pi / (2 * max(n, self.shape.seq_len))
        angles = step * torch.arange(n, dtype=u.dtype, device=u.device)[:, None]
        return torch.cat([u.relu() * angles.cos(), u.relu() * angles.sin()], -1)


class Taylor(FeatureMap):
    """The kernel 1 + s + s^2 / 2, with s = <q, k> / sqrt(d)."""

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__(shape)
        self.size = _size_for("taylor", shape.rank, "(d+1)(d+2)/2", lambda d: math.comb(d + 2, 2))

    def forward(self, u: Projected) -> Features:
        u = u / self.size**0.25
        products = [u[..., :-shift] * u[..., shift:] for shift in range(1, self.size)]
        return torch.cat([torch.ones_like(u[..., :1]), u, u.square() / 2**0.5, *products], -1)


class Hedgehog(FeatureMap):
    """softmax([u, -u])."""

    logarithmic = True

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__(shape)
        self.size = _size_for("hedgehog", shape.rank, "2d", lambda d: 2 * d)

    def forward(self, u: Projected) -> Features:
        return torch.cat([u, -u], -1).log_softmax(-1)


class Dpfp(FeatureMap):
    """z times each of its first rotations, with z = [relu(u), relu(-u)]."""

    def __init__(self, shape: FeatureShape) -> None:
        super().__init__(shape)
        each = 2 * shape.rolls
        # At d = 1 a rotation pairs relu(u) with relu(-u), and their product is always 0.
        self.size = _size_for("dpfp", shape.rank, f"{each}d", lambda d: each * d, least=2)

    def forward(self, u: Projected) -> Features:
        z = torch.cat([u, -u], -1).relu()
        return torch.cat([z * z.roll(j + 1, -1) for j in range(self.shape.rolls)], -1)


class Signed(FeatureMap):
    """The projections themselves. The sum over keys is divided by their number."""

    nonnegative = False
    normalised = False
    entrywise = True

    def forward(self, u: Projected) -> Features:
        return u


class SignedNormalised(FeatureMap):
    """The projections, offset so that the normaliser starts near 1 for each key and not near 0."""

    nonnegative = False

    def forward(self, u: Projected) -> Features:
        return (1 + u) / self.size**0.5


FEATURE_MAPS: dict[FeatureName, type[FeatureMap]] = {
    "learned": Learned,
    "elu": Elu,
    "relu": Relu,
    "performer": Performer,
    "cosformer": Cosformer,
    "taylor": Taylor,
    "hedgehog": Hedgehog,
    "dpfp": Dpfp,
    "signed": Signed,
    "signed_normalised": SignedNormalised,
}


def _size_for(
    name: str, rank: int, formula: str, count: Callable[[int], int], least: int = 1
) -> int:
    """Return the size d of the projection that expands to `rank` features."""
    sizes = range(least, least + rank + 1)
    size = sizes[bisect_left(sizes, rank, key=count)]
    if count(size) != rank:
        first = ", ".join(str(count(d)) for d in range(least, least + 4))
        nearest = " or ".join(f"rank={count(d)}" for d in (size - 1, size) if d >= least)
        raise UnsupportedRank(
            f"model.features={name} gives {formula} features ({first}, ...), so it cannot have "
            f"rank={rank}. Use {nearest}."
        )
    return size
