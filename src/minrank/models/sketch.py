"""Kernel attention whose tokens hear of each other only through quantised sketches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import torch
from jaxtyping import Float
from pydantic import Field
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.limits import Count
from minrank.models.encoders import Mask
from minrank.models.features import FeatureMap
from minrank.models.kernel import FeatureNetwork, KernelMixer
from minrank.models.mixers import Mixer, MixerShape
from minrank.tasks.bounds import Traits

ChannelBits = Annotated[int, Field(ge=1, le=16)]

_LARGEST_LOG_FEATURE = 20.0
_LEAST_NORMALISER = 0.1


def quantise(x: Tensor, bits: int) -> Tensor:
    """Round numbers in [-1, 1] to 2^bits even levels. Gradients pass straight through.

    >>> quantise(torch.tensor([-0.9, -0.1, 0.5, 0.7]), 2)
    tensor([-1.0000, -0.3333,  0.3333,  1.0000])
    """
    steps = (2**bits - 1) / 2
    level = ((x.detach() + 1) * steps).round() / steps - 1
    # x + (level - x) would leave rounding error that depends on x: a way around the channel.
    return level + (x - x.detach())


class SketchMixer(KernelMixer):
    """Each query reads the quantised mean of k_j v_j^T, and widens what it finds."""

    def __init__(
        self, shape: MixerShape, feature_map: FeatureMap, values: int, bits: int, normalise: bool
    ) -> None:
        super().__init__(replace(shape, values=values), feature_map)
        self.bits, self.normalise = bits, normalise
        self.squash: Callable[[Tensor], Tensor] = torch.tanh
        self.widen = nn.Parameter(torch.randn(shape.heads, values, shape.values) / values**0.5)

    def sketches(self, k: Tensor, v: Tensor, mask: Mask) -> Float[Tensor, "b heads prefixes r v"]:
        """Return all that passes between tokens: one sketch, or if causal one for each prefix."""
        if self.normalise:
            v = torch.cat([v, torch.ones_like(v[..., :1])], -1)
        seen = torch.ones_like(v[:, :1, :, :1]) if mask is None else mask[:, None, :, None].to(v)
        if self.shape.causal:
            total, count = (k[..., None] * v[..., None, :]).cumsum(-3), seen.cumsum(-2)
        else:
            total, count = (k.mT @ v)[..., None, :, :], seen.sum(-2, keepdim=True)
        return quantise(self.squash(total / count[..., None].clamp(min=1)), self.bits)

    def forward(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        q, k = self.features(x, mask)
        if self.feature_map.logarithmic:
            q, k = (part.clamp(max=_LARGEST_LOG_FEATURE).exp() for part in (q, k))
        sketch = self.sketches(k, self.by_head(self.value(x)).to(k), mask)
        o = (q[..., None] * sketch).sum(-2) if self.shape.causal else q @ sketch[..., 0, :, :]
        if self.normalise:
            o = o[..., :-1] / (o[..., -1:].abs() + _LEAST_NORMALISER)
        return o.to(self.widen) @ self.widen


class Sketch(FeatureNetwork):
    """Heads and layers that each send `rank` x `values` numbers of `channel_bits` bits."""

    def __init__(
        self,
        *,
        channel_bits: ChannelBits = 3,
        values: Count = 2,
        normalise: bool = False,
        **options: Any,
    ) -> None:
        self.channel_bits, self.values, self.normalise = channel_bits, values, normalise
        super().__init__(**options)

    def make_mixer(self, shape: MixerShape) -> Mixer:
        if shape.given_values:
            raise MinrankError(
                "This task supplies the values, and model=sketch makes its own. Use model=kernel."
            )
        feature_map = self.make_feature_map(shape)
        return SketchMixer(shape, feature_map, self.values, self.channel_bits, self.normalise)

    @property
    def transcript_bits(self) -> int | None:
        """None if a convolution, or pooling, also carries unquantised numbers between tokens."""
        if self.conv > 1 or self.signature.per_sequence:
            return None
        sketches = len(self.mixers) * self.heads * (self.signature.seq_len if self.causal else 1)
        return sketches * self.rank * (self.values + self.normalise) * self.channel_bits

    @property
    def traits(self) -> Traits:
        return replace(super().traits, transcript_bits=self.transcript_bits)

    def activations(self) -> int:
        sketches = len(self.mixers) * self.heads * (self.signature.seq_len if self.causal else 1)
        return super().activations() + 8 * sketches * self.rank * (self.values + 1)

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """A quantised head is not linear in its values, so it has no mixer whose rank to give."""
        return {} if self.transcript_bits is None else {"transcript_bits": self.transcript_bits}
