"""A run's checkpoint and probe: tensors and plain data only, which `weights_only` loading takes."""

import io
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minrank.errors import MinrankError, first_line
from minrank.store.files import (
    FORMAT,
    DamagedFile,
    blaming,
    check_format,
    checksum_of,
    require_intact_archive,
    write_atomic,
)
from minrank.store.run import RunFolder
from minrank.store.upgrade import upgrade_checkpoint

# Of the largest number in a probe. Rounding differs far less from machine to machine.
_TOLERANCE = 3e-4


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    # A user's program may have turned torch's checksums off.
    before = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save({"format": FORMAT} | _on_cpu(contents), buffer)
    finally:
        torch.serialization.set_crc32_options(before)
    write_atomic(path, buffer.getvalue())


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise MinrankError(
            f"There is no checkpoint at {path}. Give a run's folder or checkpoint.pt."
        )
    require_intact_archive(path)
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises many kinds for a broken archive.
        raise DamagedFile(path, first_line(error)) from error
    with blaming(path):
        return upgrade_checkpoint(check_format(path, contents))


def _on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _on_cpu(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_on_cpu(item) for item in value]
    # A view would be saved with the storage of its whole stack.
    return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Probe:
    """What a user's code gave when it trained, to notice changes that its source hides.

    It holds some of the user's data, so it is a file of its own, which may be deleted.
    """

    data: dict[str, Tensor] | None
    """For a user's task: a number for each of many sequences, in each of its arrays."""
    x: Tensor | None
    output: Tensor | None
    """For a user's model: what the checkpoint beside it made of `x`."""


def write_probe(run: RunFolder, probe: Probe) -> None:
    write_checkpoint(run.probe, asdict(probe) | {"checkpoint": checksum_of(run.checkpoint).crc32})


def read_probe(run: RunFolder) -> Probe | None:
    with suppress(DamagedFile, OSError, KeyError, TypeError):
        if run.probe.is_file():
            stored = read_checkpoint(run.probe)
            # A kill may have come between the checkpoint and its probe.
            if stored.pop("checkpoint") != checksum_of(run.checkpoint).crc32:
                stored |= {"x": None, "output": None}
            return Probe(**stored)
    return None


def agree(stored: Tensor, found: Tensor) -> bool:
    if stored.shape != found.shape:
        return False
    largest = float(stored.nan_to_num(0, 0, 0).abs().max()) if stored.numel() else 0.0
    return torch.allclose(found, stored, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
