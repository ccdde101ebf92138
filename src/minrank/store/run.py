"""The folder of one run: its config, history and result."""

import csv
import json
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import safetensors.numpy
import yaml
from numpy.typing import NDArray
from pydantic import BaseModel, Field, model_validator

from minrank.config.catalog import Settings
from minrank.config.run_settings import SHA, RunSettings
from minrank.errors import first_line
from minrank.limits import Count, Seed, Whole
from minrank.store.files import (
    FORMAT,
    WRONG_CONTENTS,
    Checksum,
    DamagedFile,
    check_format,
    checksum_of,
    csv_text,
    parsed,
    read_json,
    read_tensors,
    remove,
    remove_half_written,
    require_intact_archive,
    require_unchanged,
    write_atomic,
    write_json,
)
from minrank.store.owned import set_aside
from minrank.store.upgrade import upgrade_record, upgrade_scores
from minrank.theory.rounding import Ceiling, Floor

Status = Literal["ok", "diverged", "failed"]
History = list[dict[str, float]]
Scores = dict[str, NDArray[np.float64]]
"""For the `validation` and `test` part of the data, a number for each sequence, whose mean is the metric."""

OVERFITTED = "stopped early: overfitting"
"""The `cause` of a run that was stopped for that."""

_ROUNDING = 1e-4
# A verdict lists the untested ranks under the one that solves, so a wild one would fill memory.
_MOST_TRAINED_RANK = 10**7
# libyaml is much faster, where it is installed.
_YAML_DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True, kw_only=True)
class Run:
    """The stored result of one run."""

    folder: Path
    run_id: str
    settings: Settings
    status: Status
    cause: str | None
    """Why the run failed, diverged or stopped early."""
    solved: bool | None
    """None where the task has no target."""
    steps: int
    metrics: dict[str, float | None]
    """The measurements on held-out data."""
    criterion: dict[str, Any] | None
    signature: dict[str, Any] | None
    """The task's criterion and signature. None if the run failed before it had a task."""
    bound: dict[str, Any] | None
    """What the task proves about this model, with no training."""
    spectrum: list[list[float]] | None
    """The singular values of each head's learned kernel."""
    resumed_from: int
    device: str
    versions: dict[str, str]
    commit: str | None
    parameters: int | None = None
    """The model's weights, counted."""
    state_size: int | None = None
    """The numbers that the model keeps about one sequence in order to go on, if it says."""
    built: Settings = field(default_factory=dict)
    """The values that nulls in the settings stood for."""
    best_step: int | None = None
    """The step that was judged, and whose weights the checkpoint holds."""
    validation: dict[str, float | None] | None = None
    """That step's measurements on the data that chose it, if those are not the held-out data."""
    sees_order: bool | None = None
    """False if the model's answers cannot depend on the order of the positions."""
    checksums: dict[str, Checksum] = field(default_factory=dict, compare=False)
    """For each of the run's other files, by name."""

    @property
    def rank(self) -> int:
        return int(self.settings["rank"])

    @property
    def seed(self) -> int:
        return int(self.settings["seed"])

    @property
    def loss(self) -> float | None:
        """The final held-out loss, in the data's units."""
        return self.metrics.get("loss")

    @property
    def choosing_metrics(self) -> dict[str, float | None]:
        """The measurements that a search or a tuning may look at."""
        return self.validation or self.metrics

    @property
    def objective(self) -> float:
        """The task's metric among those, for a tuner. A run that failed or diverged gets the worst."""
        criterion = self.criterion or {"metric": "loss", "maximize": False}
        value = self.choosing_metrics.get(criterion["metric"]) if self.status == "ok" else None
        return float("-inf" if criterion["maximize"] else "inf") if value is None else value

    @property
    def beats_its_bound(self) -> bool:
        """Whether the run did what a proof says that it cannot, which would be a bug."""
        if self.status != "ok" or not self.bound or not self.bound["exact"] or not self.criterion:
            return False
        if self.solved and self.rank < (self.bound["lower_bound"] or 0):
            return True
        value, limit = self.metrics.get(self.criterion["metric"]), self.bound["limit"]
        if value is None or limit is None:
            return False
        excess = value - limit if self.criterion["maximize"] else limit - value
        return bool(excess > _ROUNDING * max(1, abs(limit)))

    @property
    def checkpoint(self) -> Path:
        return RunFolder(self.folder).checkpoint

    def history(self) -> History:
        """Return a row of measurements for each evaluation."""
        files = RunFolder(self.folder)
        if files.history.name in self.checksums:
            require_unchanged(files.history, self.checksums[files.history.name])
        return files.read_history()

    def __repr__(self) -> str:
        return (
            f"Run(run_id={self.run_id!r}, rank={self.rank}, seed={self.seed}, "
            f"status={self.status!r}, solved={self.solved}, loss={self.loss})"
        )


def is_faulty(run: Run) -> bool:
    """Whether the run points to a fault. Divergence does not: it is a result."""
    return run.status == "failed" or run.beats_its_bound


class RunFolder:
    """A run is pending while it has a config and no result. The result is written last.

    It holds a checksum of itself and of each other file, so that later damage shows.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.history = path / "history.csv"
        self.checkpoint = path / "checkpoint.pt"
        self.result = path / "result.json"
        self.error = path / "error.txt"
        self.scores = path / "scores.safetensors"
        self.probe = path / "probe.pt"
        self.source = path / "source.txt"

    @property
    def contents(self) -> tuple[Path, ...]:
        """The files that a result vouches for."""
        return self.config, self.history, self.checkpoint, self.scores

    def make_pending(self, spec: RunSettings) -> list[DamagedFile]:
        """Get ready to train the run, or to finish it again. Return the damage that was cleared away.

        An intact checkpoint stays, so repairing any other file takes no training.
        """
        try:
            run = self.read_result_alone()
            damage = self.damage(run) if run else []
        except DamagedFile as error:
            damage = [error]
        # First, so that a kill at any point leaves the run either flagged or pending.
        for file in {found.path for found in damage} - {self.result}:
            set_aside(file)
        self.write_settings(spec)
        for file in (self.result, self.error, self.scores):
            remove(file)
        return damage

    def write_settings(self, spec: RunSettings) -> None:
        contents = {"format": FORMAT, "settings": spec.flat}
        write_atomic(self.config, yaml.dump(contents, Dumper=_YAML_DUMPER, sort_keys=False))

    def read_settings(self) -> RunSettings:
        try:
            contents = yaml.load(self.config.read_bytes(), Loader=_YAML_LOADER)
            settings = upgrade_record(check_format(self.config, contents))["settings"]
            json.dumps(settings)  # YAML can hold values, such as dates, that no setting can.
            parsed(_KeysThatAreRead, self.config, settings)
            return RunSettings.from_flat(settings)
        except (OSError, yaml.YAMLError, *WRONG_CONTENTS) as error:
            raise DamagedFile.unreadable(self.config, error) from error

    def write_history(self, history: History) -> None:
        write_atomic(self.history, csv_text(history, first=["step"]))

    def read_history(self) -> History:
        if not self.history.exists():
            return []
        try:
            with self.history.open(newline="", encoding="utf-8") as file:
                rows = list(csv.DictReader(file, strict=True))
            if not all(row.get("step") and row.get("format") for row in rows):
                raise DamagedFile(self.history, "a row is cut short")
            return [
                {
                    k: int(v) if k == "step" else float(v)
                    for k, v in row.items()
                    if v and k != "format"
                }
                for row in rows
            ]
        except (OSError, ValueError, TypeError, csv.Error) as error:
            raise DamagedFile(self.history, first_line(error)) from error

    def write_scores(self, scores: Scores) -> None:
        """Scores may also be added to a finished run, whose result then vouches for them too."""
        remove_half_written(self.path)
        write_atomic(self.scores, safetensors.numpy.save(scores, {"format": str(FORMAT)}))
        if run := self.read_result_alone():
            checksums = run.checksums | {self.scores.name: checksum_of(self.scores)}
            self._write_result(replace(run, checksums=checksums))

    def read_scores(self) -> Scores:
        run = self.read_result_alone()
        if run and self.scores.name in run.checksums:
            require_unchanged(self.scores, run.checksums[self.scores.name])
        if not self.scores.exists():
            return {}
        return upgrade_scores(read_tensors(self.scores, "numpy")[0])

    def write_traceback(self) -> None:
        """Keep the exception that is being handled."""
        write_atomic(self.error, traceback.format_exc())

    def read_traceback(self) -> str:
        with suppress(OSError):
            return self.error.read_text(encoding="utf-8", errors="replace")
        return ""

    def write_result(self, run: Run) -> None:
        # A run that failed is tried again anyway, and may have left anything behind.
        files = [] if run.status == "failed" else [f for f in self.contents if f.exists()]
        checksums = {file.name: checksum_of(file) for file in files}
        self._write_result(replace(run, run_id=self.path.name, checksums=checksums))

    def _write_result(self, run: Run) -> None:
        contents = {k: v for k, v in asdict(run).items() if k != "folder"}
        write_json(self.result, contents, sealed=True)

    def read_result(self) -> Run | None:
        """Return the result, or None while the run is pending. Raises if any file is damaged."""
        run = self.read_result_alone()
        if run and (damage := self.damage(run)):
            raise damage[0]
        return run

    def read_result_alone(self) -> Run | None:
        """Like `read_result`, but looks at no other file."""
        if not self.result.exists():
            return None
        contents = upgrade_record(read_json(self.result))
        checked = parsed(_MappingsOfRun, self.result, contents)
        criterion = dict(checked.criterion) if checked.criterion else None
        bound = dict(checked.bound) if checked.bound else None
        run = parsed(Run, self.result, contents | {"folder": self.path})
        if run.status == "ok" and run.rank > _MOST_TRAINED_RANK:
            raise DamagedFile(self.result, f"its rank is over {_MOST_TRAINED_RANK:,}")
        if bound and bound["limit"] is not None:
            # It is then printed to the safe side.
            rounded = Ceiling if criterion and criterion["maximize"] else Floor
            bound["limit"] = rounded(bound["limit"])
        return replace(run, criterion=criterion, bound=bound)

    def read_so_far(self) -> "RunSoFar":
        if result := self.read_result_alone():
            return RunSoFar.of(result)
        return RunSoFar(self.path, self.read_settings().flat)

    def damage(self, run: Run, *, read_weights: bool = True) -> list[DamagedFile]:
        """Return what is wrong with the files beside a result.

        Args:
            run: the result.
            read_weights: false judges the checkpoint by its size, and leaves a link to one alone.
        """
        found = []
        for file in self.contents:
            unread = file == self.checkpoint and not read_weights
            try:
                if unread and file.is_symlink():
                    continue
                if file.name in run.checksums:
                    require_unchanged(file, run.checksums[file.name], size_only=unread)
                elif run.status != "failed" and not (unread and file.exists()):
                    self._check_contents(file, run)
            except DamagedFile as error:
                found.append(error)
        return found

    def _check_contents(self, file: Path, run: Run) -> None:
        """Judge a file that has no checksum by whether it is whole, and agrees with the result."""
        if file == self.checkpoint:
            require_intact_archive(file)
        elif file == self.config:
            stored = self.read_settings().flat
            if any(stored.get(key) != value for key, value in run.settings.items()):
                raise DamagedFile(file, "it differs from the run's result")
        elif file == self.history:
            if [row["step"] for row in self.read_history()[-1:]] != [run.steps]:
                raise DamagedFile(file, "it is cut short" if file.exists() else "it is missing")
        elif file.exists():
            self.read_scores()


@dataclass(frozen=True)
class RunSoFar:
    """A run that may still be training."""

    folder: Path
    settings: Settings
    result: Run | None = None

    @classmethod
    def of(cls, result: Run) -> "RunSoFar":
        return cls(result.folder, result.settings, result)

    @property
    def run_id(self) -> str:
        return self.folder.name

    @property
    def files(self) -> RunFolder:
        return RunFolder(self.folder)

    def history(self) -> History:
        return self.result.history() if self.result else self.files.read_history()

    def intact_history(self) -> History:
        """Return no rows for a damaged history, which is reported elsewhere."""
        with suppress(DamagedFile):
            return self.history()
        return []


_BoundedRank = Annotated[int, Field(ge=0, lt=10**300)]


class _KeysThatAreRead(BaseModel, strict=True):
    """The settings that verdicts and tables rely on. Further keys are left alone."""

    rank: Count
    seed: Seed
    model: str
    task: str
    optimizer: str
    seq_len: float | None = None
    bits: float | None = None
    lr: float = Field(alias="optimizer.lr")
    max_steps: Whole = Field(alias="trainer.max_steps")
    start_from: str | None = Field(None, alias="trainer.start_from")

    @model_validator(mode="before")
    @classmethod
    def _hashes_name_files(cls, settings: Any) -> Any:
        for key in settings if isinstance(settings, dict) else ():
            pair = settings[key], settings.get(key.removesuffix(SHA))
            if key.endswith(SHA) and not all(isinstance(text, str) for text in pair):
                raise ValueError(f"{key} is not the hash of a named file")
        return settings


class _StoredCriterion(BaseModel, extra="allow", allow_inf_nan=False):
    metric: str
    target: float | None
    maximize: bool
    tolerance: float
    baseline: float | None
    absolute: bool


class _StoredBound(BaseModel, extra="allow", allow_inf_nan=False):
    name: str
    limit: float | None
    exact: bool
    lower_bound: _BoundedRank | None
    constructed_rank: _BoundedRank | None
    all_inputs_bound: _BoundedRank | None = None


class _MappingsOfRun(BaseModel):
    """`Run` gives these to users as plain dictionaries."""

    settings: _KeysThatAreRead
    criterion: _StoredCriterion | None
    bound: _StoredBound | None
