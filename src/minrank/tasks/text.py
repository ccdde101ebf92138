"""Predict the next byte of a text: a user's file, or a corpus that needs no download."""

import ast
import bz2
import math
import sysconfig
import tokenize
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from minrank.data.textfile import TextFile, refuse_unused_field, text_size
from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Proportion, Seed
from minrank.signature import Signature, Split
from minrank.tasks.base import Criterion, Task, position_mean

_BYTES = 256
_FEWEST_BLOCKS, _SEQUENCES_PER_BLOCK = 10, 8
_MOST_HELD_OUT = 2**14
_ENOUGH_SEQUENCES = 2**16
# The text, its two sides, and the training side twice more as 32-bit tokens.
_MEMORY_PER_BYTE = 12
Corpus = Literal["python_docs", "python_source", "markov_2", "markov_4", "markov_8"]
SIZE = 400_000
"""The bytes in each corpus."""
_LETTERS = 16
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
_SOURCE_PER_MODULE = 8000


class Text(Task):
    """Tokens are the bytes of the text in UTF-8, so the loss is in nats per byte.

    For example, with `seq_len=4` the text "rank one" gives x = "rank" and y = "ank ". Whole blocks
    are held out, so no byte of them is trained on, and intervals count each block as one.
    """

    files = ("path",)
    max_steps = 1000
    batch_size = 16
    lr = 0.008
    gradient_clip = 1.0
    validation_fraction = 0.1

    def __init__(
        self,
        *,
        path: str | None = None,
        corpus: Corpus | None = None,
        target_loss: Positive | None = None,
        tolerance: Positive = 0.02,
        held_out: Proportion = 0.1,
        seed: Seed = 0,
        seq_len: Count = 64,
        encoding: str | None = None,
        text_field: str | None = None,
    ) -> None:
        super().__init__()
        if (path is None) == (corpus is None):
            raise MinrankError(
                "task=text takes exactly one of task.path=FILE and task.corpus=NAME, "
                "such as task.corpus=python_docs."
            )
        if corpus and (encoding or text_field):
            key = "encoding" if encoding else "text_field"
            raise MinrankError(f"task.{key} is for task.path, and not for a corpus. Remove it.")
        self.encoding, self.text_field = encoding, text_field
        self.path, self.corpus, self.seed, self.seq_len = path, corpus, seed, seq_len
        self.target_loss, self.tolerance, self.held_out = target_loss, tolerance, held_out

    @cached_property
    def text(self) -> bytes:
        if self.corpus:
            return read_corpus(self.corpus, self.seed)
        return b"".join(piece.encode() for piece in self._file.pieces())

    @cached_property
    def _file(self) -> TextFile:
        file = TextFile.open(Path(str(self.path)), self.encoding, self.text_field, "task.")
        refuse_unused_field(self.text_field, [file], "task.")
        return file

    @property
    def revision(self) -> str | None:
        return None if self.corpus else "+".join(self._file.revisions) or None

    def describe(self) -> str | None:
        return None if self.corpus else " ".join(self._file.notes) or None

    def generate(self) -> tuple[Split, Split]:
        train, held_out = self._splits([self.held_out])
        return train, held_out

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        train, held_out, validation = self._splits([self.held_out, fraction])
        return train, validation, held_out

    def _splits(self, fractions: list[float]) -> list[Split]:
        """Return the training data, and then whole blocks set aside for each fraction."""
        span = self.seq_len + 1
        if len(self.text) < _FEWEST_BLOCKS * span:
            raise MinrankError(
                f"{self.path or self.corpus} is too short: it has {len(self.text):,} bytes, and "
                f"seq_len={self.seq_len} needs {_FEWEST_BLOCKS * span:,}. "
                "Give more text, or lower seq_len."
            )
        size = span * min(_SEQUENCES_PER_BLOCK, len(self.text) // (_FEWEST_BLOCKS * span))
        count = len(self.text) // size
        blocks = np.frombuffer(self.text, np.uint8, count * size).reshape(count, size)
        order, aside = np.random.default_rng(self.seed).permutation(count), []
        for fraction in fractions:
            held = max(1, min(round(fraction * count), len(order) - 1, _MOST_HELD_OUT // size))
            aside.append(order[:held])
            order = order[held:]
        if not len(order):
            raise MinrankError(
                f"task.held_out={self.held_out:g} leaves no text to train on. Lower it."
            )
        train, *others = (
            torch.from_numpy(blocks[np.sort(rows)]).flatten().int() for rows in (order, *aside)
        )
        # Sequences overlap in a short text, so that a byte is not always met at the same position.
        stride = min(self.seq_len, math.ceil(len(train) / _ENOUGH_SEQUENCES))
        return [
            _shifted(train.unfold(0, span, stride)),
            *(
                _shifted(part.view(-1, span)) | {"group": torch.arange(0, len(part), span) // size}
                for part in others
            ),
        ]

    @property
    def signature(self) -> Signature:
        _ = self.splits
        return Signature(
            seq_len=self.seq_len,
            input_size=_BYTES,
            output_size=_BYTES,
            inputs="tokens",
            outputs="labels",
            causal=True,
        )

    @property
    def criterion(self) -> Criterion:
        return Criterion(target=self.target_loss, tolerance=self.tolerance)

    def memory(self) -> int:
        size = SIZE
        with suppress(OSError):
            size = text_size(Path(self.path)) if self.path else size
        return _MEMORY_PER_BYTE * size

    @position_mean
    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        return cross_entropy(prediction.flatten(0, -2), batch["y"].flatten().long())

    @position_mean
    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        accuracy = (prediction.argmax(-1) == batch["y"]).float().mean().item()
        return {"accuracy": accuracy} | self._yardsticks

    @cached_property
    def _yardsticks(self) -> dict[str, float]:
        return {
            "complexity": complexity(self.text),
            "frequency_loss": frequency_loss(self.text),
        }


def _shifted(sequences: Tensor) -> Split:
    return {"x": sequences[:, :-1], "y": sequences[:, 1:]}


def read_corpus(name: Corpus, seed: int) -> bytes:
    if name.startswith("markov_"):
        return markov_text(int(name.removeprefix("markov_")), SIZE, seed)
    text = bytearray()
    for source in _standard_library():
        part = _docstrings(source) if name == "python_docs" else source[:_SOURCE_PER_MODULE]
        text += f"{part}\n".encode(errors="replace")
        if len(text) >= SIZE:
            return bytes(text[:SIZE])
    raise MinrankError(
        f"task.corpus={name} needs the standard library's .py files, and this Python has too few. "
        "Use task.path=FILE."
    )


def markov_text(choices: int, size: int, seed: int) -> bytes:
    """Return letters whose entropy is exactly ln(choices) nats each.

    Each pair of letters has its own `choices` equally likely successors. They come from a shuffled
    Latin square, so all pairs are equally common and one letter alone says nothing of the next.
    """
    rng = np.random.default_rng([seed, choices])
    successors = np.empty((_LETTERS, _LETTERS, choices), dtype=int)
    for last in range(_LETTERS):
        places = rng.permutation(_LETTERS)[:, None] + np.arange(choices)
        successors[:, last] = rng.permutation(_LETTERS)[places % _LETTERS]
    table, letters = successors.tolist(), rng.integers(_LETTERS, size=2).tolist()
    for pick in rng.integers(choices, size=size - 2).tolist():
        letters.append(table[letters[-2]][letters[-1]][pick])
    return bytes(ord("a") + letter for letter in letters)


def complexity(text: bytes) -> float:
    """Return the nats per byte that bzip2 needs for the text's first 400 kB."""
    sample = text[:SIZE]
    return 8 * math.log(2) * len(bz2.compress(sample)) / len(sample)


def frequency_loss(text: bytes) -> float:
    """Return the loss of predicting each byte from how common it is, with no context.

    >>> round(frequency_loss(b"abab") / math.log(2), 6)
    1.0
    """
    counts = np.bincount(np.frombuffer(text[:SIZE], np.uint8))
    frequencies = counts[counts > 0] / counts.sum()
    return float(-(frequencies * np.log(frequencies)).sum())


def _standard_library() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        with tokenize.open(path) as file:
            yield file.read()


def _docstrings(source: str) -> str:
    nodes = (node for node in ast.walk(ast.parse(source)) if isinstance(node, _DOCUMENTED))
    return "\n\n".join(filter(None, map(ast.get_docstring, nodes)))
