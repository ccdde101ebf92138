"""The flags that commands share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from minrank.errors import MinrankError


class Flags(argparse.ArgumentParser):
    """Flags may stand anywhere among the `key=value` arguments."""

    def __init__(self, command: str, *, composes: bool = False) -> None:
        super().__init__(prog=f"minrank {command}", add_help=False, allow_abbrev=False)
        self.add_argument("arguments", nargs="*")
        self.add_argument("-h", "--help", action="store_true")
        if composes:
            self.add_argument("-m", "--multirun", action="store_true")
            self.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
            self.add_argument("--resolve", action="store_true")
            self.add_argument("-cd", "--config-dir", type=Path, action="append", default=[])

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        return self.parse_intermixed_args(arguments)

    def error(self, message: str) -> NoReturn:
        raise MinrankError(f"{message}. See `{self.prog} --help`.")
