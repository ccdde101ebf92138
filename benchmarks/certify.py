"""The ranks that `certify` states, and its CPU seconds: `python benchmarks/certify.py`."""

import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

from minrank.cli.main import main
from minrank.theory.certificates import constructed_rank
from minrank.theory.rounding import abbreviated

CERTIFIED = ["task=witness", *(f"bits={bits}" for bits in (24, 32, 48, 100, 4096))]
BITS, LENGTHS = (8, 12, 16, 24, 32), (3, 4, 16)


def seconds(*arguments: str) -> float:
    started = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(arguments) == 0
    return time.process_time() - started


if __name__ == "__main__":
    for argument in CERTIFIED:
        with tempfile.TemporaryDirectory() as out:
            times = seconds("certify", argument, f"out={out}"), seconds("verify", out)
            stated = json.loads(Path(out, "certificate.json").read_text())
        print(
            f"{argument}: proved {abbreviated(stated['lower_bound'], up=False)}, constructed "
            f"{abbreviated(stated['upper_bound'], up=True)}; certify {times[0]:.1f} s, verify {times[1]:.1f} s"
        )
    for length in LENGTHS:
        ranks = ", ".join(f"{constructed_rank(bits, length)} at {bits} bits" for bits in BITS)
        print(f"constructed at length {length}: {ranks}")
