"""What every model provides."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import ClassVar

import torch
from lightning import LightningModule
from torch import Tensor

from minrank.tasks.base import Signature, Split, Task


class Model(LightningModule):
    """Subclass this and write `forward`.

    The constructor takes `signature` and `rank` by keyword; its other arguments are the `model.*`
    keys. A model that overrides a Lightning hook, such as `training_step`, trains outside stacks.
    """

    accepts: ClassVar[tuple[str, ...]] = ("vectors",)
    """The kinds of input that the model can read."""

    def __init__(self, *, signature: Signature, rank: int) -> None:
        super().__init__()
        self.signature, self.rank = signature, rank
        self.progress = 0.0
        self.make_optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer] = partial(
            torch.optim.Adam, lr=Task.lr
        )

    @property
    def task(self) -> Task:
        task: Task = self.trainer.datamodule  # type: ignore[attr-defined]
        return task

    def activations(self) -> int:
        """Return about how many numbers training on one sequence holds at once."""
        n, widths = self.signature.seq_len, self.signature.input_size + self.signature.output_size
        return 4 * n * (n + self.rank + widths)

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """Return measurements of the model itself, given a few held-out inputs."""
        return {}

    def training_step(self, batch: Split, batch_idx: int) -> Tensor:
        return self.task.objective(self(batch["x"]), batch, self.progress)

    def validation_step(self, batch: Split, batch_idx: int) -> None:
        self.log("loss", self.task.loss(self(batch["x"]), batch), batch_size=len(batch["x"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.make_optimizer(p for p in self.parameters() if p.requires_grad)
