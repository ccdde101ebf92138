"""Audits a pretrained model on each text, and stores and publishes the results."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from minrank.audit.files import Audit, AuditFolder, AuditSettings, Precision, Sharing
from minrank.audit.measure import measure_text, settle
from minrank.audit.results import write_audit_reports
from minrank.audit.wording import describe_audit
from minrank.config.schema import from_keys
from minrank.data.textfile import TextFile, refuse_unused_field
from minrank.errors import MinrankError
from minrank.pretrained.job import (
    Logger,
    ProgressBar,
    checkpoint_name,
    logger_of,
    open_texts,
)
from minrank.pretrained.loading import load, naming_memory, quietly, transformers
from minrank.pretrained.losses import require_a_limit
from minrank.pretrained.windows import Windows
from minrank.render import vega
from minrank.store.files import DamagedFile, write_json
from minrank.store.out import OutFolder, PathName, nearby, out_path
from minrank.store.provenance import provenance
from minrank.tracking.loggers import WandbLogger
from minrank.tracking.publisher import Publisher


def audit_model(
    checkpoint: PathName,
    text: PathName | Iterable[PathName],
    *,
    ranks: Iterable[int] | int | None = None,
    loss_budget: float | None = None,
    share: Sharing | None = None,
    context: int | None = None,
    tokens: int | None = AuditSettings.tokens,
    device: str = AuditSettings.device,
    dtype: Precision = AuditSettings.dtype,
    seed: int = 0,
    out: PathName | None = None,
    logger: str | Logger = "wandb",
    progress: bool = True,
    encoding: str | None = None,
    text_field: str | None = None,
) -> Audit:
    """Measure every head's ranks on each text file, and the held-out loss of cutting them.

    Pass the result to `apply_cut`.

    Args:
        checkpoint: a folder, or a name on the Hugging Face hub.
        text: a text file, or several to compare.
        ranks: the ranks to cut to. By default 1/4, 1/2 and 3/4 of the head size.
        loss_budget: find the smallest cut that adds at most this many nats, and confirm it.
        share: `group` for a projection for each key head, or `head` for each query head.
        context: the tokens in a window. By default 256, or what the model allows.
        tokens: how many tokens to use, from all over the text. None takes every one.
        device: `auto`, or a torch device.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for the checkpoint's own.
        seed: which windows are fitted and tested on, and which tokens are masked.
        out: the folder for the results. The same one resumes.
        logger: `wandb`, `csv`, or a `WandbLogger`.
        progress: whether to print progress and the findings.
        encoding: the texts' encoding, if it is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        text_field: the field of JSON Lines that holds the text, if it is not `text`.
    """
    given = {
        "ranks": list(ranks) if isinstance(ranks, Iterable) else ranks,
        "loss_budget": loss_budget,
        "share": share,
        "context": context,
        "tokens": tokens,
        "device": str(device),
        "dtype": str(dtype).removeprefix("torch."),
        "seed": seed,
    }
    settings, name = from_keys(AuditSettings, given), checkpoint_name(checkpoint)
    out, logger = out_path(out), logger_of(logger)
    files = open_texts(text, encoding, text_field)
    refuse_unused_field(text_field, files.values())
    with closing(ProgressBar(progress)) as progress_bar:
        with naming_memory(name):
            folder = _run(name, files, settings, out, logger, progress_bar)
        audit = write_audit_reports(folder)
        if progress:
            print(f"\n{describe_audit(audit)}\n\nReport: {nearby(folder.report)}")
        with closing(Publisher(folder)) as publisher:
            publisher.finish(progress_bar.say)
    return audit


def _run(
    checkpoint: str,
    files: dict[str, TextFile],
    settings: AuditSettings,
    out: Path | None,
    logger: Logger,
    progress_bar: ProgressBar,
) -> AuditFolder:
    version = transformers().__version__
    vega.prefetch()
    audited, tokenizer = load(checkpoint, settings.device, settings.dtype)
    with ExitStack() as stack:
        stack.enter_context(quietly())
        settings = settle(settings, audited)
        assert settings.context is not None
        windows = {
            name: Windows(
                file,
                audited,
                tokenizer,
                stack.enter_context(TemporaryFile()),
                context=settings.context,
                tokens=settings.tokens,
                seed=settings.seed,
            )
            for name, file in files.items()
        }
        choosing = min(len(own.rows["choose"]) for own in windows.values())
        require_a_limit(settings.loss_budget, choosing, settings.context)
        model = audited.describe()
        texts = [_entry(name, own, model, settings) for name, own in windows.items()]
        folder = AuditFolder(
            OutFolder.create(
                out, "audit", "audit", ["heads.csv", "truncation.csv", "audit.json"]
            ).path
        )
        stack.enter_context(folder.locked(progress_bar.say))
        _refuse_another_model(folder, model)
        folder.require_ours()
        folder.write_manifest("audit", asdict(logger) if isinstance(logger, WandbLogger) else None)
        origin = provenance()
        origin = origin | {"versions": origin["versions"] | {"transformers": version}}
        plan = {"model": model, "settings": asdict(settings), "texts": texts}
        write_json(folder.plan, plan | origin, sealed=True)
        for text in [text for text in texts if not _is_stored(folder, text, progress_bar.say)]:
            write_audit_reports(folder)
            progress_bar.title = text["name"]
            folder.write_text(
                text["id"], *measure_text(audited, windows[text["name"]], settings, progress_bar)
            )
            progress_bar.close()
    return folder


def _entry(
    name: str, windows: Windows, model: dict[str, Any], settings: AuditSettings
) -> dict[str, Any]:
    deciding = {k: v for k, v in asdict(settings).items() if k not in ("device", "tokens")}
    if settings.loss_budget is not None:
        # Earlier releases chose a cut by a limit that was too narrow.
        deciding["limits"] = 2
    identity = json.dumps([model["sha256"], windows.digest(), deciding], sort_keys=True)
    return {
        "id": hashlib.sha256(identity.encode()).hexdigest()[:16],
        "name": name,
        "path": str(windows.text.path.absolute()),
        "encoding": windows.text.encoding,
        "field": windows.text.field,
        "characters": windows.text.characters,
        "whole": windows.whole,
        "notes": windows.notes,
    }


def _is_stored(folder: AuditFolder, text: dict[str, Any], note: Callable[[str], None]) -> bool:
    if not folder.findings(text["id"]).exists():
        return False
    try:
        folder.read_findings(text["id"])
        folder.read_projections(text["id"])
    except DamagedFile as error:
        note(f"{error} {text['name']} is audited again.")
        folder.findings(text["id"]).unlink()
        return False
    note(f"{text['name']} is already audited with these settings.")
    return True


def _refuse_another_model(folder: AuditFolder, model: dict[str, Any]) -> None:
    with suppress(DamagedFile):
        held = folder.read_audit().model
        if all(held[key] != model[key] for key in ("checkpoint", "sha256")):
            raise MinrankError(
                f"{folder.path} holds an audit of {held['checkpoint']}. Choose another out."
            )
