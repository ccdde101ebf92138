"""The best way to narrow a head, given the covariances of its queries and its keys."""

from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor

from minrank.theory.cuts import allot, roots, whitened_svd

Covariances = Float[Tensor, "layers heads d d"]
Ranks = Int[Tensor, "layers units"]
"""A unit is what has one projection: a query head, or a key head with all its queries."""


@dataclass(frozen=True, kw_only=True)
class Projections:
    """The score q . k becomes (q A_r) . ((k - centre) B_r), with the first r columns of A and B.

    Moving every key by `centre` changes no attention weight, and spares low precisions the mean.
    """

    queries: Float[Tensor, "layers units d d"]
    keys: Float[Tensor, "layers units d d"]
    centre: Float[Tensor, "layers units d"]
    singular_values: Float[Tensor, "layers units d"]

    def uniform(self, rank: int) -> Ranks:
        return torch.full(self.singular_values.shape[:2], rank)

    def allot(self, mean_rank: int) -> Ranks:
        """Give each unit one direction, and the rest to the largest singular values anywhere."""
        return allot(self.singular_values, mean_rank * self.singular_values[..., 0].numel())


def fit_projections(
    queries: Covariances, keys: Covariances, centre: Float[Tensor, "layers key_heads d"], units: int
) -> Projections:
    """Truncate Sq^1/2 Sk^1/2, which gives the least mean squared error in the scores.

    Heads that share a projection add their errors, and so pool their query covariances.
    """
    queries = queries.unflatten(1, (units, -1)).mean(2)
    keys, centre = (x.repeat_interleave(units // x.shape[1], 1) for x in (keys, centre))
    query_maps, key_maps, values = whitened_svd(queries, keys)
    return Projections(
        queries=query_maps.float().contiguous(),
        keys=key_maps.float().contiguous(),
        centre=centre.float().contiguous(),
        singular_values=values.float(),
    )


def kernel_spectrum(queries: Covariances, keys: Covariances) -> Float[Tensor, "layers heads d"]:
    """Return the singular values of Sq^1/2 Sk^1/2, for each query head."""
    keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
    return torch.linalg.svdvals(roots(queries, 0)[0] @ roots(keys, 0)[0])
