"""What `minrank shrink` costs, and how good and how fast its models are.

python benchmarks/shrink.py cost CHECKPOINT TEXT [key=value ...]
    The time and peak memory of a shrink (by default cache=0.5), beside the default audit's.
python benchmarks/shrink.py loss CHECKPOINT TEXT TEST_TEXT CASE ...
    Shrink on TEXT, and measure the saved model on 32 evenly spaced windows of 256 tokens of
    TEST_TEXT. A case is keys, as "share=head cache=0.75", or "audit=32" for the audit's truncation.
python benchmarks/shrink.py decode CHECKPOINT TEXT [key=value ...]
    Decoding at batch 16 with 900 cached tokens (by default share=head cache=0.5), against the original.

With OUT=folder in the environment the fits stay there, and later commands reuse them.
"""

import io
import os
import subprocess
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

WINDOWS, CONTEXT, BATCH, CACHED = 32, 256, 16, 900
MOST_TIMES_THE_AUDIT, MOST_BYTES, LEAST_SPEEDUP = 3, 4e9, 1.3


def cost(out: Path, checkpoint: str, text: str, *keys: str) -> bool:
    seconds = {}
    for command, own in (("shrink", keys or ["cache=0.5"]), ("audit", [])):
        if (out / command).exists():
            sys.exit(f"{out / command} would be reused. Give a new OUT.")
        arguments = [f"checkpoint={checkpoint}", f"text={text}", f"out={out / command}", *own]
        started = time.monotonic()
        process = subprocess.Popen(
            [sys.executable, "-m", "minrank", command, "logger=csv", *arguments]
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"The {command} failed.")
        seconds[command], wall = usage.ru_utime + usage.ru_stime, time.monotonic() - started
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            f"{command}: {wall:.0f} s, {seconds[command]:.0f} s of CPU, {peak / 1e9:.2f} GB",
            flush=True,
        )
        if peak > MOST_BYTES:
            return False
    ratio = seconds["shrink"] / seconds["audit"]
    print(f"The shrink took {ratio:.2f} times the audit's CPU time.")
    return ratio <= MOST_TIMES_THE_AUDIT


def loss(out: Path, checkpoint: str, text: str, test_text: str, *cases: str) -> bool:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import minrank

    words = Path(test_text).read_text(encoding="utf-8")
    ids = torch.tensor(AutoTokenizer.from_pretrained(checkpoint)(words, verbose=False)["input_ids"])
    starts = torch.linspace(0, len(ids) - CONTEXT, WINDOWS).long()
    windows = [ids[None, start : start + CONTEXT] for start in starts]

    @torch.no_grad()
    def losses(model: torch.nn.Module) -> torch.Tensor:
        return torch.tensor([model(w, labels=w, use_cache=False).loss.item() for w in windows])

    original = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    before = losses(original)
    print(f"{checkpoint}: loss {before.mean():.3f}", flush=True)
    for case in cases:
        if case.startswith("audit="):
            rank = int(case.removeprefix("audit="))
            audit = minrank.audit_model(
                checkpoint, text, out=out / "audit", logger="csv", progress=False
            )
            model = minrank.apply_cut(original, audit, rank=rank, method="allotted")
        else:
            model = minrank.load_pretrained(shrink(out, checkpoint, text, *case.split()))
        added = losses(model) - before
        print(f"{case}: {added.mean():+.4f} ± {added.std() / WINDOWS**0.5:.4f} nat", flush=True)
    return True


def decode(out: Path, checkpoint: str, text: str, *keys: str) -> bool:
    from transformers import AutoModelForCausalLM

    import minrank
    from minrank.shrink.measure import seconds_a_step

    folder = shrink(out, checkpoint, text, *(keys or ["share=head", "cache=0.5"]))
    original = AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    models = [original, minrank.load_pretrained(folder)]
    before, after = seconds_a_step(models, BATCH, CACHED, steps=20, clock=time.process_time)
    print(
        f"A step took {before:.3f} s of CPU before and {after:.3f} s after: {before / after:.2f}x"
    )
    return before / after >= LEAST_SPEEDUP


def shrink(out: Path, checkpoint: str, text: str, *keys: str) -> Path:
    from minrank.cli.main import main

    arguments = [f"checkpoint={checkpoint}", f"text={text}", f"out={out / 'shrink'}", *keys]
    with redirect_stdout(io.StringIO()) as said:
        if main(["shrink", "curve=[]", "logger=csv", *arguments]) > 1:
            sys.exit("The shrink failed.")
    print(said.getvalue(), file=sys.stderr)
    return out / "shrink" / "model"


if __name__ == "__main__":
    jobs = {"cost": cost, "loss": loss, "decode": decode}
    if len(sys.argv) < 4 or sys.argv[1] not in jobs:
        sys.exit(__doc__)
    with TemporaryDirectory() as scratch:
        sys.exit(not jobs[sys.argv[1]](Path(os.environ.get("OUT", scratch)), *sys.argv[2:]))
