"""The command that moves a result on: one that worked in its folder before, with some keys changed."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from minrank.config.catalog import Settings
from minrank.config.schema import show
from minrank.store.provenance import Invocation


@dataclass(frozen=True)
class Repeat:
    command: Invocation | None
    """None is a call from Python."""
    changes: Settings = field(default_factory=dict)
    """A list of values is swept, and a tuple is one key's several values."""

    def line(self, out: str) -> str:
        """`out` is already quoted for a shell.

        >>> Repeat(Invocation(["train", "out=old", "+rank=1"], "/"), {"rank": [2, 3]}).line("new")
        'minrank train -m rank=2,3 out=new'
        """
        assert self.command is not None
        name, *typed = self.command.arguments
        replaced = tuple(f"{key}=" for key in (*self.changes, "out"))
        kept = [word for word in typed if not word.lstrip("+~").startswith(replaced)]
        is_swept = any(isinstance(own, list) and own[1:] for own in self.changes.values())
        flags = ["-m"] if is_swept and not {"-m", "--multirun"} & {*kept} else []
        changed = [f"{key}={_as_typed(value)}" for key, value in self.changes.items()]
        return f"{shlex.join(['minrank', name, *flags, *kept, *changed])} out={out}"

    def in_python(self, out: str) -> str:
        """Return the arguments that a call needs.

        >>> Repeat(None, {"rank": [2], "find.seeds": 8}).in_python("a")
        "out='a', rank=[2] and settings={'find.seeds': 8}"
        """
        dotted = {key: value for key, value in self.changes.items() if "." in key}
        named = {"out": out} | {k: v for k, v in self.changes.items() if k not in dotted}
        named |= {"settings": dotted} if dotted else {}
        *others, last = (f"{key}={value!r}" for key, value in named.items())
        return " and ".join(filter(None, [", ".join(others), last]))

    @property
    def names_folders(self) -> bool:
        arguments = self.command.arguments if self.command else []
        words = (word for word in arguments if not word.lstrip("+").startswith("out="))
        values = [*(word.split("=", 1)[-1] for word in words), *map(str, self.changes.values())]
        return any("/" in value or "\\" in value for value in values)


def _as_typed(value: object) -> str:
    if isinstance(value, tuple):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if not isinstance(value, list):
        return show(value)
    is_range = len(value) > 4 and value == list(range(len(value)))
    return f"range({len(value)})" if is_range else ",".join(map(show, value))


@dataclass(frozen=True)
class Instruction:
    text: str
    command: str = ""
    """A line for a shell."""

    def __str__(self) -> str:
        return f"{self.text}\n  {self.command}" if self.command else self.text


def _in_the_terminal(purpose: str) -> Instruction:
    why = "This prints the command, which names folders that a report leaves out:"
    return Instruction(f"{purpose}, go to this report's folder. {why}", "minrank report .")


@dataclass(frozen=True)
class NextStep:
    purpose: str
    """Such as "To resume it"."""
    out: Path
    repeats: Sequence[Repeat]
    inside: str = ""
    """A folder in `out` for the command's results, where they are of another kind."""

    def __str__(self) -> str:
        return str(self.instruction(Path.cwd()))

    def instruction(self, working_folder: Path | None = None) -> Instruction:
        """With no `working_folder`, the command runs from any."""
        parts = []
        for repeat in (own for own in self.repeats if own.command):
            assert repeat.command is not None
            folder = Path(repeat.command.folder)
            # One that is gone held the results too, before they were moved.
            if folder != working_folder and folder.is_dir():
                parts.append(f"cd {shlex.quote(str(folder))}")
                working_folder = folder
            is_inside = working_folder and self.out.is_relative_to(working_folder)
            out = self.out.relative_to(working_folder or "") if is_inside else self.out
            parts.append(repeat.line(shlex.quote(str(out / self.inside))))
        return self._saying(" && ".join(parts), str(self.out))

    def shared_instruction(self) -> Instruction:
        """For a file in `out` that goes to other people, and so names no folder above it."""
        typed = [(repeat, Path(repeat.command.folder)) for repeat in self.repeats if repeat.command]
        if any(repeat.names_folders for repeat in self.repeats) and not typed:
            return _in_the_terminal(self.purpose)
        if not typed:
            return self._saying("", self.out.name)
        folder = typed[0][1]
        if not self.out.is_relative_to(folder) or any(
            repeat.names_folders or own != folder for repeat, own in typed
        ):
            return _in_the_terminal(self.purpose)
        out = f"$OLDPWD/{self.inside}".removesuffix("/")
        up = "/".join(".." for _ in self.out.relative_to(folder).parts) or "."
        line = " && ".join([f"cd {up}", *(repeat.line(f'"{out}"') for repeat, _ in typed)])
        return self._saying(line, self.out.name, " in this report's folder")

    def _saying(self, command: str, out: str, where: str = "") -> Instruction:
        calls = dict.fromkeys(own.in_python(out) for own in self.repeats if not own.command)
        ways = [f"repeat the Python call with {arguments}" for arguments in calls]
        ways += [f"run this{where}:"] if command else []
        return Instruction(
            f"{self.purpose}, {', and '.join(ways)}{'' if command else '.'}", command
        )
