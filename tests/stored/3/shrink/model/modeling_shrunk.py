"""Causal language models whose attention keeps a smaller key-value cache.

`minrank shrink` saves this file beside the weights. It needs only torch and transformers:

    AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)

Each model is the stock one with its attention replaced. `config.shrunk_layers` gives the sizes.
A cache layer holds tensors of shape (batch, 1, tokens, numbers), with all heads end to end.
In shapes, b is the batch, n the new tokens, m the cached and new tokens, and d a head's full size.
"""

import functools
from collections.abc import Callable
from copy import deepcopy
from itertools import accumulate
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import dropout, pad, scaled_dot_product_attention

_NO_POSITIONS = (
    "This cache was built or sliced by hand, so the positions of its tokens are unknown. Pass the "
    "one that the model returned, and change it by its own methods, such as crop."
)


class ShrunkAttention(nn.Module):
    """The base of both kinds. A *unit* is a key-value head with its group of query heads."""

    def __init__(self, model: Any, original: Any) -> None:
        super().__init__()
        self.config = config = model.config
        self.layer_idx, self.scaling = original.layer_idx, original.scaling
        self.width, self.heads = config.hidden_size, config.num_attention_heads
        self.units = getattr(config, "num_key_value_heads", None) or self.heads
        self.groups = self.heads // self.units
        self.size = getattr(original, "head_dim", None) or original.head_size
        self.dropout = getattr(config, "attention_dropout", getattr(config, "attn_pdrop", 0.0))
        self.output_dropout = getattr(config, "resid_pdrop", 0.0)
        self.q_norm = getattr(original, "q_norm", None)
        self.k_norm = getattr(original, "k_norm", None)
        self.angles: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        if (rotary := getattr(model.base_model, "rotary_emb", None)) is not None:
            # Gemma 3 rotates its local and its global layers at different rates.
            by_type = config.model_type.endswith("gemma3_text")
            options = {"layer_type": original.layer_type} if by_type else {}
            self.angles = functools.partial(rotary, **options)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        position_ids: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, Tensor | None]:
        # The cache's keyword differs between families, and between releases.
        cache = next((x for x in others.values() if isinstance(x, transformers.Cache)), None)
        mixed, weights = self.mix(
            hidden_states, attention_mask, cache, position_embeddings, position_ids
        )
        return dropout(
            self.get_submodule("output")(mixed), self.output_dropout, self.training
        ), weights

    def mix(
        self, x: Tensor, mask: Tensor | None, cache: Any, angles: Any, positions: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Return the heads' outputs end to end, (b, n, numbers), and the weights if it has them."""
        raise NotImplementedError

    def by_head(self, x: Tensor, norm: nn.Module | None = None) -> Tensor:
        """(b, n, heads * d) -> (b, heads, n, d)"""
        x = x.unflatten(-1, (-1, self.size)).transpose(1, 2)
        return x if norm is None else norm(x)

    def remember(self, cache: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """(b, n, numbers) -> (b, m, numbers)"""
        if cache is None:
            return keys, values
        keys, values = cache.update(keys[:, None], values[:, None], self.layer_idx)
        return keys[:, 0], values[:, 0]

    def weigh(self, scores: Tensor, mask: Tensor | None) -> Tensor:
        """Turn scores of shape (b, heads, n, m) into attention weights."""
        scores = scores * self.scaling
        n, m = scores.shape[-2:]
        if mask is None and n > 1:
            mask = torch.ones(n, m, dtype=torch.bool, device=scores.device).tril()
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
        elif mask is not None:
            scores = (scores + mask).clamp(min=torch.finfo(scores.dtype).min)
        weights = scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))
        return dropout(weights.to(scores.dtype), self.dropout, self.training)

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Ordinary attention, from (b, heads, n, size) and twice (b, units, m, size)."""
        if self.groups > 1:
            keys, values = (x.repeat_interleave(self.groups, 1) for x in (keys, values))
        if self.config._attn_implementation == "eager":
            weights = self.weigh(queries @ keys.mT, mask)
            return weights @ values, weights
        rate = self.dropout if self.training else 0.0
        causal = mask is None and queries.shape[2] > 1
        mixed = scaled_dot_product_attention(
            queries, keys, values, mask, rate, is_causal=causal, scale=self.scaling
        )
        return mixed, None


class HeadAttention(ShrunkAttention):
    """Each unit has its own key size and value size.

    Without rotation, the keys' projection is folded into `query` and `key`. With it, that has to
    follow the rotation, and stays as `query_cut` and `key_cut`.
    """

    def __init__(self, model: Any, original: Any, keys: list[int], values: list[int]) -> None:
        super().__init__(model, original)
        self.key_sizes, self.value_sizes = keys, values
        self.sizes = {"keys": keys, "values": values}
        key_width = sum(keys) if self.angles is None else self.units * self.size
        self.query = nn.Linear(self.width, self.groups * key_width)
        self.key = nn.Linear(self.width, key_width)
        self.value = nn.Linear(self.width, sum(values))
        self.output = nn.Linear(self.groups * sum(values), self.width)
        if self.angles is not None:
            self.query_cut = nn.Parameter(torch.zeros(sum(keys), self.size))
            self.key_cut = nn.Parameter(torch.zeros(sum(keys), self.size))
            self.key_shift = nn.Parameter(torch.zeros(sum(keys)))

    def mix(
        self, x: Tensor, mask: Tensor | None, cache: Any, angles: Any, positions: Any
    ) -> tuple[Tensor, Tensor | None]:
        queries, keys = self._queries_and_keys(x, angles)
        keys, values = self.remember(cache, keys, self.value(x))
        attend = self._attend_in_place if x.shape[1] == 1 else self._attend_padded
        by_unit, weights = attend(queries, keys, values, mask)
        return torch.cat([own.transpose(1, 2).flatten(2) for own in by_unit], -1), weights

    def _queries_and_keys(self, x: Tensor, angles: Any) -> tuple[list[Tensor], Tensor]:
        """Return each unit's queries, (b, groups, n, its key size), and all keys end to end."""
        if self.angles is None:
            parts = self.query(x).split([self.groups * size for size in self.key_sizes], -1)
            return [p.unflatten(-1, (self.groups, -1)).transpose(1, 2) for p in parts], self.key(x)
        queries = rotate(self.by_head(self.query(x), self.q_norm), *angles).split(self.groups, 1)
        keys = rotate(self.by_head(self.key(x), self.k_norm), *angles).unbind(1)
        query_cuts, key_cuts = (c.split(self.key_sizes) for c in (self.query_cut, self.key_cut))
        narrow = torch.cat([k @ cut.T for k, cut in zip(keys, key_cuts, strict=True)], -1)
        return (
            [q @ cut.T for q, cut in zip(queries, query_cuts, strict=True)],
            narrow + self.key_shift.to(narrow.dtype),
        )

    def _attend_padded(
        self, queries: list[Tensor], keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """For many tokens: pad the heads to one size, which the fused kernels need."""
        widest = max(*self.key_sizes, *self.value_sizes)

        def join(parts: Any) -> Tensor:
            return torch.cat([pad(part, (0, widest - part.shape[-1])) for part in parts], 1)

        mixed, weights = self.attend(
            join(queries),
            join(keys[:, None].split(self.key_sizes, -1)),
            join(values[:, None].split(self.value_sizes, -1)),
            mask,
        )
        by_unit = zip(mixed.split(self.groups, 1), self.value_sizes, strict=True)
        return [own[..., :size] for own, size in by_unit], weights

    def _attend_in_place(
        self, queries: list[Tensor], keys: Tensor, values: Tensor, mask: Tensor | None
    ) -> tuple[list[Tensor], Tensor | None]:
        """For one token: read the cache as it lies. A query is zero outside its own unit's keys."""
        total = keys.shape[-1]
        places = zip(queries, accumulate(self.key_sizes), strict=True)
        wide = torch.cat(
            [pad(q[:, :, 0], (end - q.shape[-1], total - end)) for q, end in places], 1
        )
        weights = self.weigh((wide @ keys.mT)[:, :, None], mask)
        mixed = (weights[:, :, 0] @ values)[:, :, None].split(self.groups, 1)
        by_unit = zip(mixed, self.value_sizes, accumulate(self.value_sizes), strict=True)
        return [own[..., end - size : end] for own, size, end in by_unit], weights


class LatentAttention(ShrunkAttention):
    """The layer caches one short vector for each token, the *latent*, and rebuilds keys from it.

    With `parts="both"` it rebuilds the values too, and the cache's `values` are empty.
    """

    def __init__(self, model: Any, original: Any, latent: int, parts: str) -> None:
        super().__init__(model, original)
        self.sizes = {"latent": latent, "parts": parts}
        self.both, joined = parts == "both", self.units * self.size
        self.query = nn.Linear(self.width, self.heads * self.size)
        if self.k_norm is not None:
            # A norm is not linear, so the keys' part of the latent cannot be folded into `down`.
            self.key = nn.Linear(self.width, joined)
            self.key_down = nn.Linear(joined, latent)
        if self.k_norm is None or self.both:
            self.down = nn.Linear(self.width, latent)
        self.key_up = nn.Linear(latent, joined)
        self.value = nn.Linear(latent if self.both else self.width, joined)
        self.output = nn.Linear(self.heads * self.size, self.width)
        # Layers of one type rotate alike, so the first of them keeps the positions for all.
        types = getattr(self.config, "layer_types", None)
        self.first_alike = types.index(types[self.layer_idx]) if types else 0
        rope = str(getattr(getattr(model.base_model, "rotary_emb", None), "rope_type", ""))
        self.rotation_changes = "dynamic" in rope or "longrope" in rope

    def mix(
        self, x: Tensor, mask: Tensor | None, cache: Any, angles: Any, positions: Any
    ) -> tuple[Tensor, Tensor | None]:
        latent, key_angles = self._latent(x), angles
        if self.angles is not None and cache is not None:
            key_angles = self._cached_angles(x, cache, angles, positions)
        latent, values = self.remember(
            cache, latent, latent[..., :0] if self.both else self.value(x)
        )
        queries = self.by_head(self.query(x), self.q_norm)
        keys = None
        if self.angles is not None:
            if cache is not None and key_angles[0].shape[:2] != latent.shape[:2]:
                raise ValueError(_NO_POSITIONS)
            queries = rotate(queries, *angles)
            keys = rotate(self.by_head(self.key_up(latent)), *key_angles)
        if x.shape[1] == 1 and not self.training:
            mixed, weights = self._attend_in_place(queries, keys, latent, values, mask)
            return mixed.flatten(1)[:, None], weights
        keys = self.by_head(self.key_up(latent)) if keys is None else keys
        values = self.by_head(self.value(latent) if self.both else values)
        mixed, found = self.attend(queries, keys, values, mask)
        return mixed.transpose(1, 2).flatten(2), found

    def _cached_angles(self, x: Tensor, cache: Any, angles: Any, positions: Tensor) -> Any:
        """Return the rotation that each cached and new token had when it came in."""
        assert self.angles is not None
        if self.layer_idx == self.first_alike:
            # Where the rotation changes with the length, a position does not tell it.
            new = torch.cat(angles, -1) if self.rotation_changes else positions[..., None]
            kept = remember_positions(cache, self.layer_idx, new.expand(len(x), -1, -1))
            cache.layers[self.layer_idx].seen = kept
        kept = cache.layers[self.first_alike].seen.to(x.device)
        return kept.chunk(2, -1) if self.rotation_changes else self.angles(x, kept[..., 0])

    def _latent(self, x: Tensor) -> Tensor:
        if self.k_norm is None:
            return self.down(x)
        latent = self.key_down(self.by_head(self.key(x), self.k_norm).transpose(1, 2).flatten(2))
        return latent + self.down(x) if self.both else latent

    def _attend_in_place(
        self,
        queries: Tensor,
        keys: Tensor | None,
        latent: Tensor,
        values: Tensor,
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """For one token: move the query to the latent, and expand only the mixed latent.

        Rotation stands between a query and the latent, so rotary `keys` come already expanded.
        """
        grouped = (self.units, self.groups)
        queries = queries[:, :, 0].unflatten(1, grouped)
        if keys is None:
            # The keys' bias moves all scores alike.
            up = self.key_up.weight.unflatten(0, (self.units, -1))
            scores = torch.einsum("bugd,udr->bugr", queries, up).flatten(1, 2) @ latent.mT
        else:
            scores = (queries @ keys.mT).flatten(1, 2)
        weights = self.weigh(scores[:, :, None], mask)
        if not self.both:
            mixed = (
                (weights[:, :, 0] @ values).unflatten(1, grouped).unflatten(-1, (self.units, -1))
            )
            return torch.einsum("bugud->bugd", mixed), weights
        mixed = (weights[:, :, 0] @ latent).unflatten(1, grouped)
        up = self.value.weight.unflatten(0, (self.units, -1))
        bias = self.value.bias.view(self.units, 1, -1)
        return torch.einsum("bugr,udr->bugd", mixed, up) + bias, weights


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary positions to (b, heads, n, d). GPT-NeoX rotates only the start of a head."""
    size = cos.shape[-1]
    first, second = x[..., :size].chunk(2, -1)
    turned = x[..., :size] * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
    turned = turned.to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)


class WithPositions:
    """Mixed into a layer of a cache, it keeps `positions`: a second layer, with the same slots.

    They stay out of the layer's own tensors, whose dtype could not hold them. So all that reorders
    or crops those tensors has to be passed on.
    """

    positions: Any

    def _on_both(self, name: str, *arguments: Any, **options: Any) -> None:
        getattr(super(), name)(*arguments, **options)
        getattr(self.positions, name)(*arguments, **options)

    def reset(self) -> None:
        self._on_both("reset")

    def crop(self, *arguments: Any, **options: Any) -> None:
        self._on_both("crop", *arguments, **options)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._on_both("reorder_cache", beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._on_both("batch_repeat_interleave", repeats)

    def batch_select_indices(self, indices: Tensor) -> None:
        self._on_both("batch_select_indices", indices)

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank_layer, (type(self).__bases__[1],), vars(self)


@functools.cache
def _with_positions(stock: type) -> Any:
    return type(stock.__name__, (WithPositions, stock), {"_layer_type": None})


def _blank_layer(stock: type) -> Any:
    return object.__new__(_with_positions(stock))


def remember_positions(cache: Any, index: int, new: Tensor) -> Tensor:
    """(b, n, numbers) -> (b, m, numbers), slot by slot as layer `index` is about to give latents."""
    while len(cache.layers) <= index:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    if not isinstance(layer, WithPositions):
        if layer.get_seq_length():
            raise ValueError(_NO_POSITIONS)
        # A quantised layer would round them.
        exact = not hasattr(layer, "nbits")
        stock, layer = layer, _blank_layer(type(layer))
        vars(layer).update(vars(stock))
        layer.positions = deepcopy(stock) if exact else transformers.DynamicLayer()
        cache.layers[index] = layer
    if hasattr(layer, "record_past"):
        layer.positions.record_past = layer.record_past
    return layer.positions.update(new[:, None], new[:, None, :, :0])[0][:, 0]


def build_layer(model: Any, original: Any, sizes: dict[str, Any]) -> ShrunkAttention:
    kind = LatentAttention if "latent" in sizes else HeadAttention
    return kind(model, original, **sizes)


class Shrunk:
    """Put before a stock model among the bases of a class, it replaces that model's attention."""

    _auto_class: Any = "AutoModelForCausalLM"
    _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = False

    def __init__(self: Any, config: Any) -> None:
        super().__init__(config)  # type: ignore[call-arg]
        self.loss_type = "ForCausalLM"
        stock = [(k, v) for k, v in self.named_modules() if type(v).__name__.endswith("Attention")]
        for (name, original), sizes in zip(stock, config.shrunk_layers, strict=True):
            self.set_submodule(name, build_layer(self, original, sizes))

    def _get_static_cache_init_shape(self) -> None:
        """Make `generate` size a static cache by the first keys that it gets, not by the config."""


class ShrunkGPT2Config(transformers.GPT2Config):
    model_type, _auto_class = "shrunk_gpt2", "AutoConfig"


class ShrunkGPT2LMHeadModel(Shrunk, transformers.GPT2LMHeadModel):
    config_class = ShrunkGPT2Config


class ShrunkOPTConfig(transformers.OPTConfig):
    model_type, _auto_class = "shrunk_opt", "AutoConfig"


class ShrunkOPTForCausalLM(Shrunk, transformers.OPTForCausalLM):
    config_class = ShrunkOPTConfig


class ShrunkGPTNeoXConfig(transformers.GPTNeoXConfig):
    model_type, _auto_class = "shrunk_gpt_neox", "AutoConfig"


class ShrunkGPTNeoXForCausalLM(Shrunk, transformers.GPTNeoXForCausalLM):
    config_class = ShrunkGPTNeoXConfig


class ShrunkLlamaConfig(transformers.LlamaConfig):
    model_type, _auto_class = "shrunk_llama", "AutoConfig"


class ShrunkLlamaForCausalLM(Shrunk, transformers.LlamaForCausalLM):
    config_class = ShrunkLlamaConfig


class ShrunkMistralConfig(transformers.MistralConfig):
    model_type, _auto_class = "shrunk_mistral", "AutoConfig"


class ShrunkMistralForCausalLM(Shrunk, transformers.MistralForCausalLM):
    config_class = ShrunkMistralConfig


class ShrunkQwen2Config(transformers.Qwen2Config):
    model_type, _auto_class = "shrunk_qwen2", "AutoConfig"


class ShrunkQwen2ForCausalLM(Shrunk, transformers.Qwen2ForCausalLM):
    config_class = ShrunkQwen2Config


class ShrunkQwen3Config(transformers.Qwen3Config):
    model_type, _auto_class = "shrunk_qwen3", "AutoConfig"


class ShrunkQwen3ForCausalLM(Shrunk, transformers.Qwen3ForCausalLM):
    config_class = ShrunkQwen3Config


class ShrunkGemma3TextConfig(transformers.Gemma3TextConfig):
    model_type, _auto_class = "shrunk_gemma3_text", "AutoConfig"


class ShrunkGemma3ForCausalLM(Shrunk, transformers.Gemma3ForCausalLM):
    config_class = ShrunkGemma3TextConfig


MODELS: dict[str, Any] = {
    model.config_class.model_type: model
    for model in (
        ShrunkGPT2LMHeadModel,
        ShrunkOPTForCausalLM,
        ShrunkGPTNeoXForCausalLM,
        ShrunkLlamaForCausalLM,
        ShrunkMistralForCausalLM,
        ShrunkQwen2ForCausalLM,
        ShrunkQwen3ForCausalLM,
        ShrunkGemma3ForCausalLM,
    )
}
