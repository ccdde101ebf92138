"""Fits a layer's kernels by L-BFGS, which starts each step from their Kronecker curvature."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from minrank.prediction.heads import Curvature, Head
from minrank.prediction.layer import Fit

_MEMORY, _MOST_STEPS, _MOST_HALVINGS = 20, 300, 8
_STEPS_PER_CURVATURE = 6
_STEPS_AVERAGED, _STEPS_OF_HOPE = 2, 30


class Unsettled(Exception):
    """The loss was still falling at the last step that is allowed."""


def descend(
    fit: Fit,
    tolerance: float,
    *,
    goal: float = math.inf,
    patience: int = _STEPS_AVERAGED,
    most_steps: int | None = None,
    ridge: float = 0.0,
) -> Fit:
    """Return the fit at which steps lower the loss by under `tolerance` times the noise.

    Args:
        fit: where to start.
        tolerance: in units of the noise's variance.
        goal: a loss that the caller hopes for. The fit ends when it is clearly out of reach.
        patience: the fewest steps, since a new head starts slowly.
        most_steps: end there, where otherwise too many steps raise `Unsettled`.
        ridge: the weight of each kernel's squared norm, in units of the noise's variance.
    """
    history: deque[tuple[Tensor, Tensor]] = deque(maxlen=_MEMORY)
    gains: deque[float] = deque(maxlen=_STEPS_AVERAGED)
    for count in range(most_steps or _MOST_STEPS):
        if count % _STEPS_PER_CURVATURE == 0 or count == 2:
            penalty = ridge * fit.noise
            curvatures, slope = fit.curvatures(penalty), _slope(fit, penalty)
        step = _two_loops(slope, history, partial(_newton, fit, curvatures))
        if (found := _line_search(fit, step, penalty)) is None:
            if not history:
                return fit
            history.clear()
            continue
        gains.append(_objective(fit, penalty) - _objective(found, penalty))
        step, fit = _flat(found.heads) - _flat(fit.heads), found
        needed = max(tolerance * fit.noise, (fit.loss - goal) / _STEPS_OF_HOPE)
        if count + 1 >= patience and sum(gains) / len(gains) < needed:
            return fit
        change = slope - (slope := _slope(fit, penalty))
        if step @ change > 0:
            history.append((step, change))
    if most_steps is None:
        raise Unsettled
    return fit


def _objective(fit: Fit, penalty: float) -> float:
    return fit.loss + penalty * fit.kernels.double().square().sum().item()


def _slope(fit: Fit, penalty: float) -> Tensor:
    """Return minus half the gradient in all heads' factors."""
    slopes = []
    for head, descent in zip(fit.heads, fit.descents, strict=True):
        whole = descent - penalty * head.kernel
        slopes.append(Head(whole @ head.right, whole.T @ head.left))
    return _flat(slopes)


def _newton(fit: Fit, curvatures: Sequence[Curvature], slope: Tensor) -> Tensor:
    damping = fit.noise * sum(fit.layer.shape)
    parts = zip(curvatures, fit.heads, _shaped(slope, fit.heads), strict=True)
    return _flat([curvature.factored_step(head, own, damping) for curvature, head, own in parts])


def _two_loops(
    slope: Tensor, history: Sequence[tuple[Tensor, Tensor]], newton: Callable[[Tensor], Tensor]
) -> Tensor:
    """torch's own L-BFGS takes no preconditioner, and needs several times the steps."""
    shares = []
    for step, change in reversed(history):
        shares.append(step @ slope / (step @ change))
        slope = slope - shares[-1] * change
    direction = newton(slope)
    if history:
        step, change = history[-1]
        direction = direction * (step @ change / (change @ newton(change)))
    for (step, change), share in zip(history, reversed(shares), strict=True):
        direction = direction + step * (share - change @ direction / (step @ change))
    return direction


def _line_search(fit: Fit, step: Tensor, penalty: float) -> Fit | None:
    start = _flat(fit.heads)
    if fit.layer.mixer == "softmax":
        # A long step saturates the softmax, and the gradient is then gone.
        longest = max(
            (new.kernel - old.kernel).norm().item() / max(1.0, old.kernel.norm().item() / 2)
            for old, new in zip(fit.heads, _shaped(start + step, fit.heads), strict=True)
        )
        step = step / max(1.0, longest)
    for halvings in range(_MOST_HALVINGS):
        trial = Fit(fit.layer, _shaped(start + step / 3**halvings, fit.heads))
        if _objective(trial, penalty) < _objective(fit, penalty):
            return trial
    return None


def _flat(heads: Sequence[Head]) -> Tensor:
    return torch.cat([part.flatten() for head in heads for part in (head.left, head.right)])


def _shaped(flat: Tensor, like: Sequence[Head]) -> list[Head]:
    factors = [part for head in like for part in (head.left, head.right)]
    parts = flat.split([factor.numel() for factor in factors])
    shaped = [part.view(factor.shape) for part, factor in zip(parts, factors, strict=True)]
    return [Head(left, right) for left, right in zip(shaped[::2], shaped[1::2], strict=True)]
