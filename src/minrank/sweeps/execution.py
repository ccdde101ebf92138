"""One command's hold on an `out` folder: it adds runs, then reports and publishes them."""

import re
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tqdm import tqdm

from minrank.config.build import forget_tasks
from minrank.config.catalog import LAUNCHER, PLUGIN, Settings, prefix
from minrank.config.run_settings import RunSettings, without_implied
from minrank.config.schema import build_section, check_value
from minrank.errors import MinrankError, counted
from minrank.launch.plan import Launcher, PlannedRun
from minrank.launch.plugin import ThroughPlugin
from minrank.store.files import DamagedFile
from minrank.store.out import OutFolder, baselines_folder, nearby, new_folder_name, out_path
from minrank.store.owned import remove_derived
from minrank.store.source import keep_source
from minrank.sweeps.results import SweepResults
from minrank.tracking.loggers import CsvLogger, TensorBoardLogger, WandbLogger
from minrank.tracking.publisher import Publisher
from minrank.tracking.tensorboard import EventFiles
from minrank.training.events import Event, Finished, Stepped
from minrank.training.probing import ProbeCheck
from minrank.verdicts.comparison import Axis, Comparison
from minrank.verdicts.labels import Labels
from minrank.verdicts.wording import metric_name

_QUIET_SECONDS = 30.0


@dataclass(frozen=True)
class Request:
    """The keys of a whole command, apart from those of its runs."""

    points: list[Settings]
    out: Path | None
    logger: WandbLogger | CsvLogger
    launcher: Launcher
    comparison: Comparison

    @classmethod
    def of(cls, points: Sequence[Settings]) -> "Request":
        if not points:
            raise MinrankError("The sweep is empty. Give each swept key at least one value.")
        shared = {key: value for key, value in points[0].items() if _is_for_whole_command(key)}
        for point in points:
            for key, value in shared.items():
                if point.get(key) != value:
                    raise MinrankError(f"{key} is one for a whole sweep. Give it a single value.")
        out = out_path(check_value("out", shared.get("out"), str | None))
        logger = build_section(shared, "logger")
        if PLUGIN in shared:
            launcher = ThroughPlugin(shared[LAUNCHER], shared[PLUGIN])
        else:
            launcher = build_section(shared, LAUNCHER)
        if not isinstance(logger, WandbLogger | CsvLogger):
            raise MinrankError(
                f"logger={shared['logger']} is not supported. Use wandb, tensorboard or csv."
            )
        if not isinstance(launcher, Launcher):
            raise MinrankError(
                f"{LAUNCHER}={shared[LAUNCHER]} is neither ours nor a Hydra plugin. Check its _target_."
            )
        own = [
            {k: v for k, v in point.items() if not _is_for_whole_command(k) and k != "trainer"}
            for point in points
        ]
        comparison = Comparison(
            tune=check_value("tune", shared.get("tune"), str | None),
            against=check_value("against", shared.get("against"), Axis | None),
        )
        return cls(own, out, logger, launcher, comparison)

    def folder(self, create: bool = True, kind: str = "sweep") -> OutFolder:
        name = re.sub(r"\W", "_", f"{self.points[0]['model']}_{self.points[0]['task']}")
        return (
            OutFolder.create(self.out, name, kind)
            if create
            else OutFolder(self.out or new_folder_name(name))
        )


def _is_for_whole_command(key: str) -> bool:
    return key in ("out", "tune", "against", "logger", LAUNCHER) or key.startswith(
        ("logger.", prefix(LAUNCHER))
    )


class _Bar(tqdm):
    # The monitor is a thread, and workers are forked.
    monitor_interval = 0


class Notes:
    """Prints notes, and keeps them in the sweep's log. One from many workers is given once."""

    def __init__(self, log: Path, shown: bool) -> None:
        self.log, self.shown = log, shown
        self._seen: set[str] = set()

    def __call__(self, text: str) -> None:
        if text in self._seen:
            return
        self._seen.add(text)
        with suppress(OSError), self.log.open("a", encoding="utf-8", errors="replace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
        if self.shown:
            with suppress(OSError):
                _Bar.write(text, file=sys.stderr)


class _ProgressBar:
    """A bar on a terminal, and plain lines elsewhere."""

    def __init__(
        self, specs: Mapping[str, RunSettings], labels: Labels, folder: OutFolder, note: Notes
    ) -> None:
        self.specs, self.labels, self.folder, self.note = specs, labels, folder, note
        self.steps = dict.fromkeys(specs, 0)
        self.total = sum(spec.trainer.max_steps for spec in specs.values())
        self.ended, self.spoke = 0, time.monotonic()
        self.bar = _Bar(
            total=self.total,
            disable=None if note.shown else True,
            leave=False,
            bar_format="training {percentage:3.0f}% |{bar}| {elapsed}, {remaining} left",
        )

    def __call__(self, event: Event) -> None:
        match event:
            case Stepped(run_id, step):
                self._reach(run_id, step)
                if self.bar.disable and time.monotonic() - self.spoke > _QUIET_SECONDS:
                    self._say(f"{sum(self.steps.values()):,} of {self.total:,} steps")
            case Finished(run_id):
                self._reach(run_id, self.specs[run_id].trainer.max_steps)
                self.ended += 1
                name = self.labels.name(self.specs[run_id].flat)
                self._say(f"[{self.ended}/{len(self.specs)}] {name}: {self._outcome(run_id)}")
            case _:
                self._say(event)

    def close(self) -> None:
        self.bar.close()

    def _reach(self, run_id: str, step: int) -> None:
        self.bar.update(step - self.steps[run_id])
        self.steps[run_id] = step

    def _say(self, text: str) -> None:
        self.spoke = time.monotonic()
        self.note(text)

    def _outcome(self, run_id: str) -> str:
        try:
            run = self.folder.run(run_id).read_result()
        except DamagedFile as error:
            return str(error)
        assert run is not None
        if run.status != "ok" or run.criterion is None:
            return f"{run.status}: {run.cause}"
        metric = run.criterion["metric"]
        verdict = {True: ", solved", False: ", not solved", None: ""}[run.solved]
        return f"{metric_name(metric)} {run.metrics[metric] or 0:.3g} at step {run.steps}{verdict}"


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
        folder.record_runs([folder.run(spec.run_id).path.name for spec in specs])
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
        progress = _ProgressBar(
            {run.spec.run_id: run.spec for run in todo}, labels, folder, self.note
        )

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
                sweep = self.results.read()
                self.results.write_tables(sweep)
                self.note(f"Interrupted. {sweep.next_step or ''}".strip())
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
            with closing(_ProgressBar(specs, labels, folder, self.note)) as progress:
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
