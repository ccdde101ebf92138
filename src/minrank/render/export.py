"""Charts and tables as files for a paper."""

from collections.abc import Collection
from pathlib import Path
from typing import Literal, get_args

from minrank.render.charts import Charts
from minrank.render.latex import latex_table
from minrank.render.tables import Table
from minrank.render.view import Spec, View, for_paper
from minrank.store.files import csv_text
from minrank.store.owned import OwnedFiles

FigureFormat = Literal["pdf", "svg", "png"]
TableFormat = Literal["csv", "tex"]

_PRINT_PPI = 300


def export_figure(spec: Spec, kind: FigureFormat) -> bytes:
    import vl_convert

    # A chart holds all its data, so no address is ever needed.
    if kind == "svg":
        return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
    if kind == "png":
        return vl_convert.vegalite_to_png(spec, ppi=_PRINT_PPI, allowed_base_urls=[])
    return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])


def export_table(table: Table, kind: TableFormat) -> str:
    if kind == "tex":
        return latex_table(table)
    header, *rows = table
    return csv_text([dict(zip(header, row, strict=True)) for row in rows], first=header)


def export_all(
    folder: Path, charts: Charts, tables: dict[str, Table], kinds: Collection[str]
) -> int:
    """Write figures/NAME.KIND and tables/NAME.KIND, and return how many files that was."""
    files: dict[Path, bytes | str] = {}
    for kind in (kind for kind in get_args(FigureFormat) if kind in kinds):
        files |= {
            folder / "figures" / f"{name}.{kind}": export_figure(for_paper(draw(), View()), kind)
            for name, draw in charts.items()
        }
    for kind in (kind for kind in get_args(TableFormat) if kind in kinds):
        files |= {
            folder / "tables" / f"{name}.{kind}": export_table(rows, kind)
            for name, rows in tables.items()
        }
    OwnedFiles(folder).write(files)
    return len(files)
