"""Normalised kernel attention with `rank` features in each head."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.limits import Count
from minrank.models.encoders import Mask
from minrank.models.features import FEATURE_MAPS, FeatureMap, FeatureName, Features, FeatureShape
from minrank.models.mixers import Mixer, MixerShape
from minrank.models.network import Network
from minrank.tasks.bounds import EQUIVARIANT, LOW_RANK_OUTPUT, NONNEGATIVE_KERNEL, Traits
from minrank.theory.kernel_sums import ABSENT, kernel_sums, log_kernel_sums

# Added to a normaliser that can vanish. A clamp would take the head out of the three-token theorem.
_SLACK = 1e-6


class KernelMixer(Mixer):
    """o_i = sum_j <q_i, k_j> v_j / sum_j <q_i, k_j>, where q and k are features."""

    def __init__(self, shape: MixerShape, feature_map: FeatureMap) -> None:
        super().__init__(shape, feature_map.size)
        self.feature_map = feature_map

    def features(self, x: Float[Tensor, "b n w"], mask: Mask) -> tuple[Features, Features]:
        """Return the features of queries and keys, or their logarithms, in float32 or better."""
        q, k = (_widened(self.by_head(project(x))) for project in (self.query, self.key))
        with torch.autocast(x.device.type, enabled=False):
            q, k = self.feature_map.of_queries(q), self.feature_map(k)
        if mask is not None:
            k = k.masked_fill(~mask[:, None, :, None], ABSENT * self.feature_map.logarithmic)
        return q, k

    def forward(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        return self._attend(x, self.by_head(self.value(x)), mask)

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n n"]:
        each_key = torch.eye(x.shape[-2], dtype=x.dtype, device=x.device)
        return self._attend(x, each_key.expand(len(x), self.shape.heads, -1, -1), mask)

    def _attend(self, x: Tensor, values: Tensor, mask: Mask) -> Tensor:
        q, k = self.features(x, mask)
        phi, v = self.feature_map, _widened(values)
        v = torch.cat([v, torch.ones_like(v[..., :1])], -1)
        if mask is not None:
            v = v * mask[:, None, :, None]
        with torch.autocast(x.device.type, enabled=False):
            sums = (log_kernel_sums if phi.logarithmic else kernel_sums)(q, k, v, self.shape.causal)
        total, normaliser = sums.split([values.shape[-1], 1], -1)
        if not phi.normalised:
            o = total / x.shape[-2]
        elif phi.logarithmic:
            # This normaliser is at least 1, unless the mask leaves a query no key.
            o = total / (normaliser + (normaliser == 0))
        elif phi.nonnegative:
            o = total / (normaliser + _SLACK)
        else:
            o = total * (normaliser / (normaliser.square() + _SLACK))
        return o.to(values.dtype)


class FeatureNetwork(Network):
    """A network whose heads expand their queries and keys to `rank` features."""

    def __init__(
        self,
        *,
        features: FeatureName = "learned",
        key_size: Count | None = None,
        rolls: Count = 1,
        **options: Any,
    ) -> None:
        self.features, self.key_size, self.rolls = features, key_size, rolls
        super().__init__(**options)

    def feature_shape(self, shape: MixerShape) -> FeatureShape:
        return FeatureShape(
            rank=shape.rank,
            heads=shape.heads,
            seq_len=self.signature.seq_len,
            key_size=self.key_size or shape.inputs,
            rolls=self.rolls,
        )

    def make_feature_map(self, shape: MixerShape) -> FeatureMap:
        return FEATURE_MAPS[self.features](self.feature_shape(shape))

    @property
    def traits(self) -> Traits:
        ordered = {EQUIVARIANT} if self.features == "cosformer" else set()
        return Traits(rank=self.rank, classes=super().traits.classes - ordered)

    def activations(self) -> int:
        n, size = self.signature.seq_len, self.encoder.size
        # A causal head also keeps the pairs within each chunk, and a sketch for each chunk.
        head = 2 * (self.rank + size) + self.causal * (64 + self.rank * (8 + size // 8))
        slopes = self.heads * size if self.readout_kind == "query" else 1
        token = len(self.mixers) * self.heads * head + slopes * self.signature.output_size
        return 4 * n * (token + len(self.mixers) * self.heads * self.rank * size // max(n, 16))


class KernelAttention(FeatureNetwork):
    """Kernel attention, computed through its sketch. `rank` counts the expanded features."""

    def make_mixer(self, shape: MixerShape) -> Mixer:
        return KernelMixer(shape, self.make_feature_map(shape))

    @property
    def traits(self) -> Traits:
        classes = set(super().traits.classes)
        # Pooling over positions is a second place where tokens meet.
        if self.single_affine_head and not self.signature.per_sequence:
            if FEATURE_MAPS[self.features].nonnegative:
                classes.add(NONNEGATIVE_KERNEL)
            if self.readout is None and self.offset is None and not self.causal:
                classes.add(LOW_RANK_OUTPUT)
        return Traits(rank=self.rank, classes=frozenset(classes))


def _widened(x: Tensor) -> Tensor:
    """Half precision would lose a long sum's later terms, and overflow on products."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
