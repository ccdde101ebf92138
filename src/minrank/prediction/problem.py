"""Puts a user's X and Y in the units that the fits need, or says why they cannot be used."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from minrank.data.windows import SequenceRows, find_windows
from minrank.prediction import FamilyChoice
from minrank.prediction.layer import gaussian, inverse_root
from minrank.prediction.selection import NUMBERS_PER_PARAMETER

_FEWEST_SEQUENCES = 20
_NULL_VARIANCE, _TAKES_PART = 1e-10, 1e-4

_ADDED_NOISE = 0.003
"""Of Y's standard deviation. Without it, exact data would show their rounding errors as directions."""


@dataclass(frozen=True, kw_only=True)
class Problem:
    """X is white, and Y has power 1."""

    x: Float[Tensor, "s n d"]
    y: Float[Tensor, "s n e"]
    value: Float[Tensor, "d e"] | None
    groups: Int[Tensor, "s"] | None
    x_map: Float[Tensor, "columns d"]
    y_map: Float[Tensor, "columns e"]
    """From the user's units to these."""


def without_overlaps(x: Tensor) -> Int[Tensor, "kept"]:
    """Return the sequences that remain when copies and overlapping windows are left out.

    The tests count every number of Y as a new draw of noise. Noise that is seen twice looks like signal.
    """
    windows = find_windows([SequenceRows(x.numpy())])
    _, copy_of = x.flatten(1).unique(dim=0, return_inverse=True)
    kept: list[int] = []
    free_from: dict[int, int] = {}
    for row in np.argsort(windows.start, kind="stable").tolist():
        if windows.start[row] >= free_from.get(windows.series[row], windows.start[row]):
            kept.append(row)
            free_from[windows.series[row]] = windows.start[row] + windows.length[row]
    rows = np.sort(kept)
    return torch.from_numpy(rows[np.sort(np.unique(copy_of[rows], return_index=True)[1])])


def unusable(x: Tensor, y: Tensor, mixer: FamilyChoice, knows_value: bool) -> str | None:
    (count, n, d), e = x.shape, y.shape[-1]
    parameters = (d + 2) * e + (n * (n + e) if mixer == "fixed_operator" else (d + 1) ** 2)
    needed = max(_FEWEST_SEQUENCES, -(-NUMBERS_PER_PARAMETER * parameters // (n * e)))
    if count < needed:
        return f"{count} distinct sequences are too few; at least {needed} of this shape are needed"
    if n < 2:
        return "the data are degenerate, since sequences of one token leave nothing to attend to"
    if not (y.amax(0) > y.amin(0)).any():
        return "the data are degenerate, since Y is the same for every sequence"
    span = _span(x - x.mean(1, keepdim=True), x).shape[1]
    if span < d - (not knows_value and _is_normalised(x)):
        return (
            f"the data are degenerate, since tokens within a sequence differ in only {span} of X's "
            f"{d} dimensions; drop constant or redundant columns"
        )
    return None


def standardised(x: Tensor, y: Tensor, value: Tensor | None, groups: Tensor | None) -> Problem:
    if value is None:
        x, y = x - x.mean((0, 1)), y - y.mean((0, 1))
    scaled = (x @ (x_map := _span(x, x))).flatten(0, 1)
    x_map = x_map @ inverse_root(scaled.T @ scaled / len(scaled))
    y_map, spreads = _span(y, y), y.flatten(0, 1).std(0)
    if y_map.shape[1] == y.shape[-1] and spreads.max() < 10 * spreads.min():
        # Columns in like units probably have like noise, which rescaling them would spoil.
        y_map = torch.eye(y.shape[-1], dtype=y.dtype)
    y_map = y_map / (y @ y_map).square().mean().sqrt()
    y = (y @ y_map).float()
    return Problem(
        x=(x @ x_map).float(),
        y=y + _ADDED_NOISE * gaussian(0, *y.shape),
        value=None
        if value is None
        else (torch.linalg.solve(x_map, value.double()) @ y_map).float(),
        groups=groups,
        x_map=x_map,
        y_map=y_map,
    )


def _is_normalised(x: Tensor) -> bool:
    """Whether one linear equation ties all of X's columns together, as after a LayerNorm."""
    values, vectors = torch.linalg.eigh(
        torch.corrcoef(x.flatten(0, 1).T).nan_to_num().view(x.shape[-1], -1)
    )
    return x.shape[-1] > 2 and bool(
        values[0] < _NULL_VARIANCE and (vectors[:, 0].abs() > _TAKES_PART).all()
    )


def _span(centred: Tensor, original: Tensor) -> Tensor:
    """Return a map onto the directions that vary, with all columns at one scale."""
    varies = original.amax((0, 1)) > original.amin((0, 1))
    scale = torch.where(varies, 1 / original.flatten(0, 1).std(0), 0.0)
    flat = centred.flatten(0, 1) * scale
    values, vectors = torch.linalg.eigh(flat.T @ flat / len(flat))
    return scale[:, None] * vectors[:, values > _NULL_VARIANCE]
