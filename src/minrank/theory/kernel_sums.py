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
# A normaliser of exp(-40) has a square that float32 still holds.
_SAFE_SPREAD = 40.0


class _Largest(torch.autograd.Function):
    """The largest entry. Under vmap it is the largest of any run, so that code can branch on it."""

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.max()

    @staticmethod
    def setup_context(ctx: object, inputs: object, output: object) -> None:
        """It takes no gradient."""

    @staticmethod
    def vmap(info: object, in_dims: object, x: Tensor) -> tuple[Tensor, None]:
        return _Largest.apply(x), None


def kernel_sums(q: Features, k: Features, v: Values, causal: bool) -> Values:
    if not causal:
        return (q @ k.mT) @ v if q.shape[-2] <= _SHORT else q @ (k.mT @ v)
    n = q.shape[-2]
    if n <= _CHUNK:
        return (q @ k.mT).tril() @ v
    q, k, v = (_in_chunks(part) for part in (q, k, v))
    sketches = (k.mT @ v)[..., :-1, :, :].cumsum(-3)
    earlier = torch.nn.functional.pad(sketches, (0, 0, 0, 0, 1, 0))
    return ((q @ k.mT).tril() @ v + q @ earlier).flatten(-3, -2)[..., :n, :]


def _in_chunks(x: Float[Tensor, "... n k"]) -> Float[Tensor, "... chunks chunk k"]:
    if short := -x.shape[-2] % _CHUNK:
        x = torch.nn.functional.pad(x, (0, 0, 0, short))
    return x.unflatten(-2, (-1, _CHUNK))


def pairwise_means(q: Features, k: Features, v: Values) -> Values:
    """Take the features' logarithms, and return each query's sum divided by its normaliser.

    That is one softmax over every key's every feature. It is quadratic, so it suits very few tokens.
    """
    terms = q.unsqueeze(-2) + k.unsqueeze(-3)
    weights = terms.flatten(-2).softmax(-1).view_as(terms).sum(-1, keepdim=True)
    return (weights * v.unsqueeze(-3)).sum(-2)


def log_kernel_sums(q: Features, k: Features, v: Values, causal: bool) -> Values:
    """Take the features' logarithms, and scale each query's sum so that its largest term is near v_j.

    Nothing overflows, and no normaliser underflows, however far apart the logarithms are.
    """
    peak = k.detach().amax(-2, keepdim=True)
    # Every causal query sees the first key. If no later one dwarfs it, one scale serves them all.
    if not causal or _Largest.apply(peak - k.detach()[..., :1, :]) < _SAFE_SPREAD:
        q = q + peak
        return kernel_sums(
            (q - q.detach().amax(-1, keepdim=True)).exp(), (k - peak).exp(), v, causal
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
