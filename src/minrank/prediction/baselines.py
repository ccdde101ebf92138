"""Other estimates of the rank, to compare the rank test with: the paper's, and a closed form."""

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction import Estimator
from minrank.prediction.descent import descend
from minrank.prediction.heads import Head
from minrank.prediction.layer import Fit, Layer, gaussian
from minrank.theory.spectra import RANK_MEASURES, energy_rank

WIDEST_BASELINE = 64
# The closed form solves systems of width^4 entries, so past this it runs only when it is asked for.
_WIDEST_QUICK = 32
_SETTLED, _MOST_STEPS, _MIXERS_MEASURED = 1e-4, 100, 64
_SMALLEST_WEIGHT = 0.02
_NUMBERS_AT_ONCE = 2**22


def other_estimates(
    x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"], fit: Fit, x_map: Tensor, wanted: Estimator
) -> dict[str, float | None]:
    """Return each by its name, for the data of one head in the user's units.

    `x_map` takes X to the units of `fit`.
    """
    layer = fit.layer
    if x.shape[-1] > WIDEST_BASELINE:
        return {}
    mixers = layer.weights(fit.kernels, slice(_MIXERS_MEASURED))
    width = layer.x.shape[-1]
    # From a random start, the paper's fit of linear data now and then ends in a poor minimum.
    start = x_map @ fit.heads[0].kernel[:width, :width] @ x_map.T
    if layer.mixer == "softmax" or not fit.heads[0].rank:
        start = gaussian(4, *start.shape)
    found: dict[str, float | None] = {
        **paper_estimates(x, y, layer.causal, start / start.norm()),
        "mixer_energy_rank": energy_rank(torch.linalg.svdvals(mixers)).mean().item(),
    }
    if layer.mixer == "softmax" and (x.shape[-1] <= _WIDEST_QUICK or wanted == "closed_form"):
        found["closed_form"] = closed_form_rank(x, y, layer.causal)
    return found


def paper_estimates(
    x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"], causal: bool, start: Float[Tensor, "d d"]
) -> dict[str, float]:
    """The paper's estimators, as we read them: fit linear attention, and measure its kernel."""
    x, y = ((array / array.square().mean().sqrt()).float() for array in (x, y))
    layer = Layer(x=x, y=y, mixer="linear_qk", causal=causal, biases=False, path=False)
    fit = Fit(layer, [Head.full(start)])
    fit = descend(fit, _SETTLED * y.numel(), patience=10, most_steps=_MOST_STEPS)
    spectrum = torch.linalg.svdvals(fit.heads[0].kernel)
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
    system = torch.einsum("sac,sbe->abec", off_span, _outer(x_mean, y_mean)).reshape(d * d, -1)
    target = torch.einsum("sac,scb->ab", off_span, _outer(x_mean, x_mean))
    unmix = torch.linalg.solve(system, target.flatten()).view(d, d)
    attention = 1 / n + (y @ unmix - x_mean[:, None]) @ inverse
    attention = attention.tril() if causal else attention

    weights = attention.square() * (attention > _SMALLEST_WEIGHT)
    logs = attention.clamp(min=_SMALLEST_WEIGHT).log()
    logs = logs - (weights * logs).sum(-1, keepdim=True) / weights.sum(-1, keepdim=True).clamp(
        min=1e-300
    )
    normal, size = x.new_zeros(d * d, d * d), max(1, _NUMBERS_AT_ONCE // (n * d * d))
    for tokens, own in zip(x.split(size), weights.split(size), strict=True):
        squares, sums = _outer(tokens, tokens).flatten(2), own @ tokens
        means = sums / own.sum(-1, keepdim=True).clamp(min=1e-300)
        covariances = own @ squares - _outer(sums, means).flatten(2)
        normal.addmm_(squares.flatten(0, 1).T, covariances.flatten(0, 1))
    normal = normal.view(d, d, d, d).transpose(1, 2).reshape(d * d, -1)
    moment = torch.einsum("sia,sib->ab", x, (weights * logs) @ x)
    return torch.linalg.solve(normal, moment.flatten()).view(d, d)


def _outer(left: Tensor, right: Tensor) -> Tensor:
    return left[..., :, None] * right[..., None, :]
