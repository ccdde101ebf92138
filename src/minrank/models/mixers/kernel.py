"""Normalised kernel attention, computed through its running sums or through quantised sketches."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, Self

import torch
from jaxtyping import Bool, Float
from pydantic import Field
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.limits import Count
from minrank.models.mixers.attention import AttentionMixer
from minrank.models.mixers.base import Mask, MixerShape, widened
from minrank.models.mixers.feature_maps import (
    FEATURE_MAPS,
    Cosformer,
    FeatureMap,
    FeatureName,
    Features,
    FeatureShape,
)
from minrank.theory.attention import ABSENT, kernel_sums, log_kernel_sums, pairwise_means

# Added to a normaliser that can vanish. A clamp would take the head out of the three-token theorem.
_SLACK = 1e-6
_MEASURED_AGAIN, _DROPPED_SINGLY = 6, 8
# Up to this many pairs of a query and a key, a term for each pair is faster than matrix products.
_FEW_PAIRS = 8
ChannelBits = Annotated[int, Field(ge=1, le=16)]
_LARGEST_LOG_FEATURE = 20.0
_LEAST_NORMALISER = 0.1


class KernelMixer(AttentionMixer):
    """o_i = sum_j <q_i, k_j> v_j / sum_j <q_i, k_j>, where q and k are features."""

    def __init__(
        self,
        shape: MixerShape,
        *,
        features: FeatureName = "learned",
        key_size: Count | None = None,
        rolls: Count = 1,
    ) -> None:
        feature_map = self.make_feature_map(
            features,
            FeatureShape(
                rank=shape.rank,
                heads=shape.heads,
                seq_len=shape.seq_len,
                key_size=key_size or shape.inputs,
                rolls=rolls,
            ),
        )
        super().__init__(shape, feature_map.size)
        self.feature_map = feature_map
        self._silenced: Bool[Tensor, "heads rank"] | None = None

    def make_feature_map(self, name: FeatureName, shape: FeatureShape) -> FeatureMap:
        return FEATURE_MAPS[name](shape)

    def state_size(self) -> int:
        """The sum of k v^T, and the sum of k if it normalises."""
        columns = (
            self.shape.value_size + 1 if self.feature_map.normalised else self.shape.value_size
        )
        return self.shape.heads * self.shape.rank * columns

    @property
    def equivariant(self) -> bool:
        return not isinstance(self.feature_map, Cosformer)

    @property
    def can_skip_queries(self) -> bool:
        # A subclass may mix in a way of its own.
        return type(self) is KernelMixer and self.equivariant and not self.shape.causal

    def forward(
        self, x: Float[Tensor, "b n w"], mask: Mask, asking: Float[Tensor, "b k w"] | None = None
    ) -> Tensor:
        if asking is None:
            return super().forward(x, mask)
        values = self.split_heads(self.value(x))
        return self.join_heads(self._mix(*self.features(x, mask, asking), values, mask))

    def features(
        self, x: Float[Tensor, "b n w"], mask: Mask, asking: Float[Tensor, "b k w"] | None = None
    ) -> tuple[Features, Features]:
        """Return the features of queries and keys, or their logarithms, in float32 or better."""
        q = widened(self.split_heads(self.query(x if asking is None else asking)))
        k = widened(self.split_heads(self.key(x)))
        with torch.autocast(x.device.type, enabled=False):
            q, k = self.feature_map.of_queries(q), self.feature_map(k)
        if mask is not None:
            k = k.masked_fill(
                ~mask[:, None, :, None], ABSENT if self.feature_map.logarithmic else 0
            )
        if self._silenced is not None:
            k = k.masked_fill(
                self._silenced[:, None, :], ABSENT if self.feature_map.logarithmic else 0
            )
        return q, k

    @property
    def can_cut(self) -> bool:
        return self.feature_map.entrywise

    def cut_into(self, smaller: Self, x: Tensor, mask: Mask, loss: Callable[[], float]) -> None:
        """In each head, drop the features that are missed least: the last few one by one."""
        self._silenced = silenced = torch.zeros(self.shape.heads, self.shape.rank, dtype=torch.bool)

        def loss_without(head: int, feature: int) -> float:
            silenced[head, feature] = True
            found = loss()
            silenced[head, feature] = False
            return found if math.isfinite(found) else math.inf

        try:
            for head in range(self.shape.heads):
                likely = list(range(self.shape.rank))
                measured = len(likely)
                while excess := len(likely) - smaller.shape.rank:
                    likely[:measured] = sorted(likely[:measured], key=partial(loss_without, head))
                    dropped = excess // 2 if excess > _DROPPED_SINGLY else 1
                    silenced[head, likely[:dropped]] = True
                    del likely[:dropped]
                    # After losing just one, only the likeliest few need measuring again.
                    measured = _MEASURED_AGAIN if dropped == 1 else len(likely)
        finally:
            self._silenced = None
        kept = torch.stack([torch.eye(self.shape.rank)[:, ~own] for own in silenced])
        self.project_into(smaller, kept, kept)

    def attend(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        return self._mix(*self.features(x, mask), self.split_heads(self.value(x)), mask)

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n n"]:
        each_key = torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)
        values = each_key.expand(len(x), self.shape.heads, -1, -1)
        return self._mix(*self.features(x, mask), values, mask)

    def _mix(self, q: Features, k: Features, values: Tensor, mask: Mask) -> Tensor:
        phi, v = self.feature_map, widened(values)
        sees_all = mask is None and not self.shape.causal
        if phi.logarithmic and sees_all and q.shape[-2] * k.shape[-2] <= _FEW_PAIRS:
            return pairwise_means(q, k, v).to(values.dtype)
        v = torch.cat([v, torch.ones_like(v[..., :1])], -1)
        if mask is not None:
            v = v * mask[:, None, :, None]
        with torch.autocast(v.device.type, enabled=False):
            sums = (log_kernel_sums if phi.logarithmic else kernel_sums)(q, k, v, self.shape.causal)
        total, normaliser = sums.split([values.shape[-1], 1], -1)
        if not phi.normalised:
            o = total / k.shape[-2]
        elif phi.logarithmic:
            # This normaliser is far from underflow, unless the mask leaves a query no key.
            o = total / normaliser.masked_fill(normaliser == 0, 1)
        elif phi.nonnegative:
            o = total / (normaliser + _SLACK)
        else:
            o = total * (normaliser / (normaliser.square() + _SLACK))
        return o.to(values.dtype)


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
        self,
        shape: MixerShape,
        *,
        channel_bits: ChannelBits = 3,
        values: Count = 2,
        normalise: bool = False,
        **options: Any,
    ) -> None:
        if shape.given_values:
            raise MinrankError(
                "This task supplies the values, and model=sketch makes its own. Use model=kernel."
            )
        # The heads are joined after they widen, so only the values that are sent are narrow.
        super().__init__(replace(shape, value_size=values, join="add"), **options)
        self.shape = shape
        if shape.join == "project":
            self.projection = nn.Linear(shape.heads * shape.value_size, shape.outputs, shape.bias)
        self.bits, self.normalise = channel_bits, normalise
        self.squash: Callable[[Tensor], Tensor] = torch.tanh
        self.widen = nn.Parameter(torch.randn(shape.heads, values, shape.value_size) / values**0.5)

    def state_size(self) -> int:
        """The numbers in the heads' sketches."""
        values = self.widen.shape[1]
        return self.shape.heads * self.shape.rank * (values + 1 if self.normalise else values)

    @property
    def can_cut(self) -> bool:
        return False

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> None:  # type: ignore[override]
        """A quantised head is not linear in its values, so it has no matrix."""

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

    def attend(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        q, k = self.features(x, mask)
        if self.feature_map.logarithmic:
            q, k = (part.clamp(max=_LARGEST_LOG_FEATURE).exp() for part in (q, k))
        sketch = self.sketches(k, self.split_heads(self.value(x)).to(k), mask)
        o = (q[..., None] * sketch).sum(-2) if self.shape.causal else q @ sketch[..., 0, :, :]
        if self.normalise:
            o = o[..., :-1] / (o[..., -1:].abs() + _LEAST_NORMALISER)
        return o.to(self.widen) @ self.widen
