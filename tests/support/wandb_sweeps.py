"""A small sweep, and what W&B must hold of it."""

import json
from pathlib import Path

import pytest
from helpers import rows

SWEEP = ["train", "-m", "rank=1,4", "trainer.max_steps=100", "trainer.early_stop=false", "out=out"]


def offline_runs():
    return sorted(Path("out/wandb").glob("offline-run-*"))


def assert_server_has_the_sweep(server):
    runs = {name: run for name, run in server.runs.items() if not name.startswith("sweep-")}
    assert runs.keys() == {row["run_id"] for row in rows()}
    assert len(server.runs) == len(runs) + 1
    assert len({run["groupName"] for run in server.runs.values()}) == 1
    for row in rows():
        history = list(server.history[row["run_id"]].values())
        assert [line["_step"] for line in history] == [0, 50, 100]
        assert history[-1]["loss"] == pytest.approx(float(row["loss"]))
        config = json.loads(runs[row["run_id"]]["config"])
        assert (config["rank"]["value"], config["task.true_rank"]["value"]) == (int(row["rank"]), 4)
        assert runs[row["run_id"]]["displayName"] == f"softmax/teacher rank={row['rank']} seed=0"
    tables = [json.loads(body) for path, body in server.uploads if path.endswith(".table.json")]
    assert ["rank", "relative_excess_risk", "setting"] in [table["columns"] for table in tables]
    assert any("run_id" in table["columns"] and len(table["data"]) == 2 for table in tables)
