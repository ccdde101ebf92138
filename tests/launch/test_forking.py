"""Sweeps train in parallel after CUDA was touched. The driver is imitated, so no GPU is needed."""

import subprocess
import sys
from pathlib import Path

from helpers import rows

# As the real driver, once woken it fails in every fork. The script has no `__main__` guard.
SCRIPT = """
import os, torch, minrank
from minrank.models.attention import SoftmaxAttention

def broken(*arguments, **options):
    raise RuntimeError("CUDA error: initialization error")

def poison():
    torch.cuda.is_available = lambda: True
    torch.cuda.init = torch.optim.Adam.step = torch.optim.AdamW.step = broken

class Own(SoftmaxAttention):
    pass

os.register_at_fork(after_in_child=poison)
print("the script ran", flush=True)
settings = {"trainer.max_steps": 5, "trainer.accelerator": "cpu", "hydra.launcher.workers": 2}
for out, model in (("built_in", "softmax"), ("own", Own)):
    minrank.sweep(model=model, rank=[1, 2], out=out, logger="csv", settings=settings)
"""


def test_a_sweep_runs_after_cuda_was_touched():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("the script ran") == 1
    assert [row["status"] for out in ("built_in", "own") for row in rows(out)] == ["ok"] * 4
    alone = ["this process alone" in Path(o, "sweep.log").read_text() for o in ("built_in", "own")]
    assert alone == [False, True]
