"""A trained model, loaded for use."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from minrank.config.build import build_model, building, is_built_in, is_users_module, model_class
from minrank.config.own_code import code_of, has_changed
from minrank.config.own_source import is_own
from minrank.config.run_settings import RunSettings, own_targets
from minrank.constructors import is_at_hand, name_of, resolve
from minrank.data.arrays import Sequences, as_array, as_float64, given_arrays
from minrank.data.sentences import plain_text, token_ids
from minrank.data.tokenizer import Tokenizer
from minrank.data.units import Units, pad
from minrank.errors import ChangedCode, MinrankError, first_line
from minrank.models.base import Model
from minrank.models.hybrid import MIXERS, Hybrid
from minrank.models.user import UserModel, built_here
from minrank.signature import Signature
from minrank.store.checkpoint import agree, read_checkpoint, read_probe
from minrank.store.files import WRONG_CONTENTS, DamagedFile, failed_on_intact
from minrank.store.out import PathName, nearby
from minrank.store.run import Run, RunFolder
from minrank.store.source import where_is_copy

_PROBED_NUMBERS, _SENTENCES_AT_ONCE = 4096, 256


class TrainedModel(nn.Module):
    """Maps inputs to predictions in the data's own units. `model` is the Lightning module."""

    def __init__(self, model: Model, units: Units | None) -> None:
        super().__init__()
        self.model, self.units = model, units

    @property
    def classes(self) -> list[str] | list[int] | None:
        """The label that each logit stands for, if that is not simply its index."""
        return self.units.label_names if self.units else None

    def forward(self, x: Sequences, mask: Sequences | None = None) -> Tensor:
        """Return vectors, or the logits of labels, on the model's device.

        Args:
            x: inputs as the data held them. A list of unequal sequences is padded at the end.
            mask: 0 at padding, for data that had padding.
        """
        y = self._outputs(x, mask)
        if self.units is None:
            return y
        if y.device.type == "mps":  # It has no float64, which units need.
            return self._by_step(self.units.decode_y(y.cpu()).float().to(y.device))
        return self._by_step(self.units.decode_y(y))

    @torch.no_grad()
    def predict(self, x: Sequences, mask: Sequences | None = None) -> np.ndarray:
        """Return vectors, or the likeliest labels as the data wrote them.

        A forecast has the shape windows x horizon x target columns.

        Args:
            x: inputs as the data held them. A list of unequal sequences is padded at the end.
                For sentences, a list of strings. For a forecast, windows x seq_len x input columns.
            mask: 0 at padding, for data that had padding.
        """
        y = self._outputs(x, mask).cpu()
        if self.model.signature.outputs == "labels":
            y = y.argmax(-1)
        found = (y if self.units is None else self._by_step(self.units.decode_y(y))).numpy()
        return found if self.classes is None else np.asarray(self.classes)[found]

    def _by_step(self, y: Tensor) -> Tensor:
        horizon = self.model.signature.horizon
        return y.unflatten(1, (horizon, -1)) if horizon else y

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.units.tokenizer) if self.units and self.units.tokenizer else None

    def _sentence_outputs(self, texts: Any, tokenizer: Tokenizer, units: Units) -> Tensor:
        if isinstance(texts, str) or not len(texts) or not all(isinstance(t, str) for t in texts):
            raise MinrankError('This model reads a list of sentences, such as ["a fine film"].')
        texts = list(map(plain_text, texts))
        ids = torch.from_numpy(token_ids(tokenizer, texts, self.model.signature.seq_len))
        x = pad(units.encode_x(ids), ids >= 0).to(next(self.model.parameters()).device)
        return torch.cat([self.model(some) for some in x.split(_SENTENCES_AT_ONCE)])

    def _outputs(self, x: Any, mask: Any) -> Tensor:
        """Return the model's outputs in its own units."""
        if self._tokenizer and self.units:
            if mask is not None:
                raise MinrankError("This model pads its sentences by itself. Give no mask.")
            return self._sentence_outputs(x, self._tokenizer, self.units)
        if isinstance(x, list | tuple):
            given = given_arrays({"X": x})
            x, mask = given["X"], given.get("attention_mask") if mask is None else mask
            if "attention_mask" in given and not self.model.signature.padded:
                raise MinrankError(
                    "This model was trained without padding. Give it sequences of one length."
                )
        if self.units is None:
            x = torch.as_tensor(x)
            x = x.float() if x.is_floating_point() else x
        else:
            x = self._encode(self.units, x, mask)
        device = next(self.model.parameters(), x).device
        readings = [x] if self.units is None else self.units.readings(x)
        ys: list[Tensor] = [self.model(own.to(device)) for own in readings]
        if len(ys) == 1:
            return ys[0]
        if self.model.signature.outputs == "labels":
            return torch.stack(ys).log_softmax(-1).logsumexp(0).log_softmax(-1)
        return torch.stack(ys).mean(0)

    def _encode(self, units: Units, x: Any, mask: Any) -> Tensor:
        """This works on the CPU, since not every device has float64."""
        x = x.cpu() if isinstance(x, Tensor) else as_array("x", x)
        signature, attended = self.model.signature, None
        if signature.horizon and units.x_fill is not None:
            window = (signature.seq_len, len(units.x_fill))
            if tuple(x.shape[1:]) != window:
                raise MinrankError(
                    f"This model forecasts from windows x {window[0]} steps x {window[1]} input "
                    f"columns, and x has shape {tuple(x.shape)}."
                )
        if self.model.signature.padded:
            attended = torch.as_tensor(np.ones(x.shape[:2]) if mask is None else mask).cpu() != 0
        if units.token_ids is None and units.token_names is None:
            encoded = units.encode_x(x if isinstance(x, Tensor) else as_float64(x))
        else:
            encoded = units.encode_tokens(x, attended)
        return encoded if attended is None else pad(encoded.nan_to_num(), attended)


def load_trained(path: Path, probed: bool = True, function: Any = None) -> TrainedModel:
    """Without `probed`, a user's model is not held against the run's probe.

    A `function` stands in for the one that made the run's module, whatever its code.
    """
    stored = read_checkpoint(path)
    try:
        spec = RunSettings.from_flat(stored["settings"])
        if function is None:
            _check_targets(path, spec)
        else:
            spec = _made_by(function, spec, path)
        model = _rebuilt(path, spec, Signature(**stored["signature"]))
        try:
            model.load_state_dict(stored["state_dict"])
        except RuntimeError as error:
            if spec.model.code or function:
                raise _changed(path, spec, ": the stored weights do not fit it") from error
            raise
        trained = TrainedModel(model, stored["units"] and Units(**stored["units"])).eval()
    except (KeyError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise DamagedFile(path, first_line(error)) from error
    if spec.model.code and probed:
        _check_probe(path, spec, model, function is None)
    return trained


def _made_by(function: Any, spec: RunSettings, path: Path) -> RunSettings:
    if is_built_in(spec.model) or not (is_users_module(function) or isinstance(function, type)):
        raise MinrankError(
            f"model= is for the function that made a module of your own, and {nearby(path)} holds "
            f"model={spec.model.name}. Remove it."
        )
    return replace(spec, model=replace(spec.model, target=name_of(function, "loaded model")))


def _rebuilt(path: Path, spec: RunSettings, signature: Signature) -> Model:
    """The archive's checksums hold, so a constructor that fails is no sign of damage."""
    if not is_built_in(spec.model):
        with building(f"The model of {nearby(path)}"):
            return build_model(spec, signature)
    try:
        return build_model(spec, signature)
    except (RuntimeError, *WRONG_CONTENTS) as error:
        raise failed_on_intact(path, error) from error


@torch.no_grad()
def probe_output(model: Model, x: Tensor) -> Tensor:
    """Return numbers from all over the model's output, with any draws in it fixed."""
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        y: Tensor = model(x.clone()).flatten()
    count = min(len(y), _PROBED_NUMBERS)
    return y[torch.arange(count) * len(y) // count].double()


def _check_probe(path: Path, spec: RunSettings, model: Model, by_code: bool) -> None:
    run = RunFolder(path.parent)
    probe = read_probe(run) if path == run.checkpoint else None
    if probe and probe.x is not None and probe.output is not None:
        if not agree(probe.output, probe_output(model, probe.x)):
            why = ": its source is the same, but something that it reads gives other outputs"
            raise _changed(path, spec, why)
    elif by_code and spec.model.code != code_of(spec.flat, "model"):
        raise _changed(path, spec, ": a computed value that it reads is another")


def _changed(path: Path, spec: RunSettings, why: str = "") -> ChangedCode:
    return ChangedCode(
        f"The code of model={spec.model.name} has changed since {nearby(path)} was trained{why}. "
        f"{where_is_copy(RunFolder(path.parent))}"
    )


def _check_targets(path: Path, spec: RunSettings) -> None:
    """A file must not choose what gets imported or called."""
    for target in [
        spec.model.target,
        *(own_targets(spec.flat, "model") if spec.model.code else ()),
    ]:
        _require_imported(path, target)
    cls, target = model_class(spec.model.target)[0], spec.model.target
    if cls is UserModel and target not in built_here:
        # Any function of a library is at hand, and the file would choose its arguments.
        module = str(getattr(resolve(target), "__module__", None))
        if not (spec.model.code and is_own(module, ())):
            raise MinrankError(f"{path} holds a {target}. Give that as model=, if you trust it.")
    if issubclass(cls, Hybrid):
        for name in set(spec.model.arguments.get("mixers") or []) - MIXERS.keys():
            _require_imported(path, name)
    if has_changed(spec.flat, "model"):
        raise _changed(path, spec)


def _require_imported(path: Path, target: str) -> None:
    if not is_at_hand(target):
        module = target.partition(".<locals>")[0].rpartition(".")[0]
        how = f"Import {module} first, if you trust it, or give its function as model=."
        if "<" in target:
            how = "Give the function or class that made it, as in load_model(run, model=...)."
        raise MinrankError(f"{path} holds a {target}. {how}")


def load_model(run: Run | PathName, model: Callable[..., nn.Module] | None = None) -> Any:
    """Load a trained model on the CPU, running no code from its file.

    It returns a `TrainedModel`. Your own module is returned as it is, in evaluation mode, unless
    it was trained on a file's standardised data.

    Args:
        run: a `Run`, a run's folder, or its checkpoint.pt.
        model: the function or class that made your own module, if this process does not know it.
    """
    path = run.folder if isinstance(run, Run) else Path(run)
    trained = load_trained(RunFolder(path).checkpoint if path.is_dir() else path, function=model)
    is_plain = isinstance(trained.model, UserModel) and trained.units is None
    return trained.model.module if is_plain else trained
