"""Which classes and functions of a user's the settings name."""

from collections.abc import Iterator, Mapping
from typing import Any

_FRAMEWORKS = {"minrank", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "numpy"}

users_configs: dict[str, str] = {}
"""The YAML files of the user's that the latest command has read, by their paths in their folder."""


def is_framework(package: str) -> bool:
    return package in _FRAMEWORKS


def package_of(target: str) -> str:
    return target.replace(":", ".").partition(".")[0]


def own_targets(settings: Mapping[str, Any], group: str) -> tuple[str, ...]:
    """Return each `_target_` and mixer in a group that is not ours, torch's or Lightning's.

    >>> own_targets({"model._target_": "minrank.Hybrid", "model.mixers": ["gla", "a.B"]}, "model")
    ('a.B',)
    """
    own = {key: value for key, value in settings.items() if key.startswith(f"{group}.")}
    mixers = own.get("model.mixers")
    names = [*_targets(own), *(mixers if isinstance(mixers, list | tuple) else [])]
    dotted = {name for name in names if isinstance(name, str) and package_of(name) != name}
    return tuple(sorted(name for name in dotted if not is_framework(package_of(name))))


def _targets(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from [item] if str(key).endswith("_target_") else _targets(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _targets(item)
