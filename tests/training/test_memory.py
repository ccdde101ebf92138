"""Evaluation stays within a batch, and the estimate sees what the process may use."""

import resource
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import sweep

from minrank.config.compose import compose_points
from minrank.launch.plan import plan
from minrank.limits import available_memory
from minrank.sweeps.execution import Request
from minrank.tasks.base import Task
from minrank.training.evaluation import EVALUATION_NUMBERS


def test_evaluation_never_holds_all_logits(monkeypatch):
    ids = np.random.default_rng(0).integers(1024, size=(400, 64))
    np.savez("ids.npz", X=ids, Y=ids)
    sizes, metrics = [], Task.metrics

    def watched(task, prediction, batch):
        sizes.append(prediction.numel())
        return metrics(task, prediction, batch)

    watched.__dict__.update(metrics.__dict__)
    monkeypatch.setattr(Task, "metrics", watched)
    (run,) = sweep(steps=1, data="ids.npz", rank=1, settings={"trainer.batch_size": 4}).runs
    assert run.status == "ok"
    assert 0 < max(sizes) <= EVALUATION_NUMBERS < 80 * 64 * 1024


def test_overlapping_windows_count_as_the_text_that_they_share():
    letters = np.random.default_rng(0).integers(97, 123, 1_000_000, dtype=np.uint8)
    Path("text.txt").write_bytes(letters.tobytes())
    keys = ["model=retnet", "task=text", "task.path=text.txt", "seq_len=2048"]
    (run,) = plan(Request.of(compose_points(keys, False, [])).points, sys.maxsize)
    # As copies, the windows would take 1 GB.
    assert 4 * letters.size < run.data_bytes < 20 * letters.size


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces it")
def test_a_limit_on_the_process_counts():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**28, before[1])
    )
    try:
        found = available_memory()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert 2**27 < found <= 2**28
