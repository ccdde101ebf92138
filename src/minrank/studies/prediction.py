"""`predict`: from a task's data to a stored prediction."""

from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minrank.errors import MinrankError
from minrank.estimators.choices import Method, Mixer
from minrank.estimators.predict import Prediction, check_size, estimate
from minrank.reports.page import render
from minrank.reports.prediction import prediction_contents
from minrank.results.files import write_atomic, write_json
from minrank.results.out import OutFolder
from minrank.results.provenance import provenance
from minrank.tasks.arrays import read_arrays
from minrank.tasks.base import Task
from minrank.threads import at_most_threads

_NARROW = 16


def predict_task(
    task: Task, *, mixer: Mixer, causal: bool | None = None, **options: Any
) -> Prediction:
    """The estimator is given the task's X and Y, and whether it is causal. Nothing else."""
    signature = task.signature
    unsupported = Prediction(
        sentence="No rank is predicted: the supported models map vectors to a vector at every "
        "position, with no mask. Try `minrank find`."
    )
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
    mixer: Mixer,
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
    return read_arrays(Path(source).expanduser(), required=["V"], optional=[])["V"]


def store_prediction(found: Prediction, settings: dict[str, Any], folder: OutFolder) -> None:
    folder.write_manifest("prediction")
    stored = {"kind": "prediction", "complete": True, **asdict(found), "settings": settings}
    write_json(folder.summary, stored | provenance())
    charts, tables = prediction_contents(stored)
    page = render(
        "prediction.html",
        title=folder.path.name,
        sentence=found.sentence,
        charts=charts,
        tables=tables,
    )
    write_atomic(folder.report, page)
