"""Trains many runs in one Lightning fit."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence

from lightning import LightningModule
from lightning.pytorch.core.hooks import DataHooks, ModelHooks

from minrank.config.schema import locate
from minrank.config.spec import RunSpec
from minrank.errors import first_line
from minrank.models.base import Model
from minrank.tasks.base import Task
from minrank.training import fitting, interrupts
from minrank.training.active import ActiveRun
from minrank.training.failures import contained
from minrank.training.vectorised import ENTRYWISE_OPTIMIZERS, advance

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
]


def why_not_stacked(spec: RunSpec) -> str | None:
    """Return what a stack would skip or get wrong for this run, as far as its classes tell."""
    for group, base, hooks in (("model", Model, _MODEL_HOOKS), ("task", Task, _DATA_HOOKS)):
        cls = locate(group, spec.settings[f"{group}._target_"])
        for hook in hooks:
            if getattr(cls, hook) is not getattr(base, hook):
                return f"{group}={spec.settings[group]} has its own {hook}"
    if locate("optimizer", spec.settings["optimizer._target_"]) not in ENTRYWISE_OPTIMIZERS:
        return (
            f"optimizer={spec.settings['optimizer']} is not known to treat each weight separately"
        )
    return None


def train_stack(runs: Sequence[ActiveRun]) -> None:
    """Train the runs to their ends, except those that turn out not to work under vmap."""
    with fitting.trainer(runs[0].device) as trainer:
        trainer.fit(Stack(runs), train_dataloaders=itertools.count())


class Stack(LightningModule):
    """One Lightning step takes every live run to its next evaluation, a shape at a time."""

    def __init__(self, runs: Sequence[ActiveRun]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.live = list(runs)

    def configure_optimizers(self) -> None:
        """Each lane makes its own."""

    def training_step(self, batch: int) -> None:
        groups: dict[Hashable, list[ActiveRun]] = defaultdict(list)
        for run in self.live:
            shapes = tuple(tensor.shape for tensor in run.model.state_dict().values())
            key = run.spec.model_key, run.signature, shapes, run.batch_size, run.steps_to_evaluation
            groups[key].append(run)
        self.live = [run for group in groups.values() for run in self._advance(group, batch == 0)]
        self.trainer.should_stop = not self.live or interrupts.requested()

    def _advance(self, group: list[ActiveRun], verify: bool) -> list[ActiveRun]:
        if interrupts.requested():
            return group
        try:
            taken = advance(group, verify=verify)
        except Exception as error:  # Alone, the run either works or fails with a cause of its own.
            group[0].emit(
                f"model={group[0].spec.settings['model']} trains one run at a time, because "
                f"stacking it raised {first_line(error)}"
            )
            return []
        for run, steps, losses in taken:
            with contained(run):
                run.took_steps(steps, losses)
        return [run for run in group if not run.done]
