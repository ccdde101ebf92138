"""A small causal language model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.limits import Count
from minrank.models.attention import Block
from minrank.models.mixers import DenseMixer, Mixer, MixerShape
from minrank.theory.attention import Keys, Scores, softmax_mixer
from minrank.theory.spectra import RANK_MEASURES
from minrank.theory.structure import split_attention

# The scale of the learned positions. Larger tokens would drown them for hundreds of steps.
_EMBEDDING_SCALE = 0.1
_TEXTS_COMPARED = 4


class LanguageModel(Block):
    """Transformer blocks over tokens, with `rank` as the query-key size of every head."""

    accepts = ("tokens",)  # type: ignore[assignment]

    def __init__(
        self,
        *,
        heads: Count = 2,
        layers: Count = 2,
        width: Count = 64,
        causal: bool = True,
        **options: Any,
    ) -> None:
        if not causal:
            raise MinrankError(
                "model=lm with model.causal=false could read the token that it must predict. "
                "Remove the key, or use model=block."
            )
        super().__init__(heads=heads, layers=layers, width=width, causal=True, **options)
        for table in self.encoder.embed.parameters():
            nn.init.normal_(table, std=_EMBEDDING_SCALE)

    def make_mixer(self, shape: MixerShape) -> Mixer:
        # Unscaled scores saturate in the first steps, the sooner the larger the rank. The scale
        # follows the width and not the rank, so that ranks still nest.
        return DenseMixer(shape, partial(_scaled_softmax, shape.inputs**-0.5), key_bias=False)

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """Also the mean over all heads of the kernel's ranks, and of where attention goes."""
        encoded, mask = self.encoder(x[:_TEXTS_COMPARED])
        spectra, matrices = [], []
        for mixer, (_, seen) in zip(self.mixers, self._stream(encoded, mask), strict=True):
            assert isinstance(mixer, Mixer)
            spectra.append(mixer.kernel_spectrum())
            matrices.append(mixer.matrix(seen, mask))
        means = {f"mean_{name}": rank(torch.cat(spectra)) for name, rank in RANK_MEASURES.items()}
        # Position is told from content by comparing texts.
        if len(encoded) > 1:
            shares, _ = split_attention(torch.cat(matrices, dim=1))
            means |= {f"{part}_share": share for part, share in shares.items()}
        return super().diagnostics(x) | {k: v.float().mean().item() for k, v in means.items()}


def _scaled_softmax(scale: float, scores: Scores, causal: bool, keys: Keys) -> Scores:
    return softmax_mixer(scale * scores, causal, keys)
