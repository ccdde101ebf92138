"""A stored certificate: what it states, in words, as a table and as a chart."""

import shlex
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import altair as alt

from minrank.certify.verify import signs
from minrank.render.charts import finish, value_axis
from minrank.render.results import Exhibits, Listing, Results
from minrank.render.tables import as_table
from minrank.render.view import Spec
from minrank.store.files import DamagedFile, json_text
from minrank.store.out import nearby
from minrank.store.owned import remove_derived, write_derived
from minrank.store.provenance import provenance
from minrank.theory.checker import Refused, check, read_certificate
from minrank.theory.rounding import Floor, abbreviated, exact
from minrank.verdicts.wording import Line, sentence

# Existence bounds reach ranks that no float holds.
_MOST_DRAWN = 2**53
_RANK_LABEL = "datum.value < 1e5 ? format(datum.value, ',d') : '2^' + round(log(datum.value) / LN2)"
_COLOURS = ["#c0392b", "#2e7d32", "#6a3d9a"]

_FLOORS_SHOWN = 8


class CertificateResults(Results):
    """All that it says comes from the certificate, once the checker has accepted that."""

    note = "Anyone can check it in exact arithmetic: minrank verify certificate.json"

    @property
    def file(self) -> Path:
        return self.folder.path / "certificate.json"

    def store(self, certificate: dict[str, Any], settings: dict[str, Any]) -> None:
        self.folder.write_manifest("certificate")
        # These would describe the certificate that is replaced.
        for derived in (self.folder.summary, self.folder.report):
            remove_derived(derived)
        write_derived(self.file, json_text(certificate | {"provenance": provenance()}))
        summary = {
            "sentence": sentence(certificate_lines(certificate)),
            "settings": settings,
            "proven_lower_bound": certificate["lower_bound"],
            "constructed_rank": certificate["upper_bound"],
        }
        self.write_summary(summary, sealed=False)

    def rebuild(self) -> tuple[str, bool]:
        self.write_report()
        floors = list(map(dict, self._certificate["error_floors"]))
        stated = self._certificate | {"error_floors": floors}
        return describe_certificate(stated, nearby(self.file)), True

    def listing(self) -> Listing:
        listing = super().listing()
        if listing.state != "finished":
            return listing
        return replace(listing, verdicts=[sentence(self.lines())])

    def lines(self) -> list[Line]:
        return certificate_lines(self._certificate)

    def make_exhibits(self) -> Exhibits:
        certificate = self._certificate
        floors = [
            {"rank": floor.rank, "error": Floor(floor.error)}
            for floor in sorted(certificate["error_floors"], key=attrgetter("rank"))
            if floor.rank < _MOST_DRAWN
        ]
        if not floors:
            return {}, {}
        rows = [{"rank": f["rank"], "proved_error_floor": f["error"]} for f in floors]
        stated = (certificate[key] for key in ("lower_bound", "upper_bound"))
        chart = partial(_floor_chart, floors, float(certificate["tolerance"]), *stated)
        return {"error_floors": chart}, {"error_floors": as_table(rows)}

    @cached_property
    def _certificate(self) -> dict[str, Any]:
        try:
            certificate = read_certificate(self.file)
            return dict(certificate) | {"upper_bound": check(certificate)}
        except (OSError, Refused) as error:
            raise DamagedFile.unreadable(self.file, error) from error


def _floor_chart(floors: list[dict[str, Any]], tolerance: float, lower: int, upper: int) -> Spec:
    """Draw the error floors by rank, with a line at the tolerance and one at each bound."""
    level = f"tolerance {exact(tolerance)}"
    bounds = {
        f"proved: rank >= {abbreviated(lower, up=False)}": lower,
        f"constructed: rank {abbreviated(upper, up=True)}": upper,
    }
    drawn = {label: rank for label, rank in bounds.items() if rank < _MOST_DRAWN}
    last = max(floors[-1]["rank"], 2, *drawn.values())
    powers = range(0, last.bit_length(), max(1, last.bit_length() // 5))
    x = (
        alt.X("rank:Q", title="rank")
        .scale(type="log", base=2, domain=[1, last], nice=False, padding=14)
        .axis(values=[2**power for power in powers], labelExpr=_RANK_LABEL)
    )
    errors = [tolerance, *(floor["error"] for floor in floors)]
    y = value_axis("error", "floor on the largest error", errors)
    colour = (
        alt.Color("line:N", title=None)
        .scale(domain=[level, *drawn], range=_COLOURS)
        .legend(symbolType="stroke")
    )
    points = alt.Chart(alt.NamedData("points")).encode(x=x, y=y)
    across = alt.Chart(alt.InlineData([{"error": tolerance, "line": level}]))
    upright = alt.Chart(alt.InlineData([{"rank": r, "line": name} for name, r in drawn.items()]))
    layers = [
        # A floor also holds for every smaller rank.
        points.mark_line(interpolate="step-before"),
        points.mark_point(filled=True, size=20).encode(tooltip=["rank:N", "error:N"]),
        across.mark_rule(strokeDash=[5, 4]).encode(y="error:Q", color=colour),
        upright.mark_rule(strokeWidth=1.5).encode(x="rank:Q", color=colour),
    ]
    notes = [f"off the chart, {label}" for label in bounds if label not in drawn]
    subtitle = "\n".join(["a rank whose floor reaches the tolerance is too small", *notes])
    return finish(layers, "Proved floor on the largest error", subtitle, floors)


def certificate_lines(c: dict[str, Any]) -> list[Line]:
    inputs = "the witness" if c["family"] == "witness" else "all inputs"
    source = (
        f"{c['code']} code, {len(c['codewords']):,} listed".lstrip()
        if c["codewords"]
        else "an existence bound: its code is counted, and not listed"
    )
    proved = (
        f"on {inputs} at bits={c['bits']} seq_len={c['seq_len']}, one nonnegative kernel head needs "
        f"rank >= {abbreviated(c['lower_bound'], up=False)} to keep every error under "
        f"{exact(c['tolerance'])} ({source})."
    )
    return [
        Line("Proved:", proved),
        Line("Constructed:", f"rank {abbreviated(c['upper_bound'], up=True)} is enough.{signs(c)}"),
    ]


def describe_certificate(c: dict[str, Any], file: str) -> str:
    """Return what the command prints."""
    check = f"Check it with: minrank verify {shlex.quote(file)}"
    return "\n".join([*_floor_table(c), sentence(certificate_lines(c)), "", check])


def _floor_table(c: dict[str, Any]) -> list[str]:
    floors = {f["rank"]: f["error"] for f in c["error_floors"] if f["rank"] < c["lower_bound"]}
    if not floors:
        return []
    powers = [rank for rank in floors if rank.bit_count() == 1]
    shown = sorted({*powers[:: -(-len(powers) // _FLOORS_SHOWN)], max(floors)})
    rows = [f"{abbreviated(rank, up=False):>15}  {exact(floors[rank])}" for rank in shown]
    return [f"{'rank':>15}  proved floor on the largest error", *rows, ""]
