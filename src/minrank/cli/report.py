"""minrank report DIR [sync=true] [export=FORMATS]

Rebuild the tables and report.html of any command's out from its stored results, print its answer,
and list what is pending or failed. The exit code is 1 if anything is.

keys:
  sync=false   true uploads the folder's offline runs to W&B
  export=      any of pdf,svg,png,csv,tex: write every chart and table in those formats. A file that
               you changed is kept under another name

example:
  minrank report outputs/my-sweep sync=true
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from minrank.config.arguments import Flags, read_keys, split_paths
from minrank.errors import MinrankError, counted
from minrank.limits import ListOf
from minrank.render.export import FigureFormat, TableFormat, export_all
from minrank.render.results import open_results
from minrank.store.out import OutFolder, nearby
from minrank.tracking.publisher import Publisher, sync


@dataclass(frozen=True, kw_only=True)
class ReportKeys:
    sync: bool = False
    export: ListOf[Literal[FigureFormat, TableFormat]] = ()


def main(arguments: Sequence[str]) -> int:
    paths, options = split_paths(Flags("report", __doc__).read(arguments).arguments)
    if len(paths) != 1:
        raise MinrankError("Give one folder: minrank report DIR [sync=true] [export=pdf,tex]")
    keys = read_keys(options, ReportKeys)
    folder = OutFolder.open(paths[0])
    results = open_results(folder)
    text, is_intact = results.rebuild()
    if step := results.next_step():
        text += f"\n\n{step}"
    print(f"{text}\n\nReport: {nearby(folder.report)}")
    if keys.export:
        count = export_all(folder.path, *results.exhibits(), keys.export)
        print(f"Exported {counted(count, 'file')} into figures/ and tables/ beside it.")
    note = partial(print, file=sys.stderr)
    if keys.sync:
        sync(folder, note)
    else:
        Publisher(folder, offline=True).finish(note)
    return int(not is_intact)
