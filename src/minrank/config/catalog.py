"""The built-in choices: their YAML files in conf/, read without Hydra, and their public names."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf

from minrank.constructors import mixer_name, public_name
from minrank.errors import check_among

Settings = dict[str, Any]
"""Flat settings, keyed as on the command line: `model`, `model.heads`, `rank`, ..."""

LAUNCHER = "hydra/launcher"
CALLBACKS = "trainer/callbacks"
CONFIG = "model.config."
"""What stands before a field of a transformers config."""
PLUGIN = "hydra.launcher.plugin"
"""In a point whose launcher is a Hydra plugin, the `PluginLauncher` that reaches it."""
GROUPS = ("model", "task", "optimizer", "trainer", "logger", LAUNCHER)

# A wheel carries conf/ inside the package; a checkout has it at the top.
_PACKAGE = Path(__file__).resolve().parents[1]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

# Hydra ships a launcher of this name, and its file would hide one of ours.
BASIC_LAUNCHER = {"_target_": "minrank.Basic"}

users_configs: dict[str, str] = {}
"""The YAML files of the user's that the latest command has read, by their paths in their folder."""


def choices(group: str, folders: Sequence[Path] = ()) -> list[str]:
    names = {file.stem for folder in (CONF, *folders) for file in (folder / group).glob("*.yaml")}
    return sorted(names | {"basic"} if group == LAUNCHER else names)


def read_choice(group: str, name: str) -> Settings:
    check_among(group, name, choices(group))
    if (group, name) == (LAUNCHER, "basic"):
        return flatten(group, name, BASIC_LAUNCHER)
    values = _read(CONF / group / f"{name}.yaml")
    settings: Settings = {}
    for parent in values.pop("defaults", []):
        settings |= read_choice(group, parent)
    return settings | flatten(group, name, values)


@cache
def known_keys() -> frozenset[str]:
    """Return every key that some built-in choice has."""
    files = [("", CONF / "config.yaml")]
    files += [(prefix(group), file) for group in GROUPS for file in (CONF / group).glob("*.yaml")]
    # Every command asks, and this reader is twenty times as fast as OmegaConf's.
    reader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return frozenset(GROUPS).union(
        start + key
        for start, file in files
        for key in yaml.load(file.read_bytes(), reader)
        if key not in ("defaults", "_target_")
    )


def flatten(group: str, name: str, values: Mapping[str, Any]) -> Settings:
    """Turn one group's values into flat settings.

    >>> flatten("hydra/launcher", "stacked", {"workers": 2})
    {'hydra/launcher': 'stacked', 'hydra.launcher.workers': 2}
    """
    return {group: name} | {f"{prefix(group)}{key}": value for key, value in values.items()}


def with_flat_config(point: Settings) -> Settings:
    """Give each field of a built-in model's `config` its own key, so that it can be swept or searched.

    >>> with_flat_config({"model._target_": "minrank.Transformers", "model.config": {"a": {"b": 1}}})
    {'model._target_': 'minrank.Transformers', 'model.config.a.b': 1}
    """
    if not str(point.get("model._target_")).startswith("minrank."):
        return point
    flat: Settings = {}
    for key, value in point.items():
        if f"{key}.".startswith(CONFIG) and isinstance(value, Mapping):
            parts = {f"{key}.{name}": part for name, part in value.items()}
            flat |= with_flat_config({"model._target_": point["model._target_"]} | parts)
        elif f"{key}." != CONFIG or value is not None:
            flat[key] = value
    return flat


def nest(settings: Settings) -> dict[str, Any]:
    """Return flat settings in the shape that the YAML files and their interpolations use.

    >>> nest({"rank": 2, "model": "softmax", "model.heads": 1})
    {'rank': 2, 'model': {'heads': 1}}
    """
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in GROUPS:
            *parents, leaf = key.split(".")
            node = nested
            for parent in parents:
                node = node.setdefault(parent, {})
            node[leaf] = value
    return nested


def override_key(group: str) -> str:
    """Return how a command line names the group. No experiment is chosen by default, hence its +."""
    return "+experiment" if group == "experiment" else group


def prefix(group: str) -> str:
    return group and group.replace("/", ".") + "."


def section(settings: Mapping[str, Any], group: str) -> Settings:
    """Return one group's values, without its prefix."""
    start = prefix(group)
    return {k.removeprefix(start): v for k, v in settings.items() if k.startswith(start)}


@cache
def built_in_choice(group: str, target: str) -> str | None:
    """Return the name of the file in conf/ whose `_target_` this is."""
    names = (n for n in choices(group) if read_choice(group, n).get(f"{group}._target_") == target)
    return next(names, None)


def with_public_names(settings: Mapping[str, Any]) -> Settings:
    """Translate the private path of a built-in class, whichever module that names.

    >>> with_public_names({"model": "Sketch", "model._target_": "minrank.models.sketch.Sketch"})
    {'model': 'sketch', 'model._target_': 'minrank.Sketch'}
    """
    public = dict(settings)
    for group in ("model", "task"):
        stored = public.get(f"{group}._target_")
        if not isinstance(stored, str):
            continue
        target = public_name(stored)
        if stored.count(".") > 1 and (mixer := mixer_name(stored)) != stored:
            if target == stored:
                # A mixer with no public class is what a hybrid builds of its name alone.
                target, public["model.mixers"] = "minrank.Hybrid", [mixer]
            else:
                # Its file in conf/ spells out the one layer that a null stands for.
                public["model.layers"] = public.get("model.layers") or 1
        if target != stored:
            public[f"{group}._target_"] = target
            if public.get(group) == stored.rpartition(".")[2]:
                public[group] = built_in_choice(group, target) or public[group]
    if isinstance(mixers := public.get("model.mixers"), list | tuple):
        public["model.mixers"] = [mixer_name(m) if isinstance(m, str | type) else m for m in mixers]
    return public


def _read(file: Path) -> dict[str, Any]:
    values = OmegaConf.to_container(OmegaConf.load(file))
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}
