"""Builds the forward pass with narrower heads. A map goes into a weight wherever it can."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from minrank.shrink.modules.finding import (
    FUSED,
    Attention,
    AttentionLayer,
    HeadLayout,
    Operand,
    tensors_of,
    with_tensor,
)
from minrank.shrink.modules.graph import ForwardPass, copied, operation
from minrank.shrink.modules.reshapes import Projection

HeadMaps = dict[str, Tensor]
"""One layer's truncation: a map of shape (units, size, new size) for each role that is truncated.

A query, key or value x becomes x M. An output y becomes y M^T + `offset`, of shape (units, size).
"""


class HeadMap(nn.Module):
    """A map that stays apart, since more than reshapes lie between it and any weight."""

    def __init__(self, layout: HeadLayout, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.layout = layout
        self.weight = nn.Parameter(weight.reshape(*layout.grid, *weight.shape[1:]).contiguous())
        self.bias = None if bias is None else nn.Parameter(bias.reshape(*layout.grid, 1, -1))

    def forward(self, x: Tensor) -> Tensor:
        x = self.layout.spread(x) @ self.weight
        return self.layout.gathered(x if self.bias is None else x + self.bias)


def truncated(
    forward: ForwardPass, layers: Sequence[AttentionLayer], maps: Sequence[HeadMaps]
) -> GraphModule:
    """Return a module like `forward.module`. It shares the weights that did not change."""
    builder = _Builder(forward)
    with torch.no_grad():
        for index, (layer, own) in enumerate(zip(layers, maps, strict=True)):
            for use in layer.uses:
                builder.truncate(use, own, f"attention_{index}")
        return builder.finish()


class _Builder:
    def __init__(self, forward: ForwardPass) -> None:
        self.forward = forward
        self.module, self.copies = copied(forward.module)
        self.graph = self.module.graph
        self.folded: dict[Node, list[Operand]] = defaultdict(list)
        """By the layer before them, of whose rows others may need the rest."""
        self.rests: dict[object, str] = {}

    def truncate(self, attention: Attention, maps: HeadMaps, name: str) -> None:
        for role, operand in attention.operands.items():
            if role not in maps:
                continue
            weight, own = maps[role][operand.units], f"{name}_{role}"
            offset = maps["offset"][operand.units] if role == "outputs" else None
            if operand.projection is None:
                self._add_map(operand, weight if offset is None else weight.mT, offset, own)
            elif offset is None:
                self._fold_before(operand, operand.projection, weight, own)
            else:
                self._fold_after(operand, operand.projection, weight, offset, own)
        product = self.copies[attention.operands["queries"].product]
        if operation(product) == FUSED and product.kwargs.get("scale") is None:
            product.update_kwarg("scale", attention.sizes["queries"] ** -0.5)

    def finish(self) -> GraphModule:
        replaced: set[Node] = set()
        for operands in self.folded.values():
            projection: Any = operands[0].projection
            taken = projection.mask(torch.cat([own.rows.flatten() for own in operands]))  # type: ignore[union-attr]
            for node in projection.apart_from(taken):
                self._keep_rest(projection, node)
            replaced.update(self.copies[node] for node in projection.rows)
        self.graph.eliminate_dead_code(lambda node: node not in replaced and node.is_impure())
        for node in [own for own in self.graph.nodes if operation(own) == FUSED]:
            self._fix_strides(node)
        # A new module takes only the weights that are still read.
        return GraphModule(self.module, self.graph)

    def _fix_strides(self, attention: Node) -> None:
        """Each kernel lays out its result its own way. ONNX export assumes one, and then uses another."""
        with self.graph.inserting_after(attention):
            options: dict[str, Any] = {"memory_format": torch.contiguous_format}
            copy = self.graph.call_function(torch.ops.aten.clone.default, (attention,), options)
        attention.replace_all_uses_with(copy, lambda user: user is not copy)

    def _add_map(self, operand: Operand, weight: Tensor, bias: Tensor | None, name: str) -> None:
        if not hasattr(self.module, name):
            like = operand.node.meta["val"]
            self.module.add_module(
                name, HeadMap(operand.layout, weight, bias).to(like.device, like.dtype)
            )
        product = self.copies[operand.product]
        if operand.place is None:
            with self.graph.inserting_after(product):
                mapped = self.graph.call_module(name, (product,))
            product.replace_all_uses_with(mapped, lambda user: user is not mapped)
            return
        with self.graph.inserting_before(product):
            given = tensors_of(product)[operand.place]
            self._give(operand, self.graph.call_module(name, (given,)))

    def _fold_before(
        self, operand: Operand, projection: Projection, maps: Float[Tensor, "heads d r"], name: str
    ) -> None:
        rows, maps = _distinct(operand, maps)
        kept = projection.mask(rows[:, : maps.shape[-1]])
        weight, bias = (
            None if own is None else _folded(own, rows, maps)
            for own in (projection.weight, projection.bias)
        )
        start = self._layer(projection, name, weight, bias)
        self._give(operand, projection.replay(self.forward, self.copies, start, operand.node, kept))
        self.folded[projection.node].append(operand)

    def _fold_after(
        self, operand: Operand, projection: Projection, maps: Tensor, offset: Tensor, name: str
    ) -> None:
        (columns, maps), (_, offset) = _distinct(operand, maps), _distinct(operand, offset)
        kept, weight = projection.mask(columns[:, : maps.shape[-1]]), projection.weight
        bias = weight.flatten(1)[:, columns.flatten()].float() @ offset.flatten().to(weight.device)
        bias = bias if projection.bias is None else bias + projection.bias
        narrow = _folded(weight.transpose(0, 1), columns, maps).transpose(0, 1)
        product, end = self.copies[operand.product], list(projection.rows)[-1]
        given = projection.replay(self.forward, self.copies, product, end, kept)
        layer = self._layer(projection, name, narrow, bias)
        layer.update_arg(0, given)
        self.copies[projection.node].replace_all_uses_with(layer)

    def _keep_rest(self, projection: Projection, node: Node) -> None:
        """Give a part of a fused layer that is not truncated, such as rotary keys, its own layer."""
        kept = projection.mask(projection.rows[node])
        key = (projection.identity, kept.numpy().tobytes())
        name = self.rests.setdefault(key, f"attention_whole_{len(self.rests)}")
        bias = None if projection.bias is None else projection.bias[kept]
        start = self._layer(projection, name, projection.weight[kept], bias)
        rest = projection.replay(self.forward, self.copies, start, node, kept)
        self.copies[node].replace_all_uses_with(rest)

    def _layer(
        self, projection: Projection, name: str, weight: Tensor | None, bias: Tensor | None
    ) -> Node:
        """Add a layer like the projection's, on the same input, with other weights."""
        old = self.copies[projection.node]
        with self.graph.inserting_before(old):
            weights = [
                None if value is None else self._parameter(f"{name}_{kind}", value, projection)
                for kind, value in (("weight", weight), ("bias", bias))
            ]
            return self.graph.call_function(old.target, (old.args[0], *weights, *old.args[3:]))  # type: ignore[arg-type]

    def _parameter(self, name: str, value: Tensor, projection: Projection) -> Node:
        if not hasattr(self.module, name):
            value = value.to(projection.weight.dtype).contiguous()
            self.module.register_parameter(name, nn.Parameter(value))
        return self.graph.get_attr(name)

    def _give(self, operand: Operand, node: Node) -> None:
        product = self.copies[operand.product]
        product.args = with_tensor(operation(product), product.args, operand.place or 0, node)


def _distinct(operand: Operand, by_head: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of each head, and its part of `by_head`, without the heads that repeat."""
    assert operand.rows is not None
    first = list({int(row): head for head, row in enumerate(operand.rows[:, 0])}.values())
    return operand.rows[first], by_head[first]


def _folded(weight: Tensor, rows: Tensor, maps: Float[Tensor, "heads d r"]) -> Tensor:
    """Each head's r new rows take the places of its first r, and the others go."""
    new = torch.einsum("hd...,hdr->hr...", weight[rows].float(), maps.to(weight.device))
    return new.flatten(0, 1)[rows[:, : maps.shape[-1]].flatten().argsort()]
