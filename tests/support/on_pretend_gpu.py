"""Trains every model and task, audits and shrinks, on the pretend GPU. It fails if devices mix."""

from pathlib import Path

import numpy as np
import pretend_gpu
import tiny_models as tiny
import torch
from helpers import ROOT, sweep
from torch.utils.data import TensorDataset

import minrank


class Careless(minrank.SoftmaxAttention):
    def forward(self, x):
        return super().forward(x + torch.zeros(x.shape[-1]))


def module(rank):
    return torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(12, rank), torch.nn.Linear(rank, 2)
    )


def failures(name, settings=(), **arguments):
    out = f"out/{name}"
    runs = sweep(
        out, 2, {"trainer.batch_size": 4} | dict(settings), **{"rank": [4]} | arguments
    ).runs
    assert runs
    assert all(run.device == str(pretend_gpu.GPU) for run in runs if run.status == "ok")
    found = [
        f"{name}: {run.cause}\n{(run.folder / 'error.txt').read_text()[-1200:]}"
        for run in runs
        if run.status == "failed"
    ]
    # A stack that fails lets its runs train alone.
    return found + [
        line for line in Path(out, "sweep.log").read_text().splitlines() if "raised" in line
    ]


def cases():
    rng = np.random.default_rng(0)
    x, mask = rng.standard_normal((80, 4, 3)), np.arange(4) < rng.integers(2, 5, (80, 1))
    np.savez("padded.npz", X=x, Y=x[:, 0, 0] > 0, mask=mask)
    np.savez("numbers.npz", X=x, Y=x[..., :2] * [1, 100])
    Path("text.txt").write_text(tiny.prose(2000), encoding="utf-8")
    text = {"task.path": "text.txt", "seq_len": 8}
    own_tasks = {"kernel": "min_ip", "sketch": "min_ip", "linear_qk": "fixed_operator"}
    own_tasks |= {"surrogate": "teacher", "lm": "text", "transformers": "text"}
    for model in sorted(file.stem for file in (ROOT / "conf/model").glob("*.yaml")):
        task = own_tasks.get(model, "file")
        settings = {"file": {"task.path": "padded.npz"}, "text": text}.get(task, {})
        yield model, {"model": model, "task": task, "settings": settings}
    for task in sorted(
        {file.stem for file in (ROOT / "conf/task").glob("*.yaml")} - {"file", "text", "loaders"}
    ):
        yield task, {"task": task, "model": "kernel"}
    numbers = {"task.path": "numbers.npz", "trainer.accumulate_grad_batches": 2}
    yield "stack", {"task": "file", "seed": [0, 1], "settings": numbers}
    yield "alone", {"task": "file", "settings": numbers | {"hydra/launcher": "basic"}}
    data = TensorDataset(torch.tensor(x).float(), torch.tensor(x[:, 0, 0] > 0).long())
    yield "module", {"model": module, "data": data, "metric": "f1"}


if __name__ == "__main__":
    with pretend_gpu.training_on_it():
        assert "same device" in failures("careless", model=Careless)[-1]
        found = [failure for name, case in cases() for failure in failures(name, **case)]
        assert not found, "\n".join(found)
        checkpoint, device = tiny.save(tiny.build("llama"), "model"), str(pretend_gpu.GPU)
        tiny.audit(checkpoint, out="audit", tokens=128, device=device)
        tiny.shrink(checkpoint, out="shrink", cache=0.5, tokens=128, device=device)
