"""Other estimates of the rank, to compare the rank test with: the paper's, and a closed form."""

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction.fits import AttentionFit, KroneckerSum, chunk_size, covariance_by_row, outer
from minrank.theory.spectra import RANK_MEASURES

_SETTLED = 1e-3

_SMALLEST_WEIGHT = 0.02


def paper_estimates(
    x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"], causal: bool
) -> dict[str, float]:
    """The paper's estimators, as we read them: fit linear attention, and measure its kernel."""
    x, y = (array / array.square().mean().sqrt() for array in (x, y))
    problem = AttentionFit(x, y, mixer="linear_qk", causal=causal, affine=False)
    spectrum = torch.linalg.svdvals(problem.run(lambda _, gain: gain < _SETTLED).kernel)
    return {name: measure(spectrum).item() for name, measure in RANK_MEASURES.items()}


def closed_form_rank(
    x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"], causal: bool
) -> int | None:
    """Return the rank of a softmax head with no iteration, or None unless n < d <= e.

    Recover V, then each row of attention, then K from the logarithms of those rows. Two halves of
    the data give two estimates, and their difference measures the noise.
    """
    (_, n, d), e = x.shape, y.shape[-1]
    if not n < d <= e:
        return None
    y = y @ torch.linalg.svd(y.flatten(0, 1), full_matrices=False).Vh[:d].T
    try:
        first, second = (_kernel(a, b, causal) for a, b in zip(x.chunk(2), y.chunk(2), strict=True))
        noise = torch.linalg.matrix_norm((first - second) / 2, ord=2)
        return int((torch.linalg.svdvals((first + second) / 2) > 2 * noise).sum())
    except torch.linalg.LinAlgError:
        return None


def _kernel(x: Tensor, y: Tensor, causal: bool) -> Tensor:
    _, n, d = x.shape
    x_mean, y_mean = x.mean(1), y.mean(1)
    centred = x - x_mean[:, None]
    inverse = torch.linalg.pinv(centred, rtol=1e-9)
    # Rows of attention sum to 1, so y V^-1 - mean(x) lies in the span of the centred tokens.
    off_span = torch.eye(d, dtype=x.dtype) - inverse @ centred
    system = torch.einsum("sac,sbe->abec", off_span, outer(x_mean, y_mean)).reshape(d * d, -1)
    target = torch.einsum("sac,scb->ab", off_span, outer(x_mean, x_mean))
    unmix = torch.linalg.solve(system, target.flatten()).view(d, d)
    attention = 1 / n + (y @ unmix - x_mean[:, None]) @ inverse
    attention = attention.tril() if causal else attention

    weights = attention.square() * (attention > _SMALLEST_WEIGHT)
    logs = attention.clamp(min=_SMALLEST_WEIGHT).log()
    logs = logs - (weights * logs).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(
        min=1e-300
    )
    normal, size = KroneckerSum(d, d), chunk_size(n, d)
    for tokens, own in zip(x.split(size), weights.split(size), strict=True):
        normal.add(outer(tokens, tokens), covariance_by_row(own, tokens))
    moment = torch.einsum("sia,sib->ab", x, (weights * logs) @ x)
    return torch.linalg.solve(normal.matrix(), moment.flatten()).view(d, d)
