"""Turns a command line, or the arguments of a Python call, into a point for each run.

Composing every run of a sweep would take as long as training it. So Hydra composes once for each
combination of config groups, and overrides that only replace one number or word are laid over that.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from minrank.config.arguments import (
    as_text,
    check_count,
    combinations,
    expand,
    read_overrides,
    require_values,
    with_value,
)
from minrank.config.catalog import (
    CALLBACKS,
    GROUPS,
    LAUNCHER,
    PLUGIN,
    Settings,
    built_in_choice,
    choices,
    flatten,
    known_keys,
    nest,
    override_key,
    prefix,
    users_configs,
    with_flat_config,
)
from minrank.config.jobs import Composed, Job, PluginLauncher
from minrank.config.loader import ConfigLoader
from minrank.config.schema import refuse_unknown_keys
from minrank.constructors import mixer_name, name_of
from minrank.errors import MinrankError

_CHOICES = (*GROUPS, CALLBACKS, "experiment")
# Of Hydra's own values, only these are the same in every job that shares its choices.
_NEEDS_ITS_JOB = re.compile(r"\$\{hydra(?!:runtime\.(choices|cwd))[:.]")
_USES_HYDRAS_FOLDER = re.compile(r"\$\{hydra:(runtime\.output_dir|run\.dir|sweep\.dir)")


def compose_points(
    arguments: Sequence[str], multirun: bool, folders: Sequence[Path]
) -> list[Settings]:
    """Compose a command line that Hydra does not run. `folders` hold a user's groups and modules."""
    composer = Composer(folders)
    overrides = composer.read(arguments)
    _refuse_job_keys([override.key_or_group for override in overrides])
    points = [job.point for job in composer.jobs(overrides, multirun)]
    _refuse_job_features(composer.first)
    return points


@dataclass(frozen=True)
class Primary:
    """Hydra's `--config-path` and `--config-name`."""

    path: str | None = None
    name: str = "config"


class Composer:
    """It keeps out of Hydra's global state, so it also works inside a user's own Hydra program."""

    first: Composed
    """The config of the first job, whose `hydra` node holds for the whole command."""

    def __init__(
        self,
        folders: Sequence[Path] = (),
        *,
        interpolate: bool = True,
        primary: Primary | None = None,
    ) -> None:
        """Without `interpolate`, `${...}` stays text."""
        setup_globals()
        users_configs.clear()
        self.interpolate = interpolate
        self.primary = primary or Primary()
        for folder in folders:
            if not folder.is_dir():
                raise MinrankError(f"--config-dir {folder} is not a folder.")
            import_from(folder)
        self.loader = ConfigLoader(folders, self.primary.path)
        self.parser = OverridesParser.create(self.loader)
        self.plugin = PluginLauncher(self.loader, self.primary.name)
        self.sweeping = False
        self.has_hydra_jobs = False
        """Whether Hydra runs this sweep, so that `hydra/launcher=basic` is Hydra's own."""
        self._composed: dict[tuple[str, ...], Composed] = {}
        self._is_group: dict[str, bool] = {}

    def points(self, given: Mapping[str, list[Any]], multirun: bool) -> list[Settings]:
        """Return every combination of Python values, laid over the configs that they choose."""
        _refuse_job_keys(list(given))
        _refuse_namesakes(given)
        points: list[Settings] = []
        bases: dict[tuple[str, ...], list[Job]] = {}
        jobs: list[Job] = []
        for values in combinations(given.items(), multirun):
            chosen = {key: _named(key, value) for key, value in zip(given, values, strict=True)}
            if (lines := tuple(_choosing_lines(chosen))) not in bases:
                choosing = self.parser.parse_overrides([*lines])
                for override in choosing:
                    _refuse_merged_choices(override)
                self.first = self.compose(lines)
                _refuse_job_features(self.first)
                # An experiment's own grid applies to the keys that the call leaves open.
                swept = [o for o in self.read(self.first.swept) if o.key_or_group not in given]
                bases[lines] = self._grid([*choosing, *swept], multirun)
            for base in bases[lines]:
                points.append(
                    point := with_flat_config(_with_python_values(dict(base.point), chosen))
                )
                if PLUGIN in point:
                    own = [f"{k}={as_text(v)}" for k, v in chosen.items() if k not in _CHOICES]
                    jobs.append(Job([*base.overrides, *own], len(jobs), point))
        self.plugin.jobs = jobs
        check_count(len(points))
        refuse_unknown_keys(points)
        return points

    def read(self, arguments: Sequence[str]) -> list[Override]:
        """Parse a command line. Of two overrides for one key the later holds, as in Hydra's sweeps."""
        kept: dict[object, Override] = {}
        for place, override in enumerate(read_overrides(arguments, self.parser)):
            override = self._without_plus(override)
            if not self._chooses(override):
                kept[override.key_or_group, override.package] = override
            else:
                _refuse_merged_choices(override)
                kept[place if override.is_add() else override.get_key_element()] = override
        return list(kept.values())

    def jobs(self, overrides: Sequence[Override], multirun: bool) -> list[Job]:
        """Return every combination of the values, each with its experiment's own grid."""
        experiments = [o for o in overrides if o.key_or_group == "experiment"]
        others = [o for o in overrides if o.key_or_group != "experiment"]
        jobs: list[Job] = []
        for chosen in combinations(self._axes(experiments), sweeping=True):
            composed = self._base([*chosen, *self.first_values(others)])[0]
            if not jobs:
                self.first = composed
                self.sweeping = multirun or composed.hydra.mode == RunMode.MULTIRUN
            elif not self.sweeping:
                raise MinrankError("Several experiments make a sweep. Add -m.")
            for key, value in composed.job_features.items():
                if value != self.first.job_features[key]:
                    raise MinrankError(
                        f"These experiments differ in {key}, which is one for a whole sweep. Run them apart."
                    )
            swept = composed.swept if self.sweeping else []
            own = self.read([*swept, *(str(o.input_line) for o in others)]) if swept else others
            jobs += self._grid([*chosen, *own], self.sweeping, first_number=len(jobs))
            check_count(len(jobs))
        refuse_unknown_keys(job.point for job in jobs)
        return jobs

    def first_values(self, overrides: Sequence[Override]) -> list[Override]:
        return [self._values(override, sample=True)[0] for override in overrides]

    def choosing(self, overrides: Sequence[Override]) -> list[str]:
        """Return those of the overrides that choose from a config group."""
        return [str(override.input_line) for override in overrides if self._chooses(override)]

    def job(self, overrides: Sequence[Override], number: int) -> Job:
        """Compose one job, whose overrides each have a single value."""
        composed, plain = self._base(overrides)
        point = composed.settings | plain
        lines = [str(override.input_line) for override in overrides]
        job = Job(lines, number, point)
        if self.interpolate:
            self._resolve(job, composed)
        job = Job(lines, number, point := with_flat_config(point))
        is_basic = composed.has_basic_launcher and not (self.has_hydra_jobs and self.sweeping)
        if composed.has_plugin_launcher and not is_basic:
            point[PLUGIN] = self.plugin
            self.plugin.jobs.append(job)
        return job

    def job_config(self, job: Job) -> DictConfig:
        """Compose a job wholly through Hydra, which takes some 50 ms."""
        config = self.loader.load_configuration(self.primary.name, job.overrides, RunMode.RUN)
        if self.sweeping:
            config.hydra.job.num, config.hydra.job.id = job.number, job.number
            config.hydra.runtime.output_dir = "${hydra.sweep.dir}/${hydra.sweep.subdir}"
        else:
            config.hydra.runtime.output_dir = "${hydra.run.dir}"
        return config

    def select(self, composed: Composed, key: str, config: DictConfig | None = None) -> Any:
        """Return a resolved value of `config`, which is by default the composed one."""
        config = composed.config if config is None else config
        OmegaConf.copy_cache(self.loader.clock, config)
        with composed.as_current(), self.loader.explaining():
            value = OmegaConf.select(config, key)
            if OmegaConf.is_config(value):
                value = OmegaConf.to_container(value, resolve=True)
        OmegaConf.copy_cache(config, self.loader.clock)
        return value

    def compose(self, lines: Sequence[str]) -> Composed:
        key = tuple(lines)
        if key not in self._composed:
            self._composed[key] = Composed(self.loader.compose(self.primary.name, lines))
        return self._composed[key]

    def _grid(
        self, overrides: Sequence[Override], sweeping: bool, first_number: int = 0
    ) -> list[Job]:
        is_tuning = sweeping and not self.first.has_basic_sweeper
        grid = combinations(self._axes(overrides, sample=is_tuning), sweeping)
        return [self.job(values, number) for number, values in enumerate(grid, first_number)]

    def _axes(
        self, overrides: Sequence[Override], *, sample: bool = False
    ) -> list[tuple[str, list[Override]]]:
        return [(o.key_or_group, self._values(o, sample=sample)) for o in overrides]

    def _values(self, override: Override, *, sample: bool = False) -> list[Override]:
        """Return an override for each swept value, or as a `sample`, for two of them."""
        sweep: Any = override._value
        if sample and override.is_interval_sweep():
            inside = [sweep.start + third * (sweep.end - sweep.start) for third in (1 / 3, 2 / 3)]
            whole = isinstance(sweep.start, int) and isinstance(sweep.end, int)
            texts = [str(round(value) if whole else value) for value in inside]
            return [with_value(override, text, self.parser) for text in texts]
        values = expand(override, self.parser)
        require_values(override.key_or_group, values)
        if self._chooses(override):
            # Hydra would read the experiment 007 as a number.
            values = [
                with_value(v, f"'{v.get_value_string()}'", self.parser)
                if isinstance(v.value(), int | float)
                else v
                for v in values
            ]
        return [values[0], values[-1]] if sample and len(values) > 1 else values

    def _without_plus(self, override: Override) -> Override:
        """Like a key, a group that conf/config.yaml has chosen from means the same with a `+`."""
        is_ours = override.key_or_group in (*GROUPS, CALLBACKS) and self.primary == Primary()
        if is_ours and not override.package and self._chooses(override):
            return self.parser.parse_overrides([str(override.input_line).lstrip("+")])[0]
        return override

    def _chooses(self, override: Override) -> bool:
        key = override.key_or_group
        if key not in self._is_group:
            self._is_group[key] = self.loader.repository.group_exists(key)
        return self._is_group[key] and self.loader.chooses_a_group(override)

    def _base(self, overrides: Sequence[Override]) -> tuple[Composed, Settings]:
        """Return what Hydra composes, and the plain values to lay over it."""
        values = [o for o in overrides if not self._chooses(o)]
        intricate = [f"{o.key_or_group}." for o in values if not _is_plain(o)]
        plain = {
            o.key_or_group: o.value()
            for o in values
            if _is_plain(o) and not any(_overlap(f"{o.key_or_group}.", key) for key in intricate)
        }
        lines = [str(o.input_line) for o in overrides if o.key_or_group not in plain]
        return self.compose(lines), plain

    def _resolve(self, job: Job, composed: Composed) -> None:
        """Resolve the point's interpolations. Shell lines keep their `${...}` for the shell."""
        point = job.point
        written = {k: v for k, v in point.items() if isinstance(v, str | list | dict)}
        pending = [k for k, v in written.items() if "${" in str(v) and not k.endswith(".setup")]
        text = str([point[key] for key in pending])
        readers = text + composed.hydras_text
        if _NEEDS_ITS_JOB.search(text):
            composed = Composed(self.job_config(job))
            config = composed.config
        elif pending:
            # Making a config is slow, so it gets only the groups that may be read.
            named = text + str(pending)
            read = {k: v for k, v in point.items() if k.partition(".")[0] in named}
            config = OmegaConf.create(nest({k: v for k, v in read.items() if ".setup" not in k}))
        for key in pending:
            point[key] = self.select(composed, key, config)
        if point.get("out") is None and _USES_HYDRAS_FOLDER.search(text):
            point["out"] = self.select(composed, f"hydra.{'sweep' if self.sweeping else 'run'}.dir")
        # A top-level key of the user's own has done its work once others have read it.
        for key in [key for key in point if "." not in key and key not in known_keys()]:
            if re.search(rf"[{{:]\s*{re.escape(key)}[.\[,}}]", readers):
                del point[key]


def import_from(folder: Path) -> None:
    """Let a `_target_` name a module in this folder, or in the working folder."""
    sys.path += [path for path in (str(folder.absolute()), str(Path.cwd())) if path not in sys.path]


def _is_plain(override: Override) -> bool:
    """Whether it sets one key of a point to one number or word."""
    group, dot, name = override.key_or_group.partition(".")
    is_a_key = group in GROUPS and "." not in name if dot else group not in GROUPS
    return (
        is_a_key
        and not (override.is_delete() or override.package or "/" in group)
        and not isinstance(override._value, list | dict)
    )


def _overlap(key: str, other: str) -> bool:
    return key.startswith(other) or other.startswith(key)


def _named(key: str, value: Any) -> Any:
    """A built-in class stands for its file in conf/."""
    if key in ("model", "task") and isinstance(value, type):
        return built_in_choice(key, name_of(value)) or value
    if key == "model.mixers" and isinstance(value, list | tuple):
        return [mixer_name(mixer) if isinstance(mixer, type) else mixer for mixer in value]
    return value


def _refuse_merged_choices(override: Override) -> None:
    """Hydra merges the files of a list, so of two models only the last would be trained."""
    group = override.key_or_group
    names = override.value() if override.value_type is ValueType.ELEMENT else None
    if group in GROUPS and isinstance(names, list) and sum(n in choices(group) for n in names) > 1:
        raise MinrankError(
            f"{override.input_line} is a list, and a run has one {group}. To sweep over them, add -m "
            "and drop the brackets; in Python, use grid=."
        )


def _refuse_namesakes(given: Mapping[str, list[Any]]) -> None:
    """A run stores the name of its class, and finds the class by it."""
    named: dict[str, object] = {}
    for key, values in given.items():
        for value in values:
            for cls in value if isinstance(value, list | tuple) else [value]:
                if _is_definition(key, cls) and named.setdefault(name_of(cls), cls) is not cls:
                    raise MinrankError(
                        f"{key} has two classes named {name_of(cls)}. Give each a __qualname__ "
                        "of its own, or make their difference an argument."
                    )


def _is_definition(key: str, value: object) -> bool:
    return isinstance(value, type) or (key == "model" and callable(value))


def _choosing_lines(chosen: Settings) -> list[str]:
    """Return the overrides of a Python call that Hydra must compose."""
    lines = []
    for group in _CHOICES:
        name = chosen.get(group)
        if group in chosen and not _is_definition(group, name) and (name or group != "experiment"):
            if not isinstance(name, str | int | list | None):
                raise MinrankError(
                    f"{group} must be a name or a class. Give its arguments in `settings`."
                )
            text = as_text(name if isinstance(name, list) else str(name))
            lines.append(f"{override_key(group)}={text}")
    launcher = chosen.get(LAUNCHER, "stacked")
    if isinstance(launcher, str) and launcher not in choices(LAUNCHER):
        lines += [f"{k}={as_text(v)}" for k, v in chosen.items() if k.startswith(prefix(LAUNCHER))]
    return lines


def _with_python_values(point: Settings, chosen: Settings) -> Settings:
    """These may be classes, paths or arrays, which no config can hold."""
    for group in GROUPS:
        if _is_definition(group, cls := chosen.get(group)):
            point = {k: v for k, v in point.items() if not k.startswith(prefix(group))}
            name = getattr(cls, "__name__", "own").replace("<lambda>", "own")
            point |= flatten(group, name, {"_target_": name_of(cls)})
    for key, value in chosen.items():
        if key in _CHOICES or (PLUGIN in point and key.startswith(prefix(LAUNCHER))):
            continue
        parent = next((k for k in point if k not in GROUPS and key.startswith(f"{k}.")), None)
        if parent and isinstance(point[parent], dict | list | None):
            point[parent] = _replaced(point[parent], key.removeprefix(f"{parent}."), value, key)
        else:
            point[key] = value
    return point


def _replaced(container: Any, path: str, value: Any, key: str) -> Any:
    if not path:
        return value
    name, _, rest = path.partition(".")
    if isinstance(container, Mapping | None):
        mapping = dict(container or {})
        return mapping | {name: _replaced(mapping.get(name), rest, value, key)}
    if not (isinstance(container, list) and name.isdecimal() and int(name) < len(container)):
        raise MinrankError(f"Unknown key {key}: the value there has no part {name}. Remove it.")
    items = list(container)
    items[int(name)] = _replaced(items[int(name)], rest, value, key)
    return items


def _refuse_job_keys(keys: Sequence[str]) -> None:
    for key in keys:
        if key.startswith("hydra") and key != LAUNCHER and not key.startswith(prefix(LAUNCHER)):
            fix = "Set out=FOLDER." if key.endswith(".dir") else "Remove it."
            raise MinrankError(f"{key} is read only by `minrank train` and `minrank find`. {fix}")


def _refuse_job_features(composed: Composed) -> None:
    """The same keys, set in a file."""
    _refuse_job_keys([key for key, value in composed.job_features.items() if value])
