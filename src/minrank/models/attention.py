"""One layer of attention whose kernel K = W_Q W_K^T has rank at most `rank`."""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.limits import Count, Positive
from minrank.models.base import Model
from minrank.tasks.base import Signature
from minrank.theory.attention import linear_mixer, softmax_mixer
from minrank.theory.spectra import RANK_MEASURES, factored_singular_values


class Attention(Model):
    """The sum over heads of mix(X W_Q (X W_K)^T) X V.

    Every head has values as wide as the output, so `rank` limits only where it can look.
    """

    key_bias = True

    def __init__(
        self,
        *,
        signature: Signature,
        rank: int,
        heads: Count = 1,
        causal: bool | None = None,
        bias: bool | None = None,
        init_scale: Positive = 0.01,
    ) -> None:
        super().__init__(signature=signature, rank=rank)
        self.heads = heads
        self.causal = signature.causal if causal is None else causal
        bias = signature.affine if bias is None else bias
        self.query, self.key, self.value = (
            _small_linear(signature.input_size, heads * size, bias and used, init_scale)
            for size, used in ((rank, True), (rank, self.key_bias), (signature.output_size, True))
        )
        self.offset = nn.Parameter(torch.zeros(signature.output_size)) if bias else None

    def mix(self, scores: Tensor) -> Tensor:
        raise NotImplementedError

    def mixer(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b heads n n"]:
        return self.mix(self._by_head(self.query(x)) @ self._by_head(self.key(x)).mT)

    def forward(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n e"]:
        y = self.mixer(x) @ self._by_head(self.value(x))
        y = y.sum(-3) if self.heads > 1 else y.squeeze(-3)
        return y if self.offset is None else y + self.offset

    def kernel_spectrum(self) -> Float[Tensor, "heads k"]:
        query, key = (
            self._by_head(m.weight.detach().T.cpu().double()) for m in (self.query, self.key)
        )
        return factored_singular_values(query, key)

    def activations(self) -> int:
        return self.heads * super().activations()

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        spectrum = self.kernel_spectrum()
        return {name: measure(spectrum).max().item() for name, measure in RANK_MEASURES.items()}

    def _by_head(self, x: Float[Tensor, "... n heads*k"]) -> Float[Tensor, "... heads n k"]:
        return x.unflatten(-1, (self.heads, -1)).transpose(-2, -3)


class SoftmaxAttention(Attention):
    """softmax(X W_Q (X W_K)^T) X V."""

    # It would add the same number to a whole row of scores.
    key_bias = False

    def mix(self, scores: Tensor) -> Tensor:
        return softmax_mixer(scores, self.causal)


class LinearAttention(Attention):
    """(X W_Q) (X W_K)^T X V / seq_len."""

    def mix(self, scores: Tensor) -> Tensor:
        return linear_mixer(scores, self.causal)


def _small_linear(inputs: int, outputs: int, bias: bool, scale: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=scale)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
