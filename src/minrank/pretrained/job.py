"""Shows how far an audit or a shrink has come: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Iterable
from itertools import count
from os import PathLike, fspath
from pathlib import Path

from tqdm import tqdm

from minrank.config.schema import check_value
from minrank.data.textfile import TextFile
from minrank.errors import MinrankError, counted
from minrank.pretrained.model import AuditedModel
from minrank.store.out import PathName
from minrank.tracking.loggers import CsvLogger, WandbLogger

_QUIET_SECONDS = 30.0


class ProgressBar:
    def __init__(self, shown: bool) -> None:
        self.shown, self.title = shown, ""
        self._bar: tqdm | None = None
        self._name, self._done, self._total, self._spoke = "", 0, 0, 0.0

    def say(self, text: str) -> None:
        self._spoke = time.monotonic()
        if self.shown:
            tqdm.write(text, file=sys.stderr)

    def stage(self, name: str, total: int, unit: str = "window") -> None:
        self.close()
        self._name, self._done, self._total = f"{self.title}: {name}", 0, total
        if self.shown and sys.stderr.isatty():
            self._bar = tqdm(desc=self._name, total=total, unit=unit, leave=False)
        else:
            self.say(f"{self._name} ({counted(total, unit)})")

    def advance(self, count: int) -> None:
        self._done += count
        # A search knows its length only roughly.
        self._total = max(self._total, self._done)
        if self._bar is not None:
            self._bar.total = self._total
            self._bar.update(count)
        elif time.monotonic() - self._spoke > _QUIET_SECONDS:
            self.say(f"{self._name} {self._done / self._total:.0%}")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


Logger = WandbLogger | CsvLogger

_CONTEXT = 256


def checkpoint_name(checkpoint: object) -> str:
    if not isinstance(checkpoint, str | PathLike):
        raise MinrankError(
            "checkpoint must be a name or a folder. Save a loaded model and its tokenizer with "
            "save_pretrained, and give that folder."
        )
    return str(fspath(checkpoint))


def logger_of(logger: str | Logger) -> Logger:
    if isinstance(logger, Logger):
        return logger
    if logger not in ("wandb", "csv"):
        raise MinrankError(f"logger={logger} is not supported. Use wandb or csv.")
    return WandbLogger() if logger == "wandb" else CsvLogger()


def open_texts(
    given: PathName | Iterable[PathName], encoding: str | None, field: str | None, key: str = "text"
) -> dict[str, TextFile]:
    """Name each file by as few of its last parts as tell the files apart."""
    names = [given] if isinstance(given, str | PathLike) else list(given)
    if not names or not all(map(fspath, names)):
        problem = "is needed" if key == "text" else "is empty"
        raise MinrankError(f"{key} {problem}. Add {key}=FILE to the settings.")
    encoding = check_value("encoding", encoding, str | None)
    field = check_value("text_field", field, str | None)
    paths = list(dict.fromkeys(map(Path, names)))
    parts = next(n for n in count(1) if len({path.parts[-n:] for path in paths}) == len(paths))
    return {str(Path(*path.parts[-parts:])): TextFile.open(path, encoding, field) for path in paths}


def context_of(audited: AuditedModel, context: int | None, tokens: int | None) -> int:
    """Return the length of a window, if the model and the number of tokens allow it."""
    longest = audited.longest_context
    context = context or min(_CONTEXT, longest)
    if context > longest:
        raise MinrankError(
            f"context={context} is more than the {longest} positions of {audited.name}. Lower it."
        )
    if tokens is not None and tokens < 4 * context:
        raise MinrankError(
            f"tokens={tokens} is too few for four windows of context={context}. "
            f"Raise it to {4 * context} or more, or lower context."
        )
    return context
