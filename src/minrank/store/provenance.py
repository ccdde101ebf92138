"""What made a result: the command line, so that it can be run again, and the software."""

import platform
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

_PACKAGES = ("minrank", "torch", "lightning", "numpy", "hydra-core", "wandb")


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    """What followed `minrank`."""
    folder: str
    """The working folder, from which its relative paths start."""
    runs: list[str] = field(default_factory=list, compare=False)
    """The ids of the runs that it asked for."""

    def __str__(self) -> str:
        return shlex.join(["minrank", *self.arguments])


_typed: ContextVar[Invocation | None] = ContextVar("invocation", default=None)


@contextmanager
def invoked(arguments: Sequence[str] | None) -> Iterator[None]:
    token = _typed.set(Invocation(list(arguments), str(Path.cwd())) if arguments else None)
    try:
        yield
    finally:
        _typed.reset(token)


def current_invocation() -> Invocation | None:
    """Return None in a call from Python."""
    return _typed.get()


@cache
def provenance() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"versions": versions, "commit": _commit()}


def _commit() -> str | None:
    package = Path(__file__).resolve().parents[1]
    with suppress(OSError):
        return (package / "COMMIT").read_text().strip()
    checkout = package.parents[1]
    if package.parent.name == "src" and (checkout / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError, subprocess.SubprocessError):
            return subprocess.check_output(
                command, cwd=checkout, text=True, stderr=subprocess.DEVNULL, timeout=10
            ).strip()
    return None
