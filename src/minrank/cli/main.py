"""Picks the command, and turns errors into messages and exit codes."""

import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import NoReturn

from minrank.errors import Help, MinrankError, did_you_mean
from minrank.registry import COMMANDS
from minrank.store.provenance import invoked


def main(arguments: Sequence[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_usage())
        return 0
    name, *rest = arguments
    try:
        if name == "--version":
            print(f"minrank {metadata.version('minrank')}")
            return 0
        if name not in COMMANDS:
            raise MinrankError(
                f"There is no command {name}.{did_you_mean(name, COMMANDS)} "
                f"The commands are {', '.join(COMMANDS)}."
            )
        return _dispatch(name, rest)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (MinrankError, OSError) as error:
        if os.environ.get("HYDRA_FULL_ERROR") == "1":
            raise
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + int(getattr(interrupt, "signum", signal.SIGINT))


def run(arguments: Sequence[str] | None = None) -> NoReturn:
    """The entry point of a process."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    # Importing torch makes half a million objects that live on. Scanning them again and again as they
    # come, and once more at exit, takes over a second.
    gc.set_threshold(100_000)
    code = main(sys.argv[1:] if arguments is None else arguments)
    gc.freeze()
    sys.exit(code)


def _dispatch(name: str, arguments: Sequence[str]) -> int:
    try:
        with invoked([name, *arguments]):
            return int(import_module(COMMANDS[name].module).main(arguments))
    except Help as text:
        print(text)
        return 0


def _usage() -> str:
    commands = "\n".join(f"  {name:<10} {command.summary}" for name, command in COMMANDS.items())
    return (
        "minrank: what is the smallest attention rank that solves my task?\n\n"
        f"usage: minrank COMMAND [key=value ...]\n\n{commands}\n\n"
        "example: minrank train -m model=softmax task=teacher rank=1,2,4,8\n"
        "`minrank COMMAND --help` lists a command's keys."
    )
