"""Trains many runs in one Lightning fit."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from lightning import LightningModule
from lightning.pytorch.core.hooks import DataHooks, ModelHooks

from minrank.config.build import model_class
from minrank.config.run_settings import RunSettings
from minrank.config.schema import locate
from minrank.errors import first_line
from minrank.models.backbone import Backbone
from minrank.models.base import Model
from minrank.tasks.base import Task
from minrank.training import fitting, interrupts
from minrank.training.run_state import RunState, contained
from minrank.training.single_run import VALIDATION_HOOKS
from minrank.training.vectorised import ENTRYWISE_OPTIMIZERS, LogsValues, advance, is_large

_DATA_HOOKS = [name for name in vars(DataHooks) if "batch" in name] + ["train_dataloader"]
_MODEL_HOOKS = [
    *(
        "training_step",
        "configure_optimizers",
        "configure_callbacks",
        "configure_gradient_clipping",
    ),
    *("backward", "optimizer_step", "optimizer_zero_grad", "setup"),
    *(
        name
        for name in vars(ModelHooks)
        if name.startswith(("on_train", "on_fit", "on_before", "on_after"))
    ),
    *_DATA_HOOKS,
    *VALIDATION_HOOKS,
]
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")


def why_not_stacked(spec: RunSettings) -> str | None:
    """Return what a stack would skip or get wrong for this run, as far as its classes tell."""
    model, task = model_class(spec.model.target)[0], locate("task", spec.task.target)
    if issubclass(model, Backbone) and spec.model.arguments.get("dropout"):
        return "dropout needs random draws of its own in each run"
    if spec.trainer.callbacks:
        return "trainer.callbacks need a Trainer for each run"
    if spec.trainer.precision == "16-mixed":
        return "trainer.precision=16-mixed scales the loss of each run by itself"
    if spec.trainer.precision not in _PRECISIONS:
        return f"at trainer.precision={spec.trainer.precision}, a stack would round the weights otherwise"
    for group, cls, base, hooks in (
        ("model", model, Model, _MODEL_HOOKS),
        ("task", task, Task, _DATA_HOOKS),
    ):
        for hook in hooks:
            if getattr(cls, hook) is not getattr(base, hook):
                return f"{group}={spec.flat[group]} has its own {hook}"
    if locate("optimizer", spec.optimizer.target) not in ENTRYWISE_OPTIMIZERS:
        return f"optimizer={spec.optimizer.name} is not known to treat each weight separately"
    return None


def train_stack(runs: Sequence[RunState]) -> None:
    """Train the runs to their ends, except those that turn out not to work under vmap."""
    with fitting.trainer(runs[0].device) as trainer:
        trainer.fit(Stack(runs), train_dataloaders=itertools.count())


class Stack(LightningModule):
    """One Lightning step takes every live run to its next evaluation, a shape at a time."""

    def __init__(self, runs: Sequence[RunState]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.live = list(runs)

    def configure_optimizers(self) -> None:
        """Each OptimizerGroup makes its own."""

    def training_step(self, batch: int) -> None:
        groups: dict[Hashable, list[RunState]] = defaultdict(list)
        for run in self.live:
            shapes = tuple(tensor.shape for tensor in run.model.state_dict().values())
            shapes += tuple(array.shape[1:] for array in run.parts.train.values())
            key = run.spec.model_key, run.signature, shapes, run.step_size, run.steps_to_evaluation
            arithmetic = run.spec.trainer.precision, run.batches_per_step
            groups[run.spec.run_id if is_large(run) else (key, arithmetic)].append(run)
        self.live = [run for group in groups.values() for run in self._advance(group, batch == 0)]
        self.trainer.should_stop = not self.live or interrupts.requested()

    def _advance(self, group: list[RunState], verify: bool) -> list[RunState]:
        if interrupts.requested():
            return group
        try:
            taken = advance(group, verify=verify)
        except LogsValues:
            name = group[0].spec.model.name
            group[0].emit(f"model={name} trains one run at a time, because it calls self.log.")
            return []
        except Exception as error:  # Alone, the run either works or fails with a cause of its own.
            group[0].emit(
                f"model={group[0].spec.model.name} trains one run at a time, because "
                f"stacking it raised {first_line(error)}"
            )
            return []
        for run, steps, losses in taken:
            with contained(run):
                run.took_steps(steps, losses)
        return [run for run in group if not run.done]
