"""The whole audit of one model on one text."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from minrank.audit.files import REALISED_TOKENS, AuditSettings, CutMethod, Findings, Row
from minrank.errors import MinrankError
from minrank.pretrained.attention import (
    Covariances,
    Heads,
    fit_projections,
    kernel_spectrum,
    watched,
)
from minrank.pretrained.job import ProgressBar, context_of
from minrank.pretrained.losses import Scorer, check_full_rank, check_weights, choose_cut
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.windows import Windows
from minrank.theory.attention import split_attention
from minrank.theory.spectra import RANK_MEASURES, factored_singular_values

_METHODS: tuple[CutMethod, ...] = ("plain", "whitened", "allotted")


def settle(settings: AuditSettings, audited: AuditedModel) -> AuditSettings:
    """Fill in what follows from the model, and refuse what it cannot do."""
    size = audited.head_size
    ranks = [settings.ranks] if isinstance(settings.ranks, int) else settings.ranks
    if ranks is None:
        ranks = [max(1, size * quarters // 4) for quarters in (1, 2, 3)]
    if max(ranks, default=0) > size:
        raise MinrankError(
            f"ranks has {max(ranks)}, and the heads of {audited.name} have size {size}. Lower it."
        )
    return replace(
        settings,
        ranks=sorted(set(ranks)),
        share=settings.share or ("group" if audited.key_heads < audited.heads else "head"),
        context=context_of(audited, settings.context, settings.tokens),
        device=str(audited.model.device),
        dtype=str(audited.model.dtype).removeprefix("torch."),  # type: ignore[arg-type]
    )


@torch.inference_mode()
def measure_text(
    audited: AuditedModel, windows: Windows, settings: AuditSettings, progress_bar: ProgressBar
) -> tuple[Findings, dict[str, Tensor]]:
    """Return what was measured, and the tensors that `apply_cut` needs."""
    size, counts = audited.head_size, {role: len(rows) for role, rows in windows.rows.items()}
    progress_bar.stage("fitting", counts["fit"])
    moments = gather_moments(audited, windows, progress_bar.advance)
    units = audited.key_heads if settings.share == "group" else audited.heads
    fitted = {
        "plain": fit_projections(*audited.weight_moments(), moments.key_mean, units),
        "whitened": fit_projections(moments.queries, moments.keys, moments.key_mean, units),
    }
    first = windows.batch(windows.rows["test"][:1])
    check_weights(audited, first)
    check = check_full_rank(audited, first, fitted)

    progress_bar.stage("measuring heads", sum(map(len, realised_rows(windows))))
    heads = measure_heads(audited, windows, moments, progress_bar.advance)

    scorer = Scorer(audited, windows, fitted, progress_bar.advance)
    assert isinstance(settings.ranks, list)
    cuts: list[tuple[CutMethod, int]] = [("none", size), ("whitened", size)]
    cuts += [(method, rank) for rank in settings.ranks for method in _METHODS]
    budget = chosen = None
    if settings.loss_budget is not None:
        progress_bar.stage("choosing a cut", counts["choose"] * (math.ceil(math.log2(size)) + 3))
        budget = choose_cut(lambda *cut: scorer.score("choose", *cut), size, settings.loss_budget)
        chosen = budget["method"], budget["rank"]
        cuts.append(chosen)
    cuts = sorted(set(cuts), key=lambda cut: (("none", *_METHODS).index(cut[0]), cut[1]))
    progress_bar.stage("testing cuts", counts["test"] * len(cuts))
    truncation: list[Row] = [_row(scorer, *cut) | {"chosen": cut == chosen} for cut in cuts]

    if budget is not None:
        (row,) = (row for row in truncation if row["chosen"])
        ranks = scorer.ranks(row["method"], row["rank"])
        budget |= {key: value for key, value in row.items() if key != "chosen"}
        budget |= {
            "loss_budget": settings.loss_budget,
            # Full rank cuts nothing, so what it adds to the loss is rounding.
            "confirmed": row["rank"] == size or row["increase"] <= settings.loss_budget,
            "ranks": ranks.tolist(),
        }
    columns = {f"allotted_rank_at_{r}": scorer.ranks("allotted", r) for r in settings.ranks}
    columns |= {"chosen_rank": scorer.ranks(*chosen)} if chosen else {}
    for head in heads:
        unit = head["head"] * units // audited.heads
        head |= {name: int(ranks[head["layer"], unit]) for name, ranks in columns.items()}
    findings = Findings(
        tokens={role: count * windows.context for role, count in counts.items()},
        check=check,
        heads=heads,
        truncation=truncation,
        budget=budget,
    )
    tensors = {
        f"{method}.{name}": tensor
        for method, projections in fitted.items()
        for name, tensor in asdict(projections).items()
    }
    return findings, tensors | {"sample": audited.sample()}


def _row(scorer: Scorer, method: CutMethod, rank: int) -> Row:
    keys, values = scorer.cache_bytes(method, rank) or (None, None)
    return {
        "method": method,
        "rank": rank,
        **asdict(scorer.score("test", method, rank)),
        "key_bytes_per_token": keys,
        "value_bytes_per_token": values,
    }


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
