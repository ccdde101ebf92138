"""What a run must do for Lightning's hooks that average or prune its weights."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn
from torch.nn.utils import prune

from minrank.errors import MinrankError, counted

Weights = dict[str, Tensor]


def pruning_masks(model: nn.Module) -> Weights:
    """Return the mask of each weight that `torch.nn.utils.prune` has wrapped."""
    state = model.state_dict()
    names = [key.removesuffix("_orig") for key in state if key.endswith("_orig")]
    return {name: state[f"{name}_mask"] for name in names if f"{name}_mask" in state}


def plain_weights(model: nn.Module) -> Weights:
    """Return the state as a newly built model takes it, with pruned weights at zero."""
    state = model.state_dict()
    for name in pruning_masks(model):
        state[name] = state.pop(f"{name}_orig") * state.pop(f"{name}_mask")
    return state


def apply_masks(model: nn.Module, masks: Weights) -> None:
    for name, mask in masks.items():
        module, _, weight = name.rpartition(".")
        device = model.get_parameter(name).device
        prune.custom_from_mask(model.get_submodule(module), weight, mask.to(device))


def make_pruning_permanent(model: nn.Module) -> None:
    for name in pruning_masks(model):
        module, _, weight = name.rpartition(".")
        prune.remove(model.get_submodule(module), weight)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    """Those of `trainer.callbacks`, and the model's own."""
    return trainer.callbacks  # type: ignore[attr-defined]


def averages_weights(trainer: Trainer) -> bool:
    kinds = WeightAveraging, StochasticWeightAveraging
    return any(isinstance(callback, kinds) for callback in callbacks_of(trainer))


def swa_of(trainer: Trainer) -> StochasticWeightAveraging | None:
    found = (c for c in callbacks_of(trainer) if isinstance(c, StochasticWeightAveraging))
    return next(found, None)


def check_swa_start(swa: StochasticWeightAveraging, max_steps: int, eval_every: int) -> None:
    """Lightning would end such a fit with the weights from before it."""
    epochs = math.ceil(max_steps / eval_every)
    if swa.swa_start >= epochs:
        raise MinrankError(
            f"StochasticWeightAveraging starts in epoch {swa.swa_start + 1}, and the run has "
            f"{counted(epochs, 'epoch')} of trainer.eval_every={eval_every} steps. "
            "Lower swa_epoch_start or trainer.eval_every."
        )


@torch.no_grad()
def take_swa_average(
    swa: StochasticWeightAveraging, model: LightningModule, inputs: Iterable[Tensor]
) -> bool:
    """Give the model the average so far, if there is one, and batch norms that fit it.

    The callback does neither if the fit ends early, nor the second if it is limited by steps.
    """
    state = swa.state_dict()
    if state["n_averaged"]:
        for name, weight in model.named_parameters():
            weight.copy_(state["average_model_state"][name])
        torch.optim.swa_utils.update_bn(inputs, model, model.device)
    return bool(state["n_averaged"])


def saved_by_hooks(trainer: Trainer, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return what `on_save_checkpoint` hooks add to a checkpoint or replace, such as an average."""
    model, hooked = trainer.lightning_module, dict(checkpoint)
    for callback in callbacks_of(trainer):
        callback.on_save_checkpoint(trainer, model, hooked)
    model.on_save_checkpoint(hooked)
    return {key: value for key, value in hooked.items() if value is not checkpoint.get(key)}


def load_by_hooks(trainer: Trainer, checkpoint: dict[str, Any]) -> None:
    trainer.lightning_module.on_load_checkpoint(checkpoint)
    for callback in callbacks_of(trainer):
        callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
