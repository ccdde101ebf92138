"""The sums over keys in kernel attention, in time and memory linear in the length.

Each function returns, for every query i, the sum over keys j of <q_i, k_j> v_j. Tokens meet in the
sketch, the sum of k_j v_j^T, whose size does not depend on the length.
"""

import torch
from jaxtyping import Float
from torch import Tensor

Features = Float[Tensor, "... n r"]
Values = Float[Tensor, "... n v"]

ABSENT = -1e30
"""The logarithm of a zero feature. Minus infinity would turn differences into NaN."""

# Within a chunk, pairs are cheaper than the sketch. Pairs of logarithms cost a number per feature.
_CHUNK, _LOG_CHUNK = 64, 8
# Up to this length, the other order of the same two products is faster.
_SHORT = 8


def kernel_sums(q: Features, k: Features, v: Values, causal: bool) -> Values:
    if not causal:
        return (q @ k.mT) @ v if q.shape[-2] <= _SHORT else q @ (k.mT @ v)
    sketch = k.new_zeros(k.shape[-1], v.shape[-1])
    sums = []
    for qs, ks, vs in zip(*(part.split(_CHUNK, -2) for part in (q, k, v)), strict=True):
        sums.append(qs @ sketch + (qs @ ks.mT).tril() @ vs)
        sketch = sketch + ks.mT @ vs
    return torch.cat(sums, -2)


def log_kernel_sums(q: Features, k: Features, v: Values, causal: bool) -> Values:
    """Take the features' logarithms, and scale each query's sum so that its largest term is v_j.

    Nothing overflows, and a normaliser is at least 1, however far apart the logarithms are.
    """
    if not causal:
        peak = k.detach().amax(-2, keepdim=True)
        q = q + peak
        return kernel_sums(
            (q - q.detach().amax(-1, keepdim=True)).exp(), (k - peak).exp(), v, False
        )
    # The sketch is held relative to each feature's largest key so far: a later key must not set the
    # scale of an earlier query.
    sketch = k.new_zeros(k.shape[-1], v.shape[-1])
    peak = k.new_full((1, k.shape[-1]), ABSENT)
    sums = []
    chunks = list(zip(*(part.split(_LOG_CHUNK, -2) for part in (q, k, v)), strict=True))
    for index, (qs, ks, vs) in enumerate(chunks):
        later = k.new_full((ks.shape[-2], ks.shape[-2]), -torch.inf).triu(1)
        pairs, past = qs[..., None, :] + ks[..., None, :, :] + later[..., None], qs + peak
        top = torch.maximum(*(t.detach().amax(-1, keepdim=True) for t in (pairs.flatten(-2), past)))
        own = (pairs - top[..., None]).exp().sum(-1) @ vs
        sums.append((past - top).exp() @ sketch + own if index else own)
        if index + 1 < len(chunks):
            before, peak = peak, torch.maximum(peak, ks.detach().amax(-2, keepdim=True))
            sketch = (before - peak).exp().mT * sketch + (ks - peak).exp().mT @ vs
    return torch.cat(sums, -2)
