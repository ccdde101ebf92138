"""Times whole minrank commands beside plain.py: `python benchmarks/sweeps.py`.

Every command starts in an empty folder with an empty cache and W&B offline. Only `find` stops runs
early, as it does by default.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from release import HERE

PLAIN = [sys.executable, str(Path(__file__).with_name("plain.py").resolve())]
MINRANK = [sys.executable, "-m", "minrank", "train", "trainer.early_stop=false", "out=out"]
MINRANK += ["trainer.accelerator=cpu"]
FIND = [sys.executable, "-m", "minrank", "find", "out=out", "trainer.accelerator=cpu"]


@dataclass
class Cost:
    seconds: float
    megabytes: float
    phases: dict[str, float]


def grid(seeds: int) -> list[str]:
    return ["-m", "rank=1,2,4,8", f"seed=range({seeds})"]


def measure(command: list[str], memory: bool = False, checkout: Path = HERE) -> Cost:
    """Memory is the peak, over the process tree, of the proportional set size."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        environment = os.environ | {
            "PYTHONPATH": str(checkout / "src"),
            "WANDB_MODE": "offline",
            "WANDB_ERROR_REPORTING": "false",
            "XDG_CACHE_HOME": f"{folder}/cache",
        }
        started, peak = time.time(), 0
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output
        )
        while memory and process.poll() is None:
            with suppress(psutil.Error):
                root = psutil.Process(process.pid)
                tree = [root, *root.children(recursive=True)]
                peak = max(peak, sum(p.memory_full_info().pss for p in tree))
            time.sleep(0.25)
        if process.wait():
            output.seek(0)
            sys.exit(output.read().decode())
        ended = time.time()
        return Cost(ended - started, peak / 1e6, _phases(Path(folder, "out"), started, ended))


def _phases(out: Path, started: float, ended: float) -> dict[str, float]:
    """Read where the time went from when minrank's files were written."""
    if not out.exists():
        return {}
    marks = {
        "imports, config and checks": (out / "minrank.json").stat().st_mtime,
        "training": max(file.stat().st_mtime for file in out.glob("runs/*/result.json")),
        "tables and report": (out / "report.html").stat().st_mtime,
        "W&B and exit": ended,
    }
    starts = [started, *marks.values()]
    return {name: end - start for (name, end), start in zip(marks.items(), starts, strict=False)}


def compare(
    title: str, arguments: list[str], repeats: int, command: list[str] | None = None
) -> None:
    command = command or MINRANK + arguments
    pairs = [(measure(PLAIN + arguments), measure(command)) for _ in range(repeats)]
    plain, ours = (statistics.median(c.seconds for c in side) for side in zip(*pairs, strict=True))
    print(f"{title}: plain {plain:.1f} s, minrank {ours:.1f} s, {plain / ours:.2f}x as fast")
    print("  " + ", ".join(f"{name} {s:.1f} s" for name, s in pairs[-1][1].phases.items()))


def against_release(release: Path, repeats: int) -> None:
    headline = [sys.executable, "-m", "minrank", "train", "-m", "rank=1,2,4,8", "out=out"]
    commands = {"headline": headline, "4 ranks x 8 seeds": MINRANK + grid(8), "find": FIND}
    for title, command in commands.items():
        old: list[float] = []
        new: list[float] = []
        sides = [(release, old), (HERE, new)]
        for _ in range(repeats):
            for checkout, times in sides:
                times.append(measure(command, checkout=checkout).seconds)
            sides.reverse()  # Otherwise a drift in the machine's speed would favour one side.
        ratios = [theirs / ours for theirs, ours in zip(old, new, strict=True)]
        print(
            f"{title}: release {statistics.median(old):.1f} s, now {statistics.median(new):.1f} s, "
            f"{statistics.median(ratios):.2f}x as fast in the median pair "
            f"({min(ratios):.2f} to {max(ratios):.2f})",
            flush=True,
        )


def scaling() -> None:
    few, many = (measure(MINRANK + grid(seeds), memory=True) for seeds in (8, 80))
    print(
        f"32 to 320 runs: {few.seconds:.1f} to {many.seconds:.1f} s "
        f"({many.seconds / few.seconds:.2f}x), peak memory {few.megabytes:.0f} to "
        f"{many.megabytes:.0f} MB ({many.megabytes / few.megabytes:.2f}x)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="times are medians of this many")
    parser.add_argument("--release", type=Path, help="time beside this checkout instead")
    flags = parser.parse_args()
    repeats = flags.repeats
    if flags.release:
        against_release(flags.release.absolute(), repeats)
        sys.exit()
    compare("1 run", [], repeats)
    compare("4 ranks x 8 seeds", grid(8), repeats)
    scaling()
    compare(
        "find, against 16 ranks x 3 seeds",
        ["-m", "rank=range(1,17)", "seed=range(3)"],
        repeats,
        FIND,
    )
