"""Make a release's fixtures of runs that were given classes: one of every public model and task.

Run it in a new folder beside this file, with that release installed. With --names, the same runs
are given by name.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import minrank

sys.path.append(str(Path(__file__).resolve().parent))
from make import inputs_for

CLASSES = {
    **{"softmax": "SoftmaxAttention", "linear_qk": "LinearAttention", "block": "Block"},
    **{"kernel": "KernelAttention", "sketch": "Sketch", "surrogate": "Surrogate", "kda": "Kda"},
    **{"lm": "LanguageModel", "hybrid": "Hybrid", "window": "SlidingWindow", "gla": "Gla"},
    **{"retnet": "RetNet", "mamba2": "Mamba2", "deltanet": "DeltaNet", "text": "Text"},
    **{"gated_deltanet": "GatedDeltaNet", "teacher": "Teacher", "file": "FileTask"},
    **{"fixed_operator": "FixedOperator", "min_ip": "MinIp", "mqar": "Mqar", "group": "Group"},
    **{"neighbour": "Neighbour", "retrieval": "Retrieval", "transcript": "Transcript"},
    **{"witness": "Witness", "parity": "Parity", "recall": "Recall"},
    "selective_copy": "SelectiveCopy",
}
FEW = {"task.train_size": 64, "task.held_out_size": 16}
NARROW = FEW | {"model.width": 4}
TEACHER = FEW | {"task.dim": 3, "task.true_rank": 2, "seq_len": 4}
CASES = [
    ("softmax", "teacher", TEACHER),
    ("linear_qk", "neighbour", FEW | {"task.dim": 3}),
    ("block", "file", {"task.path": "data.npz"}),
    ("kernel", "min_ip", {"bits": 3}),
    ("kernel", "witness", {"bits": 8}),
    ("softmax", "retrieval", {"task.num_keys": 4}),
    ("sketch", "mqar", NARROW),
    ("sketch", "transcript", {"bits": 6}),
    ("surrogate", "fixed_operator", FEW | {"task.dim": 4}),
    ("lm", "text", {"task.corpus": "markov_2", "seq_len": 8, "model.width": 4, "model.layers": 1}),
    ("hybrid", "recall", NARROW | {"model.mixers": ["minrank.models.mixers.additive.Gla", "kda"]}),
    ("window", "selective_copy", NARROW),
    ("retnet", "parity", NARROW),
    ("gla", "group", NARROW),
    *((name, "teacher", TEACHER) for name in ("mamba2", "deltanet", "gated_deltanet", "kda")),
]
QUIET = {"logger": "csv", "progress": False, "launcher": "basic"}


def given(name: str, by_name: bool) -> str | type:
    return name if by_name else getattr(minrank, CLASSES[name])


def sweep(model: str, task: str, settings: dict, by_name: bool) -> minrank.Sweep:
    return minrank.sweep(
        model=given(model, by_name),
        task=given(task, by_name),
        rank=[2],
        settings=settings | {"trainer.max_steps": 2},
        out="classes",
        **QUIET,
    )


def find(by_name: bool) -> minrank.Sweep:
    search = {"find.seeds": 1, "find.predicted_rank": 3, "task.tolerance": 0.3}
    return minrank.find(
        model=given("softmax", by_name),
        task=given("teacher", by_name),
        settings=TEACHER | search | {"trainer.max_steps": 50, "optimizer.lr": 0.05},
        out="search",
        **QUIET,
    )


def make(by_name: bool) -> None:
    x = np.random.default_rng(0).standard_normal((40, 4, 2)).astype("float32")
    np.savez("data.npz", X=x, Y=x.mean(1))
    run_ids, tensors = {}, {}
    for model, task, settings in CASES:
        if CLASSES[model] in minrank.__all__:
            runs = sweep(model, task, settings, by_name).runs
            (run,) = [run for run in runs if run.run_id not in run_ids.values()]
            assert run.status == "ok", run.cause
            name, trained = f"{model}-{task}", minrank.load_model(run)
            run_ids[name] = run.run_id
            tensors[f"{name}.x"] = inputs_for(trained.model.signature)
            tensors[f"{name}.y"] = trained(tensors[f"{name}.x"]).detach().contiguous()
    find(by_name)
    save_file(tensors, "outputs.safetensors")
    Path("run_ids.json").write_text(json.dumps(run_ids, indent=1) + "\n")
    for derived in ("report.html", "sweep.log", ".lock", "summary.json", "results.csv"):
        for file in Path().rglob(derived):
            file.unlink()


if __name__ == "__main__":
    torch.manual_seed(0)
    make("--names" in sys.argv)
