"""A head's kernel in factors, and the curvature of the loss around it."""

from dataclasses import dataclass
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

_FLATTEST = 1e-5
"""Against the mean curvature. Directions that the data do not determine get this much."""


@dataclass(frozen=True)
class Head:
    left: Float[Tensor, "p r"]
    right: Float[Tensor, "k r"]

    @classmethod
    def full(cls, kernel: Float[Tensor, "p k"]) -> "Head":
        return cls(kernel.double(), torch.eye(kernel.shape[1], dtype=torch.float64))

    @cached_property
    def kernel(self) -> Float[Tensor, "p k"]:
        return self.left @ self.right.T

    @property
    def rank(self) -> int:
        return self.left.shape[1]

    @property
    def is_full(self) -> bool:
        return self.rank == len(self.right)


@dataclass(frozen=True)
class Curvature:
    """The Gauss-Newton matrix of one kernel, as a Kronecker product: 2 d^2 numbers in place of d^4.

    A change D of the kernel raises the loss by about |queries^T D keys|^2. Between these two
    Cholesky factors, then, every entry of an estimated kernel has the same error.
    """

    queries: Float[Tensor, "p p"]
    keys: Float[Tensor, "k k"]

    @classmethod
    def of(cls, queries: Tensor, keys: Tensor, ridge: float) -> "Curvature":
        for matrix, least in ((queries, 0.0), (keys, ridge)):
            matrix.diagonal().add_(_FLATTEST * matrix.diagonal().mean().item() + least + 1e-20)
        return cls(torch.linalg.cholesky(queries), torch.linalg.cholesky(keys))

    def strengths(self, head: Head) -> list[float]:
        """Return about how much the loss would rise without each direction, largest first."""
        return self._decomposed(head)[1].square().tolist()

    def truncated(self, head: Head, rank: int) -> Head:
        """Return the head of this rank that raises the loss least."""
        u, values, v = self._decomposed(head)
        left = _solve(self.queries.T, (u * values)[:, :rank], upper=True)
        return Head(left, _solve(self.keys.T, v[:, :rank], upper=True))

    def widened(self, head: Head, descent: Float[Tensor, "p k"], rank: int) -> Head:
        """Return the same kernel, with room to move in the new directions that lower the loss most."""
        u, _, v = self._decomposed(head)
        slope = _solve(self.keys, _solve(self.queries, descent).T).T
        slope = slope - u @ (u.T @ slope)
        slope = slope - slope @ v @ v.T
        new = torch.linalg.svd(slope, full_matrices=False).Vh[: rank - head.rank].T
        left = torch.cat([head.left, head.left.new_zeros(len(head.left), new.shape[1])], 1)
        return Head(left, torch.cat([head.right, _solve(self.keys.T, new, upper=True)], 1))

    def step(self, descent: Float[Tensor, "p k"]) -> Float[Tensor, "p k"]:
        """Return Newton's step for a kernel of any rank."""
        return torch.cholesky_solve(torch.cholesky_solve(descent, self.queries).T, self.keys).T

    def factored_step(self, head: Head, descent: Head, damping: float) -> Head:
        """Return Newton's step for the factors. `damping` restrains directions that are near zero."""
        left, right = self.queries.T @ head.left, self.keys.T @ head.right
        inverse = torch.linalg.inv(right.T @ right)
        step = torch.cholesky_solve(descent.left, self.queries) @ inverse
        if head.is_full:
            return Head(step, torch.zeros_like(head.right))
        # The left factor already makes any change within the span of the right one.
        turn = torch.cholesky_solve(descent.right, self.keys)
        turn = turn - head.right @ inverse @ (head.right.T @ descent.right)
        return Head(step, torch.linalg.solve(left.T @ left + damping * inverse, turn.T).T)

    def errors(self, noise: Float[Tensor, "draws p k"]) -> Float[Tensor, "draws p k"]:
        """Turn independent noise into the errors that it would give an estimated kernel."""
        return _solve(self.keys.T, _solve(self.queries.T, noise, upper=True).mT, upper=True).mT

    def _decomposed(self, head: Head) -> tuple[Tensor, Tensor, Tensor]:
        left = torch.linalg.qr(self.queries.T @ head.left)
        right = torch.linalg.qr(self.keys.T @ head.right)
        u, values, vh = torch.linalg.svd(left.R @ right.R.T)
        return left.Q @ u, values, right.Q @ vh.T


def _solve(factor: Tensor, matrix: Tensor, upper: bool = False) -> Tensor:
    return torch.linalg.solve_triangular(factor, matrix, upper=upper)
