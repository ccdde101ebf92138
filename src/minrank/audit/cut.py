"""Applies an audit's stored projections to a model."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from minrank.audit.attention import install, restore
from minrank.audit.projections import Projections
from minrank.audit.subject import Subject
from minrank.errors import MinrankError
from minrank.results.audit import Audit, AuditFolder
from minrank.results.files import DamagedFile

Model = TypeVar("Model")

# Rounding to bfloat16 moves a weight by under 0.4%.
_SAME_WEIGHTS = 0.02


def apply_cut(
    model: Model,
    audit: Audit | str | PathLike[str],
    *,
    rank: int | None = None,
    method: Literal["plain", "whitened", "allotted"] | None = None,
    text: str | PathLike[str] | None = None,
) -> Model:
    """Cut the heads of a transformers model in place, and return it.

    With no `rank`, this is the cut that the audit chose for its loss budget. Otherwise `method` is
    `whitened` unless given, and for `allotted` the rank is the mean over heads. `text` picks among
    the files of an audit that compared several.
    """
    audit = audit if isinstance(audit, Audit) else AuditFolder.open(Path(audit)).read_audit()
    audited = audit.text(text)
    subject = Subject.of(model, "The model")
    if rank is None:
        if audited.budget is None or method is not None:
            raise MinrankError(
                "Give rank=..., or give no method and an audit that was run with a loss_budget."
            )
        method, rank = audited.budget["method"], audited.budget["rank"]
        if not audited.budget["confirmed"]:
            raise MinrankError(
                "The chosen cut went over its budget on the test text. Audit with more tokens, "
                f"or take it anyway with rank={rank}, method={method!r}."
            )
    if method not in (None, "plain", "whitened", "allotted"):
        raise MinrankError(f"method={method} does not exist. Use plain, whitened or allotted.")
    if rank not in range(1, subject.head_size + 1):
        raise MinrankError(f"rank={rank} is not valid: give one from 1 to {subject.head_size}.")
    folder = AuditFolder(audit.out)
    stored = folder.read_projections(audited.id)
    kind = "plain" if method == "plain" else "whitened"
    try:
        fitted = Projections(**{f.name: stored[f"{kind}.{f.name}"] for f in fields(Projections)})
        theirs, ours = stored["sample"], subject.sample()
    except KeyError as error:
        raise DamagedFile(folder.projections(audited.id), f"it has no {error}") from error
    shape = subject.heads, subject.key_heads, subject.head_size
    if (
        shape != tuple(audit.model[key] for key in ("heads", "key_heads", "head_size"))
        or theirs.shape != ours.shape
        or (theirs - ours).norm() > _SAME_WEIGHTS * theirs.norm()
    ):
        raise MinrankError(
            f"{audit.out} was fitted to {audit.model['checkpoint']}, and this model has other "
            "weights. Audit this model, or load that one."
        )
    rank = int(rank)
    install(subject, fitted, fitted.allot(rank) if method == "allotted" else fitted.uniform(rank))
    return model


def remove_cut(model: Any) -> None:
    """Give a cut model its own attention back."""
    restore(Subject.of(model, "The model"))
