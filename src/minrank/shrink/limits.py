"""What a shrink can tell from a model's shape alone, before its weights are fetched."""

from dataclasses import replace

import torch

from minrank.errors import MinrankError
from minrank.pretrained.inputs import context_of
from minrank.pretrained.loading import require_room
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.windows import BATCH_TOKENS
from minrank.shrink.fit import STORED_TOKENS, smallest_share
from minrank.shrink.footprint import timed_cache_bytes
from minrank.shrink.settings import ShrinkSettings
from minrank.shrink.texts import LONGER

_CURVES = {"both": [0.25, 0.5, 0.625, 0.75], "keys": [0.625, 0.75, 0.875]}


def settle(settings: ShrinkSettings, audited: AuditedModel) -> ShrinkSettings:
    """Fill in what follows from the model, and refuse what it cannot do."""
    if not audited.family.causal:
        raise MinrankError(
            f"{audited.name} is an encoder, and has no cache to shrink. Give a causal language "
            "model, or measure this one with `minrank audit`."
        )
    least = smallest_share(audited, settings)
    curve = [settings.curve] if isinstance(settings.curve, float) else settings.curve
    for key, share in [("cache", settings.cache), *(("curve", share) for share in curve or [])]:
        if share is not None and share < least:
            why = (
                "the values are half of it"
                if settings.parts == "keys"
                else f"one number for each {settings.share}"
            )
            if settings.parts == "both" and settings.share == "head":
                why = "one key and one value for each head"
            raise MinrankError(
                f"{key}={share:g} is less than the {least:.4g} of its cache that {audited.name} must "
                f"keep with share={settings.share} parts={settings.parts} ({why}). Raise it."
            )
    if curve is None:
        curve = [share for share in _CURVES[settings.parts] if share >= least]
    return replace(
        settings,
        curve=sorted(set(curve)),
        context=context_of(audited, settings.context, settings.tokens),
        device=str(audited.model.device),
        dtype=str(audited.model.dtype).removeprefix("torch."),  # type: ignore[arg-type]
    )


def vet(settings: ShrinkSettings, device: torch.device, empty: AuditedModel) -> None:
    on_device, on_host = memory_needed(settle(settings, empty), empty)
    what, fix = (
        f"Shrinking {empty.name}",
        "Use dtype=bfloat16, a lower context, or a smaller model.",
    )
    if device.type == "cuda":
        require_room(on_device, device, what, fix)
        require_room(on_host, torch.device("cpu"), what, "Use a machine with more memory.")
    else:
        require_room(on_device + on_host, device, what, fix)


def memory_needed(settings: ShrinkSettings, audited: AuditedModel) -> tuple[int, int]:
    """Estimate the peak bytes on the model's device, and those that are always the CPU's."""
    assert settings.context is not None
    config, layers, number = audited.model.config, len(audited.layers), audited.model.dtype.itemsize
    cached, queries = 2 * audited.key_heads * audited.head_size, audited.heads * audited.head_size
    batch = max(BATCH_TOKENS, settings.context)
    # A layer keeps about 24 vectors of the model's width for each token, for the backward pass.
    fitting = batch * (24 * layers * config.hidden_size * number + 3 * 4 * config.vocab_size)
    if settings.distill_steps:
        # The trained layers, their gradients, and Adam's copy and two moments.
        fitting += 5 * 4 * sum(w.numel() for layer in audited.layers for w in layer.parameters())
    longest = min(LONGER * settings.context, audited.longest_context)
    testing = max(
        longest * config.vocab_size * number, 2 * timed_cache_bytes(layers * cached * number)
    )
    on_device = audited.weight_bytes + max(fitting, audited.weight_bytes + testing)
    # A layer's joint covariance is held as sums, as it is saved, and with two sets of directions.
    statistics = 4 * 4 * layers * cached**2 + 4 * 8 * cached**2
    stored = 4 * max(STORED_TOKENS, settings.context) * layers * (queries + 3 * cached // 2)
    return on_device, statistics + stored
