"""What every task provides: data, a loss, metrics, and what counts as solved."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, TypeVar

import numpy as np
import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from minrank.data.groups import OwnSplit, checked_split
from minrank.data.units import Units
from minrank.errors import MinrankError, counted
from minrank.signature import IGNORED, Bound, Signature, Split, Traits

_LIGHTNING_DEFAULT_EPOCHS = 1000
Method = TypeVar("Method")


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """When a run counts as solved: its held-out `metric` reaches `target`.

    With no target the verdict is relative: a rank may trail the best by `tolerance * baseline`,
    where `baseline` is the metric of the best constant prediction. It is just `tolerance` if that is
    `absolute`, or there is no baseline.
    """

    metric: str = "loss"
    target: float | None = None
    maximize: bool = False
    tolerance: float = 1e-3
    baseline: float | None = None
    absolute: bool = False


def position_mean(method: Method) -> Method:
    """Mark a `loss` or `metrics` that is a mean over scored positions, whatever their order.

    Evaluation can then take a batch at a time, and skip the positions that are not scored.
    """
    method.is_position_mean = True  # type: ignore[attr-defined]
    return method


class Task(LightningDataModule):
    """Subclass this and write `generate`. The constructor's arguments are the `task.*` keys."""

    max_steps: int = 1000
    batch_size: int = 32
    lr: float = 0.01
    gradient_clip: float = 0.0
    validation_fraction: float | None = None
    """The training that suits this task, where the user sets none."""

    files: ClassVar[tuple[str, ...]] = ()
    """The arguments that name files. Their contents go into the run's id."""

    streams: ClassVar[bool] = False
    """Whether its splits are only samples of a user's loaders."""

    is_timed: bool = False
    """Whether a verdict gives the measured time of a forward pass, which differs from call to call."""

    order: Iterable[Tensor] | None = None
    """The rows of each training batch. By default, a shuffled pass for each epoch."""

    def generate(self) -> tuple[Split, Split]:
        """Return the training data and the held-out data."""
        raise NotImplementedError

    @cached_property
    def splits(self) -> tuple[Split, Split]:
        if not self.may_overlap:
            return self.generate()
        return self._own_split.train, self._own_split.held_out

    @property
    def may_overlap(self) -> bool:
        """Whether to search what `generate` returns for copies, overlapping windows and groups."""
        cls = type(self)
        return cls.splits is Task.splits and not str(cls.generate.__module__).startswith("minrank.")

    @property
    def split_notes(self) -> tuple[str, ...]:
        """Sentences for the user on what that search found."""
        return self._own_split.notes if self.may_overlap else ()

    @cached_property
    def _own_split(self) -> OwnSplit:
        return checked_split(*self.generate(), type(self).__name__)

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        """Return the training, validation and test sets.

        By default a random `fraction` of the training data validates, and the held-out data test.
        Sequences that overlap, or have the same `group`, stay on one side.
        """
        train, held_out = self.splits
        count = round(fraction * len(train["x"]))
        if not 2 <= count < len(train["x"]):
            raise MinrankError(
                f"{counted(len(train['x']), 'training sequence')} are too few to set "
                f"trainer.validation={fraction:g} of them aside. Give more data, or change it."
            )
        if self.may_overlap and self._own_split.groups:
            return *self._own_split.divide(fraction, type(self).__name__), held_out
        order = torch.from_numpy(np.random.default_rng(0).permutation(len(train["x"])))
        return take(train, order[count:]), take(train, order[:count]), held_out

    def fresh_draw(self, size: int) -> Split | None:
        """Return new sequences like the held-out ones, always the same, if the task can make them."""
        return None

    @property
    def draws_fresh(self) -> bool:
        return type(self).fresh_draw is not Task.fresh_draw

    @property
    def checked_whole(self) -> bool:
        """Whether the held-out data are all the inputs there are, so that no sampling error remains."""
        return torch.equal(self.splits[0]["x"], self.splits[1]["x"])

    @property
    def signature(self) -> Signature:
        """By default, integers in the data are token ids or class labels."""
        x, y = self.splits[0]["x"], self.splits[0]["y"]
        tokens, labels = not x.is_floating_point(), not y.is_floating_point()
        largest = {key: max(int(split[key].max()) for split in self.splits) for key in "xy"}
        return Signature(
            seq_len=x.shape[1],
            input_size=largest["x"] + 1 if tokens else x.shape[-1],
            output_size=largest["y"] + 1 if labels else y.shape[-1],
            inputs="tokens" if tokens else "vectors",
            outputs="labels" if labels else "vectors",
            per_sequence=y.ndim == (1 if labels else 2),
        )

    @property
    def size(self) -> int:
        """The number of training sequences."""
        return len(self.splits[0]["x"])

    @property
    def criterion(self) -> Criterion:
        if not self.splits[1]["y"].is_floating_point():
            return Criterion(metric="accuracy", target=0.99, maximize=True)
        return Criterion(
            baseline=self.splits[1]["y"].flatten(0, -2).var(0, correction=0).mean().item()
        )

    @property
    def units(self) -> Units | None:
        """The map from the user's units to those of `splits`, if they differ."""
        return None

    @property
    def revision(self) -> str | None:
        """Names what sets this task's data or training apart from an earlier release's.

        It enters the run's id, so that runs stored before a correction are not judged with later ones.
        """
        return None

    @property
    def recipe(self) -> dict[str, float]:
        """The keys of training whose default follows from the data, such as `optimizer.lr`.

        Only a task that has a `revision` is asked.
        """
        return {}

    def bound(self, traits: Traits) -> Bound | None:
        """Return what is proved on this task about a model with these traits, if anything."""
        return None

    def observations(self) -> tuple[Tensor, Tensor] | None:
        """Return the X and Y that an estimator may see, in the user's units. None if masked."""
        train = self.splits[0]
        return None if "scored" in train else (train["x"], train["y"])

    def observed_groups(self) -> Tensor | None:
        """Return a number for each of those sequences, equal for those of one named group."""
        return self.splits[0].get("group")

    def describe(self) -> str | None:
        """Return a line for the user on how the data were understood, if that could surprise."""
        return None

    def memory(self) -> int:
        """Return the bytes that `generate` needs, without calling it."""
        return 0

    @position_mean
    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        """Return the cross-entropy for labels, and else the mean squared error."""
        y = batch["y"]
        if not y.is_floating_point():
            losses = -prediction.log_softmax(-1).gather(-1, y.clamp(min=0)[..., None])[..., 0]
            return _mean_where(y != IGNORED, losses)
        errors = (prediction - y).square()
        return _mean_where(batch["scored"], errors.mean(-1)) if "scored" in batch else errors.mean()

    def objective(self, prediction: Tensor, batch: Split, progress: float) -> Tensor:
        """Return what training minimises when a fraction `progress` of the budget is spent."""
        return self.loss(prediction, batch)

    @position_mean
    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        """Return the task's own measurements on the held-out data."""
        y = batch["y"]
        if y.is_floating_point():
            return {}
        return {"accuracy": _mean_where(y != IGNORED, (prediction.argmax(-1) == y).double()).item()}

    def sequence_scores(
        self, prediction: Tensor, batch: Split, metric: str
    ) -> tuple[Tensor, Tensor] | None:
        """Return the metric on each sequence and each one's weight in the whole, if it has such parts."""
        if metric == "accuracy" and prediction.shape[:-1] == batch["y"].shape:
            right = (prediction.argmax(-1) == batch["y"]).reshape(len(prediction), -1).sum(1)
            return right / scored_counts(batch).clamp(min=1), scored_counts(batch)
        if metric != "loss":
            return None
        singly = {name: array[:, None] for name, array in batch.items()}
        if hasattr(self.loss, "is_position_mean"):
            losses = torch.func.vmap(self.loss)(prediction[:, None], singly)
        else:
            rows = range(len(prediction))
            losses = torch.stack(
                [self.loss(prediction[i, None], {k: v[i] for k, v in singly.items()}) for i in rows]
            )
        return losses.nan_to_num(), scored_counts(batch)

    def setup(self, stage: str) -> None:
        """A Trainer that was given no budget, or no gradient clipping, takes this task's."""
        _ = self.splits
        trainer = self.trainer
        if trainer is None or stage != "fit":
            return
        if trainer.max_steps == -1 and trainer.max_epochs == _LIGHTNING_DEFAULT_EPOCHS:
            # The Trainer's own `max_epochs` and `max_steps` cannot be set.
            trainer.fit_loop.max_epochs = -1
            trainer.fit_loop.epoch_loop.max_steps = self.max_steps
        if trainer.gradient_clip_val is None and trainer.lightning_module.automatic_optimization:
            trainer.gradient_clip_val = self.gradient_clip or None

    def _loader_splits(self) -> tuple[Split, ...]:
        fraction = self.validation_fraction
        return self.train_validation_test(fraction) if fraction else self.splits

    def train_dataloader(self) -> DataLoader[Split]:
        rows = _SplitDataset(self._loader_splits()[0])
        order = self.order or BatchOrder(size=len(rows), batch_size=self.batch_size, seed=0)
        return DataLoader(rows, sampler=order, batch_size=None, collate_fn=dict)

    def val_dataloader(self) -> DataLoader[Split]:
        return self._in_order(self._loader_splits()[1])

    def test_dataloader(self) -> DataLoader[Split]:
        return self._in_order(self._loader_splits()[-1])

    def _in_order(self, split: Split) -> DataLoader[Split]:
        rows = _SplitDataset(split)
        order = torch.arange(len(rows)).split(self.batch_size)
        return DataLoader(rows, sampler=order, batch_size=None, collate_fn=dict)


def scored_counts(batch: Split) -> Tensor:
    """Return each sequence's weight in a mean over scored positions."""
    y = batch["y"]
    if y.is_floating_point() and "scored" not in batch:
        return torch.ones(len(y))
    return (batch["scored"] if y.is_floating_point() else y != IGNORED).reshape(len(y), -1).sum(1)


def _mean_where(counts: Tensor, values: Tensor) -> Tensor:
    return (values * counts).sum() / counts.sum().clamp(min=1)


def take(split: Split, rows: Tensor) -> Split:
    """Return these rows as tensors. For those, `index_select` is faster than indexing."""
    return {
        name: array.index_select(0, rows) if isinstance(array, Tensor) else array[rows]
        for name, array in split.items()
    }


def loaded(split: Split) -> Split:
    """Return all rows as tensors, for a user's own code. Only `LazyRows` are copied."""
    return {name: array[:] for name, array in split.items()}


class _SplitDataset(Dataset[Split]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __len__(self) -> int:
        return len(self.split["x"])

    def __getitem__(self, index: Tensor) -> Split:
        return take(self.split, index)


@dataclass(kw_only=True)
class BatchOrder:
    """Yields the rows of each step from `start`: `steps` of them, or else one epoch.

    Step t gets the same rows however training got there, which makes a resumed run, a stacked run
    and a run on its own agree. Each epoch is a new shuffle and drops its incomplete batch.
    """

    size: int
    batch_size: int
    seed: int
    start: int = 0
    steps: int | None = None

    def __post_init__(self) -> None:
        self.batch_size = min(self.batch_size, self.size)

    def __len__(self) -> int:
        return self.size // self.batch_size if self.steps is None else self.steps

    def __iter__(self) -> Iterator[Tensor]:
        per_epoch = self.size // self.batch_size
        step, stop = self.start, self.start + len(self)
        if self.steps is None:
            self.start = stop
        while step < stop:
            epoch, offset = divmod(step, per_epoch)
            shuffled = np.random.default_rng([self.seed, epoch]).permutation(self.size)
            batches = shuffled[: per_epoch * self.batch_size].reshape(per_epoch, -1)
            yield from torch.from_numpy(batches[offset : offset + stop - step])
            step += per_epoch - offset
