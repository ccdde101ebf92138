"""The whole shrink of one model: choose a fraction, build and save the model, and measure it."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.pretrained.attention import truncated
from minrank.pretrained.files import Row, TensorsByName, identify
from minrank.pretrained.job import PretrainedJob
from minrank.pretrained.losses import (
    BudgetSearch,
    Loss,
    cache_bytes,
    cache_of,
    check_unchanged,
    check_weights,
    model_losses,
)
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import TEST, TRAIN, VALIDATION
from minrank.shrink.distillation import distil
from minrank.shrink.files import CurveMethod, ShrinkFindings, ShrinkSettings, checksums
from minrank.shrink.fit import CacheFit, Stages, smallest_fraction
from minrank.shrink.layers import load_pretrained, save_shrunk, swapped
from minrank.shrink.quantised import QuantisedCache
from minrank.shrink.texts import Texts, WindowSet, with_long

Subject = Callable[[], AbstractContextManager[Any]]
"""Gives the model to measure. It is called only if the losses are not stored yet."""

SEARCH_STEPS = 64
"""A loss budget is searched for among the multiples of 1 / SEARCH_STEPS."""
CACHED_TOKENS, BATCH, LARGEST_CACHE = 900, 16, 10**9
_STEPS = 6


@torch.no_grad()
def shrink_and_measure(
    job: PretrainedJob, texts: Texts, settings: ShrinkSettings, stages: Stages, folder: Path
) -> ShrinkFindings:
    """Save the shrunk model in `folder`. Its figures are those of the model read back from there."""
    loaded, progress_bar = job.loaded, job.progress_bar
    # As users load it: the speed to beat is that of the fused kernels.
    loaded.model.set_attn_implementation("sdpa")
    check_weights(loaded, texts.train.batch([0]))
    fit = CacheFit(loaded, texts.train, settings, stages, progress_bar)
    check = stages.once(f"check_{settings.share}_{settings.parts}", partial(_check_whole, fit))
    scores = ShrinkScorer(fit)
    fraction, search = (settings.cache, []) if settings.cache else _search(scores, texts)

    layers, distillation = fit.layers(fraction, refined=True), None
    fit.forget_activations()
    if settings.distill_steps:
        layers, distillation = _fine_tune(scores, layers, fraction, texts)
    sizes = list(_sizes(loaded, layers))
    progress_bar.say("saving the model")
    with swapped(loaded, layers):
        save_shrunk(loaded.model, layers, job.tokenizer, folder)
    del layers
    files = checksums(folder)
    shrunk = load_pretrained(folder, device=loaded.model.device)
    saved = partial(scores.of_model, files, partial(nullcontext, shrunk))

    progress_bar.stage("testing", 2 * sum(len(split) for _, split in texts.tests))
    losses = [
        _loss_row(name, split, saved(split), settings.loss_budget, name == texts.tests[0][0])
        for name, split in texts.tests
    ]
    before, after = sizes_of(loaded.model), sizes_of(shrunk)
    cache = after["cache_bytes_per_token"] / before["cache_bytes_per_token"]

    test = texts.tests[0][1]
    bits = _by_bits(scores, shrunk, files, test)
    first = min(len(test), max(8, len(test) // 2))
    curve = _curve(scores, test, first)
    if curve:
        curve.insert(0, _curve_row("saved", cache, saved(test, first=first)))
    progress_bar.stage("timing", 2, "run")
    speed = decoding_speeds(loaded.model, shrunk, loaded.longest_context, progress_bar.advance)
    chosen_on = len(texts.validation) if search or distillation else 0
    windows = {TRAIN: len(texts.train), VALIDATION: chosen_on, TEST: len(test), "curve": first}
    return ShrinkFindings(
        cache=cache,
        confirmed=all(row["within_budget"] for row in losses) if search else None,
        losses=losses,
        bits=bits,
        curve=curve,
        sizes=sizes,
        speed=speed,
        before=before,
        after=after,
        search=search,
        distillation=distillation,
        tokens={split: count * test.context for split, count in windows.items()},
        check={name: value.item() for name, value in sorted(check.items())},
        files=files,
    )


class ShrinkScorer:
    """Measures the original model and each truncation once for a fit, and stores the losses."""

    def __init__(self, fit: CacheFit) -> None:
        self.fit, self.loaded = fit, fit.loaded

    def of_model(
        self,
        name: object,
        subject: Subject,
        split: WindowSet,
        first: int | None = None,
        elsewhere: WindowSet | None = None,
    ) -> Loss:
        """`name` is all that decides the model. With `first`, only so many windows count.

        The limit also allows for the rare losses of the windows `elsewhere`.
        """
        original = partial(self.losses, "original", partial(nullcontext, self.loaded.model))
        counted = WindowSet(split.places[:first], split.context)
        whole = self.fit.stages.read(_stage(name, split)) if first else None
        losses = self.losses(name, subject, counted) if whole is None else whole["losses"]
        others = self.losses(name, subject, elsewhere) - original(elsewhere) if elsewhere else None
        order = counted.text_order()
        return Loss.of(losses[order], original(split)[order], others)

    def of_layers(
        self, name: object, build: Callable[[], list[Any]], split: WindowSet, **options: Any
    ) -> Loss:
        return self.of_model(name, lambda: swapped(self.loaded, build()), split, **options)

    def of_fraction(self, fraction: float, split: WindowSet, **options: Any) -> Loss:
        name = ["fitted", self.fit.settings.share, self.fit.settings.parts, fraction]
        return self.of_layers(name, partial(self.fit.layers, fraction), split, **options)

    def baselines(self, fraction: float, split: WindowSet, first: int) -> Iterator[Row]:
        """Truncations that need no gradients, as near `fraction` as their ranks allow.

        Truncating keys alone keeps over half the cache. Below that, the plain SVD takes values too.
        """
        joined, size, keys = self.fit.joined, self.loaded.head_size, self.fit.keys
        rank = max(round(2 * fraction * joined), 1)
        both = rank <= joined
        kept = rank if both else rank - joined
        method: CurveMethod = "plain_both" if both else "plain_keys"
        build = partial(self.fit.plain_layers, kept, both)
        loss = self.of_layers([method, kept], build, split, first=first)
        yield _curve_row(method, rank / (2 * joined), loss)
        if (mean_rank := round((2 * fraction - 1) * size)) >= 1:
            subject = partial(truncated, self.loaded, keys, keys.allot(mean_rank))
            loss = self.of_model(["audit", mean_rank], subject, split, first)
            yield _curve_row("audit", (1 + mean_rank / size) / 2, loss)

    def losses(self, name: object, subject: Subject, split: WindowSet) -> Float[Tensor, "windows"]:
        def measure() -> TensorsByName:
            with subject() as model:
                advance = self.fit.progress_bar.advance
                return {"losses": model_losses(model, split.batches(), True, advance)}

        return self.fit.stages.once(_stage(name, split), measure)["losses"]


def _stage(name: object, split: WindowSet) -> str:
    return f"losses_{identify(name, split.digest())}"


def _curve_row(method: CurveMethod, cache: float, loss: Loss) -> Row:
    return {"method": method, "cache": cache, **asdict(loss)}


def _check_whole(fit: CacheFit) -> TensorsByName:
    """Refuse a model that changes when it is rebuilt with its whole cache."""
    found = check_unchanged(fit.loaded, fit.split.batch([0]), [swapped(fit.loaded, fit.layers(1))])
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}


def _search(scores: ShrinkScorer, texts: Texts) -> tuple[float, list[Row]]:
    """Return the smallest fraction that is safely within the budget, and the trials that found it."""
    fit, budget = scores.fit, scores.fit.settings.loss_budget
    assert budget is not None
    least = math.ceil(smallest_fraction(fit.loaded, fit.settings) * SEARCH_STEPS)
    fractions = [step / SEARCH_STEPS for step in range(least, SEARCH_STEPS)]
    search, (validation, *longer) = BudgetSearch(budget), with_long(texts.validation)

    def passes(split: WindowSet, elsewhere: WindowSet | None, fraction: float) -> bool:
        loss = scores.of_fraction(fraction, split, elsewhere=elsewhere)
        return search.passes(loss, cache=fraction, context=split.context)

    trials = len(validation) * (1 + round(math.log2(SEARCH_STEPS)))
    fit.progress_bar.stage(
        "choosing a fraction", trials + 2 * sum(map(len, [texts.train, *longer]))
    )
    tests = [(validation, None), *((own, None) for own in longer), (validation, texts.train)]
    found = search.smallest(fractions, *(partial(passes, *test) for test in tests))
    rows = list(search.trials.values())
    if found is None:
        largest = [row for row in rows if row["cache"] == fractions[-1]]
        needed = max((row["upper_limit"] or row["increase"] for row in largest), default=math.inf)
        raise MinrankError(
            f"No smaller cache stays within loss_budget={budget:g}: even keeping "
            f"{1 - 1 / SEARCH_STEPS:.0%} may add {needed:.2g} nat. Raise loss_budget, or give cache= "
            "instead. The same out reuses the fit."
        )
    return found, rows


def _fine_tune(
    scores: ShrinkScorer, layers: list[Any], fraction: float, texts: Texts
) -> tuple[list[Any], Row]:
    """Distil `layers`, and keep the outcome if it is better on the validation set."""
    fit, settings, test = scores.fit, scores.fit.settings, texts.tests[0][1]
    start = ["refined", settings.share, settings.parts, fraction]
    used = texts.distil.drawn(settings.distill_steps, settings.seed)
    end = identify(start, settings.distill_steps, settings.distill_lr, used.digest())

    def measure(name: object, stage: str) -> list[Loss]:
        fit.progress_bar.stage(stage, len(texts.validation) + len(test))
        return [scores.of_layers(name, lambda: layers, split) for split in (texts.validation, test)]

    valid_before, before = measure(start, "measuring before distillation")
    distil(fit.loaded, layers, used, settings, fit.stages, f"distilled_{end}", fit.progress_bar)
    valid_after, after = measure(end, "measuring after distillation")
    kept = valid_after.loss < valid_before.loss
    return layers if kept else fit.layers(fraction, refined=True), {
        "steps": settings.distill_steps,
        "tokens": len(used) * used.context,
        "before": asdict(before),
        "after": asdict(after),
        "kept": kept,
    }


def _curve(scores: ShrinkScorer, split: WindowSet, first: int) -> list[Row]:
    settings = scores.fit.settings
    assert isinstance(settings.curve, list)
    if not settings.curve:
        return []
    # A search has cost enough passes already, so the fraction that it chose gets no baselines.
    fractions = sorted({*settings.curve, settings.cache or 1} - {1})
    passes = sum(3 if fraction > 0.5 else 2 for fraction in fractions)
    scores.fit.progress_bar.stage("comparing methods", first * passes)
    rows = []
    for fraction in fractions:
        rows.append(
            _curve_row("fitted", fraction, scores.of_fraction(fraction, split, first=first))
        )
        rows += [row for row in scores.baselines(fraction, split, first) if row not in rows]
    return rows


def _by_bits(scores: ShrinkScorer, shrunk: Any, name: object, split: WindowSet) -> list[Row]:
    """Both models with caches of 16, 8 and 4 bits. At 16 a model is measured as it is."""
    original, order = scores.loaded.model, split.text_order()
    scores.fit.progress_bar.stage("quantising the cache", 4 * len(split))
    sizes, losses = {}, {}
    for label, own, model, head_size in [
        ("original", "original", original, scores.loaded.head_size),
        ("shrunk", name, shrunk, None),
    ]:
        for bits in (16, 8, 4):
            quantised = QuantisedCache(model, bits, head_size)
            stage, subject = (own, model) if bits == 16 else ([own, bits], quantised)
            sizes[label, bits] = quantised.bytes_per_token
            losses[label, bits] = scores.losses(stage, partial(nullcontext, subject), split)[order]
    rows = []
    for (label, bits), found in losses.items():
        under = Loss.of(losses["shrunk", 16], found).upper_limit
        rows.append(
            {
                "model": label,
                "bits": bits,
                "bytes_per_token": sizes[label, bits],
                "of_16_bit": sizes[label, bits] / sizes["original", 16],
                **asdict(Loss.of(found, losses["original", 16])),
                "over_shrunk_low": under and -under,
                "over_shrunk_high": Loss.of(found, losses["shrunk", 16]).upper_limit,
            }
        )
    return rows


def _loss_row(name: str, split: WindowSet, loss: Loss, budget: float | None, own_text: bool) -> Row:
    """The search has already bounded the loss on the text that it chose on, and on no other."""
    judged = loss.increase if own_text else loss.at_most
    return {
        "text": name,
        "context": split.context,
        "tokens": len(split) * split.context,
        "original_loss": loss.loss - loss.increase,
        **asdict(loss),
        "within_budget": None if budget is None else judged <= budget,
    }


def _sizes(loaded: LoadedModel, layers: list[Any]) -> Iterator[Row]:
    joined = loaded.key_heads * loaded.head_size
    for index, layer in enumerate(layers):
        if "latent" in layer.sizes:
            full = 2 * joined if layer.both else joined
            yield {"layer": index, "latent_size": layer.sizes["latent"], "full_size": full}
            continue
        for head, (keys, values) in enumerate(zip(layer.key_sizes, layer.value_sizes, strict=True)):
            sizes = {"key_size": keys, "value_size": values, "full_size": loaded.head_size}
            yield {"layer": index, "head": head, **sizes}


def sizes_of(model: Any) -> Row:
    return {
        "cache_bytes_per_token": sum(cache_bytes(model)),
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
    largest = _largest_batch(cached, sum(cache_bytes(original)))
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
