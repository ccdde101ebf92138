"""Turns a text into windows of tokens on disk, and splits them into training, validation and test."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from minrank.data.textfile import TextFile
from minrank.errors import MinrankError, counted
from minrank.pretrained.model import LoadedModel

IGNORED = -100
MASKED_FRACTION = 0.15
BATCH_TOKENS = 512
TRAIN, VALIDATION, TEST = "fit", "choose", "test"
"""The three sets, by the names that they are stored under."""

_DEAL = (TRAIN, VALIDATION, TRAIN, TEST)
# Generous: tokenizers average 3 to 5.
_CHARACTERS_PER_TOKEN = 32
_MOST_UNKNOWN = 0.05
# Fewer tokens recur by chance.
_SHORTEST_REPEAT = 64


class TextTooShort(MinrankError):
    pass


@dataclass(frozen=True)
class TokenBatch:
    inputs: Int[Tensor, "b n"]
    labels: Int[Tensor, "b n"]
    """As transformers takes them: not shifted, and IGNORED where nothing is scored."""


class Repeats:
    """Tells a window that holds half of an earlier one, as a copy does at any offset."""

    def __init__(self, length: int) -> None:
        self.size = max(length // 2, min(length, _SHORTEST_REPEAT))
        self.halves: set[int] = set()

    def add(self, window: np.ndarray) -> None:
        self.halves |= {
            hash(half.tobytes()) for half in (window[: self.size], window[-self.size :])
        }

    def __contains__(self, window: np.ndarray) -> bool:
        runs = np.lib.stride_tricks.sliding_window_view(window, self.size)
        return any(hash(run.tobytes()) in self.halves for run in runs)


class TextWindows:
    """Only the windows of one batch are ever in memory. `store` is an empty scratch file."""

    def __init__(
        self,
        text: TextFile,
        loaded: LoadedModel,
        tokenizer: Any,
        store: IO[bytes],
        *,
        context: int,
        tokens: int | None,
        seed: int,
    ) -> None:
        self.text, self.loaded, self.tokenizer, self.store = text, loaded, tokenizer, store
        self.context, self.seed = context, seed
        self.before, self.after = _special_tokens(tokenizer, loaded.family.causal)
        self.body = context - len(self.before) - len(self.after)
        self.notes: list[str] = []
        if not loaded.family.causal and tokenizer.mask_token_id is None:
            raise MinrankError(
                f"The tokenizer of {loaded.name} has no mask token, so there is no masked-token "
                "loss. Save the model with its own tokenizer."
            )
        wanted = tokens and max(tokens // context, len(_DEAL))
        stride = text.characters // (_CHARACTERS_PER_TOKEN * wanted * context) if wanted else 1
        stored, seen = self._tokenize(max(stride, 1))
        if stored < len(_DEAL) and stride > 1:
            stored, seen = self._tokenize(1)
        if stored < len(_DEAL):
            raise TextTooShort(
                f"{text.path} is too short: it has {seen:,} tokens without repeats, and "
                f"context={context} needs {len(_DEAL) * self.body:,} for separate training, "
                "validation and test sets. Give more text, or lower context."
            )
        count = min(stored, wanted or stored)
        self.stored = stored
        self.whole = stride <= 1 and count == stored
        spread = np.arange(count) * stored // count + seed % (stored // count)
        dealt = np.array([_DEAL.index(split) for split in _DEAL])[(np.arange(count) + seed) % 4]
        self.rows = {split: spread[dealt == _DEAL.index(split)].tolist() for split in _DEAL}

    @property
    def sinks(self) -> tuple[int, ...]:
        """The first token, and an encoder's closing separator."""
        return (0, -1) if self.after else (0,)

    def batches(self, split: str) -> Iterator[TokenBatch]:
        rows, size = self.rows[split], max(1, BATCH_TOKENS // self.context)
        for start in range(0, len(rows), size):
            yield self.batch(rows[start : start + size])

    def batch(self, rows: Sequence[int]) -> TokenBatch:
        ids = torch.tensor([[*self.before, *self._read(row).tolist(), *self.after] for row in rows])
        labels = ids.clone()
        if not self.loaded.family.causal:
            masked = torch.zeros_like(ids, dtype=torch.bool)
            for own, row in zip(masked, rows, strict=True):
                order = np.random.default_rng([self.seed, row]).permutation(self.body)
                own[len(self.before) + order[: max(1, round(MASKED_FRACTION * self.body))]] = True
            ids[masked], labels[~masked] = self.tokenizer.mask_token_id, IGNORED
        return TokenBatch(ids.to(self.loaded.model.device), labels.to(self.loaded.model.device))

    def digest(self) -> str:
        digest = hashlib.sha256(repr((self.before, self.after, self.rows)).encode())
        for rows in self.rows.values():
            for row in rows:
                digest.update(self._read(row).tobytes())
        return digest.hexdigest()

    def _read(self, row: int) -> np.ndarray:
        self.store.seek(4 * self.body * row)
        return np.frombuffer(self.store.read(4 * self.body), np.int32)

    def _tokenize(self, stride: int) -> tuple[int, int]:
        """Store the windows of one piece in every `stride`. Return their count, and the tokens'."""
        self.store.seek(0)
        vocabulary = self.loaded.model.get_input_embeddings().num_embeddings
        stored = seen = unknown = repeats = 0
        earlier = Repeats(self.body)
        ids: list[int] = []
        for index, piece in enumerate(self.text.pieces(_CHARACTERS_PER_TOKEN * self.context)):
            if index % stride:
                ids = []
                continue
            new = self.tokenizer(piece, add_special_tokens=False)["input_ids"]
            if max(new, default=0) >= vocabulary:
                raise MinrankError(
                    f"The tokenizer of {self.loaded.name} gives token {max(new)}, and the model "
                    f"knows {vocabulary}. Save the model with its own tokenizer."
                )
            seen, unknown = seen + len(new), unknown + new.count(self.tokenizer.unk_token_id)
            ids += new
            whole = len(ids) // self.body * self.body
            for window in np.array(ids[:whole], np.int32).reshape(-1, self.body):
                # A repeat would be in both training and test, or count twice in a limit.
                if window in earlier:
                    repeats += 1
                else:
                    stored += 1
                    earlier.add(window)
                    self.store.write(window.tobytes())
            ids = ids[whole:]
        self.notes.clear()
        if repeats:
            self.notes.append(f"Left out as repeats: {counted(repeats, 'window')}.")
        if unknown > _MOST_UNKNOWN * seen:
            self.notes.append(f"The tokenizer does not know {unknown / seen:.0%} of the tokens.")
        return stored, seen - repeats * self.body


def _special_tokens(tokenizer: Any, causal: bool) -> tuple[list[int], list[int]]:
    """Return what the tokenizer puts around a text. A causal model's window has no end."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, special = probe["input_ids"], probe["special_tokens_mask"]
    if all(special):
        return ids[:1], [] if causal else ids[1:]
    start, end = special.index(0), len(ids) - special[::-1].index(0)
    return ids[:start], [] if causal else ids[end:]
