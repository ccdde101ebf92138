"""An error names its true cause: the disk, a slip of the keyboard, or a bug of ours."""

import resource
import shutil
import signal
import threading
from pathlib import Path

import pytest
from helpers import QUICK, ROOT, rows, sweep

import minrank
from minrank.store import files


@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("train", ".hydra/config.yaml"),
        ("train -m rank=1,2", "multirun.yaml"),
        ("find", ".hydra/config.yaml"),
    ],
)
def test_a_disk_that_is_full_at_the_start_names_the_file(cli, command, file):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
    try:
        code, _, err = cli(*command.split(), *QUICK, "out=out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert code == 2
    assert err.startswith(f"error: Cannot write {Path('out', file).absolute()}: File too large.")


def test_a_sweep_waits_for_a_reader_as_it_must_on_windows(monkeypatch):
    """Each file that exists is found open, and is closed a moment later."""
    sweep(steps=2, rank=1)
    closed = {}

    def refusing_while_open(change):
        def changed(*paths, **options):
            if (path := paths[-1]).exists() and path.suffix != ".tmp":
                if path not in closed:
                    closed[path] = threading.Event()
                    threading.Timer(0.1, closed[path].set).start()
                if not closed[path].is_set():
                    raise PermissionError(13, "Access is denied")
            return change(*paths, **options)

        return changed

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, refusing_while_open(getattr(Path, name)))
    assert sweep(steps=2, rank=[1, 2]).complete
    assert {"minrank.json", "report.html"} <= {path.name for path in closed}
    assert len(rows()) == 2


def test_a_file_that_is_never_closed_is_named(monkeypatch):
    def refuse(*_):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(files, "_SECONDS_FOR_READERS", 0.05)
    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(minrank.MinrankError, match=r"minrank\.json: Access is denied"):
        sweep(steps=2, rank=1)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("trainer.gpus", None),
        ("model.tie_embeddings", None),
        ("model.hidden_size", None),
        ("model.depth", None),
        ("model.num_layers", "model.layers"),
        ("trainer.steps", "trainer.max_steps"),
    ],
)
def test_only_a_near_key_is_suggested(cli, key, meant):
    code, _, err = cli("train", f"{key}=2")
    assert (code, f"Unknown key {key}." in err) == (2, True)
    assert f"Did you mean {meant}?" in err if meant else "Did you mean" not in err


@pytest.mark.quick
def test_a_list_of_models_is_not_read_as_its_last(cli):
    assert "add -m" in cli("train", "model=[gla,deltanet]")[2]
    with pytest.raises(minrank.MinrankError, match="grid="):
        sweep(model=["gla", "deltanet"], rank=2)


def bug(*_, **__):
    raise KeyError("ours")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("ours", "arguments"),
    [
        ("minrank.tasks.planted.Teacher.generate", []),
        ("minrank.Hybrid.make_mixer", ["model=gla"]),
        ("minrank.launch.plan.splits_of", []),
    ],
)
def test_a_bug_in_a_built_in_class_is_not_blamed_on_the_settings(cli, monkeypatch, ours, arguments):
    monkeypatch.setattr(ours, bug)
    with pytest.raises(KeyError, match="This is a bug in minrank"):
        cli("train", *arguments, *QUICK, "task.seed=91")


class Faulty(minrank.Teacher):
    generate = bug


@pytest.mark.quick
def test_a_bug_in_the_users_class_is_not_called_ours():
    with pytest.raises(minrank.MinrankError, match=r"task=Faulty cannot be built.*KeyError"):
        sweep(task=Faulty, rank=1)


def test_a_bug_in_a_job_is_not_blamed_on_the_launcher(cli, monkeypatch):
    monkeypatch.setattr("minrank.training.runner._start", bug)
    with pytest.raises(KeyError, match="ours"):
        cli("train", "-m", "hydra/launcher=basic", *QUICK)


def test_a_bug_in_drawing_intact_results_is_not_called_damage(cli, monkeypatch):
    shutil.copytree(ROOT / "tests/stored/2/sweep", "out")
    monkeypatch.setattr("minrank.sweeps.results.SweepResults.make_exhibits", bug)
    code, _, err = cli("report", "out", "export=csv")
    assert (code, "bug in minrank" in err, "damaged" in err) == (2, True, False)


def test_a_bug_in_loading_an_intact_checkpoint_is_not_called_damage(monkeypatch):
    (run,) = sweep(steps=1, model="gla", rank=2).runs
    monkeypatch.setattr(minrank.Hybrid, "make_mixer", bug)
    with pytest.raises(minrank.MinrankError, match=r"is intact.*bug in minrank"):
        minrank.load_model(run)
