"""Damage to a stored file gives the right result or a flag, and the same command repairs it."""

import random
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from dashboard_client import dashboard
from helpers import ROOT, attention_data, rows, sweep

import minrank
from minrank.registry import KINDS
from minrank.render.page import Page
from minrank.render.results import open_results
from minrank.store.out import OutFolder

STORED = ROOT / "tests/stored/1"
RUN_FILES = ["config.yaml", "history.csv", "checkpoint.pt", "scores.safetensors", "result.json"]
FOLDER_FILES = ["minrank.json", "results.csv", "summary.json", "report.html"]


def cut(file, rng):
    data = file.read_bytes()
    file.write_bytes(data[: rng.randrange(1, len(data))])


def empty(file, rng):
    file.write_bytes(b"")


def delete(file, rng):
    file.unlink()


def change_a_bit(file, rng):
    data = bytearray(file.read_bytes())
    data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    file.write_bytes(data)


def zero_weights(file, rng=None):
    """Zero up to 512 bytes of the largest tensor."""
    with zipfile.ZipFile(file) as archive:
        tensors = [archive.read(name) for name in archive.namelist() if "/data/" in name]
    target = max(tensors, key=len)[:512]
    file.write_bytes(file.read_bytes().replace(target, bytes(len(target)), 1))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    root = tmp_path_factory.mktemp("original")
    x, y = attention_data(2, size=60)
    np.savez(root / "data.npz", X=x, Y=y)
    train(root, root / "out")
    return root


def train(original, out="out"):
    return sweep(out, steps=6, data=original / "data.npz", rank=[1, 2], launcher="basic")


def answers(out="out"):
    """Everything that a user can get from the folder."""
    loaded, x = minrank.load_sweep(out), torch.linspace(-1, 1, 60).view(1, 6, 10)
    return (
        [verdict.sentence for verdict in loaded.verdicts],
        loaded.rows(),
        [run.history() for run in loaded.runs],
        [minrank.load_model(run)(x).tolist() for run in loaded.runs],
    )


@pytest.mark.parametrize("name", RUN_FILES + FOLDER_FILES)
def test_random_damage_is_harmless_or_flagged_and_then_repaired(original, cli, name):
    right = answers(original / "out")
    for damage in (cut, empty, delete, change_a_bit):
        rng = random.Random(f"{name} {damage.__name__} {len(list(Path().iterdir()))}")
        out = Path(f"out{len(list(Path().iterdir()))}")
        shutil.copytree(original / "out", out)
        file = rng.choice(sorted(out.rglob(name)))
        damage(file, rng)
        code, printed, errors = cli("report", out)
        if code:
            assert name in printed + errors or "pending" in printed, damage
            assert train(original, out).complete, damage
        else:
            assert name in FOLDER_FILES or damage in (cut, change_a_bit), damage
        assert answers(out) == right, damage


def said_by(out):
    """Return all that the folder says, or None if it is refused or marked as not whole."""
    with suppress(minrank.MinrankError):
        results = open_results(OutFolder.open(out))
        if not results.rebuild()[1]:
            return None
        results = open_results(OutFolder.open(out))
        if results.state() == "finished":
            return results.listing(), results.exhibits()[1]
    return None


@pytest.mark.parametrize("kind", KINDS)
def test_random_damage_to_any_kind_is_harmless_or_flagged(kind, monkeypatch):
    monkeypatch.setattr(Page, "standalone", lambda page: "")
    whole, out, rng = Path("whole"), Path("out"), random.Random(kind)
    shutil.copytree(STORED.with_name("2") / kind, whole)
    right, flagged = said_by(whole), 0
    assert right
    files = sorted(f.relative_to(whole) for f in whole.rglob("*.*") if f.is_file())
    rng.shuffle(files)
    for file in {
        (file.parts[0], file.suffix, len(file.parts) > 2 and file.stem[:5]): file for file in files
    }.values():
        for damage in (cut, empty, delete, change_a_bit):
            if not (whole / file).stat().st_size:
                continue
            shutil.rmtree(out, ignore_errors=True)
            shutil.copytree(whole, out)
            damage(out / file, rng)
            found = said_by(out)
            assert found in (None, right), (file, damage)
            flagged += found is None
    assert flagged >= 6


@pytest.mark.parametrize("seed", range(3))
def test_a_changed_checkpoint_never_loads_as_another_model(original, seed):
    rng, source = random.Random(seed), next(original.rglob("checkpoint.pt"))
    right, refused = minrank.load_model(source).state_dict(), 0
    for _ in range(40):
        change_a_bit(Path(shutil.copy(source, "checkpoint.pt")), rng)
        try:
            found = minrank.load_model("checkpoint.pt").state_dict()
        except minrank.MinrankError:
            refused += 1
        else:
            torch.testing.assert_close(found, right, rtol=0, atol=0)
    assert refused >= 10


def test_a_sound_checkpoint_spares_the_training(original):
    shutil.copytree(original / "out", "out")
    for history in Path("out").rglob("history.csv"):
        history.unlink()
    assert [run.resumed_from for run in train(original).runs] == [6, 6]


@pytest.mark.parametrize(
    ("name", "damage"),
    [("checkpoint.pt", zero_weights)]
    + [(name, d) for name in RUN_FILES[:3] for d in (cut, empty, delete)],
)
def test_damage_to_format_1_is_flagged_without_checksums(cli, name, damage):
    shutil.copytree(STORED / "sweep", "out")
    file = min(Path("out").rglob(name))
    damage(file, random.Random(1))
    code, printed, _ = cli("report", "out")
    assert (code, f"{name} is damaged" in printed) == (1, True)
    if name == "checkpoint.pt":
        with pytest.raises(minrank.MinrankError, match="checkpoint"):
            minrank.load_model(file)


def test_other_line_endings_are_no_damage(original, cli):
    shutil.copytree(original / "out", "out")
    for file in [f for kind in ("csv", "yaml", "json") for f in Path("out").rglob(f"*.{kind}")]:
        data = file.read_bytes()
        file.write_bytes(
            data.replace(b"\r", b"") if b"\r" in data else data.replace(b"\n", b"\r\n")
        )
    assert cli("report", "out")[0] == 0


def test_a_link_does_not_make_a_sweep_damaged(original, cli):
    shutil.copytree(original / "out", "out")
    first, second = sorted(Path("out/runs").iterdir())
    Path("out/data.npz").symlink_to(original / "data.npz")
    (first / "notes").symlink_to(original)
    (second / "checkpoint.pt").rename("elsewhere.pt")
    (second / "checkpoint.pt").symlink_to(Path("elsewhere.pt").absolute())
    assert (cli("report", "out")[0], len(rows())) == (0, 2)
    client = dashboard()
    assert "state finished" in client.get("/").text
    assert len(client.get("/export/runs.csv?in=out").text.splitlines()) == 3
