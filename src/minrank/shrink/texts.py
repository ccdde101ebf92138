"""A shrink's training, validation and test windows.

A text is split in *stretches* of up to four windows. A test stretch is then also a long window that
is in no other set.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from minrank.data.textfile import TextFile
from minrank.errors import MinrankError, counted
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import (
    BATCH_TOKENS,
    TEST,
    TRAIN,
    VALIDATION,
    Repeats,
    TextTooShort,
    TextWindows,
    TokenBatch,
)

LONGER = 4
_DIGESTED = 4096
_JUMP_EVERY = 4
# Its multiples spread evenly, however many are taken.
_GOLDEN_RATIO = (1 + 5**0.5) / 2

Place = tuple[TextWindows, int, int]
"""A text, one of its stretches, and a window in that stretch."""
WindowReader = Callable[[TextFile, int, int | None], TextWindows]
"""Takes a file, the context and the number of tokens."""


@dataclass(frozen=True)
class WindowSet:
    """Some windows of one length. They stay on disk until their batch is asked for."""

    places: Sequence[Place]
    context: int

    def __len__(self) -> int:
        return len(self.places)

    def batch(self, indices: Sequence[int]) -> TokenBatch:
        rows = []
        for windows, stretch, index in (self.places[i] for i in indices):
            ids, opening = windows.batch([stretch]).inputs[0], len(windows.before)
            body = self.context - opening
            rows.append(torch.cat([ids[:opening], ids[opening + index * body :][:body]]))
        return TokenBatch(torch.stack(rows), torch.stack(rows))

    def batches(self, start: int = 0) -> Iterator[TokenBatch]:
        size = max(1, BATCH_TOKENS // self.context)
        for first in range(start, len(self), size):
            yield self.batch(range(first, min(first + size, len(self))))

    def at_most(self, count: int) -> "WindowSet":
        count = min(count, len(self))
        return WindowSet([self.places[i * len(self) // count] for i in range(count)], self.context)

    def drawn(self, count: int, seed: int) -> "WindowSet":
        """Return up to `count` of the windows, in a random order."""
        order = np.random.default_rng(seed).permutation(len(self))[:count]
        return WindowSet([self.places[index] for index in order], self.context)

    def text_order(self) -> list[int]:
        """Return the windows' indices as they follow each other, text by text."""
        texts = list(dict.fromkeys(place[0] for place in self.places))
        keys = [(texts.index(text), stretch, index) for text, stretch, index in self.places]
        return sorted(range(len(self)), key=keys.__getitem__)

    def tokens(self) -> Iterator[np.ndarray]:
        for index in range(len(self)):
            yield self.batch([index]).inputs[0].cpu().numpy()

    def digest(self) -> str:
        hashes = (hashlib.sha256(window.tobytes()).digest() for window in self.tokens())
        return hashlib.sha256(b"".join(hashes)).hexdigest()


@dataclass(frozen=True)
class Texts:
    train: WindowSet
    validation: WindowSet
    distil: WindowSet
    """Every window outside the validation and test stretches."""
    tests: list[tuple[str, WindowSet]]
    """By the name of their text. The first is the test set of `text`, at the fitted context."""
    notes: list[str]

    def digest(self) -> list[object]:
        parts = [self.train, self.validation, self.distil.at_most(_DIGESTED)]
        return [
            *(split.digest() for split in parts),
            *((n, split.digest()) for n, split in self.tests),
        ]


def fitting_inputs(loaded: LoadedModel, ids: Int[Tensor, "b n"], first: int) -> dict[str, Any]:
    """Return a model's arguments for windows to fit on, numbered from `first`.

    Learned positions add directions of their own to keys and values, and truncation would drop those
    of positions that it never saw. So some windows jump, after their first tokens, to later ones.
    """
    if loaded.family.rotary:
        return {"input_ids": ids, "use_cache": False}
    count, context = ids.shape
    positions = torch.arange(context, device=ids.device).repeat(count, 1)
    for number, own in enumerate(positions, first):
        jumps, place = divmod(number, _JUMP_EVERY)
        if place == 1:
            reach = 1 - jumps * _GOLDEN_RATIO % 1
            own[1 + context // 16 :] += round(reach * (loaded.longest_context - context))
    # With no mask, transformers would take a jump for the start of another sequence.
    mask = torch.ones_like(ids)
    return {"input_ids": ids, "position_ids": positions, "attention_mask": mask, "use_cache": False}


def split_texts(
    files: dict[str, TextFile],
    test_files: dict[str, TextFile],
    read: WindowReader,
    *,
    context: int,
    longest: int,
    tokens: int | None,
) -> Texts:
    """Several `files` share the tokens equally. Each test file gets half as many of its own."""
    notes: list[str] = []
    factor = min(LONGER, longest // context)
    if factor < LONGER:
        at = f"{factor * context} tokens, and no further" if factor > 1 else "no longer context"
        notes.append(f"The model has {longest} positions, so the loss is also tested at {at}.")

    def stretches(name: str, file: TextFile, tokens: int | None) -> TextWindows:
        try:
            windows = read(file, factor * context, tokens and factor * tokens)
        except TextTooShort:
            windows = read(file, context, tokens)
            notes.append(f"{name} is too short to test at {factor * context} tokens as well.")
        notes.extend([*file.notes, *(f"{name}: {note}" for note in windows.notes)])
        return windows

    each = tokens and max(tokens // len(files), 4 * context)
    texts = [stretches(name, file, each) for name, file in files.items()]

    def split(name: str, divisor: int) -> WindowSet:
        count = each and max(1, each // context // divisor)
        return WindowSet(
            [p for w in texts for p in _places(w, w.rows[name], context, count)], context
        )

    test = split(TEST, 4)
    tests = [(", ".join(files) + " (held out)", own) for own in with_long(test)]
    train, validation = split(TRAIN, 2), split(VALIDATION, 4)
    used = Repeats(context)
    for window in chain(train.tokens(), validation.tokens()) if test_files else ():
        used.add(window)
    for name, file in test_files.items():
        try:
            windows = stretches(name, file, tokens and max(tokens // 2, 4 * context))
        except TextTooShort as error:
            raise TextTooShort(
                f"{file.path} is too short to test on: it needs four windows of context={context}. "
                "Give more text, or lower context."
            ) from error
        rows = sorted(chain(*windows.rows.values()))
        other = WindowSet(
            _places(windows, rows, context, tokens and tokens // 2 // context), context
        )
        met = {
            place[1] for place, own in zip(other.places, other.tokens(), strict=True) if own in used
        }
        unmet = WindowSet([place for place in other.places if place[1] not in met], context)
        if len(unmet) < 2:
            raise MinrankError(
                f"{file.path} repeats the training text. Give another test_text, or none."
            )
        tests += [(name, own) for own in with_long(unmet)]
        if met:
            left_out = counted(len(other) - len(unmet), "window")
            notes.append(f"{name}: left out as repeats of the training text: {left_out}.")
    spare = []
    for windows in texts:
        free = set(range(windows.stored)) - {*windows.rows[VALIDATION], *windows.rows[TEST]}
        spare += _places(windows, sorted(free), context, None)
    return Texts(train, validation, WindowSet(spare, context), tests, notes)


def _places(
    windows: TextWindows, rows: Sequence[int], context: int, count: int | None
) -> list[Place]:
    """Take a first window from every stretch before a second from any."""
    places = [(windows, row, index) for index in range(windows.context // context) for row in rows]
    return places[:count]


def with_long(split: WindowSet) -> list[WindowSet]:
    """Return a split, and about as many tokens of its whole stretches if those are longer."""
    whole = [p for p in split.places if p[2] == 0 and p[0].context > split.context]
    if not whole:
        return [split]
    long = WindowSet(whole, whole[0][0].context)
    return [split, long.at_most(max(2, len(split) * split.context // long.context))]
