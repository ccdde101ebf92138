"""Checks settings against the typed constructor that they are meant for."""

import inspect
import math
import pkgutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from os import PathLike, fspath
from typing import Any, Literal, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from minrank.config.catalog import Settings, known_keys, prefix, section
from minrank.errors import MinrankError, did_you_mean, first_line
from minrank.limits import Count, NonNegative, Whole

_MISSING = "???"


@dataclass(frozen=True, kw_only=True)
class Training:
    """The `trainer.*` keys. Null budgets are filled in from the task when a run is planned."""

    max_steps: Whole = 1000
    batch_size: Count = 32
    early_stop: bool = True
    eval_every: Count = 50
    gradient_clip: NonNegative = 0.0
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    checkpoint_seconds: NonNegative = 5.0


Schedule = Literal["cosine", "constant"]


def locate(group: str, target: object) -> type:
    """Import the class that a `_target_` names."""
    if target is None:
        raise MinrankError(f"The chosen {group} has no _target_. Name its class in its YAML file.")
    try:
        found = pkgutil.resolve_name(str(target))
    except Exception as error:  # Importing a user's module can raise anything.
        raise MinrankError(
            f"Cannot import {target} for the {group} ({first_line(error)}). Check its _target_, "
            "and that its module is installed or in the --config-dir folder."
        ) from error
    if not isinstance(found, type):
        raise MinrankError(f"{prefix(group)}_target_={target} is not a class.")
    return found


@cache
def parameters(cls: type) -> dict[str, tuple[Any, Any]]:
    """Return the type and the default of each argument of a constructor.

    One that takes `**options` is taken to pass them on to its parent's.
    """
    init = cls.__init__  # type: ignore[misc]
    try:
        hints = get_type_hints(init, include_extras=True)
    except NameError:
        hints = {}
    listed = list(inspect.signature(init).parameters.values())[1:]
    own = {
        p.name: (hints.get(p.name, Any), _MISSING if p.default is p.empty else p.default)
        for p in listed
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    if init is not object.__init__ and any(p.kind is p.VAR_KEYWORD for p in listed):
        return parameters(next(c for c in cls.__mro__ if "__init__" in vars(c)).__mro__[1]) | own
    return own


def check_value(key: str, value: Any, annotation: Any) -> Any:
    """Return the value as plain data of the annotated type."""
    if isinstance(value, str) and value == _MISSING:
        raise MinrankError(f"{key} is needed. Add {key}=... to the settings.")
    value = _plain(value)
    problem = None
    if isinstance(value, float) and not math.isfinite(value):
        problem = "it must be a finite number"
    elif isinstance(value, bool) and not {annotation, *get_args(annotation)} & {bool, Any}:
        problem = "it cannot be true or false"
    else:
        try:
            return _plain(_adapter(annotation).validate_python(value))
        except ValidationError as error:
            first = max(error.errors(), key=lambda found: found["type"] == "literal_error")
            problem = (
                "it must be a whole number"
                if first["type"].startswith("int_")
                else first["msg"].split(", unable")[0].replace("Input should", "it must")
            )
    raise MinrankError(f"{key}={show(value)} is not valid: {problem}.")


def check_section(
    settings: Mapping[str, Any], group: str, cls: type, skip: Collection[str] = ()
) -> Settings:
    """Return every argument of `cls`, given or default, checked and keyed as in `settings`."""
    given = section(settings, group)
    return {
        prefix(group) + name: check_value(prefix(group) + name, given.get(name, default), hint)
        for name, (hint, default) in parameters(cls).items()
        if name not in skip
    }


def build_section(settings: Mapping[str, Any], group: str, cls: type | None = None) -> Any:
    """Return the object that a group describes, refusing keys that it does not take."""
    target = f"{prefix(group)}_target_"
    cls = cls or locate(group, settings.get(target))
    checked = check_section(settings, group, cls)
    for key in settings:
        if key.startswith(prefix(group)) and key not in checked and key != target:
            raise unread_key(key, f"{group}={settings[group]}", checked)
    return cls(**section(checked, group))


def unread_key(key: str, reader: str, read: Collection[str]) -> MinrankError:
    known = known_keys()
    if key in known:
        return MinrankError(f"{key} is not read by {reader}. Remove it.")
    hint = did_you_mean(key, known | {k for k in read if not k.endswith("._target_")})
    return MinrankError(f"Unknown key {key}.{hint} `minrank train --help` lists the keys.")


def show(value: Any) -> str:
    """Write a value as on the command line.

    >>> show([True, None, 0.5])
    '[true,null,0.5]'
    """
    if isinstance(value, list):
        return f"[{','.join(map(show, value))}]"
    return (
        "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
    )


@cache
def _adapter(annotation: Any) -> TypeAdapter[Any]:
    config = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(annotation, config=config)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, PathLike):
        return fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value
