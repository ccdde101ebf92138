"""What a task that forecasts offers beyond its windows: a linear fit, and examples to draw."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from minrank.data.arrays import chunks
from minrank.data.linear_forecast import LinearForecast, repeated
from minrank.limits import at_most_threads
from minrank.signature import Signature, Split
from minrank.tasks.base import Criterion, Task, take

_MOST_WINDOWS, _FEWEST_WINDOWS = 2**14, 2**11
_USUAL_NUMBERS, _MOST_NUMBERS = 2**23, 2**26
_VALIDATION, _EXAMPLES = 0.2, 4
_TOLERANCE, _LEAST_OF_NAIVE, _ROUNDING = 0.02, 0.05, 1e-9

_fitted: WeakKeyDictionary[Task, dict[float, LinearForecast]] = WeakKeyDictionary()


def linear_forecast(task: Task, validation: float | None) -> LinearForecast:
    """Fit it once for each task, on a sample of the training set."""
    fitted, fraction = _fitted.setdefault(task, {}), validation or _VALIDATION
    if fraction not in fitted:
        train, held, _ = task.train_validation_test(fraction)
        with at_most_threads(1), torch.autocast("cpu", enabled=False):
            fitted[fraction] = LinearForecast(task.signature).fit(sample(train), sample(held))
    return fitted[fraction]


def start_from_linear(model: nn.Module, task: Task, validation: float | None) -> None:
    for part in model.modules():
        if isinstance(part, LinearForecast):
            part.load_state_dict(linear_forecast(task, validation).state_dict())


def last_value(x: Tensor, signature: Signature) -> Tensor:
    return repeated(x[:, -1:], signature)


def constant(x: Tensor) -> Tensor:
    """The training mean, in standard units."""
    return x.new_zeros(())


def loss_of(forecast: Callable[[Tensor], Tensor], split: Split) -> float:
    """Return the mean squared error, in standard units."""
    total = count = 0.0
    for rows in chunks(np.arange(len(split["x"])), split["x"].shape[1:].numel()):
        batch = take(split, torch.from_numpy(rows))
        errors = (forecast(batch["x"]) - batch["y"]).double()[batch.get("scored", ...)]
        total, count = total + errors.square().sum().item(), count + errors.numel()
    return total / count


def forecast_criterion(task: Task, tolerance: float | None, *, by_column: bool) -> Criterion:
    """The tolerance is a fraction of the linear forecast's error.

    A series that drifts has so large a variance that any forecast is within a fraction of that.
    """
    assert task.units is not None
    linear, last, mean = (
        loss_of(forecast, task.splits[1])
        for forecast in (
            linear_forecast(task, task.validation_fraction),
            partial(last_value, signature=task.signature),
            constant,
        )
    )
    # An exact linear forecast would leave no tolerance at all.
    error = max(linear, _LEAST_OF_NAIVE * min(last, mean), _ROUNDING)
    scale = 1 / (mean or 1) if by_column else task.units.loss_scale
    return Criterion(
        metric="relative_loss" if by_column else "loss",
        tolerance=float(f"{(tolerance or _TOLERANCE) * error * scale:.3g}"),
        baseline=mean * scale,
        absolute=True,
    )


def sample(split: Split) -> Split:
    """Return a bounded number of windows, however long the series is."""
    size, each = len(split["x"]), split["x"].shape[1:].numel()
    most = max(_USUAL_NUMBERS // each, min(_FEWEST_WINDOWS, _MOST_NUMBERS // each), 2)
    rows = np.random.default_rng(0).choice(size, min(size, most, _MOST_WINDOWS), replace=False)
    return take(split, torch.from_numpy(np.sort(rows)))


@torch.no_grad()
def examples(predict: Callable[[Tensor], Tensor], task: Task, test: Split) -> dict[str, np.ndarray]:
    """Return the first target's past, its future and the forecast, for windows spread over the test set."""
    signature, units = task.signature, task.units
    batch = take(test, torch.linspace(0, len(test["x"]) - 1, _EXAMPLES).long())
    truth = batch["y"].where(batch["scored"], torch.nan) if "scored" in batch else batch["y"]
    steps = [last_value(batch["x"][:, : step + 1], signature) for step in range(signature.seq_len)]
    truth, forecast, past = (
        (units.decode_y(y) if units else y.double())[..., :: len(signature.target_columns)]
        for y in (truth, predict(batch["x"]), torch.stack(steps, dim=1))
    )
    shown = {"test_past": past[..., 0], "test_truth": truth, "test_forecast": forecast}
    return {name: np.ascontiguousarray(values.numpy()) for name, values in shown.items()}
