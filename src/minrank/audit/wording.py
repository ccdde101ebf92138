"""What an audit found, in sentences and tables."""

import math
import re
from statistics import median

from minrank.audit.files import Audit, AuditedText, Row
from minrank.render.results import file_name
from minrank.render.tables import Table, aligned

METHODS = {"plain": "plain SVD", "whitened": "whitened SVD", "allotted": "allotted by head"}
MATRICES = {
    "static": "static kernel",
    "whitened": "whitened kernel",
    "scores": "realised scores",
    "attention": "attention",
    "content": "attention without sink, local and position",
}
MEASURES = {"rank_99": "99% rank", "energy_rank": "energy rank", "numerical_rank": "numerical rank"}
SHARES = {
    "sink": "on the first token, or an encoder's separator",
    "local": "on the query and its nearest neighbours",
    "position": "where other text puts it too",
    "content": "the rest",
}

SMALL_COST = 0.05
"""With no budget, the headline names the smallest cut that added at most this many nats."""


def shared_model(model: Row) -> Row:
    """Describe the model for others: by its name on the hub, or by its folder's alone."""
    name = model["checkpoint"]
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    return model | {"checkpoint": name if on_hub else file_name(name)}


def uncut(text: AuditedText) -> Row:
    return next(row for row in text.truncation if row["method"] == "none")


def headline(audit: Audit) -> str:
    """Return the whole audit in one line."""
    parts = [
        f"{text.name}: {answer(audit, text)}" if len(audit.texts) > 1 else answer(audit, text)
        for text in audit.texts
    ]
    return " ".join([*parts, *unfinished(audit)])


def unfinished(audit: Audit) -> list[str]:
    return [f"{name} is not audited yet: run the command again." for name in audit.pending]


def featured(audit: Audit, text: AuditedText) -> Row | None:
    """Return the cut that the answer names: the budget's, else the smallest cheap one."""
    if text.budget:
        return text.budget
    size = audit.model["head_size"]
    cuts = [row for row in text.truncation if row["rank"] < size and row["increase"] is not None]
    if cheap := [row for row in cuts if row["increase"] <= SMALL_COST]:
        return min(cheap, key=lambda row: (row["rank"], row["increase"]))
    return min(cuts, key=lambda row: row["increase"], default=None)


def answer(audit: Audit, text: AuditedText) -> str:
    size, budget, best = audit.model["head_size"], text.budget, featured(audit, text)
    if best is None:
        return f"No rank under the full {size} was measured."
    if budget is None and best["increase"] <= SMALL_COST:
        return f"The smallest cut tried that costs under {SMALL_COST} nat is {_cut(best, size)}."
    if budget is None:
        return f"Every cut tried costs over {SMALL_COST} nat; the cheapest is {_cut(best, size)}."
    limit = f"the budget of {budget['loss_budget']:g} nat"
    if budget["rank"] == size:
        return f"No cut stays within {limit}: the heads keep all {size} directions."
    if budget["confirmed"]:
        error = budget["standard_error"]
        close = error is None or budget["increase"] + error > budget["loss_budget"]
        doubt = " The margin is within the noise; more tokens would settle it." if close else ""
        return f"Confirmed within {limit}: {_cut(budget, size)}.{doubt}"
    return (
        f"NOT confirmed: the cut chosen for {limit} went over it on other text. It is "
        f"{_cut(budget, size)}. Raise tokens, or lower loss_budget."
    )


def _cut(row: Row, size: int) -> str:
    rank = "mean rank" if row["method"] == "allotted" else "rank"
    return (
        f"{rank} {row['rank']} of {size} ({METHODS[row['method']]}), at {added_loss(row)} nat "
        "of held-out loss"
    )


def added_loss(row: Row) -> str:
    if row["increase"] is None:
        return "not finite"
    error = f" ± {row['standard_error']:.3f}" if row["standard_error"] else ""
    return f"{round(row['increase'], 3) or 0:+.3f}{error}".removesuffix(" ± 0.000")


def saving(audit: Audit, text: AuditedText) -> str:
    """Say what a cut saves, and what it does not."""
    if not audit.model["causal"]:
        return "An encoder keeps no cache, so a cut saves no memory; its weights do not shrink."
    same = "Values, weights and the work outside attention do not shrink."
    if audit.settings["share"] == "head" and audit.model["key_heads"] < audit.model["heads"]:
        same += " With share=head each query head needs its own keys; share=group saves more."
    cut = featured(audit, text)
    if cut is None or cut["rank"] == audit.model["head_size"]:
        return f"A cut narrows only the cached keys. {same}"
    before, after = uncut(text)["key_bytes_per_token"], cut["key_bytes_per_token"]
    keys, cache = _saved(text, cut)
    return (
        f"Its cached keys take {after:,} bytes a token instead of {before:,}: {keys} less, or "
        f"{cache} of the key-value cache. {same}"
    )


def _saved(text: AuditedText, row: Row) -> tuple[str, str]:
    keys, values = (uncut(text)[f"{kind}_bytes_per_token"] for kind in ("key", "value"))
    saved = keys - row["key_bytes_per_token"]
    return f"{saved / keys:.0%}", f"{saved / (keys + values):.0%}"


def basis(audit: Audit, text: AuditedText) -> str:
    """Say what the figures rest on."""
    loss = "loss" if audit.model["causal"] else "masked-token loss"
    chosen = f", chosen on {text.tokens['choose']:,}" if text.budget else ""
    sampled = "" if text.whole else ", sampled from all over the file"
    return (
        f"Uncut {loss} {uncut(text)['loss']:.4f} nat a token. Fitted on {text.tokens['fit']:,} "
        f"tokens{chosen} and tested on {text.tokens['test']:,} others{sampled} "
        f"({read_as(text.encoding, text.field)})."
    )


def read_as(encoding: str, field: str | None) -> str:
    return f"read as {encoding}" + (f", from each record's `{field}`" if field else "")


def loss_table(audit: Audit, text: AuditedText) -> Table:
    """The nats that each cut adds, a row for each rank."""
    causal = audit.model["causal"]
    table = [["rank", *METHODS.values(), *(["keys saved", "cache saved"] if causal else [])]]
    for rank in sorted({row["rank"] for row in text.truncation}):
        rows = {row["method"]: row for row in text.truncation if row["rank"] == rank}
        cells = [added_loss(rows[method]) if method in rows else "" for method in METHODS]
        # Unequal ranks leave a few numbers of padding, so the savings are the best cut's own.
        best = min(rows.values(), key=lambda row: math.inf if row["loss"] is None else row["loss"])
        table.append([str(rank), *cells, *(_saved(text, best) if causal else ())])
    return table


def rank_table(text: AuditedText) -> Table:
    return [
        ["median over heads", *MEASURES.values()],
        *(
            [label, *(f"{median(h[f'{name}_{m}'] for h in text.heads):.1f}" for m in MEASURES)]
            for name, label in MATRICES.items()
        ),
    ]


def mean_shares(text: AuditedText) -> dict[str, float]:
    return {p: sum(head[f"{p}_share"] for head in text.heads) / len(text.heads) for p in SHARES}


def shares_sentence(text: AuditedText) -> str:
    shares = ", ".join(f"{share:.0%} {part}" for part, share in mean_shares(text).items())
    return f"The attention is {shares}."


def describe_model(audit: Audit) -> str:
    model = audit.model
    grouped = f" on {model['key_heads']} key heads" if model["key_heads"] < model["heads"] else ""
    return (
        f"{model['type']}, {model['layers']} layers of {model['heads']} heads{grouped}, head size "
        f"{model['head_size']}, windows of {audit.settings['context']} tokens"
    )


def describe_audit(audit: Audit) -> str:
    """Return what the command prints."""
    blocks = [f"{audit.model['checkpoint']}: {describe_model(audit)}"]
    for text in audit.texts:
        blocks += [
            "\n".join([f"{text.name}: {basis(audit, text)}", *text.notes]),
            f"{aligned(rank_table(text))}\n{shares_sentence(text)}",
            f"Nats added to the held-out loss:\n{aligned(loss_table(audit, text))}",
            f"{answer(audit, text)}\n{saving(audit, text)}",
        ]
    return "\n\n".join([*blocks, *unfinished(audit)])
