"""Records the commit in a built package, so that its results can name it."""

import subprocess
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RecordCommit(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable" or not Path(self.root, ".git").exists():
            return
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        try:
            commit = subprocess.check_output(command, cwd=self.root, stderr=subprocess.DEVNULL)
        except (OSError, subprocess.CalledProcessError):
            return
        self.scratch = tempfile.TemporaryDirectory()
        file = Path(self.scratch.name, "COMMIT")
        file.write_bytes(commit)
        inside = "minrank/COMMIT" if self.target_name == "wheel" else "src/minrank/COMMIT"
        build_data["force_include"][str(file)] = inside
