"""What a shrink found, in sentences and tables."""

from itertools import groupby

from minrank.config.catalog import Settings
from minrank.errors import counted
from minrank.pretrained.files import Row
from minrank.pretrained.results import added_loss, describe_shape, read_as
from minrank.render.tables import Number, Table, aligned
from minrank.shrink.choice import advice
from minrank.shrink.files import Shrink, ShrinkFindings
from minrank.store.files import DamagedFile
from minrank.store.out import nearby

METHODS = {
    "saved": "saved model",
    "fitted": "before refinement",
    "plain_keys": "plain SVD of keys",
    "plain_both": "plain SVD of keys and values",
    "audit": "the audit's truncation",
}
UNFINISHED = "The shrink has not finished."
# Timings within this ratio of each other are the same, as far as a few steps can tell.
NOISE = 1.05


def percent(fraction: float) -> Number:
    return Number(f"{100 * fraction:.3g}%", fraction)


def headline(shrink: Shrink) -> str:
    found, budget = shrink.findings, shrink.settings["loss_budget"]
    if found is None:
        return UNFINISHED
    test, *others = found.losses
    kept = f"keeps {percent(found.cache)} of its cache, at {added_loss(test)} nat of test loss"
    if found.confirmed is None:
        worst = max(found.losses, key=lambda row: row["increase"] or 0)
        if worst in others and (worst["increase"] or 0) > 2 * max(test["increase"] or 0, 0.01):
            return f"The model {kept}, but {_where(worst)}."
        return f"The model {kept}."
    if found.confirmed:
        return f"Confirmed within the budget of {budget:g} nat: the model {kept}."
    missed = [row for row in found.losses if not row["within_budget"]]
    verb = "may miss" if all(_is_undecided(row, budget) for row in missed) else "misses"
    return (
        f"NOT confirmed: the model {verb} the budget of {budget:g} nat, with "
        f"{', and '.join(map(_where, missed))}. It keeps {percent(found.cache)} of its cache."
    )


def _is_undecided(row: Row, budget: float) -> bool:
    """Whether it is the upper limit that is over the budget, and not the estimate."""
    return row["increase"] is not None and row["increase"] <= budget


def _where(row: Row) -> str:
    return f"{added_loss(row)} nat on {row['text']} in windows of {row['context']:,}"


def statements(shrink: Shrink, out: str) -> list[str]:
    """Return the result, the loss beside its baselines, what it saves, the choice, and what next."""
    if (found := shrink.findings) is None:
        return [UNFINISHED]
    before, after = (own["cache_bytes_per_token"] for own in (found.before, found.after))
    dtype = shrink.settings["dtype"]
    saving = f"Its cache takes {after:,} bytes a token instead of {before:,}, in {dtype}."
    step = f"Next: minrank.load_pretrained({out!r}) opens it."
    if shrink.missed_budget:
        step = "More text like that in text= may help, and so may a larger cache."
    remarks = [*_remarks(shrink, found), *advice(shrink)]
    return [headline(shrink), _beside_baselines(found), saving, *remarks, step]


def rerun(shrink: Shrink) -> tuple[str, Settings] | None:
    """Return why to repeat the command, and the keys to change."""
    if (found := shrink.findings) is None:
        return "To resume it", {}
    if not shrink.missed_budget:
        return None
    budget, tokens, context = (shrink.settings[key] for key in ("loss_budget", "tokens", "context"))
    missed = [row for row in found.losses if not row["within_budget"]]
    others = {own["name"] for own in shrink.texts if own["key"] == "test_text"}
    if any(row["text"] in others and not _is_undecided(row, budget) for row in missed):
        every = tuple(own["path"] for own in shrink.texts)
        return "To fit on the test texts too", {"text": every, "test_text": ()}
    used = sum(found.tokens[part] for part in ("fit", "choose", "test"))
    has_more_text = tokens and used + context > tokens
    if has_more_text and all(_is_undecided(row, budget) for row in missed):
        return "To choose and confirm a size on more tokens", {"tokens": 4 * tokens}
    return "To choose a size with room to spare", {"loss_budget": budget / 2}


def model_changed(folder: str, damage: DamagedFile) -> str:
    return (
        f"{folder} is no longer the model that was measured: {damage.path.name} differs "
        f"({damage.reason}). To have that one again, move away what is left of the folder, and run "
        "the command again with the same out."
    )


def _beside_baselines(found: ShrinkFindings) -> str:
    after, before = (found.losses[0][key] for key in ("loss", "original_loss"))
    if after is None:
        return "Its test loss is not finite."
    said = f"Its test loss is {after:.3f}, against {before:.3f} for the original."
    baselines = [
        f"{METHODS[row['method']]} adds {added_loss(row)}"
        for row in found.curve
        if row["method"] not in ("saved", "fitted") and abs(row["cache"] - found.cache) < 0.01
    ]
    return f"{said} With as much cache, {', and '.join(baselines)}." if baselines else said


def _remarks(shrink: Shrink, found: ShrinkFindings) -> list[str]:
    """Say what a reader needs beside the headline."""
    said, model = [], shrink.model
    free = model["width"] / (2 * model["key_heads"] * model["head_size"])
    if free < 1:
        said.append(
            f"This model's keys and values both follow from a layer's input, which is {percent(free)} "
            "of their size. So a cache of that size is free: compare with it, and not with 100%."
        )
    if slower := [row for row in found.speed if row["speedup"] < 1 / NOISE]:
        cases = " and ".join(f"{1 / row['speedup']:.2f}x at batch {row['batch']}" for row in slower)
        rebuilt = model["rotary"] and shrink.settings["share"] == "layer"
        why = " Rotary keys are rebuilt from the latent at every step." if rebuilt else ""
        said.append(f"Decoding got slower: {cases}.{why}")
    if found.after["parameters"] > 1.01 * found.before["parameters"]:
        said.append("The weights grew: the maps that narrow the cache outweigh what was dropped.")
    if own := found.distillation:
        outcome = "" if own["kept"] else " It did not help on the validation set, and was dropped."
        said.append(
            f"Distillation ({counted(own['steps'], 'step')}) took the added test loss from "
            f"{added_loss(own['before'])} to {added_loss(own['after'])} nat.{outcome}"
        )
    return said


def describe_model(shrink: Shrink) -> str:
    parts = "keys and values" if shrink.settings["parts"] == "both" else "keys"
    return f"{describe_shape(shrink.model)}; {parts} truncated by {shrink.settings['share']}"


def basis(shrink: Shrink, found: ShrinkFindings) -> str:
    validation = f" and {found.tokens['choose']:,} validation" if found.tokens["choose"] else ""
    files = "; ".join(f"{t['name']} {read_as(t['encoding'], t['field'])}" for t in shrink.texts)
    return (
        f"{found.tokens['fit']:,} training{validation} tokens, in windows of "
        f"{shrink.settings['context']} ({files})."
    )


def loss_table(found: ShrinkFindings) -> Table:
    table: Table = [["text", "context", "tokens", "original loss", "nats added"]]
    for row in found.losses:
        over = " (not within the budget)" if row["within_budget"] is False else ""
        counts = [Number.of(row[key], ",") for key in ("context", "tokens")]
        added = Number(
            added_loss(row) + over, row["increase"], standard_error=row["standard_error"]
        )
        table.append([row["text"], *counts, row["original_loss"], added])
    return table


def bits_basis(found: ShrinkFindings) -> str:
    test = found.losses[0]
    return f"{test['tokens']:,} test tokens in windows of {test['context']:,}"


def bits_label(row: Row) -> str:
    return f"{row['model']}, {row['bits']} bits"


def bits_table(found: ShrinkFindings) -> Table:
    table: Table = [["model and cache", "bytes a token", "of a 16-bit cache", "nats added"]]
    for row in found.bits:
        sizes = Number.of(row["bytes_per_token"], ","), percent(row["of_16_bit"])
        table.append([bits_label(row), *sizes, added_loss(row)])
    return table


def curve_table(found: ShrinkFindings) -> Table:
    """The nats that each method adds, a row for each fraction of the cache."""
    methods = [method for method in METHODS if any(row["method"] == method for row in found.curve)]
    table: Table = [["cache kept", *(METHODS[method] for method in methods)]]
    ordered = sorted(found.curve, key=lambda row: row["cache"])
    for kept, rows in groupby(ordered, key=lambda row: percent(row["cache"])):
        cells = {row["method"]: added_loss(row) for row in rows}
        table.append([kept, *(cells.get(method) for method in methods)])
    return table


def footprint_table(found: ShrinkFindings) -> Table:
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
    return before_and_after(pairs)


def before_and_after(pairs: list[tuple[str, float, float, str]]) -> Table:
    """Each row has a label, both numbers, and their format."""
    return [
        ["measured", "before", "after", "ratio"],
        *(
            [label, Number.of(a, form), Number.of(b, form), Number.of(b / a, ".2f")]
            for label, a, b, form in pairs
        ),
    ]


def size_table(found: ShrinkFindings) -> Table:
    return [
        [column.replace("_", " ") for column in found.sizes[0]],
        *(list(row.values()) for row in found.sizes),
    ]


def size_sentence(found: ShrinkFindings) -> str:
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
        heading = f"Nats added, on {found.tokens['curve']:,} of the test tokens:"
        blocks.append(f"{heading}\n{aligned(curve_table(found))}")
    blocks += [
        f"The saved model:\n{aligned(loss_table(found))}",
        f"{aligned(footprint_table(found))}\n{size_sentence(found)}",
    ]
    if found.bits:
        heading = f"By bytes, scales included, on {bits_basis(found)}:"
        blocks.append(f"{heading}\n{aligned(bits_table(found))}")
    return "\n\n".join([*blocks, "\n".join(statements(shrink, nearby(shrink.folder)))])
