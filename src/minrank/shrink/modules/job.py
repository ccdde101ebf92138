"""From a user's module and data to a shrink that is checked and planned, and back to its export."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch
from torch import nn

from minrank.data.metrics import Metric
from minrank.errors import MinrankError
from minrank.pretrained.files import identify
from minrank.pretrained.job import PretrainedJob
from minrank.pretrained.loading import full_precision
from minrank.shrink.files import ModuleFindings, ModuleSettings, ModuleShrink
from minrank.shrink.fit import Stages, digest_of
from minrank.shrink.modules.batches import BatchSet, parts_of, stored_set
from minrank.shrink.modules.exporting import evaluating
from minrank.shrink.modules.fit import HeadFit
from minrank.shrink.modules.folding import HeadMaps
from minrank.shrink.modules.measure import (
    TRUNCATION,
    Truncations,
    record_of,
    shrink_and_measure,
)
from minrank.shrink.modules.model import TrainedModule
from minrank.shrink.modules.scores import KEPT_BYTES, Scorer, for_metric, joined_pairs, original_of
from minrank.store.files import DamagedFile, read_tensors
from minrank.store.out import PathName
from minrank.store.provenance import provenance

_TRIED_EXAMPLES = 64


@dataclass(frozen=True)
class PlannedShrink:
    plan: ModuleShrink
    fit_id: str
    measure: Callable[[Stages, Path], ModuleFindings]


def unwrapped(module: nn.Module) -> nn.Module:
    """Take off what torch.compile and data parallelism put round a module."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = dict(module.named_children()).get("_orig_mod")
    return module if inner is None else unwrapped(inner)


def plan_shrink(
    job: PretrainedJob,
    module: nn.Module,
    data: Any,
    settings: ModuleSettings,
    metric: Metric | None,
) -> PlannedShrink:
    """Refuse all that can be refused before a fit. The module is in eval mode until the job ends."""
    parts, notes = parts_of(data, chooses=settings.tolerance is not None)
    job.stack.enter_context(evaluating(module))
    job.stack.enter_context(torch.inference_mode(False))
    job.progress_bar.say("exporting the model, and checking it at full size")
    model = TrainedModule(module, parts["train"].first, job.checkpoint)
    settings = _settled(settings, model)

    first, count = model.read(parts["test"].first)
    outputs, views = original_of(model, first)
    prediction, target = outputs[views[0].place], first.target
    has_classes = (
        target is not None
        and not target.is_floating_point()
        and (target.dtype != torch.bool or target.ndim == 1)
        and prediction.shape[:-1] == target.shape
        and prediction.shape[-1] > 1
    )
    has_logits = settings.output == "logits" or (
        settings.output == "auto" and (has_classes or _names_logits(model, prediction))
    )
    if metric is None and has_classes and prediction.ndim == 2 and has_logits:
        metric = Metric.of("accuracy")
    elif metric is None and target is not None:
        notes.append(
            "Each batch has a target (`labels`, or its last entry), which only a metric= would use."
        )
    most, sample = settings.test_examples, None
    if metric is not None:
        pair = for_metric(outputs, views, first)
        # A metric takes all predictions at once.
        affordable = max(count, KEPT_BYTES * count // pair[0].nbytes)
        most = min(most or affordable, affordable)

    store, sets = job.stack.enter_context(TemporaryFile()), dict[str, BatchSet]()  # noqa: SIM115
    for name in (name for name in ("train", "validation", "test") if name in parts):
        limit = settings.train_examples if name == "train" else most
        sets[name], is_whole = stored_set(parts[name], limit, model.read, store)
        if not is_whole and name != "train":
            why = "test_examples allows" if most == settings.test_examples else "fit in memory"
            notes.append(
                f"Of the {name} data, only the {sets[name].examples:,} examples that {why} are used."
            )
    with full_precision():
        check = model.check([first, *(own[len(own) - 1] for own in sets.values())])
    if metric is not None:
        metric, sample = _tried(metric, model, sets["test"])

    described = asdict(settings) | {
        "output": "logits" if has_logits else "features",
        "metric": metric and metric.name,
        "higher_is_better": bool(metric and metric.higher_is_better),
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
    }
    fitted_on = [model.sha256, model.forward.module.code, sets["train"].digest, has_logits]
    fit_id = identify(*fitted_on, settings.seed)
    plan = ModuleShrink(
        out=Path(),
        id=identify(fit_id, [own.digest for own in sets.values()], described, str(sample)),
        model=model.describe(),
        settings=described,
        texts=[],
        notes=[*notes, *model.notes],
        findings=None,
        **provenance(),
    )

    def measure(stages: Stages, folder: Path) -> ModuleFindings:
        fit = HeadFit(model, sets["train"], has_logits, settings.seed, stages, job.progress_bar)
        scorer = Scorer(model, has_logits, metric, stages, job.progress_bar)
        truncations = Truncations(fit, scorer, sets["train"])
        return shrink_and_measure(truncations, sets, settings, check, folder)

    return PlannedShrink(plan, fit_id, measure)


def _tried(metric: Metric, model: TrainedModule, test: BatchSet) -> tuple[Metric, float]:
    """Return the metric with its direction, and a value of it. A few examples may lack a class."""

    def on(split: BatchSet) -> tuple[Metric, float]:
        pair = joined_pairs([for_metric(*original_of(model, own), own) for own in split])[:2]
        value = metric.checked(*pair)
        return metric.directed(*pair), value

    with suppress(MinrankError):
        return on(test.thinned(_TRIED_EXAMPLES))
    return on(test)


def _names_logits(model: TrainedModule, prediction: torch.Tensor) -> bool:
    """transformers also calls a regression's output logits, and those of independent labels."""
    kind = getattr(getattr(model.module, "config", None), "problem_type", None)
    is_named = model.exported.output_names[model.measured[0]].endswith("logits")
    return is_named and prediction.shape[-1] > 1 and kind in (None, "single_label_classification")


def _settled(settings: ModuleSettings, model: TrainedModule) -> ModuleSettings:
    full = model.head_size
    curve = [settings.curve] if isinstance(settings.curve, int) else settings.curve
    for key, size in [("rank", settings.rank), *(("curve", size) for size in curve or [])]:
        if size is not None and size > full:
            raise MinrankError(
                f"{key}={size} is larger than the heads of {model.name}, of size {full}. Lower it."
            )
    if settings.tolerance and full == 1:
        raise MinrankError(f"The heads of {model.name} have size 1 already.")
    sizes = {full // 8, full // 4, full // 2} - {0} if curve is None else set(curve)
    return replace(settings, curve=sorted(sizes))


def export_shrunk(module: nn.Module, folder: PathName, batch: Any, path: PathName) -> None:
    """Write a shrink's export again, from the original module and the stored truncation.

    That serves a later torch, which may not open the old export, and anyone who would rather not
    load a `.pt2` of someone else's, since that can run code.

    Args:
        module: the original, with the weights that it was shrunk with.
        folder: the shrink's `folder`, which holds `truncation.safetensors`.
        batch: one batch like those that the export is to take.
        path: the `.pt2` file to write. It must not exist yet.
    """
    source, target, module = Path(folder) / TRUNCATION, Path(path), unwrapped(module)
    if not source.is_file():
        raise MinrankError(
            f"{folder} has no {TRUNCATION}. Give the folder model of a shrink's out."
        )
    if target.exists():
        raise MinrankError(f"{target} exists. Choose another path, or move that file away.")
    stored, record = read_tensors(source, "pt")
    with evaluating(module), torch.inference_mode(False), full_precision():
        model = TrainedModule(module, batch, type(module).__name__)
        for key, what in (("model_sha256", "weights"), ("layers", "attention layers")):
            if record.get(key) != record_of(model)[key]:
                raise MinrankError(
                    f"{source} was fitted to other {what} than this {model.name} has. Give the "
                    "module that was shrunk, in the same dtype, or shrink this one."
                )
        if record.get("sha256") != digest_of(stored):
            raise DamagedFile(source, "its contents have changed")
        model.check([model.read(batch)[0]])
        maps: list[HeadMaps] = [{} for _ in model.layers]
        for name, matrix in stored.items():
            layer, _, role = name.partition(".")
            maps[int(layer)][role] = matrix
        built = model.truncated(maps)
        try:
            model.require_saved(model.exported.save(built, target), built)
        except BaseException:
            target.unlink(missing_ok=True)
            raise
