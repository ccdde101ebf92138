import csv
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import minrank
from minrank.config.complete import complete
from minrank.config.compose import compose_points

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests/stored"
RELEASED = ROOT / "tests/released"
MINRANK = [sys.executable, "-m", "minrank"]
QUICK = ["logger=csv", "trainer.max_steps=20"]
HEADER = "# @package _global_\n"
ONE_STACK = {"hydra.launcher.workers": 1}


def sweep(out="out", steps=None, settings=(), **arguments):
    budget = {"trainer.max_steps": steps} if steps else {}
    return minrank.sweep(
        out=out, logger="csv", progress=False, settings=budget | dict(settings), **arguments
    )


def rows(out="out", name="results.csv"):
    with Path(out, name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def summary(out="out"):
    return json.loads(Path(out, "summary.json").read_text())


def start(*arguments, **options):
    return subprocess.Popen(
        [*MINRANK, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def attention_data(
    rank, *, mixer="softmax", size=600, length=6, dim=10, outputs=7, noise=0.05, seed=0
):
    """Data from a teacher that shares no code with the project."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((size, length, dim))
    left, right = (np.linalg.qr(rng.standard_normal((dim, rank)))[0] for _ in range(2))
    scores = np.einsum("sid,dr,er,sje->sij", x, left, right, x)
    if mixer == "softmax":
        scores = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
    y = scores @ x @ rng.standard_normal((dim, outputs)) / dim**0.5
    return x, y + noise * y.std() * rng.standard_normal(y.shape)


def run_settings(*arguments):
    (point,) = compose_points(arguments, False, [])
    return complete(point, {})


def experiment(contents, name="short.yaml"):
    file = Path("c/experiment", name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return ["--config-dir", "c", "+experiment=short"]


def stamps(pattern):
    return {file: file.stat().st_mtime_ns for file in Path("out/runs").glob(f"*/{pattern}")}


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_same_runs(first, second):
    assert [run.run_id for run in first] == [run.run_id for run in second]
    for one, other in zip(first, second, strict=True):
        assert one.status == other.status == "ok"
        for key in ("loss", "train_loss"):
            assert [row.get(key, 0) for row in one.history()] == pytest.approx(
                [row.get(key, 0) for row in other.history()], rel=1e-4
            )
        weights = (torch.load(r.checkpoint, weights_only=True)["state_dict"] for r in (one, other))
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def log():
    return Path("out/sweep.log").read_text()
