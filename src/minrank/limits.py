"""The ranges that settings may take, and the memory and threads that runs may use."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

import psutil
from pydantic import BeforeValidator, Field

from minrank.errors import MinrankError

Count = Annotated[int, Field(ge=1, le=10**12)]
Whole = Annotated[int, Field(ge=0, le=10**12)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(gt=0, lt=1)]
Probability = Annotated[float, Field(ge=0, lt=1)]


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [] if value in (None, "") else [value]


Item = TypeVar("Item")
ListOf = Annotated[Sequence[Item], BeforeValidator(_listed)]
"""A key that takes a list, one value, or none."""


def available_memory() -> int:
    """Return the free bytes of this machine, within the limits of its container, job and process."""
    limits = [psutil.virtual_memory().available, *_left_under_ulimits()]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, name = line.split(":", 2)
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                for file in ("memory.max", "memory.limit_in_bytes"):
                    with suppress(OSError, ValueError):
                        limits.append(
                            int(Path("/sys/fs/cgroup", controller, folder, file).read_text())
                        )
    return max(0, min(limits))


def _left_under_ulimits() -> Iterator[int]:
    """Yield what `ulimit -d` and `ulimit -v` still allow this process. Only Linux enforces them."""
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for kind, taken in ((psutil.RLIMIT_DATA, used.data), (psutil.RLIMIT_AS, used.vms)):
            limit, _ = process.rlimit(kind)
            if limit != psutil.RLIM_INFINITY:
                yield limit - taken


def require_memory(needed: int, available: float, what: str, fix: str) -> None:
    if needed > available:
        raise MinrankError(
            f"{what} needs about {needed / 1e9:,.1f} GB of memory, and the limit is the "
            f"{available / 1e9:,.1f} GB available. {fix}"
        )


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Keep the garbage collector off the lasting objects that torch, Lightning and W&B make.

    Scanning them even once takes about 0.4 s, which shows in a small sweep.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Small tensors gain nothing from threads, and slow down tenfold when those share a core."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(min(before, count))
    try:
        yield
    finally:
        torch.set_num_threads(before)
