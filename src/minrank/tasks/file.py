"""Regression on a user's own sequences."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from minrank.errors import MinrankError
from minrank.limits import Positive, Seed, Share
from minrank.tasks.arrays import read_arrays
from minrank.tasks.base import Criterion, Signature, Split, Task, take
from minrank.tasks.units import Units

_FEWEST_SEQUENCES = 5
# Squared errors must stay inside float64.
_LARGEST_SCALE = 1e100


class FileTask(Task):
    """Predict Y from X, each sequences x length x width, from a .npz, .safetensors or .pt file.

    For example, after `numpy.savez("data.npz", X=X, Y=Y)`, `FileTask(path="data.npz")` trains on
    four fifths of the sequences and holds out the rest.
    """

    files = ("path",)
    # Sharp attention needs the longer, faster training, and heavy tails need the clipping.
    max_steps = 2000
    lr = 0.03
    gradient_clip = 1.0

    def __init__(
        self,
        *,
        path: str,
        target_loss: Positive | None = None,
        tolerance: Positive = 1e-3,
        held_out: Share = 0.2,
        causal: bool = False,
        seed: Seed = 0,
    ) -> None:
        super().__init__()
        self.path, self.held_out, self.causal, self.seed = Path(path), held_out, causal, seed
        self.target_loss, self.tolerance = target_loss, tolerance

    def generate(self) -> tuple[Split, Split]:
        return self._standardised[1]

    @property
    def units(self) -> Units:
        return self._standardised[0]

    @property
    def signature(self) -> Signature:
        x, y = self.splits[0]["x"], self.splits[0]["y"]
        return Signature(
            seq_len=x.shape[1],
            input_size=x.shape[2],
            output_size=y.shape[2],
            causal=self.causal,
            affine=True,
        )

    @property
    def criterion(self) -> Criterion:
        variance = self.splits[1]["y"].double().square().mean().item() * self.units.loss_scale
        return Criterion(target=self.target_loss, tolerance=self.tolerance, baseline=variance)

    def observations(self) -> tuple[Tensor, Tensor]:
        train, held_out = read_splits(self.path, self.held_out, self.seed)
        return torch.cat([train["x"], held_out["x"]]), torch.cat([train["y"], held_out["y"]])

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        return {"relative_loss": (self.loss(prediction, batch) / batch["y"].square().mean()).item()}

    @cached_property
    def _standardised(self) -> tuple[Units, tuple[Split, Split]]:
        train, held_out = read_splits(self.path, self.held_out, self.seed)
        units = Units.fit(train["x"], train["y"])
        train, held_out = (
            {"x": units.encode_x(split["x"]), "y": units.encode_y(split["y"])}
            for split in (train, held_out)
        )
        return units, (train, held_out)


def read_splits(path: Path, held_out: float, seed: int) -> tuple[Split, Split]:
    """Return the training and held-out sequences of a file, in its own units."""
    arrays = read_arrays(path, required=("X", "Y"), optional=("X_val", "Y_val", "mask"))
    if "mask" in arrays and not arrays["mask"].all():
        raise MinrankError(
            f"{path} has a mask, and task=file scores every position. "
            "Save sequences of equal length without one."
        )
    train = _pair(path, arrays, "X", "Y")
    if "X_val" in arrays or "Y_val" in arrays:
        judged = _pair(path, arrays, "X_val", "Y_val")
        for key, name in (("x", "X"), ("y", "Y")):
            if judged[key].shape[1:] != train[key].shape[1:]:
                raise MinrankError(
                    f"In {path}, {name}_val has shape {tuple(judged[key].shape)} and {name} has "
                    f"{tuple(train[key].shape)}. Their lengths and widths must match."
                )
    else:
        train, judged = _hold_out(path, train, held_out, seed)
    for key, name in (("x", "X"), ("y", "Y")):
        _check_spread(f"{name} in {path}", train[key])
    return train, judged


def _pair(path: Path, arrays: dict[str, Tensor], x_name: str, y_name: str) -> Split:
    for name in (x_name, y_name):
        if name not in arrays:
            raise MinrankError(
                f"{path} has no {name}. Save both {x_name} and {y_name}, or neither."
            )
    x, y = arrays[x_name], arrays[y_name]
    shapes = f"In {path}, {x_name} has shape {tuple(x.shape)} and {y_name} has {tuple(y.shape)}."
    if x.ndim != 3 or y.ndim != 3:
        raise MinrankError(
            f"{shapes} Each must be sequences x length x width: task=file does regression at every "
            "position, not token ids or labels. For a width of 1, add an axis: [..., None]."
        )
    if x.shape[:2] != y.shape[:2]:
        raise MinrankError(f"{shapes} Their sequence counts and lengths must match.")
    if not x.numel() or not y.numel():
        raise MinrankError(f"{shapes} Neither may be empty.")
    return {"x": x, "y": y}


def _hold_out(path: Path, data: Split, share: float, seed: int) -> tuple[Split, Split]:
    """Split at random, keeping the copies of a repeated sequence on one side."""
    seen: dict[int, int] = {}
    ids = np.array([seen.setdefault(hash(row.tobytes()), len(seen)) for row in data["x"].numpy()])
    if len(seen) < _FEWEST_SEQUENCES:
        raise MinrankError(
            f"{path} has {len(seen)} distinct sequence(s), too few to hold some out. "
            f"Give at least {_FEWEST_SEQUENCES}; hundreds are better."
        )
    count = min(max(round(share * len(seen)), 1), len(seen) - 1)
    held = torch.from_numpy(np.random.default_rng(seed).permutation(len(seen))[ids] < count)
    return take(data, (~held).nonzero()[:, 0]), take(data, held.nonzero()[:, 0])


def _check_spread(label: str, array: Tensor) -> None:
    spread = (array.amax((0, 1)) - array.amin((0, 1))).max().item()
    if spread == 0:
        raise MinrankError(f"{label} is constant, so there is nothing to learn. Check the file.")
    if not 1 / _LARGEST_SCALE < spread < _LARGEST_SCALE:
        raise MinrankError(f"{label} spans {spread:.0e}. Rescale it to between 1e-100 and 1e100.")
