"""One full-rank least-squares fit of Y = M_K(X) X V, by Gauss-Newton steps on K.

V is refitted in closed form at every step. With m_i the mixed token at position i, the Jacobian is
d m_i / d K[a, b] = x_i[a] C_i[b]. For softmax, C_i is the covariance of the tokens under row i of
the attention; for linear attention it is their second moment.

For each token the curvature costs d^4 and the gradient d^2, so the fit asks for few curvatures of
all the data: it starts from the fit of a sample, and checks a short step with the gradient alone.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction.linalg import (
    KroneckerSum,
    Triangle,
    chunk_size,
    covariance_by_row,
    inverse_root,
    least_squares,
    outer,
    summed_outer,
    with_one,
)
from minrank.theory.attention import MIXERS

NOISE_FLOOR = 1e-8
"""The least noise variance, as a share of Y's power, so that rounding error shows no directions."""

_MOST_STEPS, _MOST_HALVINGS = 60, 12
_RIDGE, _CONVERGED = 1e-7, 0.05
_SAMPLED_PER_PARAMETER, _SAMPLE_SETTLED = 30, 0.02
# A step under this share of K moves the rank test's statistic by about a percent.
_SAME_CURVATURE = 0.05


@dataclass(frozen=True, kw_only=True)
class Fit:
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


GiveUp = Callable[[Fit, float], bool]
"""Given a fit and the share of the loss that its last step removed, whether to stop."""


class AttentionFit:
    """With `affine`, queries, keys and values have biases, so offsets in X and Y do no harm."""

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

    def run(self, give_up: GiveUp, start: Tensor | None = None) -> Fit:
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

    def _step(self, fit: Fit, gradient: Tensor, factor: Tensor) -> tuple[Tensor, bool]:
        """Return the Newton step, and whether it is small beside the estimate's own error."""
        step = torch.cholesky_solve(gradient[:, None], factor)[:, 0]
        noise = max(fit.noise, self.least_noise)
        return step.view_as(fit.kernel), (gradient @ step).item() < _CONVERGED * len(step) * noise

    def evaluate(self, kernel: Tensor) -> tuple[Fit, Float[Tensor, "s n c"]]:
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
        return Fit(
            kernel=kernel, value=value, residual=self.y - mixed @ value, parameters=parameters
        ), mixed

    def _spread(self, kernel: Tensor, rows: slice) -> Float[Tensor, "s n_or_1 k k"]:
        """Return C_i. Without a mask, linear attention has one for a whole sequence."""
        keys = self.keys[rows]
        if not self.linear:
            return covariance_by_row(self.mixer_matrix(kernel, rows), keys)
        moments = outer(keys, keys).cumsum(1) if self.causal else (keys.mT @ keys)[:, None]
        return moments / keys.shape[1]

    def _gradient(self, fit: Fit) -> Tensor:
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

    def _hessian(self, fit: Fit, mixed: Tensor) -> Tensor:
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

    def _warm_start(self) -> tuple[Fit, Tensor]:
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
