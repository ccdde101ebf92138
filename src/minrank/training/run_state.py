"""A run in training: its state, its measurements and its files."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning
import numpy as np
import torch

from minrank.config.build import build_model, build_task
from minrank.config.catalog import Settings
from minrank.config.run_settings import RunSettings
from minrank.errors import MinrankError, WriteError, first_line, naming
from minrank.models.backbone import Backbone
from minrank.models.base import Model, as_plain, predict
from minrank.models.pretraining import Transformers
from minrank.models.user import UserModel
from minrank.signature import EQUIVARIANT, Split
from minrank.store.checkpoint import read_checkpoint, write_checkpoint
from minrank.store.files import DamagedFile, remove_half_written
from minrank.store.out import OutFolder
from minrank.store.owned import set_aside
from minrank.store.provenance import provenance
from minrank.store.run import History, Run, Status
from minrank.store.sharing import with_file_names, without_folders
from minrank.tasks.base import BatchOrder, take
from minrank.tasks.forecasts import start_from_linear
from minrank.tasks.text import Text
from minrank.training import processes
from minrank.training.evaluation import (
    Measured,
    measure,
    score_splits,
    sequences_at_once,
    splits_of,
)
from minrank.training.events import Emit, Finished, Stepped
from minrank.training.fitting import WEIGHT_TYPES
from minrank.training.own_batches import keys_and_values
from minrank.training.probing import take_probe
from minrank.training.stopping import best_row, ending, is_solved
from minrank.training.trained import load_trained
from minrank.training.weight_hooks import Weights, plain_weights

_DIAGNOSED_SEQUENCES, _TRUNCATION_SEQUENCES = 16, 512
_MOST_TIME_SAVING = 0.05
# Columns of history.csv and results.csv, which a value that a model logs must not replace.
_OUR_COLUMNS = {
    *("step", "format", "train_loss", "standard_error", "objective", "run_id", "model", "task"),
    *("rank", "seq_len", "bits", "seed", "status", "solved", "steps", "best_step", "cause"),
    *("parameters", "state_size", "scaled_loss"),
}


class RunState:
    """Starts from the run's checkpoint if it has one. A trainer calls `took_steps` as it goes."""

    def __init__(self, spec: RunSettings, out: OutFolder, device: torch.device, emit: Emit) -> None:
        self.spec, self.out, self.device, self.emit = spec, out, device, emit
        self.folder = out.run(spec.run_id)
        self.task = build_task(spec.task)
        self.signature, self.criterion = self.task.signature, self.task.criterion
        self.model = build_model(spec, self.signature)
        self._arguments = as_plain(self.model.given_arguments)
        self._weight_type = WEIGHT_TYPES.get(spec.trainer.precision)
        self._copy: Model | None = None
        if self._weight_type:
            self.measure_a_copy()
        self._ends_by = spec
        self.splits = splits_of(self.task, self.model, spec.trainer.validation).batched(
            spec.trainer.batch_size
        )
        self.keeps_best = self.splits.test is not None or spec.trainer.start_from is not None
        self.best_weights: Weights | None = None
        self.step = 0
        self.history: History = []
        self.recent_losses: list[float] = []
        self.optimizer_states: list[dict[str, Any]] = []
        self.lr_schedulers: list[dict[str, Any]] = []
        self.callback_states: dict[str, Any] = {}
        self.hook_states: dict[str, Any] | None = None
        self.masks: Weights = {}
        self.done = False
        self._restore()
        self.resumed_from = self.step
        if spec.trainer.start_from and not self.history:
            self._start_from(spec.trainer.start_from)
        elif not self.history:
            start_from_linear(self.model, self.task, spec.trainer.validation)
        self._convert_weights()
        self.model.to(device)
        self._save_after = time.monotonic() + spec.trainer.checkpoint_seconds
        if not self.history:
            self.evaluate()
        self.settle()

    @property
    def batch_size(self) -> int:
        return min(self.spec.trainer.batch_size, self._most_in_a_step)

    @property
    def _most_in_a_step(self) -> int:
        return sys.maxsize if self.task.streams else len(self.splits.train["x"])

    @property
    def steps_to_evaluation(self) -> int:
        every, budget = self.spec.trainer.eval_every, self.spec.trainer.max_steps
        return min(every - self.step % every, budget - self.step)

    @property
    def step_size(self) -> int:
        """The sequences of one step, over all the batches that it accumulates."""
        wanted = self.batch_size * self.spec.trainer.accumulate_grad_batches
        return min(wanted, self._most_in_a_step)

    @property
    def batches_per_step(self) -> int:
        return min(self.spec.trainer.accumulate_grad_batches, self.step_size)

    def order(self, steps: int) -> BatchOrder:
        """Return the rows of the next steps, which are the same however a step is divided into batches."""
        return BatchOrder(
            size=len(self.splits.train["x"]),
            batch_size=self.step_size,
            seed=self.spec.seed,
            start=self.step,
            steps=steps,
        )

    def took_steps(self, count: int, losses: list[float]) -> None:
        """Count steps up to the next evaluation at most, then measure, end or save as is due."""
        evaluation_due = count == self.steps_to_evaluation
        self.count_steps(count, losses)
        if evaluation_due:
            self.evaluate()
            self.settle()
        if self.save_is_due:
            self.save()

    def count_steps(self, count: int, losses: list[float]) -> None:
        self.step += count
        self.recent_losses += losses

    def add_logged(self, values: Mapping[str, float]) -> None:
        """Add what the model and its callbacks logged to the newest row of the history."""
        row = self.history[-1]
        taken = _OUR_COLUMNS | row.keys() | self.spec.flat.keys()
        row |= {f"logged_{name}" if name in taken else name: v for name, v in values.items()}

    def measure_a_copy(self) -> None:
        """From now on, measure a newly built model that is given the weights, as `load_model` does."""
        if self._copy is None:
            self._copy = build_model(self.spec, self.signature)

    def take_whole_budget(self) -> None:
        self._ends_by = replace(self.spec, trainer=replace(self.spec.trainer, early_stop=False))

    def end_with_these_weights(self) -> None:
        """Measure the newest row again, since hooks have changed the weights, and keep no other step."""
        self.keeps_best, self.best_weights = False, None
        stale = self.history.pop()
        self.evaluate()
        if "train_loss" in stale:
            self.history[-1]["train_loss"] = stale["train_loss"]

    @property
    def has_reached_an_end(self) -> bool:
        return ending(self._ends_by, self.criterion, self.history) is not None

    def settle(self, otherwise: tuple[Status, str] | None = None) -> None:
        """Store the result if the run is over by its own rules, or else as `otherwise` says."""
        if end := ending(self._ends_by, self.criterion, self.history) or otherwise:
            if self.best_weights is not None:
                self.model.load_state_dict(self.best_weights)
                self.best_weights = None
            # Only a resume needs them, and a ModelCheckpoint's state names folders.
            self.callback_states, self.hook_states, self.masks = {}, None, {}
            self.save()
            self._finish(*end)

    @property
    def save_is_due(self) -> bool:
        return not self.done and time.monotonic() >= self._save_after

    def save(self) -> None:
        if not processes.is_first():
            return
        started = time.monotonic()
        units = self.task.units
        write_checkpoint(
            self.folder.checkpoint,
            {
                "settings": with_file_names(self.spec.flat),
                "signature": asdict(self.signature),
                "units": None if units is None else asdict(units),
                "global_step": self.step,
                "state_dict": plain_weights(self.model),
                "best_state_dict": self.best_weights,
                "keeps_best": self.keeps_best,
                "optimizer_states": self.optimizer_states,
                "lr_schedulers": self.lr_schedulers,
                "callback_states": self.callback_states,
                "hook_states": self.hook_states,
                "pruning_masks": self.masks,
                "hyper_parameters": self._arguments,
                "pytorch-lightning_version": lightning.__version__,
                "history": self.history,
                "recent_losses": self.recent_losses,
            },
        )
        take_probe(self.spec, self.folder, self.task, self.splits.validation)
        self.folder.write_history(self.history)
        now = time.monotonic()
        interval = self.spec.trainer.checkpoint_seconds
        self._save_after = now + (interval and max(interval, (now - started) / _MOST_TIME_SAVING))

    def fail(self, cause: str) -> None:
        self.folder.write_history(self.history)
        self._finish("failed", cause)

    def _convert_weights(self) -> None:
        if self._weight_type:
            self.model.to(self._weight_type)

    @contextmanager
    def _measuring(self) -> Iterator[Model]:
        """Give the model as `load_model` will: in float32, whatever precision it trains in."""
        model = self.model
        if self._copy is not None:
            model, weights = self._copy.to(self.device), plain_weights(self.model)
            if unmatched := sorted(weights.keys() ^ model.state_dict().keys()):
                raise MinrankError(
                    f"A hook has added or removed the weight {unmatched[0]}, so the saved model "
                    "would not load. Make that change in the model's constructor."
                )
            model.load_state_dict(weights)
        model.log_is_muted = True
        try:
            yield model.eval()
        finally:
            model.log_is_muted = False
            model.train()

    def _restore(self) -> None:
        if processes.is_first():
            remove_half_written(self.folder.path)
        if not self.folder.checkpoint.exists():
            return
        try:
            stored = read_checkpoint(self.folder.checkpoint)
        except DamagedFile as error:
            self.emit(f"{error} Its run starts again.")
            if processes.is_first():
                set_aside(self.folder.checkpoint)
            return
        self._convert_weights()
        self.model.load_state_dict(stored["state_dict"])
        self.callback_states = stored.get("callback_states", {})
        self.hook_states, self.masks = stored.get("hook_states"), stored.get("pruning_masks", {})
        self.best_weights = stored.get("best_state_dict")
        self.keeps_best = stored.get("keeps_best", self.keeps_best)
        self.step, self.history = stored["global_step"], stored["history"]
        self.optimizer_states, self.lr_schedulers = (
            stored["optimizer_states"],
            stored["lr_schedulers"],
        )
        self.recent_losses = stored["recent_losses"]
        self.emit(f"Run {self.spec.run_id} resumes from step {self.step}.")

    @torch.no_grad()
    def _start_from(self, run_id: str) -> None:
        """Take the model of another run, truncated to this one's rank."""
        if self.out.run(run_id).read_result() is None:
            raise MinrankError(
                f"trainer.start_from={run_id} is no finished run in this out. Use the out that has it."
            )
        larger = load_trained(self.out.run(run_id).checkpoint).model
        if larger.rank == self.model.rank:
            self.model.load_state_dict(larger.state_dict())
            return
        if (
            not (
                isinstance(larger, Backbone) and isinstance(self.model, Backbone) and larger.can_cut
            )
            or larger.rank < self.model.rank
        ):
            raise MinrankError(
                f"The model of run {run_id} cannot be truncated to rank={self.spec.rank}. "
                "Remove trainer.start_from."
            )
        train = self.splits.train
        count = min(_TRUNCATION_SEQUENCES, 4 * sequences_at_once(larger, train))
        rows = np.random.default_rng(self.spec.seed).permutation(len(train["x"]))[:count]
        batch = take(train, torch.from_numpy(rows))
        larger.cut_into(
            self.model,
            batch["x"],
            lambda: self.task.objective(predict(larger, batch), batch, 1.0).item(),
        )

    @torch.no_grad()
    def evaluate(self) -> None:
        """Add a row to the history, for the weights as they now are."""
        processes.copy_the_first(self.model)
        scale = self.task.units.loss_scale if self.task.units else 1.0
        row: dict[str, float] = {"step": self.step}
        if self.recent_losses:
            row["train_loss"] = scale * sum(self.recent_losses) / len(self.recent_losses)
        measured = self._measure(
            self.splits.validation, scores=self.keeps_best and self.criterion.target is not None
        )
        row |= measured.metrics
        if measured.is_finite:
            count = min(_DIAGNOSED_SEQUENCES, self.batch_size, len(self.splits.validation["x"]))
            x = take(self.splits.validation, torch.arange(count))["x"].to(self.device)
            with self._measuring() as model:
                row |= {name: float(value) for name, value in model.diagnostics(x).items()}
        # Every process must come to the same decisions, whatever its device rounds.
        row = processes.gather(row)[0]
        self.history.append(row)
        if self.keeps_best and best_row(self.criterion, self.history) is row:
            self.best_weights = {
                name: w.to("cpu", copy=True) for name, w in plain_weights(self.model).items()
            }
        self.recent_losses = []
        self.emit(Stepped(self.spec.run_id, self.step))

    def _measure(self, split: Split, *, scores: bool) -> Measured:
        with self._measuring() as model:
            return measure(model, self.task, split, self.device, scores=scores)

    def _judged(self, status: Status) -> tuple[dict[str, float], dict[str, float] | None]:
        """Return the measurements to judge by, and those that chose their step if they are others."""
        if status != "ok":
            return ({} if status == "failed" else self.history[-1]), None
        chosen = best_row(self.criterion, self.history) if self.keeps_best else self.history[-1]
        if self.splits.test is None:
            return chosen, None
        with self._measuring() as model:
            validation, test, scores = score_splits(model, self.task, self.splits, self.device)
        if processes.is_first():
            self.folder.write_scores(scores)
        return chosen | test, validation | {"last_loss": self.history[-1]["loss"]}

    def _finish(self, status: Status, cause: str | None) -> None:
        last, validation = self._judged(status)
        if not processes.is_first():
            self.done = True
            return
        value = last[self.criterion.metric] if status == "ok" else float("nan")
        spectrum, state = None, self.model.count_state()
        if status == "ok":
            with self._measuring() as model:
                spectrum = model.spectrum()
                if isinstance(model, UserModel):
                    state = keys_and_values(model, self.task)
                if isinstance(model, Transformers):
                    self._export(model)
        store_result(
            self.spec,
            self.out,
            self.emit,
            status=status,
            cause=cause,
            solved=is_solved(self.criterion, value),
            steps=self.step,
            metrics={name: value for name, value in last.items() if name != "step"},
            criterion=asdict(self.criterion),
            signature=asdict(self.signature),
            bound=None if (bound := self.task.bound(self.model.traits)) is None else asdict(bound),
            spectrum=None if spectrum is None else spectrum.tolist(),
            resumed_from=self.resumed_from,
            device=str(self.device)
            if processes.count() == 1
            else f"{processes.count()} x {self.device.type}",
            parameters=sum(weight.numel() for weight in self.model.parameters()),
            state_size=state,
            built=self._built(),
            best_step=int(last["step"]) if status == "ok" else None,
            validation=validation,
            sees_order=EQUIVARIANT not in self.model.traits.classes,
        )
        self.done = True

    def _export(self, model: Transformers) -> None:
        """A folder that is there already may hold a user's work, so it stays."""
        folder = self.folder.path / "hf"
        tokenizer = self.task.tokenizer if isinstance(self.task, Text) else None
        if not folder.exists():
            with naming(folder), TemporaryDirectory(prefix=".", dir=self.folder.path) as place:
                model.save_pretrained(Path(place, "hf"), tokenizer)
                Path(place, "hf").rename(folder)

    def _built(self) -> Settings:
        """Return the value of each key that may be left null."""
        return {
            "seq_len": self.signature.seq_len,
            **{f"model.{key}": value for key, value in self.model.built_arguments().items()},
            "optimizer.lr": self.spec.optimizer.lr,
            "trainer.max_steps": self.spec.trainer.max_steps,
            "trainer.batch_size": self.batch_size,
            "trainer.gradient_clip": self.spec.trainer.gradient_clip,
        }


def store_result(spec: RunSettings, out: OutFolder, emit: Emit, **outcome: Any) -> None:
    folder = out.run(spec.run_id)
    # It goes into tables and reports. The run's traceback has the whole paths.
    outcome["cause"] = outcome["cause"] and without_folders(outcome["cause"], spec.flat)
    folder.write_result(
        Run(
            folder=folder.path,
            run_id=spec.run_id,
            settings=spec.flat,
            **outcome,
            **provenance(),
        )
    )
    emit(Finished(spec.run_id))


def store_failure(spec: RunSettings, out: OutFolder, emit: Emit, cause: str) -> None:
    """Record a run that failed before it could be measured, or took its process with it."""
    store_result(
        spec,
        out,
        emit,
        status="failed",
        cause=cause,
        solved=None,
        steps=0,
        metrics={},
        criterion=None,
        signature=None,
        bound=None,
        spectrum=None,
        resumed_from=0,
        device="",
    )


@contextmanager
def contained(run: RunState) -> Iterator[None]:
    """Keep one run's failure from reaching the others."""
    try:
        yield
    except WriteError:
        raise
    except Exception as error:
        run.folder.write_traceback()
        run.fail(first_line(error))
