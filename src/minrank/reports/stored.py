"""The charts and tables of any kind of `out` folder."""

from collections.abc import Callable
from functools import partial
from typing import Any

from minrank.errors import first_line
from minrank.reports.audit_charts import charts_of
from minrank.reports.cells import Table, as_table
from minrank.reports.charts import Figure, figure
from minrank.reports.gallery import Charts, sweep_charts, sweep_tables
from minrank.reports.prediction import prediction_contents
from minrank.reports.sweep import Sweep, read_sweep
from minrank.results.audit import Audit, AuditFolder
from minrank.results.files import DamagedFile, read_json
from minrank.results.out import WITH_RUNS, OutFolder

Contents = tuple[Charts, dict[str, Table]]
Reader = Callable[[OutFolder], Sweep]


def contents_of(folder: OutFolder, read: Reader = read_sweep) -> Contents:
    try:
        return _contents(folder, read)
    except (KeyError, TypeError) as error:
        raise DamagedFile(folder.path, first_line(error)) from error


def _contents(folder: OutFolder, read: Reader) -> Contents:
    kind = folder.read_manifest()["kind"]
    if kind in WITH_RUNS:
        sweep = read(folder)
        return sweep_charts(sweep), sweep_tables(sweep)
    if kind == "audit":
        return _audit(AuditFolder(folder.path).read_audit())
    if kind == "certificate":
        return _certificate(read_json(folder.path / "certificate.json"))
    if not folder.summary.exists():
        return {}, {}
    summary = read_json(folder.summary)
    if kind == "reproduction":
        columns = ("claim", "verdict", "measured")
        return {}, {
            "claims": as_table([{key: row[key] for key in columns} for row in summary["claims"]])
        }
    if kind == "prediction":
        return prediction_contents(summary)
    return {}, {}


def _audit(audit: Audit) -> Contents:
    names = [text.name for text in audit.texts]
    charts: Charts = {
        chart.key + f"_{names.index(chart.text) + 1}" * (len(names) > 1): chart.spec.copy
        for chart in charts_of(audit)
    }
    return charts, {"truncation": as_table(audit.truncation), "heads": as_table(audit.heads)}


def _certificate(certificate: dict[str, Any]) -> Contents:
    # Existence bounds reach ranks that no float holds.
    floors = [
        {"rank": floor["rank"], "proved_error_floor": floor["error"]}
        for floor in certificate["error_floors"]
        if floor["rank"] < 2**53
    ]
    if not floors:
        return {}, {}
    layout = Figure(title="Proved floor on the largest error", x="rank", y="proved_error_floor")
    return {"error_floors": partial(figure, layout, floors)}, {"error_floors": as_table(floors)}
