"""Which modules are a user's own, and the files that hold them."""

import ast
import os
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from typing import Any

from minrank.config.code.source import parsed, running_text
from minrank.config.code.targets import is_framework

Namespace = dict[str, Any]
"""A module's globals."""


def is_own(module: str, named_packages: Collection[str]) -> bool:
    """An installed package counts as a user's only where a `_target_` names it."""
    package = module.partition(".")[0]
    if package == "__main__":
        return True
    if is_framework(package):
        return False
    place = _place(package)
    if place is None:
        # A module that a program made itself has no spec, and one that is built in has.
        spec = getattr(sys.modules.get(package), "__spec__", None)
        return spec is None and package not in sys.stdlib_module_names
    if package in named_packages and package not in sys.stdlib_module_names:
        return True
    return not _is_installed(place)


def _place(package: str) -> str | None:
    if module := sys.modules.get(package):
        folders = vars(module).get("__path__") or [None]
        return vars(module).get("__file__") or next(iter(folders))
    with suppress(ImportError, ValueError):
        if spec := find_spec(package):
            folders = spec.submodule_search_locations or [None]
            return spec.origin if spec.has_location else next(iter(folders))
    return None


@cache
def _is_installed(place: str) -> bool:
    path = Path(place)
    is_standard = path.is_relative_to(PurePath(os.__file__).parent)
    return is_standard or bool({"site-packages", "dist-packages"} & {*path.parts})


def imported_by(statement: ast.AST, namespace: Namespace) -> Iterator[str]:
    """Yield the full names of the modules that a statement may import."""
    if isinstance(statement, ast.Import):
        yield from (alias.name for alias in statement.names)
    elif isinstance(statement, ast.ImportFrom):
        relative = "." * statement.level + (statement.module or "")
        with suppress(ImportError):
            module = resolve_name(relative, namespace.get("__package__"))
            yield from (module, *(f"{module}.{alias.name}" for alias in statement.names))


def cells_of(namespace: Namespace) -> list[str]:
    """Return what has been run in a notebook, the latest last."""
    return [cell for cell in namespace.get("_ih", []) if isinstance(cell, str)]


def files_of(
    namespaces: Iterable[Namespace], cells: Iterable[str], named_packages: Collection[str]
) -> dict[str, str]:
    """Return the text of these modules and of the user's that they import, by their relative paths."""
    files: dict[str, str] = {}
    waiting = list(namespaces)
    while waiting:
        namespace = waiting.pop()
        if str(file := namespace.get("__file__")).endswith(".py"):
            name, text = _relative_path(namespace), running_text(str(file))
        elif namespace.get("__name__") == "__main__":
            name, text = "notebook.py", _in_order(cells, cells_of(namespace))
        else:
            continue
        if name in files or (not text and not file):
            continue
        files[name] = text
        modules = [m for node in ast.walk(parsed(text)) for m in imported_by(node, namespace)]
        for module in [namespace.get("__package__") or "", *modules]:
            parts = module.split(".")
            for parent in (".".join(parts[: count + 1]) for count in range(len(parts))):
                if parent in sys.modules and is_own(parent, named_packages):
                    waiting.append(vars(sys.modules[parent]))
    return files


def _relative_path(namespace: Namespace) -> str:
    package = namespace.get("__package__") or ""
    return PurePath(*package.split("."), PurePath(namespace["__file__"]).name).as_posix()


def _in_order(cells: Iterable[str], history: list[str]) -> str:
    places = {cell.strip(): place for place, cell in enumerate(history)}
    own = sorted(
        filter(None, {cell.strip() for cell in cells}), key=lambda c: (places.get(c, -1), c)
    )
    return "\n\n".join(f"# %%\n{cell}\n" for cell in own)
