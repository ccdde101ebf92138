"""What the Min-IP tasks share: the target, the scored positions, the loss and the metrics."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.signature import Signature, Split
from minrank.tasks.base import Criterion, Task
from minrank.theory.codes import Words

TOLERANCE = 0.5
"""An answer is right when its error is under this, so that rounding gives the target."""

# A criterion accepts its target, and the theorem does not cover an error of exactly a half.
EVERY_ANSWER_RIGHT = Criterion(metric="max_error", target=math.nextafter(TOLERANCE, 0))

_PAIRS_AT_ONCE = 2**22


def least_overlaps(x: Float[Tensor, "b n m"], scored: slice) -> Float[Tensor, "b scored"]:
    """Return each scored token's least inner product with a token of its sequence.

    >>> least_overlaps(torch.tensor([[[1.0, 1, 0], [1, 1, 1], [0, 1, 1]]]), slice(None))
    tensor([[1., 2., 1.]])
    """
    rows = max(1, _PAIRS_AT_ONCE // x.shape[1])
    return torch.cat(
        [
            torch.cat([(q @ part.mT).amin(-1) for q in part[:, scored].split(rows, 1)], 1)
            for part in x.split(max(1, rows // x.shape[1]))
        ]
    )


class OverlapTask(Task):
    """Tokens are words of `bits` bits, and the `scored` positions give their least overlap."""

    def __init__(self, *, seq_len: int, bits: int, causal: bool, scored: slice) -> None:
        super().__init__()
        self.seq_len, self.bits, self.causal, self.scored = seq_len, bits, causal, scored

    @property
    def signature(self) -> Signature:
        return Signature(
            seq_len=self.seq_len,
            input_size=self.bits,
            output_size=1,
            inputs="bits",
            causal=self.causal,
        )

    @property
    def only_scored(self) -> int | None:
        """The one position that is scored, if a prediction for it alone is all that is read.

        It is the first or the last, so `errors` finds it in such a prediction too.
        """
        readers = ("errors", "loss", "objective", "metrics", "sequence_scores")
        if any(getattr(type(self), name) is not getattr(OverlapTask, name) for name in readers):
            return None
        if self.scored == slice(1):
            return 0
        return self.seq_len - 1 if self.scored == slice(-1, None) else None

    def labelled(self, sequences: Words) -> Split:
        x = torch.tensor(sequences, dtype=torch.float32)
        return {"x": x, "y": least_overlaps(x, self.scored)}

    def errors(self, prediction: Tensor, batch: Split) -> Float[Tensor, "b scored"]:
        return prediction[..., self.scored, 0] - batch["y"]

    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        return self.errors(prediction, batch).square().mean()

    def objective(self, prediction: Tensor, batch: Split, progress: float) -> Tensor:
        """Where the largest error decides, turn from the mean square to the worst inputs."""
        if self.criterion.metric != "max_error" or progress < 0.5:
            return self.loss(prediction, batch)
        # The root keeps the scale of a squared error, so Adam's running moments stay useful.
        fourth = self.errors(prediction, batch).square().square()
        return (fourth.square().mean() + 1e-30) ** 0.25

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        errors = self.errors(prediction, batch).abs()
        right = errors < TOLERANCE
        return {
            "max_error": errors.max().item(),
            "exact_accuracy": right.all(-1).double().mean().item(),
            "token_accuracy": right.double().mean().item(),
        }

    def sequence_scores(
        self, prediction: Tensor, batch: Split, metric: str
    ) -> tuple[Tensor, Tensor] | None:
        if metric != "exact_accuracy":
            return None
        right = (self.errors(prediction, batch).abs() < TOLERANCE).all(-1)
        return right, torch.ones(len(right))
