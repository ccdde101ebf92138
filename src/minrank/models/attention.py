"""Dense attention, whose kernel K = W_Q W_K^T has rank at most `rank`."""

from typing import Any, Literal

from minrank.models.mixers import DenseMixer, Mixer, MixerShape, identity_values
from minrank.models.network import Network
from minrank.theory.attention import linear_mixer, softmax_mixer


class _Dense(Network):
    def __init__(
        self, *, values: Literal["learned", "identity"] = "learned", **options: Any
    ) -> None:
        super().__init__(**options)
        for mixer in self.mixers if values == "identity" else ():
            assert isinstance(mixer, Mixer)
            mixer.value.weight = identity_values(mixer.value.in_features, mixer.value.out_features)

    @property
    def full_rank(self) -> int:
        return self.encoder.size


class LinearAttention(_Dense):
    """(X W_Q) (X W_K)^T X V / seq_len."""

    def make_mixer(self, shape: MixerShape) -> Mixer:
        return DenseMixer(shape, linear_mixer, key_bias=True)


class SoftmaxAttention(_Dense):
    """softmax(X W_Q (X W_K)^T) X V."""

    def make_mixer(self, shape: MixerShape) -> Mixer:
        # A bias on keys would add the same number to a whole row of scores.
        return DenseMixer(shape, softmax_mixer, key_bias=False)


class Block(SoftmaxAttention):
    """Softmax attention with residuals, LayerNorm and a feed-forward layer."""

    blocks = True
