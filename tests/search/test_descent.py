import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import QUICK, rows, summary, sweep
from simulated import RELATIVE, evidence_of, scored_run

import minrank
from minrank.search.bracket import Bracket
from minrank.search.descent import descend, make_safe, next_size_from_scratch
from minrank.search.ladder import Ladder, tune
from minrank.search.study import Study, Trial
from minrank.verdicts import statements as says
from minrank.verdicts.baselines import without_attention_so_far
from minrank.verdicts.evidence import Evidence, SearchFacts
from minrank.verdicts.judge import judge

SMALL = {"task.dim": 6, "seq_len": 4, "trainer.max_steps": 300, "hydra.launcher.workers": 1}


def play(study, rounds, losses, criterion):
    """Answer each trial with the made-up scores that `losses` gives. Return the runs, by trial."""
    pairs = {}
    for trials in rounds:
        for trial in (trial for trial in trials if trial not in pairs):
            settings = {
                "optimizer.lr": trial.rate,
                "trainer.max_steps": trial.length,
                "trainer.start_from": trial.parent,
            } | dict(trial.changes)
            pairs[trial] = scored_run(trial.rank, trial.seed, *losses(trial), criterion, settings)
            study.add(trial, *pairs[trial])
    return pairs


def find(out="out", **arguments):
    return minrank.find(out=out, logger="csv", progress=False, **arguments)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(40))
def test_a_descent_ends_on_the_threshold_with_fresh_starts_there_and_under_it(seed):
    rng = random.Random(seed)
    sizes = range(rng.randint(1, 20), rng.randint(40, 130), rng.choice([1, 2]))
    true_rank, predicted = rng.choice(sizes), rng.choice([None, rng.choice(sizes)])
    cuts_reach = true_rank + rng.choice([0, 0, 2])

    def losses(trial):
        unlucky = trial.parent and trial.length < 0.5 and rng.random() < 0.3
        solves = trial.rank >= (cuts_reach if trial.parent else true_rank) and not unlucky
        return np.full((2, 3), 0.5 if solves else 2)

    study = Study(size_key="rank", sizes=sizes, seeds=2)
    rounds = descend(study, predicted, Bracket(ranks=sizes, start=sizes[:1], seeds=2))
    pairs = play(study, rounds, losses, minrank.Criterion(target=1))
    assert study.reached() == true_rank
    assert {trial.rank for trial in pairs} <= set(sizes)
    fresh = {trial.rank for trial in pairs if not trial.parent}
    assert fresh >= {true_rank, *study.between(None, true_rank)[-1:]}
    assert len(pairs) <= 120


@pytest.mark.quick
def test_a_small_rank_is_still_found_where_the_generous_ones_overfit():
    study = Study(size_key="rank", sizes=range(1, 17), seeds=2)
    rounds = descend(study, None, Bracket(ranks=study.sizes, start=[1, 4], seeds=2))
    play(
        study,
        rounds,
        lambda t: np.full((2, 3), 2 - (3 <= t.rank <= 6)),
        minrank.Criterion(target=1),
    )
    assert study.reached() == 3


def climb(losses, cuts=True, top=32):
    study = Study(size_key="rank", sizes=range(1, top + 1), seeds=4)
    ladder = Ladder(
        study=study, reference=Trial(top, 0), truncates=cuts, has_control=False, most_runs=120
    )
    return play(study, ladder.rounds(), losses, RELATIVE)


@pytest.mark.parametrize("seed", range(20))
def test_a_ladder_finds_a_clear_threshold_even_where_cuts_stop_above_it(seed):
    rng = np.random.default_rng(seed)
    true_rank = int(rng.integers(1, 30))

    def losses(trial):
        needed = true_rank + (seed % 3 == 0 and bool(trial.parent))
        return 1 + 0.1 * max(0, needed - trial.rank) + rng.normal(0, 0.01, (2, 50))

    pairs = climb(losses, cuts=seed % 4 > 0)
    assert judge(evidence_of(list(pairs.values())), {}).plausible_ranks == [true_rank, true_rank]
    assert len(pairs) <= 120


def test_a_ladder_starts_two_sizes_in_a_round_where_fresh_starts_beat_cuts():
    study = Study(size_key="rank", sizes=range(1, 33), seeds=4)
    ladder = Ladder(
        study=study, reference=Trial(32, 0), truncates=True, has_control=False, most_runs=120
    )
    started = []

    def rounds():
        for trials in ladder.rounds():
            if sizes := {t.rank for t in trials if not t.parent and t not in study.runs}:
                started.append(sorted(sizes))
            yield trials

    def losses(trial):
        return np.full((2, 10), 1 + (trial.rank < (4 if trial.parent else 2)))

    pairs = play(study, rounds(), losses, RELATIVE)
    assert judge(evidence_of(list(pairs.values())), {}).plausible_ranks == [2, 2]
    assert started == [[32], [3, 4], [1, 2]]


def test_a_ladder_adds_seeds_that_would_decide_and_never_reads_the_third_part():
    def asked(third):
        def losses(trial):
            wobble = 0.02 * (-1) ** trial.seed * (trial.rank == 2)
            return np.full(10, 1 + (trial.rank == 1) + wobble), np.full(10, third(trial))

        return [(t.rank, t.seed, t.length) for t in climb(losses, top=4)]

    trials = asked(lambda trial: 1)
    assert {rank for rank, seed, _ in trials if seed >= 4} == {2, 4}
    assert trials == asked(lambda trial: 5 / trial.rank + trial.seed)


@pytest.mark.parametrize(("stuck", "seeds"), [((), 4), ((1, 2), 8)])
def test_a_ladder_adds_seeds_where_stuck_ones_hide_that_attention_helps(stuck, seeds):
    study = Study(size_key="rank", sizes=[1, 2], seeds=4)
    ladder = Ladder(
        study=study, reference=Trial(2, 0), truncates=True, has_control=True, most_runs=120
    )

    def losses(trial):
        return np.full((2, 10), 1 + (bool(trial.changes) or trial.seed in stuck))

    pairs = play(study, ladder.rounds(), losses, RELATIVE)
    assert {trial.seed for trial in pairs} == set(range(seeds))
    assert without_attention_so_far(study.evidence(ladder.judged(), ladder.controls())).misses


def test_a_descent_stores_ordinary_runs_confirms_its_winner_and_resumes():
    settings = SMALL | {"task.true_rank": 2, "find.predict": False, "find.seeds": 1}
    found = find(settings=settings)
    assert summary()["plausible_ranks"] == [2, 2]
    assert summary()["from_scratch"]["2"] == {"runs": 1, "solved": 1}
    cuts = [run for run in found.runs if run.settings["trainer.start_from"]]
    assert all(minrank.load_model(run).model.rank == run.rank for run in cuts)
    assert any(run.steps == 0 and run.solved for run in cuts)
    (confirmed,) = (s for s in found.verdicts[0].statements if isinstance(s, says.Score))
    assert confirmed.sequences == 4000
    assert confirmed.value not in [run.metrics["relative_excess_risk"] for run in found.runs]
    times = [run.checkpoint.stat().st_mtime_ns for run in found.runs]
    again = find(settings=settings)
    assert again.verdicts == found.verdicts
    Path("out/search.json").unlink()
    with pytest.raises(minrank.MinrankError, match=r"search\.json"):
        minrank.load_sweep("out")
    assert find(settings=settings).verdicts == found.verdicts
    assert [run.checkpoint.stat().st_mtime_ns for run in again.runs] == times


@pytest.mark.parametrize("model", ["softmax", "linear_qk"])
def test_a_cut_to_the_rank_of_the_kernel_changes_no_output(model):
    task = minrank.Teacher(dim=6)
    options = {"signature": task.signature, "heads": 2, "bias": True, "init_scale": 0.5}
    cls = {"softmax": minrank.SoftmaxAttention, "linear_qk": minrank.LinearAttention}[model]
    large, small = cls(rank=5, **options), cls(rank=2, **options)
    x = task.splits[0]["x"][:64]
    with torch.no_grad():
        for head in large.mixers[0].query.weight.view(2, 5, 6):
            head.copy_(torch.randn(5, 2) @ torch.randn(2, 6) / 4)
        large.cut_into(small, x, lambda: 0.0)
        torch.testing.assert_close(small(x), large(x), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kept", [2, 9])
def test_a_kernel_cut_drops_the_features_that_are_not_used(kept):
    task = minrank.Teacher(dim=6)
    options = {"signature": task.signature, "features": "relu", "bias": True, "init_scale": 0.5}
    large, small = (minrank.KernelAttention(rank=rank, **options) for rank in (24, kept))
    x = task.splits[0]["x"][:32]
    with torch.no_grad():
        large.mixers[0].key.bias[torch.randperm(24)[kept:]] = -1e3
        y = large(x)
        large.cut_into(small, x, lambda: (large(x) - y).square().mean().item())
        torch.testing.assert_close(small(x), y, atol=1e-4, rtol=1e-4)


def test_find_searches_the_value_size(cli):
    arguments = [f"{key}={value}" for key, value in SMALL.items()]
    arguments += ["task.true_rank=2", "rank=2", "task.value_size=2", "find.seeds=1", "logger=csv"]
    code, out, err = cli("find", "find.key=model.value_size", *arguments, "out=out")
    assert (code, summary()["plausible_ranks"], summary()["predicted_rank"]) == (0, [2, 2], None)
    assert "value size 2 is enough. Value size 1 was too small" in out
    assert "only the rank can be truncated" in err
    assert {row["rank"] for row in rows()} == {"2"}


def test_noise_labels_get_no_verdict_and_the_users_own_keys_are_not_tuned():
    rng = np.random.default_rng(0)
    settings = {"trainer.max_steps": 50, "find.seeds": 1, "model.width": 2, "optimizer.lr": 0.02}
    found = find(
        data=(rng.normal(size=(200, 3, 2)), 9999 * rng.integers(2, size=200)), settings=settings
    )
    assert (found.plausible_ranks, found.smallest_solving_rank) == (None, None)
    (tuning,) = (s for s in found.verdicts[0].statements if isinstance(s, says.TunedReference))
    assert list(tuning.values) == ["model.positions"]


def test_a_sweep_tunes_a_key_and_compares_models_by_their_state():
    grid = {"optimizer.lr": [1e-6, 0.03], "model.heads": [1, 2]}
    settings = SMALL | {"tune": "optimizer.lr", "against": "state_size", "trainer.max_steps": 50}
    found = sweep(rank=[1, 2], grid=grid, settings=settings)
    assert [v.settings for v in found.verdicts] == [{"model.heads": 1}, {"model.heads": 2}]
    assert all(
        "optimizer.lr is 0.03 at rank 1, 0.03 at rank 2" in v.sentence for v in found.verdicts
    )
    (frontier,) = minrank.load_sweep("out").frontiers
    assert [d.size for d in frontier.designs] == [4 * h * (r + 6) for h in (1, 2) for r in (1, 2)]
    assert "median and range over seeds" in Path("out/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("find find.key=model.window", "not a key of model=softmax"),
        ("find find.key=model.heads model.heads=2", "find chooses model.heads"),
        ("find find.key=model.heads find.method=descent", "only the rank can be truncated"),
        ("find tune=optimizer.lr", "train -m"),
        ("train tune=optimizer.lr", "not swept"),
        ("train task.value_size=17", "larger than task.dim"),
    ],
)
def test_bad_input(cli, arguments, cause):
    code, _, err = cli(*arguments.split(), *QUICK)
    assert code == 2
    assert cause in err


@pytest.mark.parametrize(("lead", "filled"), [(0.3, []), (0.02, [15, 16, 17])])
def test_ranks_skipped_above_a_doubtful_winner_get_models(lead, filled):
    study = Study(size_key="rank", sizes=range(1, 33), seeds=1)

    def add(trial):
        loss = 1 - (lead if trial.rank == 14 else 0.3)
        settings = {"trainer.start_from": trial.parent, "trainer.max_steps": trial.length}
        scores = np.full((2, 3), loss)
        run, kept = scored_run(trial.rank, 0, *scores, minrank.Criterion(target=1), settings)
        measured = {"loss": loss, "standard_error": 0.005}
        study.add(trial, replace(run, metrics=measured, validation=measured), kept)

    for rank in (14, 18):
        add(Trial(rank, 0))
    for trials in make_safe(study, truncates=True):
        for trial in trials:
            add(trial)
    assert sorted(trial.rank for trial in study.runs if trial.parent) == filled


@pytest.mark.parametrize("works_from", [8, 9, 13, 32])
def test_an_answer_that_only_a_cut_reached_is_then_trained_from_scratch(works_from):
    """The test part rejects rank 7, which alone was trained from scratch beside the largest."""
    criterion, sizes = minrank.Criterion(target=1), list(range(1, 33))

    def run(rank, second, third, parent=None):
        scores = np.full((2, 10), [[second], [third]])
        return scored_run(rank, 0, *scores, criterion, {"trainer.start_from": parent})

    searched = [run(32, 0.1, 0.1), run(8, 0.5, 0.5, "a"), run(7, 0.9, 2, "b"), run(7, 2, 2)]
    later = []
    while True:
        facts = SearchFacts(
            run_ids=[own.run_id for own, _ in searched],
            scratch_ids=[own.run_id for own, _ in later],
            ranks=sizes,
            full_rank=32,
            predicted_rank=None,
            stopped=None,
            settings={},
        )
        evidence = evidence_of(searched + later)
        verdict = judge(Evidence.of_search(facts, evidence.runs, evidence.scores), {})
        if (size := next_size_from_scratch(verdict, sizes)) is None:
            break
        later.append(run(size, *[0.5 if size >= works_from else 2] * 2))
    assert (verdict.smallest_solving_rank, verdict.smallest_from_scratch) == (8, works_from)
    assert f"rank 8 meets the target in {int(works_from == 8)} of 1" in verdict.sentence
    assert f"rank {works_from} meets the target in 1 of 1" in verdict.sentence
    assert len(later) <= 9


@pytest.mark.parametrize(("linear", "positions"), [(0.1, "learned"), (1.5, None)])
def test_a_reference_that_trails_the_linear_fit_keeps_its_positions(linear, positions):
    study = Study(size_key="rank", sizes=[1, 2], seeds=1, fits={"linear": {"validation": linear}})
    tuning = tune(study, {"model.positions": "learned"}, (), lambda _: 2)
    for trial in next(tuning):
        scores = np.full((2, 10), 1.1 if trial.changes else 1.0)
        fields = {"settings": trial.changes, "sees_order": bool(trial.changes)}
        study.add(trial, *scored_run(2, 0, *scores, **fields))
    with pytest.raises(StopIteration) as stop:
        next(tuning)
    assert dict(stop.value.value.changes).get("model.positions") == positions
