"""Rebuilds a sweep's tables and page from its runs."""

from minrank.reports.page import sweep_page
from minrank.reports.sweep import Sweep, read_sweep
from minrank.reports.tables import write_tables
from minrank.results.files import write_atomic
from minrank.results.out import OutFolder


def collect(folder: OutFolder) -> Sweep:
    sweep = read_sweep(folder)
    write_tables(sweep)
    write_atomic(folder.report, sweep_page(sweep))
    return sweep
