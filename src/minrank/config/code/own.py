"""The user's code that a run's settings name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from minrank.config.catalog import Settings
from minrank.config.code.fingerprint import Fingerprint, fingerprint
from minrank.config.run_settings import CODE, CODE_GROUPS, own_targets, package_of, users_configs
from minrank.constructors import resolve

_held: ContextVar[dict[tuple[str, ...], Fingerprint | None] | None] = ContextVar(
    "held", default=None
)


@contextmanager
def code_held() -> Iterator[None]:
    """Look at each piece of code once, so that nothing which training does can change a run's id."""
    before = _held.get()
    token = _held.set({} if before is None else before)
    try:
        yield
    finally:
        _held.reset(token)


def _fingerprint(settings: Mapping[str, Any], group: str) -> Fingerprint | None:
    targets, held = own_targets(settings, group), _held.get()
    held = {} if held is None else held
    if targets not in held:
        roots = []
        for target in targets:
            with suppress(Exception):  # Whatever builds it says why it cannot be imported.
                roots.append(resolve(target))
        packages = set(map(package_of, targets))
        held[targets] = fingerprint(roots, packages) if roots else None
    return held[targets]


def code_of(settings: Mapping[str, Any], group: str) -> str | None:
    """Return the hash of the user's code in a group, as this process has it."""
    found = _fingerprint(settings, group)
    return found.code if found else None


def codes(settings: Mapping[str, Any]) -> Settings:
    """Return the hash that the settings hold for each group with a user's code."""
    return {group: code for group in CODE_GROUPS if (code := settings.get(f"{group}.{CODE}"))}


def source_files(settings: Settings) -> dict[str, str]:
    """Return what it takes to repeat a run: the user's modules and YAML files, by relative path."""
    found = (_fingerprint(settings, group) for group in codes(settings))
    modules = {name: text for own in found if own for name, text in own.files.items()}
    return modules and modules | users_configs


def has_changed(stored: Mapping[str, Any], group: str) -> bool:
    """Whether the source is no longer the stored one. Computed values that it reads are left to the probe."""
    before = codes(stored).get(group)
    return bool(before) and source_hash(before) != source_hash(code_of(stored, group))


def source_hash(code: object) -> str:
    return str(code).partition("-")[0]
