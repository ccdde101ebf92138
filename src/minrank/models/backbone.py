"""An encoder, a list of layers and a readout: the frame around every mixer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from minrank.errors import MinrankError, counted
from minrank.limits import Count, Positive, Probability, Whole
from minrank.models.base import Model, rank_measures
from minrank.models.forecaster import OverLinear, Patches
from minrank.models.mixers.attention import AttentionMixer, identity_values
from minrank.models.mixers.base import Mask, Mixer, MixerShape
from minrank.signature import EQUIVARIANT, Signature, Traits

Positions = Literal["none", "one_hot", "learned"]
Readout = Literal["none", "linear", "query", "mlp"]
_TOKEN_WIDTH, _SHORT_CONVOLUTION, _SMALL_START = 32, 3, 0.01
_WORD_SCALE = 0.02
_SCORES_DIAGNOSED = 2**14
_LONGEST_DIAGNOSED = 1024


class Encoder(nn.Module):
    """Embeds tokens, maps bits to -1 and 1, and leaves vectors alone unless `width` is set."""

    def __init__(
        self, signature: Signature, width: int | None, positions: Positions, conv: int
    ) -> None:
        super().__init__()
        self.signature, self.positions = signature, positions
        if positions != "none":
            signature.require_no_longer(f"model.positions={positions}", "Set model.positions=none.")
        self.width = size = width or signature.input_size
        self.embed: nn.Module = nn.Identity()
        if signature.inputs == "tokens":
            self.embed = nn.Embedding(signature.input_size, size)
            if signature.sentences:
                # A rare word would keep its random start, and be remembered by that.
                nn.init.normal_(self.embed.weight, std=_WORD_SCALE)
        elif signature.horizon:
            self.embed = Patches(signature, size)
        elif width:
            self.embed = nn.Linear(signature.input_size, size)
        self.taps = nn.Parameter(torch.randn(conv, size) / conv**0.5) if conv else None
        place_scale = _WORD_SCALE if signature.sentences else 0.1
        self.place = (
            nn.Parameter(place_scale * torch.randn(signature.seq_len, size))
            if positions == "learned"
            else None
        )
        self.size = size + signature.seq_len if positions == "one_hot" else size

    def forward(self, x: Tensor) -> tuple[Float[Tensor, "b n w"], Mask]:
        x, mask = unpad(x, self.signature)
        h = self.embed(
            2 * x.to(torch.get_default_dtype()) - 1 if self.signature.inputs == "bits" else x
        )
        n = h.shape[-2]
        if self.taps is not None:
            seen = h if mask is None else h * mask[..., None]
            padded = nn.functional.pad(seen, (0, 0, len(self.taps) - 1, 0))
            h = sum(tap * padded[..., shift : shift + n, :] for shift, tap in enumerate(self.taps))
        if self.place is not None:
            h = h + self.place[:n]
        if self.positions == "one_hot":
            places = torch.eye(n, self.signature.seq_len, dtype=h.dtype, device=h.device)
            h = torch.cat([h, places.expand(*h.shape[:-1], -1)], dim=-1)
        return h, mask


def unpad(x: Tensor, signature: Signature) -> tuple[Tensor, Mask]:
    """Take apart the inputs and the mask that `Signature.padded` packs together."""
    if not signature.padded:
        return x, None
    if signature.inputs == "tokens":
        return x.clamp(min=0), x >= 0
    return x[..., :-1], x[..., -1] > 0


class LinearReadout(nn.Module):
    """W [o, x] + b."""

    def __init__(self, mixed: int, token: int, outputs: int) -> None:
        super().__init__()
        self.layers: nn.Module = nn.Linear(mixed + token, outputs)

    def forward(
        self, o: Float[Tensor, "b n v"], x: Float[Tensor, "b n w"]
    ) -> Float[Tensor, "b n e"]:
        y: Tensor = self.layers(torch.cat([o, x], dim=-1))
        return y


class MlpReadout(LinearReadout):
    """One hidden layer on [o, x]. It is not affine in o."""

    def __init__(self, mixed: int, token: int, outputs: int) -> None:
        hidden = 4 * max(mixed, token)
        super().__init__(mixed, token, hidden)
        self.layers = nn.Sequential(self.layers, nn.GELU(), nn.Linear(hidden, outputs))


class QueryReadout(nn.Module):
    """<a(x), o> + b(x): affine in o, with coefficients that are affine in the query."""

    def __init__(self, mixed: int, token: int, outputs: int) -> None:
        super().__init__()
        self.slope, self.offset = nn.Linear(token, outputs * mixed), nn.Linear(token, outputs)

    def forward(
        self, o: Float[Tensor, "b n v"], x: Float[Tensor, "b n w"]
    ) -> Float[Tensor, "b n e"]:
        slope = self.slope(x).unflatten(-1, (-1, o.shape[-1]))
        y: Tensor = (slope * o[..., None, :]).sum(-1) + self.offset(x)
        return y


READOUTS = {"linear": LinearReadout, "query": QueryReadout, "mlp": MlpReadout}


@dataclass(frozen=True)
class Layer:
    """A mixer. In a block, a LayerNorm comes before it and a feed-forward network after."""

    mixer: Mixer
    norm: nn.Module | None = None
    feed_forward: nn.Module | None = None
    attends: bool = True

    def mixer_input(self, h: Tensor) -> Tensor:
        return h if self.norm is None else self.norm(h)

    def mix(self, h: Tensor, mask: Mask) -> Tensor:
        x = self.mixer_input(h)
        if self.attends:
            return self.mixer(x, mask)
        # Each token is a sequence of its own, so it keeps the path through its own value.
        return self.mixer(x.flatten(0, 1)[:, None], None).reshape(*x.shape[:2], -1)

    def __call__(self, h: Tensor, mask: Mask, dropout: nn.Module) -> Tensor:
        """Return the residual stream `h` after this layer."""
        h = h + dropout(self.mix(h, mask))
        return h if self.feed_forward is None else h + dropout(self.feed_forward(h))


class Backbone(Model):
    """Subclasses write `make_mixer`. conf/model/softmax.yaml explains each argument.

    A null argument follows from the task's signature. With vectors in and out, the default is one
    bare layer: the mixer's output is the prediction. Earlier layers add their output to their input.
    """

    accepts = ("vectors", "bits", "tokens")

    blocks_by_default: ClassVar[bool] = False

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
        value_size: Count | None = None,
        blocks: bool | None = None,
        dropout: Probability = 0.0,
        attention: bool | None = None,
    ) -> None:
        super().__init__(signature=signature, rank=rank)
        self.heads = heads
        self.has_blocks = self.blocks_by_default if blocks is None else blocks
        self.causal = signature.causal if causal is None else causal
        if conv is None:
            conv = _SHORT_CONVOLUTION if signature.adjacent else 0
        self.conv = conv
        regression = signature.inputs == signature.outputs == "vectors"
        regression = regression and not (self.has_blocks or signature.horizon)
        self.readout_kind = readout or _default_readout(signature, regression)
        if bias is None:
            bias = signature.affine or not regression
        if width is None and (signature.inputs == "tokens" or signature.horizon):
            width = _TOKEN_WIDTH

        # A seed gives the same model only while the parts draw their weights in this order.
        self.encoder = Encoder(signature, width, _positions(positions, signature, conv), conv)
        self.stream_dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        size, direct = self.encoder.size, self.readout_kind == "none" and not self.has_blocks
        small = regression and layers == 1 and not width
        unencoded = self.encoder.positions == "none" and not conv
        if signature.given_values and not (small and direct and unencoded and value_size is None):
            raise MinrankError(
                "This task supplies the values, so it needs one bare attention layer: no block, "
                "layers, width, positions, conv, value_size or readout."
            )
        self.is_sum_of_heads = small and direct and unencoded and attention is not False
        self.is_bare = self.is_sum_of_heads and heads == 1 and value_size is None
        """Whether this is just M(X) X V, with or without biases."""
        mixers = []
        for layer in range(layers):
            values, outputs, join = self._mixer_outputs(value_size, is_last=layer == layers - 1)
            shape = MixerShape(
                inputs=size,
                outputs=outputs,
                rank=rank,
                value_size=values,
                heads=heads,
                seq_len=signature.seq_len,
                causal=self.causal,
                bias=bias,
                init_scale=init_scale or (_SMALL_START if small else 0.5 / size**0.5),
                join=join,
                given_values=signature.given_values,
                adjacent=signature.adjacent,
            )
            mixers.append(self.make_mixer(shape, layer))
            if fixed_values:
                _fix_values(mixers[-1])
        # These lists name the weights in checkpoints, and fix their order in an optimizer's state.
        self.mixers = nn.ModuleList(mixers)
        make_layer = partial(Layer, attends=attention is not False)
        if self.has_blocks:
            self.norms = nn.ModuleList(nn.LayerNorm(size) for _ in mixers)
            self.feed_forwards = nn.ModuleList(_feed_forward(size) for _ in mixers)
            self.backbone_layers = list(map(make_layer, mixers, self.norms, self.feed_forwards))
        else:
            self.backbone_layers = list(map(make_layer, mixers))
        self.offset = nn.Parameter(torch.zeros(signature.output_size)) if direct and bias else None
        kind = "linear" if self.readout_kind == "none" else self.readout_kind
        self.readout = None if direct else READOUTS[kind](outputs, size, signature.output_size)
        self.over_linear = OverLinear(signature) if signature.horizon else None
        if signature.horizon and self.readout is not None:
            *_, output = self.readout.modules()
            for weight in output.parameters():
                nn.init.zeros_(weight)

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        raise NotImplementedError

    def _mixer_outputs(
        self, value_size: int | None, is_last: bool
    ) -> tuple[int, int, Literal["add", "concatenate", "project"]]:
        """Return the size of a head's values, the width of the mixer's output, and how they join."""
        outputs = self.encoder.size
        if is_last and not self.has_blocks:
            if self.readout_kind != "none":
                values = value_size or self.encoder.size
                return values, self.heads * values, "concatenate"
            outputs = self.signature.output_size
        # Values of the full width hold their own output projection.
        return (outputs, outputs, "add") if value_size is None else (value_size, outputs, "project")

    def forward(self, x: Tensor, at: Int[Tensor, "b k"] | None = None) -> Tensor:
        """Return a prediction for each position, or only for those that `at` lists."""
        encoded, mask = self.encoder(x)
        h = encoded = self.stream_dropout(encoded)
        *earlier, last = self.backbone_layers
        for layer in earlier:
            h = layer(h, mask, self.stream_dropout)
        if self.over_linear is not None:
            at = torch.full((len(x), 1), x.shape[1] - 1, device=x.device)
        token = _only(encoded if self.has_blocks else h, at)
        if self.has_blocks:
            o = _only(last(h, mask, self.stream_dropout), at)
        elif self.over_linear is not None:
            o = last.mixer.last_output(h if last.attends else token)
        elif at is not None and last.attends and last.mixer.can_skip_queries:
            o = last.mixer(h, mask, token)
        else:
            o = _only(last.mix(h, mask), at)
        y = o if self.readout is None else self.readout(o, token)
        if self.offset is not None:
            y = y + self.offset
        if self.over_linear is not None:
            return self.over_linear.forward(x, y[:, 0])
        return _pool(y, mask) if self.signature.per_sequence else y

    @property
    def single_affine_head(self) -> bool:
        """Whether tokens meet in just one head, whose output the prediction is affine in."""
        one = (
            self.heads == len(self.mixers) == 1
            and self.conv <= 1
            and self.backbone_layers[0].attends
        )
        return one and not self.has_blocks and self.readout_kind != "mlp"

    @property
    def traits(self) -> Traits:
        ordered = self.causal or self.conv > 1 or self.encoder.positions != "none"
        ordered = ordered or self.over_linear is not None
        if ordered or not all(layer.mixer.equivariant for layer in self.backbone_layers):
            return Traits(rank=self.rank)
        return Traits(rank=self.rank, classes=frozenset([EQUIVARIANT]))

    def activations(self) -> int:
        n, size = self.signature.seq_len, self.encoder.size
        layers = sum(layer.mixer.activations() for layer in self.backbone_layers)
        if self.has_blocks:
            layers += 4 * size * len(self.mixers)
        if isinstance(self.encoder.embed, Patches):
            layers += self.encoder.embed.features // 2 + size
        slopes = self.heads * size if self.readout_kind == "query" else 1
        return 4 * n * (layers + slopes * self.signature.output_size)

    def count_state(self) -> int:
        """The mixers' states, and the earlier tokens that the encoder's convolution needs."""
        convolution = 0 if self.encoder.taps is None else self.encoder.taps[1:].numel()
        return convolution + sum(layer.mixer.state_size() for layer in self.backbone_layers)

    def built_arguments(self) -> dict[str, Any]:
        last = self.backbone_layers[-1].mixer.shape
        return {
            "layers": len(self.mixers),
            "blocks": self.has_blocks,
            "width": self.encoder.width,
            "value_size": last.value_size,
            "conv": self.conv,
            "positions": self.encoder.positions,
            "readout": "linear"
            if self.has_blocks and self.readout_kind == "none"
            else self.readout_kind,
            "causal": self.causal,
            "bias": last.bias,
            "init_scale": last.init_scale,
        }

    def describe_architecture(self) -> str:
        built = self.built_arguments()
        layers = counted(built.pop("layers"), "block" if built.pop("blocks") else "layer")
        names = dict.fromkeys(type(mixer).__name__ for mixer in self.mixers)
        del built["init_scale"]
        keys = " ".join(f"{key}={value}".lower() for key, value in built.items())
        base = ", added to a linear forecast" if self.over_linear else ""
        return f"{layers} of {' and '.join(names)} with {counted(self.heads, 'head')}{base}; {keys}"

    def spectrum(self) -> Float[Tensor, "heads k"] | None:
        """Heads with fewer singular values than others are filled up with zeros."""
        spectra = (layer.mixer.spectrum() for layer in self.backbone_layers)
        heads = [head for spectrum in spectra if spectrum is not None for head in spectrum]
        return nn.utils.rnn.pad_sequence(heads, batch_first=True) if heads else None

    def matrices(self, x: Tensor) -> list[Float[Tensor, "b heads n n"]]:
        """Return the matrix that each layer realises on these inputs, for those that have one."""
        found = (
            layer.mixer.matrix(seen, mask)
            for layer, seen, mask in self._mixer_inputs(x)
            if layer.attends
        )
        return [matrix for matrix in found if matrix is not None]

    @property
    def can_cut(self) -> bool:
        return all(layer.mixer.can_cut for layer in self.backbone_layers)

    @torch.no_grad()
    def cut_into(self, smaller: "Backbone", x: Tensor, loss: Callable[[], float]) -> None:
        """Set the weights of the same model at a smaller rank. `loss()` is this one's, on `x`."""
        own = self.state_dict()
        alike = {
            name: own[name]
            for name, w in smaller.state_dict().items()
            if own[name].shape == w.shape
        }
        smaller.load_state_dict(alike, strict=False)
        for (layer, seen, mask), narrow in zip(
            self._mixer_inputs(x), smaller.backbone_layers, strict=True
        ):
            layer.mixer.cut_into(narrow.mixer, seen, mask, loss)

    def _mixer_inputs(self, x: Tensor) -> Iterator[tuple[Layer, Tensor, Mask]]:
        h, mask = self.encoder(x)
        for layer in self.backbone_layers:
            yield layer, layer.mixer_input(h), mask
            if layer is not self.backbone_layers[-1]:
                h = layer(h, mask, self.stream_dropout)

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """The ranks of the kernel and of the realised matrix, the largest of any head."""
        n, measured = x.shape[1], super().diagnostics(x)
        if n <= _LONGEST_DIAGNOSED and (
            matrices := self.matrices(x[: max(1, _SCORES_DIAGNOSED // n**2)])
        ):
            realised = torch.linalg.svdvals(torch.cat(matrices, dim=1).cpu().nan_to_num())
            measured |= rank_measures(realised, "mixer_")
        return measured


def _default_readout(signature: Signature, regression: bool) -> Readout:
    if regression:
        return "none"
    if signature.horizon:
        return "mlp"
    return "query" if signature.inputs == "bits" else "linear"


def _positions(given: bool | Positions | None, signature: Signature, conv: int) -> Positions:
    """By default tokens get learned positions, unless a convolution tells their order.

    `true` picks the kind that suits the inputs. Stored runs have it in their ids.
    """
    tokens = signature.inputs == "tokens" or bool(signature.horizon)
    if isinstance(given, str):
        return given
    if given or (given is None and tokens and not conv):
        return "learned" if tokens else "one_hot"
    return "none"


def _fix_values(mixer: Mixer) -> None:
    if not isinstance(mixer, AttentionMixer):
        raise MinrankError(
            f"model.fixed_values does not apply to {type(mixer).__name__}. Leave it out."
        )
    if isinstance(value := mixer.value, nn.Linear):
        value.weight = identity_values(value.in_features, value.out_features)


def _feed_forward(size: int) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size)
    )


def _only(h: Float[Tensor, "b n w"], at: Int[Tensor, "b k"] | None) -> Float[Tensor, "b k w"]:
    return h if at is None else h.gather(1, at[..., None].expand(-1, -1, h.shape[-1]))


def _pool(y: Float[Tensor, "b n e"], mask: Mask) -> Float[Tensor, "b e"]:
    if mask is None:
        return y.mean(-2)
    return (y * mask[..., None]).sum(-2) / mask.sum(-1, keepdim=True).clamp(min=1)
