"""minrank dashboard [DIR] [port=N]

Browse every sweep, search and audit under DIR (by default outputs) on a local page. It needs no
network and listens only on 127.0.0.1. From a cluster: ssh -L 8765:127.0.0.1:8765 HOST

Open the address that it prints, which holds a token. MINRANK_TOKEN sets that token, for scripts.

keys:
  port=8765   0 takes any free port

example:
  minrank dashboard outputs port=8000
"""

import logging
import os
import secrets
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from pydantic import Field
from werkzeug.serving import make_server

from minrank.config.arguments import Flags, read_keys, split_paths
from minrank.dashboard.app import make_app
from minrank.errors import MinrankError
from minrank.render import vega

_HOST = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class DashboardKeys:
    port: Annotated[int, Field(ge=0, le=65535)] = 8765


def main(arguments: Sequence[str]) -> int:
    folders, options = split_paths(Flags("dashboard", __doc__).read(arguments).arguments)
    port = read_keys(options, DashboardKeys).port
    if len(folders) > 1:
        raise MinrankError("Give one folder. The dashboard lists everything under it.")
    root = Path(folders[0] if folders else "outputs").expanduser()
    if not folders and not root.is_dir():
        raise MinrankError(
            "There is no outputs folder here. Go to where you ran minrank, or name the folder of "
            "your results: minrank dashboard DIR"
        )
    token = os.environ.get("MINRANK_TOKEN") or secrets.token_hex(24)
    app = make_app(root, token)
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise MinrankError(
            f"Port {port} is in use or not allowed. Choose another with port=N."
        ) from error
    vega.prefetch()
    # It logs each address, and the whole line of a malformed request, which may hold the token.
    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    with listener:
        address = f"http://{_HOST}:{listener.getsockname()[1]}/?{urlencode({'token': token})}"
        print(f"Showing {root} at {address} (Ctrl-C stops it)")
        make_server(_HOST, port, app, threaded=True, fd=listener.fileno()).serve_forever()
    return 0
