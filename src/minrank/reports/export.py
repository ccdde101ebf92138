"""Charts as files for a paper."""

from typing import Literal

from minrank.reports.charts import Spec

FigureFormat = Literal["pdf", "svg", "png"]
_PRINT_PPI = 300


def export_figure(spec: Spec, kind: FigureFormat) -> bytes:
    import vl_convert

    # A chart holds all its data, so no address is ever needed.
    if kind == "svg":
        return vl_convert.vegalite_to_svg(spec, allowed_base_urls=[]).encode()
    if kind == "png":
        return vl_convert.vegalite_to_png(spec, ppi=_PRINT_PPI, allowed_base_urls=[])
    return vl_convert.vegalite_to_pdf(spec, allowed_base_urls=[])
