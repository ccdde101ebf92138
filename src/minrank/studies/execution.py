"""One command's hold on an `out` folder: it adds runs, then reports and publishes them."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

from minrank.config.build import forget_tasks
from minrank.errors import MinrankError, counted
from minrank.reports.labels import Labels
from minrank.reports.sweep import read_sweep
from minrank.reports.tables import write_tables
from minrank.results.files import DamagedFile
from minrank.results.out import OutFolder, nearby
from minrank.studies.progress import Notes, Progress
from minrank.sweeps.launcher import Launcher
from minrank.sweeps.plan import PlannedRun
from minrank.tracking.loggers import CsvLogger, WandbLogger
from minrank.tracking.publisher import Publisher


def unfinished(runs: Sequence[PlannedRun], folder: OutFolder) -> list[PlannedRun]:
    """Return the runs without a result. A failure is tried again; divergence would repeat."""

    def has_result(run: PlannedRun) -> bool:
        with suppress(DamagedFile):
            result = folder.run(run.spec.run_id).read_result()
            return result is not None and result.status != "failed"
        return False

    return [run for run in runs if not has_result(run)]


class Execution:
    def __init__(self, folder: OutFolder, launcher: Launcher, note: Notes) -> None:
        self.folder, self.launcher, self.note = folder, launcher, note
        self.publisher: Publisher | None = None

    def train(self, runs: Sequence[PlannedRun]) -> None:
        """Launch those of the runs that have no result yet."""
        folder, todo = self.folder, unfinished(runs, self.folder)
        self._register(todo)
        for description in filter(None, dict.fromkeys(run.description for run in runs)):
            self.note(description)
        ranks = ",".join(map(str, sorted({run.spec.settings["rank"] for run in todo})))
        self.note(
            f"Training {counted(len(todo), 'run')}{f' at rank={ranks}' * bool(todo)} "
            + f"in {nearby(folder.path)}"
            + f" ({len(runs) - len(todo)} already finished)" * (len(todo) < len(runs))
        )
        self.publisher = self.publisher or Publisher(folder)
        labels = Labels([run.spec.settings for run in runs])
        progress = Progress({run.spec.run_id: run.spec for run in todo}, labels, folder, self.note)
        try:
            if todo:
                self.launcher.launch(todo, folder, progress)
        except KeyboardInterrupt:
            with suppress(MinrankError):
                write_tables(read_sweep(folder))
            self.note(
                f"Interrupted. To go on, run the same command with out={shlex.quote(nearby(folder.path))}"
            )
            raise
        finally:
            progress.close()

    def _register(self, todo: Sequence[PlannedRun]) -> None:
        if todo:
            # These describe the folder as it was, and would pass for this command's answer.
            for derived in (self.folder.summary, self.folder.report, self.folder.table):
                derived.unlink(missing_ok=True)
        for run in todo:
            files = self.folder.run(run.spec.run_id)
            files.write_spec(run.spec)
            files.result.unlink(missing_ok=True)
            files.error.unlink(missing_ok=True)


@contextmanager
def executing(
    folder: OutFolder,
    kind: str,
    launcher: Launcher,
    logger: WandbLogger | CsvLogger,
    *,
    shown: bool,
) -> Iterator[Execution]:
    """The body trains, stores and shows the results. Only then is W&B waited for."""
    execution = Execution(folder, launcher, Notes(folder.log, shown))
    with folder.locked(execution.note):
        folder.write_manifest(kind, asdict(logger) if isinstance(logger, WandbLogger) else None)
        try:
            yield execution
            if execution.publisher:
                execution.publisher.finish(execution.note)
        finally:
            forget_tasks()
            if execution.publisher:
                execution.publisher.close()
