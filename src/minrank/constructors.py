"""How settings refer to a class: by its name, and by the keys that its constructor takes."""

import inspect
import pkgutil
import re
import sys
import zlib
from contextlib import suppress
from functools import cache
from typing import Any, get_type_hints

import minrank

MISSING = "???"
"""The default of an argument that has none, as OmegaConf writes it."""


MIXER_NAMES = {
    "SoftmaxMixer": "softmax",
    "LinearMixer": "linear_qk",
    "KernelMixer": "kernel",
    "SketchMixer": "sketch",
    "SlidingWindow": "window",
    "RetNet": "retnet",
    "Gla": "gla",
    "Mamba2": "mamba2",
    "DeltaNet": "deltanet",
    "GatedDeltaNet": "gated_deltanet",
    "Kda": "kda",
}
"""The name that is stored for each built-in mixer's class.

With `minrank.__all__`, this translates every private path that a release stored. Both go by the
class's name alone, so moving a class changes neither. Renaming one needs its old name kept.
"""

# conf/experiment names its classes, so this module's path is public.
_CONSTRUCTIONS = "minrank.models.constructions"
_OURS = re.compile(r"minrank(?:\.\w+)*[.:](\w+)")
# What was given under a name that does not lead to it, and what that name led to at the time.
_given: dict[str, tuple[object, object]] = {}


def public_name(path: str) -> str:
    """Return `minrank.NAME` for a public class, whichever module it was in when `path` was stored.

    >>> public_name("minrank.models.sketch.Sketch"), public_name("mine.Sketch")
    ('minrank.Sketch', 'mine.Sketch')
    """
    ours = _OURS.fullmatch(path)
    return f"minrank.{ours[1]}" if ours and ours[1] in minrank.__all__ else path


def mixer_name(mixer: str | type) -> str:
    """Return a mixer as `model.mixers` stores it."""
    path = name_of(mixer) if isinstance(mixer, type) else mixer
    ours = _OURS.fullmatch(path)
    return MIXER_NAMES.get(ours[1], path) if ours else path


def name_of(definition: Any, role: str = "model") -> str:
    """Return the name under which a class or a function is stored, and `resolve` finds it.

    One that was made inside a function, or has been redefined since, is known to this process only.
    So is a lambda or any other object, which is named after its `role`.
    """
    if inspect.isclass(definition) or inspect.isroutine(definition):
        path = f"{definition.__module__}.{definition.__qualname__}"
        name = public_name(path.replace("<lambda>", f"<{role}>"))
    else:
        name = f"__main__.<{role}{_options_of(definition) if callable(definition) else ''}>"
    if (found := _imported(name)) is definition or name.startswith("minrank."):
        _given.pop(name, None)
    else:
        _given[name] = definition, found
    return name


def _options_of(function: object) -> str:
    """Tell apart the objects of a library's class, whose code is not hashed, such as two F1 scores."""
    options = sorted(
        (name, value)
        for name, value in getattr(function, "__dict__", {}).items()
        if name[0] != "_" and name != "training" and isinstance(value, str | int | float)
    )
    return f" {type(function).__name__} {zlib.crc32(repr(options).encode()):08x}"


def resolve(name: str) -> object:
    """Return what a name stands for, importing its module if need be."""
    return _given[name][0] if is_unimportable(name) else pkgutil.resolve_name(public_name(name))


def is_unimportable(name: str) -> bool:
    """Whether the name stands for something that only this process was given."""
    return name in _given and _imported(name) is _given[name][1]


def is_at_hand(name: str) -> bool:
    """Whether `resolve` would run none of a user's code."""
    module = public_name(name).rpartition(".")[0]
    known = module in sys.modules or is_unimportable(name) or _imported(name) is not None
    return ":" not in name and (known or module == _CONSTRUCTIONS)


def _imported(name: str) -> object:
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        if found := sys.modules.get(".".join(parts[:count])):
            with suppress(AttributeError):
                for part in parts[count:]:
                    found = inspect.getattr_static(found, part)
                return found
    return None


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
        p.name: (hints.get(p.name, Any), MISSING if p.default is p.empty else p.default)
        for p in listed
        if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    if init is not object.__init__ and any(p.kind is p.VAR_KEYWORD for p in listed):
        return parameters(next(c for c in cls.__mro__ if "__init__" in vars(c)).__mro__[1]) | own
    return own
