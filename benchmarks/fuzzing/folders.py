"""Changes one file in a copy of a stored result, and reads the copy in every way that users can.

Each reader must answer, or refuse with a `MinrankError`. Where a change can be noticed, it must be,
or else leave the answer as it was. It cannot be in a text file that has no checksum and still parses.
"""

import contextlib
import csv
import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import yaml

import minrank
from fuzzing.changes import ODD_VALUES, change_bytes, change_value, command
from minrank.audit.files import AuditFolder
from minrank.dashboard.app import make_app
from minrank.errors import MinrankError
from minrank.render.export import export_table
from minrank.render.results import open_results
from minrank.render.run_charts import run_charts
from minrank.store.out import OutFolder

_COPY = Path("root", "copy")
_READ_BACK = (".json", ".yaml", ".pt", ".safetensors")


class Folders:
    name = "readers"

    def __init__(self, stored: list[Path]) -> None:
        self.change = ""
        self.originals = sorted(f.parent for root in stored for f in root.rglob("minrank.json"))
        _COPY.parent.mkdir()
        self.answers = {}
        for original in self.originals:
            _copy(original)
            self.answers[original] = _answer()
            assert self.answers[original], f"{original} is flagged before any change"

    def run(self, rng: Random) -> str:
        original = rng.choice(self.originals)
        _copy(original)
        files = [
            file
            for file in sorted(_COPY.rglob("*"))
            if file.suffix in _READ_BACK or file.name == "history.csv"
        ]
        # Results hold the most fields, and every reader depends on them.
        file = rng.choices(files, [4 if f.name == "result.json" else 1 for f in files])[0]
        how, noticeable = _change(file, rng)
        self.change = f"{original.parent.name}/{original.name}/{file.relative_to(_COPY)}: {how}"

        answer = _answer()
        if noticeable:
            assert answer in (None, self.answers[original]), "the answer changed, with no word"
        if file.suffix in (".pt", ".safetensors"):
            _load_tensors(file, original / file.relative_to(_COPY))
        if file.name == "certificate.json" and answer:
            assert command("verify", str(file))[0] == 0, "a page states what verify refuses"
        # Drawing takes most of the time, so it goes mainly to changes that reach the answer.
        if answer not in (None, self.answers[original]) or rng.random() < 0.25:
            _browse(file, rng)
            command("report", str(_COPY))
        if answer is None:
            return "flagged"
        return "the same answer" if answer == self.answers[original] else "read as edited"


def _copy(original: Path) -> None:
    shutil.rmtree(_COPY, ignore_errors=True)
    shutil.copytree(original, _COPY)


def _change(file: Path, rng: Random) -> tuple[str, bool]:
    """Return what was done, and whether a reader has the means to notice it."""
    data, how = file.read_bytes(), rng.random()
    result = file.with_name("result.json")
    guarded = file.suffix == ".pt" or b'"checksum' in data
    guarded |= result.exists() and b'"checksum' in result.read_bytes()
    if how < 0.03:
        file.unlink()
        if rng.random() < 0.3:
            file.mkdir()
        return "deleted", True
    if how < 0.25 or file.suffix in (".pt", ".safetensors"):
        changed, done = change_bytes(data, rng)
        file.write_bytes(changed)
        return done, guarded or done.startswith(("emptied", "cut"))
    if file.suffix == ".csv":
        rows, text = list(csv.reader(io.StringIO(data.decode()))), io.StringIO()
        row = rng.choice(rows)
        row[column := rng.randrange(len(row))] = str(rng.choice(ODD_VALUES))
        csv.writer(text).writerows(rows)
        file.write_text(text.getvalue(), errors="replace")
        return f"column {column} = {row[column]!a:.40}", guarded
    is_json = file.suffix == ".json"
    contents = json.loads(data) if is_json else yaml.safe_load(data)
    # With no checksum, a change reaches the code behind that check.
    if "checksum" in contents and rng.random() < 0.8:
        del contents["checksum"]
        guarded = False
    done = change_value(contents, rng)
    file.write_text(json.dumps(contents) if is_json else yaml.safe_dump(contents))
    if file.name == "config.yaml" and rng.random() < 0.5:
        result.unlink(missing_ok=True)
        return f"{done}, in a pending run", False
    return done, guarded


def _answer() -> tuple[Any, ...] | None:
    """Return what the copy says, or None if it is refused or marked as less than finished."""
    try:
        results = open_results(OutFolder.open(_COPY))
        listing, tables = results.listing(), results.exhibits()[1]
    except MinrankError:
        return None
    exported = {name: export_table(table, "csv") for name, table in tables.items()}
    return (listing.verdicts, exported) if listing.state == "finished" else None


def _load_tensors(file: Path, original: Path) -> None:
    with contextlib.suppress(MinrankError):
        if file.suffix == ".pt":
            changed, sound = (minrank.load_model(f).state_dict() for f in (file, original))
            assert all(changed[name].equal(sound[name]) for name in sound), "other weights loaded"
        elif file.parent.name == "texts":
            AuditFolder.open(_COPY).read_projections(file.stem)


def _browse(file: Path, rng: Random) -> None:
    """Open each page of the dashboard, then one chart and one table."""
    app = make_app(_COPY.parent, "fuzz")
    app.testing = True  # Flask then lets exceptions through.
    client, run = app.test_client(), file.parent.name
    for page in ("/?token=fuzz", "/results?in=copy", "/compare?in=copy", f"/run?in=copy&run={run}"):
        assert client.get(page).status_code != 401

    def export(query: str, kind: str, names: Callable[[], dict[str, Any]]) -> None:
        with contextlib.suppress(MinrankError):
            if found := list(names()):
                client.get(f"/export/{rng.choice(found)}.{kind}?in=copy{query}")

    export(f"&run={run}", "json", lambda: run_charts(OutFolder.open(_COPY).read_run(run)))
    with contextlib.suppress(MinrankError):
        charts, tables = open_results(OutFolder.open(_COPY)).exhibits()
        export("", "json", lambda: charts)
        export("", "tex", lambda: tables)
