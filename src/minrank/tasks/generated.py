"""What the tasks share whose tokens and labels are drawn at random, at any length."""

from typing import ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

from minrank.errors import MinrankError
from minrank.limits import Count, Proportion, Seed
from minrank.signature import IGNORED, Signature, Split
from minrank.tasks.base import Criterion, Task

Ids = NDArray[np.int64]

# Each set has its own stream of random numbers.
_TRAIN, _HELD_OUT, _FRESH, _VALIDATION = range(4)


class GeneratedTask(Task):
    """Causal, with a label for some positions, and judged on accuracy. Subclasses draw the data.

    Args:
        seq_len: the length to train at.
        test_seq_len: the length to test at. None is `seq_len`.
        train_size: the number of sequences to train on.
        held_out_size: the number in the test set.
        target_accuracy: the fraction of the scored positions that must be right.
        seed: decides the data.
    """

    neighbours_belong_together: ClassVar[bool] = False

    token_count: int
    """How many different tokens there are, which a subclass sets. Labels are tokens too."""

    def __init__(
        self,
        *,
        seq_len: Count = 16,
        test_seq_len: Count | None = None,
        train_size: Count = 8000,
        held_out_size: Count = 500,
        target_accuracy: Proportion = 0.99,
        seed: Seed = 0,
    ) -> None:
        super().__init__()
        self.seq_len, self.test_seq_len = seq_len, test_seq_len or seq_len
        self.train_size, self.held_out_size = train_size, held_out_size
        self.target_accuracy, self.seed = target_accuracy, seed

    def draw_sequences(self, rng: np.random.Generator, size: int, length: int) -> tuple[Ids, Ids]:
        """Return `size` sequences of tokens, and their labels."""
        raise NotImplementedError

    def drawing_bytes(self, length: int) -> int:
        """Return the memory that `draw_sequences` needs for each sequence."""
        return 32 * length

    @property
    def lengths(self) -> dict[str, int]:
        """The lengths that a subclass must check, each under its key."""
        return {"seq_len": self.seq_len, "task.test_seq_len": self.test_seq_len}

    @property
    def signature(self) -> Signature:
        return Signature(
            seq_len=self.seq_len,
            test_seq_len=None if self.test_seq_len == self.seq_len else self.test_seq_len,
            input_size=self.token_count,
            output_size=self.token_count,
            inputs="tokens",
            outputs="labels",
            causal=True,
            adjacent=self.neighbours_belong_together,
        )

    @property
    def criterion(self) -> Criterion:
        return Criterion(metric="accuracy", target=self.target_accuracy, maximize=True)

    def memory(self) -> int:
        held_out = self.held_out_size * self.drawing_bytes(self.test_seq_len)
        return self.train_size * self.drawing_bytes(self.seq_len) + held_out

    def generate(self) -> tuple[Split, Split]:
        return (
            self._draw(_TRAIN, self.train_size, self.seq_len),
            self._draw(_HELD_OUT, self.held_out_size, self.test_seq_len),
        )

    def train_validation_test(self, fraction: float) -> tuple[Split, Split, Split]:
        """The validation set has the length of the test set, and so sequences of its own."""
        train, validation, held_out = super().train_validation_test(fraction)
        if self.test_seq_len != self.seq_len:
            validation = self._draw(_VALIDATION, len(validation["x"]), self.test_seq_len)
        return train, validation, held_out

    def fresh_draw(self, size: int) -> Split:
        return self._draw(_FRESH, size, self.test_seq_len)

    def _draw(self, stream: int, size: int, length: int) -> Split:
        rng = np.random.default_rng(self.seed).spawn(stream + 1)[stream]
        x, y = self.draw_sequences(rng, size, length)
        if (y == IGNORED).all():
            raise MinrankError(
                f"None of {size} sequences of length {length} has a position to score. "
                "Make them longer, or lower task.vocab_size."
            )
        return {"x": torch.from_numpy(x), "y": torch.from_numpy(y)}
