"""Standard units, so that one learning rate and one starting scale suit any data."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from minrank.data.spelling import composed
from minrank.signature import IGNORED

# Directions with a smaller fraction of the variance hold only rounding error.
_NULL_VARIANCE = 1e-10
_ROUNDINGS = 8
# Marks a token that the model has nothing for. Padding is -1.
_NEW = -2


@dataclass(frozen=True, kw_only=True)
class Units:
    """An affine map that whitens X, and centres and scales Y. It works in float64.

    A head with biases can undo any invertible affine map at the same rank, so this changes how
    fast a model trains and not what it can express. Y has a scale for each column, so that all
    count alike, or one for all, which keeps the training loss a multiple of the user's.

    Token ids and labels have no units. Those with gaps are renumbered from 0 in their order, so that
    a model has no weights for values that never occur. Text is numbered in sorted order.
    """

    x_mean: Float[Tensor, "d"] | None
    x_map: Float[Tensor, "d d"] | None
    y_mean: Float[Tensor, "e"] | None
    y_scale: float | Float[Tensor, "e"]
    token_ids: Int[Tensor, "tokens"] | None = None
    """The user's id for each of the model's tokens, if they differ."""
    label_ids: Int[Tensor, "classes"] | None = None
    token_names: list[str] | None = None
    """The user's text for each of the model's tokens, if the data held text."""
    label_names: list[str] | list[int] | None = None
    """The user's label for each class, if the labels cannot be indices of logits."""
    unknown_token: int | None = None
    """The model's token for all that `token_ids` lacks, if it was trained with one."""
    stand_ins: Int[Tensor, "draws"] | None = None
    """Otherwise, tokens as often as training had them. A prediction is the mean over these."""
    x_fill: Float[Tensor, "columns"] | None = None
    """What stands in for a missing input, if the data had any."""
    x_marked: Int[Tensor, "marks"] | None = None
    """The columns that training had gaps in. Each gains a further one, which is 1 at a gap."""
    tokenizer: str | None = None
    """For sentences, the contents of a tokenizer.json."""
    carried: Bool[Tensor, "columns"] | None = None
    """In a forecast, the columns that drift. The window's own values fill their gaps, if it has any."""

    @property
    def loss_scale(self) -> float:
        """From a squared error in standard units to the user's, if all columns have the same error."""
        scale = self.y_scale
        return scale.square().mean().item() if isinstance(scale, Tensor) else scale**2

    def encode_x(self, x: Tensor) -> Tensor:
        if self.x_mean is not None and self.x_map is not None:
            x = filled(x, self.x_fill, self.x_marked, self.carried)
            return ((x.double() - self.x_mean.to(x.device)) @ self.x_map.to(x.device)).float()
        if self.token_ids is None:
            return x.long()
        places = _places(self.token_ids, x)
        if self.unknown_token is None:
            return places
        is_known = self.token_ids.to(x.device)[places.clamp(max=self.unknown_token - 1)] == x
        return places.where(is_known, self.unknown_token)

    def encode_y(self, y: Tensor) -> Tensor:
        if self.y_mean is not None:
            return ((y.double() - self.y_mean) / self.y_scale).float()
        if self.label_ids is None:
            return y.long()
        return _places(self.label_ids, y).where(y != IGNORED, IGNORED)

    def decode_y(self, y: Tensor) -> Tensor:
        """Return vectors in the user's units, or logits whose argmax is the user's label."""
        if self.y_mean is not None:
            scale = torch.as_tensor(self.y_scale, dtype=torch.float64, device=y.device)
            return y.double() * scale + self.y_mean.to(y.device)
        if self.label_ids is None or not y.is_floating_point():
            return y if self.label_ids is None else self.label_ids[y.clamp(min=0)].where(y >= 0, y)
        logits = y.new_full((*y.shape[:-1], int(self.label_ids[-1]) + 1), -torch.inf)
        return logits.index_copy(-1, self.label_ids.to(y.device), y)

    def encode_tokens(self, tokens: ArrayLike, attended: Tensor | None) -> Tensor:
        """Number new inputs as the data were numbered, and warn of tokens that the model lacks."""
        given = np.asarray(tokens)
        known = np.asarray(self.token_ids if self.token_names is None else self.token_names)
        # An older model may hold decomposed accents, which sort elsewhere.
        order = (known := composed(known)).argsort(kind="stable")
        places = order[np.searchsorted(known, given, sorter=order).clip(max=len(known) - 1)]
        new = known[places] != given
        stand_in, name = _NEW if self.unknown_token is None else self.unknown_token, "unknown"
        if self.stand_ins is not None and len(self.stand_ins) == 1:
            name = f"the rarest one, {known[int(self.stand_ins)]}"
        if (read := new if attended is None else new & attended.numpy()).any():
            warnings.warn(
                f"The model has no token {given[read][0]}, and reads it as {name}.", stacklevel=2
            )
        return torch.from_numpy(np.where(new, stand_in, places))

    def readings(self, x: Tensor) -> list[Tensor]:
        """Return the model's inputs, or a version of them for each stand-in if they need those."""
        if self.stand_ins is None or not (x == _NEW).any():
            return [x]
        draws = np.tile(self.stand_ins.numpy(), (x.shape[1], 1))
        draws = np.random.default_rng(0).permuted(draws, axis=1)
        return [x.where(x != _NEW, draw) for draw in torch.from_numpy(draws).T]


def filled(
    x: Tensor, fill: Tensor | None, marked: Tensor | None, carried: Tensor | None = None
) -> Tensor:
    """Replace each NaN, and add the columns that mark where one was."""
    if fill is None or marked is None:
        return x
    missing = x.isnan()
    if carried is not None and missing.any():
        places = torch.arange(x.shape[-2])[:, None]
        latest = torch.where(missing, -1, places).cummax(-2).values
        first = missing.byte().argmin(-2, keepdim=True)
        x = x.gather(-2, latest.where(latest >= 0, first)).where(carried, x)
    return torch.cat([x.double().where(~x.isnan(), fill), missing[..., marked]], dim=-1)


def pad(x: Tensor, attended: Tensor | None) -> Tensor:
    """Pack inputs and their mask together, as `Signature.padded` describes."""
    if attended is None:
        return x
    if not x.is_floating_point():
        return x.where(attended, -1)
    return torch.cat([x, attended[..., None].to(x.dtype)], dim=-1)


def _places(known: Tensor, values: Tensor) -> Tensor:
    return torch.searchsorted(known.to(values.device), values.long().contiguous())


@dataclass(frozen=True)
class Extent:
    """The least, the greatest and the mean of each column."""

    low: Tensor
    high: Tensor
    mean: Tensor

    @classmethod
    def of(cls, chunks: Iterable[Float[Tensor, "t d"]]) -> "Extent":
        low, high, total, count = torch.tensor(torch.inf), torch.tensor(-torch.inf), 0.0, 0
        for chunk in filter(len, chunks):
            low, high = chunk.amin(0).minimum(low), chunk.amax(0).maximum(high)
            total, count = chunk.sum(0) + total, count + len(chunk)  # type: ignore[assignment]
        return cls(low, high, torch.as_tensor(total) / count)

    @property
    def spread(self) -> Tensor:
        return self.high - self.low

    @property
    def varies(self) -> Tensor:
        """Whether each column differs by more than rounding, as a sum of probabilities does not."""
        single = (self.low.float() == self.low) & (self.high.float() == self.high)
        step = torch.where(single, torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps)
        return self.spread > _ROUNDINGS * step * self.low.abs().maximum(self.high.abs())


def whitening(chunks: Iterable[Float[Tensor, "t d"]], extent: Extent) -> Float[Tensor, "d d"]:
    """Return the map that gives centred columns unit variance and no correlation."""
    moments, count = torch.zeros(2 * extent.mean.shape, dtype=torch.float64), 0
    for chunk in chunks:
        centred = chunk - extent.mean
        moments, count = moments + centred.T @ centred, count + len(chunk)
    scale = torch.where(extent.spread > 0, (moments.diag() / (count - 1)).rsqrt(), 0.0)
    variance, axes = torch.linalg.eigh(scale[:, None] * moments * scale / count)
    gain = torch.where(variance > _NULL_VARIANCE * variance[-1], variance.rsqrt(), 0.0)
    return scale[:, None] * ((axes * gain) @ axes.T)


def deviation(chunks: Iterable[Float[Tensor, "t e"]], extent: Extent) -> float:
    """Return the root mean square of all columns about their means."""
    total, count = 0.0, 0
    for chunk in chunks:
        total, count = total + (chunk - extent.mean).square().sum().item(), count + chunk.numel()
    return float((total / count) ** 0.5)


def deviations(chunks: Iterable[Float[Tensor, "t e"]], extent: Extent) -> Float[Tensor, "e"]:
    """Return the root mean square of each column about its mean."""
    total, count = torch.zeros_like(extent.mean), 0
    for chunk in chunks:
        total, count = total + (chunk - extent.mean).square().sum(0), count + len(chunk)
    return (total / count).sqrt()
