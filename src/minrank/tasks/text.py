"""Predict the next token of a text: a user's files, or a corpus that needs no download."""

import bz2
import math
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from minrank.data.corpus import (
    CHARACTERS_PER_TOKEN,
    PIECE,
    START,
    Bpe,
    Corpus,
    is_token_ids,
    of_text,
    read_text,
    read_token_ids,
)
from minrank.data.files import reading
from minrank.data.shards import content_hash, shard_splits, text_shards_of, texts_by_kind
from minrank.data.tokenizer import Tokenizer, refuse_unused_size
from minrank.errors import MinrankError, counted
from minrank.limits import Count, Positive, Proportion, Seed
from minrank.signature import Signature, Split
from minrank.tasks.base import Criterion, Task, position_mean
from minrank.tasks.corpora import CorpusName, read_corpus

_HELD_OUT, _BPE_SIZE = 0.1, 1024
_FEWEST_BLOCKS, _SEQUENCES_PER_BLOCK = 10, 8
_TEST_BLOCKS, _VALIDATION_BLOCKS = 200, 32
# It is measured at every evaluation, so it stays small.
_VALIDATION_TOKENS = 2**14
# The losses of two models differ by about a nat at each token. So this many characters, over the
# square of the tolerance, give a standard error of about a tenth of the tolerance.
_TEST_CHARACTERS = 200
_TIMES_AS_MUCH_OF_A_TEST_FILE = 8
_ENOUGH_SEQUENCES, _MOST_LOADED_TOKENS = 2**16, 2**22
_MOST_NOTES = 3
_Places = NDArray[np.int64]


class Text(Task):
    """The loss is in nats per token. By default tokens are the bytes of the text in UTF-8.

    For example, with `seq_len=4` the text "rank one" gives x = "rank" and y = "ank ". Whole blocks
    are held out, so no token of them is trained on, and intervals count each block as one.
    conf/task/text.yaml explains each argument.
    """

    files = ("path", "test_path")
    max_steps = 1000
    batch_size = 16
    lr = 0.008
    gradient_clip = 1.0
    validation_fraction = 0.1

    def __init__(
        self,
        *,
        path: str | None = None,
        corpus: CorpusName | None = None,
        target_loss: Positive | None = None,
        tolerance: Positive = 0.02,
        held_out: Proportion = _HELD_OUT,
        seed: Seed = 0,
        seq_len: Count = 64,
        encoding: str | None = None,
        text_field: str | None = None,
        text_column: str | None = None,
        test_path: str | None = None,
        test_characters: Count | None = None,
        tokenizer: str | None = None,
        vocab_size: Count | None = None,
    ) -> None:
        super().__init__()
        if (path is None) == (corpus is None):
            raise MinrankError(
                "task=text takes exactly one of task.path=FILE and task.corpus=NAME, "
                "such as task.corpus=python_docs."
            )
        if text_field and text_column:
            raise MinrankError("task.text_field and task.text_column mean the same. Give one.")
        self.encoding, self.text_field = encoding, text_field or text_column
        self.path, self.corpus, self.seed, self.seq_len = path, corpus, seed, seq_len
        self.target_loss, self.tolerance, self.held_out = target_loss, tolerance, held_out
        self.test_path, self.test_characters = test_path, test_characters
        self.tokenizer_name, self.vocab_size = tokenizer, vocab_size
        if not self._files[0] or is_token_ids(self._files[0]):
            has_text = self._files[1] and not is_token_ids(self._files[1])
            if (encoding or self.text_field) and not has_text:
                key = "encoding" if encoding else "text_field"
                raise MinrankError(f"task.{key} is for text files, and there are none. Remove it.")
        if self._files[1] and held_out != _HELD_OUT:
            raise MinrankError("task.held_out does nothing beside test files. Remove it.")

    @cached_property
    def _files(self) -> tuple[list[Path], list[Path]]:
        """The files to train on, and those to test on. In a folder, their names may tell."""
        train, test = (_files_of(path) if path else {} for path in (self.path, self.test_path))
        testing = list(test)
        if "train" in train.values():
            name = "test" if "test" in train.values() else "validation"
            testing = testing or [file for file in train if train[file] == name]
            train = {file: name for file, name in train.items() if name == "train"}
        with reading(Path(str(self.path))):
            tested = set(map(content_hash, testing))
            training = [file for file in train if not tested or content_hash(file) not in tested]
        if train and not training:
            raise MinrankError(_SAME_TEXT)
        return training, testing

    @cached_property
    def _corpus(self) -> Corpus:
        name, files = self.tokenizer_name, self._files[0]
        if files and is_token_ids(files):
            if name == "bpe":
                raise MinrankError(
                    f"{files[0]} holds token ids, and task.tokenizer=bpe trains on text. Name the "
                    "tokenizer that made them, such as gpt2, or give task.vocab_size alone."
                )
            if name:
                refuse_unused_size(name, self.vocab_size)
            return read_token_ids(files, Tokenizer.of(name) if name else None, self.vocab_size)
        refuse_unused_size(name or "bytes", self.vocab_size)
        tokenizer: Tokenizer | Bpe
        if name == "bpe":
            by = self.seed, self.seq_len, self._test_fraction, self._test_size, self.test_characters
            tokenizer = Bpe(self.vocab_size or _BPE_SIZE, self._hidden, repr(by))
        else:
            tokenizer = Tokenizer.of(name or "bytes")
        if self.corpus:
            return of_text(read_corpus(self.corpus, self.seed), tokenizer)
        return read_text(files, tokenizer, self.encoding, self.text_field)

    @cached_property
    def _test_corpus(self) -> Corpus | None:
        if not (files := self._files[1]):
            return None
        if is_token_ids(files):
            return read_token_ids(files, self.tokenizer, self._corpus.vocab_size)
        if self.tokenizer is None:
            raise MinrankError(f"{files[0]} is text, and needs the task.tokenizer of task.path.")
        test = read_text(files, self.tokenizer, self.encoding, self.text_field)
        if test.start == self._corpus.start:
            raise MinrankError(_SAME_TEXT)
        return test

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._corpus.tokenizer

    @property
    def text(self) -> bytes:
        """The first 400 kB, as they were read."""
        return self._corpus.start

    @property
    def revision(self) -> str | None:
        words = [*self._corpus.revisions, *([] if self._is_short else ["test_size"])]
        if self.tokenizer and not self._has_bytes:
            words.append(self.tokenizer.digest)
        return "+".join(words) or None

    @property
    def _has_bytes(self) -> bool:
        return self.tokenizer_name in (None, "bytes") and bool(self.text)

    @property
    def _is_short(self) -> bool:
        """A short text of bytes has blocks of a whole number of sequences, so that none is lost."""
        is_small = self.corpus or self.held_out * len(self._corpus.ids) <= _VALIDATION_TOKENS
        return bool(self._has_bytes and is_small and not (self._files[1] or self.test_characters))

    def describe(self) -> str | None:
        corpus, test = self._corpus, self._test_corpus
        notes = [*corpus.notes, *(test.notes if test else ())][:_MOST_NOTES]
        if not self._is_short or len(self._files[0]) > 1:
            training, testing = (_named(files) for files in self._files)
            tested = len(self.splits[1]["y"]) * (self.seq_len + 1)
            source = f"the {len(test.ids):,} of {testing}" if test else "them"
            notes.append(
                f"task=text: {len(corpus.ids):,} tokens from {training or self.corpus}, in a "
                f"vocabulary of {corpus.vocab_size:,}. The test set is {tested:,} of {source}."
            )
        if self.path:
            path = Path(self.path).expanduser()
            found = chain(*texts_by_kind(path)) if path.is_dir() else _files_of(self.path)
            if unused := sorted(set(found).difference(*self._files)):
                notes.append(f"Not used: {_named(unused)}.")
        return " ".join(notes) or None

    def generate(self) -> tuple[Split, Split]:
        train, _, test = self._parts(None)
        return train, test

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        return self._parts(fraction)

    @property
    def checked_whole(self) -> bool:
        return False

    @property
    def _test_fraction(self) -> float | None:
        return None if self._files[1] else self.held_out

    @property
    def _test_size(self) -> int:
        return self.test_characters or math.ceil(_TEST_CHARACTERS / self.tolerance**2)

    def _block(self, characters: int) -> int:
        """Return the characters in a block, which no tokenizer changes."""
        sequence = CHARACTERS_PER_TOKEN * (self.seq_len + 1)
        most = max(_SEQUENCES_PER_BLOCK * sequence, 4 * PIECE)
        return min(max(characters // _TEST_BLOCKS, 2 * sequence, PIECE), most)

    def _chosen(self, count: int, block: int, fraction: float | None) -> list[_Places]:
        """Return the blocks for training, validation and test, each in the order of the text."""
        most = -(-self._test_size // block), _VALIDATION_BLOCKS
        if not self.test_characters:
            most = max(most[0], _TEST_BLOCKS), most[1]
        return _deal(count, self.seed, (self._test_fraction, fraction), most)

    def _hidden(self, characters: int) -> tuple[int, set[int]]:
        block = self._block(characters)
        _, *aside = self._chosen(-(-characters // block), block, self.validation_fraction)
        return block, set(np.concatenate(aside).tolist())

    def _parts(self, fraction: float | None) -> tuple[Split, Split, Split]:
        corpus, span = self._corpus, self.seq_len + 1
        self._require(corpus, self.path or self.corpus)
        if self._is_short:
            size = span * min(_SEQUENCES_PER_BLOCK, len(corpus.ids) // (_FEWEST_BLOCKS * span))
            edges, per_block = np.arange(0, len(corpus.ids) + 1, size), _SEQUENCES_PER_BLOCK
            most = (_VALIDATION_TOKENS // size,) * 2
            train, validation, test = _deal(
                len(edges) - 1, self.seed, (self.held_out, fraction), most
            )
        else:
            edges = corpus.edges(block := self._block(corpus.characters))
            per_block = math.ceil(_VALIDATION_TOKENS / (_VALIDATION_BLOCKS * span))
            train, validation, test = self._chosen(len(edges) - 1, block, fraction)
        training = _Stream.of(corpus, edges, train)
        if training.size < span:
            raise MinrankError(
                f"task.held_out={self.held_out:g} leaves no text to train on. Lower it."
            )
        return (
            training.sequences(self.seq_len),
            self._held_out(corpus, *_sequences_in(edges, validation, span, per_block))
            if fraction
            else {},
            self._test_file or self._held_out(corpus, *_sequences_in(edges, test, span)),
        )

    @cached_property
    def _test_file(self) -> Split | None:
        """Its tokens, cut into sequences from the start. Of a long one, evenly spread stretches."""
        if (corpus := self._test_corpus) is None:
            return None
        self._require(corpus, self._files[1][0])
        count = len(corpus.ids) // (span := self.seq_len + 1)
        wanted = self.test_characters or _TIMES_AS_MUCH_OF_A_TEST_FILE * self._test_size
        # Neighbouring sequences are often of one document, so a stretch is long.
        blocks = min(_TEST_BLOCKS, max(_FEWEST_BLOCKS, count // _SEQUENCES_PER_BLOCK))
        edges = span * (np.arange(blocks + 1) * count // blocks)
        per_block = math.ceil(wanted / corpus.characters * math.ceil(count / blocks))
        return self._held_out(corpus, *_sequences_in(edges, np.arange(blocks), span, per_block))

    def _require(self, corpus: Corpus, name: object) -> None:
        if len(corpus.ids) < (needed := _FEWEST_BLOCKS * (self.seq_len + 1)):
            raise MinrankError(
                f"{name} is too short: it has {len(corpus.ids):,} "
                f"{'bytes' if self._has_bytes else 'tokens'}, and seq_len={self.seq_len} needs "
                f"{needed:,}. Give more text, or lower seq_len."
            )

    def _held_out(self, corpus: Corpus, starts: _Places, groups: _Places) -> Split:
        if not len(starts):
            raise MinrankError(
                f"{self.path or self.corpus} is too short to hold out a sequence of "
                f"seq_len={self.seq_len}. Give more text, or lower seq_len."
            )
        places = starts[:, None] + np.arange(self.seq_len + 1)
        ids = torch.from_numpy(corpus.ids[places].astype(np.int32))
        split = {"x": ids[:, :-1], "y": ids[:, 1:], "group": torch.from_numpy(groups)}
        if ratio := 1.0 if self._has_bytes else corpus.tokens_per_byte(places[:, 1:]):
            split["tokens_per_byte"] = torch.full((len(ids),), ratio)
        return split

    @property
    def signature(self) -> Signature:
        _ = self.splits
        return Signature(
            seq_len=self.seq_len,
            input_size=self._corpus.vocab_size,
            output_size=self._corpus.vocab_size,
            inputs="tokens",
            outputs="labels",
            causal=True,
        )

    @property
    def criterion(self) -> Criterion:
        return Criterion(target=self.target_loss, tolerance=self.tolerance)

    @position_mean
    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        return cross_entropy(prediction.flatten(0, -2), batch["y"].flatten().long())

    @position_mean
    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        found = {"accuracy": (prediction.argmax(-1) == batch["y"]).float().mean().item()}
        if "tokens_per_byte" in batch:
            nats = self.loss(prediction, batch) * batch["tokens_per_byte"][0]
            found["bits_per_byte"] = nats.item() / math.log(2)
        return found | self._yardsticks

    @cached_property
    def _yardsticks(self) -> dict[str, float]:
        found = {"complexity": complexity(self.text)} if self.text else {}
        return found | {"frequency_loss": frequency_loss(self._corpus.ids[:START])}


_SAME_TEXT = "task.test_path holds the text that is trained on. Give another file, or remove it."


def _files_of(name: str) -> dict[Path, str | None]:
    """Return each file, with its part if the names tell of several."""
    path = Path(name).expanduser()
    with reading(path):
        files = text_shards_of(path)
    try:
        parts = shard_splits(path, files) if files else None
    except MinrankError:  # Among many texts, some happen to have such a word in their names.
        parts = None
    return dict(zip(files, parts, strict=True)) if parts else dict.fromkeys(files or [path])


def _named(files: list[Path]) -> str:
    if len(files) < 2:
        return "".join(file.name for file in files)
    return f"{counted(len(files), 'file')} ({files[0].name} to {files[-1].name})"


def _deal(
    count: int, seed: int, fractions: tuple[float | None, ...], most: tuple[int, ...]
) -> list[_Places]:
    """Set random blocks aside for the test set and then for validation. The test set comes last."""
    order, aside = np.random.default_rng(seed).permutation(count), []
    for fraction, limit in zip(fractions, most, strict=True):
        held = max(1, min(round(fraction * count), len(order) - 1, limit)) if fraction else 0
        aside.append(order[:held])
        order = order[held:]
    return [np.sort(blocks) for blocks in (order, *reversed(aside))]


def _sequences_in(
    edges: _Places, blocks: _Places, span: int, most: int | None = None
) -> tuple[_Places, _Places]:
    """Return the start and the block of each whole sequence, with at most so many in a block."""
    starts = [np.arange(edges[b], edges[b + 1] - span + 1, span)[:most] for b in blocks]
    return np.concatenate(starts), np.repeat(np.arange(len(blocks)), list(map(len, starts)))


@dataclass(frozen=True)
class _Stream:
    """Blocks of a corpus, one after another."""

    corpus: Corpus
    ends: _Places
    """Where each block ends in the stream."""
    skipped: _Places
    """The tokens that are left out before each."""

    @classmethod
    def of(cls, corpus: Corpus, edges: _Places, blocks: _Places) -> "_Stream":
        ends = np.diff(edges)[blocks].cumsum()
        return cls(corpus, ends, edges[blocks + 1] - ends)

    @property
    def size(self) -> int:
        return int(self.ends[-1]) if len(self.ends) else 0

    def read(self, places: _Places) -> Tensor:
        ids = self.corpus.ids[places + self.skipped[np.searchsorted(self.ends, places, "right")]]
        return torch.from_numpy(ids.astype(np.int32))

    def sequences(self, length: int) -> Split:
        # Sequences overlap in a short text, so that a token is not always met at the same position.
        stride = min(length, math.ceil(self.size / _ENOUGH_SEQUENCES))
        if self.size > _MOST_LOADED_TOKENS:
            shape = torch.Size([(self.size - length - 1) // stride + 1, length])
            x, y = (cast(Tensor, _Sequences(self, shape, stride, shift)) for shift in (0, 1))
            return {"x": x, "y": y}
        ids = self.read(np.arange(self.size)).unfold(0, length + 1, stride)
        return {"x": ids[:, :-1], "y": ids[:, 1:]}


@dataclass(frozen=True)
class _Sequences:
    """Stands in for a tensor too large to hold, as `LazyRows` does, but with no list of its rows."""

    stream: _Stream
    shape: torch.Size
    stride: int
    shift: int
    dtype = torch.int32

    @property
    def nbytes(self) -> int:
        """Those of a shuffled order of the rows."""
        return 8 * len(self)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Tensor | slice) -> Tensor:
        rows = index.numpy() if isinstance(index, Tensor) else np.arange(*index.indices(len(self)))
        return self.stream.read(self.stride * rows[:, None] + self.shift + np.arange(self.shape[1]))


def complexity(text: bytes) -> float:
    """Return the nats per byte that bzip2 needs for the text's first 400 kB."""
    sample = text[:START]
    return 8 * math.log(2) * len(bz2.compress(sample)) / len(sample)


def frequency_loss(ids: NDArray[Any]) -> float:
    """Return the loss of predicting each token from how common it is, with no context.

    >>> round(frequency_loss(np.array([7, 9, 7, 9])) / math.log(2), 6)
    1.0
    """
    counts = np.bincount(ids)
    frequencies = counts[counts > 0] / counts.sum()
    return float(-(frequencies * np.log(frequencies)).sum())
