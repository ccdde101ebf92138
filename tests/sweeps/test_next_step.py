"""Each command that a result offers is run as printed, and must move that result on."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from dashboard_client import dashboard
from helpers import STORED, attention_data, summary, sweep
from shell import in_report, in_terminal, on_page, run_as_printed

import minrank
from minrank.render import vega
from minrank.verdicts import statements as says

HERE = ["logger=csv", "hydra.launcher.workers=1", "out=out"]
TEACHER = ["task.dim=4", "task.true_rank=2", "seq_len=4", "task.train_size=200", *HERE]
TEACHER += ["trainer.max_steps=60", "optimizer.lr=0.1", "task.tolerance=0.1"]
FILE = ["task=file", "task.path=my data.npz", "trainer.max_steps=20", "optimizer.lr=0.1", *HERE]


@pytest.fixture(autouse=True)
def files(monkeypatch, in_empty_folder):
    monkeypatch.setattr(vega, "bundle", lambda: "")
    monkeypatch.setattr(vega, "prefetch", lambda: None)
    x, y = attention_data(1, size=400, length=3, dim=3, outputs=2)
    np.savez("my data.npz", X=x, Y=y)


def verdict():
    return minrank.load_sweep("out").verdicts[-1]


def said(kind):
    return next((own for own in verdict().statements if isinstance(own, kind)), None)


def lose_results(*ranks):
    for run in minrank.load_sweep("out").runs:
        if run.rank in ranks:
            (run.folder / "result.json").unlink()


def width(rank):
    return verdict().row(rank).upper - verdict().row(rank).lower


def test_a_sweep_gets_more_ranks_until_it_has_the_smallest(cli):
    printed = cli("train", "rank=1", *TEACHER)[1]
    assert run_as_printed(in_terminal(printed)) == 0
    assert (verdict().plausible_ranks, in_report()) == ([2, 2], None)
    shutil.rmtree("out")
    cli("train", "-m", "rank=1,4", *TEACHER)
    assert run_as_printed(in_report(), "out") == 0
    assert verdict().plausible_ranks == [2, 2]
    assert in_terminal(cli("report", "out")[1]) is None


def test_an_interrupted_sweep_prints_its_command(cli, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("minrank.launch.local.Stacked.launch", interrupt)
        errors = cli("train", "rank=2", *TEACHER)[2]
    assert not summary()["complete"]
    assert run_as_printed(in_terminal(errors)) == 0
    assert summary()["complete"]


def test_a_search_that_ran_out_of_time_gets_more(cli):
    code, printed, _ = cli(
        "find", "find.max_minutes=1e-9", "find.seeds=1", "find.predict=false", *TEACHER
    )
    assert (code, "stopped at its budget" in printed) == (1, True)
    assert run_as_printed(in_terminal(printed)) == 0
    assert (summary()["complete"], summary()["smallest_solving_rank"]) == (True, 2)


def test_a_comparison_gets_a_second_rank_and_then_seeds(cli):
    run_as_printed(in_terminal(cli("train", "rank=2", *FILE)[1]))
    assert ([row.rank for row in verdict().ranks], bool(said(says.OneSeed))) == ([1, 2], True)
    run_as_printed(in_report(), "out")
    assert ([row.runs for row in verdict().ranks], said(says.OneSeed)) == ([4, 4], None)


def test_an_undecided_rank_gets_the_seeds_that_narrow_it(cli):
    printed = cli("train", "-m", "rank=1,2", "seed=range(4)", *FILE, "task.tolerance=0.02")[1]
    wanted, before = said(says.MoreEvidence).seeds, width(1)
    assert run_as_printed(in_terminal(printed)) == 0
    assert verdict().row(1).runs >= wanted > 4
    assert width(1) < before


def test_a_generated_task_gets_a_larger_test_set_once(cli):
    printed = cli("find", "task.held_out_size=1", "find.seeds=1", *TEACHER)[1]
    assert verdict().smallest_solving_rank is None
    assert run_as_printed(in_terminal(printed)) == 0
    assert (verdict().plausible_ranks, in_report()) == ([2, 2], None)


def test_a_report_leaves_a_command_with_folders_to_the_terminal(cli, capsys):
    Path("private").mkdir()
    Path("my data.npz").rename("private/d.npz")
    cli("train", "rank=2", *FILE[2:], "task=file", "task.path=private/d.npz")
    assert "private" not in Path("out/report.html").read_text(encoding="utf-8")
    run_as_printed(in_report(), "out")
    assert run_as_printed(in_terminal(capsys.readouterr().out), "out") == 0
    assert len(verdict().ranks) == 2


def test_a_call_from_python_is_told_its_arguments():
    settings = {"task.dim": 4, "task.true_rank": 2, "task.train_size": 50}
    step = str(sweep(steps=1, rank=1, settings=settings).next_step)
    arguments = re.fullmatch(r"To .*, repeat the Python call with (.*)\.", step)[1]
    found = sweep(steps=1, settings=settings, **eval(f"dict({arguments.replace(' and', ',')})"))
    assert [run.rank for run in found.runs] == [1, 2]


def test_a_stored_sweep_of_an_older_release_is_offered_its_own_command(cli):
    shutil.copytree(STORED / "2/sweep", "out")
    shutil.copy(STORED / "2/data.npz", ".")
    lose_results(1)
    assert run_as_printed(in_terminal(cli("report", "out")[1])) == 0
    assert not summary()["pending"]


def test_a_prediction_is_confirmed_by_a_search_inside_its_folder(cli):
    task = [
        "task.dim=4",
        "task.true_rank=1",
        "seq_len=4",
        "task.train_size=200",
        "task.tolerance=0.5",
    ]
    printed = cli("predict", *task, "mixer=softmax", "out=out")[1]
    assert in_report() == f"cd .. && {in_terminal(printed)}".replace(
        "=out/trained", '="$OLDPWD/trained"'
    )
    assert run_as_printed(f"{in_report()} logger=csv", "out") == 0
    assert summary("out/trained")["smallest_solving_rank"] == summary()["predicted_rank"] == 1


def test_a_reproduction_that_was_cut_short_resumes(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "minrank.reproduce.api._measure", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        cli("reproduce", "claim=exponential_in_bits", "out=out")
    assert run_as_printed(on_page(dashboard().get("/results?in=out").text)) == 0
    assert (summary()["complete"], in_report()) == (True, None)
