"""Weights that make the batches of one step add up to one large batch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from minrank.models.base import as_split
from minrank.tasks.base import scored_counts


def scored_positions(batch: Any) -> Tensor:
    """Return what a batch's loss is a mean over. Batches of a user's own form count alike."""
    is_ours = isinstance(batch, Mapping | Sequence)
    split = as_split(batch) if is_ours else {}
    if not isinstance(split.get("y"), Tensor):
        return torch.ones(())
    return scored_counts(split).sum()


def shares(counts: Sequence[Tensor]) -> Tensor:
    """Return each batch's share of its step, along the first axis."""
    stacked = torch.stack(list(counts)).cpu().double()
    return stacked / stacked.sum(0).clamp(min=1)
