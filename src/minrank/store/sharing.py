"""What is made for sharing names files, and not the folders above them."""

import re
from pathlib import Path, PurePath
from typing import Any

from minrank.config.catalog import Settings
from minrank.config.run_settings import SHA


def file_keys(settings: Settings) -> list[str]:
    """Return the keys that a task lists in `files`, and any others that hold an absolute path."""
    return [
        key
        for key, value in settings.items()
        if isinstance(value, str) and (key + SHA in settings or _names_folders(value))
    ]


def _names_folders(value: str) -> bool:
    return "/" in value.replace("\\", "/")[1:] and PurePath(value).is_absolute()


def with_file_names(settings: Settings) -> Settings:
    """Return a checkpoint's settings. The model is built again from its own, so those stay whole."""
    return for_sharing(settings) | {k: v for k, v in settings.items() if k.startswith("model.")}


def for_sharing(value: Any) -> Any:
    """Return settings with every path cut to its name, those in a callback's arguments too."""
    if isinstance(value, dict):
        return {key: for_sharing(item) for key, item in value.items()}
    if isinstance(value, list):
        return [for_sharing(item) for item in value]
    return PurePath(value).name if isinstance(value, str) and _names_folders(value) else value


def without_folders(text: str, *runs: Settings) -> str:
    """Cut each absolute path in a message to its last name.

    Outside quotes a space ends a path, except in the folders of the runs' files and the user's.

    >>> without_folders("/a b/c.npz has 1/3 of '/d e/f'", {"path": "/a b/c.npz", "path_sha256": ""})
    "c.npz has 1/3 of 'f'"
    """
    folders = [PurePath(run[key]).parent for run in runs for key in file_keys(run)]
    folders += [Path.cwd(), Path("~").expanduser()]
    known = sorted({str(f) for f in folders if f.is_absolute() and f.name}, key=len, reverse=True)
    root = "|".join([*map(re.escape, known), "[A-Za-z]:", ""])
    quoted = r"""(?<=['"])(?:[A-Za-z]:)?[/\\][^'"\n]*[/\\](?=[^'"\n]*['"])"""
    bare = rf"""(?<![\w:/\\.~<)\]])(?:{root})[/\\]+(?:[^\s/\\'"]+[/\\]+)*(?=[^\s/\\])"""
    return re.sub(f"{quoted}|{bare}", "", text)
