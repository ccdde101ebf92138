"""Least squares for Y = A X V, alternating between A and V."""

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction.gauss_newton import NOISE_FLOOR, Fit
from minrank.prediction.linalg import least_squares

_MOST_STEPS, _POWER_STEPS = 200, 20


def fit_fixed_operator(x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"]) -> Fit:
    """The fit's `information` is n x n: the rows of A are independent and share it."""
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
    for _ in range(_MOST_STEPS):
        values = x @ value
        operator = least_squares(values.mT, y.mT).T
        residual = y - operator @ values
        previous, loss = loss, residual.square().mean().item()
        if converged := (previous - loss) * y.numel() < 0.1 * max(loss, floor):
            break
        value = least_squares(operator @ x, y)
    factor, failed = torch.linalg.cholesky_ex(torch.einsum("sie,sje->ij", values, values))
    return Fit(
        kernel=operator,
        value=value,
        residual=residual,
        parameters=parameters,
        converged=converged and not failed,
        information=factor,
    )
