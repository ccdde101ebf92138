"""Truncates a model's heads with an audit's stored projections."""

from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar

from minrank.audit.files import Audit, AuditFolder
from minrank.errors import MinrankError
from minrank.pretrained.attention import Projections, install, restore
from minrank.pretrained.model import LoadedModel
from minrank.store.files import DamagedFile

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
    """Truncate the heads of a transformers model in place, and return it.

    Args:
        model: the model that was audited.
        audit: what `audit_model` returned, or its `out`.
        rank: the directions that each head keeps. By default, the rank chosen for the loss budget.
        method: `whitened` unless given. For `allotted`, `rank` is the mean over heads.
        text: which file's fit to use, if the audit compared several.
    """
    audit = audit if isinstance(audit, Audit) else AuditFolder.open(Path(audit)).read_audit()
    findings = audit.text(text)
    loaded = LoadedModel.of(model, "The model")
    if rank is None:
        if findings.budget is None or method is not None:
            raise MinrankError(
                "Give rank=..., or give no method and an audit that was run with a loss_budget."
            )
        method, rank = findings.budget["method"], findings.budget["rank"]
        if not findings.budget["confirmed"]:
            raise MinrankError(
                "The chosen rank went over its budget on the test set. Audit with more tokens, "
                f"or take it anyway with rank={rank}, method={method!r}."
            )
    if method not in (None, "plain", "whitened", "allotted"):
        raise MinrankError(f"method={method} does not exist. Use plain, whitened or allotted.")
    if rank not in range(1, loaded.head_size + 1):
        raise MinrankError(f"rank={rank} is not valid: give one from 1 to {loaded.head_size}.")
    folder = AuditFolder(audit.out)
    stored = folder.read_projections(findings.id)
    kind = "plain" if method == "plain" else "whitened"
    try:
        fitted = Projections(**{f.name: stored[f"{kind}.{f.name}"] for f in fields(Projections)})
        theirs, ours = stored["sample"], loaded.sample()
    except KeyError as error:
        raise DamagedFile(folder.projections(findings.id), f"it has no {error}") from error
    shape = loaded.heads, loaded.key_heads, loaded.head_size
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
    install(loaded, fitted, fitted.allot(rank) if method == "allotted" else fitted.uniform(rank))
    return model


def remove_cut(model: Any) -> None:
    """Give a truncated model its own attention back."""
    restore(LoadedModel.of(model, "The model"))
