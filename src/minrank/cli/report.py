"""minrank report DIR [sync=true] [export=FORMATS]

Rebuild the tables and report.html of any command's out from its stored results, print its answer,
and list what is pending or failed. The exit code is 1 if anything is.

keys:
  sync=false   true uploads the folder's offline runs to W&B
  export=      any of pdf,svg,png,csv,tex: write every chart and table in those formats. A file that
               you changed is left as it is, and named

example:
  minrank report outputs/my-sweep sync=true
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from minrank.config.arguments import Flags, read_keys
from minrank.config.schema import check_value
from minrank.errors import MinrankError, counted
from minrank.registry import open_results
from minrank.render.export import FigureFormat, TableFormat, export_all
from minrank.store.out import OutFolder, nearby
from minrank.tracking.publisher import Publisher, sync


@dataclass(frozen=True, kw_only=True)
class _Keys:
    sync: bool = False
    export: str = ""


def main(arguments: Sequence[str]) -> int:
    flags = Flags("report", __doc__).read(arguments)
    options = [
        a for a in flags.arguments if "=" in a and not a.startswith("out=") and not Path(a).exists()
    ]
    paths = [argument for argument in flags.arguments if argument not in options]
    keys = read_keys(options, _Keys)
    upload, formats = keys.sync, [name for name in keys.export.strip("[]").split(",") if name]
    for name in formats:
        check_value("export", name, Literal[FigureFormat, TableFormat])
    if len(paths) != 1:
        raise MinrankError("Give one folder: minrank report DIR [sync=true] [export=pdf,tex]")
    path = Path(paths[0])
    folder = OutFolder.open(path if path.exists() else Path(paths[0].removeprefix("out=")))
    results = open_results(folder)
    text, sound = results.rebuild()
    print(f"{text}\n\nReport: {nearby(folder.report)}")
    if formats:
        count = export_all(folder.path, *results.exhibits(), formats)
        print(f"Exported {counted(count, 'file')} into figures/ and tables/ beside it.")
    note = partial(print, file=sys.stderr)
    if upload:
        sync(folder, note)
    else:
        Publisher(folder, offline=True).finish(note)
    return int(not sound)
