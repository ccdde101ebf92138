"""Reads the keys of `minrank audit` and `minrank shrink`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minrank.config.arguments import key_values, split_keys
from minrank.config.catalog import read_choice
from minrank.config.schema import build_section, from_keys
from minrank.errors import MinrankError, check_among
from minrank.limits import ListOf


@dataclass(frozen=True, kw_only=True)
class PretrainedKeys:
    """The keys that `audit` and `shrink` share, beside their settings."""

    checkpoint: str = "???"
    text: ListOf[str] = ()
    encoding: str | None = None
    text_field: str | None = None
    out: str | None = None
    logger: str = "wandb"


def read_arguments(arguments: Sequence[str], cls: type[PretrainedKeys]) -> dict[str, Any]:
    """Return the value of every key, with the logger built of its own."""
    for key in ("text", "test_text"):
        if len(split_keys(arguments, f"{key}=")[0]) > 1:
            raise MinrankError(f"{key} is given twice. For several files, write {key}=A,B.")
    given = key_values(arguments)
    for_logger = {key: given.pop(key) for key in list(given) if key.startswith("logger.")}
    keys = from_keys(cls, given)
    if not keys.text and "data" not in given:
        raise MinrankError("text is needed. Add text=FILE to the settings.")
    check_among("logger", keys.logger, ["wandb", "csv"])
    logger = build_section(read_choice("logger", keys.logger) | for_logger, "logger")
    return vars(keys) | {"logger": logger}
