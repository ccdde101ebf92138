"""The one list of commands, and of kinds of result. Nothing else names a feature.

Entries are import paths, so that a command loads only what it uses.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from minrank.errors import MinrankError

if TYPE_CHECKING:
    from minrank.render.results import Results
    from minrank.store.out import OutFolder


@dataclass(frozen=True)
class Command:
    module: str
    """It has `main(arguments)`, which returns the exit code."""
    summary: str


COMMANDS = {
    "train": Command(
        "minrank.features.sweep.command",
        "train one run, or with -m a sweep, and report the smallest rank that solves the task",
    ),
    "find": Command(
        "minrank.features.search.command", "search for the smallest rank that solves the task"
    ),
    "predict": Command("minrank.features.predict.command", "estimate the rank from the data alone"),
    "certify": Command(
        "minrank.features.certify.command",
        "prove a lower bound on the feature rank, and write its certificate",
    ),
    "verify": Command("minrank.features.certify.verify", "check a certificate in exact arithmetic"),
    "reproduce": Command(
        "minrank.features.reproduce.command", "run the papers' claims, and report which hold"
    ),
    "audit": Command(
        "minrank.features.audit.command",
        "measure the rank of each head of a pretrained model, and what cutting it costs",
    ),
    "shrink": Command(
        "minrank.features.audit.shrink.command",
        "save a pretrained model with a smaller key-value cache, and measure what that costs",
    ),
    "report": Command(
        "minrank.commands.report",
        "rebuild a result's tables and report, export them, or upload its offline runs to W&B",
    ),
    "dashboard": Command(
        "minrank.commands.dashboard", "browse all results under a folder, on a local page"
    ),
}

KINDS = {
    "sweep": "minrank.features.sweep.results:SweepResults",
    "search": "minrank.features.search.results:SearchResults",
    "prediction": "minrank.features.predict.results:PredictionResults",
    "certificate": "minrank.features.certify.results:CertificateResults",
    "audit": "minrank.features.audit.results:AuditResults",
    "shrink": "minrank.features.audit.shrink.results:ShrinkResults",
    "reproduction": "minrank.features.reproduce.results:ReproductionResults",
}
"""The `Results` class for each `kind` that a folder's minrank.json can state."""


def open_results(folder: "OutFolder") -> "Results":
    kind = str(folder.read_manifest()["kind"])
    if kind not in KINDS:
        raise MinrankError(
            f"{folder.path} holds a {kind}, which this minrank cannot read. Upgrade minrank."
        )
    results: Results = resolve_name(KINDS[kind])(folder)
    return results
