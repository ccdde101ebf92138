"""Which directions of a vector to keep, from one pass with gradients over the training set.

That pass gives how each head's vectors vary, and what an error in its output costs. For a vector
with covariance C, where an error e costs e G e, the best directions come from the SVD of
G^1/2 C^1/2, and dropping one costs its squared singular value.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from scipy.optimize import isotonic_regression
from torch import Tensor
from torch.nn.functional import linear

from minrank.pretrained.attention import ByHead, Covariances, inputs_of, watched
from minrank.pretrained.files import TensorsByName
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import TokenBatch
from minrank.shrink.texts import WindowSet, fitting_inputs
from minrank.theory.spectra import roots

Blocks = Float[Tensor, "blocks d d"]
"""The diagonal blocks of a matrix that is zero elsewhere."""

_RIDGE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Statistics:
    queries: Covariances
    """After rotation and the scores' scale, and not centred."""
    keys: Covariances
    """After rotation."""
    key_mean: Float[Tensor, "layers units d"]
    outputs: Covariances
    output_mean: Float[Tensor, "layers heads d"]
    gradients: Covariances
    """G: an error e in a head's output costs about e G e / 2 nats."""
    joint: Float[Tensor, "layers joined joined"]
    """The covariance of a layer's keys, before rotation, and values, all side by side."""
    joint_mean: Float[Tensor, "layers joined"]


@dataclass(frozen=True, kw_only=True)
class Activations:
    """What one layer's attention got, on some windows."""

    queries: ByHead
    keys: ByHead
    joint: Float[Tensor, "b n joined"]
    """The keys before rotation, and then the values."""
    mask: Tensor | None = None
    angles: tuple[Tensor, ...] = ()
    """The cosines and sines of a rotary model."""

    @property
    def values(self) -> ByHead:
        values = self.joint.chunk(2, -1)[1]
        return values.unflatten(-1, (-1, self.keys.shape[-1])).transpose(1, 2)

    def to(self, device: torch.device | str) -> "Activations":
        return Activations(
            queries=self.queries.to(device).contiguous(),
            keys=self.keys.to(device).contiguous(),
            joint=self.joint.to(device),
            mask=None if self.mask is None else self.mask.to(device),
            angles=tuple(x.to(device) for x in self.angles),
        )


@contextmanager
def observed(loaded: LoadedModel, see: Callable[[int, Activations], None]) -> Iterator[None]:
    """Call `see` in every layer of every forward pass."""

    @torch.no_grad()
    def watch(layer: int, queries: ByHead, keys: ByHead, mask: Tensor | None) -> None:
        module, (x, options) = loaded.layers[layer], inputs.pop(layer)
        unrotated, values = (
            linear(x, weight.flatten(0, 1), bias.flatten()).unflatten(-1, bias.shape)
            for weight, bias in loaded.family.weights(module)[1:]
        )
        if loaded.family.gain:
            unrotated = module.k_norm(unrotated)
        found = Activations(
            queries=queries.detach(),
            keys=keys.detach(),
            angles=options.get("position_embeddings") or (),
            mask=None if mask is None else mask[:1] == 0,
            joint=torch.cat([unrotated, values], 2).flatten(2).float(),
        )
        see(layer, found)

    with inputs_of(loaded.layers) as inputs, watched(loaded, watch):
        yield


def add_batch(loaded: LoadedModel, batch: TokenBatch, sums: TensorsByName, seed: int) -> None:
    """Add to the running totals, as they are stored. `windows` counts what they cover."""
    layers, done = len(loaded.layers), int(sums.get("windows", 0))
    outputs: list[Tensor] = []

    def add(name: str, layer: int, x: Float[Tensor, "b heads n d"]) -> None:
        """Sum around the first batch's mean: a large mean would swamp float32."""
        x = x.detach().float().transpose(0, 1).flatten(1, 2)
        if f"{name}.sum" not in sums:
            heads, _, d = x.shape
            sums[f"{name}.origin"] = torch.zeros(layers, heads, d)
            sums[f"{name}.sum"] = torch.zeros(layers, heads, d)
            sums[f"{name}.squares"] = torch.zeros(layers, heads, d, d)
        if not done:
            sums[f"{name}.origin"][layer] = x.mean(1)
        x = x - sums[f"{name}.origin"][layer, :, None].to(x.device)
        sums[f"{name}.sum"][layer] += x.sum(1).cpu()
        sums[f"{name}.squares"][layer] += (x.mT @ x).cpu()

    def see(layer: int, found: Activations) -> None:
        add("queries", layer, found.queries)
        add("keys", layer, found.keys)
        add("joint", layer, found.joint[:, None])

    def keep_output(module: Any, arguments: tuple) -> None:
        outputs.append(arguments[0].requires_grad_())

    with ExitStack() as stack:
        for layer in loaded.layers:
            hook = getattr(layer, loaded.family.output).register_forward_pre_hook(keep_output)
            stack.callback(hook.remove)
        stack.enter_context(observed(loaded, see))
        stack.enter_context(torch.enable_grad())
        logits = loaded.model(**fitting_inputs(loaded, batch.inputs, done)).logits
    draws = np.random.default_rng([seed, done]).random((*batch.inputs.shape, 1), np.float32)
    slope = _slope_of_sampled_loss(logits.detach(), torch.from_numpy(draws).to(logits.device))
    gradients = torch.autograd.grad(logits, outputs, slope)
    for name, tensors in (("outputs", outputs), ("gradients", gradients)):
        for index, x in enumerate(tensors):
            add(name, index, x.unflatten(-1, (loaded.heads, -1)).transpose(1, 2))
    sums["windows"] = torch.tensor(done + len(batch.inputs))


def _slope_of_sampled_loss(logits: Tensor, draws: Tensor) -> Tensor:
    """Return the loss's gradient at the logits, for labels drawn from the model itself.

    With such labels, the gradient's second moment is the curvature of the divergence from the model.
    """
    slope = logits.softmax(-1, torch.float32)
    for own, draw in zip(slope, draws, strict=True):
        labels = torch.searchsorted(own.cumsum(-1), draw).clamp(max=own.shape[-1] - 1)
        own.scatter_add_(-1, labels, -torch.ones_like(draw))
    return slope.to(logits.dtype)


def statistics_of(sums: TensorsByName, context: int) -> Statistics:
    count = int(sums["windows"]) * context

    def moments(name: str, dtype: torch.dtype = torch.float64) -> tuple[Tensor, Tensor]:
        shift = sums[f"{name}.sum"].to(dtype) / count
        covariance = (sums[f"{name}.squares"].to(dtype) / count).sub_(_outer(shift))
        return covariance, sums[f"{name}.origin"] + shift

    def uncentred(name: str) -> Tensor:
        covariance, mean = moments(name)
        return covariance + _outer(mean)

    (keys, key_mean), (outputs, output_mean) = moments("keys"), moments("outputs")
    joint, joint_mean = moments("joint", torch.float32)
    return Statistics(
        queries=uncentred("queries"),
        keys=keys,
        key_mean=key_mean,
        outputs=outputs,
        output_mean=output_mean,
        gradients=uncentred("gradients"),
        joint=joint[:, 0],
        joint_mean=joint_mean[:, 0],
    )


def _outer(x: Tensor) -> Tensor:
    return x[..., :, None] * x[..., None, :]


@torch.no_grad()
def store_activations(
    loaded: LoadedModel, split: WindowSet, advance: Callable[[int], object]
) -> list[list[Activations]]:
    """Return, for each layer, each window's activations. They wait in the CPU's memory."""
    stored: list[list[Activations]] = [[] for _ in loaded.layers]
    masks: dict[int, Tensor | None] = {}

    def see(layer: int, found: Activations) -> None:
        found = found.to("cpu")
        stored[layer].append(replace(found, mask=masks.setdefault(layer, found.mask)))

    with observed(loaded, see):
        for index in range(len(split)):
            loaded.model.base_model(**fitting_inputs(loaded, split.batch([index]).inputs, index))
            advance(1)
    return stored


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
