"""Trains one run through its model's own Lightning hooks and its callbacks.

A Lightning epoch is the steps from one evaluation to the next. Validation, monitoring callbacks,
schedulers and logged means therefore all fall on the rows of the run's history.
"""

import copy
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.core.hooks import ModelHooks
from lightning.pytorch.loggers import Logger
from torch import Tensor

from minrank.config.build import build_callbacks, build_optimizer, learning_rate, steps_in_a_pass
from minrank.errors import MinrankError
from minrank.models.base import Model
from minrank.models.user import UserModel
from minrank.tasks.base import BatchOrder, Task, take
from minrank.tasks.loaders import Stream
from minrank.training import fitting, interrupts, processes, weight_hooks
from minrank.training.own_batches import as_trained_on, scored_in
from minrank.training.run_state import RunState

VALIDATION_HOOKS = ["validation_step", *(n for n in vars(ModelHooks) if "on_validation" in n)]
_PRECISION_STATE = "precision"


def train_alone(run: RunState) -> None:
    """Take the run to its end, or to an interrupt."""
    training = run.spec.trainer
    run.model.make_optimizer = partial(build_optimizer, run.spec)
    model = run.model.for_trainer() if isinstance(run.model, UserModel) else run.model
    callbacks, logged = build_callbacks(run.spec), _LoggedValues(run)
    follow = _Follow(run, logged)
    run.measure_a_copy()
    validates = callbacks or any(
        getattr(type(model), hook)
        is not getattr(Model if model is run.model else LightningModule, hook)
        for hook in (*VALIDATION_HOOKS, "configure_callbacks")
    )
    if training.precision == "16-mixed" and run.device.type == "cpu":
        run.emit("On a CPU, Lightning runs trainer.precision=16-mixed as bf16-mixed.")
    with (
        fitting.trainer(
            run.device,
            # Under manual optimization Lightning counts optimizer calls, of which a step may have many.
            max_steps=training.max_steps if model.automatic_optimization else -1,
            max_epochs=-1,
            reload_dataloaders_every_n_epochs=1,
            limit_val_batches=1.0 if validates else 0,
            gradient_clip_val=training.gradient_clip,
            accumulate_grad_batches=run.batches_per_step,
            precision=training.precision,
            callbacks=[follow, *callbacks],
            enable_checkpointing=any(isinstance(c, Checkpoint) for c in callbacks),
            enable_progress_bar=any(isinstance(c, ProgressBar) for c in callbacks),
            logger=logged,
            log_every_n_steps=1,
            default_root_dir=run.folder.path,
            **processes.trainer_options(training.strategy),
        ) as trainer,
        _compiled(run.model, training.compile),
        suppress(_Pause),
    ):
        if follow.steps_in_a_pass:
            passes = math.ceil(training.max_steps / follow.steps_in_a_pass)
            trainer.budget = passes, training.max_steps
        trainer.fit(model, datamodule=_in_epochs(run, follow.fractions))
    # Lightning has moved the model to the CPU.
    run.model.to(run.device)
    follow.copy_states(trainer)
    weight_hooks.make_pruning_permanent(model)
    if not follow.has_ended:
        return
    if not trainer.should_stop and not run.has_reached_an_end:
        raise RuntimeError(f"the model ended its fit at step {run.step}")
    if follow.weights_have_changed:
        run.end_with_these_weights()
    follow.close_row()
    run.settle(("ok", "stopped early: by a callback or the model"))


@contextmanager
def _compiled(model: Model, wanted: bool) -> Iterator[None]:
    """Only a method is replaced, so the weights keep their names, and hooks get the model itself."""
    if not wanted:
        yield
        return
    module, method = model.module if isinstance(model, UserModel) else model, "forward"
    if isinstance(model, UserModel) and model.trains_itself:
        method = "training_step"  # It need not call `forward`.
    # After a few models of one class, torch would stop compiling it.
    torch.compiler.reset()
    vars(module)[method] = torch.compile(getattr(module, method))
    try:
        yield
    finally:
        del vars(module)[method]


def _is_a_mean(run: RunState) -> bool:
    """Whether the objective on a batch follows from those on its parts. A module's own must."""
    if isinstance(run.model, UserModel) and run.model.trains_itself:
        return True
    return type(run.task).objective is Task.objective and hasattr(run.task.loss, "is_position_mean")


def _in_epochs(run: RunState, fractions: deque[float]) -> Task:
    """Return the run's task, with its batches divided into epochs that end at the evaluations."""
    task, form = copy.copy(run.task), partial(as_trained_on, run.model, run.task)
    if processes.count() > 1 and not _is_a_mean(run):
        name = "loss" if task.streams else "objective"
        vars(task)[name] = processes.on_the_whole_batch(getattr(task, name))
    train, validation = run.splits.train, run.splits.validation
    if isinstance(train, Stream) and isinstance(validation, Stream):
        batches = train.part.endless(run.spec.seed, run.step * run.batches_per_step)
        vars(task)["train_dataloader"] = partial(_Epoch, run, map(form, batches), fractions)
        vars(task)["val_dataloader"] = lambda: _Formed(validation.part, form)
        return task
    vars(task)["splits"] = run.splits.train, run.splits.validation
    task.validation_fraction, task.batch_size = None, run.spec.trainer.batch_size
    task.order = _Batches(run.order(run.spec.trainer.max_steps - run.step), run.batches_per_step)
    vars(task)["train_dataloader"] = partial(_Epoch, run, map(form, _endless(task)), fractions)
    if isinstance(run.model, UserModel):
        vars(task)["val_dataloader"] = lambda: _Formed(type(task).val_dataloader(task), form)
    return task


class _Formed:
    """A loader whose batches are put in the form that the model takes."""

    def __init__(self, loader: Iterable[Any], form: Callable[[Any], Any]) -> None:
        self.loader, self.form = loader, form

    def __iter__(self) -> Iterator[Any]:
        return map(self.form, self.loader)


class _Batches:
    """The rows of each step, divided into the batches that it accumulates."""

    def __init__(self, steps: BatchOrder, per_step: int) -> None:
        self.steps, self.per_step = steps, per_step

    def __len__(self) -> int:
        return len(self.steps) * self.per_step

    def __iter__(self) -> Iterator[Tensor]:
        for rows in self.steps:
            yield from rows.tensor_split(self.per_step)


def _endless(task: Task) -> Iterator[Any]:
    loader = type(task).train_dataloader(task)
    while True:
        is_empty = True
        for batch in loader:
            is_empty = False
            yield batch
        if is_empty:
            raise MinrankError("The task's train_dataloader has run out. Make it endless.")


class _Epoch:
    """Gives this process's rows of each batch, and adds their weight to `fractions` beforehand."""

    def __init__(self, run: RunState, batches: Iterator[Any], fractions: deque[float]) -> None:
        self.run, self.batches, self.fractions = run, batches, fractions
        per_step = run.batches_per_step
        self.first, self.length = run.step * per_step, run.steps_to_evaluation * per_step

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        drawn = self._drawn()
        while step := list(islice(drawn, self.run.batches_per_step)):
            if len(step) == processes.count() == 1:
                self.fractions.append(1.0)
                yield from step
                continue
            for batch, fraction in zip(step, self._weights(step), strict=True):
                parts = processes.divided(batch, processes.count())
                if _is_a_mean(self.run):
                    # DDP takes a plain mean over the processes.
                    fraction *= len(parts) * self._weights(parts)[processes.rank()]
                self.fractions.append(fraction)
                yield parts[processes.rank()]

    def _weights(self, batches: list[Any]) -> list[float]:
        return fitting.batch_weights([scored_in(self.run.task, own) for own in batches]).tolist()

    def _drawn(self) -> Iterator[Any]:
        for index in range(self.first, self.first + self.length):
            # A task that draws its batches then draws the same ones after a resume.
            seed_draws(self.run, index, 1)
            yield next(self.batches)


def seed_draws(run: RunState, *place: int) -> None:
    seed = hash((run.spec.seed, *place)) % 2**32  # Only 32 bits count.
    torch.default_generator.manual_seed(seed)
    if run.device.type != "cpu":
        torch.get_device_module(run.device).manual_seed(seed)


class _LoggedValues(Logger):
    """Keeps the latest value of all that is logged, until the run's history takes it."""

    def __init__(self, run: RunState) -> None:
        super().__init__()
        self.folder = run.folder.path
        self.values: dict[str, float] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.folder)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.values |= {name: float(value) for name, value in metrics.items() if name != "epoch"}

    def log_hyperparams(self, *arguments: Any, **options: Any) -> None:
        """The run's config.yaml has them."""


class _Pause(Exception):
    """Leaves the fit between two steps. Asking it to stop would run the hooks of an epoch's end."""


class _Follow(Callback):
    """Keeps the RunState and the Trainer in step."""

    def __init__(self, run: RunState, logged: _LoggedValues) -> None:
        self.run, self.logged = run, logged
        self.sets_rate = type(run.model).configure_optimizers is Model.configure_optimizers
        self.steps_in_a_pass: int | None = None
        """Only for a module with its own optimizer, whose schedules may count passes."""
        self.by_pass: list[tuple[int, Any]] = []
        if isinstance(run.model, UserModel) and run.model.has_own_optimizer:
            self.sets_rate = False
            self.steps_in_a_pass = steps_in_a_pass(run.task, run.spec.trainer)
        self.per_step = run.batches_per_step
        self.fractions: deque[float] = deque()
        self.weight = 1.0
        self.losses: list[float] = []
        self.measured: weight_hooks.Weights = {}
        self.has_started = self.has_ended = self.row_is_open = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, training = self.run, self.run.spec.trainer
        if run.hook_states is not None:
            weight_hooks.load_by_hooks(trainer, self._checkpoint() | run.hook_states)
        weight_hooks.apply_masks(run.model, run.masks)
        for key, part in _stateful(trainer).items():
            if key in run.callback_states:
                part.load_state_dict(run.callback_states[key])
        if weight_hooks.averages_weights(trainer):
            # An average lags or starts late, so the rules for stopping early would misjudge it.
            run.take_whole_budget()
        if self.steps_in_a_pass:
            trainer.fit_loop.max_epochs = -1  # Lightning has taken the passes for its limit.
        if weight_hooks.swa_of(trainer):
            trainer.fit_loop.max_epochs = math.ceil(training.max_steps / training.eval_every)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run = self.run
        with fitting.as_optimized(pl_module):
            for optimizer, state in zip(trainer.optimizers, run.optimizer_states, strict=False):
                optimizer.load_state_dict(optimizer.state_dict() | state)
        for config, state in zip(trainer.lr_scheduler_configs, run.lr_schedulers, strict=False):
            config.scheduler.load_state_dict(state)
        for config in trainer.lr_scheduler_configs if pl_module.automatic_optimization else ():
            if self.steps_in_a_pass and config.interval == "epoch" and not config.reduce_on_plateau:
                # Lightning would step it at each evaluation.
                self.by_pass.append((config.frequency * self.steps_in_a_pass, config.scheduler))
                config.frequency = sys.maxsize
        if swa := weight_hooks.swa_of(trainer):
            training = run.spec.trainer
            weight_hooks.check_swa_start(swa, training.max_steps, training.eval_every)
        # Lightning has no public way to set `global_step` or `current_epoch`, which hooks may read.
        loop = trainer.fit_loop.epoch_loop
        epochs: Any = trainer.fit_loop.epoch_progress.current
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = run.step
        loop.manual_optimization.optim_step_progress.total.completed = run.step
        epochs.processed = epochs.completed = run.step // run.spec.trainer.eval_every
        self._offer_metrics(trainer)
        self.has_started = True

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.close_row()

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        # Lightning divides each loss by the number of batches in a step.
        self.weight = self.per_step * self.fractions.popleft()
        if batch_idx % self.per_step:
            return
        run = self.run
        # The processes must act at the same step.
        pause, save = processes.total(
            interrupts.requested(), run.save_is_due and processes.is_first()
        )
        if pause:
            raise _Pause
        if save:
            self.copy_states(trainer)
            run.save()
        run.model.progress = run.step / run.spec.trainer.max_steps
        # A seed for each step gives dropout the same draws after a resume, and other ones in each process.
        seed_draws(run, run.step, *([] if processes.is_first() else [2, processes.rank()]))
        # A callback may have brought a scheduler, as StochasticWeightAveraging does.
        if self.sets_rate and not trainer.lr_scheduler_configs:
            for group in trainer.optimizers[0].param_groups:
                group["lr"] = learning_rate(run.spec, run.step)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        if self.weight != 1:
            loss.register_hook(lambda gradient: self.weight * gradient)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if outputs and "loss" in outputs:
            self.losses.append(self.weight * outputs["loss"].item())
        if (batch_idx + 1) % self.per_step:
            return
        loss, found = processes.total(sum(self.losses), bool(self.losses))
        self.run.count_steps(1, [loss / found] if found else [])
        self.losses = []
        for steps, scheduler in self.by_pass:
            if self.run.step % steps == 0:
                pl_module.lr_scheduler_step(scheduler, None)

    def on_validation_batch_start(self, trainer: Trainer, *arguments: Any, **options: Any) -> None:
        """By now every hook has put in the weights that it wants validated, such as an average."""
        self._evaluate(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._evaluate(trainer)
        if self.run.has_reached_an_end:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        run, self.has_ended = self.run, True
        if swa := weight_hooks.swa_of(trainer):
            run.model.log_is_muted = True
            if not weight_hooks.take_swa_average(swa, pl_module, self._inputs(trainer)):
                run.emit(f"Run {run.spec.run_id} ended before its weights began to be averaged.")
            run.model.log_is_muted = False

    def _inputs(self, trainer: Trainer) -> Iterator[Tensor]:
        """One pass over the training data."""
        train, size = self.run.splits.train, len(self.run.splits.train["x"])
        (shuffled,) = BatchOrder(size=size, batch_size=size, seed=self.run.spec.seed)
        for rows in shuffled.tensor_split(size // self.run.batch_size):
            yield trainer.precision_plugin.convert_input(take(train, rows)["x"])

    def _evaluate(self, trainer: Trainer) -> None:
        if self.run.history[-1]["step"] != self.run.step:
            self.run.evaluate()
            self.measured, self.row_is_open = self._weights(), True
            self._offer_metrics(trainer)

    def _weights(self) -> weight_hooks.Weights:
        weights = weight_hooks.plain_weights(self.run.model)
        return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}

    @property
    def weights_have_changed(self) -> bool:
        """Whether a hook has changed them since the last evaluation."""
        now = self._weights()
        return now.keys() != self.measured.keys() or not all(
            torch.allclose(now[name], weight, rtol=0, atol=0, equal_nan=True)
            for name, weight in self.measured.items()
        )

    def _offer_metrics(self, trainer: Trainer) -> None:
        """Let callbacks monitor the newest evaluation, by its names in history.csv or with val_."""
        for name, value in self.run.history[-1].items():
            if name != "step":
                names = [name] if name == "train_loss" else [name, f"val_{name}"]
                trainer.callback_metrics.update(dict.fromkeys(names, torch.tensor(value)))

    def close_row(self) -> None:
        """An evaluation's row is whole once all the hooks at the end of its epoch have logged."""
        if self.row_is_open:
            self.run.add_logged(self.logged.values)
            self.logged.values, self.row_is_open = {}, False

    def copy_states(self, trainer: Trainer) -> None:
        if not self.has_started:
            return
        run = self.run
        run.optimizer_states = [optimizer.state_dict() for optimizer in trainer.optimizers]
        run.lr_schedulers = [c.scheduler.state_dict() for c in trainer.lr_scheduler_configs]
        for key, part in _stateful(trainer).items():
            if not _is_plain(state := part.state_dict()):
                run.emit(f"The state of {key} is not plain data, so a resumed run goes without it.")
            elif state:
                run.callback_states[key] = state
        run.masks = weight_hooks.pruning_masks(run.model)
        if self.has_ended:
            return
        run.hook_states = weight_hooks.saved_by_hooks(trainer, self._checkpoint())
        if not _is_plain(run.hook_states):
            run.emit(
                "What on_save_checkpoint adds is not plain data, so a resumed run goes without it."
            )
            run.hook_states = None

    def _checkpoint(self) -> dict[str, Any]:
        """Return what Lightning's hooks expect to find in one."""
        run = self.run
        return {
            "epoch": run.step // run.spec.trainer.eval_every,
            "global_step": run.step,
            "state_dict": run.model.state_dict(),
            "optimizer_states": run.optimizer_states,
            "lr_schedulers": run.lr_schedulers,
            "callbacks": run.callback_states,
            "hyper_parameters": dict(run.model.hparams),
        }


def _stateful(trainer: Trainer) -> dict[str, Any]:
    callbacks = {c.state_key: c for c in weight_hooks.callbacks_of(trainer)}
    return callbacks | {_PRECISION_STATE: trainer.precision_plugin}


def _is_plain(value: Any) -> bool:
    """Whether a checkpoint that holds this still loads with `weights_only`."""
    if isinstance(value, dict):
        return all(map(_is_plain, (*value, *value.values())))
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.Tensor)
