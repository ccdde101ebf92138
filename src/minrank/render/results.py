"""What a kind of result tells `report`, the dashboard and W&B about its `out` folder."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import PureWindowsPath
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from minrank.config.catalog import Settings
from minrank.errors import MinrankError
from minrank.registry import KINDS
from minrank.render.charts import Charts
from minrank.render.next_step import NextStep, Repeat
from minrank.render.page import Page
from minrank.render.tables import Table, pairs
from minrank.store.files import blaming, json_text, read_json
from minrank.store.out import OutFolder
from minrank.store.owned import write_derived
from minrank.store.provenance import provenance
from minrank.store.run import RunSoFar
from minrank.store.sharing import for_sharing
from minrank.verdicts.labels import describe
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import Line

Exhibits = tuple[Charts, dict[str, Table]]
"""Charts and tables, by the names that they are exported under."""

_LONGEST_NAME = 120

State = Literal[
    "running", "queued", "killed", "stopped", "unfinished", "finished", "has problems", "unreadable"
]
"""`unfinished` is for work that may or may not be going on, such as on another cluster."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    """A folder's row in the dashboard's list."""

    state: State
    """As the files tell it. `Results.state` adds whether anything is at work."""
    runs: int | None = None
    pending_runs: int = 0
    trained_ranks: list[int] = field(default_factory=list)
    some_unsolved: bool = False
    verdicts: list[str]


@dataclass(frozen=True, kw_only=True)
class ListedRun:
    run: RunSoFar
    cells: dict[str, Any]
    """Its row in the table of runs."""

    @cached_property
    def record(self) -> Settings:
        """All that a filter can ask about it."""
        return self.run.settings | self.cells


@dataclass(frozen=True, kw_only=True)
class Progress:
    runs: int
    finished_runs: int
    steps: int
    steps_left: int
    """At most, since a run may stop early."""
    as_of: float
    """When the newest of those steps was stored, in seconds."""


def file_name(path: object) -> str:
    """Leave out the folders, of any system: a report goes to people who need not know them."""
    return PureWindowsPath(str(path)).name or str(path)


def name_suffixes(labels: Sequence[str]) -> list[str]:
    """Return what tells apart the exported files of these things, on any file system.

    >>> name_suffixes(["model=gla optimizer.lr=0.1", "a/b", "A b"]), name_suffixes(["alone"])
    (['_model-gla_optimizer.lr-0.1', '_a_b_2', '_A_b_3'], [''])
    """
    if len(labels) < 2:
        return [""] * len(labels)
    safe = (re.sub(r"[^\w.-]+", "_", label.replace("=", "-")).strip("_.") for label in labels)
    names = [name.encode()[:_LONGEST_NAME].decode(errors="ignore") for name in safe]
    counts = Counter(name.lower() for name in ["", *names])
    return [
        f"_{name}" if counts[name.lower()] == 1 else f"_{name}_{number}".replace("__", "_")
        for number, name in enumerate(names, start=1)
    ]


class Results:
    """A kind of result subclasses this, and is listed in `registry.KINDS`.

    The defaults serve one whose summary.json has `complete` and a `sentence`.
    """

    comparable: ClassVar[bool] = False
    """Whether it has `verdicts` to lay beside those of other folders."""
    uploads: ClassVar[str]
    """For a kind that takes `logger=wandb`, the import path of its subclass of `Uploads`."""
    note: ClassVar[str] = ""
    """What the page says under the answer."""

    def __init__(self, folder: OutFolder) -> None:
        self.folder = folder

    def summary(self) -> dict[str, Any]:
        return read_json(self.folder.summary) if self.folder.summary.exists() else {}

    def write_summary(self, fields: dict[str, Any], sealed: bool = True) -> None:
        summary = {"kind": self.folder.read_manifest()["kind"], "complete": True}
        write_derived(
            self.folder.summary, json_text(summary | fields | provenance(), sealed=sealed)
        )

    def listing(self) -> Listing:
        summary = self.summary()
        state: State = "finished" if summary.get("complete") else "unfinished"
        return Listing(state=state, verdicts=[str(summary.get("sentence", ""))])

    def state(self) -> State:
        if self.folder.is_locked():
            return "running"
        stored = self.listing().state
        return "killed" if stored == "unfinished" else stored

    def settings(self) -> Settings:
        """Return the keys that all of its work shares."""
        settings = self.summary().get("settings")
        return settings if isinstance(settings, dict) else {}

    def about(self) -> str:
        """Name the task, the data or the model."""
        named = ("task", "task.path", "checkpoint", "text", "paper", "bits", "seq_len")
        settings = self.settings()
        shown = {key: settings[key] for key in named if settings.get(key)}
        if "task.path" in shown:
            shown["task.path"] = file_name(shown["task.path"])
        return describe(shown)

    def runs(self) -> list[ListedRun]:
        return []

    def progress(self) -> Progress | None:
        return None

    def narrowed(self, run_ids: Collection[str]) -> "Results":
        """Return the same results, with only the pages and exhibits that these runs are part of."""
        return self

    def lines(self) -> list[Line]:
        """Return the answer, for the top of the page."""
        return [Line("", self.summary().get("sentence", "It has not finished."))]

    def verdicts(self) -> list[tuple[Verdict, list[Settings]]]:
        """Return each with the settings of the runs behind it, the first as the user gave them."""
        return []

    def exhibits(self) -> Exhibits:
        with blaming(self.folder.path):
            return self.make_exhibits()

    def make_exhibits(self) -> Exhibits:
        return {}, {}

    def lasting_names(self) -> dict[str, str]:
        """Map names that outlast added work to the numbered names of exhibits, which do not."""
        return {}

    def page(self, shared: bool = False) -> Page:
        """Return the page of the dashboard or, if `shared`, the same with no folder above `out`."""
        charts, tables = self.exhibits()
        with blaming(self.folder.summary):
            settings = self.settings() | self.summary().get("versions", {})
        values = {
            "title": self.folder.path.name,
            "subtitle": self.about(),
            "lines": self.lines(),
            "note": self.note,
            "charts": charts,
            "tables": tables,
            "settings": pairs("key", for_sharing(settings) if shared else settings),
        }
        return Page(__package__, "answer.html", values)

    def write_report(self) -> None:
        page, step = self.page(shared=True), self.next_step()
        values = page.values | {"next_step": step and step.shared_instruction()}
        write_derived(self.folder.report, replace(page, values=values).standalone())

    def next_step(self) -> NextStep | None:
        """Return what moves on a result that is stopped, undecided or unconfirmed."""
        return None if self.summary().get("complete") else self.again("To resume it")

    def again(self, purpose: str, changes: Settings | None = None) -> NextStep:
        """Offer the folder's latest command, with these keys changed."""
        latest = next(reversed(self.folder.commands()), None)
        return NextStep(purpose, self.folder.path, [Repeat(latest, changes or {})])

    def changes_unseen(self) -> bool:
        """Whether what was read can go stale while no file changes."""
        return False

    def rebuild(self) -> tuple[str, bool]:
        """Write the derived files again. Return what to print, and whether all is whole and intact."""
        raise NotImplementedError


def open_results(folder: OutFolder) -> Results:
    kind = str(folder.read_manifest()["kind"])
    if kind not in KINDS:
        raise MinrankError(
            f"{folder.path} holds a {kind}, which this minrank cannot read. Upgrade minrank."
        )
    results: Results = resolve_name(KINDS[kind])(folder)
    return results
