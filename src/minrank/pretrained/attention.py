"""Projections that truncate a head, and the attention that applies them or lets heads be watched.

transformers hands it queries and keys after biases, norms and rotation, so it serves every family.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from minrank.pretrained.loading import transformers
from minrank.pretrained.model import LoadedModel
from minrank.theory.spectra import allot, roots, whitened_svd

Covariances = Float[Tensor, "layers heads d d"]
Ranks = Int[Tensor, "layers units"]
"""A unit is what has one projection: a query head, or a key head with all its queries."""
ByHead = Float[Tensor, "b heads n d"]
AttentionWatcher = Callable[[int, ByHead, ByHead, Tensor | None], None]
"""Takes the layer, its queries (times the scores' scale), its keys and its additive mask."""

_NAME = "minrank"


@dataclass(frozen=True, kw_only=True)
class Projections:
    """The score q . k becomes (q A_r) . ((k - centre) B_r), with the first r columns of A and B.

    Moving every key by `centre` changes no attention weight, and spares low precisions the mean.
    """

    queries: Float[Tensor, "layers units d d"]
    keys: Float[Tensor, "layers units d d"]
    centre: Float[Tensor, "layers units d"]
    singular_values: Float[Tensor, "layers units d"]

    def uniform(self, rank: int) -> Ranks:
        return torch.full(self.singular_values.shape[:2], rank)

    def allot(self, mean_rank: int) -> Ranks:
        """Give each unit one direction, and the rest to the largest singular values anywhere."""
        return allot(self.singular_values, mean_rank * self.singular_values[..., 0].numel())


def fit_projections(
    queries: Covariances, keys: Covariances, centre: Float[Tensor, "layers key_heads d"], units: int
) -> Projections:
    """Truncate Sq^1/2 Sk^1/2, which gives the least mean squared error in the scores.

    Heads that share a projection add their errors, and so pool their query covariances.
    """
    queries = queries.unflatten(1, (units, -1)).mean(2)
    keys, centre = (x.repeat_interleave(units // x.shape[1], 1) for x in (keys, centre))
    query_maps, key_maps, values = whitened_svd(queries, keys)
    return Projections(
        queries=query_maps.float().contiguous(),
        keys=key_maps.float().contiguous(),
        centre=centre.float().contiguous(),
        singular_values=values.float(),
    )


def kernel_spectrum(queries: Covariances, keys: Covariances) -> Float[Tensor, "layers heads d"]:
    """Return the singular values of Sq^1/2 Sk^1/2, for each query head."""
    keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
    return torch.linalg.svdvals(roots(queries, 0)[0] @ roots(keys, 0)[0])


class LayerTruncation(nn.Module):
    """One layer's projections, padded with zeros to its largest rank."""

    queries: Tensor
    keys: Tensor
    centre: Tensor
    kept: Tensor
    places: Tensor

    def __init__(
        self, fitted: Projections, layer: int, ranks: Int[Tensor, "units"], key_heads: int
    ) -> None:
        super().__init__()
        widest, total = int(ranks.max()), int(ranks.sum())
        used = torch.arange(widest) < ranks[:, None]
        self.units, self.key_heads, self.size = len(ranks), key_heads, fitted.keys.shape[-1]
        self.width = -(-total // key_heads)
        for name, tensor in {
            "queries": fitted.queries[layer, ..., :widest] * used[:, None],
            "keys": fitted.keys[layer, ..., :widest] * used[:, None],
            "centre": fitted.centre[layer, :, None],
            "kept": used.flatten().nonzero()[:, 0],
            # A padded place repeats a kept number, which then meets a zero in the query.
            "places": used.flatten().cumsum(0) - 1,
        }.items():
            self.register_buffer(name, tensor, persistent=False)

    def narrow_queries(self, queries: ByHead) -> ByHead:
        grouped = queries.float().unflatten(1, (self.units, -1))
        return (grouped @ self.queries.float()[:, None]).flatten(1, 2).to(queries.dtype)

    def narrow_keys(self, keys: ByHead) -> ByHead:
        centred = _repeat(keys, self.units).float() - self.centre
        return (centred @ self.keys.float()).to(keys.dtype)

    def pack(self, keys: ByHead) -> ByHead:
        """Lay unequal ranks end to end, in a shape that any cache takes: key heads x `width`."""
        flat = self.narrow_keys(keys).transpose(1, 2).flatten(2)[..., self.kept]
        flat = pad(flat, (0, self.key_heads * self.width - len(self.kept)))
        return flat.unflatten(-1, (self.key_heads, -1)).transpose(1, 2)

    def unpack(self, packed: ByHead) -> ByHead:
        if self.units == self.key_heads and len(self.kept) == len(self.places):
            return packed
        flat = packed.transpose(1, 2).flatten(2)[..., self.places]
        return flat.unflatten(-1, (self.units, -1)).transpose(1, 2)


class _NarrowCache:
    """Stands in for the cache inside one layer, and narrows keys on their way into it."""

    def __init__(self, cache: Any, truncation: LayerTruncation) -> None:
        self._cache, self._truncation = cache, truncation

    def update(self, keys: ByHead, values: ByHead, *arguments: Any, **options: Any) -> Any:
        return self._cache.update(self._truncation.pack(keys), values, *arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def _narrow_the_cache(module: Any, arguments: tuple, options: dict) -> tuple[tuple, dict]:
    truncation, kind = module.minrank_truncation, transformers().Cache
    # With a projection for each query head, grouped keys can come out wider than they went in.
    if truncation.width >= truncation.size:
        return arguments, options

    def wrap(value: Any) -> Any:
        return _NarrowCache(value, truncation) if isinstance(value, kind) else value

    return tuple(map(wrap, arguments)), {name: wrap(value) for name, value in options.items()}


def _attend(
    module: Any,
    query: ByHead,
    key: ByHead,
    value: ByHead,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, None]:
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    mask = None if attention_mask is None else attention_mask[..., : key.shape[-2]]
    if watcher := getattr(module, "minrank_watcher", None):
        watcher(query.float() * scaling, key.float(), mask)
    if truncation := getattr(module, "minrank_truncation", None):
        query = truncation.narrow_queries(query)
        key = (
            truncation.unpack(key)
            if key.shape[-1] < truncation.size
            else truncation.narrow_keys(key)
        )
    key, value = _repeat(key, query.shape[1]), _repeat(value, query.shape[1])
    # The fused kernels, which never hold all scores, take only keys as wide as the values.
    query, key = (pad(x, (0, value.shape[-1] - x.shape[-1])) for x in (query, key))
    mixed = scaled_dot_product_attention(query, key, value, mask, dropout, scale=scaling)
    return mixed.transpose(1, 2).contiguous(), None


def _repeat(x: ByHead, heads: int) -> ByHead:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def _take_over(model: Any) -> None:
    library = transformers()
    library.AttentionInterface.register(_NAME, _attend)
    library.AttentionMaskInterface.register(_NAME, library.AttentionMaskInterface()["eager"])
    if model.config._attn_implementation != _NAME:
        model.minrank_replaced = model.config._attn_implementation
        model.set_attn_implementation(_NAME)


def _no_shape() -> None:
    """Make `generate` size a static cache by the first keys that it gets, not by the config."""


def install(loaded: LoadedModel, fitted: Projections, ranks: Ranks) -> None:
    restore(loaded)
    _take_over(loaded.model)
    loaded.model._get_static_cache_init_shape = _no_shape
    for index, layer in enumerate(loaded.layers):
        truncation = LayerTruncation(fitted, index, ranks[index], loaded.key_heads)
        layer.minrank_truncation = truncation.to(next(layer.parameters()).device)
        layer.minrank_hook = layer.register_forward_pre_hook(_narrow_the_cache, with_kwargs=True)


def restore(loaded: LoadedModel) -> None:
    """Give the model its own attention back."""
    for layer in loaded.layers:
        if hasattr(layer, "minrank_truncation"):
            layer.minrank_hook.remove()
            del layer.minrank_truncation, layer.minrank_hook
        vars(layer).pop("minrank_watcher", None)
    vars(loaded.model).pop("_get_static_cache_init_shape", None)
    if replaced := vars(loaded.model).pop("minrank_replaced", None):
        loaded.model.set_attn_implementation(replaced)


@contextmanager
def truncated(loaded: LoadedModel, fitted: Projections, ranks: Ranks) -> Iterator[Any]:
    try:
        install(loaded, fitted, ranks)
        yield loaded.model
    finally:
        restore(loaded)


@contextmanager
def watched(loaded: LoadedModel, watcher: AttentionWatcher) -> Iterator[None]:
    try:
        _take_over(loaded.model)
        for index, layer in enumerate(loaded.layers):
            layer.minrank_watcher = partial(watcher, index)
        yield
    finally:
        restore(loaded)


@contextmanager
def inputs_of(modules: Iterable[Any]) -> Iterator[dict[int, tuple[Tensor, dict[str, Any]]]]:
    """Keep each module's latest input and keyword arguments, by its index."""
    inputs: dict[int, tuple[Tensor, dict[str, Any]]] = {}

    def keep(index: int, module: Any, arguments: tuple, options: dict) -> None:
        inputs[index] = arguments[0] if arguments else options["hidden_states"], options

    with ExitStack() as stack:
        for index, module in enumerate(modules):
            hook = module.register_forward_pre_hook(partial(keep, index), with_kwargs=True)
            stack.callback(hook.remove)
        yield inputs
