"""What a model really takes: the bytes in its cache, its weights, and the time to decode."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

import torch

from minrank.pretrained.losses import cache_of
from minrank.shrink.files import Row

CACHED_TOKENS, BATCH, LARGEST_CACHE = 900, 16, 10**9
_STEPS = 6


def sizes_of(model: Any) -> Row:
    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    cache = cache_of(model.base_model(token, use_cache=True))
    return {
        "cache_bytes_per_token": sum(c.keys.nbytes + c.values.nbytes for c in cache.layers),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "weight_bytes": sum(weight.nbytes for weight in model.parameters()),
    }


def timed_cache_bytes(bytes_per_token: int) -> int:
    """Return the size of the largest cache that `decoding_speeds` gives the original model."""
    return _largest_batch(CACHED_TOKENS, bytes_per_token) * CACHED_TOKENS * bytes_per_token


def _largest_batch(cached: int, bytes_per_token: int) -> int:
    return max(1, min(BATCH, LARGEST_CACHE // (cached * bytes_per_token)))


def decoding_speeds(
    original: Any, shrunk: Any, longest: int, advance: Callable[[int], object]
) -> list[Row]:
    """Time both models on one sequence, and on as large a batch as a bounded cache allows."""
    cached = max(1, min(CACHED_TOKENS, longest - 2 * _STEPS))
    largest = _largest_batch(cached, sizes_of(original)["cache_bytes_per_token"])
    rows = []
    for batch in sorted({1, largest}):
        before, after = seconds_a_step([original, shrunk], batch, cached)
        rows.append(
            {
                "batch": batch,
                "cached_tokens": cached,
                "tokens_per_second_before": batch / before,
                "tokens_per_second_after": batch / after,
                "speedup": before / after,
            }
        )
        advance(1)
    return rows


@torch.no_grad()
def seconds_a_step(
    models: Sequence[Any],
    batch: int,
    cached: int,
    steps: int = _STEPS,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """Return each model's median time to decode a token. They take turns, and so share any noise."""
    prompt = torch.arange(cached, device=models[0].device)[None] % models[0].config.vocab_size
    token, states = prompt[:, -1:].expand(batch, 1), []
    for model in models:
        output = model.base_model(prompt, use_cache=True)
        cache = cache_of(output)
        cache.batch_repeat_interleave(batch)
        states.append({name: cache for name, value in output.items() if value is cache})
    times: list[list[float]] = [[] for _ in models]
    for _ in range(1 + steps):
        for model, state, own in zip(models, states, times, strict=True):
            started = clock()
            # Reading a number waits for the device.
            model(token, use_cache=True, **state).logits[0, 0, 0].item()
            own.append(clock() - started)
    return [median(own[1:]) for own in times]
