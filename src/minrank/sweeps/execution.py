"""One command's hold on an `out` folder: it adds runs, then reports and publishes them."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from functools import cached_property

from minrank.config.build import forget_tasks
from minrank.config.revisions import without_implied
from minrank.errors import MinrankError, counted
from minrank.launch.launcher import Launcher
from minrank.launch.plan import PlannedRun
from minrank.store.baselines import baselines_folder
from minrank.store.files import DamagedFile
from minrank.store.out import OutFolder, nearby
from minrank.store.owned import remove_derived
from minrank.store.source import keep_source
from minrank.sweeps.progress import Notes, Progress
from minrank.sweeps.results import SweepResults
from minrank.tracking.loggers import CsvLogger, TensorBoardLogger, WandbLogger
from minrank.tracking.publisher import Publisher
from minrank.tracking.tensorboard import EventFiles
from minrank.training.events import Event
from minrank.training.probing import ProbeCheck
from minrank.verdicts.labels import Labels


def unfinished(runs: Sequence[PlannedRun], folder: OutFolder) -> list[PlannedRun]:
    """Return the runs without a result. A failure is tried again; divergence would repeat."""

    def has_result(run: PlannedRun) -> bool:
        with suppress(DamagedFile):
            result = folder.run(run.spec.run_id).read_result()
            return result is not None and result.status != "failed"
        return False

    return [run for run in runs if not has_result(run)]


class Execution:
    def __init__(self, results: SweepResults, launcher: Launcher, note: Notes) -> None:
        self.results, self.folder = results, results.folder
        self.launcher, self.note = launcher, note
        self.publisher: Publisher | None = None
        self.event_files: EventFiles | None = None

    @cached_property
    def _check_probes(self) -> ProbeCheck:
        return ProbeCheck(self.folder)

    def train(self, runs: Sequence[PlannedRun]) -> None:
        """Launch those of the runs that have no result yet."""
        folder, todo = self.folder, unfinished(runs, self.folder)
        specs = [run.spec for run in runs]
        self._check_probes(specs)
        folder.make_current(specs)
        self._register(todo)
        keep_source(folder, specs, folder)
        for note in dict.fromkeys(note for run in runs for note in run.notes):
            self.note(note)
        ranks = ",".join(map(str, sorted({run.spec.rank for run in todo})))
        at = f" at rank={ranks}" if todo else ""
        finished = f" ({len(runs) - len(todo)} already finished)" if len(todo) < len(runs) else ""
        self.note(f"Training {counted(len(todo), 'run')}{at} in {nearby(folder.path)}{finished}")
        self.publisher = self.publisher or Publisher(folder)
        labels = Labels(without_implied([run.spec.flat for run in runs]))
        progress = Progress({run.spec.run_id: run.spec for run in todo}, labels, folder, self.note)

        def emit(event: Event) -> None:
            progress(event)
            if self.event_files:
                self.event_files.follow(event)

        try:
            if todo:
                self.launcher.launch(todo, folder, emit)
            if self.event_files:
                self.event_files.copy(run.spec.run_id for run in runs)
        except KeyboardInterrupt:
            with suppress(MinrankError):
                self.results.write_tables(self.results.read())
            self.note(
                f"Interrupted. To go on, run the same command with out={shlex.quote(nearby(folder.path))}"
            )
            raise
        finally:
            progress.close()

    def train_controls(self, runs: Sequence[PlannedRun]) -> None:
        """Launch those that have no result yet, in the folder of baselines."""
        folder = baselines_folder(self.folder)
        if todo := unfinished(runs, folder):
            for run in todo:
                folder.run(run.spec.run_id).make_pending(run.spec)
            keep_source(self.folder, [run.spec for run in todo], folder)
            self.note(f"Baseline: {counted(len(todo), 'run')} of the same model without attention")
            specs = {run.spec.run_id: run.spec for run in todo}
            labels = Labels([spec.flat for spec in specs.values()])
            with closing(Progress(specs, labels, folder, self.note)) as progress:
                self.launcher.launch(todo, folder, progress)

    def _register(self, todo: Sequence[PlannedRun]) -> None:
        if todo:
            # These describe the folder as it was, and would pass for this command's answer.
            for derived in (self.folder.summary, self.folder.report, self.folder.table):
                remove_derived(derived)
        for run in todo:
            for damage in self.folder.run(run.spec.run_id).make_pending(run.spec):
                self.note(f"{damage} Its run is done again.")


@contextmanager
def executing(
    results: SweepResults,
    launcher: Launcher,
    logger: WandbLogger | CsvLogger,
    *,
    shown: bool,
) -> Iterator[Execution]:
    """The body trains, stores and shows the results. Only then is W&B waited for."""
    folder = results.folder
    execution = Execution(results, launcher, Notes(folder.log, shown))
    if isinstance(logger, TensorBoardLogger):
        execution.event_files = EventFiles(folder)
    with folder.locked(execution.note):
        folder.write_manifest(
            results.kind, asdict(logger) if isinstance(logger, WandbLogger) else None
        )
        try:
            yield execution
            if execution.publisher:
                execution.publisher.finish(execution.note)
        finally:
            forget_tasks()
            if execution.publisher:
                execution.publisher.close()
