"""What a single run and a stack share: a quiet Trainer, precisions and gradient accumulation."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch import Tensor

from minrank.models.base import as_split
from minrank.tasks.base import scored_counts

WEIGHT_TYPES = {"64-true": torch.float64, "bf16-true": torch.bfloat16, "16-true": torch.float16}
"""The precisions whose weights are not float32."""

_QUIET: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
    "num_sanity_val_steps": 0,
    "max_epochs": 1,
}


def precision_plugin(precision: str, device: torch.device) -> Precision:
    """Return what Lightning would use, for the precisions that a stack takes."""
    if precision == "bf16-mixed":
        return MixedPrecision("bf16-mixed", device.type)
    return DoublePrecision() if precision == "64-true" else Precision()


class Float16(HalfPrecision):
    """Weights and activations in float16, and the optimizer's step and state in float32.

    In float16 a squared gradient under 3e-8 is zero, and so is Adam's eps. Adam divides by their sum.
    """

    def optimizer_step(  # type: ignore[override]
        self, optimizer: Any, model: LightningModule, closure: Callable[[], Any], **options: Any
    ) -> Any:
        def gradients() -> Any:
            model.half()  # An optimizer may ask for them several times.
            loss = closure()
            model.float()
            return loss

        try:
            return super().optimizer_step(optimizer, model, gradients, **options)
        finally:
            model.half()


@contextmanager
def as_optimized(model: LightningModule) -> Iterator[None]:
    """An optimizer converts the state that it loads to the type of its weights."""
    if not isinstance(model.trainer.precision_plugin, Float16):
        yield
        return
    model.float()
    yield
    model.half()


class _Trainer(Trainer):
    budget: tuple[int, int] | None = None
    """For a user's module to read: the passes over the data, and the steps. Our epochs are shorter."""

    @property
    def max_epochs(self) -> int | None:
        return self.budget[0] if self.budget else super().max_epochs

    @property
    def estimated_stepping_batches(self) -> int | float:
        return self.budget[1] if self.budget else super().estimated_stepping_batches


@contextmanager
def trainer(device: torch.device, **options: Any) -> Iterator[_Trainer]:
    logs = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [log.level for log in logs]
    gpus = [device] if device.type == "cuda" else []
    # Without an environment, Lightning takes a surrounding SLURM job for a distributed one.
    plugins: list[Any] = [LightningEnvironment()]
    if options.get("precision") == "16-true":
        plugins.append(Float16(options.pop("precision")))
    with warnings.catch_warnings(), torch.random.fork_rng(gpus):
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        for log in logs:
            log.setLevel(logging.WARNING)
        try:
            options = {
                "accelerator": device.type,
                "devices": [device.index] if gpus else 1,
            } | options
            made = _Trainer(plugins=plugins, **(_QUIET | options))
            # `interrupts` acts on SIGTERM. Lightning's handler, which has no public switch, would
            # leave the fit before the hooks of its end, and broadcast in the middle of a step.
            vars(made._signal_connector)["register_signal_handlers"] = lambda: None
            yield made
        finally:
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)


def scored_positions(batch: Any) -> Tensor:
    """Return what a batch's loss is a mean over. Batches of a user's own form count alike."""
    is_ours = isinstance(batch, Mapping | Sequence)
    split = as_split(batch) if is_ours else {}
    if not isinstance(split.get("y"), Tensor):
        return torch.ones(())
    return scored_counts(split).sum()


def batch_weights(counts: Sequence[Tensor]) -> Tensor:
    """Return the fraction of its step that each batch is, along the first axis."""
    stacked = torch.stack(list(counts)).cpu().double()
    return stacked / stacked.sum(0).clamp(min=1)
