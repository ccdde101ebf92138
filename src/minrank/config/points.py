"""Turns a config that Hydra has composed into a point: flat settings, keyed as on the command line."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from minrank.config.catalog import (
    BASIC_LAUNCHER,
    GROUPS,
    LAUNCHER,
    Settings,
    flatten,
    prefix,
    read_choice,
)
from minrank.config.loader import HYDRAS_FOLDERS, raw
from minrank.config.names import built_in_choice
from minrank.config.schema import unread_key
from minrank.errors import MinrankError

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
