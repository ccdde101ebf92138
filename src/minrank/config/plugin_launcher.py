"""Starts jobs through one of Hydra's launcher plugins, such as joblib's or submitit's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import JobStatus
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig

from minrank.config.catalog import Settings
from minrank.config.loader import Loader, raw
from minrank.errors import MinrankError, first_line, naming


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
    def __init__(self, loader: Loader, config_name: str) -> None:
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
