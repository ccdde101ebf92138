"""Measures claims, and writes claims.csv, the figures and the report."""

import pkgutil
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import get_args

from minrank.errors import MinrankError, WriteError, check_among
from minrank.render.charts import figure
from minrank.render.export import export_figure
from minrank.render.view import Spec, View, for_paper
from minrank.reproduce import claims as package
from minrank.reproduce.claims import Claim, Lab, Paper
from minrank.reproduce.results import ClaimEntry, ReproductionResults, describe_claim
from minrank.store.files import csv_text
from minrank.store.out import OutFolder
from minrank.store.owned import FileContents, OwnedFiles
from minrank.store.provenance import invoked


def all_claims() -> list[Claim]:
    modules = (
        import_module(f"{package.__name__}.{m.name}")
        for m in pkgutil.iter_modules(package.__path__)
    )
    claims = [claim for module in modules for claim in module.CLAIMS]
    return sorted(claims, key=lambda claim: get_args(Paper).index(claim.paper))


def choose(names: list[str], papers: list[str]) -> list[Claim]:
    claims = all_claims()
    for key, asked, known in (
        ("claim", names, [c.name for c in claims]),
        ("paper", papers, get_args(Paper)),
    ):
        for name in asked:
            check_among(key, name, known)
    chosen = [
        c for c in claims if c.name in (names or [c.name]) and c.paper in (papers or [c.paper])
    ]
    if not chosen:
        raise MinrankError("No claim is both of those. Give claim or paper, not both.")
    return chosen


def reproduce(
    claims: list[Claim], lab: Lab, folder: OutFolder, show: Callable[[str], None]
) -> bool:
    """Return whether every claim could be measured. One that differs is a result like any other."""
    entries: list[ClaimEntry] = []
    charts: dict[str, Spec] = {}
    results = ReproductionResults(folder)
    with folder.locked(show):
        folder.write_manifest("reproduction")
        for claim in claims:
            # The command would not resume one of the claim's sweeps, given that as its out.
            with invoked(None):
                entry, chart, figures = _measure(claim, lab, folder)
            entries.append(entry)
            if chart:
                charts[claim.name] = chart
            show(describe_claim(entry))
            results.store(entries, charts, len(claims), lab.seed)
            OwnedFiles(folder.path).write(figures)
    return all(claim.name in charts for claim in claims)


def _measure(
    claim: Claim, lab: Lab, folder: OutFolder
) -> tuple[ClaimEntry, Spec | None, FileContents]:
    """Return the claim's entry, its chart if it could be measured, and its files in figures/."""
    entry = partial(
        ClaimEntry, claim.name, claim.paper, claim.source, claim.statement, claim.criterion
    )
    lab.presets_run.clear()
    try:
        finding = claim.measure(lab)
    except WriteError:
        raise
    except MinrankError as error:
        return entry(measured=str(error), verdict="inconclusive", presets=""), None, {}
    chart = figure(finding.figure, finding.rows)
    figures: FileContents = {
        folder.path / "figures" / f"{claim.name}.csv": csv_text(finding.rows),
        folder.path / "figures" / f"{claim.name}.pdf": export_figure(
            for_paper(chart, View()), "pdf"
        ),
    }
    presets = " ".join(dict.fromkeys(lab.presets_run))
    return (
        entry(measured=finding.measured, verdict=finding.verdict, presets=presets),
        chart,
        figures,
    )
