"""Held-out losses of a model, whole and cut."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from minrank.audit.files import CutMethod
from minrank.errors import MinrankError
from minrank.pretrained.attention import cut_to
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.projections import Projections, Ranks
from minrank.pretrained.windows import IGNORED, Batch, Windows

# Scored at once. A second copy of all the logits would be the audit's largest array.
_POSITIONS = 16
_CONFIDENCE, _BLOCKS = 0.95, 8
# As measured on real text. A few windows that lack the rare large loss also hide their skew.
_LEAST_SKEW = 1.0


@dataclass(frozen=True, kw_only=True)
class Loss:
    loss: float
    increase: float
    """Over the uncut model, on the same windows."""
    standard_error: float | None
    """Of the increase. None for a single window."""
    upper_limit: float | None = None
    """The true increase is under this with 95% confidence. None for a single window."""

    @classmethod
    def of(cls, losses: Float[Tensor, "windows"], uncut: Float[Tensor, "windows"]) -> "Loss":
        """Take the windows in the order of their text."""
        change = (losses - uncut).numpy()
        loss, increase = losses.mean().item(), float(change.mean())
        if len(change) < 2 or not math.isfinite(increase):
            return cls(loss=loss, increase=increase, standard_error=None)
        error, margin = _error_and_margin(change)
        return cls(
            loss=loss, increase=increase, standard_error=error, upper_limit=increase + margin
        )

    @property
    def at_most(self) -> float:
        return self.increase if self.upper_limit is None else self.upper_limit

    def safely_within(self, budget: float) -> bool:
        """A search stops at the edge of the budget, where other text would overshoot half the time."""
        return self.at_most <= budget


def _error_and_margin(values: NDArray[np.float64]) -> tuple[float, float]:
    """Return the standard error of the mean, and how far above it the upper limit lies.

    Neighbouring windows share a topic, so the error is also taken from the means of a few blocks.
    """
    from scipy.special import stdtrit

    count, spread = len(values), float(values.std())
    if spread == 0:
        return 0.0, 0.0
    blocks = np.array([own.mean() for own in np.array_split(values, min(count, _BLOCKS))])
    error = max(float(own.std(ddof=1)) / math.sqrt(len(own)) for own in (values, blocks))
    skew = max(float((((values - values.mean()) / spread) ** 3).mean()), _LEAST_SKEW)
    t = float(stdtrit(len(blocks) - 1, _CONFIDENCE))
    # The first Cornish-Fisher term of Student's t. It overshoots for the t of two or three windows.
    shift = skew * (2 * min(t, 2.5) ** 2 + 1) / (6 * math.sqrt(count))
    return error, (t + shift) * error


def require_a_limit(budget: float | None, choosing_windows: int, context: int) -> None:
    if budget is not None and choosing_windows < 2:
        raise MinrankError(
            f"loss_budget needs eight windows of context={context}, since one to choose on shows "
            "nothing of its error. Give more text, raise tokens, or lower context."
        )


def window_losses(logits: Tensor, batch: Batch, causal: bool) -> Float[Tensor, "b"]:
    labels = batch.labels[:, 1:] if causal else batch.labels
    n = labels.shape[1]
    parts = zip(logits[:, :n].split(_POSITIONS, 1), labels.split(_POSITIONS, 1), strict=True)
    losses = [
        cross_entropy(
            part.flatten(0, 1).float(), wanted.flatten(), ignore_index=IGNORED, reduction="none"
        ).view_as(wanted)
        for part, wanted in parts
    ]
    return torch.cat(losses, 1).cpu().double().sum(1) / (labels != IGNORED).sum(1).cpu()


@torch.no_grad()
def model_losses(
    model: Any, batches: Iterable[Batch], causal: bool, advance: Callable[[int], object]
) -> Float[Tensor, "windows"]:
    # Small tensors kept from batch to batch would pin the freed logits in the heap.
    losses: list[float] = []
    for batch in batches:
        logits = model(batch.inputs, use_cache=False).logits
        losses += window_losses(logits, batch, causal).tolist()
        del logits
        advance(len(batch.inputs))
    return torch.tensor(losses, dtype=torch.float64)


def cache_of(output: Any) -> Any:
    """The field that holds a model's cache has changed its name between releases."""
    return next(value for value in output.values() if hasattr(value, "layers"))


class Scorer:
    """Measures each cut once on each part of the text."""

    def __init__(
        self,
        audited: AuditedModel,
        windows: Windows,
        fitted: Mapping[str, Projections],
        advance: Callable[[int], object],
    ) -> None:
        self.audited, self.windows, self.fitted, self.advance = audited, windows, fitted, advance
        self._known: dict[tuple[str, CutMethod, int], Tensor] = {}

    def ranks(self, method: CutMethod, rank: int) -> Ranks:
        whitened = self.fitted["whitened"]
        return whitened.allot(rank) if method == "allotted" else whitened.uniform(rank)

    def score(self, role: str, method: CutMethod, rank: int) -> Loss:
        losses = self._losses(role, method, rank)
        return Loss.of(losses, self._losses(role, "none", self.audited.head_size))

    def cache_bytes(self, method: CutMethod, rank: int) -> tuple[int, int] | None:
        """Return what a token's keys and values take in a real cache, if the model has one."""
        if not self.audited.family.causal:
            return None
        token = self.windows.batch(self.windows.rows["test"][:1]).inputs[:, :1]
        with self._cut(method, rank):
            output = self.audited.model.base_model(token, use_cache=True)
        cache = cache_of(output)
        return (
            sum(layer.keys.nbytes for layer in cache.layers),
            sum(layer.values.nbytes for layer in cache.layers),
        )

    def _cut(self, method: CutMethod, rank: int) -> AbstractContextManager[None]:
        if method == "none":
            return nullcontext()
        fitted = self.fitted["plain" if method == "plain" else "whitened"]
        return cut_to(self.audited, fitted, self.ranks(method, rank))

    def _losses(self, role: str, method: CutMethod, rank: int) -> Tensor:
        if method == "allotted" and rank in (1, self.audited.head_size):
            method = "whitened"
        if (role, method, rank) not in self._known:
            model, causal = self.audited.model, self.audited.family.causal
            with self._cut(method, rank):
                losses = model_losses(model, self.windows.batches(role), causal, self.advance)
            self._known[role, method, rank] = losses
        return self._known[role, method, rank]
