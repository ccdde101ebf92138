"""A quiet Lightning fit on one device."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins import DoublePrecision, MixedPrecision, Precision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.warnings import PossibleUserWarning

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


class _Trainer(Trainer):
    @property
    def received_sigterm(self) -> bool:
        """`interrupts` acts on it. Lightning would leave the fit before the hooks of its end."""
        return False


@contextmanager
def trainer(device: torch.device, **options: Any) -> Iterator[Trainer]:
    logs = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [log.level for log in logs]
    gpus = [device] if device.type == "cuda" else []
    with warnings.catch_warnings(), torch.random.fork_rng(gpus):
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        for log in logs:
            log.setLevel(logging.WARNING)
        try:
            yield _Trainer(
                accelerator=device.type,
                devices=[device.index] if gpus else 1,
                # Otherwise Lightning takes a surrounding SLURM job for a distributed one.
                plugins=[LightningEnvironment()],
                **(_QUIET | options),
            )
        finally:
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)
