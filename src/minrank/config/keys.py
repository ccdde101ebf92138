"""Refuses mistyped keys and sizes at once. The constructors check them fully, after torch is imported."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from minrank.config.catalog import Settings, known_keys
from minrank.config.overrides import check_count
from minrank.config.run_settings import CODE, SHA
from minrank.config.schema import check_value, show, unread_key
from minrank.errors import MinrankError
from minrank.limits import Count, Seed


def refuse_unknown_keys(points: Iterable[Settings], allowed: Collection[str] = ()) -> None:
    """Raise for a key that no class of these points can take, as far as conf/ tells."""
    keys: dict[str, None] = {}
    open_groups = {"optimizer", "hydra"}
    for point in points:
        keys |= dict.fromkeys(point)
        open_groups |= {group for group in ("model", "task", "logger") if _is_users(point, group)}
    for key in keys:
        if key in known_keys() or key in allowed or key.endswith(("._target_", SHA, CODE)):
            continue
        if key.partition(".")[0] not in open_groups:
            raise unread_key(key, "", ())


def _is_users(point: Settings, group: str) -> bool:
    """A hybrid also takes the keys of the mixers that it names."""
    target = str(point.get(f"{group}._target_"))
    return not target.startswith("minrank.") or bool(point.get(f"{group}.mixers"))


def check_sizes(axes: Mapping[str, Sequence[Any]], sweeping: bool) -> None:
    for key, values in axes.items():
        if len(values) > 1 and not sweeping:
            listed = ",".join(map(show, values[:8]))
            raise MinrankError(f"{key}={listed} is a list of values. Add -m to sweep over it.")
        if len(values) > 1 and key.startswith("hydra"):
            raise MinrankError(f"{key} is one for a whole sweep. Give it a single value.")
        if not values:
            raise MinrankError(f"{key} has no values to sweep. A range(a,b) stops before b.")
    check_count(math.prod(map(len, axes.values())))
    for key, annotation in (("rank", Count), ("seed", Seed)):
        for value in axes.get(key, []):
            if value is not None and "${" not in str(value):
                check_value(key, value, annotation)
