"""What training tells whoever is watching."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Stepped:
    run_id: str
    step: int


@dataclass(frozen=True)
class Finished:
    run_id: str


Event = Stepped | Finished | str
"""A string is a note for the log."""

Emit = Callable[[Event], None]
