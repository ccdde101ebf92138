"""Full-rank least-squares fits of attention and of a fixed operator. Everything is float64."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.theory.attention import MIXERS

NOISE_FLOOR = 1e-8
"""The least noise variance, as a fraction of Y's power, so that rounding error shows no directions."""

_MOST_STEPS, _MOST_HALVINGS = 60, 12
_RIDGE, _CONVERGED = 1e-7, 0.05
_SAMPLED_PER_PARAMETER, _SAMPLE_SETTLED = 30, 0.02
# A step under this fraction of K moves the rank test's statistic by about a percent.
_SAME_CURVATURE = 0.05

_MOST_ALTERNATIONS, _POWER_STEPS = 200, 20

_NUMBERS_AT_ONCE = 2**22


@dataclass(frozen=True, kw_only=True)
class KernelFit:
    kernel: Float[Tensor, "p k"]
    value: Float[Tensor, "c e"]
    residual: Float[Tensor, "s n e"]
    parameters: int
    converged: bool = False
    information: Float[Tensor, "p*k p*k"] | None = None
    """The Cholesky factor of the kernel's inverse covariance, at unit noise."""

    @cached_property
    def noise(self) -> float:
        """The unbiased estimate of the noise variance."""
        return self.residual.square().sum().item() / (self.residual.numel() - self.parameters)


GiveUp = Callable[[KernelFit, float], bool]
"""Given a fit and the fraction of the loss that its last step removed, whether to stop."""


class AttentionFit:
    """The fit of Y = M_K(X) X V, by Gauss-Newton steps on K.

    V is refitted in closed form at every step. With m_i the mixed token at position i, the Jacobian
    is d m_i / d K[a, b] = x_i[a] C_i[b]. For softmax, C_i is the covariance of the tokens under row i
    of the attention; for linear attention it is their second moment.

    For each token the curvature costs d^4 and the gradient d^2, so the fit asks for few curvatures of
    all the data: it starts from the fit of a sample, and checks a short step with the gradient alone.

    With `affine`, queries, keys and values have biases, so offsets in X and Y do no harm.
    """

    def __init__(
        self,
        x: Float[Tensor, "s n d"],
        y: Float[Tensor, "s n e"],
        *,
        mixer: Literal["softmax", "linear_qk"],
        causal: bool,
        affine: bool,
        value: Float[Tensor, "d e"] | None = None,
    ) -> None:
        self.x, self.y, self.known = x, y, value
        self.mixer, self.causal, self.affine = mixer, causal, affine
        self.linear = mixer == "linear_qk"
        self.least_noise = NOISE_FLOOR * y.square().mean().item()
        self.queries = with_one(x) if affine else x
        self.keys = self.queries if self.linear else x
        self.chunk = chunk_size(x.shape[1], x.shape[2] + 1)

    def run(self, give_up: GiveUp, start: Tensor | None = None) -> KernelFit:
        fit, mixed = self._warm_start() if start is None else self.evaluate(start)
        gradient = self._gradient(fit)
        for _ in range(_MOST_STEPS):
            factor, failed = torch.linalg.cholesky_ex(self._hessian(fit, mixed))
            if failed:
                break
            step, converged = self._step(fit, gradient, factor)
            if not converged:
                for halvings in range(_MOST_HALVINGS):
                    trial, trial_mixed = self.evaluate(fit.kernel + step / 2**halvings)
                    if trial.noise < fit.noise:
                        break
                else:
                    break
                gain, fit, mixed = 1 - trial.noise / fit.noise, trial, trial_mixed
                gradient = self._gradient(fit)
                if step.norm() < _SAME_CURVATURE * fit.kernel.norm():
                    step, converged = self._step(fit, gradient, factor)
            if converged:
                fit = self.evaluate(fit.kernel + step)[0]
                return replace(fit, converged=True, information=factor)
            if give_up(fit, gain):
                break
        return fit

    def mixer_matrix(self, kernel: Tensor, rows: slice) -> Float[Tensor, "s n n"]:
        return MIXERS[self.mixer](self.queries[rows] @ kernel @ self.keys[rows].mT, self.causal)

    def _chunks(self, size: int) -> Iterator[slice]:
        return (slice(start, start + size) for start in range(0, len(self.y), size))

    def _step(self, fit: KernelFit, gradient: Tensor, factor: Tensor) -> tuple[Tensor, bool]:
        """Return the Newton step, and whether it is small beside the estimate's own error."""
        step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
        noise = max(fit.noise, self.least_noise)
        return step.view_as(fit.kernel), (gradient @ step).item() < _CONVERGED * len(step) * noise

    def evaluate(self, kernel: Tensor) -> tuple[KernelFit, Float[Tensor, "s n c"]]:
        if self.linear and self.known is None:
            kernel = kernel / kernel.norm()
        mixed = torch.cat(
            [
                self.mixer_matrix(kernel, rows) @ self.keys[rows]
                for rows in self._chunks(8 * self.chunk)
            ]
        )
        mixed = with_one(mixed) if self.affine else mixed
        value = least_squares(mixed, self.y) if self.known is None else self.known
        parameters = kernel.numel() + value.numel() * (self.known is None)
        return KernelFit(
            kernel=kernel, value=value, residual=self.y - mixed @ value, parameters=parameters
        ), mixed

    def _spread(self, kernel: Tensor, rows: slice) -> Float[Tensor, "s n_or_1 k k"]:
        """Return C_i. Without a mask, linear attention has one for a whole sequence."""
        keys = self.keys[rows]
        if not self.linear:
            return covariance_by_row(self.mixer_matrix(kernel, rows), keys)
        moments = outer(keys, keys).cumsum(1) if self.causal else (keys.mT @ keys)[:, None]
        return moments / keys.shape[1]

    def _gradient(self, fit: KernelFit) -> Tensor:
        """Return the direction in which the loss falls: the Jacobian times the residual."""
        pulled = fit.residual @ fit.value[: fit.kernel.shape[1]].T
        gradient = torch.zeros_like(fit.kernel)
        for rows in self._chunks(8 * self.chunk):
            keys = self.keys[rows]
            scores = pulled[rows] @ keys.mT
            if self.linear:
                scores = MIXERS[self.mixer](scores, self.causal)
            else:
                weights = self.mixer_matrix(fit.kernel, rows)
                scores = weights * (scores - (weights * scores).sum(-1, keepdim=True))
            gradient += self.queries[rows].flatten(0, 1).T @ (scores @ keys).flatten(0, 1)
        return gradient.flatten()

    def _hessian(self, fit: KernelFit, mixed: Tensor) -> Tensor:
        (p, k), c = fit.kernel.shape, mixed.shape[-1]
        # Only V V^T matters, so a wide Y costs no more than a narrow one.
        value = torch.linalg.qr(fit.value[:k].T).R.T
        curvature, triangle = KroneckerSum(p, k), Triangle(k)
        coupling = value.new_zeros(p * c, len(triangle.flat))
        for rows in self._chunks(self.chunk):
            spread, queries = self._spread(fit.kernel, rows), self.queries[rows]
            # Positions that share a C_i are summed before the large products.
            groups = spread.shape[:2].numel()
            spread = spread.reshape(groups, k, k)
            queries, own = (t.reshape(groups, -1, t.shape[-1]) for t in (queries, mixed[rows]))
            through = spread @ value
            curvature.add(summed_outer(queries, queries), through @ through.mT)
            if self.known is None:
                coupling.addmm_(summed_outer(queries, own).flatten(1).T, triangle.pack(spread))
        hessian = curvature.matrix()
        size = hessian.diagonal().mean().item()
        if self.known is None:
            # The Schur term: what a change of V could do in place of a change of K.
            features = mixed.flatten(0, 1)
            whitened = inverse_root(features.T @ features) @ coupling.view(p, c, -1)
            shared = (whitened[..., triangle.place] @ value).transpose(1, 2).reshape(p * k, -1)
            hessian.addmm_(shared, shared.T, alpha=-1)
            if self.linear:
                # K and V can trade a scale. This holds the size of K still.
                hessian.addr_(fit.kernel.flatten(), fit.kernel.flatten(), alpha=size)
        hessian.diagonal().add_(_RIDGE * size)
        return hessian

    def _warm_start(self) -> tuple[KernelFit, Tensor]:
        """Start from the fit of a sample, unless that is no better on all the data."""
        starts = [self.evaluate(self._start())]
        numbers = self.y.shape[:2].numel() * min(self.y.shape[-1], self.keys.shape[-1])
        stride = numbers // (_SAMPLED_PER_PARAMETER * starts[0][0].parameters)
        if stride > 1:
            sample = AttentionFit(
                self.x[::stride],
                self.y[::stride],
                mixer=self.mixer,
                causal=self.causal,
                affine=self.affine,
                value=self.known,
            )
            rough = sample.run(lambda _, gain: gain < _SAMPLE_SETTLED, starts[0][0].kernel)
            starts.append(self.evaluate(rough.kernel))
        return min(starts, key=lambda start: start[0].noise)

    def _start(self) -> Tensor:
        """Softmax starts from uniform attention. Linear attention with K = 0 would have no V."""
        p, k = self.queries.shape[-1], self.keys.shape[-1]
        if not self.linear or self.known is not None:
            return self.y.new_zeros(p, k)
        # The moment of x_i, C_i and y_i is K (x) V, plus terms spread over many directions.
        n, y = (
            self.y.shape[1],
            self.y @ torch.linalg.svd(self.y.flatten(0, 1), full_matrices=False).Vh[:k].T,
        )
        mean = torch.einsum("sna,snb->ab", self.keys, self.keys) / self.keys.shape[:2].numel()
        seen = torch.arange(1, n + 1)[:, None, None] / n if self.causal else 1.0
        moment = y.new_zeros(p * y.shape[-1], k * k)
        for rows in self._chunks(self.chunk):
            spread = (self._spread(moment, rows) - seen * mean).flatten(0, 1)
            queries, own = (
                t.reshape(len(spread), -1, t.shape[-1]) for t in (self.queries[rows], y[rows])
            )
            moment.addmm_(summed_outer(queries, own).flatten(1).T, spread.flatten(1))
        moment = moment.view(p, -1, k, k).transpose(1, 2).reshape(p * k, -1)
        kernel = moment[:, moment.norm(dim=0).argmax()]
        for _ in range(50):
            kernel = torch.nn.functional.normalize(moment @ (kernel @ moment), dim=0)
        return kernel.view(p, k)


def fit_fixed_operator(x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"]) -> KernelFit:
    """Fit Y = A X V, alternating between A and V.

    The fit's `information` is n x n: the rows of A are independent and share it.
    """
    x, y = x - x.mean(0), y - y.mean(0)
    generator = torch.Generator().manual_seed(0)
    value = torch.randn(x.shape[-1], y.shape[-1], generator=generator, dtype=x.dtype)
    # These steps find the top singular vector of the cross-moment of Y and X, without forming it.
    for _ in range(_POWER_STEPS):
        operator = torch.einsum("sie,sje->ij", y, x @ value)
        value = torch.einsum("snd,sne->de", operator @ x, y)
        value = value / value.norm().clamp(min=1e-300)
    parameters = operator.numel() + value.numel() + y[0].numel()
    loss, floor, converged = torch.inf, NOISE_FLOOR * y.square().mean().item(), False
    for _ in range(_MOST_ALTERNATIONS):
        values = x @ value
        operator = least_squares(values.mT, y.mT).T
        residual = y - operator @ values
        previous, loss = loss, residual.square().mean().item()
        if converged := (previous - loss) * y.numel() < 0.1 * max(loss, floor):
            break
        value = least_squares(operator @ x, y)
    factor, failed = torch.linalg.cholesky_ex(torch.einsum("sie,sje->ij", values, values))
    return KernelFit(
        kernel=operator,
        value=value,
        residual=residual,
        parameters=parameters,
        converged=converged and not failed,
        information=factor,
    )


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
    return max(1, min(_NUMBERS_AT_ONCE, 512 * width**2) // (length * max(width**2, length)))
