"""Works out what the arrays in a user's file mean, and splits them.

Arrays keep their own number types and may be mapped from disk, so all work goes by chunks of rows.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from minrank.data.arrays import (
    SET_TITLES,
    SUFFIXES,
    NamedArrays,
    as_float64,
    chunks,
    is_mapped,
    require_finite,
    require_real,
)
from minrank.data.groups import Groups, describe_groups, find_groups, require_groups, without_leaks
from minrank.data.spelling import LARGEST_EXACT, first_gap, is_inexact
from minrank.data.tokenizer import Tokenizer
from minrank.data.units import Units
from minrank.data.windows import SequenceRows, first_equal
from minrank.errors import MinrankError, counted
from minrank.signature import IGNORED, Signature

Targets = Literal["auto", "vectors", "labels"]
MaskMeaning = Literal["auto", "padding", "scored"]

_FEWEST_SEQUENCES = 5
# A loaded model has a logit for every label up to the largest. Token ids need only be exact.
_LARGEST_LABEL = 10**7


@dataclass(frozen=True)
class Subset:
    """A training, validation or test set. Its methods read rows as float64, in the user's units."""

    suffix: str
    """How its arrays' names end."""
    x: np.ndarray
    y: np.ndarray
    rows: np.ndarray
    hiding: tuple[np.ndarray, ...] = ()
    """Masks that are 0 at padding."""
    scoring: tuple[np.ndarray, ...] = ()
    """Masks that are 0 where the target does not count."""
    labelled: bool = False
    found_groups: Groups | None = None
    is_view: bool = False
    """Whether its rows are overlapping views of a series, far larger than that if they are copied."""

    @property
    def groups(self) -> Groups:
        """How its rows depend on each other, which is known once the arrays are understood."""
        assert self.found_groups is not None
        return self.found_groups

    @property
    def row_numbers(self) -> int:
        return math.prod(self.x.shape[1:]) + math.prod(self.y.shape[1:])

    def chunks(self) -> Iterator[np.ndarray]:
        return chunks(self.rows, self.row_numbers)

    def attended(self, rows: np.ndarray) -> Tensor:
        return _kept(self.hiding, rows)

    def scored(self, rows: np.ndarray) -> Tensor:
        return _kept(self.scoring, rows)

    def inputs(self, rows: np.ndarray) -> Tensor:
        x = as_float64(self.x[rows])
        return _fill(x, self.attended(rows), 0) if self.hiding else x

    def targets(self, rows: np.ndarray) -> Tensor:
        y = as_float64(self.y[rows])
        return _fill(y, self.scored(rows), IGNORED if self.labelled else 0) if self.scoring else y

    def attended_inputs(self, rows: np.ndarray) -> Tensor:
        """Return a token or a vector for each position that is not padding."""
        x = as_float64(self.x[rows])
        return x[self.attended(rows)] if self.hiding else x.flatten(0, 1)

    def scored_targets(self, rows: np.ndarray) -> Tensor:
        """Return each label or vector that counts."""
        y = self.targets(rows)
        if self.labelled:
            return torch.from_numpy(y.numpy()[y.numpy() != IGNORED])  # Faster than in torch.
        return y[self.scored(rows)] if self.scoring else y.flatten(0, -2)

    @cached_property
    def fingerprints(self) -> np.ndarray:
        """A number for each row, which is equal for copies of a sequence."""
        inputs = (row for rows in self.chunks() for row in self.inputs(rows).numpy())
        return np.fromiter((hash(row.tobytes()) for row in inputs), np.int64, len(self.rows))

    def divide(
        self, fraction: float, seed: int, most: float = math.inf
    ) -> tuple["Subset", "Subset"]:
        """Return the rest and a fraction, keeping dependent sequences on one side."""
        rest, held = self.groups.divide(fraction, seed, most)
        return self.only(rest, self.groups), self.only(held, self.groups)

    def only(self, chosen: np.ndarray, groups: Groups) -> "Subset":
        part = replace(self, rows=self.rows[chosen], found_groups=groups[chosen])
        vars(part)["fingerprints"] = self.fingerprints[chosen]
        return part

    @property
    def distinct(self) -> int:
        return len(np.unique(self.fingerprints))

    @property
    def has_targets(self) -> bool:
        return any(len(self.scored_targets(rows)) for rows in self.chunks())


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A file's data in its own units."""

    path: Path
    signature: Signature
    parts: Sequence[Subset]
    """The training set, the validation set if the file gives all three, and the test set."""
    tokens: Tensor | None
    """The token ids that occur, in order. None for vectors."""
    labels: Tensor | None
    token_names: list[str] | None
    label_names: list[str] | list[int] | None
    columns: dict[str, list[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()
    reading_bytes: int = 0
    """The most memory that reading took."""
    revisions: Sequence[str] = ()
    """A word for each way in which earlier releases misread or missplit this file."""
    split_notes: Sequence[str] = ()
    """Sentences on the sequences that depend on each other."""
    validation_source: str = ""
    """As in `NamedArrays`."""
    lacks_inputs: bool = False
    """Whether some inputs are missing. They are NaN."""
    tokenizer: Tokenizer | None = None
    """What made the tokens, if the file has sentences."""
    units: Units | None = None
    """Those of a forecast, which come from the series and not from its windows."""

    @property
    def train(self) -> Subset:
        return self.parts[0]

    @property
    def test(self) -> Subset:
        return self.parts[-1]

    def column(self, array: str, index: int) -> str:
        return self.columns[array][index] if array in self.columns else str(index)


def interpret(
    path: Path,
    contents: NamedArrays,
    *,
    targets: Targets,
    per_sequence: bool | None,
    mask: MaskMeaning,
    next_token: bool,
    held_out: float,
    seed: int,
) -> Dataset:
    """Meaning follows from shapes and values, never from number types, which saving often changes."""
    arrays = contents.arrays
    parts = [
        _part(path, arrays, suffix, next_token)
        for suffix in SUFFIXES
        if not suffix or any(name.endswith(suffix) for name in arrays)
    ]
    x, y = parts[0].x, parts[0].y
    if per_sequence is None:
        per_sequence = contents.per_sequence
    if per_sequence is None:
        per_sequence = y.ndim == 1 or (y.ndim == 2 and y.shape[1] != x.shape[1])
    axes = 1 if per_sequence else 2
    for part in parts:
        _check_shapes(path, part, parts[0], axes)
    parts = _with_masks(path, parts, arrays, mask, per_sequence)
    if contents.has_gaps and not per_sequence:
        parts = _without_missing_targets(parts)
    parts = [_lengthened(path, part, x.shape[1], axes) for part in parts]
    parts, token_names = _number_tokens(path, parts)
    label_names: list[str] | list[int] | None
    parts, label_names = _number_labels(path, parts, axes, targets)
    if next_token:
        parts = [_shifted(path, part, axes) for part in parts]
    for part in parts:
        if not contents.has_gaps:
            require_finite(f"X{part.suffix} in {path}", map(part.inputs, part.chunks()))
        require_finite(f"Y{part.suffix} in {path}", map(part.targets, part.chunks()))
    parts = _with_targets(path, parts, axes, targets)
    if targets == "labels" and label_names is None:
        parts, label_names = _number_odd_labels(parts)
    tokens = _token_ids(path, parts) if x.ndim == 2 else None
    labels = _label_ids(path, parts) if parts[0].labelled else None
    length, longest = parts[0].x.shape[1], max(part.x.shape[1] for part in parts)
    signature = Signature(
        seq_len=length,
        input_size=x.shape[-1] if tokens is None else len(tokens),
        output_size=parts[0].y.shape[-1] if labels is None else len(labels),
        inputs="vectors" if tokens is None else "tokens",
        outputs="vectors" if labels is None else "labels",
        per_sequence=per_sequence,
        padded=bool(parts[0].hiding),
        affine=True,
        test_seq_len=longest if longest > length else None,
    )
    given = sum(len(part.rows) for part in parts)
    parts, split_notes = _grouped(path, parts, arrays)
    regrouped = sum(len(part.rows) for part in parts) < given or _is_regrouped(parts)
    if len(parts) == 1:
        if parts[0].distinct < _FEWEST_SEQUENCES:
            raise MinrankError(
                f"{path} has {counted(parts[0].distinct, 'distinct sequence')}, too few for a "
                "training, a validation and a test set. Give at least 10; hundreds are better."
            )
        parts = list(parts[0].divide(held_out, seed))
        require_groups(str(path), [part.groups for part in parts])
        if dropped := given - sum(len(part.rows) for part in parts):
            split_notes.append(
                f"Dropped {counted(dropped, 'window')} on the border between training and test."
            )
    if not all(part.has_targets for part in parts):
        raise MinrankError(
            f"{path} has too few scored positions to train on some and hold some out."
        )
    return Dataset(
        path=path,
        signature=signature,
        parts=parts,
        tokens=tokens,
        labels=labels,
        token_names=token_names,
        label_names=label_names,
        columns=contents.columns,
        notes=contents.notes,
        revisions=[*contents.revisions, *(["groups"] if regrouped else [])],
        split_notes=split_notes,
        lacks_inputs=contents.has_gaps and any(np.isnan(part.x).any() for part in parts),
        validation_source=contents.validation_source,
        reading_bytes=max(
            contents.reading_bytes, sum(a.nbytes for a in arrays.values() if not is_mapped(a))
        ),
    )


def _grouped(
    path: Path, parts: list[Subset], arrays: dict[str, np.ndarray]
) -> tuple[list[Subset], list[str]]:
    """Give each set its groups, and set aside what leaks between the file's own sets."""
    names = [_group_names(path, part, arrays) for part in parts]
    if len({own is None for own in names}) > 1:
        part = next(part for part, own in zip(parts, names, strict=True) if own is None)
        raise MinrankError(
            f"{path} has no groups{part.suffix}. Save the groups of every set, or of none."
        )
    rows = [SequenceRows(part.x, part.hiding) for part in parts]
    found = find_groups(rows, [part.y for part in parts], names)
    found[0] = found[0].with_copies(parts[0].fingerprints)
    kept, notes = without_leaks(
        found,
        [SET_TITLES[part.suffix] for part in parts],
        str(path),
        "Give all sequences as one set, with no X_val, X_test or split column, and minrank makes "
        "a split that keeps them apart.",
    )
    parts = [part.only(rows, own) for part, rows, own in zip(parts, kept, found, strict=True)]
    return parts, [*describe_groups(found), *notes]


def _group_names(path: Path, part: Subset, arrays: dict[str, np.ndarray]) -> np.ndarray | None:
    if (names := arrays.get(f"groups{part.suffix}")) is None:
        return None
    label = f"groups{part.suffix} in {path}"
    if names.shape not in ((len(part.x),), (len(part.x), 1)):
        raise MinrankError(
            f"{label} has shape {names.shape}, and X{part.suffix} has {len(part.x)} sequences. "
            "Give one value for each."
        )
    if names.dtype.kind == "f":
        require_finite(label, [as_float64(names)])
    return names.ravel()


def _is_regrouped(parts: list[Subset]) -> bool:
    """Whether a set drawn from the training data differs from one that only keeps copies together."""
    groups, copies = first_equal(parts[0].groups.group), first_equal(parts[0].fingerprints)
    return len(parts) < len(SUFFIXES) and not np.array_equal(groups, copies)


def _kept(masks: Sequence[np.ndarray], rows: np.ndarray) -> Tensor:
    return torch.from_numpy(np.logical_and.reduce([mask[rows] != 0 for mask in masks]))


def _fill(array: Tensor, kept: Tensor, value: float) -> Tensor:
    return array.where(kept if array.ndim == 2 else kept[..., None], value)


def _shapes(path: Path, part: Subset) -> str:
    x, y = f"X{part.suffix}", f"Y{part.suffix}"
    return f"In {path}, {x} has shape {part.x.shape} and {y} has {part.y.shape}."


def _part(path: Path, arrays: dict[str, np.ndarray], suffix: str, next_token: bool) -> Subset:
    x = arrays.get(f"X{suffix}")
    y = arrays.get(f"Y{suffix}", x if next_token else None)
    if x is None or y is None:
        raise MinrankError(
            f"{path} has no {'X' if x is None else 'Y'}{suffix}. "
            f"Save both X{suffix} and Y{suffix}, or neither."
        )
    part = Subset(suffix, x, y, np.arange(len(x) if x.ndim else 0))
    if not x.size or not y.size:
        raise MinrankError(f"{_shapes(path, part)} Neither may be empty.")
    if x.ndim not in (2, 3) or not 1 <= y.ndim <= 3:
        raise MinrankError(
            f"{_shapes(path, part)} X must be sequences x length x width, or sequences x length "
            "token ids, and Y must have 1 to 3 axes."
        )
    return part


def _check_shapes(path: Path, part: Subset, first: Subset, axes: int) -> None:
    if part.x.shape[:axes] != part.y.shape[:axes] or part.y.ndim > axes + 1:
        raise MinrankError(f"{_shapes(path, part)} Their sequence counts and lengths must match.")
    if (part.x.shape[2:], part.y.shape[axes:]) != (first.x.shape[2:], first.y.shape[axes:]):
        raise MinrankError(
            f"{_shapes(path, part)} Their lengths and widths must match X's and Y's."
        )


def _with_masks(
    path: Path,
    parts: list[Subset],
    arrays: dict[str, np.ndarray],
    meaning: MaskMeaning,
    per_sequence: bool,
) -> list[Subset]:
    """An `attention_mask` is always padding. A `mask` may be, or may only mark what is scored."""
    padding, marks = (_masks(path, parts, arrays, name) for name in ("attention_mask", "mask"))
    hides = meaning == "padding"
    if meaning == "auto" and marks and not padding:
        hides = _is_padding(parts, marks)
    hiding = [masks for masks in (padding, marks if hides or per_sequence else []) if masks]
    scoring = [] if per_sequence else [masks for masks in (padding, marks) if masks]
    return [
        replace(part, hiding=tuple(m[i] for m in hiding), scoring=tuple(m[i] for m in scoring))
        for i, part in enumerate(parts)
    ]


def _without_missing_targets(parts: list[Subset]) -> list[Subset]:
    if any(part.y.dtype.kind != "f" for part in parts):
        return parts
    known = [~np.isnan(part.y).reshape(*part.y.shape[:2], -1).any(-1) for part in parts]
    if all(own.all() for own in known):
        return parts
    return [replace(p, scoring=(*p.scoring, own)) for p, own in zip(parts, known, strict=True)]


def _masks(
    path: Path, parts: list[Subset], arrays: dict[str, np.ndarray], name: str
) -> list[np.ndarray]:
    """Return the mask of this name for each set, or none at all if nothing is masked."""
    masks, masked = [], False
    for part in parts:
        shape, label = part.x.shape[:2], f"{name}{part.suffix} in {path}"
        mask = arrays.get(name + part.suffix, np.broadcast_to(True, shape))
        mask = mask[..., 0] if mask.shape[2:] == (1,) else mask
        require_real(label, mask)
        values = set()
        if mask.shape == shape:
            values = {value for rows in part.chunks() for value in np.unique(mask[rows]).tolist()}
        if values not in ({1}, {0, 1}):
            raise MinrankError(
                f"{label} must have shape {shape}, with 1 at the positions that count and 0 elsewhere."
            )
        masks.append(mask)
        masked = masked or 0 in values
    return masks if masked else []


def _is_padding(parts: list[Subset], masks: list[np.ndarray]) -> bool:
    """Padding is all one value, or fills out sequences of unequal length."""
    filler, one_value = None, True
    steps, lengths = set(), set()
    for part, mask in zip(parts, masks, strict=True):
        for rows in part.chunks():
            kept = mask[rows] != 0
            steps.update(np.unique(np.diff(kept.astype(np.int8))).tolist())
            lengths.update(kept.sum(1).tolist())
            if len(hidden := np.nan_to_num(part.x[rows][~kept])):
                filler = hidden[0] if filler is None else filler
                one_value = one_value and bool((hidden == filler).all())
    return one_value or (not {-1, 1} <= steps and len(lengths) > 1)


def _lengthened(path: Path, part: Subset, length: int, axes: int) -> Subset:
    """Pad held-out data that were padded to a smaller length than the training data."""
    if (missing := length - part.x.shape[1]) <= 0:
        return part
    if not part.hiding:
        raise MinrankError(
            f"{_shapes(path, part)} Their lengths and widths must match X's and Y's, except that "
            "held-out sequences may be longer."
        )

    def longer(array: np.ndarray) -> np.ndarray:
        zeros = np.zeros((len(array), missing, *array.shape[2:]), array.dtype)
        return np.concatenate([array, zeros], axis=1)

    return replace(
        part,
        x=longer(part.x),
        y=longer(part.y) if axes == 2 else part.y,
        hiding=tuple(map(longer, part.hiding)),
        scoring=tuple(map(longer, part.scoring)),
    )


def _number_tokens(path: Path, parts: list[Subset]) -> tuple[list[Subset], list[str] | None]:
    if not all(part.x.dtype.kind == "U" and part.x.ndim == 2 for part in parts):
        for part in parts:
            require_real(f"X{part.suffix} in {path}", part.x)
        return parts, None
    texts = (part.x[part.attended(part.rows).numpy()] if part.hiding else part.x for part in parts)
    names = np.unique(np.concatenate([text.ravel() for text in texts]))
    return [replace(part, x=np.searchsorted(names, part.x)) for part in parts], names.tolist()


def _number_labels(
    path: Path, parts: list[Subset], axes: int, targets: Targets
) -> tuple[list[Subset], list[str] | list[int] | None]:
    """Number the labels that are text, or have more digits than float64."""
    texts = [part.y[..., 0] if part.y.shape[axes:] == (1,) else part.y for part in parts]
    kinds = "iu" if targets == "labels" and any(map(is_inexact, texts)) else "U"
    if targets == "vectors" or not all(y.dtype.kind in kinds and y.ndim == axes for y in texts):
        for part in parts:
            require_real(f"Y{part.suffix} in {path}", part.y)
        return parts, None
    counting = []
    for part, y in zip(parts, texts, strict=True):
        counts = y != (str(IGNORED) if kinds == "U" else IGNORED)
        if part.scoring:
            counts &= part.scored(part.rows).numpy()
        if kinds == "U" and len(empty := np.argwhere(counts & (y == ""))):
            raise MinrankError(
                f"Y{part.suffix} in {path} has an empty label at {empty[0].tolist()}. "
                f"Fill it in, or mark it as {IGNORED}."
            )
        counting.append(counts)
    names = np.unique(np.concatenate([y[kept] for y, kept in zip(texts, counting, strict=True)]))
    if targets == "auto" and (gap := first_gap(names, targets=True)) is not None:
        for part, y, counts in zip(parts, texts, counting, strict=True):
            if len(places := np.argwhere(counts & (y == names[gap]))):
                raise MinrankError(
                    f"Y{part.suffix} in {path} holds {str(names[gap])!r} among numbers, at "
                    f"{places[0].tolist()}. Fill it in or drop the sequence, or set "
                    "task.targets=labels if these are classes."
                )
    return [
        replace(part, y=np.where(counts, np.searchsorted(names, y), IGNORED))
        for part, y, counts in zip(parts, texts, counting, strict=True)
    ], names.tolist()


def _number_odd_labels(parts: list[Subset]) -> tuple[list[Subset], list[int] | None]:
    """Treat as names the labels that no logit can stand for, such as -1 and 1."""
    chunked = (part.scored_targets(rows).unique() for part in parts for rows in part.chunks())
    found = torch.cat(list(chunked)).unique()
    whole = (found == found.round()) & (found.abs() <= LARGEST_EXACT)
    if not whole.all() or ((found >= 0) & (found <= _LARGEST_LABEL)).all():
        return parts, None
    names = found.long().numpy()
    return [
        replace(part, y=np.where(part.y == IGNORED, IGNORED, np.searchsorted(names, part.y)))
        for part in parts
    ], names.tolist()


def _shifted(path: Path, part: Subset, axes: int) -> Subset:
    """Make each position's target the next position's."""
    if axes != 2 or part.x.shape[1] < 2:
        raise MinrankError(
            f"{_shapes(path, part)} task.next_token=true needs a target at each position, "
            "and at least two positions."
        )
    hiding = tuple(mask[:, :-1] for mask in part.hiding)
    scoring = (*hiding, *(mask[:, 1:] for mask in part.scoring))
    return replace(part, x=part.x[:, :-1], y=part.y[:, 1:], hiding=hiding, scoring=scoring)


def _with_targets(path: Path, parts: list[Subset], axes: int, targets: Targets) -> list[Subset]:
    """Give labels no axis of their own, and numbers one."""
    shape = parts[0].y.shape
    single = len(shape) == axes or (axes == 1 and shape[1:] == (1,))
    values = (part.targets(rows) for part in parts for rows in part.chunks())
    if targets == "labels" or (
        targets == "auto" and single and all(y.equal(y.round()) for y in values)
    ):
        if shape[axes:] not in ((), (1,)):
            raise MinrankError(
                f"Y in {path} has shape {shape}, but a label is one number. Use task.targets=vectors."
            )
        return [
            replace(p, y=p.y if p.y.ndim == axes else p.y[..., 0], labelled=True) for p in parts
        ]
    return [replace(part, y=part.y if part.y.ndim > axes else part.y[..., None]) for part in parts]


def _token_ids(path: Path, parts: list[Subset]) -> Tensor:
    values = ((part, part.attended_inputs(rows)) for part in parts for rows in part.chunks())
    hint = "For a width of 1, add an axis: X[..., None]."
    return _ids(path, "X", values, "token ids", LARGEST_EXACT, hint)


def _label_ids(path: Path, parts: list[Subset]) -> Tensor:
    values = ((part, part.scored_targets(rows)) for part in parts for rows in part.chunks())
    hint = (
        "Set task.targets=vectors for numbers, or task.targets=labels if any whole number "
        f"is a class. A position with no label is marked {IGNORED}."
    )
    return _ids(path, "Y", values, "class labels", _LARGEST_LABEL, hint)


def _ids(
    path: Path,
    name: str,
    values: Iterator[tuple[Subset, Tensor]],
    what: str,
    largest: int,
    hint: str,
) -> Tensor:
    """Return the distinct values in order, having checked that they can be ids."""
    found = np.zeros(0, np.int64)
    for part, chunk in values:
        if (bad := (chunk != chunk.round()) | (chunk < 0) | (chunk > largest)).any():
            raise MinrankError(
                f"{name}{part.suffix} in {path} is read as {what}, which are whole numbers from 0 "
                f"to {largest:,}, but it holds {chunk[bad][0].item():g}. {hint}"
            )
        ids = chunk.long().numpy()
        found = np.union1d(found, ids[~np.isin(ids, found)])
    return torch.from_numpy(found)
