"""The runs behind one verdict, with what was measured on each part of the data."""

import json
import math
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from minrank.config.catalog import Settings
from minrank.store.out import Fits, Times
from minrank.store.run import Run, Scores
from minrank.verdicts.intervals import Floats, Sample, weighted_sum

HeldOut = Literal["validation", "test"]
"""The data that choices are made on, and the data that verdicts come from."""

COUNTED_SIZES = ("parameters", "state_size")
"""Sizes that are counted on the built model. Any other is a key of its settings."""

EFFORT = ("optimizer.lr", "trainer.max_steps", "trainer.start_from")
"""The keys that a search varies on its way to one verdict."""

_NO_CRITERION: dict[str, Any] = {"metric": "loss", "target": None, "maximize": False}


@dataclass(frozen=True, kw_only=True)
class SearchFacts:
    """What a verdict needs to know of a search, beyond its runs. search.json holds a list of these."""

    run_ids: list[str]
    """The runs that are judged."""
    ranks: list[int]
    """The sizes that it could try."""
    full_rank: int | None
    predicted_rank: int | None
    stopped: str | None
    """Why it has not come to its end."""
    settings: Settings | None = None
    """The run that it started from."""
    size_key: str = "rank"
    method: Literal["descent", "bracket"] = "bracket"
    compares: bool = False
    """Whether it compares sizes with a reference, at equal effort."""
    control_ids: list[str] = field(default_factory=list)
    """The reference's runs with attention switched off."""
    unjudged_ids: list[str] = field(default_factory=list)
    """Runs that lost in tuning, and those that only an earlier search in this folder asked for."""
    scratch_ids: list[str] = field(default_factory=list)
    """Runs from scratch that were added once the answer was known. They do not change it."""
    tuned: Settings = field(default_factory=dict)
    """The value that tuning chose, for each key that it tried."""
    rejected: list[int] = field(default_factory=list)
    """The sizes under the largest that the model does not take."""
    scouted: list[int] = field(default_factory=list)
    """The sizes that were trained to find the border, whether or not they are judged."""
    still_improving: bool = False
    """Whether the reference's budget was doubled as often as a search may."""
    runs_needed: int = 0
    """How many count against its budget by the end of its next round."""

    @property
    def spent_budget(self) -> tuple[str, float] | None:
        """The key that stopped it, with its value."""
        found = re.match(r"(?:it would pass )?(find\.max_\w+)=(\S+)", self.stopped or "")
        return found and (found[1], float(found[2]))

    @property
    def all_ids(self) -> list[str]:
        return self.run_ids + self.control_ids + self.unjudged_ids + self.scratch_ids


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
    search: SearchFacts | None = None
    later_runs: Sequence[Run] = ()
    """Those of the search's `scratch_ids`."""
    seconds: Times = field(default_factory=dict)
    rejected: Sequence[int] = ()
    """The sizes that were skipped, since the model does not take them."""

    @classmethod
    def of_search(
        cls, facts: SearchFacts, runs: Sequence[Run], scores: Mapping[str, Scores]
    ) -> "Evidence":
        apart = {*facts.control_ids, *facts.unjudged_ids, *facts.scratch_ids}
        return cls(
            runs=[run for run in runs if run.run_id not in apart] or runs,
            scores=scores,
            size_key=facts.size_key,
            effort=EFFORT,
            controls=[run for run in runs if run.run_id in facts.control_ids],
            search=facts,
            later_runs=[run for run in runs if run.run_id in facts.scratch_ids],
            rejected=facts.rejected,
        )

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
        """Whether the tolerance is a fraction of the targets' variance."""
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

    def possible_sizes(self, start: int, stop: int = sys.maxsize) -> Sequence[int]:
        """A search knows which sizes its model can take. A count takes only those that were built."""
        if self.search or self.size_key in COUNTED_SIZES:
            sizes = self.search.ranks if self.search else self.by_size
            return [size for size in sizes if start <= size < stop]
        if not self.rejected:
            return range(start, stop)
        stop = min(stop, max(start, *self.rejected) + 2) if stop == sys.maxsize else stop
        return [size for size in range(start, stop) if size not in self.rejected]

    @cached_property
    def by_size(self) -> dict[int, list[Run]]:
        """The usable runs, from the smallest size up. Failed and diverged ones show nothing."""
        found = defaultdict(list)
        for run in self.runs:
            value = run.metrics.get(self.metric)
            if run.status == "ok" and value is not None and not math.isnan(value):
                found[self.size(run)].append(run)
        return dict(sorted(found.items()))

    @cached_property
    def usable_runs(self) -> list[Run]:
        return [run for runs in self.by_size.values() for run in runs]

    @cached_property
    def has_test_set(self) -> bool:
        """Whether every run was measured on the same data, on which nothing was chosen."""
        runs = self.usable_runs
        if not all(run.validation or self._stored(run, "test") is not None for run in runs):
            return False
        sizes = {len(own) for run in runs if (own := self._stored(run, "test")) is not None}
        return bool(runs) and len(sizes) <= 1

    def value(self, run: Run, part: HeldOut = "test") -> float:
        """Return a usable run's metric. With no test set, both parts stand for the held-out data."""
        if part == "test" and not run.validation and self.has_test_set:
            return float(self.scores[run.run_id]["test"].mean())
        value = (run.metrics if part == "test" else run.choosing_metrics).get(self.metric)
        return self.sign * math.inf if value is None else value

    def mean(self, runs: Sequence[Run], part: HeldOut) -> float:
        return statistics.fmean(self.value(run, part) for run in runs)

    def best(self, runs: Sequence[Run]) -> Run:
        """Choose one model, on the validation set."""
        return min(runs, key=lambda run: self.sign * self.value(run, "validation"))

    def sample(self, run: Run, part: HeldOut) -> Sample:
        """Return the run's loss, which is its metric times `sign`."""
        own = self._sample(run, part)
        others = [self._sample(run, "validation").deviations] if part == "test" else []
        if (training := self._stored(run, "training")) is not None:
            others.append(training - training.mean())
        elsewhere = np.concatenate([np.zeros(0), *others])
        return weighted_sum([(self.sign, replace(own, elsewhere=elsewhere))])

    def _sample(self, run: Run, part: HeldOut) -> Sample:
        scores = self._stored(run, part)
        if scores is None:
            return Sample(estimate=self.value(run, part), deviations=np.zeros(0))
        sample = Sample.of(scores, self._stored(run, f"{part}_groups"))
        if (resamples := self._stored(run, f"{part}_resampled")) is not None:
            return replace(sample, deviations=resamples - sample.estimate, resampled=True)
        return sample

    def by_chance(self, run: Run) -> float | None:
        """Return the run's test metric with its predictions dealt out at random, if that is stored."""
        stored = self._stored(run, "test_shuffled")
        return None if stored is None else float(stored.mean())

    def recipes(self, runs: Sequence[Run]) -> list[list[Run]]:
        """Group the runs of one size that differ only in their seed."""
        groups = defaultdict(list)
        for run in runs:
            effort = [run.settings.get(key) for key in self.effort if key != "trainer.start_from"]
            groups[json.dumps([is_from_scratch(run), *effort])].append(run)
        return list(groups.values())

    def _stored(self, run: Run, name: str) -> Floats | None:
        return self.scores.get(run.run_id, {}).get(name)


def is_from_scratch(run: Run) -> bool:
    """Whether the run started from scratch, and not from another run's model."""
    return not run.settings.get("trainer.start_from")
