"""One run over several processes, under a real Slurm whose two nodes are both this machine."""

import os
import re
from pathlib import Path

import psutil
import pytest
from helpers import assert_same_runs, stamps, wait_for
from local_slurm import SLURM, queue, restart_at_once, slurm, start_cluster

import minrank
from minrank.training.devices import cores

RUN = ["rank=4", "trainer.max_steps=150", "trainer.early_stop=false", "trainer.eval_every=10"]
RUN += ["trainer.checkpoint_seconds=0", "trainer.accelerator=cpu"]


@pytest.fixture(scope="module")
def two_nodes():
    yield from start_cluster("", nodes=2)


def training_on():
    """Wait until the run has saved again, and return its job."""
    before = stamps("checkpoint.pt")
    wait_for(lambda: stamps("checkpoint.pt") != before)
    return queue()[0]


def workers():
    """Return this test's processes that a job's task has started."""
    tasks = [
        own
        for own in psutil.process_iter(["cmdline"])
        if (own.info["cmdline"] or [])[-2:]
        == ["submitit.core._submit", os.path.realpath("out/slurm")]
        and "srun" not in own.info["cmdline"][0]
    ]
    return [own for own in tasks if own.parent() in tasks]


@pytest.mark.skipif(cores() < 2, reason="needs two cores")
def test_a_run_over_two_nodes_is_requeued_killed_and_ended_on_one(cli, two_nodes):
    assert cli(*SLURM, *RUN, "trainer.num_nodes=2", "hydra.launcher.wait=false")[0] == 0
    job = training_on()
    slurm("scancel", "--signal=USR2", job)
    restart_at_once(job)
    training_on()
    (second,) = [own for own in workers() if own.environ()["SLURM_NODEID"] == "1"]
    second.kill()
    wait_for(lambda: not queue())
    (failed,) = minrank.load_sweep("out").runs
    assert failed.cause.startswith("its process 2 of 2 was killed by SIGKILL")
    assert not workers()

    assert cli(*SLURM, *RUN, "trainer.devices=2")[0] == 0
    assert cli("train", *RUN, "trainer.checkpoint_seconds=5", "logger=csv", "out=one")[0] == 0
    (two,), (one,) = (minrank.load_sweep(out).runs for out in ("out", "one"))
    assert_same_runs([one], [two])
    assert (two.device, two.resumed_from > 0) == ("2 x cpu", True)
    assert len(list(Path("out/wandb").glob(f"offline-run-*-{two.run_id}"))) == 1


@pytest.mark.quick
def test_each_run_over_several_devices_gets_a_job_of_its_shape(cli):
    shape = ["trainer.devices=4", "trainer.num_nodes=2", "hydra.launcher.dry_run=true", "rank=2,4"]
    code, out, _ = cli(*SLURM, *shape, "hydra.launcher.gpus_per_node=4")
    options = set(re.findall(r"#SBATCH (\S+)", out))
    assert code == 0
    assert {"--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=4", "--array=0-1%2"} <= options
    for more, message in (
        ("hydra.launcher.gpus_per_node=2", "asks for 2 GPUs on each node"),
        ("hydra.launcher.additional_parameters={gres:'gpu:a100:3'}", "asks for 3 GPUs"),
        ("hydra.launcher.additional_parameters={nodes:2}", "Remove nodes"),
        ("trainer.batch_size=12", "does not divide over 8 devices"),
        ("trainer.devices=auto", "the number for each node"),
    ):
        code, _, err = cli(*SLURM, *shape, more)
        assert (code, message in err) == (2, True), err


@pytest.mark.quick
def test_a_gpu_jobs_activations_are_not_held_against_the_host(cli):
    large = [*SLURM, "hydra.launcher.dry_run=true", "seq_len=1024", "trainer.batch_size=512"]
    large += [
        "task=mqar",
        "model=softmax",
        "task.train_size=600",
        "task.vocab_size=2048",
        "model.heads=4",
    ]
    assert "the limit is the 2.1 GB" in cli(*large)[2]
    assert cli(*large, "hydra.launcher.gpus_per_node=1")[0] == 0
