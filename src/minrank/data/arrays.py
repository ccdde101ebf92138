"""Reads named arrays from a user's file or folder without running any code in it."""

import pickle
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from minrank.data.decoding import unpacked_size
from minrank.data.spelling import composed
from minrank.errors import OUR_BUG, MinrankError, counted, first_line
from minrank.limits import available_memory, require_memory

Sequences = ArrayLike | Tensor | Sequence[Tensor]
Arrays = tuple[Sequences, Sequences] | Mapping[str, Sequences]
Format = Literal["folder", "npz", "safetensors", "pt", "parquet", "text"]

SUFFIXES = ("", "_val", "_test")
_STEMS = ("X", "Y", "mask", "attention_mask", "groups")
NAMES = [stem + suffix for suffix in SUFFIXES for stem in _STEMS]

# As Hugging Face, scikit-learn and Keras call them.
_OTHER_STEMS = {"X": ["input_ids"], "Y": ["labels"], "groups": ["group"]}
_OTHER_SUFFIXES = {"": ["_train"], "_val": ["_valid", "_validation"]}
_SAVE = 'Save the arrays with numpy.savez("data.npz", X=X, Y=Y).'
MAP_INSTEAD = (
    "Save the arrays as X.npy and Y.npy in a folder, which is not loaded, and give that folder."
)
# The most that a file grows: reading takes a few copies, and standardising widens narrow numbers.
_GROWTH = 8
_MOST_LISTED = 12


@dataclass(frozen=True)
class Contents:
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
    """A word for each way in which runs of format 2 misread this file. They enter a run's id."""


def listed(names: Collection[Any]) -> str:
    """Return the names with commas, leaving out the middle of a long list.

    >>> listed(range(20))
    '0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ..., 19 (20 in all)'
    """
    words = [str(name) for name in names]
    if len(words) <= _MOST_LISTED:
        return ", ".join(words) or "nothing"
    return f"{', '.join(words[: _MOST_LISTED - 2])}, ..., {words[-1]} ({len(words)} in all)"


@contextmanager
def reading(path: Path, fix: str = "Check task.path.") -> Iterator[None]:
    """Turn what the system refuses into a message. Any other exception is a bug of ours."""
    try:
        yield
    except OSError as error:
        raise MinrankError(f"Cannot read {path}: {error.strerror or error}. {fix}") from error
    except MemoryError as error:
        raise too_large(path) from error
    except Exception as error:
        if not isinstance(error, MinrankError) and OUR_BUG not in getattr(error, "__notes__", ()):
            error.add_note(OUR_BUG)
        raise


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Blame the file for a library's failure to parse it. Keep our own code outside this."""
    try:
        yield
    except (MinrankError, MemoryError, FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except Exception as error:  # Each format's parser has exceptions of its own.
        if "memory" in str(error).lower().replace(str(path).lower(), ""):
            raise too_large(path) from error
        raise damaged(path, error) from error


def too_large(path: Path) -> MinrankError:
    return MinrankError(f"{path} does not fit in the memory available. {MAP_INSTEAD}")


def damaged(path: Path, error: Exception) -> MinrankError:
    return MinrankError(
        f"{path} is truncated or damaged ({first_line(error)}). Copy or save it again."
    )


def require_room(path: Path) -> None:
    """Refuse a file that is too much to work with once it is unpacked."""
    available = available_memory()
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    if zipped:
        with parsing(path), zipfile.ZipFile(path) as archive:
            members = archive.infolist()
        size = sum(member.file_size for member in members)
    else:
        size = unpacked_size(path, available // _GROWTH, MAP_INSTEAD)
    what = f"{path} holds {size / 1e6:,.0f} MB. Room for {_GROWTH} times that"
    require_memory(_GROWTH * size, available, what, MAP_INSTEAD)


def format_of(path: Path) -> Format:
    """Tell the format from the contents, since numpy and people both change file endings."""
    if path.is_dir():
        return "folder"
    with reading(path), path.open("rb") as file:
        head = file.read(9)
        if not head:
            raise MinrankError(f"{path} is empty. Copy or save it again.")
        if head[5:] == b"\0\0\0{":
            return "safetensors"
        if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            with parsing(path), zipfile.ZipFile(file) as archive:
                names = archive.namelist()
            if "[Content_Types].xml" in names or "mimetype" in names:
                raise MinrankError(f"{path} is a workbook or a document. Save the table as CSV.")
            return "pt" if any(name.endswith("data.pkl") for name in names) else "npz"
    if head.startswith(b"\x80"):
        return "pt"
    if head.startswith(b"\x93NUMPY"):
        raise MinrankError(
            f"{path} holds one unnamed array, and both X and Y are needed. "
            f"Give a folder with X.npy and Y.npy. Or: {_SAVE}"
        )
    if head.startswith(b"PAR1"):
        return "parquet"
    if path.suffix.lower() in (".npz", ".safetensors", ".pt"):
        raise MinrankError(
            f"{path} is not a .npz, .safetensors or .pt file. If it is a table, end its name "
            f"with .csv or .jsonl. {_SAVE}"
        )
    return "text"


def read_arrays(path: Path, required: Collection[str], optional: Collection[str]) -> Contents:
    """Return the named arrays in their own number types. Names match in any case."""
    kind = format_of(path)
    if kind in ("parquet", "text"):
        raise MinrankError(f"{path} is not a .npz, .safetensors or .pt file. {_SAVE}")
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
) -> Contents:
    arrays, unused, revisions = {}, list(stored), []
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
            unused.remove(keys[0])
        elif name in required:
            fix = f"Save it there as {name}.npy, or give one file." if path.is_dir() else _SAVE
            raise MinrankError(
                f"{path} has no array named {name}; it holds {listed(stored)}. {fix}"
            )
    return Contents(arrays, [f"Not used: {listed(unused)}."] if unused else [], revisions=revisions)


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
