"""Runs the lines that minrank offers. A real shell reads them, and the commands run in this process."""

import contextlib
import html
import re
import subprocess
from pathlib import Path

from minrank.cli.main import main

_RECORDING = """minrank() { printf '%s\\0' "$PWD" "$@"; printf '\\1'; }; """


def run_as_printed(line, folder="."):
    """Return the exit code of the line's last command."""
    done = subprocess.run(
        ["sh", "-c", _RECORDING + line], cwd=folder, capture_output=True, check=True
    )
    for call in done.stdout.decode().split("\0\1")[:-1]:
        working_folder, *arguments = call.split("\0")
        with contextlib.chdir(working_folder):
            code = main(arguments)
    return code


def in_terminal(printed):
    """Return the command that was offered, or None."""
    return next(iter(re.findall(r"run this:\n  (.*)", printed)), None)


def on_page(text):
    return next(map(html.unescape, re.findall(r'<code id="resume">(.*?)</code>', text)), None)


def in_report(out="out"):
    return on_page(Path(out, "report.html").read_text(encoding="utf-8"))
