"""What narrower keys cost a head, measured on one layer's attention alone, and how to lower that."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from minrank.pretrained.projections import Projections
from minrank.shrink.statistics import Activations

Maps = Float[Tensor, "units d d"]

REFINING_STEPS = 100
_RATE = 0.005
_MEASURED = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)
_TINY = 1e-30


class KeyCut:
    """One layer's key projections, with the stored windows that they are judged on."""

    def __init__(
        self,
        fitted: Projections,
        layer: int,
        gradients: Float[Tensor, "heads d d"],
        windows: Sequence[Activations],
        device: torch.device,
    ) -> None:
        self.queries, self.keys = fitted.queries[layer].to(device), fitted.keys[layer].to(device)
        self.singular_values = fitted.singular_values[layer].to(device)
        self.units, self.size = self.singular_values.shape
        self.gradients = gradients.float().to(device)
        centre, mask = fitted.centre[layer, :, None], windows[0].mask
        self.mask = None if mask is None else mask.to(device)
        self.windows = [
            (w.queries.to(device), (w.keys - centre).to(device), w.values.to(device))
            for w in windows
        ]
        self.outputs = [self._attend(*window) for window in self.windows]

    def cost(self, queries: Maps, keys: Maps, window: int) -> Float[Tensor, "units"]:
        """Return the nats that each unit's projections cost on one window."""
        q, k, v = self.windows[window]
        q = (q.unflatten(1, (self.units, -1)) @ queries[:, None]).flatten(1, 2)
        error = self._attend(q, k @ keys, v) - self.outputs[window]
        by_head = (error @ self.gradients * error).sum(-1).mean((0, 2)) / 2
        return by_head.view(self.units, -1).sum(1)

    def costs_by_rank(self) -> Float[Tensor, "units d+1"]:
        """Measure about ten ranks, and interpolate the logarithm of the cost between them."""
        ranks = sorted({round(share * self.size) for share in _MEASURED} | {self.size - 1})
        ranks = [rank for rank in ranks if rank < self.size]
        measured = torch.stack(
            [self._mean_cost(self._first(self.queries, rank), self.keys) for rank in ranks], 1
        )
        logs = measured.cpu().double().clamp(min=_TINY).log().numpy()
        costs = np.exp([np.interp(np.arange(self.size), ranks, own) for own in logs])
        return torch.from_numpy(np.pad(costs, ((0, 0), (0, 1))))

    def refine(self, ranks: Int[Tensor, "units"]) -> tuple[Maps, Maps]:
        """Lower the cost at `ranks` by gradient descent. Return the queries' and the keys' maps."""
        ranks = ranks.to(self.queries.device)
        scale = self.singular_values.clamp(min=_TINY).sqrt()[:, None]
        changes = torch.zeros(2, *self.queries.shape, device=ranks.device, requires_grad=True)

        def changed() -> tuple[Maps, Maps]:
            # Whitened, every direction has the same size, so one rate suits them all.
            queries = self.queries + (self.queries / scale) @ changes[0] * scale
            keys = self.keys + (self.keys / scale) @ changes[1] * scale
            return self._first(queries, ranks), keys

        before = self._mean_cost(self._first(self.queries, ranks), self.keys)
        optimizer = torch.optim.Adam([changes], _RATE)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, REFINING_STEPS)
        for step in range(REFINING_STEPS):
            with torch.enable_grad():
                costs = self.cost(*changed(), step % len(self.windows))
                (costs / before.clamp(min=1e-12)).sum().backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        with torch.no_grad():
            queries, keys = changed()
            better = (self._mean_cost(queries, keys) < before) & (ranks < self.size)
            better = better[:, None, None]
            return queries.where(better, self.queries).cpu(), keys.where(better, self.keys).cpu()

    def _mean_cost(self, queries: Maps, keys: Maps) -> Float[Tensor, "units"]:
        return torch.stack([self.cost(queries, keys, w) for w in range(len(self.windows))]).mean(0)

    def _first(self, maps: Maps, ranks: Tensor | int) -> Maps:
        """Zero the columns from each unit's rank on."""
        ranks = torch.as_tensor(ranks, device=maps.device).view(-1, 1, 1)
        return maps * (torch.arange(self.size, device=maps.device) < ranks)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // self.units, 1) for x in (k, v))
        return scaled_dot_product_attention(q, k, v, self.mask, scale=1.0)
