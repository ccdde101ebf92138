"""The charts and tables of any kind of `out` folder."""

from minrank.reports.gallery import Charts, Table, as_table, sweep_charts, sweep_tables
from minrank.reports.prediction import prediction_contents
from minrank.reports.sweep import read_sweep
from minrank.results.files import read_json
from minrank.results.out import OutFolder


def contents_of(folder: OutFolder) -> tuple[Charts, dict[str, Table]]:
    kind = folder.read_manifest()["kind"]
    if kind in ("sweep", "search"):
        sweep = read_sweep(folder)
        return sweep_charts(sweep), sweep_tables(sweep)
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
