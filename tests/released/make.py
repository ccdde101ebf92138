"""Make a release's fixtures: a run of every built-in model, with its outputs on some inputs.

Run it in a new folder beside this file, with that release installed.
"""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

import minrank
from minrank.cli.main import main

SHORT = ["trainer.max_steps=20", "trainer.eval_every=10", "logger=csv", "out=models"]


def inputs_for(signature: minrank.Signature) -> torch.Tensor:
    shape = 2, signature.seq_len
    if signature.inputs == "tokens":
        return torch.randint(signature.input_size, shape)
    if signature.inputs == "bits":
        return torch.randint(2, (*shape, signature.input_size)).float()
    return torch.randn(*shape, signature.input_size)


def make() -> None:
    rng = np.random.default_rng(0)
    mask = np.arange(5) < rng.integers(2, 6, (40, 1))
    x = rng.standard_normal((40, 5, 3)) * mask[..., None]
    np.savez("padded.npz", X=x, Y=x[:, 0, 0] > 0, mask=mask)
    commands = json.loads(Path(__file__).with_name("commands.json").read_text())
    run_ids, tensors = {}, {}
    for name, command in commands.items():
        assert main(["train", *command.split(), *SHORT]) == 0
        (run,) = [r for r in minrank.load_sweep("models").runs if r.run_id not in run_ids.values()]
        run_ids[name], model = run.run_id, minrank.load_model(run)
        tensors[f"{name}.x"] = inputs_for(model.model.signature)
        tensors[f"{name}.y"] = model(tensors[f"{name}.x"]).detach().contiguous()
    save_file(tensors, "outputs.safetensors")
    Path("run_ids.json").write_text(json.dumps(run_ids, indent=1) + "\n")
    for derived in ("report.html", "sweep.log", ".lock"):
        Path("models", derived).unlink(missing_ok=True)


if __name__ == "__main__":
    make()
