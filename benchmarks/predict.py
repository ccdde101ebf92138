"""How often `predict` is right, and what it costs: `python benchmarks/predict.py`."""

import argparse
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

import minrank
from minrank.prediction.api import estimate

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]

# Each takes X and two independent sets of scores.
WRONG_MODELS: dict[str, Mix] = {
    "two heads": lambda x, s, t: s.softmax(-1) @ x + (t.softmax(-1) @ x).roll(1, -1),
    "residual path": lambda x, s, t: s.softmax(-1) @ x + x.roll(1, -1),
    "sigmoid": lambda x, s, t: s.sigmoid() @ x / 4,
    "relu": lambda x, s, t: s.relu() @ x / 8,
    "softplus kernel": lambda x, s, t: (k := torch.nn.functional.softplus(s)) @ x / k.sum(-1, True),
    "tanh output": lambda x, s, t: (2 * s.softmax(-1) @ x).tanh(),
    "two layers": lambda x, s, t: t.softmax(-1) @ s.softmax(-1) @ x,
    "no attention": lambda x, s, t: x.tanh(),
    "noisy X": lambda x, s, t: s.softmax(-1) @ (x + 0.3 * torch.randn_like(x)),
    "only noise": lambda x, s, t: torch.randn_like(x),
}


def accuracy(family: str, cases: int, rng: np.random.Generator) -> None:
    counts: Counter[str] = Counter()
    for _ in range(cases):
        rank, noise = int(rng.integers(1, 17)), float(rng.choice([0, 0.01, 0.1]))
        options = {
            "true_rank": rank,
            "noise": noise,
            "spectrum": "decay",
            "seed": int(rng.integers(2**32)),
        }
        fixed = family == "fixed_operator"
        task = (
            minrank.FixedOperator(seq_len=16, held_out_size=1, **options)
            if fixed
            else minrank.Teacher(mixer=family, **options)
        )
        found = minrank.predict(task.observations())
        counts["rank test"] += found.predicted_rank == rank and found.mixer == family
        counts["(refused)"] += found.predicted_rank is None
        for name, value in found.baselines.items():
            counts[name] += round(value or 0) == rank
    print(f"{family}, exact of {cases}: " + ", ".join(f"{k} {v}" for k, v in counts.items()))


def refusals(repeats: int, rng: np.random.Generator) -> None:
    refused: Counter[str] = Counter()
    for name, mix in list(WRONG_MODELS.items()) * repeats:
        torch.manual_seed(int(rng.integers(2**32)))
        x, rank = torch.randn(1000, 8, 16), int(rng.integers(1, 17))
        kernels = [torch.randn(16, rank) @ torch.randn(rank, 16) for _ in range(2)]
        y = mix(x, *(x @ (1.5 * k / k.norm()) @ x.mT for k in kernels)) @ torch.randn(16, 16) / 4
        y += float(rng.choice([0, 0.01, 0.1])) * torch.randn_like(y)
        refused[name] += estimate(x, y).predicted_rank is None
    print(
        f"wrong models, refused of {repeats} each: "
        + ", ".join(f"{k} {v}" for k, v in refused.items())
    )


def cost(dim: int, length: int, size: int) -> None:
    x, y = minrank.Teacher(
        dim=dim, seq_len=length, train_size=size, spectrum="decay"
    ).observations()
    predict = minrank.predict  # This imports it.
    started = time.perf_counter()
    found = predict((x, y))
    seconds, peak = (
        time.perf_counter() - started,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    print(
        f"d={dim} n={length} sequences={size}: {seconds:.2f} s, peak {peak / 1e6:.2f} GB, rank {found.predicted_rank}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["all", "accuracy", "cost"], default="all")
    parser.add_argument("--cases", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one", type=int, nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.one:
        sys.exit(cost(*flags.one))
    if flags.part != "cost":
        rng = np.random.default_rng(flags.seed)
        for family in ("softmax", "linear_qk", "fixed_operator"):
            accuracy(family, flags.cases, rng)
        refusals(max(1, flags.cases // 40), rng)
    if flags.part != "accuracy":
        for size in ("16 8 1000", "16 8 8000", "32 8 1000", "32 16 1000", "64 8 1000"):
            subprocess.run([sys.executable, __file__, "--one", *size.split()], check=True)
