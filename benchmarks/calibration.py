"""How often `find` calls a rank wrongly on planted data: `python benchmarks/calibration.py OUT`.

The truth is a rank's mean loss over the reference's on 50,000 fresh sequences, with the search's
runs repeated from fresh seeds. With `--noise`, the labels are coin flips, and no verdict is right.
With `--boundary`, simulated losses, macro-F1 and (given `--texts`) real text lie exactly on the target
or the tolerance. The same OUT goes on where it stopped.
"""

import argparse
import itertools
import json
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from boundary import wrong_calls
from torch.nn.functional import cross_entropy, mse_loss

import minrank

WIDTH, LENGTH, OUTPUTS, FRESH_SEQUENCES, FRESH_SEED = 6, 5, 4, 50_000, 1000
QUIET = {"logger": "csv", "progress": False}
REPEATED = ("optimizer.lr", "trainer.max_steps", "model.positions", "model.width")


@dataclass
class Planted:
    seed: int
    sequences: int
    labels: bool
    flat: bool
    rank: int

    def draw(self, size: int, stream: int) -> tuple[np.ndarray, np.ndarray]:
        teacher, rng = (np.random.default_rng([self.seed, key]) for key in (0, stream))
        left, right = (np.linalg.qr(m)[0] for m in teacher.normal(size=(2, WIDTH, self.rank)))
        spectrum = np.logspace(0, 0 if self.flat else -1.5, self.rank)
        x = rng.normal(size=(size, LENGTH, WIDTH))
        weights = torch.tensor((x @ left * spectrum) @ (x @ right).transpose(0, 2, 1)).softmax(-1)
        y = weights.numpy() @ x @ teacher.normal(size=(WIDTH, OUTPUTS)) / WIDTH**0.5
        if self.labels:
            return x, (4 * y + rng.gumbel(size=y.shape)).argmax(-1)
        return x, y + 0.1 * y.std() * rng.normal(size=y.shape)


def true_excess(task: Planted, found: minrank.Sweep, out: Path) -> dict[int, float]:
    """Repeat each judged run from a fresh seed, and keep at each rank the way that does best."""
    judged = set(json.loads((found.out / "search.json").read_text())["questions"][0]["run_ids"])
    x, y = map(torch.tensor, task.draw(FRESH_SEQUENCES, 2))
    waiting, twins = [run for run in found.runs if run.run_id in judged], {None: None}
    losses = defaultdict(list)

    def batch_of(run: minrank.Run) -> tuple:
        parent = run.settings["trainer.start_from"]
        return parent, run.settings["trainer.max_steps"], None if parent else run.rank

    while waiting:
        like = next(run for run in waiting if run.settings["trainer.start_from"] in twins)
        batch = [run for run in waiting if batch_of(run) == batch_of(like)]
        waiting = [run for run in waiting if run not in batch]
        settings = {key: like.settings[key] for key in REPEATED}
        settings["trainer.start_from"] = twins[like.settings["trainer.start_from"]]
        again = minrank.sweep(
            data=like.settings["task.path"],
            rank=sorted({run.rank for run in batch}),
            seed=sorted({FRESH_SEED + run.seed for run in batch}),
            settings=settings,
            out=out,
            **QUIET,
        )
        for run in batch:
            wanted = settings | {"rank": run.rank, "seed": FRESH_SEED + run.seed}
            twin = next(own for own in again.runs if wanted.items() <= own.settings.items())
            twins[run.run_id] = twin.run_id
            with torch.no_grad():
                guess = minrank.load_model(twin)(x)
            loss = cross_entropy(guess.mT, y) if task.labels else mse_loss(guess.double(), y)
            losses[run.rank, run.settings["trainer.max_steps"]].append(loss.item())
    best = {r: min(fmean(v) for (own, _), v in losses.items() if own == r) for r, _ in losses}
    return {rank: loss - best[max(best)] for rank, loss in best.items()}


def check(task: Planted, out: Path) -> dict:
    found = minrank.find(data=task.draw(task.sequences, 1), out=out / "search", **QUIET)
    (verdict,) = found.verdicts
    wrong = []
    if verdict.plausible_ranks:
        tolerance = verdict.target - verdict.ranks[-1].estimate
        truth = true_excess(task, found, out / "truth")
        wrong = [
            row.state
            for row in verdict.ranks
            if row.state == ("short" if truth[row.rank] <= tolerance else "enough")
        ]
    return asdict(task) | {"plausible": verdict.plausible_ranks, "wrong": wrong}


def calibrate(out: Path, count: int, first_seed: int) -> None:
    kinds = itertools.product([2000, 200, 20_000, 600, 6000], [False, True], [True, False])
    results = []
    for seed, kind in zip(range(first_seed, first_seed + count), itertools.cycle(kinds)):
        task = Planted(seed, *kind, rank=int(np.random.default_rng(seed).integers(1, 5)))
        record = out / f"{seed}.json"
        if not record.exists():
            record.write_text(json.dumps(check(task, out / str(seed))))
        results.append(json.loads(record.read_text()))
        print(results[-1], flush=True)
    for state in ("enough", "short"):
        print(f'any wrong "{state}": {sum(state in r["wrong"] for r in results)} of {count} tasks')
    clear = [r for r in results if r["flat"] and r["sequences"] >= 2000]
    exact = sum(r["plausible"] == [r["rank"]] * 2 for r in clear)
    print(
        f"exactly the planted rank: {exact} of {len(clear)} flat tasks with 2,000 sequences or more"
    )


def noise(out: Path, count: int, first_seed: int) -> None:
    verdicts = 0
    for seed in range(first_seed, first_seed + count):
        rng = np.random.default_rng(seed)
        size, classes = rng.choice([200, 600, 2000]), rng.choice([2, 3, 10])
        data = rng.normal(size=(size, LENGTH, WIDTH)), rng.integers(classes, size=size)
        found = minrank.find(data=data, out=out / f"noise_{seed}", **QUIET)
        verdicts += found.plausible_ranks is not None
        print(f"{size} sequences, {classes} classes: {found.plausible_ranks}", flush=True)
    print(f"verdicts on noise: {verdicts} of {count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--tasks", type=int, help="by default 40, 20 with --noise, 1000 with --boundary"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--noise", action="store_true")
    parser.add_argument("--boundary", action="store_true")
    parser.add_argument("--texts", type=Path, nargs=2, help="one to train on, and one to test on")
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    if flags.boundary:
        wrong_calls(flags.out, flags.tasks or 1000, flags.seed, flags.texts)
    elif flags.noise:
        noise(flags.out, flags.tasks or 20, flags.seed)
    else:
        calibrate(flags.out, flags.tasks or 40, flags.seed)
