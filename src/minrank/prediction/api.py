"""From a task's data, or from arrays, to a prediction: pick the family that fits, and test its rank."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from minrank.config.schema import check_value
from minrank.data.arrays import Arrays, as_numbers, given_arrays, read_arrays
from minrank.errors import MinrankError
from minrank.limits import at_most_threads
from minrank.prediction import Estimator, Family, FamilyChoice
from minrank.prediction.baselines import closed_form_rank, paper_estimates
from minrank.prediction.families import Attempt, Problem, attempt, mask_could_win
from minrank.prediction.fits import inverse_root
from minrank.store.out import PathName
from minrank.tasks.base import Task
from minrank.tasks.file import FileTask

_NARROW = 16
_UNSUPPORTED = (
    "No rank is predicted: the supported models map vectors to a vector at every position, with no "
    "mask. Try `minrank find`."
)

_WIDEST = 64
"""The Gauss-Newton system has width^4 entries."""

_LONGEST = 2048
_WIDEST_OUTPUT = 4096
_FEWEST_SEQUENCES, _NUMBERS_PER_PARAMETER = 20, 3
_NULL_VARIANCE = 1e-10
# Without a mask and with one. Once a family fits, those that do not are given up early.
_CHEAPEST_FIRST = (
    ("fixed_operator", "linear_qk", "softmax"),
    ("fixed_operator", "softmax", "linear_qk"),
)


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """A rank estimated from the data. It is neither proved nor confirmed by training."""

    predicted_rank: int | None = None
    sentence: str
    mixer: Family | None = None
    causal: bool | None = None
    singular_values: list[float] = field(default_factory=list)
    """Of the fitted kernel, in X's units. If it can trade a scale with V, V has unit columns."""
    noise_level: float | None = None
    """The largest singular value that estimation error alone would give."""
    weakest_detectable: float | None = None
    """A further direction this strong would have been found nine times in ten."""
    baselines: dict[str, float | None] = field(default_factory=dict)
    families: list[dict[str, Any]] = field(default_factory=list)
    """Each family that was tried, the fraction of Y that it left, and why it was rejected."""


def predict(
    data: PathName | Arrays | Task,
    *,
    mixer: FamilyChoice = "auto",
    causal: bool | None = None,
    value: ArrayLike | torch.Tensor | None = None,
    method: Estimator = "gauss_newton",
) -> Prediction:
    """Estimate the rank from a file, a pair (X, Y) or a task's data. It writes no files.

    Args:
        data: sequences of vectors X, and the vectors Y that they map to. For a table whose
            columns need naming, give a `FileTask`.
        mixer: the family to fit: `softmax`, `linear_qk`, `fixed_operator`, or `auto` for the best.
        causal: whether Y depends on no later positions. None lets the data decide.
        value: the value matrix V, where that is known.
        method: `gauss_newton`, `closed_form`, or one of the paper's three measures of rank.
    """
    options: dict[str, Any] = {
        "mixer": check_value("mixer", mixer, FamilyChoice),
        "method": check_value("method", method, Estimator),
        "causal": causal,
        "value": None if value is None else as_numbers("value", value),
    }
    if isinstance(data, str | PathLike):
        data = FileTask(path=os.fspath(data))
    if isinstance(data, Task):
        return predict_task(data, **options)
    if isinstance(data, Mapping):
        raise MinrankError("data must be a path, a task, or a pair of arrays (X, Y).")
    arrays = given_arrays(data)
    if "attention_mask" in arrays:
        return Prediction(sentence=_UNSUPPORTED)
    return _predict_arrays(as_numbers("X", arrays["X"]), as_numbers("Y", arrays["Y"]), **options)


def predict_task(
    task: Task, *, mixer: FamilyChoice, causal: bool | None = None, **options: Any
) -> Prediction:
    """The estimator is given the task's X and Y, and whether it is causal. Nothing else."""
    signature = task.signature
    regression = signature.inputs == signature.outputs == "vectors"
    if not regression or signature.per_sequence or signature.padded:
        return Prediction(sentence=_UNSUPPORTED)
    _check_size(signature.seq_len, signature.input_size, signature.output_size, mixer)
    causal = (signature.causal or None) if causal is None else causal
    if (observed := task.observations()) is None:
        return Prediction(sentence=_UNSUPPORTED)
    return _predict_arrays(*observed, mixer=mixer, causal=causal, **options)


def _predict_arrays(
    x: Tensor,
    y: Tensor,
    *,
    mixer: FamilyChoice,
    causal: bool | None,
    value: Tensor | None = None,
    method: Estimator = "gauss_newton",
    baselines: bool = True,
) -> Prediction:
    """Another `method` only replaces the number: whether any model fits is still checked first."""
    if x.ndim != 3 or y.ndim != 3 or x.shape[:2] != y.shape[:2] or not x.numel() or not y.numel():
        raise MinrankError(
            f"X has shape {tuple(x.shape)} and Y has {tuple(y.shape)}. Each must be sequences x "
            "length x width, with the same sequences and length."
        )
    with at_most_threads(1) if x.shape[-1] <= _NARROW else nullcontext():
        found = estimate(x, y, mixer=mixer, causal=causal, value=value, baselines=baselines)
    if method == "gauss_newton" or found.predicted_rank is None:
        return found
    if (other := found.baselines.get(method)) is None:
        need = (
            "softmax data with length < X's width <= Y's"
            if method == "closed_form"
            else "attention"
        )
        return replace(
            found,
            predicted_rank=None,
            sentence=f"No rank is predicted: method={method} needs {need}.",
        )
    sentence = (
        f"Predicted rank: {round(other)}, by {method}. The rank test gives {found.predicted_rank}."
    )
    return replace(found, predicted_rank=round(other) or None, sentence=sentence)


def read_value(source: str, width: int) -> Tensor:
    if source == "identity":
        return torch.eye(width, dtype=torch.float64)
    contents = read_arrays(Path(source).expanduser(), required=["V"], optional=[])
    return as_numbers(f"V in {source}", contents.arrays["V"])


def _check_size(length: int, width: int, outputs: int, mixer: FamilyChoice) -> None:
    if width > _WIDEST and mixer != "fixed_operator":
        raise MinrankError(
            f"X has width {width}, and predict takes at most {_WIDEST} for attention. "
            "Use `minrank find`, or project X onto fewer dimensions."
        )
    if length > _LONGEST or max(width, outputs) > _WIDEST_OUTPUT:
        raise MinrankError(
            f"predict takes sequences up to {_LONGEST} long and {_WIDEST_OUTPUT} wide. "
            "Use `minrank find`."
        )


@torch.no_grad()
def estimate(
    x: Float[Tensor, "s n d"],
    y: Float[Tensor, "s n e"],
    *,
    mixer: FamilyChoice = "auto",
    causal: bool | None = None,
    value: Float[Tensor, "d e"] | None = None,
    baselines: bool = False,
) -> Prediction:
    """With `causal` None, the data decide whether there is a mask."""
    _check_size(x.shape[1], x.shape[2], y.shape[2], mixer)
    x, y = x.double(), y.double()
    if value is not None and (mixer == "fixed_operator" or value.shape != (x.shape[2], y.shape[2])):
        raise MinrankError(
            f"A known V is for attention, and must have shape ({x.shape[2]}, {y.shape[2]})."
        )
    if reason := _unusable(x, y, mixer):
        return Prediction(sentence=f"No rank is predicted: {reason}.")
    problem, x_map, y_map = _standardise(x, y, value)
    attempts = _attempts(problem, mixer, causal)
    tried = [
        {
            "mixer": a.family,
            "causal": a.causal,
            "unexplained": a.unexplained,
            "objection": a.objection,
        }
        for a in attempts
    ]
    best = _winner(attempts)
    if best is None:
        closest = min(attempts, key=lambda a: a.unexplained)
        return Prediction(
            sentence=f"No rank is predicted: no supported model fits the data. The closest is "
            f"{_name(closest)}, but {closest.objection}.",
            families=tried,
        )
    test = best.rank_test()
    kernel, errors = (
        _in_user_units(m, best, problem, x_map, y_map) for m in (best.fit.kernel, test.errors)
    )
    u, spectrum, vh = torch.linalg.svd(kernel)
    found = min(test.rank, len(spectrum) - 1)
    weakest = (
        test.detectable * (u[:, found:].T @ errors @ vh[found:].T).square().mean().sqrt().item()
    )
    others: dict[str, float | None] = {}
    if baselines and best.family != "fixed_operator":
        others = {**paper_estimates(x, y, best.causal), "mixer_energy_rank": best.mixer_energy_rank}
        if best.family == "softmax":
            others["closed_form"] = closed_form_rank(x, y, best.causal)
    head = (
        f"Predicted rank: {test.rank}, for {_name(best)}"
        if test.rank
        else f"No rank is predicted: {_name(best)} fits, but its kernel is all noise"
    )
    return Prediction(
        predicted_rank=test.rank or None,
        sentence=f"{head}. A direction weaker than {weakest:.2g} could have been missed.",
        mixer=best.family,
        causal=best.causal,
        singular_values=spectrum.tolist(),
        noise_level=torch.linalg.matrix_norm(errors, ord=2).mean().item(),
        weakest_detectable=weakest,
        baselines=others,
        families=tried,
    )


def _name(found: Attempt) -> str:
    return f"causal {found.family}" if found.causal else found.family


def _unusable(x: Tensor, y: Tensor, mixer: FamilyChoice) -> str | None:
    (count, n, d), e = x.shape, y.shape[-1]
    parameters = (d + 2) * e + (n * (n + e) if mixer == "fixed_operator" else (d + 1) ** 2)
    if count < (
        needed := max(_FEWEST_SEQUENCES, -(-_NUMBERS_PER_PARAMETER * parameters // (n * e)))
    ):
        return f"{count} sequences are too few; at least {needed} of this shape are needed"
    if (distinct := len(x.flatten(1).unique(dim=0))) < needed:
        return f"{distinct} distinct sequences are too few; at least {needed} are needed"
    if n < 2:
        return "the data are degenerate, since sequences of one token leave nothing to attend to"
    if not (y.amax(0) > y.amin(0)).any():
        return "the data are degenerate, since Y is the same for every sequence"
    if (span := _span(x - x.mean(1, keepdim=True), x).shape[1]) < d:
        return (
            f"the data are degenerate, since tokens within a sequence differ in only {span} of X's "
            f"{d} dimensions; drop constant or redundant columns"
        )
    return None


def _span(centred: Tensor, original: Tensor) -> Tensor:
    """Return a map onto the directions that vary, with all columns at one scale."""
    varies = original.amax((0, 1)) > original.amin((0, 1))
    scale = torch.where(varies, 1 / original.flatten(0, 1).std(0), 0.0)
    flat = centred.flatten(0, 1) * scale
    values, vectors = torch.linalg.eigh(flat.T @ flat / len(flat))
    return scale[:, None] * vectors[:, values > _NULL_VARIANCE]


def _standardise(x: Tensor, y: Tensor, value: Tensor | None) -> tuple[Problem, Tensor, Tensor]:
    if value is None:
        x, y = x - x.mean((0, 1)), y - y.mean((0, 1))
    scaled = x @ (x_map := _span(x, x))
    x_map = x_map @ inverse_root(
        scaled.flatten(0, 1).T @ scaled.flatten(0, 1) / x.shape[:2].numel()
    )
    y_map, spreads = _span(y, y), y.flatten(0, 1).std(0)
    if y_map.shape[1] == y.shape[-1] and spreads.max() < 10 * spreads.min():
        # Columns in like units probably have like noise, which rescaling them would spoil.
        y_map = torch.eye(y.shape[-1], dtype=y.dtype)
    y_map = y_map / (y @ y_map).square().mean().sqrt()
    known = None if value is None else torch.linalg.solve(x_map, value.double()) @ y_map
    return Problem(x=x @ x_map, y=y @ y_map, value=known), x_map, y_map


def _attempts(problem: Problem, mixer: FamilyChoice, causal: bool | None) -> list[Attempt]:
    (count, n, _), e = problem.x.shape, problem.y.shape[-1]
    families: list[Family] = ["softmax", "linear_qk"] if mixer == "auto" else [mixer]
    if mixer == "auto" and problem.value is None and count * e >= _NUMBERS_PER_PARAMETER * (n + e):
        families.append("fixed_operator")
    attempts: list[Attempt] = []
    for masked in (False, True) if causal is None else (causal,):
        # With short sequences or much noise, a family without a mask can pass on causal data.
        best = _winner(attempts) if attempts else None
        if best and not any(mask_could_win(problem, a, best.unexplained) for a in attempts):
            break
        for family in sorted(families, key=_CHEAPEST_FIRST[masked].index):
            fitting = [a.unexplained for a in attempts if not a.objection]
            # A fixed operator needs no mask: a triangular one is fitted like any other.
            if family != "fixed_operator" or all(a.family != family for a in attempts):
                own_mask = masked and family != "fixed_operator"
                attempts.append(attempt(problem, family, own_mask, min(fitting, default=torch.inf)))
    return sorted(attempts, key=lambda a: (a.causal, families.index(a.family)))


def _winner(attempts: list[Attempt]) -> Attempt | None:
    """The closest fit must be the one that passes: a closer one shows that it leaves signal."""
    passing = min(
        (a for a in attempts if not a.objection), key=lambda a: a.unexplained, default=None
    )
    closest = min(a.unexplained for a in attempts)
    return passing if passing and passing.unexplained <= 1.01 * closest + 1e-9 else None


def _in_user_units(
    matrix: Tensor, best: Attempt, problem: Problem, x_map: Tensor, y_map: Tensor
) -> Tensor:
    d = len(x_map)
    if best.family != "fixed_operator":
        matrix = x_map @ matrix[..., :d, :d] @ x_map.T
    if best.family == "softmax" or problem.value is not None:
        return matrix
    value = x_map @ best.fit.value[:d] @ torch.linalg.pinv(y_map @ best.weighting)
    return matrix * value.square().sum(0).mean().sqrt()
