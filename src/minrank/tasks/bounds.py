"""How a task proves things about a model without knowing which model it is."""

from dataclasses import dataclass
from typing import Literal

EQUIVARIANT = "equivariant"
"""Permuting the input's positions permutes the output's."""

FIXED_MIXER = "fixed mixer"
"""The output is A X V, for one matrix A of rank at most `rank`."""

NONNEGATIVE_KERNEL = "nonnegative kernel"
"""One normalised head of `rank` features with a nonnegative kernel, and a readout affine in it."""

LOW_RANK_OUTPUT = "low-rank output"
"""A sequence's outputs, as a matrix, have rank at most `rank`."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a built model is, as far as theorems care."""

    rank: int
    classes: frozenset[str] = frozenset()
    family: Literal["softmax", "linear_qk", "fixed_operator"] | None = None
    """The family of `minrank predict` whose rank is this model's, if any."""
    transcript_bits: int | None = None
    """All the bits that pass between tokens, if nothing else does."""


@dataclass(frozen=True, kw_only=True)
class Bound:
    """What is known of a class of models on a task, with no training."""

    name: str
    limit: float | None = None
    """The best value of the criterion's metric that a model with these traits can reach."""
    exact: bool = True
    """False if the limit holds in expectation, so that a held-out sample may pass it by chance."""
    lower_bound: int | None = None
    """No smaller rank can solve the task."""
    constructed_rank: int | None = None
    """Known weights of this rank solve the task."""
