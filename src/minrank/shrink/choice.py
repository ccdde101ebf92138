"""Which to choose for a cache of few bytes: the shrunk model, or the original in fewer bits."""

import math

from minrank.pretrained.files import Row
from minrank.pretrained.results import added_loss
from minrank.shrink.files import BLOCK, Shrink

# Scales make 8 and 4 bits 53% and 28% of the bytes, which stand in for a half and a quarter.
ABOUT_AS_SMALL = 1.15
NEGLIGIBLE = 0.01
"""In nats. So much more loss is worth a model that servers load."""


def name_of(row: Row) -> str:
    return (
        f"the {'original' if row['model'] == 'original' else 'shrunk model'} at {row['bits']} bits"
    )


def choose(shrink: Shrink) -> tuple[Row | None, str]:
    """Return the row of `findings.bits` to choose, unless the test cannot tell, and the reason."""
    assert shrink.findings is not None
    rows, budget = shrink.findings.bits, shrink.settings["loss_budget"]
    if not rows:
        return None, (
            "It was not compared with the original's cache in 8 or 4 bits, which may lose less. "
            "For that, run the command again with the same out."
        )
    shrunk = next(row for row in rows if row["model"] == "shrunk" and row["bits"] == 16)
    originals = sorted((row for row in rows if row["model"] == "original"), key=_size)
    rivals = [row for row in originals if _size(row) <= ABOUT_AS_SMALL * _size(shrunk)]
    if shrink.missed_budget or shrunk["increase"] is None:
        rivals = originals
    if budget is not None:
        return _within_budget(shrink, shrunk, rivals)
    if not rivals:
        least = originals[0]
        only = "" if _is_worse(least) else f" only if the cache must be under {_share(least)}"
        return shrunk, f"Choose the shrunk model{only}: it {_cost(shrunk)}, {_beside(least)}."
    for row in rivals:
        if _loss(row) - _loss(shrunk) <= NEGLIGIBLE:
            doubt = "" if shrunk["increase"] is None else _doubt(row)
            return row, f"{_choose_original(shrink, row, shrunk)}{doubt}"
    best = min(rivals, key=_loss)
    if _is_worse(best):
        return shrunk, f"Choose the shrunk model: it {_cost(shrunk)}, {_beside(best)}."
    return None, (
        f"The test set is too small to tell which to choose: the shrunk model {_cost(shrunk)}, "
        f"{_beside(best)}. Raise tokens, or give more text."
    )


def advice(shrink: Shrink) -> list[str]:
    """Say which to choose, and what is smaller still and beaten by nothing."""
    assert shrink.findings is not None
    (chosen, reason), rows = choose(shrink), shrink.findings.bits
    if chosen is None:
        return [reason]
    if shrink.missed_budget:
        rows = [row for row in rows if row["model"] == "original"]
    smaller = [row for row in rows if _size(row) < _size(chosen) and not _is_beaten(row, rows)]
    smaller.sort(key=_size, reverse=True)
    said = [reason]
    if smaller:
        costs = "; ".join(f"{name_of(row)} {_cost(row)}" for row in smaller)
        said.append(f"For a smaller cache: {costs}.")
    if any(row["model"] == "shrunk" for row in (chosen, *smaller)):
        said[-1] += " A shrunk model runs in transformers, and not in llama.cpp or vLLM."
    return said


def _within_budget(shrink: Shrink, shrunk: Row, rivals: list[Row]) -> tuple[Row, str]:
    assert shrink.findings is not None
    test, budget = shrink.findings.losses[0], shrink.settings["loss_budget"]
    for row in rivals:
        if row["bits"] == 16:
            return row, "Keep the original at 16 bits: nothing smaller is shown to meet the budget."
        if row["upper_limit"] is not None and row["upper_limit"] <= budget:
            return row, (
                f"{_choose_original(shrink, row, shrunk)} That is within the budget on "
                f"{test['text']} in windows of {test['context']:,}, the one test that it had."
            )
    return shrunk, (
        f"Choose the shrunk model: it {_cost(shrunk)}, and no cache of the original that is about "
        "as small is confirmed within the budget."
    )


def _choose_original(shrink: Shrink, row: Row, shrunk: Row) -> str:
    size, kind = shrink.model["head_size"], f"q{row['bits']}_0"
    if row["bits"] == 16:
        how = ""
    elif size % BLOCK:
        how = f" llama.cpp has no such cache for heads of {size}, so check your server's."
    else:
        how = f" In llama.cpp that is -ctk {kind} -ctv {kind}."
    return f"Choose {name_of(row)}: it {_cost(row)}, {_beside(shrunk)}.{how}"


def _doubt(row: Row) -> str:
    most = row["over_shrunk_high"]
    if most is None:
        return " The test set is too small to show the error of that difference."
    return f" It may lose up to {most:.3f} nat more than the shrunk model." * (most > NEGLIGIBLE)


def _is_worse(row: Row) -> bool:
    """Whether it loses more than the shrunk model at 16 bits, with 95% confidence."""
    return not math.isfinite(_loss(row)) or (row["over_shrunk_low"] or 0) > 0


def _is_beaten(row: Row, rows: list[Row]) -> bool:
    def beats(other: Row) -> bool:
        if (other["model"], row["model"]) == ("original", "shrunk"):
            is_as_small = _size(other) <= ABOUT_AS_SMALL * _size(row)
            return is_as_small and _loss(other) <= _loss(row) + NEGLIGIBLE
        return other["model"] == row["model"] and (
            _size(other) < _size(row) and _loss(other) <= _loss(row)
        )

    return not math.isfinite(_loss(row)) or any(map(beats, rows))


def _size(row: Row) -> float:
    return float(row["of_16_bit"])


def _loss(row: Row) -> float:
    return math.inf if row["increase"] is None else float(row["increase"])


def _share(row: Row) -> str:
    return f"{_size(row):.0%}"


def _cost(row: Row) -> str:
    return f"takes {_share(row)} of the bytes for {added_loss(row)} nat"


def _beside(row: Row) -> str:
    return f"where {name_of(row)} takes {_share(row)} for {added_loss(row)}"
