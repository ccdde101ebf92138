"""Trains every model and task, audits and shrinks, on the pretend GPU. It fails if devices mix."""

from pathlib import Path

import numpy as np
import pretend_gpu
import tiny_models as tiny
import torch
from helpers import ROOT, run_settings, sweep
from torch.utils.data import TensorDataset

import minrank
from minrank.store.out import OutFolder
from minrank.training.runner import train_runs
from minrank.training.stack import why_not_stacked

TEXT = ["task=text", "task.path=text.txt", "seq_len=8"]
OWN_TASKS = {
    "sketch": ["task=min_ip"],
    "linear_qk": ["task=fixed_operator"],
    "surrogate": ["task=teacher"],
    "lm": TEXT,
    "transformers": TEXT,
}
X = np.random.default_rng(0).standard_normal((80, 4, 3)).astype(np.float32)


class Careless(minrank.SoftmaxAttention):
    def forward(self, x):
        return super().forward(x + torch.zeros(x.shape[-1]))


def module(rank):
    layers = torch.nn.Flatten(), torch.nn.Linear(12, rank), torch.nn.Linear(rank, 2)
    return torch.nn.Sequential(*layers)


def train(*arguments, seeds=1, stacked=True):
    short = ["rank=4", "trainer.max_steps=1", "trainer.batch_size=4"]
    specs = [run_settings(*arguments, *short, f"seed={seed}") for seed in range(seeds)]
    out, events = OutFolder(Path("runs")), []
    stacked = stacked and not why_not_stacked(specs[0])
    train_runs(specs, out, pretend_gpu.GPU, events.append, stacked=stacked)
    assert not [note for note in events if "stacking it raised" in str(note)], (arguments, events)
    for run in (out.run(spec.run_id) for spec in specs):
        assert run.read_result_alone().status == "ok", (arguments, run.read_traceback())


def names(group):
    return {file.stem for file in (ROOT / "conf" / group).glob("*.yaml")}


def main():
    np.savez(
        "padded.npz", X=X, Y=X[:, 0, 0] > 0, mask=np.arange(4) < 2 + np.arange(80)[:, None] % 3
    )
    np.savez("numbers.npz", X=X, Y=X[..., :2] * [1, 100])
    Path("text.txt").write_text(tiny.prose(2000), encoding="utf-8")
    assert "same device" in sweep("careless", 1, model=Careless, rank=[4]).runs[0].cause
    for model in names("model"):
        train(f"model={model}", *OWN_TASKS.get(model, ["task=file", "task.path=padded.npz"]))
    for task in names("task") - {"file", "text", "loaders"}:
        train(f"task={task}", "model=kernel")
    numbers = ["task=file", "task.path=numbers.npz", "trainer.accumulate_grad_batches=2"]
    train(*numbers, seeds=2)
    train(*numbers, "model=gla", stacked=False)
    data = TensorDataset(torch.tensor(X), torch.tensor(X[:, 0, 0] > 0).long())
    (run,) = sweep("module", 1, model=module, data=data, metric="f1", rank=[4]).runs
    assert (run.cause, run.device) == (None, str(pretend_gpu.GPU))
    checkpoint, device = tiny.save(tiny.build("llama"), "model"), str(pretend_gpu.GPU)
    tiny.audit(checkpoint, out="audit", tokens=128, device=device)
    tiny.shrink(checkpoint, out="shrink", cache=0.5, tokens=128, device=device)


if __name__ == "__main__":
    with pretend_gpu.training_on_it():
        main()
