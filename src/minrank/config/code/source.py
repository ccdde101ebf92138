"""Finds the source of a function that is running, and puts it in a form without comments."""

import ast
import dis
import linecache
import sys
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

from minrank.errors import MinrankError

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# These depend on the layout of the lines, or on what was compiled along with them.
_FILLERS = {"NOP", "EXTENDED_ARG", "PUSH_NULL"}


@dataclass(frozen=True)
class Source:
    nodes: list[ast.AST]
    """The function. Lambdas that share a line come together, and one typed at a prompt has none."""
    text: str
    """Its whole file or cell."""


# A file may be edited while its old code trains on. The code is held so that its id stays taken.
_seen: dict[int, tuple[CodeType, Source]] = {}
_running_texts: dict[str, str] = {}


def source_of(function: FunctionType) -> Source:
    code = function.__code__
    if id(code) not in _seen:
        _seen[id(code)] = code, _find(function)
        _running_texts[code.co_filename] = _seen[id(code)][1].text
    return _seen[id(code)][1]


def running_text(file: str) -> str:
    """Return a file as it was when its functions were last found in it."""
    return _running_texts.get(file) or _read(file)


def _find(function: FunctionType) -> Source:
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
    return Source(_functions(text).get((code.co_name, line), []), text)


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
