"""Min-IP: each token reports its least inner product with a token of its sequence.

`MinIp` takes any inputs. On those of `Witness`, the three-token theorem is nearly tight. On those of
`Transcript`, one token must tell every other a different number.
"""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from minrank.errors import MinrankError
from minrank.limits import Count, Proportion, Seed
from minrank.signature import NONNEGATIVE_KERNEL, Bound, Split, Traits
from minrank.tasks.base import Criterion
from minrank.tasks.overlaps import EVERY_ANSWER_RIGHT, OverlapTask
from minrank.theory.certificates import best_code, constructed_rank
from minrank.theory.codes import Words, all_words
from minrank.theory.witness import search_head, witness_proof, witness_queries

_SMALL, _MOST_ENUMERATED = 15, 24
_POOL_ACCURACY = 0.95
_LEAST_DRAWS, _MOST_DRAWS, _BITS_DRAWN = 2000, 80_000, 2**22
# Past either of these, the construction is no model that anyone could build.
_MOST_CONSTRUCTED, _MOST_BITS_CONSTRUCTED = 2**32, 64
_MOST_INPUTS = 2**20


class MinIp(OverlapTask):
    """t_i = min_j <x_i, x_j>, on all inputs or on two disjoint pools of them.

    >>> train, held_out = MinIp(seq_len=2, bits=3).splits
    >>> len(held_out["x"]), held_out["x"][30].int().tolist(), held_out["y"][30].tolist()
    (64, [[0, 1, 1], [1, 1, 0]], [1.0, 1.0])
    """

    max_steps = 1500
    batch_size = 256
    lr = 0.02
    gradient_clip = 1.0

    def __init__(
        self,
        *,
        seq_len: Count = 3,
        bits: Count = 8,
        inputs: Literal["auto", "all", "pools"] = "auto",
        causal: bool = False,
        draws: Count | None = None,
        held_out: Proportion = 0.1,
        target_accuracy: Annotated[float, Field(gt=0, le=1)] | None = None,
        seed: Seed = 0,
    ) -> None:
        scored = slice(-1 if causal else None, None)
        super().__init__(seq_len=seq_len, bits=bits, causal=causal, scored=scored)
        if inputs == "all" and seq_len * bits > _MOST_ENUMERATED:
            raise MinrankError(
                f"task.inputs=all would list 2^{seq_len * bits} sequences, and the limit is "
                f"2^{_MOST_ENUMERATED}. Lower seq_len or bits, or use task.inputs=pools."
            )
        self.exhaustive = inputs == "all" or (inputs == "auto" and seq_len * bits <= _SMALL)
        self.draws = draws or min(_MOST_DRAWS, max(_LEAST_DRAWS, _BITS_DRAWN // (seq_len * bits)))
        self.held_out, self.seed = held_out, seed
        self.target_accuracy = target_accuracy or (None if self.exhaustive else _POOL_ACCURACY)

    @property
    def criterion(self) -> Criterion:
        if self.target_accuracy is None:
            return EVERY_ANSWER_RIGHT
        return Criterion(metric="exact_accuracy", target=self.target_accuracy, maximize=True)

    def bound(self, traits: Traits) -> Bound | None:
        if NONNEGATIVE_KERNEL not in traits.classes:
            return None
        constructed = self._constructed_rank()
        # The theorem is about the worst of all inputs. A pool, or a fraction of them, may avoid it.
        if not self.exhaustive or self.target_accuracy is not None:
            proved = constructed and best_code(self.bits, self.seq_len).proof.rank()
            return Bound(name="construction", constructed_rank=constructed, all_inputs_bound=proved)
        proof = best_code(self.bits, self.seq_len).proof
        return Bound(
            name="error floor",
            limit=float(proof.error_floor(traits.rank)),
            lower_bound=proof.rank(),
            constructed_rank=constructed,
            all_inputs_bound=proof.rank(),
        )

    def _constructed_rank(self) -> int | None:
        if self.seq_len > 2 and self.bits > _MOST_BITS_CONSTRUCTED:
            return None
        rank = constructed_rank(self.bits, self.seq_len)
        return rank if rank <= _MOST_CONSTRUCTED else None

    def memory(self) -> int:
        numbers = self.seq_len * self.bits
        return 20 * numbers * (2**numbers if self.exhaustive else self.draws)

    def generate(self) -> tuple[Split, Split]:
        if self.exhaustive:
            words = all_words(self.seq_len * self.bits)
            everything = self.labelled(words.reshape(-1, self.seq_len, self.bits))
            return everything, everything
        rng = np.random.default_rng(self.seed)
        sequences = stratified(self.draws, self.seq_len, self.bits, rng)
        if self.causal:
            sequences = sequences[:, ::-1]
        _, tokens = np.unique(_as_keys(np.packbits(sequences, -1)), return_inverse=True)
        _, distinct = np.unique(_as_keys(tokens), return_index=True)
        # Reordered tokens are the same input to a model with no positions, so they share a pool.
        _, group = np.unique(_as_keys(np.sort(tokens[distinct])), return_inverse=True)
        groups = group.max() + 1
        if groups < 2:
            raise MinrankError(
                f"task.draws={self.draws} gave one distinct input, and two pools need two. "
                "Raise it, or use task.inputs=all."
            )
        held = rng.permutation(groups)[group] < np.clip(self.held_out * groups, 1, groups - 1)
        train, held_out = (sequences[rng.permutation(distinct[rows])] for rows in (~held, held))
        return self.labelled(train), self.labelled(held_out)


def stratified(count: int, seq_len: int, bits: int, rng: np.random.Generator) -> Words:
    """Draw a heavy first token, and others whose overlap with it is uniform.

    Uniform tokens overlap by about bits / 4, which a head of rank 1 guesses.
    """
    weight = rng.integers((bits + 1) // 2, bits + 1, (count, 1, 1))
    overlap = rng.integers(0, weight + 1, (count, seq_len, 1))
    # Made with the first token's ones in front, then moved to their places.
    inside = np.arange(bits) < weight
    order = np.where(inside, rng.random((count, seq_len, bits), dtype=np.float32), 2).argsort(-1)
    outside = rng.integers(0, 2, order.shape, dtype=bool)
    tokens = np.where(inside, order < overlap, outside)
    tokens[:, :1] = inside
    places = rng.random((count, 1, bits)).argsort(-1)
    return np.take_along_axis(tokens, places, -1).astype(np.uint8)


def _as_keys(rows: np.ndarray) -> np.ndarray:
    """Return each row of the last axis as one value, which numpy sorts much faster than rows."""
    return np.ascontiguousarray(rows).view(f"V{rows.shape[-1] * rows.itemsize}")[..., 0]


class Witness(OverlapTask):
    """Query a, then key b throughout, or with its own key a in any one place.

    The queries are Hadamard words, and key a is the complement of query a. Only the query is
    scored, and training sees the whole family.

    >>> Witness().splits[1]["x"].shape
    torch.Size([1680, 3, 24])
    """

    max_steps = 2000
    batch_size = 256
    lr = 0.013
    gradient_clip = 1.0

    def __init__(self, *, seq_len: Count = 3, bits: Count = 24, causal: bool = False) -> None:
        scored = slice(-1, None) if causal else slice(1)
        super().__init__(seq_len=seq_len, bits=bits, causal=causal, scored=scored)
        if seq_len < 2:
            raise MinrankError("task=witness needs a query and a key. Use seq_len=2 or more.")
        self.queries = witness_queries(bits)

    @property
    def size(self) -> int:
        placements = self.seq_len - 1 if self.seq_len > 2 else 0
        return self.bits**2 + placements * self.bits * (self.bits - 1)

    @property
    def criterion(self) -> Criterion:
        return EVERY_ANSWER_RIGHT

    def bound(self, traits: Traits) -> Bound | None:
        if NONNEGATIVE_KERNEL not in traits.classes:
            return None
        proof = witness_proof(self.bits, self.seq_len)
        return Bound(
            name="error floor",
            limit=float(proof.error_floor(traits.rank)),
            lower_bound=proof.rank(),
            constructed_rank=1 if self.seq_len == 2 else search_head(self.bits, self.seq_len).rank,
        )

    def memory(self) -> int:
        return 7 * self.size * self.seq_len * self.bits

    def generate(self) -> tuple[Split, Split]:
        a, b = np.indices((self.bits, self.bits)).reshape(2, -1)
        plain = np.column_stack([a, *[b + self.bits] * (self.seq_len - 1)])
        parts = [plain]
        # With one placement only, a head that reads a fixed position would be right at rank 1.
        for place in range(1, self.seq_len) if self.seq_len > 2 else ():
            parts.append(plain[a != b])
            parts[-1][:, place] = a[a != b] + self.bits
        tokens = np.concatenate([self.queries, 1 - self.queries])
        family = self.labelled(tokens[np.concatenate(parts)[:, :: -1 if self.causal else 1]])
        return family, family


class Transcript(OverlapTask):
    """One key, then q = seq_len - 1 fixed queries, in seq_len blocks of s = bits // seq_len bits.

    Query i fills block i and the last block. The key has a_i ones in block i and none in the last,
    so query i must answer a_i. The family holds all (s + 1)^q keys. Spare bits are 0.

    >>> family = Transcript(seq_len=3, bits=6).splits[1]
    >>> family["x"][5].int().tolist(), family["y"][5].tolist()
    ([[1, 0, 1, 1, 0, 0], [1, 1, 0, 0, 1, 1], [0, 0, 1, 1, 1, 1]], [1.0, 2.0])
    """

    max_steps = 1000
    batch_size = 256
    lr = 0.01

    def __init__(self, *, seq_len: Count = 3, bits: Count = 9) -> None:
        super().__init__(seq_len=seq_len, bits=bits, causal=False, scored=slice(1, None))
        if not 2 <= seq_len <= bits:
            raise MinrankError(
                f"task=transcript needs a key, a query, and a block of bits for each token, and "
                f"has seq_len={seq_len} bits={bits}. Keep seq_len between 2 and bits."
            )
        self.queries, self.block = seq_len - 1, bits // seq_len
        if self.queries > _MOST_INPUTS.bit_length() or self.size > _MOST_INPUTS:
            raise MinrankError(
                f"task=transcript would have {self.block + 1}^{self.queries} inputs, and the limit "
                f"is {_MOST_INPUTS:,}. Lower seq_len or bits."
            )

    @property
    def size(self) -> int:
        return int((self.block + 1) ** self.queries)

    @property
    def criterion(self) -> Criterion:
        return Criterion(metric="exact_accuracy", target=1.0, maximize=True)

    def bound(self, traits: Traits) -> Bound | None:
        """The answers are a function of the transcript, and no two inputs have the same answers."""
        if traits.transcript_bits is None:
            return None
        transcripts = 2 ** min(traits.transcript_bits, self.size.bit_length())
        return Bound(name="accuracy ceiling", limit=min(1.0, transcripts / self.size))

    def memory(self) -> int:
        return 7 * self.size * self.seq_len * self.bits

    def generate(self) -> tuple[Split, Split]:
        q, s = self.queries, self.block
        counts = np.indices((s + 1,) * q).reshape(q, -1).T
        x = np.zeros((self.size, self.seq_len, self.bits), dtype=np.uint8)
        x[:, 0, : q * s] = (np.arange(s) < counts[..., None]).reshape(self.size, -1)
        x[:, 1:, : q * s] = np.eye(q).repeat(s, axis=1)
        x[:, 1:, q * s : (q + 1) * s] = 1
        family = self.labelled(x)
        return family, family
