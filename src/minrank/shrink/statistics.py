"""One pass with gradients: how each head's vectors vary, and what an error in its output costs."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear

from minrank.pretrained.attention import Heads, watched
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.projections import Covariances
from minrank.pretrained.windows import Batch
from minrank.shrink.texts import Part, fitting_inputs

Sums = dict[str, Tensor]
"""Running totals, as they are stored. `windows` counts what they cover."""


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

    queries: Heads
    keys: Heads
    joint: Float[Tensor, "b n joined"]
    """The keys before rotation, and then the values."""
    mask: Tensor | None = None
    angles: tuple[Tensor, ...] = ()
    """The cosines and sines of a rotary model."""

    @property
    def values(self) -> Heads:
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
def observed(audited: AuditedModel, see: Callable[[int, Activations], None]) -> Iterator[None]:
    """Call `see` in every layer of every forward pass."""
    inputs: dict[int, Tensor] = {}
    angles: dict[int, tuple[Tensor, ...]] = {}

    def keep(layer: int, module: Any, arguments: tuple, options: dict) -> None:
        inputs[layer] = arguments[0] if arguments else options["hidden_states"]
        angles[layer] = options.get("position_embeddings") or ()

    @torch.no_grad()
    def watch(layer: int, queries: Heads, keys: Heads, mask: Tensor | None) -> None:
        module, x = audited.layers[layer], inputs.pop(layer)
        unrotated, values = (
            linear(x, weight.flatten(0, 1), bias.flatten()).unflatten(-1, bias.shape)
            for weight, bias in audited.family.weights(module)[1:]
        )
        if audited.family.gain:
            unrotated = module.k_norm(unrotated)
        found = Activations(
            queries=queries.detach(),
            keys=keys.detach(),
            angles=angles[layer],
            mask=None if mask is None else mask[:1] == 0,
            joint=torch.cat([unrotated, values], 2).flatten(2).float(),
        )
        see(layer, found)

    with ExitStack() as stack:
        for index, layer in enumerate(audited.layers):
            hook = layer.register_forward_pre_hook(partial(keep, index), with_kwargs=True)
            stack.callback(hook.remove)
        stack.enter_context(watched(audited, watch))
        yield


def add_batch(audited: AuditedModel, batch: Batch, sums: Sums, seed: int) -> None:
    layers, done = len(audited.layers), int(sums.get("windows", 0))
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
        for layer in audited.layers:
            hook = getattr(layer, audited.family.output).register_forward_pre_hook(keep_output)
            stack.callback(hook.remove)
        stack.enter_context(observed(audited, see))
        stack.enter_context(torch.enable_grad())
        logits = audited.model(**fitting_inputs(audited, batch.inputs, done)).logits
    draws = np.random.default_rng([seed, done]).random((*batch.inputs.shape, 1), np.float32)
    slope = _slope_of_sampled_loss(logits.detach(), torch.from_numpy(draws).to(logits.device))
    gradients = torch.autograd.grad(logits, outputs, slope)
    for name, tensors in (("outputs", outputs), ("gradients", gradients)):
        for index, x in enumerate(tensors):
            add(name, index, x.unflatten(-1, (audited.heads, -1)).transpose(1, 2))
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


def statistics_of(sums: Sums, context: int) -> Statistics:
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
    audited: AuditedModel, part: Part, advance: Callable[[int], object]
) -> list[list[Activations]]:
    """Return, for each layer, each window's activations. They wait in the CPU's memory."""
    stored: list[list[Activations]] = [[] for _ in audited.layers]
    masks: dict[int, Tensor | None] = {}

    def see(layer: int, found: Activations) -> None:
        found = found.to("cpu")
        stored[layer].append(replace(found, mask=masks.setdefault(layer, found.mask)))

    with observed(audited, see):
        for index in range(len(part)):
            audited.model.base_model(**fitting_inputs(audited, part.batch([index]).inputs, index))
            advance(1)
    return stored
