"""What real clusters do that a plain one does not: grace times, filters, memory rules."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import summary, wait_for
from local_slurm import LONG, SLURM, restart_at_once, slurm, start_cluster, training_job

import minrank

PARTITIONS = """PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=low Nodes=ALL PriorityTier=1 PreemptMode=REQUEUE GraceTime=15
PartitionName=high Nodes=ALL PriorityTier=2"""
HELD = [*SLURM, "logger=csv", "hydra.launcher.wait=false"]
HOLD = "hydra.launcher.additional_parameters={hold:true}"


@pytest.fixture(scope="module")
def site():
    yield from start_cluster(PARTITIONS)


@pytest.fixture
def cluster(site):
    yield
    slurm("scancel", "--me")
    wait_for(lambda: not slurm("squeue", "--noheader", "--partition=local,low,high"))


def field(job, name):
    return slurm("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}")


def test_a_preempted_task_saves_waits_and_is_requeued(cli, cluster):
    endless = [*LONG, "trainer.max_steps=10000000", "trainer.checkpoint_seconds=0.2", "logger=csv"]
    assert cli(*SLURM, *endless, "hydra.launcher.partition=low")[0] == 0
    job = training_job()
    slurm("sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap=true")
    log = next(Path("out/slurm").glob("*.out"))
    wait_for(lambda: "Saved after SIGTERM" in log.read_text())
    restart_at_once(job)
    wait_for(lambda: "resumes from step" in log.read_text())
    assert (field(job, "State"), field(job, "RestartCnt")) == ("RUNNING", "1")


def test_no_variable_hides_a_live_job(cli, cluster, monkeypatch):
    cli(*HELD, HOLD)
    with monkeypatch.context() as patch:
        for name in ("PARTITION", "ACCOUNT", "QOS", "NAMES", "LICENSES"):
            patch.setenv(f"SQUEUE_{name}", "other")
        patch.setenv("LOGNAME", "nobody")
        assert "already in the queue" in cli(*HELD, HOLD)[2]
        assert "is PENDING" in cli("report", "out")[1]
    assert len(slurm("squeue", "--noheader").splitlines()) == 1


def test_a_job_is_looked_for_on_its_own_cluster(cli, cluster, monkeypatch):
    """Naming a cluster needs an accounting database, so wrappers stand in for that one option."""
    Path("bin").mkdir()
    for name, script in {
        "sbatch": 'sed -i "/--clusters=far/d" "$1"; exec REAL "$@"',
        "squeue": '[ "$1" = --clusters=far ] || exit 0; shift; echo "CLUSTER: far"; exec REAL "$@"',
        "scontrol": '[ "$1" = --clusters=far ] || exit 1; shift; exec REAL "$@"',
    }.items():
        Path("bin", name).write_text(f"#!/bin/sh\n{script.replace('REAL', shutil.which(name))}\n")
        Path("bin", name).chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)
        far = "hydra.launcher.additional_parameters={hold:true,clusters:far}"
        assert cli(*HELD, far)[0] == 0
        assert "already in the queue" in cli(*HELD, far)[2]
        assert "is PENDING" in cli("report", "out")[1]


def test_a_key_wins_over_sbatchs_variables(cli, cluster, monkeypatch):
    monkeypatch.setenv("SBATCH_PARTITION", "high")
    cli(*HELD, HOLD, "hydra.launcher.partition=low")
    assert slurm("squeue", "--noheader", "--format=%P") == "low"


@pytest.mark.parametrize(
    ("option", "shown"),
    [
        ("mem-per-cpu:1G", "MinMemoryCPU=1G"),
        ("mem_per_cpu:900", "MinMemoryCPU=900M"),
        ("mem:3G", "MinMemoryNode=3G"),
    ],
)
def test_a_sites_memory_option_replaces_ours(cli, cluster, option, shown):
    assert cli(*HELD, f"hydra.launcher.additional_parameters={{hold:true,{option}}}")[0] == 0
    assert shown in slurm("scontrol", "show", "job", slurm("squeue", "--noheader", "--format=%i"))


def test_memory_options_set_the_limit_of_a_run(cli):
    def memory(**options):
        return minrank.Slurm(cpus_per_task=3, additional_parameters=options).memory() / 2**30

    assert (memory(), memory(mem_per_cpu="2G"), memory(mem_per_gpu=512, gres="gpu:a100:2")) == (
        4,
        6,
        1,
    )
    with pytest.raises(minrank.MinrankError, match="only one"):
        memory(mem="1G", mem_per_cpu="1G")
    script = cli(*SLURM, "hydra.launcher.mem_gb=null", "hydra.launcher.dry_run=true")[1]
    assert ("#SBATCH --time" in script, "--mem" in script) == (True, False)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("{")])
def test_a_damaged_record_of_jobs_submits_nothing_twice(cli, cluster, damage):
    cli(*HELD, HOLD, "trainer.max_steps=1")
    damage(Path("out/slurm/jobs.json"))
    assert cli("report", "out")[0] == 1
    code, _, err = cli(*HELD, HOLD, "trainer.max_steps=1")
    assert (code, "scancel" in err) == (2, True)
    slurm("scancel", "--me")
    assert cli("train", "logger=csv", "trainer.max_steps=1", "out=out")[0] == 0
    assert summary()["complete"]


def test_the_exit_code_is_about_the_commands_own_runs(cli, cluster):
    cli(*HELD, HOLD, "rank=1,2", "trainer.max_steps=1")
    slurm("scancel", "--me")
    code, out, _ = cli("train", "rank=1", "logger=csv", "trainer.max_steps=1", "out=out")
    assert (code, "incomplete" in out, summary()["complete"]) == (0, True, False)
    assert cli("report", "out")[0] == 1
