"""Losses of the original model and its cuts. Each is measured once for a fit, and then stored."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict
from functools import partial
from typing import Any

from jaxtyping import Float
from torch import Tensor

from minrank.pretrained.attention import cut_to
from minrank.pretrained.losses import Loss, model_losses
from minrank.shrink.files import Method, Row
from minrank.shrink.fit import Fit
from minrank.shrink.folding import swapped
from minrank.shrink.stages import Tensors, identify
from minrank.shrink.texts import Part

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
