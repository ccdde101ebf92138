"""From a task's data, or from arrays, to a prediction."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from minrank.config.schema import check_value
from minrank.data.arrays import Arrays, as_numbers, read_arrays
from minrank.data.ragged import given_arrays
from minrank.errors import MinrankError
from minrank.limits import at_most_threads
from minrank.prediction.choices import FamilyChoice, Method
from minrank.prediction.estimate import Prediction, check_size, estimate
from minrank.store.out import PathName
from minrank.tasks.base import Task
from minrank.tasks.file import FileTask

_NARROW = 16
_UNSUPPORTED = (
    "No rank is predicted: the supported models map vectors to a vector at every position, with no "
    "mask. Try `minrank find`."
)


def predict(
    data: PathName | Arrays | Task,
    *,
    mixer: FamilyChoice = "auto",
    causal: bool | None = None,
    value: ArrayLike | torch.Tensor | None = None,
    method: Method = "gauss_newton",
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
        "method": check_value("method", method, Method),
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
    return predict_arrays(as_numbers("X", arrays["X"]), as_numbers("Y", arrays["Y"]), **options)


def predict_task(
    task: Task, *, mixer: FamilyChoice, causal: bool | None = None, **options: Any
) -> Prediction:
    """The estimator is given the task's X and Y, and whether it is causal. Nothing else."""
    signature = task.signature
    unsupported = Prediction(sentence=_UNSUPPORTED)
    regression = signature.inputs == signature.outputs == "vectors"
    if not regression or signature.per_sequence or signature.padded:
        return unsupported
    check_size(signature.seq_len, signature.input_size, signature.output_size, mixer)
    causal = (signature.causal or None) if causal is None else causal
    observed = task.observations()
    return (
        unsupported
        if observed is None
        else predict_arrays(*observed, mixer=mixer, causal=causal, **options)
    )


def predict_arrays(
    x: Tensor,
    y: Tensor,
    *,
    mixer: FamilyChoice,
    causal: bool | None,
    value: Tensor | None = None,
    method: Method = "gauss_newton",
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
