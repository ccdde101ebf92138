"""Reads a user's source: a running function's text, the names that it uses, and its modules."""

import ast
import dis
import linecache
import os
import sys
import tokenize
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType
from typing import Any

from minrank.config.run_settings import FRAMEWORKS
from minrank.errors import MinrankError

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# These depend on the layout of the lines, or on what was compiled along with them.
_FILLERS = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}

DottedName = tuple[str, ...]
"""A name, and the attributes and text keys that follow it: `args.sizes["key"]` has three parts."""

_CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}

Namespace = dict[str, Any]
"""A module's globals."""


@dataclass(frozen=True)
class FunctionSource:
    nodes: list[ast.AST]
    """The function. Lambdas that share a line come together, and one typed at a prompt has none."""
    text: str
    """Its whole file or cell."""


# A file may be edited while its old code trains on. The code is held so that its id stays taken.
_seen: dict[int, tuple[CodeType, FunctionSource]] = {}
_running_texts: dict[str, str] = {}


def source_of(function: FunctionType) -> FunctionSource:
    code = function.__code__
    if id(code) not in _seen:
        _seen[id(code)] = code, _find(function)
        _running_texts[code.co_filename] = _seen[id(code)][1].text
    return _seen[id(code)][1]


def running_text(file: str) -> str:
    """Return a file as it was when its functions were last found in it."""
    return _running_texts.get(file) or _read(file)


def _find(function: FunctionType) -> FunctionSource:
    code = function.__code__
    text, wanted = _read(code.co_filename), instructions(code)
    lines = [
        twin.co_firstlineno
        for twin in _compiled(text)
        if twin.co_name == code.co_name and instructions(twin) == wanted
    ]
    # Other loaders, such as pytest's, rewrite what they compile.
    is_plain = type(function.__globals__.get("__loader__")) is SourceFileLoader
    if not lines and is_plain and code.co_filename == function.__globals__.get("__file__"):
        raise MinrankError(
            f"{code.co_filename} has been edited since Python read it, so {code.co_qualname} is "
            "still the old one. Start Python again, or reload that module."
        )
    if not lines and not Path(code.co_filename).is_file():
        text = text if code.co_filename.startswith("<ipython") else ""
    line = min(lines or [code.co_firstlineno], key=lambda line: abs(line - code.co_firstlineno))
    return FunctionSource(_functions(text).get((code.co_name, line), []), text)


def _read(file: str) -> str:
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    with suppress(OSError, SyntaxError, ValueError), tokenize.open(file) as opened:
        return opened.read()
    return "".join(linecache.getlines(file))  # A notebook keeps its cells here.


@cache
def parsed(text: str) -> ast.Module:
    """A file that is half edited has no statements."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ast.parse(text)
    return ast.Module([], [])


@cache
def _compiled(text: str) -> list[CodeType]:
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        return list(nested(compile(parsed(text), "", "exec", flags, dont_inherit=True)))
    return []


@cache
def _functions(text: str) -> dict[tuple[str, int], list[ast.AST]]:
    found: dict[tuple[str, int], list[ast.AST]] = {}
    for node in ast.walk(parsed(text)):
        if isinstance(node, _FUNCTIONS):
            line = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    return found


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def instructions(code: CodeType) -> list[tuple[str, object]]:
    """Return what compiled code does. Unlike `canonical`, it holds for one version of Python only."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in _FILLERS]
    found: list[tuple[str, object]] = []
    for step in steps:
        value = step.argval
        if step.opcode in dis.hasjrel:
            value = sum(other.offset < step.argval for other in steps)
        elif isinstance(value, CodeType):
            value = instructions(value)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        found.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), repr(value)))
    return found


def canonical(node: object) -> object:
    """Return a syntax tree as plain data, without docstrings, and alike in every version of Python.

    >>> canonical(ast.parse("def f(x):\\n 'Doc.'\\n return (x)")) == canonical(ast.parse("def f(x): return x"))
    True
    """
    if isinstance(node, list):
        return [canonical(item) for item in node if not _is_remark(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: canonical(value) for name, value in ast.iter_fields(node) if value is not None}
    return type(node).__name__, sorted(field for field in fields.items() if field[1] != [])


def _is_remark(node: object) -> bool:
    is_lone_constant = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_lone_constant or isinstance(node, ast.Pass)


def _reference(node: ast.AST) -> DottedName:
    """Return what an expression starts with, or nothing if that is not a name."""
    match node:
        case ast.Name(id=name):
            return (name,)
        case (
            ast.Attribute(value=owner, attr=part)
            | ast.Subscript(value=owner, slice=ast.Constant(value=str(part)))
        ) if start := _reference(owner):
            return (*start, part)
    return ()


def used(node: ast.AST) -> Iterator[DottedName]:
    if reference := _reference(node):
        yield reference
    else:
        for child in ast.iter_child_nodes(node):
            yield from used(child)


def changed(function: ast.AST) -> Iterator[DottedName]:
    """Yield what a function keeps state in. A first part of "" stands for any other expression."""
    sets_up = getattr(function, "name", "") in ("__init__", "__post_init__")
    for node in ast.walk(function):
        match node:
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                stored = _stored_names(function)
                yield from ((name,) for name in names if name in stored)
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()) if sets_up:
                pass
            case ast.Attribute(ctx=ast.Store() | ast.Del(), attr=name):
                yield _reference(node) or ("", name)
            case ast.Subscript(ctx=ast.Store() | ast.Del(), value=owner):
                yield _reference(node) or _container(owner)
            case ast.Call(func=ast.Attribute(value=owner, attr=name)) if name in _CHANGING_METHODS:
                yield _container(owner)


def _container(node: ast.AST) -> DottedName:
    while not _reference(node) and isinstance(node, ast.Subscript):
        node = node.value
    return _reference(node) or ("", getattr(node, "attr", ""))


def _stored_names(node: ast.AST) -> set[str]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


@cache
def bindings(text: str) -> dict[str, list[ast.stmt]]:
    """Return the statements that give each name a value, outside functions. A class's are `Class.name`."""
    found: dict[str, list[ast.stmt]] = {}

    def visit(node: ast.AST, prefix: str) -> None:
        names: set[str] = set()
        match node:
            case ast.Assign() | ast.AnnAssign() | ast.AugAssign():
                names = _stored_names(node)
            case ast.Import(names=aliases) | ast.ImportFrom(names=aliases):
                names = {alias.asname or alias.name.partition(".")[0] for alias in aliases}
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                names = {name}
            case ast.ClassDef(name=name, body=body):
                names = {name}
                for statement in body:
                    visit(statement, f"{prefix}{name}.")
            case _:
                for child in ast.iter_child_nodes(node):
                    visit(child, prefix)
        for name in names:
            assert isinstance(node, ast.stmt)
            found.setdefault(prefix + name, []).append(node)

    visit(parsed(text), "")
    return found


def is_own(module: str, named_packages: Collection[str]) -> bool:
    """An installed package counts as a user's only where a `_target_` names it."""
    package = module.partition(".")[0]
    if package == "__main__":
        return True
    if package in FRAMEWORKS:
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
