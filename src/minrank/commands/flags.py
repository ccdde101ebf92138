"""The flags that commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from minrank.errors import MinrankError


class Help(Exception):
    """Ends a command whose help was asked for. The message is the help."""


class Flags(argparse.ArgumentParser):
    """Flags may stand anywhere among the `key=value` arguments."""

    def __init__(
        self, command: str, usage: str, *, groups: Sequence[str] = (), top_level: bool = True
    ) -> None:
        """A command with config `groups` takes Hydra's flags too, and its help lists their keys."""
        self.text, self.groups, self.top_level = usage, groups, top_level
        super().__init__(prog=f"minrank {command}", add_help=False, allow_abbrev=False)
        self.add_argument("arguments", nargs="*")
        self.add_argument("-h", "--help", action="store_true")
        if groups:
            self.add_argument("-m", "--multirun", action="store_true")
            self.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
            self.add_argument("--resolve", action="store_true")
            self.add_argument("-cd", "--config-dir", type=Path, action="append", default=[])

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        flags = self.parse_intermixed_args(arguments)
        if not flags.help:
            return flags
        if not self.groups:
            raise Help(f"usage: {self.text}")
        from minrank.commands.help import list_keys

        keys = list_keys(self.groups, flags.config_dir, top_level=self.top_level)
        raise Help(f"usage: {self.text}\n{keys.lstrip()}")

    def error(self, message: str) -> NoReturn:
        raise MinrankError(f"{message}. See `{self.prog} --help`.")
