"""Lists keys and choices from the YAML files, whose comments are their documentation."""

import re
from collections.abc import Sequence
from pathlib import Path

from minrank.config.catalog import CONF, choices, prefix


def list_keys(groups: Sequence[str], folders: Sequence[Path], *, top_level: bool = True) -> str:
    lines = ["keys:", *_keys(CONF / "config.yaml", "")] if top_level else []
    for group in groups:
        plus = "+" * (group == "experiment")
        lines += ["", f"{plus}{group}={'|'.join(choices(group, folders))}"]
        listed: set[str] = set()
        for name in sorted(choices(group, folders), key=lambda name: name != "default"):
            files = [
                file
                for folder in (CONF, *folders)
                if (file := folder / group / f"{name}.yaml").exists()
            ]
            if not files:
                continue
            title = re.search(r"^# (?!@)(.*)", files[0].read_text(encoding="utf-8"), re.MULTILINE)
            keys = (
                []
                if plus
                else [line for line in _keys(files[0], prefix(group)) if line not in listed]
            )
            listed.update(keys)
            lines += [
                f"  {name}{': ' + title[1] if title else ''}",
                *(f"  {line}" for line in keys),
            ]
    return "\n".join(lines)


def _keys(file: Path, start: str) -> list[str]:
    found = re.findall(
        r"^([a-z]\w*): +(.+?)(?:  # (.*))?$", file.read_text(encoding="utf-8"), re.MULTILINE
    )
    return [
        f"  {start + key + '=' + value.replace(', ', ','):<36} {text}".rstrip()
        for key, value, text in found
    ]
