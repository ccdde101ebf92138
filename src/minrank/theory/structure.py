"""The parts of attention that need no content: sinks, near neighbours and fixed positions."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

LOCAL_REACH = 2
"""A key is local if it is at most this many tokens from its query."""

PARTS = ("sink", "local", "position", "content")


def split_attention(
    attention: Float[Tensor, "texts heads n n"], sinks: Sequence[int] = (0,)
) -> tuple[dict[str, Float[Tensor, "texts heads"]], Float[Tensor, "texts heads n n"]]:
    """Return each part's share of the weight, and the content part. The shares sum to 1.

    Weight goes to the first part that fits: `local`; `sink`, on the given keys; `position`, as much
    of a weight as the other texts put in the same place on average; and `content`, the rest.

    >>> shares, _ = split_attention(torch.eye(8).expand(2, 1, 8, 8))
    >>> shares["local"].mean().item()
    1.0
    """
    texts, _, n, _ = attention.shape
    places = torch.arange(n, device=attention.device)
    local = (places[:, None] - places).abs() <= LOCAL_REACH
    sink = torch.isin(places, places[list(sinks)]) & ~local
    rest = attention * ~(local | sink)
    others = (rest.sum(0) - rest) / max(texts - 1, 1)
    content = (rest - others).clamp(min=0)
    # What is left of equal weights is rounding error, and would look like full rank.
    content = content * (content > 1e-5 * rest)
    parts = (attention * sink, attention * local, rest - content, content)
    return {k: part.sum((-1, -2)) / n for k, part in zip(PARTS, parts, strict=True)}, content
