"""What every way of searching works with: trials, and the runs that they gave."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from minrank.store.out import Fits
from minrank.store.run import Run, Scores
from minrank.verdicts.evidence import EFFORT, Evidence

Changes = tuple[tuple[str, Any], ...]

FINE_TUNING_RATE = 0.3
"""The learning rate after a truncation, against the usual one."""


@dataclass(frozen=True)
class Trial:
    """A run that a search asks for."""

    rank: int
    """The size that is searched, which `find.key` names."""
    seed: int
    rate: float = 1.0
    length: float = 1
    """The learning rate and the budget, as multiples of the usual."""
    parent: str | None = None
    """The id of the run whose model it truncates and fine-tunes. With None it trains from scratch."""
    changes: Changes = ()
    """Other keys that it sets."""


Rounds = Iterator[list[Trial]]
"""A way of searching. It yields the trials of a round, and goes on once their runs are known.

It reads nothing but those runs, so a search that starts again asks for the same ones.
"""


@dataclass(kw_only=True)
class Study:
    """A search so far. It is never given the scores on the test set."""

    size_key: str
    sizes: Sequence[int]
    """Those that the model can take and that no proof excludes, in order."""
    seeds: int
    runs: dict[Trial, Run] = field(default_factory=dict)
    scores: dict[str, Scores] = field(default_factory=dict)
    fits: Fits = field(default_factory=dict)

    def add(self, trial: Trial, run: Run, scores: Scores) -> None:
        self.runs[trial] = run
        self.scores[run.run_id] = {k: v for k, v in scores.items() if not k.startswith("test")}

    def evidence(self, trials: Sequence[Trial], controls: Sequence[Trial] = ()) -> Evidence:
        runs, others = ([self.runs[trial] for trial in own] for own in (trials, controls))
        return Evidence(runs, self.scores, self.size_key, EFFORT, others, self.fits)

    def spent(self, more: Sequence[Trial] = ()) -> int:
        """Return how many runs count against the budget. A truncation with no fine-tuning is free."""
        return sum(trial.length > 0 for trial in (*self.runs, *more))

    def at_least(self, size: float) -> int:
        return self.sizes[min(bisect_left(self.sizes, size), len(self.sizes) - 1)]

    def between(self, low: int | None, high: int) -> list[int]:
        return [size for size in self.sizes if (low or 0) < size < high]

    def solved(self) -> dict[Trial, bool]:
        """Return which runs meet the task's target on the validation set."""
        evidence = self.evidence(list(self.runs))
        met = {
            run.run_id
            for run in evidence.usable_runs
            if evidence.sign * (evidence.value(run, "validation") - evidence.criterion["target"])
            <= 0
        }
        return {trial: run.run_id in met for trial, run in self.runs.items()}

    def reached(self) -> int | None:
        """Return the smallest size at which a run meets the target."""
        return min((trial.rank for trial, met in self.solved().items() if met), default=None)

    def best_first(self, trials: Sequence[Trial]) -> list[Trial]:
        """Order the usable runs by their metric on the validation set, and equals by their loss."""
        evidence = self.evidence(trials)
        usable = {run.run_id for run in evidence.usable_runs}

        def badness(trial: Trial) -> tuple[float, float]:
            run = self.runs[trial]
            return evidence.sign * evidence.value(run, "validation"), run.choosing_metrics[
                "loss"
            ] or 0

        return sorted((trial for trial in trials if self.runs[trial].run_id in usable), key=badness)
