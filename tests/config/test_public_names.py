"""A built-in class and its name are one run. released/make_classes.py made the stored folders."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import RELEASED
from released import make_classes
from safetensors.torch import load_file

import minrank
from minrank.config.catalog import choices
from minrank.config.complete import draft
from minrank.config.compose import Composer
from minrank.constructors import MIXER_NAMES
from minrank.models.hybrid import MIXERS
from minrank.store.out import OutFolder

PRIVATE = re.compile(rb"minrank\.(models|tasks)")
QUICK = {"rank": [2], "out": "out", **make_classes.QUIET}


@pytest.fixture(params=["6b0d0fe", "5275c2d"])
def run_ids(request, in_empty_folder):
    shutil.copytree(RELEASED / f"{request.param}-classes", ".", dirs_exist_ok=True)
    return json.loads(Path("run_ids.json").read_text())


def run_files(out):
    return {path: path.read_bytes() for path in Path(out, "runs").glob("*/checkpoint.pt")}


def test_every_stored_class_loads_and_gives_the_same_outputs(run_ids):
    stored = load_file("outputs.safetensors")
    for name, run_id in run_ids.items():
        model = minrank.load_model(f"classes/runs/{run_id}")
        torch.testing.assert_close(model(stored[f"{name}.x"]), stored[f"{name}.y"])
    sweep = minrank.load_sweep("classes")
    assert sweep.complete
    assert {f"{r.settings['model']}-{r.settings['task']}": r.run_id for r in sweep.runs} == run_ids


def test_every_stored_class_resumes_without_training(run_ids):
    folder, composer = OutFolder(Path("classes")), Composer()
    # It set no data aside, for files and texts either.
    is_first_release = json.loads(folder.manifest.read_text())["format"] == 1
    for model, task, settings in make_classes.CASES:
        for by_name in (False, True) if f"{model}-{task}" in run_ids else ():
            given = {"model": model, "task": task}
            given = {group: make_classes.given(name, by_name) for group, name in given.items()}
            given |= settings | {"rank": 2, "trainer.max_steps": 2}
            if is_first_release:
                given["trainer.validation"] = 0
            (point,) = composer.points({k: [v] for k, v in given.items()}, multirun=False)
            # A draft lacks the revision of a task that has been corrected since.
            result = folder.run(draft(point, {}).run_id).read_result()
            assert result.run_id == run_ids[f"{model}-{task}"]
    before = run_files("classes")
    sweep = make_classes.sweep("sketch", "mqar", make_classes.NARROW, by_name=False)
    assert run_files("classes") == before and len(sweep.verdicts) == len(run_ids)


def test_a_stored_search_resumes_with_one_verdict(run_ids):
    before = run_files("search")
    assert len(make_classes.find(by_name=False).verdicts) == 1
    assert len(make_classes.find(by_name=True).verdicts) == 1
    assert before.items() <= run_files("search").items()
    settings = [json.dumps(run.settings) for run in minrank.load_sweep("search").runs]
    assert len(set(settings)) == len(settings) == len(list(Path("search/runs").iterdir()))


def test_an_unfinished_run_goes_on_in_its_folder(run_ids):
    folder = Path("classes/runs", run_ids["sketch-mqar"])
    (folder / "result.json").unlink()
    sweep = make_classes.sweep("sketch", "mqar", make_classes.NARROW, by_name=False)
    (run,) = [run for run in sweep.runs if run.run_id == folder.name]
    assert sweep.complete and len(sweep.runs) == len(run_ids) and run.resumed_from == 2


def test_a_run_stored_by_name_and_as_a_class_counts_once(run_ids):
    case = make_classes.CASES[0]
    Path("classes").rename("old")
    (named,) = make_classes.sweep(*case, by_name=True).runs
    old = run_ids["softmax-teacher"]
    shutil.copytree(f"old/runs/{old}", f"classes/runs/{old}")
    sweep = minrank.load_sweep("classes")
    assert sweep.runs == [named] and [run.run_id for run in sweep.superseded.runs] == [old]


@pytest.mark.parametrize("group", ["model", "task"])
def test_a_public_class_is_the_same_run_as_its_name(group):
    def run_id(choice):
        given = {group: [choice]} | ({"task.path": [__file__]} if name == "file" else {})
        (point,) = composer.points(given, multirun=False)
        return draft(point, {}).run_id

    composer = Composer()
    classes = make_classes.CLASSES | {"transformers": "Transformers", "loaders": "Loaders"}
    for name in choices(group):
        assert run_id(getattr(minrank, classes[name])) == run_id(name)


@pytest.mark.quick
def test_a_stored_class_loads_wherever_it_has_moved(run_ids, monkeypatch):
    for name in make_classes.CLASSES.values():
        monkeypatch.setitem(vars(minrank), name, getattr(minrank, name))
    for module in [name for name in sys.modules if PRIVATE.match(name.encode())]:
        monkeypatch.setitem(sys.modules, module, None)
    for run_id in run_ids.values():
        minrank.load_model(f"classes/runs/{run_id}")


@pytest.mark.quick
def test_every_mixer_is_stored_by_its_name():
    assert {cls.__name__: name for name, cls in MIXERS.items()} == MIXER_NAMES


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (minrank.Gla, {}),
        (MIXERS["softmax"], {}),
        (minrank.Hybrid, {"model.mixers": [minrank.Kda, "minrank.models.mixers.additive.Gla"]}),
        ("sketch", {"model._target_": "minrank.models.sketch.Sketch"}),
    ],
)
def test_no_private_path_is_stored(model, settings):
    settings = settings | make_classes.NARROW | {"trainer.max_steps": 1}
    (run,) = minrank.sweep(model=model, task=minrank.Mqar, settings=settings, **QUICK).runs
    stored = [file for file in Path("out").rglob("*") if file.is_file()]
    assert run.status == "ok" and not [f for f in stored if PRIVATE.search(f.read_bytes())]


def test_a_stored_list_of_private_mixers_loads_in_lightning():
    folder = RELEASED / "5275c2d-classes"
    run_id = json.loads((folder / "run_ids.json").read_text())["hybrid-recall"]
    model = minrank.Hybrid.load_from_checkpoint(folder / "classes/runs" / run_id / "checkpoint.pt")
    assert model.mixer_classes == [minrank.Gla, minrank.Kda]


def test_two_classes_of_one_name_are_refused():
    def make():
        class Mine(minrank.SoftmaxAttention):
            pass

        return Mine

    with pytest.raises(minrank.MinrankError, match="two classes named"):
        minrank.sweep(grid={"model": [make(), make()]}, **QUICK)
