"""The JavaScript that lets a page draw its charts offline.

Bundling it takes about two seconds, so it is cached, and `prefetch` can fill the cache while a
command is busy with something else.
"""

import os
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from platformdirs import user_cache_path

from minrank.errors import WriteError
from minrank.store.files import write_atomic

_fetchers: list[subprocess.Popen[bytes]] = []


def prefetch() -> None:
    if not _fetchers and not _cache_file().exists():
        quiet = subprocess.DEVNULL
        with suppress(OSError):
            command = [sys.executable, "-P", "-m", __name__]
            _fetchers.append(subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet))


@cache
def bundle() -> str:
    for fetcher in _fetchers:
        with suppress(subprocess.TimeoutExpired):
            fetcher.wait(timeout=30)
    with suppress(OSError, ValueError):
        return _cache_file().read_text(encoding="utf-8")
    import vl_convert

    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    script = script.replace("</script", r"<\/script")
    with suppress(WriteError):
        write_atomic(_cache_file(), script)
    return script


def _cache_file() -> Path:
    return user_cache_path("minrank") / f"vega-{metadata.version('vl-convert-python')}.js"


if __name__ == "__main__":
    # The command needs its cores now, and the bundle only at its end.
    if sys.platform != "win32":
        os.nice(5)
    bundle()
