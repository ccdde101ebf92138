"""The user's batches as rows of tensors. They are read once, and wait on disk for each pass."""

import hashlib
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load, save
from torch import Tensor, nn

from minrank.data.batches import shapes, tensors, unpack
from minrank.data.loaders import Part, copies, given_parts, three_parts
from minrank.errors import MinrankError, WriteError

# Of every five batches of data that cannot be read by rows, these are held out.
_HELD_OUT, _CYCLE = {"test": 1, "validation": 3}, 5


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Change all that nested dicts, lists and tuples hold. Their subclasses become plain ones."""
    if isinstance(value, Mapping):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(change, own) for own in value)
    return change(value)


def emptied(value: Any) -> Any:
    """Return the form of a value: `...` stands for each tensor."""
    return mapped(lambda leaf: ... if isinstance(leaf, Tensor) else leaf, value)


def filled(form: Any, values: Iterable[Any]) -> Any:
    """Undo `emptied`."""
    given = iter(values)
    return mapped(lambda leaf: next(given) if leaf is ... else leaf, form)


@dataclass(frozen=True)
class Batch:
    inputs: list[Tensor]
    target: Tensor | None = None

    def to(self, device: torch.device) -> list[Tensor]:
        """Return copies, since a model may change its input in place."""
        return [x.to(device, copy=True) for x in self.inputs]


def read_batch(given: Any, module: nn.Module) -> tuple[Any, Batch]:
    """Return the form of the arguments, as `(args, kwargs)`, and the tensors."""
    own = unpack(given, module)
    args, target = own.args, own.target
    needed = [
        p
        for p in inspect.signature(module.forward).parameters.values()
        if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    # As in (source, target) for nn.Transformer, the last entry may be one more input.
    if args and target is not None and len(needed) > len(args):
        args, target = (*args, target), None
    inputs = [x.detach() for x in tensors([args, own.kwargs])]
    if not inputs:
        raise MinrankError(
            f"A batch is {shapes(given)}, which has no tensor to give the model. Tokenize or "
            "convert it in the loader's collate_fn."
        )
    return emptied((args, own.kwargs)), Batch(inputs, target if torch.is_tensor(target) else None)


@dataclass
class BatchSet:
    """The training, validation or test set."""

    name: str
    store: IO[bytes]
    spans: list[tuple[int, int]] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    """The examples in each batch."""
    digest: str = ""
    part: Part | None = None

    @property
    def examples(self) -> int:
        return sum(self.counts)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Batch:
        start, size = self.spans[index]
        self.store.seek(start)
        stored = load(self.store.read(size))
        target = stored.pop("target", None)
        return Batch([stored[str(place)] for place in range(len(stored))], target)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def add(self, batch: Batch, examples: int) -> None:
        named = {str(place): x for place, x in enumerate(batch.inputs)}
        named |= {} if batch.target is None else {"target": batch.target}
        data = save({name: x.cpu().contiguous().clone() for name, x in named.items()})
        self.spans.append((self.store.seek(0, 2), len(data)))
        self.counts.append(examples)
        self.digest = hashlib.sha256(self.digest.encode() + data).hexdigest()
        try:
            self.store.write(data)
            self.store.flush()
        except OSError as error:
            raise WriteError.of("a temporary file (see TMPDIR)", error) from error

    def thinned(self, examples: int) -> "BatchSet":
        """Return about so many examples, in batches from all over the set."""
        count = min(len(self), math.ceil(len(self) * examples / self.examples))
        if count == len(self):
            return self
        taken = [(2 * place + 1) * len(self) // (2 * count) for place in range(count)]
        return replace(
            self,
            spans=[self.spans[place] for place in taken],
            counts=[self.counts[place] for place in taken],
            digest=f"{self.digest}/{count}",
        )

    def groups(self, examples: int) -> NDArray[np.int64]:
        """Sliding windows share their errors, and so count in blocks."""
        return self.part.groups(examples) if self.part else np.arange(examples)


def stored_set(
    part: Part,
    most: int | None,
    read: Callable[[Any], tuple[Batch, int]],
    store: IO[bytes],
) -> tuple[BatchSet, bool]:
    """Return at most about `most` examples, from all over a dataset, and whether those are all."""
    found = BatchSet(part.name, store, part=part)
    is_whole = not most or (part.rows or 0) <= most
    for given in part.spread(most) if most else part.bounded():
        if most and found.examples >= most:
            return found, False
        found.add(*read(given))
    return found, is_whole


@dataclass(frozen=True)
class _SomeBatches:
    part: Part
    places: Sequence[int]

    def __iter__(self) -> Iterator[Any]:
        return (batch for at, batch in enumerate(self.part) if at % _CYCLE in self.places)


def parts_of(data: Any, chooses: bool) -> tuple[dict[str, Part], list[str]]:
    """Return the parts by name, and notes on them. Only one that `chooses` sizes needs validation data."""
    parts, notes = given_parts(data), []
    for part in parts.values():
        _ = part.first
    if "validation" in parts and "test" not in parts:
        if not chooses:
            parts["test"] = replace(parts.pop("validation"), name="test")
            notes.append("With nothing to choose, the validation data serve as the test set.")
        elif parts["validation"].rows:
            parts["validation"], parts["test"] = parts["validation"].carve("test", 0.5)
            notes.append("The test set is half of the validation data.")
    if missing := [name for name in ("test", "validation")[: 1 + chooses] if name not in parts]:
        parts |= _carved(parts["train"], missing)
        notes.append(
            f"The {' and '.join(missing)} examples were held out of the data given for fitting. "
            "If the model was trained on those, give new ones as parts of their own."
        )
    if chooses:
        three_parts(parts)
    elif parts["test"].source is parts["train"].source or _mostly_copies(parts):
        notes = [
            "The test examples are those that the truncation was fitted on, so new ones will lose "
            "more. Give more data, or other data as test."
        ]
    return parts, notes


def _mostly_copies(parts: dict[str, Part]) -> bool:
    test = parts["test"]
    return not test.is_carved and 2 * copies(test, parts["train"]) > test.survey.examples


def _carved(train: Part, names: list[str]) -> dict[str, Part]:
    if (train.rows or 0) >= 2 * _CYCLE:
        parts = {}
        for name in names:
            train, parts[name] = train.carve(name, 1 / _CYCLE)
        return parts | {"train": train}
    available = sum(1 for _ in zip(range(_CYCLE), train, strict=False))
    if available == 1 and names == ["test"]:
        return {"test": replace(train, name="test")}
    if available <= max(_HELD_OUT[name] for name in names) or not train.repeats:
        raise MinrankError(
            f"There is no {names[-1]} part, and the data have too few batches to hold one out, or "
            'differ from pass to pass. Give data={"train": ..., "validation": ..., "test": ...}.'
        )
    places = {name: [_HELD_OUT[name]] for name in names}
    places["train"] = [at for at in range(_CYCLE) if [at] not in places.values()]
    return {
        name: Part(name, _SomeBatches(train, own), is_carved=name != "train")
        for name, own in places.items()
    }
