"""Every statement of the verdicts of random sweeps, checked against their runs."""

import statistics
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
from simulated import scored_run

import minrank
from minrank.render.tables import rank_table
from minrank.verdicts import statements as says
from minrank.verdicts.comparison import frontiers
from minrank.verdicts.evidence import Evidence, SearchFacts
from minrank.verdicts.judge import judge

CRITERIA = [
    minrank.Criterion(target=0.3),
    minrank.Criterion(metric="accuracy", target=0.7, maximize=True),
    minrank.Criterion(tolerance=0.05, absolute=True, baseline=2.0),
    minrank.Criterion(tolerance=0.05, absolute=True, baseline=0.3),
]


class Truth:
    """What the runs show, worked out without the judge."""

    def __init__(self, pairs, criterion, has_test_set, key="rank"):
        self.criterion, self.has_test_set = criterion, has_test_set
        self.sign = -1 if criterion.maximize else 1
        self.scores = {run.run_id: scores for run, scores in pairs}
        self.asked, self.ok = defaultdict(list), defaultdict(list)
        for run, _ in pairs:
            size = run.rank if key == "rank" else run.state_size
            self.asked[size].append(run)
            if run.status == "ok":
                self.ok[size].append(run)
        self.ok = dict(sorted(self.ok.items()))
        self.compares = has_test_set and criterion.target is None

    def value(self, run):
        return run.metrics[self.criterion.metric]

    def chosen(self, runs):
        return min(runs, key=lambda run: self.sign * run.choosing_metrics[self.criterion.metric])

    def level(self):
        """The reference's value."""
        if self.compares:
            return statistics.fmean(map(self.value, self.ok[max(self.ok)]))
        return self.value(self.chosen([run for runs in self.ok.values() for run in runs]))

    @property
    def target(self):
        return self.criterion.target or self.level() + self.criterion.tolerance

    def at(self, size):
        """Against a reference, the seeds' mean, paired where it has them all. Else the best run."""
        runs = self.ok[size]
        if not self.compares:
            return self.value(self.chosen(runs))
        theirs = {run.seed: self.value(run) for run in self.ok[max(self.ok)]}
        if all(run.seed in theirs for run in runs):
            return self.level() + statistics.fmean(self.value(r) - theirs[r.seed] for r in runs)
        return statistics.fmean(map(self.value, runs))

    def meets(self, value):
        return self.sign * (value - self.target) <= 1e-12


def random_sweep(rng, criterion, has_test_set, name="a"):
    ranks = sorted(rng.choice(range(1, 10), rng.integers(1, 6), replace=False).tolist())
    seeds, sequences = rng.choice([1, 2, 4]), 6 if rng.random() < 0.1 else 60
    needed, noise = rng.integers(1, 11), rng.choice([0, 0.005, 0.05])
    pairs = []
    for rank in ranks:
        for seed in range(seeds):
            loss = 0.27 + rng.choice([0, 0.017, 0.1]) * max(0, needed - rank) + rng.normal(0, noise)
            parts = np.clip(loss + rng.normal(0, noise, (2, sequences)), 0, 1)
            parts = 1 - parts if criterion.maximize else parts
            run, scores = scored_run(
                rank, seed, *parts, criterion, {"model": name}, state_size=4 * rank, parameters=rank
            )
            if not has_test_set:
                run, scores = replace(run, metrics=run.validation, validation=None), {}
            if rng.random() < 0.1:
                run = replace(run, status="diverged", metrics={})
            pairs.append((run, scores))
    return pairs


def evidence_of(pairs):
    return Evidence([run for run, _ in pairs], {run.run_id: scores for run, scores in pairs})


def check_too_small(effort, truth):
    runs = truth.ok[effort.size]
    assert (effort.runs, effort.learning_rates, effort.steps) == (len(runs), 1, 100)
    assert not any(truth.meets(truth.at(size)) for size in truth.ok if size <= effort.size)


def check_answer(said, truth, sizes):
    """`sizes` are those that could have been tried."""
    floor = said.too_small.size if said.too_small else 0
    between = [size for size in sizes if floor < size < (said.enough or 0)]
    assert said.untried == [size for size in between if size not in truth.asked]
    assert said.failed == [size for size in between if size in truth.asked.keys() - truth.ok.keys()]
    assert said.undecided == [size for size in truth.ok if floor < size < (said.enough or 999)]
    assert said.is_reference == (truth.criterion.target is None and said.enough == max(truth.ok))
    if said.too_small:
        check_too_small(said.too_small, truth)
    if said.enough:
        assert truth.meets(truth.at(said.enough))
    if said.solved:
        count = sum(truth.meets(truth.value(run)) for run in truth.ok[said.enough])
        assert said.solved == (count, len(truth.asked[said.enough]))
        assert not any(truth.meets(truth.at(size)) for size in truth.ok if size < said.enough)


def check_score(said, verdict, truth):
    assert said.size == verdict.smallest_solving_rank
    assert (said.value, said.target) == pytest.approx((truth.at(said.size), truth.target))
    assert said.best_of == (1 if truth.compares else len(truth.ok[said.size]))
    if said.limit is not None:
        assert truth.meets(said.limit)
        assert truth.sign * (said.limit - said.value) >= 0
        assert said.sequences == len(truth.scores[truth.ok[said.size][0].run_id]["test"])
        (row,) = (row for row in rank_table(verdict) if row[0] == said.size)
        assert row[1].value == said.value
    if said.reference:
        assert said.reference.value == pytest.approx(truth.level())
        assert said.reference.seeds == (len(truth.ok[max(truth.ok)]) if truth.compares else 1)


def check(said, verdict, truth, sizes):
    largest, undecided = (
        max(truth.ok, default=0),
        [r.rank for r in verdict.ranks if r.state == "undecided"],
    )
    match said:
        case says.NoUsableRun():
            assert not truth.ok
        case says.NothingToCompare():
            assert (list(truth.ok), truth.criterion.target) == ([said.size], None)
        case says.NothingLearned():
            assert said.by_chance or truth.level() > 0.8 * truth.criterion.baseline
            assert verdict.smallest_solving_rank is None
        case says.Unsolved():
            assert said.largest.size == largest
            check_too_small(said.largest, truth)
            best = min(map(truth.at, truth.ok), key=lambda value: truth.sign * value)
            assert (said.best, truth.at(said.best_size)) == pytest.approx((best, best))
        case says.Answer():
            assert said.enough == verdict.smallest_solving_rank
            check_answer(said, truth, sizes)
            if "matched it" in verdict.sentence:
                assert not any(truth.meets(truth.at(size)) for size in truth.ok if size < largest)
        case says.Score():
            check_score(said, verdict, truth)
        case says.Saves():
            own, most = truth.ok[verdict.smallest_solving_rank][0], truth.ok[largest][0]
            assert said.largest_size == largest
            assert said.counts == {k: (getattr(own, k), getattr(most, k)) for k in said.counts}
            assert all(ours < theirs for ours, theirs in said.counts.values())
        case says.OneSeed():
            assert truth.compares
            assert min(map(len, truth.ok.values())) == 1
        case says.TrySizes():
            assert said.sizes
            assert all(s not in truth.ok and s < verdict.smallest_solving_rank for s in said.sizes)
        case says.TryLarger():
            assert said.largest == largest
            assert verdict.smallest_solving_rank in (None, largest)
        case says.LookElsewhere():
            assert verdict.smallest_solving_rank is None
        case says.MoreEvidence():
            runs = truth.ok[said.size]
            assert said.size in undecided
            assert said.seeds is None or said.seeds > min(len(runs), len(truth.ok[largest]))
            assert said.sequences is None or said.sequences > len(
                truth.scores[runs[0].run_id]["test"]
            )
        case says.MoreGroups():
            assert (bool(undecided), said.sequences) == (True, 6)
        case says.Checkpoint():
            every = [run for runs in truth.ok.values() for run in runs]
            chosen = truth.chosen(truth.ok.get(verdict.smallest_solving_rank, every))
            assert chosen.run_id in said.path
        case _:
            pytest.fail(f"{said} is not checked")


def test_each_statement_is_true_of_the_runs():
    seen = Counter()
    for seed in range(450):
        rng = np.random.default_rng(seed)
        criterion, has_test_set = CRITERIA[seed % 4], seed % 3 > 0
        pairs = random_sweep(rng, criterion, has_test_set)
        verdict, truth = judge(evidence_of(pairs), {}), Truth(pairs, criterion, has_test_set)
        assert [(row.rank, row.runs, row.ok) for row in verdict.ranks] == [
            (size, len(runs), len(truth.ok.get(size, []))) for size, runs in truth.asked.items()
        ]
        for said in verdict.statements:
            check(said, verdict, truth, range(1, 10))
            seen[type(said)] += 1
    assert len(seen) == 14


def test_each_statement_of_a_comparison_is_true_of_all_that_was_trained():
    seen = Counter()
    for seed in range(200):
        criterion, has_test_set = CRITERIA[seed % 3], seed % 2 > 0
        # Every fifth comparison is of two equal models.
        streams = [seed, seed if seed % 5 == 0 else seed + 1000]
        models = {
            name: random_sweep(np.random.default_rng(own), criterion, has_test_set, name)
            for name, own in zip("ab", streams, strict=True)
        }
        designs = {
            (4 * rank, f"model={name} rank={rank}"): runs
            for name, pairs in models.items()
            for rank, runs in Truth(pairs, criterion, has_test_set).ok.items()
        }
        if (
            len({len(s["test"]) for pairs in models.values() for _, s in pairs if s}) > 1
            or not designs
        ):
            continue
        (found,) = frontiers(
            [({"model": k}, evidence_of(v)) for k, v in models.items()], "state_size"
        )
        sign = -1 if criterion.maximize else 1
        losses = {
            design: sign * statistics.median(run.choosing_metrics[criterion.metric] for run in runs)
            for design, runs in designs.items()
        }
        best = [
            (size, name)
            for (size, name), loss in sorted(losses.items())
            if all(
                v > loss or (v == loss and s == size) for (s, _), v in losses.items() if s <= size
            )
        ]
        judged = {size: designs[size, name] for size, name in reversed(best)}
        pairs = [
            p for own in models.values() for p in own if p[0] in judged.get(p[0].state_size, [])
        ]
        truth = Truth(pairs, criterion, has_test_set, "state_size")
        assert sum(design.on_frontier for design in found.designs) == len(best)
        if max(designs)[0] > max(judged):
            assert "largest tried" not in found.verdict.sentence
        for said in found.verdict.statements:
            seen[type(said)] += 1
            if isinstance(said, says.OnFrontier):
                named = [(s, n) for s, names in said.designs.items() for n in names.split(" or ")]
                assert sorted(named) == best
            elif isinstance(said, says.AtEqualSize):
                assert losses[said.size, said.best] <= losses[said.size, said.other]
                ours, theirs = (
                    {run.seed: truth.value(run) for run in designs[said.size, name]}
                    for name in (said.other, said.best)
                )
                paired = ours if ours.keys() <= theirs.keys() else theirs
                difference = statistics.fmean(ours.values()) - statistics.fmean(
                    map(theirs.get, paired)
                )
                assert said.difference == pytest.approx(difference, abs=1e-11)
                assert said.lower is None or said.lower <= said.difference <= said.upper
                assert (
                    ours != theirs
                    or f"{said.other} ties with {said.best}" in found.verdict.sentence
                )
            else:
                check(said, found.verdict, truth, list(judged)[::-1])
    assert min(seen[kind] for kind in (says.AtEqualSize, says.TryLarger, says.LookElsewhere)) > 0


def random_search(rng):
    """A reference, smaller ranks, a control and two fits, in any order of merit."""
    levels = [0.3, 0.33, 0.45, 0.9, 1.95]
    reference, control, linear = rng.choice(levels, 3)
    ranks = [*sorted(rng.choice(range(1, 8), 2, replace=False).tolist()), 8]
    start = {"trainer.start_from": "a run"} if rng.random() < 0.5 else {}

    def seeds(rank, level, settings):
        for seed in range(3):
            parts = level + rng.normal(0, 0.01) + rng.normal(0, 0.05, (2, 60))
            yield scored_run(rank, seed, *parts, CRITERIA[2], settings)

    levels = {rank: reference + rng.choice([0, 0.2]) * (rank < 8) for rank in ranks}
    judged = [pair for rank in ranks for pair in seeds(rank, levels[rank], start)]
    controls = list(seeds(8, control, {"model.attention": False}))
    later = list(seeds(rng.choice(ranks), reference + rng.choice([0, 0.2]), {"later": True}))
    facts = SearchFacts(
        run_ids=[run.run_id for run, _ in judged],
        control_ids=[run.run_id for run, _ in controls],
        scratch_ids=[run.run_id for run, _ in later],
        ranks=ranks,
        rejected=sorted({*range(1, 9)} - {*ranks}),
        full_rank=8,
        predicted_rank=rng.choice([None, 3]),
        stopped=rng.choice([None, None, "it was interrupted", "it would pass find.max_runs=9"]),
    )
    every = judged + controls + later
    evidence = Evidence.of_search(facts, [r for r, _ in every], {r.run_id: s for r, s in every})
    fits = {"constant": 2.0, "linear": linear}
    fits = {name: dict.fromkeys(("loss", "test", "validation"), v) for name, v in fits.items()}
    return replace(evidence, fits=fits), Truth(judged, CRITERIA[2], True)


def test_each_statement_of_a_search_is_true_of_its_runs_and_baselines():
    seen = Counter()
    for seed in range(200):
        evidence, truth = random_search(np.random.default_rng(seed))
        verdict, facts, tolerance = judge(evidence, {}), evidence.search, CRITERIA[2].tolerance
        control = statistics.fmean(run.loss for run in evidence.controls)
        losses = {"no_attention": control, "linear": evidence.fits["linear"]["loss"], "constant": 2}
        if verdict.smallest_solving_rank:
            assert truth.level() - min(losses.values()) < (2 - min(losses.values())) / 4
        for said in verdict.statements:
            seen[type(said)] += 1
            match said:
                case says.Baselines():
                    assert said.reference == pytest.approx(truth.level())
                    assert said.losses == pytest.approx(losses)
                case says.WithoutAttention():
                    assert (
                        said.lower < said.value == pytest.approx(control) and control < said.upper
                    )
                    assert said.outcome != "as well" or said.upper <= truth.target
                    assert said.outcome != "worse" or said.lower > truth.target
                    assert verdict.attention_helps == {"as well": False, "worse": True}.get(
                        said.outcome
                    )
                case says.AttentionAddsNothing():
                    assert control <= truth.target
                case says.WeakReference():
                    assert truth.level() > losses[said.baseline] + tolerance
                    assert verdict.smallest_solving_rank is None
                case says.LinearIsBetter():
                    assert truth.level() > losses["linear"] + tolerance
                case says.FromScratch():
                    every = [*evidence.runs, *evidence.later_runs]
                    fresh = [run for run in every if "trainer.start_from" not in run.settings]
                    for size, counts in said.runs.items():
                        met = [truth.meets(run.loss) for run in fresh if run.rank == size]
                        assert counts == (sum(met), len(met))
                    assert said.is_fine_tuned == (len(fresh) < len(every))
                case says.Unfinished():
                    assert (said.reason, said.at_budget) == (facts.stopped, "max" in facts.stopped)
                case says.Skipped():
                    assert sorted([*said.sizes, *truth.ok]) == list(range(1, 9))
                case says.Predicted():
                    assert said.size == facts.predicted_rank
                case says.Checkpoint() if not verdict.smallest_solving_rank:
                    assert truth.chosen([*evidence.runs, *evidence.controls]).run_id in said.path
                case _:
                    check(said, verdict, truth, facts.ranks)
    rarest = says.AttentionAddsNothing, says.WeakReference, says.LinearIsBetter, says.FromScratch
    assert min(map(seen.__getitem__, rarest)) > 0
