"""The `find.*` keys."""

from dataclasses import dataclass
from typing import Literal

from minrank.limits import Count, Positive

SearchMethod = Literal["descent", "bracket"]


@dataclass(frozen=True, kw_only=True)
class SearchKeys:
    key: str = "rank"
    method: SearchMethod | None = None
    max_rank: Count | None = None
    max_runs: Count = 120
    max_minutes: Positive | None = None
    seeds: Count | None = None
    predict: bool = True
    predicted_rank: Count | None = None
