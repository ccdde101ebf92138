"""Checks on a user's own code: that it acts as it did when a run was stored, and is causal."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from minrank.config.build import build_model, build_task
from minrank.config.run_settings import RunSettings, flat_task, identifying
from minrank.errors import ChangedCode, MinrankError
from minrank.models.base import Model
from minrank.signature import Split
from minrank.store.checkpoint import Probe, agree, read_probe, write_probe
from minrank.store.out import OutFolder, nearby
from minrank.store.run import RunFolder
from minrank.tasks.base import Task, take
from minrank.training.trained import load_trained, probe_output

_SEQUENCES = 4
_MOST_ROWS, _MOST_NUMBERS = 1024, 2**22
_summaries: WeakKeyDictionary[Task, dict[str, Tensor]] = WeakKeyDictionary()
_PLACES = 8
_ROUNDING = 1e-4


def take_probe(spec: RunSettings, run: RunFolder, task: Task, split: Split) -> None:
    """Store the probe of the checkpoint that was just written, if it has any of a user's code."""
    x = output = None
    if spec.model.code and not task.streams:
        # Loading it will say what is wrong with a model that cannot be loaded or called.
        with suppress(Exception):
            count = min(_SEQUENCES, spec.trainer.batch_size, len(split["x"]))
            x = take(split, torch.arange(count))["x"]
            model = load_trained(run.checkpoint, probed=False).model
            first = probe_output(model, x)
            output = first if agree(first, probe_output(model, x)) else None
    if (spec.model.code or spec.task.code) and not task.streams:
        write_probe(run, Probe(_summary(task) if spec.task.code else None, x, output))


def _summary(task: Task) -> dict[str, Tensor]:
    """Return a weighted sum of each of many sequences, taken evenly from the task's data."""
    if task not in _summaries:
        sums = {}
        for name, split in zip(("train", "held_out"), task.splits, strict=True):
            size = len(split["x"])
            per_row = sum(array.shape.numel() for array in split.values()) // size
            count = max(1, min(size, _MOST_ROWS, _MOST_NUMBERS // per_row))
            for key, rows in take(split, torch.arange(count) * size // count).items():
                rows = rows.detach().cpu().reshape(count, -1).double().nan_to_num(0, 0, 0)
                sums[f"{name}.{key}"] = rows @ torch.arange(rows.shape[1]).double().cos()
        _summaries[task] = sums
    return _summaries[task]


class ProbeCheck:
    """Refuses to add to, or reprint, runs whose code has the same source and now acts otherwise."""

    def __init__(self, out: OutFolder) -> None:
        self.out = out
        self._waiting = [
            (run, spec) for run in map(out.run, out.run_ids()) if (spec := _probed_settings(run))
        ]

    def __call__(self, asked: Sequence[RunSettings]) -> None:
        """One stored run speaks for each task, and for each model at each of its sizes."""
        tasks = {_task_key(spec): spec for spec in asked if spec.task.code and self._waiting}
        models = {spec.model.code for spec in asked if spec.model.code}
        seen, waiting, self._waiting = set(), self._waiting, []
        for run, stored in waiting:
            task = tasks.get(_task_key(stored))
            if task and task.task_key not in seen and self._check_data(run, task):
                seen.add(task.task_key)
            if stored.model.code in models and stored.model_key not in seen:
                seen.add(stored.model_key)
                _check_model(run)
            if (stored.task.code and not task) or stored.model.code not in {None, *models}:
                self._waiting.append((run, stored))

    def _check_data(self, run: RunFolder, spec: RunSettings) -> bool:
        """Return whether the run had any to compare with."""
        probe = read_probe(run)
        if probe is None or probe.data is None:
            return False
        found = _summary(build_task(spec.task))
        if found.keys() != probe.data.keys() or not all(
            agree(probe.data[key], found[key]) for key in found
        ):
            raise ChangedCode(
                f"task={spec.task.name} has changed: its source is the same, but its data are not "
                f"those of the runs in {nearby(self.out.path)}. Choose another out. To resume in "
                "future, seed `generate`, and make what it reads an argument (a file's goes in `files`)."
            )
        return True


def _probed_settings(run: RunFolder) -> RunSettings | None:
    with suppress(MinrankError):
        return run.read_settings() if run.probe.exists() else None
    return None


def _task_key(spec: RunSettings) -> str:
    return repr(sorted(identifying(flat_task(spec.task)).items()))


def _check_model(run: RunFolder) -> None:
    try:
        load_trained(run.checkpoint)
    except ChangedCode as error:
        raise ChangedCode(
            f"{error} To train the model as it is now, choose another out."
        ) from error
    except MinrankError:
        pass  # A damaged run is repaired, or reported, later.


def is_users_own(model: Model) -> bool:
    return any(
        not type(part).__module__.startswith(("minrank.", "torch.")) for part in model.modules()
    )


@torch.no_grad()
def require_causal(spec: RunSettings, model: Model, train: Split) -> None:
    """Give sequences each other's endings, and refuse the model if an earlier output moves.

    Built-in models follow `model.causal`, and `model.causal=false` asks for a model that looks ahead.
    """
    signature = model.signature
    asked = spec.model.arguments.get("causal") is False
    if not signature.causal or signature.per_sequence or asked or not is_users_own(model):
        return
    model = build_model(spec, signature).eval()
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.requires_grad:
            # A path that starts with zero weights would open only in training.
            weight.add_(0.1 * torch.randn(weight.shape, generator=generator))
    x = take(train, torch.randperm(len(train["x"]), generator=generator)[:_SEQUENCES])["x"]
    whole = _predicted(model, x)
    for place in sorted(set(torch.linspace(1, x.shape[1] - 1, _PLACES).long().tolist()) - {0}):
        changed = _predicted(model, torch.cat([x[:, :place], x.roll(1, 0)[:, place:]], dim=1))
        if (changed - whole)[:, :place].abs().max() > _ROUNDING * whole.abs().max():
            raise MinrankError(
                f"model={spec.model.name} is not causal, and task={spec.task.name} is: its outputs up "
                f"to position {place} change with later tokens. Mask its attention, and pad its "
                "convolutions on the left."
            )


def _predicted(model: Model, x: torch.Tensor) -> torch.Tensor:
    """A model that draws random numbers gets the same ones each time."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        prediction: torch.Tensor = model(x)
    return prediction
