"""What made a result: the command line, so that it can be run again, and the software."""

import platform
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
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

    def __str__(self) -> str:
        return shlex.join(["minrank", *self.arguments])

    def resuming(self, out: Path) -> str:
        """Return a line for a shell that goes on with the work in `out`.

        >>> Invocation(["find", "out=old", "seed=range(2)"], "/a b").resuming(Path("/a b/new"))
        "cd '/a b' && minrank find 'seed=range(2)' out=new"
        """
        if out.is_relative_to(self.folder):
            out = out.relative_to(self.folder)
        others = [word for word in self.arguments if not word.lstrip("+").startswith("out=")]
        return (
            f"cd {shlex.quote(self.folder)} && {Invocation([*others, f'out={out}'], self.folder)}"
        )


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
