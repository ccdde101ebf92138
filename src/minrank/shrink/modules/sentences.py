"""A transformers text model and a table of sentences, as a module and its loaders."""

from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from minrank.data.arrays import SUFFIXES, listed
from minrank.data.loaders import PARTS
from minrank.data.roles import ColumnKeys
from minrank.data.sentences import Sentences, read_sentences
from minrank.errors import MinrankError, counted
from minrank.signature import IGNORED

_BATCH, _LONGEST = 16, 512


def read_table(path: Path, keys: ColumnKeys, encoding: str | None) -> Sentences:
    try:
        return read_sentences(path, keys, encoding)
    except MinrankError as error:
        # The reader names the keys as a task has them.
        raise MinrankError(str(error).replace("task.path", "data").replace("task.", "")) from error


def sentence_loaders(
    table: Sentences, model: Any, tokenizer: Any, context: int | None, needs_labels: bool
) -> tuple[dict[str, DataLoader[Any]], list[str]]:
    """Return the table's parts, and notes on how it was read."""
    name, config = type(model).__name__, model.config
    is_decoding = config.is_encoder_decoder and not name.endswith(
        ("Classification", "EncoderModel")
    )
    if model.main_input_name != "input_ids" or is_decoding:
        raise MinrankError(
            f"A {name} does not take sentences alone. In Python, give it or its encoder to "
            "minrank.shrink_model, with data=your_loader."
        )
    longest = min(
        tokenizer.model_max_length, getattr(config, "max_position_embeddings", 0) or 10**6
    )
    if context and context > longest:
        raise MinrankError(
            f"context={context} is more than the model's {longest} positions. Lower it."
        )
    context = context or min(longest, _LONGEST)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
    labels, notes = _labels(table, model, needs_labels)

    def collate(rows: Sequence[int]) -> dict[str, Tensor]:
        texts = [table.texts[row] for row in rows]
        batch = tokenizer(
            texts, padding=True, truncation=True, max_length=context, return_tensors="pt"
        )
        own = {key: batch[key] for key in batch if key in takes or key == "input_ids"}
        return own if labels is None else own | {"labels": labels[list(rows)]}

    takes = signature(model.forward).parameters
    lengths = np.fromiter(map(len, table.texts), int, len(table.texts))
    is_judged = (lengths > 0) & (table.scored if labels is not None else True)
    loaders: dict[str, DataLoader[Any]] = {}
    used = 0
    for part, suffix in zip(PARTS, SUFFIXES, strict=True):
        rows = np.flatnonzero(
            (table.suffixes == suffix) & (lengths > 0 if part == "train" else is_judged)
        )
        # Sentences of like length share a batch, which so has little padding.
        ordered: Any = _Rows(rows[np.argsort(lengths[rows], kind="stable")])
        used += len(rows)
        if len(rows):
            loaders[part] = DataLoader(ordered, _BATCH, collate_fn=collate)
    if left_out := len(lengths) - used:
        notes.append(f"Left out, for lack of a text or a label: {counted(left_out, 'row')}.")
    if not loaders:
        raise MinrankError("The table has no sentences. Check text_column.")
    if "train" not in loaders:
        first = next(iter(loaders))
        loaders = {"train": loaders.pop(first), **loaders}
        notes.append(f"No rows are marked for training, so those for {first} are fitted on.")
    if len(tokenizer(table.texts[int(lengths.argmax())])["input_ids"]) > context:
        notes.append(f"Texts of more than context={context} tokens are read only so far.")
    return loaders, [*table.notes, *notes]


class _Rows(Dataset[int]):
    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> int:
        return int(self.rows[index])


def _labels(table: Sentences, model: Any, are_needed: bool) -> tuple[Tensor | None, list[str]]:
    """Number the labels as the model's head does. Without labels that fit it, say so."""
    if table.targets is None or not table.scored.any():
        return None, []
    config, targets, scored = model.config, table.targets, table.scored
    why = f"a {type(model).__name__} predicts none for a sentence"
    if type(model).__name__.endswith("ForSequenceClassification"):
        if (
            config.num_labels == 1
            and targets.ndim == 1
            and targets.dtype.kind != "U"
            and scored.all()
        ):
            return torch.from_numpy(targets).float(), []
        names = {str(name).casefold(): int(number) for number, name in config.id2label.items()}
        names = {f"{number}": number for number in names.values()} | names
        spelled = [str(own).removesuffix(".0").strip().casefold() for own in targets.tolist()]
        unknown = sorted(
            {own for own, counts in zip(spelled, scored, strict=True) if counts} - set(names)
        )
        if not unknown:
            return torch.tensor([names.get(own, IGNORED) for own in spelled]).where(
                torch.from_numpy(scored), IGNORED
            ), []
        why = f"the model's classes are {listed(list(config.id2label.values()))}, and none is {unknown[0]}"
        if are_needed:
            raise MinrankError(
                f"The table's labels cannot be scored: {why}. Write them as those names or their "
                "numbers, or remove the column to measure how far the output moves."
            )
    return None, [f"The table's labels are not used: {why}."]
