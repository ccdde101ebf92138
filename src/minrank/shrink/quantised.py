"""A model's loss with its key-value cache in 8 or 4 bits, as llama.cpp's q8_0 and q4_0 store it.

Every key and value is rounded before attention reads it, the newest token's too.
"""

import math
from typing import Any

import torch
from jaxtyping import Float
from scipy.linalg import hadamard
from torch import Tensor
from torch.nn.functional import pad

from minrank.pretrained.loading import transformers
from minrank.pretrained.losses import cache_of
from minrank.shrink.files import BLOCK

_SCALE_BITS = 16
_TURNED_HEAD = 64


def round_blocks(x: Float[Tensor, "*blocks block"], bits: int) -> Float[Tensor, "*blocks block"]:
    """Return what is read back from integers of 8 or 4 `bits`, with a float16 scale a block."""
    peak = x.gather(-1, x.abs().argmax(-1, keepdim=True))
    # Four bits reach from -8 to 7, so the largest number is put at -8, whatever its sign.
    scale = peak.abs() / 127 if bits == 8 else peak / -8
    steps = x * scale.reciprocal().where(scale != 0, 0)
    if bits == 8:
        return steps.sign() * (steps.abs() + 0.5).floor() * scale.half()
    return ((steps + 8.5).floor().clamp(max=15) - 8) * scale.half()


def stored(x: Float[Tensor, "b heads n d"], bits: int, turn: int) -> Float[Tensor, "b heads n d"]:
    """Round each token's heads end to end, padded to whole blocks.

    Groups of `turn` numbers are stored after a Hadamard rotation, which spreads their outliers.
    """
    if not x.numel():
        return x
    rows = x.transpose(1, 2).flatten(2).float()
    width = rows.shape[-1]
    rotation = torch.tensor(hadamard(turn)).to(rows) / turn**0.5
    turned = pad(rows, (0, -width % BLOCK)).unflatten(-1, (-1, turn)) @ rotation
    rounded = round_blocks(turned.reshape(-1, BLOCK), bits).view_as(turned) @ rotation
    return rounded.flatten(2)[..., :width].unflatten(-1, (x.shape[1], -1)).transpose(1, 2).to(x)


def turns(head_size: int | None) -> tuple[int, int]:
    """Return llama.cpp's `turn` for keys and for values.

    A shrunk model has no head size, and no server to follow. Ours is to turn each block.

    >>> turns(80), turns(64), turns(256), turns(192), turns(None)
    ((1, 1), (64, 64), (256, 64), (64, 64), (32, 32))
    """
    if head_size is None:
        return BLOCK, BLOCK
    if head_size % _TURNED_HEAD:
        return 1, 1
    return math.gcd(head_size, 2**30), _TURNED_HEAD


class QuantisedCache:
    """Called as `model` is for a loss, it runs `model` with a cache of `bits`."""

    def __init__(self, model: Any, bits: int, head_size: int | None) -> None:
        self.model, self.bits, self.turns = model, bits, turns(head_size)
        token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        output = model.base_model(token, use_cache=True)
        cache = cache_of(output)
        self.keyword = next(name for name, value in output.items() if value is cache)
        self.widths = [x.numel() for layer in cache.layers for x in (layer.keys, layer.values)]

    @property
    def bytes_per_token(self) -> int:
        if self.bits == 16:
            return 2 * sum(self.widths)
        blocks = sum(math.ceil(width / BLOCK) for width in self.widths)
        return blocks * (BLOCK * self.bits + _SCALE_BITS) // 8

    def __call__(self, ids: Tensor, use_cache: bool) -> Any:
        rounded_layers = []

        # A window is one pass, so nothing is kept for a next.
        def update(keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> Any:
            rounded_layers.append(layer)
            return stored(keys, self.bits, self.turns[0]), stored(values, self.bits, self.turns[1])

        cache = transformers().DynamicCache()
        cache.update = update
        output = self.model(ids, use_cache=True, **{self.keyword: cache})
        # A model that ignored this cache would seem to lose nothing.
        assert 2 * len(rounded_layers) == len(self.widths)
        return output
