import random
from pathlib import Path

import pytest
from helpers import attention_data, rows, summary

import minrank
from minrank.search.bracket import Bracket

SMALL = ["task.dim=8", "seq_len=5", "trainer.max_steps=400", "logger=csv", "out=out"]


def play(bracket, solves):
    solved = {}
    while trials := bracket.next(solved):
        assert not solved.keys() & set(trials)
        solved |= {trial: solves(trial) for trial in trials}
    return solved


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(40))
def test_a_bracket_finds_the_threshold_from_any_start_despite_unlucky_trials(seed):
    rng = random.Random(seed)
    ranks = sorted(rng.sample(range(1, 200), rng.randint(1, 60)))
    true_rank = rng.choice(ranks)
    bracket = Bracket(ranks=ranks, start=[rng.choice(ranks)], seeds=2, guessed=seed % 2)
    solved = play(bracket, lambda t: t.rank >= true_rank and (t.length > 1 or rng.random() < 0.6))
    assert bracket.solving(solved) == true_rank
    assert {trial.rank for trial in solved} <= set(ranks)
    if true_rank > ranks[0]:
        below = [trial for trial in solved if trial.rank == ranks[ranks.index(true_rank) - 1]]
        longer = [trial for trial in below if trial.length > 1]
        assert (len({t.seed for t in longer}), len({t.rate for t in longer})) == (6, 3)
    assert len(solved) <= 120


@pytest.mark.quick
def test_a_bracket_retries_the_largest_rank_before_giving_up():
    solved = play(Bracket(ranks=range(1, 17), start=[1], seeds=1), lambda trial: False)
    assert {trial.rank for trial in solved if trial.length > 1} == {16}


@pytest.mark.parametrize(
    ("arguments", "predicted"),
    [([], 3), (["find.predicted_rank=7"], 7), (["find.predicted_rank=1"], 1)],
)
def test_find_gives_the_true_rank_whatever_the_prediction(cli, arguments, predicted):
    code, out, _ = cli("find", "task.true_rank=3", *arguments, *SMALL)
    found = summary()
    assert (code, found["smallest_solving_rank"], found["largest_failing_rank"]) == (0, 3, 2)
    assert (found["predicted_rank"], found["proven_lower_bound"], found["runs"]) == (
        predicted,
        None,
        len(rows()),
    )
    assert minrank.load_model(found["checkpoint"]).model.rank == 3
    assert "Trained: rank 3" in out
    assert cli("report", "out")[1] == out.lstrip()


def test_a_budget_stops_the_search_and_the_same_out_resumes_it(cli):
    code, out, _ = cli("find", "task.true_rank=2", "find.max_runs=5", *SMALL)
    assert (code, summary()["complete"], len(rows())) == (1, False, 2)
    assert "not finished" in out
    code, _, err = cli("find", "task.true_rank=2", *SMALL)
    assert (code, summary()["complete"]) == (0, True)
    assert "2 already finished" in err


def test_when_full_rank_fails_rank_is_not_what_is_missing(cli):
    code, out, _ = cli(
        "find",
        "task=fixed_operator",
        "task.dim=3",
        "trainer.max_steps=100",
        "logger=csv",
        "out=out",
    )
    assert (code, summary()["smallest_solving_rank"], summary()["largest_failing_rank"]) == (
        0,
        None,
        3,
    )
    assert "that is full rank, so look to the model" in out
    assert "equivariant floor" in out


def test_a_file_with_no_target_gets_a_full_rank_reference():
    found = minrank.find(
        data=attention_data(2),
        settings={"trainer.max_steps": 300},
        out="out",
        logger="csv",
        progress=False,
    )
    assert found.smallest_solving_rank == 2
    assert found.verdicts[0].relative
    largest = max(found.runs, key=lambda run: run.rank)
    assert found.verdicts[0].ranks[-1].rank in (10, largest.settings["model.width"])


def test_with_no_validation_set_every_rank_gets_the_references_effort():
    settings = {
        "trainer.max_steps": 300,
        "trainer.validation": 0,
        "find.seeds": 1,
        "find.max_rank": 4,
    }
    found = minrank.find(
        data=attention_data(2), settings=settings, out="out", logger="csv", progress=False
    )
    assert found.plausible_ranks == [2, 2]
    assert summary()["attention_helps"]
    assert not found.verdicts[0].has_intervals


def test_a_curve_starts_from_the_proof_and_keeps_to_the_models_ranks(cli):
    arguments = ["model=kernel", "model.features=hedgehog", "task=retrieval", "task.num_keys=3,6"]
    assert cli("find", "-m", *arguments, "trainer.max_steps=200", "logger=csv", "out=out")[0] == 0
    assert [v["proven_lower_bound"] for v in summary()["verdicts"]] == [3, 6]
    assert all(v["smallest_solving_rank"] for v in summary()["verdicts"])
    assert all(
        int(row["rank"]) % 2 == 0 and int(row["rank"]) >= int(row["task.num_keys"])
        for row in rows()
    )


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("rank=3", "find chooses"),
        ("find.max_run=3", "find.max_runs"),
        ("-m seed=1,2", "varies seed"),
        ("bits=3", "not read"),
        ("model=linear_qk task=retrieval find.max_rank=5", "a proof excludes"),
    ],
)
def test_bad_input(cli, arguments, cause):
    code, _, err = cli("find", *arguments.split())
    assert code == 2
    assert cause in err
    assert not list(Path().iterdir())


def test_a_search_and_a_sweep_do_not_share_a_folder(cli):
    cli("train", "trainer.max_steps=1", "logger=csv", "out=out")
    assert "another command" in cli("find", *SMALL)[2]
