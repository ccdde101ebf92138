"""A verdict: the smallest size that solves a task, and what stands behind that."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from minrank.config.catalog import Settings
from minrank.verdicts.statements import ORDER, Statement
from minrank.verdicts.wording import Line, sentence, write

SizeState = Literal["enough", "short", "undecided"]
"""As stored. `short` is too small."""


@dataclass(frozen=True, kw_only=True)
class ScratchRuns:
    """The runs of one rank that started from scratch, and those of them that met the target."""

    runs: int
    solved: int


@dataclass(frozen=True, kw_only=True)
class RankRow:
    """One rank, over its seeds. The statistics are of the runs with status `ok`."""

    rank: int
    runs: int
    ok: int
    solved: int
    median: float | None
    low: float | None
    high: float | None
    limit: float | None
    """The best value that a proof allows at this rank."""
    state: SizeState | None = None
    """None, like the three below, in a verdict without intervals."""
    estimate: float | None = None
    lower: float | None = None
    upper: float | None = None
    """The metric and its one-sided 95% limits. In a relative verdict they hold the reference fixed."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What training showed for one combination of the swept keys other than rank and seed."""

    settings: Settings
    metric: str
    target: float | None
    """What the metric had to reach. If `relative`, this is the reference's plus the tolerance."""
    relative: bool
    ranks: list[RankRow] = field(default_factory=list)
    smallest_solving_rank: int | None = None
    largest_failing_rank: int | None = None
    """The largest rank under the solving one that was too small in training. It is no lower bound."""
    untested_ranks: list[int] = field(default_factory=list)
    """The ranks between those two."""
    skipped_ranks: list[int] = field(default_factory=list)
    """Those that the model does not take."""
    proven_lower_bound: int | None
    constructed_rank: int | None
    bound_name: str | None
    """What the task knows of this class of models with no training."""
    checkpoint: str | None = None
    """The model to use, from the sweep's folder: the best at the solving rank, or else a better one."""
    sentence: str = ""
    """The statements, as text."""
    maximize: bool = False
    predicted_rank: int | None = None
    all_inputs_bound: int | None = None
    """The rank that is proved to be needed on all inputs, even if the task asks for less."""
    settled: bool = True
    """False for a search that stopped before its end."""
    size_key: str = "rank"
    """The key whose smallest value is asked for. Each `rank` above is a value of it."""
    plausible_ranks: list[int | None] | None = None
    """The smallest rank not shown to be too small, and the smallest shown to be enough, if one is."""
    from_scratch: dict[int, ScratchRuns] = field(default_factory=dict)
    smallest_from_scratch: int | None = None
    """The smallest rank, from the answer up, at which a run from scratch met the target."""
    baselines: dict[str, float | None] | None = None
    """With no target, the test loss of each of `constant`, `linear` and `no_attention`."""
    reference_loss: float | None = None
    """The reference's loss on the same test set. Like theirs, it is in the data's units."""
    attention_helps: bool | None = None
    """None where it cannot be told."""
    statements: tuple[Statement, ...] = ()

    @property
    def has_intervals(self) -> bool:
        return any(row.state for row in self.ranks)

    def row(self, rank: int) -> RankRow:
        return next(row for row in self.ranks if row.rank == rank)

    def saying(self, statements: Iterable[Statement]) -> "Verdict":
        ordered = sorted(statements, key=lambda statement: ORDER.index(type(statement)))
        verdict = replace(self, statements=tuple(ordered))
        return replace(verdict, sentence=sentence(verdict.lines()))

    def adding(self, *statements: Statement) -> "Verdict":
        return self.saying([*self.statements, *statements])

    def lines(self) -> list[Line]:
        return [write(statement, self.size_key, self.metric) for statement in self.statements]

    def meets(self, value: float | None) -> bool:
        if value is None or self.target is None:
            return False
        return value >= self.target if self.maximize else value <= self.target
