"""The process that talks to W&B: `python -m minrank.tracking.client KIND`. `publisher.py` starts it.

It imports what that kind of result needs, and waits for its `Orders` as one line of JSON. It then
follows the folder until a second line, publishes the rest and ends. It reports as JSON lines.
"""

import json
import os
import sys
import threading
from pathlib import Path
from pkgutil import resolve_name

from filelock import FileLock
from pydantic import TypeAdapter

from minrank.errors import first_line
from minrank.limits import importing_libraries
from minrank.registry import KINDS
from minrank.store.out import OutFolder
from minrank.tracking.publisher import Orders, kill_descendants


def main(kind: str) -> None:
    with importing_libraries():
        from minrank.render.results import open_results
        from minrank.tracking.server import choose_mode
        from minrank.tracking.uploads import say

        if kind:
            resolve_name(resolve_name(KINDS[kind]).uploads)
    # Unbuffered, since `_listen` reads what follows this line.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        if not (line := stdin.readline()):
            return
    orders = TypeAdapter(Orders).validate_python(json.loads(line))
    os.chdir(orders.working_folder)
    os.environ.clear()
    os.environ.update(orders.environment)
    finish = threading.Event()
    threading.Thread(target=_listen, args=(finish,), daemon=True).start()
    try:
        folder = OutFolder(Path(orders.out))
        if (mode := choose_mode(offline=orders.purpose == "offline")) == "disabled":
            say(mode=mode)
        else:
            with FileLock(folder.wandb / ".lock", timeout=10):
                results = open_results(folder)
                resolve_name(results.uploads)(results, orders, mode).publish(finish)
        say(done=True)
    except Exception as error:
        say(problem=first_line(error), done=True)
    _end()


def _listen(finish: threading.Event) -> None:
    """The end of the input means that the command has died."""
    while os.read(sys.stdin.fileno(), 64):
        finish.set()
    _end()


def _end() -> None:
    kill_descendants(os.getpid())
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
