"""The whole audit of one model on one text: fit projections, measure heads, and test truncations."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from minrank.audit.files import REALISED_TOKENS, AuditMethod, AuditSettings, TextFindings
from minrank.pretrained.attention import (
    ByHead,
    Covariances,
    Projections,
    Ranks,
    fit_projections,
    kernel_spectrum,
    truncated,
    watched,
)
from minrank.pretrained.files import Row, TensorsByName
from minrank.pretrained.job import StageBar
from minrank.pretrained.losses import (
    BudgetSearch,
    Loss,
    cache_bytes,
    check_unchanged,
    check_weights,
    model_losses,
)
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import TEST, TRAIN, VALIDATION, TextWindows
from minrank.theory.attention import split_attention
from minrank.theory.spectra import RANK_MEASURES, factored_singular_values

_METHODS: tuple[AuditMethod, ...] = ("plain", "whitened", "allotted")
_SEARCHED: tuple[AuditMethod, ...] = ("allotted", "whitened")
# Each window costs two decompositions of context x context numbers for every head.
_MOST_WINDOWS, _COMPARED = 8, 4


@torch.inference_mode()
def measure_text(
    loaded: LoadedModel, windows: TextWindows, settings: AuditSettings, progress_bar: StageBar
) -> tuple[TextFindings, TensorsByName]:
    """Return what was measured, and the tensors that `apply_cut` needs."""
    size, counts = loaded.head_size, {split: len(rows) for split, rows in windows.rows.items()}
    progress_bar.stage("fitting", counts[TRAIN])
    moments = gather_moments(loaded, windows, progress_bar.advance)
    units = loaded.key_heads if settings.share == "group" else loaded.heads
    fitted = {
        "plain": fit_projections(*loaded.weight_moments(), moments.key_mean, units),
        "whitened": fit_projections(moments.queries, moments.keys, moments.key_mean, units),
    }
    first = windows.batch(windows.rows[TEST][:1])
    check_weights(loaded, first)
    at_full_rank = (truncated(loaded, own, own.uniform(size)) for own in fitted.values())
    check = check_unchanged(loaded, first, at_full_rank)

    progress_bar.stage("measuring heads", sum(map(len, realised_rows(windows))))
    heads = measure_heads(loaded, windows, moments, progress_bar.advance)

    scorer = AuditScorer(loaded, windows, fitted, progress_bar.advance)
    assert isinstance(settings.ranks, list)
    tested: list[tuple[AuditMethod, int]] = [("none", size), ("whitened", size)]
    tested += [(method, rank) for rank in settings.ranks for method in _METHODS]
    budget = chosen = None
    if settings.loss_budget is not None:
        trials = math.ceil(1.5 * math.log2(size)) + 2
        progress_bar.stage("choosing a rank", counts[VALIDATION] * trials + counts[TRAIN])
        budget = choose_rank(partial(scorer.score, VALIDATION), size, settings.loss_budget)
        chosen = budget["method"], budget["rank"]
        tested.append(chosen)
    tested = sorted(set(tested), key=lambda own: (("none", *_METHODS).index(own[0]), own[1]))
    progress_bar.stage("testing", counts[TEST] * len(tested))
    truncation: list[Row] = [scorer.test_row(*own) | {"chosen": own == chosen} for own in tested]

    if budget is not None:
        (row,) = (row for row in truncation if row["chosen"])
        budget |= {key: value for key, value in row.items() if key != "chosen"}
        budget |= {
            "loss_budget": settings.loss_budget,
            # Full rank drops nothing, so what it adds to the loss is rounding.
            "confirmed": row["rank"] == size or row["increase"] <= settings.loss_budget,
            "ranks": scorer.ranks(row["method"], row["rank"]).tolist(),
        }
    columns = {f"allotted_rank_at_{r}": scorer.ranks("allotted", r) for r in settings.ranks}
    columns |= {"chosen_rank": scorer.ranks(*chosen)} if chosen else {}
    for head in heads:
        unit = head["head"] * units // loaded.heads
        head |= {name: int(ranks[head["layer"], unit]) for name, ranks in columns.items()}
    tokens = {split: count * windows.context for split, count in counts.items()}
    findings = TextFindings(
        tokens=tokens, check=check, heads=heads, truncation=truncation, budget=budget
    )
    tensors = {
        f"{method}.{name}": tensor
        for method, projections in fitted.items()
        for name, tensor in asdict(projections).items()
    }
    return findings, tensors | {"sample": loaded.sample()}


def choose_rank(score: Callable[[AuditMethod, int, bool], Loss], size: int, budget: float) -> Row:
    """Find the smallest mean rank that passes, allotted or uniform. The lower loss then wins."""
    search = BudgetSearch(budget)

    def passes(method: AuditMethod, rank: int, with_training: bool) -> bool:
        return search.passes(score(method, rank, with_training), method=method, rank=rank)

    def in_order(rank: int) -> list[AuditMethod]:
        return sorted(_SEARCHED, key=lambda method: score(method, rank, False).loss)

    def best(rank: int) -> AuditMethod | None:
        return next((method for method in in_order(rank) if passes(method, rank, True)), None)

    rank = search.smallest(
        range(1, size),
        lambda rank: any(passes(method, rank, False) for method in _SEARCHED),
        lambda rank: best(rank) is not None,
    )
    method = best(rank) if rank else "whitened"
    return {"method": method, "rank": rank or size, "trials": list(search.trials.values())}


class AuditScorer:
    """Measures each truncation once on each set."""

    def __init__(
        self,
        loaded: LoadedModel,
        windows: TextWindows,
        fitted: Mapping[str, Projections],
        advance: Callable[[int], object],
    ) -> None:
        self.loaded, self.windows, self.fitted, self.advance = loaded, windows, fitted, advance
        self._known: dict[tuple[str, AuditMethod, int], Tensor] = {}

    def ranks(self, method: AuditMethod, rank: int) -> Ranks:
        whitened = self.fitted["whitened"]
        return whitened.allot(rank) if method == "allotted" else whitened.uniform(rank)

    def score(
        self, split: str, method: AuditMethod, rank: int, with_training: bool = False
    ) -> Loss:
        """`with_training` lets the limit allow for the rare losses of the training set too."""

        def both(split: str) -> tuple[Tensor, Tensor]:
            original = self._losses(split, "none", self.loaded.head_size)
            return self._losses(split, method, rank), original

        return Loss.of(*both(split), torch.sub(*both(TRAIN)) if with_training else None)

    def test_row(self, method: AuditMethod, rank: int) -> Row:
        """Return a row of truncation.csv."""
        with self._truncated(method, rank):
            sizes = cache_bytes(self.loaded.model) if self.loaded.family.causal else (None, None)
        row = {"method": method, "rank": rank, **asdict(self.score(TEST, method, rank))}
        return row | {"key_bytes_per_token": sizes[0], "value_bytes_per_token": sizes[1]}

    def _truncated(self, method: AuditMethod, rank: int) -> AbstractContextManager[object]:
        if method == "none":
            return nullcontext()
        fitted = self.fitted["plain" if method == "plain" else "whitened"]
        return truncated(self.loaded, fitted, self.ranks(method, rank))

    def _losses(self, split: str, method: AuditMethod, rank: int) -> Tensor:
        if method == "allotted" and rank in (1, self.loaded.head_size):
            method = "whitened"
        if (split, method, rank) not in self._known:
            model, causal = self.loaded.model, self.loaded.family.causal
            with self._truncated(method, rank):
                losses = model_losses(model, self.windows.batches(split), causal, self.advance)
            self._known[split, method, rank] = losses
        return self._known[split, method, rank]


@dataclass(frozen=True, kw_only=True)
class Moments:
    queries: Covariances
    """Not centred: the mean query tells keys apart."""
    keys: Covariances
    """Centred: the mean key moves all of a row's scores alike."""
    key_mean: Float[Tensor, "layers key_heads d"]


def gather_moments(
    loaded: LoadedModel, windows: TextWindows, advance: Callable[[int], object]
) -> Moments:
    """Return the covariances of each head's queries and keys on the training set."""
    layers, d = len(loaded.layers), loaded.head_size
    queries = torch.zeros(layers, loaded.heads, d, d, dtype=torch.float64)
    keys = torch.zeros(layers, loaded.key_heads, d, d, dtype=torch.float64)
    key_sum = torch.zeros(layers, loaded.key_heads, d, dtype=torch.float64)

    def add(layer: int, q: ByHead, k: ByHead, mask: Tensor | None) -> None:
        q, k = (x.cpu().double().transpose(0, 1).flatten(1, 2) for x in (q, k))
        queries[layer] += q.mT @ q
        keys[layer] += k.mT @ k
        key_sum[layer] += k.sum(1)

    with watched(loaded, add):
        for batch in windows.batches(TRAIN):
            loaded.model.base_model(batch.inputs, use_cache=False)
            advance(len(batch.inputs))
    loaded.require_finite(queries, keys)
    count = len(windows.rows[TRAIN]) * windows.context
    mean = key_sum / count
    return Moments(
        queries=queries / count,
        keys=keys / count - mean[..., :, None] * mean[..., None, :],
        key_mean=mean,
    )


def realised_rows(windows: TextWindows) -> list[list[int]]:
    """Return groups of windows from all over the text. A group's attention is compared."""
    rows = windows.rows[TRAIN]
    count = min(len(rows), _MOST_WINDOWS)
    spread = [rows[index * len(rows) // count] for index in range(count)]
    return [group.tolist() for group in np.array_split(spread, max(1, count // _COMPARED))]


def measure_heads(
    loaded: LoadedModel, windows: TextWindows, moments: Moments, advance: Callable[[int], object]
) -> list[Row]:
    """Return the ranks of each head, and where its attention goes."""
    columns = _ranks("static", kernel_spectrum(*loaded.weight_moments()))
    columns |= _ranks("whitened", kernel_spectrum(moments.queries, moments.keys))
    columns |= _realised(loaded, windows, advance)
    return [
        {"layer": layer, "head": head, "key_head": head * loaded.key_heads // loaded.heads}
        | {name: values[layer, head].item() for name, values in columns.items()}
        for layer in range(len(loaded.layers))
        for head in range(loaded.heads)
    ]


def _realised(
    loaded: LoadedModel, windows: TextWindows, advance: Callable[[int], object]
) -> dict[str, Float[Tensor, "layers heads"]]:
    sums: dict[str, Tensor] = defaultdict(
        lambda: torch.zeros(len(loaded.layers), loaded.heads, dtype=torch.float64)
    )

    def add(layer: int, queries: ByHead, keys: ByHead, mask: Tensor | None) -> None:
        for head in range(loaded.heads):
            q = queries[:, head, None].cpu()
            k = keys[:, head * loaded.key_heads // loaded.heads, None].cpu()
            k = k - k.mean(-2, keepdim=True)
            attention = (q @ k.mT + (0 if mask is None else mask.cpu())).softmax(-1)
            fractions, content = split_attention(attention, windows.sinks)
            found = _ranks("scores", factored_singular_values(q, k))
            found |= _ranks("attention", _singular_values(attention))
            found |= {f"{part}_share": own for part, own in fractions.items()}
            found |= _ranks("content", _singular_values(content))
            for name, values in found.items():
                sums[name][layer, head] += values.sum()

    groups = realised_rows(windows)
    length = REALISED_TOKENS if loaded.family.causal else None
    with watched(loaded, add):
        for rows in groups:
            loaded.model.base_model(windows.batch(rows).inputs[:, :length], use_cache=False)
            advance(len(rows))
    return {name: total / sum(map(len, groups)) for name, total in sums.items()}


def _singular_values(matrix: Tensor) -> Tensor:
    """Faster than an SVD. Attention's tiniest weights would be slow subnormals in float32."""
    matrix = matrix.double()
    return torch.linalg.eigvalsh(matrix @ matrix.mT).flip(-1).clamp(min=0).sqrt()


def _ranks(name: str, singular_values: Tensor) -> dict[str, Tensor]:
    return {f"{name}_{kind}": measure(singular_values) for kind, measure in RANK_MEASURES.items()}
