from dataclasses import replace

import pytest
import torch
import unusual
from helpers import (
    ONE_STACK,
    assert_same_runs,
    attention_data,
    log,
    rows,
    run_settings,
    summary,
    sweep,
)

import minrank
from minrank.launch.plan import PlannedRun, pack, stack_bytes
from minrank.launch.workers import can_fork
from minrank.training.stopping import ending


@pytest.mark.parametrize(
    "arguments",
    [
        {"rank": [1, 3], "grid": {"optimizer.lr": [0.003, 0.02], "task.seed": [0, 1]}},
        {"model": "linear_qk", "settings": {"model.heads": 2, "model.causal": True}},
        {"grid": {"optimizer": ["sgd", "adamw"], "trainer.gradient_clip": [0, 0.01]}},
        {"grid": {"trainer.eval_every": [7, 20], "trainer.batch_size": [5, 2000]}},
        {"data": attention_data(2, size=50)},
        {"model": unusual.Stateful},
    ],
    ids=["grid", "heads", "optimizers", "budgets", "file", "stateful"],
)
def test_stacked_and_basic_runs_agree(arguments):
    arguments = {"rank": 2, "seed": [0, 1], "settings": {}} | arguments
    arguments["settings"] = {"trainer.eval_every": 8} | arguments["settings"]
    basic = sweep("basic", 20, launcher="basic", **arguments)
    stacked = sweep("out", 20, **arguments | {"settings": arguments["settings"] | ONE_STACK})
    assert_same_runs(stacked.runs, basic.runs)
    assert "stacking it raised" not in log()


def test_launchers_and_early_stopping_give_the_same_verdicts():
    stacked = sweep("a", rank=[3, 4], seed=2)
    basic = sweep("b", rank=[3, 4], seed=2, launcher="basic")
    whole = sweep("c", rank=[3, 4], seed=2, settings={"trainer.early_stop": False})
    for result in (stacked, basic, whole):
        assert [run.solved for run in result.runs] == [False, True]
    assert all(run.steps < 1000 for run in stacked.runs)
    assert all(run.steps == 1000 for run in whole.runs)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (unusual.OwnStep, "its own training_step"),
        (unusual.Dropout, "random"),
        (unusual.HiddenState, "neither a parameter nor a buffer"),
    ],
)
def test_what_cannot_stack_runs_alone_and_the_log_says_why(model, reason):
    stacked = sweep("out", 20, model=model, rank=2, seed=[0, 1], settings=ONE_STACK)
    assert reason in log()
    assert_same_runs(
        stacked.runs, sweep("basic", 20, model=model, rank=2, seed=[0, 1], launcher="basic").runs
    )


@pytest.mark.quick
@pytest.mark.parametrize("rate", [1e4, 1e30])
def test_a_diverging_neighbour_changes_nothing(rate):
    settings = ONE_STACK | {"trainer.gradient_clip": 1.0}
    both = sweep("out", 100, rank=2, grid={"optimizer.lr": [0.01, rate]}, settings=settings)
    assert [run.status for run in both.runs] == ["ok", "diverged"]
    assert "optimizer.lr" in both.runs[1].cause
    assert [row["solved"] for row in rows()] == ["false", "false"]
    assert_same_runs(both.runs[:1], sweep("alone", 100, rank=2, settings=settings).runs)


def test_a_failed_run_is_recorded_and_tried_again(cli, monkeypatch):
    arguments = ["train", "-m", "model._target_=unusual.RaisesAtRankTwo", "rank=1,2,3", "out=out"]
    arguments += ["logger=csv", "trainer.max_steps=20"]
    code, out, _ = cli(*arguments)
    assert (code, [row["status"] for row in rows()]) == (1, ["ok", "failed", "ok"])
    assert "is cursed" in out
    assert "is cursed" in summary()["unsuccessful"][0]["cause"]
    assert cli("report", "out")[0] == 1
    monkeypatch.setenv("MENDED", "1")
    assert cli(*arguments)[0] == 0
    assert {row["status"] for row in rows()} == {"ok"}


@pytest.mark.skipif(not can_fork(), reason="workers need fork")
def test_a_run_that_kills_its_process_fails_alone():
    result = sweep(
        steps=20,
        model=unusual.DiesAtRankTwo,
        rank=[1, 2, 3, 4],
        settings={"hydra.launcher.workers": 2},
    )
    assert [run.status for run in result.runs] == ["ok", "failed", "ok", "ok"]
    assert "SIGKILL" in result.runs[1].cause


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(10))
def test_packing_keeps_every_run_within_the_limits(seed):
    torch.manual_seed(seed)
    count, size, workers = (int(torch.randint(1, top, ())) for top in (200, 40, 9))
    by_task = [run_settings(f"task.seed={seed}") for seed in range(2)]
    runs = [
        PlannedRun(replace(by_task[i % 2], seed=i, rank=1 + i % 3), 10**6 * (1 + i % 3), 10**6)
        for i in range(count)
    ]
    stacks = pack(runs, size=size, memory=3e7, workers=workers)
    assert sorted(run.spec.seed for stack in stacks for run in stack) == list(range(count))
    assert all(0 < len(stack) <= size and stack_bytes(stack) <= 3e7 for stack in stacks)
    assert len(stacks) >= min(workers, count // 2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("curve", "schedule", "stops"),
    [
        ([1.0] * 19, "cosine", False),
        ([1.0] + [0.3] * 9, "cosine", False),
        ([1.0] + [0.3] * 18, "constant", False),
        ([1.0] + [0.002] * 18, "cosine", False),
        ([1.0] + [0.3] * 17 + [0.2], "cosine", False),
        ([1.0, 0.3, 1e-4], "cosine", False),
        ([1.0] + [0.3] * 18, "cosine", True),
        ([1.0, 1e-4, 1e-4], "constant", True),
    ],
)
def test_early_stopping_spares_a_run_that_could_still_change(curve, schedule, stops):
    history = [{"step": 50 * index, "loss": loss} for index, loss in enumerate(curve)]
    spec = run_settings(f"optimizer.schedule={schedule}")
    assert bool(ending(spec, minrank.Criterion(target=1e-3), history)) == stops


@pytest.mark.parametrize(
    ("losses", "training_loss", "eval_every", "stops"),
    [
        ([2.0, 0.2, 0.21, 0.2001], 1e-3, 50, True),
        ([2.0, 0.2, 0.1995, 0.199], 1e-3, 50, True),
        ([2.0, 0.2, 0.21], 1e-3, 50, False),
        ([2.0, 0.2, 0.21, 0.19], 1e-3, 50, False),
        ([2.0, 0.2, 0.3, 0.3], 1e-2, 50, False),
        ([2.0, 0.2, 0.3, 0.3], 1e-3, 5, False),
    ],
)
def test_a_run_that_knows_its_data_by_heart_stops_once_it_gets_no_better(
    losses, training_loss, eval_every, stops
):
    history = [
        {"step": eval_every * index, "loss": loss, "train_loss": training_loss}
        for index, loss in enumerate(losses)
    ]
    spec = run_settings("trainer.validation=0.2")
    assert bool(ending(spec, minrank.Criterion(), history)) == stops


def test_a_slow_start_is_not_a_failure():
    # A large eps makes Adam as slow as plain descent while gradients are small.
    settings = {
        "task.mixer": "linear_qk",
        "optimizer.eps": 1e-2,
        "optimizer.lr": 0.05,
        "model.init_scale": 0.002,
    }
    (run,) = sweep(steps=2000, model="linear_qk", rank=4, settings=settings).runs
    assert run.history()[3]["relative_excess_risk"] > 0.99
    assert run.solved
