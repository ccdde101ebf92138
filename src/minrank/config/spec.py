"""The description of one run, shared by every launcher."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from minrank.config.catalog import Settings, section
from minrank.config.schema import Training
from minrank.errors import MinrankError

SHA = "_sha256"
"""The ending of a key that holds the hash of the file which its stem names."""

TASK_SIZES = ("seq_len", "bits")
"""Top-level keys that are passed to the task."""

_NOT_IN_ID = ("trainer.accelerator", "trainer.checkpoint_seconds")


@dataclass(frozen=True)
class RunSpec:
    """The checked and complete settings of a run."""

    settings: Settings

    @cached_property
    def identity(self) -> Settings:
        """The settings that decide the result.

        A file counts by its contents and not its place. Null values are left out, so a key that is
        added later with a null default keeps the ids of stored runs.
        """
        return {
            key: value
            for key, value in self.settings.items()
            if value is not None and key not in _NOT_IN_ID and key + SHA not in self.settings
        }

    @cached_property
    def run_id(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def training(self) -> Training:
        return Training(**section(self.settings, "trainer"))

    @cached_property
    def task_key(self) -> str:
        """Equal for runs that meet the same data."""
        return self._key(("task", *TASK_SIZES))

    @cached_property
    def model_key(self) -> str:
        """Equal for runs whose models differ only in their weights, given the same signature."""
        return self._key(("model", "rank"))

    @cached_property
    def optimizer_key(self) -> str:
        return self._key(("optimizer", "trainer"))

    def _key(self, groups: Collection[str]) -> str:
        chosen = {k: v for k, v in self.settings.items() if k.partition(".")[0] in groups}
        return json.dumps(chosen, sort_keys=True)


def hash_file(key: str, path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise MinrankError(f"Cannot read {path}: {error.strerror}. Check {key}.") from error
