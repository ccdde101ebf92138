"""The one list of commands, and of kinds of result. Nothing else names a question, such as `audit`.

Entries are import paths, so that a command loads only what it uses.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Command:
    module: str
    """It has `main(arguments)`, which returns the exit code."""
    summary: str


COMMANDS = {
    "train": Command(
        "minrank.sweeps.command",
        "train one run, or with -m a sweep, and report the smallest rank that solves the task",
    ),
    "find": Command("minrank.search.command", "search for the smallest rank that solves the task"),
    "predict": Command("minrank.prediction.command", "estimate the rank from the data alone"),
    "certify": Command(
        "minrank.certify.command",
        "prove a lower bound on the feature rank, and write its certificate",
    ),
    "verify": Command("minrank.certify.verify", "check a certificate in exact arithmetic"),
    "reproduce": Command(
        "minrank.reproduce.command", "run the papers' claims, and report which hold"
    ),
    "audit": Command(
        "minrank.audit.command",
        "measure the rank of each head of a pretrained model, and what truncating it costs",
    ),
    "shrink": Command(
        "minrank.shrink.command",
        "save a pretrained model with a smaller key-value cache, and measure what that costs",
    ),
    "report": Command(
        "minrank.cli.report",
        "rebuild a result's tables and report, export them, or upload its offline runs to W&B",
    ),
    "dashboard": Command(
        "minrank.cli.dashboard", "browse all results under a folder, on a local page"
    ),
}

KINDS = {
    "sweep": "minrank.sweeps.results:SweepResults",
    "search": "minrank.search.results:SearchResults",
    "prediction": "minrank.prediction.results:PredictionResults",
    "certificate": "minrank.certify.results:CertificateResults",
    "audit": "minrank.audit.results:AuditResults",
    "shrink": "minrank.shrink.results:ShrinkResults",
    "reproduction": "minrank.reproduce.results:ReproductionResults",
}
"""The `Results` class for each `kind` that a folder's minrank.json can state."""
