"""All that models and tasks know of each other.

A model is built from a task's `Signature` and states its `Traits`. The task answers those with a
`Bound`, so it proves things about a model without knowing which model it is.
"""

from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor

from minrank.errors import MinrankError

Split = dict[str, Tensor]
"""Inputs `x`, targets `y` and anything else that a task needs, with a row for each sequence.

For regression, a boolean `scored` marks the positions that count, or in a forecast the numbers.
"""

IGNORED = -100
"""The label of a position that is not scored."""


@dataclass(frozen=True, kw_only=True)
class Signature:
    """All that a model learns about a task before training."""

    seq_len: int
    input_size: int
    output_size: int
    inputs: Literal["vectors", "bits", "tokens"] = "vectors"
    """For tokens, `input_size` is the size of the vocabulary."""
    outputs: Literal["vectors", "labels"] = "vectors"
    """For labels, `output_size` is the number of classes, and a prediction is their logits."""
    per_sequence: bool = False
    """Whether there is one target for each sequence, and not for each position."""
    padded: bool = False
    """Whether some positions cannot be attended to.

    Their token is -1. Vectors gain a last column, not counted in `input_size`, that is 0 there and
    1 elsewhere.
    """
    given_values: bool = False
    """Whether the last `output_size` columns are the values, unchanged and hidden from the rest."""
    adjacent: bool = False
    """Whether neighbouring tokens belong together, so that a model needs a short convolution."""
    causal: bool = False
    affine: bool = False
    """Whether the data may be offset, so that a model needs biases."""
    test_seq_len: int | None = None
    """The length of the sequences that are judged on, if they are not of `seq_len`."""
    sentences: bool = False
    """Whether the tokens are pieces of words, most of them rare."""
    horizon: int | None = None
    """In a forecast, the steps to predict. The output has each step's `target_columns` in turn."""
    target_columns: tuple[int, ...] = ()
    """In a forecast, the input columns whose future is asked for."""
    drift: tuple[float, ...] = ()
    """In a forecast, how far each input column strays within a window, or 0 if its level is steady."""

    def require_no_longer(self, what: str, fix: str) -> None:
        """Refuse longer held-out sequences, for a part of a model that is built for one length."""
        if (self.test_seq_len or 0) > self.seq_len:
            raise MinrankError(
                f"{what} cannot take held-out sequences of length {self.test_seq_len}, having "
                f"trained at {self.seq_len}. {fix}"
            )


class Objective(Protocol):
    """What a model needs of its task in order to train."""

    lr: float

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]: ...

    def loss(self, prediction: Tensor, batch: Split) -> Tensor: ...

    def objective(self, prediction: Tensor, batch: Split, progress: float) -> Tensor: ...


EQUIVARIANT = "equivariant"
"""Permuting the input's positions permutes the output's."""

FIXED_MIXER = "fixed mixer"
"""The output is A X V, for one matrix A of rank at most `rank`."""

NONNEGATIVE_KERNEL = "nonnegative kernel"
"""One normalised head of `rank` features with a nonnegative kernel, and a readout affine in it."""

LOW_RANK_OUTPUT = "low-rank output"
"""A sequence's outputs, as a matrix, have rank at most `rank`."""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a built model is, as far as theorems care."""

    rank: int
    classes: frozenset[str] = frozenset()
    family: Literal["softmax", "linear_qk", "fixed_operator"] | None = None
    """The family of `minrank predict` whose rank is this model's, if any."""
    transcript_bits: int | None = None
    """All the bits that pass between tokens, if nothing else does."""


@dataclass(frozen=True, kw_only=True)
class Bound:
    """What is known of a class of models on a task, with no training."""

    name: str
    limit: float | None = None
    """The best value of the criterion's metric that a model with these traits can reach."""
    exact: bool = True
    """False if the limit holds in expectation, so that a held-out sample may pass it by chance."""
    lower_bound: int | None = None
    """No smaller rank can solve the task."""
    constructed_rank: int | None = None
    """Known weights of this rank solve the task."""
    all_inputs_bound: int | None = None
    """No smaller rank is right on all inputs. It may still solve a task that asks for less."""
