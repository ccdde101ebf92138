"""A quiet Lightning fit on one device."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from minrank.errors import MinrankError


def devices(accelerator: str) -> list[torch.device]:
    """Return the devices that an accelerator setting means here, without starting CUDA."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if accelerator == "cpu" or (accelerator == "auto" and not gpus):
        return [torch.device("cpu")]
    if accelerator != "mps" and gpus:
        return gpus
    if accelerator != "cuda" and torch.backends.mps.is_available():
        return [torch.device("mps")]
    raise MinrankError(
        f"trainer.accelerator={accelerator}, but torch finds no such device here. "
        "Use trainer.accelerator=auto."
    )


@contextmanager
def trainer(device: torch.device, **options: Any) -> Iterator[Trainer]:
    logs = [logging.getLogger(f"lightning.{name}") for name in ("pytorch", "fabric")]
    levels = [log.level for log in logs]
    gpus = [device] if device.type == "cuda" else []
    # Lightning answers SIGTERM with a clean exit. `interrupts` has noted the signal and raises.
    with warnings.catch_warnings(), torch.random.fork_rng(gpus), suppress(SIGTERMException):
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="lightning")
        for log in logs:
            log.setLevel(logging.WARNING)
        try:
            yield Trainer(
                accelerator=device.type,
                devices=[device.index] if gpus else 1,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                limit_val_batches=0,
                num_sanity_val_steps=0,
                max_epochs=1,
                # Otherwise Lightning takes a surrounding SLURM job for a distributed one.
                plugins=[LightningEnvironment()],
                **options,
            )
        finally:
            for log, level in zip(logs, levels, strict=True):
                log.setLevel(level)
