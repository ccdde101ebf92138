"""A user's Datasets and DataLoaders, with their loss and their metric."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from minrank.constructors import resolve
from minrank.data.batches import examples_in, shapes, tensors, unpack, users_code
from minrank.data.loaders import Part, copies, given_parts, three_parts
from minrank.data.metrics import accuracy, class_logits, usual_losses
from minrank.errors import MinrankError
from minrank.limits import Positive, Proportion
from minrank.signature import IGNORED, Signature, Split
from minrank.tasks.base import Criterion, Task, position_mean, scored_counts
from minrank.tasks.own_metric import jittered, metric_criterion, named_metric

_VARIANCE_TOLERANCE, _NAT_TOLERANCE = 1e-3, 0.02
_SAMPLED_EXAMPLES, _SAMPLED_BYTES = 4096, 2**23


class Stream(dict[str, Tensor]):
    """A `Split` that holds only a sample, as built-in models read it. `part` streams the whole."""

    def __init__(self, sample: Split, part: Part) -> None:
        super().__init__(sample)
        self.part = part


class Loaders(Task):
    """Predict each batch's target from its inputs. `minrank.find(data=...)` fills in these names.

    Args:
        data: the import path of a function that returns the data, or of a LightningDataModule.
        path: instead, a .safetensors file whose X and Y reach the model as they are.
        loss: the import path of a function of (prediction, target). By default it is the
            cross-entropy for whole numbers and for floats that are all 0 or 1, and else the
            squared error.
        metric: `accuracy`, `f1`, `auroc`, `mae` or an import path. By default the loss is judged.
        higher_is_better: for a function. By default it is tried on right and wrong predictions.
        target: the test metric that counts as solved.
        tolerance: with no target, how far a rank may trail the reference.
        held_out: the fraction of the training data that is the test part, unless one is given.
    """

    files = ("path",)
    streams = True
    lr = 0.003
    validation_fraction = 0.2

    def __init__(
        self,
        *,
        data: str | None = None,
        path: str | None = None,
        loss: str | None = None,
        metric: str | None = None,
        higher_is_better: bool | None = None,
        target: float | None = None,
        tolerance: Positive | None = None,
        held_out: Proportion = 0.2,
    ) -> None:
        super().__init__()
        if (data is None) == (path is None):
            raise MinrankError(
                "Set task.data to the import path of a function that returns the data."
            )
        if metric is None and higher_is_better:
            raise MinrankError("higher_is_better is for a metric, and none is given. Give metric=.")
        if target is not None and tolerance is not None:
            raise MinrankError("Give a target, or a tolerance against the reference, and not both.")
        with users_code("task.data or task.loss cannot be imported"):
            self.data: Any = _arrays(path) if path else resolve(str(data))
            self.own_loss: Any = loss and resolve(loss)
        self.metric = None if metric is None else named_metric(metric, higher_is_better)
        self.target, self.tolerance, self.held_out = target, tolerance, held_out
        self.has_met_a_model = False
        self._by_fraction: dict[float, tuple[Split, Split, Split]] = {}
        # These are no `position_mean`, and so get all predictions at once.
        if self.metric and self.metric.function is not accuracy:
            vars(self)["metrics"] = self._with_own_metric
        if self.own_loss and not self._loss_is_a_mean():
            vars(self)["loss"] = self._users_loss

    @cached_property
    def _given(self) -> dict[str, Part]:
        given = given_parts(self.data, self.batch_size)
        for name, part in given.items():
            target = unpack(part.first).target
            if not isinstance(target, Tensor) or not target.ndim:
                raise MinrankError(
                    f"A batch of the {name} part is {shapes(part.first)}, which has no tensor of "
                    "targets. Give batches as (x, y), or as dicts with the target as `labels`."
                )
        return given

    @cached_property
    def splits(self) -> tuple[Split, Split]:
        train, _, test = self.train_validation_test(Loaders.validation_fraction)
        return train, test

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        if fraction not in self._by_fraction:
            parts = three_parts(self._given, fraction, self.held_out)
            train, validation, test = (Stream(self._sample(part), part) for part in parts)
            self._by_fraction[fraction] = train, validation, test
        return self._by_fraction[fraction]

    def parts(self, fraction: float | None = None) -> list[Part]:
        streams: Any = self.train_validation_test(fraction or Loaders.validation_fraction)
        return [stream.part for stream in streams]

    def train_dataloader(self) -> Any:
        return self.parts()[0].source

    def memory(self) -> int:
        return 8 * max(_SAMPLED_BYTES, self.batch_size * self._given["train"].example_bytes)

    @property
    def size(self) -> int:
        return self.parts()[0].examples or self._given["train"].survey.examples

    @property
    def checked_whole(self) -> bool:
        return False

    def observations(self) -> None:
        return None

    @cached_property
    def revision(self) -> str:
        """A hash of the data, and of how they are drawn."""
        described = [
            (
                name,
                part.digest if part.repeats else shapes(part.first),
                part.examples,
                type(getattr(part.source, "sampler", None)).__name__,
                getattr(part.source, "drop_last", None),
            )
            for name, part in self._given.items()
        ]
        return f"data-{hashlib.sha256(repr(described).encode()).hexdigest()[:12]}"

    @cached_property
    def _first_target(self) -> Tensor:
        target: Tensor = unpack(self._given["train"].first).target
        return target

    @cached_property
    def _is_binary(self) -> bool:
        return all(part.survey.is_binary for part in self._given.values())

    @cached_property
    def _shifts_labels(self) -> bool:
        """transformers' causal models take the tokens as their labels, and shift them by one."""
        batch, y = self._given["train"].first, self._first_target
        x = batch.get("input_ids") if isinstance(batch, Mapping) else None
        if not isinstance(x, Tensor) or x.shape != y.shape or y.ndim != 2:
            return False
        return bool(((x == y) | (y == IGNORED)).all())

    def aligned(self, prediction: Tensor, target: Tensor) -> tuple[Tensor, Split]:
        """Return what a user's model predicted, and its target, as `loss` and `metrics` take them."""
        if prediction.ndim == 2 and len(prediction) == target.numel() > len(target):
            prediction = prediction.view(*target.shape, -1)
        if prediction.shape[:1] != target.shape[:1]:
            raise MinrankError(
                f"The model predicts {shapes(prediction)} for the target {shapes(target)}. Give "
                "both a row for each example."
            )
        if self._shifts_labels:
            prediction, target = prediction[:, :-1].contiguous(), target[:, 1:].contiguous()
        return prediction, {"y": target}

    def plain(self, batch: Any) -> Split:
        """Return a batch as built-in models and baselines read it. An image's rows are its positions."""
        own, count = unpack(batch), examples_in(batch)
        inputs = tensors([own.kwargs.get("input_ids"), own.args, own.kwargs])
        x = next((x for x in inputs if x.shape[:1] == (count,)), torch.zeros(count))
        y = own.target
        if self._shifts_labels:
            x, y = x[:, :-1], y[:, 1:]
        if x.is_floating_point() or x.ndim != 2:
            x = x.float().reshape(count, -1, x.shape[-1] if x.ndim > 1 else 1)
        else:
            x = x.long()
        if not y.is_floating_point():
            return {"x": x, "y": y.long().flatten() if y.numel() == count else y.long()}
        is_by_position = y.ndim == 3 and y.shape[1] == x.shape[1]
        return {"x": x, "y": y.float() if is_by_position else y.float().reshape(count, -1)}

    def in_users_form(self, prediction: Tensor, batch: Split) -> tuple[Tensor, Split]:
        """Undo `plain`, whose batches have an `x`, for the user's loss and metric."""
        if "x" not in batch:
            return prediction, batch
        y, first = batch["y"], self._first_target
        if self.signature.per_sequence:
            y = y.reshape(len(y), *first.shape[1:])
        if y.is_floating_point():
            prediction = prediction.reshape(y.shape)
        elif self._guess and self._guess[0].shape == self._guess[1].shape:
            prediction = (prediction[..., 1] - prediction[..., 0]).reshape(y.shape)
        return prediction, {"y": y}

    def _sample(self, part: Part) -> Split:
        most = max(2, min(_SAMPLED_EXAMPLES, _SAMPLED_BYTES // part.example_bytes))
        batches, count = [], 0
        for batch in part.spread(most):
            batches.append(self.plain(batch))
            if (count := count + examples_in(batch)) >= most:
                break
        return {name: _padded([batch[name] for batch in batches], name) for name in "xy"}

    @cached_property
    def signature(self) -> Signature:
        x, y = self.plain(self._given["train"].first).values()
        surveys = [part.survey for part in self._given.values()]
        tokens, labels = not x.is_floating_point(), not y.is_floating_point()
        lengths = {length for survey in surveys for length in survey.lengths}
        per_sequence = y.ndim == (1 if labels else 2)
        return Signature(
            seq_len=max(lengths) if len(lengths) > 1 else x.shape[1],
            test_seq_len=max(lengths) if len(lengths) > 1 else None,
            input_size=max(s.largest_input for s in surveys) + 1 if tokens else x.shape[-1],
            output_size=max(1, *(s.largest_target for s in surveys)) + 1 if labels else y.shape[-1],
            inputs="tokens" if tokens else "vectors",
            outputs="labels" if labels else "vectors",
            per_sequence=per_sequence,
            causal=self._shifts_labels
            or (x.shape == y.shape and not per_sequence and torch.equal(x[:, 1:], y[:, :-1])),
            affine=True,
        )

    def _guesses(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield a constant prediction of some test targets, in each form that a model might give it."""
        train, y = self.splits[0]["y"], self.splits[1]["y"]
        shape = (len(y), *self._first_target.shape[1:]) if self.signature.per_sequence else y.shape
        if y.is_floating_point():
            mean = train.flatten(0, -2).mean(0).expand(y.shape).reshape(shape)
            yield mean.logit(1e-3) if self._is_binary else mean, y.reshape(shape)
            return
        classes = self.signature.output_size
        counts = train[train >= 0].bincount(minlength=classes) + 1
        level = (counts / counts.sum()).log()
        y = y.reshape(shape)[: max(2, _SAMPLED_BYTES // (classes * y[0].numel()))]
        yield level.expand(*(y.shape[:1] if self.signature.per_sequence else y.shape), -1), y
        if classes == 2:
            yield (level[1] - level[0]).expand(y.shape), y
        if y.ndim > 1:
            yield level.expand(*y.shape, -1).movedim(-1, 1), y

    @cached_property
    def _guess(self) -> tuple[Tensor, Tensor] | None:
        """The first of those that the user's loss and metric take."""
        for guess, y in self._guesses():
            with suppress(Exception):
                for function in filter(None, [self.own_loss, self.metric]):
                    function(jittered(guess, y), y)
                return guess.contiguous(), y
        return None

    def _loss_is_a_mean(self) -> bool:
        if self._guess is None:
            return False
        guess, y = (own[:16] for own in self._guess)
        guess = guess + torch.randn(guess.shape, generator=torch.Generator().manual_seed(0))
        with suppress(Exception):
            losses, weights = self._losses(guess, y)
            mean = (losses * weights).sum() / weights.sum()
            return math.isclose(mean, self._users_loss(guess, {"y": y}), rel_tol=1e-4)
        return False

    @cached_property
    def criterion(self) -> Criterion:
        if self.metric:
            return metric_criterion(self.metric, self.target, self.tolerance, *(self._guess or ()))
        constant = self._guess and self.loss(self._guess[0], {"y": self._guess[1]}).item()
        in_nats = self.signature.outputs == "labels" or self._is_binary
        usual = _NAT_TOLERANCE if in_nats else _VARIANCE_TOLERANCE
        if self.own_loss and not in_nats:
            if not (constant or self.tolerance or self.target is not None):
                raise MinrankError(
                    "The scale of this loss is not known. Give tolerance= or target=."
                )
            usual = float(f"{usual * abs(constant or 1):.2g}")
        return Criterion(
            target=self.target,
            tolerance=self.tolerance or usual,
            baseline=constant if constant and math.isfinite(constant) else None,
            absolute=in_nats or bool(self.own_loss),
        )

    @position_mean
    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        if self.own_loss:
            return self._users_loss(prediction, batch)
        prediction, batch = self.in_users_form(prediction, batch)
        y = batch["y"]
        losses = usual_losses(prediction, y, binary=self._is_binary)
        return (
            losses.mean() if y.is_floating_point() else losses.sum() / (y >= 0).sum().clamp(min=1)
        )

    def _users_loss(self, prediction: Tensor, batch: Split) -> Tensor:
        prediction, batch = self.in_users_form(prediction, batch)
        if isinstance(self.own_loss, nn.Module):
            self.own_loss.to(prediction.device)
        loss: Tensor = self.own_loss(prediction, batch["y"]).mean()
        return loss

    @position_mean
    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        prediction, batch = self.in_users_form(prediction, batch)
        is_asked = self.metric and self.metric.function is accuracy
        if is_asked or not (self.own_loss or batch["y"].is_floating_point()):
            return {"accuracy": accuracy(prediction, batch["y"]).nan_to_num().item()}
        return {}

    def _with_own_metric(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        assert self.metric is not None
        prediction, batch = self.in_users_form(prediction, batch)
        return {self.metric.name: self.metric(prediction, batch["y"])}

    def sequence_scores(
        self, prediction: Tensor, batch: Split, metric: str
    ) -> tuple[Tensor, Tensor] | None:
        y = batch["y"]
        if "example" in batch:  # The part came all at once, so it is resampled.
            return None
        if metric == "loss":
            return self._losses(prediction, y)
        return super().sequence_scores(class_logits(prediction, y), {"y": y.long()}, metric)

    def _losses(self, prediction: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return each example's loss, and its weight."""
        weights = scored_counts({"y": y})
        if self.own_loss:
            pairs = zip(prediction.split(1), y.split(1), strict=True)
            return torch.stack(
                [self.own_loss(*pair).mean() for pair in pairs]
            ).nan_to_num(), weights
        losses = usual_losses(prediction, y, binary=self._is_binary).reshape(len(y), -1)
        if y.is_floating_point():
            return losses.mean(1), weights
        weights = (y >= 0).reshape(len(y), -1).sum(1)
        return losses.sum(1) / weights.clamp(min=1), weights

    def describe(self) -> str:
        parts, in_nats = self.parts(), self.signature.outputs == "labels" or self._is_binary
        loss = "your own" if self.own_loss else "cross-entropy" if in_nats else "squared error"
        said = [f"Batches are {shapes(parts[0].first)}, and the loss is {loss}."]
        if self._shifts_labels:
            said.append("The labels repeat the tokens, so each position predicts the next label.")
        if self.metric:
            better = "higher" if self.criterion.maximize else "lower"
            said.append(f"The metric is {self.metric.name}, and {better} is better.")
        for part in parts[1:]:
            if part.is_carved:
                how = "the end of the sliding windows" if part.span > 1 else "training"
                said.append(f"The {part.name} part is carved from {how}.")
            elif part.most_batches:
                said.append(f"The {part.name} part is its first {part.most_batches} batches.")
            elif shared := copies(self._given[part.name], self._given["train"]):
                said.append(f"{shared} of the {part.name} examples are also training examples.")
        if not all(part.repeats for part in self._given.values()):
            said.append(
                "The data differ each time that they are read, so a change to them goes unnoticed. "
                "After one, choose another out."
            )
        elif not all(part.is_hashed_whole for part in self._given.values()):
            said.append(
                "Only a sample of the data is compared with that of earlier runs. After editing "
                "a few examples, choose another out."
            )
        return " ".join(said)


def _arrays(path: str) -> TensorDataset:
    arrays = safetensors.torch.load_file(path)
    return TensorDataset(arrays["X"], arrays["Y"])


def _padded(batches: list[Tensor], name: str) -> Tensor:
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(batches)
    rows = [row for batch in batches for row in batch]
    if len({row.shape[1:] for row in rows}) > 1:
        return batches[0]
    is_label = name == "y" and not rows[0].is_floating_point()
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED * is_label)
