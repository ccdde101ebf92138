from dataclasses import replace
from pathlib import Path

import pytest
from helpers import rows, summary

from minrank.reproduce import claims


def test_a_claim_is_measured_and_stored_with_its_figure(cli):
    assert cli("reproduce", "claim=nuclear_norm,surrogate_recovery", "seed=5", "out=out")[0] == 0
    claims = rows(name="claims.csv")
    assert [(row["claim"], row["verdict"]) for row in claims] == [
        ("surrogate_recovery", "holds"),
        ("nuclear_norm", "holds"),
    ]
    assert Path("out/figures/nuclear_norm.pdf").read_bytes().startswith(b"%PDF")
    assert len(rows("out/figures", "nuclear_norm.csv")) == len(
        rows("out/sweeps/surrogate_scarce_seed_5")
    )
    assert summary()["complete"]


def test_a_verdict_follows_the_measurement(cli, monkeypatch):
    points = claims.Lab.points

    def too_short(lab, *arguments):
        return points(replace(lab), *arguments, "trainer.max_steps=5")

    monkeypatch.setattr(claims.Lab, "points", too_short)
    assert cli("reproduce", "claim=surrogate_achievability", "out=out")[0] == 0
    assert rows(name="claims.csv")[0]["verdict"] == "differs"


@pytest.mark.quick
def test_an_unknown_claim_gets_the_nearest(cli):
    code, _, err = cli("reproduce", "claim=lader")
    assert code == 2
    assert "Did you mean ladder?" in err
