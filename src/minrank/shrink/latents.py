"""Lowers what a layer's latent costs, measured on that layer's attention alone."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from minrank.shrink.directions import Directions
from minrank.shrink.statistics import Activations

REFINING_STEPS = 60
_RATE = 0.0007
# One stored window in this many is not trained on, and says whether the training helped.
_CHECK_EVERY = 8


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
    # A step moves by a share of the largest dropped direction, and so spares the large kept ones.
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
    optimizer = torch.optim.Adam([down_change, up_change], _RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, REFINING_STEPS)
    for step in range(REFINING_STEPS):
        with torch.enable_grad():
            (cost(trained[step % len(trained)]) / before.clamp(min=1e-12)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    after = torch.stack([cost(index) for index in checked]).mean()
    if not after < before:
        return directions.narrow(rank)
    # Orthonormal columns keep the latent at the keys' and values' own scale, for half precision.
    axes, mixing = torch.linalg.qr(widen(torch.eye(rank, device=device)).T.cpu().double())
    return mixing @ narrow(down.T).T.cpu().double(), axes


def _attend(window: Activations, joint: Float[Tensor, "b n joined"]) -> Tensor:
    from minrank.shrink.modeling_shrunk import rotate

    _, heads, _, size = window.queries.shape
    keys, values = joint.unflatten(-1, (-1, size)).transpose(1, 2).chunk(2, 1)
    if window.angles:
        keys = rotate(keys, *window.angles)
    keys, values = (x.repeat_interleave(heads // x.shape[1], 1) for x in (keys, values))
    return scaled_dot_product_attention(window.queries, keys, values, window.mask, scale=1.0)
