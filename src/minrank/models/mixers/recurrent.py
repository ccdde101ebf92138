"""What the recurrent mixers share: projections, a short convolution, a state, and truncation."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import ClassVar, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.models.mixers.base import Mask, Mixer, MixerShape, back_in_place, padding_last, widened
from minrank.models.mixers.recurrence import CHANNEL_CHUNK, CHUNK

Tokens = Float[Tensor, "b n inputs"]
PerHead = Float[Tensor, "b heads n k"]

_NORM_SLACK = 1e-5
_TAP_NOISE = 0.2


class RecurrentMixer(Mixer):
    """Each head keeps a matrix of `rank` x `value_size`. Subclasses write `recur` and `output`."""

    always_causal = True

    shares_keys: ClassVar[bool] = False
    """Whether all heads have the same queries and keys."""

    usual_taps: ClassVar[int] = 4
    """The length of the convolution on queries, keys and values where `taps` is None."""

    def __init__(self, shape: MixerShape, taps: int | None = None, writes: int = 1) -> None:
        """SiLU follows the convolution. A mixer that usually has one keeps the SiLU without it."""
        if shape.given_values:
            raise MinrankError(
                f"This task supplies the values, and {type(self).__name__} makes its own. "
                "Use model=softmax or model=kernel."
            )
        if shape.join == "add":
            # A norm follows the values, so they cannot stand in for the output projection.
            shape = replace(shape, join="project", value_size=shape.inputs)
        super().__init__(shape)
        self.writes = writes
        self.key_heads = 1 if self.shares_keys else shape.heads
        self.tap_count = taps = self.usual_taps if taps is None else taps
        project = partial(_Projection, shape, taps=taps, activated=bool(taps or self.usual_taps))
        self.query = project(self.key_heads * shape.rank)
        self.key = project(writes * self.key_heads * shape.rank, lagged=shape.adjacent)
        self.value = project(writes * shape.heads * shape.value_size)

    def forward(self, x: Tokens, mask: Mask) -> Float[Tensor, "b n outputs"]:
        x = padding_last(x, mask)
        v = by_head(self.value(x), self.shape.heads, self.writes)
        return back_in_place(self.join_heads(self.output(x, self._recur_on(x, v), v)), mask)

    def _recur_on(self, x: Tokens, v: PerHead) -> PerHead:
        q = by_head(self.query(x), self.key_heads)
        return self.recur(x, q, by_head(self.key(x), self.key_heads, self.writes), v)

    def recur(self, x: Tokens, q: PerHead, k: PerHead, v: PerHead) -> PerHead:
        """Return what each token reads from the state. `k` and `v` have a row for each write."""
        raise NotImplementedError

    def output(self, x: Tokens, o: PerHead, v: PerHead) -> PerHead:
        """Return the heads' outputs, given what they read."""
        raise NotImplementedError

    def matrix(self, x: Tokens, mask: Mask) -> Float[Tensor, "b heads n n"] | None:
        """What a head reads is linear in the values. With several writes, a token has several."""
        if self.writes > 1:
            return None
        each_value = torch.eye(x.shape[-2], dtype=x.dtype, device=x.device).expand(len(x), -1, -1)
        v = padding_last(each_value, mask)[:, None].expand(-1, self.shape.heads, -1, -1)
        heads = self._recur_on(padding_last(x, mask), v).unbind(1)
        return torch.stack([back_in_place(head, mask) for head in heads], 1)

    def state_size(self) -> int:
        """The matrices, and the earlier inputs that the convolution needs."""
        earlier = sum(part.state_size() for part in (self.query, self.key, self.value))
        return self.shape.heads * self.shape.rank * self.shape.value_size + earlier

    def activations(self) -> int:
        rank, values = self.shape.rank, self.shape.value_size
        states = rank * values // CHANNEL_CHUNK // 2
        return self.writes * self.shape.heads * (2 * CHUNK + 6 * rank + 4 * values + states)

    @property
    def can_cut(self) -> bool:
        return True

    def cut_into(self, smaller: Self, x: Tokens, mask: Mask, loss: Callable[[], float]) -> None:
        """Drop the channels of queries and keys whose loss hurts least.

        A channel whose queries and keys are zero does nothing, so the smaller mixer is this one with
        those channels silenced. Channels are not mixed, since each has its own activation or decay.
        """
        kept = torch.ones(self.key_heads, self.shape.rank, dtype=torch.bool, device=x.device)
        surplus = self.shape.rank - smaller.shape.rank
        while surplus > 0:
            harm = torch.full(kept.shape, torch.inf, device=x.device)
            for head, channel in kept.nonzero().tolist():
                trial = kept.clone()
                trial[head, channel] = False
                with self._only(trial):
                    harm[head, channel] = loss()
            harm = harm.nan_to_num().masked_fill(~kept, torch.inf)
            # Of two channels that do one job, each looks spare. So drop half, and look again.
            dropped = math.ceil(surplus / 2)
            kept.scatter_(1, harm.topk(dropped, largest=False).indices, False)
            surplus -= dropped
        for name, weight in smaller.named_parameters():
            if (own := self.get_parameter(name)).shape != weight.shape:
                weight.copy_(own[_rows(kept, own)])

    @contextmanager
    def _only(self, kept: Bool[Tensor, "heads rank"]) -> Iterator[None]:
        weights = [*self.query.parameters(), *self.key.parameters()]
        before = [weight.clone() for weight in weights]
        try:
            for weight in weights:
                weight[~_rows(kept, weight)] = 0
            yield
        finally:
            for weight, saved in zip(weights, before, strict=True):
                weight.copy_(saved)


def _rows(kept: Bool[Tensor, "heads rank"], weight: Tensor) -> Bool[Tensor, " rows"]:
    """A weight that follows the rank has a row for each write, head and channel, in that order."""
    return kept.flatten().repeat(len(weight) // kept.numel())


def by_head(
    x: Float[Tensor, "b n writes*heads*k"], heads: int, writes: int = 1
) -> Float[Tensor, "b heads n*writes k"]:
    """Give heads an axis, and put a token's writes one after another."""
    return x.unflatten(-1, (writes, heads, -1)).flatten(-4, -3).transpose(-2, -3)


class RmsNorm(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        x = widened(x)
        normed = x * ((x * x).mean(-1, keepdim=True) + _NORM_SLACK).rsqrt()
        return (normed * self.weight).to(self.weight.dtype)


class Timescale(nn.Module):
    """Mamba's decay: g = -A step, where step = softplus(w . x + b), and A is one number a head."""

    def __init__(self, project: nn.Module, heads: int, channels: int = 1) -> None:
        super().__init__()
        self.project, self.heads = project, heads
        self.log_rate = nn.Parameter(torch.empty(heads, 1, 1).uniform_(1, 16).log())
        step = torch.empty(heads * channels).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.bias = nn.Parameter(step.expm1().log())

    def forward(self, x: Tokens) -> tuple[PerHead, PerHead]:
        """Return the log decay and the step."""
        step = by_head(nn.functional.softplus(self.project(x) + self.bias), self.heads)
        return -self.log_rate.exp() * step, step


def low_rank_map(inputs: int, inner: int, outputs: int, bias: bool) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, inner, bias=False), nn.Linear(inner, outputs, bias=bias))


class _Projection(nn.Linear):
    """A linear map. A causal convolution of each channel, and SiLU, may follow."""

    def __init__(
        self, shape: MixerShape, outputs: int, taps: int, activated: bool, lagged: bool = False
    ) -> None:
        super().__init__(shape.inputs, outputs, bias=shape.bias)
        nn.init.normal_(self.weight, std=shape.init_scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)
        self.activated = activated
        self.taps = nn.Parameter(_starting_taps(outputs, taps, lagged)) if taps else None

    def forward(self, x: Tensor) -> Tensor:
        y = super().forward(x)
        if self.taps is not None:
            channels, taps = self.taps.shape
            # As an image one pixel wide, channels stay last in memory. conv1d takes 2 to 4x as long.
            image = nn.functional.pad(y, (0, 0, taps - 1, 0))[:, :, None].permute(0, 3, 1, 2)
            image = nn.functional.conv2d(image, self.taps[:, None, :, None], groups=channels)
            y = image.permute(0, 2, 3, 1).squeeze(2)
        return nn.functional.silu(y) if self.activated else y

    def state_size(self) -> int:
        return 0 if self.taps is None else self.taps[:, 1:].numel()


def _starting_taps(channels: int, taps: int, lagged: bool) -> Float[Tensor, "channels taps"]:
    """Pass on about the token itself or, if `lagged`, the one before it.

    From random taps, a small head is slow to pair a key with the next token, and it often fits parity
    by a shortcut that fails on longer sequences.
    """
    start = _TAP_NOISE * (torch.empty(channels, taps).uniform_(-1, 1) / taps**0.5)
    start[:, -2 if lagged and taps > 1 else -1] += 1
    return start
