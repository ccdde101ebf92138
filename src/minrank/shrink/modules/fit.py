"""Each head's best directions, from one pass with gradients over the training set.

They are those of `directions.py`. For keys, G is the queries' second moment. For values, C is the
covariance of the head's output, and G the second moment of the gradient of the model's output there.
"""

from collections.abc import Sequence
from functools import cache
from typing import Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from minrank.data.batches import users_code
from minrank.errors import MinrankError
from minrank.pretrained.job import StageBar
from minrank.shrink.directions import Directions, best_directions
from minrank.shrink.fit import Stages
from minrank.shrink.modules.batches import Batch, BatchSet
from minrank.shrink.modules.finding import HALVES, Attention, Operand, Role
from minrank.shrink.modules.folding import HeadMaps
from minrank.shrink.modules.model import TrainedModule
from minrank.shrink.modules.watching import WatchedPass

Method = Literal["fitted", "weights", "channels"]
"""The truncation that is saved; the SVD of the weights, with no data; and the largest channels."""
Moments = Float[Tensor, "units d d"]


class HeadFit:
    def __init__(
        self,
        model: TrainedModule,
        train: BatchSet,
        has_logits: bool,
        seed: int,
        stages: Stages,
        progress_bar: StageBar,
    ) -> None:
        self.model, self.has_logits = model, has_logits
        self.sums = sums = stages.read("moments") or {}
        done = int(sums.get("batches", 0))
        if done == len(train):
            progress_bar.say("The fit in this out is used again.")
        else:
            stage = "resuming the fit" if done else "fitting"
            progress_bar.stage(stage, sum(train.counts[done:]), "example")
        for index in range(done, len(train)):
            self._add_batch(
                train[index], torch.Generator().manual_seed(seed + (index << 32) + index)
            )
            sums["batches"] = torch.tensor(index + 1)
            if stages.due() or index + 1 == len(train):
                stages.write("moments", sums)
            progress_bar.advance(train.counts[index])
        self._directions = cache(self._find_directions)

    def maps(self, sizes: Sequence[int], method: Method = "fitted") -> list[HeadMaps]:
        """Truncate each layer's heads to its size. What is no larger than that stays as it is."""
        found: list[HeadMaps] = [{} for _ in sizes]
        for index, (layer, size) in enumerate(zip(self.model.layers, sizes, strict=True)):
            for first, second in (half for half in HALVES if size < layer.sizes[half[0]]):
                pairs = [own.narrow(size) for own in self._directions(index, second, method)]
                down, up = map(torch.stack, zip(*pairs, strict=True))
                found[index] |= {first: up.float(), second: down.mT.float()}
                if first == "outputs":
                    mean = self._moments(index, "outputs")[1][..., None]
                    lost = (mean - up @ (down @ mean))[..., 0].float()
                    found[index]["offset"] = 0 * lost if method == "weights" else lost
        return found

    def _find_directions(self, layer: int, role: Role, method: Method) -> list[Directions]:
        if role == "keys":
            metric, covariance = self._moments(layer, "queries")[0], self._moments(layer, "keys")[0]
        else:
            metric, (squares, mean) = (
                self._moments(layer, "gradients")[0],
                self._moments(layer, "outputs"),
            )
            covariance = squares - mean[:, :, None] * mean[:, None]
        if method == "channels":
            metric, covariance = (x.diagonal(0, 1, 2).diag_embed() for x in (metric, covariance))
        operands = self.model.layers[layer].operands
        half = next([operands[own] for own in half] for half in HALVES if half[1] == role)
        # Rotary queries and keys have no weights of their own, so the baseline gets the fit's.
        if method == "weights" and all(own.projection for own in half):
            metric, covariance = map(_weight_moments, half)
        # Where no gradient arrives, as behind a detach, every direction counts alike.
        plain = torch.eye(metric.shape[-1], dtype=torch.float64)
        pairs = zip(covariance, metric, strict=True)
        return [best_directions(c, (g / g.trace() if g.any() else plain)[None]) for c, g in pairs]

    def _moments(self, layer: int, name: str) -> tuple[Moments, Float[Tensor, "units d"]]:
        """Return the second moment, and the mean."""
        count, total, squares = (
            self.sums[f"{layer}.{name}.{own}"] for own in ("count", "sum", "squares")
        )
        count = count.clamp(min=1)[:, None]
        return squares / count[..., None], total / count

    def _add_batch(self, batch: Batch, generator: torch.Generator) -> None:
        watched = WatchedPass(self.model, batch, gradients=True)
        ends = [use.operands[role] for use in watched.uses for role in ("outputs", "values")]
        with torch.enable_grad(), users_code(f"No gradient passes through {self.model.name}"):
            probes = [
                (own * self._slope(own.detach(), generator)).sum()
                for prediction in watched.predictions()
                for own in prediction.by_example(watched.outputs)
            ]
            slopes = torch.autograd.grad(
                torch.stack(probes).sum(),
                [watched.seen[own] for own in ends],
                materialize_grads=True,
            )
        gradients = dict(zip(ends, slopes, strict=True))
        for index, layer in enumerate(self.model.layers):
            for use in layer.uses:
                self._add_attention(index, use, watched.seen, gradients)
        if not all(own.isfinite().all() for own in self.sums.values()):
            raise MinrankError(
                f"{self.model.name} gives values or gradients that are not finite on the batch "
                f"{self.model.exported.describe(batch.inputs)}. Check the data for NaN and for "
                "sequences that are all padding, or convert the model to float32."
            )

    def _slope(
        self, output: Float[Tensor, "positions width"], generator: torch.Generator
    ) -> Tensor:
        """Draw a direction of the output. Its square's mean is how much a small change there counts."""
        signs = (2 * torch.randint(2, output.shape, generator=generator) - 1).to(output.device)
        if not self.has_logits:
            return signs / output.numel() ** 0.5
        root = curvature_root(output)
        slope = root * signs - output.float().softmax(-1) * (root * signs).sum(-1, keepdim=True)
        # The likeliest class's entry is the difference of two large numbers. The entries sum to 0.
        top = output.argmax(-1, keepdim=True)
        slope = slope.scatter(-1, top, 0)
        return slope.scatter(-1, top, -slope.sum(-1, keepdim=True)) / len(output) ** 0.5

    def _add_attention(
        self, layer: int, use: Attention, seen: dict[Operand, Tensor], slopes: dict[Operand, Tensor]
    ) -> None:
        """No gradient reaches padding, nor any other position that the output does not depend on."""
        outputs, values = use.operands["outputs"], use.operands["values"]
        asking, read = (
            own.layout.by_head(slopes[own] != 0).any(3).any(0) for own in (outputs, values)
        )
        for name, operand, x, counted in [
            ("queries", use.operands["queries"], seen, asking),
            ("keys", use.operands["keys"], seen, read),
            ("outputs", outputs, seen, asking),
            ("gradients", outputs, slopes, asking),
        ]:
            by_head = operand.layout.by_head(x[operand].detach()).cpu().double()
            if counted.shape != by_head.shape[1:3] or not counted.any():
                counted = torch.ones(by_head.shape[1:3], dtype=torch.bool)
            if name == "keys" and use.centred:
                by_head = by_head - _sequence_means(by_head, counted.cpu())
            self._add(f"{layer}.{name}", operand, by_head[:, counted.cpu()])

    def _add(self, name: str, operand: Operand, x: Float[Tensor, "heads n d"]) -> None:
        count = torch.full(x.shape[:1], x.shape[1], dtype=torch.float64)
        for kind, own in {"count": count, "sum": x.sum(1), "squares": x.mT @ x}.items():
            self.sums[f"{name}.{kind}"] = self.sums.get(f"{name}.{kind}", 0) + _by_unit(
                operand, own
            )


def curvature_root(logits: Tensor) -> Tensor:
    """Return the root of each probability, scaled so that the divergence's curvature has trace 1.

    Unscaled, a confident classifier's few doubtful examples would decide everything.
    """
    chances = logits.float().softmax(-1)
    others = chances.scatter(-1, logits.argmax(-1, keepdim=True), 0)
    rest = others.sum(-1, keepdim=True)
    trace = rest * (1 - rest) + (others * (1 - others)).sum(-1, keepdim=True)
    return (chances / trace.clamp(min=1e-30)).sqrt()


def _sequence_means(x: Float[Tensor, "heads b n d"], counted: Bool[Tensor, "b n"]) -> Tensor:
    total = torch.where(counted[..., None], x, 0).sum(2, keepdim=True)
    return total / counted.sum(1).clamp(min=1)[:, None, None]


def _by_unit(operand: Operand, by_head: Tensor) -> Tensor:
    assert operand.units is not None
    total = by_head.new_zeros(int(operand.units.max()) + 1, *by_head.shape[1:])
    return total.index_add(0, operand.units, by_head)


def _weight_moments(operand: Operand) -> Moments:
    assert operand.projection is not None
    weight = operand.projection.weight.detach().cpu().double()
    rows = (weight.transpose(0, 1) if operand.place is None else weight).flatten(1)[operand.rows]
    return _by_unit(operand, rows @ rows.mT)
