"""An exported forward pass, spelled with few operations, and with the shapes of one example."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Interpreter, Node


def operation(node: Node) -> str:
    """Return the name of an operator, without its overload."""
    return getattr(node.target, "__name__", "").split(".")[0] if node.op == "call_function" else ""


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def symbols(node: Node) -> list[str]:
    """Return a tensor's sizes as formulas, such as `4*s0`. Those that never vary are numbers."""
    value = node.meta.get("val")
    return [str(size) for size in value.shape] if isinstance(value, Tensor) else []


def copied(module: GraphModule) -> tuple[GraphModule, dict[Node, Node]]:
    """Return a module with the same weights and a graph of its own, and the copy of each node."""
    graph, copies = Graph(), {}  # type: ignore[var-annotated]
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), copies


class ForwardPass:
    """`module` takes the tensors of a batch, and returns those of the output, both in a row."""

    def __init__(self, exported: GraphModule, example: Sequence[Tensor]) -> None:
        self.module, _ = copied(exported)
        self.graph = self.module.graph
        self.varying: set[Node] = set()
        """The nodes that depend on the input."""
        for node in self.graph.nodes:
            if node.op == "placeholder" or self.varying.intersection(node.all_input_nodes):
                self.varying.add(node)
        self._tidy()
        self.shapes: dict[Node, torch.Size] = {}
        self.values: dict[Node, Any] = {}
        """Of sizes, and of weights."""
        with torch.no_grad():
            _Recorder(self).run(*(x.clone() for x in example))

    @property
    def inputs(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def outputs(self) -> list[Node]:
        return list(list(self.graph.nodes)[-1].args[0])

    def _tidy(self) -> None:
        # A size is read from the first tensor that has it, so that reading keeps no other alive.
        first: dict[str, tuple[Node, int]] = {}
        for node in list(self.graph.nodes):
            for axis, size in enumerate(symbols(node)):
                first.setdefault(size, (node, axis))
            with self.graph.inserting_before(node):
                plain = self._respelled(node, first)
            if plain is not None:
                self._replace(node, plain)
                if isinstance(plain, Node):
                    first = {k: (plain, v[1]) if v[0] is node else v for k, v in first.items()}
            elif operation(node) == "_assert_tensor_metadata":
                self.graph.erase_node(node)
        self.graph.eliminate_dead_code()
        self.module.recompile()

    def _replace(self, node: Node, new: Node | int) -> None:
        if isinstance(new, Node) and not new.meta:
            new.meta = node.meta
            self.varying.update([new] if node in self.varying else [])
        for user in list(node.users):
            user.args, user.kwargs = torch.fx.map_arg(
                (user.args, user.kwargs), lambda own: new if own is node else own
            )
        self.graph.erase_node(node)

    def _respelled(self, node: Node, first: dict[str, tuple[Node, int]]) -> Node | int | None:
        """Return the same value by way of `reshape`, `expand`, `slice`, `select`, `to` or `linear`."""
        aten, name, call = torch.ops.aten, operation(node), self.graph.call_function
        args: Any = node.args

        def size(formula: str) -> Node | int:
            if formula.isdigit():
                return int(formula)
            read = call(aten.sym_size.int, first[formula])
            self.varying.add(read)
            return read

        if name == "sym_size":
            return size(symbols(args[0])[args[1]])
        if name in ("view", "_unsafe_view") and isinstance(args[1], list | tuple):
            return call(aten.reshape.default, args)
        if name in ("view_as", "reshape_as", "expand_as"):
            target = aten.expand.default if name == "expand_as" else aten.reshape.default
            return call(target, (args[0], [size(own) for own in symbols(args[1])]))
        if name == "type_as":
            return call(aten.to.dtype, (args[0], node.meta["val"].dtype))
        if name in ("dropout", "dropout_") and not (args[1] and args[2]):
            return args[0]
        if name == "narrow" and all(isinstance(own, int) and own >= 0 for own in args[2:]):
            return call(aten.slice.Tensor, (*args[:3], args[2] + args[3]))
        if node.target is operator.getitem:
            return self._piece(args[0], args[1])
        if name == "addmm" and not node.kwargs and self._is_weight(args[0], 1):
            return self._linear(args[1], args[2], args[0])
        if name in ("matmul", "mm"):
            return self._linear(args[0], args[1], None)
        if name in ("add", "add_") and not node.kwargs and self._is_weight(args[1], 1):
            before = args[0]
            is_bare = operation(before) == "linear" and argument(before, 2, "bias") is None
            if is_bare and len(before.users) == 1 and symbols(before)[-1:] == symbols(args[1]):
                before.args = (*before.args[:2], args[1])
                # The bias may have been computed after the product.
                node.prepend(before)
                return before
        return None

    def _piece(self, parts: Node, index: int) -> Node | None:
        name, aten = operation(parts), torch.ops.aten
        if name == "unbind":
            where = (parts.args[0], argument(parts, 1, "dim", 0), index)
            return self.graph.call_function(aten.select.int, where)
        if name not in ("split", "split_with_sizes", "chunk", "tensor_split"):
            return None
        axis = argument(parts, 2, "dim", 0)
        sizes = [str(part.shape[axis]) for part in parts.meta["val"]]
        if not all(size.isdigit() for size in sizes):
            return None
        start = sum(map(int, sizes[:index]))
        span = (parts.args[0], axis, start, start + int(sizes[index]))
        return self.graph.call_function(aten.slice.Tensor, span)

    def _linear(self, x: Node, matrix: Node, bias: Node | None) -> Node | None:
        if x not in self.varying or not self._is_weight(matrix, 2):
            return None
        weight = self.graph.call_function(torch.ops.aten.t.default, (matrix,))
        return self.graph.call_function(torch.ops.aten.linear.default, (x, weight, bias))

    def _is_weight(self, node: object, axes: int) -> bool:
        return isinstance(node, Node) and node not in self.varying and len(symbols(node)) == axes


class _Recorder(Interpreter):
    def __init__(self, forward: ForwardPass) -> None:
        super().__init__(forward.module)
        self.forward, self.extra_traceback = forward, False

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if isinstance(value, Tensor):
            self.forward.shapes[node] = value.shape
        if isinstance(value, int | float) or node not in self.forward.varying:
            self.forward.values[node] = value
        return value
