"""The package as users get it. Its dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from helpers import ROOT, summary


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
