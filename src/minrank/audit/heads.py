"""The ranks of each head, and where its attention goes."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from minrank.audit.files import REALISED_TOKENS
from minrank.audit.moments import Moments
from minrank.pretrained.attention import Heads, watched
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.projections import kernel_spectrum
from minrank.pretrained.windows import Windows
from minrank.theory.spectra import RANK_MEASURES, factored_singular_values
from minrank.theory.structure import split_attention

# Each window costs two decompositions of context x context numbers for every head.
_MOST_WINDOWS, _COMPARED = 8, 4


def realised_rows(windows: Windows) -> list[list[int]]:
    """Return groups of windows from all over the text. A group's attention is compared."""
    rows = windows.rows["fit"]
    count = min(len(rows), _MOST_WINDOWS)
    spread = [rows[index * len(rows) // count] for index in range(count)]
    return [group.tolist() for group in np.array_split(spread, max(1, count // _COMPARED))]


def measure_heads(
    audited: AuditedModel, windows: Windows, moments: Moments, advance: Callable[[int], object]
) -> list[dict[str, Any]]:
    columns = _ranks("static", kernel_spectrum(*audited.weight_moments()))
    columns |= _ranks("whitened", kernel_spectrum(moments.queries, moments.keys))
    columns |= _realised(audited, windows, advance)
    return [
        {"layer": layer, "head": head, "key_head": head * audited.key_heads // audited.heads}
        | {name: values[layer, head].item() for name, values in columns.items()}
        for layer in range(len(audited.layers))
        for head in range(audited.heads)
    ]


def _realised(
    audited: AuditedModel, windows: Windows, advance: Callable[[int], object]
) -> dict[str, Float[Tensor, "layers heads"]]:
    sums: dict[str, Tensor] = defaultdict(
        lambda: torch.zeros(len(audited.layers), audited.heads, dtype=torch.float64)
    )

    def add(layer: int, queries: Heads, keys: Heads, mask: Tensor | None) -> None:
        for head in range(audited.heads):
            q = queries[:, head, None].cpu()
            k = keys[:, head * audited.key_heads // audited.heads, None].cpu()
            k = k - k.mean(-2, keepdim=True)
            attention = (q @ k.mT + (0 if mask is None else mask.cpu())).softmax(-1)
            shares, content = split_attention(attention, windows.sinks)
            found = _ranks("scores", factored_singular_values(q, k))
            found |= _ranks("attention", _singular_values(attention))
            found |= {f"{part}_share": share for part, share in shares.items()}
            found |= _ranks("content", _singular_values(content))
            for name, values in found.items():
                sums[name][layer, head] += values.sum()

    groups = realised_rows(windows)
    length = REALISED_TOKENS if audited.family.causal else None
    with watched(audited, add):
        for rows in groups:
            audited.model.base_model(windows.batch(rows).inputs[:, :length], use_cache=False)
            advance(len(rows))
    return {name: total / sum(map(len, groups)) for name, total in sums.items()}


def _singular_values(matrix: Tensor) -> Tensor:
    """Faster than an SVD. Attention's tiniest weights would be slow subnormals in float32."""
    matrix = matrix.double()
    return torch.linalg.eigvalsh(matrix @ matrix.mT).flip(-1).clamp(min=0).sqrt()


def _ranks(name: str, singular_values: Tensor) -> dict[str, Tensor]:
    return {f"{name}_{kind}": measure(singular_values) for kind, measure in RANK_MEASURES.items()}
