"""Trains a user's plain module on their loaders, with the same steps as `single_run`.

Such a run has no hooks for a Trainer to call, and calling none takes 2 ms a step. Like a stack, it
therefore steps by itself.
"""

from functools import partial
from typing import Any

import torch
from lightning import LightningModule
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor

from minrank.config.build import build_optimizer, learning_rate
from minrank.models.user import UserModel
from minrank.tasks.loaders import Stream
from minrank.training import interrupts
from minrank.training.run_state import RunState
from minrank.training.single_run import seed_draws


def needs_no_trainer(run: RunState) -> bool:
    trainer = run.spec.trainer
    return (
        isinstance(run.model, UserModel)
        and not isinstance(run.model.module, LightningModule)
        and run.task.streams
        and not (trainer.callbacks or trainer.compile)
        and (trainer.precision, run.batches_per_step) == ("32-true", 1)
    )


def take_plain_steps(run: RunState) -> None:
    """Take the run to its end, or to an interrupt."""
    model, train, clip = run.model, run.splits.train, run.spec.trainer.gradient_clip
    assert isinstance(model, UserModel) and isinstance(train, Stream)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = build_optimizer(run.spec, weights), list[float]()
    for state in run.optimizer_states:
        optimizer.load_state_dict(optimizer.state_dict() | state)
    run.measure_a_copy()

    def gradients(batch: Any) -> Any:
        loss: Tensor = model.loss_on(run.task, batch)
        optimizer.zero_grad()
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(weights, clip)
        losses.append(loss.item())
        return loss

    with torch.random.fork_rng([run.device] if run.device.type == "cuda" else []):
        for batch in train.part.endless(run.spec.seed, run.step):
            seed_draws(run, run.step)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(run.spec, run.step)
            losses.clear()
            optimizer.step(partial(gradients, move_data_to_device(batch, run.device)))
            run.optimizer_states = [optimizer.state_dict()]
            run.took_steps(1, losses[-1:])
            if run.done or interrupts.requested():
                return
