"""The command that moves a sweep or a search on: it resumes it, or gets what its verdicts lack."""

import math
from collections.abc import Collection, Sequence

from minrank.config.catalog import Settings
from minrank.render.next_step import NextStep, Repeat
from minrank.store.provenance import Invocation
from minrank.store.run import Run
from minrank.sweeps.record import Sweep
from minrank.verdicts import statements as says
from minrank.verdicts.verdict import Verdict
from minrank.verdicts.wording import size_name

Commands = Sequence[Invocation | None]
Wish = tuple[str, Settings]
"""What for, and the keys that a command needs for it."""

_TEST_SIZE = "task.held_out_size"
_SEEDS_FOR_INTERVALS, _MOST_SEEDS = 4, 16
_FEWEST_TEST_SEQUENCES = 100


def owners(run_ids: Collection[str], commands: Commands) -> list[Invocation | None]:
    """Return the commands that between them ask for these runs, the latest last.

    Calls from Python and older releases noted no runs, so any of them may own the rest.
    """
    left, found = set(run_ids), list[Invocation | None]()
    for command in reversed(commands):
        if command and left & {*command.runs}:
            left -= {*command.runs}
            found.append(command)
    if left or not found:
        found += [own for own in reversed(commands) if not (own and own.runs)]
    return sorted(found, key=commands.index) or [commands[-1] if commands else None]


def resuming(sweep: Sweep, commands: Commands) -> NextStep | None:
    """Offer the commands of the runs that are pending, or else of those that failed."""
    run_ids = [run.run_id for run in sweep.pending]
    if any(job.state != "ended" for job in sweep._jobs.values()):
        purpose = "Once its SLURM jobs have ended, to go on"
    elif run_ids:
        purpose = "To resume it"
    elif run_ids := [run.run_id for run in sweep.runs if run.status == "failed"]:
        purpose = "Once the cause is fixed, to try the failed runs again"
    else:
        return None
    return NextStep(purpose, sweep.out, list(map(Repeat, owners(run_ids, commands))))


def advising(sweep: Sweep, commands: Commands, most_runs: int | None = None) -> NextStep | None:
    """Offer the commands of the open verdicts. A search's runs have a budget of `most_runs`."""
    purposes, changes = [], dict[int, tuple[Invocation | None, Settings]]()
    for verdict, runs in zip(sweep.verdicts, sweep._judged, strict=True):
        wish = None if _was_tested_on_more(verdict, sweep) else _wish(verdict, runs, most_runs)
        if wish:
            owner = owners([run.run_id for run in runs], commands)[-1]
            earlier = changes.get(id(owner), (None, {}))[1]
            changes[id(owner)] = owner, _merged(earlier, wish[1])
            purposes.append(wish[0])
    if not purposes:
        return None
    purpose = purposes[0] if len(set(purposes)) == 1 else "To narrow the open verdicts"
    return NextStep(purpose, sweep.out, [Repeat(*pair) for pair in changes.values()])


def _was_tested_on_more(verdict: Verdict, sweep: Sweep) -> bool:
    """A larger test set makes new runs, whose verdict stands beside this one."""
    own = verdict.settings
    return isinstance(own.get(_TEST_SIZE), int) and any(
        (other.settings.get(_TEST_SIZE) or 0) > own[_TEST_SIZE]
        and other.settings | {_TEST_SIZE: 0} == own | {_TEST_SIZE: 0}
        for other in sweep.verdicts
    )


def _merged(first: Settings, second: Settings) -> Settings:
    both = {
        key: sorted({*first[key], *own}) if isinstance(own, list) else max(first[key], own)
        for key, own in second.items()
        if key in first
    }
    return first | second | both


def _wish(verdict: Verdict, runs: Sequence[Run], most_runs: int | None) -> Wish | None:
    asks = _SweepKeys(verdict, runs) if most_runs is None else _SearchKeys(verdict, runs, most_runs)
    said = {type(statement): statement for statement in verdict.statements}
    noun, undecided = size_name(verdict.size_key), asks.undecided
    can_draw_more = isinstance(runs[0].settings.get(_TEST_SIZE), int)
    # More seeds come first, since with one the other advice rests on too narrow an interval.
    kinds = says.MoreGroups, says.OneSeed, says.MoreEvidence, says.TrySizes, says.TryLarger
    match next((said[kind] for kind in (*kinds, says.NothingToCompare) if kind in said), None):
        case says.MoreGroups(groups=0):
            return "To score these runs", {}
        case says.MoreGroups(sequences=sequences):
            keys = asks.sequences(max(_FEWEST_TEST_SEQUENCES, 4 * sequences))
            return ("To judge on a larger test set", keys) if can_draw_more else None
        case says.OneSeed():
            return "To cover the noise of seeds", asks.seeds(_SEEDS_FOR_INTERVALS, asks.sizes)
        case says.MoreEvidence(size=size, seeds=seeds, sequences=int(sequences)) if can_draw_more:
            sequences = max(sequences, 2 * runs[0].settings[_TEST_SIZE])
            keys = asks.sequences(sequences)
            return f"To decide {noun} {size}", keys | (
                asks.seeds(seeds, asks.sizes) if seeds else {}
            )
        case says.MoreEvidence(size=size, seeds=int(seeds), sequences=sequences):
            # The count is an estimate, and a few more seeds may well widen the interval.
            count = max(seeds, 2 * asks.seed_count(size))
            return f"To {'narrow' if sequences else 'decide'} {noun} {size}", asks.seeds(
                count, [size]
            )
        case says.TrySizes(sizes=sizes):
            return "To narrow the answer", asks.more_sizes(sizes)
        case says.TryLarger(largest=largest):
            return f"To try a larger {noun}", asks.larger(2 * largest)
        case says.NothingToCompare(size=size) if most_runs is None:
            sizes = [2**power for power in range((size - 1).bit_length())] or [2, 4]
            return f"To compare {noun}s", asks.more_sizes(sizes)
    if undecided and (count := 2 * asks.seed_count(undecided[-1])) <= _MOST_SEEDS:
        purpose = f"More seeds may narrow {noun} {undecided[-1]}, if only a little. To try"
        return purpose, asks.seeds(count, undecided)
    return None


class _SweepKeys:
    """The keys by which `train -m` gets more of each thing."""

    def __init__(self, verdict: Verdict, runs: Sequence[Run]) -> None:
        self.verdict, self.runs = verdict, runs
        self.sizes = [row.rank for row in verdict.ranks]
        self.undecided = [row.rank for row in verdict.ranks if row.state == "undecided"]

    def seed_count(self, size: int) -> int:
        return len({run.seed for run in self.runs if run.settings[self.verdict.size_key] == size})

    def more_sizes(self, sizes: Sequence[int]) -> Settings:
        return self._grid([*self.sizes, *sizes], 0)

    def larger(self, size: int) -> Settings:
        return self.more_sizes([size])

    def seeds(self, count: int, sizes: Sequence[int]) -> Settings:
        """Each seed is paired with one of the reference, so that gets them too."""
        usable = [row.rank for row in self.verdict.ranks if row.ok]
        return self._grid([*sizes, *(usable[-1:] if self.verdict.relative else [])], count)

    def sequences(self, count: int) -> Settings:
        return self.more_sizes([]) | {_TEST_SIZE: count}

    def _grid(self, sizes: Sequence[int], seed_count: int) -> Settings:
        seeds = {run.seed for run in self.runs}
        new = [seed for seed in range(seed_count) if seed not in seeds]
        return {
            # The folder knows only from its latest command which sizes the model rejects.
            "rank": sorted({*sizes, *self.verdict.skipped_ranks}),
            "seed": sorted([*seeds, *new[: max(0, seed_count - len(seeds))]]),
        }


class _SearchKeys(_SweepKeys):
    """The same for `find`, which chooses sizes itself."""

    def __init__(self, verdict: Verdict, runs: Sequence[Run], most_runs: int) -> None:
        super().__init__(verdict, runs)
        self.most_runs = most_runs

    def larger(self, size: int) -> Settings:
        return {"find.max_rank": size}

    def seeds(self, count: int, sizes: Sequence[int]) -> Settings:
        """Every size gets them, and the budget must not stop that halfway."""
        times = count / min(map(self.seed_count, self.sizes))
        needed = math.ceil(3 * times * len(self.runs))
        return {"find.seeds": count, "find.max_runs": max(needed, self.most_runs)}

    def sequences(self, count: int) -> Settings:
        return {_TEST_SIZE: count}
