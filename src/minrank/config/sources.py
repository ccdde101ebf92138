"""How Hydra reads our users' YAML files: as they save them, and as minrank stores them."""

import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_search_path import ConfigSearchPath
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from minrank.config.catalog import CALLBACKS, CONF, choices, known_keys, nest, read_choice
from minrank.config.code.targets import users_configs
from minrank.config.names import with_public_names
from minrank.errors import MinrankError, first_line

_HEADER = "# @package _global_"
_BEFORE_CONTENT = re.compile(r"(?:\s*(?:#.*|---.*|%YAML.*)?\n)*")
_PACKAGE = re.compile(r"^\s*(?:---\s+)?#\s*@package\s+(\S+)", re.MULTILINE)
_NAMED_IN_ID = ("model", "task", "optimizer")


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
    # A run that set no data aside must not take its task's default share.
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
