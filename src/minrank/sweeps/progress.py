"""Shows how far a sweep has come: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from minrank.config.run_settings import RunSettings
from minrank.store.files import DamagedFile
from minrank.store.out import OutFolder
from minrank.training.events import Event, Finished, Stepped
from minrank.verdicts.labels import Labels
from minrank.verdicts.wording import metric_name

_QUIET_SECONDS = 30.0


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


class Progress:
    def __init__(
        self, specs: Mapping[str, RunSettings], labels: Labels, sweep: OutFolder, note: Notes
    ) -> None:
        self.specs, self.labels, self.sweep, self.note = specs, labels, sweep, note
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
            run = self.sweep.run(run_id).read_result()
        except DamagedFile as error:
            return str(error)
        assert run is not None
        if run.status != "ok" or run.criterion is None:
            return f"{run.status}: {run.cause}"
        metric = run.criterion["metric"]
        verdict = {True: ", solved", False: ", not solved", None: ""}[run.solved]
        return f"{metric_name(metric)} {run.metrics[metric] or 0:.3g} at step {run.steps}{verdict}"
