"""Reads a command line: its flags, its `key=value` arguments in Hydra's grammar, and their grid."""

import argparse
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString, ValueType
from hydra.errors import HydraException

from minrank.config.catalog import CALLBACKS, CONF, Settings, choices, override_key, prefix
from minrank.config.schema import Checked, check_value, from_keys, show
from minrank.errors import Help, MinrankError, first_line
from minrank.limits import Count, Seed

_LISTED_FIRST = ("default", "block", "kernel")
"""A key is listed once, so the choices whose keys others inherit come first."""

MOST_RUNS = 100_000

# Hydra's grammar has no accents or `=` in bare text, and would read the folder 007 as a number.
_ONE_TEXT = (
    "out",
    "hydra.run.dir",
    "hydra.sweep.dir",
    "logger.project",
    "logger.entity",
    "checkpoint",
    "value",
)
_PATH = re.compile(r"(^|[._])path$|^(test_)?text$")


class Flags(argparse.ArgumentParser):
    """Flags may stand anywhere among the `key=value` arguments."""

    def __init__(
        self,
        command: str,
        usage: str,
        *,
        groups: Sequence[str] = (),
        top_level: bool = True,
        parents: Sequence[argparse.ArgumentParser] = (),
    ) -> None:
        """The help lists the keys of the config `groups`. A Hydra application has Hydra's `parents`."""
        self.text, self.groups, self.top_level = usage, groups, top_level
        super().__init__(
            prog=f"minrank {command}",
            add_help=False,
            allow_abbrev=False,
            parents=parents,
            conflict_handler="resolve",
        )
        if not parents:
            self.add_argument("arguments", nargs="*")
            self.add_argument("-h", "--help", action="store_true")
        if groups:
            self.add_argument("-m", "--multirun", action="store_true")
            self.add_argument("-cd", "--config-dir", type=Path, action="append", default=[])

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags = self.parse_intermixed_args(arguments)
        if not flags.help:
            return flags
        if not self.groups:
            raise Help(f"usage: {self.text}")

        keys = list_keys(self.groups, flags.config_dir, top_level=self.top_level)
        raise Help(f"usage: {self.text}\n{keys.lstrip()}")

    def error(self, message: str) -> NoReturn:
        raise MinrankError(f"{message}. See `{self.prog} --help`.")


def list_keys(groups: Sequence[str], folders: Sequence[Path], *, top_level: bool = True) -> str:
    """List keys and choices from the YAML files, whose comments are their documentation."""
    lines = ["keys:", *_keys(CONF / "config.yaml", "")] if top_level else []
    for group in groups:
        names = sorted(choices(group, folders), key=lambda name: name not in _LISTED_FIRST)
        lines += ["", f"{override_key(group)}={'|'.join(names)}"]
        listed: set[str] = set()
        for name in names:
            files = (folder / group / f"{name}.yaml" for folder in (CONF, *folders))
            if file := next(filter(Path.exists, files), None):
                title = re.search(r"^# (?!@)(.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
                lines.append(f"  {name}: {title[1]}" if title else f"  {name}")
                keys = [] if group in ("experiment", CALLBACKS) else _keys(file, prefix(group))
                lines += [f"  {line}" for line in keys if line not in listed]
                listed.update(keys)
    return "\n".join(lines)


def _keys(file: Path, start: str) -> list[str]:
    found = re.findall(
        r"^([a-z]\w*): +(.+?)(?:  # (.*))?$", file.read_text(encoding="utf-8"), re.MULTILINE
    )
    return [
        f"  {start + key + '=' + value.replace(', ', ','):<36} {text}".rstrip()
        for key, value, text in found
    ]


def read_keys(arguments: Sequence[str], cls: type[Checked], group: str = "") -> Checked:
    """Return `cls`, a dataclass whose typed fields are a command's keys."""
    return from_keys(cls, key_values(arguments), group)


def key_values(arguments: Sequence[str]) -> Settings:
    """Read keys that are not swept, so that `a,b` is the list `[a,b]`.

    >>> key_values(["seed=1", "ranks=2,4", "curve=[]"])
    {'seed': 1, 'ranks': [2, 4], 'curve': []}
    """
    parser, given = OverridesParser.create(), {}
    for override in read_overrides(arguments, parser):
        values = [None] if override.is_delete() else [o.value() for o in expand(override, parser)]
        given[override.key_or_group] = values[0] if len(values) == 1 else values
    return given


def split_keys(arguments: Sequence[str], *starts: str) -> tuple[list[str], list[str]]:
    """Return the arguments whose keys start in one of these ways, and the others."""
    taken = [argument for argument in arguments if argument.lstrip("+~").startswith(starts)]
    return taken, [argument for argument in arguments if argument not in taken]


def split_paths(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Return the arguments that are paths, which may hold a `=` too, and the `key=value` ones."""
    keys = [argument for argument in arguments if "=" in argument and not _exists(argument)]
    return [Path(argument) for argument in arguments if argument not in keys], keys


def read_overrides(arguments: Sequence[str], parser: OverridesParser) -> list[Override]:
    _check_shapes(arguments)
    return [_read(_with_text_quoted(argument, parser), parser) for argument in arguments]


def expand(override: Override, parser: OverridesParser) -> list[Override]:
    """Return an override for each value that this one sweeps over."""
    if not override.is_sweep_override():
        return [override]
    if not override.is_discrete_sweep():
        raise MinrankError(
            f"{override.input_line} is not a list of values. List them, use range(a,b), or "
            "choose hydra/sweeper=optuna."
        )
    try:
        texts = list(itertools.islice(override.sweep_string_iterator(), MOST_RUNS + 1))
    except (HydraException, ValueError, ArithmeticError) as error:
        raise MinrankError(
            f"{override.input_line} cannot be swept ({first_line(error)}). Correct it."
        ) from error
    check_count(len(texts))
    return [with_value(override, text, parser) for text in texts]


def combinations(axes: Iterable[tuple[str, list[Any]]], sweeping: bool) -> list[tuple[Any, ...]]:
    """Expand a grid. Each key has Python values, or an override for each value.

    >>> combinations({"rank": [1, 2], "seed": [0]}.items(), sweeping=True)
    [(1, 0), (2, 0)]
    """
    axes = list(axes)
    for key, values in axes:
        _check_axis(key, [v.value() if isinstance(v, Override) else v for v in values], sweeping)
    check_count(math.prod(len(values) for _, values in axes))
    return list(itertools.product(*(values for _, values in axes)))


def _check_axis(key: str, values: list[Any], sweeping: bool) -> None:
    require_values(key, values)
    if len(values) > 1 and not sweeping:
        listed = ",".join(map(show, values[:8]))
        raise MinrankError(f"{key}={listed} is a list of values. Add -m to sweep over it.")
    if len(values) > 1 and key.startswith("hydra"):
        raise MinrankError(f"{key} is one for a whole sweep. Give it a single value.")
    # These are checked again with the rest of the run, but only after torch's slow import.
    for value in values if key in ("rank", "seed") else []:
        if value is not None and "${" not in str(value):
            check_value(key, value, Count if key == "rank" else Seed)


def require_values(key: str, values: list[Any]) -> None:
    if not values:
        raise MinrankError(f"{key} has no values to sweep. A range(a,b) stops before b.")


def check_count(runs: int) -> None:
    if runs > MOST_RUNS:
        raise MinrankError(f"The sweep has over {MOST_RUNS:,} runs, which is the limit. Split it.")


def with_value(override: Override, text: str, parser: OverridesParser) -> Override:
    line = f"{override.get_key_element()}={text}"
    if text.isdecimal():  # Hydra's parser would take a minute over the longest range.
        return replace(override, value_type=ValueType.ELEMENT, _value=int(text), input_line=line)
    return _read(line, parser)


def as_text(value: Any) -> str:
    """Write a value so that Hydra reads it back.

    >>> as_text({"a": [1, None, "x y"]})
    "{a:[1,null,'x y']}"
    """
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{as_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(as_text, value))}]"
    if value is None or isinstance(value, int | float):
        return show(value)
    return QuotedString(str(value), Quote.single).with_quotes()


def _check_shapes(arguments: Sequence[str]) -> None:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if re.match(r"\+{0,2}[A-Za-z_][\w./@-]*=|~[\w./]+", argument):
            continue
        if "=" in before and (before.endswith((",", "=")) or argument.startswith(",")):
            raise MinrankError(f"`{before} {argument}` has a space in it. Write {before}{argument}")
        hint = (
            f" If it belongs to the argument before, quote both: '{before} {argument}'"
            if before
            else ""
        )
        raise MinrankError(f"`{argument}` is not of the form key=value.{hint}")


def _read(line: str, parser: OverridesParser) -> Override:
    try:
        # Unlike `parse_override`, this lets `glob` see the config groups.
        return parser.parse_overrides([line])[0]
    except HydraException as error:
        key = line.partition("=")[0]
        # Hydra's grammar has functions, and names the one that was misused.
        if misused := re.search(r"while evaluating .*|Unknown function .*", str(error)):
            raise MinrankError(f"Cannot read {line}: {misused[0]}. Correct it.") from error
        raise MinrankError(
            f"Cannot read {line}. Separate values with single commas, and put text that has "
            f"accents or punctuation in quotes: \"{key}='...'\""
        ) from error


def _with_text_quoted(argument: str, parser: OverridesParser) -> str:
    """Quote a name or a path, if Hydra would not read it as it was typed."""
    element, equals, text = argument.partition("=")
    key = element.lstrip("+")
    if not equals or text == "null" or re.fullmatch(r"""(['"]).*\1""", text):
        return argument
    if key in _ONE_TEXT:
        parts = [text]
    elif _PATH.search(key) and (not text.startswith("[") or _exists(text)):
        parts = text.split(",")
        if not _exists(parts[0]) or _exists(text):
            parts = [text]
    else:
        return argument
    return f"{element}={','.join(p if _reads_as_itself(p, parser) else as_text(p) for p in parts)}"


def _reads_as_itself(text: str, parser: OverridesParser) -> bool:
    try:
        override = parser.parse_override(f"key={text}")
    except HydraException:
        return False
    return not override.is_sweep_override() and override.value() == text


def _exists(text: str) -> bool:
    try:
        return bool(text) and Path(text).expanduser().exists()
    except (OSError, RuntimeError):
        return False
