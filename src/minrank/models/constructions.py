"""Weights that solve Min-IP with no training, in the same models that train on it.

Each class is its parent with other starting weights. The presets `+experiment=constructed_*` run
them. The encoder gives a word x as 2x - 1, so maps written for 0 and 1 go through `_set`.
"""

import math
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.errors import MinrankError, UnsupportedRank
from minrank.models.attention import KernelAttention, Sketch, SoftmaxAttention
from minrank.models.backbone import Backbone, QueryReadout
from minrank.models.mixers.attention import AttentionMixer
from minrank.models.mixers.base import Mask, Mixer, MixerShape
from minrank.models.mixers.feature_maps import (
    FeatureMap,
    FeatureName,
    Features,
    FeatureShape,
    Projected,
)
from minrank.models.mixers.kernel import KernelMixer, SketchMixer
from minrank.theory.codes import all_words
from minrank.theory.polynomial import (
    Construction,
    feature_tables,
    readout_table,
    search_polynomials,
)
from minrank.theory.witness import Head, search_head, witness_queries

# How far, in its logarithm, a query's own feature outweighs any other.
_MARGIN = 30.0
# The polynomial head's values have 2^bits entries.
_MOST_POLYNOMIAL_BITS = 12
_NOT_PLAIN = (
    "A construction needs a task with bits, and the default heads, layers, width, "
    "positions, readout, conv, value_size, bias and features. Remove those model keys."
)


def temperature(seq_len: int) -> float:
    """Return a beta that keeps every error within (n - 1) exp(-beta) <= 1/4, at any width."""
    return math.log(4 * max(seq_len - 1, 1))


class ConstructedSoftmax(SoftmaxAttention):
    """Scores -beta <x, z>, values z and the readout <x, o>. It needs rank >= bits."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        mixer, bits = _cleared(self), self.signature.input_size
        _require_rank(self, bits, "one score for each bit")
        _set(mixer.query, -temperature(self.signature.seq_len) * torch.eye(self.rank, bits))
        _set(mixer.key, torch.eye(self.rank, bits))
        _read_overlap(self, mixer)


class ConstructedKernel(KernelAttention):
    """Solves all inputs: at any rank up to length 2, and at rank >= 2^bits past that."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        bits, n = self.signature.input_size, self.signature.seq_len
        if n <= 2:
            # Equal weights give o = (x + z) / 2, and <x, z> is never above <x, x>.
            _read_overlap(self, _cleared(self), scale=n, per_bit=1 - n)
        else:
            _require_rank(self, 2**bits, "one feature for each query")
            words = torch.arange(2**bits)[:, None] >> torch.arange(bits) & 1
            tabulate(self, words.float())


def tabulate(model: KernelAttention, queries: Float[Tensor, "count bits"]) -> None:
    """Give each of these queries a feature of its own, on which a key z has exp(-beta <x, z>)."""
    mixer, beta = _cleared(model), temperature(model.signature.seq_len)
    _require_rank(model, len(queries), "one feature for each query")
    queries = queries[torch.arange(model.rank) % len(queries)]
    sharpness = beta * queries.shape[1] + _MARGIN
    _set(mixer.query, sharpness * (2 * queries - 1), -sharpness * queries.sum(1))
    _set(mixer.key, -beta * queries)
    _read_overlap(model, mixer)


class Lookup(FeatureMap):
    """Fixed features for listed words, each of which turns on one projection.

    The two tables have a nonnegative product, so the kernel is nonnegative whatever is projected.
    """

    for_queries: Tensor
    for_keys: Tensor

    def __init__(self, shape: FeatureShape, for_queries: Tensor, for_keys: Tensor) -> None:
        super().__init__(shape)
        self.size, used = for_queries.shape
        for name, table in (("for_queries", for_queries), ("for_keys", for_keys)):
            self.register_buffer(name, nn.functional.pad(table, (0, shape.rank - used)))

    def of_queries(self, u: Projected) -> Features:
        return u.relu() @ self.for_queries.to(u.dtype)

    def forward(self, u: Projected) -> Features:
        return u.relu() @ self.for_keys.to(u.dtype)


class _LookupMixer(KernelMixer):
    def __init__(self, shape: MixerShape, for_queries: Tensor, for_keys: Tensor) -> None:
        self.tables = for_queries, for_keys
        super().__init__(shape)

    def make_feature_map(self, name: FeatureName, shape: FeatureShape) -> FeatureMap:
        return Lookup(shape, *self.tables)


class ConstructedWitness(KernelAttention):
    """The head that `minrank certify task=witness` finds."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        mixer = _cleared(self)
        queries = torch.tensor(witness_queries(self.signature.input_size)).float()
        _detect(mixer.query, queries)
        _detect(mixer.key, 1 - queries)
        _read_overlap(self, mixer, offset=-float(self.head.offset))

    @property
    def head(self) -> Head:
        return search_head(self.signature.input_size, self.signature.seq_len)

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        _require_rank(self, self.head.rank, "the least that the search found")
        tables = self.head.query_features, self.head.key_features
        dtype = torch.get_default_dtype()
        return _LookupMixer(shape, *(torch.tensor(table, dtype=dtype) for table in tables))


class _PolynomialMixer(_LookupMixer):
    """Its values are one-hot. Its features are large and of both signs, so it works in float64."""

    def __init__(self, shape: MixerShape, for_queries: Tensor, for_keys: Tensor) -> None:
        words = len(for_keys)
        super().__init__(replace(shape, value_size=words, outputs=words), for_queries, for_keys)
        self.value = nn.Sequential(self.value, nn.ReLU())
        self.double()

    def attend(self, x: Tensor, mask: Mask) -> Tensor:
        return super().attend(x.double(), mask).to(x.dtype)

    def matrix(self, x: Tensor, mask: Mask) -> Tensor:
        return super().matrix(x.double(), mask).to(x.dtype)


class _TableReadout(nn.Module):
    """<a(x), o>, where the entry of a(x) for the word z is table[|x|, |z|, <x, z>]."""

    words: Tensor

    def __init__(self, table: Tensor, words: Tensor) -> None:
        super().__init__()
        self.table = nn.Parameter(table)
        self.register_buffer("words", words)

    def forward(
        self, o: Float[Tensor, "b n words"], x: Float[Tensor, "b n bits"]
    ) -> Float[Tensor, "b n 1"]:
        word = (x > 0).to(self.words.dtype)
        places = word.sum(-1, keepdim=True), self.words.sum(-1), word @ self.words.T
        return (self.table[tuple(place.long() for place in places)] * o).sum(-1, keepdim=True)


class ConstructedPolynomial(KernelAttention):
    """The head that `minrank certify task=min_ip` finds, for the task's bits and length."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        bits, n = self.signature.input_size, self.signature.seq_len
        mixer, words = _cleared(self, value_size=2**bits), torch.tensor(all_words(bits)).float()
        assert isinstance(mixer.value, nn.Sequential)
        for layer in (mixer.query, mixer.key, mixer.value[0]):
            _detect(layer, words)
        table = readout_table(self.construction.polynomials, bits, n)
        self.readout = _TableReadout(torch.tensor(table).float(), words)

    @property
    def construction(self) -> Construction:
        bits, n = self.signature.input_size, self.signature.seq_len
        if bits > _MOST_POLYNOMIAL_BITS:
            raise MinrankError(
                f"The polynomial head's values have 2^bits entries, so it runs up to "
                f"bits={_MOST_POLYNOMIAL_BITS}. `minrank certify bits={bits}` checks larger ones."
            )
        if construction := search_polynomials(bits, n):
            return construction
        raise MinrankError(
            f"There is no polynomial head at bits={bits} seq_len={n}. "
            "Use +experiment=constructed_kernel."
        )

    def make_mixer(self, shape: MixerShape, layer: int) -> Mixer:
        _require_rank(self, self.construction.rank, "the least that the search found")
        if shape.value_size != shape.inputs or shape.join != "concatenate":
            raise MinrankError(_NOT_PLAIN)
        bits, n = self.signature.input_size, self.signature.seq_len
        tables = feature_tables(self.construction.polynomials, bits, n)
        return _PolynomialMixer(shape, *map(torch.tensor, tables))

    def activations(self) -> int:
        """Each token has several float64 numbers for each word, and so has each row of a sketch."""
        return int(2**self.signature.input_size * (24 * self.signature.seq_len + 6 * self.rank))


class ConstructedSketch(Sketch):
    """Sends each query of the transcript family its count, as one level of one number."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        mixer, n, bits = _cleared(self), self.signature.seq_len, self.signature.input_size
        assert isinstance(mixer, SketchMixer) and isinstance(self.readout, QueryReadout)
        queries, block = n - 1, bits // n
        if not block or self.values < queries or 2**self.channel_bits <= block or self.normalise:
            raise MinrankError(
                f"The construction sends {queries} counts up to {block}. It needs task=transcript, "
                f"model.values={queries} and model.channel_bits={block.bit_length()} or more, and "
                "model.normalise=false."
            )
        # Block i holds block + a_i ones over the whole sequence, and level a_i is -1 + a_i * step.
        blocks = (torch.arange(bits) // block == torch.arange(self.values)[:, None]).float()
        step = 2 / (2**self.channel_bits - 1)
        mixer.squash = nn.functional.hardtanh
        _set(mixer.value, n * step * blocks, torch.tensor(-1 - step * block))
        mixer.widen.data[0] = blocks * (torch.arange(self.values) < queries)[:, None] / block
        _set(self.readout.slope, torch.eye(bits) / step)
        _set(self.readout.offset, torch.zeros(1, bits), torch.tensor(1 / step))


def _cleared(model: Backbone, value_size: int | None = None) -> AttentionMixer:
    """Set every weight to 0, and return the one mixer. By default its values are as wide as tokens."""
    mixer, encoder = model.mixers[0], model.encoder
    assert isinstance(mixer, AttentionMixer)
    plain = (
        model.signature.inputs == "bits"
        and model.single_affine_head
        and model.readout_kind == "query"
        and mixer.shape.bias
        and mixer.shape.value_size == (value_size or encoder.size)
        and not list(encoder.parameters())
        and encoder.positions == "none"
        and getattr(model, "features", "learned") == "learned"
    )
    if not plain:
        raise MinrankError(_NOT_PLAIN)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return mixer


def _require_rank(model: Backbone, least: int, why: str) -> None:
    if model.rank < least:
        raise UnsupportedRank(
            f"The construction needs rank={least} or more ({why}), and has rank={model.rank}."
        )


def _read_overlap(
    model: Backbone,
    mixer: AttentionMixer,
    *,
    scale: float = 1,
    per_bit: float = 0,
    offset: float = 0,
) -> None:
    """Take words as values, and read out scale <x, o> + per_bit |x| + offset."""
    assert isinstance(model.readout, QueryReadout)
    bits = model.signature.input_size
    _set(mixer.value, torch.eye(bits))
    _set(model.readout.slope, scale * torch.eye(bits))
    _set(model.readout.offset, per_bit * torch.ones(1, bits), torch.tensor(offset))


def _detect(layer: nn.Module, words: Float[Tensor, "count bits"]) -> None:
    """Make each output 1 for its own word, and at most 0 for any other."""
    _set(layer, 2 * words - 1, 1 - words.sum(1))


@torch.no_grad()
def _set(layer: nn.Module, weight: Tensor, bias: Tensor | None = None) -> None:
    """Make the layer give `weight` x + `bias` for the word x. Softmax keys do without a bias."""
    assert isinstance(layer, nn.Linear)
    layer.weight.copy_(weight / 2)
    if layer.bias is not None:
        layer.bias.copy_(weight.sum(1) / 2 + (0 if bias is None else bias))
