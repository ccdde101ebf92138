"""Shrinks a pretrained model's key-value cache, and stores and publishes the result."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import torch

from minrank.audit.files import Precision
from minrank.config.schema import from_keys
from minrank.data.textfile import TextFile, refuse_unused_field
from minrank.errors import MinrankError
from minrank.pretrained.job import (
    Logger,
    ProgressBar,
    checkpoint_name,
    context_of,
    logger_of,
    open_texts,
)
from minrank.pretrained.loading import (
    find_device,
    load,
    naming_memory,
    quietly,
    require_room,
    transformers,
)
from minrank.pretrained.losses import require_a_limit
from minrank.pretrained.model import AuditedModel
from minrank.pretrained.windows import BATCH_TOKENS, Windows
from minrank.render import vega
from minrank.shrink.files import TABLES, Parts, Sharing, Shrink, ShrinkFolder, ShrinkSettings
from minrank.shrink.fit import STORED_TOKENS, Stages, identify, smallest_share
from minrank.shrink.measure import shrink_and_measure, timed_cache_bytes
from minrank.shrink.results import write_shrink_reports
from minrank.shrink.texts import LONGER, Texts, deal_texts
from minrank.shrink.wording import describe_shrink
from minrank.store.files import DamagedFile, checksum_of
from minrank.store.out import OutFolder, PathName, nearby, out_path
from minrank.store.owned import OwnedFiles
from minrank.store.provenance import provenance
from minrank.tracking.loggers import WandbLogger
from minrank.tracking.publisher import Publisher

Files = dict[str, TextFile]


def shrink_model(
    checkpoint: PathName,
    text: PathName | Iterable[PathName],
    *,
    cache: float | None = None,
    loss_budget: float | None = None,
    share: Sharing = "layer",
    parts: Parts = "both",
    test_text: PathName | Iterable[PathName] | None = None,
    distill_steps: int = 0,
    distill_lr: float = ShrinkSettings.distill_lr,
    curve: Iterable[float] | float | None = None,
    context: int | None = None,
    tokens: int | None = ShrinkSettings.tokens,
    encoding: str | None = None,
    text_field: str | None = None,
    device: str = ShrinkSettings.device,
    dtype: Precision = ShrinkSettings.dtype,
    seed: int = 0,
    out: PathName | None = None,
    logger: str | Logger = "wandb",
    progress: bool = True,
) -> Shrink:
    """Save a causal language model with a smaller key-value cache, and measure what that costs.

    Pass the result's `folder` to `load_pretrained`. Its `missed_budget` says whether a test text
    went over `loss_budget`.

    Args:
        checkpoint: a folder, or a name on the Hugging Face hub.
        text: a text file, or several to fit on together. A part of each is held out.
        cache: the share of the whole key-value cache to keep, above 0 and up to 1.
        loss_budget: in place of `cache`, keep the least that adds at most this many nats.
        share: `layer` for one latent in each layer, or `head` to narrow each key-value head.
        parts: `both` keys and values, or the `keys` alone.
        test_text: further files to judge on. Nothing is fitted or chosen on them.
        distill_steps: train the new attention towards the original's predictions, a window a step.
        distill_lr: the rate of that training, as a share of each weight's size.
        curve: the other shares of the cache that the report compares. An empty list skips them.
        context: the tokens in a window. By default 256, or what the model allows.
        tokens: how many tokens to use, from all over the text. None takes every one.
        encoding: the texts' encoding, if it is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        text_field: the field of JSON Lines that holds the text, if it is not `text`.
        device: `auto`, or a torch device.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for the checkpoint's own. It is saved so.
        seed: which windows are fitted and tested on, and which labels are drawn.
        out: the folder for the results. The same one resumes, and reuses the fit.
        logger: `wandb`, `csv`, or a `WandbLogger`.
        progress: whether to print progress and the findings.
    """
    given = {
        "cache": cache,
        "loss_budget": loss_budget,
        "share": share,
        "parts": parts,
        "distill_steps": distill_steps,
        "distill_lr": distill_lr,
        "curve": list(curve) if isinstance(curve, Iterable) else curve,
        "context": context,
        "tokens": tokens,
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "seed": seed,
    }
    settings, name = from_keys(ShrinkSettings, given), checkpoint_name(checkpoint)
    out, logger = out_path(out), logger_of(logger)
    files, test_files = open_texts(text, encoding, text_field), {}
    if test_text not in (None, [], ()):
        test_files = open_texts(test_text or "", encoding, text_field, "test_text")
    refuse_unused_field(text_field, [*files.values(), *test_files.values()])
    with closing(ProgressBar(progress)) as progress_bar:
        progress_bar.title = "shrink"
        with naming_memory(name):
            folder = _run(name, files, test_files, settings, out, logger, progress_bar)
        progress_bar.close()
        shrink = write_shrink_reports(folder)
        if progress:
            print(f"\n{describe_shrink(shrink)}\n")
            print(f"Model: {nearby(folder.model)}\nReport: {nearby(folder.report)}")
        with closing(Publisher(folder)) as publisher:
            publisher.finish(progress_bar.say)
    return shrink


def _run(
    checkpoint: str,
    files: Files,
    test_files: Files,
    settings: ShrinkSettings,
    out: Path | None,
    logger: Logger,
    progress_bar: ProgressBar,
) -> ShrinkFolder:
    version = transformers().__version__
    if out and Path(checkpoint).resolve().is_relative_to(ShrinkFolder(out).model.resolve()):
        raise MinrankError(
            f"out={out} would put the shrunk model in place of {checkpoint}. Choose another out."
        )
    vega.prefetch()
    early_checks = partial(vet, settings, find_device(settings.device))
    audited, tokenizer = load(checkpoint, settings.device, settings.dtype, early_checks)
    with ExitStack() as stack:
        stack.enter_context(quietly())
        settings = settle(settings, audited)
        model = audited.describe() | {"width": audited.model.config.hidden_size}
        texts = _deal(files, test_files, audited, tokenizer, settings, stack)
        require_a_limit(settings.loss_budget, len(texts.choose), texts.choose.context)
        texts.notes.extend(audited.notes)
        taken = ["model", "fit", "shrink.json", *(f"{table}.csv" for table in TABLES)]
        folder = ShrinkFolder(OutFolder.create(out, "shrink", "shrink", taken).path)
        stack.enter_context(folder.locked(progress_bar.say))
        earlier = _earlier(folder, model)

        origin = provenance()
        deciding = {key: value for key, value in asdict(settings).items() if key != "device"}
        plan = Shrink(
            out=folder.path,
            id=identify(model["sha256"], texts.digest(), deciding),
            model=model,
            settings=asdict(settings),
            texts=[*_entries(files, "text"), *_entries(test_files, "test_text")],
            notes=texts.notes,
            versions=origin["versions"] | {"transformers": version},
            commit=origin["commit"],
            findings=None,
        )
        is_done = earlier is not None and _is_done(folder, earlier, plan)
        if not is_done:
            folder.require_ours(earlier)
        folder.write_manifest("shrink", asdict(logger) if isinstance(logger, WandbLogger) else None)
        folder.clear_leftovers()
        if is_done:
            progress_bar.say("The model is already shrunk with these settings.")
            return folder
        if earlier is None or earlier.findings is None:
            folder.write_shrink(plan)
            write_shrink_reports(folder)

        # An earlier model and its report stay until the new one is measured.
        stack.callback(folder.clear_leftovers)
        fit_id = identify(model["sha256"], texts.fit.digest(), settings.seed)
        stages = Stages(folder.fits / fit_id, progress_bar.say)
        findings = shrink_and_measure(
            audited, tokenizer, texts, settings, stages, folder.draft, progress_bar
        )
        # The user may have worked in the folder meanwhile.
        folder.require_ours(earlier)
        folder.write_shrink(plan)
        write_shrink_reports(folder)
        OwnedFiles(folder.path).replace_folder(folder.model, folder.draft)
        folder.write_shrink(replace(plan, findings=findings))
    return folder


def _deal(
    files: Files,
    test_files: Files,
    audited: AuditedModel,
    tokenizer: Any,
    settings: ShrinkSettings,
    stack: ExitStack,
) -> Texts:
    def read(file: TextFile, context: int, tokens: int | None) -> Windows:
        store = stack.enter_context(TemporaryFile())  # noqa: SIM115
        return Windows(
            file, audited, tokenizer, store, context=context, tokens=tokens, seed=settings.seed
        )

    assert settings.context is not None
    return deal_texts(
        files,
        test_files,
        read,
        context=settings.context,
        longest=audited.longest_context,
        tokens=settings.tokens,
    )


def _entries(files: Files, key: str) -> list[dict[str, Any]]:
    return [
        {"key": key, "name": name, "path": str(file.path.absolute())}
        | {"encoding": file.encoding, "characters": file.characters, "field": file.field}
        for name, file in files.items()
    ]


def _earlier(folder: ShrinkFolder, model: dict[str, Any]) -> Shrink | None:
    """Return what the folder holds, unless that is damaged. Another model's shrink is refused."""
    try:
        earlier = folder.read_shrink()
    except DamagedFile:
        return None
    if all(earlier.model.get(key) != model[key] for key in ("checkpoint", "sha256")):
        raise MinrankError(
            f"{folder.path} holds a shrink of {earlier.model.get('checkpoint')}. Choose another out."
        )
    return earlier


def _is_done(folder: ShrinkFolder, earlier: Shrink, plan: Shrink) -> bool:
    """A model that carries an older modelling file is saved again, to get the corrections to it."""
    found, code = earlier.findings, Path(__file__).with_name("modeling_shrunk.py")
    return (
        earlier.id == plan.id
        and found is not None
        and found.files.get(code.name) == asdict(checksum_of(code))
        and not folder.model_damage(found)
    )


_CURVES = {"both": [0.25, 0.5, 0.625, 0.75], "keys": [0.625, 0.75, 0.875]}


def settle(settings: ShrinkSettings, audited: AuditedModel) -> ShrinkSettings:
    """Fill in what follows from the model, and refuse what it cannot do."""
    if not audited.family.causal:
        raise MinrankError(
            f"{audited.name} is an encoder, and has no cache to shrink. Give a causal language "
            "model, or measure this one with `minrank audit`."
        )
    least = smallest_share(audited, settings)
    curve = [settings.curve] if isinstance(settings.curve, float) else settings.curve
    for key, share in [("cache", settings.cache), *(("curve", share) for share in curve or [])]:
        if share is not None and share < least:
            why = (
                "the values are half of it"
                if settings.parts == "keys"
                else f"one number for each {settings.share}"
            )
            if settings.parts == "both" and settings.share == "head":
                why = "one key and one value for each head"
            raise MinrankError(
                f"{key}={share:g} is less than the {least:.4g} of its cache that {audited.name} must "
                f"keep with share={settings.share} parts={settings.parts} ({why}). Raise it."
            )
    if curve is None:
        curve = [share for share in _CURVES[settings.parts] if share >= least]
    return replace(
        settings,
        curve=sorted(set(curve)),
        context=context_of(audited, settings.context, settings.tokens),
        device=str(audited.model.device),
        dtype=str(audited.model.dtype).removeprefix("torch."),  # type: ignore[arg-type]
    )


def vet(settings: ShrinkSettings, device: torch.device, empty: AuditedModel) -> None:
    on_device, on_host = memory_needed(settle(settings, empty), empty)
    what, fix = (
        f"Shrinking {empty.name}",
        "Use dtype=bfloat16, a lower context, or a smaller model.",
    )
    if device.type == "cuda":
        require_room(on_device, device, what, fix)
        require_room(on_host, torch.device("cpu"), what, "Use a machine with more memory.")
    else:
        require_room(on_device + on_host, device, what, fix)


def memory_needed(settings: ShrinkSettings, audited: AuditedModel) -> tuple[int, int]:
    """Estimate the peak bytes on the model's device, and those that are always the CPU's."""
    assert settings.context is not None
    config, layers, number = audited.model.config, len(audited.layers), audited.model.dtype.itemsize
    cached, queries = 2 * audited.key_heads * audited.head_size, audited.heads * audited.head_size
    batch = max(BATCH_TOKENS, settings.context)
    # A layer keeps about 24 vectors of the model's width for each token, for the backward pass.
    fitting = batch * (24 * layers * config.hidden_size * number + 3 * 4 * config.vocab_size)
    if settings.distill_steps:
        # The trained layers, their gradients, and Adam's copy and two moments.
        fitting += 5 * 4 * sum(w.numel() for layer in audited.layers for w in layer.parameters())
    longest = min(LONGER * settings.context, audited.longest_context)
    testing = max(
        longest * config.vocab_size * number, 2 * timed_cache_bytes(layers * cached * number)
    )
    on_device = audited.weight_bytes + max(fitting, audited.weight_bytes + testing)
    # A layer's joint covariance is held as sums, as it is saved, and with two sets of directions.
    statistics = 4 * 4 * layers * cached**2 + 4 * 8 * cached**2
    stored = 4 * max(STORED_TOKENS, settings.context) * layers * (queries + 3 * cached // 2)
    return on_device, statistics + stored
