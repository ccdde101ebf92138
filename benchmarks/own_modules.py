"""A user's own module and DataLoader: the search's accuracy and cost, a run's time, and memory.

python benchmarks/own_modules.py planted [--teachers 20] [--first 0] [--steps N] [--optuna]
python benchmarks/own_modules.py loop [--steps 1000] [--lightning]
python benchmarks/own_modules.py memory
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterable

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, TensorDataset

import minrank

WIDTH, LENGTH, LARGEST, SEEDS_OF_A_GRID = 12, 6, 32, 3
QUIET = {"logger": "csv", "progress": False}


class Head(nn.Module):
    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self.query, self.key = (nn.Linear(WIDTH, head_dim, bias=False) for _ in range(2))
        self.value = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(self.query(x), self.key(x), self.value(x))


def teacher(rank: int, seed: int) -> dict[str, DataLoader]:
    generator = torch.Generator().manual_seed(seed)
    q, k, v = (
        torch.linalg.qr(torch.randn(WIDTH, size, generator=generator))[0]
        for size in (rank, rank, WIDTH)
    )
    parts = {}
    for name, count in {"train": 2048, "validation": 256, "test": 512}.items():
        x = torch.randn(count, LENGTH, WIDTH, generator=generator)
        y = functional.scaled_dot_product_attention(1.5 * x @ q, x @ k, x @ v)
        parts[name] = DataLoader(
            TensorDataset(x, y), 32 if name == "train" else 256, name == "train"
        )
    return parts


def by_hand(
    model: nn.Module, data: dict[str, DataLoader], steps: int, every: int, lr: float
) -> float:
    """Train as minrank does, and return the best validation loss."""

    def loss_on(batches: Iterable[list[Tensor]]) -> Tensor:
        return torch.stack([functional.mse_loss(model(x), y) for x, y in batches]).mean()

    @torch.no_grad()
    def measured(name: str) -> float:
        model.eval()
        loss = loss_on(data[name]).item()
        model.train()
        return loss

    optimizer = torch.optim.Adam(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    best, batches = measured("validation"), (own for _ in range(steps) for own in data["train"])
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss_on([next(batches)]).backward()
        optimizer.step()
        schedule.step()
        if step % every == 0:
            best = min(best, measured("validation"))
    measured("test")
    return best


def optuna_trials(data: dict[str, DataLoader], rank: int, steps: int, seed: int) -> int | None:
    """Return how many trials TPE takes to first train the true size to within the tolerance.

    It is given the budget that the search found, and is stopped by knowing the answer.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    tolerance = 1e-3 * data["validation"].dataset.tensors[1].var().item()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    for count in range(1, LARGEST * SEEDS_OF_A_GRID + 1):
        trial = study.ask()
        size = trial.suggest_int("size", 1, LARGEST, log=True)
        torch.manual_seed(count)
        lr = trial.suggest_float("lr", 3e-4, 3e-2, log=True)
        loss = by_hand(Head(size), data, steps, steps, lr)
        if loss <= tolerance and size == rank:
            return count
        study.tell(trial, size if loss <= tolerance else LARGEST + loss / tolerance)
    return None


def planted(options: argparse.Namespace) -> None:
    exact = under = 0
    for seed in range(options.first, options.first + options.teachers):
        rank, started = 1 + (3 * seed + 2) % 8, time.process_time()
        settings = {"find.max_rank": LARGEST, "trainer.max_steps": options.steps}
        with tempfile.TemporaryDirectory() as out:
            data = teacher(rank, seed)
            found = minrank.find(
                model=Head, data=data, settings=settings, out=out, launcher="basic", **QUIET
            )
        (chosen,) = (run for run in found.runs if run.run_id in found.verdicts[0].checkpoint)
        references = [r for r in found.runs if r.rank == LARGEST and r.seed == 1] or [chosen]
        budget = references[0].settings["trainer.max_steps"]
        cost = sum(run.steps for run in found.runs) / (LARGEST * SEEDS_OF_A_GRID * budget)
        answer = found.smallest_solving_rank
        exact, under = exact + (answer == rank), under + bool(answer and answer < rank)
        print(
            f"true {rank}, found {found.plausible_ranks}: {len(found.runs)} runs, {cost:.2f} of the "
            f"grid's steps at {budget} a run, rate {chosen.settings['optimizer.lr']}, "
            f"{time.process_time() - started:.0f} s of CPU",
            flush=True,
        )
        if options.optuna:
            print(f"  Optuna: {optuna_trials(data, rank, budget, seed)} trials", flush=True)
    print(f"{exact} of {options.teachers} exact, and {under} too small")


def encoder(rank: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(4 * rank, 4, 128, batch_first=True)
    return nn.Sequential(nn.Linear(WIDTH, 4 * rank), layer, nn.Linear(4 * rank, WIDTH))


class LightningEncoder(LightningModule):
    def __init__(self, rank: int) -> None:
        super().__init__()
        self.network = encoder(rank)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return functional.mse_loss(self(batch[0]), batch[1])


def loop(options: argparse.Namespace) -> None:
    def part(count: int) -> DataLoader:
        return DataLoader(TensorDataset(x := torch.randn(count, 24, WIDTH), x.flip(1)), 32)

    steps, model = options.steps or 1000, LightningEncoder if options.lightning else encoder
    data = {"train": part(2048), "validation": part(256), "test": part(256)}

    def ours(steps: int) -> None:
        settings = {"trainer.max_steps": steps, "trainer.early_stop": False}
        with tempfile.TemporaryDirectory() as out:
            run = minrank.train(
                model=model, rank=16, data=data, settings=settings, out=out, **QUIET
            )
        assert run.steps == steps

    def theirs(steps: int) -> None:
        by_hand(encoder(16), data, steps, 50, 0.003)

    times = {}
    for train in (ours, theirs):
        train(2)  # Imports.
        started = time.perf_counter(), time.process_time()
        train(steps)
        times[train] = time.perf_counter() - started[0], time.process_time() - started[1]
    for name, own, other in zip(("wall", "CPU"), times[ours], times[theirs], strict=True):
        print(
            f"{name}: {own:.1f} s against {other:.1f} s by hand ({1000 * other / steps:.1f} ms a "
            f"step), {own / other:.2f} times"
        )


class Large(Dataset):
    """80,000 examples of 256 KiB."""

    def __len__(self) -> int:
        return 80_000

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        rows = torch.randn(256, 1, generator=torch.Generator().manual_seed(index))
        return rows.repeat(1, 256), int(rows.mean() > 0)


def pooled(rank: int) -> nn.Module:
    return nn.Sequential(nn.Linear(256, rank), nn.Flatten(), nn.Linear(256 * rank, 2))


def memory(options: argparse.Namespace) -> None:
    """It takes one pass over all of the data."""
    settings = {"trainer.max_epochs": 1, "trainer.eval_every": 1000, "trainer.early_stop": False}
    with tempfile.TemporaryDirectory() as out:
        run = minrank.train(model=pooled, rank=2, data=Large(), settings=settings, out=out, **QUIET)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    size = len(Large()) * Large()[0][0].nbytes
    print(f"{size / 1e9:.1f} GB of data, {run.steps} steps, {run.status}: peak {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["planted", "loop", "memory"])
    parser.add_argument("--teachers", type=int, default=20)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--lightning", action="store_true")
    parser.add_argument("--optuna", action="store_true")
    arguments = parser.parse_args()
    {"planted": planted, "loop": loop, "memory": memory}[arguments.what](arguments)
