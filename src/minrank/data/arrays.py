"""Named arrays, from a user's file, folder or Python call. No code in a file is run."""

import hashlib
import io
import pickle
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from minrank.data.files import SAVE_ARRAYS, TABLES, format_of, parsing, reading, require_room
from minrank.data.spelling import composed, is_inexact
from minrank.errors import MinrankError, counted
from minrank.limits import available_memory, require_memory

Sequences = ArrayLike | Tensor | Sequence[Tensor]
Arrays = tuple[Sequences, Sequences] | Mapping[str, Sequences]

SET_TITLES = {"": "training", "_val": "validation", "_test": "test"}
SUFFIXES = tuple(SET_TITLES)
_STEMS = ("X", "Y", "mask", "attention_mask", "groups")
NAMES = [stem + suffix for suffix in SUFFIXES for stem in _STEMS]

# As Hugging Face, scikit-learn and Keras call them.
_OTHER_STEMS = {"X": ["input_ids"], "Y": ["labels"], "groups": ["group"]}
_OTHER_SUFFIXES = {"": ["_train"], "_val": ["_valid", "_validation"]}
_MOST_LISTED = 12


CHUNK_NUMBERS = 2**20


@dataclass(frozen=True)
class NamedArrays:
    """What a file holds, as arrays named from `NAMES`."""

    arrays: dict[str, np.ndarray]
    notes: Sequence[str] = ()
    """Sentences for the user on what was used, and what was not."""
    per_sequence: bool | None = None
    """Whether there is one target for each sequence, where the file's form tells."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The names of the columns of X and Y, where they have any."""
    reading_bytes: int = 0
    """The most memory that reading took, if that is more than the arrays take."""
    revisions: list[str] = field(default_factory=list)
    """A word for each way in which earlier releases misread this file. They enter a run's id."""
    validation_source: str = ""
    """Which sequences the user gave for validation, in the file's own names: "from x_valid"."""
    has_gaps: bool = False
    """Whether NaN stands for a missing value, as in a table. In a file of arrays it is refused."""


def listed(names: Collection[Any]) -> str:
    """Return the names with commas, leaving out the middle of a long list.

    >>> listed(range(20))
    '0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ..., 19 (20 in all)'
    """
    words = [str(name) for name in names]
    if len(words) <= _MOST_LISTED:
        return ", ".join(words) or "nothing"
    return f"{', '.join(words[: _MOST_LISTED - 2])}, ..., {words[-1]} ({len(words)} in all)"


def read_arrays(path: Path, required: Collection[str], optional: Collection[str]) -> NamedArrays:
    """Return the named arrays in their own number types. Names match in any case."""
    kind = format_of(path)
    if kind in TABLES:
        raise MinrankError(f"{path} is not a .npz, .safetensors or .pt file. {SAVE_ARRAYS}")
    with reading(path):
        if kind == "folder":
            files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
            named = {f.stem if f.suffix.lower() == ".npy" else f.name: f for f in files}
            return _select(path, named, required, optional)
        require_room(path)
        if kind == "npz":
            with parsing(path):
                archive = np.load(path, allow_pickle=False)
            with archive:
                return _select(path, archive, required, optional)
        return _select(path, _load_tensors(path, kind), required, optional)


def _load_tensors(path: Path, kind: str) -> Mapping[Any, Any]:
    with parsing(path):
        if kind == "safetensors":
            return safetensors.torch.load(path.read_bytes())
        try:
            with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
                contents = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise MinrankError(
                f"{path} holds pickled objects other than tensors (numpy arrays count), and loading "
                'those could run code. Save it with torch.save({"X": X, "Y": Y}, path), '
                "with X and Y as tensors."
            ) from error
    if not isinstance(contents, Mapping):
        raise MinrankError(
            f"{path} holds a {type(contents).__name__}, not named arrays. "
            'Save it with torch.save({"X": X, "Y": Y}, path).'
        )
    return contents


def _select(
    path: Path, stored: Mapping[Any, Any], required: Collection[str], optional: Collection[str]
) -> NamedArrays:
    arrays, unused, revisions, source = {}, list(stored), [], ""
    for name in dict.fromkeys((*required, *optional)):
        keys = keys_for(name, unused)
        if len(keys) > 1:
            raise MinrankError(f"{path} has both {keys[0]} and {keys[1]}. Keep one of them.")
        if keys:
            label = f"{name} in {path}"
            written = _as_written(label, _member(path, label, stored, keys[0]))
            arrays[name] = composed(written)
            if arrays[name] is not written:
                revisions = ["unicode"]
            if name == "X_val":
                source = f"from {keys[0]}"
            unused.remove(keys[0])
        elif name in required:
            fix = (
                f"Save it there as {name}.npy, or give one file." if path.is_dir() else SAVE_ARRAYS
            )
            raise MinrankError(
                f"{path} has no array named {name}; it holds {listed(stored)}. {fix}"
            )
    notes = [f"Not used: {listed(unused)}."] if unused else []
    return NamedArrays(arrays, notes, revisions=revisions, validation_source=source)


def keys_for(name: str, keys: Collection[Any]) -> list[Any]:
    """Return the keys that stand for one of `NAMES`: itself in any case, or else another usual name.

    >>> keys_for("Y", ["x_train", "y_train", "y_test"])
    ['y_train']
    """
    suffix = next((suffix for suffix in SUFFIXES[1:] if name.endswith(suffix)), "")
    stem = name.removesuffix(suffix)
    for start in (stem, *_OTHER_STEMS.get(stem, [])):
        for end in (suffix, *_OTHER_SUFFIXES.get(suffix, [])):
            if found := [key for key in keys if str(key).strip().lower() == (start + end).lower()]:
                return found
    return []


def _member(path: Path, label: str, stored: Mapping[Any, Any], key: Any) -> Any:
    with parsing(path):
        try:
            member = stored[key]
            if isinstance(member, Path):
                return np.lib.format.open_memmap(member.with_suffix(member.suffix or ".npy"), "r")
            return member
        except ValueError as error:
            if "pickle" not in str(error) and "Python objects" not in str(error):
                raise
            raise MinrankError(
                f"{label} holds pickled objects, and loading those could run code. Save numbers, "
                "or text with .astype(str). Sequences of unequal length need padding and a mask."
            ) from error


def as_array(label: str, given: Any) -> np.ndarray:
    """Return real numbers, or text with its accents composed. It copies only where it must."""
    return composed(_as_written(label, given))


def _as_written(label: str, given: Any) -> np.ndarray:
    array = given
    if isinstance(array, Tensor):
        array = array.detach().cpu().to_dense()
        if array.is_floating_point() and array.dtype not in (torch.float32, torch.float64):
            array = array.float()
    with suppress(ValueError, TypeError, RuntimeError):
        array = np.asarray(array)
        if array.dtype.kind in "OT":  # As pandas keeps text.
            if any(item is None or item != item for item in array.flat):
                raise MinrankError(f"{label} has missing values. Drop them or fill them in.")
            array = np.asarray(array.tolist())
        if array.dtype.kind == "S":
            array = np.char.decode(array)
    if not isinstance(array, np.ndarray) or array.dtype.kind != "U":
        require_real(label, array)
    return np.asarray(array)


def require_real(label: str, array: Any) -> None:
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
        held = getattr(array, "dtype", f"a {type(array).__name__}")
        held = "text" if getattr(held, "kind", None) == "U" else held
        raise MinrankError(f"{label} holds {held}. Save it as an array of real numbers.")


def chunks(rows: np.ndarray, row_numbers: int) -> Iterator[np.ndarray]:
    """Yield the rows a few megabytes at a time, given how many numbers each has."""
    step = max(1, CHUNK_NUMBERS // row_numbers)
    for start in range(0, len(rows), step):
        yield rows[start : start + step]


def is_mapped(array: Any) -> bool:
    """Whether the array is a view of a file, and takes no memory of its own."""
    return isinstance(array, np.memmap) or (isinstance(array, np.ndarray) and is_mapped(array.base))


def as_float64(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.astype(np.float64, order="C"))


def as_numbers(label: str, given: Any) -> Tensor:
    """Return finite numbers as a contiguous float64 tensor."""
    array = as_array(label, given)
    require_real(label, array)
    numbers = as_float64(array)
    require_finite(label, [torch.atleast_1d(numbers)])
    return numbers


def require_finite(label: str, chunks: Iterable[Tensor]) -> None:
    """`chunks` are the rows of one array, in order."""
    count, start, first, what = 0, 0, None, "infinite"
    for chunk in chunks:
        if (bad := ~np.isfinite(chunk.numpy())).any():
            row, *rest = map(int, np.unravel_index(bad.argmax(), bad.shape))
            count, first = count + int(bad.sum()), first or [start + row, *rest]
            what = "NaN" if chunk.isnan().any() else what
        start += len(chunk)
    if count:
        raise MinrankError(
            f"{label} has {counted(count, what + ' value')}, the first at {first}. "
            "Drop those sequences or fill them in."
        )


def padded(values: np.ndarray, lengths: np.ndarray, length: int) -> np.ndarray:
    """Lay out sequences that follow each other in `values` as rows, with zeros to fill them out.

    >>> padded(np.array([7, 8, 9]), np.array([1, 2]), 2).tolist()
    [[7, 0], [8, 9]]
    """
    require_memory(
        len(lengths) * length * values[:1].nbytes,
        available_memory(),
        f"Padding {len(lengths):,} sequences to the longest, of {length:,} positions,",
        "Truncate or drop the longest sequences.",
    )
    rows = np.zeros((len(lengths), length, *values.shape[1:]), values.dtype)
    rows[np.arange(length) < lengths[:, None]] = values
    return rows


def padded_lengths(lengths: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Return the length to pad each set to, given its sequences' lengths. Training's key is "".

    A held-out set keeps a greater length if most of its sequences pass all training sequences, or
    if those share one length. Otherwise it has the longest sequence by chance, and a model must be
    built for that.

    >>> padded_lengths({"": np.array([2, 4]), "_val": np.array([2, 3, 5]), "_test": np.array([9])})
    {'': 5, '_val': 5, '_test': 9}
    """
    training = lengths[""]
    alike = [own for own in lengths.values() if np.median(own) <= training.max()]
    least = max(own.max() for own in alike) if np.ptp(training) else training[0]
    return {suffix: int(max(least, own.max())) for suffix, own in lengths.items()}


def given_arrays(data: Arrays) -> dict[str, np.ndarray]:
    """Return what a Python call gave as named arrays. Unequal lengths get padding and a mask."""
    if isinstance(data, tuple | list) and len(data) == 2:
        data = {"X": data[0], "Y": data[1]}
    if not isinstance(data, Mapping):
        raise MinrankError(
            "data must be a path, or a pair of arrays (X, Y), or a dict of named arrays."
        )
    lengths = {key: own for key in data if (own := _lengths(key, data[key])) is not None}
    inputs = {suffix: key for suffix in SUFFIXES for key in keys_for(f"X{suffix}", lengths)}
    arrays = {}
    if "" in inputs and any(np.ptp(lengths[key]) for key in inputs.values()):
        for suffix, length in padded_lengths({s: lengths[x] for s, x in inputs.items()}).items():
            own = lengths[inputs[suffix]]
            for key in _by_position(lengths, inputs[suffix], suffix):
                arrays[key] = padded(_joined(key, data[key]), own, length)
            if not keys_for(f"attention_mask{suffix}", data):
                arrays[f"attention_mask{suffix}"] = np.arange(length) < own[:, None]
    else:
        for suffix, key in inputs.items():
            _by_position(lengths, key, suffix)
    for key in data:
        if key not in arrays:
            arrays[key] = _rectangular(key, data[key], lengths.get(key))
    return arrays


def pack(data: Arrays) -> tuple[str, bytes]:
    """Return a name and the contents of a file for data from Python. Equal data get equal files."""
    arrays = given_arrays(data)
    wide = all(
        a.dtype.kind != "U" and a.itemsize >= 4 and not is_inexact(a) for a in arrays.values()
    )
    if arrays.keys() == {"X", "Y"} and wide:
        ending = "safetensors"
        contents = safetensors.torch.save({name: as_numbers(name, a) for name, a in arrays.items()})
    else:
        ending, buffer = "npz", io.BytesIO()
        np.savez(buffer, **arrays)  # type: ignore[arg-type]
        contents = buffer.getvalue()
    return f"data-{hashlib.sha256(contents).hexdigest()[:12]}.{ending}", contents


def _is_list(given: Any) -> bool:
    if hasattr(given, "shape"):
        return bool(given.shape)
    return isinstance(given, list | tuple)


def _lengths(key: str, given: Any) -> np.ndarray | None:
    """Return the length of each item, if the items are sequences."""
    if getattr(given, "ndim", 1) > 1:
        return np.full(len(given), given.shape[1]) if all(given.shape) else None
    if not _is_list(given) or not len(given) or not all(map(_is_list, given)):
        return None
    lengths = np.array([len(sequence) for sequence in given])
    if not lengths.all():
        raise MinrankError(f"{key}[{lengths.argmin()}] is empty. Drop that sequence.")
    return lengths


def _by_position(lengths: dict[str, np.ndarray], x: str, suffix: str) -> list[str]:
    """Return the keys of a set's arrays that have a value for each position of its inputs `x`."""
    keys, own = [x], lengths[x]
    for name in ("Y", "mask", "attention_mask"):
        for key in keys_for(name + suffix, lengths):
            other = lengths[key]
            if np.array_equal(other, own):
                keys.append(key)
            # Targets that all have one length may be a vector for each sequence.
            elif np.ptp(other) and len(other) == len(own):
                index = int((other != own).argmax())
                raise MinrankError(
                    f"{x}[{index}] has length {own[index]}, and {key}[{index}] has {other[index]}. "
                    "Their lengths must match."
                )
    return keys


def _joined(key: str, given: Any) -> np.ndarray:
    sequences = [as_array(f"{key}[{index}]", sequence) for index, sequence in enumerate(given)]
    for index, sequence in enumerate(sequences):
        if sequence.shape[1:] != sequences[0].shape[1:]:
            raise MinrankError(
                f"{key}[{index}] has shape {sequence.shape}, and {key}[0] has "
                f"{sequences[0].shape}. Sequences may differ in length, but not in width."
            )
    return np.concatenate(sequences)


def _rectangular(key: str, given: Any, lengths: np.ndarray | None) -> np.ndarray:
    if lengths is None or getattr(given, "ndim", 1) > 1:
        return as_array(key, given)
    return padded(_joined(key, given), lengths, lengths.max())
