"""Fits the units and the vocabulary of a user's data, and reads its sets in those units."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from minrank.data.arrays import chunks
from minrank.data.layout import Dataset, Subset
from minrank.data.units import Extent, Units, deviation, deviations, filled, pad, whitening
from minrank.errors import MinrankError
from minrank.signature import Split

ReadRows = Callable[[np.ndarray], Tensor]
"""Gives a tensor with a row for each of the row numbers."""

# Squared errors must stay inside float64.
_LARGEST_SCALE = 1e100
# In ranges of the training data. Attention cubes its inputs, and a squared error must fit float32.
_FARTHEST_HELD_OUT = 1e6
# In standard units, the most that the rounding errors of a constant column may span.
_ROUNDING_SPAN = 1e-4
# Ids with gaps are a tokenizer's, and so stand for words, if this many occur just once.
_MANY_RARE = 100
# The fraction of training sequences that should hold the unknown token.
_UNKNOWN_FRACTION = 0.1
_STAND_INS = 32
MOST_LOADED_BYTES = 2**26


@dataclass(frozen=True)
class Vocabulary:
    known: Tensor
    """The ids that get a token of their own. The unknown token follows them."""
    hidden_at: np.ndarray
    """For each sequence, how far along it training reads a word as unknown: under 1, or NaN."""

    def hide(self, x: Tensor, rows: np.ndarray) -> Tensor:
        """Put the unknown token into the model's inputs for these rows. Padding is -1."""
        words = (x >= 0).cumsum(1)
        place = (torch.from_numpy(self.hidden_at[rows, None]) * words[:, -1:]).floor() + 1
        return x.masked_fill((words == place) & (x >= 0), len(self.known))


def fit_vocabulary(data: Dataset, train: Subset, seed: int) -> Vocabulary | None:
    """Return None for vectors, and for ids that are a closed set of symbols.

    Words that occur once are most like those that training never saw, so they are the unknown ones.
    Where they are few, one word is also hidden in some of the sequences.
    """
    ids, is_text = data.tokens, data.token_names is not None or data.tokenizer is not None
    if ids is None or (not is_text and ids[-1] == len(ids) - 1):
        return None
    counts = _counts(ids, train)
    if not is_text and (counts == 1).sum() < _MANY_RARE:
        return None
    known = counts > 1 if (counts > 1).sum() > 1 else torch.ones_like(ids, dtype=torch.bool)
    missing = round(_UNKNOWN_FRACTION * len(train.rows)) - int(counts[~known].sum())
    rng, hidden_at = np.random.default_rng(seed), np.full(len(train.x), np.nan)
    chosen = rng.permutation(train.rows)[: max(missing, 0 if counts[~known].any() else 1)]
    hidden_at[chosen] = rng.random(len(chosen))
    return Vocabulary(ids[known], hidden_at)


def stand_ins(ids: Tensor, train: Subset) -> Tensor:
    """Return a few of the model's tokens, each about as often as training has it."""
    totals = _counts(ids, train).cumsum(0)
    return torch.searchsorted(totals / totals[-1], (torch.arange(_STAND_INS) + 0.5) / _STAND_INS)


def _counts(ids: Tensor, part: Subset) -> Tensor:
    counts = torch.zeros_like(ids)
    for rows in part.chunks():
        places = torch.searchsorted(ids, part.attended_inputs(rows).long())
        counts += places.bincount(minlength=len(ids))
    return counts


def fit_units(data: Dataset, vocabulary: Vocabulary | None, *, by_column: bool) -> Units:
    """Means and scales come from the training set. `by_column` scales each column of Y apart."""
    x_mean = x_map = y_mean = None
    y_scale: float | Tensor = 1.0
    token_ids, token_names = _if_gaps(data.tokens), data.token_names
    fill, marked = _fit_gaps(data) if data.lacks_inputs else (None, None)

    def inputs(part: Subset) -> Iterator[Tensor]:
        return (filled(x, fill, marked) for x in _inputs(part))

    if data.tokens is None:
        extent = _checked_extent(data, "X", inputs, by_column=True)
        x_mean, x_map = extent.mean, whitening(inputs(data.train), extent)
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
        x_fill=fill,
        x_marked=marked,
        tokenizer=data.tokenizer.definition if data.tokenizer else None,
    )


def _fit_gaps(data: Dataset) -> tuple[Tensor, Tensor]:
    """Return each column's mean in the training set, and the columns that have gaps there."""
    total, known, count = torch.zeros(()), torch.zeros(()), 0
    for x in _inputs(data.train):
        total, known, count = (
            total + x.nansum(0),
            known + (~x.isnan()).sum(0).double(),
            count + len(x),
        )
    if not known.all():
        raise MinrankError(
            f"Column {data.column('X', int(known.argmin()))} of {data.path} has no value in the "
            "training set. Leave it out of task.input_columns."
        )
    return total / known, (known < count).nonzero()[:, 0]


class LazyRows:
    """Stands in for a tensor too large to hold. Choosing rows reads those alone, and `[:]` all."""

    def __init__(self, read: ReadRows, rows: np.ndarray, is_view: bool = False) -> None:
        first = read(rows[:1])
        self.read, self.rows, self.dtype = read, rows, first.dtype
        self.shape = torch.Size((len(rows), *first.shape[1:]))
        self.is_large = is_view or len(rows) * first.nbytes > MOST_LOADED_BYTES
        self.nbytes = rows.nbytes if self.is_large else len(rows) * first.nbytes
        """The memory that `standardised` takes for it."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        rows = self.rows[index.numpy() if isinstance(index, Tensor) else index]
        chosen, start = torch.empty(len(rows), *self.shape[1:], dtype=self.dtype, device="cpu"), 0
        for some in chunks(rows, self.shape[1:].numel()):
            chosen[start : start + len(some)] = self.read(some)
            start += len(some)
        return chosen


def standardised(part: Subset, units: Units, hiding: Vocabulary | None = None) -> Split:
    """Return the set as a model trains on it. A large array is `LazyRows`: read it with `take`.

    `hiding` is for the training set, some of whose words it hides.
    """
    readers = _readers(part, units)
    if hiding:
        readers["x"] = partial(_with_hidden_words, readers["x"], hiding)
    arrays = {key: LazyRows(read, part.rows, part.is_view) for key, read in readers.items()}
    return {key: cast(Tensor, lazy) if lazy.is_large else lazy[:] for key, lazy in arrays.items()}


def standardised_bytes(part: Subset, units: Units) -> int:
    readers = _readers(part, units).values()
    return sum(LazyRows(read, part.rows, part.is_view).nbytes for read in readers)


def _readers(part: Subset, units: Units) -> dict[str, ReadRows]:
    readers: dict[str, ReadRows] = {
        "x": partial(_encoded_x, part, units),
        "y": partial(_encoded_y, part, units),
    }
    if part.scoring and not part.labelled:
        readers["scored"] = part.scored
    return readers


def _encoded_x(part: Subset, units: Units, rows: np.ndarray) -> Tensor:
    return pad(units.encode_x(part.inputs(rows)), part.attended(rows) if part.hiding else None)


def _with_hidden_words(read: ReadRows, vocabulary: Vocabulary, rows: np.ndarray) -> Tensor:
    return vocabulary.hide(read(rows), rows)


def _encoded_y(part: Subset, units: Units, rows: np.ndarray) -> Tensor:
    return units.encode_y(part.targets(rows))


def _inputs(part: Subset) -> Iterator[Tensor]:
    return map(part.attended_inputs, part.chunks())


def _targets(part: Subset) -> Iterator[Tensor]:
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


def _require_varied(data: Dataset, name: str, values: Callable[[Subset], Iterator[Tensor]]) -> None:
    if not Extent.of(chunk[:, None] for chunk in values(data.train)).spread.any():
        raise _constant(f"{name} in {data.path}")


def _checked_extent(
    data: Dataset, name: str, values: Callable[[Subset], Iterator[Tensor]], *, by_column: bool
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
