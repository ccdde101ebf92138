"""Starts worker processes that can use torch, whatever this process has done with CUDA.

A fork is cheapest, and keeps the user's classes and the data that are already built. But once anything
has woken CUDA's driver, even `torch.cuda.is_available()`, torch fails in a fork, on the CPU too.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, Protocol

import torch

from minrank.config.run_settings import RunSettings
from minrank.constructors import is_unimportable

_TRIAL_SECONDS = 60.0


class Forker(Protocol):
    def __call__(self, work: Callable[..., None], *arguments: Any) -> BaseProcess: ...


def forker_for(specs: Sequence[RunSettings], device: torch.device) -> Forker | None:
    """Return how to start these runs' workers, or None if only this process can train them."""
    if not torch.cuda.is_initialized() and _a_fork_can_train(device):
        return _fork_this_process
    return None if any(map(names_a_scripts_class, specs)) else _fork_a_fresh_process


def names_a_scripts_class(spec: RunSettings) -> bool:
    """Whether a run needs a class that another process could not import."""
    modules = (text.replace(":", ".").rpartition(".")[0] for text in _texts(spec.flat))
    return any(map(is_unimportable, _texts(spec.flat))) or any(
        name == "__main__"
        or (name in sys.modules and not getattr(sys.modules[name], "__spec__", None))
        for name in modules
    )


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _a_fork_can_train(device: torch.device) -> bool:
    """torch cannot tell whether the driver is awake, since any library may have woken it. Trying can."""
    trial = _fork_this_process(_take_a_step, device)
    try:
        trial.join(_TRIAL_SECONDS)
    finally:
        trial.kill()
        trial.join()
    return trial.exitcode == 0


def _take_a_step(device: torch.device) -> None:
    code = 1
    try:
        torch.set_num_threads(1)
        if torch.cuda.is_available():
            torch.cuda.init()
        with torch.enable_grad():
            weight = torch.ones(1, device=device, requires_grad=True)
            weight.sum().backward()
        torch.optim.Adam([weight]).step()
        code = 0
    finally:
        os._exit(code)


def _fork_this_process(work: Callable[..., None], *arguments: Any) -> BaseProcess:
    process = multiprocessing.get_context("fork").Process(target=work, args=arguments)
    process.start()
    return process


def _fork_a_fresh_process(work: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The server imports torch and Lightning once, and then lasts as long as this process."""
    context = multiprocessing.get_context("forkserver")
    # Each worker's first optimizer would import the second, which takes seconds.
    context.set_forkserver_preload([work.__module__, "torch._dynamo"])
    process = context.Process(target=_with_environment, args=(dict(os.environ), work, *arguments))
    # multiprocessing would run the user's script again in each worker, and the sweep with it.
    script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = script
    return process


def _with_environment(
    variables: dict[str, str], work: Callable[..., None], *arguments: Any
) -> None:
    """The server keeps the environment that it started with."""
    os.environ.clear()
    os.environ.update(variables)
    work(*arguments)
