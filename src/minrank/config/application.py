"""`minrank train` and `minrank find` as Hydra applications.

This does what `@hydra.main` does, in two halves. Between them the command checks its whole sweep,
so that Hydra makes no folder for one that could not work.

Hydra's basic sweeper is replaced, since it would compose each job twice, at 50 ms a time, and could
not hand many jobs to one stack. That takes private parts of Hydra, whose version is bounded.
"""

import argparse
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.utils import JobReturn, JobStatus, env_override, run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from minrank.config.arguments import Flags
from minrank.config.catalog import CALLBACKS, GROUPS, PLUGIN, Settings
from minrank.config.compose import Composer, Primary, import_from
from minrank.config.hosting import Host, Work
from minrank.config.jobs import Composed, Job, hydra_state, require_plugin
from minrank.config.loader import raw
from minrank.config.schema import refuse_unknown_keys
from minrank.errors import MinrankError, naming

_PLUGINS = "hydra_plugins.minrank_plugins"
_HYDRAS_SUBDIR = "${hydra.job.num}"


class Application(Host):
    """Make it from the command line, then either `show`, or do the work inside `composed`."""

    def __init__(self, name: str, usage: str, arguments: Sequence[str]) -> None:
        """`name` is the command's, and Hydra's `hydra.job.name`. `usage` is its help."""
        groups = [*GROUPS, CALLBACKS, "experiment"]
        self.flags = Flags(name, usage, groups=groups, parents=[_hydras_parser()]).read(arguments)
        _check_flags(self.flags)
        self.arguments: list[str] = self.flags.overrides
        self.composer = Composer(self.flags.config_dir, primary=_primary(self.flags))
        self.composer.has_hydra_jobs = True
        self.loader, self.config_name = self.composer.loader, self.composer.primary.name
        self.hydra = _Hydra(name, self.loader)
        self.jobs: list[Job] = []
        self.folder_of_runs: str | None = None

    @property
    def only_shows(self) -> bool:
        flags = self.flags
        return bool(flags.cfg or flags.info or flags.hydra_help or flags.shell_completion)

    def show(self) -> int:
        """Have Hydra answer `--cfg`, `--info`, `--hydra-help` or `--shell-completion`."""
        flags, name = self.flags, self.config_name
        with hydra_state(), self.loader.explaining():
            if flags.shell_completion:
                with _help_unchecked():
                    self.hydra.shell_completion(name, self.arguments)
                return 0
            lines = self._shown_overrides()
            if flags.cfg:
                self.hydra.show_cfg(name, lines, flags.cfg, flags.package, flags.resolve)
            elif flags.info:
                self.hydra.show_info(flags.info, name, lines)
            else:
                self.hydra.hydra_help(name, _hydras_parser(), argparse.Namespace(overrides=lines))
        return 0

    def _shown_overrides(self) -> list[str]:
        """A sweep shows its first job. A key that would need a `+` in Hydra must be a known one."""
        overrides = self.composer.first_values(self.composer.read(self.arguments))
        lines = [str(override.input_line) for override in overrides]
        if values := [o for o in overrides if o.get_key_element() == o.key_or_group]:
            composed = self.composer.compose(self.composer.choosing(overrides))
            typed = {".".join(o.key_or_group.split(".")[:2]) for o in values}
            typed -= {key for key in typed if "/" in key or _has(composed.config, key)}
            if typed:
                refuse_unknown_keys([composed.settings | dict.fromkeys(typed)], composed.settings)
        return lines

    @contextmanager
    def composed(self) -> Iterator[list[Settings]]:
        """Give a point for each job. Inside, `hydra.job.env_set` holds, for the checks too."""
        composer = self.composer
        with hydra_state():
            self.overrides = composer.read(self.arguments)
            self.jobs = composer.jobs(self.overrides, self.flags.multirun)
            self.is_tuning = composer.sweeping and not composer.first.has_basic_sweeper
            if self.is_tuning:
                require_plugin("hydra/sweeper", composer.first.sweeper)
                _check_storage(composer.first.sweeper)
            self.uses_plugin = PLUGIN in self.jobs[0].point
            if composer.sweeping and not self.uses_plugin and composer.first.hydra.job.chdir:
                raise MinrankError(
                    "hydra.job.chdir needs a job for each run, and a stack trains many at once. "
                    "Remove it, or add hydra/launcher=basic."
                )
            mode = "sweep" if composer.sweeping else "run"
            if self.jobs[0].point.get("out") is None and composer.first.has_own_folder(mode):
                self.folder_of_runs = self._select(self.jobs[0], f"hydra.{mode}.dir")
            with env_override(self._shared_environment()):
                yield self._points(self.jobs)

    def _points(self, jobs: Sequence[Job]) -> list[Settings]:
        if self.folder_of_runs:
            for job in jobs:
                job.point["out"] = self.folder_of_runs
        return [job.point for job in jobs]

    def _select(self, job: Job, key: str) -> Any:
        return self.composer.select(Composed(self.composer.job_config(job)), key)

    def _shared_environment(self) -> dict[str, str]:
        written = self.composer.first.environment
        fixed = {name: value for name, value in written.items() if "${" not in value}
        if fixed == written or self.uses_plugin:
            return fixed
        first, *others = (self._select(job, "hydra.job.env_set") for job in self.jobs)
        if any(other != first for other in others):
            raise MinrankError(
                "hydra.job.env_set differs between jobs, and a stack trains many in one process. "
                "Give it one value, or add hydra/launcher=joblib."
            )
        return {name: str(value) for name, value in first.items()}

    def require_one_grid(self, command: str) -> None:
        """Refuse a sweeper's own plans, for a command that chooses its runs itself."""
        sweeper = self.composer.first.sweeper
        if self.is_tuning or (self.composer.sweeping and sweeper.get("max_batch_size")):
            raise MinrankError(
                f"{command} chooses its own runs. Remove hydra/sweeper and hydra.sweeper.max_batch_size."
            )

    def check_objective(self, maximize: Collection[bool], waits: bool) -> None:
        if not waits:
            raise MinrankError(
                "A sweeper needs each job's objective. Remove hydra.launcher.wait=false."
            )
        if len(set(maximize)) > 1:
            raise MinrankError(
                "These tasks' objectives point in opposite directions. Tune them one at a time."
            )
        wanted = "maximize" if all(maximize) else "minimize"
        direction = self.composer.first.sweeper.get("direction", wanted)
        directions = direction if isinstance(direction, list) else [direction]
        if [getattr(own, "name", own) for own in directions] != [wanted]:
            raise MinrankError(
                f"A job returns the task's metric, which is one number to {wanted}. "
                f"Set hydra.sweeper.direction={wanted}."
            )

    def run(self, work: Work) -> None:
        self.loader.out, self.work, self.has_finished = work.folder, work, False
        with self.loader.explaining(), naming(work.folder):
            if self.composer.sweeping:
                self.hydra.multirun(self.config_name, self, self._sweep_overrides())
            else:
                self.hydra.run(self.config_name, self, self.jobs[0].overrides)
        if not self.has_finished:
            work.finish()

    def _sweep_overrides(self) -> list[str]:
        """Hydra would compose a sweep over experiments with none of them, and lose their `hydra` keys."""
        lines = []
        for override in self.overrides:
            if override.key_or_group == "experiment" and not self.is_tuning:
                (override,) = self.composer.first_values([override])
            lines.append(str(override.input_line))
        return [*lines, "hydra.mode=MULTIRUN"]

    def __call__(self, config: DictConfig) -> float | None:
        """Hydra's task function, for a command that is one job."""
        self.work.train(self.work.points)
        self._finish()
        return self.work.objective(self.jobs[0].point)

    def connect(self, context: HydraContext, config: DictConfig) -> None:
        """Our plugins call this. Once they are made, the config shows the user's choices again."""
        self.context = context
        self.composer.plugin.callbacks = context.callbacks
        config.hydra.launcher = self.hydra.chosen_launcher
        if self.composer.first.has_basic_sweeper:
            config.hydra.sweeper._target_ = self.composer.first.sweeper["_target_"]

    def sweep(self, config: DictConfig, batch_size: int | None) -> None:
        """Do what Hydra's basic sweeper does, for jobs that are already composed and checked."""
        folder = Path(config.hydra.sweep.dir)
        folder.mkdir(parents=True, exist_ok=True)
        OmegaConf.save(config, folder / "multirun.yaml")
        if not batch_size:
            self._launch(self.jobs, self.work.points)
        else:
            for start in range(0, len(self.jobs), batch_size):
                batch = self.jobs[start : start + batch_size]
                self._launch(batch, self._points(batch))
        self._finish()

    def launch(self, overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Train the jobs that another sweeper proposes, and return their objectives."""
        composer = self.composer
        for_hydra = [o for o in self.overrides if o.is_hydra_override()]
        composer.plugin.jobs = []
        jobs = [
            composer.job([*composer.read(lines), *for_hydra], number)
            for number, lines in enumerate(overrides, start=first_number)
        ]
        self._launch(jobs, self._points(jobs))
        return [
            JobReturn(
                overrides=job.overrides,
                status=JobStatus.COMPLETED,
                _return_value=self.work.objective(job.point),
            )
            for job in jobs
        ]

    def _launch(self, jobs: Sequence[Job], points: Sequence[Settings]) -> None:
        started = [self._start(job) for job in jobs] if self._records_each_job else []
        failure: Exception | None = None
        try:
            self.work.train(points)
        except Exception as error:
            failure = error
        for job, config, returned in started:
            returned.status = JobStatus.FAILED if failure else JobStatus.COMPLETED
            returned.return_value = failure or self.work.objective(job.point)
            with Composed(config).as_current():
                self.context.callbacks.on_job_end(config=config, job_return=returned)
        if failure:
            raise failure

    @property
    def _records_each_job(self) -> bool:
        """A job's own folder costs more than training it in a stack, so it is made on request."""
        first = self.composer.first
        return not self.uses_plugin and bool(
            self.context.callbacks.callbacks
            or first.has_own_folder("sweep")
            or raw(first.hydra.sweep, "subdir") != _HYDRAS_SUBDIR
            or first.hydra.output_subdir not in (".hydra", None)
        )

    def _start(self, job: Job) -> tuple[Job, DictConfig, JobReturn]:
        """Have Hydra make the job's folder and announce it. It ends when its stack has trained."""
        config = self.composer.job_config(job)
        context = HydraContext(self.loader, _OnlyStarts(self.context.callbacks))
        returned = run_job(
            lambda config: None, config, "hydra.sweep.dir", "hydra.sweep.subdir", context, False
        )
        return job, config, returned

    def _finish(self) -> None:
        """This comes before Hydra's last callbacks, which may want the tables."""
        self.work.finish()
        self.has_finished = True


class _Hydra(Hydra):
    """Sends a sweep's jobs through our plugins, whichever launcher is to train them."""

    def compose_config(self, *arguments: Any, **options: Any) -> DictConfig:
        config = super().compose_config(*arguments, **options)
        if options.get("run_mode") == RunMode.MULTIRUN:
            self.chosen_launcher = config.hydra._get_node("launcher")
            config.hydra.launcher = {"_target_": f"{_PLUGINS}.BatchLauncher"}
            if Composed(config).has_basic_sweeper:
                config.hydra.sweeper._target_ = f"{_PLUGINS}.GridSweeper"
        return config


class _OnlyStarts(Callbacks):
    def __init__(self, callbacks: Callbacks) -> None:
        self.callbacks = callbacks.callbacks

    def on_job_end(self, *arguments: Any, **options: Any) -> None:
        """`Application` announces the end."""


@contextmanager
def _help_unchecked() -> Iterator[None]:
    """From Python 3.14, argparse refuses a flag whose help is no string, and Hydra 1.3 has one."""
    argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        yield
    finally:
        del argparse.ArgumentParser._check_help  # type: ignore[attr-defined]


def _hydras_parser() -> argparse.ArgumentParser:
    with _help_unchecked():
        return get_args_parser()


def _check_storage(sweeper: dict[str, Any]) -> None:
    """Optuna 2 allows any SQLAlchemy, and with version 2 fails on a bare assertion."""
    if not (sweeper.get("storage") and "optuna" in sweeper["_target_"]):
        return
    optuna, sqlalchemy = map(metadata.version, ("optuna", "sqlalchemy"))
    if optuna.startswith("2.") and not sqlalchemy.startswith("1."):
        raise MinrankError(
            f"hydra.sweeper.storage does not work with Optuna {optuna} and SQLAlchemy {sqlalchemy}. "
            "Run: pip install 'sqlalchemy<2' alembic"
        )


def _has(config: DictConfig, key: str) -> bool:
    group, _, name = key.partition(".")
    node = raw(config, group)
    return name in node if name and isinstance(node, dict) else group in list(config)


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.experimental_rerun:
        raise MinrankError(
            "--experimental-rerun loads a pickle, which can run code. To repeat a run, use "
            "--config-path OUT/runs/ID --config-name config."
        )
    for flag in ("resolve", "package"):
        if getattr(flags, flag) and not flags.cfg:
            raise MinrankError(f"--{flag} goes with --cfg. Add --cfg job.")
    if flags.cfg and flags.info:
        raise MinrankError("--cfg and --info each print an answer. Give one of them.")
    if flags.run and flags.multirun:
        raise MinrankError("--run and --multirun contradict each other. Give one of them.")


def _primary(flags: argparse.Namespace) -> Primary:
    """A relative `--config-path` starts at the working folder, since minrank is no file of the user's."""
    path, name = flags.config_path, flags.config_name or "config"
    if path is None or "://" in path:
        return Primary(path, name)
    folder = Path(path).expanduser().absolute()
    file = folder / f"{name.removesuffix('.yaml')}.yaml"
    if not file.is_file():
        other = file.with_suffix(".yml")
        fix = f"Rename {other.name}." if other.is_file() else "Check them."
        raise MinrankError(f"--config-path and --config-name give {file}, which is no file. {fix}")
    import_from(folder)
    return Primary(f"file://{folder}", name)
