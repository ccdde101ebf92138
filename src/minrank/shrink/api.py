"""Shrinks a model's heads or its key-value cache, and stores and publishes the result."""

from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from functools import partial
from inspect import signature
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from minrank.data.metrics import Metric
from minrank.data.roles import ColumnKeys
from minrank.data.textfile import TextFile, refuse_unused_field
from minrank.errors import MinrankError
from minrank.models.families import quietly
from minrank.pretrained.files import Dtype, identify
from minrank.pretrained.job import (
    AnyLogger,
    PretrainedJob,
    checked,
    describe_file,
    open_texts,
    origin,
    refuse_another_model,
    settled,
)
from minrank.pretrained.loading import find_device, load_any, require_room
from minrank.pretrained.losses import require_a_limit
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import BATCH_TOKENS
from minrank.shrink.files import (
    CacheParts,
    CacheSharing,
    ModuleSettings,
    ModuleShrink,
    OutputKind,
    Shrink,
    ShrinkFolder,
    ShrinkSettings,
    wrong_key,
)
from minrank.shrink.fit import STORED_TOKENS, Stages, smallest_fraction
from minrank.shrink.measure import shrink_and_measure, timed_cache_bytes
from minrank.shrink.modules.job import plan_shrink, unwrapped
from minrank.shrink.modules.sentences import read_table, sentence_loaders
from minrank.shrink.results import words_for, write_shrink_reports
from minrank.shrink.texts import LONGER, split_texts
from minrank.store.files import DamagedFile, checksum_of
from minrank.store.out import PathName
from minrank.store.owned import OwnedFiles

_CURVES = {"both": [0.25, 0.5, 0.625, 0.75], "keys": [0.625, 0.75, 0.875]}
_FOR_TEXT = (
    *("text", "cache", "loss_budget", "share", "parts", "test_text"),
    *("distill_steps", "distill_lr", "tokens", "text_field"),
)
_COLUMNS = ("text_column", "target_columns", "split_column")
_FOR_TABLES = (*_COLUMNS, "context", "encoding")
_FOR_DATA = (
    *("rank", "tolerance", "metric", "higher_is_better", "output"),
    *("train_examples", "test_examples", *_COLUMNS),
)


def shrink_model(
    checkpoint: PathName | nn.Module,
    text: PathName | Iterable[PathName] = (),
    *,
    data: Any = None,
    rank: int | None = None,
    tolerance: float | None = None,
    metric: Any = None,
    higher_is_better: bool | None = None,
    output: OutputKind = "auto",
    train_examples: int | None = ModuleSettings.train_examples,
    test_examples: int | None = ModuleSettings.test_examples,
    text_column: str | None = None,
    target_columns: str | list[str] | None = None,
    split_column: str | None = None,
    cache: float | None = None,
    loss_budget: float | None = None,
    share: CacheSharing = "layer",
    parts: CacheParts = "both",
    test_text: PathName | Iterable[PathName] | None = None,
    distill_steps: int = 0,
    distill_lr: float = ShrinkSettings.distill_lr,
    curve: Iterable[float] | float | None = None,
    context: int | None = None,
    tokens: int | None = ShrinkSettings.tokens,
    encoding: str | None = None,
    text_field: str | None = None,
    device: str = ShrinkSettings.device,
    dtype: Dtype = ShrinkSettings.dtype,
    seed: int = 0,
    out: PathName | None = None,
    logger: str | AnyLogger = "wandb",
    progress: bool = True,
) -> Shrink:
    """Save a trained model with smaller attention, and measure what that costs.

    With `data`, the heads of any module are narrowed, and the result's `folder` holds `model.pt2`
    for `torch.export.load`. The module itself is not changed.

    With `text`, a causal language model gets a smaller key-value cache, and `folder` is for
    `load_pretrained`. `findings.bits` compares it, by the bytes of the cache, with the original at
    8 and 4 bits, and the report says which to choose.

    The result's `missed_budget` is true if a test set did not confirm `tolerance` or `loss_budget`.

    Args:
        checkpoint: a `torch.nn.Module`, a folder, or a name on the Hugging Face hub.
        text: a text file, or several to fit on together. Each has a validation and a test set.
        data: a DataLoader, a Dataset or a list of batches; a dict of those as `train`, `validation`
            and `test`; a LightningDataModule; or, for a folder or a name, a table of sentences.
        rank: the query-key and value size of every head.
        tolerance: in place of `rank`, find the smallest sizes that lose at most this much.
        metric: a function of `(prediction, target)`, a torchmetrics `Metric`, or `accuracy`, `f1`,
            `auroc` or `mae`. By default it is accuracy where each example has a class, and else
            how far the output moves.
        higher_is_better: which way `metric` is better, if that cannot be found out.
        output: whether the output moves as `logits`, in KL divergence, or as `features`, in
            relative error. `auto` takes logits where the model or the targets show them.
        train_examples: the most examples to fit on. None takes all.
        test_examples: the most examples to test on, and as many to validate on. None takes all.
        text_column: the table's column of sentences, if its name does not tell.
        target_columns: its column of labels.
        split_column: its column that says train, validation or test.
        cache: the fraction of the whole key-value cache to keep, above 0 and up to 1.
        loss_budget: in place of `cache`, keep the least that adds at most this many nats.
        share: `layer` for one latent in each layer, or `head` to narrow each key-value head.
        parts: `both` keys and values, or the `keys` alone.
        test_text: further files to test on. They are in no training or validation set.
        distill_steps: fine-tune the new attention on the original's predictions, a window a step.
        distill_lr: its learning rate, as a fraction of each weight's size.
        curve: the other fractions of the cache, or head sizes, that the report compares. An empty
            list skips them.
        context: the tokens in a window, by default 256, or the most of a sentence, by default 512.
        tokens: how many tokens to use, from all over the text. None takes every one.
        encoding: the texts' encoding, if it is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        text_field: the field of JSON Lines that holds the text, if it is not `text`.
        device: `auto`, or a torch device.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for the checkpoint's own. It is saved so.
        seed: how the text is split, and which labels are drawn.
        out: the folder for the results. The same one resumes, and reuses the fit.
        logger: `wandb`, `csv`, or a `WandbLogger`.
        progress: whether to print progress and the findings.
    """
    arguments = locals()
    has_data = data is not None or isinstance(checkpoint, nn.Module)
    if key := _first_given(arguments, _FOR_TEXT if has_data else _FOR_DATA):
        raise wrong_key(key, has_data)
    if has_data:
        return _shrink_module(arguments)
    assert not isinstance(checkpoint, nn.Module)
    settings = checked(ShrinkSettings, arguments)
    job = PretrainedJob(checkpoint, out, logger, progress)
    files = {"text": open_texts(text, encoding, text_field), "test_text": {}}
    if test_text not in (None, [], ()):
        files["test_text"] = open_texts(test_text or "", encoding, text_field, "test_text")
    refuse_unused_field(text_field, [file for own in files.values() for file in own.values()])
    _refuse_to_replace(checkpoint, job)
    job.progress_bar.title = "shrink"
    with job.loading(settings, partial(_vet, settings, find_device(settings.device))):
        folder = _run(job, files, _settle(settings, job.loaded))
    return _finish(job, folder)


def _first_given(arguments: dict[str, Any], keys: Iterable[str]) -> str | None:
    defaults = signature(shrink_model).parameters
    unset = {key: (defaults[key].default, list[str]()) for key in keys}
    return next((k for k in keys if callable(arguments[k]) or arguments[k] not in unset[k]), None)


def _refuse_to_replace(checkpoint: PathName, job: PretrainedJob) -> None:
    if job.out and Path(checkpoint).resolve().is_relative_to(ShrinkFolder(job.out).model.resolve()):
        raise MinrankError(
            f"out={job.out} would put the shrunk model in place of {checkpoint}. Choose another out."
        )


def _finish(job: PretrainedJob, folder: ShrinkFolder) -> Shrink:
    shrink = write_shrink_reports(folder)
    job.finish(folder, words_for(shrink).describe_shrink(shrink))
    return shrink


def _shrink_module(arguments: dict[str, Any]) -> Shrink:
    module, data, given = (arguments[key] for key in ("checkpoint", "data", "metric"))
    is_loaded, is_table = isinstance(module, nn.Module), isinstance(data, str | PathLike)
    if data is None or (is_loaded and is_table):
        raise MinrankError(
            "A module needs its batches: give data=, as a DataLoader or a Dataset. A table of "
            "sentences needs a tokenizer too, so give a folder or a hub name as the checkpoint."
        )
    for applies, keys, what in (
        (is_table, _FOR_TABLES, "data is a table of sentences"),
        (not is_loaded, ("device", "dtype"), "the model is a name. A module runs as it is"),
        (given is not None, ("higher_is_better",), "there is a metric"),
    ):
        if not applies and (key := _first_given(arguments, keys)):
            raise MinrankError(f"Remove {key}, which applies only if {what}.")
    settings = checked(ModuleSettings, arguments)
    metric = None if given is None else Metric.of(given, arguments["higher_is_better"])
    name = type(module := unwrapped(module)).__name__ if is_loaded else module
    job = PretrainedJob(name, arguments["out"], arguments["logger"], arguments["progress"])
    job.progress_bar.title = "shrink"
    texts, notes, versions = [], list[str](), {}
    with job.working():
        if is_table:
            columns = {key: arguments[key] for key in _COLUMNS}
            table = read_table(Path(data), ColumnKeys(**columns), arguments["encoding"])
            texts = [{"key": "data", "name": Path(data).name, "path": str(Path(data).absolute())}]
        if not is_loaded:
            _refuse_to_replace(module, job)
            job.stack.enter_context(quietly())
            module, tokenizer = load_any(job.checkpoint, settings.device, settings.dtype, is_table)
            versions = origin()
        if is_table:
            needs_labels = metric is not None or settings.tolerance is not None
            data, notes = sentence_loaders(table, module, tokenizer, settings.context, needs_labels)
        own = plan_shrink(job, module, data, settings, metric)
        plan = replace(own.plan, texts=texts, notes=[*notes, *own.plan.notes], **versions)
        # A user's metric may have changed. The predictions that it takes are stored.
        folder = _store(job, plan, own.fit_id, own.measure, may_be_done=not callable(given))
    return _finish(job, folder)


def _run(
    job: PretrainedJob, files: dict[str, dict[str, TextFile]], settings: ShrinkSettings
) -> ShrinkFolder:
    """`files` has those of `text` and of `test_text`, by their names."""
    assert settings.context is not None
    loaded = job.loaded
    model = loaded.describe() | {"width": loaded.model.config.hidden_size}
    texts = split_texts(
        files["text"],
        files["test_text"],
        partial(job.windows, seed=settings.seed),
        context=settings.context,
        longest=loaded.longest_context,
        tokens=settings.tokens,
    )
    require_a_limit(settings.loss_budget, len(texts.validation), settings.context)
    deciding = {key: value for key, value in asdict(settings).items() if key != "device"}
    plan = Shrink(
        out=Path(),
        id=identify(model["sha256"], texts.digest(), deciding),
        model=model,
        settings=asdict(settings),
        texts=[{"key": key} | describe_file(*own) for key in files for own in files[key].items()],
        notes=[*texts.notes, *loaded.notes],
        findings=None,
        **origin(),
    )
    fit_id = identify(model["sha256"], texts.train.digest(), settings.seed)
    return _store(job, plan, fit_id, partial(shrink_and_measure, job, texts, settings))


def _store(
    job: PretrainedJob,
    plan: Shrink,
    fit_id: str,
    measure: Callable[[Stages, Path], Any],
    may_be_done: bool = True,
) -> ShrinkFolder:
    """Take `out`, and unless it holds this shrink, let `measure` save its model and its findings."""
    folder, progress_bar = job.take_folder(ShrinkFolder), job.progress_bar
    try:
        earlier = folder.read_shrink()
        refuse_another_model(folder, earlier.model, plan.model)
    except DamagedFile:
        earlier = None
    is_done = may_be_done and earlier is not None and _is_done(folder, earlier, plan)
    if not is_done:
        folder.require_ours(earlier)
    job.write_manifest(folder)
    folder.clear_leftovers()
    if is_done:
        progress_bar.say("The model is already shrunk with these settings.")
        return folder
    if earlier is None or earlier.findings is None:
        folder.write_shrink(plan)
        write_shrink_reports(folder)

    # An earlier model and its report stay until the new one is measured.
    job.stack.callback(folder.clear_leftovers)
    findings = measure(Stages(folder.fits / fit_id, progress_bar.say), folder.draft)
    # The user may have worked in the folder meanwhile.
    folder.require_ours(earlier)
    folder.write_shrink(plan)
    write_shrink_reports(folder)
    OwnedFiles(folder.path).replace_folder(folder.model, folder.draft)
    folder.write_shrink(replace(plan, findings=findings))
    return folder


def _is_done(folder: ShrinkFolder, earlier: Shrink, plan: Shrink) -> bool:
    """An earlier release's is done again, if it lacks a measurement or today's modelling file.

    So is another torch's, whose export may not open.
    """
    found, code = earlier.findings, Path(__file__).with_name("modeling_shrunk.py")
    if earlier.id != plan.id or found is None or folder.model_damage(found):
        return False
    if isinstance(earlier, ModuleShrink):
        return earlier.versions["torch"] == plan.versions["torch"]
    return bool(found.bits) and found.files.get(code.name) == asdict(checksum_of(code))


def _settle(settings: ShrinkSettings, loaded: LoadedModel) -> ShrinkSettings:
    """Fill in what follows from the model, and refuse what it cannot do."""
    if not loaded.family.causal:
        raise MinrankError(
            f"{loaded.name} is an encoder, and has no cache to shrink. Give a causal language "
            "model, measure this one with `minrank audit`, or narrow its heads with data= and rank=."
        )
    least = smallest_fraction(loaded, settings)
    curve = [settings.curve] if isinstance(settings.curve, float) else settings.curve
    for key, kept in [("cache", settings.cache), *(("curve", kept) for kept in curve or [])]:
        if kept is not None and kept < least:
            each = "one number" if settings.share == "layer" else "one key and one value"
            why = (
                "the values are half of it"
                if settings.parts == "keys"
                else f"{each} for each {settings.share}"
            )
            raise MinrankError(
                f"{key}={kept:g} is less than the {least:.4g} of its cache that {loaded.name} must "
                f"keep with share={settings.share} parts={settings.parts} ({why}). Raise it."
            )
    if curve is None:
        curve = [kept for kept in _CURVES[settings.parts] if kept >= least]
    return replace(settled(settings, loaded), curve=sorted(set(curve)))


def _vet(settings: ShrinkSettings, device: torch.device, empty: LoadedModel) -> None:
    """Refuse what the model's shape alone rules out, before its weights are fetched."""
    on_device, on_host = _memory_needed(_settle(settings, empty), empty)
    what = f"Shrinking {empty.name}"
    fix = "Use dtype=bfloat16, a lower context, or a smaller model."
    if device.type == "cuda":
        require_room(on_device, device, what, fix)
        require_room(on_host, torch.device("cpu"), what, "Use a machine with more memory.")
    else:
        require_room(on_device + on_host, device, what, fix)


def _memory_needed(settings: ShrinkSettings, loaded: LoadedModel) -> tuple[int, int]:
    """Estimate the peak bytes on the model's device, and those that are always the CPU's."""
    assert settings.context is not None
    config, layers, number = loaded.model.config, len(loaded.layers), loaded.model.dtype.itemsize
    cached, queries = 2 * loaded.key_heads * loaded.head_size, loaded.heads * loaded.head_size
    batch = max(BATCH_TOKENS, settings.context)
    # A layer keeps about 24 vectors of the model's width for each token, for the backward pass.
    fitting = batch * (24 * layers * config.hidden_size * number + 3 * 4 * config.vocab_size)
    if settings.distill_steps:
        # The trained layers, their gradients, and Adam's copy and two moments.
        fitting += 5 * 4 * sum(w.numel() for layer in loaded.layers for w in layer.parameters())
    longest = min(LONGER * settings.context, loaded.longest_context)
    testing = max(
        longest * config.vocab_size * number, 2 * timed_cache_bytes(layers * cached * number)
    )
    on_device = loaded.weight_bytes + max(fitting, loaded.weight_bytes + testing)
    # A layer's joint covariance is held as sums, as it is saved, and with two sets of directions.
    statistics = 4 * 4 * layers * cached**2 + 4 * 8 * cached**2
    stored = 4 * max(STORED_TOKENS, settings.context) * layers * (queries + 3 * cached // 2)
    return on_device, statistics + stored
