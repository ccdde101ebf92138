"""From a task's data, or from arrays, to a prediction: the family that fits, its heads and their ranks."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from torch import Tensor

from minrank.config.schema import check_value
from minrank.data.arrays import Arrays, as_numbers, given_arrays, read_arrays
from minrank.errors import MinrankError
from minrank.limits import at_most_threads, available_memory, require_memory
from minrank.prediction import Estimator, Family, FamilyChoice
from minrank.prediction.baselines import WIDEST_BASELINE, other_estimates
from minrank.prediction.families import Attempt, attempts
from minrank.prediction.problem import standardised, unusable, without_overlaps
from minrank.prediction.selection import MOST_HEADS
from minrank.prediction.spectrum import Spectrum
from minrank.store.out import PathName
from minrank.tasks.base import Task
from minrank.tasks.file import FileTask

_NARROW = 16
_UNSUPPORTED = (
    "No rank is predicted: the supported models map vectors to a vector at every position, with no "
    "mask. Try `minrank find`."
)
_TRY_FIND = (
    "`minrank find` needs no exact model: it trains one, and gives the smallest rank that comes "
    "within a tolerance of the best."
)

_WIDEST = 1024
"""A pass over the data costs width^2 for each token, and V needs as many sequences as it has rows."""

_LONGEST = 2048
_WIDEST_OUTPUT = 4096
# For each number of X and Y: the copies in float64, and the rough fits of all families.
_BYTES_TO_FIT = 80


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Heads and ranks estimated from the data. They are neither proved nor confirmed by training."""

    predicted_rank: int | None = None
    """The largest of `head_ranks`."""
    head_ranks: list[int] | None = None
    """Each head's rank, largest first. A head of rank 0 attends uniformly."""
    sentence: str
    mixer: Family | None = None
    causal: bool | None = None
    linear_path: bool | None = None
    """Whether Y also has a linear map of its own token, such as a residual connection."""
    heads: list[Spectrum] = field(default_factory=list)
    """Each head's `rank`, `singular_values`, `noise_level` and `weakest_detectable`."""
    singular_values: list[float] = field(default_factory=list)
    """Of the first head's kernel, in X's units. If it can trade a scale with V, V has unit columns."""
    noise_level: float | None = None
    """The largest singular value that estimation error alone would give the first head."""
    weakest_detectable: float | None = None
    """A further direction this strong, in any head, would have been found nine times in ten."""
    weakest_head: float | None = None
    """A further softmax head could have been missed if it adds under this fraction of Y's variance."""
    baselines: dict[str, float | None] = field(default_factory=dict)
    """Other estimates of the rank of a single head."""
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
    """Estimate the heads and their ranks from a file, a pair (X, Y) or a task's data. It writes no files.

    Args:
        data: sequences of vectors X, and the vectors Y that they map to. For a table whose
            columns need naming, give a `FileTask`.
        mixer: the family to fit: `softmax`, `linear_qk`, `fixed_operator`, or `auto` for the best.
        causal: whether Y depends on no later positions. None lets the data decide.
        value: the value matrix V of a single head, where that is known.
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
    """The estimator is given the task's X, Y and groups, and whether it is causal. Nothing else."""
    signature = task.signature
    regression = signature.inputs == signature.outputs == "vectors"
    if not regression or signature.per_sequence or signature.padded:
        return Prediction(sentence=_UNSUPPORTED)
    _check_size(signature.seq_len, signature.input_size, signature.output_size, mixer)
    causal = (signature.causal or None) if causal is None else causal
    if (observed := task.observations()) is None:
        return Prediction(sentence=_UNSUPPORTED)
    groups = task.observed_groups()
    return _predict_arrays(*observed, mixer=mixer, causal=causal, groups=groups, **options)


def _predict_arrays(
    x: Tensor,
    y: Tensor,
    *,
    mixer: FamilyChoice,
    causal: bool | None,
    value: Tensor | None = None,
    method: Estimator = "gauss_newton",
    baselines: bool = True,
    **options: Any,
) -> Prediction:
    """Another `method` only replaces the number: whether any model fits is still checked first."""
    if x.ndim != 3 or y.ndim != 3 or x.shape[:2] != y.shape[:2] or not x.numel() or not y.numel():
        raise MinrankError(
            f"X has shape {tuple(x.shape)} and Y has {tuple(y.shape)}. Each must be sequences x "
            "length x width, with the same sequences and length."
        )
    if method != "gauss_newton" and x.shape[-1] > WIDEST_BASELINE:
        raise MinrankError(
            f"method={method} takes widths up to {WIDEST_BASELINE}, and X has {x.shape[-1]}. Remove it."
        )
    with at_most_threads(1) if x.shape[-1] <= _NARROW else nullcontext():
        found = estimate(
            x,
            y,
            mixer=mixer,
            causal=causal,
            value=value,
            baselines=method if baselines else None,
            **options,
        )
    if method == "gauss_newton" or found.predicted_rank is None:
        return found
    if (other := found.baselines.get(method)) is None:
        need = (
            "one softmax head, with length < X's width <= Y's"
            if method == "closed_form"
            else "one head of attention"
        )
        return replace(
            found,
            predicted_rank=None,
            head_ranks=None,
            sentence=f"No rank is predicted: method={method} needs {need}.",
        )
    sentence = (
        f"Predicted rank: {round(other)}, by {method}. The rank test gives {found.predicted_rank}."
    )
    rank = round(other) or None
    return replace(
        found, predicted_rank=rank, head_ranks=[rank] if rank else None, sentence=sentence
    )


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
    groups: Int[Tensor, "s"] | None = None,
    most_heads: int = MOST_HEADS,
    baselines: Estimator | None = None,
) -> Prediction:
    """With `causal` None, the data decide whether there is a mask.

    With `baselines`, the quick ones are added, and the one that it names even if that is slow.
    """
    _check_size(x.shape[1], x.shape[2], y.shape[2], mixer)
    if value is not None and (mixer == "fixed_operator" or value.shape != (x.shape[2], y.shape[2])):
        raise MinrankError(
            f"A known V is for attention, and must have shape ({x.shape[2]}, {y.shape[2]})."
        )
    needed = _BYTES_TO_FIT * (x.numel() + y.numel())
    require_memory(needed, available_memory(), "Predicting", "Give it fewer sequences.")
    x, y = x.cpu().double(), y.cpu().double()
    kept, note = without_overlaps(x), ""
    if len(kept) < len(x):
        note = f" {len(x) - len(kept)} of {len(x)} sequences repeat or overlap others, and were left out."
        x, y, groups = x[kept], y[kept], None if groups is None else groups[kept]
    if reason := unusable(x, y, mixer, knows_value=value is not None):
        return Prediction(sentence=f"No rank is predicted: {reason}.{note}")
    problem = standardised(x, y, value, groups)
    tried = attempts(problem, mixer, causal, most_heads)
    families = [
        {
            "mixer": a.family,
            "causal": a.causal,
            "unexplained": a.unexplained,
            "objection": a.objection,
        }
        for a in tried
    ]
    best = next((own for own in tried if not own.objection), None)
    if best is None:
        return Prediction(
            sentence="No rank is predicted: no supported model fits the data. The closest is "
            f"{_name(tried[0])}, but {tried[0].objection}.{note} {_TRY_FIND}",
            families=families,
        )
    ranks = [spectrum.rank for spectrum in best.spectra]
    others = {}
    if baselines and best.fit and len(ranks) == 1:
        others = other_estimates(x, y, best.fit, problem.x_map, baselines)
    return Prediction(
        predicted_rank=ranks[0] or None,
        head_ranks=ranks if ranks[0] else None,
        sentence=_sentence(best) + note,
        mixer=best.family,
        causal=best.causal,
        linear_path=best.linear_path,
        heads=best.spectra,
        singular_values=best.spectra[0].singular_values,
        noise_level=best.spectra[0].noise_level,
        weakest_detectable=max(spectrum.weakest_detectable for spectrum in best.spectra),
        weakest_head=best.weakest_head,
        baselines=others,
        families=families,
    )


def _name(found: Attempt) -> str:
    heads = len(found.fit.heads) if found.fit else 1
    return f"a sum of {heads} {found.name} heads" if heads > 1 else found.name


def _sentence(best: Attempt) -> str:
    ranks = [spectrum.rank for spectrum in best.spectra]
    path = " beside a linear path" if best.linear_path else ""
    if not ranks[0]:
        answer = f"No rank is predicted: {best.name}{path} fits, but its kernel is all noise."
    elif len(ranks) == 1:
        answer = f"Predicted rank: {ranks[0]}, for {best.name}{path}."
    else:
        listed = f"{', '.join(map(str, ranks[:-1]))} and {ranks[-1]}"
        answer = f"Predicted ranks: {listed}, for {len(ranks)} {best.name} heads{path}."
    weakest = max(spectrum.weakest_detectable for spectrum in best.spectra)
    missed = f"A direction weaker than {weakest:.2g} could have been missed"
    if best.weakest_head is not None:
        missed += (
            f", as could a head that adds under {100 * best.weakest_head:.2g}% of Y's variance"
        )
    elif best.fit and best.family == "softmax" and best.fit.layer.value is None:
        missed += ". The data are too few or too wide to try another head"
    return f"{answer} {missed}."
