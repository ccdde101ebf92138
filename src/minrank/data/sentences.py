"""Reads a table with a column of sentences, and turns them into tokens."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from minrank.data.arrays import NamedArrays, listed
from minrank.data.columns import (
    describe_gaps,
    missing_targets,
    require_room_to_read,
    set_members,
    split_suffixes,
    target_values,
    validation_source,
)
from minrank.data.files import TABLES, format_of
from minrank.data.layout import Dataset, Subset, Targets
from minrank.data.roles import (
    COUNTERS,
    USUAL_NAMES,
    Casting,
    ColumnKeys,
    command,
    describe_uses,
    matching,
    names_repeat,
    unclear,
)
from minrank.data.table import Column, FileTable, open_table
from minrank.data.tokenizer import Tokenizer
from minrank.errors import MinrankError, counted
from minrank.limits import available_memory, require_memory

_USUAL_NAMES = (r"texts?|sentences?", r"(\w+_)?text|review|content|body|comment|message|tweet|sms")
# A column with no such name holds sentences if its cells have this many letters on average.
_FEWEST_LETTERS = 12
# How pandas, R and spreadsheets write a missing label. Words such as "none" may be classes.
_NO_LABEL = ("NA", "N/A", "#N/A", "<NA>", "NaN", "nan", "NULL", "null")
_VOCABULARY, _LONGEST, _TEXTS_AT_ONCE = 16384, 128, 4096
_NEARLY_ALL, _NEVER_CUT = 0.99, 48
_FEW_CLASSES = 100


@dataclass(frozen=True, kw_only=True)
class Sentences:
    """Each array has an entry for each of the `texts`."""

    texts: list[str]
    """A missing one is empty."""
    targets: np.ndarray | None
    """Numbers or text, if the table has a target."""
    scored: np.ndarray
    """False where the target is missing."""
    suffixes: np.ndarray
    """The set that the table puts it in: "" for training or none, "_val" or "_test"."""
    groups: np.ndarray | None
    notes: list[str]
    """Sentences for the user on which columns were used."""
    validation_source: str


def read_sentences(
    path: Path, keys: ColumnKeys | None = None, encoding: str | None = None
) -> Sentences:
    """Read a table or its shards, with or without labels."""
    keys = keys or ColumnKeys()
    if (kind := format_of(path)) not in TABLES:
        raise MinrankError(f"{path} holds arrays. Give a table with a column of sentences.")
    with open_table(path, kind, encoding) as table:
        casting = Casting(table, keys)
        return _read(casting, _text_column(casting), "auto")


def has_sentences(table: FileTable, keys: ColumnKeys) -> bool:
    """Lists, and rows that share a sequence, keep the meaning that they have without a text column."""
    if keys.text_column:
        return True
    casting = Casting(table, keys)
    found = _text_candidates(casting)
    columns = casting.given.get("input_columns", casting.free)
    if not found or keys.sequence_column or any(column.depth for column in columns):
        return False
    # A column named sentence may hold copies of texts, or name the sequence of other inputs.
    no_inputs = "|".join([*USUAL_NAMES["target_columns"], *USUAL_NAMES["split_column"], COUNTERS])
    is_alone = len([column for column in casting.free if not matching([column], no_inputs)]) == 1
    others = [column for column in casting.free if not (is_alone and column in found)]
    return not names_repeat(table, others)


def _text_candidates(casting: Casting) -> list[Column]:
    table = casting.table
    columns = casting.given.get("input_columns", casting.free)
    words = [c for c in columns if not c.depth and table.numeric_fraction(c) <= 0.5]
    return matching(words, *_USUAL_NAMES) or [c for c in words if _is_prose(table.first_texts(c))]


def _is_prose(texts: list[str]) -> bool:
    """Names and dates have few letters, few different values, or no spaces in a script that has them."""
    text, count = "".join(texts), max(len(texts), 1)
    letters = sum(map(str.isalpha, text)) + sum(ord(letter) > 0x2E80 for letter in text)
    has_words = text.count(" ") >= 2 * count or not text.isascii()
    varies = 10 * len(set(texts)) > count
    return letters >= max(_FEWEST_LETTERS * count, len(text) / 2) and has_words and varies


def _text_column(casting: Casting) -> Column:
    found = casting.given.get("text_column") or _text_candidates(casting)
    if len(found) != 1:
        raise unclear(casting.table, "text_column", found)
    if found[0].depth:
        raise MinrankError(
            f"Column {found[0].name} of {casting.table.path} holds lists, and no sentences. "
            "Name it in task.input_columns, and remove task.text_column."
        )
    return casting.take(found)[0]


def _read(casting: Casting, text: Column, kind: Targets) -> Sentences:
    table, columns = casting.table, casting.role("target_columns")
    split = next(iter(casting.role("split_column")), None)
    group = next(iter(casting.given.get("group_column", [])), None)
    if text in columns:
        raise MinrankError(
            f"Column {text.name} of {table.path} is both the text and a target. "
            "Change task.target_columns."
        )
    uses: dict[str, Sequence[Column | None]] = {
        "sentences": [text],
        "targets": columns,
        "the split": [split],
        "groups": [group],
    }
    notes, suffixes = table.notes + describe_uses(table, uses), split_suffixes(table, split)
    targets, scored = None, np.zeros(len(suffixes), bool)
    if columns:
        targets = target_values(table, columns, kind)
        scored = ~missing_targets(targets)
        if targets.dtype.kind != "U":
            table.check_decimal_marks(columns)
            # Hugging Face gives a test set whose labels are secret the label -1.
            if targets.ndim == 1 and np.array_equal(targets == -1, suffixes == "_test"):
                scored &= targets != -1
        elif kind != "labels":
            scored &= ~np.isin(targets, _NO_LABEL)
    return Sentences(
        texts=list(map(plain_text, table.strings(text))),
        targets=targets,
        scored=scored,
        suffixes=suffixes,
        groups=np.unique(table.texts(group), return_inverse=True)[1] if group else None,
        notes=notes,
        validation_source=validation_source(table, split, suffixes),
    )


def plain_text(text: str) -> str:
    """Undo what saving changes: the form of accents, line breaks and spaces.

    >>> plain_text(" a  fine\\r\\nfilm ")
    'a fine film'
    """
    return " ".join(unicodedata.normalize("NFC", text).split())


def sentence_arrays(
    table: FileTable, keys: ColumnKeys, targets: Targets
) -> tuple[NamedArrays, list[str]]:
    """Return arrays in which X numbers the distinct texts, and those texts.

    They are split in that form, since a vocabulary must come from the training set alone.
    """
    reading_bytes, casting = require_room_to_read(table), Casting(table, keys)
    text = _text_column(casting)
    if others := [c.name for c in casting.given.get("input_columns", []) if c != text]:
        raise MinrankError(
            f"The input is the sentence in column {text.name}, and cannot also be "
            f"{listed(others)}. Remove task.input_columns."
        )
    read = _read(casting, text, targets)
    if read.targets is None:
        raise _no_label(casting)
    numbers: dict[str, int] = {}
    x = np.array([numbers.setdefault(own, len(numbers)) for own in read.texts])[:, None]
    named = {"X": x, "Y": read.targets, "groups": read.groups}
    arrays = {
        name + suffix: values[members]
        for suffix, members in set_members(table, read.suffixes, read.scored).items()
        for name, values in named.items()
        if values is not None
    }
    notes = [
        *read.notes,
        *describe_gaps(x == numbers.get("", -1), "text", "read as one unknown token"),
        *describe_gaps(~read.scored, "target", "not scored"),
    ]
    source = read.validation_source if "X_val" in arrays else ""
    return NamedArrays(arrays, notes, True, {}, reading_bytes, [], source), list(numbers)


def _no_label(casting: Casting) -> MinrankError:
    table = casting.table
    others = [column for column in casting.free if not matching([column], COUNTERS)]
    if not others:
        return MinrankError(
            f"{table.path} has sentences, and no label. Add a column named label, and run "
            f"`{command(table)}`. To predict the text itself: "
            f"`{command(table, 'model=lm', task='text')}`"
        )
    likely = min(others, key=lambda c: not 1 < table.count_distinct(c) <= _FEW_CLASSES)
    return MinrankError(
        f"{table.path} has sentences, and no column named label. Its others are "
        f"{listed([column.name for column in others])}. Did you mean: "
        f"`{command(table, f'task.target_columns={likely.name}')}`"
    )


def token_ids(tokenizer: Tokenizer, texts: Sequence[str], most: int) -> np.ndarray:
    """Return the first `most` ids of each text, padded with -1. An empty text gets a new id."""
    what = f"{len(texts):,} sentences of seq_len={most} tokens"
    require_memory(16 * len(texts) * most, available_memory(), what, "Lower seq_len.")
    ids = np.full((len(texts), most), -1, np.int32)
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        for row, own in enumerate(tokenizer.encode(texts[start : start + _TEXTS_AT_ONCE]), start):
            ids[row, : min(len(own), most) or 1] = own[:most] or tokenizer.size
    return ids


def _usual_length(lengths: np.ndarray) -> int:
    """Every text is padded to this, so a few long ones would set the cost of all."""
    nearly_all = np.quantile(lengths, _NEARLY_ALL, method="higher")
    return int(max(nearly_all, min(lengths.max(), _NEVER_CUT)))


def tokenised(
    data: Dataset,
    texts: list[str],
    train: Subset,
    *,
    name: str,
    vocab_size: int | None,
    seq_len: int | None,
) -> Dataset:
    """Replace the texts' numbers by their tokens. Only `train` shapes the vocabulary and the length."""
    numbers = train.x[train.rows, 0]
    own = (texts[number] for number in numbers)
    tokenizer = Tokenizer.of(name, own, vocab_size or _VOCABULARY, prefix_space=True)
    ids = token_ids(tokenizer, texts, (seq_len or _LONGEST) + 1)
    length = seq_len or min(_usual_length((ids >= 0).sum(1)[numbers]), _LONGEST)
    ids = ids[:, : length + 1]
    parts, cut = [], 0
    for part in data.parts:
        x = ids[part.x[:, 0]]
        cut += int((x[part.rows, length] >= 0).sum())
        parts.append(replace(part, x=x[:, :length], hiding=(x[:, :length] >= 0,)))
    tokens = np.flatnonzero(np.bincount(ids[:, :length][ids[:, :length] >= 0]))
    source = "a bpe that was trained on the training set" if name == "bpe" else Path(name).name
    note = (
        f"The tokens are those of {source}. {counted(cut, 'text')} "
        f"{'is' if cut == 1 else 'are'} longer than seq_len={length}, and cut there."
    )
    return replace(
        data,
        signature=replace(data.signature, seq_len=length, input_size=len(tokens), padded=True),
        parts=parts,
        tokens=torch.from_numpy(tokens).long(),
        tokenizer=tokenizer,
        notes=[note, *data.notes],
        revisions=[] if name in ("bpe", "bytes") else [f"tokenizer_{tokenizer.digest}"],
    )
