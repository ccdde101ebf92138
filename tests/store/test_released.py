"""What a release trained must resume and predict as it did. released/make.py made these folders."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import RELEASED, rows, summary
from released import make
from safetensors.torch import load_file

import minrank

COMMANDS = json.loads((RELEASED / "commands.json").read_text())
# Files and texts now set data aside to choose a step on, which makes new runs unless it is turned off.
SHORT = [*make.SHORT, "trainer.validation=0"]


@pytest.fixture(params=["6b0d0fe"])
def run_ids(request, in_empty_folder):
    shutil.copytree(RELEASED / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("run_ids.json").read_text())


@pytest.mark.quick
@pytest.mark.parametrize("name", COMMANDS)
def test_a_checkpoint_gives_the_same_outputs(run_ids, name):
    stored, model = (
        load_file("outputs.safetensors"),
        minrank.load_model(f"models/runs/{run_ids[name]}"),
    )
    torch.testing.assert_close(model(stored[f"{name}.x"]), stored[f"{name}.y"])


def test_the_folder_resumes_without_training(run_ids, cli):
    before = {path: path.read_bytes() for path in Path("models/runs").glob("*/*")}
    table, verdicts = rows("models"), summary("models")["verdicts"]
    for command in (COMMANDS[name] for name in ("softmax", "block_padded", "kernel", "lm")):
        code, _, log = cli("train", *command.split(), *SHORT)
        assert (code, "Training 0 runs" in log) == (0, True), command
    assert {path: path.read_bytes() for path in Path("models/runs").glob("*/*")} == before
    after = {row["run_id"]: row for row in rows("models")}
    for row in table:
        now = after[row["run_id"]]
        # A table now names a file without its folder.
        named = {key: Path(row[key]).name for key in row.keys() & {"task.path"}}
        assert now.items() >= (row | named | {"format": now["format"]}).items()
    assert len(summary("models")["verdicts"]) == len(verdicts)


@pytest.mark.parametrize("name", COMMANDS)
def test_training_again_gives_the_same_id_and_loss(run_ids, cli, name):
    assert cli("train", *COMMANDS[name].split(), *SHORT, "out=again")[0] == 0
    (run,) = minrank.load_sweep("again").runs
    (old,) = [r for r in minrank.load_sweep("models").runs if r.run_id == run_ids[name]]
    assert run.run_id == old.run_id
    assert run.loss == pytest.approx(old.loss, rel=1e-3)
