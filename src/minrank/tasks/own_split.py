"""Keeps dependent sequences together in the parts that a user's own task generates."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from minrank.data.groups import Groups, describe_groups, find_groups, require_groups, without_leaks
from minrank.errors import MinrankError
from minrank.signature import Split
from minrank.tasks.rows import Rows


@dataclass(frozen=True)
class OwnSplit:
    train: Split
    held_out: Split
    groups: Groups | None = None
    """Of the training part, unless its sequences are independent."""
    notes: tuple[str, ...] = ()

    def divide(self, share: float, source: str) -> tuple[Split, Split]:
        """Return the training part less a share, and that share."""
        assert self.groups is not None
        rest, held = self.groups.divide(share, seed=0)
        require_groups(source, [self.groups[rest], self.groups[held]])
        return _only(self.train, rest), with_groups(_only(self.train, held), self.groups[held])


def checked_split(train: Split, held_out: Split, source: str) -> OwnSplit:
    """Set aside what the two parts share, and say which held-out sequences count as one."""
    parts = (train, held_out)
    # Equal parts are all the inputs there are, and so no sample.
    if not all(map(_has_sequences, parts)) or torch.equal(train["x"], held_out["x"]):
        return OwnSplit(train, held_out)
    found = find_groups(
        [Rows(_array(part["x"])) for part in parts],
        [_array(part["y"]) for part in parts],
        [_names(part, source) for part in parts],
    )
    kept, notes = without_leaks(
        found,
        ["training", "held-out"],
        source,
        "Make generate() hold out whole recordings or groups, or the end of a series. If the "
        "sequences are independent draws, set may_overlap = False in the class.",
    )
    train, held_out = map(_only, parts, kept)
    groups = found[0][kept[0]]
    return OwnSplit(
        train,
        with_groups(held_out, found[1][kept[1]]),
        None if groups.independent else groups,
        (*describe_groups(found), *notes),
    )


def with_groups(split: Split, groups: Groups) -> Split:
    """Tell intervals which sequences count as one, unless all are independent."""
    return split if groups.independent else split | {"group": torch.from_numpy(groups.labels())}


def _has_sequences(part: Split) -> bool:
    x, y = part["x"], part["y"]
    return x.ndim > 1 and x.numel() > 0 and y.shape[:1] == x.shape[:1] and not x.is_complex()


def _names(part: Split, source: str) -> np.ndarray | None:
    if "group" in part and part["group"].shape != part["x"].shape[:1]:
        raise MinrankError(
            f'"group" in {source} has shape {tuple(part["group"].shape)}, and there are '
            f"{len(part['x'])} sequences. Give one number for each."
        )
    return _array(part["group"]) if "group" in part else None


def _only(part: Split, chosen: np.ndarray) -> Split:
    rows = torch.from_numpy(np.flatnonzero(chosen))
    return part if chosen.all() else {name: array[rows] for name, array in part.items()}


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
