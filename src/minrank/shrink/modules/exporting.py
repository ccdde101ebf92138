"""Exports a user's module for any shape, saves a truncation of it, and checks both against it."""

import dataclasses
import inspect
import io
import keyword
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from minrank.data.batches import leaves, shapes, tensors, users_code
from minrank.errors import MinrankError, WriteError, first_line
from minrank.shrink.modules.batches import emptied, filled, mapped
from minrank.shrink.modules.graph import ForwardPass, symbols

Forward = Callable[..., Sequence[Tensor]]
"""Takes the tensors of a batch, and returns those of the output."""

_FEW = 3
_EXPORT_FIX = (
    "Its forward pass must not depend in Python on the values in a tensor: use torch.where or "
    "torch.cond there."
)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Turn off dropout, and the caches of transformers' models, for as long as this block lasts."""
    with ExitStack() as stack:
        for own in module.modules():
            stack.callback(setattr, own, "training", own.training)
            if getattr(config := vars(own).get("config"), "use_cache", None) is True:
                stack.callback(setattr, config, "use_cache", True)
                config.use_cache = False  # type: ignore[union-attr]
        module.eval()
        yield


@contextmanager
def _without_fused_layers() -> Iterator[None]:
    """torch's fast path hides a layer's attention in one operator, and gives zeros for padding."""
    enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(enabled)


@contextmanager
def _silently() -> Iterator[None]:
    """A failing export prints its whole graph."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


class _Named(nn.Module):
    """Calls `function(model, *arguments)`. An export takes its arguments' names from `forward`."""

    def __init__(
        self, model: nn.Module, function: Callable[..., Any], names: Sequence[str]
    ) -> None:
        super().__init__()
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in names])

        def forward(*args: Any, **kwargs: Any) -> Any:
            return function(self.model, *signature.bind(*args, **kwargs).args)

        forward.__signature__ = signature  # type: ignore[attr-defined]
        self.model, self.forward = model, forward


def _export(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> ExportedProgram:
    def any_size(leaf: Any) -> Any:
        return dict.fromkeys(range(leaf.ndim), Dim.AUTO) if isinstance(leaf, Tensor) else None

    # The export stores its example, so that holds none of the user's data.
    args, kwargs = mapped(
        lambda x: x.new_zeros(x.shape) if isinstance(x, Tensor) else x, (args, kwargs)
    )
    dynamic = mapped(any_size, (*args, *kwargs.values()))
    with _without_fused_layers(), _silently():
        return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic, strict=False)


def _plain(output: Any) -> Any:
    """Return an output in types that need no other library. That of transformers becomes a tuple."""
    if hasattr(output, "to_tuple"):
        output = output.to_tuple()
    elif dataclasses.is_dataclass(output):
        output = tuple(getattr(output, own.name) for own in dataclasses.fields(output))
    if isinstance(output, Mapping):
        return {key: _plain(item) for key, item in output.items()}
    return tuple(map(_plain, output)) if isinstance(output, list | tuple) else output


def _output_names(output: Any) -> list[str]:
    """Name each tensor by its field, if it has one."""
    fields = getattr(output, "_asdict", lambda: output)()
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        fields = vars(output)
    named = fields.items() if isinstance(fields, Mapping) else [("", output)]
    return [str(name) for name, value in named for _ in tensors(_plain(value))]


class ExportedModule:
    """A user's module, and its forward pass for batches of the `form` of an `example`."""

    def __init__(self, module: nn.Module, form: Any, example: list[Tensor], name: str) -> None:
        self.module, self.form, self.name = module, form, name
        args, kwargs = form
        free = [name for name in inspect.signature(module.forward).parameters if name not in kwargs]
        self.names = [*(free + [f"input_{at}" for at in range(len(args))])[: len(args)], *kwargs]
        if odd := [n for n in kwargs if not str(n).isidentifier() or keyword.iskeyword(n)]:
            raise MinrankError(f"A batch has the key {odd[0]!r}, which is no argument. Rename it.")

        with users_code(f"{name} cannot take the batch {self.describe(example)}"):
            output = self._call(example)
        self.output_form, self.output_names = emptied(_plain(output)), _output_names(output)
        kinds = (type(...), type(None), int, float, str)
        if odd := [own for own in leaves(self.output_form) if not isinstance(own, kinds)]:
            raise MinrankError(
                f"{name} returns a {type(odd[0]).__name__}, which an export cannot. Wrap it in a "
                "module that returns only tensors, or turn its cache off."
            )
        self.example = self._widened(self._cropped(example))
        try:
            with users_code(f"{name} cannot be exported"):
                self.forward = ForwardPass(self._exported(self._flat).module(), self.example)
        except MinrankError as error:
            is_by_value = "data-dependent" in str(error.__cause__)
            raise MinrankError(f"{error}\n{_EXPORT_FIX}" if is_by_value else error) from error

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        """Run the user's own module."""
        return tensors(_plain(self._call(inputs)))

    def _call(self, inputs: Sequence[Tensor]) -> Any:
        args, kwargs = filled(self.form, (x.clone() for x in inputs))
        with _without_fused_layers(), warnings.catch_warnings(action="ignore"):
            return self.module(*args, **kwargs)

    def _flat(self, module: nn.Module, *inputs: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = filled(self.form, inputs)
        return tuple(tensors(_plain(module(*args, **kwargs))))

    @property
    def input_names(self) -> list[str]:
        """A name for each tensor of a batch."""
        values = zip(self.names, (*self.form[0], *self.form[1].values()), strict=True)
        return [
            name if value is ... else f"{name}_{place}"
            for name, value in values
            for place, leaf in enumerate(leaves(value))
            if leaf is ...
        ]

    def _exported(self, function: Callable[..., Any]) -> ExportedProgram:
        return _export(_Named(self.module, function, self.input_names), tuple(self.example), {})

    def describe(self, inputs: Sequence[Tensor]) -> str:
        args, kwargs = filled(self.form, inputs)
        return shapes(kwargs or args)

    def takes(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the module's own output, unless it rejects these shapes."""
        with suppress(Exception):
            return self(*inputs)
        return None

    def _cropped(self, example: list[Tensor]) -> list[Tensor]:
        """Finding and checking attention take a few examples as well as many."""
        count = example[0].shape[:1]
        few = [x[:_FEW] if x.ndim and x.shape[:1] == count else x for x in example]
        return few if self.takes(few) else example

    def _widened(self, example: list[Tensor]) -> list[Tensor]:
        """An export fixes any size that is 1 in its example: a batch of one, or a single token."""
        for axis in (0, 1):
            wider = [
                torch.cat([x] * _FEW, axis)
                if x.ndim > axis and x.shape[axis] == 1 and (axis == 0 or x.ndim <= 3)
                else x
                for x in example
            ]
            # Only an axis that broadcasts leaves the output's shape as it was.
            if any(x is not own for x, own in zip(wider, example, strict=True)):
                before, after = self(*example), self.takes(wider) or []
                if any(x.shape != own.shape for x, own in zip(after, before, strict=False)):
                    example = wider
        return example

    def other_shapes(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Yield the example at other sizes that the module takes, each with the module's output."""
        sizes = [
            (place, axis, str(self.example[place].shape[axis]), symbol)
            for place, node in enumerate(self.forward.inputs)
            for axis, symbol in enumerate(symbols(node))
        ]
        alike = {
            tuple(own[:2] for own in sizes if name in own[2:]) for one in sizes for name in one[2:]
        }
        for axes in sorted(alike):
            size = self.example[axes[0][0]].shape[axes[0][1]]
            # On a GPU, a position past a table's end would stop the process.
            longer = [size + 3] if self.example[0].is_cpu else []
            for new in sorted({1, size // 2 + 1, *longer} - {size}) if size > 1 else ():
                inputs = _resized(self.example, axes, new)
                if (output := self.takes(inputs)) is not None:
                    yield inputs, output

    def line_that_fixes(self, place: int, axis: int) -> str:
        """Return where the user's code turns this size into a plain number, if that can be found."""
        lines: list[str] = []

        def watched(module: nn.Module, *inputs: Tensor) -> tuple[Tensor, ...]:
            def watch(frame: Any, event: str, _: object) -> Any:
                package = frame.f_globals.get("__name__", "").partition(".")[0]
                is_called = frame.f_back.f_trace is watch or frame.f_code.co_name == "forward"
                if package in ("torch", "minrank") or not is_called:
                    return None
                if event == "line" and not str(inputs[place].shape[axis]).isdigit():
                    lines.append(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}")
                return watch

            before = sys.gettrace()
            sys.settrace(watch)
            try:
                return self._flat(module, *inputs)
            finally:
                sys.settrace(before)

        with suppress(Exception):
            self._exported(watched)
        return f", at {lines[-1]}" if lines else ""

    def save(self, truncation: nn.Module, path: Path) -> Forward:
        """Export a module like `forward.module`, to be called as the user's is. Read it back."""

        def as_the_users(module: nn.Module, *arguments: Any) -> Any:
            return filled(self.output_form, module(*tensors(arguments)))

        with users_code(f"{self.name} cannot be exported with narrower heads"):
            named = _Named(truncation, as_the_users, self.names)
            program = _export(named, *filled(self.form, self.example))
        with _silently():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    torch.export.save(program, file)
            except OSError as error:
                raise WriteError.of(path, error) from error
            except Exception as error:  # Each operator and type has its own way to fail.
                raise MinrankError(f"{self.name} cannot be saved ({first_line(error)}).") from error
            with path.open("rb") as written:
                return _Saved(torch.export.load(written).module(), self.form)


class _Saved(nn.Module):
    def __init__(self, model: nn.Module, form: Any) -> None:
        super().__init__()
        self.model, self.form = model, form

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        args, kwargs = filled(self.form, inputs)
        return tensors(self.model(*args, **kwargs))


def _resized(inputs: Sequence[Tensor], axes: Sequence[tuple[int, int]], size: int) -> list[Tensor]:
    """Crop or repeat the tensors at these places along these axes."""
    inputs = list(inputs)
    for place, axis in axes:
        x = inputs[place]
        inputs[place] = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return inputs


def distance(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative error of any output. What is not finite must be so in both."""
    errors = [0.0]
    for x, own in zip(found, expected, strict=True):
        if x.shape != own.shape or not x.isfinite().equal(finite := own.isfinite()):
            return float("inf")
        # Whole numbers, such as an argmax, may flip at a tie.
        if own.is_floating_point():
            x, own = x[finite].float(), own[finite].float()
            errors.append(((x - own).norm() / own.norm().clamp(min=1e-20)).item())
    return max(errors)
