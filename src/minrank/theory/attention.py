"""Attention as a mixer: the matrix M(X) in the output M(X) X V."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Scores = Float[Tensor, "... n n"]
Keys = Bool[Tensor, "... 1 n"] | None
"""The positions that may be attended to, or None for all."""

_VECTOR_WIDTH = 16


def softmax_mixer(scores: Scores, causal: bool, keys: Keys = None) -> Scores:
    """Return the softmax of each row. Scores carry no 1/sqrt(rank), so ranks nest exactly."""
    if keys is not None:
        # Finite, so that a padded position with nothing to see gets no NaN.
        scores = scores.masked_fill(~keys, torch.finfo(scores.dtype).min)
    if causal:
        scores = scores.masked_fill(_later(scores), -torch.inf)
    if scores.is_cpu and scores.shape[-1] < _VECTOR_WIDTH:
        # Rows shorter than a CPU's vector take five times as long as the same work across rows.
        return scores.movedim(-1, 0).softmax(0).movedim(0, -1).contiguous()
    return scores.softmax(-1)


def linear_mixer(scores: Scores, causal: bool, keys: Keys = None) -> Scores:
    """Return the scores divided by the sequence length."""
    if keys is not None:
        scores = scores.masked_fill(~keys, 0.0)
    if causal:
        scores = scores.masked_fill(_later(scores), 0.0)
    return scores / scores.shape[-1]


def _later(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


MIXERS = {"softmax": softmax_mixer, "linear_qk": linear_mixer}
