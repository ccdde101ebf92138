"""The fit of one fixed matrix A in Y = A X V, and the test of its rank. Everything is float64."""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from scipy import special
from torch import Tensor

from minrank.prediction.layer import gaussian, least_squares
from minrank.prediction.selection import LEVEL
from minrank.prediction.spectrum import POWER, KernelEstimate, draws_for

_MOST_ALTERNATIONS, _POWER_STEPS, _STEPS_OF_HOPE = 200, 20, 30


@dataclass(frozen=True, kw_only=True)
class OperatorFit:
    operator: Float[Tensor, "n n"]
    value: Float[Tensor, "d e"]
    residual: Float[Tensor, "s n e"]
    parameters: int
    converged: bool
    information: Float[Tensor, "n n"]
    """The rows of A are independent, and this is the Cholesky factor of their inverse covariance."""

    @property
    def noise(self) -> float:
        """The unbiased estimate of the noise's variance."""
        return self.residual.square().sum().item() / (self.residual.numel() - self.parameters)

    def estimate(self) -> KernelEstimate:
        """The rank is the first at which the rest of the spectrum could be noise, by a chi-squared test."""
        n = len(self.operator)
        energy = torch.linalg.svdvals(self.operator @ self.information).square() / self.noise
        tails = energy.flip(0).cumsum(0).flip(0).tolist()
        critical = [float(special.chdtri((n - r) ** 2, LEVEL)) for r in range(n)]
        rank = next((r for r in range(n) if tails[r] <= critical[r]), n)
        last = min(rank, n - 1)
        noise = self.noise**0.5 * gaussian(2, draws_for(n), n, n).double()
        return KernelEstimate(
            rank=rank,
            kernel=self.operator,
            errors=torch.linalg.solve_triangular(self.information, noise, upper=False, left=False),
            detectable=float(special.chndtrinc(critical[last], (n - last) ** 2, 1 - POWER)) ** 0.5,
        )


def fit_operator(x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"], rival: float) -> OperatorFit:
    """Alternate between A and V. The fit ends early if a noise as low as `rival` is out of reach."""
    x, y = x - x.mean(0), y - y.mean(0)
    value = gaussian(3, x.shape[-1], y.shape[-1])
    # These steps find the top singular vector of the cross-moment of Y and X, without forming it.
    for _ in range(_POWER_STEPS):
        operator = torch.einsum("sie,sje->ij", y, x @ value)
        value = torch.einsum("snd,sne->de", operator @ x, y)
        value = value / value.norm().clamp(min=1e-30)
    x, y, value = x.double(), y.double(), value.double()
    parameters, noise = operator.numel() + value.numel() + y[0].numel(), torch.inf
    for _ in range(_MOST_ALTERNATIONS):
        values = x @ value
        operator = least_squares(values.mT, y.mT).T
        residual = y - operator @ values
        previous, noise = noise, residual.square().sum().item() / (y.numel() - parameters)
        converged = (previous - noise) * y.numel() < 0.1 * noise
        if converged or (previous - noise) * _STEPS_OF_HOPE < noise - rival:
            break
        value = least_squares(operator @ x, y)
    factor, failed = torch.linalg.cholesky_ex(torch.einsum("sie,sje->ij", values, values))
    return OperatorFit(
        operator=operator,
        value=value,
        residual=residual,
        parameters=parameters,
        converged=converged and not failed,
        information=factor,
    )
