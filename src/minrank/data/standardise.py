"""Fits the units of a user's data, a chunk at a time, and puts its parts into them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np
from torch import Tensor

from minrank.data.layout import Dataset, Part
from minrank.data.lazy import Reader, bytes_held, tensor_of
from minrank.data.units import Extent, Units, deviation, deviations, whitening
from minrank.errors import MinrankError
from minrank.signature import Split
from minrank.tasks.base import pad
from minrank.tasks.vocabulary import Vocabulary, stand_ins

# Squared errors must stay inside float64.
_LARGEST_SCALE = 1e100
# In ranges of the training data. Attention cubes its inputs, and a squared error must fit float32.
_FARTHEST_HELD_OUT = 1e6
# In standard units, the most that the rounding errors of a constant column may span.
_ROUNDING_SPAN = 1e-4


def fit_units(data: Dataset, vocabulary: Vocabulary | None, *, by_column: bool) -> Units:
    """Means and scales come from the training part. `by_column` scales each column of Y apart."""
    x_mean = x_map = y_mean = None
    y_scale: float | Tensor = 1.0
    token_ids, token_names = _if_gaps(data.tokens), data.token_names
    if data.tokens is None:
        extent = _checked_extent(data, "X", _inputs, by_column=True)
        x_mean, x_map = extent.mean, whitening(_inputs(data.train), extent)
    else:
        _require_varied(data, "X", _inputs)
    if vocabulary:
        token_ids = vocabulary.known
        token_names = token_names and [token_names[index] for index in token_ids.tolist()]
    if data.labels is None:
        extent = _checked_extent(data, "Y", _targets, by_column=by_column)
        y_mean = extent.mean
        y_scale = (
            _column_scales(data, extent) if by_column else deviation(_targets(data.train), extent)
        )
    else:
        _require_varied(data, "Y", _targets)
    return Units(
        x_mean=x_mean,
        x_map=x_map,
        y_mean=y_mean,
        y_scale=y_scale,
        token_ids=token_ids,
        label_ids=_if_gaps(data.labels),
        token_names=token_names,
        label_names=data.label_names,
        unknown_token=len(vocabulary.known) if vocabulary else None,
        stand_ins=None if vocabulary or token_ids is None else stand_ins(token_ids, data.train),
    )


def standardised(part: Part, units: Units, hiding: Vocabulary | None = None) -> Split:
    """Return the part as a model trains on it. Large arrays are left where they are.

    `hiding` is for the training part, some of whose words it hides.
    """
    readers = _readers(part, units)
    if hiding:
        readers["x"] = partial(_with_hidden_words, readers["x"], hiding)
    return {key: tensor_of(read, part.rows) for key, read in readers.items()}


def standardised_bytes(part: Part, units: Units) -> int:
    return sum(bytes_held(read, part.rows) for read in _readers(part, units).values())


def _readers(part: Part, units: Units) -> dict[str, Reader]:
    readers: dict[str, Reader] = {
        "x": partial(_encoded_x, part, units),
        "y": partial(_encoded_y, part, units),
    }
    if part.scoring and not part.labelled:
        readers["scored"] = part.scored
    return readers


def _encoded_x(part: Part, units: Units, rows: np.ndarray) -> Tensor:
    return pad(units.encode_x(part.inputs(rows)), part.attended(rows) if part.hiding else None)


def _with_hidden_words(read: Reader, vocabulary: Vocabulary, rows: np.ndarray) -> Tensor:
    return vocabulary.hide(read(rows), rows)


def _encoded_y(part: Part, units: Units, rows: np.ndarray) -> Tensor:
    return units.encode_y(part.targets(rows))


def _inputs(part: Part) -> Iterator[Tensor]:
    return map(part.attended_inputs, part.chunks())


def _targets(part: Part) -> Iterator[Tensor]:
    return map(part.scored_targets, part.chunks())


def _column_scales(data: Dataset, extent: Extent) -> Tensor:
    scales, varies = deviations(_targets(data.train), extent), extent.varies
    if varies.all() or not varies.any():
        return scales.where(extent.spread > 0, scales.max())
    # A column that is constant in training has no scale there. Held-out data give it one in its own
    # units if they vary. Otherwise it takes the least, so that its errors add little to the user's loss.
    whole = Extent.of(chain.from_iterable(map(_targets, data.parts)))
    unvaried = (whole.spread / _ROUNDING_SPAN).maximum(scales[varies].min())
    return scales.where(varies, whole.spread.where(whole.varies, unvaried))


def _if_gaps(ids: Tensor | None) -> Tensor | None:
    return None if ids is None or ids[-1] == len(ids) - 1 else ids


def _require_varied(data: Dataset, name: str, values: Callable[[Part], Iterator[Tensor]]) -> None:
    if not Extent.of(chunk[:, None] for chunk in values(data.train)).spread.any():
        raise _constant(f"{name} in {data.path}")


def _checked_extent(
    data: Dataset, name: str, values: Callable[[Part], Iterator[Tensor]], *, by_column: bool
) -> Extent:
    extent = Extent.of(values(data.train))
    if not extent.spread.any():
        raise _constant(f"{name} in {data.path}")
    spread = extent.spread if by_column else extent.spread.max().expand_as(extent.spread)
    extreme = (spread > 0) & ((spread <= 1 / _LARGEST_SCALE) | (spread >= _LARGEST_SCALE))
    if extreme.any():
        column = int(extreme.nonzero()[0] if by_column else extent.spread.argmax())
        raise MinrankError(
            f"{name} in {data.path} spans {spread[column]:.0e} in column {data.column(name, column)}. "
            "Rescale it to between 1e-100 and 1e100."
        )
    for part in data.parts[1:]:
        own = Extent.of(values(part))
        for edge in (own.low, own.high):
            far = (spread > 0) & ((edge - extent.mean).abs() > _FARTHEST_HELD_OUT * spread)
            if far.any():
                column = int(far.nonzero()[0])
                raise MinrankError(
                    f"{name}{part.suffix} in {data.path} holds {edge[column]:g} in column "
                    f"{data.column(name, column)}, where the training data lie between "
                    f"{extent.low[column]:g} and {extent.high[column]:g}. Correct or drop that sequence."
                )
    return extent


def _constant(label: str) -> MinrankError:
    return MinrankError(f"{label} is constant, so there is nothing to learn. Check the file.")
