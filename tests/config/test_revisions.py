"""A correction makes new runs, which are never judged with those from before it."""

import json
from pathlib import Path

import numpy as np
import pytest

import minrank
from minrank.config.build import forget_tasks
from minrank.launch.plan import plan

QUICK = ["logger=csv", "hydra.launcher.workers=1", "trainer.max_steps=2", "out=out"]


def correct(monkeypatch, name="corrected"):
    monkeypatch.setattr(minrank.Teacher, "revision", property(lambda task: name), raising=False)


def summary():
    return json.loads(Path("out/summary.json").read_text())


def test_the_runs_after_a_correction_are_the_answer(cli, monkeypatch):
    assert cli("train", "-m", "rank=1,2,3", *QUICK)[0] == 0
    old = minrank.load_sweep("out").runs
    assert not any(key.endswith("revision") for key in old[0].settings)
    (old[2].folder / "result.json").unlink()
    correct(monkeypatch)
    code, printed, notes = cli("train", "-m", "rank=1,2", *QUICK)
    assert code == 0 and "Training 2 runs" in notes and "3 earlier runs" in printed
    sweep = minrank.load_sweep("out")
    assert [run.settings["task.revision"] for run in sweep.runs] == ["corrected"] * 2
    assert sweep.complete and [verdict.settings for verdict in sweep.verdicts] == [{}]
    assert sweep.superseded.runs == old[:2] and len(sweep.superseded.verdicts) == 1
    assert summary()["complete"] and summary()["runs"] == 2
    assert {run["run_id"] for run in summary()["superseded"]} == {run.run_id for run in old}
    assert cli("report", "out")[0] == 0 and "Superseded" in Path("out/report.html").read_text()

    stored = ["--config-path", sweep.runs[0].folder, "--config-name", "config"]
    assert "Training 0 runs" in cli("train", *stored, "logger=csv", "out=out")[2]
    correct(monkeypatch, None)
    assert "Training 0 runs" in cli("train", "-m", "rank=1,2", *QUICK)[2]
    assert minrank.load_sweep("out").runs == old[:2]


def test_a_search_after_a_correction_has_one_answer(cli, monkeypatch):
    search = ["find", "find.max_rank=1", "find.seeds=1", "find.predict=false", *QUICK]
    cli(*search)
    old = {run.run_id for run in minrank.load_sweep("out").runs}
    correct(monkeypatch)
    cli(*search)
    sweep = minrank.load_sweep("out")
    assert len(sweep.verdicts) == 1 and sweep.runs and not old & {r.run_id for r in sweep.runs}


@pytest.mark.parametrize("key", ["task.revision", "trainer.revision"])
def test_a_revision_cannot_be_given(cli, key):
    code, _, error = cli("train", f"{key}=mine", *QUICK)
    assert code != 0 and key in error


class Versioned(minrank.Teacher):
    def __init__(self, *, revision: str = "first", **options):
        super().__init__(**options)


def test_a_users_argument_named_revision_supersedes_nothing():
    for revision in ("first", "second"):
        settings = {"task.revision": revision, "trainer.max_steps": 1}
        minrank.train(task=Versioned, rank=1, settings=settings, out="out", logger="csv")
    assert len(minrank.load_sweep("out").runs) == 2


def test_only_corrected_training_has_a_revision_and_it_splits_no_tuning(cli):
    key = "trainer.accumulate_grad_batches"
    assert cli("train", "-m", f"{key}=1,2", f"tune={key}", *QUICK)[0] == 0
    sweep = minrank.load_sweep("out")
    revisions = {run.settings[key]: run.settings.get("trainer.revision") for run in sweep.runs}
    assert revisions == {1: None, 2: "accumulation"} and len(sweep.verdicts) == 1


def points(grid):
    from minrank.config.compose import Composer
    from minrank.sweeps.execution import Request

    return Request.of(Composer().points(grid, multirun=True)).points


@pytest.mark.parametrize(
    ("callback", "revision"),
    [
        ({"_target_": "EMAWeightAveraging"}, "averaging"),
        ({"_target_": "StochasticWeightAveraging", "swa_lrs": 0.1}, "averaging"),
        ({"_target_": "LearningRateMonitor"}, None),
    ],
)
def test_averaged_weights_have_a_revision(callback, revision):
    callback = callback | {"_target_": f"lightning.pytorch.callbacks.{callback['_target_']}"}
    (run,) = plan(points({"trainer.callbacks": [[callback]]}), 2**32)
    assert run.spec.flat.get("trainer.revision") == revision


def test_planning_builds_each_file_once(monkeypatch):
    built = []
    paths = [f"{index}.npz" for index in range(4)]
    for index, path in enumerate(paths):
        x = np.random.default_rng(index).normal(size=(40, 4, 2))
        np.savez(path, X=x, Y=x)

    def revision(task):
        built.append(task)
        return "corrected"

    monkeypatch.setattr(minrank.FileTask, "revision", property(revision), raising=False)
    monkeypatch.setattr(minrank.FileTask, "describe", lambda task: built.append(task))
    runs = plan(points({"rank": [1, 2], "task": ["file"], "task.path": paths}), 2**32)
    forget_tasks()
    assert len(runs) == 8 and len(set(map(id, built))) == 4
