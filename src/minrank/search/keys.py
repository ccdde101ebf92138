"""The `find.*` keys."""

from dataclasses import dataclass
from typing import Literal

from minrank.limits import Count, Positive

SearchMethod = Literal["descent", "bracket"]

SizeKey = Literal[
    "rank", "model.heads", "model.value_size", "model.layers", "model.width", "model.window"
]


@dataclass(frozen=True, kw_only=True)
class SearchKeys:
    key: SizeKey = "rank"
    method: SearchMethod | None = None
    max_rank: Count | None = None
    max_runs: Count = 120
    max_minutes: Positive | None = None
    seeds: Count | None = None
    predict: bool = True
    predicted_rank: Count | None = None
