"""The runs behind one verdict, with what was measured on each part of the data."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from minrank.store.baselines import Fits
from minrank.store.run import Run, Scores
from minrank.verdicts.intervals import Sample, Values, weighted_sum

Part = Literal["second", "third"]
"""The data that choices are made on, and the data that verdicts come from."""

COUNTED_SIZES = ("parameters", "state_size")
"""Sizes that are counted on the built model. Any other is a key of its settings."""

_NO_CRITERION: dict[str, Any] = {"metric": "loss", "target": None, "maximize": False}


@dataclass(frozen=True)
class Evidence:
    """Runs on one task that differ in their size, their seed and their `effort`."""

    runs: Sequence[Run]
    scores: Mapping[str, Scores] = field(default_factory=dict)
    """By run id."""
    size_key: str = "rank"
    effort: Sequence[str] = ()
    """The keys that tell one way of training a size from another."""
    controls: Sequence[Run] = ()
    """The reference's runs with attention switched off."""
    fits: Fits = field(default_factory=dict)
    """The baselines that need no training run."""

    @cached_property
    def criterion(self) -> dict[str, Any]:
        return next((run.criterion for run in self.runs if run.criterion), _NO_CRITERION)

    @property
    def metric(self) -> str:
        return str(self.criterion["metric"])

    @property
    def sign(self) -> int:
        """The metric times this is better when lower."""
        return -1 if self.criterion["maximize"] else 1

    @property
    def is_relative(self) -> bool:
        return self.criterion["target"] is None

    @property
    def by_variance(self) -> bool:
        """Whether the tolerance is a share of the targets' variance."""
        return bool(self.criterion["baseline"]) and not self.criterion["absolute"]

    @property
    def slack(self) -> float:
        """The tolerance, in the metric's units."""
        scale = self.criterion["baseline"] if self.by_variance else 1.0
        return float(self.criterion["tolerance"] * scale)

    def size(self, run: Run) -> int:
        if self.size_key in COUNTED_SIZES:
            return int(getattr(run, self.size_key))
        return int(run.settings[self.size_key])

    @cached_property
    def by_size(self) -> dict[int, list[Run]]:
        """The sound runs, from the smallest size up. Failed and diverged ones show nothing."""
        found = defaultdict(list)
        for run in self.runs:
            value = run.metrics.get(self.metric)
            if run.status == "ok" and value is not None and not math.isnan(value):
                found[self.size(run)].append(run)
        return dict(sorted(found.items()))

    @cached_property
    def has_three_parts(self) -> bool:
        """Whether every run was measured on the same data, on which nothing was chosen."""
        sound = [run for runs in self.by_size.values() for run in runs]
        if not all(run.validation or self._stored(run, "third") is not None for run in sound):
            return False
        sizes = {len(own) for run in sound if (own := self._stored(run, "third")) is not None}
        return bool(sound) and len(sizes) <= 1

    def value(self, run: Run, part: Part = "third") -> float:
        """Return a sound run's metric. With only two parts, both stand for the held-out data."""
        if part == "third" and not run.validation and self.has_three_parts:
            return float(self.scores[run.run_id]["third"].mean())
        value = (run.metrics if part == "third" else run.choosing_metrics).get(self.metric)
        return self.sign * math.inf if value is None else value

    def mean(self, runs: Sequence[Run], part: Part) -> float:
        return statistics.fmean(self.value(run, part) for run in runs)

    def best(self, runs: Sequence[Run]) -> Run:
        """Choose one model, on the second part."""
        return min(runs, key=lambda run: self.sign * self.value(run, "second"))

    def sample(self, run: Run, part: Part) -> Sample:
        """Return the run's loss, which is its metric times `sign`."""
        own = self._sample(run, part)
        others = [self._sample(run, "second").deviations] if part == "third" else []
        if (training := self._stored(run, "training")) is not None:
            others.append(training - training.mean())
        elsewhere = np.concatenate([np.zeros(0), *others])
        return weighted_sum([(self.sign, replace(own, elsewhere=elsewhere))])

    def _sample(self, run: Run, part: Part) -> Sample:
        scores = self._stored(run, part)
        if scores is None:
            return Sample(estimate=self.value(run, part), deviations=np.zeros(0))
        sample = Sample.of(scores, self._stored(run, f"{part}_groups"))
        if (resamples := self._stored(run, f"{part}_resampled")) is not None:
            return replace(sample, deviations=resamples - sample.estimate, resampled=True)
        return sample

    def recipes(self, runs: Sequence[Run]) -> list[list[Run]]:
        """Group the runs of one size that differ only in their seed."""
        groups = defaultdict(list)
        for run in runs:
            effort = [run.settings.get(key) for key in self.effort if key != "trainer.start_from"]
            groups[json.dumps([is_fresh(run), *effort])].append(run)
        return list(groups.values())

    def _stored(self, run: Run, name: str) -> Values | None:
        return self.scores.get(run.run_id, {}).get(name)


def is_fresh(run: Run) -> bool:
    """Whether the run started from scratch, and not from another run's model."""
    return not run.settings.get("trainer.start_from")
