"""The whole shrink of one model: choose a share, build and save the model, and measure it."""

import math
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.pretrained.attention import cut_to
from minrank.pretrained.job import ProgressBar
from minrank.pretrained.losses import Loss, cache_of, check_unchanged, check_weights, model_losses
from minrank.pretrained.model import AuditedModel
from minrank.shrink.distillation import distil
from minrank.shrink.files import Findings, Method, Row, ShrinkSettings, checksums
from minrank.shrink.fit import Fit, Stages, Tensors, identify, smallest_share
from minrank.shrink.layers import load_pretrained, save_shrunk, swapped
from minrank.shrink.texts import Part, Texts, with_long

Subject = Callable[[], AbstractContextManager[Any]]
"""Gives the model to measure. It is called only if the losses are not stored yet."""


class Scores:
    def __init__(self, fit: Fit) -> None:
        self.fit, self.audited = fit, fit.audited

    def of_model(
        self, name: object, part: Part, subject: Subject, first: int | None = None
    ) -> Loss:
        """`name` is all that decides the model. With `first`, only so many windows count."""
        original = self._losses("original", part, partial(nullcontext, self.audited.model))
        counted = Part(part.places[:first], part.context)
        whole = self.fit.stages.read(_stage(name, part)) if first else None
        losses = self._losses(name, counted, subject) if whole is None else whole["losses"]
        order = counted.text_order()
        return Loss.of(losses[order], original[order])

    def of_layers(
        self, name: object, part: Part, build: Callable[[], list[Any]], first: int | None = None
    ) -> Loss:
        @contextmanager
        def subject() -> Iterator[Any]:
            with swapped(self.audited, build()):
                yield self.audited.model

        return self.of_model(name, part, subject, first)

    def of_share(self, share: float, part: Part, first: int | None = None) -> Loss:
        name = ["fitted", self.fit.settings.share, self.fit.settings.parts, share]
        return self.of_layers(name, part, partial(self.fit.layers, share), first)

    def baselines(self, share: float, part: Part, first: int) -> Iterator[Row]:
        """Cuts that need no gradients, as near `share` as their ranks allow.

        A cut of the keys alone keeps over half the cache. Below that, the plain SVD takes values too.
        """
        joined, size = self.fit.joined, self.audited.head_size
        rank = round(2 * share * joined)
        both = rank <= joined
        kept = max(rank, 1) if both else rank - joined
        method: Method = "plain_both" if both else "plain_keys"
        loss = self.of_layers(
            [method, kept], part, partial(self.fit.plain_layers, kept, both), first
        )
        yield curve_row(method, max(rank, 1) / (2 * joined), loss)
        if (mean_rank := round((2 * share - 1) * size)) >= 1:

            @contextmanager
            def subject() -> Iterator[Any]:
                with cut_to(self.audited, self.fit.keys, self.fit.keys.allot(mean_rank)):
                    yield self.audited.model

            loss = self.of_model(["audit", mean_rank], part, subject, first)
            yield curve_row("audit", (1 + mean_rank / size) / 2, loss)

    def _losses(self, name: object, part: Part, subject: Subject) -> Float[Tensor, "windows"]:
        def measure() -> Tensors:
            with subject() as model:
                advance = self.fit.progress_bar.advance
                return {"losses": model_losses(model, part.batches(), True, advance)}

        return self.fit.stages.once(_stage(name, part), measure)["losses"]


def _stage(name: object, part: Part) -> str:
    return f"losses_{identify(name, part.digest())}"


def curve_row(method: Method, cache: float, loss: Loss) -> Row:
    return {"method": method, "cache": cache, **asdict(loss)}


SEARCH_STEPS = 64
"""A loss budget is searched for among the multiples of 1 / SEARCH_STEPS."""


@torch.no_grad()
def shrink_and_measure(
    audited: AuditedModel,
    tokenizer: Any,
    texts: Texts,
    settings: ShrinkSettings,
    stages: Stages,
    folder: Path,
    progress_bar: ProgressBar,
) -> Findings:
    """Save the shrunk model in `folder`. Its figures are those of the model read back from there."""
    # As users load it: the speed to beat is that of the fused kernels.
    audited.model.set_attn_implementation("sdpa")
    check_weights(audited, texts.fit.batch([0]))
    fit = Fit(audited, texts.fit, settings, stages, progress_bar)
    check = stages.once(f"check_{settings.share}_{settings.parts}", partial(_check_whole, fit))
    scores = Scores(fit)
    share, search = (settings.cache, []) if settings.cache else _search(scores, texts.choose)

    layers, distillation = fit.layers(share, refined=True), None
    fit.forget_activations()
    if settings.distill_steps:
        layers, distillation = _recover(scores, layers, share, texts)
    sizes = list(_sizes(audited, layers))
    progress_bar.say("saving the model")
    with swapped(audited, layers):
        save_shrunk(audited.model, layers, tokenizer, folder)
    del layers
    files = checksums(folder)
    shrunk = load_pretrained(folder, device=audited.model.device)
    saved = partial(scores.of_model, files, subject=partial(nullcontext, shrunk))

    progress_bar.stage("testing", 2 * sum(len(part) for _, part in texts.tests))
    losses = [
        _loss_row(name, part, saved(part), settings.loss_budget, name == texts.tests[0][0])
        for name, part in texts.tests
    ]
    before, after = sizes_of(audited.model), sizes_of(shrunk)
    cache = after["cache_bytes_per_token"] / before["cache_bytes_per_token"]

    held_out = texts.tests[0][1]
    first = min(len(held_out), max(8, len(held_out) // 2))
    curve = _curve(scores, held_out, first)
    if curve:
        curve.insert(0, curve_row("saved", cache, saved(held_out, first=first)))
    progress_bar.stage("timing", 2, "run")
    speed = decoding_speeds(audited.model, shrunk, audited.longest_context, progress_bar.advance)
    chosen_on = len(texts.choose) if search or distillation else 0
    windows = {"fit": len(texts.fit), "choose": chosen_on, "test": len(held_out), "curve": first}
    return Findings(
        cache=cache,
        confirmed=all(row["within_budget"] for row in losses) if search else None,
        losses=losses,
        curve=curve,
        sizes=sizes,
        speed=speed,
        before=before,
        after=after,
        search=search,
        distillation=distillation,
        tokens={role: count * held_out.context for role, count in windows.items()},
        check={name: value.item() for name, value in sorted(check.items())},
        files=files,
    )


def _check_whole(fit: Fit) -> Tensors:
    """Refuse a model that changes when it is rebuilt with its whole cache."""
    found = check_unchanged(fit.audited, fit.part.batch([0]), [swapped(fit.audited, fit.layers(1))])
    return {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}


def _search(scores: Scores, choose: Part) -> tuple[float, list[Row]]:
    """Return the smallest share that is safely within the budget, and the trials that found it."""
    fit, budget = scores.fit, scores.fit.settings.loss_budget
    assert budget is not None
    least = smallest_share(fit.audited, fit.settings)
    shares = [step / SEARCH_STEPS for step in range(math.ceil(least * SEARCH_STEPS), SEARCH_STEPS)]
    trials: dict[tuple[float, int], Loss] = {}

    def passes(part: Part, share: float) -> bool:
        trials[share, part.context] = loss = scores.of_share(share, part)
        return loss.safely_within(budget)

    parts = with_long(choose)
    expected = len(choose) * (1 + round(math.log2(SEARCH_STEPS))) + 2 * len(parts[-1])
    fit.progress_bar.stage("choosing a share", expected)
    # The longer context can only ask for more, and often asks for none.
    found = bisect_left(shares, True, key=partial(passes, parts[0]))
    if len(parts) > 1 and found < len(shares) and not passes(parts[1], shares[found]):
        found = bisect_left(shares, True, found + 1, key=partial(passes, parts[1]))
    if found == len(shares):
        needed = max(
            (trial.at_most for (share, _), trial in trials.items() if share == shares[-1]),
            default=math.inf,
        )
        raise MinrankError(
            f"No smaller cache stays within loss_budget={budget:g}: even keeping "
            f"{1 - 1 / SEARCH_STEPS:.0%} may add {needed:.2g} nat. Raise loss_budget, or give cache= "
            "instead. The same out reuses the fit."
        )
    rows = [
        {"cache": share, "context": context, **asdict(loss), "passed": loss.safely_within(budget)}
        for (share, context), loss in trials.items()
    ]
    return shares[found], rows


def _recover(
    scores: Scores, layers: list[Any], share: float, texts: Texts
) -> tuple[list[Any], Row]:
    """Distil `layers`, and keep the outcome if it is better on the choosing text."""
    fit, settings, held_out = scores.fit, scores.fit.settings, texts.tests[0][1]
    start = ["refined", settings.share, settings.parts, share]
    used = texts.distil.drawn(settings.distill_steps, settings.seed)
    end = identify(start, settings.distill_steps, settings.distill_lr, used.digest())

    def measure(name: object, stage: str) -> list[Loss]:
        fit.progress_bar.stage(stage, len(texts.choose) + len(held_out))
        return [scores.of_layers(name, part, lambda: layers) for part in (texts.choose, held_out)]

    chosen_before, before = measure(start, "measuring before distillation")
    distil(fit.audited, layers, used, settings, fit.stages, f"distilled_{end}", fit.progress_bar)
    chosen_after, after = measure(end, "measuring after distillation")
    kept = chosen_after.loss < chosen_before.loss
    return layers if kept else fit.layers(share, refined=True), {
        "steps": settings.distill_steps,
        "tokens": len(used) * used.context,
        "before": asdict(before),
        "after": asdict(after),
        "kept": kept,
    }


def _curve(scores: Scores, part: Part, first: int) -> list[Row]:
    settings = scores.fit.settings
    assert isinstance(settings.curve, list)
    if not settings.curve:
        return []
    # A search has cost enough passes already, so the share that it chose gets no baselines.
    shares = sorted({*settings.curve, settings.cache or 1} - {1})
    cuts = sum(3 if share > 0.5 else 2 for share in shares)
    scores.fit.progress_bar.stage("comparing cuts", first * cuts)
    rows = []
    for share in shares:
        rows.append(curve_row("fitted", share, scores.of_share(share, part, first)))
        rows += [row for row in scores.baselines(share, part, first) if row not in rows]
    return rows


def _loss_row(name: str, part: Part, loss: Loss, budget: float | None, held_out: bool) -> Row:
    """The search has already bounded the loss on the text that it chose on, and on no other."""
    judged = loss.increase if held_out else loss.at_most
    return {
        "text": name,
        "context": part.context,
        "tokens": len(part) * part.context,
        "original_loss": loss.loss - loss.increase,
        **asdict(loss),
        "within_budget": None if budget is None else judged <= budget,
    }


def _sizes(audited: AuditedModel, layers: list[Any]) -> Iterator[Row]:
    joined = audited.key_heads * audited.head_size
    for index, layer in enumerate(layers):
        if "latent" in layer.sizes:
            full = 2 * joined if layer.both else joined
            yield {"layer": index, "latent_size": layer.sizes["latent"], "full_size": full}
            continue
        for head, (keys, values) in enumerate(zip(layer.key_sizes, layer.value_sizes, strict=True)):
            sizes = {"key_size": keys, "value_size": values, "full_size": audited.head_size}
            yield {"layer": index, "head": head, **sizes}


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
