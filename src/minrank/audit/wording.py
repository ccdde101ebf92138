"""What an audit found, in sentences and tables."""

import math
from statistics import median

from minrank.audit.files import Audit, AuditedText
from minrank.config.catalog import Settings
from minrank.pretrained.files import Row
from minrank.pretrained.results import added_loss, describe_shape, read_as
from minrank.render.tables import Number, Table, aligned
from minrank.store.out import nearby

METHODS = {"plain": "plain SVD", "whitened": "whitened SVD", "allotted": "allotted by head"}
MATRICES = {
    "static": "static kernel",
    "whitened": "whitened kernel",
    "scores": "realised scores",
    "attention": "attention",
    "content": "attention without sink, local and position",
}
MEASURES = {"rank_99": "99% rank", "energy_rank": "energy rank", "numerical_rank": "numerical rank"}
DESTINATIONS = {
    "sink": "on the first token, or an encoder's separator",
    "local": "on the query and its nearest neighbours",
    "position": "where other text puts it too",
    "content": "the rest",
}

SMALL_COST = 0.05
"""With no budget, the headline names the smallest rank that added at most this many nats."""


def original(text: AuditedText) -> Row:
    return next(row for row in text.truncation if row["method"] == "none")


def headline(audit: Audit) -> str:
    """Return the whole audit in one line."""
    parts = [
        f"{text.name}: {answer(audit, text)}" if len(audit.texts) > 1 else answer(audit, text)
        for text in audit.texts
    ]
    return " ".join([*parts, *unfinished(audit)])


def unfinished(audit: Audit) -> list[str]:
    return [f"{name} is not audited yet." for name in audit.pending]


def featured(audit: Audit, text: AuditedText) -> Row | None:
    """Return the truncation that the answer names: the budget's, else the smallest cheap one."""
    if text.budget:
        return text.budget
    size = audit.model["head_size"]
    rows = [row for row in text.truncation if row["rank"] < size and row["increase"] is not None]
    if cheap := [row for row in rows if row["increase"] <= SMALL_COST]:
        return min(cheap, key=lambda row: (row["rank"], row["increase"]))
    return min(rows, key=lambda row: row["increase"], default=None)


def answer(audit: Audit, text: AuditedText) -> str:
    size, budget, best = audit.model["head_size"], text.budget, featured(audit, text)
    if best is None:
        return f"No rank under the full {size} was measured."
    rank = f"{'mean rank' if best['method'] == 'allotted' else 'rank'} {best['rank']} of {size}"
    adds = f"{rank} ({METHODS[best['method']]}) adds {added_loss(best)} nat to the test loss"
    if budget is None and best["increase"] <= SMALL_COST:
        return f"Truncating to {adds}. No smaller rank tried stays under {SMALL_COST}."
    if budget is None:
        return f"Every rank tried adds over {SMALL_COST} nat. At best, {adds}."
    limit = f"the budget of {budget['loss_budget']:g} nat"
    if budget["rank"] == size:
        return f"No truncation stays within {limit}: the heads keep their full rank of {size}."
    if not budget["confirmed"]:
        return f"NOT confirmed: {adds}. It stayed within {limit} only on the validation set."
    error = budget["standard_error"]
    close = error is None or budget["increase"] + error > budget["loss_budget"]
    doubt = " The margin is within the noise; more tokens would settle it." if close else ""
    return f"Confirmed within {limit}: truncating to {adds}.{doubt}"


def beside_baselines(audit: Audit, text: AuditedText) -> str:
    name = "test loss" if audit.model["causal"] else "masked-token test loss"
    best, before = featured(audit, text), f"{original(text)['loss']:.3f}"
    if best is None or best["loss"] is None or best["rank"] == audit.model["head_size"]:
        return f"The model's {name} is {before} nat a token."
    others = "".join(
        f", and {row['loss']:.3f} for a plain SVD at that rank"
        for row in text.truncation
        if (row["method"], row["rank"]) == ("plain", best["rank"]) and row != best and row["loss"]
    )
    return f"The {name} is then {best['loss']:.3f}, against {before} for the original{others}."


def saving(audit: Audit, text: AuditedText) -> str:
    """Say what truncation saves, and what it does not."""
    if not audit.model["causal"]:
        return (
            "An encoder keeps no cache, so truncation saves no memory; its weights do not shrink."
        )
    same = "Values, weights and the work outside attention do not shrink."
    if audit.settings["share"] == "head" and audit.model["key_heads"] < audit.model["heads"]:
        same += " With share=head each query head needs its own keys; share=group saves more."
    best = featured(audit, text)
    if best is None or best["rank"] == audit.model["head_size"]:
        return f"Truncation narrows only the cached keys. {same}"
    before, after = original(text)["key_bytes_per_token"], best["key_bytes_per_token"]
    keys, cache = _saved(text, best)
    return (
        f"Its cached keys take {after:,} bytes a token instead of {before:,}: {keys} less, or "
        f"{cache} of the key-value cache. {same}"
    )


def rerun(audit: Audit) -> tuple[str, Settings] | None:
    """Return why to repeat the command, and the keys to change."""
    if audit.pending:
        return "To resume it", {}
    budget, tokens = audit.settings["loss_budget"], audit.settings["tokens"]
    if budget is None:
        purpose = f"To search for the smallest rank within {SMALL_COST} nat"
        is_answered = all(_can_apply(audit, text) for text in audit.texts)
        return None if is_answered else (purpose, {"loss_budget": SMALL_COST})
    unconfirmed = [text for text in audit.texts if text.budget and not text.budget["confirmed"]]
    if tokens and any(not text.whole for text in unconfirmed):
        return "To choose and confirm a rank on more tokens", {"tokens": 4 * tokens}
    if unconfirmed:
        return "To choose a rank with room to spare", {"loss_budget": budget / 2}
    if not all(_can_apply(audit, text) for text in audit.texts):
        return "To see what twice the budget saves", {"loss_budget": 2 * budget}
    return None


def _can_apply(audit: Audit, text: AuditedText) -> bool:
    if budget := text.budget:
        return bool(budget["confirmed"] and budget["rank"] < audit.model["head_size"])
    best = featured(audit, text)
    return best is not None and best["increase"] <= SMALL_COST


def how_to_apply(audit: Audit, text: AuditedText, out: str) -> str:
    best, budget = featured(audit, text) or {}, text.budget
    which = "" if budget else f", rank={best['rank']}, method={best['method']!r}"
    which += f", text={text.name!r}" if len(audit.texts) > 1 else ""
    shrink = (
        ", and `minrank shrink` saves a model with a smaller cache" if audit.model["causal"] else ""
    )
    return f"Next: minrank.apply_cut(model, {out!r}{which}) applies it{shrink}."


def statements(audit: Audit, text: AuditedText, out: str) -> list[str]:
    """Return the result, the loss beside its baselines, what it saves, and what to run next."""
    said = [say(audit, text) for say in (answer, beside_baselines, saving)]
    return [*said, how_to_apply(audit, text, out)] if _can_apply(audit, text) else said


def _saved(text: AuditedText, row: Row) -> tuple[Number, Number]:
    keys, values = (original(text)[f"{kind}_bytes_per_token"] for kind in ("key", "value"))
    saved = keys - row["key_bytes_per_token"]
    return Number.of(saved / keys, ".0%"), Number.of(saved / (keys + values), ".0%")


def basis(audit: Audit, text: AuditedText) -> str:
    """Say what the figures rest on."""
    validation = f", {text.tokens['choose']:,} validation" if text.budget else ""
    sampled = "" if text.whole else ", sampled from all over the file"
    return (
        f"{text.tokens['fit']:,} training{validation} and {text.tokens['test']:,} test "
        f"tokens{sampled} ({read_as(text.encoding, text.field)})."
    )


def loss_table(audit: Audit, text: AuditedText) -> Table:
    """The nats that each method adds, a row for each rank."""
    causal = audit.model["causal"]
    table: Table = [["rank", *METHODS.values(), *(["keys saved", "cache saved"] if causal else [])]]
    for rank in sorted({row["rank"] for row in text.truncation}):
        rows = {row["method"]: row for row in text.truncation if row["rank"] == rank}
        cells = [added_loss(rows[method]) if method in rows else None for method in METHODS]
        # Unequal ranks leave a few numbers of padding, so the savings are the best method's own.
        best = min(rows.values(), key=lambda row: math.inf if row["loss"] is None else row["loss"])
        table.append([rank, *cells, *(_saved(text, best) if causal else ())])
    return table


def rank_table(text: AuditedText) -> Table:
    return [
        ["median over heads", *MEASURES.values()],
        *(
            [
                label,
                *(Number.of(median(h[f"{name}_{m}"] for h in text.heads), ".1f") for m in MEASURES),
            ]
            for name, label in MATRICES.items()
        ),
    ]


def mean_fractions(text: AuditedText) -> dict[str, float]:
    return {
        p: sum(head[f"{p}_share"] for head in text.heads) / len(text.heads) for p in DESTINATIONS
    }


def attention_sentence(text: AuditedText) -> str:
    parts = ", ".join(f"{own:.0%} {part}" for part, own in mean_fractions(text).items())
    return f"The attention is {parts}."


def describe_model(audit: Audit) -> str:
    return f"{describe_shape(audit.model)}, windows of {audit.settings['context']} tokens"


def describe_audit(audit: Audit) -> str:
    """Return what the command prints."""
    blocks = [f"{audit.model['checkpoint']}: {describe_model(audit)}"]
    for text in audit.texts:
        blocks += [
            "\n".join([f"{text.name}: {basis(audit, text)}", *text.notes]),
            f"{aligned(rank_table(text))}\n{attention_sentence(text)}",
            f"Nats added to the test loss:\n{aligned(loss_table(audit, text))}",
            "\n".join(statements(audit, text, nearby(audit.out))),
        ]
    return "\n\n".join([*blocks, *unfinished(audit)])
