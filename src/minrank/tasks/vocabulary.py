"""Decides which words a model knows, and lets training meet the token for all others."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minrank.data.layout import Dataset, Part

# Ids with gaps are a tokenizer's, and so stand for words, if this many occur just once.
_MANY_RARE = 100
# The share of training sequences that should hold the unknown token.
_UNKNOWN_SHARE = 0.1
_STAND_INS = 32


@dataclass(frozen=True)
class Vocabulary:
    known: Tensor
    """The ids that get a token of their own. The unknown token follows them."""
    hidden_at: np.ndarray
    """For each sequence, how far along it training reads a word as unknown: under 1, or NaN."""

    def hide(self, x: Tensor, rows: np.ndarray) -> Tensor:
        """Put the unknown token into the model's inputs for these rows. Padding is -1."""
        words = (x >= 0).cumsum(1)
        place = (torch.from_numpy(self.hidden_at[rows, None]) * words[:, -1:]).floor() + 1
        return x.masked_fill((words == place) & (x >= 0), len(self.known))


def fit_vocabulary(data: Dataset, train: Part, seed: int) -> Vocabulary | None:
    """Return None for vectors, and for ids that are a closed set of symbols.

    Words that occur once are most like those that training never saw, so they are the unknown ones.
    Where they are few, one word is also hidden in some of the sequences.
    """
    ids, is_text = data.tokens, data.token_names is not None
    if ids is None or (not is_text and ids[-1] == len(ids) - 1):
        return None
    counts = _counts(ids, train)
    if not is_text and (counts == 1).sum() < _MANY_RARE:
        return None
    known = counts > 1 if (counts > 1).sum() > 1 else torch.ones_like(ids, dtype=torch.bool)
    missing = round(_UNKNOWN_SHARE * len(train.rows)) - int(counts[~known].sum())
    rng, hidden_at = np.random.default_rng(seed), np.full(len(train.x), np.nan)
    chosen = rng.permutation(train.rows)[: max(missing, 0 if counts[~known].any() else 1)]
    hidden_at[chosen] = rng.random(len(chosen))
    return Vocabulary(ids[known], hidden_at)


def stand_ins(ids: Tensor, train: Part) -> Tensor:
    """Return a few of the model's tokens, each about as often as training has it."""
    totals = _counts(ids, train).cumsum(0)
    return torch.searchsorted(totals / totals[-1], (torch.arange(_STAND_INS) + 0.5) / _STAND_INS)


def _counts(ids: Tensor, part: Part) -> Tensor:
    counts = torch.zeros_like(ids)
    for rows in part.chunks():
        places = torch.searchsorted(ids, part.attended_inputs(rows).long())
        counts += places.bincount(minlength=len(ids))
    return counts
