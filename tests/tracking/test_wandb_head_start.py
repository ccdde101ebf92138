"""The W&B client that starts while the command still imports torch."""

import sys
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from wandb_sweeps import SWEEP, offline_runs

from minrank.tracking.publisher import head_start

WITH_WANDB = [{"logger._target_": "minrank.WandbLogger"}]


def clients():
    return [p for p in psutil.Process().children() if "minrank.tracking.client" in p.cmdline()]


@pytest.fixture
def enter(monkeypatch):
    """Open a head start as a command does, before torch is there."""

    def enter(stack, points):
        with monkeypatch.context() as patch:
            patch.delitem(sys.modules, "torch", raising=False)
            stack.enter_context(head_start(points, "sweep"))

    return enter


def test_the_early_client_publishes_with_the_settings_of_when_it_is_needed(cli, enter, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    with ExitStack() as stack:
        enter(stack, WITH_WANDB)
        (early,) = clients()
        monkeypatch.setenv("WANDB_MODE", "offline")
        Path("elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        assert cli(*SWEEP)[0] == 0
        assert len(offline_runs()) == 3
        assert not early.is_running()


def test_a_client_that_is_not_needed_leaves_nothing(enter):
    with pytest.raises(KeyboardInterrupt), ExitStack() as stack:
        enter(stack, WITH_WANDB)
        (early,) = clients()
        scratch = Path(early.environ()["TMPDIR"])
        raise KeyboardInterrupt
    assert (early.is_running(), scratch.exists()) == (False, False)


def test_another_logger_starts_no_client(enter):
    with ExitStack() as stack:
        enter(stack, [{"logger._target_": "minrank.CsvLogger"}])
        assert clients() == []
