"""A user's own sequences."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from minrank.data.arrays import CHUNK_NUMBERS, listed
from minrank.data.forecast import Forecast
from minrank.data.groups import require_groups, with_groups
from minrank.data.layout import Dataset, MaskMeaning, Subset, Targets
from minrank.data.metrics import NAMED, Metric
from minrank.data.roles import ColumnKeys, Inputs, Names
from minrank.data.source import Source
from minrank.data.standardise import (
    Vocabulary,
    fit_units,
    fit_vocabulary,
    standardised,
    standardised_bytes,
)
from minrank.data.tokenizer import refuse_unused_size
from minrank.data.units import Units
from minrank.errors import MinrankError, counted
from minrank.limits import Count, Positive, Proportion, Seed, available_memory, require_memory
from minrank.signature import Signature, Split
from minrank.tasks.base import Criterion, Task, loaded, position_mean, take
from minrank.tasks.forecasts import (
    constant,
    forecast_criterion,
    linear_forecast,
    loss_of,
    start_from_linear,
)
from minrank.tasks.own_metric import metric_criterion, named_metric

_VARIANCE_TOLERANCE, _NAT_TOLERANCE = 1e-3, 0.02
# The fewest steps, the evaluations and the learning rate. Much data get steps for a few passes.
_FOR_SENTENCES, _FOR_FORECASTS = (600, 12, 0.001), (1000, 10, 0.005)
_PASSES, _MOST_STEPS = 2, 6000
# The estimator keeps several copies of the data, in float64.
_BYTES_TO_OBSERVE = 32
# A chunk is copied a few times, in float64, as it is checked and standardised.
_BYTES_TO_STANDARDISE = 48
# For each sequence, while overlaps are sought.
_BYTES_TO_GROUP = 500
_SEQUENCES_FOR_A_METRIC = 1000


class FileTask(Task):
    """Predict Y from X, as stored in a file of arrays, a table or a folder of .npy files.

    For example, after `numpy.savez("data.npz", X=X, Y=Y)`, `FileTask(path="data.npz")` holds out a
    fifth of the sequences. A null among the column keys is guessed from the columns' names.

    Args:
        path: a .npz, .safetensors, .pt, CSV, JSON Lines or Parquet file, a folder, or a pattern.
        target_loss: the test loss that counts as solved, in Y's units or in nats.
        target_accuracy: for labels, the test accuracy that counts as solved.
        tolerance: with no target, how far a rank may trail the reference.
        metric: judge by `accuracy`, `f1` (macro), `auroc`, `mae`, or a function's import path.
        target_metric: the value of that metric which counts as solved.
        higher_is_better: for a function. By default it is tried on right and wrong predictions.
        held_out: the fraction of sequences in the test set, unless the file has its own.
        targets: `vectors` or `labels`. `auto` takes text and single whole numbers as labels.
        per_sequence: whether Y has one target for each sequence.
        mask: whether the array `mask` hides `padding`, or only marks what is `scored`.
        causal: whether Y depends on no later positions.
        seed: decides the split.
        next_token: whether to predict the next position's Y, or X if there is no Y. It is causal.
        sequence_column: the column that says which sequence a row belongs to.
        position_column: the column that orders the rows of a sequence.
        input_columns: names, or patterns such as `pixel*`.
        target_columns: names or patterns.
        split_column: the column that says train, validation or test.
        group_column: sequences that share its value stay on one side of each split.
        encoding: of a table of text, such as `cp1251`.
        inputs: whether a lone input column holds `tokens`, or `vectors` of width 1.
        text_column: a column of sentences.
        tokenizer: for sentences: `bpe`, which is the default, `bytes`, a folder or a hub name.
        vocab_size: the most tokens that a `bpe` may have.
        horizon: forecast this many steps of `target_columns` from the last `seq_len`.
        max_gap: in a forecast, how many steps apart two rows of a window may be. By default 1.
        seq_len: the steps that a forecast sees, or the tokens at which a sentence is cut.
    """

    files = ("path",)
    # Sharp attention needs the longer, faster training, and heavy tails need the clipping.
    max_steps = 2000
    lr = 0.03
    gradient_clip = 1.0
    validation_fraction = 0.2

    def __init__(
        self,
        *,
        path: str,
        target_loss: Positive | None = None,
        target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None,
        tolerance: Positive | None = None,
        metric: str | None = None,
        target_metric: float | None = None,
        higher_is_better: bool | None = None,
        held_out: Proportion = 0.2,
        targets: Targets = "auto",
        per_sequence: bool | None = None,
        mask: MaskMeaning = "auto",
        causal: bool = False,
        seed: Seed = 0,
        next_token: bool | None = None,
        sequence_column: str | None = None,
        position_column: str | None = None,
        input_columns: Names = None,
        target_columns: Names = None,
        split_column: str | None = None,
        group_column: str | None = None,
        encoding: str | None = None,
        inputs: Inputs = None,
        text_column: str | None = None,
        tokenizer: str | None = None,
        vocab_size: Count | None = None,
        horizon: Count | None = None,
        max_gap: Annotated[float, Field(ge=1)] | None = None,
        seq_len: Count | None = None,
    ) -> None:
        super().__init__()
        if target_loss is not None and target_accuracy is not None:
            raise MinrankError("Set task.target_loss or task.target_accuracy, not both.")
        if metric is None and (target_metric, higher_is_better) != (None, None):
            raise MinrankError("task.target_metric and task.higher_is_better need a task.metric.")
        if metric is not None and (target_loss, target_accuracy) != (None, None):
            raise MinrankError(
                f"The target of task.metric={metric} is task.target_metric. Set that."
            )
        self.metric = None if metric is None else named_metric(metric, higher_is_better)
        self.target_metric = target_metric
        if metric not in (None, "accuracy"):
            # Unlike `metrics`, this is no `position_mean`, and so gets all predictions at once.
            vars(self)["metrics"] = self._with_own_metric
        self.path, self.held_out, self.causal, self.seed = Path(path), held_out, causal, seed
        self.targets, self.per_sequence, self.mask = targets, per_sequence, mask
        self.target_loss, self.tolerance = target_loss, tolerance
        self.target_accuracy, self.next_token = target_accuracy, bool(next_token)
        self.encoding = encoding
        self._column_keys = ColumnKeys(
            sequence_column=sequence_column,
            position_column=position_column,
            input_columns=input_columns,
            target_columns=target_columns,
            split_column=split_column,
            group_column=group_column,
            text_column=text_column,
            inputs=inputs,
        )
        self._tokenizer, self._vocab_size, self._seq_len = tokenizer, vocab_size, seq_len
        self._horizon, self._max_gap = horizon, max_gap
        refuse_unused_size(tokenizer or "bpe", vocab_size)
        self._by_fraction: dict[float, tuple[Split, Split, Split]] = {}

    def generate(self) -> tuple[Split, Split]:
        train, test = standardised(self._data.train, self.units, self._vocabulary), self._test_set
        return (train, test) if self._is_as_stored else (loaded(train), loaded(test))

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        """The validation set is X_val where the file also has X_test, and else a fraction of X."""
        if not self._is_as_stored:
            return super().train_validation_test(fraction)
        if fraction not in self._by_fraction:
            train, validation = self._train_and_validation(fraction)
            if not self._forecast:
                self._require_enough(train, validation)
            self._by_fraction[fraction] = (
                standardised(train, self.units, self._vocabulary),
                self._to_measure(validation),
                self._test_set,
            )
        return self._by_fraction[fraction]

    def memory(self) -> int:
        """This reads the file, since only its contents tell. Mapped arrays take no memory."""
        data = self._data
        parts = (*self._train_and_validation(FileTask.validation_fraction), data.test)
        numbers = sum(len(part.rows) * part.row_numbers for part in parts)
        return (
            data.reading_bytes
            + _BYTES_TO_STANDARDISE * min(numbers, CHUNK_NUMBERS)
            + _BYTES_TO_GROUP * sum(len(part.rows) for part in parts)
            + sum(standardised_bytes(part, self.units) for part in parts)
        )

    @property
    def size(self) -> int:
        return len(self._data.train.rows) if self._is_as_stored else super().size

    @property
    def checked_whole(self) -> bool:
        return False

    @property
    def units(self) -> Units:
        return self._units

    @property
    def revision(self) -> str | None:
        own = {"column_scales": self._scales_columns, "unknown_token": self._vocabulary}
        words = [*self._data.revisions, *(word for word, applies in own.items() if applies)]
        return "+".join(words) or None

    @property
    def recipe(self) -> dict[str, float]:
        if not (self._forecast or self._data.tokenizer):
            return {}
        fewest, evaluations, lr = _FOR_FORECASTS if self._forecast else _FOR_SENTENCES
        steps = max(fewest, min(round(_PASSES * self.size // self.batch_size, -2), _MOST_STEPS))
        return {
            "trainer.max_steps": steps,
            "trainer.eval_every": steps // evaluations,
            "optimizer.lr": lr,
        }

    @property
    def signature(self) -> Signature:
        # Fitting the units finds the faults of scale.
        signature, units = self._data.signature, self._units
        size = signature.input_size if units.x_mean is None else len(units.x_mean)
        return replace(
            signature,
            input_size=size if units.unknown_token is None else units.unknown_token + 1,
            causal=self.causal or self.next_token,
        )

    def setup(self, stage: str) -> None:
        if self.recipe:
            self.max_steps = int(self.recipe["trainer.max_steps"])
            self.lr = self.recipe["optimizer.lr"]
        super().setup(stage)
        if self.trainer and stage == "fit":
            start_from_linear(self.trainer.lightning_module, self, self.validation_fraction)

    @cached_property
    def criterion(self) -> Criterion:
        labelled = self.signature.outputs == "labels"
        if self.metric:
            return self._metric_criterion(self.metric)
        if self._forecast and self.target_loss is None:
            return forecast_criterion(self, self.tolerance, by_column=self._scales_columns)
        if self._scales_columns:
            tolerance = self.tolerance or _VARIANCE_TOLERANCE
            return Criterion(metric="relative_loss", tolerance=tolerance, baseline=1.0)
        if self.target_accuracy is None:
            return Criterion(
                target=self.target_loss,
                tolerance=self.tolerance or (_NAT_TOLERANCE if labelled else _VARIANCE_TOLERANCE),
                baseline=self._constant_loss * self.units.loss_scale,
                absolute=labelled,
            )
        train, test = map(self._label_counts, (self._data.train, self._data.test))
        return Criterion(
            metric="accuracy",
            target=self.target_accuracy,
            maximize=True,
            baseline=(test[train.argmax()] / test.sum()).item(),
        )

    def describe(self) -> str:
        data, signature = self._data, self.signature
        if self._forecast:
            return " ".join([self._forecast.describe(FileTask.validation_fraction), *data.notes])
        reading = (
            f"Read {self.path.name} as {len(data.train.rows)} training and "
            f"{len(data.test.rows)} test sequences of {signature.seq_len} "
            f"{self._describe_inputs()}, with {self._describe_targets()} for each "
            f"{'sequence' if signature.per_sequence else 'position'}"
        )
        if signature.padded:
            reading += "; masked positions are padding"
        elif any(len(y) < rows * signature.seq_len for y, rows in self._position_targets()):
            reading += "; masked positions are seen but not scored"
        return " ".join([reading + ".", *self._describe_sets(), *data.split_notes, *data.notes])

    @property
    def file_notes(self) -> tuple[str, ...]:
        """Sentences on which of the file's columns and arrays were used, and which were not."""
        return tuple(self._data.notes)

    def observations(self) -> tuple[Tensor, Tensor] | None:
        data = self._data
        if (
            data.lacks_inputs
            or data.train.hiding
            or (data.train.scoring and not data.train.labelled)
        ):
            return None
        parts = self._observed_parts()
        require_memory(
            _BYTES_TO_OBSERVE * sum(len(part.rows) * part.row_numbers for part in parts),
            available_memory(),
            f"Predicting from all of {self.path}",
            "Save a few thousand of its sequences in a file of their own.",
        )
        x = torch.cat([part.inputs(part.rows) for part in parts])
        y = torch.cat([part.targets(part.rows) for part in parts])
        return x if data.tokens is None else x.long(), y if data.labels is None else y.long()

    def observed_groups(self) -> Tensor | None:
        names = np.concatenate([part.groups.name for part in self._observed_parts()])
        return torch.from_numpy(names) if (names >= 0).all() else None

    def _observed_parts(self) -> list[Subset]:
        data = self._data
        return [part for part in data.parts if part.x.shape[1] == data.signature.seq_len]

    @position_mean
    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        if self._horizon:  # Each of a forecast's numbers may be missing by itself.
            prediction, batch = prediction[..., None], batch | {"y": batch["y"][..., None]}
        return super().loss(prediction, batch)

    @position_mean
    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        loss, units = self.loss(prediction, batch).item(), self.units
        found = {"relative_loss": loss / (self._constant_loss or 1)}
        if isinstance(units.y_scale, Tensor):
            # Evaluation multiplies "loss" by the loss scale. "scaled_loss" is what train_loss measures.
            weights = (units.y_scale / units.loss_scale**0.5).to(prediction)
            weighted = self.loss(weights * prediction, batch | {"y": weights * batch["y"]})
            found |= {"loss": weighted.item(), "scaled_loss": loss * units.loss_scale}
        return found | super().metrics(prediction, batch)

    def sequence_scores(
        self, prediction: Tensor, batch: Split, metric: str
    ) -> tuple[Tensor, Tensor] | None:
        if metric != "relative_loss":
            return super().sequence_scores(prediction, batch, metric)
        scores = super().sequence_scores(prediction, batch, "loss")
        return scores and (scores[0] / (self._constant_loss or 1), scores[1])

    def _with_own_metric(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        assert self.metric is not None
        own = {self.metric.name: self.metric(*self._as_the_user_has_them(prediction, batch))}
        return type(self).metrics(self, prediction, batch) | own

    def _as_the_user_has_them(self, prediction: Tensor, batch: Split) -> tuple[Tensor, Tensor]:
        y = batch["y"]
        if not y.is_floating_point():
            return prediction, y
        prediction, y = self.units.decode_y(prediction), self.units.decode_y(y)
        if "scored" in batch:
            return prediction[batch["scored"]], y[batch["scored"]]
        return prediction, y

    def _metric_criterion(self, metric: Metric) -> Criterion:
        train, labelled = self.splits[0], self.signature.outputs == "labels"
        if metric.function in NAMED.values() and labelled == (metric.name == "mae"):
            raise MinrankError(
                f"task.metric={metric.name} does not suit Y in {self.path}, which is read as "
                f"{'labels' if labelled else 'numbers'}. Choose another, or set task.targets."
            )
        rows = np.random.default_rng(0).permutation(len(train["x"]))[:_SEQUENCES_FOR_A_METRIC]
        batch = take(train, torch.from_numpy(rows))
        guess = torch.zeros(*batch["y"].shape, *[self.signature.output_size] * labelled)
        if self._forecast:
            guess = linear_forecast(self, self.validation_fraction)(batch["x"])
        pair = self._as_the_user_has_them(guess, batch)
        return metric_criterion(metric, self.target_metric, self.tolerance, *pair)

    @cached_property
    def _data(self) -> Dataset:
        data = self._source.read(FileTask.validation_fraction)
        if self.target_accuracy is not None and data.labels is None:
            raise MinrankError(
                f"task.target_accuracy needs labels, and Y in {self.path} is read as numbers. "
                "Set task.target_loss, or task.targets=labels."
            )
        return data

    @cached_property
    def _source(self) -> Source:
        return Source(
            path=self.path,
            encoding=self.encoding,
            columns=self._column_keys,
            targets=self.targets,
            per_sequence=self.per_sequence,
            mask=self.mask,
            next_token=self.next_token,
            held_out=self.held_out,
            seed=self.seed,
            tokenizer=self._tokenizer,
            vocab_size=self._vocab_size,
            seq_len=self._seq_len,
            horizon=self._horizon,
            max_gap=self._max_gap,
        )

    @property
    def _forecast(self) -> Forecast | None:
        return self._source.forecast

    @cached_property
    def _units(self) -> Units:
        data = self._data
        return data.units or fit_units(data, self._vocabulary, by_column=self._scales_columns)

    @cached_property
    def _vocabulary(self) -> Vocabulary | None:
        train = self._train_and_validation(FileTask.validation_fraction)[0]
        return fit_vocabulary(self._data, train, self.seed)

    @property
    def _scales_columns(self) -> bool:
        """A target is in the user's units, and a subclass's own measurements assume one scale."""
        signature, cls = self._data.signature, type(self)
        return (
            self.target_loss is None
            and signature.outputs == "vectors"
            and signature.output_size > (signature.horizon or 1)
            and (cls.loss, cls.metrics) == (FileTask.loss, FileTask.metrics)
            and cls.criterion is FileTask.criterion
        )

    @property
    def _is_as_stored(self) -> bool:
        """False if a subclass has changed the data."""
        return type(self).generate is FileTask.generate

    @cached_property
    def _test_set(self) -> Split:
        return self._to_measure(self._data.test)

    def _to_measure(self, part: Subset) -> Split:
        split = standardised(part, self.units)
        if self._forecast:
            return split | {"group": torch.from_numpy(self._forecast.blocks(part.rows))}
        return with_groups(split, part.groups)

    def _train_and_validation(self, fraction: float) -> tuple[Subset, Subset]:
        return self._source.train_and_validation(self._data, fraction)

    def _require_enough(self, train: Subset, validation: Subset) -> None:
        require_groups(str(self.path), [train.groups, validation.groups])
        sizes = [part.distinct for part in (train, validation, self._data.test)]
        if min(sizes) < 2 or not (train.has_targets and validation.has_targets):
            raise MinrankError(
                f"{self.path} has too few sequences: {sizes[0]} for training, {sizes[1]} for "
                f"validation and {sizes[2]} for testing. Each set needs at least 2 distinct ones "
                "with targets; hundreds are better. Give more data, or change task.held_out and "
                "trainer.validation."
            )

    def _encoded_targets(self, part: Subset) -> Iterator[Tensor]:
        return (self.units.encode_y(part.scored_targets(rows)) for rows in part.chunks())

    def _label_counts(self, part: Subset) -> Tensor:
        counts = torch.zeros(self.signature.output_size, dtype=torch.float64)
        for labels in self._encoded_targets(part):
            counts += labels.bincount(minlength=len(counts))
        return counts

    @cached_property
    def _constant_loss(self) -> float:
        """The test loss, in standard units, of the training mean or the labels' frequencies."""
        if self.signature.outputs == "labels":
            train, test = map(self._label_counts, (self._data.train, self._data.test))
            guess = (train + 1) / (train + 1).sum()
            return -(test @ guess.log() / test.sum()).item()
        if self._forecast:
            return loss_of(constant, self._test_set)
        total, count = 0.0, 0
        for y in self._encoded_targets(self._data.test):
            total, count = total + y.double().square().sum().item(), count + y.numel()
        return total / count

    def _position_targets(self) -> Iterator[tuple[Tensor, int]]:
        """Yield the targets that count in each chunk of the training set, and its size."""
        train = self._data.train
        if not self.signature.per_sequence and (train.labelled or train.scoring):
            yield from ((train.scored_targets(rows), len(rows)) for rows in train.chunks())

    def _describe_inputs(self) -> str:
        size = self.signature.input_size
        if self.signature.inputs == "vectors":
            return f"vectors of width {self._data.signature.input_size}"
        if self.units.token_ids is None and self.units.token_names is None:
            return f"token ids under {size}"
        if self.units.unknown_token:
            return f"tokens of {size - 1} kinds and one for rare and unknown words"
        return f"tokens of {size} kinds"

    def _describe_targets(self) -> str:
        size, ids = self.signature.output_size, self.units.label_ids
        if self.signature.outputs == "vectors":
            return counted(size, "number")
        names = self.units.label_names if ids is None else ids.tolist()
        return f"one of {size} classes ({listed(names)})" if names else f"one of {size} classes"

    def _describe_sets(self) -> Iterator[str]:
        data, signature = self._data, self.signature
        source = data.validation_source
        if len(data.parts) == 3:
            yield f"Another {len(data.parts[1].rows)}, {source}, are the validation set."
        else:
            yield "A fraction of the training sequences, trainer.validation, is the validation set."
            if source:
                yield f"Those {source} are the test set, since no other is given."
        if alike := _alike(data.label_names or []):
            yield f"The labels {alike[0]!r} and {alike[1]!r} are taken as different classes."
        if self._scales_columns:
            yield "Each target column is measured against its own variance, so all count alike."
        if signature.test_seq_len:
            yield f"Test sequences have up to {signature.test_seq_len} positions."
        if copies := np.isin(data.test.fingerprints, data.train.fingerprints).sum():
            yield f"{copies} of the test sequences are also training sequences."
        train, rows = data.train, data.train.rows[:100]
        if train.labelled and train.x.shape == train.y.shape and data.tokens is not None:
            same = train.targets(rows) == train.inputs(rows)
            if same.sum() == len(train.scored_targets(rows)):
                yield "The labels repeat the tokens; task.next_token=true predicts the next one."


def _alike(labels: Sequence[object]) -> tuple[object, object] | None:
    """Return two labels that differ only in letter case, spaces, a full stop or Unicode form."""
    seen: dict[str, object] = {}
    for label in labels:
        plain = re.sub(r"\s+|\.$", "", unicodedata.normalize("NFKC", str(label)).casefold())
        if plain and seen.setdefault(plain, label) != label:
            return seen[plain], label
    return None
