"""What a certificate states, in words."""

import shlex
from typing import Any

from minrank.certify.verify import signs
from minrank.theory.rounding import exact, short
from minrank.verdicts.wording import Line, sentence

_FLOORS_SHOWN = 8


def certificate_lines(c: dict[str, Any]) -> list[Line]:
    inputs = "the witness" if c["family"] == "witness" else "all inputs"
    source = (
        f"{c['code']} code, {len(c['codewords']):,} listed".lstrip()
        if c["codewords"]
        else "an existence bound: its code is counted, and not listed"
    )
    proved = (
        f"on {inputs} at bits={c['bits']} seq_len={c['seq_len']}, one nonnegative kernel head needs "
        f"rank >= {short(c['lower_bound'], up=False)} to keep every error under "
        f"{exact(c['tolerance'])} ({source})."
    )
    return [
        Line("Proved:", proved),
        Line("Constructed:", f"rank {short(c['upper_bound'], up=True)} is enough.{signs(c)}"),
    ]


def describe_certificate(c: dict[str, Any], file: str) -> str:
    """Return what the command prints."""
    check = f"Check it with: minrank verify {shlex.quote(file)}"
    return "\n".join([*_floor_table(c), sentence(certificate_lines(c)), "", check])


def _floor_table(c: dict[str, Any]) -> list[str]:
    floors = {f["rank"]: f["error"] for f in c["error_floors"] if f["rank"] < c["lower_bound"]}
    if not floors:
        return []
    powers = [rank for rank in floors if rank.bit_count() == 1]
    shown = sorted({*powers[:: -(-len(powers) // _FLOORS_SHOWN)], max(floors)})
    rows = [f"{short(rank, up=False):>15}  {exact(floors[rank])}" for rank in shown]
    return [f"{'rank':>15}  proved floor on the largest error", *rows, ""]
