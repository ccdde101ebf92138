"""The covariances of each head's queries and keys on a text, gathered a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.pretrained.attention import Heads, watched
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.projections import Covariances
from minrank.pretrained.windows import Windows


@dataclass(frozen=True, kw_only=True)
class Moments:
    queries: Covariances
    """Not centred: the mean query tells keys apart."""
    keys: Covariances
    """Centred: the mean key moves all of a row's scores alike."""
    key_mean: Float[Tensor, "layers key_heads d"]


def gather_moments(
    audited: AuditedModel, windows: Windows, advance: Callable[[int], object]
) -> Moments:
    layers, d = len(audited.layers), audited.head_size
    queries = torch.zeros(layers, audited.heads, d, d, dtype=torch.float64)
    keys = torch.zeros(layers, audited.key_heads, d, d, dtype=torch.float64)
    key_sum = torch.zeros(layers, audited.key_heads, d, dtype=torch.float64)

    def add(layer: int, q: Heads, k: Heads, mask: Tensor | None) -> None:
        q, k = (x.cpu().double().transpose(0, 1).flatten(1, 2) for x in (q, k))
        queries[layer] += q.mT @ q
        keys[layer] += k.mT @ k
        key_sum[layer] += k.sum(1)

    with watched(audited, add):
        for batch in windows.batches("fit"):
            audited.model.base_model(batch.inputs, use_cache=False)
            advance(len(batch.inputs))
    if not (queries.sum() + keys.sum()).isfinite():
        raise MinrankError(
            f"{audited.name} gives numbers that are not finite. Use dtype=float32, and check "
            "its weights."
        )
    count = len(windows.rows["fit"]) * windows.context
    mean = key_sum / count
    return Moments(
        queries=queries / count,
        keys=keys / count - mean[..., :, None] * mean[..., None, :],
        key_mean=mean,
    )
