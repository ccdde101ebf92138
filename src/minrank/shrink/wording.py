"""What a shrink found, in sentences and tables."""

from itertools import groupby

from minrank.audit.wording import added_loss, read_as
from minrank.errors import counted
from minrank.render.tables import Table, aligned
from minrank.shrink.files import Findings, Row, Shrink

METHODS = {
    "saved": "saved model",
    "fitted": "cut by cost",
    "plain_keys": "plain SVD of keys",
    "plain_both": "plain SVD of keys and values",
    "audit": "the audit's cut",
}
UNFINISHED = "The shrink has not finished: run the command again with the same out."
# Timings within this ratio of each other are the same, as far as a few steps can tell.
_NOISE = 1.05


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def headline(shrink: Shrink) -> str:
    found, budget = shrink.findings, shrink.settings["loss_budget"]
    if found is None:
        return UNFINISHED
    held_out, *others = found.losses
    kept = (
        f"keeps {percent(found.cache)} of its cache, at {added_loss(held_out)} nat of held-out loss"
    )
    if found.confirmed is None:
        worst = max(found.losses, key=lambda row: row["increase"] or 0)
        if worst in others and (worst["increase"] or 0) > 2 * max(held_out["increase"] or 0, 0.01):
            return f"The model {kept}, but {_where(worst)}."
        return f"The model {kept}."
    if found.confirmed:
        return f"Confirmed within the budget of {budget:g} nat: the model {kept}."
    missed = [row for row in found.losses if not row["within_budget"]]
    verb = "may miss" if all(_is_undecided(row, budget) for row in missed) else "misses"
    return (
        f"NOT confirmed: the model {verb} the budget of {budget:g} nat, with "
        f"{', and '.join(map(_where, missed))}. It keeps {percent(found.cache)} of its cache. Fit on "
        "text like that, raise tokens, or give a larger cache."
    )


def _is_undecided(row: Row, budget: float) -> bool:
    """Whether it is the upper limit that is over the budget, and not the estimate."""
    return row["increase"] is not None and row["increase"] <= budget


def _where(row: Row) -> str:
    return f"{added_loss(row)} nat on {row['text']} in windows of {row['context']:,}"


def remarks(shrink: Shrink, found: Findings) -> list[str]:
    """Say what a reader needs beside the headline."""
    said, model = [], shrink.model
    free = model["width"] / (2 * model["key_heads"] * model["head_size"])
    if free < 1:
        said.append(
            f"This model's keys and values both follow from a layer's input, which is {percent(free)} "
            "of their size. So a cache of that share is free: compare with it, and not with 100%."
        )
    if slower := [row for row in found.speed if row["speedup"] < 1 / _NOISE]:
        cases = " and ".join(f"{1 / row['speedup']:.2f}x at batch {row['batch']}" for row in slower)
        rebuilt = model["rotary"] and shrink.settings["share"] == "layer"
        why = " Rotary keys are rebuilt from the latent at every step." if rebuilt else ""
        said.append(f"Decoding got slower: {cases}.{why}")
    if found.after["parameters"] > 1.01 * found.before["parameters"]:
        said.append("The weights grew: the maps that narrow the cache outweigh what was cut.")
    if own := found.distillation:
        outcome = "" if own["kept"] else " It did not help on the choosing text, and was dropped."
        said.append(
            f"Distillation ({counted(own['steps'], 'step')}) took the held-out loss from "
            f"{added_loss(own['before'])} to {added_loss(own['after'])} nat.{outcome}"
        )
    return said


def describe_model(shrink: Shrink) -> str:
    model, settings = shrink.model, shrink.settings
    grouped = f" on {model['key_heads']} key heads" if model["key_heads"] < model["heads"] else ""
    parts = "keys and values" if settings["parts"] == "both" else "keys"
    return (
        f"{model['type']}, {model['layers']} layers of {model['heads']} heads{grouped}, head size "
        f"{model['head_size']}; {parts} cut by {settings['share']}"
    )


def basis(shrink: Shrink, found: Findings) -> str:
    chosen = f", and chosen on {found.tokens['choose']:,} others" if found.tokens["choose"] else ""
    files = "; ".join(f"{t['name']} {read_as(t['encoding'], t['field'])}" for t in shrink.texts)
    return (
        f"Fitted on {found.tokens['fit']:,} tokens in windows of {shrink.settings['context']}"
        f"{chosen} ({files})."
    )


def loss_table(found: Findings) -> Table:
    table: Table = [["text", "context", "tokens", "original loss", "nats added"]]
    for row in found.losses:
        over = " (not within the budget)" if row["within_budget"] is False else ""
        counts = [f"{row[key]:,}" for key in ("context", "tokens")]
        table.append([row["text"], *counts, row["original_loss"], added_loss(row) + over])
    return table


def curve_table(found: Findings) -> Table:
    """The nats that each method adds, a row for each share of the cache."""
    methods = [method for method in METHODS if any(row["method"] == method for row in found.curve)]
    table = [["cache kept", *(METHODS[method] for method in methods)]]
    ordered = sorted(found.curve, key=lambda row: row["cache"])
    for share, rows in groupby(ordered, key=lambda row: percent(row["cache"])):
        cells = {row["method"]: added_loss(row) for row in rows}
        table.append([share, *(cells.get(method, "") for method in methods)])
    return table


def footprint_table(found: Findings) -> Table:
    labels = {
        "cache_bytes_per_token": "cache, bytes a token",
        "parameters": "weights",
        "weight_bytes": "weights, bytes",
    }
    pairs = [(label, found.before[key], found.after[key], ",") for key, label in labels.items()]
    for row in found.speed:
        label = f"tokens a second, batch {row['batch']}, {row['cached_tokens']} cached"
        pairs.append(
            (label, row["tokens_per_second_before"], row["tokens_per_second_after"], ",.1f")
        )
    return [
        ["measured", "before", "after", "ratio"],
        *([label, f"{a:{form}}", f"{b:{form}}", f"{b / a:.2f}"] for label, a, b, form in pairs),
    ]


def size_table(found: Findings) -> Table:
    return [
        [column.replace("_", " ") for column in found.sizes[0]],
        *(list(row.values()) for row in found.sizes),
    ]


def size_sentence(found: Findings) -> str:
    names = {"latent_size": "Latents", "key_size": "Heads' keys", "value_size": "Heads' values"}
    said = []
    for key in (key for key in names if key in found.sizes[0]):
        sizes = [row[key] for row in found.sizes]
        span = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else str(sizes[0])
        said.append(f"{names[key]} keep {span} of {found.sizes[0]['full_size']} numbers.")
    return " ".join(said)


def describe_shrink(shrink: Shrink) -> str:
    """Return what the command prints."""
    title, found = f"{shrink.model['checkpoint']}: {describe_model(shrink)}", shrink.findings
    if found is None:
        return f"{title}\n\n{UNFINISHED}"
    blocks = ["\n".join([title, basis(shrink, found), *shrink.notes])]
    if found.curve:
        heading = f"Nats added, on {found.tokens['curve']:,} of the held-out tokens:"
        blocks.append(f"{heading}\n{aligned(curve_table(found))}")
    blocks += [
        f"The saved model:\n{aligned(loss_table(found))}",
        f"{aligned(footprint_table(found))}\n{size_sentence(found)}",
        "\n".join([headline(shrink), *remarks(shrink, found)]),
    ]
    return "\n\n".join(blocks)
