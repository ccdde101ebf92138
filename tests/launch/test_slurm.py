import os
import sys
from pathlib import Path

import pytest
from helpers import ROOT, rows, summary, wait_for
from local_slurm import LONG, SLURM, queue, restart_at_once, slurm, training_job

import minrank


def test_a_cluster_sweep_matches_the_local_one(cli, cluster):
    grid = ["rank=2,4", "seq_len=4,6,8", "logger=csv"]
    setup = "hydra.launcher.setup=['echo ${SLURM_JOB_NAME} > set-up']"
    code, _, err = cli(*SLURM, *grid, "hydra.launcher.runs_per_task=2", setup, "out=a b")
    assert code == 0
    assert err.count("Submitted") == 2
    assert Path("set-up").read_text() == "minrank\n"
    cli("train", "-m", *grid, "out=local")
    for row, local in zip(rows("a b"), rows("local"), strict=True):
        assert (row["run_id"], row["solved"]) == (local["run_id"], local["solved"])
        assert float(row["loss"]) == pytest.approx(float(local["loss"]), rel=1e-3)


@pytest.mark.parametrize("cause", ["preemption", "time limit"])
def test_a_requeued_task_resumes(cli, cluster, cause):
    wait_for(lambda: not queue())
    assert cli(*SLURM, *LONG)[0] == 0
    job = training_job()
    if cause == "preemption":
        slurm("scontrol", "requeue", job)
    else:
        slurm("scancel", "--signal=USR2", job)
    restart_at_once(job)
    wait_for(lambda: not queue())
    assert cli("report", "out")[0] == 0
    (run,) = minrank.load_sweep("out").runs
    assert 0 < run.resumed_from < run.steps == 4000
    assert len(list(Path("out/wandb").glob(f"offline-run-*-{run.run_id}"))) == 1


def test_a_cancelled_task_is_reported_and_submitted_again(cli, cluster):
    wait_for(lambda: not queue())
    arguments = [*SLURM, *LONG, "logger=csv"]
    cli(*arguments, "hydra.launcher.additional_parameters={hold:true}")
    assert "already in the queue" in cli(*arguments)[2]
    assert "still has runs" in cli("train", *LONG[:-1], "logger=csv", "out=out")[2]
    job, _ = queue()
    assert f"job {job} is PENDING" in cli("report", "out")[1]
    slurm("scancel", job)
    code, out, _ = cli("report", "out")
    assert code == 1
    assert f"job {job} is CANCELLED" in out
    assert cli(*arguments, "hydra.launcher.wait=true")[0] == 0
    assert summary()["complete"]


def test_waiting_ends_when_a_job_dies(cli, cluster):
    code, out, _ = cli(*SLURM, "logger=csv", "hydra.launcher.setup=['exit 3']")
    assert code == 1
    assert "is FAILED" in out


def test_a_refused_job_gets_slurms_reason(cli, cluster):
    code, _, err = cli(*SLURM, "logger=csv", "hydra.launcher.partition=absent")
    assert code == 2
    assert "invalid partition" in err


def test_the_sbatch_script_requeues_and_resumes(cluster, monkeypatch):
    wait_for(lambda: not queue())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    slurm(
        "sbatch",
        "--cpus-per-task=1",
        ROOT / "slurm/sweep.sbatch",
        *LONG[:-1],
        "logger=csv",
        "out=out",
    )
    job = training_job()
    slurm("scancel", "--batch", "--signal=USR1", job)
    restart_at_once(job)
    wait_for(lambda: not queue())
    assert summary()["complete"]
    assert minrank.load_sweep("out").runs[0].resumed_from > 0


@pytest.mark.quick
def test_a_dry_run_needs_no_answer_from_the_cluster(cli, monkeypatch):
    for name in ("scontrol", "sbatch", "srun", "squeue"):
        Path(name).write_text("#!/bin/sh\necho no controller >&2; exit 1\n")
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()))
    code, out, _ = cli(*SLURM, "hydra.launcher.dry_run=true")
    assert (code, "#SBATCH" in out) == (0, True)
    code, _, err = cli(*SLURM)
    assert (code, "no controller" in err) == (2, True)


@pytest.mark.quick
def test_without_slurm_it_says_so_and_a_dry_run_still_works(cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    code, _, err = cli(*SLURM)
    assert code == 2
    assert "no SLURM" in err
    options = [
        "dry_run=true",
        "partition=short",
        "account=lab",
        "gpus_per_node=1",
        "runs_per_task=1",
        "max_array_size=3",
    ]
    code, out, _ = cli(*SLURM, "seed=range(5)", *(f"hydra.launcher.{option}" for option in options))
    assert code == 0
    for line in (
        "--array=0-2",
        "--array=0-1",
        "--partition=short",
        "--account=lab",
        "--gpus-per-node=1",
        "--mem=2048MB",
    ):
        assert f"#SBATCH {line}" in out
    assert not list(Path().iterdir())
