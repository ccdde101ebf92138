"""Sequences of unequal length, and data given from Python, as padded arrays."""

import hashlib
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch

from minrank.data.arrays import SUFFIXES, Arrays, as_array, as_numbers, keys_for
from minrank.data.spelling import is_inexact
from minrank.errors import MinrankError
from minrank.limits import available_memory, require_memory


def padded(values: np.ndarray, lengths: np.ndarray, length: int) -> np.ndarray:
    """Lay out sequences that follow each other in `values` as rows, with zeros to fill them out.

    >>> padded(np.array([7, 8, 9]), np.array([1, 2]), 2).tolist()
    [[7, 0], [8, 9]]
    """
    require_memory(
        len(lengths) * length * values[:1].nbytes,
        available_memory(),
        f"Padding {len(lengths):,} sequences to the longest, of {length:,} positions,",
        "Cut or drop the longest sequences.",
    )
    rows = np.zeros((len(lengths), length, *values.shape[1:]), values.dtype)
    rows[np.arange(length) < lengths[:, None]] = values
    return rows


def padded_lengths(lengths: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Return the length to pad each part to, given its sequences' lengths. Training's key is "".

    A held-out part keeps a greater length if most of its sequences pass all training sequences, or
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
    """Return the keys of a part's arrays that have a value for each position of its inputs `x`."""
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
