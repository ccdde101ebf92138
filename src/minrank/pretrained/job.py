"""The steps that an audit and a shrink take alike, from checking their arguments to publishing."""

import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, fields, replace
from itertools import count
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, TypeVar, cast

from tqdm import tqdm

from minrank.config.schema import check_value, from_keys
from minrank.data.textfile import TextFile
from minrank.errors import MinrankError, counted
from minrank.pretrained.files import PretrainedFolder, PretrainedSettings, Row
from minrank.pretrained.loading import (
    Vet,
    find_device,
    full_precision,
    load,
    naming_memory,
    quietly,
    transformers,
)
from minrank.pretrained.model import LoadedModel
from minrank.pretrained.windows import TextWindows
from minrank.render import vega
from minrank.render.results import open_results
from minrank.store.out import OutFolder, PathName, nearby, out_path
from minrank.store.provenance import provenance
from minrank.tracking.loggers import CsvLogger, WandbLogger
from minrank.tracking.publisher import Publisher
from minrank.training.devices import using_only

AnyLogger = WandbLogger | CsvLogger
AnySettings = TypeVar("AnySettings", bound=PretrainedSettings)
Checked = TypeVar("Checked")
AnyFolder = TypeVar("AnyFolder", bound=PretrainedFolder)

_CONTEXT = 256
_QUIET_SECONDS = 30.0


class PretrainedJob:
    """One call of `audit_model` or `shrink_model`."""

    def __init__(
        self, checkpoint: object, out: PathName | None, logger: str | AnyLogger, progress: bool
    ) -> None:
        if not isinstance(checkpoint, str | PathLike):
            raise MinrankError(
                "checkpoint must be a name or a folder. Save a loaded model and its tokenizer with "
                "save_pretrained, and give that folder."
            )
        if not isinstance(logger, AnyLogger) and logger not in ("wandb", "csv"):
            raise MinrankError(f"logger={logger} is not supported. Use wandb or csv.")
        self.checkpoint, self.out = str(fspath(checkpoint)), out_path(out)
        self.logger = WandbLogger() if logger == "wandb" else logger
        self.progress_bar, self.stack = StageBar(progress), ExitStack()

    @contextmanager
    def working(self) -> Iterator[None]:
        """The scratch files and the lock that follow last as long as this block."""
        vega.prefetch()
        with closing(self.progress_bar), naming_memory(self.checkpoint), self.stack:
            yield

    @contextmanager
    def loading(self, settings: PretrainedSettings, vet: Vet | None = None) -> Iterator[None]:
        """Load a language model, and work on it."""
        with quietly(), self.working(), full_precision(), using_only(find_device(settings.device)):
            self.loaded, self.tokenizer = load(
                self.checkpoint, settings.device, settings.dtype, vet
            )
            yield

    def windows(self, file: TextFile, context: int, tokens: int | None, seed: int) -> TextWindows:
        store = self.stack.enter_context(TemporaryFile())  # noqa: SIM115
        return TextWindows(
            file, self.loaded, self.tokenizer, store, context=context, tokens=tokens, seed=seed
        )

    def take_folder(self, kind: type[AnyFolder]) -> AnyFolder:
        """Make `out` or open it, and lock it."""
        folder = kind(OutFolder.create(self.out, kind.kind, kind.kind, kind.contents).path)
        self.stack.enter_context(folder.locked(self.progress_bar.say))
        return folder

    def write_manifest(self, folder: PretrainedFolder) -> None:
        uses_wandb = isinstance(self.logger, WandbLogger)
        folder.write_manifest(folder.kind, asdict(cast(Any, self.logger)) if uses_wandb else None)

    def finish(self, folder: PretrainedFolder, answer: str) -> None:
        """Print the answer, and publish the folder."""
        if self.progress_bar.shown:
            if step := open_results(folder).next_step():
                answer += f"\n\n{step}"
            print(f"\n{answer}\n\nReport: {nearby(folder.report)}")
        with closing(Publisher(folder)) as publisher:
            publisher.finish(self.progress_bar.say)


def checked(kind: type[Checked], arguments: dict[str, Any]) -> Checked:
    """Build the settings from those of a function's `arguments` that they name."""
    given = {field.name: arguments[field.name] for field in fields(cast(Any, kind))}
    lists = {
        k: list(v) for k, v in given.items() if isinstance(v, Iterable) and not isinstance(v, str)
    }
    names = {"device": str(given["device"]), "dtype": str(given["dtype"]).removeprefix("torch.")}
    return from_keys(kind, given | lists | names)


def settled(settings: AnySettings, loaded: LoadedModel) -> AnySettings:
    """Fill in what follows from the model, and refuse a context that it or the tokens rule out."""
    longest, tokens = loaded.longest_context, settings.tokens
    context = settings.context or min(_CONTEXT, longest)
    if context > longest:
        raise MinrankError(
            f"context={context} is more than the {longest} positions of {loaded.name}. Lower it."
        )
    if tokens is not None and tokens < 4 * context:
        raise MinrankError(
            f"tokens={tokens} is too few for four windows of context={context}. "
            f"Raise it to {4 * context} or more, or lower context."
        )
    dtype: Any = str(loaded.model.dtype).removeprefix("torch.")
    return replace(settings, context=context, device=str(loaded.model.device), dtype=dtype)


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


def describe_file(name: str, file: TextFile) -> Row:
    read = {"encoding": file.encoding, "field": file.field, "characters": file.characters}
    return {"name": name, "path": str(file.path.absolute())} | read


def origin() -> Row:
    """Return the versions and the commit of the code that is running."""
    found = provenance()
    return found | {"versions": found["versions"] | {"transformers": transformers().__version__}}


def refuse_another_model(folder: PretrainedFolder, held: Row, model: Row) -> None:
    """New weights under the same name may take a folder over, and so may a model that was moved."""
    if all(held.get(key) != model[key] for key in ("checkpoint", "sha256")):
        kind = "an audit" if folder.kind == "audit" else "a shrink"
        raise MinrankError(
            f"{folder.path} holds {kind} of {held.get('checkpoint')}. Choose another out."
        )


class StageBar:
    """A bar on a terminal, and plain lines elsewhere."""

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
