"""What benchmarks/fuzz.py found, mostly stored files that parse but hold a wrong value."""

import json
import math
import shutil
from fractions import Fraction
from functools import reduce
from operator import getitem
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml
from dashboard_client import dashboard
from helpers import ROOT

from minrank.theory import checker
from minrank.theory.barrier import quadratic_rank

STORED = ROOT / "tests/stored/1"
RUN = "sweep/runs/deffb389cb549319"
FINDINGS = "audit/texts/722e8daa30b949bc.json"


def changed(file, place, value, stored=STORED):
    """Copy the stored result that holds `file`, and set one value in it. Return the result's name."""
    name, path = file.partition("/")[0], Path(file)
    shutil.copytree(stored / name, name)
    load, dump = (json.loads, json.dumps) if ".json" in file else (yaml.safe_load, yaml.safe_dump)
    contents = load(path.read_text())
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("/"))
    reduce(getitem, parents, contents)[last] = value
    path.write_text(dump(contents))
    return name


def browse(*pages):
    return [dashboard().get(page).text for page in pages]


@pytest.mark.parametrize(
    ("file", "place", "value"),
    [
        (f"{RUN}/result.json", "settings/task.path_sha256", 2**63),
        (f"{RUN}/result.json", "settings/model", []),
        (f"{RUN}/result.json", "settings/rank", 10**9),
        (f"{RUN}/result.json", "criterion/tolerance", "x"),
        (f"{RUN}/result.json", "metrics/loss", math.nan),
        (FINDINGS, "heads/3/scores_rank_99", "x"),
        (FINDINGS, "budget", 0.5),
        (FINDINGS, "truncation", []),
        (FINDINGS, "truncation/0/method", "plain"),
        (FINDINGS, "check", {}),
        ("audit/audit.json", "model", 0.5),
    ],
)
def test_report_flags_a_value_of_the_wrong_kind(cli, file, place, value):
    name = changed(file, place, value)
    code, out, err = cli("report", name)
    assert code != 0
    assert "is damaged" in out + err
    assert "is damaged" in browse(f"/results?in={name}")[0]


def test_a_pending_run_with_a_wrong_setting_is_flagged(cli):
    changed(f"{RUN}/config.yaml", "settings/task", {})
    Path(RUN, "result.json").unlink()
    code, out, _ = cli("report", "sweep")
    assert code == 1
    assert "config.yaml is damaged" in out


def test_an_audit_that_lost_its_findings_is_not_listed_as_finished():
    shutil.copytree(STORED / "audit", "audit")
    Path(FINDINGS).unlink()
    assert all("text.txt is not audited yet" in page for page in browse("/", "/results?in=audit"))


def test_a_prediction_with_no_noise_is_flagged():
    changed("prediction/summary.json", "noise_level", 0)
    assert "is damaged" in browse("/results?in=prediction")[0]


def test_a_claim_whose_name_is_no_text_is_flagged():
    changed("reproduction/summary.json", "claims/0/claim", [None], ROOT / "tests/stored/2")
    assert "is damaged" in browse("/results?in=reproduction")[0]


def test_versions_that_are_no_mapping_are_flagged():
    changed("certificate/summary.json", "versions", "x")
    assert "is damaged" in browse("/results?in=certificate")[0]


def test_a_name_that_is_not_utf8_is_shown_escaped():
    changed(f"{RUN}/result.json", "settings/task.path", "/caf\udce9.npz")
    assert "/caf\\udce9.npz" in browse(f"/run?in=sweep&run={Path(RUN).name}")[0]


def test_floors_that_follow_from_a_larger_one_are_not_derived_again(cli, monkeypatch):
    """Each derivation can take a second, and a file may list 128 floors."""
    monkeypatch.setattr(checker, "_least_rank", derive := Mock(wraps=checker._least_rank))
    stated = {"format": 2, "family": "all_inputs", "kind": "listed", "codewords": ["10", "01"]}
    stated |= {"bits": 2, "seq_len": 100, "tolerance": 0.25, "lower_bound": 2}
    floors = [{"rank": 1, "error": k / 1000} for k in range(1, 128)]
    Path("c.json").write_text(json.dumps(stated | {"error_floors": floors}))
    assert (cli("verify", "c.json")[0], derive.call_count) == (0, 2)
    floors.append({"rank": 2, "error": 0.001})
    Path("c.json").write_text(json.dumps(stated | {"error_floors": floors}))
    assert "does not prove the error floor 0.001 at rank 2" in cli("verify", "c.json")[2]


@pytest.mark.parametrize("size", [*range(1, 30), 2**70])
def test_the_quadratic_bound_takes_a_code_of_any_size(size):
    """With nothing off the diagonal, the squared matrix has full rank."""
    rank = quadratic_rank(size, [], (Fraction(0), Fraction(1, 10)))
    assert math.comb(rank + 1, 2) < size <= math.comb(rank + 2, 2)


def test_a_lost_comparison_is_flagged_and_repaired(cli):
    arguments = ["train", "-m", "rank=1,2", "trainer.max_steps=2", "logger=csv", "out=compared"]
    assert cli(*arguments, "against=parameters")[0] == 0
    Path("compared/comparison.json").unlink()
    assert "comparison.json is damaged" in cli("report", "compared")[2]
    assert cli(*arguments)[0] == cli("report", "compared")[0] == 0


def test_an_audit_whose_settings_are_no_mapping_is_flagged():
    changed("audit/audit.json", "settings", "2.4.6")
    assert all("is damaged" in page for page in browse("/", "/results?in=audit"))
