"""The supported architectures, and a model seen as layers of heads.

A new family of models is one entry in `FAMILIES`.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from minrank.data.batches import bytes_of
from minrank.errors import MinrankError

Affine = tuple[Float[Tensor, "heads d width"], Float[Tensor, "heads d"]]
"""A weight and a bias, by head."""
WeightReader = Callable[[Any], tuple[Affine, ...]]

ANY_MODEL = "To narrow the heads of any other model, use `minrank shrink data=FILE rank=SIZE`."

_SAMPLED_WEIGHTS = 256


@dataclass(frozen=True, kw_only=True)
class Architecture:
    attention: str
    """The class name of its self-attention."""
    weights: WeightReader
    """Returns the maps to queries, keys and (in a causal model) values, before norm and rotation."""
    output: str = "o_proj"
    """The part of a causal model's attention that joins the heads."""
    gain: Callable[[Any], Tensor] | None = None
    """Returns the gain of `q_norm` or `k_norm`, where each head's queries and keys have a norm."""
    causal: bool = True
    rotary: bool = False
    unused_positions: int = 0

    def score_weights(self, module: Any) -> tuple[Affine, Affine]:
        """Return the queries' and the keys' maps, up to a factor that depends on the token."""
        queries, keys, *_ = self.weights(module)
        if self.gain is None:
            return queries, keys
        return _times(queries, self.gain(module.q_norm)), _times(keys, self.gain(module.k_norm))

    def output_weights(self, module: Any) -> tuple[Float[Tensor, "width joined"], Tensor]:
        part = getattr(module, self.output)
        # GPT-2's own kind of linear layer stores its weight transposed.
        weight = part.weight if isinstance(part, nn.Linear) else part.weight.T
        return _with_bias(weight, part.bias)


def _with_bias(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return weight.detach(), weight.new_zeros(len(weight)) if bias is None else bias.detach()


def _by_head(weight: Tensor, bias: Tensor | None, size: int) -> Affine:
    weight, bias = _with_bias(weight, bias)
    return weight.unflatten(0, (-1, size)), bias.unflatten(0, (-1, size))


def _times(affine: Affine, gain: Tensor) -> Affine:
    weight, bias = affine
    return weight * gain.detach()[:, None], bias * gain.detach()


def _separate(*names: str, size: str) -> WeightReader:
    def weights(module: Any) -> tuple[Affine, ...]:
        parts = [getattr(module, name) for name in names]
        return tuple(_by_head(part.weight, part.bias, getattr(module, size)) for part in parts)

    return weights


_llama = _separate("q_proj", "k_proj", "v_proj", size="head_dim")
_bert = _separate("query", "key", size="attention_head_size")


def _gpt2(module: Any) -> tuple[Affine, ...]:
    """One transposed matrix holds all queries, then all keys, then all values."""
    weight, bias = _by_head(module.c_attn.weight.T, module.c_attn.bias, module.head_dim)
    return tuple(zip(weight.chunk(3), bias.chunk(3), strict=True))


def _neox(module: Any) -> tuple[Affine, ...]:
    """One matrix holds each head's query, key and value in turn."""
    fused = module.query_key_value
    weight, bias = _by_head(fused.weight, fused.bias, module.head_size)
    return tuple((weight[part::3], bias[part::3]) for part in range(3))


_GEMMA = Architecture(
    attention="Gemma3Attention", weights=_llama, gain=lambda norm: 1 + norm.weight, rotary=True
)

FAMILIES = {
    "gpt2": Architecture(attention="GPT2Attention", weights=_gpt2, output="c_proj"),
    "opt": Architecture(attention="OPTAttention", weights=_llama, output="out_proj"),
    "gpt_neox": Architecture(
        attention="GPTNeoXAttention", weights=_neox, output="dense", rotary=True
    ),
    "llama": Architecture(attention="LlamaAttention", weights=_llama, rotary=True),
    "mistral": Architecture(attention="MistralAttention", weights=_llama, rotary=True),
    "qwen2": Architecture(attention="Qwen2Attention", weights=_llama, rotary=True),
    "qwen3": Architecture(
        attention="Qwen3Attention", weights=_llama, gain=lambda norm: norm.weight, rotary=True
    ),
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
    "bert": Architecture(attention="BertSelfAttention", weights=_bert, causal=False),
    "distilbert": Architecture(
        attention="DistilBertSelfAttention",
        weights=_separate("q_lin", "k_lin", size="attention_head_size"),
        causal=False,
    ),
    "roberta": Architecture(
        attention="RobertaSelfAttention", weights=_bert, causal=False, unused_positions=2
    ),
    "xlm-roberta": Architecture(
        attention="XLMRobertaSelfAttention", weights=_bert, causal=False, unused_positions=2
    ),
}


def architecture_of(name: str, config: dict[str, Any]) -> Architecture:
    """Return the family of a model with this config, or refuse it."""
    kind = config.get("model_type")
    supported = f"The supported types are {', '.join(FAMILIES)}."
    if str(kind).startswith("shrunk_"):
        raise MinrankError(
            f"{name} is already shrunk. Give the original checkpoint, or open this one with "
            "minrank.load_pretrained."
        )
    if not isinstance(kind, str) or kind not in FAMILIES:
        what = f"has model type {kind}, which is not supported" if kind else "names no model_type"
        remote = " Its own code is never run." if config.get("auto_map") else ""
        other = "" if remote or not kind else f" {ANY_MODEL}"
        raise MinrankError(f"{name} {what}.{remote} {supported}{other}")
    family = FAMILIES[kind]
    for feature, present in (
        ("remote code, which is never run", "AutoModel" in str(config.get("auto_map"))),
        ("quantised weights", config.get("quantization_config")),
        ("cross-attention", config.get("add_cross_attention")),
        ("bidirectional attention", config.get("use_bidirectional_attention")),
        ("is_decoder set", config.get("is_decoder") and not family.causal),
        ("relative positions", str(config.get("position_embedding_type")).startswith("relative")),
    ):
        if present:
            raise MinrankError(
                f"{name} is a {kind} model with {feature}. That is not supported: "
                f"give a plain {kind} checkpoint."
            )
    return family


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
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
    def of(cls, model: Any, name: str) -> "LoadedModel":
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

    def require_finite(self, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise MinrankError(
                f"{self.name} gives numbers that are not finite. Use dtype=float32, and check "
                "its weights."
            )

    def weight_moments(self) -> tuple[Float[Tensor, "layers heads d d"], Tensor]:
        """Return W W^T for queries and for keys: their covariances, were the inputs white."""
        moments = []
        for maps in zip(*map(self.family.score_weights, self.layers), strict=True):
            weights = (weight.cpu().double() for weight, _ in maps)
            moments.append(torch.stack([weight @ weight.mT for weight in weights]))
        return moments[0], moments[1]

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
            digest.update(bytes_of(weight).data)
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
