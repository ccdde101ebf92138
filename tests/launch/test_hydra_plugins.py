"""Other people's launchers and sweepers, and `wandb agent`."""

import json
import math
import shlex
import sqlite3
from contextlib import closing
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
from helpers import (
    HEADER,
    QUICK,
    ROOT,
    attention_data,
    experiment,
    has_ended,
    rows,
    stamps,
    start,
    summary,
    sweep,
    wait_for,
)
from local_slurm import queue, slurm

import minrank

RECIPES = ROOT / "docs/examples/recipes"
# Rank 2 solves this within the budget, and rank 1 cannot.
GRID = ["train", "-m", "rank=1,2", "task.true_rank=2", "task.dim=4", "seq_len=4"]
GRID += ["trainer.max_steps=300", "optimizer.lr=0.03", "logger=csv"]
JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def assert_same_as_stacked(cli, out, *settings):
    assert cli(*GRID, *settings, "out=stacked")[0] == 0
    assert summary(out)["smallest_solving_rank"] == summary("stacked")["smallest_solving_rank"] == 2
    for row, stacked in zip(rows(out), rows("stacked"), strict=True):
        assert (row["run_id"], row["solved"]) == (stacked["run_id"], stacked["solved"])
        assert float(row["loss"]) == pytest.approx(float(stacked["loss"]), rel=1e-3)
    assert Path(out, "report.html").exists()


def test_hydras_basic_launcher_gives_the_same_runs(cli):
    assert cli(*GRID, "hydra/launcher=basic", "out=out")[0] == 0
    assert_same_as_stacked(cli, "out")
    assert yaml.safe_load(Path("out/1/.hydra/config.yaml").read_text())["rank"] == 2


def test_a_killed_joblib_sweep_resumes_and_gives_the_same_runs(cli, server, log_in):
    # Saving at each step, the run that starts last is far from its end when the kill comes.
    often = "trainer.eval_every=1"
    arguments = [*GRID, *JOBLIB, often, "trainer.checkpoint_seconds=0", "out=out"]
    process = start(*arguments)
    wait_for(lambda: len(stamps("checkpoint.pt")) == 2 or process.poll() is not None, seconds=300)
    assert process.poll() is None, process.communicate()[0]
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.communicate()
    wait_for(lambda: all(map(has_ended, family)))
    assert not Path("out/summary.json").exists()
    log_in()
    assert cli(*arguments, "trainer.checkpoint_seconds=5", "logger=wandb")[0] == 0
    assert any(run.resumed_from for run in minrank.load_sweep("out").runs)
    assert_same_as_stacked(cli, "out", often)
    assert len(server.runs) == 3
    for row in rows():
        last = list(server.history[row["run_id"]].values())[-1]
        assert last["loss"] == pytest.approx(float(row["loss"]))


def test_submitit_on_slurm_gives_the_same_runs(cli, cluster):
    launcher = ["hydra/launcher=submitit_slurm", "hydra.launcher.mem_gb=2"]
    code, _, err = cli(*GRID, *launcher, "hydra.launcher.partition=absent", "out=out")
    assert (code, "hydra/launcher=submitit_slurm failed" in err) == (2, True)
    assert cli(*GRID, *launcher, "out=out")[0] == 0
    assert len(list(Path("out/.submitit").glob("*/*_result.pkl"))) == 2
    assert_same_as_stacked(cli, "out")


def test_an_experiment_that_chooses_slurm_submits(cli, cluster):
    wait_for(lambda: not queue())
    chosen = experiment(HEADER + "defaults:\n  - override /hydra/launcher: slurm\n")
    held = ["wait=false", "mem_gb=2", "additional_parameters={hold:true}"]
    assert cli("train", *chosen, *QUICK, *(f"hydra.launcher.{key}" for key in held))[0] == 0
    job, state = queue()[-2:]
    slurm("scancel", job)
    assert (state, list(Path().rglob("result.json"))) == ("PENDING", [])


@pytest.mark.parametrize("launcher", ["joblib", "slurm"])
def test_a_job_finds_the_same_code_as_its_command(cli, request, launcher):
    if launcher == "slurm":
        request.getfixturevalue("cluster")
    own = ["--config-dir", ROOT / "docs/examples/own_model", "model=scaled", "trainer.max_steps=3"]
    command = ["train", "-m", *own, "rank=1,2", "logger=csv", "out=out"]
    assert cli(*command, f"hydra/launcher={launcher}")[0] == 0
    assert len(list(Path("out/runs").glob("*/probe.pt"))) == 2
    assert "Training 0 runs" in cli(*command)[2]


def test_python_and_find_launch_through_a_plugin():
    # With one job at a time, joblib works in this process.
    settings = {"hydra.launcher.n_jobs": 1, "task.true_rank": 1, "task.dim": 4, "find.seeds": 1}
    found = minrank.find(
        launcher="joblib", settings=settings, out="out", logger="csv", progress=False
    )
    assert found.smallest_solving_rank == 1
    jobs = [yaml.safe_load(file.read_text()) for file in Path("out").glob("*/.hydra/config.yaml")]
    assert {job["task"]["dim"] for job in jobs} == {4}
    assert sorted(job["rank"] for job in jobs) == sorted(run.rank for run in found.runs)


def test_recipe_tuning_the_rate_with_optuna(cli):
    arguments = ["train", "-cd", RECIPES, "+experiment=tune_rate", "hydra.sweeper.n_trials=6"]
    arguments += ["hydra.launcher.workers=1", *QUICK, "out=out"]
    assert cli(*arguments)[0] == 0
    best = min(minrank.load_sweep("out").runs, key=lambda run: run.metrics["relative_excess_risk"])
    found = yaml.safe_load(Path("out/optimization_results.yaml").read_text())
    assert found["best_params"] == {"optimizer.lr": best.settings["optimizer.lr"]}
    assert found["best_value"] == best.metrics["relative_excess_risk"]
    assert len(rows()) == 6
    assert len(minrank.load_sweep("out").verdicts) == 1
    before = stamps("result.json")
    assert cli(*arguments)[0] == 0
    assert stamps("result.json").keys() == before.keys()


def test_optuna_keeps_its_study_in_a_database(cli):
    """The versions of `.[dev]` work. With a later SQLAlchemy, one line says what to install."""
    arguments = ["train", "-cd", RECIPES, "+experiment=tune_rate", "hydra.sweeper.n_trials=2"]
    code, _, err = cli(*arguments, "hydra.sweeper.storage=sqlite:///s.db", *QUICK, "out=out")
    if metadata.version("sqlalchemy").startswith("1."):
        with closing(sqlite3.connect("s.db")) as database:
            assert database.execute("select state from trials").fetchall() == [("COMPLETE",)] * 2
        assert code == 0
    else:
        assert (code, err.count("\n"), "pip install 'sqlalchemy<2'" in err) == (2, 1, True)
        assert not Path("out").exists()


def save_data():
    np.savez("d.npz", **dict(zip("XY", attention_data(2, size=60), strict=True)))
    return ["task=file", "task.path=d.npz", "trainer.max_steps=20", "out=out"]


def test_optuna_never_sees_the_data_that_judge(cli):
    tuning = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "rank=int(interval(1,4))"]
    joblib = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=1"]
    assert cli("train", "-m", *tuning, *joblib, *save_data(), "logger=csv")[0] == 0
    runs = minrank.load_sweep("out").runs
    best = yaml.safe_load(Path("out/optimization_results.yaml").read_text())["best_value"]
    assert best == min(run.validation["relative_loss"] for run in runs)
    assert best not in [run.metrics["relative_loss"] for run in runs]


def test_a_run_that_diverges_has_the_worst_objective():
    (run,) = sweep(steps=5, rank=1, settings={"optimizer.lr": 1e30}).runs
    assert (run.status, run.objective) == ("diverged", math.inf)


def test_recipe_a_run_joins_the_agents_sweep(cli, server, log_in, monkeypatch):
    """The agent's variables, its file of parameters and its command line are as it makes them."""
    file = yaml.safe_load((RECIPES / "wandb_sweep.yaml").read_text())
    proposed = {"rank": 4, "optimizer.lr": 0.02}
    assert proposed.keys() == file["parameters"].keys()
    Path("trial.yaml").write_text(
        yaml.dump({"wandb_version": 1} | {k: {"value": v} for k, v in proposed.items()})
    )
    line = " ".join(file["command"][file["command"].index("train") :])
    line = line.replace("${args_no_hyphens}", " ".join(f"{k}={v}" for k, v in proposed.items()))
    arguments = [*shlex.split(line), *save_data(), "model._target_=lightning_habits.Logging"]
    # It was trained before, as when a sweep proposes the same values twice.
    assert cli(*arguments, "logger=csv")[0] == 0
    log_in()
    agents = {"SWEEP_ID": "sweep123", "RUN_ID": "trial456", "SWEEP_PARAM_PATH": "trial.yaml"}
    for name, value in (agents | {"PROJECT": "tuning", "ENTITY": "team"}).items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    assert "Use logger=wandb" in cli(*arguments, "logger=csv")[2]
    assert cli(*arguments)[0] == 0
    ((name, joined),) = server.runs.items()
    assert (name, joined["sweep"], joined["project"]) == ("trial456", "sweep123", "tuning")
    assert json.loads(joined["config"])["optimizer.lr"]["value"] == 0.02
    (run,) = minrank.load_sweep("out").runs
    reported = list(server.history["trial456"].values())[-1][file["metric"]["name"]]
    metric = run.criterion["metric"]
    assert reported == run.validation[metric] != run.metrics[metric]
    logged = list(server.history["trial456"].values())[-2]
    assert (logged["last_step"], logged["val_mse"]) == (19, run.history()[-1]["val_mse"])
