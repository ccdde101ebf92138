"""Refuses to report on a model that the audit does not reproduce."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from minrank.errors import MinrankError
from minrank.pretrained.attention import Heads, cut_to, watched
from minrank.pretrained.losses import window_losses
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.projections import Projections
from minrank.pretrained.windows import Batch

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
