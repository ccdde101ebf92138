"""Keeps what each stage of a shrink computed, so that another budget or a restart reuses it."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, uint8

from minrank.store.files import FORMAT, check_format, write_atomic

Tensors = dict[str, Tensor]

SECONDS_BETWEEN_SAVES = 30.0


def identify(*deciding: object) -> str:
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


class Stages:
    """A folder of safetensors files, each named for all that decided its contents."""

    def __init__(self, folder: Path, note: Callable[[str], None]) -> None:
        self.folder, self.note = folder, note
        self._saved = time.monotonic()

    def read(self, name: str) -> Tensors | None:
        path = self._path(name)
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                about = file.metadata() or {}
                check_format(path, {"format": int(about["format"])})
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
            if about["sha256"] == _digest(tensors):
                return tensors
        except (OSError, SafetensorError, KeyError, ValueError):
            pass
        self.note(f"{path} is damaged, and is computed again.")
        return None

    def write(self, name: str, tensors: Tensors) -> None:
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        about = {"format": str(FORMAT), "sha256": _digest(tensors)}
        write_atomic(self._path(name), save(tensors, about))
        self._saved = time.monotonic()

    def due(self) -> bool:
        """Whether a long stage should save how far it has come."""
        return time.monotonic() - self._saved >= SECONDS_BETWEEN_SAVES

    def once(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        tensors = self.read(name)
        if tensors is None:
            tensors = compute()
            self.write(name, tensors)
        return tensors

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"


def _digest(tensors: Tensors) -> str:
    digest = hashlib.sha256()
    for _, tensor in sorted(tensors.items()):
        digest.update(tensor.flatten().view(uint8).numpy().data)
    return digest.hexdigest()
