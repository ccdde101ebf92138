"""minrank deletes and overwrites only what it wrote, and only while that is unchanged."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models as tiny
import torch
from helpers import STORED

import minrank
from minrank.render.page import Page
from minrank.shrink import fit, measure, refining
from minrank.store import owned
from minrank.store.owned import OwnedFiles

PRETRAINED = ["checkpoint=./tiny-gpt2", "text=text.txt", "logger=csv", "out=out"]
COMMANDS = {
    "shrink": ["shrink", *PRETRAINED, "context=16", "tokens=256", "curve=[]", "cache=0.5"],
    "audit": ["audit", *PRETRAINED, "context=32", "tokens=512", "ranks=[2]"],
    "certificate": ["certify", "out=out", "bits=6"],
    "reproduction": ["reproduce", "out=out", "claim=exponential_in_bits"],
}


@pytest.fixture(autouse=True)
def quick(monkeypatch, in_empty_folder):
    monkeypatch.setattr(refining, "KEY_STEPS", 1)
    monkeypatch.setattr(refining, "LATENT_STEPS", 1)
    monkeypatch.setattr(fit, "STORED_TOKENS", 48)
    monkeypatch.setattr(measure, "seconds_a_step", lambda *_: [1, 1])
    monkeypatch.setattr(Page, "standalone", lambda _: "")
    tiny.save(tiny.build("gpt2"), "tiny-gpt2")
    Path("text.txt").write_text(tiny.prose(), encoding="utf-8")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def start(cli, kind, source):
    if source == "new":
        assert cli(*COMMANDS[kind])[0] == 0
    else:
        shutil.copytree(STORED / source / kind, "out")


@pytest.mark.parametrize("source", ["new", "2"])
def test_a_fine_tuned_model_and_what_lies_beside_it_stay(cli, source):
    start(cli, "shrink", source)
    original = contents("out/model")
    model = minrank.load_pretrained("out/model")
    with torch.no_grad():
        model.transformer.h[0].attn.query.weight += 0.1
    model.save_pretrained("out/model/checkpoint-500")
    Path("out/model/NOTES.md").write_text("mine")
    for fine_tuned in (False, True):
        if fine_tuned:
            model.save_pretrained("out/model")
        before = contents("out/model")
        code, _, err = cli(*COMMANDS["shrink"][:-1], "cache=0.5" if fine_tuned else "cache=0.25")
        assert (code, "NOTES.md" in err, contents("out/model")) == (2, True, before)

    shutil.rmtree("out/model/checkpoint-500")
    Path("out/model/NOTES.md").unlink()
    assert "model.safetensors" in cli(*COMMANDS["shrink"])[2]
    for path, data in original.items():
        path.write_bytes(data)
    Path("out/model/.DS_Store").write_text("mine")
    assert cli(*COMMANDS["shrink"][:-1], "cache=0.25")[0] == cli("report", "out")[0] == 0
    assert Path("out/model/.DS_Store").exists()


def test_a_kill_while_the_model_is_put_in_place_is_repaired(cli, monkeypatch):
    start(cli, "shrink", "2")
    replace = Path.replace

    def killed(path, target):
        if target.name == "tokenizer.json":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", killed)
        assert cli(*COMMANDS["shrink"])[0] == 130
    assert [cli(*c)[0] for c in (["report", "out"], COMMANDS["shrink"], ["report", "out"])] == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("kind", "name", "source"),
    [
        *(("audit", "heads.csv", source) for source in ("new", "1", "2")),
        ("shrink", "losses.csv", "2"),
        *(("certificate", "certificate.json", source) for source in ("new", "1", "2")),
        ("reproduction", "claims.csv", "2"),
        ("reproduction", "figures/exponential_in_bits.csv", "new"),
    ],
)
def test_a_changed_file_is_kept_and_an_untouched_one_is_replaced(cli, kind, name, source):
    start(cli, kind, source)
    file = Path("out", name)
    untouched, kept = file.read_bytes(), file.with_stem(f"{file.stem}.kept-1")
    if kind == "certificate":
        file.write_text(json.dumps(json.loads(untouched) | {"code": "my own"}))
    else:
        file.write_bytes(untouched + b"my own,row\r\n")
    changed = file.read_bytes()
    code, _, err = cli(*COMMANDS[kind])
    assert (code, kept.name in err, kept.read_bytes()) == (0, True, changed)
    assert file.read_bytes() != changed
    before = set(Path("out").rglob("*.kept-*"))
    assert cli(*COMMANDS[kind])[0] == cli("report", "out")[0] == 0
    assert set(Path("out").rglob("*.kept-*")) == before


def test_an_export_follows_the_results_and_leaves_the_users_files(cli):
    start(cli, "certificate", "2")
    figure, table = Path("out/figures/error_floors.svg"), Path("out/tables/error_floors.tex")
    figure.parent.mkdir()
    figure.write_text("drawn by hand")
    code, _, err = cli("report", "out", "export=svg,tex")
    assert (code, "error_floors.kept-1.svg" in err) == (0, True)
    assert figure.with_stem("error_floors.kept-1").read_text() == "drawn by hand"
    first, kept = table.read_text(), table.with_stem("error_floors.kept-1")
    cli("certify", "out=out", "bits=8")
    assert cli("report", "out", "export=svg,tex")[0] == 0
    assert (table.read_text() != first, kept.exists()) == (True, False)
    table.write_text(first + "% my caption")
    assert cli("report", "out", "export=tex")[0] == 0
    assert kept.read_text().endswith("my caption")


def test_the_record_outlasts_a_kill_a_torn_line_and_other_line_endings(monkeypatch):
    file = Path("a.tex").absolute()
    OwnedFiles(Path.cwd()).write({file: "one\n"})
    with monkeypatch.context() as patch:
        patch.setattr(owned, "write_atomic", lambda *_: None)
        OwnedFiles(Path.cwd()).write({file: "two\n"})
    with Path(".written").open("ab") as record:
        record.write(b"\n12ab")
    for text in ("three\n", "four\n"):
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
        OwnedFiles(Path.cwd()).write({file: text})
        assert file.read_text() == text
    file.rename("b.tex")
    file.symlink_to("b.tex")
    OwnedFiles(Path.cwd()).write({file: "five\n"})
    assert [path.name for path in Path().glob("*.kept-*")] == ["a.kept-1.tex"]
    assert (file.read_text(), Path("a.kept-1.tex").read_text()) == ("five\n", "four\n")


def test_a_sweep_goes_on_and_keeps_what_the_user_changed(cli):
    command = ["train", "-m", "trainer.max_steps=1", "logger=csv", "out=out"]
    assert cli(*command, "rank=1")[0] == cli("report", "out")[0] == cli(*command, "rank=2")[0] == 0
    assert not list(Path("out").rglob("*.kept-*"))
    files = [Path("out", name) for name in ("results.csv", "summary.json", "report.html")]
    for number, then in enumerate([["report", "out"], [*command, "rank=3"]], 1):
        for file in files:
            file.write_bytes(file.read_bytes() + b" " * number)
        mine = [file.read_bytes() for file in files]
        code, _, err = cli(*then)
        assert (code, f"results.kept-{number}.csv" in err) == (0, True)
        assert [f.with_stem(f"{f.stem}.kept-{number}").read_bytes() for f in files] == mine

    checkpoint = next(Path("out/runs").glob("*/checkpoint.pt"))
    torch.save({"state_dict": "fine-tuned"}, checkpoint)
    assert cli(*command, "rank=1,2,3")[0] == 0
    assert torch.load(checkpoint.with_name("checkpoint.kept-1.pt")) == {"state_dict": "fine-tuned"}
    assert "fine-tuned" not in torch.load(checkpoint).values()
