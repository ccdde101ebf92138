"""What is made for sharing names files, and not the folders above them."""

import re
from pathlib import Path, PurePath

from minrank.config.catalog import Settings
from minrank.config.run_settings import SHA


def file_keys(settings: Settings) -> list[str]:
    return [key for key, value in settings.items() if key + SHA in settings and value]


def with_file_names(settings: Settings) -> Settings:
    """Return the settings with each file's path cut to its name. Its hash still tells it apart."""
    return settings | {key: PurePath(settings[key]).name for key in file_keys(settings)}


def without_folders(text: str, settings: Settings) -> str:
    """Cut each absolute path in a message to its last name.

    Outside quotes a space ends a path, except in the folders of the settings' files and the user's.

    >>> without_folders("/a b/c.npz has 1/3 of '/d e/f'", {"path": "/a b/c.npz", "path_sha256": ""})
    "c.npz has 1/3 of 'f'"
    """
    folders = [PurePath(settings[key]).parent for key in file_keys(settings)]
    folders += [Path.cwd(), Path("~").expanduser()]
    known = sorted((str(f) for f in folders if f.is_absolute() and f.name), key=len, reverse=True)
    root = "|".join([*map(re.escape, known), "[A-Za-z]:", ""])
    quoted = r"""(?<=['"])(?:[A-Za-z]:)?[/\\][^'"\n]*[/\\](?=[^'"\n]*['"])"""
    bare = rf"""(?<![\w:/\\.~<)\]])(?:{root})[/\\]+(?:[^\s/\\'"]+[/\\]+)*(?=[^\s/\\])"""
    return re.sub(f"{quoted}|{bare}", "", text)
