"""`report` on the kinds that are not sweeps, and what their reports give away."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_models as tiny
from helpers import STORED, attention_data, rows, summary

from minrank.errors import MinrankError
from minrank.reproduce import api
from minrank.shrink import refining
from minrank.theory.checker import read_certificate
from minrank.theory.polynomial import feature_tables


def shared(out="out"):
    files = [*Path(out).glob("*.csv"), Path(out, "report.html")]
    files += [file for name in ("figures", "tables", "model") for file in Path(out, name).glob("*")]
    return b"".join(file.read_bytes() for file in files if file.is_file()).decode("latin-1")


@pytest.mark.parametrize(
    ("name", "said", "exported"),
    [
        *((f"{n}/prediction", "Predicted rank", "figures/spectrum.svg") for n in "12"),
        *((f"{n}/certificate", "needs rank", "figures/error_floors.svg") for n in "12"),
        ("2/reproduction", "constructed rank is 5", "tables/claims.tex"),
    ],
)
def test_a_stored_result_reports_and_exports(cli, name, said, exported):
    shutil.copytree(STORED / name, "out")
    code, out, _ = cli("report", "out", "export=svg,tex,csv")
    assert (code, said in out, said in Path("out/report.html").read_text()) == (0, True, True)
    assert Path("out", exported).stat().st_size
    assert "/example" not in shared()


def test_a_reproduction_keeps_its_charts_also_if_only_its_report_has_them(cli):
    cli("reproduce", "claim=exponential_in_bits", "out=out")
    page = Path("out/report.html").read_text()
    for lost in ("charts.json", "report.html"):
        Path("out", lost).unlink()
        assert cli("report", "out", "export=pdf,svg")[0] == 0
        assert Path("out/report.html").read_text() == page
    assert "log2 rank" in Path("out/figures/exponential_in_bits.svg").read_text()


def test_a_claim_that_failed_is_reported_so_and_names_no_folder(cli, monkeypatch):
    def fail(*_):
        raise MinrankError(f"See: minrank report {Path('out/sweeps/ladder').absolute()}")

    monkeypatch.setattr(api.Lab, "sweep", fail)
    assert cli("reproduce", "claim=ladder", "out=out")[0] == cli("report", "out")[0] == 1
    assert rows(name="claims.csv")[0]["measured"] == "See: minrank report sweeps/ladder"
    assert str(Path.cwd()) not in shared()


def test_the_constructed_head_is_said_to_have_signed_features_only_if_it_has(cli):
    said = "Its kernel is positive, and its features are signed."
    assert said in cli("certify", "bits=8", "out=out")[1]
    assert said in cli("verify", "out")[1]
    queries, held = feature_tables(read_certificate(Path("out/certificate.json")).polynomials, 8, 3)
    assert queries.min() < 0 < (queries @ held.T).min()
    assert "features are signed" in cli("certify", "task=witness", "bits=8", "out=out")[1]
    assert "signed" not in cli("certify", "bits=8", "seq_len=2", "out=out")[1]


def test_a_prediction_names_its_file_alone(cli):
    np.savez("d.npz", **dict(zip("XY", attention_data(1, size=60, dim=3), strict=True)))
    assert cli("predict", "task=file", f"task.path={Path('d.npz').absolute()}", "out=out")[0] == 0
    assert "task.path=d.npz" in shared()
    assert str(Path.cwd()) not in shared()


@pytest.mark.parametrize("command", ["audit", "shrink"])
def test_a_pretrained_models_results_name_no_folder_above_their_files(cli, monkeypatch, command):
    monkeypatch.setattr(refining, "KEY_STEPS", 1)
    monkeypatch.setattr(refining, "LATENT_STEPS", 1)
    home = Path("secret-project").absolute()
    config = Path(tiny.save(tiny.build("llama"), home / "mine"), "tokenizer_config.json")
    places = {key: str(home / key) for key in ("name_or_path", "vocab_file", "merges_file")}
    config.write_text(json.dumps(json.loads(config.read_text()) | places))
    for seed, name in enumerate("ab"):
        (home / name).mkdir()
        (home / name / "t.txt").write_text(tiny.prose(seed=seed), encoding="utf-8")
    arguments = [f"checkpoint={home}/mine", f"text={home}/a/t.txt,{home}/b/t.txt", "out=out"]
    arguments += ["cache=0.5", "curve=[]"] if command == "shrink" else ["ranks=[4]"]
    assert cli(command, *arguments, "context=16", "tokens=128", "logger=csv")[0] == 0
    assert cli("report", "out", "export=tex,csv")[0] == 0
    assert [text["name"] for text in summary()["texts"]] == ["a/t.txt", "b/t.txt"]
    assert " of mine" in shared()
    assert "secret-project" not in shared()
