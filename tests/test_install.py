"""The package as users get it. Its dependencies come from the environment that runs the tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, summary


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_package_runs_the_sweep_from_an_empty_folder(route, tmp_path):
    source, site, empty = tmp_path / "source", tmp_path / "site", tmp_path / "empty"
    for name in ("src", "conf", ".ci"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *arguments)
    commit = run(*git, "rev-parse", "HEAD").strip()
    if route == "wheel":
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
    empty.mkdir()
    command = [site / "bin/minrank", "train", "-m", "model=softmax", "task=teacher", "rank=1,2,4,8"]
    run(*command, cwd=empty, env=os.environ | {"PYTHONPATH": str(site)})
    (out,) = Path("empty/outputs").iterdir()
    assert (summary(out)["smallest_solving_rank"], summary(out)["commit"]) == (4, commit)
