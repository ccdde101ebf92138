"""Make a format's fixtures: one small result of every kind.

Run it in an empty /example, since results name their folder, and move them to tests/stored/FORMAT.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from minrank.cli.main import main

sys.path.append(str(Path(__file__).resolve().parents[1] / "support"))
import tiny_models as tiny
from helpers import attention_data

SHORT = "logger=csv trainer.max_steps=200 trainer.eval_every=100"
PRETRAINED = "checkpoint=./tiny-gpt2 text=text.txt logger=csv"
COMMANDS = {
    "sweep": f"train -m task=file task.path=data.npz rank=1,2 against=parameters {SHORT}",
    "search": f"find task.dim=3 task.true_rank=2 seq_len=4 find.seeds=1 task.tolerance=0.01 {SHORT}",
    "prediction": "predict task=file task.path=data.npz",
    "certificate": "certify task=min_ip bits=12",
    "audit": f"audit {PRETRAINED} context=32 tokens=512 ranks=[4]",
    "shrink": f"shrink {PRETRAINED} context=16 tokens=256 cache=0.5 curve=[0.25,0.5]",
    "reproduction": "reproduce claim=polynomial_head",
}


def make() -> None:
    x, y = attention_data(2, size=200, length=4, dim=3, outputs=2)
    np.savez("data.npz", X=x.astype("float32"), Y=y.astype("float32"))
    tiny.save(tiny.trained("gpt2"), "tiny-gpt2")
    Path("text.txt").write_text(tiny.prose(), encoding="utf-8")
    for kind, command in COMMANDS.items():
        assert main([*command.split(), f"out={kind}"]) == 0
    # These are never read back, and a report holds a megabyte of scripts.
    for pattern in ("report.html", "*.log", ".lock", "*.pdf", "text.txt", "multirun.yaml"):
        for file in Path().rglob(pattern):
            file.unlink()
    for folder in ("tiny-gpt2", "reproduction/sweeps", "search/.hydra"):
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    make()
