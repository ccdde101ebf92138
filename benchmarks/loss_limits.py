"""How often the upper limit on a cut's added loss lies under the truth, on real text.

    python benchmarks/loss_limits.py CHECKPOINT FIT.txt TEST.txt RANK...

It measures each cut on every fourth window of TEST.txt, as an audit deals them, and takes their mean
as the truth. A sample is some of those windows: neighbours, as in a short file, or drawn at random.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minrank
from minrank.pretrained.losses import Loss

CONTEXT, COUNTS, DRAWS = 256, (2, 4, 8, 16, 32, 64), 2000


def losses(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return torch.tensor([model(own[None], labels=own[None]).loss.item() for own in windows])


def wrong(added: torch.Tensor, samples: np.ndarray) -> str:
    """Return the share of samples whose limit is too low: ours, and two plain standard errors."""
    own = added[samples]
    ours = torch.tensor([Loss.of(row, 0 * row).at_most for row in own])
    plain = own.mean(1) + 2 * own.std(1) / own.shape[1] ** 0.5
    return " / ".join(f"{(limit < added.mean()).double().mean():.1%}" for limit in (ours, plain))


def report(name: str, added: torch.Tensor) -> None:
    total = len(added)
    print(f"{name}: adds {added.mean():.3f} nat on {total} windows. Wrong limits, ours / plain:")
    for count in COUNTS:
        neighbours = (np.arange(total)[:, None] + np.arange(count)) % total
        drawn = np.random.default_rng(0).integers(total, size=(DRAWS, count))
        print(f"{count:4} neighbours {wrong(added, neighbours)}, drawn {wrong(added, drawn)}")


if __name__ == "__main__":
    checkpoint, fit, test, *ranks = sys.argv[1:]
    with tempfile.TemporaryDirectory() as out:
        audit = minrank.audit_model(checkpoint, fit, ranks=[], out=out, logger="csv")
        model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(checkpoint)(Path(test).read_text("utf-8"))["input_ids"]
        windows = torch.tensor(ids).unfold(0, CONTEXT, 4 * CONTEXT)
        uncut = losses(model, windows)
        for rank in map(int, ranks):
            minrank.apply_cut(model, audit, rank=rank, method="allotted")
            report(f"rank {rank}", (losses(model, windows) - uncut).double())
