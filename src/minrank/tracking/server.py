"""Asks the W&B server which ids are free, and says why when it does not answer.

`wandb.init` alone would overwrite another folder's run of the same settings, ask for minutes about
an id that was deleted, and blame the login for any refusal.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import wandb

# No public error has the status of the answer, so pyproject.toml bounds W&B's version.
from wandb.sdk.lib.service.service_connection import WandbApiFailedError

from minrank.errors import MinrankError, first_line

_T = TypeVar("_T")

_LONGEST_PAUSE_SECONDS = 30.0
_CONFLICT, _GONE = 409, 410
_ADVICE = {
    401: "Run `wandb login --relogin`",
    403: "Check that your account may write to logger.entity and logger.project",
    404: "Check logger.entity",
}


@dataclass(frozen=True)
class Destination:
    project: str
    entity: str | None = None
    tags: list[str] = field(default_factory=list, compare=False)


def choose_mode(*, offline: bool) -> str:
    """WANDB_MODE wins, then `wandb offline`, then whether there is a login."""
    mode = wandb.setup().settings.mode
    if mode == "disabled":
        return "disabled"
    if offline or mode in ("offline", "dryrun"):
        return "offline"
    if wandb.login(relogin=False, prompt=False, verify=False):
        return "online"
    if os.environ.get("WANDB_MODE"):
        raise MinrankError("you are not logged in. Run `wandb login`")
    return "offline"


class _Refusal(MinrankError):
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
        except _Refusal as refusal:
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
            except _Refusal as refusal:
                if refusal.status == _GONE or "deleted" in refusal.reason:
                    break
                if refusal.status != _CONFLICT:
                    raise
                time.sleep(0.5)
        return False

    def _ask(self, request: Callable[[wandb.Api], _T]) -> _T:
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
                    raise _Refusal(status, str(failure)) from error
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
