"""Asks the W&B server which ids are free, and says why when it does not answer."""

import struct
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypeVar

import wandb
from pydantic import TypeAdapter
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from minrank.errors import MinrankError, first_line
from minrank.store.files import DamagedFile, read_json, write_json
from minrank.store.out import OutFolder

_FILE_HEADER_BYTES = 7
_RECORD_HEADER = struct.Struct("<IHB")


@dataclass(frozen=True)
class Destination:
    project: str
    entity: str | None = None
    tags: list[str] = field(default_factory=list, compare=False)


@dataclass(frozen=True, kw_only=True)
class Entry:
    digest: str | None = None
    """A hash of what was published. None until all of it was taken."""
    destination: Destination | None = None
    id: str | None = None
    """The id that this folder took on the server. None if the run has only been offline."""


_ENTRY = TypeAdapter(Entry)


def read_entry(folder: OutFolder, key: str) -> Entry | None:
    try:
        entry = _ENTRY.validate_python(read_json(_file(folder, key)))
    except (DamagedFile, ValueError):
        return None
    if entry.destination is None:
        return Entry(digest=entry.digest, destination=_logged_destination(folder, key))
    return entry


def write_entry(folder: OutFolder, key: str, entry: Entry) -> None:
    write_json(_file(folder, key), asdict(entry))


def run_folders(folder: OutFolder, wandb_id: str) -> list[Path]:
    """Return the client's own folders for a run, online or offline."""
    return list(folder.wandb.glob(f"*run-*-{wandb_id}"))


def _file(folder: OutFolder, key: str) -> Path:
    return folder.wandb / "published" / f"{key}.json"


def _logged_destination(folder: OutFolder, key: str) -> Destination | None:
    """Format 1 did not note where a run went, but the first records of the client's log do."""
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    for run in run_folders(folder, key):
        with (
            suppress(OSError, struct.error, DecodeError),
            (run / f"run-{key}.wandb").open("rb") as log,
        ):
            log.seek(_FILE_HEADER_BYTES)
            while True:
                _, size, _ = _RECORD_HEADER.unpack(log.read(_RECORD_HEADER.size))
                if (found := Record.FromString(log.read(size)).run).project:
                    return Destination(found.project, found.entity or None, list(found.tags))
    return None


T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 30.0
_CONFLICT, _GONE = 409, 410
_ADVICE = {
    401: "Run `wandb login --relogin`",
    403: "Check that your account may write to logger.entity and logger.project",
    404: "Check logger.entity",
}


class Refused(MinrankError):
    """Asking again would not help."""

    def __init__(self, status: int, reason: str) -> None:
        advice = f". {_ADVICE[status]}" if status in _ADVICE else ""
        super().__init__(f"the server answered {status}: {reason}{advice}")
        self.status, self.reason = status, reason


class Server:
    """`report` is given the reason each time that a request fails and is about to be repeated."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._api: wandb.Api | None = None
        self._connecting = threading.Lock()

    def group_of(self, destination: Destination, run_id: str) -> str | None:
        """Return a run's group, "" if it has none, or None if there is no such run."""

        def look_up(api: wandb.Api) -> str | None:
            entity = destination.entity or api.default_entity
            try:
                return str(api.run(f"{entity}/{destination.project}/{run_id}").group or "")
            except wandb.errors.CommError as error:
                if "Could not find run" in str(error):
                    return None
                raise

        try:
            return self._ask(look_up)
        except Refused as refusal:
            if refusal.status in (404, _GONE):
                return None
            raise

    def claim(self, destination: Destination, run_id: str) -> bool:
        """Create a run unless it exists. Return False if it was deleted, which bars its id for ever.

        `wandb.init` would take that answer for a passing fault, and ask again for minutes.
        """

        def create(api: wandb.Api) -> None:
            api.create_run(run_id=run_id, project=destination.project, entity=destination.entity)

        # Runs that create their project at the same moment can also conflict, once.
        for _ in range(2):
            try:
                self._ask(create)
                return True
            except Refused as refusal:
                if refusal.status == _GONE or "deleted" in refusal.reason:
                    break
                if refusal.status != _CONFLICT:
                    raise
                time.sleep(0.5)
        return False

    def _ask(self, request: Callable[[wandb.Api], T]) -> T:
        pause = 1.0
        while True:
            try:
                return request(self._connected())
            except Exception as error:
                failure = _failed_request(error)
                if failure is None:
                    raise
                status = getattr(failure.response, "http_status", 0)
                if 400 <= status < 500 and status not in (408, 429):
                    raise Refused(status, str(failure)) from error
                if failure.response is not None:
                    self._report(first_line(MinrankError(failure))[:300])
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _connected(self) -> wandb.Api:
        with self._connecting:
            if self._api is None:
                # The client's own retries would hide the reason. Runs keep theirs.
                settings = wandb.setup().settings
                before = settings.x_graphql_retry_max, settings.x_graphql_retry_wait_min_seconds
                settings.x_graphql_retry_max, settings.x_graphql_retry_wait_min_seconds = 1, 0.1
                try:
                    self._api = wandb.Api()
                finally:
                    settings.x_graphql_retry_max, settings.x_graphql_retry_wait_min_seconds = before
            return self._api


def _failed_request(error: BaseException | None) -> WandbApiFailedError | None:
    """The client wraps a failed request in errors that blame the login, whatever the cause."""
    while error is not None and not isinstance(error, WandbApiFailedError):
        error = error.__cause__ or error.__context__
    return error
