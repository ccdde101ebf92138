"""Hashes the user's classes and functions that a run's settings name, with all that they reach.

It starts from the live objects, and so follows what a name means now, wherever that was defined.
"""

import ast
import dataclasses
import datetime
import dis
import functools
import hashlib
import re
import sys
from argparse import Namespace as Arguments
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum
from importlib import import_module
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from minrank.config.catalog import Settings, users_configs
from minrank.config.own_source import (
    DottedName,
    Namespace,
    bindings,
    canonical,
    cells_of,
    changed,
    files_of,
    imported_by,
    instructions,
    is_own,
    nested,
    running_text,
    source_of,
    used,
)
from minrank.config.run_settings import CODE, CODE_GROUPS, own_targets, package_of
from minrank.constructors import resolve

_LITERALS = (type(None), Number, bytes, range, slice, re.Pattern, np.dtype, torch.dtype)
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
# For each kind of wrapper, the attributes that hold what it wraps.
_WRAPPERS: dict[Any, tuple[str, ...]] = {
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial | functools.partialmethod: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
    dataclasses.Field: ("default", "default_factory"),
}
_DEVICE = re.compile(r"cpu|mps|cuda(:\d+)?")
_RESERVED = re.compile(r"_\w+_|_abc_impl")


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    code: str
    """The hash of the source and of written constants. Where the code reads arrays or other computed
    values, which another machine may compute otherwise, a dash and their hash follow."""
    files: dict[str, str]


_held: ContextVar[dict[tuple[str, ...], Fingerprint | None] | None] = ContextVar(
    "held", default=None
)


@contextmanager
def code_held() -> Iterator[None]:
    """Look at each piece of code once, so that nothing which training does can change a run's id."""
    before = _held.get()
    token = _held.set({} if before is None else before)
    try:
        yield
    finally:
        _held.reset(token)


def _fingerprint(settings: Mapping[str, Any], group: str) -> Fingerprint | None:
    targets, held = own_targets(settings, group), _held.get()
    held = {} if held is None else held
    if targets not in held:
        roots = []
        for target in targets:
            with suppress(Exception):  # Whatever builds it says why it cannot be imported.
                roots.append(resolve(target))
        packages = set(map(package_of, targets))
        held[targets] = fingerprint(roots, packages) if roots else None
    return held[targets]


def code_of(settings: Mapping[str, Any], group: str) -> str | None:
    """Return the hash of the user's code in a group, as this process has it."""
    found = _fingerprint(settings, group)
    return found.code if found else None


def codes(settings: Mapping[str, Any]) -> Settings:
    """Return the hash that the settings hold for each group with a user's code."""
    return {group: code for group in CODE_GROUPS if (code := settings.get(f"{group}.{CODE}"))}


def source_files(settings: Settings) -> dict[str, str]:
    """Return what it takes to repeat a run: the user's modules and YAML files, by relative path."""
    found = (_fingerprint(settings, group) for group in codes(settings))
    modules = {name: text for own in found if own for name, text in own.files.items()}
    return modules and modules | users_configs


def has_changed(stored: Mapping[str, Any], group: str) -> bool:
    """Whether the source is no longer the stored one. Computed values that it reads are left to the probe."""
    before = codes(stored).get(group)
    return bool(before) and source_hash(before) != source_hash(code_of(stored, group))


def source_hash(code: object) -> str:
    return str(code).partition("-")[0]


def fingerprint(roots: Sequence[Any], named_packages: Collection[str]) -> Fingerprint:
    walk = _Walk(roots, named_packages, state=set())
    if walk.state:  # Only now is it known which values are no constants.
        walk = _Walk(roots, named_packages, walk.state)
    code = _digest(repr(walk.described).encode())[:12]
    computed = f"-{_digest(repr(walk.computed).encode())[:8]}" if walk.computed else ""
    return Fingerprint(code + computed, files_of(walk.modules.values(), walk.cells, named_packages))


def _digest(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()


class _Walk:
    """Describes values as plain data. No name of a user's module is in it, so code may move."""

    def __init__(
        self, roots: Sequence[Any], named_packages: Collection[str], state: set[tuple[int, str]]
    ) -> None:
        self.named_packages = named_packages
        self.state = set(state)
        """What the code itself changes, such as a cache: the id of its owner, or 0 for any, and its name."""
        self.computed: list[object] = []
        self.modules: dict[int, Namespace] = {}
        self.cells: list[str] = []
        self._known_state = state
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._waiting: deque[Any] = deque()
        self._open: list[int] = []
        self._unseen = 0
        """How many values so far could not be looked into."""
        self._folder = _folder_of(roots[0])
        self.described = [self.describe(root) for root in roots]
        while self._waiting:
            own = self._waiting.popleft()
            self.described.append(
                self._class(own) if isinstance(own, type) else self._function(own)
            )

    def describe(self, value: Any) -> object:
        if id(value) in self._open:
            return "itself"
        self._open.append(id(value))
        described = self._describe(value)
        self._open.pop()
        return described

    def _describe(self, value: Any) -> object:
        if isinstance(value, Enum):
            return self.describe(type(value)), value.name, self.describe(value.value)
        if isinstance(value, str | PurePath | torch.device):
            # A run's id holds neither its device nor the place of its project.
            text = "a device" if _DEVICE.fullmatch(str(value)) else str(value)
            return text.replace(self._folder, "") if self._folder else text
        if isinstance(value, _LITERALS + _TIMES):
            return str(value), type(value).__name__
        if isinstance(value, type | FunctionType):
            return self._definition(value)
        if isinstance(value, ModuleType):
            return self._module(value)
        if isinstance(value, Mapping) and type(value).__module__ != "os":
            with suppress(ValueError, LookupError):  # A config may have a missing value.
                return self._kind(value), self.describe(list(value.items()))
        if isinstance(value, set | frozenset):
            return self.describe(sorted(value, key=repr))
        if isinstance(value, Sequence):
            return self._kind(value), [self.describe(item) for item in value]
        for wrapper, names in _WRAPPERS.items():
            if isinstance(value, wrapper):
                return [self.describe(getattr(value, name)) for name in names]
        return self._object(value)

    def _object(self, value: Any) -> object:
        attributes = _attributes(value)
        if "__wrapped__" in attributes or isinstance(value, staticmethod | classmethod):
            rest = {k: v for k, v in attributes.items() if not _RESERVED.fullmatch(k)}
            kind = self._kind(value)
            return (
                self.describe(value.__wrapped__),
                kind,
                kind is None or self._members(value, rest),
            )
        if isinstance(value, torch.nn.Module):
            own = {k: v for k, v in attributes.items() if k[0] != "_" and k != "training"}
            parts = [attributes[name] for name in ("_modules", "_parameters", "_buffers")]
            settings = (
                self._members(value, own) if self._is_own(type(value)) else value.extra_repr()
            )
            return self.describe(type(value)), settings, self.describe(parts)
        if self._has_plain_attributes(value):
            return self.describe(type(value)), self._members(value, attributes)
        if hasattr(type(value), "__array__"):
            with suppress(TypeError, ValueError, RuntimeError):
                return self._array(value)
        if callable(value) and not attributes and hasattr(value, "__name__"):
            return value.__name__  # Such as a function that is written in C.
        self._unseen += 1
        return _library_name(type(value))

    def _array(self, value: Any) -> object:
        if isinstance(value, torch.Tensor):
            value = value.detach().cpu()
            value = value.float() if value.dtype == torch.bfloat16 else value
        array = np.ascontiguousarray(value)
        contents = repr(array.tolist()).encode() if array.dtype.hasobject else array.view(np.uint8)
        self.computed.append(_digest(contents))
        return "array", array.shape, [str(name) for name in getattr(value, "columns", [])]

    def _kind(self, value: Any) -> object:
        return self.describe(type(value)) if self._is_own(type(value)) else None

    def _is_own(self, definition: Any) -> bool:
        # functools.wraps gives a wrapper the module of what it wraps.
        names = {} if isinstance(definition, type) else getattr(definition, "__globals__", {})
        module = names.get("__name__") or definition.__module__
        return is_own(str(module), self.named_packages)

    def _has_plain_attributes(self, value: Any) -> bool:
        return isinstance(value, Arguments | SimpleNamespace) or self._is_own(type(value))

    def _definition(self, definition: Any) -> object:
        if self._is_own(definition):
            if id(definition) not in self._numbers:
                self._numbers[id(definition)] = len(self._numbers), definition
                self._waiting.append(definition)
            return self._numbers[id(definition)][0]
        held = [getattr(definition, "__wrapped__", None), *_closure(definition).values()]
        wrapped = [item for item in held if isinstance(item, FunctionType) and self._is_own(item)]
        return self.describe(wrapped[0]) if wrapped else _library_name(definition)

    def _module(self, module: ModuleType) -> object:
        """Code that is handed a whole module may use any part of it."""
        if not is_own(module.__name__, self.named_packages):
            return module.__name__
        names = sorted(name for name in vars(module) if name.isidentifier())
        return [
            self._read(vars(module), (name,)) for name in names if not _RESERVED.fullmatch(name)
        ]

    def _class(self, cls: type) -> object:
        namespace = vars(sys.modules[cls.__module__]) if cls.__module__ in sys.modules else {}
        self._statements(namespace, cls.__qualname__)
        members = {
            name: value
            for name, value in vars(cls).items()
            if (
                isinstance(value, FunctionType) and not _is_generated(value) and self._is_own(value)
            )
            or name == "__dataclass_fields__"
            or not _RESERVED.fullmatch(name)
        }
        starts = [
            canonical(self._statements(namespace, f"{cls.__qualname__}.{name}"))
            for name in sorted(members)
            if self._is_state(cls, name)
        ]
        return cls.__name__, self.describe(cls.__bases__), self._members(cls, members), starts

    def _members(self, owner: Any, members: Mapping[str, Any]) -> object:
        constants = sorted(name for name in members if not self._is_state(owner, name))
        self._unseen += len(members) - len(constants)
        return [(name, self.describe(members[name])) for name in constants]

    def _is_state(self, owner: Any, name: str) -> bool:
        if (id(owner), name) in self._known_state:
            return True
        if (0, name) not in self._known_state or isinstance(owner, dict):
            return False
        # `self.name = ...` leaves a class's own value of that name as it was, but only methods are safe.
        return not hasattr(vars(owner).get(name) if isinstance(owner, type) else None, "__get__")

    def _function(self, function: FunctionType) -> object:
        source, code, namespace = source_of(function), function.__code__, function.__globals__
        self.modules[id(namespace)] = namespace
        self.cells += [] if "__file__" in namespace else [source.text]
        outer = {
            step.argval
            for part in nested(code)
            for step in dis.get_instructions(part)
            if step.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME")
        }
        scopes = dict.fromkeys(outer & namespace.keys(), namespace)
        scopes |= dict.fromkeys(closure := _closure(function), closure)
        for node in source.nodes:
            scopes |= self._imported_within(node, namespace)
            for name, *rest in changed(node):
                if name in scopes:
                    self.state.add(self._place(scopes[name], (name, *rest))[0])
                elif rest:
                    self.state.add((0, rest[-1]))
        references = {r for node in source.nodes for r in used(node)} or {(n,) for n in scopes}
        return (
            canonical(source.nodes) or instructions(code),
            self.describe([function.__defaults__, function.__kwdefaults__]),
            [
                (reference, self._read(scopes[reference[0]], reference))
                for reference in sorted(references)
                if reference[0] in scopes and not reference[0].startswith("__")
            ],
        )

    def _imported_within(self, function: ast.AST, namespace: Namespace) -> dict[str, Namespace]:
        """Run a function's imports of the user's own modules. Return a scope for each name they bind."""
        bound: Namespace = {}
        for node in ast.walk(function):
            names = list(imported_by(node, namespace))
            for index, alias in enumerate(getattr(node, "names", []) if names else []):
                module = names[index] if isinstance(node, ast.Import) else names[0]
                if not is_own(module, self.named_packages):
                    continue
                with suppress(Exception):  # It may be in a branch that never runs.
                    found = import_module(module)
                    if isinstance(node, ast.ImportFrom):
                        self.modules[id(vars(found))] = vars(found)
                        found = getattr(__import__(module, fromlist=[alias.name]), alias.name)
                    elif not alias.asname:
                        found = sys.modules[module.partition(".")[0]]
                    bound[alias.asname or alias.name.partition(".")[0]] = found
        return dict.fromkeys(bound, bound)

    def _place(self, scope: Namespace, reference: DottedName) -> tuple[tuple[int, str], Any, Any]:
        """Follow a reference into settings and the user's modules, so that their other parts do not count.

        Return its place as in `state`, its value, and the last module and name on the way.
        """
        name, *rest = reference
        value, home = scope[name], (scope, name)
        # A closure's scope is made anew for each function, so there its value stands for the owner.
        place = id(scope if "__name__" in scope else value), name
        for part in rest:
            if place in self._known_state:
                break
            if isinstance(value, ModuleType) and is_own(value.__name__, self.named_packages):
                owner = parts = vars(value)
                home = (parts, part) if part in parts else home
            elif isinstance(value, dict):
                owner = parts = value
            elif (
                self._is_own(value)
                if isinstance(value, type)
                else self._has_plain_attributes(value)
            ):
                owner, parts = value, _attributes(value)
                if hasattr(parts.get(part), "__get__"):
                    break  # A method may read any of the rest.
            else:
                break
            if part not in parts:
                break
            place, value = (id(owner), part), parts[part]
        return place, value, home

    def _read(self, scope: Namespace, reference: DottedName) -> object:
        """Where a value is state, or cannot be looked into, the statement that made it counts instead."""
        (place, value, (namespace, name)), unseen = self._place(scope, reference), self._unseen
        statements = self._statements(namespace, name)
        described = None if place in self._known_state else self.describe(value)
        if described and value is namespace[name] and _is_computed(value, statements):
            self.computed.append(described)
            described = None
        if (described is not None and self._unseen == unseen) or id(statements) in self._open:
            return described
        self._open.append(id(statements))
        made = [node for node in statements if not isinstance(node, ast.Import | ast.ImportFrom)]
        parts = sorted(
            {r for node in made for r in used(node) if r[0] in namespace and r[0] != name}
        )
        if statements and not made:
            homes = (
                sys.modules.get(m) for node in statements for m in imported_by(node, namespace)
            )
            own = [vars(m) for m in homes if m and is_own(m.__name__, self.named_packages)]
            described = described, [self._read(home, (name,)) for home in own if name in home]
        read = [self._read(namespace, part) for part in parts if not part[0].startswith("__")]
        self._open.pop()
        return described, canonical(made), read

    def _statements(self, namespace: Namespace, name: str) -> list[ast.stmt]:
        """Return those that bind a name, and note their file or cell for the copy."""
        if "__name__" not in namespace:
            return []
        self.modules[id(namespace)] = namespace
        if file := namespace.get("__file__"):
            return bindings(running_text(file)).get(name, [])
        for cell in reversed(cells_of(namespace)):
            if name in bindings(cell):
                self.cells.append(cell)
                return bindings(cell)[name]
        return []


def _is_computed(value: Any, statements: list[ast.stmt]) -> bool:
    """Whether a single value came from a call, such as `torch.cuda.is_available()`."""
    nodes = (node for statement in statements for node in ast.walk(statement))
    is_single = isinstance(value, (str, PurePath, *_LITERALS, *_TIMES))
    return is_single and any(isinstance(node, ast.Call) for node in nodes)


def _folder_of(root: Any) -> str:
    file = getattr(sys.modules.get(getattr(root, "__module__", "")), "__file__", None)
    folder = PurePath(file or "").parent
    return str(folder) if folder.is_absolute() and folder.name else ""


def _attributes(value: Any) -> dict[str, Any]:
    slots = [name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ())]
    held = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    with suppress(TypeError):
        held |= vars(value)
    cached = functools.cached_property
    return {k: v for k, v in held.items() if not isinstance(getattr(type(value), k, None), cached)}


def _closure(function: Any) -> dict[str, Any]:
    found = {}
    if isinstance(function, FunctionType):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It has no value yet.
                found[name] = cell.cell_contents
    return found


def _is_generated(method: FunctionType) -> bool:
    """Whether Python wrote it, for a dataclass or a named tuple, in a way that its versions differ in."""
    return (
        method.__code__.co_qualname.startswith("__create_fn__")
        or method.__name__.startswith("__annotate")
        or str(method.__globals__.get("__name__")).startswith("namedtuple_")
    )


def _library_name(definition: Any) -> str:
    """A library's private modules change from release to release."""
    return f"{str(definition.__module__).partition('.')[0].lstrip('_')}.{definition.__name__}"
