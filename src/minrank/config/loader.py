"""Hydra's config loader, with short errors, for files as users save them and as minrank stores them.

Sweepers, launchers and remote jobs all get this one.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl, get_overrides_dirname
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.utils import create_config_search_path
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, ValueType
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minrank.config.catalog import (
    CALLBACKS,
    CONF,
    LAUNCHER,
    choices,
    known_keys,
    nest,
    prefix,
    read_choice,
    users_configs,
    with_public_names,
)
from minrank.errors import MinrankError, check_among, first_line

_HEADER = "# @package _global_"
_BEFORE_CONTENT = re.compile(r"(?:\s*(?:#.*|---.*|%YAML.*)?\n)*")
_PACKAGE = re.compile(r"^\s*(?:---\s+)?#\s*@package\s+(\S+)", re.MULTILINE)
_NAMED_IN_ID = ("model", "task", "optimizer")

HYDRAS_FOLDERS = {
    "run": "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}",
    "sweep": "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}",
}
"""The defaults of `hydra.run.dir` and `hydra.sweep.dir`. One that is left so follows `out`."""

_PLUGINS = {
    "hydra/launcher/joblib": "hydra-joblib-launcher",
    "hydra/launcher/submitit_local": "hydra-submitit-launcher",
    "hydra/launcher/submitit_slurm": "hydra-submitit-launcher",
    "hydra/launcher/ray": "hydra-ray-launcher",
    "hydra/launcher/rq": "hydra-rq-launcher",
    "hydra/sweeper/optuna": "hydra-optuna-sweeper",
    "hydra/sweeper/ax": "hydra-ax-sweeper",
    "hydra/sweeper/nevergrad": "hydra-nevergrad-sweeper",
}


class ConfigLoader(ConfigLoaderImpl):
    def __init__(self, folders: Sequence[Path], config_path: str | None = None) -> None:
        """`config_path` holds the primary config. conf/ and then `folders` are searched after it."""
        search_path = create_config_search_path(config_path or f"file://{CONF}")
        later = [("minrank", CONF)] if config_path else []
        for provider, folder in [*later, *(("command-line", folder) for folder in folders)]:
            search_path.prepend(provider, f"file://{folder.absolute()}", SearchPathQuery("schema"))
        super().__init__(search_path)
        self.repository = Repository(search_path)
        self.out: Path | None = None
        """The command's folder, once it is known."""
        self.clock = OmegaConf.create()
        """Its cache holds `${now:...}`, so that all of a command's jobs see one time."""
        self._merged: dict[tuple[str | None, ...], DictConfig] = {}

    def load_configuration(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        from_shell: bool = True,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        config = self.compose(config_name, overrides, run_mode, validate_sweep_overrides)
        out = raw(config, "out")
        for mode, default in HYDRAS_FOLDERS.items():
            if raw(config.hydra[mode], "dir") != default:
                continue
            if self.out:
                config.hydra[mode].dir = as_literal(str(self.out))
            elif out and "${hydra" not in str(out):
                config.hydra[mode].dir = "${out}"
        return config

    def compose(
        self,
        config_name: str | None,
        overrides: Sequence[str],
        run_mode: RunMode = RunMode.RUN,
        validate_sweep_overrides: bool = True,
    ) -> DictConfig:
        """Merge the files once for each choice of groups, and apply the other overrides to a copy."""
        with self.explaining():
            parsed = OverridesParser.create().parse_overrides(list(overrides))
            if validate_sweep_overrides:
                self.validate_sweep_overrides_legal(parsed, run_mode, from_shell=True)
            choosing = [override for override in parsed if self._shapes_the_files(override)]
            config = copy.deepcopy(self._merged_files(config_name, choosing))
            for override in parsed:
                if override not in choosing and not override.is_sweep_override():
                    self._apply_overrides_to_config(_forced(override), config)
        # Hydra's records keep the overrides as they were typed.
        for_task = [override for override in parsed if not override.is_hydra_override()]
        config.hydra.overrides.task = [override.input_line for override in for_task]
        config.hydra.overrides.hydra = [o.input_line for o in parsed if o.is_hydra_override()]
        naming = config.hydra.job.config.override_dirname
        config.hydra.job.override_dirname = get_overrides_dirname(
            for_task, naming.exclude_keys, naming.item_sep, naming.kv_sep
        )
        OmegaConf.copy_cache(self.clock, config)
        return config

    def chooses_a_group(self, override: Override) -> bool:
        return self.repository.group_exists(override.key_or_group) and (
            override.is_sweep_override() or not isinstance(override.value(), dict)
        )

    def _shapes_the_files(self, override: Override) -> bool:
        key = override.key_or_group
        is_read_early = key in ("hydra.searchpath", "hydra.job.env_copy")
        return is_read_early or "/" in key or self.chooses_a_group(override)

    def _merged_files(self, config_name: str | None, choosing: list[Override]) -> DictConfig:
        lines = [str(override.input_line) for override in choosing]
        if (key := (config_name, *lines)) not in self._merged:
            sweeps = any(override.is_sweep_override() for override in choosing)
            mode = RunMode.MULTIRUN if sweeps else RunMode.RUN
            try:
                self._merged[key] = super().load_configuration(config_name, lines, mode)
            except KeyError as error:
                raise MinrankError(
                    f"hydra.job.env_copy lists {error}, which is not set. Set it, or remove it there."
                ) from error
            except ValueError as error:  # A malformed defaults list.
                raise MinrankError(_in_one_line(error)) from error
        return self._merged[key]

    def __getstate__(self) -> dict[str, Any]:
        """A launcher sends the loader to each job."""
        return vars(self) | {"_merged": {}}

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn Hydra's errors into one line each."""
        try:
            yield
        except MissingConfigException as error:
            self._explain_missing(error)
            raise MinrankError(_in_one_line(error)) from error
        except (HydraException, OmegaConfBaseException) as error:
            raise MinrankError(_in_one_line(error)) from error

    def _explain_missing(self, error: MissingConfigException) -> None:
        wanted = (error.missing_cfg_file or "").removesuffix(".yaml")
        group, _, name = wanted.rpartition("/")
        for source in self.get_sources():
            for file in (Path(source.path, wanted + ending) for ending in (".yml", "")):
                if source.scheme() == "file" and file.suffix == ".yml" and file.is_file():
                    raise MinrankError(
                        f"Hydra reads only .yaml files. Rename {file} to {file.stem}.yaml."
                    ) from error
        if wanted in _PLUGINS:
            raise MinrankError(
                f"{group}={name} needs a plugin. Run: pip install {_PLUGINS[wanted]}"
            ) from error
        if group and error.options:
            check_among(group, name, error.options)


def _forced(override: Override) -> list[Override]:
    """A constructor, and not a YAML file, says which keys exist. So none of ours needs a `+`."""
    key = override.key_or_group
    if override.is_hydra_override() and not key.startswith(prefix(LAUNCHER)):
        return [override]
    forced = replace(override, type=OverrideType.FORCE_ADD)
    if not override.is_delete():
        return [forced]
    if key in known_keys() and override.value() is None:
        # Hydra takes a null for an absent key, and most of our defaults are null.
        return [replace(forced, value_type=ValueType.ELEMENT, _value=0), override]
    return [override]


def raw(config: DictConfig, key: str) -> Any:
    """Return a child of a config as it is written, with any `${...}` left in it."""
    if key not in config.keys():  # noqa: SIM118 - `in` alone would resolve it.
        return None
    node: Any = config._get_node(key)
    return OmegaConf.to_container(node) if OmegaConf.is_config(node) else node._value()


def _in_one_line(error: BaseException) -> str:
    parts = [str(error)]
    if isinstance(error.__cause__, OmegaConfBaseException):
        parts.append(str(error.__cause__))
    gists = (re.split(r"\n\n|\n\s*(?:full_key|Config search path)", p.strip())[0] for p in parts)
    text = ": ".join(" ".join(gist.split()) for gist in gists if gist)
    return f"The config cannot be composed: {text}"


class Repository(ConfigRepository):
    def initialize_sources(self, config_search_path: ConfigSearchPath) -> None:
        super().initialize_sources(config_search_path)
        self.sources = [
            Folder(source.provider, source.full_path()) if source.scheme() == "file" else source
            for source in self.sources
        ]


class Folder(FileConfigSource):
    """Hydra's own reader misses a header that follows a byte-order mark, a title or `---`."""

    def is_group(self, config_path: str) -> bool:
        """With `--config-dir .`, a folder named out would turn the key `out` into a group."""
        is_a_value = config_path in known_keys() and not (CONF / config_path).is_dir()
        return not is_a_value and super().is_group(config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        text = _read_text(file)
        config = _parse(file, text)
        start = _BEFORE_CONTENT.match(text + "\n")
        header = _PACKAGE.search(start[0] if start else "")
        if not header and config_path.startswith("experiment/"):
            raise MinrankError(
                f"{file} lacks its header, so its keys would do nothing. Start it with the line: {_HEADER}"
            )
        if config.keys() == {"format", "settings"}:
            config = _from_stored_run(file, config)
        elif config_path.removesuffix(".yaml") == "config" and _is_a_jobs_record(file, config):
            config = _from_job(file, config)
        elif not file.resolve().is_relative_to(CONF.resolve()) and ".." not in config_path:
            users_configs[self._normalize_file_name(config_path).lstrip("/")] = text
        return ConfigResult(
            config=config,
            path=self.full_path(),
            provider=self.provider,
            header={"package": header[1] if header else None},
        )


def _read_text(file: Path) -> str:
    problem = MinrankError(f"{file} is not UTF-8 text. Save it as UTF-8.")
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise problem from error
    except OSError as error:
        raise MinrankError(f"Cannot read {file}: {error.strerror}.") from error
    if "\0" in text:
        raise problem
    return text


def _parse(file: Path, text: str) -> DictConfig:
    try:
        config = OmegaConf.create(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces." if "\\t" in str(error.problem) else "Correct the YAML there."
        raise MinrankError(f"Cannot read {file}{line}: {error.problem}. {fix}") from error
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, RecursionError) as error:
        raise MinrankError(
            f"Cannot read {file} ({first_line(error)}). Correct its YAML."
        ) from error
    except AssertionError:  # OmegaConf's answer to a lone number.
        config = OmegaConf.create([])
    if not isinstance(config, DictConfig):
        raise MinrankError(f"{file} is not a mapping. Write it as lines of `key: value`.")
    return config


def _from_stored_run(file: Path, stored: DictConfig) -> DictConfig:
    """A run's config.yaml has flat settings, and none of the keys of a whole command."""
    settings: Any = OmegaConf.to_container(stored).get("settings")  # type: ignore[union-attr]
    if not isinstance(settings, dict) or not all(group in settings for group in _NAMED_IN_ID):
        raise MinrankError(f"{file} is not a whole run's config. Repeat another run.")
    settings = with_public_names(settings)
    # A run that set no data aside must not take its task's default fraction.
    settings["trainer.validation"] = settings.get("trainer.validation") or 0
    # These follow from the other keys, which the command may override.
    settings.pop("trainer.revision", None)
    if str(settings.get("task._target_")).startswith("minrank."):
        settings.pop("task.revision", None)
    settings = {k: as_literal(v) if isinstance(v, str) else v for k, v in settings.items()}
    whole_command = {"out": None, "tune": None, "against": None}
    return _primary(nest(settings) | whole_command, settings, "wandb")


def _is_a_jobs_record(file: Path, config: DictConfig) -> bool:
    return "defaults" not in config and all(
        file.with_name(name).exists() for name in ("hydra.yaml", "overrides.yaml")
    )


def _from_job(file: Path, config: DictConfig) -> DictConfig:
    """Hydra's .hydra/config.yaml lacks the names of the choices, which are in a run's id."""
    record = file.with_name("hydra.yaml")
    names = OmegaConf.select(_parse(record, _read_text(record)), "hydra.runtime.choices") or {}
    values: Any = OmegaConf.to_container(config)
    logger = names.get("logger")
    if logger not in choices("logger"):
        return _primary(values, names, None)
    # What is left at its default must not outlast another choice of logger.
    defaults = read_choice("logger", logger)
    own = values.pop("logger", {})
    values["logger"] = {k: v for k, v in own.items() if defaults.get(f"logger.{k}") != v}
    return _primary(values, names, logger)


def _primary(values: dict[str, Any], names: Any, logger: str | None) -> DictConfig:
    if values.get("trainer", {}).get("callbacks") is None:
        values.get("trainer", {}).pop("callbacks", None)
    return OmegaConf.create(
        values
        | {
            "defaults": [{"hydra": "default"}, {"logger": logger}, {CALLBACKS: None}, "_self_"],
            "hydra": {"runtime": {"choices": {g: names.get(g) for g in _NAMED_IN_ID}}},
        }
    )


def as_literal(text: str) -> str:
    """Return text that OmegaConf will not take for an interpolation.

    >>> OmegaConf.create({"path": as_literal("a${b}")}).path
    'a${b}'
    """
    return re.sub(r"(\\*)\$\{", lambda found: 2 * found[1] + "\\${", text)
