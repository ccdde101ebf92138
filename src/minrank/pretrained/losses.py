"""Held-out losses of a model, whole and cut."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from minrank.audit.files import CutMethod
from minrank.errors import MinrankError
from minrank.pretrained.attention import Heads, Projections, Ranks, cut_to, watched
from minrank.pretrained.model import AuditedModel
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


_METHODS: tuple[CutMethod, ...] = ("allotted", "whitened")


def choose_cut(score: Callable[[CutMethod, int], Loss], size: int, budget: float) -> dict[str, Any]:
    """Bisect on the mean rank, allotted and uniform. The smaller rank wins, then the lower loss."""
    trials: dict[tuple[CutMethod, int], Loss] = {}

    def fits(method: CutMethod, rank: int) -> bool:
        if rank == size:
            return True
        if (method, rank) not in trials:
            trials[method, rank] = score(method, rank)
        return trials[method, rank].safely_within(budget)

    def smallest(method: CutMethod, fitting: int) -> int:
        return 1 + bisect_left(range(1, fitting), True, key=lambda rank: fits(method, rank))

    rank = smallest("allotted", size)
    if rank > 1 and fits("whitened", rank - 1):
        rank = smallest("whitened", rank - 1)
    method: CutMethod = "whitened"
    if rank < size:
        method = min((m for m in _METHODS if fits(m, rank)), key=lambda m: trials[m, rank].loss)
    return {
        "method": method,
        "rank": rank,
        "trials": [{"method": m, "rank": r, **asdict(loss)} for (m, r), loss in trials.items()],
    }


# The loss in nats, and the logits relative to their spread. Half precision rounds this much itself.
_TOLERANCE = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
# Between unit vectors. A wrong split gives about 1.4.
_DIRECTION_TOLERANCE = 0.1


def check_full_rank(
    audited: AuditedModel, batch: Batch, fitted: Mapping[str, Projections]
) -> dict[str, float]:
    """Compare the model's own logits and loss with those of each cut that drops nothing."""
    cuts = (cut_to(audited, own, own.uniform(audited.head_size)) for own in fitted.values())
    return check_unchanged(audited, batch, cuts)


def check_unchanged(
    audited: AuditedModel, batch: Batch, cuts: Iterable[AbstractContextManager[None]]
) -> dict[str, float]:
    """Return how far the model moves inside any of `cuts`, and refuse more than rounding."""
    own = audited.model(batch.inputs, labels=batch.labels, use_cache=False)
    expected = own.logits.float()
    found = {"loss_difference": 0.0, "logit_difference": 0.0}
    tolerance = _TOLERANCE[audited.model.dtype]
    for cut in cuts:
        with cut:
            logits = audited.model(batch.inputs, use_cache=False).logits
        loss = window_losses(logits, batch, audited.family.causal).mean().item()
        loss = abs(loss - own.loss.item())
        spread = expected.std(-1).mean().clamp(min=1e-12)
        apart = (logits.float().sub_(expected).std(-1).mean() / spread).item()
        if not (loss <= tolerance and apart <= tolerance):
            raise _mismatch(
                audited,
                f"at full rank its loss is off by {loss:.2g} and its logits by {apart:.2g} of "
                f"their spread, where {tolerance:g} is allowed",
            )
        found = {k: max(v, new) for (k, v), new in zip(found.items(), (loss, apart), strict=True)}
    return found | {"tolerance": tolerance}


def check_weights(audited: AuditedModel, batch: Batch) -> None:
    """Rebuild queries and keys from the weights as read, at position 0, where nothing rotates."""
    inputs: dict[int, Tensor] = {}

    def keep(layer: int, module: Any, arguments: tuple, options: dict) -> None:
        inputs[layer] = (arguments[0] if arguments else options["hidden_states"])[0, 0].float()

    def compare(layer: int, queries: Heads, keys: Heads, mask: Tensor | None) -> None:
        maps = audited.family.score_weights(audited.layers[layer])
        for own, (weight, bias) in zip((queries, keys), maps, strict=True):
            rebuilt = weight.float() @ inputs[layer] + bias
            apart = normalize(rebuilt.flatten(), dim=0) - normalize(own[0, :, 0].flatten(), dim=0)
            by_head = normalize(rebuilt, dim=-1) - normalize(own[0, :, 0], dim=-1)
            # A norm rescales each head; a head of zeros has no direction. Either test suffices.
            if min(apart.norm(), by_head.norm(dim=-1).max()) > _DIRECTION_TOLERANCE:
                raise _mismatch(
                    audited, f"layer {layer}'s weights do not give its queries and keys"
                )

    hooks = [
        layer.register_forward_pre_hook(partial(keep, index), with_kwargs=True)
        for index, layer in enumerate(audited.layers)
    ]
    try:
        with watched(audited, compare):
            audited.model.base_model(batch.inputs[:1, :2], use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    if len(inputs) != len(audited.layers):
        raise _mismatch(audited, "some of its attention layers did not run")


def _mismatch(audited: AuditedModel, cause: str) -> MinrankError:
    exact = audited.model.dtype.itemsize >= 4
    fix = "This variant of the model is not supported." if exact else "Use dtype=float32."
    return MinrankError(f"minrank cannot reproduce {audited.name}: {cause}. {fix}")
