"""Dense attention, whose kernel K = W_Q W_K^T has rank at most `rank`."""

from dataclasses import replace

from minrank.models.mixers import DenseMixer, Mixer, MixerShape
from minrank.models.network import Network
from minrank.tasks.bounds import LOW_RANK_OUTPUT, Traits
from minrank.theory.attention import linear_mixer, softmax_mixer


class _Dense(Network):
    @property
    def full_rank(self) -> int:
        return self.encoder.size - self.signature.output_size * self.signature.given_values


class LinearAttention(_Dense):
    """(X W_Q) (X W_K)^T X V / seq_len."""

    def make_mixer(self, shape: MixerShape) -> Mixer:
        return DenseMixer(shape, linear_mixer, key_bias=True)

    @property
    def traits(self) -> Traits:
        traits = super().traits
        if not self.is_bare:
            return traits
        low_rank = [] if self.causal or self.offset is not None else [LOW_RANK_OUTPUT]
        return replace(traits, classes=traits.classes.union(low_rank), family="linear_qk")


class SoftmaxAttention(_Dense):
    """softmax(X W_Q (X W_K)^T) X V."""

    def make_mixer(self, shape: MixerShape) -> Mixer:
        # A bias on keys would add the same number to a whole row of scores.
        return DenseMixer(shape, softmax_mixer, key_bias=False)

    @property
    def traits(self) -> Traits:
        return replace(super().traits, family="softmax" if self.is_bare else None)


class Block(SoftmaxAttention):
    """Softmax attention with residuals, LayerNorm and a feed-forward layer."""

    blocks = True
