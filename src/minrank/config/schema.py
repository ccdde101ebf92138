"""Checks keys against the typed constructor that they are meant for, wherever they were given."""

import math
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from os import PathLike, fspath
from typing import Any, TypeVar, cast, get_args

from pydantic import ConfigDict, TypeAdapter, ValidationError

from minrank.config.catalog import CONFIG, Settings, known_keys, prefix, section
from minrank.config.run_settings import CODE, SHA
from minrank.constructors import MISSING, parameters, resolve
from minrank.errors import MinrankError, did_you_mean, first_line

Checked = TypeVar("Checked")


def locate(group: str, target: object) -> Any:
    """Import the class that a `_target_` names. A model's may be a function."""
    if target is None:
        raise MinrankError(f"The chosen {group} has no _target_. Name its class in its YAML file.")
    try:
        found = resolve(str(target))
    except Exception as error:  # Importing a user's module can raise anything.
        raise MinrankError(
            f"Cannot import {target} for the {group} ({first_line(error)}). Check its _target_, "
            "and that its module is installed or in the --config-dir folder."
        ) from error
    if not (callable(found) if group == "model" else isinstance(found, type)):
        raise MinrankError(f"{prefix(group)}_target_={target} is not a class.")
    return found


def check_value(key: str, value: Any, annotation: Any) -> Any:
    """Return the value as plain data of the annotated type."""
    if isinstance(value, str) and value == MISSING:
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


def check_arguments(
    settings: Mapping[str, Any], group: str, cls: type, skip: Collection[str] = ()
) -> Settings:
    """Return every argument of `cls`, given or default, checked."""
    given = section(settings, group)
    return {
        name: check_value(prefix(group) + name, given.get(name, default), hint)
        for name, (hint, default) in parameters(cls).items()
        if name not in skip
    }


def from_keys(
    cls: type[Checked], given: Mapping[str, Any], group: str = "", chosen: str = ""
) -> Checked:
    """Build `cls`, whose arguments are the keys of a command or a `group`, and refuse any other key.

    `chosen` is how the user chose the class, if there were others to choose from.
    """
    known = [prefix(group) + name for name in parameters(cast(type, cls))]
    for key in (key for key in given if key not in known):
        if chosen:
            raise unread_key(key, chosen, known)
        hint = did_you_mean(key, known) or f" Choose among {', '.join(known)}."
        raise MinrankError(f"Unknown key {key}.{hint} --help lists the keys.")
    return cls(**check_arguments(given, group, cls))


def build_section(settings: Mapping[str, Any], group: str) -> Any:
    """Return the object that was chosen from a config group."""
    given = {key: value for key, value in settings.items() if key.startswith(prefix(group))}
    cls = locate(group, given.pop(f"{prefix(group)}_target_", None))
    return from_keys(cls, given, group, chosen=f"{group}={settings[group]}")


def refuse_unknown_keys(points: Iterable[Settings], allowed: Collection[str] = ()) -> None:
    """Raise for a key that no class of these points can take, as far as conf/ tells without torch."""
    keys: dict[str, None] = {}
    open_groups = {"optimizer", "hydra"}
    for point in points:
        keys |= dict.fromkeys(point)
        open_groups |= {group for group in ("model", "task", "logger") if _is_users(point, group)}
    for key in keys:
        if key in known_keys() or key in allowed or key.endswith(("._target_", SHA, CODE)):
            continue
        if key.partition(".")[0] not in open_groups and not key.startswith(CONFIG):
            raise unread_key(key, "", ())


def _is_users(point: Settings, group: str) -> bool:
    """A hybrid also takes the keys of the mixers that it names."""
    target = str(point.get(f"{group}._target_"))
    return not target.startswith("minrank.") or bool(point.get(f"{group}.mixers"))


def unread_key(key: str, reader: str, read: Collection[str]) -> MinrankError:
    known = known_keys()
    if key in known or key.startswith(CONFIG):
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
