"""What the backbone needs in order to forecast: tokens from a window, and a start that is linear."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.data.linear_forecast import LinearForecast, anchors, repeated
from minrank.signature import Signature

_CONTEXT, _LONGEST_PATCH = 3, 32


class Patches(nn.Module):
    """Embeds each step with those just before it, so that a token holds a cue and what followed it.

    Values are measured from the window's last, which takes out a drifting level and shows where the
    present has occurred before. Columns with a steady level are also given as they are.
    """

    def __init__(self, signature: Signature, width: int) -> None:
        super().__init__()
        self.steady = [column for column, drift in enumerate(signature.drift) if not drift]
        self.scales = [drift or 1.0 for drift in signature.drift]
        self.steps = min((signature.horizon or 1) + _CONTEXT, _LONGEST_PATCH, signature.seq_len)
        self.features = self.steps * (signature.input_size + len(self.steady))
        self.layers = nn.Sequential(
            nn.Linear(self.features, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n w"]:
        x = torch.cat([(x - x[:, -1:]) / x.new_tensor(self.scales), x[..., self.steady]], dim=-1)
        padded = torch.cat([x[:, :1].expand(-1, self.steps - 1, -1), x], dim=1)
        h: Tensor = self.layers(padded.unfold(1, self.steps, 1).flatten(-2))
        return h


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
        scale = repeated(x.new_tensor([[[drift or 1.0 for drift in signature.drift]]]), signature)
        level = repeated(anchors(x, signature), signature)
        return level + self.gain * self.linear.change(x) + scale * y
