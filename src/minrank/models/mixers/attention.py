"""Mixers with linear queries, keys and values, and those of them that compute all n x n scores."""

from collections.abc import Callable
from typing import Self

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.limits import Count
from minrank.models.mixers.base import Mask, Mixer, MixerShape, back_in_place, padding_last
from minrank.theory.attention import linear_mixer, softmax_mixer
from minrank.theory.spectra import factored_singular_values, whitened_svd

HeadMaps = Float[Tensor, "heads rank smaller_rank"]

FUSED_FROM = 64
"""The length from which softmax attention uses torch's fused kernel, which vmap cannot batch."""


class AttentionMixer(Mixer):
    """Queries and keys of size `size`, and values. Subclasses say how they mix."""

    def __init__(self, shape: MixerShape, size: int, key_bias: bool = True) -> None:
        super().__init__(shape)
        seen = shape.inputs - shape.value_size if shape.given_values else shape.inputs
        self.query = _HeadLinear(seen, size, shape, bias=True)
        self.key = _HeadLinear(seen, size, shape, bias=key_bias)
        self.value: nn.Module = (
            _GivenValues(shape)
            if shape.given_values
            else _HeadLinear(seen, shape.value_size, shape, bias=True)
        )

    def forward(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b n outputs"]:
        return self.join_heads(self.attend(x, mask))

    def attend(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        """Return the output of each head."""
        raise NotImplementedError

    def spectrum(self) -> Float[Tensor, "heads k"]:
        """Return the singular values of W_Q W_K^T."""
        factors = (
            self.split_heads(m.weight.detach().T.cpu().double()) for m in (self.query, self.key)
        )
        return factored_singular_values(*factors)

    @property
    def equivariant(self) -> bool:
        return True

    def project_into(self, smaller: "AttentionMixer", queries: HeadMaps, keys: HeadMaps) -> None:
        """Give a mixer of smaller rank this one's queries and keys, through a map for each head."""
        for own, other, maps in (
            (self.query, smaller.query, queries),
            (self.key, smaller.key, keys),
        ):
            for name, weight in own.named_parameters():
                by_head = weight.reshape(self.shape.heads, maps.shape[1], -1)
                target = other.get_parameter(name)
                target.copy_((maps.mT @ by_head.to(maps)).reshape(target.shape))


class _DenseMixer(AttentionMixer):
    """mix(X W_Q (X W_K)^T) X V."""

    mix: Callable[..., Tensor]
    scale = 1.0

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n n"]:
        scores = self.split_heads(self.query(x)) @ self.split_heads(self.key(x)).mT
        if self.scale != 1:
            scores = self.scale * scores
        return self.mix(
            scores, self.shape.causal, None if mask is None else mask[..., None, None, :]
        )

    def attend(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        return self.matrix(x, mask) @ self.split_heads(self.value(x))

    @property
    def can_cut(self) -> bool:
        return True

    def cut_into(self, smaller: Self, x: Tensor, mask: Mask, loss: Callable[[], float]) -> None:
        """Keep the directions that matter most to the scores on these inputs."""
        seen = x.new_ones(x.shape[:2]) if mask is None else mask.to(x)
        seen = seen[:, None, :, None]
        q, k = (self.split_heads(part(x)).double() * seen for part in (self.query, self.key))
        if self.mix is softmax_mixer:
            # Moving all of a sequence's keys alike changes none of its attention.
            k = (k - k.sum(-2, keepdim=True) / seen.sum(-2, keepdim=True).clamp(min=1)) * seen
        queries, keys, _ = whitened_svd(*((part.mT @ part).sum(0) / seen.sum() for part in (q, k)))
        rank = smaller.shape.rank
        self.project_into(smaller, queries[..., :rank], keys[..., :rank])


class SoftmaxMixer(_DenseMixer):
    def __init__(self, shape: MixerShape) -> None:
        # A bias on keys would add the same number to a whole row of scores.
        super().__init__(shape, shape.rank, key_bias=False)
        self.mix = softmax_mixer

    def attend(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        if x.shape[-2] < FUSED_FROM or mask is not None:
            return super().attend(x, mask)
        # The fused kernels need one size for all three, and zeros change no score.
        size = max(self.shape.rank, self.shape.value_size)
        q, k, v = (self.split_heads(part(x)) for part in (self.query, self.key, self.value))
        q, k, v = (
            nn.functional.pad(t, (0, size - t.shape[-1])) if t.shape[-1] < size else t
            for t in (q, k, v)
        )
        o = nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=self.shape.causal, scale=self.scale
        )
        return o[..., : self.shape.value_size]

    def last_output(self, x: Float[Tensor, "b n w"]) -> Float[Tensor, "b 1 outputs"]:
        if type(self) is not SoftmaxMixer:  # A subclass may attend otherwise.
            return super().last_output(x)
        q, k, v = map(self.split_heads, (self.query(x[:, -1:]), self.key(x), self.value(x)))
        return self.join_heads((self.scale * q @ k.mT).softmax(-1) @ v)

    def state_size(self) -> int:
        """Every key and every value."""
        return self.shape.seq_len * self.shape.heads * (self.shape.rank + self.shape.value_size)


class LinearMixer(_DenseMixer):
    def __init__(self, shape: MixerShape) -> None:
        super().__init__(shape, shape.rank)
        self.mix = linear_mixer

    def state_size(self) -> int:
        """The sum of k v^T."""
        return self.shape.heads * self.shape.rank * self.shape.value_size


def identity_values(inputs: int, outputs: int) -> nn.Parameter:
    if inputs != outputs:
        raise MinrankError(
            f"model.fixed_values needs one head with as many outputs as inputs, not {outputs} "
            f"and {inputs}. Leave it out."
        )
    return nn.Parameter(torch.eye(inputs), requires_grad=False)


class _HeadLinear(nn.Linear):
    """Maps the first `inputs` columns to `outputs` numbers for each head."""

    def __init__(self, inputs: int, outputs: int, shape: MixerShape, bias: bool) -> None:
        super().__init__(inputs, shape.heads * outputs, bias=shape.bias and bias)
        nn.init.normal_(self.weight, std=shape.init_scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if x.shape[-1] == self.in_features else x[..., : self.in_features])


class _GivenValues(nn.Module):
    def __init__(self, shape: MixerShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        """Each head carries a fraction, so that their sum is on the scale of one value."""
        return x[..., -self.shape.value_size :].tile(self.shape.heads) / self.shape.heads


class SlidingWindow(SoftmaxMixer):
    """Each token attends to itself and to the `window` - 1 tokens before it.

    Args:
        shape: the sizes that the backbone asks for.
        window: how many tokens a query sees. Padding does not count.
    """

    always_causal = True

    def __init__(self, shape: MixerShape, *, window: Count = 16) -> None:
        super().__init__(shape)
        self.window = window

    def forward(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b n outputs"]:
        return back_in_place(self.join_heads(self._attend_in_blocks(padding_last(x, mask))), mask)

    def _attend_in_blocks(self, x: Float[Tensor, "b n w"]) -> Float[Tensor, "b heads n v"]:
        """A block of `window` queries needs only the keys of its own block and the one before."""
        n, size = x.shape[-2], self.window
        if n <= 2 * size:
            return self.matrix(x, None) @ self.split_heads(self.value(x))
        x = nn.functional.pad(x, (0, 0, 0, -n % size))
        q, k, v = (
            self.split_heads(project(x)).unflatten(-2, (-1, size))
            for project in (self.query, self.key, self.value)
        )
        k, v = (torch.cat([part.roll(1, -3), part], -2) for part in (k, v))
        queries = torch.arange(x.shape[-2], device=x.device).view(-1, size)
        keys = torch.cat([queries - size, queries], -1)[:, None]
        seen = self._within_window(queries[..., None] - keys) & (keys >= 0)
        weights = (self.scale * q @ k.mT).masked_fill(~seen, -torch.inf).softmax(-1)
        return (weights @ v).flatten(-3, -2)[..., :n, :]

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n n"]:
        scores = self.scale * self.split_heads(self.query(x)) @ self.split_heads(self.key(x)).mT
        real = (
            torch.ones(1, x.shape[-2], dtype=torch.bool, device=x.device) if mask is None else mask
        )
        places = real.cumsum(-1)[:, None]
        seen = self._within_window(places[..., None] - places[..., None, :]) & real[:, None, None]
        return scores.masked_fill(~seen, torch.finfo(scores.dtype).min).softmax(-1)

    def _within_window(self, distance: Tensor) -> Tensor:
        return (distance >= 0) & (distance < self.window)

    def state_size(self) -> int:
        """The keys and values that the next token will see, besides its own."""
        kept = min(self.window - 1, self.shape.seq_len)
        return kept * self.shape.heads * (self.shape.rank + self.shape.value_size)

    def activations(self) -> int:
        keys = min(2 * self.window, self.shape.seq_len)
        return self.shape.heads * (keys + 2 * (self.shape.rank + self.shape.value_size))

    @property
    def equivariant(self) -> bool:
        return False
