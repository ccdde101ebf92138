"""What narrower keys or a latent cost, on one layer's attention alone, and how to lower that."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from minrank.pretrained.attention import Projections
from minrank.shrink.directions import Activations, Directions

KeyMaps = Float[Tensor, "units d d"]

KEY_STEPS = 100
_KEY_RATE = 0.005
_MEASURED = (0, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 5 / 8, 3 / 4, 7 / 8)
_TINY = 1e-30
LATENT_STEPS = 60
_LATENT_RATE = 0.0007
# One stored window in this many is not trained on, and says whether the training helped.
_CHECK_EVERY = 8


class KeyTruncation:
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

    def cost(self, queries: KeyMaps, keys: KeyMaps, window: int) -> Float[Tensor, "units"]:
        """Return the nats that each unit's projections cost on one window."""
        q, k, v = self.windows[window]
        q = (q.unflatten(1, (self.units, -1)) @ queries[:, None]).flatten(1, 2)
        error = self._attend(q, k @ keys, v) - self.outputs[window]
        by_head = (error @ self.gradients * error).sum(-1).mean((0, 2)) / 2
        return by_head.view(self.units, -1).sum(1)

    def costs_by_rank(self) -> Float[Tensor, "units d+1"]:
        """Measure about ten ranks, and interpolate the logarithm of the cost between them."""
        ranks = sorted({round(fraction * self.size) for fraction in _MEASURED} | {self.size - 1})
        ranks = [rank for rank in ranks if rank < self.size]
        measured = torch.stack(
            [self._mean_cost(self._first(self.queries, rank), self.keys) for rank in ranks], 1
        )
        logs = measured.cpu().double().clamp(min=_TINY).log().numpy()
        costs = np.exp([np.interp(np.arange(self.size), ranks, own) for own in logs])
        return torch.from_numpy(np.pad(costs, ((0, 0), (0, 1))))

    def refine(self, ranks: Int[Tensor, "units"]) -> tuple[KeyMaps, KeyMaps]:
        """Lower the cost at `ranks` by gradient descent. Return the queries' and the keys' maps."""
        ranks = ranks.to(self.queries.device)
        scale = self.singular_values.clamp(min=_TINY).sqrt()[:, None]
        changes = torch.zeros(2, *self.queries.shape, device=ranks.device, requires_grad=True)

        def changed() -> tuple[KeyMaps, KeyMaps]:
            # Whitened, every direction has the same size, so one rate suits them all.
            queries = self.queries + (self.queries / scale) @ changes[0] * scale
            keys = self.keys + (self.keys / scale) @ changes[1] * scale
            return self._first(queries, ranks), keys

        before = self._mean_cost(self._first(self.queries, ranks), self.keys)

        def relative_cost(step: int) -> Tensor:
            return (self.cost(*changed(), step % len(self.windows)) / before.clamp(min=1e-12)).sum()

        _descend([changes], relative_cost, _KEY_RATE, KEY_STEPS)
        with torch.no_grad():
            queries, keys = changed()
            better = (self._mean_cost(queries, keys) < before) & (ranks < self.size)
            better = better[:, None, None]
            return queries.where(better, self.queries).cpu(), keys.where(better, self.keys).cpu()

    def _mean_cost(self, queries: KeyMaps, keys: KeyMaps) -> Float[Tensor, "units"]:
        return torch.stack([self.cost(queries, keys, w) for w in range(len(self.windows))]).mean(0)

    def _first(self, maps: KeyMaps, ranks: Tensor | int) -> KeyMaps:
        """Zero the columns from each unit's rank on."""
        ranks = torch.as_tensor(ranks, device=maps.device).view(-1, 1, 1)
        return maps * (torch.arange(self.size, device=maps.device) < ranks)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x.repeat_interleave(q.shape[1] // self.units, 1) for x in (k, v))
        return scaled_dot_product_attention(q, k, v, self.mask, scale=1.0)


def refine_latent(
    directions: Directions,
    rank: int,
    mean: Tensor,
    gradients: Float[Tensor, "heads d d"],
    windows: Sequence[Activations],
    device: torch.device,
) -> tuple[Float[Tensor, "rank size"], Float[Tensor, "size rank"]]:
    """Return `down` and `up`, after gradient descent on the nats that the layer's error costs.

    The `directions` treat each head's keys and values apart, and know nothing of the softmax.
    """
    if rank == len(directions.gains) or len(windows) < 2:
        return directions.narrow(rank)
    down, up = (x.float().to(device) for x in directions.balanced())
    gains = directions.gains.float().to(device)
    # A step moves by a fraction of the largest dropped direction, and so spares the large kept ones.
    unit = gains[rank].clamp(min=1e-30)
    whiten = (unit / (gains + unit)).sqrt()
    mean, gradients = mean[: len(up)].to(device), gradients.float().to(device)
    windows = [window.to(device) for window in windows]
    exact = [_attend(window, window.joint) for window in windows]
    coordinates = [(window.joint[..., : len(up)] - mean) @ down.T for window in windows]
    down_change = torch.zeros(rank, len(up), device=device, requires_grad=True)
    up_change = torch.zeros(len(up), rank, device=device, requires_grad=True)

    def narrow(x: Tensor) -> Tensor:
        """From the coordinates along all directions to the latent."""
        return x[..., :rank] + (x * whiten) @ down_change.T

    def widen(latent: Tensor) -> Tensor:
        kept = torch.eye(len(up), rank, device=device)
        return latent @ (kept + up_change * whiten[:rank]).T @ up.T

    def cost(index: int) -> Tensor:
        whole = windows[index].joint[..., len(up) :]
        rebuilt = torch.cat([widen(narrow(coordinates[index])) + mean, whole], -1)
        error = _attend(windows[index], rebuilt) - exact[index]
        return (error @ gradients * error).sum((1, 3)).mean() / 2

    checked = range(0, len(windows), _CHECK_EVERY)
    trained = [index for index in range(len(windows)) if index not in checked]
    before = torch.stack([cost(index) for index in checked]).mean()

    def relative_cost(step: int) -> Tensor:
        return cost(trained[step % len(trained)]) / before.clamp(min=1e-12)

    _descend([down_change, up_change], relative_cost, _LATENT_RATE, LATENT_STEPS)
    after = torch.stack([cost(index) for index in checked]).mean()
    if not after < before:
        return directions.narrow(rank)
    # Orthonormal columns keep the latent at the keys' and values' own scale, for half precision.
    axes, mixing = torch.linalg.qr(widen(torch.eye(rank, device=device)).T.cpu().double())
    return mixing @ narrow(down.T).T.cpu().double(), axes


def _descend(weights: list[Tensor], cost: Callable[[int], Tensor], rate: float, steps: int) -> None:
    optimizer = torch.optim.Adam(weights, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        with torch.enable_grad():
            cost(step).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _attend(window: Activations, joint: Float[Tensor, "b n joined"]) -> Tensor:
    from minrank.shrink.modeling_shrunk import rotate

    _, heads, _, size = window.queries.shape
    keys, values = joint.unflatten(-1, (-1, size)).transpose(1, 2).chunk(2, 1)
    if window.angles:
        keys = rotate(keys, *window.angles)
    keys, values = (x.repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    return scaled_dot_product_attention(window.queries, keys, values, window.mask, scale=1.0)
