"""The ends of a backbone: the encoder makes vectors of the inputs, and a readout predicts."""

from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.models.mixers.base import Mask
from minrank.signature import Signature

Positions = Literal["none", "one_hot", "learned"]
Readout = Literal["none", "linear", "query", "mlp"]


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
        elif width:
            self.embed = nn.Linear(signature.input_size, size)
        self.taps = nn.Parameter(torch.randn(conv, size) / conv**0.5) if conv else None
        self.place = (
            nn.Parameter(0.1 * torch.randn(signature.seq_len, size))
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
