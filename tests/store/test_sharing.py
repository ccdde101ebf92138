"""What is made for sharing names files, and not the folders above them."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import attention_data, rows, sweep
from wandb_server import Server

import minrank
from minrank.store.sharing import without_folders

PRIVATE = "private"


class OwnFile(minrank.Task):
    files = ("source",)

    def __init__(self, source: str):
        super().__init__()
        self.source = source

    def generate(self):
        arrays = np.load(self.source)
        x, y = (torch.from_numpy(arrays[name]).float() for name in "XY")
        return {"x": x[:40], "y": y[:40]}, {"x": x[40:], "y": y[40:]}

    def objective(self, prediction, batch, progress):
        if self.source.endswith("bad.npz"):
            raise ValueError(f"{self.source} is no good")
        return super().objective(prediction, batch, progress)


@pytest.fixture
def paths(monkeypatch):
    """Two files of one name and a third, under a working folder that is private too."""
    Path(f"{PRIVATE} work").mkdir()
    monkeypatch.chdir(f"{PRIVATE} work")
    names = [f"a {PRIVATE}/data.npz", f"b {PRIVATE}/data.npz", f"c {PRIVATE}/bad.npz"]
    for seed, name in enumerate(names):
        Path(name).parent.mkdir()
        np.savez(name, **dict(zip("XY", attention_data(2, size=60, seed=seed), strict=True)))
    return names


def assert_nothing_shared_names_a_folder(cli):
    cli("report", "out", "export=[svg,csv,tex]")
    shared = [Path("out/report.html"), Path("out/results.csv")]
    shared += [*Path("out/figures").iterdir(), *Path("out/tables").iterdir()]
    for file in shared:
        # Vega's own code has the word, but never before a slash.
        for text in (f"{PRIVATE}/", f"{PRIVATE} work", Path.cwd().parent.name):
            assert text not in file.read_text(), file
    for file in Path("out").glob("runs/*/checkpoint.pt"):
        with zipfile.ZipFile(file) as archive:
            assert not any(PRIVATE.encode() in archive.read(name) for name in archive.namelist())


def test_a_sweep_over_a_users_files_with_one_that_fails(cli, paths):
    result = sweep(steps=2, task=OwnFile, rank=2, grid={"task.source": paths})
    assert_nothing_shared_names_a_folder(cli)
    names = sorted(row["task.source"] for row in rows())
    assert [name.split()[0] for name in names] == ["bad.npz", "data.npz", "data.npz"]
    assert len(set(names)) == len(result.verdicts) == 3
    assert "ValueError: bad.npz is no good" in Path("out/report.html").read_text()
    for run in result.runs:
        assert Path(run.settings["task.source"]).is_file()
        assert run.status == "failed" or minrank.load_model(run).model.rank == 2


def test_a_search_and_its_callbacks(cli, paths):
    keys = ["task=file", f"task.path='{paths[0]}'", "trainer/callbacks=model_checkpoint"]
    keys += [f"+trainer.callbacks.model_checkpoint.dirpath='{Path.cwd()}/kept'"]
    cli("find", *keys, "trainer.max_steps=2", "find.max_runs=2", "logger=tensorboard", "out=out")
    assert_nothing_shared_names_a_folder(cli)
    logged = [file.read_bytes() for file in Path("out/tensorboard").glob("*/*")]
    assert any(b"data.npz" in contents for contents in logged)
    assert not any(PRIVATE.encode() in contents for contents in logged)
    assert "task.path=data.npz" in Path("out/report.html").read_text()


def test_the_wandb_server_is_told_no_folder(cli, paths, monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    try:
        keys = ["task=file", f"task.path='{paths[0]}','{paths[1]}'", "trainer.max_steps=2"]
        assert cli("train", "-m", *keys, "out=out")[0] == 0
    finally:
        server.stop()
    assert len({run["displayName"] for run in server.runs.values()}) == 3
    configs = [json.loads(run["config"]) for run in server.runs.values()]
    assert [c["task.path"]["value"] for c in configs if "task.path" in c] == ["data.npz"] * 2
    for body in server.bodies:
        for text in (PRIVATE, Path.cwd().parent.name, str(Path(minrank.__file__).parent)):
            assert text.encode() not in body


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Cannot read /home/ann/x/d.csv: gone", "Cannot read d.csv: gone"),
        ("No such file: '/home/ann b/d.csv'", "No such file: 'd.csv'"),
        (r"C:\Users\ann\d.csv has no rows", "d.csv has no rows"),
        ("task.path=/data/d.csv", "task.path=d.csv"),
        ("1/3 of a / b, in runs/x/y, at https://a.b/c and <b>c</b>", None),
    ],
)
def test_paths_in_a_message(text, expected):
    assert without_folders(text) == (expected or text)
