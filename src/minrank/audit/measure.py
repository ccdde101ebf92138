"""The whole audit of one model on one text."""

import math
from dataclasses import asdict, replace

import torch
from torch import Tensor

from minrank.audit.files import CutMethod, Findings, Row
from minrank.audit.heads import measure_heads, realised_rows
from minrank.audit.moments import gather_moments
from minrank.audit.settings import AuditSettings
from minrank.errors import MinrankError
from minrank.pretrained.budget import choose_cut
from minrank.pretrained.check import check_full_rank, check_weights
from minrank.pretrained.inputs import context_of
from minrank.pretrained.losses import Scorer
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.progress import ProgressBar
from minrank.pretrained.projections import fit_projections
from minrank.pretrained.windows import Windows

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
