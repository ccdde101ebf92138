"""One attention layer as a least-squares problem in its kernels alone.

Y = sum over heads of M_K(X) X V, plus X W and a bias. All but the kernels K are linear, and are
solved exactly at each evaluation. Passes over the data are in float32, and small matrices in float64.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction.heads import Curvature, Head
from minrank.theory.attention import MIXERS

_SCORES_AT_ONCE, _SCORES_KEPT = 2**22, 2**26
# Just over the rounding error of a Gram matrix in float32.
_VALUE_RIDGE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Layer:
    """The data, and what kind of layer to fit to them."""

    x: Float[Tensor, "s n d"]
    """White, and centred if there are biases."""
    y: Float[Tensor, "s n e"]
    mixer: Literal["softmax", "linear_qk"]
    causal: bool
    biases: bool = True
    path: bool = True
    """Whether X W is fitted beside the heads."""
    value: Float[Tensor, "d e"] | None = None
    """V, if it is known. There is then one head."""
    tick: Callable[[], object] = lambda: None
    """Called at each evaluation."""

    @cached_property
    def queries(self) -> Float[Tensor, "s n p"]:
        return with_one(self.x) if self.biases else self.x

    @property
    def keys(self) -> Float[Tensor, "s n k"]:
        """They are also the values. A softmax cancels their bias."""
        return self.x if self.mixer == "softmax" else self.queries

    @property
    def shape(self) -> tuple[int, int]:
        """Of a kernel."""
        return self.queries.shape[-1], self.keys.shape[-1]

    @cached_property
    def basis(self) -> Float[Tensor, "tokens c"]:
        """Orthonormal columns for the path and the bias."""
        columns = self.queries.flatten(0, 1)[:, 0 if self.path else self.x.shape[-1] :]
        return columns / len(columns) ** 0.5

    @cached_property
    def targets(self) -> Float[Tensor, "tokens e"]:
        """What the path and the bias leave of Y."""
        y = self.y.flatten(0, 1)
        return y - self.basis @ (self.basis.T @ y)

    @cached_property
    def unit_noise(self) -> Float[Tensor, "s n e"]:
        return gaussian(1, *self.y.shape)

    def parameters(self, ranks: Sequence[int]) -> int:
        (p, k), e = self.shape, self.y.shape[-1]
        values = k * e if self.value is None else 0
        return self.basis.shape[1] * e + sum(rank * (p + k - rank) + values for rank in ranks)

    def weights(self, kernels: Float[Tensor, "p heads*k"], rows: slice) -> Float[Tensor, "s h n n"]:
        """Return each head's matrix of attention."""
        return MIXERS[self.mixer](self.scores(self.queries[rows] @ kernels, rows), self.causal)

    def scores(
        self, vectors: Float[Tensor, "s n heads*k"], rows: slice
    ) -> Float[Tensor, "s h n n"]:
        """Multiply each head's vector at each position with every key."""
        count, length, width = (keys := self.keys[rows]).shape
        products = vectors.reshape(count, -1, width) @ keys.mT
        return products.view(count, length, -1, length).transpose(1, 2)

    def mix(
        self, weights: Float[Tensor, "s h n n"], rows: slice
    ) -> Float[Tensor, "tokens heads*k"]:
        count, _, length, _ = weights.shape
        mixed = weights.transpose(1, 2).reshape(count, -1, length) @ self.keys[rows]
        return mixed.view(count * length, -1)


class Fit:
    """A layer with given heads, and the best V and W for them."""

    def __init__(self, layer: Layer, heads: Sequence[Head]) -> None:
        layer.tick()
        self.layer, self.heads = layer, list(heads)
        self.kernels = torch.cat([head.kernel for head in heads], 1).float()
        count, length, _ = layer.x.shape
        scores = len(heads) * length**2
        size = max(1, _SCORES_AT_ONCE // scores)
        self._chunks = [slice(start, start + size) for start in range(0, count, size)]
        self._kept: dict[int, Tensor] = {}
        parts = []
        for rows in self._chunks:
            weights = self._weights(rows)
            parts.append(layer.mix(weights, rows))
            if rows.stop * scores <= _SCORES_KEPT:
                self._kept[rows.start] = weights
        self.mixed = parts[0] if len(parts) == 1 else torch.cat(parts)

        shared = layer.basis.T @ self.mixed
        gram = (self.mixed.T @ self.mixed).double()
        gram.diagonal().add_(_VALUE_RIDGE * gram.diagonal().mean().item() + 1e-20)
        self.gram = gram - shared.double().T @ shared.double()
        """Of the mixed tokens, less what they share with the path and the bias."""
        self.value = (
            torch.linalg.solve(self.gram, (self.mixed.T @ layer.targets).double()).float()
            if layer.value is None
            else layer.value
        )
        residual = torch.addmm(layer.targets, self.mixed, self.value, alpha=-1)
        self.residual = residual.addmm_(layer.basis, shared @ self.value).view_as(layer.y)
        self.loss: float = residual.square().sum(-1).double().sum().item()
        """The residual sum of squares."""

    @property
    def ranks(self) -> list[int]:
        return [head.rank for head in self.heads]

    @property
    def parameters(self) -> int:
        return self.layer.parameters(self.ranks)

    @property
    def noise(self) -> float:
        """The unbiased estimate of the noise's variance."""
        return self.loss / max(1, self.residual.numel() - self.parameters)

    @cached_property
    def descents(self) -> list[Float[Tensor, "p k"]]:
        """For each kernel, minus half the gradient of the loss."""
        return self.correlations(self.residual)

    def correlations(self, residual: Float[Tensor, "s n e"]) -> list[Float[Tensor, "p k"]]:
        """Return for each kernel the direction in which it adds most of `residual` to the output."""
        pulled = self._to_queries(residual @ self.value.T)
        whole = self.layer.queries.flatten(0, 1).T @ pulled
        return list(whole.double().split(self.layer.shape[1], 1))

    @cached_property
    def information(self) -> list[Curvature]:
        """The curvatures that set each kernel's error."""
        return self.curvatures(less_path=True)

    def curvatures(self, ridge: float = 0.0, less_path: bool = False) -> list[Curvature]:
        """Measure them as the covariance of the gradient that unit noise would give.

        With `less_path`, leave out what a change of W could do in place of a change of K.
        """
        layer, width = self.layer, self.layer.shape[1]
        probe = layer.unit_noise @ self.value.T
        queries, found = layer.queries.flatten(0, 1), []
        for pulled, pushed in zip(
            self._to_queries(probe).split(width, 1),
            probe.flatten(0, 1).split(width, 1),
            strict=True,
        ):
            if less_path and layer.path:
                pulled = pulled - pushed @ least_squares(pushed, pulled)
            sizes = pulled.square().sum(1, keepdim=True) + 1e-30
            by_query = queries.T @ (queries * (sizes / sizes.sum()))
            found.append(Curvature.of(by_query.double(), (pulled.T @ pulled).double(), ridge))
        return found

    def costs_of_dropping(self) -> list[float]:
        """Return how much the loss rises without each head, if the other kernels stay as they are."""
        width, inverse = self.layer.shape[1], torch.linalg.inv(self.gram)
        places = [slice(start, start + width) for start in range(0, len(inverse), width)]
        value = self.value.double()
        return [
            (value[at] * torch.linalg.solve(inverse[at, at], value[at])).sum().item()
            for at in places
        ]

    def shared_leverage(self) -> float:
        """Return the sum of the hat matrix over all pairs of different tokens of one sequence."""
        layer = self.layer
        basis = layer.basis.unflatten(0, layer.x.shape[:2]).sum(1)
        total = basis.square().sum().item() - basis.shape[1]
        if layer.value is None:
            sums = self.mixed.unflatten(0, layer.x.shape[:2]).sum(1)
            sums = (sums - basis @ (layer.basis.T @ self.mixed)).double()
            total += torch.linalg.solve(self.gram, sums.T @ sums).trace().item() - len(self.gram)
        return total

    def bending(self) -> Float[Tensor, "s heads 3"]:
        """Return each sequence's gain from adding a little of the scores, their squares, or their cubes."""
        layer, pushed, parts = self.layer, self.residual @ self.value.T, []
        for rows in self._chunks:
            scores = layer.scores(layer.queries[rows] @ self.kernels, rows)
            if layer.mixer == "softmax":
                scores = scores - (self._weights(rows) * scores).sum(-1, keepdim=True)
            slopes = self._to_scores(pushed, rows)
            parts.append(torch.stack([(slopes * scores**k).sum((2, 3)) for k in (1, 2, 3)], -1))
        return torch.cat(parts)

    def _weights(self, rows: slice) -> Tensor:
        kept = self._kept.get(rows.start)
        return self.layer.weights(self.kernels, rows) if kept is None else kept

    def _to_queries(self, pushed: Float[Tensor, "s n heads*k"]) -> Float[Tensor, "tokens heads*k"]:
        """Carry a gradient back from the mixed tokens to X K."""
        parts = [self.layer.mix(self._to_scores(pushed, rows), rows) for rows in self._chunks]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _to_scores(self, pushed: Float[Tensor, "s n heads*k"], rows: slice) -> Tensor:
        slopes = self.layer.scores(pushed[rows], rows)
        if self.layer.mixer != "softmax":
            return MIXERS[self.layer.mixer](slopes, self.layer.causal)
        weights = self._weights(rows)
        return weights * (slopes - (weights * slopes).sum(-1, keepdim=True))


def with_one(x: Tensor) -> Tensor:
    return torch.cat([x, torch.ones_like(x[..., :1])], dim=-1)


def gaussian(stream: int, *shape: int) -> Tensor:
    # A user's data may have been drawn with a small seed, and must not match these.
    return torch.randn(shape, generator=torch.Generator().manual_seed(0x5EED_0000 + stream))


def inverse_root(matrix: Tensor, floor: float = 0.0) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix.double())
    least = max(floor, 1e-14 * values[-1].item(), 1e-300)
    return ((vectors * values.clamp(min=least).rsqrt()) @ vectors.T).to(matrix.dtype)


def least_squares(
    features: Float[Tensor, "... c"], y: Float[Tensor, "... e"]
) -> Float[Tensor, "c e"]:
    features, y = features.flatten(0, -2), y.flatten(0, -2)
    gram = (features.T @ features).double()
    gram.diagonal().add_(8 * torch.finfo(y.dtype).eps * gram.diagonal().mean().item() + 1e-30)
    return torch.linalg.solve(gram, (features.T @ y).double()).to(y.dtype)
