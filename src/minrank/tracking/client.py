"""The process that talks to W&B. `standby.py` starts it.

It follows the folder until it reads a line, then publishes the rest and ends. It reports progress
as JSON lines. The purpose is `follow` beside a command that makes results, `offline` to keep what
is unpublished on disk, or `sync` to upload that.
"""

import os
import sys
import threading
from pathlib import Path

import wandb
from filelock import FileLock
from wandb.sdk.lib.wbauth import authenticate_session

from minrank.errors import MinrankError, first_line
from minrank.registry import open_results
from minrank.store.out import OutFolder
from minrank.tracking.publisher import kill_descendants
from minrank.tracking.uploads import Uploads, say

_POLL_SECONDS = 0.3


def _mode(purpose: str) -> str:
    """WANDB_MODE wins, then `wandb offline`, then whether there is a login."""
    settings = wandb.setup().settings
    if settings.mode == "disabled":
        return "disabled"
    if purpose == "offline" or settings.mode in ("offline", "dryrun"):
        return "offline"
    if authenticate_session(host=settings.base_url, source="minrank", prompt=False):
        return "online"
    if os.environ.get("WANDB_MODE"):
        raise MinrankError("you are not logged in. Run `wandb login`")
    return "offline"


def _listen(finish: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 64):
        finish.set()
    _end()


def _end() -> None:
    kill_descendants(os.getpid())
    os._exit(0)


def _publish(uploads: Uploads, purpose: str, finish: threading.Event) -> None:
    uploads.purpose = purpose
    # The command's patience with the server starts here, after the imports.
    say(mode=uploads.mode)
    while not finish.wait(_POLL_SECONDS):
        uploads.follow()
    uploads.follow()
    uploads.finish()
    uploads.wait()
    # This would wait for a run that was opened and then failed.
    if not uploads.failed:
        wandb.teardown()


def main(out: str, purpose: str) -> None:
    finish = threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()
    try:
        folder = OutFolder(Path(out))
        mode = _mode(purpose)
        if mode == "disabled":
            say(mode=mode)
        else:
            with FileLock(folder.wandb / ".lock", timeout=10):
                _publish(open_results(folder).uploads(mode), purpose, finish)
        say(done=True)
    except Exception as error:
        say(problem=first_line(error), done=True)
    _end()
