"""Attention as a mixer: the matrix M(X) in the output M(X) X V."""

import torch
from jaxtyping import Float
from torch import Tensor


def softmax_mixer(scores: Float[Tensor, "... n n"], causal: bool) -> Float[Tensor, "... n n"]:
    """Return the softmax of each row. Scores carry no 1/sqrt(rank), so ranks nest exactly."""
    if causal:
        scores = scores.masked_fill(_later(scores), -torch.inf)
    return scores.softmax(-1)


def linear_mixer(scores: Float[Tensor, "... n n"], causal: bool) -> Float[Tensor, "... n n"]:
    """Return the scores divided by the sequence length."""
    if causal:
        scores = scores.masked_fill(_later(scores), 0.0)
    return scores / scores.shape[-1]


def _later(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


MIXERS = {"softmax": softmax_mixer, "linear_qk": linear_mixer}
