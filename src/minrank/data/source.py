"""Reads a user's file as what it holds: whole sequences, sentences, or series to forecast."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from minrank.data.arrays import NAMES, NamedArrays, read_arrays
from minrank.data.columns import table_arrays
from minrank.data.files import TABLES, format_of, reading
from minrank.data.forecast import Forecast
from minrank.data.layout import Dataset, MaskMeaning, Subset, Targets, interpret
from minrank.data.roles import ColumnKeys, Unclear
from minrank.data.sentences import has_sentences, sentence_arrays, tokenised
from minrank.data.series import read_series, refuse_long_series
from minrank.data.table import FileTable, open_table
from minrank.errors import MinrankError, UnreadLength

# The validation set is measured at every evaluation, so it stops growing when it has passed both.
_ENOUGH_SEQUENCES, _ENOUGH_NUMBERS = 1000, 2**23
_ENOUGH_SENTENCES = 10_000


@dataclass(frozen=True, kw_only=True)
class Source:
    """A file, and the keys of `FileTask` that say how to read it."""

    path: Path
    encoding: str | None
    columns: ColumnKeys
    targets: Targets
    per_sequence: bool | None
    mask: MaskMeaning
    next_token: bool
    held_out: float
    seed: int
    tokenizer: str | None
    vocab_size: int | None
    seq_len: int | None
    horizon: int | None
    max_gap: float | None

    def read(self, validation: float) -> Dataset:
        """That fraction of the training data is kept from a vocabulary, and from a forecast's units."""
        with reading(self.path):
            forecast = self.forecast
            return forecast.dataset(validation) if forecast else self._sequences(validation)

    def train_and_validation(self, data: Dataset, fraction: float) -> tuple[Subset, Subset]:
        """Sentences divide alike before and after they are tokenised."""
        train, *others = self.forecast.parts(fraction) if self.forecast else data.parts
        if len(others) == 2:
            return train, others[0]
        most = max(_ENOUGH_SEQUENCES, _ENOUGH_NUMBERS // train.row_numbers)
        return train.divide(
            fraction, self.seed, _ENOUGH_SENTENCES if data.signature.sentences else most
        )

    @cached_property
    def forecast(self) -> Forecast | None:
        if self.horizon is None:
            return None
        self._refuse_unread("a forecast")
        if (kind := format_of(self.path)) not in TABLES:
            raise MinrankError(
                f"task.horizon is for tables, and {self.path} holds arrays. Remove it, or save the "
                "series as a CSV with a row for each time."
            )
        with open_table(self.path, kind, self.encoding) as table:
            series = read_series(table, self.columns, self.max_gap)
        return Forecast.of(self.path, series, self.seq_len, self.horizon, self.held_out)

    def _sequences(self, validation: float) -> Dataset:
        contents, texts = self._read_file()
        data = interpret(
            self.path,
            contents,
            targets=self.targets,
            per_sequence=self.per_sequence,
            mask=self.mask,
            next_token=self.next_token,
            held_out=self.held_out,
            seed=self.seed,
        )
        if not texts:
            return data
        data = replace(data, signature=replace(data.signature, sentences=True))
        return tokenised(
            data,
            texts,
            self.train_and_validation(data, validation)[0],
            name=self.tokenizer or "bpe",
            vocab_size=self.vocab_size,
            seq_len=self.seq_len,
        )

    def _refuse_unread(self, kind: str) -> None:
        """Refuse a key that only other kinds of data read."""
        keys = self.columns
        by_readers: dict[tuple[str, ...], dict[str, Any]] = {
            ("sentences",): {
                "task.text_column": keys.text_column,
                "task.tokenizer": self.tokenizer,
                "task.vocab_size": self.vocab_size,
            },
            ("a forecast",): {"task.max_gap": self.max_gap},
            ("sentences", "a forecast"): {"seq_len": self.seq_len},
            ("whole sequences",): {
                "task.next_token": self.next_token,
                "task.per_sequence": self.per_sequence is False,
                "task.mask": self.mask != "auto",
                "task.inputs": keys.inputs,
            },
            ("whole sequences", "a forecast"): {
                "task.sequence_column": keys.sequence_column,
                "task.position_column": keys.position_column,
            },
            ("whole sequences", "sentences"): {
                "task.group_column": keys.group_column,
                "task.targets": self.targets == "labels",
                "task.seed": self.seed,
            },
        }
        for readers, given in by_readers.items():
            for key in (key for key, value in given.items() if value and kind not in readers):
                raise (UnreadLength if key == "seq_len" else MinrankError)(
                    f"{key} is not read by task=file for {kind}, which is how {self.path} is read. "
                    f"It is for {' or '.join(readers)}. Remove it."
                )

    def _read_table(self, table: FileTable) -> tuple[NamedArrays, list[str]]:
        keys = self.columns
        if has_sentences(table, keys):
            self._refuse_unread("sentences")
            return sentence_arrays(table, keys, self.targets)
        try:
            arrays = table_arrays(
                table,
                keys,
                targets=self.targets,
                per_sequence=self.per_sequence,
                next_token=self.next_token,
            )
        except Unclear:
            refuse_long_series(table, keys)
            raise
        self._refuse_unread("whole sequences")
        return arrays, []

    def _read_file(self) -> tuple[NamedArrays, list[str]]:
        """Return the arrays and, for sentences, the texts that X numbers."""
        kind = format_of(self.path)
        if kind in TABLES:
            with open_table(self.path, kind, self.encoding) as table:
                return self._read_table(table)
        self._refuse_unread("whole sequences")
        for key, value in (vars(self.columns) | {"encoding": self.encoding}).items():
            if value is not None:
                raise MinrankError(
                    f"task.{key} is for tables, and {self.path} holds arrays. Remove it"
                    + (", and save an array named groups." if key == "group_column" else ".")
                )
        return read_arrays(self.path, ["X"] if self.next_token else ["X", "Y"], NAMES), []
