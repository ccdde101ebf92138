"""Checks requested settings against the chosen classes, and fills in what was left out."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging

from minrank.config.build import (
    callback_configs,
    checked_task,
    hash_argument,
    model_class,
    revision_and_recipe,
    steps_in_a_pass,
)
from minrank.config.catalog import CONFIG, Settings, flatten, section, with_public_names
from minrank.config.own_code import code_of, source_hash
from minrank.config.run_settings import (
    CODE,
    CODE_GROUPS,
    DERIVED,
    SHA,
    TASK_SIZES,
    Choice,
    OptimizerSettings,
    RunSettings,
    Schedule,
    TaskSettings,
    TrainerSettings,
)
from minrank.config.schema import (
    check_arguments,
    check_value,
    locate,
    unread_key,
)
from minrank.constructors import MISSING, parameters
from minrank.errors import ChangedCode, MinrankError, UnreadLength
from minrank.limits import Count, Positive, Seed, Whole, available_memory
from minrank.models.base import Model
from minrank.models.families import read_fields
from minrank.models.hybrid import Hybrid, find_mixer
from minrank.models.pretraining import Transformers
from minrank.models.user import UserModel, arguments_of, size_argument
from minrank.tasks.base import Task
from minrank.tasks.loaders import Loaders

Point = Mapping[str, Any]
AnyChoice = TypeVar("AnyChoice", bound=Choice)
Hashes = dict[Path, str]
"""The files that have been read already."""

EPOCHS = "trainer.max_epochs"
# Lightning's own short names.
_SHORT_PRECISIONS = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}


def complete(point: Point, hashes: Hashes) -> RunSettings:
    """Return the run that a point describes, without the keys that it does not read."""
    return revised(draft(point, hashes), point, available_memory())


def revised(spec: RunSettings, point: Point, memory: int) -> RunSettings:
    """Add the task's revision to a draft. This may read the data."""
    try:
        revision, recipe = revision_and_recipe(spec.task, memory)
    except UnreadLength:
        # Another task of the sweep may read it.
        task = replace(spec.task, sizes=spec.task.sizes | {"seq_len": None})
        return revised(replace(spec, task=task), point, memory)
    if unset := {key: value for key, value in recipe.items() if point.get(key) is None}:
        spec = RunSettings.from_flat(spec.flat | unset)
    if revision:
        arguments = spec.task.arguments | {"revision": revision}
        spec = replace(spec, task=replace(spec.task, arguments=arguments))
    spec = _fitted_to_the_data(spec, point, memory)
    # A stored run's config has them.
    for key in (key for key in DERIVED if key in point):
        group, _, name = key.partition(".")
        if name == CODE and source_hash(point[key]) != source_hash(spec.flat.get(key)):
            raise ChangedCode(
                f"The {CODE_GROUPS[group]}'s code has changed since the stored run. Use the copy "
                f"that the run's source.txt names, or add '~{key}' to train the code as it is now."
            )
        if name != CODE and str(point[key]) != str(spec.flat.get(key)):
            raise MinrankError(f"minrank works out {key} itself. Remove it.")
    return spec


def _fitted_to_the_data(spec: RunSettings, point: Point, memory: int) -> RunSettings:
    """Fill in what follows from the data's size. Epochs are stored as steps."""
    epochs = check_value(EPOCHS, point.get(EPOCHS), Count | None)
    if not epochs and not locate("task", spec.task.target).streams:
        return spec
    task, trainer = checked_task(spec.task, memory), spec.trainer
    if isinstance(task, Loaders):
        train, validation, _ = task.parts(trainer.validation)
        if train.has_own_batches:
            if point.get("trainer.batch_size") not in (None, train.batch_size):
                raise MinrankError(
                    f"Your DataLoader has batches of {train.batch_size}, so trainer.batch_size would "
                    "do nothing. Remove it, or give the Dataset."
                )
            trainer = replace(trainer, batch_size=train.batch_size)
        if point.get("trainer.eval_every") is None:
            # Evaluation then takes about a sixth of the time at most.
            batches = validation.batched(trainer.batch_size).length or 0
            trainer = replace(trainer, eval_every=max(trainer.eval_every, 2 * batches))
    if epochs:
        if not (steps := steps_in_a_pass(task, trainer)):
            raise MinrankError(
                f"{EPOCHS} needs training data of known length. Set trainer.max_steps."
            )
        most = trainer.max_steps if point.get("trainer.max_steps") is not None else epochs * steps
        trainer = replace(trainer, max_steps=min(most, epochs * steps))
    return replace(spec, trainer=trainer)


def draft(point: Point, hashes: Hashes) -> RunSettings:
    """Return the run but for its task's revision, and so without reading the data."""
    point = with_public_names(point)
    model, task = _complete_model(point), _subclass(point, "task", Task)
    recipe = {
        "trainer.max_steps": task.max_steps,
        "trainer.batch_size": task.batch_size,
        "trainer.eval_every": TrainerSettings.eval_every,
        "trainer.gradient_clip": task.gradient_clip,
        "trainer.validation": task.validation_fraction,
        "optimizer.lr": task.lr,
    }
    point = dict(point) | {key: value for key, value in recipe.items() if point.get(key) is None}
    if point["trainer.validation"] == 0 and point["trainer.validation"] is not False:
        point["trainer.validation"] = None
    precision = point.get("trainer.precision") or "32-true"
    point["trainer.precision"] = _SHORT_PRECISIONS.get(str(precision), precision)
    point["trainer.callbacks"] = _complete_callbacks(point.get("trainer.callbacks"))
    for key in ("rank", "seed"):
        point.setdefault(key, MISSING)
    trainer = TrainerSettings(**check_arguments(point, "trainer", TrainerSettings))
    return RunSettings(
        rank=check_value("rank", point["rank"], Count),
        seed=check_value("seed", point["seed"], Seed),
        model=_with_code("model", model),
        task=complete_task(point, hashes),
        optimizer=_with_code("optimizer", _complete_optimizer(point)),
        trainer=trainer,
        trainer_revision=_trainer_revision(trainer),
        callbacks_code=code_of({"trainer.callbacks": trainer.callbacks}, "trainer"),
    )


def complete_task(point: Point, hashes: Hashes) -> TaskSettings:
    point = with_public_names(point)
    task = _subclass(point, "task", Task)
    sizes = {
        key: check_value(key, default if point.get(key) is None else point[key], hint)
        for key, (hint, default) in parameters(task).items()
        if key in TASK_SIZES
    }
    arguments, own_hashes = check_arguments(point, "task", task, skip=TASK_SIZES), {}
    for name in task.files:
        if arguments[name] is not None:
            path = Path(arguments[name]).expanduser().absolute()
            if path not in hashes:
                hashes[path] = hash_argument(task, name, path)
            if point.get(f"task.{name}{SHA}", hashes[path]) != hashes[path]:
                raise MinrankError(
                    f"{path} is not the data that the stored run had. Give those as task.{name}, "
                    f"or add '~task.{name}{SHA}' to train on these."
                )
            arguments[name], own_hashes[name] = str(path), hashes[path]
    settings = TaskSettings(
        **_choice(point, "task"), arguments=arguments, sizes=sizes, hashes=own_hashes
    )
    return _with_code("task", settings)


def _with_code(group: str, choice: AnyChoice) -> AnyChoice:
    settings = choice.heading(group) | flatten(group, choice.name, choice.arguments)
    return replace(choice, code=code_of(settings, group))


def _complete_model(point: Point) -> Choice:
    """A model whose mixers are chosen by a key takes those mixers' keys too."""
    model, implied = model_class(point.get("model._target_"))
    if model is UserModel:
        return Choice(**_choice(point, "model"), arguments=_users_arguments(point))
    arguments = check_arguments(point, "model", model, skip=("signature", "rank", *implied))
    if issubclass(model, Hybrid):
        for mixer in map(find_mixer, (arguments | implied).get("mixers") or []):
            arguments |= check_arguments(point, "model", mixer, skip=("shape",))
    if issubclass(model, Transformers):
        arguments = _with_fields(arguments, point)
    return Choice(**_choice(point, "model"), arguments=arguments)


def _users_arguments(point: Point) -> Settings:
    """Return those that are given. The defaults are part of the code, and need not be plain values."""
    function, given = locate("model", point["model._target_"]), section(point, "model")
    known, size = arguments_of(function), size_argument(function)
    takes_any = any(own.kind is own.VAR_KEYWORD for own in known.values())
    for name, own in known.items():
        is_variadic = own.kind in (own.VAR_KEYWORD, own.VAR_POSITIONAL)
        if own.default is own.empty and not is_variadic and name != size.name:
            given.setdefault(name, MISSING)
    arguments = {
        name: check_value(f"model.{name}", value, Any)
        for name, value in given.items()
        if (name in known or takes_any) and name not in ("_target_", CODE, "rank")
    }
    try:
        json.dumps(arguments)
    except TypeError as error:
        raise MinrankError(
            f"model.* keys are stored with the run, so they take only plain values ({error}). "
            "Pass the others in a lambda."
        ) from error
    return arguments


def _with_fields(arguments: Settings, point: Point) -> Settings:
    """The config of `like` is stored too, so a run follows its contents and loads without it."""
    if arguments.get("like") and not arguments.get("like_config"):
        arguments["like_config"] = read_fields(arguments["like"])
    if arguments.get("config") is None:
        arguments.pop("config", None)
    fields = {key: value for key, value in point.items() if key.startswith(CONFIG)}
    return arguments | section({k: check_value(k, v, Any) for k, v in fields.items()}, "model")


def _complete_optimizer(point: Point) -> OptimizerSettings:
    optimizer = _subclass(point, "optimizer", torch.optim.Optimizer)
    # torch's own defaults stay out of the id, since its releases add arguments.
    unset = parameters(optimizer).keys() - section(point, "optimizer").keys()
    arguments = check_arguments(point, "optimizer", optimizer, skip={*unset, "params", "lr"})
    if "warmup_steps" not in parameters(optimizer):
        steps = point.get("optimizer.warmup_steps") or 0
        arguments["warmup_steps"] = check_value("optimizer.warmup_steps", steps, Whole)
        model = model_class(point.get("model._target_"))[0]
        if steps and model.configure_optimizers is not Model.configure_optimizers:
            raise MinrankError(
                f"model={point['model']} sets its own rate in configure_optimizers, so "
                "optimizer.warmup_steps would do nothing. Remove one of them."
            )
    return OptimizerSettings(
        **_choice(point, "optimizer"),
        arguments=arguments,
        lr=check_value("optimizer.lr", point["optimizer.lr"], Positive),
        schedule=check_value(
            "optimizer.schedule", point.get("optimizer.schedule", "cosine"), Schedule
        ),
    )


def _complete_callbacks(given: Any) -> Any:
    """One that is set to null is off, and having none is null, which is in no id."""
    if isinstance(given, Mapping) and "_target_" not in given:
        callbacks: Any = {name: config for name, config in given.items() if config is not None}
        configs = list(callbacks.values())
    else:
        callbacks = configs = list(given) if isinstance(given, list | tuple) else [given]
    if given is None or not configs:
        return None
    if not all(isinstance(config, Mapping) and "_target_" in config for config in configs):
        raise MinrankError(
            "Each of trainer.callbacks needs a _target_ that names its class. Choose a file, as in "
            "trainer/callbacks=early_stopping, or write trainer.callbacks=[{_target_:module.Class}]."
        )
    try:
        json.dumps(callbacks)
    except TypeError as error:
        raise MinrankError(
            f"trainer.callbacks is stored with the run, so it takes only plain values ({error})."
        ) from error
    return callbacks


def _trainer_revision(trainer: TrainerSettings) -> str | None:
    callbacks = [locate("callback", config["_target_"]) for config in callback_configs(trainer)]
    corrected = {
        "float16": trainer.precision == "16-true",
        "accumulation": trainer.accumulate_grad_batches > 1,
        "averaging": any(
            issubclass(cls, WeightAveraging | StochasticWeightAveraging) for cls in callbacks
        ),
    }
    return "+".join(name for name, applies in corrected.items() if applies) or None


def refuse_unread_keys(points: Iterable[Point], runs: Collection[Settings]) -> None:
    read = {key for own in runs for key in own if key not in TASK_SIZES or own[key] is not None}
    read.update(DERIVED, [EPOCHS])
    for point in points:
        for key, value in point.items():
            if key not in read and (key not in TASK_SIZES or value is not None):
                group = "task" if key in TASK_SIZES else key.partition(".")[0]
                names = sorted({settings.get(group, "") for settings in runs})
                raise unread_key(key, f"{group}={','.join(names)}", read - set(DERIVED))


def _subclass(point: Point, group: str, base: type) -> Any:
    cls = locate(group, point.get(f"{group}._target_"))
    if not issubclass(cls, base):
        raise MinrankError(
            f"{group}={point[group]} must subclass {base.__name__}, and {cls.__name__} does not."
        )
    return cls


def _choice(point: Point, group: str) -> Settings:
    return {"name": point[group], "target": point[f"{group}._target_"]}
