"""A small causal language model."""

from typing import Any

import torch
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.limits import Count
from minrank.models.attention import Block
from minrank.models.hybrid import Hybrid
from minrank.models.mixers.attention import SoftmaxMixer
from minrank.models.mixers.base import Mixer, MixerShape
from minrank.theory.attention import split_attention
from minrank.theory.spectra import RANK_MEASURES

# The scale of the learned positions. Larger tokens would drown them for hundreds of steps.
_EMBEDDING_SCALE = 0.1
_TEXTS_COMPARED = 4


class LanguageModel(Hybrid, Block):
    """Transformer blocks over tokens, with `rank` as the query-key size of every head."""

    accepts = ("tokens",)  # type: ignore[assignment]

    def __init__(
        self,
        *,
        heads: Count = 2,
        layers: Count = 2,
        width: Count = 64,
        causal: bool = True,
        mixers: list[str] | None = None,
        **options: Any,
    ) -> None:
        if not causal:
            raise MinrankError(
                "model=lm with model.causal=false could read the token that it must predict. "
                "Remove the key, or use model=block."
            )
        mixers = ["softmax"] if mixers is None else mixers
        super().__init__(
            mixers=mixers, heads=heads, layers=layers, width=width, causal=True, **options
        )
        for table in self.encoder.embed.parameters():
            nn.init.normal_(table, std=_EMBEDDING_SCALE)

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        mixer = super().make_mixer(shape, layer)
        if isinstance(mixer, SoftmaxMixer):
            # Unscaled scores saturate in the first steps, the sooner the larger the rank. The scale
            # follows the width and not the rank, so that ranks still nest.
            mixer.scale = shape.inputs**-0.5
        return mixer

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """Also the mean over all heads of the kernel's ranks, and of where attention goes."""
        means = {}
        if (spectrum := self.spectrum()) is not None:
            means = {f"mean_{name}": rank(spectrum) for name, rank in RANK_MEASURES.items()}
        # Position is told from content by comparing texts.
        if len(x) > 1 and (matrices := self.matrices(x[:_TEXTS_COMPARED])):
            shares, _ = split_attention(torch.cat(matrices, dim=1))
            means |= {f"{part}_share": share for part, share in shares.items()}
        return super().diagnostics(x) | {k: v.float().mean().item() for k, v in means.items()}
