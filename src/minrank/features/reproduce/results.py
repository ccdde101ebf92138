"""Measured claims, as claims.csv, summary.json and the report."""

from typing import Any

from minrank.config.catalog import Settings
from minrank.errors import counted
from minrank.render.page import Page
from minrank.render.results import Exhibits, Results
from minrank.render.tables import as_table
from minrank.store.files import blaming, write_atomic, write_csv, write_json
from minrank.store.out import OutFolder
from minrank.store.provenance import provenance

_COLUMNS = ("claim", "source", "criterion", "measured", "verdict")


class ReproductionResults(Results):
    def settings(self) -> Settings:
        with blaming(self.folder.summary):
            papers = dict.fromkeys(claim["paper"] for claim in self.summary().get("claims", []))
            return {"paper": ",".join(papers)}

    def make_exhibits(self) -> Exhibits:
        claims = self.summary().get("claims", [])
        rows = [{key: claim[key] for key in ("claim", "verdict", "measured")} for claim in claims]
        return {}, {"claims": as_table(rows)} if rows else {}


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


def store_claims(entries: list[dict[str, Any]], total: int, seed: int, folder: OutFolder) -> None:
    rows = [{key: value for key, value in entry.items() if key != "chart"} for entry in entries]
    sentence = _tally([row["verdict"] for row in rows])
    write_csv(folder.path / "claims.csv", rows, first=_COLUMNS)
    summary = {"kind": "reproduction", "complete": len(rows) == total, "sentence": sentence}
    write_json(folder.summary, summary | {"seed": seed, "claims": rows, **provenance()})
    write_atomic(
        folder.report,
        Page(
            __package__, "claims.html", {"title": "Claims", "sentence": sentence, "claims": entries}
        ).standalone(),
    )
