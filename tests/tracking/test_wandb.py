import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import rows, start, summary, wait_for
from wandb_sweeps import SWEEP, assert_server_has_the_sweep, offline_runs


def leet(*arguments):
    return json.loads(subprocess.check_output([sys.executable, "-m", "wandb", "leet", *arguments]))


def test_without_a_login_runs_are_offline_and_sync_later(cli, server, log_in):
    code, _, err = cli(*SWEEP, "logger.project=ranks", "logger.tags=[a,b]")
    assert (code, server.requests, len(offline_runs())) == (0, 0, 3)
    assert err.count("minrank report out sync=true") == 1
    for row in rows():
        (folder,) = Path("out/wandb").glob(f"offline-run-*-{row['run_id']}")
        stored = leet("summary", folder)
        assert stored["config"]["rank"] == int(row["rank"])
        assert stored["summary"]["loss"] == pytest.approx(float(row["loss"]))
        assert stored["summary"]["status"] == "ok"
        assert row["loss"] in json.dumps(leet("history", "--keys", "loss", folder))

    code, _, err = cli("report", "out", "sync=true")
    assert code == 2
    assert "wandb login" in err

    log_in()
    assert cli("report", "out")[0] == 0
    assert server.requests == 0
    assert cli("report", "out", "sync=true")[0] == 0
    assert_server_has_the_sweep(server)
    assert {(run["project"], *run["tags"]) for run in server.runs.values()} == {("ranks", "a", "b")}
    assert "Synced 0" in cli("report", "out", "sync=true")[2]


def test_a_login_in_netrc_goes_online(cli, server, monkeypatch):
    Path("netrc").write_text(
        f"machine {server.url.removeprefix('http://')} login user password {'a' * 40}\n"
    )
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    code, _, err = cli(*SWEEP)
    assert (code, offline_runs()) == (0, [])
    assert f"{server.url}/team/minrank" in err
    assert_server_has_the_sweep(server)


def test_online_curves_arrive_during_training(server, log_in, monkeypatch):
    monkeypatch.setenv("WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL", "0.2")
    log_in()
    process = start(
        "train",
        "trainer.max_steps=10000000",
        "trainer.early_stop=false",
        "trainer.checkpoint_seconds=0.2",
    )
    try:
        wait_for(lambda: server.history)
        assert process.poll() is None
    finally:
        process.terminate()
        process.communicate()


@pytest.mark.parametrize(("mode", "expected"), [("offline", 3), ("disabled", 0)])
def test_wandb_mode_wins_over_a_login(cli, server, log_in, monkeypatch, mode, expected):
    log_in()
    monkeypatch.setenv("WANDB_MODE", mode)
    monkeypatch.setenv("WANDB_RUN_ID", "inherited")
    assert cli(*SWEEP)[0] == 0
    assert (server.requests, len(offline_runs())) == (0, expected)


@pytest.mark.parametrize("fault", ["graphql", "file_stream", "refuse", "no login"])
def test_a_faulty_server_costs_no_result(cli, server, log_in, monkeypatch, fault):
    monkeypatch.setenv("WANDB_MODE", "online")
    if fault != "no login":
        log_in()
    server.stall_on, server.refuse = fault, fault == "refuse"
    code, _, err = cli(*SWEEP, "logger.timeout=2")
    assert code == 0
    assert "kept offline" in err
    assert summary()["complete"]
    assert len(offline_runs()) == len(list(Path("out/wandb").glob("*run-*"))) == 3


def test_a_stalled_sync_ends_and_can_be_repeated(cli, server, log_in):
    cli(*SWEEP, "logger.timeout=6")
    log_in()
    server.stall_on = "file_stream"
    code, _, err = cli("report", "out", "sync=true")
    assert code == 2
    assert "no progress" in err
    server.stall_on = None
    assert cli("report", "out", "sync=true")[0] == 0
    assert_server_has_the_sweep(server)


def test_a_grown_sweep_keeps_one_wandb_run_for_each_id(cli):
    cli(*SWEEP)
    before = offline_runs()
    cli(*SWEEP, "rank=1,2,4")
    ids = [folder.name.split("-", 3)[3] for folder in offline_runs()]
    assert len(ids) == len(set(ids)) == 4
    assert {folder for folder in before if "sweep" not in folder.name} < set(offline_runs())


def test_every_round_of_a_search_is_published(cli):
    cli("find", "task.true_rank=2", "task.dim=4", "trainer.max_steps=200", "out=out")
    assert len(offline_runs()) == len(rows()) + 1 > 5


def test_a_broken_client_costs_no_result(cli, monkeypatch):
    Path("broken").mkdir()
    Path("broken/wandb.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(Path("broken").absolute()), prepend=os.pathsep)
    code, _, err = cli(*SWEEP)
    assert (code, len(rows())) == (0, 2)
    assert "W&B failed" in err
    assert "ImportError: broken" in Path("out/wandb/client.log").read_text()


@pytest.mark.quick
def test_the_csv_logger_leaves_wandb_alone(cli, server, log_in):
    log_in()
    assert cli(*SWEEP, "logger=csv")[0] == 0
    assert not Path("out/wandb").exists()
    assert server.requests == 0
