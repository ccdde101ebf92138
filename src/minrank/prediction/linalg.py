"""Linear algebra that the estimators share. Everything is float64."""

import torch
from jaxtyping import Float
from torch import Tensor

NUMBERS_AT_ONCE = 2**22


class KroneckerSum:
    """Accumulates the sum over t of L_t (x) R_t, for symmetric L and R.

    Only their upper triangles are multiplied, which is a quarter of the work.
    """

    def __init__(self, left: int, right: int) -> None:
        self.left, self.right = Triangle(left), Triangle(right)
        self.total = torch.zeros(len(self.left.flat), len(self.right.flat), dtype=torch.float64)

    def add(self, left: Float[Tensor, "... p p"], right: Float[Tensor, "... k k"]) -> None:
        self.total.addmm_(self.left.pack(left).T, self.right.pack(right))

    def matrix(self) -> Float[Tensor, "p*k p*k"]:
        full = self.total[self.left.place[:, None, :, None], self.right.place[None, :, None, :]]
        return full.flatten(0, 1).flatten(1)


class Triangle:
    """Stores symmetric matrices by their upper triangles. `place` gives each entry's index."""

    def __init__(self, size: int) -> None:
        rows, columns = torch.triu_indices(size, size)
        self.flat = rows * size + columns
        self.place = torch.zeros(size, size, dtype=torch.long)
        self.place[rows, columns] = self.place[columns, rows] = torch.arange(len(rows))

    def pack(self, matrices: Float[Tensor, "... k k"]) -> Float[Tensor, "t packed"]:
        flat = matrices.reshape(-1, self.place.numel())
        return flat.gather(1, self.flat.expand(len(flat), -1))


def outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., :, None] * right[..., None, :]


def summed_outer(
    left: Float[Tensor, "g t p"], right: Float[Tensor, "g t k"]
) -> Float[Tensor, "g p k"]:
    """Sum the outer products over t. A batched product is slow when there is only one."""
    return outer(left[:, 0], right[:, 0]) if left.shape[1] == 1 else left.mT @ right


def covariance_by_row(
    weights: Float[Tensor, "s n n"], x: Float[Tensor, "s n d"]
) -> Float[Tensor, "s n d d"]:
    """Return sum_j w_ij (x_j - m_i)(x_j - m_i)^T, where m_i is the mean of x under row i of w."""
    sums = weights @ x
    second = (weights @ outer(x, x).flatten(-2)).unflatten(-1, (x.shape[-1], -1))
    means = sums / weights.sum(-1, keepdim=True).clamp(min=1e-300)
    return second.addcmul_(sums[..., :, None], means[..., None, :], value=-1)


def inverse_root(matrix: Tensor, floor: float = 0.0) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return (
        vectors * values.clamp(min=max(floor, 1e-14 * values[-1].item(), 1e-300)).rsqrt()
    ) @ vectors.T


def least_squares(
    features: Float[Tensor, "... c"], y: Float[Tensor, "... e"]
) -> Float[Tensor, "c e"]:
    features, y = features.flatten(0, -2), y.flatten(0, -2)
    return torch.linalg.pinv(features.T @ features, hermitian=True, rtol=1e-13) @ (features.T @ y)


def with_one(x: Tensor) -> Tensor:
    return torch.cat([x, torch.ones_like(x[..., :1])], dim=-1)


def chunk_size(length: int, width: int) -> int:
    """Return how many sequences to handle at once when each token takes a width x width matrix."""
    return max(1, min(NUMBERS_AT_ONCE, 512 * width**2) // (length * max(width**2, length)))
