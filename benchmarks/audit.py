"""Time and peak memory of the default audit, on a text and on ten times that text.

python benchmarks/audit.py [key=value ...]

The keys go to `minrank audit`. With `tokens=null`, every token of both texts is used.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

CHARACTERS = int(os.environ.get("CHARACTERS", "50000"))
MOST_SECONDS, MOST_BYTES, MOST_GROWTH = 120, 3e9, 0.2


def measure(folder: Path, text: str, keys: list[str]) -> tuple[float, float, int]:
    """Return the wall seconds, the CPU seconds and the peak bytes of one audit."""
    path = folder / f"{len(text)}.txt"
    path.write_text(text, encoding="utf-8")
    command = [sys.executable, "-m", "minrank", "audit", "checkpoint=distilbert/distilgpt2"]
    started = time.monotonic()
    process = subprocess.Popen(
        [*command, f"text={path}", f"out={path.with_suffix('')}", *keys],
        stdout=subprocess.DEVNULL,
        env=os.environ | {"WANDB_MODE": "offline"},
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The audit failed.")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.monotonic() - started, usage.ru_utime + usage.ru_stime, unit * usage.ru_maxrss


def main(keys: list[str]) -> int:
    text = "\n".join(topics.values())
    text *= 1 + 10 * CHARACTERS // len(text)
    results = []
    with TemporaryDirectory() as folder:
        for size in (CHARACTERS, 10 * CHARACTERS):
            wall, cpu, peak = measure(Path(folder), text[:size], keys)
            print(f"{size:>10,} characters: {wall:.0f} s, {cpu:.0f} s of CPU, {peak / 1e9:.2f} GB")
            results.append((wall, peak))
    (wall, peak), (_, later) = results
    print(f"Ten times the text: {later / peak - 1:+.1%} memory")
    return int(wall > MOST_SECONDS or peak > MOST_BYTES or later > (1 + MOST_GROWTH) * peak)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
