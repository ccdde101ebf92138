"""Tensors whose rows are read and standardised only when they are asked for."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

Reader = Callable[[np.ndarray], Tensor]
"""Gives a tensor with a row for each of the row numbers."""

CHUNK_NUMBERS = 2**20
MOST_LOADED_BYTES = 2**26


def chunks(rows: np.ndarray, row_numbers: int) -> Iterator[np.ndarray]:
    """Yield the rows a few megabytes at a time, given how many numbers each has."""
    step = max(1, CHUNK_NUMBERS // row_numbers)
    for start in range(0, len(rows), step):
        yield rows[start : start + step]


def tensor_of(read: Reader, rows: np.ndarray) -> Tensor:
    """Return the rows as a tensor: an ordinary one if they are few, and else a lazy one."""
    first = read(rows[:1])
    lazy = LazyTensor.of(read, rows, first)
    return lazy if len(rows) * first.nbytes > MOST_LOADED_BYTES else lazy.load()


def bytes_held(read: Reader, rows: np.ndarray) -> int:
    """Return the memory that `tensor_of` takes, without taking it."""
    loaded = len(rows) * read(rows[:1]).nbytes
    return rows.nbytes if loaded > MOST_LOADED_BYTES else loaded


class LazyTensor(Tensor):
    """Knows its shape and type. Choosing rows reads those alone, and any other use reads them all."""

    read: Reader
    rows: np.ndarray

    @classmethod
    def of(cls, read: Reader, rows: np.ndarray, like: Tensor) -> "LazyTensor":
        shape = (len(rows), *like.shape[1:])
        lazy = torch.empty(shape, dtype=like.dtype, device="meta").as_subclass(cls)
        lazy.read, lazy.rows = read, rows
        return lazy

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        """The memory that it takes, as opposed to what it would take if loaded."""
        return self.rows.nbytes

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("cpu")

    def load(self) -> Tensor:
        whole, start = torch.empty(self.shape, dtype=self.dtype, device="cpu"), 0
        for rows in chunks(self.rows, math.prod(self.shape[1:])):
            whole[start : start + len(rows)] = self.read(rows)
            start += len(rows)
        return whole

    def index_select(self, dim: Any, index: Tensor) -> Tensor:
        return self[index] if dim == 0 else self.load().index_select(dim, index)

    def split(self, split_size: Any, dim: int = 0) -> tuple[Tensor, ...]:
        if dim != 0:
            return self.load().split(split_size, dim)
        parts = torch.from_numpy(self.rows).split(split_size)
        return tuple(self.of(self.read, part.numpy(), self) for part in parts)

    def __getitem__(self, index: Any) -> Tensor:
        if isinstance(index, int):
            return self.read(self.rows[[index]])[0]
        if isinstance(index, Tensor) and index.ndim == 1:
            return self.of(self.read, self.rows[index.numpy()], self).load()
        if isinstance(index, slice):
            return self.of(self.read, self.rows[index], self).load()
        return self.load()[index]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ABOUT_THE_SHAPE:
            return super().__torch_function__(func, types, args, kwargs)
        return func(*_loaded(args), **{key: _loaded(v) for key, v in (kwargs or {}).items()})


_ABOUT_THE_SHAPE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
    *(Tensor.__len__, Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point),
}


def _loaded(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_loaded, value))
    return value.load() if isinstance(value, LazyTensor) else value
