"""minrank report DIR [sync=true] [export=FORMATS]

Rebuild the tables, summary.json and report.html of a sweep or an audit from its stored results,
print its verdicts, and list what is pending or failed. The exit code is 1 if anything is.

keys:
  sync=false   true uploads the folder's offline runs to W&B
  export=      any of pdf,svg,png,csv,tex: write every chart and table in those formats

example:
  minrank report outputs/my-sweep sync=true
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from minrank.commands.flags import Flags
from minrank.commands.keys import read_keys
from minrank.config.schema import check_value
from minrank.errors import MinrankError, counted
from minrank.reports.audit import describe_audit
from minrank.reports.audit_page import write_audit_reports
from minrank.reports.export import FigureFormat, TableFormat, export_all
from minrank.reports.stored import contents_of
from minrank.results.audit import AuditFolder
from minrank.results.out import WITH_RUNS, OutFolder, nearby
from minrank.results.run import is_faulty
from minrank.studies.collect import collect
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
    kind = folder.read_manifest()["kind"]
    if kind not in _REBUILD:
        raise MinrankError(
            f"{paths[0]} holds a {kind}, and `minrank report` rebuilds only sweeps, searches and "
            "audits. Run the command that made it again, with the same out."
        )
    text, sound = _REBUILD[kind](folder)
    print(f"{text}\n\nReport: {nearby(folder.report)}")
    if formats:
        count = export_all(folder.path, *contents_of(folder), formats)
        print(f"Exported {counted(count, 'file')} into figures/ and tables/ beside it.")
    note = partial(print, file=sys.stderr)
    Publisher(folder, offline=True).finish(note, hint=not upload)
    if upload:
        sync(folder, note)
    return int(not sound)


def _sweep(folder: OutFolder) -> tuple[str, bool]:
    sweep = collect(folder)
    return str(sweep), sweep.complete and not any(map(is_faulty, sweep.runs))


def _audit(folder: OutFolder) -> tuple[str, bool]:
    audit = write_audit_reports(AuditFolder(folder.path))
    return describe_audit(audit), audit.complete


_REBUILD = dict.fromkeys(WITH_RUNS, _sweep) | {"audit": _audit}
