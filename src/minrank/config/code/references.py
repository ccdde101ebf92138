"""Reads from a syntax tree which names it uses, changes and binds."""

import ast
from collections.abc import Iterator
from functools import cache

from minrank.config.code.source import parsed

Reference = tuple[str, ...]
"""A name, and the attributes and text keys that follow it: `args.sizes["key"]` has three parts."""

_CHANGING_METHODS = {
    *("append", "appendleft", "extend", "insert", "add", "update", "setdefault"),
    *("pop", "popleft", "popitem", "remove", "discard", "clear"),
}


def _reference(node: ast.AST) -> Reference:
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


def used(node: ast.AST) -> Iterator[Reference]:
    if reference := _reference(node):
        yield reference
    else:
        for child in ast.iter_child_nodes(node):
            yield from used(child)


def changed(function: ast.AST) -> Iterator[Reference]:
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


def _container(node: ast.AST) -> Reference:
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
