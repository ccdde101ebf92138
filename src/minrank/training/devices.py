"""The devices that `trainer.accelerator` and `trainer.devices` mean on this machine."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

from minrank.config.run_settings import TrainerSettings
from minrank.config.schema import show
from minrank.errors import MinrankError, counted

Slot = tuple[torch.device, ...]
"""The devices of one run, or the one device of a stack."""

_TRY_A_GPU = (
    "import sys, torch; torch.cuda.set_device(int(sys.argv[1])); "
    "(torch.ones(2, device='cuda') * 2).sum().item(); print(torch.cuda.mem_get_info()[0])"
)
_PATIENCE_SECONDS = 300
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Gpu:
    index: int
    free_bytes: int = 0
    fault: str | None = None


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(count, int(os.environ.get("SLURM_CPUS_PER_TASK") or count))


def slots(
    trainer: TrainerSettings, needed: int = 0, note: Callable[[str], None] = lambda text: None
) -> list[Slot]:
    """Return where such runs can train at the same time, without starting CUDA here.

    `note` is told of each GPU that is passed over: it fails, or lacks the `needed` bytes.
    """
    asked, count = f"trainer.devices={show(trainer.devices)}", trainer.device_count
    if gpus := _usable_gpus(trainer, needed, note):
        count = count or len(gpus)
        if count > len(gpus):
            raise MinrankError(
                f"{asked}, but this machine has {counted(len(gpus), 'GPU')} that can take the run. "
                "Lower it."
            )
        found = [torch.device("cuda", gpu.index) for gpu in gpus]
        return [tuple(found[i : i + count]) for i in range(0, len(found) - count + 1, count)]
    if isinstance(trainer.devices, list):
        raise MinrankError(
            f"{asked} names CUDA GPUs, and the run would use none. Give a number of devices."
        )
    count = count or 1
    if trainer.accelerator in ("cpu", "auto"):
        if count > cores():
            raise MinrankError(
                f"{asked}, but the run would train on the CPU, which has "
                f"{counted(cores(), 'core')} here. Lower it."
            )
        return [(_CPU,) * count] * (cores() // count)
    if trainer.accelerator == "cuda" or not torch.backends.mps.is_available():
        raise MinrankError(
            f"trainer.accelerator={trainer.accelerator}, but torch finds no such device here. "
            "Use trainer.accelerator=auto."
        )
    if count > 1:
        raise MinrankError(f"{asked}, but MPS is one device. Remove it.")
    if trainer.precision == "64-true":
        raise MinrankError("MPS has no float64. Use trainer.precision=32-true, or the CPU.")
    return [(torch.device("mps"),)]


def _usable_gpus(trainer: TrainerSettings, needed: int, note: Callable[[str], None]) -> list[Gpu]:
    """Return none if the runs go elsewhere."""
    count = 0 if trainer.accelerator in ("cpu", "mps") else torch.cuda.device_count()
    if not count:
        return []
    indices = trainer.devices if isinstance(trainer.devices, list) else range(count)
    if max(indices) >= count or len(set(indices)) < len(indices):
        raise MinrankError(
            f"trainer.devices={show(trainer.devices)}, but this machine's GPUs are 0 to "
            f"{count - 1}. Name each at most once."
        )
    with ThreadPoolExecutor(len(indices)) as pool:
        tried = list(pool.map(try_gpu, indices))
    if all(gpu.fault for gpu in tried):
        unusable = f"torch {torch.__version__} cannot use this machine's GPU ({tried[0].fault})."
        fix = "Update the driver, install a torch that suits it, or free the GPU."
        if trainer.accelerator != "auto" or trainer.device_count not in (1, None):
            raise MinrankError(f"{unusable} {fix} Or use trainer.accelerator=cpu.")
        note(f"Training on the CPU, because {unusable} {fix}")
        return []
    usable = [gpu for gpu in tried if not gpu.fault and gpu.free_bytes >= needed]
    if not usable:
        raise MinrankError(
            f"A run needs about {needed / 1e9:,.1f} GB on its GPU, and none has more than "
            f"{max(gpu.free_bytes for gpu in tried) / 1e9:,.1f} GB free. Lower trainer.batch_size, "
            "or divide each batch over more GPUs with trainer.devices."
        )
    for gpu in tried:
        if gpu not in usable:
            cause = gpu.fault or f"it has only {gpu.free_bytes / 1e9:,.1f} GB free"
            note(f"GPU {gpu.index} is left out ({cause}).")
    return usable


@cache
def try_gpu(index: int) -> Gpu:
    """A GPU is counted even if it is full, or its driver or kind does not suit torch. Using it tells.

    That takes another process, since workers cannot be forked from one that has started CUDA.
    """
    try:
        tried = subprocess.run(
            [sys.executable, "-P", "-c", _TRY_A_GPU, str(index)],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return Gpu(index, fault=f"it did not answer in {_PATIENCE_SECONDS} s")
    if not tried.returncode:
        return Gpu(index, free_bytes=int(tried.stdout.split()[-1]))
    causes = [line for line in tried.stderr.splitlines() if "Error: " in line and line[0] != " "]
    fault = causes[-1].partition("Error: ")[2][:200] if causes else "trying it crashed"
    return Gpu(index, fault=fault)


@contextmanager
def using_only(device: torch.device) -> Iterator[None]:
    """An optimizer asks the current GPU about its stream, wherever its weights are.

    That opens a context there, which takes memory or fails. CUDA_VISIBLE_DEVICES would prevent it,
    but CUDA reads that once, and so a notebook would never get its GPU back.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            yield
        return
    is_available, torch.cuda.is_available = torch.cuda.is_available, lambda: False
    try:
        yield
    finally:
        torch.cuda.is_available = is_available
