"""A real Slurm on this machine that a test starts, and ways to watch its jobs."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from helpers import ROOT, wait_for

SLURM = ["train", "-m", "hydra/launcher=slurm", "out=out", "hydra.launcher.mem_gb=2"]
LONG = ["rank=4", "trainer.max_steps=4000", "trainer.early_stop=false"]
LONG += ["trainer.checkpoint_seconds=0.2", "hydra.launcher.wait=false"]


def start_cluster(settings, nodes=1):
    if not shutil.which("slurmctld", path=f"{os.environ['PATH']}:/usr/sbin"):
        assert not os.environ.get("CI"), "CI must install Slurm"
        pytest.skip("no Slurm here; on Debian: apt-get install slurmctld slurmd slurm-client munge")
    with (
        subprocess.Popen(
            [ROOT / "slurm/with-local-cluster", "sh", "-c", 'echo "$SLURM_CONF"; cat'],
            env=os.environ | {"EXTRA_SLURM_CONF": settings, "NODES": str(nodes)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process,
        pytest.MonkeyPatch.context() as patch,
    ):
        conf = process.stdout.readline().strip()
        assert conf, "the cluster did not start"
        patch.setenv("SLURM_CONF", conf)
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield
    assert not Path(conf).exists()


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def queue():
    return slurm("squeue", "--noheader", "--format=%i %T").split()


def training_job():
    wait_for(lambda: list(Path("out/runs").glob("*/checkpoint.pt")))
    return queue()[0]


def restart_at_once(job):
    """Skip most of the two minutes for which Slurm holds a requeued job."""
    wait_for(lambda: queue() == [job, "PENDING"])
    # Slurm can lose a job that starts again within a second of its requeue.
    time.sleep(2)
    slurm("scontrol", "update", f"job={job}", "StartTime=now")
