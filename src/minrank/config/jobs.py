"""Hydra's jobs: the point that a composed config stands for, and their start by a launcher plugin.

A point is flat settings, keyed as on the command line.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus, env_override
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from minrank.config.catalog import (
    BASIC_LAUNCHER,
    GROUPS,
    LAUNCHER,
    Settings,
    built_in_choice,
    flatten,
    prefix,
    read_choice,
)
from minrank.config.loader import HYDRAS_FOLDERS, ConfigLoader, raw
from minrank.config.schema import unread_key
from minrank.errors import MinrankError, first_line, naming

BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
_HYDRAS_BASIC_LAUNCHER = "hydra._internal.core_plugins.basic_launcher.BasicLauncher"


class Composed:
    """A composed config, and what a command needs to know of it."""

    def __init__(self, config: DictConfig) -> None:
        self.config, self.hydra = config, config.hydra
        self.names: dict[str, Any] = raw(self.hydra.runtime, "choices")
        self.launcher: dict[str, Any] = raw(self.hydra, "launcher") or {}
        self.sweeper: dict[str, Any] = raw(self.hydra, "sweeper") or {}
        self.environment: dict[str, str] = raw(self.hydra.job, "env_set")

    @cached_property
    def settings(self) -> Settings:
        """Values are as they were written, with any `${...}` in them."""
        values = {str(key): raw(self.config, str(key)) for key in self.config if key != "hydra"}
        settings: Settings = {} if "logger" in values else read_choice("logger", "csv")
        for key, value in values.items():
            settings |= self._flat_group(key, value) if key in GROUPS else {key: value}
        for group in ("model", "task", "optimizer"):
            if group not in settings:
                raise MinrankError(
                    f"The config has no {group}. Choose one in its defaults list, or add +{group}=NAME."
                )
        return settings | self._flat_launcher()

    def _flat_group(self, group: str, values: Any) -> Settings:
        if values is None:
            raise MinrankError(
                f"`{group}:` is empty in a file, which erases all its keys. Remove that line."
            )
        if not isinstance(values, dict):
            raise MinrankError(
                f"`{group}: {values}` in a file sets a value, and chooses nothing. Write "
                f"`- override /{group}: {values}` under its `defaults:`."
            )
        name = self.names.get(group) or _name_of(group, values.get("_target_"))
        return flatten(group, "+".join(name) if isinstance(name, list) else name, values)

    def _flat_launcher(self) -> Settings:
        name = self.names.get(LAUNCHER) or "basic"
        if not self.has_plugin_launcher:
            return flatten(LAUNCHER, name, self.launcher)
        require_plugin(LAUNCHER, self.launcher)
        # A plugin that has a schema takes no other keys.
        schema = OmegaConf.get_type(self.hydra, "launcher")
        taken = [prefix(LAUNCHER) + key for key in getattr(schema, "__dataclass_fields__", ())]
        for key in (prefix(LAUNCHER) + key for key in self.launcher):
            if taken and key not in taken:
                raise unread_key(key, f"{LAUNCHER}={name}", taken)
        return flatten(LAUNCHER, name, BASIC_LAUNCHER)

    @property
    def has_plugin_launcher(self) -> bool:
        """Whether the launcher is Hydra's or a plugin's, which starts a job for each run."""
        return Plugins.is_in_toplevel_plugins_module(str(self.launcher.get("_target_")))

    @property
    def has_basic_launcher(self) -> bool:
        return self.launcher.get("_target_") == _HYDRAS_BASIC_LAUNCHER

    @property
    def has_basic_sweeper(self) -> bool:
        return self.sweeper.get("_target_") == BASIC_SWEEPER

    @property
    def swept(self) -> list[str]:
        """An experiment's `hydra.sweeper.params`, as arguments."""
        return [f"{key}={value}" for key, value in (self.sweeper.get("params") or {}).items()]

    def has_own_folder(self, mode: str) -> bool:
        """Whether the user has set `hydra.run.dir` or `hydra.sweep.dir`."""
        return bool(raw(self.hydra[mode], "dir") != HYDRAS_FOLDERS[mode])

    @property
    def job_features(self) -> dict[str, Any]:
        """What only a command that Hydra runs can honour. Each is false if it is left alone."""
        return {
            "hydra.run.dir": self.has_own_folder("run") and raw(self.hydra.run, "dir"),
            "hydra.sweep.dir": self.has_own_folder("sweep") and raw(self.hydra.sweep, "dir"),
            "hydra.job.env_set": self.environment,
            "hydra.job.chdir": raw(self.hydra.job, "chdir"),
            "hydra.callbacks": raw(self.hydra, "callbacks"),
            "hydra/sweeper": not self.has_basic_sweeper and self.sweeper,
        }

    @cached_property
    def hydras_text(self) -> str:
        """The values under `hydra` that may read a key of the job's config."""
        names = raw(self.hydra.sweep, "subdir"), raw(self.hydra.job, "name")
        return str([*self.job_features.values(), *names, self.launcher])

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Let `${hydra:...}` and `${oc.env:...}` see what they would inside this config's job."""
        holder = HydraConfig.instance()
        before, holder.cfg = holder.cfg, self._hydra_config
        fixed = {name: value for name, value in self.environment.items() if "${" not in value}
        try:
            with env_override(fixed):
                yield
        finally:
            holder.cfg = before

    @cached_property
    def _hydra_config(self) -> Any:
        holder = HydraConfig.instance()
        before = holder.cfg
        holder.set_config(self.config)
        own, holder.cfg = holder.cfg, before
        return own


def require_plugin(group: str, config: dict[str, Any]) -> None:
    target = str(config.get("_target_"))
    if target not in Plugins.instance().class_name_to_class:
        raise MinrankError(
            f"The chosen {group} is {target}, which no installed plugin has. Install its package."
        )


def _name_of(group: str, target: object) -> str:
    """Name a group that a primary config spells out, as the file in conf/ for its class is named."""
    return built_in_choice(group, str(target)) or str(target or "default").rpartition(".")[2]


@dataclass(frozen=True)
class Job:
    """One of Hydra's jobs."""

    overrides: list[str]
    number: int
    point: Settings


@dataclass(frozen=True)
class NumberedTask:
    """Hydra's task function. The run was planned and stored before, so its number is enough."""

    task: Callable[[int], Any]
    first: int

    def __call__(self, config: DictConfig) -> Any:
        return self.task(HydraConfig.get().job.num - self.first)


class PluginLauncher:
    def __init__(self, loader: ConfigLoader, config_name: str) -> None:
        self.loader, self.config_name = loader, config_name
        self.jobs: list[Job] = []
        """Those that have been composed for it."""
        self.callbacks: Callbacks | None = None
        """The command's own Hydra callbacks, if Hydra is running it."""
        self.launched = 0

    def settings(self) -> dict[str, Any]:
        """Return the plugin's own keys."""
        return dict(raw(self._config().hydra, "launcher"))

    def launch(
        self, overrides: Sequence[Sequence[str]], task: Callable[[int], Any], out: Path
    ) -> None:
        """Call `task` with the index of each job, wherever the plugin runs it, and wait for all."""
        self.loader.out = out
        config, first = self._config(), self.launched
        self.launched += len(overrides)
        # Hydra adds its own overrides to each job.
        for_task = [[line for line in job if not _is_hydras(line)] for job in overrides]
        name = config.hydra.runtime.choices["hydra/launcher"]
        with hydra_state():
            context = HydraContext(self.loader, self.callbacks or Callbacks())
            try:
                launcher = Plugins.instance().instantiate_launcher(
                    context, NumberedTask(task, first), config
                )
                with naming(out):
                    returns = launcher.launch(for_task, initial_job_idx=first)
            except MinrankError:
                raise
            except Exception as error:  # A plugin can raise anything.
                raise MinrankError(
                    f"hydra/launcher={name} failed ({first_line(error)}). Check its keys and its "
                    "logs. Finished runs are kept, and the same out resumes."
                ) from error
        for returned in returns:
            if returned.status != JobStatus.COMPLETED:
                # This is our own task's, and no fault of the plugin or its keys.
                raise returned._return_value

    def _config(self) -> DictConfig:
        return self.loader.load_configuration(self.config_name, self.jobs[0].overrides, RunMode.RUN)


def _is_hydras(line: str) -> bool:
    return line.lstrip("+~").startswith(("hydra.", "hydra/"))


@contextmanager
def hydra_state() -> Iterator[None]:
    """Let Hydra set up its version and its logging, and then put the process's own back."""
    root, base, holder = logging.getLogger(), version.VersionBase.instance(), HydraConfig.instance()
    handlers, level = list(root.handlers), root.level
    before = base.version_base, holder.cfg
    version.setbase("1.3")
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.handlers = handlers
        root.setLevel(level)
        base.version_base, holder.cfg = before
