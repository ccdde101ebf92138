"""Results belong to the code that made them."""

import importlib
import json
import linecache
import pickle
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from helpers import MINRANK, ROOT, summary
from helpers import sweep as quick_sweep

import minrank
from minrank.launch.local import Stacked
from minrank.launch.slurm import ArrayTask

TASK = ["--config-dir", "own_task", "task=best_match"]
MODEL = ["--config-dir", "own_model", "model=scaled"]
MIXER = ["--config-dir", "own_mixer", "model=decay"]
CALLBACK = ["--config-dir", "recipes", "trainer/callbacks=weight_norm"]
QUICK = ["logger=csv", "hydra.launcher.workers=1", "trainer.max_steps=3", "out=out"]
MODULES = ("best_match", "scaled_attention", "decay_mixer", "own_callback", "own_parts")
TASK_FILE, MODEL_FILE = "own_task/best_match.py", "own_model/scaled_attention.py"


@pytest.fixture(autouse=True)
def examples(in_empty_folder, monkeypatch):
    shutil.copytree(ROOT / "docs/examples", ".", dirs_exist_ok=True)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folders = ["own_task", "own_model", "own_mixer", "recipes"]
    monkeypatch.setattr(sys, "path", [*(str(Path(f).absolute()) for f in folders), *sys.path])
    for cache in list(Path().rglob("__pycache__")):
        shutil.rmtree(cache)
    held = {name: sys.modules.pop(name) for name in MODULES if name in sys.modules}
    yield
    for name in MODULES:
        sys.modules.pop(name, None)
    sys.modules.update(held)


def edit(file, old, new):
    """Edit a file, and import it as a new process would."""
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))
    sys.modules.pop(Path(file).stem, None)
    importlib.import_module(Path(file).stem)


def ids(sweep):
    return {run.run_id for run in sweep.runs}


@pytest.mark.parametrize(
    ("chosen", "file", "old", "new", "noun"),
    [
        (TASK, TASK_FILE, ": self.features]", ":7]", "task"),
        (MODEL, MODEL_FILE, "rank**0.5", "rank**1.0", "model"),
        (MIXER, "own_mixer/decay_mixer.py", "        return self.join", "        return 2 * self.join", "model"),
        (CALLBACK, "recipes/own_callback.py", ".norm()", ".norm(1)", "callback"),
    ],
)  # fmt: skip
def test_changed_code_makes_new_runs_that_are_judged_alone(cli, chosen, file, old, new, noun):
    assert cli("train", "-m", *chosen, "rank=1,2", *QUICK)[0] == 0
    before = minrank.load_sweep("out")
    edit(file, '"""\n', ' Reworded."""\n')
    edit(file, old, new)
    code, printed, notes = cli("train", "-m", *chosen, "rank=2,3", *QUICK)
    assert code == 0 and "Training 2 runs" in notes and f"{noun}'s code has changed" in printed
    assert cli("report", "out")[0] == 0
    after = minrank.load_sweep("out")
    assert [run.rank for run in after.runs] == [2, 3] and ids(after.superseded) == ids(before)
    assert [verdict["settings"] for verdict in summary()["verdicts"]] == [{}]
    edit(file, new, old)
    edit(file, ":\n", ":  # A remark.\n")
    assert "Training 0 runs" in cli("train", "-m", *chosen, "rank=1,2", *QUICK)[2]
    assert ids(minrank.load_sweep("out")) == ids(before)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer._target_": "own_parts.Descent"},
        {
            "trainer.callbacks": [
                {
                    "_target_": "lightning.pytorch.callbacks.LambdaCallback",
                    "on_train_start": {"_target_": "own_parts.start", "_partial_": True},
                }
            ]
        },
    ],
)
def test_an_optimizer_and_a_function_are_code_too(settings):
    Path("own_task/own_parts.py").write_text(
        "import torch\nSIZE = 1.0\ndef start(*arguments): assert SIZE\n"
        "class Descent(torch.optim.Adam):\n"
        "    def __init__(self, params, lr, **rest): super().__init__(params, SIZE * lr)\n"
    )
    for old, new in (("1.0", "0.5"), ("0.5", "0.25")):
        edit("own_task/own_parts.py", old, new)
        sweep = quick_sweep(rank=1, steps=2, settings=settings)
    assert [run.status for run in sweep.runs] == ["ok"] and len(sweep.superseded.runs) == 1


def test_versions_stay_apart_without_the_manifest_s_record(cli):
    cli("train", *TASK, "rank=1", *QUICK)
    edit(TASK_FILE, "0.7", "0.8")
    cli("train", *TASK, "rank=2", *QUICK)
    manifest = json.loads(Path("out/minrank.json").read_text())
    Path("out/minrank.json").write_text(json.dumps(manifest | {"current": {}}))
    assert len(minrank.load_sweep("out").verdicts) == 2


def test_a_search_after_an_edit_has_one_answer(cli):
    search = ["find", *TASK, "find.max_rank=1", "find.seeds=1", "find.predict=false", *QUICK]
    cli(*search)
    before = minrank.load_sweep("out")
    edit(TASK_FILE, "0.7", "0.8")
    cli(*search)
    after = minrank.load_sweep("out")
    assert after.runs and not ids(after) & ids(before)
    assert [verdict.settings for verdict in after.verdicts] == [{}]


def test_a_changed_model_does_not_load_and_its_copy_does(cli):
    cli("train", *MODEL, "rank=4", *QUICK)
    (run,), x = minrank.load_sweep("out").runs, torch.randn(2, 8, 16)
    y, original = minrank.load_model(run)(x), Path(MODEL_FILE).read_text()
    edit(MODEL_FILE, "rank**0.5", "rank")
    with pytest.raises(minrank.MinrankError, match="code of model=scaled has changed") as raised:
        minrank.load_model(run)
    (copy,) = Path("out/source").iterdir()
    assert str(copy) in str(raised.value) and (copy / "scaled_attention.py").read_text() == original
    shutil.copy(run.checkpoint, "alone.pt")
    with pytest.raises(minrank.MinrankError, match="has changed"):
        minrank.load_model("alone.pt")
    stored = ["--config-path", run.folder, "--config-name", "config", "logger=csv", "out=out"]
    assert "code has changed since the stored run" in cli("train", *stored)[2]

    del sys.modules["scaled_attention"]
    with pytest.raises(minrank.MinrankError, match="Import scaled_attention first"):
        minrank.load_model(run)
    sys.path.insert(0, str(copy.absolute()))
    importlib.import_module("scaled_attention")
    assert torch.equal(minrank.load_model(run)(x), y)
    assert torch.equal(minrank.load_model("alone.pt")(x), y)
    assert "Training 0 runs" in cli("train", *stored)[2]


def test_a_colleague_repeats_the_sweep_from_out_alone(cli):
    edit(TASK_FILE, "looks = x", "kept_private = looks = x")
    cli("train", "-m", *TASK, "rank=1,2", *QUICK)
    mine = minrank.load_sweep("out")
    holders = [
        f for f in Path("out").rglob("*") if f.is_file() and b"kept_private" in f.read_bytes()
    ]
    assert [file.parts[1] for file in holders] == ["source"]
    shutil.rmtree("own_task")
    command = ["train", "-m", "--config-dir", holders[0].parent, "task=best_match", "rank=1,2"]
    subprocess.run([*MINRANK, *command, *QUICK, "out=theirs"], check=True, capture_output=True)
    theirs = minrank.load_sweep("theirs")
    assert [(r.run_id, r.loss) for r in theirs.runs] == [(r.run_id, r.loss) for r in mine.runs]


@pytest.mark.parametrize(
    ("chosen", "file", "old"), [(TASK, TASK_FILE, "0.7"), (MODEL, MODEL_FILE, "temperature * rank")]
)
@pytest.mark.parametrize("finished", [True, False])
def test_the_probe_notices_what_the_source_hides(cli, chosen, file, old, finished):
    Path("number.txt").write_text("1")
    edit(file, old, f'float(__import__("pathlib").Path("number.txt").read_text()) * {old}')
    cli("train", *chosen, "rank=2", *QUICK)
    (run,) = minrank.load_sweep("out").runs
    if not finished:
        (run.folder / "result.json").unlink()
    Path("number.txt").write_text("0.5")
    for rank in (2, 3):
        code, printed, error = cli("train", *chosen, f"rank={rank}", *QUICK)
        assert (code, printed) == (2, "") and "source is the same" in error
    assert len(list(Path("out/runs").iterdir())) == 1
    if chosen is MODEL:
        with pytest.raises(minrank.MinrankError, match="has changed"):
            minrank.load_model(run)
    Path("number.txt").write_text("1")
    assert cli("train", *chosen, "rank=2", *QUICK)[0] == 0
    (run.folder / "probe.pt").unlink()
    assert cli("report", "out")[0] == 0 and minrank.load_model(run)


def test_a_job_refuses_code_that_was_edited_while_it_waited(cli, monkeypatch):
    def launch(self, runs, sweep, emit):
        Path(TASK_FILE).write_text(Path(TASK_FILE).read_text().replace("0.7", "0.75"))
        Path("job.pickle").write_bytes(pickle.dumps(ArrayTask(runs, sweep.path)))
        job = "import pickle; pickle.load(open('job.pickle', 'rb'))()"
        subprocess.run([sys.executable, "-c", job], check=True, capture_output=True)

    monkeypatch.setattr(Stacked, "launch", launch)
    assert cli("train", *TASK, "rank=2", *QUICK)[0] == 1
    (run,) = minrank.load_sweep("out").runs
    assert run.status == "failed" and "task's code has changed" in run.cause


def test_a_script_s_grid_is_no_part_of_its_class():
    Path("script.py").write_text(
        Path(TASK_FILE).read_text()
        + "\nSETTINGS = {'trainer.max_steps': 3, 'hydra.launcher.workers': 2}"
        + "\nminrank.sweep(task=BestMatch, rank=[1, 2], out='out', logger='csv', settings=SETTINGS)"
    )
    subprocess.run([sys.executable, "script.py"], check=True, capture_output=True)
    Path("script.py").write_text(Path("script.py").read_text().replace("[1, 2]", "[1, 2, 3]"))
    again = subprocess.run(
        [sys.executable, "script.py"], check=True, capture_output=True, text=True
    )
    assert "(2 already finished)" in again.stderr
    assert [run.status for run in minrank.load_sweep("out").runs] == ["ok"] * 3
    assert len(list(Path("out/source").glob("*/script.py"))) == 2


def test_a_notebook_s_cells_count_as_they_were_last_run(monkeypatch):
    """The cells are kept as IPython keeps them: in `_ih`, and in linecache under no real file."""
    monkeypatch.setitem(sys.modules, "__main__", notebook := ModuleType("__main__"))
    notebook._ih = []

    def run(cell):
        name = f"/nowhere/ipykernel_1/{len(notebook._ih)}.py"
        notebook._ih.append(cell.strip())
        monkeypatch.setitem(linecache.cache, name, (0, None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), vars(notebook))

    def train():
        options = {"settings": {"trainer.max_steps": 2}, "logger": "csv", "progress": False}
        return minrank.train(task=notebook.BestMatch, rank=1, out="out", **options)

    cell = Path(TASK_FILE).read_text().replace("0.7", "SHARPNESS")
    for typed in ("SHARPNESS = 0.7", "password = 'hidden'", cell):
        run(typed)
    first = train()
    copy = (
        first.folder / (first.folder / "source.txt").read_text().strip() / "notebook.py"
    ).read_text()
    exec(copy, repeated := {})
    assert "password" not in copy
    assert torch.equal(repeated["BestMatch"]().splits[0]["y"], notebook.BestMatch().splits[0]["y"])
    run("# Run again.\n" + cell)
    assert train().run_id == first.run_id
    run("SHARPNESS = 0.8")
    assert train().run_id != first.run_id


def test_the_controls_of_a_user_s_mixer_follow_its_code(cli):
    x = torch.randn(80, 4, 3).numpy()
    np.savez("data.npz", X=x, Y=x.cumsum(1))
    command = ["train", "-m", *MIXER, "task=file", "task.path=data.npz", "rank=1,2", *QUICK]
    for count in (1, 2):
        assert cli(*command)[0] == 0 and "no_attention" in summary()["baselines"]
        controls = list(Path("out/baselines/runs").iterdir())
        assert len(controls) == count
        if count == 1:
            edit("own_mixer/decay_mixer.py", "return self.join", "return 2 * self.join")
    loadable = []
    for control in controls:
        try:
            loadable.append(minrank.load_model(control))
        except minrank.MinrankError as error:
            assert "is in out/source/" in str(error)
    assert len(loadable) == 1


def test_runs_that_were_stored_without_their_code_open_and_load(cli):
    shutil.copytree(ROOT / "tests/released/5275c2d-own", "out")
    importlib.import_module("scaled_attention")
    (old,) = minrank.load_sweep("out").runs
    task = importlib.import_module("best_match").BestMatch()
    held_out = task.splits[1]
    loss = (minrank.load_model(old)(held_out["x"]) - held_out["y"]).square().mean()
    assert loss.item() == pytest.approx(old.loss, rel=1e-4)
    settings = {"trainer.max_steps": 3}
    model = sys.modules["scaled_attention"].ScaledAttention
    sweep = minrank.sweep(
        model=model, task=type(task), rank=2, settings=settings, out="out", logger="csv"
    )
    assert len(sweep.runs) == 1 and ids(sweep.superseded) == {old.run_id}
    assert "code was not recorded" in str(sweep)
