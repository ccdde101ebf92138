"""What a mixer is: the part of a layer in which tokens meet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal, Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

Mask = Bool[Tensor, "b n"] | None
"""The positions that may be attended to, or None for all."""


@dataclass(frozen=True, kw_only=True)
class MixerShape:
    """The sizes that the backbone asks of one layer's mixer."""

    inputs: int
    outputs: int
    """The widths of a token as it enters and leaves."""
    rank: int
    """The size of each head's queries and keys."""
    value_size: int
    """The size of each head's values, which does not follow the rank."""
    heads: int
    seq_len: int
    causal: bool
    bias: bool
    init_scale: float
    """The standard deviation of starting weights."""
    join: Literal["add", "concatenate", "project"]
    """How `Mixer.join_heads` gets from the heads' values to `outputs` numbers."""
    given_values: bool = False
    """Whether the inputs end in the values, which queries and keys then do not see."""
    adjacent: bool = False
    """Whether neighbouring tokens belong together, as a key and its value do."""


class Mixer(nn.Module):
    """Subclass this and write `forward` and `state_size`. The backbone supplies the rest of a model.

    The constructor takes a `MixerShape`. Its other arguments, by keyword, are `model.*` keys. It
    raises UnsupportedRank for a rank that it cannot take.
    """

    always_causal: ClassVar[bool] = False
    """Whether the mixer can only look back, as a recurrence does."""

    def __init__(self, shape: MixerShape) -> None:
        super().__init__()
        self.shape = shape
        if shape.join == "project":
            self.projection = nn.Linear(shape.heads * shape.value_size, shape.outputs, shape.bias)

    def forward(self, x: Float[Tensor, "b n inputs"], mask: Mask) -> Float[Tensor, "b n outputs"]:
        """Mix the tokens. `mask` is None, or False at padding, which no other position may see."""
        raise NotImplementedError

    def last_output(self, x: Float[Tensor, "b n inputs"]) -> Float[Tensor, "b 1 outputs"]:
        """Return the output at the last position, which is all that a forecast reads."""
        return self.forward(x, None)[:, -1:]

    def state_size(self) -> int:
        """Return how many numbers must be kept about a sequence of `shape.seq_len` to go on."""
        raise NotImplementedError

    def activations(self) -> int:
        """Return about how many numbers a forward pass makes for each token, to estimate memory."""
        return self.shape.heads * (self.shape.seq_len + self.shape.rank + self.shape.value_size)

    def matrix(
        self, x: Float[Tensor, "b n inputs"], mask: Mask
    ) -> Float[Tensor, "b heads n n"] | None:
        """Return the weight of each position's value in each output, if there is such a matrix."""
        return None

    def spectrum(self) -> Float[Tensor, "heads k"] | None:
        """Return the singular values of each head's kernel, if it has one."""
        return None

    @property
    def equivariant(self) -> bool:
        """Whether, without a causal mask, permuting the tokens permutes the outputs. Proofs use it."""
        return False

    @property
    def can_skip_queries(self) -> bool:
        """Whether `forward` takes a third argument: some tokens of `x`, the only ones to answer."""
        return False

    @property
    def can_cut(self) -> bool:
        """Whether `cut_into` is written, so that `find` can descend from a trained model."""
        return False

    def cut_into(
        self, smaller: Self, x: Float[Tensor, "b n inputs"], mask: Mask, loss: Callable[[], float]
    ) -> None:
        """Set the weights of the same mixer at a smaller rank, so that it does much as this one does.

        Weights whose shapes do not follow the rank are copied already. `x` and `mask` are what this
        mixer sees of some training sequences. `loss()` gives the whole model's loss on those, with
        this mixer as it then is. Gradients are off, and this mixer must be left as it was.
        """
        raise NotImplementedError

    def split_heads(self, x: Float[Tensor, "... n heads*k"]) -> Float[Tensor, "... heads n k"]:
        if self.shape.heads == 1:
            return x.unsqueeze(-3)
        return x.unflatten(-1, (self.shape.heads, -1)).transpose(-2, -3)

    def join_heads(self, o: Float[Tensor, "b heads n value_size"]) -> Float[Tensor, "b n outputs"]:
        if self.shape.join == "add":
            return o.sum(-3) if self.shape.heads > 1 else o.squeeze(-3)
        side_by_side = o.transpose(-2, -3).flatten(-2)
        return self.projection(side_by_side) if self.shape.join == "project" else side_by_side


def widened(x: Tensor) -> Tensor:
    """Return `x` in float32 or better. Half precision loses a long sum's terms, and overflows."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def padding_last(x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b n w"]:
    """Move the real tokens to the front, in order. They then have no padding to look back at."""
    if mask is None:
        return x
    order = (~mask).long().argsort(dim=-1, stable=True)
    return x.masked_fill(~mask[..., None], 0).gather(-2, order[..., None].expand_as(x))


def back_in_place(y: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b n w"]:
    """Undo `padding_last`, with zeros at the padding."""
    if mask is None:
        return y
    places = (mask.cumsum(-1) - 1).clamp(min=0)
    return y.gather(-2, places[..., None].expand_as(y)).masked_fill(~mask[..., None], 0)
