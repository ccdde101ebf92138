"""Which settings differ between the runs of a sweep, and short names for them."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from minrank.config.catalog import Settings
from minrank.config.run_settings import ADDED_KEYS, SHA, TASK_SIZES, deciding
from minrank.config.schema import show
from minrank.store.sharing import file_keys


class Labels:
    def __init__(self, runs: Sequence[Settings], effort: Sequence[str] = ()) -> None:
        """`effort` names keys that, like the seed, vary within one verdict."""
        self._within = ("rank", "seed", *effort)
        self._files = _FileNames(runs)
        # A run that was stored before a key existed had that key's default.
        self._defaults: dict[tuple[str, str], Settings] = defaultdict(dict)
        for settings in {(s["model"], s["task"], s["optimizer"], *s): s for s in runs}.values():
            for key in settings:
                self._defaults[_choice(settings, key)][key] = ADDED_KEYS.get(key)
        values: dict[str, set[str]] = defaultdict(set)
        within_model: dict[tuple[str, str], set[str]] = defaultdict(set)
        for settings in runs:
            for key, value in self._comparable(settings).items():
                text = (
                    json.dumps(value, sort_keys=True)
                    if isinstance(value, list | dict)
                    else repr(value)
                )
                values[key].add(text)
                within_model[key, settings["model"]].add(text)
        varying = [key for key, seen in values.items() if len(seen) > 1]
        self.varying = [
            key
            for key in varying
            if not (key.endswith("._target_") and key.partition(".")[0] in varying)
            and not (key == "model.like_config" and "model.like" in varying)
        ]
        """The keys that take more than one value."""
        chosen = {key for (key, _), seen in within_model.items() if len(seen) > 1}
        self.swept = [key for key in self.varying if key in chosen or not key.startswith("model.")]
        """Those of them that do not just follow from `model=`."""

    def of(self, settings: Settings, keys: Sequence[str] | None = None) -> Settings:
        """Return a run's values of the swept keys, or of `keys`."""
        found: Settings = {}
        files = self._files.of(settings)
        for key in self.swept if keys is None else keys:
            if key in files:
                found[key] = files[key]
            elif key in (defaults := self._defaults[_choice(settings, key)]):
                found[key] = settings.get(key, defaults[key])
        return found

    def group(self, settings: Settings) -> Settings:
        """Return the swept values that decide which verdict a run belongs to."""
        return {key: value for key, value in self.of(settings).items() if key not in self._within}

    def name(self, settings: Settings) -> str:
        return describe({"rank": settings["rank"], "seed": settings["seed"]} | self.of(settings))

    def _comparable(self, settings: Settings) -> Settings:
        """Keep what decides a result, with each file under one name that follows its contents."""
        known = dict(settings)
        for choice in {
            _choice(settings, group) for group in ("model", "task", "optimizer", "trainer")
        }:
            known |= {k: v for k, v in self._defaults[choice].items() if k not in settings}
        known |= self._files.of(settings)
        return deciding({key: value for key, value in known.items() if not key.endswith(SHA)})


class _FileNames:
    """Labels are shared, so they name no folder. A hash tells two files of one name apart."""

    def __init__(self, runs: Sequence[Settings]) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._marks: dict[tuple[str, str], set[str]] = defaultdict(set)
        for settings in runs:
            for key in file_keys(settings):
                mark = _mark(settings, key)
                name = self._names.setdefault((key, mark), PurePath(settings[key]).name)
                self._marks[key, name].add(mark)

    def of(self, settings: Settings) -> dict[str, str]:
        return {key: self._name(key, settings) for key in file_keys(settings)}

    def _name(self, key: str, settings: Settings) -> str:
        mark = _mark(settings, key)
        name = self._names.get((key, mark), PurePath(settings[key]).name)
        return f"{name} ({mark})" if len(self._marks[key, name]) > 1 else name


def _mark(settings: Settings, key: str) -> str:
    if sha := settings.get(key + SHA):
        return f"contents {sha[:8]}"
    return f"path {hashlib.sha256(os.fsencode(settings[key])).hexdigest()[:8]}"


def _choice(settings: Settings, key: str) -> tuple[str, str]:
    """Return the group that a key belongs to, and what the run chose in that group."""
    group = "task" if key in TASK_SIZES else key.partition(".")[0]
    return group, settings[group] if group in ("model", "task", "optimizer") else ""


def describe(settings: Settings) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in settings.items())


def in_common(runs: Sequence[Settings]) -> Settings:
    """Return the keys that have one value in all of the runs."""
    return {
        key: value
        for key, value in (runs[0] if runs else {}).items()
        if all(key in settings and settings[key] == value for settings in runs)
    }


def subject(runs: Sequence[Settings]) -> str:
    """Name the models, the tasks and the data of some runs.

    >>> subject([{"model": "gla", "task": "mqar"}, {"model": "kda", "task": "mqar"}])
    'model=gla,kda task=mqar'
    """
    keys = ("model", "task", "task.path", "task.corpus")
    files = _FileNames(runs)
    runs = [run | files.of(run) for run in runs]
    values = {key: dict.fromkeys(show(run[key]) for run in runs if run.get(key)) for key in keys}
    return describe({key: ",".join(own) for key, own in values.items() if own})


def sort_key(settings: Settings) -> list[tuple[str, float, str]]:
    """Order numbers by size and the rest as text."""
    return [
        (key, value, "") if isinstance(value, int | float) else (key, 0, show(value))
        for key, value in settings.items()
    ]
