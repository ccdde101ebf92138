"""The whole shrink of one module: choose each layer's size, save the model, and measure it."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from minrank.errors import MinrankError
from minrank.pretrained.files import Row, write_tensors
from minrank.pretrained.loading import full_precision
from minrank.pretrained.losses import BudgetSearch, Loss
from minrank.shrink.directions import falling_gains
from minrank.shrink.files import ModuleFindings, ModuleSettings, checksums
from minrank.shrink.fit import digest_of
from minrank.shrink.modules.batches import BatchSet, filled
from minrank.shrink.modules.exporting import Forward
from minrank.shrink.modules.fit import HeadFit, Method
from minrank.shrink.modules.model import TrainedModule, weights_of
from minrank.shrink.modules.scores import Scorer
from minrank.theory.spectra import allot
from minrank.training.timing import least_seconds

EXPORT, TRUNCATION = "model.pt2", "truncation.safetensors"

_SEARCH_STEPS = 64
_COSTED_EXAMPLES, _CURVE_EXAMPLES = 128, 256


class Truncations:
    """Builds and measures the model at any sizes."""

    def __init__(self, fit: HeadFit, scorer: Scorer, train: BatchSet) -> None:
        self.fit, self.scorer, self.train, self.model = fit, scorer, train, fit.model
        self.full = [layer.size for layer in self.model.layers]

    def uniform(self, size: int) -> list[int]:
        return [min(size, full) for full in self.full]

    def build(self, sizes: Sequence[int], method: Method = "fitted") -> Forward:
        return self.model.truncated(self.fit.maps(sizes, method))

    def row(self, sizes: Sequence[int], split: BatchSet, method: Method = "fitted") -> Row:
        return self.scorer.row([method, sizes], partial(self.build, sizes, method), split)

    def allotted(self, total: int) -> list[int]:
        """Share `total` directions among the layers, each to where it saves most."""
        return list(allot(self._gains, total).tolist())

    @cached_property
    def _gains(self) -> Float[Tensor, "layers d"]:
        """Truncate one layer at a time to a few sizes, and measure how far the output moves."""
        split, layers = self.train.thinned(_COSTED_EXAMPLES), len(self.full)
        tried = [sorted({1, full // 8, full // 4, full // 2} - {0, full}) for full in self.full]
        total = split.examples * sum(map(len, tried)) * (layers > 1)
        self.scorer.progress_bar.stage("measuring each layer", total, "example")
        gains = torch.full((layers, max(self.full)), -math.inf, dtype=torch.float64)
        for index, (full, own) in enumerate(zip(self.full, tried, strict=True)):
            if layers == 1 or not own:
                gains[index, :full] = 0
                continue
            alone = ([*self.full[:index], size, *self.full[index + 1 :]] for size in own)
            costs = [self.scorer.cost(sizes, partial(self.build, sizes), split) for sizes in alone]
            gains[index, :full] = falling_gains(_cost_at_each_size(own, costs, full)[None])[0]
        return gains


def _cost_at_each_size(sizes: list[int], costs: list[float], full: int) -> Float[Tensor, "full+1"]:
    """Between measured sizes a cost falls as a power, and from the last as the square of what is left."""
    every = np.arange(1, full + 1)
    logs = np.log(np.nan_to_num(costs, nan=1e30, posinf=1e30).clip(min=1e-30))
    between = np.exp(np.interp(np.log(every), np.log(sizes), logs))
    found = between * np.minimum(1, (full - every) / (full - sizes[-1])) ** 2
    return torch.from_numpy(np.concatenate([[3 * found.max()], found]))


def shrink_and_measure(
    truncations: Truncations,
    sets: dict[str, BatchSet],
    settings: ModuleSettings,
    check: dict[str, float],
    folder: Path,
) -> ModuleFindings:
    """Save the shrunk model in `folder`. Its figures are those of the model read back from there."""
    model, scorer, test = truncations.model, truncations.scorer, sets["test"]
    if settings.rank is not None:
        sizes, search = truncations.uniform(settings.rank), list[Row]()
    else:
        sizes, search = _search(truncations, sets["validation"], test, settings.tolerance or 0)
    scorer.progress_bar.say("saving the model")
    maps = truncations.fit.maps(sizes)
    built = model.truncated(maps)
    saved = model.exported.save(built, folder / EXPORT)
    with full_precision():
        model.require_saved(saved, built)
    del built
    named = {
        f"{at}.{role}": x.contiguous() for at, own in enumerate(maps) for role, x in own.items()
    }
    write_tensors(folder / TRUNCATION, named, sha256=digest_of(named), **record_of(model))

    judged = [sets[name] for name in ("test", "validation") if name in sets]
    scorer.progress_bar.stage(
        "testing", sum(own.examples for own in judged[: 1 if search else 2]), "example"
    )
    losses: list[Row] = [{"set": "test"} | scorer.row(["saved", sizes], lambda: saved, test)]
    losses += [{"set": own.name} | truncations.row(sizes, own) for own in judged[1:]]
    mean_size = sum(sizes) / len(sizes)
    curve = _curve(truncations, sizes, test.thinned(_CURVE_EXAMPLES), settings)
    scorer.progress_bar.say("timing")
    return ModuleFindings(
        head_size=mean_size,
        confirmed=losses[0]["upper_limit"] <= (settings.tolerance or 0) if search else None,
        losses=losses,
        curve=curve,
        sizes=[_size_row(model, index, size) for index, size in enumerate(sizes)],
        left_alone=[{"name": name, "reason": why} for name, why in model.left_alone.items()],
        speed=[_speed(model, saved, test)],
        before=weights_of(model.module),
        after=weights_of(saved),
        search=search,
        examples={name: own.examples for name, own in sets.items()},
        check=check,
        call=_call(model),
        files=checksums(folder),
    )


def record_of(model: TrainedModule) -> dict[str, str]:
    """Return what a stored truncation says of the model that it fits."""
    layers = [
        f"{own.name} {own.size} {own.units('keys')} {own.units('values')}" for own in model.layers
    ]
    return {"model_sha256": model.sha256, "layers": "\n".join(layers)}


def _search(
    truncations: Truncations, validation: BatchSet, test: BatchSet, tolerance: float
) -> tuple[list[int], list[Row]]:
    """Return the smallest sizes that are safely within the tolerance, and the trials that found them."""
    layers, whole = len(truncations.full), sum(truncations.full)
    steps = np.geomspace(layers, max(layers, whole - 1), _SEARCH_STEPS).round().astype(int)
    totals, search = sorted(set(steps.tolist())), BudgetSearch(tolerance)
    truncations.allotted(whole)
    trials = 1 + math.ceil(math.log2(len(totals)))
    truncations.scorer.progress_bar.stage("choosing sizes", trials * validation.examples, "example")
    # The test set's own interval must fit too, or it would confirm only half the time.
    room = math.sqrt(validation.examples / test.examples)

    def passes(room: float, total: int) -> bool:
        row = truncations.row(truncations.allotted(total), validation)
        limit = row["upper_limit"] + (room and room * (row["upper_limit"] - row["increase"]))
        loss = Loss(
            loss=row["value"],
            increase=row["increase"],
            standard_error=row["standard_error"],
            upper_limit=limit,
        )
        return search.passes(loss, head_size=total / layers)

    found = search.smallest(totals, partial(passes, room)) or search.smallest(
        totals, partial(passes, 0)
    )
    if found is None:
        needed = truncations.row(truncations.allotted(totals[-1]), validation)["upper_limit"]
        limit = f"may lose {needed:.2g}" if math.isfinite(needed) else "cannot be bounded"
        raise MinrankError(
            f"No smaller heads are known to stay within tolerance={tolerance:g}: on "
            f"{validation.examples:,} validation examples, even the least truncation {limit}. Give "
            "more examples, raise tolerance, or give rank= instead. The same out reuses the fit."
        )
    return truncations.allotted(found), list(search.trials.values())


def _curve(
    truncations: Truncations, sizes: list[int], split: BatchSet, settings: ModuleSettings
) -> list[Row]:
    """Compare the methods with one size for all layers. The saved model's mean size is among those."""
    assert isinstance(settings.curve, list)
    if not settings.curve:
        return []
    compared = {
        *settings.curve,
        max(sizes) if settings.rank else math.ceil(sum(sizes) / len(sizes)),
    }
    trials: list[tuple[str, list[int], Method]] = [("saved", sizes, "fitted")]
    for size in sorted(own for own in compared if own < max(truncations.full)):
        trials += [(method, truncations.uniform(size), method) for method in get_args(Method)]
    truncations.scorer.progress_bar.stage(
        "comparing methods", len(trials) * split.examples, "example"
    )
    return [
        {"method": name, "head_size": sum(own) / len(own)} | truncations.row(own, split, method)
        for name, own, method in trials
    ]


def _size_row(model: TrainedModule, index: int, size: int) -> Row:
    layer = model.layers[index]
    apart = [
        role
        for role, own in layer.operands.items()
        if not own.projection and size < layer.sizes[role]
    ]
    return {
        "layer": index,
        "name": layer.name,
        "heads": math.prod(layer.operands["queries"].layout.heads),
        "size": size,
        "full_size": layer.size,
        "not_folded": " ".join(apart),
    }


def _call(model: TrainedModule) -> str:
    """Return the arguments of a call of the saved model."""
    count, names = len(model.exported.form[0]), model.exported.names
    return ", ".join([*names[:count], *(f"{name}={name}" for name in names[count:])])


def _speed(model: TrainedModule, saved: Forward, split: BatchSet) -> Row:
    """Time the user's module, its export at full size, and the saved one."""
    middle = len(split) // 2 - (len(split) == 2)
    batch = split[middle]

    def original(*inputs: Tensor) -> object:
        args, kwargs = filled(model.exported.form, inputs)
        with warnings.catch_warnings(action="ignore"):
            return model.module(*args, **kwargs)

    def one_pass(forward: Callable[..., object]) -> None:
        inputs = batch.to(model.device)
        forward(*inputs)
        # Reading a number waits for the device.
        inputs[0].new_zeros(()).item()

    seconds = least_seconds([partial(one_pass, f) for f in (original, model.forward.module, saved)])
    before, exported, after = (split.counts[middle] / own for own in seconds)
    return {
        "batch": split.counts[middle],
        "examples_per_second_before": before,
        "examples_per_second_after": after,
        "speedup": after / before,
        "speedup_over_export": after / exported,
    }
