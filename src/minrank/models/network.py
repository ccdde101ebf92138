"""Encoder, then mixers, then readout: the frame that the attention models share."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Whole
from minrank.models.base import Model, rank_measures
from minrank.models.encoders import Encoder, Mask, Positions
from minrank.models.mixers import Mixer, MixerShape, identity_values
from minrank.models.readouts import READOUTS, Readout
from minrank.tasks.base import Signature
from minrank.tasks.bounds import EQUIVARIANT, Traits

_TOKEN_WIDTH, _SHORT_CONVOLUTION, _SMALL_START = 32, 3, 0.01
_SCORES_DIAGNOSED = 2**14
_LONGEST_DIAGNOSED = 1024


class Network(Model):
    """Subclasses write `make_mixer`. Each null argument follows from the task's signature.

    With vectors in and out, the default is one bare layer: the sum over heads of M(X) X V. Earlier
    layers add their output to their input.
    """

    accepts = ("vectors", "bits", "tokens")

    blocks: ClassVar[bool] = False
    """Whether every layer is a transformer block: residuals, LayerNorm and a feed-forward layer."""

    def __init__(
        self,
        *,
        signature: Signature,
        rank: int,
        heads: Count = 1,
        layers: Count = 1,
        width: Count | None = None,
        positions: bool | Positions | None = None,
        readout: Readout | None = None,
        conv: Whole | None = None,
        fixed_values: bool = False,
        causal: bool | None = None,
        bias: bool | None = None,
        init_scale: Positive | None = None,
    ) -> None:
        super().__init__(signature=signature, rank=rank)
        tokens = signature.inputs == "tokens"
        bare = signature.inputs == signature.outputs == "vectors" and not self.blocks
        self.heads = heads
        self.causal = signature.causal if causal is None else causal
        self.conv = _SHORT_CONVOLUTION * signature.adjacent if conv is None else conv
        if positions is None:
            positions = tokens and not self.conv
        if isinstance(positions, bool):
            positions = "none" if not positions else "learned" if tokens else "one_hot"
        self.readout_kind = readout or (
            "none" if bare else "query" if signature.inputs == "bits" else "linear"
        )
        bias = (signature.affine or not bare) if bias is None else bias

        self.encoder = Encoder(
            signature, width or (_TOKEN_WIDTH if tokens else None), positions, self.conv
        )
        size, direct = self.encoder.size, self.readout_kind == "none" and not self.blocks
        small = bare and layers == 1 and not width
        if signature.given_values and not (
            small and direct and positions == "none" and not self.conv
        ):
            raise MinrankError(
                "This task supplies the values, so it needs one bare attention layer: no block, "
                "layers, width, positions, conv or readout."
            )
        self.is_bare = small and direct and heads == 1 and positions == "none" and not self.conv
        """Whether this is just M(X) X V, with or without biases."""
        self.mixers = nn.ModuleList(
            self.make_mixer(
                MixerShape(
                    inputs=size,
                    values=signature.output_size if direct and layer == layers - 1 else size,
                    rank=rank,
                    heads=heads,
                    causal=self.causal,
                    bias=bias,
                    given_values=signature.given_values,
                    init_scale=init_scale or (_SMALL_START if small else 0.5 / size**0.5),
                )
            )
            for layer in range(layers)
        )
        for mixer in self.mixers if fixed_values else ():
            if isinstance(value := mixer.value, nn.Linear):
                value.weight = identity_values(value.in_features, value.out_features)
        self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in range(layers * self.blocks))
        self.feed_forwards = nn.ModuleList(_feed_forward(size) for _ in range(layers * self.blocks))
        self.offset = nn.Parameter(torch.zeros(signature.output_size)) if direct and bias else None
        mixed = size if self.blocks else heads * size
        kind = "linear" if self.readout_kind == "none" else self.readout_kind
        self.readout = None if direct else READOUTS[kind](mixed, size, signature.output_size)

    def make_mixer(self, shape: MixerShape) -> Mixer:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        encoded, mask = self.encoder(x)
        *_, (h, seen) = self._stream(encoded, mask)
        o: Float[Tensor, "b heads n v"] = self.mixers[-1](seen, mask)
        if self.readout is None:
            y = _sum_heads(o) if self.offset is None else _sum_heads(o) + self.offset
        elif self.blocks:
            y = self.readout(self._add(len(self.mixers) - 1, h, o), encoded)
        else:
            y = self.readout(o.transpose(-2, -3).flatten(-2), h)
        return _pool(y, mask) if self.signature.per_sequence else y

    @property
    def single_affine_head(self) -> bool:
        """Whether tokens meet in just one head, whose output the prediction is affine in."""
        one = self.heads == len(self.mixers) == 1 and self.conv <= 1
        return one and not self.blocks and self.readout_kind != "mlp"

    @property
    def traits(self) -> Traits:
        ordered = self.causal or self.conv > 1 or self.encoder.positions != "none"
        return Traits(rank=self.rank, classes=frozenset(() if ordered else [EQUIVARIANT]))

    def activations(self) -> int:
        n, size = self.signature.seq_len, self.encoder.size
        layer = self.heads * (n + self.rank + size) + 4 * size * self.blocks
        outputs = self.signature.output_size * (
            self.heads * size if self.readout_kind == "query" else 1
        )
        return 4 * n * (len(self.mixers) * layer + outputs)

    def spectrum(self) -> Float[Tensor, "heads k"]:
        return torch.cat([m.kernel_spectrum() for m in self.mixers if isinstance(m, Mixer)])

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """The ranks of the kernel and of the realised mixer, the largest of any head."""
        n = self.signature.seq_len
        encoded, mask = self.encoder(x[: max(1, _SCORES_DIAGNOSED // n**2)])
        realised = []
        for mixer, (_, seen) in zip(self.mixers, self._stream(encoded, mask), strict=True):
            assert isinstance(mixer, Mixer)
            if n <= _LONGEST_DIAGNOSED:
                realised.append(torch.linalg.svdvals(mixer.matrix(seen, mask).cpu().nan_to_num()))
        measured = super().diagnostics(x)
        return measured | (rank_measures(torch.cat(realised, dim=1), "mixer_") if realised else {})

    def _stream(self, h: Tensor, mask: Mask) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each layer, the residual stream before it and what its mixer sees of that."""
        for layer, mixer in enumerate(self.mixers):
            seen = self.norms[layer](h) if self.blocks else h
            yield h, seen
            if layer < len(self.mixers) - 1:
                h = self._add(layer, h, mixer(seen, mask))

    def _add(self, layer: int, h: Tensor, o: Tensor) -> Tensor:
        h = h + _sum_heads(o)
        return h + self.feed_forwards[layer](h) if self.blocks else h


def _feed_forward(size: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size)
    )


def _sum_heads(o: Float[Tensor, "b heads n v"]) -> Float[Tensor, "b n v"]:
    return o.sum(-3) if o.shape[-3] > 1 else o.squeeze(-3)


def _pool(y: Float[Tensor, "b n e"], mask: Mask) -> Float[Tensor, "b e"]:
    if mask is None:
        return y.mean(-2)
    return (y * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)
