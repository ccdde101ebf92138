"""A trained module seen as layers of heads, once it is known that truncating it changes nothing else."""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from minrank.data.batches import bytes_of, shapes, tensors, users_code
from minrank.errors import MinrankError, first_line
from minrank.pretrained.files import Row
from minrank.pretrained.losses import ROUNDING
from minrank.shrink.modules.batches import Batch, filled, read_batch
from minrank.shrink.modules.exporting import ExportedModule, Forward, distance
from minrank.shrink.modules.finding import HALVES, AttentionLayer, find_attention
from minrank.shrink.modules.folding import HeadMaps, truncated
from minrank.shrink.modules.graph import symbols


class TrainedModule:
    """Make it inside `evaluating(module)`."""

    def __init__(self, module: nn.Module, batch: Any, name: str) -> None:
        self.module, self.name = module, name
        weights = [weight for weight in module.parameters() if weight.is_floating_point()]
        self.device = weights[0].device if weights else torch.device("cpu")
        self.dtype = min(
            (w.dtype for w in weights), key=lambda d: d.itemsize, default=torch.float32
        )
        form, first = read_batch(batch, module)
        self.exported = ExportedModule(module, form, first.to(self.device), name)
        self.forward = self.exported.forward
        self.measured = self._measured_outputs()
        """The places of the outputs that a truncation must keep. A metric gets the first."""
        self.layers, self.left_alone = self._layers()
        self.batch_axes = self._batch_axes()
        """The inputs' places and axes along which examples lie."""
        self.notes: list[str] = []

    def _measured_outputs(self) -> list[int]:
        values = [getattr(node, "meta", {}).get("val") for node in self.forward.outputs]
        places = [
            at for at, x in enumerate(values) if x is not None and x.ndim and x.is_floating_point()
        ]
        if not places:
            raise MinrankError(
                f"{self.name} returns no array of floating-point numbers, so nothing tells how far "
                "a truncation moves it. Give the module that returns its logits or features."
            )
        names = self.exported.output_names
        return [at for at in places if names[at].endswith("logits")] or places[:1]

    def _layers(self) -> tuple[list[AttentionLayer], dict[str, str]]:
        layers, left = find_attention(self.forward)
        needed: set[Node] = {self.forward.outputs[at] for at in self.measured}
        for node in reversed(self.forward.graph.nodes):
            # A change in place may reach the output by way of another view.
            if node in needed or (node.op == "call_function" and node.is_impure()):
                needed.update(node.all_input_nodes)
        for layer in list(layers):
            if not any(use.operands["outputs"].product in needed for use in layer.uses):
                left[layer.name] = "the output that is measured does not depend on it"
                layers.remove(layer)
        if not layers:
            seen = "".join(f" {name} is left alone: {why}." for name, why in list(left.items())[:3])
            raise MinrankError(
                f"{self.name} has no attention to truncate.{seen} minrank looks for "
                "scaled_dot_product_attention, nn.MultiheadAttention, and a softmax between two "
                "products."
            )
        return layers, left

    def _batch_axes(self) -> list[tuple[int, int]]:
        """The batch size is the input size that attention's leading axes vary with."""
        queries = self.layers[0].operands["outputs"]
        axes = [axis for axis in queries.layout.axes[:-2] if axis is not None]
        factors = [own for axis in axes for own in symbols(queries.node)[axis].split("*")]
        sizes = {
            (place, axis): size
            for place, node in enumerate(self.forward.inputs)
            for axis, size in enumerate(symbols(node))
        }
        varying = [own for own in factors if not own.isdigit() and own in sizes.values()]
        found = [where for where, size in sizes.items() if size in varying[:1]]
        # A mask that is only indexed is not tied to that size.
        example = self.exported.example
        return found + [
            (place, 0)
            for (place, axis), size in sizes.items()
            if found and not axis and not size.isdigit() and place not in dict(found)
            if len(example[place]) == example[found[0][0]].shape[found[0][1]]
        ]

    @property
    def batch_symbol(self) -> str | None:
        places = self.batch_axes[:1]
        return next((symbols(self.forward.inputs[at])[axis] for at, axis in places), None)

    def read(self, given: Any) -> tuple[Batch, int]:
        """Return one of the user's batches, and the number of its examples."""
        form, batch = read_batch(given, self.module)
        if form != self.exported.form:
            raise MinrankError(
                f"The batches differ in more than their tensors, as {shapes(given)} does from the "
                "first. An export fixes all else. Give the same keys, with tensors for what varies."
            )
        args, kwargs = filled(form, batch.inputs)
        batch = Batch(tensors([args, [kwargs[key] for key in self.exported.form[1]]]), batch.target)
        sizes = (batch.inputs[place].shape[axis] for place, axis in self.batch_axes)
        return batch, next(sizes, 1)

    def truncated(self, maps: Sequence[HeadMaps]) -> GraphModule:
        return truncated(self.forward, self.layers, maps)

    def run(self, forward: Forward, batch: Batch) -> Sequence[Tensor]:
        """Run the exported forward pass, or a truncation of it."""
        try:
            with torch.no_grad():
                return forward(*batch.to(self.device))
        except Exception as error:
            raise self.failure(batch, error) from error

    def failure(self, batch: Batch, error: Exception) -> MinrankError:
        """Explain why an export failed on a batch. If the module fails too, the batch is at fault."""
        given = self.exported.describe(batch.inputs)
        with users_code(f"{self.name} cannot take the batch {given}"):
            self.exported(*batch.to(self.device))
        example = self.exported.example
        fixed = (
            self.exported.line_that_fixes(place, axis)
            for place, node in enumerate(self.forward.inputs)
            for axis, size in enumerate(symbols(node))
            if size.isdigit() and batch.inputs[place].shape[axis:][:1] != (int(size),)
        )
        return MinrankError(
            f"{self.name} cannot be exported for every shape: made for "
            f"{self.exported.describe(example)}, it fails on {given} ({first_line(error)})"
            f"{next(fixed, '')}. Read sizes with x.shape, and not len(x) or int(), and do not loop "
            "or branch on them."
        )

    def check(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Refuse a module that changes when every head is rotated, and folded at its full size.

        That runs all that a truncation does, on real batches and at other sizes and lengths.
        """
        rotated = self.truncated([_rotation(layer) for layer in self.layers])
        apart = 0.0
        for batch in batches:
            with users_code(
                f"{self.name} cannot take the batch {self.exported.describe(batch.inputs)}"
            ):
                own = self.exported(*batch.to(self.device))
            apart = max(apart, self._require_same(self.run(rotated, batch), own, batch))
        self.probes, refused = [Batch(self.exported.example)], []
        for inputs, own in self.exported.other_shapes():
            try:
                with torch.no_grad():
                    found = rotated(*Batch(inputs).to(self.device))
            except Exception as error:
                if not self.batch_axes and len(inputs[0]) != len(self.exported.example[0]):
                    raise self.failure(Batch(inputs), error) from error
                refused.append(f"{self.exported.describe(inputs)} ({first_line(error)[:100]})")
                continue
            self.probes.append(Batch(inputs))
            apart = max(apart, self._require_same(found, own, self.probes[-1]))
        if refused:
            self.notes.append(
                f"The saved model refuses some shapes that the original takes, such as "
                f"{refused[-1]}. The forward pass loops or branches on a size."
            )
        return {"output_difference": apart, "tolerance": ROUNDING[self.dtype]}

    def require_saved(self, saved: Forward, built: Forward) -> None:
        """Refuse an export that is not the truncation which was measured."""
        for batch in self.probes:
            self._require_same(self.run(saved, batch), self.run(built, batch), batch)

    def _require_same(self, found: Sequence[Tensor], own: Sequence[Tensor], batch: Batch) -> float:
        if (apart := distance(found, own)) <= ROUNDING[self.dtype]:
            return apart
        inputs = batch.to(self.device)
        fix = "Its forward pass depends on something that an export does not see."
        if distance(self.exported(*inputs), self.exported(*inputs)) > 1e-5:
            fix = "It answers differently each time, even in eval mode. Turn off its dropout there."
        elif self.dtype.itemsize < 4:
            fix = "Convert it to float32."
        raise MinrankError(
            f"minrank cannot reproduce {self.name}: at full size, its output on "
            f"{self.exported.describe(inputs)} is off by {apart:.2g} of its size, where "
            f"{ROUNDING[self.dtype]:g} is allowed. {fix} Nothing was saved."
        )

    @cached_property
    def sha256(self) -> str:
        digest = hashlib.sha256()
        # Buffers that are not saved may be caches, which any forward pass changes.
        weights = {k: x for k, x in self.module.state_dict().items() if isinstance(x, Tensor)}
        for name, x in sorted(weights.items()):
            digest.update(f"{name}{list(x.shape)}".encode())
            digest.update(bytes_of(x).data)
        return digest.hexdigest()

    @property
    def head_size(self) -> int:
        return max(layer.size for layer in self.layers)

    def describe(self) -> Row:
        return {
            "checkpoint": self.name,
            "type": type(self.module).__name__,
            "layers": len(self.layers),
            "head_size": self.head_size,
            "parameters": weights_of(self.module)["parameters"],
            "sha256": self.sha256,
        }


def weights_of(module: Any) -> Row:
    weights = list(module.parameters())
    return {
        "parameters": sum(weight.numel() for weight in weights),
        "weight_bytes": sum(weight.nbytes for weight in weights),
    }


def _rotation(layer: AttentionLayer) -> HeadMaps:
    maps, generator = {}, torch.Generator().manual_seed(0)
    for first, second in HALVES:
        size = layer.sizes[first]
        draws = torch.randn(layer.units(first), size, size, generator=generator)
        maps[first] = maps[second] = torch.linalg.qr(draws).Q
    return maps | {"offset": torch.zeros(layer.units("outputs"), layer.sizes["outputs"])}
