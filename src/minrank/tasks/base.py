"""What every task provides: data, a loss, metrics, and what counts as solved."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import torch
from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from minrank.tasks.batches import BatchOrder
from minrank.tasks.bounds import Bound, Traits
from minrank.tasks.units import Units

Split = dict[str, Tensor]
"""Inputs `x`, targets `y` and anything else that a task needs, with a row for each sequence."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    """All that a model learns about a task before training."""

    seq_len: int
    input_size: int
    output_size: int
    inputs: Literal["vectors", "bits", "tokens"] = "vectors"
    """For tokens, `input_size` is the size of the vocabulary."""
    outputs: Literal["vectors", "labels"] = "vectors"
    """For labels, `output_size` is the number of classes, and a prediction is their logits."""
    per_sequence: bool = False
    """Whether there is one target for each sequence, and not for each position."""
    padded: bool = False
    """Whether some positions cannot be attended to.

    Their token is -1. Vectors gain a last column, not counted in `input_size`, that is 0 there and
    1 elsewhere.
    """
    adjacent: bool = False
    """Whether neighbouring tokens belong together, so that a model needs a short convolution."""
    causal: bool = False
    affine: bool = False
    """Whether the data may be offset, so that a model needs biases."""


@dataclass(frozen=True, kw_only=True)
class Criterion:
    """When a run counts as solved: its held-out `metric` reaches `target`.

    With no target the verdict is relative: a rank may trail the best by `tolerance * baseline`,
    where `baseline` is the metric of the best constant prediction.
    """

    metric: str = "loss"
    target: float | None = None
    maximize: bool = False
    tolerance: float = 1e-3
    baseline: float | None = None


class Task(LightningDataModule):
    """Subclass this and write `generate`. The constructor's arguments are the `task.*` keys."""

    max_steps: int = 1000
    batch_size: int = 32
    lr: float = 0.01
    gradient_clip: float = 0.0
    """The training that suits this task, where the user sets none."""

    files: ClassVar[tuple[str, ...]] = ()
    """The arguments that name files. Their contents go into the run's id."""

    order: Iterable[Tensor] | None = None
    """The rows of each training batch. By default, a shuffled pass for each epoch."""

    def generate(self) -> tuple[Split, Split]:
        """Return the training data and the held-out data."""
        raise NotImplementedError

    @cached_property
    def splits(self) -> tuple[Split, Split]:
        return self.generate()

    @property
    def signature(self) -> Signature:
        x, y = self.splits[0]["x"], self.splits[0]["y"]
        return Signature(seq_len=x.shape[1], input_size=x.shape[-1], output_size=y.shape[-1])

    @property
    def size(self) -> int:
        """The number of training sequences."""
        return len(self.splits[0]["x"])

    @property
    def criterion(self) -> Criterion:
        return Criterion(
            baseline=self.splits[1]["y"].flatten(0, -2).var(0, correction=0).mean().item()
        )

    @property
    def units(self) -> Units | None:
        """The map from the user's units to those of `splits`, if they differ."""
        return None

    def bound(self, traits: Traits) -> Bound | None:
        """Return what is proved on this task about a model with these traits, if anything."""
        return None

    def observations(self) -> tuple[Tensor, Tensor]:
        """Return the X and Y that an estimator may see, in the user's units."""
        return self.splits[0]["x"], self.splits[0]["y"]

    def memory(self) -> int:
        """Return the bytes that `generate` needs, without calling it."""
        return 0

    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        return (prediction - batch["y"]).square().mean()

    def objective(self, prediction: Tensor, batch: Split, progress: float) -> Tensor:
        """Return what training minimises when a share `progress` of the budget is spent."""
        return self.loss(prediction, batch)

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        """Return the task's own measurements on the held-out data."""
        return {}

    def setup(self, stage: str) -> None:
        _ = self.splits

    def train_dataloader(self) -> DataLoader[Split]:
        rows = _Rows(self.splits[0])
        order = self.order or BatchOrder(size=len(rows), batch_size=self.batch_size, seed=0)
        return DataLoader(rows, sampler=order, batch_size=None, collate_fn=dict)

    def val_dataloader(self) -> DataLoader[Split]:
        rows = _Rows(self.splits[1])
        order = torch.arange(len(rows)).split(self.batch_size)
        return DataLoader(rows, sampler=order, batch_size=None, collate_fn=dict)


def take(split: Split, rows: Tensor) -> Split:
    return {name: array.index_select(0, rows) for name, array in split.items()}


class _Rows(Dataset[Split]):
    def __init__(self, split: Split) -> None:
        self.split = split

    def __len__(self) -> int:
        return len(self.split["x"])

    def __getitem__(self, index: Tensor) -> Split:
        return take(self.split, index)
