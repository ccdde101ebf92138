"""What a truncation loses, against the original on the same examples, with a paired interval."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import cosine_similarity

from minrank.data.batches import shapes, users_code
from minrank.data.metrics import Metric, joined
from minrank.errors import MinrankError
from minrank.pretrained.files import Row, TensorsByName, identify
from minrank.pretrained.job import StageBar
from minrank.shrink.fit import Stages
from minrank.shrink.modules.batches import Batch, BatchSet
from minrank.shrink.modules.exporting import Forward
from minrank.shrink.modules.fit import curvature_root
from minrank.shrink.modules.model import TrainedModule
from minrank.shrink.modules.watching import Prediction, WatchedPass
from minrank.verdicts.intervals import Noise, Sample, mean_interval

KEPT_BYTES = 2**28
"""The most that a set's outputs may take. Beyond it, the original runs again for each comparison."""
# With 95% confidence, what never happened among n examples happens to fewer than this many in n.
_UNSEEN = 3

Original = tuple[dict[int, Tensor], list[Prediction]]
"""The original's outputs on a batch, by their places, and how to read them."""


class Scorer:
    """Measures each truncation once on each set, and stores each example's figures."""

    def __init__(
        self,
        model: TrainedModule,
        has_logits: bool,
        metric: Metric | None,
        stages: Stages,
        progress_bar: StageBar,
    ) -> None:
        self.model, self.has_logits, self.metric = model, has_logits, metric
        self.stages, self.progress_bar = stages, progress_bar
        self._kept: dict[tuple[int, int], Original] = {}
        self._kept_bytes = 0

    def cost(self, name: object, build: Callable[[], Forward], split: BatchSet) -> float:
        """Return a smooth measure of the output's movement, which adds up over layers."""
        return self._measured(name, build, split, None)["cost"].mean().item()

    def row(self, name: object, build: Callable[[], Forward], split: BatchSet) -> Row:
        """`name` is all that decides the model. `increase` is what it loses, so less is better."""
        own = self._measured(name, build, split, self.metric)
        moved, groups = own["moved"].numpy(), split.groups(len(own["moved"]))
        similarity = "agreement" if self.has_logits else "cosine"
        row = {"examples": split.examples, "moved": moved.mean().item()}
        row[similarity] = own["alike"].mean().item()
        if self.metric is None:
            values, lost, unseen = (0.0, row["moved"]), Sample.of(moved, groups), 0.0
        else:
            values, lost, unseen = self._paired(self.metric, own, split)
        row |= {"original": values[0], "value": values[1], "increase": lost.estimate}
        if not np.isfinite(lost.deviations).all() or not np.isfinite(lost.estimate):
            return row | {"standard_error": None, "lower_limit": -np.inf, "upper_limit": np.inf}
        interval = mean_interval(lost)
        rare = Noise(source="sequences", count=lost.sequences, below=unseen, above=unseen)
        interval = replace(interval, noises=(*interval.noises, rare))
        spread = float(lost.deviations.std(ddof=1)) if lost.groups > 1 else None
        return row | {
            "standard_error": spread and spread / (1 if lost.resampled else lost.groups**0.5),
            "lower_limit": interval.lower if self.metric else max(interval.lower, 0.0),
            "upper_limit": interval.upper,
        }

    def _paired(
        self, metric: Metric, own: TensorsByName, split: BatchSet
    ) -> tuple[tuple[float, float], Sample, float]:
        """Return both models' metrics, their difference, and a margin for errors that none showed."""
        sign, examples = -1 if metric.higher_is_better else 1, own["examples"].numpy()
        groups = split.groups(int(examples.max()) + 1)[examples]
        base = self.stages.read(self._stage("original", split, metric)) or self._original_scores(
            split
        )
        target, count = base["target"], len(np.unique(groups))
        both = base["prediction"], own["prediction"]
        if not both[1].isfinite().all() and both[0].isfinite().all():
            return (metric(both[0], target), np.nan), Sample.of(np.array([np.nan])), 0.0
        before = metric.checked(both[0], target)
        with users_code(f"The metric {metric.name} cannot take the truncated model's prediction"):
            after, draws = (
                metric(both[1], target),
                [metric.resamples(x, target, groups) for x in both],
            )
        lost = sign * (after - before)
        deviations = sign * (draws[1] - draws[0]) - lost
        sample = Sample(
            estimate=lost, deviations=deviations, resampled=True, sequences=count, groups=count
        )
        return (before, after), sample, _UNSEEN * metric.span(both[0], target) / count

    def _original_scores(self, split: BatchSet) -> TensorsByName:
        pairs = [for_metric(*own, batch) for batch, own in self._originals(split)]
        prediction, target, _ = joined_pairs(pairs)
        scores = {"prediction": prediction, "target": target}
        self.stages.write(self._stage("original", split, self.metric), scores)
        return scores

    def _stage(self, name: object, split: BatchSet, metric: Metric | None) -> str:
        return f"scores_{identify(name, split.digest, metric is not None)}"

    @torch.no_grad()
    def _measured(
        self, name: object, build: Callable[[], Forward], split: BatchSet, metric: Metric | None
    ) -> TensorsByName:
        """Predictions are stored, and not their metric, which another call may change."""

        def measure() -> TensorsByName:
            forward, figures, pairs = build(), [], []
            for (batch, (original, views)), count in zip(
                self._originals(split), split.counts, strict=True
            ):
                outputs = self.model.run(forward, batch)
                by_output = [
                    list(map(self._compare, view.by_example(outputs), view.by_example(original)))  # type: ignore[arg-type]
                    for view in views
                ]
                figures += np.mean(by_output, 0).tolist()
                if metric is not None:
                    pairs.append(for_metric(outputs, views, batch))
                self.progress_bar.advance(count)
            moved, alike, cost, squares = (
                torch.tensor(own, dtype=torch.float64) for own in zip(*figures, strict=True)
            )
            # Relative to each example's own size, one output near zero would decide the mean.
            scale = squares.mean().sqrt().clamp(min=1e-20)
            scores = {"moved": moved / scale, "alike": alike, "cost": cost}
            if metric is not None:
                prediction, _, examples = joined_pairs(pairs)
                scores |= {"prediction": prediction, "examples": torch.from_numpy(examples)}
            return scores

        return self.stages.once(self._stage(name, split, metric), measure)

    def _originals(self, split: BatchSet) -> Iterator[tuple[Batch, Original]]:
        for span, batch in zip(split.spans, split, strict=True):
            if (own := self._kept.get(span)) is None:
                own = original_of(self.model, batch)
                size = sum(x.nbytes for x in own[0].values())
                if self._kept_bytes + size <= KEPT_BYTES:
                    self._kept[span], self._kept_bytes = own, self._kept_bytes + size
            yield batch, own

    def _compare(
        self, found: Float[Tensor, "positions width"], own: Float[Tensor, "positions width"]
    ) -> list[float]:
        """Return how far one example's output moved, how alike it stayed, its `cost` and its scale squared."""
        found, own = found.float(), own.float()
        if not self.has_logits:
            cost, cosine = (
                (found - own).square().mean(),
                cosine_similarity(found.mean(0), own.mean(0), 0),
            )
            return [cost.sqrt().item(), cosine.item(), cost.item(), own.square().mean().item()]
        # A class that is ruled out, at minus infinity, counts for nothing.
        chances, top = own.softmax(-1), own.argmax(-1, keepdim=True)
        change = torch.where(chances > 0, found.log_softmax(-1) - own.log_softmax(-1), 0)
        centred = change - change.gather(-1, top)
        centred = centred - (chances * centred).sum(-1, keepdim=True)
        return [
            max(0.0, -(chances * change).sum(-1).mean().item())
            if found.isnan().sum() == 0
            else np.nan,
            (found.argmax(-1, keepdim=True) == top).float().mean().item(),
            (curvature_root(own) * centred).square().sum(-1).mean().item(),
            1.0,
        ]


def original_of(model: TrainedModule, batch: Batch) -> Original:
    watched = WatchedPass(model, batch)
    return {at: watched.outputs[at].clone() for at in model.measured}, watched.predictions()


def for_metric(
    outputs: Sequence[Tensor] | dict[int, Tensor], views: list[Prediction], batch: Batch
) -> tuple[Tensor, Tensor]:
    """Return a prediction and its target, with the examples first."""
    prediction, view = outputs[views[0].place], views[0]
    if (target := batch.target) is None:
        raise MinrankError(
            "A metric needs targets, and a batch has none. Give batches as (x, y), or as dicts with "
            "a tensor named labels. Or remove metric, to measure how far the output moves."
        )
    if view.batch_axis == 1 and target.shape[:2] == prediction.shape[:2]:
        prediction, target = prediction.transpose(0, 1), target.transpose(0, 1)
    return prediction.float().cpu(), target


def joined_pairs(pairs: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor, np.ndarray]:
    with users_code(f"Predictions and targets such as {shapes(pairs[0])} cannot be joined"):
        return joined(pairs)
