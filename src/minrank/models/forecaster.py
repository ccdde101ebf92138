"""What the backbone needs in order to forecast: tokens from a window, and a start that is linear."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.data.linear_forecast import LinearForecast, anchors, repeated
from minrank.signature import Signature

_SHORTEST_PATCH, _LONGEST_PATCH = 4, 32
_NEAR_STEPS, _CUE_STEPS = 2, 3
_MOST_COLUMNS_PAIRED = 16
_MATCH_WIDTH = 0.25
"""In standard deviations."""
_MATCH_GAIN, _AGE_GAIN = 8.0, 2.0
"""These features are few among many, and attention settles early on those that stand out."""


class Patches(nn.Module):
    """Embeds each step of a window, with those just before it.

    Values are measured from the window's last, which takes out a drifting level. A token is also
    told its age, which of its values match the last step's, and how far the steps one horizon before
    it are from the window's end. Without those, a look-up by content takes many thousands of steps
    to learn.
    """

    def __init__(self, signature: Signature, width: int) -> None:
        super().__init__()
        self.signature, self.horizon = signature, signature.horizon or 1
        self.steps = min(max(self.horizon + 1, _SHORTEST_PATCH), _LONGEST_PATCH)
        columns = signature.input_size
        self.pairs_columns = columns <= _MOST_COLUMNS_PAIRED
        matches = columns**2 if self.pairs_columns else columns
        self.features = columns * (self.steps + _NEAR_STEPS + _CUE_STEPS) + 2 + matches
        self.own = nn.Linear(signature.input_size, width)
        self.context = nn.Linear(self.features, width, bias=False)
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n w"]:
        x = (x - anchors(x, self.signature)) / _scales(x, self.signature)
        change = x - x[:, -1:]
        cues = _before(x, _CUE_STEPS, self.horizon) - _before(x, _CUE_STEPS)[:, -1:]
        context = [_before(change, self.steps), _before(change.abs(), _NEAR_STEPS), cues.abs()]
        context += [_ages(x), self._matches(x)]
        h: Tensor = self.norm(self.own(x) + self.context(torch.cat(context, dim=-1)))
        return h

    def _matches(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n matches"]:
        """Compare each column of an earlier step with every column of the last, or with its own."""
        earlier, last = x[:, :-1], x[:, -1:]
        if self.pairs_columns:
            earlier, last = earlier[..., :, None], last[..., None, :]
        nearness = (1 - (earlier - last).abs().flatten(2) / _MATCH_WIDTH).clamp(min=0)
        return _MATCH_GAIN * nn.functional.pad(nearness, (0, 0, 0, 1))


def _ages(x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n 2"]:
    """Return how long ago each step was, and whether it is the last, each of variance about 1."""
    n = x.shape[1]
    age = torch.arange(n - 1, -1, -1, dtype=x.dtype, device=x.device)
    both = torch.stack([(age / n - 0.5) * 12**0.5, (age == 0).to(x) * n**0.5], dim=-1)
    return _AGE_GAIN * both.expand(len(x), -1, -1)


def _before(x: Float[Tensor, "b n d"], steps: int, lag: int = 0) -> Float[Tensor, "b n steps*d"]:
    """Return, for each position, the steps that end `lag` before it. The first step is repeated."""
    n, d = x.shape[1:]
    padded = torch.cat([x[:, :1].expand(-1, steps + lag - 1, -1), x], dim=1)
    return padded.flatten(1).unfold(1, steps * d, d)[:, :n]


def _scales(x: Tensor, signature: Signature) -> Float[Tensor, "1 1 d"]:
    return x.new_tensor([[[drift or 1.0 for drift in signature.drift]]])


class OverLinear(nn.Module):
    """Adds the network's output to the linear forecast, which is fitted first and then only scaled."""

    def __init__(self, signature: Signature) -> None:
        super().__init__()
        self.signature, self.linear = signature, LinearForecast(signature)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(
        self, x: Float[Tensor, "b n d"], y: Float[Tensor, "b outputs"]
    ) -> Float[Tensor, "b outputs"]:
        signature = self.signature
        scale = repeated(_scales(x, signature), signature)
        level = repeated(anchors(x, signature), signature)
        return level + self.gain * self.linear.change(x) + scale * y
