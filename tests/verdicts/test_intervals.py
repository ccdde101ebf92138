from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from simulated import (
    LOSSES,
    Guesser,
    evidence_of,
    guessed_labels,
    macro_f1,
    noisy_sweep,
    on_the_boundary,
    scored_run,
)

import minrank
from minrank.training.evaluation import score
from minrank.verdicts import statements as says
from minrank.verdicts.comparison import frontiers, tuned
from minrank.verdicts.intervals import Sample, difference_interval, mean_interval
from minrank.verdicts.judge import judge

TARGET = minrank.Criterion(target=1.0)


def said(verdict, kind):
    return [statement for statement in verdict.statements if isinstance(statement, kind)]


@pytest.mark.quick
def test_the_limits_agree_with_those_known_for_normal_losses_and_for_shares():
    rng = np.random.default_rng(0)
    values = rng.normal(size=3000)
    found = mean_interval(Sample.of(values))
    expected = scipy.stats.ttest_1samp(values, 0).confidence_interval(0.9)
    assert found.lower < expected.low < expected.high < found.upper
    assert found.upper - found.lower < 1.06 * (expected.high - expected.low)

    # With sequences that agree, it is the paired t test of the seeds.
    own, reference = rng.normal(size=(2, 5))
    samples = ({s: Sample.of(np.full(20, v)) for s, v in enumerate(x)} for x in (own, reference))
    found = difference_interval(*samples)
    expected = scipy.stats.ttest_rel(own, reference).confidence_interval(0.9)
    assert (found.lower, found.upper) == pytest.approx(expected)

    for right in (1000, 1700, 1990, 2000):
        found = mean_interval(Sample.of((np.arange(2000) < right).astype(float)), (0, 1))
        expected = scipy.stats.binomtest(right, 2000).proportion_ci(0.9, "exact")
        assert (found.lower, found.upper) == pytest.approx(expected, abs=3e-5)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("kind", LOSSES)
def test_skewed_losses_on_the_boundary_are_rarely_called_enough(kind, relative):
    rng, tries = np.random.default_rng(0), 150
    wrong = sum(on_the_boundary(kind, 1000, relative, rng) == "enough" for _ in range(tries))
    assert wrong <= scipy.stats.binom.ppf(0.99, tries, 0.05)


def test_neighbours_that_share_a_loss_count_as_one():
    rng = np.random.default_rng(0)
    of_blocks = rng.normal(size=30)
    grouped = mean_interval(Sample.of(of_blocks.repeat(8), np.arange(30).repeat(8)))
    expected = mean_interval(Sample.of(of_blocks))
    assert (grouped.lower, grouped.upper) == pytest.approx((expected.lower, expected.upper))


@pytest.mark.quick
def test_a_few_groups_show_no_rank_to_be_enough():
    run, scores = scored_run(1, 0, *np.full((2, 90), 0.1), TARGET)
    assert judge(evidence_of([(run, scores)]), {}).plausible_ranks == [1, 1]
    verdict = judge(evidence_of([(run, scores | {"test_groups": np.arange(90) // 30})]), {})
    assert verdict.plausible_ranks == [1, None]
    assert "90 sequences in 3 groups" in verdict.sentence


class MacroF1(minrank.Task):
    criterion = minrank.Criterion(metric="f1", target=0.5, maximize=True)

    def metrics(self, prediction, batch):
        return {"f1": macro_f1(prediction.argmax(-1).numpy(), batch["y"].numpy())}


def test_a_metric_with_no_value_for_each_sequence_gets_scipys_bootstrap_interval():
    part = guessed_labels(400, np.random.default_rng(0))
    _, scores = score(Guesser(), MacroF1(), part, torch.device("cpu"), "test")
    run, _ = scored_run(1, 0, scores["test"], scores["test"], MacroF1.criterion)
    verdict = judge(evidence_of([(run, scores)]), {})
    assert "a test set of 400 sequences" in verdict.sentence

    pairs = part["x"][:, 0].argmax(-1).numpy(), part["y"].numpy()
    expected = scipy.stats.bootstrap(
        pairs, macro_f1, paired=True, confidence_level=0.9, n_resamples=1000, method="basic", rng=0
    ).confidence_interval
    row = verdict.row(1)
    assert row.upper - row.lower == pytest.approx(expected.high - expected.low, rel=0.2)
    assert row.estimate == pytest.approx(macro_f1(*pairs))


@pytest.mark.parametrize(
    ("seed_noise", "sequence_noise"), [(0.02, 0.01), (0.001, 0.3), (0.01, 0.1)]
)
def test_ranks_at_the_tolerance_are_wrongly_called_one_time_in_twenty(seed_noise, sequence_noise):
    """This is the worst case, and five such ranks must make it no worse."""
    rng, enough, short, tries = np.random.default_rng(0), 0, 0, 200
    for _ in range(tries):
        excess = dict.fromkeys(range(1, 6), 0.02) | {8: 0}
        evidence = noisy_sweep(excess, rng, seed_noise=seed_noise, sequence_noise=sequence_noise)
        low, high = judge(evidence, {}).plausible_ranks
        enough, short = enough + (high < 8), short + (low > 1)
    low, high = scipy.stats.binom.interval(0.999, tries, 0.05)
    assert low <= enough + short
    assert max(enough, short) <= high


@pytest.mark.quick
def test_a_clear_threshold_is_exact_and_an_unclear_one_is_a_range():
    rng = np.random.default_rng(0)
    clear = noisy_sweep({1: 0.5, 2: 0.2, 3: 0, 8: 0}, rng, seed_noise=0.001, sequence_noise=0.01)
    verdict = judge(clear, {})
    assert (verdict.plausible_ranks, verdict.smallest_solving_rank) == ([3, 3], 3)
    assert [row.state for row in verdict.ranks] == ["short", "short", "enough", "enough"]

    verdict = judge(noisy_sweep({1: 0.9, 2: 0.02, 8: 0}, rng, sequences=20), {})
    assert verdict.plausible_ranks == [2, 8]
    assert "Rank 2 may be enough: " in verdict.sentence
    assert "No smaller rank matched it" not in verdict.sentence


@pytest.mark.parametrize("source", ["seeds", "sequences"])
def test_it_asks_for_more_of_whichever_is_noisier(source):
    wobble = np.array([-1, 1, -1, 1])
    seeds = 0.02 * wobble * (source == "seeds")
    sequences = 0.2 * np.tile(wobble, 25) * (source == "sequences")
    pairs = [scored_run(8, seed, *np.ones((2, 100))) for seed in range(4)]
    pairs += [scored_run(2, seed, *[1.01 + seeds[seed] + sequences] * 2) for seed in range(4)]
    (advice,) = said(judge(evidence_of(pairs), {}), says.MoreEvidence)
    # The count at which t times the standard error is the distance to the tolerance.
    expected = {"seeds": (30, 0), "sequences": (0, 1200)}[source]
    assert (advice.seeds or 0, advice.sequences or 0) == pytest.approx(expected, rel=0.1)


def test_it_asks_for_more_groups_where_sequences_come_in_groups():
    losses = np.repeat(0.97 + 0.2 * np.tile([-1, 1], 10), 5)
    run, scores = scored_run(1, 0, losses, losses, TARGET)
    verdict = judge(evidence_of([(run, scores | {"test_groups": np.arange(100) // 5})]), {})
    (advice,) = said(verdict, says.MoreEvidence)
    assert advice.sequences == pytest.approx(5 * advice.groups, rel=0.1)
    assert f"in {advice.groups} groups in all" in verdict.sentence


@pytest.mark.quick
def test_a_verdict_reads_result_score_saving_and_next_step():
    pairs = [
        scored_run(rank, 0, *np.full((2, 10), loss), TARGET, parameters=100 * rank)
        for rank, loss in {1: 2.0, 4: 0.5, 8: 0.4}.items()
    ]
    assert list(map(str, judge(evidence_of(pairs), {}).lines()))[:4] == [
        "Trained: rank 4 is enough. Ranks 2 and 3 were not tried. "
        "Rank 1 was too small in 1 run of up to 100 steps.",
        "Score: held-out loss 0.5 at rank 4, on a test set of 10 sequences. "
        "Its 95% limit of 0.5 meets the target of 1.",
        "Saves: 50% of the parameters (400 against 800) of rank 8.",
        "Next: try rank=2,3 too.",
    ]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("linear", "cautions", "answers"), [(1.1, False, True), (0.9, True, True), (0.1, False, False)]
)
def test_a_better_linear_fit_is_a_caution_until_it_voids_the_verdict(linear, cautions, answers):
    evidence = evidence_of([scored_run(rank, 0, *np.ones((2, 10))) for rank in (1, 2)])
    fits = {"linear": {"validation": linear, "test": linear, "loss": linear}}
    verdict = judge(replace(evidence, fits=fits), {})
    assert bool(said(verdict, says.LinearIsBetter)) == cautions
    assert bool(verdict.smallest_solving_rank) == answers


@pytest.mark.quick
def test_one_seed_is_said_not_to_cover_seed_noise():
    rng = np.random.default_rng(0)
    assert said(judge(noisy_sweep({1: 0.5, 2: 0}, rng, seeds=1), {}), says.OneSeed)
    assert not said(judge(noisy_sweep({1: 0.5, 2: 0}, rng), {}), says.OneSeed)


@pytest.mark.quick
def test_the_model_is_chosen_on_the_second_part_and_judged_on_the_third():
    lucky = scored_run(2, 0, [0.8] * 10, [0.5] * 10, TARGET)
    chosen = scored_run(2, 1, [0.7] * 10, [1.5] * 10, TARGET)
    larger = scored_run(4, 0, [0.6] * 10, [0.6] * 10, TARGET)
    verdict = judge(evidence_of([lucky, chosen, larger]), {})
    assert verdict.plausible_ranks == [1, 4]
    assert verdict.row(2).state == "undecided"


def test_a_failed_large_rank_does_not_hide_a_small_one_that_meets_the_target():
    losses = {1: 3.0, 2: 0.5, 8: 2.0}
    pairs = [scored_run(rank, 0, [loss] * 10, [loss] * 10, TARGET) for rank, loss in losses.items()]
    assert judge(evidence_of(pairs), {}).plausible_ranks == [2, 2]


def test_a_cut_that_did_not_recover_is_not_short_until_fresh_starts_fail():
    cut = scored_run(1, 0, [3] * 10, [3] * 10, TARGET, {"trainer.start_from": "a"})
    fresh, solved = (
        scored_run(1, 0, [3] * 10, [3] * 10, TARGET),
        scored_run(2, 0, [0] * 10, [0] * 10, TARGET),
    )
    assert judge(evidence_of([cut, solved]), {}).plausible_ranks == [1, 2]
    assert judge(evidence_of([cut, fresh, solved]), {}).plausible_ranks == [2, 2]


@pytest.mark.parametrize(("sequences", "plausible"), [(50, [1, None]), (1000, [1, 1])])
def test_a_few_right_answers_do_not_show_a_high_accuracy(sequences, plausible):
    criterion = minrank.Criterion(metric="accuracy", target=0.99, maximize=True)
    run = scored_run(1, 0, *np.ones((2, sequences)), criterion)
    assert judge(evidence_of([run]), {}).plausible_ranks == plausible


def test_a_gain_that_could_be_chance_gets_no_verdict():
    scores = 1.8 + np.tile([-1, 1], 5)
    verdict = judge(evidence_of([scored_run(rank, 0, scores, scores) for rank in (1, 2)]), {})
    assert verdict.plausible_ranks is None
    assert "could be chance" in verdict.sentence


def test_a_key_is_tuned_on_the_second_part_at_each_rank():
    losses = {
        (1, 0.1): (0.5, 0.9),
        (1, 0.2): (0.6, 0.1),
        (2, 0.1): (0.7, 0.7),
        (2, 0.2): (0.4, 0.8),
    }
    pairs = [
        scored_run(rank, 0, [second] * 3, [third] * 3, TARGET, {"optimizer.lr": rate})
        for (rank, rate), (second, third) in losses.items()
    ]
    evidence, choice = tuned(evidence_of(pairs), "optimizer.lr")
    assert choice.values == {1: 0.1, 2: 0.2}
    assert [row.median for row in judge(evidence, {}).ranks] == pytest.approx([0.9, 0.8])


@pytest.mark.parametrize("seed", range(10))
def test_the_frontier_holds_the_models_that_nothing_smaller_or_equal_beats(seed):
    rng, judged, models = np.random.default_rng(seed), [], []
    for heads in (1, 2, 4):
        pairs = []
        for rank in (1, 2, 4, 8):
            loss, size = rng.uniform(0.5, 2), heads * rank
            models.append((size, loss))
            pairs.append(
                scored_run(
                    rank,
                    0,
                    [loss] * 10,
                    [loss] * 10,
                    TARGET,
                    {"model.heads": heads},
                    state_size=size,
                )
            )
        judged.append(({"model.heads": heads}, evidence_of(pairs)))
    (found,) = frontiers(judged, "state_size")
    best = sorted(m for m in models if not any(o[0] <= m[0] and o[1] < m[1] for o in models))
    marked = [(d.size, d.median) for d in found.designs if d.on_frontier]
    np.testing.assert_allclose(marked, best)
    solving = [size for size, loss in models if loss <= 1]
    assert found.verdict.smallest_solving_rank == min(solving, default=None)
