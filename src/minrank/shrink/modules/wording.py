"""What the shrink of a module found, in sentences and tables."""

from minrank.config.catalog import Settings
from minrank.errors import counted
from minrank.pretrained.files import Row
from minrank.render.tables import Number, Table, aligned
from minrank.shrink.files import ModuleFindings, ModuleShrink
from minrank.shrink.wording import NOISE, UNFINISHED, before_and_after, percent
from minrank.store.out import nearby

METHODS = {
    "saved": "saved model",
    "fitted": "one size for all",
    "weights": "SVD of the weights",
    "channels": "largest channels",
}
_SETS = {"train": "training", "validation": "validation", "test": "test"}


def measure_name(shrink: ModuleShrink) -> str:
    moved = "KL divergence" if shrink.settings["output"] == "logits" else "relative error"
    return shrink.settings["metric"] or moved


def number(value: float | None, digits: int = 4) -> Number:
    return (
        Number("not finite")
        if value is None
        else Number(f"{round(value, 6) or 0:.{digits}g}", value)
    )


def _limits(row: Row) -> str:
    if row["upper_limit"] is None:
        return "too few examples for limits"
    return f"95% limits {number(row['lower_limit'], 2)} to {number(row['upper_limit'], 2)}"


def _sizes(found: ModuleFindings) -> str:
    sizes, full = ([row[key] for row in found.sizes] for key in ("size", "full_size"))
    span = (
        f"{min(sizes)} to {max(sizes)} (mean {found.head_size:.3g})"
        if len(set(sizes)) > 1
        else sizes[0]
    )
    return f"heads of size {span}, from {'' if len(set(full)) == 1 else 'up to '}{max(full)}"


def headline(shrink: ModuleShrink) -> str:
    found, tolerance = shrink.findings, shrink.settings["tolerance"]
    if found is None:
        return UNFINISHED
    test, name = found.losses[0], measure_name(shrink)
    lost = f"has a {name} of {number(test['increase'], 3)} from the original"
    if shrink.settings["metric"]:
        is_better = (test["increase"] or 0) < 0
        change = number(test["increase"] and abs(test["increase"]), 3)
        lost = f"is {'better' if is_better else 'worse'} by {change} in {name}"
        lost = f"has the original's {name}" if test["increase"] == 0 else lost
    limits = _limits(test).replace(
        "limits",
        "limits on the loss:",
        bool(shrink.settings["metric"] and test["upper_limit"] is not None),
    )
    result = f"{_sizes(found)}, the model {lost} on the test set ({limits})."
    if found.confirmed is None:
        return f"With {result}"
    if found.confirmed:
        return f"Confirmed within the tolerance of {tolerance:g}: with {result}"
    verb = "may be missed" if _is_undecided(test, tolerance) else "is missed"
    return f"NOT confirmed: the tolerance of {tolerance:g} {verb}. With {result}"


def _is_undecided(row: Row, tolerance: float) -> bool:
    return row["increase"] is not None and (row["lower_limit"] or 0) <= tolerance


def statements(shrink: ModuleShrink, folder: str) -> list[str]:
    """Return the result, the score beside its baselines, what it saves, and what to run next."""
    if (found := shrink.findings) is None:
        return [UNFINISHED]
    before, after = found.before["parameters"], found.after["parameters"]
    speedup = found.speed[0]["speedup"]
    speed = f"{speedup:.2f}x as fast" if not 1 / NOISE < speedup < NOISE else "about as fast"
    if not 1 / NOISE**2 < (alone := found.speed[0]["speedup_over_export"]) / speedup < NOISE**2:
        speed += f" ({alone:.2f}x against an export at full size)"
    said = [
        headline(shrink),
        _beside_baselines(shrink, found),
        f"It has {after:,} weights instead of {before:,} ({percent(after / before)}), and is {speed}.",
    ]
    if apart := [row for row in found.sizes if row["not_folded"]]:
        said.append(
            f"In {counted(len(apart), 'layer')}, small maps stay beside the weights, for the "
            f"{apart[0]['not_folded'].replace(' ', ' and ')}: more than reshapes lie between, such as a rotation."
        )
    said += [f"Left alone: {row['name']}, since {row['reason']}." for row in found.left_alone]
    if not shrink.missed_budget:
        said.append(f"Next: torch.export.load({f'{folder}/model.pt2'!r}).module() opens it.")
    return said


def _beside_baselines(shrink: ModuleShrink, found: ModuleFindings) -> str:
    test, name = found.losses[0], measure_name(shrink)
    if "agreement" in test:
        said = f"It agrees with the original on {percent(test['agreement'] or 0)} of predictions."
    else:
        said = f"Its output has a cosine of {number(test['cosine'])} to the original's."
    if shrink.settings["metric"]:
        values = f"{number(test['value'])}, against {number(test['original'])} for the original"
        said = f"Its {name} is {values}. {said}"
    larger = [row for row in found.curve[1:] if row["head_size"] >= found.head_size]
    if not larger:
        return said
    skipped = "fitted" if found.confirmed is None else None
    rows = [row for row in larger[:3] if row["method"] != skipped]
    others = ", ".join(f"{METHODS[row['method']]} {number(row['value'], 3)}" for row in rows)
    return (
        f"{said} On {found.curve[0]['examples']:,} test examples its {name} is "
        f"{number(found.curve[0]['value'], 3)}; at size {rows[0]['head_size']:.3g}: {others}."
    )


def rerun(shrink: ModuleShrink) -> tuple[str, Settings] | None:
    """Return why to repeat the command, and the keys to change."""
    if shrink.findings is None:
        return "To resume it", {}
    if not shrink.missed_budget:
        return None
    return "To choose sizes with room to spare", {"tolerance": shrink.settings["tolerance"] / 2}


def describe_model(shrink: ModuleShrink) -> str:
    model = shrink.model
    return f"{counted(model['layers'], 'attention layer')}, head size {model['head_size']}"


def basis(found: ModuleFindings) -> str:
    return (
        ", ".join(f"{count:,} {_SETS[name]}" for name, count in found.examples.items())
        + " examples."
    )


def loss_table(shrink: ModuleShrink, found: ModuleFindings) -> Table:
    name = measure_name(shrink)
    columns = {"value": name, "lower_limit": "lower limit", "upper_limit": "upper limit"}
    if shrink.settings["metric"]:
        columns = {"original": f"original {name}", "value": name, "increase": "lost"} | columns
    columns |= {key: key for key in ("agreement", "cosine") if key in found.losses[0]}
    chosen = " (chosen on)" if found.search else ""
    return [
        ["set", "examples", *columns.values()],
        *(
            [row["set"] + chosen * (row["set"] != "test"), row["examples"]]
            + [Number("-") if row[key] is None else number(row[key]) for key in columns]
            for row in found.losses
        ),
    ]


def curve_table(found: ModuleFindings) -> Table:
    """Each method's metric, a row for each head size."""
    table: Table = [["head size", *METHODS.values()]]
    for size in sorted({row["head_size"] for row in found.curve}):
        cells = {
            row["method"]: number(row["value"]) for row in found.curve if row["head_size"] == size
        }
        table.append([number(size, 3), *(cells.get(method, "") for method in METHODS)])
    return table


def footprint_table(found: ModuleFindings) -> Table:
    labels = {"parameters": "weights", "weight_bytes": "weights, bytes"}
    pairs = [(label, found.before[key], found.after[key], ",") for key, label in labels.items()]
    for row in found.speed:
        rates = (row[f"examples_per_second_{when}"] for when in ("before", "after"))
        pairs.append((f"examples a second, batch {row['batch']}", *rates, ",.1f"))  # type: ignore[arg-type]
    return before_and_after(pairs)


def size_table(found: ModuleFindings) -> Table:
    columns = [key for key in found.sizes[0] if any(row[key] != "" for row in found.sizes)]
    return [
        [key.replace("_", " ") for key in columns],
        *([row[key] for key in columns] for row in found.sizes),
    ]


def describe_shrink(shrink: ModuleShrink) -> str:
    """Return what the command prints."""
    title, found = f"{shrink.model['checkpoint']}: {describe_model(shrink)}", shrink.findings
    if found is None:
        return f"{title}\n\n{UNFINISHED}"
    blocks = ["\n".join([title, basis(found), *shrink.notes])]
    if found.curve:
        heading = f"The {measure_name(shrink)}, on {found.curve[0]['examples']:,} test examples:"
        blocks.append(f"{heading}\n{aligned(curve_table(found))}")
    if found.search:
        blocks.append(f"Each layer's size: {', '.join(str(row['size']) for row in found.sizes)}")
    blocks += [
        f"The saved model:\n{aligned(loss_table(shrink, found))}",
        aligned(footprint_table(found)),
        "\n".join(statements(shrink, nearby(shrink.folder))),
    ]
    return "\n\n".join(blocks)
