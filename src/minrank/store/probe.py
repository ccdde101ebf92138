"""A run's probe: what a user's code gave when it trained, to notice changes that its source hides.

It holds some of the user's data, so it is a file of its own, which may be deleted.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from minrank.store.checkpoint import read_checkpoint, write_checkpoint
from minrank.store.checksums import checksum_of
from minrank.store.files import DamagedFile
from minrank.store.run import RunFolder

# Of the largest number. Rounding differs far less from machine to machine.
_TOLERANCE = 3e-4


@dataclass(frozen=True)
class Probe:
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
