"""The layer in which tokens meet."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.errors import MinrankError
from minrank.models.encoders import Mask
from minrank.theory.spectra import factored_singular_values


@dataclass(frozen=True, kw_only=True)
class MixerShape:
    inputs: int
    values: int
    """The size of each head's values, which does not follow the rank."""
    rank: int
    heads: int
    causal: bool
    bias: bool
    init_scale: float


class Mixer(nn.Module):
    """Linear queries and keys of size `size`, and values. Subclasses say how they mix."""

    def __init__(self, shape: MixerShape, size: int, key_bias: bool = True) -> None:
        super().__init__()
        self.shape = shape
        self.query, self.key, self.value = (
            _linear(shape.inputs, shape.heads * outputs, shape.bias and used, shape.init_scale)
            for outputs, used in ((size, True), (size, key_bias), (shape.values, True))
        )

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n n"]:
        """Return the realised mixer M(X)."""
        raise NotImplementedError

    def forward(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n v"]:
        return self.matrix(x, mask) @ self.by_head(self.value(x))

    def kernel_spectrum(self) -> Float[Tensor, "heads k"]:
        """Return the singular values of W_Q W_K^T."""
        factors = (self.by_head(m.weight.detach().T.cpu().double()) for m in (self.query, self.key))
        return factored_singular_values(*factors)

    def by_head(self, x: Float[Tensor, "... n heads*k"]) -> Float[Tensor, "... heads n k"]:
        return x.unflatten(-1, (self.shape.heads, -1)).transpose(-2, -3)


class DenseMixer(Mixer):
    """mix(X W_Q (X W_K)^T), with all n x n scores."""

    def __init__(self, shape: MixerShape, mix: Callable[..., Tensor], key_bias: bool) -> None:
        super().__init__(shape, shape.rank, key_bias)
        self.mix = mix

    def matrix(self, x: Float[Tensor, "b n w"], mask: Mask) -> Float[Tensor, "b heads n n"]:
        scores = self.by_head(self.query(x)) @ self.by_head(self.key(x)).mT
        return self.mix(
            scores, self.shape.causal, None if mask is None else mask[..., None, None, :]
        )


def identity_values(inputs: int, outputs: int) -> nn.Parameter:
    if inputs != outputs:
        raise MinrankError(
            f"model.values=identity needs one head with as many outputs as inputs, not {outputs} "
            f"and {inputs}. Use model.values=learned."
        )
    return nn.Parameter(torch.eye(inputs), requires_grad=False)


def _linear(inputs: int, outputs: int, bias: bool, scale: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=scale)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
