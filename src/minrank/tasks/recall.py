"""Recall from the context: of a key's value, or of scattered tokens in their order.

`Recall` and `SelectiveCopy` follow Poli et al., "Mechanistic Design and Scaling of Hybrid
Architectures", and `Mqar` follows Arora et al., "Zoology" (2023).
"""

from copy import deepcopy
from typing import Any, Literal

import numpy as np

from minrank.errors import MinrankError
from minrank.limits import Count, Proportion
from minrank.signature import IGNORED
from minrank.tasks.generated import GeneratedTask, Ids

_NOISE, _NOISE_TOKENS = 0.2, 16
_LONGEST_RUN = 3
_UNUSED = -1
_POWER_LAW = 0.01
_SHUFFLED_AT_ONCE = 2**20
BLANK, MARKER = 0, 1


class Recall(GeneratedTask):
    """Keys and values alternate. When a key comes again, give the value that it had.

    `1 6 3 4 1 6 3` has the label 6 at the second 1 and 4 at the second 3. Keys come from the lower
    half of the vocabulary, with replacement, and values from the upper. With noise, `1 6 9 8 1` has
    the label 6 at its end. In the fuzzy kind, `1 2 6 5 2 7 1 2 6` ends in the labels 6 and 5, since
    the key `1 2` has the value `6 5`.

    >>> Recall(seq_len=7).splits[0]["x"].shape
    torch.Size([8000, 7])

    Args:
        kind: `noisy` replaces some pairs by tokens from another vocabulary. In `fuzzy`, keys and
            values are runs of one to three tokens, and a sequence draws on vocab_size / 2 keys.
        vocab_size: the tokens of keys and values together.
        noise: the fraction of the pairs that `noisy` replaces. None is 0.2.
        noise_vocab_size: the further tokens that it uses. None is 16.

    `GeneratedTask` explains the other arguments.
    """

    batch_size = 64
    neighbours_belong_together = True

    def __init__(
        self,
        *,
        kind: Literal["plain", "noisy", "fuzzy"] = "plain",
        seq_len: Count = 32,
        vocab_size: Count = 16,
        noise: Proportion | None = None,
        noise_vocab_size: Count | None = None,
        **options: Any,
    ) -> None:
        super().__init__(seq_len=seq_len, **options)
        for key, value in (("noise", noise), ("noise_vocab_size", noise_vocab_size)):
            if value is not None and kind != "noisy":
                raise MinrankError(
                    f"task.{key} is not read by task.kind={kind}. Remove it, or set task.kind=noisy."
                )
        if vocab_size < 4:
            raise MinrankError(
                f"task.vocab_size={vocab_size} leaves no choice of keys and values. Use 4 or more."
            )
        for key, length in self.lengths.items():
            if length < 3:
                raise MinrankError(f"{key}={length} has no room to repeat a key. Use 3 or more.")
        self.kind, self.vocab_size = kind, vocab_size
        self.noise = noise or _NOISE
        self.noise_tokens = (noise_vocab_size or _NOISE_TOKENS) if kind == "noisy" else 0
        self.token_count = vocab_size + self.noise_tokens

    def drawing_bytes(self, length: int) -> int:
        return 200 * length + 32 * self.vocab_size if self.kind == "fuzzy" else 100 * length

    def draw_sequences(self, rng: np.random.Generator, size: int, length: int) -> tuple[Ids, Ids]:
        half, pairs, rows = self.vocab_size // 2, length // 2 + 1, np.arange(size)[:, None]
        keys = rng.integers(half, size=(size, pairs, 1))
        if self.kind == "fuzzy":
            keys = _runs(rng, 0, half, (size, half))[rows, keys[..., 0]]
            values = _runs(rng, half, self.vocab_size, (size, pairs))
        else:
            values = rng.integers(half, self.vocab_size, size=(size, pairs, 1))
        noisy = np.zeros((size, pairs), dtype=bool)
        if self.kind == "noisy":
            noisy = rng.random((size, pairs)) < self.noise
            keys[noisy] = self.vocab_size + rng.integers(self.noise_tokens, size=(noisy.sum(), 1))

        first = _first_with_key(keys)
        values, repeated = values[rows, first], (first < np.arange(pairs)) & ~noisy
        if self.kind == "noisy":
            values[noisy] = self.vocab_size + rng.integers(self.noise_tokens, size=(noisy.sum(), 1))
        scored = np.where(repeated[..., None], values, IGNORED)
        tokens = np.concatenate([keys, values], -1).reshape(size, -1)
        labels = np.concatenate([np.full_like(keys, IGNORED), scored], -1).reshape(size, -1)
        # Close the gaps that short runs leave. A position's label is the token that comes next.
        places = (tokens == _UNUSED).argsort(1, kind="stable")[:, : length + 1]
        return tokens[rows, places[:, :-1]], labels[rows, places[:, 1:]]


def _runs(rng: np.random.Generator, low: int, high: int, shape: tuple[int, int]) -> Ids:
    """Draw runs of one to three tokens, filled up to three."""
    tokens = rng.integers(low, high, size=(*shape, _LONGEST_RUN))
    sizes = rng.integers(1, _LONGEST_RUN + 1, size=(*shape, 1))
    return np.where(np.arange(_LONGEST_RUN) < sizes, tokens, _UNUSED)


def _first_with_key(keys: Ids) -> Ids:
    """Return, for each pair, the place of the first pair in its sequence that has the same key.

    >>> _first_with_key(np.array([[[5], [2], [5], [2], [7]]])).tolist()
    [[0, 1, 0, 1, 4]]
    """
    size, pairs, _ = keys.shape
    # Number the distinct (sequence, key) a token at a time, so that no number overflows.
    numbers = np.arange(size).repeat(pairs)
    for token in keys.reshape(size * pairs, -1).T - _UNUSED:
        _, first, numbers = np.unique(
            numbers * (token.max() + 1) + token, return_index=True, return_inverse=True
        )
    return first[numbers].reshape(size, pairs) % pairs


class Mqar(GeneratedTask):
    """A sequence opens with key-value pairs. When a key comes again, give its value.

    With two pairs, `3 9 1 6 | 1 7 3 2` has the label 6 at the second 1 and 9 at the second 3. Keys
    come from the lower half of the vocabulary and values from the upper. Filler repeats no key.

    >>> (Mqar().splits[0]["y"] != IGNORED).sum(1).unique().tolist()
    [4]

    Args:
        vocab_size: the tokens of keys and values together.
        pairs: the key-value pairs in a sequence. A longer one has more filler.

    `GeneratedTask` explains the other arguments.
    """

    batch_size = 64
    neighbours_belong_together = True

    def __init__(self, *, vocab_size: Count = 32, pairs: Count = 4, **options: Any) -> None:
        super().__init__(**options)
        if self.seq_len % 2 or not 4 * pairs <= self.seq_len < vocab_size:
            raise MinrankError(
                f"task=mqar needs an even seq_len from 4 x task.pairs ({4 * pairs}) to under "
                f"task.vocab_size ({vocab_size}), not {self.seq_len}."
            )
        if self.test_seq_len < 4 * pairs:
            raise MinrankError(
                f"task.test_seq_len={self.test_seq_len} is too short for task.pairs={pairs} and "
                f"their queries. Raise it to {4 * pairs} or more."
            )
        self.vocab_size = self.token_count = vocab_size
        self.pairs = pairs

    def memory(self) -> int:
        """The sequences, and the shuffles of the vocabulary that are held at once."""
        return super().memory() + 32 * max(_SHUFFLED_AT_ONCE, self.vocab_size)

    def draw_sequences(self, rng: np.random.Generator, size: int, length: int) -> tuple[Ids, Ids]:
        pairs, rows = self.pairs, np.arange(size)[:, None]
        keys, values, x = self._keys_values_and_filler(rng, size, length)
        x[:, : 2 * pairs : 2], x[:, 1 : 2 * pairs : 2] = keys, values
        # The largest of log weight plus Gumbel noise are a weighted draw without replacement.
        slots = length // 2 - pairs
        drawn = (_POWER_LAW - 1) * np.log(np.arange(1, slots + 1)) + rng.gumbel(size=(size, slots))
        places = 2 * pairs + 2 * (-drawn).argsort(1)[:, :pairs]
        y = np.full_like(x, IGNORED)
        x[rows, places], y[rows, places] = keys, values
        return x, y

    def _keys_values_and_filler(
        self, rng: np.random.Generator, size: int, length: int
    ) -> tuple[Ids, Ids, Ids]:
        """Each sequence shuffles both halves of the vocabulary, so few are drawn at once."""
        half, pairs = self.vocab_size // 2, self.pairs
        lower_rng = _set_aside(rng, size * (half - 1))
        upper_rng = _set_aside(rng, size * (self.vocab_size - half))
        filler = rng.integers(self.vocab_size - 1 - pairs, size=(size, length))
        keys, values = np.empty((2, size, pairs), dtype=np.int64)
        step = max(1, _SHUFFLED_AT_ONCE // self.vocab_size)
        for start in range(0, size, step):
            rows, count = slice(start, start + step), min(step, size - start)
            lower = 1 + lower_rng.random((count, half - 1)).argsort(1)
            upper = half + upper_rng.random((count, self.vocab_size - half)).argsort(1)
            keys[rows], values[rows] = lower[:, :pairs], upper[:, :pairs]
            others = np.concatenate([lower[:, pairs:], upper], axis=1)
            filler[rows] = np.take_along_axis(others, filler[rows], axis=1)
        return keys, values, filler


def _set_aside(rng: np.random.Generator, count: int) -> np.random.Generator:
    """Return a generator of the next `count` floats, and move `rng` past them."""
    own = deepcopy(rng)
    rng.bit_generator.advance(count)  # type: ignore[attr-defined]
    return own


class SelectiveCopy(GeneratedTask):
    """Tokens lie scattered among blanks. After a marker, give them in order, one at each blank.

    With 0 for the blank and 1 for the marker, `0 7 0 0 4 1 0 0` ends in the labels 7 and 4.

    >>> SelectiveCopy(seq_len=8, copies=2).splits[0]["x"][0, -3:].tolist()
    [1, 0, 0]

    Args:
        copies: how many tokens there are to copy. A longer sequence has more blanks.
        vocab_size: the different tokens, with the blank and the marker.

    `GeneratedTask` explains the other arguments.
    """

    batch_size = 64

    def __init__(self, *, copies: Count = 3, vocab_size: Count = 8, **options: Any) -> None:
        super().__init__(**options)
        if vocab_size < 4:
            raise MinrankError(
                f"task.vocab_size={vocab_size} must hold a blank, a marker and two tokens to copy. "
                "Use 4 or more."
            )
        for key, length in self.lengths.items():
            if length <= 2 * copies:
                raise MinrankError(
                    f"{key}={length} is too short for task.copies={copies}, a marker and the "
                    f"answers. Raise it to {2 * copies + 1} or more, or lower task.copies."
                )
        self.vocab_size = self.token_count = vocab_size
        self.copies = copies

    def draw_sequences(self, rng: np.random.Generator, size: int, length: int) -> tuple[Ids, Ids]:
        marker = length - self.copies - 1
        tokens = rng.integers(MARKER + 1, self.vocab_size, size=(size, self.copies))
        places = np.sort(rng.random((size, marker)).argsort(1)[:, : self.copies], axis=1)
        x, y = np.full((size, length), BLANK), np.full((size, length), IGNORED)
        np.put_along_axis(x, places, tokens, axis=1)
        x[:, marker], y[:, marker + 1 :] = MARKER, tokens
        return x, y
