"""The recurrent mixers, by the rule that updates their state.

In RetNet, GLA and Mamba-2 the state fades, and each token adds k v^T to it. In DeltaNet, Gated
DeltaNet and KDA, each token replaces what the state holds for its key.
"""

import torch
from torch import nn
from torch.nn.functional import logsigmoid, pad, silu

from minrank.limits import Count, Whole
from minrank.models.mixers.base import MixerShape, widened
from minrank.models.mixers.recurrence import recurrence
from minrank.models.mixers.recurrent import (
    PerHead,
    RecurrentMixer,
    RmsNorm,
    Timescale,
    Tokens,
    by_head,
    low_rank_map,
)

_ROTARY_BASE = 10_000
_GLA_INNER_RANK, _GLA_TEMPERATURE = 16, 16
_LENGTH_SLACK = 1e-6


class _NormThenGate(RecurrentMixer):
    usual_taps = 0

    def __init__(self, shape: MixerShape, *, taps: Whole | None = None) -> None:
        super().__init__(shape, taps)
        shape = self.shape
        self.norm = RmsNorm(shape.value_size)
        self.gate = nn.Linear(shape.inputs, shape.heads * shape.value_size, shape.bias)

    def output(self, x: Tokens, o: PerHead, v: PerHead) -> PerHead:
        return self.norm(o) * self.split_heads(silu(self.gate(x)))


class RetNet(_NormThenGate):
    """Rotary queries and keys. Head h keeps a fraction 1 - 2^(-5-h) of its state at each token.

    Args:
        shape: the sizes that the backbone asks for.
        taps: the length of a convolution on queries, keys and values. By default there is none.
    """

    def recur(self, x: Tokens, q: PerHead, k: PerHead, v: PerHead) -> PerHead:
        q, k = _rotary(q), _rotary(k)
        head = torch.arange(self.shape.heads, dtype=q.dtype, device=q.device)
        g = (-(2 ** (-5 - head))).log1p()[None, :, None, None].expand(-1, -1, q.shape[-2], -1)
        return recurrence(q * self.shape.rank**-0.5, k, v, g, None, delta_rule=False)

    @property
    def can_cut(self) -> bool:
        """Every channel would turn at another speed at another rank."""
        return False


class Gla(_NormThenGate):
    """Gated linear attention: each token sets the decay of each channel.

    Args:
        shape: the sizes that the backbone asks for.
        taps: the length of a convolution on queries, keys and values. By default there is none.
    """

    def __init__(self, shape: MixerShape, *, taps: Whole | None = None) -> None:
        super().__init__(shape, taps=taps)
        self.decay = low_rank_map(shape.inputs, _GLA_INNER_RANK, shape.heads * shape.rank, True)

    def recur(self, x: Tokens, q: PerHead, k: PerHead, v: PerHead) -> PerHead:
        g = self.split_heads(logsigmoid(self.decay(x)) / _GLA_TEMPERATURE)
        return recurrence(q * self.shape.rank**-0.5, k, v, g, None, delta_rule=False)


class Mamba2(RecurrentMixer):
    """Each token takes a step, which sets both how much fades and how much it writes.

    Args:
        shape: the sizes that the backbone asks for. The rank is Mamba's `d_state`.
        taps: the length of the convolution on queries, keys and values, or 0. None is 4.
    """

    shares_keys = True

    def __init__(self, shape: MixerShape, *, taps: Whole | None = None) -> None:
        super().__init__(shape, taps)
        shape = self.shape
        self.timescale = Timescale(nn.Linear(shape.inputs, shape.heads, bias=False), shape.heads)
        self.skip = nn.Parameter(torch.ones(shape.heads, 1, 1))
        self.gate = nn.Linear(shape.inputs, shape.heads * shape.value_size, shape.bias)
        self.norm = RmsNorm(shape.heads * shape.value_size)

    def recur(self, x: Tokens, q: PerHead, k: PerHead, v: PerHead) -> PerHead:
        g, step = self.timescale(x)
        return recurrence(q, k, v, g, step, delta_rule=False)

    def output(self, x: Tokens, o: PerHead, v: PerHead) -> PerHead:
        side_by_side = (o + self.skip * v).transpose(-2, -3).flatten(-2)
        return self.split_heads(self.norm(side_by_side * silu(self.gate(x))))


def _rotary(x: PerHead) -> PerHead:
    """Turn channels i and i + rank // 2 by an angle that grows with the position.

    At an odd rank, the last channel stays as it is.
    """
    x = widened(x)
    n, pairs = x.shape[-2], x.shape[-1] // 2
    # In float32, the angles of late positions would lose their last digits.
    speeds = _ROTARY_BASE ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    angles = torch.arange(n)[:, None] * speeds
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    first, second, unpaired = x.split([pairs, pairs, x.shape[-1] % 2], -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos, unpaired], -1)


class DeltaNet(RecurrentMixer):
    """The delta rule, with queries and keys of unit length and no decay.

    Args:
        shape: the sizes that the backbone asks for.
        negative_eigenvalues: whether a write's strength goes up to 2 and not 1, so that it can
            reflect the state.
        writes: how many keys and values each token writes in turn, as in DeltaProduct.
        taps: the length of the convolution on queries, keys and values, or 0. None is 4.
    """

    def __init__(
        self,
        shape: MixerShape,
        *,
        negative_eigenvalues: bool = False,
        writes: Count = 1,
        taps: Whole | None = None,
    ) -> None:
        super().__init__(shape, taps, writes)
        self.strongest_write = 2 if negative_eigenvalues else 1
        self.strength = nn.Linear(shape.inputs, writes * shape.heads, shape.bias)
        self.norm = RmsNorm(self.shape.value_size)
        self.make_gates(self.shape)

    def make_gates(self, shape: MixerShape) -> None:
        """Add the weights that `decay` and `output` need."""

    def decay(self, x: Tokens) -> PerHead | None:
        return None

    def recur(self, x: Tokens, q: PerHead, k: PerHead, v: PerHead) -> PerHead:
        q, k, g = _unit(q) * self.shape.rank**-0.5, _unit(k), self.decay(x)
        beta = self.strongest_write * self.strength(x).sigmoid()
        beta = by_head(beta, self.shape.heads, self.writes)
        if self.writes == 1:
            return recurrence(q, k, v, g, beta, delta_rule=True)
        # Each write is a step. The state fades at a token's first, and is read after its last.
        others = self.writes - 1
        q = pad(q[..., None, :], (0, 0, others, 0)).flatten(-3, -2)
        if g is not None:
            g = pad(g[..., None, :], (0, 0, 0, others)).flatten(-3, -2)
        return recurrence(q, k, v, g, beta, delta_rule=True)[..., others :: self.writes, :]

    def output(self, x: Tokens, o: PerHead, v: PerHead) -> PerHead:
        return self.norm(o)


class GatedDeltaNet(DeltaNet):
    """DeltaNet with Mamba-2's decay for each head, and a gate. It takes DeltaNet's arguments."""

    def make_gates(self, shape: MixerShape) -> None:
        self.timescale = Timescale(nn.Linear(shape.inputs, shape.heads, bias=False), shape.heads)
        self.gate = nn.Linear(shape.inputs, shape.heads * shape.value_size, shape.bias)

    def decay(self, x: Tokens) -> PerHead:
        return self.timescale(x)[0]

    def output(self, x: Tokens, o: PerHead, v: PerHead) -> PerHead:
        return self.norm(o) * self.split_heads(silu(self.gate(x)))


class Kda(DeltaNet):
    """Kimi Delta Attention: a decay for each channel, and a gate. It takes DeltaNet's arguments."""

    def make_gates(self, shape: MixerShape) -> None:
        inputs, heads, values = shape.inputs, shape.heads, shape.value_size
        project = low_rank_map(inputs, values, heads * shape.rank, bias=False)
        self.timescale = Timescale(project, heads, channels=shape.rank)
        self.gate = low_rank_map(inputs, values, heads * values, shape.bias)

    def decay(self, x: Tokens) -> PerHead:
        return self.timescale(x)[0]

    def output(self, x: Tokens, o: PerHead, v: PerHead) -> PerHead:
        return self.norm(o) * self.split_heads(self.gate(x).sigmoid())


def _unit(x: PerHead) -> PerHead:
    """Half precision would leave a key longer than 1, and the state could then grow."""
    x = widened(x)
    return x * ((x * x).sum(-1, keepdim=True) + _LENGTH_SLACK).rsqrt()
