"""Which rows of a weight a head's vectors are, and the same reshapes for fewer of those rows.

Running the reshapes on the rows' numbers shows where each row lands. If the rows to keep fill a box
in every tensor on the way, the same reshapes, with the boxes' sizes, serve a weight of those alone.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.fx import Node

from minrank.shrink.modules.graph import ForwardPass, argument, operation

_MOVES = {
    *("reshape", "expand", "unflatten", "flatten", "squeeze", "unsqueeze", "slice", "select"),
    *("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "mT"),
    *("repeat", "repeat_interleave"),
}
_COPIES = {"contiguous", "clone", "alias", "to", "_to_copy"}
_SCALES = {"mul", "div", "mul_", "div_"}


@dataclass(frozen=True, eq=False)
class Projection:
    """A linear layer or a convolution, with the tree of reshapes on one side of it."""

    node: Node
    weight: Tensor
    bias: Tensor | None
    rows: dict[Node, Int[Tensor, "..."]]
    """For each tensor in the tree, the row (or, before the layer, the column) of each entry.

    Axes along which that does not change have size 1. The root comes first.
    """

    @property
    def identity(self) -> tuple[object, ...]:
        """It is the same for each use of a shared weight."""
        return self.weight.data_ptr(), self.weight.shape, self.weight.stride()

    def path(self, end: Node) -> list[Node]:
        """Return the nodes after the root, up to `end`."""
        root = next(iter(self.rows))
        return [] if end is root else [*self.path(end.all_input_nodes[0]), end]

    def mask(self, rows: Tensor) -> Bool[Tensor, "rows"]:
        kept = torch.zeros(int(next(iter(self.rows.values())).max()) + 1, dtype=torch.bool)
        kept[rows.flatten()] = True
        return kept

    def apart_from(self, taken: Bool[Tensor, "rows"]) -> Iterator[Node]:
        """Yield the largest tensors in the tree that have none of these rows."""
        free = {node for node, rows in self.rows.items() if not taken[rows].any()}
        return (node for node in self.rows if node in free and node.args[0] not in free)

    def narrows(self, forward: ForwardPass, end: Node, kept: Bool[Tensor, "rows"]) -> bool:
        """Whether `replay` can follow these rows as far as `end`."""
        nodes = [next(iter(self.rows)), *self.path(end)]
        boxes = {node: self._box(forward, node, kept) for node in nodes}
        if None in boxes.values():
            return False
        for node in nodes[1:]:
            if operation(node) in ("slice", "select"):
                source, axis = node.all_input_nodes[0], argument(node, 1, "dim", 0)
                before, after = (boxes[own] or [] for own in (source, node))
                whole = before[axis] == forward.shapes[source][axis]
                if not whole and math.prod(before) != math.prod(after):
                    return False
        return True

    def replay(
        self,
        forward: ForwardPass,
        copies: dict[Node, Node],
        start: Node,
        end: Node,
        kept: Bool[Tensor, "rows"],
    ) -> Node:
        """Add the reshapes up to `end` to a copy of the graph, for a `start` of only the kept rows."""
        graph = start.graph
        for node in self.path(end):
            source, name, copy = node.all_input_nodes[0], operation(node), copies[node]
            args: list[Any] = [start, *copy.args[1:]]
            with graph.inserting_before(copy):
                if name in ("slice", "select"):
                    axis = argument(node, 1, "dim", 0)
                    if (self._box(forward, source, kept) or [])[axis] < forward.shapes[source][
                        axis
                    ]:
                        if name == "slice":
                            continue
                        args[2] = 0
                elif name in ("reshape", "expand", "unflatten"):
                    first = args[1] % len(forward.shapes[source]) if name == "unflatten" else 0
                    old, new = forward.shapes[node], self._box(forward, node, kept) or []
                    sizes = zip(args[-1], old[first:], new[first:], strict=False)
                    args[-1] = [_scaled(graph, *size) for size in sizes]
                start = graph.call_function(copy.target, tuple(args), copy.kwargs)  # type: ignore[arg-type]
        return start

    def _box(self, forward: ForwardPass, node: Node, kept: Tensor) -> list[int] | None:
        """Return the shape of the kept entries, or None if they fill no box."""
        inside = kept[self.rows[node]]
        counts = [
            int(inside.movedim(axis, 0).reshape(size, -1).any(1).sum())
            for axis, size in enumerate(inside.shape)
        ]
        if math.prod(counts) != inside.sum():
            return None
        sizes = zip(counts, inside.shape, forward.shapes[node], strict=True)
        return [count if own > 1 else whole for count, own, whole in sizes]


def _scaled(graph: torch.fx.Graph, size: Node | int, old: int, new: int) -> Node | int:
    if old == new or size == -1:
        return size
    if isinstance(size, int):
        return new
    common = math.gcd(old, new)
    parts = graph.call_function(operator.floordiv, (size, old // common))
    return graph.call_function(operator.mul, (parts, new // common))


def projection_before(forward: ForwardPass, value: Node, user: Node) -> Projection | None:
    """Return the layer that gives `value` by reshapes alone, if its rows serve nothing but `user`."""
    node = value
    while _is_reshape(forward, node, scales=True):
        node = node.all_input_nodes[0]
    if (weights := _weights(forward, node)) is None:
        return None
    tree = {node: _numbered(forward, node, weights[0])}
    for child in forward.graph.nodes:
        if child.args and child.args[0] in [*tree] and _is_reshape(forward, child, scales=True):
            tree[child] = _moved(forward, child, tree[child.args[0]])
    found = Projection(node, *weights, {own: _compact(rows) for own, rows in tree.items()})
    taken = found.mask(found.rows[value])
    uses: list[Node] = []
    torch.fx.map_arg((user.args, user.kwargs), uses.append)
    for own, rows in found.rows.items():
        others = [other for other in own.users if other not in tree or other.args[0] is not own]
        if own is value and uses.count(value) == 1:
            others.remove(user)
        if (others and taken[rows].any()) or not found.narrows(forward, own, found.mask(rows)):
            return None
    return found


def projection_after(forward: ForwardPass, value: Node) -> Projection | None:
    """Return the layer that takes all of `value`, and nothing else does, by reshapes alone."""
    path = [value]
    while len(path[-1].users) == 1 and _is_reshape(forward, user := next(iter(path[-1].users))):
        path.append(user)
    if len(path[-1].users) != 1 or (weights := _weights(forward, user)) is None:
        return None
    # Padding would not hold the mean that goes into the bias.
    is_padded = argument(user, 4, "padding") not in (None, [0], [0, 0], [0, 0, 0])
    if user.args[0] is not path[-1] or math.prod(weights[0].shape[2:]) > 1 or is_padded:
        return None
    shape = forward.shapes[value]
    places = torch.arange(shape.numel()).view(shape)
    for node in path[1:]:
        places = _moved(forward, node, places)
    if not places.flatten().sort().values.equal(torch.arange(shape.numel())):
        return None
    columns = torch.empty(shape.numel(), dtype=torch.long)
    columns[places.flatten()] = _numbered(forward, path[-1], weights[0]).flatten()
    tree = {value: columns.view(shape)}
    for before, node in pairwise(path):
        tree[node] = _moved(forward, node, tree[before])
    return Projection(user, *weights, {own: _compact(rows) for own, rows in tree.items()})


def _weights(forward: ForwardPass, node: Node) -> tuple[Tensor, Tensor | None] | None:
    if operation(node) not in ("linear", "conv1d", "conv2d", "conv3d"):
        return None
    weight, bias = node.args[1], argument(node, 2, "bias")
    if {weight, bias} & forward.varying or argument(node, 6, "groups", 1) != 1:
        return None
    return forward.values[weight], forward.values.get(bias)  # type: ignore[index]


def _numbered(forward: ForwardPass, node: Node, weight: Tensor) -> Int[Tensor, "..."]:
    """Number the channels of a layer's input or output."""
    shape, places = forward.shapes[node], weight.ndim - 2
    return torch.arange(shape[-1 - places]).view(-1, *[1] * places).expand(shape)


def _is_reshape(forward: ForwardPass, node: Node, scales: bool = False) -> bool:
    """With `scales`, a product with a number counts too, since any linear map commutes with it."""
    name, sources = operation(node), node.all_input_nodes
    if not sources or any(own in forward.shapes for own in sources[1:]):
        return False
    if node.args[0] is not sources[0] or sources[0] not in forward.shapes:
        return False
    if name in _SCALES:
        # What is changed in place may be seen by way of another tensor.
        is_private = not name.endswith("_") or (len(sources[0].users) == 1 and bool(node.users))
        return scales and is_private and not node.kwargs and node.args[1] is not sources[0]
    return name in _MOVES or (name in _COPIES and node.meta["val"].is_floating_point())


def _moved(forward: ForwardPass, node: Node, rows: Tensor) -> Tensor:
    if operation(node) not in _MOVES:
        return rows
    args, kwargs = torch.fx.map_arg((node.args[1:], node.kwargs), forward.values.__getitem__)
    return node.target(rows, *args, **kwargs)  # type: ignore[operator]


def _compact(rows: Tensor) -> Tensor:
    for axis in range(rows.ndim):
        if (rows == rows.narrow(axis, 0, 1)).all():
            rows = rows.narrow(axis, 0, 1)
    return rows.clone()
