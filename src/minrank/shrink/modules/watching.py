"""One pass of the whole model that keeps what attention saw, and tells padding from real positions."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.fx import Interpreter, Node

from minrank.shrink.modules.batches import Batch
from minrank.shrink.modules.finding import FUSED, Attention, Operand, tensors_of, with_tensor
from minrank.shrink.modules.graph import argument, operation, symbols
from minrank.shrink.modules.model import TrainedModule
from minrank.signature import IGNORED

# Masks add -10,000 or less to a score.
_MASKED = -5000.0


class WatchedPass(Interpreter):
    """With `gradients`, `seen` has every operand, and outputs and values can be differentiated by."""

    def __init__(self, model: TrainedModule, batch: Batch, gradients: bool = False) -> None:
        super().__init__(model.forward.module)
        self.model, self.batch, self.gradients, self.extra_traceback = (
            model,
            batch,
            gradients,
            False,
        )
        self.uses = [use for layer in model.layers for use in layer.uses]
        self.seen: dict[Operand, Tensor] = {}
        self.visible: dict[Attention, Bool[Tensor, "sequences keys"]] = {}
        """The keys that some query may attend to, where there is a mask."""
        self._products = {own.product: use for use in self.uses for own in use.operands.values()}
        self._scores = {use.scores[0]: use for use in self.uses if use.scores}
        try:
            with torch.set_grad_enabled(gradients):
                self.outputs: Sequence[Tensor] = self.run(*batch.to(model.device))
        except Exception as error:
            raise model.failure(batch, error) from error

    def get_attr(self, *arguments: Any) -> Any:
        value = super().get_attr(*arguments)
        return value.detach() if isinstance(value, Tensor) else value

    def run_node(self, node: Node) -> Any:
        if (use := self._products.get(node)) is None:
            value = super().run_node(node)
            if (use := self._scores.get(node)) and use.scores:
                self.visible[use] = use.scores[1].by_head(value > _MASKED).any(2).any(0)
            return value
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if (
            operation(node) == FUSED
            and (mask := self.env.get(argument(node, 3, "attn_mask"))) is not None
        ):
            allowed = (mask > _MASKED if mask.is_floating_point() else mask).any(-2, keepdim=True)
            allowed = allowed.expand(*args[0].shape[:-2], 1, args[1].shape[-2])
            self.visible[use] = use.operands["queries"].layout.by_head(allowed).any(2).any(0)
        if not self.gradients:
            return node.target(*args, **kwargs)  # type: ignore[operator]
        for role, own in use.operands.items():
            if own.product is node and own.place is not None:
                self.seen[own] = x = self.env[tensors_of(node)[own.place]].clone()
                if role == "values":
                    args = with_tensor(operation(node), args, own.place, x.requires_grad_())
        value = node.target(*args, **kwargs)  # type: ignore[operator]
        if use.operands["outputs"].product is node:
            self.seen[use.operands["outputs"]] = value
        return value.clone()

    def predictions(self) -> list["Prediction"]:
        return [Prediction(self, place) for place in self.model.measured]


class Prediction:
    """Which entries of one output belong to which example, and which are not padding."""

    def __init__(self, watched: WatchedPass, place: int) -> None:
        model, self.place = watched.model, place
        sizes, output = symbols(model.forward.outputs[place]), watched.outputs[place]
        self.batch_axis = sizes.index(own) if (own := model.batch_symbol) in sizes else None
        """None if the batch is one example, or its examples are not kept apart."""
        self.token_axis: int | None = None
        self.real: Tensor | None = None
        """For each example and token."""
        target = watched.batch.target
        if self.batch_axis is None:
            return
        free = {size: axis for axis, size in enumerate(sizes) if axis != self.batch_axis}
        for use in reversed(watched.uses):
            length = use.operands["keys"].length()
            # A fixed length could be mistaken for the number of classes.
            if (
                use.is_self
                and length in free
                and not (length.isdigit() and free[length] == len(sizes) - 1)
            ):
                self.token_axis, visible = free[length], watched.visible.get(use)
                if visible is not None and len(visible) == output.shape[self.batch_axis]:
                    self.real = visible
                break
        if (
            target is not None
            and output.ndim == 3
            and target.shape == output.shape[:2]
            and self.batch_axis < 2
        ):
            counted = (target != IGNORED).movedim(self.batch_axis, 0).to(output.device)
            if not target.is_floating_point():
                self.token_axis = 1 - self.batch_axis
                self.real = counted if self.real is None else counted & self.real

    def by_example(self, outputs: Sequence[Tensor]) -> Iterator[Float[Tensor, "positions width"]]:
        """Yield the real positions of each example. One that has none yields all."""
        x = outputs[self.place]
        if self.batch_axis is None:
            x = x[None]
        elif self.token_axis is None:
            x = x.movedim(self.batch_axis, 0)
        else:
            x = x.movedim((self.batch_axis, self.token_axis), (0, 1))
        for index, own in enumerate(x.unbind()):
            if self.real is not None and self.real[index].any():
                own = own[self.real[index]]
            is_scalar = own.ndim == (self.token_axis is not None)
            yield own.reshape(-1, 1 if is_scalar else own.shape[-1])
