"""Retrieve a vector from the sequence: by its key, or by its distance from the query.

`Retrieval` follows Schlag, Irie and Schmidhuber (2021), and `Neighbour` follows Amsel, Yehudai and
Bruna (arXiv 2407.16153).
"""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from minrank.data.units import pad
from minrank.errors import MinrankError
from minrank.limits import Count, Positive, Seed
from minrank.signature import LOW_RANK_OUTPUT, Bound, Signature, Split, Traits
from minrank.tasks.base import Criterion, Task

_SEQUENCES = 4


class Retrieval(Task):
    """Each of S keys is paired with a one-hot value. Asked a key, give its value.

    A token is a one-hot key followed by its value. Queries and keys see only the first part, so
    their weights are learned tables, and values pass unchanged. Every position asks for its own key,
    which scores all S queries alike. The loss is half the squared error.

    >>> x, y = Retrieval(num_keys=3).observations()
    >>> x.shape[1:], torch.equal(x[..., 3:], y)
    (torch.Size([3, 6]), True)
    """

    # A model with no positions has the same loss on every pairing.
    batch_size = 1
    lr = 0.3

    def __init__(
        self, *, num_keys: Count = 80, target_loss: Positive = 0.01, seed: Seed = 0
    ) -> None:
        super().__init__()
        self.num_keys, self.target_loss, self.seed = num_keys, target_loss, seed

    @property
    def signature(self) -> Signature:
        size = self.num_keys
        return Signature(seq_len=size, input_size=2 * size, output_size=size, given_values=True)

    @property
    def criterion(self) -> Criterion:
        return Criterion(target=self.target_loss)

    def memory(self) -> int:
        return 4 * 2 * _SEQUENCES * 5 * self.num_keys**2

    def generate(self) -> tuple[Split, Split]:
        ordered = np.tile(np.arange(self.num_keys), (2, 2, _SEQUENCES, 1))
        shuffled = torch.from_numpy(np.random.default_rng(self.seed).permuted(ordered, axis=-1))
        train, held_out = (
            {"x": torch.cat([keys, values], dim=-1), "y": values}
            for keys, values in torch.eye(self.num_keys)[shuffled]
        )
        return train, held_out

    @property
    def checked_whole(self) -> bool:
        """Every sequence holds every key, and differs from the others only in their order and pairing."""
        return True

    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        return (prediction - batch["y"]).square().sum(-1).mean() / 2

    def bound(self, traits: Traits) -> Bound | None:
        """The S outputs should form a permutation matrix, whose singular values are all 1."""
        if LOW_RANK_OUTPUT not in traits.classes:
            return None
        return Bound(
            name="Eckart-Young floor",
            limit=max(0.0, (self.num_keys - traits.rank) / (2 * self.num_keys)),
            lower_bound=max(1, math.ceil(self.num_keys * (1 - 2 * self.target_loss) - 1e-9)),
        )


class Neighbour(Task):
    """Among `seq_len` points on the unit sphere, give the one farthest from or nearest to a query.

    For `farthest`, every point is a query. A point is nearest to itself, so `nearest` appends as
    many queries, which cannot be attended to. The loss is the squared distance to the right point.

    >>> x, y = Neighbour(seq_len=2).observations()
    >>> torch.equal(y, x.flip(1))
    True
    """

    lr = 0.1
    batch_size = 64

    def __init__(
        self,
        *,
        seq_len: Count = 8,
        dim: Count = 16,
        target: Literal["farthest", "nearest"] = "farthest",
        train_size: Count = 10000,
        held_out_size: Count = 1000,
        target_loss: Positive = 0.05,
        seed: Seed = 0,
    ) -> None:
        super().__init__()
        if seq_len < 2 or dim < 2:
            raise MinrankError("task=neighbour needs seq_len and task.dim of at least 2.")
        self.seq_len, self.dim, self.nearest = seq_len, dim, target == "nearest"
        self.train_size, self.held_out_size = train_size, held_out_size
        self.target_loss, self.seed = target_loss, seed

    @property
    def signature(self) -> Signature:
        length = self.seq_len * (1 + self.nearest)
        return Signature(
            seq_len=length, input_size=self.dim, output_size=self.dim, padded=self.nearest
        )

    @property
    def criterion(self) -> Criterion:
        return Criterion(target=self.target_loss)

    def memory(self) -> int:
        tokens = (self.train_size + self.held_out_size) * self.signature.seq_len
        return 4 * tokens * (4 * self.dim + self.seq_len)

    def generate(self) -> tuple[Split, Split]:
        train, held_out = np.random.default_rng(self.seed).spawn(2)
        return self._draw(train, self.train_size), self._draw(held_out, self.held_out_size)

    def fresh_draw(self, size: int) -> Split:
        return self._draw(np.random.default_rng(self.seed).spawn(3)[2], size)

    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        return self.dim * super().loss(prediction, batch)

    def _draw(self, rng: np.random.Generator, size: int) -> Split:
        x = torch.from_numpy(
            rng.standard_normal((size, self.signature.seq_len, self.dim), dtype=np.float32)
        )
        x = x / x.norm(dim=-1, keepdim=True)
        points = x[:, : self.seq_len]
        chosen = ((1 if self.nearest else -1) * x @ points.mT).argmax(-1)
        y = points.take_along_dim(chosen[..., None], dim=1)
        if not self.nearest:
            return {"x": x, "y": y}
        is_point = (torch.arange(x.shape[1]) < self.seq_len).expand(size, -1)
        return {"x": pad(x, is_point), "y": y, "scored": ~is_point}
