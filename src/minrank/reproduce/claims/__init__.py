"""What a claim is, and what it may use to measure itself. Each module here lists some in `CLAIMS`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from minrank.config.catalog import Settings
from minrank.errors import MinrankError
from minrank.render.charts import Figure
from minrank.sweeps.grid import run_grid
from minrank.sweeps.record import Sweep

Paper = Literal["entropic_bound", "entropic_appendix", "three_token", "field"]
ClaimStatus = Literal["holds", "differs", "inconclusive"]
Measurements = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Finding:
    measured: str
    verdict: ClaimStatus
    rows: Measurements
    """They become figures/NAME.csv."""
    figure: Figure


@dataclass(frozen=True, kw_only=True)
class Lab:
    compose: Callable[[Sequence[str]], list[Settings]]
    """Turns `key=value` arguments into the settings of runs."""
    out: Path
    seed: int
    """Added to every seed, to try the claims on other draws."""
    presets_run: list[str] = field(default_factory=list)

    def points(self, preset: str, *arguments: str) -> list[Settings]:
        self.presets_run.append(preset)
        points = self.compose([f"+experiment={preset}", *arguments])
        return [p | {k: p[k] + self.seed for k in ("seed", "task.seed") if k in p} for p in points]

    def sweep(self, preset: str, *arguments: str) -> Sweep:
        """Train conf/experiment/PRESET.yaml, or reuse what an earlier claim trained of it."""
        out = self.out / "sweeps" / (f"{preset}_seed_{self.seed}" if self.seed else preset)
        outcome = run_grid(
            [p | {"out": out} for p in self.points(preset, *arguments)], lambda _: None
        )
        if not outcome.succeeded or not outcome.sweep.complete:
            raise MinrankError(
                f"Some runs of {preset} have no valid result. See: minrank report {out}"
            )
        return outcome.sweep.only(outcome.run_ids)


Measure = Callable[[Lab], Finding]


@dataclass(frozen=True, kw_only=True)
class Claim:
    name: str
    paper: Paper
    source: str
    """Who claims it: a paper, or this project."""
    statement: str
    criterion: str
    """What the measurement must show for the claim to hold, fixed before measuring."""
    measure: Measure


class Claims(list[Claim]):
    """A module's claims, in the order in which they are written."""

    def __init__(self, paper: Paper, source: str = "") -> None:
        super().__init__()
        self._defaults = {"paper": paper, "source": source}

    def add(self, **fields: Any) -> Callable[[Measure], Measure]:
        """Make a `Claim` of the function that measures it, by default under that function's name."""

        def register(measure: Measure) -> Measure:
            self.append(
                Claim(**{"name": measure.__name__, **self._defaults, **fields}, measure=measure)
            )
            return measure

        return register


def holds_if(condition: bool) -> ClaimStatus:
    return "holds" if condition else "differs"


def span(values: Iterable[float], digits: int = 3) -> str:
    """Write the range of some measurements.

    >>> span([0.5, 2, 1]), span([4.0, 4.0])
    ('0.5 to 2', '4')
    """
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(f"{value:.{digits}g}" for value in (ordered[0], ordered[-1])))
