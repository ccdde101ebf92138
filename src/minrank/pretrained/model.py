"""A model under audit, seen as layers of heads."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.pretrained.families import Architecture, architecture_of

_SAMPLED_WEIGHTS = 256


@dataclass(frozen=True, kw_only=True)
class AuditedModel:
    name: str
    model: Any
    family: Architecture
    layers: list[Any]
    """The self-attention modules, in order."""
    heads: int
    key_heads: int
    head_size: int
    notes: tuple[str, ...] = ()
    """What a saved copy of it would lack."""

    @classmethod
    def of(cls, model: Any, name: str) -> "AuditedModel":
        if not hasattr(model, "set_attn_implementation"):
            raise MinrankError(f"Expected a transformers model, and got a {type(model).__name__}.")
        family = architecture_of(name, model.config.to_dict())
        layers = [m for m in model.modules() if type(m).__name__ == family.attention]
        if not layers:
            raise MinrankError(f"{name} has no {family.attention} layer, so it is not supported.")
        (queries, _), (keys, _) = family.score_weights(layers[0])
        return cls(
            name=name,
            model=model,
            family=family,
            layers=layers,
            heads=len(queries),
            key_heads=len(keys),
            head_size=queries.shape[1],
        )

    @property
    def longest_context(self) -> int:
        return int(self.model.config.max_position_embeddings) - self.family.unused_positions

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.model.parameters())

    def weight_moments(self) -> tuple[Float[Tensor, "layers heads d d"], Tensor]:
        """Return W W^T for queries and for keys: their covariances, were the inputs white."""
        queries: list[Tensor] = []
        keys: list[Tensor] = []
        for layer in self.layers:
            for moments, (weight, _) in zip(
                (queries, keys), self.family.score_weights(layer), strict=True
            ):
                weight = weight.cpu().double()
                moments.append(weight @ weight.mT)
        return torch.stack(queries), torch.stack(keys)

    def sample(self) -> Float[Tensor, "layers k"]:
        """Return a few key weights: enough to know the model again, in any precision."""
        weights = (self.family.score_weights(layer)[1][0].flatten() for layer in self.layers)
        return torch.stack(
            [w[:: max(1, len(w) // _SAMPLED_WEIGHTS)].cpu().float() for w in weights]
        )

    def digest(self) -> str:
        config = {k: v for k, v in self.model.config.to_dict().items() if not k.startswith("_")}
        digest = hashlib.sha256(repr(sorted(config.items())).encode())
        for weight in self.model.parameters():
            digest.update(weight.detach().cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def describe(self) -> dict[str, Any]:
        return {
            "checkpoint": self.name,
            "type": self.model.config.model_type,
            "causal": self.family.causal,
            "rotary": self.family.rotary,
            "layers": len(self.layers),
            "heads": self.heads,
            "key_heads": self.key_heads,
            "head_size": self.head_size,
            "parameters": self.model.num_parameters(),
            "sha256": self.digest(),
        }
