"""Fine-tunes the shrunk attention layers on the original model's predictions. The rest is frozen."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.pretrained.files import TensorsByName
from minrank.pretrained.job import StageBar
from minrank.pretrained.model import LoadedModel
from minrank.shrink.files import ShrinkSettings
from minrank.shrink.fit import Stages
from minrank.shrink.layers import swapped
from minrank.shrink.texts import WindowSet, fitting_inputs

_WARMUP = 0.1
# The size that a weight of zeros, such as a new bias, is taken to have.
_SMALLEST_SCALE = 0.01
_ADAM = ("step", "exp_avg", "exp_avg_sq")


def distil(
    loaded: LoadedModel,
    layers: Sequence[Any],
    split: WindowSet,
    settings: ShrinkSettings,
    stages: Stages,
    name: str,
    progress_bar: StageBar,
) -> None:
    """Change `layers` in place, one window a step. The stage `name` holds how far it has come."""
    steps, weights = settings.distill_steps, list(nn.ModuleList(layers).parameters())
    # Half precision would round the updates away, so the optimizer works on copies.
    copies = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    # Folded weights differ widely in size, so each moves by a fraction of its own.
    scales = [max(copy.square().mean().sqrt().item(), _SMALLEST_SCALE) for copy in copies]
    optimizer = torch.optim.Adam([{"params": [copy]} for copy in copies], betas=(0.9, 0.99))
    start = _restore(stages.read(name), copies, optimizer)
    progress_bar.stage("resuming distillation" if start else "distilling", steps - start, "step")
    for step in range(start, steps):
        _assign(weights, copies)
        inputs = fitting_inputs(loaded, split.batch([step % len(split)]).inputs, step)
        gradients = _gradients(loaded, layers, weights, inputs)
        for copy, gradient in zip(copies, gradients, strict=True):
            copy.grad = gradient.float()
        if not nn.utils.clip_grad_norm_(copies, 1.0).isfinite():
            raise MinrankError(
                f"Distillation diverged at step {step + 1}. Lower distill_lr, or use dtype=float32. "
                "The fit is kept."
            )
        rate = settings.distill_lr * min((step + 1) / (_WARMUP * steps + 1), 1 - step / steps)
        for group, scale in zip(optimizer.param_groups, scales, strict=True):
            group["lr"] = rate * scale
        optimizer.step()
        if stages.due() or step + 1 == steps:
            stages.write(name, _state(step + 1, copies, optimizer if step + 1 < steps else None))
        progress_bar.advance(1)
    _assign(weights, copies)


def _gradients(
    loaded: LoadedModel,
    layers: Sequence[Any],
    weights: list[nn.Parameter],
    inputs: dict[str, Any],
) -> tuple[Tensor, ...]:
    """Of the Kullback-Leibler divergence from the original's predictions, for a token."""
    wanted = loaded.model(**inputs).logits.softmax(-1, torch.float32)
    try:
        for weight in weights:
            weight.requires_grad_()
        with swapped(loaded, layers), torch.enable_grad():
            logits = loaded.model(**inputs).logits
        slope = logits.detach().softmax(-1, torch.float32).sub_(wanted).div_(logits.shape[1])
        return torch.autograd.grad(logits, weights, slope.to(logits.dtype))
    finally:
        for weight in weights:
            weight.requires_grad_(False)


def _assign(weights: list[nn.Parameter], copies: list[Tensor]) -> None:
    for weight, copy in zip(weights, copies, strict=True):
        weight.copy_(copy)


def _state(
    done: int, copies: list[Tensor], optimizer: torch.optim.Optimizer | None
) -> TensorsByName:
    state = {"done": torch.tensor(done)}
    for index, copy in enumerate(copies):
        state[f"{index}.weight"] = copy
        if optimizer:
            state |= {f"{index}.{key}": optimizer.state[copy][key] for key in _ADAM}
    return state


def _restore(
    state: TensorsByName | None, copies: list[Tensor], optimizer: torch.optim.Optimizer
) -> int:
    """Return the number of steps that are done."""
    if state is None:
        return 0
    for index, copy in enumerate(copies):
        copy.copy_(state[f"{index}.weight"])
    if "0.step" in state:
        moments = {i: {key: state[f"{i}.{key}"] for key in _ADAM} for i in range(len(copies))}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
    return int(state["done"])
