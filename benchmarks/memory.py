"""Peak memory against the estimate that admits a run: `python benchmarks/memory.py [WORD ...]`.

Each mix is planned and trained in a fork of this process. Its peak is counted from the resident
size after a tiny first run, so it leaves out the imports. Words choose among the mixes. Linux only.
"""

import contextlib
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from minrank.config.compose import compose_points
from minrank.launch.plan import PlannedRun, plan
from minrank.sweeps.execution import Request

LOWEST, HIGHEST = 1 / 3, 1.5
SHORT = ["logger=csv", "trainer.max_steps=2", "trainer.accelerator=cpu"]
MIXES = [
    "model=softmax task=teacher",
    "model=softmax task=teacher seq_len=80",
    "model=linear_qk task=teacher task.dim=160 task.train_size=10000",
    "model=softmax task=fixed_operator task.dim=160",
    "model=softmax task=retrieval task.num_keys=256",
    "model=softmax task=neighbour task.train_size=100000 model.heads=4",
    "model=kernel task=min_ip bits=8 seq_len=40 rank=256",
    "model=block task=mqar seq_len=160 task.vocab_size=320 task.pairs=16",
    "model=deltanet task=parity seq_len=160 task.test_seq_len=320",
    "model=gla task=recall seq_len=128 rank=32",
    "model=mamba2 task=selective_copy task.train_size=80000",
    "model=kda task=group seq_len=128 rank=16 task.test_seq_len=128",
    "model=window task=mqar seq_len=256 task.vocab_size=320",
    "model=hybrid task=mqar seq_len=128 task.vocab_size=320 rank=32",
    "model=lm task=text task.path=text.txt",
    "model=lm task=text task.path=text.txt seq_len=640",
    "model=lm task=text task.path=text.txt model.width=640 rank=64 trainer.batch_size=8",
    "model=retnet task=text task.path=text.txt seq_len=256 rank=16",
    "model=retnet task=text task.path=text.txt seq_len=640 rank=16",
    "model=softmax task=file task.path=tokens.npz",
    "model=softmax task=file task.path=vectors.npz",
    "model=kernel task=file task.path=bytes.npz rank=16",
    "model=block task=file task.path=classes.safetensors",
    "model=gated_deltanet task=file task.path=long.pt task.causal=true",
    "model=softmax task=file task.path=table.csv",
    "model=softmax task=teacher seq_len=80 hydra/launcher=basic trainer.precision=64-true",
]


def write_file(name: str) -> None:
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, dtype=np.float32)

    if name == "text.txt":
        Path(name).write_bytes(rng.integers(97, 123, 1_000_000, dtype=np.uint8).tobytes())
    elif name == "tokens.npz":
        ids = rng.integers(8192, size=(2500, 64))
        np.savez(name, X=ids, Y=ids)
    elif name == "vectors.npz":
        np.savez(name, X=normal(10_000, 16, 64).astype(float), Y=normal(10_000, 16, 16))
    elif name == "bytes.npz":
        x = rng.integers(256, size=(10_000, 32, 64), dtype=np.uint8)
        np.savez_compressed(name, X=x, Y=normal(10_000, 32, 1))
    elif name == "classes.safetensors":
        arrays = {"X": normal(10_000, 32, 32), "Y": rng.integers(10, size=10_000)}
        safetensors.numpy.save_file(arrays, name)
    elif name == "long.pt":
        torch.save({key: torch.from_numpy(normal(400, 512, 16)) for key in "XY"}, name)
    elif name == "table.csv":
        places = np.indices((10_000, 8)).reshape(2, -1).T
        header = "sequence,position," + ",".join(f"x{i}" for i in range(12)) + ",y"
        rows = np.hstack([places, normal(len(places), 13)])
        np.savetxt(name, rows, "%.5g", ",", header=header, comments="")


def train(request: Request) -> PlannedRun:
    (run,) = plan(request.points, sys.maxsize)
    folder = request.folder()
    folder.run(run.spec.run_id).make_pending(run.spec)
    request.launcher.launch([run], folder, lambda event: None)
    result = folder.run(run.spec.run_id).read_result()
    assert result.status != "failed", result.cause
    return run


def request_of(mix: str) -> Request:
    return Request.of(compose_points([*SHORT, *mix.split()], False, []))


def resident(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(tiny: Request, request: Request) -> tuple[int, int]:
    train(tiny)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    run = train(request)
    return resident("VmHWM") - before, run.estimate


def in_a_fork(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    chosen = [mix for mix in MIXES if not sys.argv[1:] or any(word in mix for word in sys.argv[1:])]
    ratios = []
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        train(tiny := request_of("task.train_size=8 task.held_out_size=8"))
        print("peak MB  estimate MB  ratio")
        for mix in chosen:
            for name in re.findall(r"task\.path=(\S+)", mix):
                in_a_fork(write_file, name)
            peak, estimate = in_a_fork(measure, tiny, request_of(mix))
            ratios.append(peak / estimate)
            flag = " " if LOWEST <= ratios[-1] <= HIGHEST else "!"
            print(
                f"{peak / 1e6:7.0f} {estimate / 1e6:12.0f} {ratios[-1]:6.2f}{flag} {mix}",
                flush=True,
            )
    print(
        f"{len(ratios)} mixes: peak memory is {min(ratios):.2f} to {max(ratios):.2f} of the estimate"
    )
    sys.exit(int(not LOWEST <= min(ratios) <= max(ratios) <= HIGHEST))
