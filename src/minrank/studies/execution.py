"""One command's hold on an `out` folder: it adds runs, then reports and publishes them."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict

from minrank.config.build import forget_tasks
from minrank.errors import MinrankError
from minrank.reports.labels import Labels
from minrank.reports.sweep import read_sweep
from minrank.reports.tables import write_tables
from minrank.results.files import DamagedFile
from minrank.results.out import OutFolder
from minrank.studies.progress import Notes, Progress
from minrank.sweeps.launcher import Launcher
from minrank.sweeps.plan import PlannedRun
from minrank.tracking.loggers import CsvLogger, WandbLogger
from minrank.tracking.publisher import Publisher, nearby


def unfinished(runs: Sequence[PlannedRun], folder: OutFolder) -> list[PlannedRun]:
    """Return the runs without a result. A failure is tried again; divergence would repeat."""

    def has_result(run: PlannedRun) -> bool:
        with suppress(DamagedFile):
            result = folder.run(run.spec.run_id).read_result()
            return result is not None and result.status != "failed"
        return False

    return [run for run in runs if not has_result(run)]


@contextmanager
def trained(
    runs: Sequence[PlannedRun],
    folder: OutFolder,
    launcher: Launcher,
    logger: WandbLogger | CsvLogger,
    note: Notes,
) -> Iterator[None]:
    """Train what is missing. The body stores and shows the results before W&B is waited for."""
    with folder.locked(note):
        folder.write_manifest("sweep", asdict(logger) if isinstance(logger, WandbLogger) else None)
        todo = _register(unfinished(runs, folder), folder)
        skipped = f" ({len(runs) - len(todo)} already finished)" if len(todo) < len(runs) else ""
        note(f"Training {len(todo)} run{'s' * (len(todo) != 1)} in {nearby(folder.path)}{skipped}")
        publisher = Publisher(folder)
        labels = Labels([run.spec.settings for run in runs])
        progress = Progress({run.spec.run_id: run.spec for run in todo}, labels, folder, note)
        try:
            try:
                if todo:
                    launcher.launch(todo, folder, progress)
            except KeyboardInterrupt:
                with suppress(MinrankError):
                    write_tables(read_sweep(folder))
                out = shlex.quote(nearby(folder.path))
                note(f"Interrupted. To go on, run the same command with out={out}")
                raise
            finally:
                progress.close()
                forget_tasks()
            yield
            publisher.finish(note)
        finally:
            publisher.close()


def _register(todo: list[PlannedRun], folder: OutFolder) -> list[PlannedRun]:
    if todo:
        # These describe the folder as it was, and would pass for this command's answer.
        for derived in (folder.summary, folder.report, folder.table):
            derived.unlink(missing_ok=True)
    for run in todo:
        files = folder.run(run.spec.run_id)
        files.write_spec(run.spec)
        files.result.unlink(missing_ok=True)
        files.error.unlink(missing_ok=True)
    return todo
