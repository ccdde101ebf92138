"""The package as users get it. Its dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, rows, summary


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Return a function that runs the installed command, and the commit that it was built from."""
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for name in ("src", "conf", ".ci"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)
    commit = run(*git, "rev-parse", "HEAD").strip()
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", source)
    package = next(source.glob("dist/*.whl"), f"git+{source.as_uri()}")
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-index",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        package,
    )
    shutil.rmtree(source)
    return partial(run, site / "bin/minrank", env=os.environ | {"PYTHONPATH": str(site)}), commit


def test_the_sweep_runs_from_an_empty_folder(installed):
    minrank, commit = installed
    minrank("train", "-m", "model=softmax", "task=teacher", "rank=1,2,4,8")
    (out,) = Path("outputs").iterdir()
    assert (summary(out)["smallest_solving_rank"], summary(out)["commit"]) == (4, commit)


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
@pytest.mark.parametrize(
    ("example", "choice", "rank"),
    [("own_task", "task=best_match", 3), ("own_model", "model=scaled", 4)],
)
def test_find_answers_for_the_worked_examples(installed, example, choice, rank):
    shutil.copytree(ROOT / "docs/examples" / example, ".", dirs_exist_ok=True)
    installed[0]("find", "--config-dir", ".", choice, "out=out", "logger=csv")
    assert (summary()["smallest_solving_rank"], summary()["largest_failing_rank"]) == (
        rank,
        rank - 1,
    )
    assert "stack" not in Path("out/sweep.log").read_text()


@pytest.mark.parametrize("installed", ["wheel"], indirect=True)
@pytest.mark.parametrize("task", ["task=mqar", "task=file task.path=padded.npz"])
def test_the_example_mixer_learns_in_a_stack(installed, task):
    shutil.copytree(ROOT / "docs/examples/own_mixer", ".", dirs_exist_ok=True)
    rng = np.random.default_rng(0)
    mask = np.arange(8) < rng.integers(3, 9, (1000, 1))
    x = rng.standard_normal((1000, 8, 3)) * mask[..., None]
    np.savez("padded.npz", X=x, Y=x[..., 0].sum(1) > 0, mask=mask)
    arguments = (
        "model=decay rank=8 seed=0,1 model.value_size=8 trainer.max_steps=300 logger=csv out=out"
    )
    installed[0]("train", "-m", "--config-dir", ".", *arguments.split(), *task.split())
    assert "alone" not in Path("out/sweep.log").read_text()
    assert "one run at a time" not in Path("out/sweep.log").read_text()
    # Recalling any value of the sequence gets a quarter right, and guessing a label gets half.
    assert all(float(row["accuracy"]) > 0.7 for row in rows())
    assert {row["state_size"] for row in rows()} == {str(2 * 8 * 8 + (64 if "mqar" in task else 0))}
