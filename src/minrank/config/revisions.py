"""The settings that minrank derives, to tell a run from one that other code made of the same keys."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from minrank.config.catalog import Settings
from minrank.config.code.targets import own_targets
from minrank.config.run_settings import CODE, CODE_GROUPS, TASK_SIZES, identifying

Current = Mapping[str, str | None]
"""For each subject that has had a revision, the one that the latest command had."""

# For each revision, whether it follows from another key.
_SUBJECTS: dict[str, Callable[[str], bool]] = {
    "task.revision": lambda key: key.startswith("task.") or key in TASK_SIZES,
    "trainer.revision": lambda key: (
        key in ("trainer.callbacks", "trainer.accumulate_grad_batches", "trainer.precision")
    ),
}
DERIVED = (*(f"{group}.{CODE}" for group in CODE_GROUPS), *_SUBJECTS)


def subject(settings: Settings, key: str) -> str:
    """Return a name that is equal for the runs which get one value of a derived key from one code."""
    if follows := _SUBJECTS.get(key):
        own: object = {
            k: v for k, v in identifying(settings).items() if follows(k) and k not in DERIVED
        }
    else:
        own = own_targets(settings, key.partition(".")[0])
    return f"{key} {hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:16]}"


def outdated_key(settings: Settings, current: Current) -> str | None:
    """Return a derived key in which a run differs from what the latest command would make of it."""
    recorded = {name.partition(" ")[0] for name in current}
    for key in (key for key in DERIVED if key in recorded):
        if current.get(subject(settings, key), settings.get(key)) != settings.get(key):
            return key
    return None


def why_superseded(settings: Settings, key: str) -> str:
    group, _, name = key.partition(".")
    if name == CODE and key not in settings:
        return f"the {CODE_GROUPS[group]}'s code was not recorded then"
    if name == CODE:
        return f"the {CODE_GROUPS[group]}'s code has changed"
    return f"minrank has corrected {'the training' if group == 'trainer' else 'the task'}"


def without_implied(runs: Sequence[Settings]) -> list[Settings]:
    """Drop each derived key that tells no runs apart which their other keys do not."""
    implied = set()
    for key in (key for key in DERIVED if any(key in settings for settings in runs)):
        values = defaultdict(set)
        for settings in runs:
            values[subject(settings, key)].add(repr(settings.get(key)))
        if all(len(seen) == 1 for seen in values.values()):
            implied.add(key)
    return [{k: v for k, v in settings.items() if k not in implied} for settings in runs]
