"""Attention as a model of its own: dense, through a kernel, or through quantised sketches.

In dense attention, K = W_Q W_K^T has rank at most `rank`. In the others, a head has `rank` features.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from minrank.limits import Count
from minrank.models.backbone import Backbone
from minrank.models.mixers.attention import LinearMixer, SoftmaxMixer
from minrank.models.mixers.base import Mixer, MixerShape
from minrank.models.mixers.feature_maps import FEATURE_MAPS, FeatureName
from minrank.models.mixers.kernel import ChannelBits, KernelMixer, SketchMixer
from minrank.signature import LOW_RANK_OUTPUT, NONNEGATIVE_KERNEL, Traits


class _Dense(Backbone):
    @property
    def full_rank(self) -> int | None:
        given = self.signature.output_size if self.signature.given_values else 0
        return self.encoder.size - given


class LinearAttention(_Dense):
    """(X W_Q) (X W_K)^T X V / seq_len."""

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        return LinearMixer(shape)

    @property
    def traits(self) -> Traits:
        traits = super().traits
        if not self.is_bare:
            return traits
        low_rank = [] if self.causal or self.offset is not None else [LOW_RANK_OUTPUT]
        return replace(traits, classes=traits.classes.union(low_rank), family="linear_qk")


class SoftmaxAttention(_Dense):
    """softmax(X W_Q (X W_K)^T) X V."""

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        return SoftmaxMixer(shape)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, family="softmax" if self.is_sum_of_heads else None)


class Block(SoftmaxAttention):
    """Softmax attention with residuals, LayerNorm and a feed-forward layer."""

    blocks_by_default = True


class _FeatureBackbone(Backbone):
    """Its heads expand their queries and keys to `rank` features."""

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

    @property
    def feature_options(self) -> dict[str, Any]:
        return {"features": self.features, "key_size": self.key_size, "rolls": self.rolls}

    def activations(self) -> int:
        n, size = self.signature.seq_len, self.encoder.size
        head = 2 * (self.rank + size)
        if self.causal:
            # It also keeps the pairs within each chunk, and a sketch for each chunk.
            head += 64 + self.rank * (8 + size // 8)
        slopes = self.heads * size if self.readout_kind == "query" else 1
        token = len(self.mixers) * self.heads * head + slopes * self.signature.output_size
        return 4 * n * (token + len(self.mixers) * self.heads * self.rank * size // max(n, 16))


class KernelAttention(_FeatureBackbone):
    """Normalised kernel attention. `rank` counts the expanded features."""

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        return KernelMixer(shape, **self.feature_options)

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


class Sketch(_FeatureBackbone):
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

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        return SketchMixer(
            shape,
            channel_bits=self.channel_bits,
            values=self.values,
            normalise=self.normalise,
            **self.feature_options,
        )

    @property
    def transcript_bits(self) -> int | None:
        """None if a convolution, or pooling, also carries unquantised numbers between tokens."""
        if self.conv > 1 or self.signature.per_sequence:
            return None
        return self._numbers_sent() * self.channel_bits

    @property
    def traits(self) -> Traits:
        return replace(super().traits, transcript_bits=self.transcript_bits)

    def activations(self) -> int:
        return super().activations() + 12 * self._numbers_sent()

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        return {} if self.transcript_bits is None else {"transcript_bits": self.transcript_bits}

    def _numbers_sent(self) -> int:
        """A causal head sends a sketch for each prefix."""
        numbers = sum(layer.mixer.state_size() for layer in self.backbone_layers)
        return numbers * self.signature.seq_len if self.causal else numbers
