"""The checked and complete settings of one run, and the id that follows from them.

Some keys are derived, to tell a run from one that other code made of the same settings.
"""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, cast

from pydantic import Field

from minrank.config.catalog import Settings, flatten, section
from minrank.constructors import parameters, resolve
from minrank.data.shards import content_hash, shard_name, shards_of
from minrank.errors import MinrankError
from minrank.limits import Count, NonNegative, Proportion, Whole

SHA = "_sha256"
"""The ending of a key that holds the hash of the file which its stem names."""

CODE = "_code_"
"""The key, in a group, that holds the hash of the user's code which that group names."""

CODE_GROUPS = {"model": "model", "task": "task", "optimizer": "optimizer", "trainer": "callback"}
"""The groups that may name a user's code, and what that code is called."""

TASK_SIZES = ("seq_len", "bits")
"""Top-level keys that are passed to the task."""

ADDED_KEYS: Settings = {
    "trainer.precision": "32-true",
    "trainer.accumulate_grad_batches": 1,
    "optimizer.warmup_steps": 0,
    "model.dropout": 0.0,
}
"""Keys whose default is in no run's id, so that runs from before the key keep their ids.

A key whose default is null needs no entry, since no null is in an id.
"""

EXECUTION_KEYS = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.compile", "trainer.checkpoint_seconds"),
)
"""They say where and how fast a run trains, and not what, and so are in no id."""

TrainerPrecision = Literal["32-true", "64-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true"]

Strategy = Literal[
    "auto",
    "ddp",
    "ddp_spawn",
    "ddp_find_unused_parameters_true",
    "ddp_find_unused_parameters_false",
]

Schedule = Literal["cosine", "constant"]

FRAMEWORKS = {"minrank", "torch", "lightning", "pytorch_lightning", "lightning_fabric", "numpy"}
"""The packages whose code is never a user's own."""

Current = Mapping[str, str | None]
"""For each subject that has had a revision, the one that the latest command had."""

# For each revision, whether it follows from another key.
_SUBJECTS: dict[str, Callable[[str], bool]] = {
    "task.revision": lambda key: key.startswith("task.") or key in TASK_SIZES,
    "trainer.revision": lambda key: (
        key in ("trainer.callbacks", "trainer.accumulate_grad_batches", "trainer.precision")
    ),
}
DERIVED = (*(f"{group}.{CODE}" for group in CODE_GROUPS), *_SUBJECTS)


@dataclass(frozen=True, kw_only=True)
class TrainerSettings:
    """The `trainer.*` keys. Null budgets are filled in from the task when a run is planned."""

    max_steps: Whole = 1000
    batch_size: Count = 32
    early_stop: bool = True
    eval_every: Count = 50
    gradient_clip: NonNegative = 0.0
    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: Count | Annotated[list[Whole], Field(min_length=1)] | Literal["auto", -1] = 1
    num_nodes: Count = 1
    strategy: Strategy = "auto"
    compile: bool = False
    checkpoint_seconds: NonNegative = 5.0
    validation: Proportion | None = None
    start_from: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")] | None = None
    precision: TrainerPrecision = "32-true"
    accumulate_grad_batches: Count = 1
    callbacks: dict[str, Any] | list[Any] | None = None
    """Each is a mapping with a `_target_`, as `hydra.utils.instantiate` takes."""

    @property
    def device_count(self) -> int | None:
        """The run's devices on each node, or None for all the GPUs that it finds there."""
        if isinstance(self.devices, list):
            return len(self.devices)
        return self.devices if isinstance(self.devices, int) and self.devices > 0 else None


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A choice from a config group: its name, its class, and that class's arguments."""

    name: str
    target: str
    arguments: dict[str, Any]
    code: str | None = None
    """The hash of the user's code in it, if it has any."""

    @classmethod
    def from_flat(cls, settings: Settings, group: str) -> "Choice":
        arguments = section(settings, group)
        target, code = arguments.pop("_target_"), arguments.pop(CODE, None)
        return cls(name=settings[group], target=target, arguments=arguments, code=code)

    def heading(self, group: str) -> Settings:
        """Return the flat settings that say what was chosen."""
        code = {CODE: self.code} if self.code else {}
        return flatten(group, self.name, {"_target_": self.target} | code)


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Choice):
    """`Task.revision` is among the arguments, since a user's class may have one of that name."""

    sizes: dict[str, int | None]
    """Those of `TASK_SIZES` that the task takes."""
    hashes: dict[str, str]
    """The hash of the contents, for each argument that names a file."""


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(Choice):
    lr: float
    schedule: Schedule


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """Everything that decides a run. `complete` makes it, and every launcher takes it."""

    rank: int
    seed: int
    model: Choice
    task: TaskSettings
    optimizer: OptimizerSettings
    trainer: TrainerSettings
    trainer_revision: str | None = None
    """Names the corrections that set this training apart from an earlier release's."""
    callbacks_code: str | None = None

    @classmethod
    def from_flat(cls, settings: Settings) -> "RunSettings":
        """Read the form that `flat` gives, in which settings are stored."""
        task, optimizer = (Choice.from_flat(settings, group) for group in ("task", "optimizer"))
        files = [key.removesuffix(SHA) for key in task.arguments if key.endswith(SHA)]
        hashes = {name: task.arguments.pop(name + SHA) for name in files}
        sizes = {key: settings[key] for key in TASK_SIZES if key in settings}
        lr, schedule = optimizer.arguments.pop("lr"), optimizer.arguments.pop("schedule")
        trainer = section(settings, "trainer")
        return cls(
            trainer_revision=trainer.pop("revision", None),
            callbacks_code=trainer.pop(CODE, None),
            rank=int(settings["rank"]),
            seed=int(settings["seed"]),
            model=Choice.from_flat(settings, "model"),
            task=TaskSettings(**vars(task), sizes=sizes, hashes=hashes),
            optimizer=OptimizerSettings(**vars(optimizer), lr=lr, schedule=schedule),
            trainer=TrainerSettings(**trainer),
        )

    @cached_property
    def flat(self) -> Settings:
        """The settings, keyed as on the command line."""
        optimizer = self.optimizer
        derived = {"revision": self.trainer_revision, CODE: self.callbacks_code}
        return {
            "rank": self.rank,
            "seed": self.seed,
            **self.model.heading("model"),
            **flat_task(self.task),
            **flatten("model", self.model.name, self.model.arguments),
            **optimizer.heading("optimizer"),
            **flatten("optimizer", optimizer.name, optimizer.arguments),
            "optimizer.lr": optimizer.lr,
            "optimizer.schedule": optimizer.schedule,
            **{f"trainer.{key}": value for key, value in asdict(self.trainer).items()},
            **{f"trainer.{key}": value for key, value in derived.items() if value},
        }

    @cached_property
    def run_id(self) -> str:
        """A hash of the settings that decide the result."""
        identity = identifying(self.flat)
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def derived_keys(self) -> list[str]:
        """`DERIVED`, except that a user's task may take an ordinary argument named `revision`."""
        is_argument = "revision" in parameters(cast(type, resolve(self.task.target)))
        return [key for key in DERIVED if not (is_argument and key == "task.revision")]

    @cached_property
    def task_key(self) -> str:
        """Equal for runs that meet the same data."""
        return _key(self.task)

    @cached_property
    def model_key(self) -> str:
        """Equal for runs whose models differ only in their weights, given the same signature."""
        return _key(self.model, self.rank)

    @cached_property
    def optimizer_key(self) -> str:
        return _key(self.optimizer, self.trainer)


def flat_task(task: TaskSettings) -> Settings:
    hashes = {name + SHA: sha for name, sha in task.hashes.items()}
    return {
        **task.heading("task"),
        **task.sizes,
        **flatten("task", task.name, task.arguments | hashes),
    }


def deciding(settings: Settings) -> Settings:
    """Return the settings that decide a result. A file counts by its contents and not its place."""
    return {
        k: v for k, v in settings.items() if k not in EXECUTION_KEYS and k + SHA not in settings
    }


def identifying(settings: Settings) -> Settings:
    """Return the deciding settings, without the defaults that an earlier release did not store.

    A user's class may mean something else by such a key, so there every value counts.
    """
    own = [group for group in ("model", "optimizer") if settings.get(f"{group}.{CODE}")]
    return {
        key: value
        for key, value in deciding(settings).items()
        if value is not None and (key.partition(".")[0] in own or value != ADDED_KEYS.get(key))
    }


def _key(*parts: object) -> str:
    return json.dumps(parts, default=vars, sort_keys=True)


def hash_file(key: str, path: Path, listed: Callable[[Path], list[Path]] = shards_of) -> str:
    """A folder counts by its .npy files or its shards, so results may be kept beside them."""
    try:
        if shards := listed(path):
            named = [(shard_name(path, shard), hash_file(key, shard)) for shard in shards]
            return hashlib.sha256(json.dumps(named).encode()).hexdigest()
        if path.is_dir():
            files = sorted(path.glob("[!.]*.[nN][pP][yY]"))
            if not files:
                raise MinrankError(
                    f"{path} is a directory with no .npy files and no tables. Check {key}."
                )
            hashes = {file.name: hash_file(key, file) for file in files}
            return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()
        return content_hash(path)
    except OSError as error:
        raise MinrankError(f"Cannot read {path}: {error.strerror}. Check {key}.") from error


def package_of(target: str) -> str:
    return target.replace(":", ".").partition(".")[0]


def own_targets(settings: Mapping[str, Any], group: str) -> tuple[str, ...]:
    """Return each `_target_` and mixer in a group that is not ours, torch's or Lightning's.

    >>> own_targets({"model._target_": "minrank.Hybrid", "model.mixers": ["gla", "a.B"]}, "model")
    ('a.B',)
    """
    own = {key: value for key, value in settings.items() if key.startswith(f"{group}.")}
    mixers = own.get("model.mixers")
    names = [*_targets(own), *(mixers if isinstance(mixers, list | tuple) else [])]
    if str(own.get("task._target_")).startswith("minrank."):
        names += [own.get("task.loss"), own.get("task.metric")]
    dotted = {name for name in names if isinstance(name, str) and package_of(name) != name}
    return tuple(sorted(name for name in dotted if package_of(name) not in FRAMEWORKS))


def _targets(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from [item] if str(key).endswith("_target_") else _targets(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _targets(item)


def subject(settings: Settings, key: str) -> str:
    """Return a name that is equal for the runs which get one value of a derived key from one code."""
    if follows := _SUBJECTS.get(key):
        own: object = {
            k: v for k, v in identifying(settings).items() if follows(k) and k not in DERIVED
        }
    else:
        own = own_targets(settings, key.partition(".")[0])
    return f"{key} {hashlib.sha256(json.dumps(own, sort_keys=True).encode()).hexdigest()[:16]}"


def outdated_key(settings: Settings, current: Current) -> str | None:
    """Return a derived key in which a run differs from what the latest command would make of it."""
    recorded = {name.partition(" ")[0] for name in current}
    for key in (key for key in DERIVED if key in recorded):
        if current.get(subject(settings, key), settings.get(key)) != settings.get(key):
            return key
    return None


def why_superseded(settings: Settings, key: str) -> str:
    group, _, name = key.partition(".")
    if name == CODE and key not in settings:
        return f"the {CODE_GROUPS[group]}'s code was not recorded then"
    if name == CODE:
        return f"the {CODE_GROUPS[group]}'s code has changed"
    if key == "task.revision" and settings["task._target_"] == "minrank.Loaders":
        return "the data have changed"
    return f"minrank has corrected {'the training' if group == 'trainer' else 'the task'}"


def without_implied(runs: Sequence[Settings]) -> list[Settings]:
    """Drop each derived key that tells no runs apart which their other keys do not."""
    implied = set()
    for key in (key for key in DERIVED if any(key in settings for settings in runs)):
        values = defaultdict(set)
        for settings in runs:
            values[subject(settings, key)].add(repr(settings.get(key)))
        if all(len(seen) == 1 for seen in values.values()):
            implied.add(key)
    return [{k: v for k, v in settings.items() if k not in implied} for settings in runs]
