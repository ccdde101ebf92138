"""The cost of a training step, beside the same model by hand: `python benchmarks/steps.py`.

minrank's cost is the difference between a long and a short run through `minrank.sweep`, so it holds
the optimizer, the batches and every evaluation between. All of it is CPU time on one thread.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import minrank

WIDTH, RANK, BATCH, STEPS, REPEATS = 64, 32, 64, 50, 5
MODELS = {"softmax": {}, "kernel": {"model.features": "elu"}}


class ByHand(nn.Module):
    def __init__(self, vocabulary: int, softmax: bool) -> None:
        super().__init__()
        self.softmax, self.embed = softmax, nn.Embedding(vocabulary, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=2, groups=WIDTH)
        self.qkv, self.readout = nn.Linear(WIDTH, 2 * RANK + WIDTH), nn.Linear(WIDTH, vocabulary)

    def forward(self, x: Tensor, scored: Tensor) -> Tensor:
        h = self.conv(self.embed(x).mT)[..., :-2].mT
        q, k, v = self.qkv(h)[:, None].split([RANK, RANK, WIDTH], -1)
        if self.softmax:
            # The fused kernel needs one size for all three.
            q, k = (functional.pad(part, (0, WIDTH - RANK)) for part in (q, k))
            o = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            weights = ((functional.elu(q) + 1) @ (functional.elu(k) + 1).mT).tril()
            o = weights @ v / weights.sum(-1, keepdim=True)
        return self.readout(o[:, 0][scored])


def seconds(work: Callable[[], Any]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def medians(*timings: Callable[[], float]) -> list[float]:
    """The timings take turns, so that a change in the machine's load meets them all."""
    rounds = [[timing() for timing in timings] for _ in range(REPEATS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def by_hand(model: str, length: int, vocabulary: int) -> float:
    data = minrank.Mqar(seq_len=length, vocab_size=vocabulary, train_size=1000).splits[0]
    network = ByHand(vocabulary, model == "softmax")
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def train(steps: int) -> None:
        for rows in torch.randint(len(data["x"]), (steps, BATCH)):
            x, y = data["x"][rows], data["y"][rows]
            optimizer.zero_grad()
            functional.cross_entropy(network(x, y >= 0), y[y >= 0]).backward()
            optimizer.step()

    train(2)
    return seconds(lambda: train(STEPS)) / STEPS


def ours(model: str, length: int, vocabulary: int, seeds: int = 1) -> float:
    def train(steps: int) -> None:
        settings = {"seq_len": length, "task.vocab_size": vocabulary, "task.train_size": 1000}
        settings |= {"model.width": WIDTH, "trainer.max_steps": steps, "hydra.launcher.workers": 1}
        with tempfile.TemporaryDirectory() as out:
            options = {
                "out": out,
                "logger": "csv",
                "progress": False,
                "settings": settings | MODELS[model],
            }
            minrank.sweep(model=model, task="mqar", rank=RANK, seed=range(seeds), **options)

    train(1)
    return (seconds(lambda: train(1 + STEPS)) - seconds(lambda: train(1))) / STEPS / seeds


def steps() -> None:
    for length, vocabulary in ((64, 128), (256, 1024)):
        for model in MODELS:
            plain, own = medians(
                partial(by_hand, model, length, vocabulary),
                partial(ours, model, length, vocabulary),
            )
            print(
                f"{model} at length {length}: {1e3 * own:.0f} ms, by hand {1e3 * plain:.0f} ms, {own / plain:.2f}x",
                flush=True,
            )


def stacks() -> None:
    for length in (16, 64):
        alone, stacked = medians(*(partial(ours, "softmax", length, 128, n) for n in (1, 4)))
        print(f"a run in a stack of 4 at length {length}: {stacked / alone:.2f}x its cost alone")


def lengths() -> None:
    for length in (512, 2048, 8192):
        signature = minrank.Signature(
            seq_len=length, input_size=WIDTH, output_size=WIDTH, causal=True
        )
        model = minrank.KernelAttention(signature=signature, rank=RANK, features="elu")
        x = torch.randn(2, length, WIDTH)
        cost = min(seconds(lambda m=model, x=x: m(x).sum().backward()) for _ in range(3))
        print(f"kernel attention at length {length}: {1e6 * cost / length:.1f} us a position")


def memory() -> None:
    command = [sys.executable, "-m", "minrank", "train", "task=mqar", "seq_len=256", "rank=32"]
    command += ["task.vocab_size=8192", "task.pairs=64", "model.width=64", "trainer.max_steps=5"]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*command, "logger=csv", f"out={out}"], check=True, capture_output=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"vocabulary 8,192, length 256 and 64 pairs: a peak of {peak:.2f} GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, steps, stacks, lengths)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    for name in parser.parse_args().only:
        parts[name]()
