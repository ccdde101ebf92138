"""Cuts series into windows and the steps that follow them, and splits those by time.

A window is a view of its series, and is copied only when a batch asks for it.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from minrank.data.arrays import SET_TITLES, SUFFIXES
from minrank.data.columns import describe_gaps
from minrank.data.layout import Dataset, Subset
from minrank.data.series import Series
from minrank.data.units import Units
from minrank.errors import MinrankError, counted
from minrank.signature import Signature

_FEWEST_WINDOWS, _ENOUGH_TO_VALIDATE = 10, 4096
_SHORTEST_DEFAULT, _HORIZONS_OF_HISTORY = 32, 4
# A column drifts if the means of ten stretches of time hold this fraction of its variance.
_STRETCHES, _DRIFTING = 10, 0.1
_SAMPLED_WINDOWS = 256
_FEW_BLOCKS, _MOST_BLOCKS, _SHORTEST_BLOCK = 12, 30, 8
_FEWEST_GROUPS = 10
# In ranges of the training data, as for other tables.
_FARTHEST = 1e6


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A series and what is asked of it. Window i has the `seq_len` rows from row i as its inputs."""

    path: Path
    series: Series
    seq_len: int
    horizon: int
    held_out: float

    @classmethod
    def of(
        cls, path: Path, series: Series, seq_len: int | None, horizon: int, held_out: float
    ) -> "Forecast":
        seq_len = seq_len or max(_SHORTEST_DEFAULT, _HORIZONS_OF_HISTORY * horizon)
        return cls(path=path, series=series, seq_len=seq_len, horizon=horizon, held_out=held_out)

    def dataset(self, validation: float) -> Dataset:
        parts, series = self.parts(validation), self.series
        units, drift = self._units(self._sets(validation) == 0, parts[0].rows)
        signature = Signature(
            seq_len=self.seq_len,
            input_size=len(drift),
            output_size=self.horizon * len(series.targets),
            per_sequence=True,
            affine=True,
            horizon=self.horizon,
            target_columns=series.targets,
            drift=drift,
        )
        fate = (
            "marked, and filled with the training mean or, where the level drifts, the value before"
        )
        return Dataset(
            path=self.path,
            signature=signature,
            parts=parts,
            tokens=None,
            labels=None,
            token_names=None,
            label_names=None,
            units=units,
            notes=[
                *series.notes,
                *describe_gaps(series.values, "input", fate),
                *describe_gaps(series.values[:, series.targets], "target", "not scored"),
            ],
            reading_bytes=series.reading_bytes,
        )

    def describe(self, validation: float) -> str:
        series, sizes = self.series, [len(part.rows) for part in self.parts(validation)]
        names = ", ".join(series.names[column] for column in series.targets)
        blocks = len(np.unique(self.blocks(self.parts(validation)[-1].rows)))
        split = "time" if series.suffixes is None else "the split column"
        return (
            f"Read {self.path.name} as {len(np.unique(series.series))} series of "
            f"{len(series.values):,} rows in all, to forecast {counted(self.horizon, 'step')} of "
            f"{names} from the last {self.seq_len} of {counted(len(series.names), 'column')}. "
            f"By {split}, there are {sizes[0]:,} training, {sizes[1]:,} validation and "
            f"{sizes[2]:,} test windows, and no two sets share a target. Intervals count the test "
            f"set as {counted(blocks, 'block')}."
        )

    def parts(self, validation: float) -> list[Subset]:
        """Return the three sets. A window's inputs may reach back into an earlier set's rows."""
        series, sets, span = self.series, self._sets(validation), self.seq_len + self.horizon
        if len(sets) < span:
            raise self._too_short([0, 0, 0], validation)
        targets = np.ascontiguousarray(series.values[self.seq_len :, series.targets])
        known, width = ~np.isnan(targets), len(series.targets)

        def ahead(array: np.ndarray) -> np.ndarray:
            return sliding_window_view(array.ravel(), self.horizon * width)[::width]

        x = sliding_window_view(series.values, self.seq_len, axis=0).transpose(0, 2, 1)
        usable = series.stretch[: len(sets) - span + 1] == series.stretch[span - 1 :]
        usable &= _counts(known.any(1), self.horizon) > 0
        parts = []
        for number, suffix in enumerate(SUFFIXES):
            own = _counts(sets[self.seq_len :] == number, self.horizon) == self.horizon
            rows = np.flatnonzero(usable & own & (_counts(sets > number, span) == 0))
            if suffix == "_val":  # It is measured at every evaluation.
                rows = rows[:: max(1, len(rows) // _ENOUGH_TO_VALIDATE)]
            scoring = () if known.all() else (ahead(known),)
            parts.append(Subset(suffix, x, ahead(targets), rows, scoring=scoring, is_view=True))
        if min(sizes := [len(part.rows) for part in parts]) < _FEWEST_WINDOWS:
            raise self._too_short(sizes, validation)
        return parts

    def blocks(self, windows: np.ndarray) -> np.ndarray:
        """Number the blocks of time that intervals count, since neighbours share most of their errors.

        Series that run side by side share their blocks. Many short ones count as one each.
        """
        rows = windows + self.seq_len
        names, times = self.series.series[rows], self.series.times[rows]
        steps = int(np.bincount(names).max())
        many = min(steps // (2 * (self.seq_len + self.horizon)), _MOST_BLOCKS)
        few = min(steps // max(2 * self.horizon, _SHORTEST_BLOCK), _FEW_BLOCKS)
        count = max(many, few, 1)
        if count < _FEWEST_GROUPS <= len(np.unique(names)):
            return np.unique(names, return_inverse=True)[1]
        return np.searchsorted(np.sort(times), times) * count // len(times)

    def _sets(self, validation: float) -> np.ndarray:
        """Return 0, 1 or 2 for each row. A set that the table lacks is the latest training rows."""
        times, suffixes = self.series.times, self.series.suffixes
        sets = np.zeros(len(times), np.int8)
        if suffixes is not None:
            if "" not in suffixes:
                raise MinrankError(f"No row of {self.path} has the split train. Mark some rows so.")
            sets[suffixes != ""] = 2
            if "_test" in suffixes:
                sets[suffixes == "_val"] = 1
        for number, fraction in ((2, self.held_out), (1, validation)):
            if number not in sets and len(own := np.sort(times[sets == 0])):
                first = own[min(round((1 - fraction) * len(own)), len(own) - 1)]
                sets[(sets == 0) & (times >= first)] = number
        return sets

    def _too_short(self, sizes: list[int], validation: float) -> MinrankError:
        series, each = self.series, self.horizon + _FEWEST_WINDOWS - 1
        title, rest = SET_TITLES[SUFFIXES[sizes.index(min(sizes))]], 1 - self.held_out
        shares = (rest * (1 - validation), rest * validation, self.held_out)
        rows = (self.seq_len + each + 1, each + 1, each + 1)
        needed = max(math.ceil(own / share) for own, share in zip(rows, shares, strict=True))
        need = f"{needed:,} rows, and it has {np.bincount(series.series).max():,}"
        fix = "Give more rows, or lower seq_len or task.horizon."
        if series.suffixes is not None:
            need = f"{self.seq_len + each:,} rows in a row for training, and {each:,} for each later set"
        if empty := int(np.isnan(series.values[:, series.targets]).all(1).sum()):
            need += f". {empty:,} of its rows have no target"
        if series.stretch[-1] > series.series[-1]:
            longest = np.bincount(series.stretch).max()
            need += f". No window spans a gap in the times, and at most {longest:,} rows lie between two"
            fix += " task.max_gap=4 lets rows be up to 4 steps apart."
        return MinrankError(
            f"{self.path} is too short: its {title} set has {counted(min(sizes), 'window')}. With "
            f"seq_len={self.seq_len} and task.horizon={self.horizon}, {_FEWEST_WINDOWS} windows in "
            f"each set need a series of {need}. {fix}"
        )

    def _units(self, training: np.ndarray, windows: np.ndarray) -> tuple[Units, tuple[float, ...]]:
        """Each column is scaled by itself, so that a model can tell a target's own past."""
        series, targets = self.series, list(self.series.targets)
        self._check_columns(values := series.values[training])
        mean, spread = np.nanmean(values, 0), np.nanstd(values, 0)
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 1e-12 * abs(mean))
        marked = np.flatnonzero(np.isnan(values).any(0))
        stretches = np.array_split(np.nan_to_num((values - mean) * gain), _STRETCHES)
        drifts = np.mean([own.mean(0) ** 2 for own in stretches], 0) > _DRIFTING
        some = windows[:: math.ceil(len(windows) / _SAMPLED_WINDOWS)]
        x = series.values[some[:, None] + np.arange(self.seq_len + 1)]
        strays = np.sqrt((np.nan_to_num((x - x[:, -1:]) * gain) ** 2).mean((0, 1)))
        drift = np.where(drifts, np.maximum(strays, 1e-3), 0)
        marks = np.zeros(len(marked))
        units = Units(
            x_mean=torch.from_numpy(np.append(mean, marks)),
            x_map=torch.from_numpy(np.append(gain, marks + 1)).diag(),
            y_mean=torch.from_numpy(np.tile(mean[targets], self.horizon)),
            y_scale=float(spread[targets[0]]),
            x_fill=torch.from_numpy(mean),
            x_marked=torch.from_numpy(marked),
            carried=torch.from_numpy(drifts),
        )
        if len(targets) > 1:
            units = replace(units, y_scale=torch.from_numpy(np.tile(spread[targets], self.horizon)))
        return units, tuple(float(f"{own:.3g}") for own in np.append(drift, marks))

    def _check_columns(self, training: np.ndarray) -> None:
        for column, name in enumerate(self.series.names):
            own, label = training[:, column], f"Column {name} of {self.path}"
            if not len(own := own[~np.isnan(own)]):
                raise MinrankError(
                    f"{label} has no value in the training set. Leave it out of task.input_columns."
                )
            if column in self.series.targets and np.ptp(own) <= 1e-11 * abs(own[0]):
                raise MinrankError(f"{label} is constant in the training set. Check the file.")
            farthest = np.nanmax(abs(self.series.values[:, column] - own.mean()))
            if np.ptp(own) and not 1e-100 < farthest < min(1e100, _FARTHEST * np.ptp(own)):
                raise MinrankError(
                    f"{label} lies between {own.min():g} and {own.max():g} in the training set, and "
                    f"has a value {farthest:g} from their mean. Correct or rescale it."
                )


def _counts(flags: np.ndarray, length: int) -> np.ndarray:
    """Return how many flags are true in each window of this length."""
    totals = np.append(0, flags.cumsum())
    return np.asarray(totals[length:] - totals[:-length])
