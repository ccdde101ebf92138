"""Puts settings under public names, so that a built-in class and its name make one run."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from minrank.config.catalog import Settings, choices, read_choice
from minrank.constructors import mixer_name, public_name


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
