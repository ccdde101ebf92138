"""How often the upper limit on an added loss lies under the truth.

    python benchmarks/loss_limits.py
    python benchmarks/loss_limits.py CHECKPOINT FIT.txt TEST.txt RANK...

The first draws losses from known distributions. The second measures each truncation on every fourth
window of TEST.txt, as an audit splits them, and takes their mean as the truth. A sample is some of
those windows: neighbours, as in a short file, or drawn at random.

Each figure is for the sample alone, and then with twice as many training windows beside it.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import minrank
from minrank.pretrained.losses import Loss

CONTEXT, COUNTS, DRAWS = 256, (2, 4, 8, 16, 32, 100), 2000


def losses(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.tensor([model(own[None], labels=own[None]).loss.item() for own in windows])


def wrong(samples: np.ndarray, truth: float) -> str:
    """Return the fraction of limits that are too low. A row's first third is its sample."""
    count = samples.shape[1] // 3
    rows = [(row[:count], row[count:]) for row in torch.tensor(samples)]
    alone = [Loss.of(own, 0 * own).at_most for own, _ in rows]
    helped = [Loss.of(own, 0 * own, training).at_most for own, training in rows]
    return " / ".join(f"{np.mean(np.array(limits) < truth):.1%}" for limits in (alone, helped))


def simulate() -> None:
    rng = np.random.default_rng(0)

    def by_article(windows: int, length: int) -> np.ndarray:
        """A quarter of the variance is shared by the `length` windows of an article."""
        articles = rng.normal(size=(DRAWS, windows)).repeat(length, 1)[:, :windows]
        normal = 0.5 * articles + 0.75**0.5 * rng.normal(size=(DRAWS, windows))
        return np.exp(0.35 * normal - 0.35**2 / 2)

    # Each has a mean of 1.
    texts = {
        "mild skew": lambda n: by_article(n, 1),
        "articles of 4 windows": lambda n: by_article(n, 4),
        "lognormal, sigma 2": lambda n: rng.lognormal(-2, 2, (DRAWS, n)),
        "1% large losses": lambda n: rng.normal(100 * (rng.random((DRAWS, n)) < 0.01), 0.1),
    }
    print("windows", *COUNTS, sep=" | ")
    for name, draw in texts.items():
        print(name, *(wrong(draw(3 * count), 1) for count in COUNTS), sep=" | ")


def report(name: str, added: np.ndarray) -> None:
    total, truth = len(added), added.mean()
    print(f"{name}: adds {truth:.3f} nat on {total} windows. Wrong limits:")
    for count in COUNTS:
        neighbours = added[(np.arange(total)[:, None] + np.arange(3 * count)) % total]
        drawn = np.random.default_rng(0).choice(added, (DRAWS, 3 * count))
        print(f"{count:4} neighbours {wrong(neighbours, truth)}, drawn {wrong(drawn, truth)}")


def measure(checkpoint: str, fit: str, test: str, *ranks: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with tempfile.TemporaryDirectory() as out:
        audit = minrank.audit_model(checkpoint, fit, ranks=[], out=out, logger="csv")
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(checkpoint)(Path(test).read_text("utf-8"))["input_ids"]
        windows = torch.tensor(ids).unfold(0, CONTEXT, 4 * CONTEXT)
        original = losses(model, windows)
        for rank in map(int, ranks):
            minrank.apply_cut(model, audit, rank=rank, method="allotted")
            report(f"rank {rank}", (losses(model, windows) - original).double().numpy())


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*sys.argv[1:])
    else:
        simulate()
