"""The whole audit of one model on one text."""

import math
from dataclasses import asdict, replace

import torch
from torch import Tensor

from minrank.audit.budget import choose_cut
from minrank.audit.check import check_full_rank, check_weights
from minrank.audit.heads import measure_heads, realised_rows
from minrank.audit.losses import Scorer
from minrank.audit.meter import Meter
from minrank.audit.moments import gather_moments
from minrank.audit.projections import fit_projections
from minrank.audit.settings import AuditSettings
from minrank.audit.subject import Subject
from minrank.audit.windows import Windows
from minrank.errors import MinrankError
from minrank.results.audit import Findings, Method, Row

_CONTEXT = 256
_METHODS: tuple[Method, ...] = ("plain", "whitened", "allotted")


def settle(settings: AuditSettings, subject: Subject) -> AuditSettings:
    """Fill in what follows from the model, and refuse what it cannot do."""
    size, longest = subject.head_size, subject.longest_context
    ranks = [settings.ranks] if isinstance(settings.ranks, int) else settings.ranks
    if ranks is None:
        ranks = [max(1, size * quarters // 4) for quarters in (1, 2, 3)]
    if max(ranks, default=0) > size:
        raise MinrankError(
            f"ranks has {max(ranks)}, and the heads of {subject.name} have size {size}. Lower it."
        )
    context = settings.context or min(_CONTEXT, longest)
    if context > longest:
        raise MinrankError(
            f"context={context} is more than the {longest} positions of {subject.name}. Lower it."
        )
    if settings.tokens is not None and settings.tokens < 4 * context:
        raise MinrankError(
            f"tokens={settings.tokens} is too few for four windows of context={context}. "
            f"Raise it to {4 * context} or more, or lower context."
        )
    return replace(
        settings,
        ranks=sorted(set(ranks)),
        share=settings.share or ("group" if subject.key_heads < subject.heads else "head"),
        context=context,
        device=str(subject.model.device),
        dtype=str(subject.model.dtype).removeprefix("torch."),  # type: ignore[arg-type]
    )


@torch.inference_mode()
def examine(
    subject: Subject, windows: Windows, settings: AuditSettings, meter: Meter
) -> tuple[Findings, dict[str, Tensor]]:
    """Return what was measured, and the tensors that `apply_cut` needs."""
    size, counts = subject.head_size, {role: len(rows) for role, rows in windows.rows.items()}
    meter.stage("fitting", counts["fit"])
    moments = gather_moments(subject, windows, meter.advance)
    units = subject.key_heads if settings.share == "group" else subject.heads
    fitted = {
        "plain": fit_projections(*subject.weight_moments(), moments.key_mean, units),
        "whitened": fit_projections(moments.queries, moments.keys, moments.key_mean, units),
    }
    first = windows.batch(windows.rows["test"][:1])
    check_weights(subject, first)
    check = check_full_rank(subject, first, fitted)

    meter.stage("measuring heads", sum(map(len, realised_rows(windows))))
    heads = measure_heads(subject, windows, moments, meter.advance)

    scorer = Scorer(subject, windows, fitted, meter.advance)
    assert isinstance(settings.ranks, list)
    cuts: list[tuple[Method, int]] = [("none", size), ("whitened", size)]
    cuts += [(method, rank) for rank in settings.ranks for method in _METHODS]
    budget = chosen = None
    if settings.loss_budget is not None:
        meter.stage("choosing a cut", counts["choose"] * (math.ceil(math.log2(size)) + 3))
        budget = choose_cut(lambda *cut: scorer.score("choose", *cut), size, settings.loss_budget)
        chosen = budget["method"], budget["rank"]
        cuts.append(chosen)
    cuts = sorted(set(cuts), key=lambda cut: (("none", *_METHODS).index(cut[0]), cut[1]))
    meter.stage("testing cuts", counts["test"] * len(cuts))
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
        unit = head["head"] * units // subject.heads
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
    return findings, tensors | {"sample": subject.sample()}


def _row(scorer: Scorer, method: Method, rank: int) -> Row:
    keys, values = scorer.cache_bytes(method, rank) or (None, None)
    return {
        "method": method,
        "rank": rank,
        **asdict(scorer.score("test", method, rank)),
        "key_bytes_per_token": keys,
        "value_bytes_per_token": values,
    }
