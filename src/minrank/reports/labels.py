"""Which settings differ between the runs of a sweep, and short names for them."""

import json
from collections import defaultdict
from collections.abc import Sequence

from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.config.spec import SHA, RunSpec


class Labels:
    def __init__(self, runs: Sequence[Settings], effort: Sequence[str] = ()) -> None:
        """`effort` names keys that, like the seed, vary within one verdict."""
        self._within = ("rank", "seed", *effort)
        self._paths: dict[tuple[str, str], str] = {}
        self._contents: dict[str, set[str]] = defaultdict(set)
        for settings in runs:
            for key in settings:
                if key + SHA in settings:
                    path = self._paths.setdefault((key, settings[key + SHA]), settings[key])
                    self._contents[path].add(settings[key + SHA])
        values: dict[str, set[str]] = defaultdict(set)
        for settings in runs:
            for key, value in self._comparable(settings).items():
                nested = isinstance(value, list | dict)
                values[key].add(json.dumps(value, sort_keys=True) if nested else repr(value))
        varying = [key for key, seen in values.items() if len(seen) > 1]
        self.swept = [
            key
            for key in varying
            if not (key.endswith("._target_") and key.partition(".")[0] in varying)
        ]
        """The keys that take more than one value."""

    def of(self, settings: Settings) -> Settings:
        """Return a run's values of the swept keys."""
        needed = (name for key in self.swept for name in (key, key + SHA) if name in settings)
        comparable = self._comparable({name: settings[name] for name in needed})
        return {key: comparable[key] for key in self.swept if key in comparable}

    def group(self, settings: Settings) -> Settings:
        """Return the swept values that decide which verdict a run belongs to."""
        return {key: value for key, value in self.of(settings).items() if key not in self._within}

    def name(self, settings: Settings) -> str:
        return describe({"rank": settings["rank"], "seed": settings["seed"]} | self.of(settings))

    def _comparable(self, settings: Settings) -> Settings:
        """Keep what decides a result, with each file under one name that follows its contents."""
        identity = RunSpec(settings).identity
        kept = {
            k: v
            for k, v in settings.items()
            if (k in identity or v is None) and not k.endswith(SHA)
        }
        for key in settings:
            if sha := settings.get(key + SHA):
                path = self._paths[key, sha]
                kept[key] = (
                    f"{path} (contents {sha[:8]})" if len(self._contents[path]) > 1 else path
                )
        return kept


def describe(settings: Settings) -> str:
    return " ".join(f"{key}={show(value)}" for key, value in settings.items())


def sort_key(settings: Settings) -> list[tuple[str, float, str]]:
    """Order numbers by size and the rest as text."""
    return [
        (key, value, "") if isinstance(value, int | float) else (key, 0, show(value))
        for key, value in settings.items()
    ]
