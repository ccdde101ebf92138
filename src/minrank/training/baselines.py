"""Fits a constant and a linear model, which a reference must not be far worse than."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from minrank.models.backbone import unpad
from minrank.models.base import Model
from minrank.signature import IGNORED, Signature, Split
from minrank.store.out import Fits
from minrank.tasks.base import Task, take
from minrank.tasks.forecasts import last_value, linear_forecast
from minrank.tasks.text import Text
from minrank.training.evaluation import measure

_MOST_INPUTS, _MOST_OUTPUTS, _MOST_WEIGHTS = 2**23, 2**21, 2**20
_ROUNDS, _STEPS_A_ROUND, _PATIENCE = 60, 3, 8
_RIDGE_PENALTIES = (1, 0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4, 1e-6)


class Constant(Model):
    """Predicts the mean of the training targets, or their labels' frequencies."""

    def __init__(self, *, signature: Signature, level: Tensor) -> None:
        super().__init__(signature=signature, rank=0)
        self.level = nn.Parameter(level.clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.level.expand(*x.shape[: 1 if self.signature.per_sequence else 2], -1)


class LinearModel(Constant):
    """Linear in the position's own input and in the mean of those that it may see.

    With `in_order`, it is linear in the input at each of those positions.
    """

    def __init__(self, *, signature: Signature, level: Tensor, in_order: bool) -> None:
        super().__init__(signature=signature, level=level)
        n, inputs, outputs = signature.seq_len, signature.input_size, signature.output_size
        self.own, self.pooled = (nn.Parameter(torch.zeros(inputs, outputs)) for _ in range(2))
        places = 1 if signature.per_sequence else n
        self.by_place = nn.Parameter(torch.zeros(n, places, inputs, outputs)) if in_order else None

    def forward(self, x: Tensor) -> Tensor:
        signature = self.signature
        x, mask = unpad(x, signature)
        seen = (torch.ones(x.shape[:2]) if mask is None else mask.float())[..., None]

        def mapped(weight: Tensor) -> Tensor:
            is_token = signature.inputs == "tokens"
            return seen * (nn.functional.embedding(x, weight) if is_token else x.float() @ weight)

        if signature.causal and not signature.per_sequence:
            y = mapped(self.pooled).cumsum(1) / seen.cumsum(1).clamp(min=1)
        else:
            y = mapped(self.pooled).sum(1, keepdim=True) / seen.sum(1, keepdim=True).clamp(min=1)
        if self.by_place is not None:
            weight: Tensor = self.by_place
            if signature.causal and not signature.per_sequence:
                weight = weight * torch.ones(weight.shape[:2]).triu()[..., None, None]
            y = y + torch.einsum("bni,nmio->bmo", x.float() * seen, weight)
        return self.level + (y[:, 0] if signature.per_sequence else y + mapped(self.own))


class FixedForecast(Model):
    def __init__(self, signature: Signature, forecast: Callable[[Tensor], Tensor]) -> None:
        super().__init__(signature=signature, rank=0)
        self.forecast = forecast

    def forward(self, x: Tensor) -> Tensor:
        return self.forecast(x)


def fit_baselines(task: Task, fraction: float | None) -> Fits:
    """Return none for a task whose targets are not the labels or vectors that its signature names."""
    signature = task.signature
    train, *judged = task.train_validation_test(fraction) if fraction else task.splits
    if signature.horizon:
        return _measured(_simple_forecasts(task, fraction), task, judged)
    sample = _some(train, signature)
    if not _has_plain_targets(sample, signature) or len(sample["x"]) < 2:
        return {}
    level = _level(_many_labels(train) if isinstance(task, Text) else sample, signature)
    models: dict[str, Model] = {"constant": Constant(signature=signature, level=level)}
    if task.streams:
        # Nothing says that a user's targets may follow from later positions, or what their loss is.
        signature = replace(signature, causal=True)
        if signature.outputs == "vectors":
            _descended(models["constant"], task, sample, sample)
    if fraction:
        fitting, validation = sample, _some(judged[0], signature)
    else:  # The test set must not choose the fit.
        rows = torch.arange(len(sample["x"]))
        fitting, validation = take(sample, rows[rows % 5 > 0]), take(sample, rows[::5])
    is_regression = signature.per_sequence and signature.outputs == "vectors"
    fitted = [
        (_ridge if is_regression and model.by_place is not None else _descended)(
            model, task, fitting, validation
        )
        for model in _linear_models(signature, level)
    ]
    if fitted:
        models["linear"] = min(fitted, key=lambda pair: pair[0])[1]
    return _measured(models, task, judged)


def _simple_forecasts(task: Task, fraction: float | None) -> dict[str, Model]:
    signature = task.signature
    return {
        "constant": Constant(signature=signature, level=torch.zeros(signature.output_size)),
        "last_value": FixedForecast(signature, partial(last_value, signature=signature)),
        "linear": FixedForecast(signature, linear_forecast(task, fraction)),
    }


def _measured(models: dict[str, Model], task: Task, judged: list[Split]) -> Fits:
    fits, metric = {}, task.criterion.metric
    for name, model in models.items():
        found = [measure(model, task, p, torch.device("cpu"), scores=False).metrics for p in judged]
        values = [
            found[0].get(metric, math.nan),
            found[-1].get(metric, math.nan),
            found[-1]["loss"],
        ]
        if all(map(math.isfinite, values)):
            fits[name] = dict(zip(("validation", "test", "loss"), values, strict=True))
            fits[name] |= {key: value for key, value in found[-1].items() if key == "accuracy"}
    return fits


def _linear_models(signature: Signature, level: Tensor) -> list[LinearModel]:
    weights = signature.input_size * signature.output_size
    by_place = weights * signature.seq_len ** (1 if signature.per_sequence else 2)
    orders = [False] if weights <= _MOST_WEIGHTS else []
    if signature.inputs != "tokens" and not signature.test_seq_len and by_place <= _MOST_WEIGHTS:
        orders.append(True)
    return [LinearModel(signature=signature, level=level, in_order=order) for order in orders]


def _some(split: Split, signature: Signature) -> Split:
    """Return as many of the sequences as a fit can take at once."""
    count, length = split["x"].shape[:2]
    most = min(
        _MOST_INPUTS // math.prod(split["x"].shape[1:]),
        _MOST_OUTPUTS // (signature.output_size * (1 if signature.per_sequence else length)),
    )
    return take(
        split, torch.from_numpy(np.random.default_rng(0).permutation(count)[: max(most, 5)])
    )


def _many_labels(split: Split) -> Split:
    """The few sequences that a fit can take say little of a large vocabulary's frequencies."""
    count, length = split["y"].shape
    return {"y": split["y"][torch.arange(0, count, math.ceil(count * length / _MOST_OUTPUTS))]}


def _has_plain_targets(split: Split, signature: Signature) -> bool:
    shape = tuple(split["x"].shape[: 1 if signature.per_sequence else 2])
    if signature.outputs == "vectors":
        shape += (signature.output_size,)
    return split["y"].shape == shape and split["x"].ndim == (
        2 if signature.inputs == "tokens" else 3
    )


def _level(split: Split, signature: Signature) -> Tensor:
    y = split["y"]
    if signature.outputs == "vectors":
        return (y[split["scored"]] if "scored" in split else y.flatten(0, -2)).float().mean(0)
    counts = y[y != IGNORED].long().bincount(minlength=signature.output_size) + 1
    return (counts / counts.sum()).log()


@torch.no_grad()
def _ridge(
    model: LinearModel, task: Task, fitting: Split, validation: Split
) -> tuple[float, LinearModel]:
    """Solve least squares exactly, since the steps of a series are too alike for a descent to do well."""
    assert model.by_place is not None
    x, mask = unpad(fitting["x"], model.signature)
    # Whitening magnifies the small differences between columns, which the penalty should damp.
    unwhiten = torch.eye(x.shape[-1])
    if task.units and task.units.x_map is not None:
        unwhiten = nn.functional.normalize(task.units.x_map.pinverse(), dim=0).float()
    x = ((x if mask is None else x * mask[..., None]).float() @ unwhiten).flatten(1)
    mean, level = x.mean(0), fitting["y"].float().mean(0)
    left, values, right = torch.linalg.svd(x - mean, full_matrices=False)
    projected, found = left.T @ (fitting["y"] - level).float(), []
    for penalty in _RIDGE_PENALTIES:
        weight = right.T @ ((values / (values**2 + penalty * len(x)))[:, None] * projected)
        model.by_place.copy_(unwhiten @ weight.view_as(model.by_place))
        model.level.copy_(level - mean @ weight)
        found.append((task.loss(model(validation["x"]), validation).item(), copy.deepcopy(model)))
    return min(found, key=lambda pair: pair[0])


@torch.enable_grad()
def _descended(model: Model, task: Task, fitting: Split, validation: Split) -> tuple[float, Model]:
    """Fit by L-BFGS, and return the least validation loss and its model. Stopping there regularises."""
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=_STEPS_A_ROUND,
        max_eval=10 * _STEPS_A_ROUND,
        history_size=20,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = task.loss(model(fitting["x"]), fitting)
        if value.requires_grad:
            value.backward()
        return value

    least, best, best_round = math.inf, copy.deepcopy(model.state_dict()), 0
    for round_ in range(_ROUNDS):
        with torch.no_grad():
            value = task.loss(model(validation["x"]), validation).item()
        if value < least:
            least, best, best_round = value, copy.deepcopy(model.state_dict()), round_
        if round_ - best_round >= _PATIENCE or not math.isfinite(value):
            break
        optimizer.step(loss)
    model.load_state_dict(best)
    return least, model
