"""A user's Datasets, DataLoaders and LightningDataModules, as parts that are streamed."""

import copy
import hashlib
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
)

from minrank.data.batches import (
    bytes_of,
    examples_in,
    leaves,
    tensors,
    through_hooks,
    unpack,
    users_code,
)
from minrank.errors import MinrankError, counted

PARTS = ("train", "validation", "test")
_ALIASES = {"training": "train", "val": "validation", "valid": "validation", "dev": "validation"}
_HOOKS = {"train": "train_dataloader", "validation": "val_dataloader", "test": "test_dataloader"}
_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor"),
)
_SURVEYED_EXAMPLES, _SURVEYED_BYTES = 100_000, 2**28
# A part that is measured again and again stops growing when it has passed both.
_ENOUGH_EXAMPLES, _ENOUGH_BYTES = 1000, 2**25
_MOST_OF_A_STREAM = 5000


class OwnDraws:
    """A state of torch's, NumPy's and Python's generators that nothing else advances."""

    def __init__(self, *seed: int) -> None:
        self.seed = int(np.random.SeedSequence(seed).generate_state(1)[0])
        self._state: tuple[Any, ...] = (
            torch.Generator().manual_seed(self.seed).get_state(),
            np.random.MT19937(self.seed),
            random.Random(self.seed).getstate(),
        )

    @contextmanager
    def drawing(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        before = torch.get_rng_state(), np.random.get_bit_generator(), random.getstate()  # type: ignore[attr-defined]
        torch.set_rng_state(self._state[0])
        np.random.set_bit_generator(self._state[1])  # type: ignore[attr-defined]
        random.setstate(self._state[2])
        self._state = before


@dataclass
class Survey:
    """What one reading of a part showed: of all of it, or else of as much as is quick to read."""

    digest: str = ""
    examples: int = 0
    batches: int = 0
    is_whole: bool = True
    fingerprints: list[int] = field(default_factory=list)
    """One for each example."""
    largest_input: int = 0
    largest_target: int = 0
    """Of whole numbers, which are tokens and labels."""
    lengths: set[int] = field(default_factory=set)
    """Of the first input's second axis."""
    is_binary: bool = True
    """Whether every target is 0 or 1."""


@dataclass(frozen=True, eq=False)
class Part:
    """The training, validation or test data. Iterating gives one pass, which is always the same."""

    name: str
    source: Iterable[Any]
    """A DataLoader, or anything else that gives batches again each time."""
    has_own_batches: bool = True
    """False for a Dataset, which may be read in batches of any size."""
    most_batches: int | None = None
    prepare: Callable[[Any], Any] | None = None
    """A LightningDataModule's hooks on each batch."""
    is_carved: bool = False

    @classmethod
    def of(cls, given: Any, name: str = "train", batch_size: int = 32) -> "Part":
        """Take a Dataset, a DataLoader, or a list of batches."""
        if isinstance(given, Iterator) and not isinstance(given, Dataset | DataLoader):
            raise MinrankError(
                f"The {name} part is an iterator, which can be read only once. Give a DataLoader, "
                "a Dataset, or a list of batches."
            )
        if isinstance(given, Sequence | Dataset) and isinstance(given, Sized) and not len(given):
            raise _empty(name)
        if not _holds_examples(given):
            if not isinstance(given, Iterable) or isinstance(
                given, str | Mapping | Tensor | np.ndarray | tuple
            ):
                raise MinrankError(
                    f"The {name} part is a {type(given).__name__}. Give a Dataset or a DataLoader, "
                    "such as TensorDataset(x, y)."
                )
            return cls(name, given)
        shuffle = name == "train" and not isinstance(given, IterableDataset)
        with users_code(f"The {name} part cannot be read"):
            drops = shuffle and _leaves_one(len(given), batch_size)
            loader = DataLoader(given, batch_size, shuffle, drop_last=drops)
        return cls(name, loader, has_own_batches=False)

    @property
    def batch_size(self) -> int:
        return getattr(self.source, "batch_size", None) or examples_in(self.first)

    def batched(self, size: int) -> "Part":
        """Return a Dataset in batches of this size. A DataLoader keeps its own."""
        if self.has_own_batches or size == self.batch_size:
            return self
        most = self.most_batches and math.ceil(self.most_batches * self.batch_size / size)
        return replace(self, source=self._loader(None, self._shuffles, size), most_batches=most)

    @property
    def length(self) -> int | None:
        """The batches in a pass, if that is known without reading them all."""
        if self.most_batches:
            return self.most_batches
        stated = None
        with suppress(TypeError):  # It has no length, or its sampler has none.
            stated = len(self.source)  # type: ignore[arg-type]
        # An iterable dataset's own length leaves out how its workers divide it.
        is_iterable = isinstance(getattr(self.source, "dataset", None), IterableDataset)
        if (is_iterable or stated is None) and self.survey.is_whole:
            return self.survey.batches
        return stated

    @property
    def examples(self) -> int | None:
        if self.rows is not None:
            return self.rows
        if self.survey.is_whole:
            return self.survey.examples
        return self.length and self.length * self.batch_size

    @cached_property
    def first(self) -> Any:
        for batch in self:
            return batch
        raise _empty(self.name)

    def __iter__(self) -> Iterator[Any]:
        return islice(self._pass(0, 0), self.most_batches)

    def endless(self, seed: int, start: int = 0) -> Iterator[Any]:
        """Yield pass after pass from batch `start`. They depend only on the seed and their place."""
        first, skipped = divmod(start, self.length) if self.rows and self.length else (0, start)
        for number in count(first):
            read = 0
            for read, batch in enumerate(self._pass(seed, number), 1):
                if read > skipped:
                    yield batch
            if not read:
                raise _empty(self.name)
            skipped = max(0, skipped - read)

    def _pass(self, seed: int, number: int) -> Iterator[Any]:
        draws, source = OwnDraws(PARTS.index(self.name), seed, number), self.source
        if isinstance(source, DataLoader):
            # Lasting workers would keep their seeds, and do not survive the fork of a run's process.
            source = copy.copy(source)
            vars(source)["persistent_workers"] = False
            inner = getattr(source.batch_sampler, "sampler", None)
            for own in (source, source.dataset, source.sampler, source.batch_sampler, inner):
                is_drawn = own is not source.dataset
                if is_drawn and isinstance(getattr(own, "generator", None), torch.Generator):
                    own.generator.manual_seed(draws.seed)  # type: ignore[union-attr]
                if hasattr(own, "set_epoch"):
                    own.set_epoch(number)  # type: ignore[union-attr]
        failure, end = f"The {self.name} part cannot be read", object()
        with users_code(failure), draws.drawing():
            batches = iter(source)
        while True:
            with users_code(failure), draws.drawing():
                if (batch := next(batches, end)) is end:
                    return
                batch = self.prepare(batch) if self.prepare else batch
            yield batch

    @cached_property
    def rows(self) -> int | None:
        """The size of a dataset whose every row is read once in a pass, and may be read by its index."""
        loader = self.source
        if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
            return None
        is_plain = (
            type(loader.sampler) in (SequentialSampler, RandomSampler)
            and type(loader.batch_sampler) is BatchSampler
            and loader.batch_size is not None
            and not getattr(loader.sampler, "replacement", False)
        )
        size = len(loader.dataset) if is_plain else None  # type: ignore[arg-type]
        return size if is_plain and size == len(loader.sampler) else None  # type: ignore[arg-type]

    @property
    def _shuffles(self) -> bool:
        return isinstance(getattr(self.source, "sampler", None), RandomSampler)

    def _loader(self, rows: Any, shuffle: bool, size: int | None = None) -> DataLoader[Any]:
        """Return a loader with the user's options, over these rows or else all."""
        loader = self.source
        assert isinstance(loader, DataLoader)
        left, size = (self.rows or 0) if rows is None else len(rows), size or self.batch_size
        drops = left > size and (loader.drop_last or _leaves_one(left, size))
        with warnings.catch_warnings(action="ignore"):  # The user has seen them for their own.
            return DataLoader(
                loader.dataset if rows is None else Subset(loader.dataset, rows.tolist()),
                size,
                shuffle,
                drop_last=drops and self.name == "train",
                **{name: getattr(loader, name) for name in _LOADER_OPTIONS},
            )

    def in_order(self, rows: NDArray[np.int64] | None = None) -> "Part":
        """Return all rows or these, with none dropped. A part that has no `rows` stays as it is."""
        if self.rows is None:
            return self
        return replace(self, source=replace(self, name="test")._loader(rows, shuffle=False))

    def spread(self, most: int) -> "Part":
        """Return at most so many rows from all over the dataset, if it has `rows`."""
        if self.rows is None or self.rows <= most:
            return self.in_order()
        return self.in_order(np.sort(np.random.default_rng(0).choice(self.rows, most, False)))

    @cached_property
    def example_bytes(self) -> int:
        return max(1, sum(own.nbytes for own in tensors(self.first)) // examples_in(self.first))

    @cached_property
    def survey(self) -> Survey:
        most = max(self.batch_size, min(_SURVEYED_EXAMPLES, _SURVEYED_BYTES // self.example_bytes))
        found, digest = Survey(is_whole=(self.rows or 0) <= most), hashlib.sha256()
        for batch in self.spread(most):
            if found.examples >= most:
                found.is_whole = False
                break
            digest.update(_contents(batch))
            _add(found, batch)
        found.digest = digest.hexdigest()
        return found

    @property
    def digest(self) -> str:
        """A hash of the survey, and of all else that is at hand without reading more."""
        return self.survey.digest + (_contents(self._unsurveyed).hex() if self._unsurveyed else "")

    @property
    def is_hashed_whole(self) -> bool:
        return self.survey.is_whole or bool(self._unsurveyed)

    @property
    def _unsurveyed(self) -> list[Any]:
        """The tensors of a large TensorDataset, and the rows that Subsets take of them."""
        dataset, found = getattr(self.source, "dataset", None), []
        while isinstance(dataset, Subset):
            found.append(np.asarray(dataset.indices))
            dataset = dataset.dataset
        if self.survey.is_whole or not isinstance(dataset, TensorDataset):
            return []
        return [*found, *dataset.tensors]

    @cached_property
    def repeats(self) -> bool:
        """False if it draws from a generator that cannot be seeded, so that no two passes agree."""
        return _contents(self.first) == _contents(next(iter(self), None))

    @cached_property
    def span(self) -> int:
        """How many neighbouring rows share positions. It is 1 unless they are sliding windows."""
        if (self.rows or 0) < 8:
            return 1
        heads = [tensors(batch)[:1] for batch in self.in_order(np.arange(8))]
        if not all(heads) or len({own.shape[1:] for (own,) in heads}) > 1:
            return 1
        x = torch.cat([own for (own,) in heads])
        for windows in (x, x.movedim(-1, 1)) if x.ndim > 1 else ():
            length = windows.shape[1]
            for stride in range(1, length - 1):
                shared = windows[1:, :-stride]
                if torch.equal(windows[:-1, stride:], shared) and (shared[1:] != shared[:-1]).any():
                    return math.ceil(length / stride)
        return 1

    def groups(self, examples: int) -> NDArray[np.int64]:
        """Number the groups of examples that are about independent of each other."""
        size = 1 if self.span == 1 else max(self.span, min(4 * self.span, examples // 20))
        return np.arange(examples) // size

    def carve(self, name: str, fraction: float) -> tuple["Part", "Part"]:
        """Return what is left, and a part of this name: random rows, or of sliding windows the last."""
        if self.rows is None:
            raise MinrankError(
                f"There is no {name} part, and none can be carved from training data that are "
                'iterable or have their own sampler. Give data={"train": ..., "validation": ..., '
                '"test": ...}.'
            )
        enough = max(_ENOUGH_EXAMPLES, _ENOUGH_BYTES // self.example_bytes)
        size = min(round(fraction * self.rows), enough)
        if self.span > 1:
            rest, taken = np.arange(self.rows - size - self.span), np.arange(self.rows)[-size:]
        else:
            order = np.random.default_rng(PARTS.index(name)).permutation(self.rows)
            rest, taken = np.sort(order[size:]), np.sort(order[:size])
        if min(size, len(rest)) < 2:
            raise MinrankError(
                f"{counted(self.rows, 'training example')} are too few to carve a {name} part "
                "from. Give more data."
            )
        left = replace(self, source=self._loader(rest, self._shuffles))
        return left, replace(self.in_order(taken), name=name, is_carved=True)

    def bounded(self) -> "Part":
        """Return a part to measure on. Of a stream with no end in sight, that is its start."""
        if self.length is not None or isinstance(getattr(self.source, "dataset", None), Sized):
            return self.in_order()
        examples = min(_MOST_OF_A_STREAM, self.survey.examples)
        return replace(self, most_batches=math.ceil(examples / self.batch_size))


def _leaves_one(examples: int, batch_size: int) -> bool:
    """Batch norm cannot train on a last batch of one example."""
    return examples > batch_size and examples % batch_size == 1


def _empty(name: str) -> MinrankError:
    return MinrankError(
        f"The {name} part is empty: it gives no batch. Check its dataset, and drop_last."
    )


def _holds_examples(given: Any) -> bool:
    """A list holds examples if its first target is one number, and else batches."""
    if isinstance(given, list):
        target = unpack(given[0]).target
        return isinstance(target, int | float) or getattr(target, "ndim", None) == 0
    is_indexed = hasattr(given, "__getitem__") and isinstance(given, Sized)
    return isinstance(given, Dataset) or (
        is_indexed and not isinstance(given, str | Mapping | tuple | Tensor | np.ndarray)
    )


def _contents(batch: Any) -> bytes:
    digest = hashlib.sha256()
    for leaf in leaves(batch):
        if isinstance(leaf, Tensor | np.ndarray):
            digest.update(f"{leaf.dtype}{tuple(leaf.shape)}".encode())
            digest.update(bytes_of(leaf).data if isinstance(leaf, Tensor) else leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
    return digest.digest()


def _add(survey: Survey, batch: Any) -> None:
    size, own = examples_in(batch), unpack(batch)
    survey.examples, survey.batches = survey.examples + size, survey.batches + 1
    inputs, targets = (
        tensors([own.kwargs.get("input_ids"), own.args, own.kwargs]),
        tensors(own.target),
    )
    if rows := [
        bytes_of(x).reshape(size, -1) for x in inputs if x.numel() and x.shape[:1] == (size,)
    ]:
        rows += [bytes_of(y).reshape(size, -1) for y in targets if y.shape[:1] == (size,)]
        survey.fingerprints += [hash(row.tobytes()) for row in np.hstack(rows)]
    for x in inputs[:1]:
        survey.lengths.update(x.shape[1:2])
        if not x.is_floating_point():
            survey.largest_input = max(survey.largest_input, int(x.max()))
    for y in targets[:1]:
        survey.is_binary = survey.is_binary and bool(((y == 0) | (y == 1)).all())
        if not y.is_floating_point():
            survey.largest_target = max(survey.largest_target, int(y.max()))


def is_streamed(data: Any) -> bool:
    """Whether `data=` holds loaders or datasets, and not a path or arrays."""
    if isinstance(data, Mapping):
        return any(_ALIASES.get(key, key) in PARTS for key in data) or any(
            map(is_streamed, data.values())
        )
    is_array = isinstance(data, str | list | tuple) or hasattr(data, "__array__")
    return (
        (isinstance(data, Dataset | Iterable) and not is_array)
        or hasattr(data, "train_dataloader")
        or callable(data)
    )


def given_parts(data: Any, batch_size: int = 32) -> dict[str, Part]:
    """Return the parts that `data` has, by their names in `PARTS`. A function or class is called first."""
    prepare = None
    with users_code("The data cannot be made"):
        if callable(data) and not isinstance(data, Iterable | Dataset):
            with OwnDraws(0).drawing():
                data = data()
        if hasattr(data, "train_dataloader"):
            prepare, data = partial(through_hooks, data), _loaders_of(data)
    given = data if isinstance(data, Mapping) else {"train": data}
    named = {_ALIASES.get(key, key): own for key, own in given.items()}
    if named.get("train") is None or named.keys() - set(PARTS) or len(named) < len(given):
        raise MinrankError(
            f"data has the parts {', '.join(map(str, given))}. Give train, and if you have them, "
            "validation and test."
        )
    return {
        name: replace(Part.of(named[name], name, batch_size), prepare=prepare)
        for name in PARTS
        if named.get(name) is not None
    }


def _loaders_of(module: Any) -> dict[str, Any]:
    """Each stage gets the same draws, so that a `random_split` in `setup` always gives the same parts."""
    module.prepare_data()
    loaders = {}
    for name, stage in zip(PARTS, ("fit", None, "test"), strict=True):
        hook = getattr(module, _HOOKS[name])
        # Lightning's own hook only raises. It is in `lightning` or in `pytorch_lightning`.
        if not getattr(hook, "__qualname__", "").startswith("DataHooks."):
            with OwnDraws(0).drawing():
                if stage:
                    module.setup(stage)
                found = hook()
            is_listed = isinstance(found, list) and all(isinstance(o, DataLoader) for o in found)
            if is_listed and len(found) > 1:
                raise MinrankError(f"{_HOOKS[name]} returns several loaders. Return one.")
            loaders[name] = next(iter(found), None) if is_listed else found
    return loaders


def three_parts(
    given: Mapping[str, Part], validation: float = 0.2, test: float = 0.2
) -> tuple[Part, Part, Part]:
    """Return the training, validation and test part. Those that are missing are carved from training."""
    parts = dict(given)
    for name in PARTS:
        if name in parts:
            _ = parts[name].first
    for name, other in (("test", "train"), ("validation", "train"), ("test", "validation")):
        if name in parts and other in parts and _is_within(parts[name], parts[other]):
            raise MinrankError(
                f"The {name} part is the {other.replace('train', 'training')} part, so a verdict "
                f"would not hold on new data. Give other data as {name}, or leave it out."
            )
    for name, fraction in (("test", test), ("validation", validation)):
        if name not in parts:
            parts["train"], parts[name] = parts["train"].carve(name, fraction)
    return parts["train"], parts["validation"].bounded(), parts["test"].bounded()


def copies(part: Part, other: Part) -> int:
    """Count the examples of `part` that `other` has too, as far as their surveys reach."""
    known = set(other.survey.fingerprints)
    return sum(own in known for own in part.survey.fingerprints)


def _is_within(part: Part, other: Part) -> bool:
    """Where there are few possible examples, independent parts share most of them, and repeat them."""
    if part.rows and other.rows and part.source.dataset is other.source.dataset:  # type: ignore[attr-defined]
        return True
    own, theirs = part.survey.fingerprints, other.survey.fingerprints
    is_varied = len(set(theirs)) > 0.9 * len(theirs)
    return bool(own) and (own == theirs or (is_varied and 2 * copies(part, other) > len(own)))
