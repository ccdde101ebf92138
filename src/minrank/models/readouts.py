"""From the heads' outputs, and the token that asked, to a prediction."""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

Readout = Literal["none", "linear", "query", "mlp"]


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
