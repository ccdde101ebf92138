"""How often `predict` is right, and what it costs: `python benchmarks/predict.py PART`.

`speed` and `command` compare with another release, given the folder that holds its `minrank`
package as `--release`. Times are of the CPU.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import minrank

Mix = Callable[[Tensor, Tensor, Tensor], Tensor]

# Each takes X and two independent sets of scores.
RIGHT_MODELS: dict[str, tuple[Mix, int]] = {
    "two heads": (lambda x, s, t: s.softmax(-1) @ x + (t.softmax(-1) @ x).roll(1, -1), 2),
    "residual path": (lambda x, s, t: s.softmax(-1) @ x + x.roll(1, -1), 1),
}
WRONG_MODELS: dict[str, Mix] = {
    "sigmoid": lambda x, s, t: s.sigmoid() @ x / 4,
    "relu": lambda x, s, t: s.relu() @ x / 8,
    "softplus kernel": lambda x, s, t: (k := nn.functional.softplus(s)) @ x / k.sum(-1, True),
    "tanh output": lambda x, s, t: (2 * s.softmax(-1) @ x).tanh(),
    "two layers": lambda x, s, t: t.softmax(-1) @ s.softmax(-1) @ x,
    "no attention": lambda x, s, t: x.tanh(),
    "noisy X": lambda x, s, t: s.softmax(-1) @ (x + 0.3 * torch.randn_like(x)),
    "only noise": lambda x, s, t: torch.randn_like(x),
    "two linear heads": lambda x, s, t: (s @ x + (t @ x).roll(1, -1)) / 8,
}


def _seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**32))


def _noise(rng: np.random.Generator) -> float:
    return float(rng.choice([0, 0.01, 0.1]))


def _timed(x: Tensor, y: Tensor) -> tuple["minrank.Prediction", float]:
    predict = minrank.predict  # This imports it.
    started = time.process_time()
    return predict((x, y)), time.process_time() - started


def _outcome(found: "minrank.Prediction", ranks: list[int]) -> str:
    if found.head_ranks == sorted(ranks, reverse=True):
        return "exact"
    print(f"  {ranks}: {found.sentence}", flush=True)
    return "refused" if found.head_ranks is None else "wrong"


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def _peak() -> str:
    return f"peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def heads(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """Two to four heads of unequal ranks. Every other teacher is causal, has a linear path, or both."""
    counts, seconds = Counter(exact=0, refused=0, wrong=0), {16: [], 32: [], 48: [], 64: []}
    for case in range(flags.cases or 100):
        dim = int(rng.choice(list(seconds)))
        ranks = (1 + rng.permutation(8)[: rng.integers(2, 5)]).tolist()
        causal, path = (
            [(True, False), (False, True), (True, True)][rng.integers(3)]
            if case % 2
            else (False, False)
        )
        x, y = minrank.Teacher(
            true_rank=ranks,
            dim=dim,
            causal=causal,
            noise=_noise(rng),
            train_size=500,
            seed=_seed(rng),
        ).observations()
        y = y + path * x @ torch.from_numpy(rng.normal(0, dim**-0.5, (dim, dim))).float()
        found, taken = _timed(x, y)
        counts[_outcome(found, ranks)] += 1
        counts["mask and path right"] += (found.causal, found.linear_path) == (causal, path)
        seconds[dim].append(taken)
    print(f"several heads: {_listed(counts)}")
    print(
        "median seconds: "
        + ", ".join(f"width {d} {np.median(s):.1f}" for d, s in seconds.items() if s)
    )


def accuracy(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """One head or operator, beside the other estimates; then data of other models."""
    cases = flags.cases or 200
    for family in ("softmax", "linear_qk", "fixed_operator"):
        counts: Counter[str] = Counter()
        for _ in range(cases):
            rank = int(rng.integers(1, 17))
            options = {
                "true_rank": rank,
                "noise": _noise(rng),
                "spectrum": "decay",
                "seed": _seed(rng),
            }
            task = (
                minrank.FixedOperator(seq_len=16, held_out_size=1, **options)
                if family == "fixed_operator"
                else minrank.Teacher(mixer=family, **options)
            )
            found = minrank.predict(task.observations())
            counts["rank test"] += _outcome(found, [rank]) == "exact" and found.mixer == family
            counts["(refused)"] += found.predicted_rank is None
            for name, value in found.baselines.items():
                counts[name] += round(value or 0) == rank
        print(f"{family}, exact of {cases}: {_listed(counts)}", flush=True)
    _other_models(max(1, cases // 40), rng)


def _other_models(repeats: int, rng: np.random.Generator) -> None:
    exact, refused = Counter(), Counter()
    models = RIGHT_MODELS | {name: (mix, 0) for name, mix in WRONG_MODELS.items()}
    for name, (mix, count) in list(models.items()) * repeats:
        torch.manual_seed(_seed(rng))
        x, rank = torch.randn(1000, 8, 16), int(rng.integers(1, 17))
        kernels = [torch.randn(16, rank) @ torch.randn(rank, 16) for _ in range(2)]
        y = mix(x, *(x @ (1.5 * k / k.norm()) @ x.mT for k in kernels)) @ torch.randn(16, 16) / 4
        found = minrank.predict((x, y + _noise(rng) * torch.randn_like(y)))
        if count:
            exact[name] += _outcome(found, [rank] * count) == "exact"
        else:
            refused[name] += found.predicted_rank is None
    print(f"right models, exact of {repeats} each: {_listed(exact)}")
    print(f"wrong models, refused of {repeats} each: {_listed(refused)}")


def level(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """How often noise adds a direction or a head, on small and noisy sets."""
    counts = Counter(exact=0, refused=0, wrong=0)
    for _ in range(flags.cases or 500):
        ranks = rng.integers(1, 4, rng.integers(1, 3)).tolist()
        task = minrank.Teacher(true_rank=ranks, dim=8, noise=0.2, train_size=200, seed=_seed(rng))
        counts[_outcome(minrank.predict(task, mixer="softmax", causal=False), ranks)] += 1
    print(f"one or two heads of width 8: {_listed(counts)}")


def wide(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """`--heads` heads of width `--dim`, from `--sequences` sequences."""
    counts, seconds = Counter(exact=0, refused=0, wrong=0), []
    for _ in range(flags.cases or 10):
        ranks = (2 + rng.permutation(7)[: flags.heads]).tolist()
        x, y = minrank.Teacher(
            true_rank=ranks,
            dim=flags.dim,
            noise=_noise(rng),
            train_size=flags.sequences,
            held_out_size=1,
            seed=_seed(rng),
        ).observations()
        found, taken = _timed(x, y)
        counts[_outcome(found, ranks)] += 1
        seconds.append(taken)
    print(f"{_listed(counts)}; {min(seconds):.0f} to {max(seconds):.0f} s; {_peak()}")


def _run(source: str | None, *arguments: str) -> float:
    """Run Python on the minrank in `source`, or on this one, and return the seconds."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    environment = os.environ | ({"PYTHONPATH": str(Path(source).resolve())} if source else {})
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, *arguments], env=environment, cwd=folder, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def one(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """One softmax head of width `--dim`, with all families and the baselines."""
    task = minrank.Teacher(
        dim=flags.dim, train_size=flags.sequences, spectrum="decay", seed=_seed(rng)
    )
    found, taken = _timed(*task.observations())
    print(
        f"d={flags.dim} sequences={flags.sequences}: {taken:.2f} s, {_peak()}, rank {found.predicted_rank}"
    )


def cost(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    for dim, size in ((16, 1000), (16, 8000), (32, 1000), (64, 1000), (128, 1000)):
        _run(None, __file__, "one", f"--dim={dim}", f"--sequences={size}")


def speed(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """One head of width 64: this version, and then the release."""
    for source in (None, flags.release):
        _run(source, __file__, "one", "--dim=64", "--sequences=1000", f"--seed={flags.seed}")


def command(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """Three heads of rank 4: one `predict`, against the release's searches of heads and then of rank."""
    task = ["task=teacher", "task.heads=3", f"task.seed={_seed(rng)}"]
    ours = _run(None, "-m", "minrank", "predict", *task)
    searches = (["rank=16", "find.key=model.heads"], ["model.heads=3"])
    theirs = sum(
        _run(flags.release, "-m", "minrank", "find", "model=softmax", *task, *own)
        for own in searches
    )
    print(f"predict {ours:.1f} s; the two searches {theirs:.1f} s; ratio {ours / theirs:.3f}")


def trained(flags: argparse.Namespace, rng: np.random.Generator) -> None:
    """Train a one-layer language model on the bytes of `--text`, and predict from its attention."""
    torch.manual_seed(_seed(rng))
    text, width, count, length = torch.tensor(list(Path(flags.text).read_bytes())), 32, 4, 16
    embedding, positions = nn.Embedding(256, width), nn.Embedding(length, width)
    norm, attention = nn.LayerNorm(width), nn.MultiheadAttention(width, count, batch_first=True)
    top = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 256))
    later = torch.ones(length, length, dtype=torch.bool).triu(1)

    def layer(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        stream = embedding(tokens) + positions.weight
        x = norm(stream)
        return stream, x, attention(x, x, x, attn_mask=later, need_weights=False)[0]

    parts = nn.ModuleList([embedding, positions, norm, attention, top])
    optimizer = torch.optim.AdamW(parts.parameters(), 0.005)
    for _ in range(1500):
        tokens = text[torch.randint(len(text) - length, (32, 1)) + torch.arange(length + 1)]
        stream, _, y = layer(tokens[:, :-1])
        loss = nn.functional.cross_entropy(top(stream + y).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"{count} heads of size {width // count}, at {loss.item():.2f} nats a byte")
    with torch.no_grad():
        found, taken = _timed(*layer(text[: 1000 * length].view(-1, length))[1:])
        queries, keys, _ = attention.in_proj_weight.chunk(3)
    print(f"{found.sentence} ({taken:.0f} s)")
    own = [
        torch.linalg.svdvals(q.T @ k / len(q) ** 0.5).tolist()
        for q, k in zip(queries.chunk(count), keys.chunk(count), strict=True)
    ]
    for name, spectra in (("own", own), ("predicted", [h.singular_values for h in found.heads])):
        for values in sorted(spectra):
            print(f"{name:>9}: " + " ".join(f"{value:.3f}" for value in values[:10]))


if __name__ == "__main__":
    parts = {
        f.__name__: f for f in (heads, accuracy, level, wide, one, cost, speed, command, trained)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--cases", type=int)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--heads", type=int, default=1)
    parser.add_argument("--sequences", type=int, default=600)
    parser.add_argument("--release")
    parser.add_argument("--text")
    given = parser.parse_args()
    for part, flag in (("speed", "release"), ("command", "release"), ("trained", "text")):
        if given.part == part and not getattr(given, flag):
            parser.error(f"{part} needs --{flag}")
    parts[given.part](given, np.random.default_rng(given.seed))
