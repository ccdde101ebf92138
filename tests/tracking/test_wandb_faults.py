"""The real W&B client against a loopback server that deletes, stalls and fails."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import attention_data, rows
from wandb_sweeps import SWEEP, assert_server_has_the_sweep, offline_runs

ONE = ["train", "trainer.max_steps=1", "out=out"]


def ids(out="out"):
    return [row["run_id"] for row in rows(out)]


def own_suffix(out):
    return json.loads(Path(out, "minrank.json").read_text())["id"][:6]


def test_an_id_that_is_deleted_or_another_outs_gets_a_suffix(cli, server, log_in):
    log_in()
    cli(*SWEEP, "out=first")
    deleted, kept = ids("first")
    server.delete(deleted)
    group = server.groups["minrank", kept]
    code, _, err = cli(*SWEEP)
    assert (code, offline_runs(), "login" in err) == (0, [], False)
    for run_id in (deleted, kept):
        assert len(server.history[f"{run_id}-{own_suffix('out')}"]) == 3
    assert server.groups["minrank", kept] == group
    assert len(set(server.started)) == len(server.started) == 5


def test_a_moved_folder_syncs_whole_under_the_project_of_its_command(
    cli, server, log_in, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setenv("WANDB_PROJECT", "ranks")
        cli(*SWEEP, "out=before")
    shutil.move("before", "out")
    log_in()
    assert "Synced 3" in cli("report", "out", "sync=true")[2]
    assert_server_has_the_sweep(server)
    assert {project for project, _ in server.started} == {"ranks"}


def test_another_project_gets_the_runs_too(cli, server, log_in):
    log_in()
    for project in ("a", "b"):
        assert cli(*ONE, f"logger.project={project}")[0] == 0
    assert server.started == [("a", *ids()), ("b", *ids())]


def test_what_format_1_uploaded_gets_no_second_copy(cli, server, log_in):
    log_in()
    cli(*ONE)
    (file,) = Path("out/wandb/published").iterdir()
    old = json.dumps({"format": 1, "digest": json.loads(file.read_text())["digest"]})
    file.write_text(old)
    assert "Synced 0" in cli("report", "out", "sync=true")[2]
    cli(*ONE)
    assert set(server.started) == {("minrank", *ids())}
    file.write_text(old)
    cli(*ONE, "logger.project=b")
    assert set(server.started) == {("minrank", *ids()), ("b", *ids())}


@pytest.mark.parametrize("request_", ["graphql", "file_stream"])
def test_stuck_runs_do_not_hold_up_the_rest(cli, server, log_in, request_):
    grid = ["train", "-m", *ONE[1:], "seed=range(10)"]
    cli(*grid, "logger=csv")
    server.stuck, server.stuck_on = set(ids()[1:]), request_
    log_in()
    code, _, err = cli(*grid, "logger.timeout=6")
    assert (code, "no progress" in err, "login" in err) == (0, True, False)
    assert {folder.name.rpartition("-")[2] for folder in offline_runs()} == server.stuck
    assert server.history[ids()[0]]
    assert any(name.startswith("sweep-") for name in server.summaries)


@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ("graphql", 403, "may write to logger.entity"),
        ("file_stream", 429, "answered 429"),
        ("graphql", None, "connection refused"),
    ],
)
def test_a_message_names_the_real_cause(cli, server, log_in, request_, status, cause):
    server.stuck_on, server.failing = request_, status
    if status is None:
        server.stop()
    log_in()
    code, _, err = cli(*ONE, "logger.timeout=5")
    assert (code, len(offline_runs())) == (0, 1)
    assert cause in err
    assert "login" not in err


def test_the_summary_has_sortable_keys_and_intervals(cli, server, log_in):
    log_in()
    np.savez("data.npz", **dict(zip("XY", attention_data(2, size=200), strict=True)))
    data = ["task=file", "task.path=data.npz", "task.target_loss=100"]
    cli("train", "-m", *ONE[1:], *data, "rank=4", "model.heads=1,2")
    assert {path.name for path in Path("out").glob("*/") if path.is_dir()} == {"runs", "wandb"}
    assert len(list(Path("out/wandb").glob("run-*"))) == 3
    (summary,) = [found for name, found in server.summaries.items() if name.startswith("sweep-")]
    assert summary["verdict_model_heads_2"] and all(key.isidentifier() for key in summary)
    assert (
        summary["smallest_solving_rank_model_heads_2"]
        == summary["plausible_rank_high_model_heads_2"]
        == 4
    )
    tables = [json.loads(body) for path, body in server.uploads if path.endswith(".table.json")]
    table = next(table for table in tables if "upper" in table["columns"])
    for row in (dict(zip(table["columns"], row, strict=True)) for row in table["data"]):
        assert row["state"] == "enough"
        assert row["lower"] <= row["estimate"] <= row["upper"] <= row["target"]
