"""Kills commands at random moments, and checks their ends: `python benchmarks/kills.py [KILLS] [SEED]`.

A command is killed and started again on the same `out` until it ends by itself. It must then hold the
same files, tables, answers and weights as one that was left alone. Each start is a fork of this
process, so that the kills fall in the work and not in the imports. Linux only.
"""

import contextlib
import csv
import itertools
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from minrank.cli.main import main

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
import tiny_models

SMALL = (
    "task.dim=4 task.true_rank=2 seq_len=4 trainer.checkpoint_seconds=0.05 trainer.eval_every=20"
)
COMMANDS = {
    "sweep": f"train -m rank=1,2 seed=0,1 trainer.max_steps=80 trainer.early_stop=false {SMALL}",
    "descent": f"find trainer.max_steps=100 task.tolerance=0.02 find.predict=false {SMALL}",
    "shrink": "shrink checkpoint=model text=text.txt context=16 tokens=512 cache=0.5 distill_steps=10",
}
WAYS = {
    "SIGKILL to every process": lambda pid: os.killpg(pid, signal.SIGKILL),
    "SIGKILL to the command alone": lambda pid: os.kill(pid, signal.SIGKILL),
    "SIGTERM": lambda pid: os.kill(pid, signal.SIGTERM),
}
ANSWERS = ("complete", "smallest_solving_rank", "plausible_ranks", "from_scratch", "runs")
# A resumed run may share its stack with other runs, which changes the order of sums.
ROUNDING = 1e-3


def command(name: str, out: str) -> int:
    with (
        Path(f"{name}.log").open("w") as log,
        contextlib.redirect_stdout(log),
        contextlib.redirect_stderr(log),
    ):
        return main([*COMMANDS[name].split(), "logger=csv", f"out={out}"])


def start(name: str, out: str) -> multiprocessing.process.BaseProcess:
    process = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(command(name, out))
    )
    process.start()
    os.setpgid(process.pid, process.pid)
    return process


def contents(out: Path) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for file in filter(Path.is_file, out.rglob("*")):
        held = None
        if file.suffix == ".csv" and file.name != "speed.csv":
            held = list(csv.DictReader(file.read_text().splitlines()))
        elif file.name == "checkpoint.pt":
            held = torch.load(file, weights_only=True)["state_dict"]
        elif file.suffix == ".safetensors":
            held = safetensors.torch.load_file(file)
        elif file.name == "summary.json":
            held = {key: json.loads(file.read_text()).get(key) for key in ANSWERS}
        found[str(file.relative_to(out))] = held
    return found


def difference(found: Any, right: Any) -> str | None:
    if isinstance(found, list) and isinstance(right, list):
        return difference(dict(enumerate(found)), dict(enumerate(right)))
    if isinstance(found, dict) and isinstance(right, dict):
        if found.keys() != right.keys():
            return f"only one has {sorted(found.keys() ^ right.keys())}"
        reasons = ((key, difference(found[key], right[key])) for key in right)
        return next((f"{key}: {reason}" for key, reason in reasons if reason), None)
    if isinstance(right, torch.Tensor):
        same = found.shape == right.shape and found.allclose(right, ROUNDING, ROUNDING)
        return None if same else "the numbers differ"
    with contextlib.suppress(TypeError, ValueError):
        if math.isclose(float(found), float(right), rel_tol=ROUNDING, abs_tol=1e-6):
            return None
    return None if found == right else f"{found} against {right}"


def left_alone(name: str) -> tuple[dict[str, Any], float]:
    """Return what the command stores, and its seconds. The first run also imports what it needs."""
    assert command(name, name) == 0, Path(f"{name}.log").read_text()
    started = time.monotonic()
    start(name, f"{name}-timed").join()
    return contents(Path(name)), time.monotonic() - started


def harried(name: str, seconds: float, rng: random.Random) -> tuple[int, int | None]:
    """Return how often the command was killed before it ended by itself, and its exit code."""
    shutil.rmtree("out", ignore_errors=True)
    for kills in itertools.count():
        process = start(name, "out")
        process.join(rng.uniform(0, seconds) if kills < 4 else None)
        if process.is_alive():
            WAYS[rng.choice(list(WAYS))](process.pid)
            process.join()
        if process.exitcode not in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
            break
    return kills, process.exitcode


if __name__ == "__main__":
    wanted, seed = map(int, [*sys.argv[1:], *["100", "0"][len(sys.argv) - 1 :]])
    rng, kills, ends, wrong = random.Random(seed), Counter[str](), Counter[str](), 0
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        tiny_models.save(tiny_models.build("llama"), "model")
        Path("text.txt").write_text(tiny_models.prose(1000), encoding="utf-8")
        references = {name: left_alone(name) for name in COMMANDS}
        while kills.total() < wanted:
            name = min(COMMANDS, key=kills.__getitem__)
            right, seconds = references[name]
            count, code = harried(name, seconds, rng)
            kills[name] += count
            ends[name] += bool(count)
            log = Path(f"{name}.log").read_text()
            fault = f"exit code {code}: {log}" if code else difference(contents(Path("out")), right)
            wrong += bool(fault)
            print(f"{name} after {count} kills: {fault or 'as if left alone'}", flush=True)
    for name in COMMANDS:
        print(f"{name}: {kills[name]} kills of {ends[name]} commands")
    print(f"{kills.total()} kills: {wrong} of {ends.total()} commands did not end as if left alone")
    sys.exit(int(wrong > 0))
