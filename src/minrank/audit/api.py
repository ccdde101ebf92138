"""Audits a pretrained model on each text, and stores and publishes the results."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace

from minrank.audit.files import Audit, AuditFolder, AuditSettings, HeadSharing
from minrank.audit.measure import measure_text
from minrank.audit.results import write_audit_reports
from minrank.audit.wording import describe_audit
from minrank.data.textfile import TextFile, refuse_unused_field
from minrank.errors import MinrankError
from minrank.pretrained.files import Dtype, Row, identify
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
from minrank.pretrained.losses import require_a_limit
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import VALIDATION, TextWindows
from minrank.store.files import DamagedFile, write_json
from minrank.store.out import PathName


def audit_model(
    checkpoint: PathName,
    text: PathName | Iterable[PathName],
    *,
    ranks: Iterable[int] | int | None = None,
    loss_budget: float | None = None,
    share: HeadSharing | None = None,
    context: int | None = None,
    tokens: int | None = AuditSettings.tokens,
    device: str = AuditSettings.device,
    dtype: Dtype = AuditSettings.dtype,
    seed: int = 0,
    out: PathName | None = None,
    logger: str | AnyLogger = "wandb",
    progress: bool = True,
    encoding: str | None = None,
    text_field: str | None = None,
) -> Audit:
    """Measure every head's ranks on each text file, and the test loss of truncating them.

    Pass the result to `apply_cut`.

    Args:
        checkpoint: a folder, or a name on the Hugging Face hub.
        text: a text file, or several to compare.
        ranks: the ranks to try. By default 1/4, 1/2 and 3/4 of the head size.
        loss_budget: find the smallest rank that adds at most this many nats, and confirm it.
        share: `group` for a projection for each key head, or `head` for each query head.
        context: the tokens in a window. By default 256, or what the model allows.
        tokens: how many tokens to use, from all over the text. None takes every one.
        device: `auto`, or a torch device.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for the checkpoint's own.
        seed: how the text is split, and which tokens are masked.
        out: the folder for the results. The same one resumes.
        logger: `wandb`, `csv`, or a `WandbLogger`.
        progress: whether to print progress and the findings.
        encoding: the texts' encoding, if it is not UTF-8, UTF-16, UTF-32 or Windows-1252.
        text_field: the field of JSON Lines that holds the text, if it is not `text`.
    """
    settings = checked(AuditSettings, locals())
    job = PretrainedJob(checkpoint, out, logger, progress)
    files = open_texts(text, encoding, text_field)
    refuse_unused_field(text_field, files.values())
    with job.loading(settings):
        folder = _run(job, files, _settle(settings, job.loaded))
    audit = write_audit_reports(folder)
    job.finish(folder, describe_audit(audit))
    return audit


def _settle(settings: AuditSettings, loaded: LoadedModel) -> AuditSettings:
    """Fill in what follows from the model, and refuse what it cannot do."""
    size = loaded.head_size
    ranks = [settings.ranks] if isinstance(settings.ranks, int) else settings.ranks
    if ranks is None:
        ranks = [max(1, size * quarters // 4) for quarters in (1, 2, 3)]
    if max(ranks, default=0) > size:
        raise MinrankError(
            f"ranks has {max(ranks)}, and the heads of {loaded.name} have size {size}. Lower it."
        )
    share = settings.share or ("group" if loaded.key_heads < loaded.heads else "head")
    return replace(settled(settings, loaded), ranks=sorted(set(ranks)), share=share)


def _run(job: PretrainedJob, files: dict[str, TextFile], settings: AuditSettings) -> AuditFolder:
    assert settings.context is not None
    windows = {
        name: job.windows(file, settings.context, settings.tokens, settings.seed)
        for name, file in files.items()
    }
    fewest = min(len(own.rows[VALIDATION]) for own in windows.values())
    require_a_limit(settings.loss_budget, fewest, settings.context)
    model, progress_bar = job.loaded.describe(), job.progress_bar
    texts = [_entry(name, own, model, settings) for name, own in windows.items()]
    folder = job.take_folder(AuditFolder)
    with suppress(DamagedFile):
        refuse_another_model(folder, folder.read_audit().model, model)
    job.write_manifest(folder)
    plan = {"model": model, "settings": asdict(settings), "texts": texts}
    write_json(folder.plan, plan | origin(), sealed=True)
    for text in [text for text in texts if not _is_stored(folder, text, progress_bar.say)]:
        write_audit_reports(folder)
        progress_bar.title = text["name"]
        found = measure_text(job.loaded, windows[text["name"]], settings, progress_bar)
        folder.write_text(text["id"], *found)
        progress_bar.close()
    return folder


def _entry(name: str, windows: TextWindows, model: Row, settings: AuditSettings) -> Row:
    deciding = {k: v for k, v in asdict(settings).items() if k not in ("device", "tokens")}
    if settings.loss_budget is not None:
        # Earlier releases chose a rank by a limit that was too narrow.
        deciding["limits"] = 3
    return {
        "id": identify(model["sha256"], windows.digest(), deciding),
        **describe_file(name, windows.text),
        "whole": windows.whole,
        "notes": windows.notes,
    }


def _is_stored(folder: AuditFolder, text: Row, note: Callable[[str], None]) -> bool:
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
