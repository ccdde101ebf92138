"""Finds attention in a forward pass: the fused operation, or a softmax between two products.

Each half of an attention has two tensors that meet along a head's size: queries and keys, or values
and outputs. Any pair of maps whose product is the identity leaves such a half unchanged.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
from jaxtyping import Int, Shaped
from torch import Tensor
from torch.fx import Node

from minrank.shrink.modules.graph import ForwardPass, argument, operation, symbols
from minrank.shrink.modules.reshapes import Projection, projection_after, projection_before

Role = Literal["queries", "keys", "values", "outputs"]
HALVES: tuple[tuple[Role, Role], ...] = (("queries", "keys"), ("outputs", "values"))
"""An error in the second of each pair is weighed by the first."""
FUSED = "scaled_dot_product_attention"

_PRODUCTS = {"matmul", "bmm", "baddbmm", "mm", "einsum"}
_SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "special_softmax"}
# After these, adding one number to all of a query's scores still changes nothing.
_SHIFTING = {"add", "sub", "masked_fill", "where", "to", "_to_copy", "clone", "contiguous"}
_BETWEEN = _SHIFTING | {"mul", "div", "reshape", "expand", "cat", "slice", "dropout", "clamp"}
_TURNS = {"transpose", "permute", "mT", "unsqueeze", "squeeze"}
_SPARE_LETTERS = "".join(map(chr, range(0x3B1, 0x3C9)))


@dataclass(frozen=True, kw_only=True)
class HeadLayout:
    """Where a tensor keeps its heads."""

    axes: tuple[int | None, ...]
    """Its axis for each of the product's leading axes, then for tokens, and for a head's size."""
    heads: tuple[int, ...] = ()
    """How many heads lie along each leading axis."""
    merged: int | None = None
    """The leading axis that holds both heads and sequences."""
    heads_first: bool = False

    @property
    def grid(self) -> list[int]:
        """The leading axes of `spread`, with 1 for those of sequences."""
        grid = list(self.heads)
        if self.merged is not None:
            grid.insert(self.merged + self.heads_first, 1)
        return grid

    def spread(self, x: Tensor) -> Tensor:
        x = x.permute([axis for axis in self.axes if axis is not None])
        for place, axis in enumerate(self.axes):
            x = x.unsqueeze(place) if axis is None else x
        if self.merged is None:
            return x
        heads = self.heads[self.merged]
        return x.unflatten(self.merged, (heads, -1) if self.heads_first else (-1, heads))

    def gathered(self, x: Tensor) -> Tensor:
        """Undo `spread`."""
        if self.merged is not None:
            x = x.flatten(self.merged, self.merged + 1)
        for place in reversed(range(len(self.axes))):
            x = x.squeeze(place) if self.axes[place] is None else x
        present = [axis for axis in self.axes if axis is not None]
        return x.permute([present.index(axis) for axis in range(len(present))])

    def by_head(self, x: Tensor) -> Shaped[Tensor, "heads sequences n d"]:
        x, own = self.spread(x), [place for place, count in enumerate(self.grid) if count > 1]
        x = x.movedim(own, list(range(len(own))))
        return x.reshape(math.prod(self.heads), -1, *x.shape[-2:])


@dataclass(frozen=True, kw_only=True, eq=False)
class Operand:
    """The queries, keys, values or outputs of one attention."""

    product: Node
    place: int | None
    """Among the product's tensors. None is its result."""
    layout: HeadLayout
    projection: Projection | None = None
    """The layer into which its map can be folded."""
    rows: Int[Tensor, "heads d"] | None = None
    """Of the projection's weight."""
    units: Int[Tensor, "heads"] | None = None
    """Which map each head takes. Heads that share a key or a value share a map."""

    @property
    def node(self) -> Node:
        return self.product if self.place is None else tensors_of(self.product)[self.place]

    def length(self) -> str:
        axis = self.layout.axes[-2]
        return "1" if axis is None else symbols(self.node)[axis]


@dataclass(frozen=True, kw_only=True, eq=False)
class Attention:
    name: str
    operands: dict[Role, Operand]
    sizes: dict[Role, int]
    centred: bool
    """Whether moving all of a sequence's keys alike leaves it unchanged."""
    scores: tuple[Node, HeadLayout] | None
    """The softmax's input, with the queries and keys as its last axes, where it is written out."""

    @property
    def is_self(self) -> bool:
        """Whether its queries and keys are of the same positions."""
        queries, keys = self.operands["queries"], self.operands["keys"]
        if queries.length() != keys.length():
            return False
        inputs = {own.projection and own.projection.node.args[0] for own in (queries, keys)}
        return not keys.length().isdigit() or len(inputs - {None}) < 2


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """The uses of one set of weights. ALBERT has many, and most layers have one."""

    uses: list[Attention]

    @property
    def name(self) -> str:
        return self.uses[0].name

    @property
    def operands(self) -> dict[Role, Operand]:
        return self.uses[0].operands

    @property
    def sizes(self) -> dict[Role, int]:
        return self.uses[0].sizes

    @property
    def size(self) -> int:
        return max(self.sizes.values())

    def units(self, role: Role) -> int:
        return int(self.operands[role].units.max()) + 1  # type: ignore[union-attr]


def tensors_of(product: Node) -> list[Any]:
    name = operation(product)
    args: Any = product.args
    return list(args[1] if name == "einsum" else args[1:3] if name == "baddbmm" else args[:3])


def with_tensor(name: str, args: Sequence[Any], place: int, new: object) -> tuple[Any, ...]:
    """Return a product's arguments, with one of `tensors_of` replaced."""
    if name == "einsum":
        return args[0], list(with_tensor("", args[1], place, new)), *args[2:]
    place += name == "baddbmm"
    return *args[:place], new, *args[place + 1 :]


class _LeftAlone(Exception):
    """The message says why an attention cannot be truncated."""


def find_attention(forward: ForwardPass) -> tuple[list[AttentionLayer], dict[str, str]]:
    """Return the layers that can be truncated, and for any other attention the reason why not."""
    uses: dict[object, list[Attention]] = defaultdict(list)
    left: dict[str, str] = {}
    taken: set[Node] = set()
    for node in forward.graph.nodes:
        try:
            found = _attention_at(forward, node, taken)
        except _LeftAlone as reason:
            left[_module_name(node)] = str(reason)
            continue
        if found is not None:
            uses[_weights_of(found)].append(found)
    return [AttentionLayer(own) for own in uses.values()], left


def _weights_of(found: Attention) -> object:
    operands = found.operands.values()
    folded = [(o.projection.identity, str(o.rows.tolist())) for o in operands if o.projection]  # type: ignore[union-attr]
    return (*folded, *(own.layout for own in operands)) if folded else found


def _module_name(node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return (paths[-1] if paths else "").partition(".")[2] or "forward"


def _attention_at(forward: ForwardPass, node: Node, taken: set[Node]) -> Attention | None:
    name = operation(node)
    if name == FUSED:
        ends = zip([*tensors_of(node), node], ("id", "jd", "je", "ie"), strict=True)
        queries, keys, values, outputs = (_letters(forward, x, "..." + own) for x, own in ends)
        halves = [
            _half(forward, taken, node, {0: queries, 1: keys}, "ij", "d"),
            _half(forward, taken, node, {None: outputs, 2: values}, "ij", "e"),
        ]
        return _attention(forward, node, halves, centred=True, scores=None)
    if name in _SOFTMAXES:
        return _written_out(forward, node, argument(node, 1, "dim"), taken)
    if name in ("exp", "exp_"):
        sums = _reached(node, _after, lambda own: operation(own) == "sum" and len(own.args) > 1)
        axes = argument(sums[0][-1], 1, "dim") if sums else None
        is_attention = axes and len(axes) == 1 and _reached(node, _after, _is_product)
        return _written_out(forward, node, axes[0], taken) if is_attention else None  # type: ignore[index]
    if node.op == "get_attr" and isinstance(inner := forward.values[node], torch.fx.GraphModule):
        names = {operation(own) for own in inner.graph.nodes}
        if FUSED in names or (names & _SOFTMAXES and names & _PRODUCTS):
            raise _LeftAlone("it lies in a block of its own, as under torch.autocast or torch.cond")
    if re.search("attention|attn", name):
        raise _LeftAlone(f"{name} is an operator whose inside cannot be seen")
    return None


def _written_out(forward: ForwardPass, node: Node, axis: int, taken: set[Node]) -> Attention | None:
    before, after = _reached(node, _before, _is_product), _reached(node, _after, _is_product)
    if not after and not before:
        return None
    if not before:
        raise _LeftAlone("its scores are no product of queries and keys")
    if not after:
        raise _LeftAlone("its softmax leads to no product with values")
    # A mask or a bias may come from a smaller product.
    path = max(before, key=lambda own: forward.shapes[own[-1]].numel())
    first, second, shape = path[-1], after[0][-1], forward.shapes[node]
    axis = axis % len(shape) - len(shape)
    if {first, second} & taken or len(after) > 1:
        raise _LeftAlone("it shares a product with another attention")

    *terms, result = _equation(forward, first)
    if len(result) < -axis or forward.shapes[first][axis:][1:] != shape[axis:][1:]:
        raise _LeftAlone("its scores are rearranged before the softmax")
    keys = int(result[axis] in terms[1])
    asked = [own for own in terms[1 - keys] if own not in terms[keys]]
    size = [own for own in terms[0] if own in terms[1] and own not in result]
    if len(size) != 1 or result[axis] in terms[1 - keys]:
        raise _LeftAlone("its scores are no plain product of queries and keys")
    tokens = (asked or ["-"])[-1] + result[axis]

    *factors, outputs = _equation(forward, second)
    values = 1 - tensors_of(second).index(after[0][-2])
    read = [own for own in factors[values] if own not in outputs]
    written = [own for own in factors[1 - values] if own not in factors[values]]
    width = [own for own in factors[values] if own not in factors[1 - values]]
    if len(read) != 1 or len(width) != 1:
        raise _LeftAlone("its output is no plain product of weights and values")
    ends = {None: outputs, values: factors[values]}
    halves = [
        _half(forward, taken, first, {1 - keys: terms[1 - keys], keys: terms[keys]}, tokens, *size),
        _half(forward, taken, second, ends, (written or ["-"])[-1] + read[0], *width),
    ]
    taken.update((first, second))
    lead = _leading([terms[1 - keys], terms[keys]], tokens + size[0])
    layout = replace(halves[0][0].layout, axes=_axes(result, lead + tokens))
    scores = node.all_input_nodes[0]
    is_whole = forward.shapes[scores] == forward.shapes[first]
    centred = all(_keeps_shifts(forward, *step, axis) for step in pairwise(path[1:]))
    return _attention(forward, node, halves, centred, (scores, layout) if is_whole else None)


def _attention(
    forward: ForwardPass,
    node: Node,
    halves: list[list[Operand]],
    centred: bool,
    scores: tuple[Node, HeadLayout] | None,
) -> Attention:
    operands = dict(zip(sum(HALVES, ()), sum(halves, []), strict=True))  # noqa: RUF017
    sizes = {role: forward.shapes[o.node][o.layout.axes[-1] or 0] for role, o in operands.items()}
    name = _module_name(node)
    return Attention(name=name, operands=operands, sizes=sizes, centred=centred, scores=scores)


def _keeps_shifts(forward: ForwardPass, node: Node, source: Node, axis: int) -> bool:
    name = operation(node).rstrip("_")
    if name not in ("mul", "div"):
        return name in _SHIFTING or name in ("reshape", "expand", "clamp")
    factors = [forward.shapes.get(own, ()) for own in node.all_input_nodes if own is not source]
    return all(len(shape) < -axis or shape[axis] == 1 for shape in factors)


def _is_product(node: Node) -> bool:
    return operation(node) in _PRODUCTS and len(tensors_of(node)) == 2


def _is_between(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or operation(node).rstrip("_") in _BETWEEN


def _before(node: Node) -> Iterable[Node]:
    return (own for own in node.all_input_nodes if _is_product(own) or _is_between(own))


def _after(node: Node) -> Iterable[Node]:
    for own in node.users:
        is_factor = _is_product(own) and node in tensors_of(own)
        if is_factor or _is_between(own) or operation(own) in _TURNS | {"sum"}:
            yield own


def _reached(
    start: Node, steps: Callable[[Node], Iterable[Node]], is_end: Callable[[Node], bool]
) -> list[list[Node]]:
    """Return the shortest path to each end that `steps` lead to, the nearest first."""
    paths, seen, found = [[start]], {start}, []
    for path in paths:
        for node in steps(path[-1]):
            if node not in seen:
                seen.add(node)
                if is_end(node):
                    found.append([*path, node])
                elif not _is_product(node) and operation(node) != "sum":
                    paths.append([*path, node])
    return found


def _equation(forward: ForwardPass, product: Node) -> list[str]:
    """Return a letter for each axis of a product's two tensors and of its result, as in einsum."""
    is_einsum = operation(product) == "einsum"
    equation = str(product.args[0]).replace(" ", "") if is_einsum else "...ij,...jk->...ik"
    nodes = [*tensors_of(product), product]
    if "->" not in equation or min(len(forward.shapes[node]) for node in nodes) < 2:
        raise _LeftAlone("one of its products takes a single vector, or has no `->`")
    terms = zip(nodes, re.split(",|->", equation), strict=True)
    return [_letters(forward, node, term) for node, term in terms]


def _letters(forward: ForwardPass, node: Node, term: str) -> str:
    hidden = len(forward.shapes[node]) - len(term.replace("...", ""))
    return term.replace("...", _SPARE_LETTERS[:hidden][::-1])


def _leading(terms: Iterable[str], others: str) -> str:
    longest_first = "".join(sorted(terms, key=len, reverse=True))
    return "".join(own for own in dict.fromkeys(longest_first) if own not in others)


def _axes(term: str, letters: str) -> tuple[int | None, ...]:
    return tuple(term.index(own) if own in term else None for own in letters)


def _half(
    forward: ForwardPass,
    taken: set[Node],
    product: Node,
    terms: dict[Any, str],
    tokens: str,
    size: str,
) -> list[Operand]:
    """`terms` has the letters of the two tensors by their places, and `tokens` one letter for each."""
    lead, operands = _leading(terms.values(), tokens + size), []
    for (place, term), token in zip(terms.items(), tokens, strict=True):
        layout = HeadLayout(axes=_axes(term, lead + token + size))
        operand = Operand(product=product, place=place, layout=layout)
        if not symbols(operand.node)[term.index(size)].isdigit():
            raise _LeftAlone("the size of its heads changes with the input")
        if place is None:
            projection = projection_after(forward, product)
        else:
            projection = projection_before(forward, operand.node, product)
        # One layer cannot lose its columns to one attention and its rows to the next.
        is_free = projection is not None and projection.node not in taken
        operands.append(replace(operand, projection=projection if is_free else None))
    merged, count, first = _merged_heads(forward, operands)
    for index, own in enumerate(operands):
        sizes = [_leading_size(own, place) for place in range(len(lead))]
        heads = [int(size) if size.isdigit() else 1 for size in sizes]
        is_merged = merged is not None and not sizes[merged].isdigit()
        if merged is not None and is_merged:
            heads[merged] = count
        layout = replace(
            own.layout, heads=tuple(heads), merged=merged if is_merged else None, heads_first=first
        )
        operands[index] = _with_rows(forward, replace(own, layout=layout))
    taken.update(o.projection.node for o in operands if o.projection and o.place is None)
    return _with_units(operands)


def _leading_size(operand: Operand, place: int) -> str:
    axis = operand.layout.axes[place]
    return "1" if axis is None else symbols(operand.node)[axis]


def _merged_heads(forward: ForwardPass, operands: list[Operand]) -> tuple[int | None, int, bool]:
    """Return the axis that holds heads and sequences, how many heads, and whether those come first."""
    places = range(len(operands[0].layout.axes) - 2)
    for own in operands:
        if own.projection is not None:
            rows = own.layout.spread(own.projection.rows[own.node])
            for place in places:
                if rows.shape[place] > 1 and not _leading_size(own, place).isdigit():
                    along = rows.movedim(place, 0).flatten(1)[:, 0]
                    return place, len(along.unique()), bool(along[0] == along[1])
    sizes = [_leading_size(operands[0], place) for place in places]
    if len(sizes) == 1 and (factor := re.match(r"(\d+)\*", sizes[0])):
        return 0, int(factor[1]), False
    return None, 1, False


def _with_rows(forward: ForwardPass, operand: Operand) -> Operand:
    """Keep the projection if each head has rows of its own there, and any number of them can go."""
    if (projection := operand.projection) is None:
        return operand
    node = operand.node
    by_head = operand.layout.by_head(projection.rows[node].expand(forward.shapes[node]))
    rows, end = by_head[:, 0, 0], list(projection.rows)[-1] if operand.place is None else node
    folds = (
        (by_head == rows[:, None, None]).all()
        and rows.unique(dim=0).numel() == rows.unique().numel()
        and all(
            projection.narrows(forward, end, projection.mask(rows[:, :size]))
            for size in (1, max(1, rows.shape[1] - 1))
        )
    )
    return replace(operand, rows=rows.clone()) if folds else replace(operand, projection=None)


def _with_units(operands: list[Operand]) -> list[Operand]:
    """Join the heads that share a vector, by broadcasting or by the rows that it comes from."""
    grid = [max(counts) for counts in zip(*(own.layout.heads for own in operands), strict=True)]
    spread, names = [], []
    for own in operands:
        heads = torch.arange(math.prod(own.layout.heads)).view(own.layout.heads)
        for place, count in enumerate(grid):
            heads = heads.repeat_interleave(count // heads.shape[place], place)
        spread.append(heads.flatten())
        names.append(spread[-1] if own.rows is None else own.rows[spread[-1], 0])
    units = torch.arange(math.prod(grid))
    while True:
        before = units
        for name in names:
            least = torch.zeros(int(name.max()) + 1, dtype=torch.long)
            units = least.scatter_reduce(0, name, units, "amin", include_self=False)[name]
        if units.equal(before):
            break
    units = units.unique(return_inverse=True)[1]
    return [
        replace(own, units=units.new_zeros(int(heads.max()) + 1).scatter(0, heads, units))
        for own, heads in zip(operands, spread, strict=True)
    ]
