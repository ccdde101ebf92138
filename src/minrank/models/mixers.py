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
    given_values: bool = False
    """Whether the inputs end in the values, which queries and keys then do not see."""


class Mixer(nn.Module):
    """Linear queries and keys of size `size`, and values. Subclasses say how they mix."""

    def __init__(self, shape: MixerShape, size: int, key_bias: bool = True) -> None:
        super().__init__()
        self.shape = shape
        seen = shape.inputs - shape.values * shape.given_values
        self.query, self.key = (_Linear(seen, size, shape, used) for used in (True, key_bias))
        self.value: nn.Module = (
            _GivenValues(shape) if shape.given_values else _Linear(seen, shape.values, shape, True)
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
            f"model.fixed_values needs one head with as many outputs as inputs, not {outputs} "
            f"and {inputs}. Leave it out."
        )
    return nn.Parameter(torch.eye(inputs), requires_grad=False)


class _Linear(nn.Linear):
    """Maps the first `inputs` columns to `outputs` numbers for each head."""

    def __init__(self, inputs: int, outputs: int, shape: MixerShape, bias: bool) -> None:
        super().__init__(inputs, shape.heads * outputs, bias=shape.bias and bias)
        nn.init.normal_(self.weight, std=shape.init_scale)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x if x.shape[-1] == self.in_features else x[..., : self.in_features])


class _GivenValues(nn.Module):
    def __init__(self, shape: MixerShape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, x: Tensor) -> Tensor:
        """Each head carries a share, so that their sum is on the scale of one value."""
        return x[..., -self.shape.values :].tile(self.shape.heads) / self.shape.heads
