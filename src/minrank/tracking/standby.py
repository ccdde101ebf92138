"""Starts the W&B client before its folder is known: `python -m minrank.tracking.standby [KIND]`.

It imports what that kind of result needs, and then waits for its orders, as one line of JSON.
"""

import json
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from minrank.limits import importing_libraries
from minrank.registry import KINDS


def main(kind: str | None = None) -> None:
    # An import that fails here fails again below, once there is a log for its traceback.
    with suppress(Exception), importing_libraries():
        import_module("minrank.tracking.client")
        if kind:
            resolve_name(KINDS[kind])
    # Unbuffered, since the client reads the lines after this one.
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stdin:
        line = stdin.readline()
    if not line:
        return
    orders = json.loads(line)
    with Path(orders["log"]).open("ab") as log:
        os.dup2(log.fileno(), sys.stderr.fileno())
    os.chdir(orders["working_folder"])
    os.environ.clear()
    os.environ.update(orders["environment"])

    from minrank.tracking import client

    client.main(orders["out"], orders["purpose"])


if __name__ == "__main__":
    main(*sys.argv[1:])
