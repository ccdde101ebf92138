"""What a shrink is asked to do."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from minrank.audit.settings import Context, Precision
from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Seed, Whole

Kept = Annotated[float, Field(gt=0, le=1)]
"""A share of the whole key-value cache."""
Sharing = Literal["layer", "head"]
Parts = Literal["both", "keys"]


@dataclass(frozen=True, kw_only=True)
class ShrinkSettings:
    """`shrink_model` explains each."""

    cache: Kept | None = None
    loss_budget: Positive | None = None
    share: Sharing = "layer"
    parts: Parts = "both"
    distill_steps: Whole = 0
    distill_lr: Positive = 0.003
    curve: list[Kept] | Kept | None = None
    context: Context | None = None
    tokens: Count | None = 16384
    device: str = "auto"
    dtype: Precision = "float32"
    seed: Seed = 0

    def __post_init__(self) -> None:
        if (self.cache is None) == (self.loss_budget is None):
            raise MinrankError(
                "Give exactly one of cache=, the share of the cache to keep, and loss_budget=, the "
                "nats that may be added. For example: cache=0.5"
            )
        if self.distill_lr != ShrinkSettings.distill_lr and not self.distill_steps:
            raise MinrankError(
                "distill_lr does nothing without distill_steps. Add those, or remove it."
            )
