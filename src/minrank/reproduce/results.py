"""Measured claims, as claims.csv, summary.json and the report."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path

from minrank.config.catalog import Settings
from minrank.errors import counted
from minrank.render.next_step import NextStep
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.render.tables import as_table
from minrank.render.view import Spec
from minrank.store.files import (
    blaming,
    csv_text,
    parsed,
    read_json,
    write_json,
)
from minrank.store.owned import write_derived
from minrank.store.upgrade import charts_in_report

_COLUMNS = ("claim", "source", "criterion", "measured", "verdict")
_UNFINISHED = "Some claims are not measured yet."


@dataclass(frozen=True)
class ClaimEntry:
    """A measured claim, as summary.json stores it."""

    claim: str
    paper: str
    source: str
    statement: str
    criterion: str
    measured: str
    verdict: str
    presets: str


class ReproductionResults(Results):
    @property
    def table(self) -> Path:
        return self.folder.path / "claims.csv"

    @property
    def charts_file(self) -> Path:
        return self.folder.path / "charts.json"

    def store(
        self, entries: list[ClaimEntry], charts: dict[str, Spec], total: int, seed: int
    ) -> None:
        rows = [asdict(entry) for entry in entries]
        self._write_charts(charts)
        sentence = _tally([entry.verdict for entry in entries])
        self.write_summary(
            {"complete": len(rows) == total, "sentence": sentence, "seed": seed, "claims": rows}
        )
        self.rebuild()

    def rebuild(self) -> tuple[str, bool]:
        if not (summary := self.summary()):
            return _UNFINISHED, False
        with blaming(self.folder.summary):
            claims, charts = self._claims(), self._charts()
            sentence = _tally([claim.verdict for claim in claims])
            said = [*map(describe_claim, claims), "", sentence]
            said += [] if summary["complete"] else [_UNFINISHED]
        if not self.charts_file.exists():
            self._write_charts(charts)
        with blaming(self.folder.summary):
            self.write_report()
        write_derived(self.table, csv_text(map(asdict, claims), _COLUMNS))
        return "\n".join(said), summary["complete"] and not any(map(_failed, claims))

    def page(self, shared: bool = False) -> Page:
        page = super().page(shared)
        return Page(__package__, "claims.html", page.values | {"claims": self._claims()})

    def next_step(self) -> NextStep | None:
        has_failed = any(map(_failed, self._claims()))
        retry = "Once the cause is fixed, to measure the claims that failed"
        return super().next_step() or (self.again(retry) if has_failed else None)

    def settings(self) -> Settings:
        return {"paper": ",".join(dict.fromkeys(claim.paper for claim in self._claims()))}

    def make_exhibits(self) -> Exhibits:
        claims, charts = self._claims(), self._charts()
        rows = [{"claim": c.claim, "verdict": c.verdict, "measured": c.measured} for c in claims]
        # The names become those of files.
        drawn = {name: spec.copy for name, spec in charts.items() if name.isidentifier()}
        return drawn, {"claims": as_table(rows)} if rows else {}

    def _claims(self) -> list[ClaimEntry]:
        """A claim that could not be measured names its sweep, which lies in this folder."""
        stored = parsed(list[ClaimEntry], self.folder.summary, self.summary().get("claims", []))
        return [
            replace(claim, measured=claim.measured.replace(f"{self.folder.path}/", ""))
            for claim in stored
        ]

    def _charts(self) -> dict[str, Spec]:
        self.folder.refuse_links(self.folder.path, [self.charts_file.name])
        if self.charts_file.exists():
            return dict(read_json(self.charts_file)["charts"])
        return charts_in_report(self.folder.report)

    def _write_charts(self, charts: dict[str, Spec]) -> None:
        write_json(self.charts_file, {"charts": charts}, sealed=True)


def describe_claim(entry: ClaimEntry) -> str:
    return f"{entry.claim}: {entry.verdict}. {entry.measured}"


def _failed(claim: ClaimEntry) -> bool:
    """Only a measurement that ran to its end lists its presets."""
    return claim.verdict == "inconclusive" and not claim.presets


def _tally(verdicts: list[str]) -> str:
    """Count the verdicts in a sentence.

    >>> _tally(["holds", "differs", "holds"])
    'Of 3 claims: 2 hold, 1 differs and 0 are inconclusive.'
    """

    def said(verdict: str, of_one: str, of_several: str) -> str:
        count = verdicts.count(verdict)
        return f"{count} {of_one if count == 1 else of_several}"

    return (
        f"Of {counted(len(verdicts), 'claim')}: {said('holds', 'holds', 'hold')}, "
        f"{said('differs', 'differs', 'differ')} and "
        f"{said('inconclusive', 'is', 'are')} inconclusive."
    )
