"""Models whose layers each have the mixer that `model.mixers` names, and the table of those names."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from minrank.constructors import mixer_name, parameters, resolve
from minrank.errors import MinrankError, did_you_mean
from minrank.limits import Count
from minrank.models.backbone import Backbone
from minrank.models.mixers.attention import LinearMixer, SlidingWindow, SoftmaxMixer
from minrank.models.mixers.base import Mixer, MixerShape
from minrank.models.mixers.kernel import KernelMixer, SketchMixer
from minrank.models.mixers.recurrent import RecurrentMixer
from minrank.models.mixers.rules import DeltaNet, GatedDeltaNet, Gla, Kda, Mamba2, RetNet
from minrank.theory.attention import split_attention
from minrank.theory.spectra import RANK_MEASURES

MIXERS: dict[str, type[Mixer]] = {
    "softmax": SoftmaxMixer,
    "linear_qk": LinearMixer,
    "kernel": KernelMixer,
    "sketch": SketchMixer,
    "window": SlidingWindow,
    "retnet": RetNet,
    "gla": Gla,
    "mamba2": Mamba2,
    "deltanet": DeltaNet,
    "gated_deltanet": GatedDeltaNet,
    "kda": Kda,
}
# The scale of the learned positions. Larger tokens would drown them for hundreds of steps.
_EMBEDDING_SCALE = 0.1
_TEXTS_COMPARED = 4


def find_mixer(name: str | type[Mixer]) -> type[Mixer]:
    """Return a built-in mixer by its name, or a user's by its `module.Class`."""
    found: object = MIXERS.get(mixer_name(name), name) if isinstance(name, str) else name
    if isinstance(found, str) and "." in found:
        with suppress(ImportError, AttributeError, ValueError):
            found = resolve(found)
    if isinstance(found, type) and issubclass(found, Mixer):
        return found
    raise MinrankError(
        f"model.mixers has {name}, which is not a mixer.{did_you_mean(str(name), MIXERS)} The choices "
        f"are {', '.join(MIXERS)}, or the module.Class of a minrank.Mixer that can be imported."
    )


class Hybrid(Backbone):
    """Blocks with the listed mixers, in turn. Each mixer gets the keys that its constructor takes."""

    blocks_by_default = True

    def __init__(
        self,
        *,
        mixers: Sequence[str] = ("kernel", "softmax"),
        layers: Count | None = None,
        causal: bool | None = None,
        **options: Any,
    ) -> None:
        self.mixer_classes = [find_mixer(name) for name in mixers]
        layers = layers or len(mixers)
        if not mixers or layers % len(mixers):
            raise MinrankError(
                f"model.mixers lists {len(mixers)} and model.layers is {layers}. List at least one "
                "mixer, and leave model.layers out or make it a multiple of their number."
            )
        for cls in self.mixer_classes:
            if cls.always_causal:
                if causal is False:
                    raise MinrankError(
                        f"{cls.__name__} only looks back. Remove model.causal=false."
                    )
                causal = True
        taken = {key for cls in self.mixer_classes for key in _keys(cls)}
        self.mixer_options = {key: value for key, value in options.items() if key in taken}
        # A key that the backbone and a mixer both take goes to both.
        for key in taken - parameters(Backbone).keys():
            options.pop(key, None)
        recurrent = [cls for cls in self.mixer_classes if issubclass(cls, RecurrentMixer)]
        # A recurrence tells the order of tokens at any length, which learned positions do not.
        if recurrent and options.get("positions") is None:
            options["positions"] = "none"
        # Mixers with a convolution of their own need none in the encoder.
        taps = self.mixer_options.get("taps")
        convolving = [cls for cls in recurrent if (cls.usual_taps if taps is None else taps) > 1]
        if convolving == self.mixer_classes and options.get("conv") is None:
            options["conv"] = 0
        super().__init__(layers=layers, causal=causal, **options)

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        cls = self.mixer_classes[layer % len(self.mixer_classes)]
        return cls(shape, **{k: v for k, v in self.mixer_options.items() if k in _keys(cls)})

    def built_arguments(self) -> dict[str, Any]:
        taps = [mixer.tap_count for mixer in self.mixers if isinstance(mixer, RecurrentMixer)]
        return super().built_arguments() | ({"taps": max(taps)} if taps else {})

    @property
    def full_rank(self) -> int | None:
        """Only scores that are bilinear in the tokens gain nothing from a rank past the width."""
        if not all(issubclass(cls, SoftmaxMixer | LinearMixer) for cls in self.mixer_classes):
            return None
        given = self.signature.output_size if self.signature.given_values else 0
        return self.encoder.size - given


def _keys(mixer: type) -> set[str]:
    return parameters(mixer).keys() - {"shape"}


class LanguageModel(Hybrid):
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
            fractions, _ = split_attention(torch.cat(matrices, dim=1))
            means |= {f"{part}_share": value for part, value in fractions.items()}
        return super().diagnostics(x) | {k: v.float().mean().item() for k, v in means.items()}
