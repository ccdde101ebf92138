"""The paper's estimators, as we read them: fit linear attention, and measure the fitted kernel."""

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.prediction.gauss_newton import AttentionFit
from minrank.theory.spectra import RANK_MEASURES

_SETTLED = 1e-3


def paper_estimates(
    x: Float[Tensor, "s n d"], y: Float[Tensor, "s n e"], causal: bool
) -> dict[str, float]:
    x, y = (array / array.square().mean().sqrt() for array in (x, y))
    problem = AttentionFit(x, y, mixer="linear_qk", causal=causal, affine=False)
    spectrum = torch.linalg.svdvals(problem.run(lambda _, gain: gain < _SETTLED).kernel)
    return {name: measure(spectrum).item() for name, measure in RANK_MEASURES.items()}
