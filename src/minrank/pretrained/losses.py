"""What a truncation adds to the loss, the search for a loss budget, and the checks before both."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from minrank.errors import MinrankError
from minrank.pretrained.attention import ByHead, inputs_of, watched
from minrank.pretrained.files import Row
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import IGNORED, TokenBatch
from minrank.verdicts.intervals import Sample, upper_margin

AnySize = TypeVar("AnySize", int, float)

_BLOCKS = 8
# In standard deviations. A few windows can all lack the large losses that real text has.
_LEAST_UNSEEN = 2.0
# Scored at once. A second copy of all the logits would be the audit's largest array.
_POSITIONS = 16
# The loss in nats, and the logits relative to their spread. Half precision rounds this much itself.
ROUNDING = {torch.float64: 1e-3, torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.1}
# Between unit vectors. A wrong split gives about 1.4.
_DIRECTION_TOLERANCE = 0.1


@dataclass(frozen=True, kw_only=True)
class Loss:
    loss: float
    increase: float
    """Over the original model, on the same windows."""
    standard_error: float | None
    """Of the increase. None for a single window."""
    upper_limit: float | None = None
    """The true increase is under this with 95% confidence. None for a single window."""

    @classmethod
    def of(
        cls,
        losses: Float[Tensor, "windows"],
        original: Float[Tensor, "windows"],
        elsewhere: Float[Tensor, "others"] | None = None,
    ) -> "Loss":
        """Take the windows in the order of their text.

        `elsewhere` is the increase on other windows. It shows rare losses that these may lack.
        """
        change = (losses - original).numpy()
        loss, increase, count = losses.mean().item(), float(change.mean()), len(change)
        if count < 2 or not math.isfinite(increase):
            return cls(loss=loss, increase=increase, standard_error=None)
        unseen = [_LEAST_UNSEEN * change.std(ddof=1)]
        if elsewhere is not None:
            unseen += (elsewhere - elsewhere.mean()).tolist()
        if not np.isfinite(unseen).all():
            return cls(loss=loss, increase=increase, standard_error=None, upper_limit=math.inf)
        # Neighbouring windows share a topic, so they are also taken as a few blocks.
        samples = (
            replace(Sample.of(change), elsewhere=np.array(unseen)),
            Sample.of(change, np.arange(count) * _BLOCKS // count),
        )
        error = max(float(own.deviations.std(ddof=1)) / math.sqrt(own.groups) for own in samples)
        limit = increase + max(map(upper_margin, samples))
        return cls(loss=loss, increase=increase, standard_error=error, upper_limit=limit)

    @property
    def at_most(self) -> float:
        return self.increase if self.upper_limit is None else self.upper_limit

    def safely_within(self, budget: float) -> bool:
        """A search stops at the edge of the budget, where other text would overshoot half the time."""
        return self.at_most <= budget


class BudgetSearch:
    """Finds the smallest size whose added loss is safely within a budget, and keeps its trials."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.trials: dict[tuple[object, ...], Row] = {}

    def passes(self, loss: Loss, **trial: object) -> bool:
        """Judge the loss of what `trial` describes. It replaces an earlier trial of the same."""
        passed = loss.safely_within(self.budget)
        self.trials[tuple(trial.values())] = trial | asdict(loss) | {"passed": passed}
        return passed

    def smallest(
        self, sizes: Sequence[AnySize], *tests: Callable[[AnySize], bool]
    ) -> AnySize | None:
        """Bisect rising `sizes` by the first test. Each later one is costlier, and may ask for more."""
        found = bisect_left(sizes, True, key=tests[0])
        for test in tests[1:]:
            # Most often it asks for none.
            if found < len(sizes) and not test(sizes[found]):
                found = bisect_left(sizes, True, found + 1, key=test)
        return sizes[found] if found < len(sizes) else None


def require_a_limit(budget: float | None, validation_windows: int, context: int) -> None:
    if budget is not None and validation_windows < 2:
        raise MinrankError(
            f"loss_budget needs eight windows of context={context}, since one validation window "
            "shows nothing of its error. Give more text, raise tokens, or lower context."
        )


def window_losses(logits: Tensor, batch: TokenBatch, causal: bool) -> Float[Tensor, "b"]:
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
    model: Any, batches: Iterable[TokenBatch], causal: bool, advance: Callable[[int], object]
) -> Float[Tensor, "windows"]:
    # Small tensors kept from batch to batch would pin the freed logits in the heap.
    losses: list[float] = []
    for batch in batches:
        logits = model(batch.inputs, use_cache=False).logits
        losses += window_losses(logits, batch, causal).tolist()
        del logits
        advance(len(batch.inputs))
    return torch.tensor(losses, dtype=torch.float64)


def cache_bytes(model: Any) -> tuple[int, int]:
    """Return what one token's keys, and its values, take in a real cache."""
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    layers = cache_of(model.base_model(token, use_cache=True)).layers
    return sum(own.keys.nbytes for own in layers), sum(own.values.nbytes for own in layers)


def cache_of(output: Any) -> Any:
    """The field that holds a model's cache has changed its name between releases."""
    return next(value for value in output.values() if hasattr(value, "layers"))


def check_unchanged(
    loaded: LoadedModel, batch: TokenBatch, changes: Iterable[AbstractContextManager[object]]
) -> dict[str, float]:
    """Return how far the model moves inside any of `changes`, and refuse more than rounding."""
    own = loaded.model(batch.inputs, labels=batch.labels, use_cache=False)
    expected = own.logits.float()
    found = {"loss_difference": 0.0, "logit_difference": 0.0}
    tolerance = ROUNDING[loaded.model.dtype]
    for change in changes:
        with change:
            logits = loaded.model(batch.inputs, use_cache=False).logits
        loss = window_losses(logits, batch, loaded.family.causal).mean().item()
        loss = abs(loss - own.loss.item())
        spread = expected.std(-1).mean().clamp(min=1e-12)
        apart = (logits.float().sub_(expected).std(-1).mean() / spread).item()
        if not (loss <= tolerance and apart <= tolerance):
            raise _mismatch(
                loaded,
                f"at full rank its loss is off by {loss:.2g} and its logits by {apart:.2g} of "
                f"their spread, where {tolerance:g} is allowed",
            )
        found = {k: max(v, new) for (k, v), new in zip(found.items(), (loss, apart), strict=True)}
    return found | {"tolerance": tolerance}


def check_weights(loaded: LoadedModel, batch: TokenBatch) -> None:
    """Rebuild queries and keys from the weights as read, at position 0, where nothing rotates."""

    def compare(layer: int, queries: ByHead, keys: ByHead, mask: Tensor | None) -> None:
        maps = loaded.family.score_weights(loaded.layers[layer])
        for own, (weight, bias) in zip((queries, keys), maps, strict=True):
            rebuilt = weight.float() @ inputs[layer][0][0, 0].float() + bias
            apart = normalize(rebuilt.flatten(), dim=0) - normalize(own[0, :, 0].flatten(), dim=0)
            by_head = normalize(rebuilt, dim=-1) - normalize(own[0, :, 0], dim=-1)
            # A norm rescales each head; a head of zeros has no direction. Either test suffices.
            if min(apart.norm(), by_head.norm(dim=-1).max()) > _DIRECTION_TOLERANCE:
                raise _mismatch(loaded, f"layer {layer}'s weights do not give its queries and keys")

    with inputs_of(loaded.layers) as inputs, watched(loaded, compare):
        loaded.model.base_model(batch.inputs[:1, :2], use_cache=False)
    if len(inputs) != len(loaded.layers):
        raise _mismatch(loaded, "some of its attention layers did not run")


def _mismatch(loaded: LoadedModel, cause: str) -> MinrankError:
    exact = loaded.model.dtype.itemsize >= 4
    fix = "This variant of the model is not supported." if exact else "Use dtype=float32."
    return MinrankError(f"minrank cannot reproduce {loaded.name}: {cause}. {fix}")
