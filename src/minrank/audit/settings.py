"""What an audit is asked to do."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from minrank.limits import Count, NonNegative, Seed

Context = Annotated[int, Field(ge=8, le=10**6)]
Sharing = Literal["group", "head"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    """A null follows from the model, except that null `tokens` means all of the text."""

    ranks: list[Count] | Count | None = None
    loss_budget: NonNegative | None = None
    share: Sharing | None = None
    context: Context | None = None
    tokens: Count | None = 8192
    device: str = "auto"
    dtype: Precision = "float32"
    seed: Seed = 0
