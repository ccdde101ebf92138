"""Attention as a mixer: the matrix M(X) in the output M(X) X V, and the parts of its weight.

Kernel attention never forms that matrix. Its sums, for every query i over keys j of <q_i, k_j> v_j,
go through the sketch, the sum of k_j v_j^T, so their time and memory are linear in the length.
"""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Pairwise = Float[Tensor, "... n n"]
KeyMask = Bool[Tensor, "... 1 n"] | None
"""The positions that may be attended to, or None for all."""

_VECTOR_WIDTH = 16

FeatureRows = Float[Tensor, "... n r"]
Values = Float[Tensor, "... n v"]

ABSENT = -1e30
"""The logarithm of a zero feature. Minus infinity would turn differences into NaN."""

# Within a chunk, pairs are cheaper than the sketch. Pairs of logarithms cost a number per feature.
_CHUNK, _LOG_CHUNK = 64, 8
# Up to this length, the other order of the same two products is faster.
_SHORT = 8
# A normaliser of exp(-40) has a square that float32 still holds.
_SAFE_SPREAD = 40.0

LOCAL_REACH = 2
"""A key is local if it is at most this many tokens from its query."""

PARTS = ("sink", "local", "position", "content")


def softmax_mixer(scores: Pairwise, causal: bool, keys: KeyMask = None) -> Pairwise:
    """Return the softmax of each row. Scores carry no 1/sqrt(rank), so ranks nest exactly."""
    if keys is not None:
        # Finite, so that a padded position with nothing to see gets no NaN.
        scores = scores.masked_fill(~keys, torch.finfo(scores.dtype).min)
    if causal:
        scores = scores.masked_fill(_later(scores), -torch.inf)
    if scores.is_cpu and scores.shape[-1] < _VECTOR_WIDTH:
        # Rows shorter than a CPU's vector take five times as long as the same work across rows.
        return scores.movedim(-1, 0).softmax(0).movedim(0, -1).contiguous()
    return scores.softmax(-1)


def linear_mixer(scores: Pairwise, causal: bool, keys: KeyMask = None) -> Pairwise:
    """Return the scores divided by the sequence length."""
    if keys is not None:
        scores = scores.masked_fill(~keys, 0.0)
    if causal:
        scores = scores.masked_fill(_later(scores), 0.0)
    return scores / scores.shape[-1]


def _later(scores: Tensor) -> Tensor:
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


MIXERS = {"softmax": softmax_mixer, "linear_qk": linear_mixer}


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


def kernel_sums(q: FeatureRows, k: FeatureRows, v: Values, causal: bool) -> Values:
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
    if missing := -x.shape[-2] % _CHUNK:
        x = torch.nn.functional.pad(x, (0, 0, 0, missing))
    return x.unflatten(-2, (-1, _CHUNK))


def pairwise_means(q: FeatureRows, k: FeatureRows, v: Values) -> Values:
    """Take the features' logarithms, and return each query's sum divided by its normaliser.

    That is one softmax over every key's every feature. It is quadratic, so it suits very few tokens.
    """
    terms = q.unsqueeze(-2) + k.unsqueeze(-3)
    weights = terms.flatten(-2).softmax(-1).view_as(terms).sum(-1, keepdim=True)
    return (weights * v.unsqueeze(-3)).sum(-2)


def log_kernel_sums(q: FeatureRows, k: FeatureRows, v: Values, causal: bool) -> Values:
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


def split_attention(
    attention: Float[Tensor, "texts heads n n"], sinks: Sequence[int] = (0,)
) -> tuple[dict[str, Float[Tensor, "texts heads"]], Float[Tensor, "texts heads n n"]]:
    """Return each part's fraction of the weight, and the content part. The fractions sum to 1.

    Weight goes to the first part that fits: `local`; `sink`, on the given keys; `position`, as much
    of a weight as the other texts put in the same place on average; and `content`, the rest.

    >>> fractions, _ = split_attention(torch.eye(8).expand(2, 1, 8, 8))
    >>> fractions["local"].mean().item()
    1.0
    """
    texts, _, n, _ = attention.shape
    places = torch.arange(n, device=attention.device)
    local = (places[:, None] - places).abs() <= LOCAL_REACH
    sink = torch.isin(places, places[list(sinks)]) & ~local
    rest = attention * ~(local | sink)
    others = (rest.sum(0) - rest) / max(texts - 1, 1)
    content = (rest - others).clamp(min=0)
    # What is left of equal weights is rounding error, and would look like full rank.
    content = content * (content > 1e-5 * rest)
    parts = (attention * sink, attention * local, rest - content, content)
    return {k: part.sum((-1, -2)) / n for k, part in zip(PARTS, parts, strict=True)}, content
