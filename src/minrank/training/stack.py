"""Trains many runs in one Lightning fit. Those of one shape step together, under `torch.func.vmap`.

Weights, buffers and optimizer state gain a leading axis with a row for each run. No operation mixes
rows: the losses are summed, so each row gets its own gradient, and the optimizer works entry by
entry. A NaN therefore stays in its row.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count, groupby

import torch
from lightning import LightningModule
from lightning.pytorch.core.hooks import DataHooks, ModelHooks
from torch import Tensor
from torch.func import functional_call, vmap

from minrank.config.build import build_optimizer, learning_rate, model_class
from minrank.config.run_settings import RunSettings
from minrank.config.schema import locate
from minrank.errors import first_line
from minrank.models.backbone import Backbone
from minrank.models.base import Model, predict
from minrank.models.mixers.attention import FUSED_FROM
from minrank.models.pretraining import Transformers
from minrank.models.user import UserModel
from minrank.signature import Split
from minrank.tasks.base import Task, take
from minrank.training import fitting, interrupts
from minrank.training.evaluation import activations
from minrank.training.run_state import RunState, contained
from minrank.training.single_run import VALIDATION_HOOKS

_DATA_HOOKS = [name for name in vars(DataHooks) if "batch" in name] + ["train_dataloader"]
_MODEL_HOOKS = [
    *(
        "training_step",
        "configure_optimizers",
        "configure_callbacks",
        "configure_gradient_clipping",
    ),
    *("backward", "optimizer_step", "optimizer_zero_grad", "setup"),
    *(
        name
        for name in vars(ModelHooks)
        if name.startswith(("on_train", "on_fit", "on_before", "on_after"))
    ),
    *_DATA_HOOKS,
    *VALIDATION_HOOKS,
]
_PRECISIONS = ("32-true", "64-true", "bf16-mixed")
NamedTensors = dict[str, Tensor]
Batching = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]
"""Turns a function of one run's tensors into one of every run's."""
# Past this many activations in a batch, a step's fixed cost is small and vmap only adds copies.
_LARGE_STEP = 2**19
ENTRYWISE_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def why_not_stacked(spec: RunSettings) -> str | None:
    """Return what a stack would skip or get wrong for this run, as far as its classes tell."""
    model, task = model_class(spec.model.target)[0], locate("task", spec.task.target)
    if model is UserModel or task.streams:
        return "they use a module or loaders of your own"
    if issubclass(model, Transformers):
        return "the models of transformers are not written for stacks"
    if issubclass(model, Backbone) and spec.model.arguments.get("dropout"):
        return "dropout needs random draws of its own in each run"
    if spec.trainer.compile:
        return "trainer.compile compiles one model at a time"
    if spec.trainer.callbacks:
        return "trainer.callbacks need a Trainer for each run"
    if spec.trainer.precision == "16-mixed":
        return "trainer.precision=16-mixed scales the loss of each run by itself"
    if spec.trainer.precision not in _PRECISIONS:
        return f"at trainer.precision={spec.trainer.precision}, a stack would round the weights otherwise"
    for group, cls, base, hooks in (
        ("model", model, Model, _MODEL_HOOKS),
        ("task", task, Task, _DATA_HOOKS),
    ):
        for hook in hooks:
            if getattr(cls, hook) is not getattr(base, hook):
                return f"{group}={spec.flat[group]} has its own {hook}"
    if locate("optimizer", spec.optimizer.target) not in ENTRYWISE_OPTIMIZERS:
        return f"optimizer={spec.optimizer.name} is not known to treat each weight separately"
    return None


def train_stack(runs: Sequence[RunState]) -> None:
    """Train the runs to their ends, except those that turn out not to work under vmap."""
    with fitting.trainer(runs[0].device) as trainer:
        trainer.fit(Stack(runs), train_dataloaders=count())


class Stack(LightningModule):
    """One Lightning step takes every live run to its next evaluation, a shape at a time."""

    def __init__(self, runs: Sequence[RunState]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.live = list(runs)

    def configure_optimizers(self) -> None:
        """Each OptimizerGroup makes its own."""

    def training_step(self, batch: int) -> None:
        groups: dict[Hashable, list[RunState]] = defaultdict(list)
        for run in self.live:
            shapes = tuple(tensor.shape for tensor in run.model.state_dict().values())
            shapes += tuple(array.shape[1:] for array in run.splits.train.values())
            key = run.spec.model_key, run.signature, shapes, run.step_size, run.steps_to_evaluation
            arithmetic = run.spec.trainer.precision, run.batches_per_step
            groups[run.spec.run_id if is_large(run) else (key, arithmetic)].append(run)
        self.live = [run for group in groups.values() for run in self._advance(group, batch == 0)]
        self.trainer.should_stop = not self.live or interrupts.requested()

    def _advance(self, group: list[RunState], verify: bool) -> list[RunState]:
        if interrupts.requested():
            return group
        try:
            taken = advance(group, verify=verify)
        except LogsValues:
            name = group[0].spec.model.name
            group[0].emit(f"model={name} trains one run at a time, because it calls self.log.")
            return []
        except Exception as error:  # Alone, the run either works or fails with a cause of its own.
            group[0].emit(
                f"model={group[0].spec.model.name} trains one run at a time, because "
                f"stacking it raised {first_line(error)}"
            )
            return []
        for run, steps, losses in taken:
            with contained(run):
                run.took_steps(steps, losses)
        return [run for run in group if not run.done]


class LogsValues(Exception):
    """The model calls `self.log`, which needs a Trainer of its own."""


class OptimizerGroup:
    """Runs that also share their data, their optimizer settings and their step."""

    def __init__(self, runs: Sequence[RunState], steps: int) -> None:
        self.runs, self.lead = runs, runs[0]
        trained = [{n: p for n, p in r.model.named_parameters() if p.requires_grad} for r in runs]
        self.weights = {name: w.requires_grad_() for name, w in _stack(trained).items()}
        self.rows = torch.stack([torch.stack(list(run.order(steps))) for run in runs], dim=1)
        self.optimizer = build_optimizer(self.lead.spec, self.weights.values())
        if self.lead.optimizer_states:
            states = [run.optimizer_states[0]["state"] for run in runs]
            stacked = {
                # Runs in a group have taken the same number of steps.
                index: _stack([state[index] for state in states])
                | ({"step": first["step"].clone()} if "step" in first else {})
                for index, first in states[0].items()
            }
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": stacked})

    def batches(self, offset: int) -> list[Split]:
        """Return the batches that one step accumulates."""
        pieces = self.rows[offset].tensor_split(self.lead.batches_per_step, dim=1)
        return [self._batch(rows) for rows in pieces]

    def _batch(self, rows: Tensor) -> Split:
        batch = take(self.lead.splits.train, rows.flatten())
        return {
            name: part.reshape(rows.shape + part.shape[1:]).to(self.lead.device)
            for name, part in batch.items()
        }

    def objective(self, offset: int) -> Callable[[Tensor, Split], Tensor]:
        progress = (self.lead.step + offset) / self.lead.spec.trainer.max_steps
        return partial(self.lead.task.objective, progress=progress)

    def update(self, offset: int) -> None:
        if limit := self.lead.spec.trainer.gradient_clip:
            gradients = [
                w.grad.view(len(w), -1) for w in self.weights.values() if w.grad is not None
            ]
            norms = torch.cat(gradients, dim=1).norm(dim=1, keepdim=True)
            factors = (limit / (norms + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                gradient *= factors
        self.optimizer.param_groups[0]["lr"] = learning_rate(
            self.lead.spec, self.lead.step + offset
        )
        self.optimizer.step()
        for weight in self.weights.values():
            weight.grad = None

    def hand_back_optimizer_state(self) -> None:
        state = self.optimizer.state_dict()["state"]
        for row, run in enumerate(self.runs):
            own = {
                index: {k: v.clone() if k == "step" else v[row] for k, v in values.items()}
                for index, values in state.items()
            }
            run.optimizer_states = [{"state": own}]


def is_large(run: RunState) -> bool:
    """Whether the run's steps are faster outside vmap, which also rules out fused attention."""
    numbers = run.batch_size * activations(run.model, run.splits.train)
    return numbers > _LARGE_STEP or run.signature.seq_len >= FUSED_FROM


def advance(runs: Sequence[RunState], *, verify: bool) -> list[tuple[RunState, int, list[float]]]:
    """Train to the next evaluation, or to an interrupt. Return each run's step count and losses.

    The runs change only if every step succeeds.
    """
    runs = sorted(runs, key=_group_key)
    steps = runs[0].steps_to_evaluation
    groups = [OptimizerGroup(list(members), steps) for _, members in groupby(runs, key=_group_key)]
    sizes = [len(group.runs) for group in groups]
    # Runs that differ only in their optimizers do.
    share_an_objective = (
        len({(r.spec.task_key, r.step, r.spec.trainer.max_steps) for r in runs}) == 1
    )
    fixed = _stack([_untrained(run) for run in runs])
    template, training = runs[0].model, runs[0].spec.trainer
    precision = fitting.precision_plugin(training.precision, runs[0].device)
    shares_weights = len(dict(template.named_parameters(remove_duplicate=False))) > len(
        dict(template.named_parameters())
    )
    for_each_run: Batching = _for_the_only_run if len(runs) == 1 else vmap

    def forward(state: NamedTensors, inputs: Split) -> Tensor:
        return predict(
            lambda *arguments: functional_call(
                template, state, arguments, tie_weights=shares_weights
            ),
            inputs,
        )

    def state() -> NamedTensors:
        return fixed | {
            name: _cat([group.weights[name] for group in groups]) for name in groups[0].weights
        }

    def batches_at(offset: int) -> list[list[Split]]:
        """Return, for each batch of a step, that of every group."""
        batches = [list(own) for own in zip(*(g.batches(offset) for g in groups), strict=True)]
        return precision.convert_input(batches) if training.precision == "64-true" else batches

    def losses_on(batches: list[Split], offset: int) -> Tensor:
        with precision.forward_context():
            if share_an_objective:
                # Entering vmap costs as much as a small model's layer, so it is done once.
                objective = groups[0].objective(offset)
                whole = {name: _cat([batch[name] for batch in batches]) for name in batches[0]}
                losses = for_each_run(lambda own, batch: objective(forward(own, batch), batch))(
                    state(), whole
                )
            else:
                parts = for_each_run(forward)(state(), _inputs(batches)).split(sizes)
                each = zip(groups, parts, batches, strict=True)
                losses = _cat([for_each_run(g.objective(offset))(p, b) for g, p, b in each])
        if template.tried_to_log:
            raise LogsValues
        return losses

    if verify:
        # Even for one run, vmap shows whether the model draws random numbers.
        unrounded = precision.forward_context if training.precision == "64-true" else nullcontext
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), unrounded():
            inputs = _inputs(batches_at(0)[0])
            _verify(runs, inputs, vmap(forward)({k: v.clone() for k, v in state().items()}, inputs))
    history = []
    for offset in range(steps):
        step, terms = batches_at(offset), []
        weights = fitting.batch_weights(list(map(_scored, step))) if len(step) > 1 else None
        for index, batches in enumerate(step):
            losses = losses_on(batches, offset)
            if weights is not None:
                losses = losses * weights[index].to(losses)
            losses.sum().backward()
            terms.append(losses.detach())
        for group in groups:
            group.update(offset)
        history.append(sum(terms[1:], start=terms[0]))
        if interrupts.requested():
            break
    with torch.no_grad():
        trained = state()
        for row, run in enumerate(runs):
            for name, tensor in (*run.model.named_parameters(), *run.model.named_buffers()):
                tensor.copy_(trained[name][row])
    for group in groups:
        group.hand_back_optimizer_state()
    by_run = torch.stack(history, dim=1).tolist()
    return [(run, len(history), own) for run, own in zip(runs, by_run, strict=True)]


def _for_the_only_run(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What vmap does for a leading axis of one row, with plain tensors."""

    def unstacked(part: Tensor | NamedTensors) -> Tensor | NamedTensors:
        return (
            part.squeeze(0)
            if isinstance(part, Tensor)
            else {k: v.squeeze(0) for k, v in part.items()}
        )

    return lambda *parts: function(*map(unstacked, parts))[None]


def _scored(batches: Sequence[Split]) -> Tensor:
    """Return a count for each run."""
    return _cat([vmap(fitting.scored_positions)(batch).cpu() for batch in batches])


def _inputs(batches: Sequence[Split]) -> Split:
    return {
        name: _cat([batch[name] for batch in batches]) for name in ("x", "at") if name in batches[0]
    }


def _verify(runs: Sequence[RunState], inputs: Split, stacked: Tensor) -> None:
    """Catch state outside parameters and buffers, where all rows would use the first run's."""
    for row, run in enumerate(runs[1:], start=1):
        buffers = {name: buffer.clone() for name, buffer in run.model.named_buffers()}
        prediction = stacked[row]
        own = functional_call(run.model, buffers, tuple(part[row] for part in inputs.values()))
        if (own - prediction).abs().max() > 1e-3 * own.abs().max():
            raise RuntimeError(
                "its output depends on state that is neither a parameter nor a buffer"
            )


def _untrained(run: RunState) -> NamedTensors:
    frozen = {name: p for name, p in run.model.named_parameters() if not p.requires_grad}
    return frozen | dict(run.model.named_buffers())


def _group_key(run: RunState) -> tuple[str, str, int]:
    return run.spec.task_key, run.spec.optimizer_key, run.step


def _stack(rows: Sequence[Mapping[str, Tensor]]) -> NamedTensors:
    return {name: torch.stack([row[name].detach() for row in rows]) for name in rows[0]}


def _cat(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))
