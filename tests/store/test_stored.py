"""Files from each released format must keep opening. Never change those under stored/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny_models as tiny
import torch
from helpers import STORED, rows, summary

import minrank
from minrank.audit.files import AuditFolder
from minrank.registry import KINDS
from minrank.render.results import open_results
from minrank.store.files import FORMAT
from minrank.store.out import OutFolder

FORMATS = sorted(STORED.iterdir())


@pytest.fixture(autouse=True, params=FORMATS, ids=lambda p: p.name)
def stored(request, in_empty_folder):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["sweep", "search"])
def test_a_sweep_gives_the_results_that_it_stored(cli, name):
    before, table = summary(name), rows(name)
    assert cli("report", name)[0] == 0
    for key in ("smallest_solving_rank", "largest_failing_rank", "predicted_rank", "runs"):
        assert summary(name)[key] == before[key]
    for row, old in zip(rows(name), table, strict=True):
        assert row.items() >= (old | {"format": row["format"]}).items()
    for run in minrank.load_sweep(name).runs:
        losses = {row["step"]: row["loss"] for row in run.history()}
        assert (
            losses[run.steps if run.best_step is None else run.best_step]
            == run.choosing_metrics["loss"]
        )
        assert OutFolder(Path(name)).run(run.run_id).read_settings().run_id == run.run_id


@pytest.mark.quick
def test_a_checkpoint_predicts_as_it_did():
    data, run = np.load("data.npz"), minrank.load_sweep("sweep").runs[-1]
    error = minrank.load_model(run)(data["X"]) - torch.tensor(data["Y"])
    assert error.square().mean().item() == pytest.approx(run.loss, rel=0.3)


def test_a_search_resumes_with_its_stored_runs(cli):
    arguments = [
        "task.dim=3",
        "task.true_rank=2",
        "seq_len=4",
        "find.seeds=1",
        "task.tolerance=0.01",
    ]
    arguments += ["logger=csv", "trainer.max_steps=200", "trainer.eval_every=100", "out=search"]
    before = minrank.load_sweep("search").runs
    assert cli("find", *arguments)[0] == 0
    after = minrank.load_sweep("search").runs
    assert all(run in after for run in before)
    assert len({(run.rank, run.seed, run.steps, run.loss) for run in after}) == len(after)


@pytest.mark.quick
def test_a_certificate_verifies(cli):
    assert cli("verify", "certificate/certificate.json")[0] == 0


def test_an_audit_gives_the_tables_that_it_stored(cli):
    def tables():
        names = "heads.csv", "truncation.csv"
        return [[row | {"format": None} for row in rows("audit", name)] for name in names]

    before = tables()
    assert cli("report", "audit")[0] == 0
    assert tables() == before
    folder = AuditFolder.open(Path("audit"))
    assert folder.read_projections(folder.read_audit().texts[0].id)


@pytest.mark.parametrize("stored", FORMATS[1:], indirect=True, ids=lambda p: p.name)
def test_a_shrunk_model_loads_and_its_tables_stand(cli):
    names = "losses.csv", "curve.csv", "sizes.csv", "speed.csv"
    before = [[row | {"format": None} for row in rows("shrink", name)] for name in names]
    assert cli("report", "shrink")[0] == 0
    assert [[row | {"format": None} for row in rows("shrink", name)] for name in names] == before
    ids = torch.tensor([tiny.tokenizer(True)(tiny.prose(seed=5))["input_ids"][:16]])
    # Chance is a loss of 5.6.
    assert minrank.load_pretrained("shrink/model")(ids, labels=ids).loss < 3


def test_the_newest_format_has_every_kind():
    assert FORMATS[-1].name == str(FORMAT)
    assert {folder.name for folder in FORMATS[-1].glob("*/")} == set(KINDS)


def test_every_kind_has_its_charts():
    for folder in Path().glob("*/"):
        results = open_results(OutFolder.open(folder))
        assert (results.state(), bool(results.about())) == ("finished", True), folder
        charts, tables = results.exhibits()
        assert charts or folder.name == "reproduction"
        assert all(draw()["$schema"] for draw in charts.values())
        assert all(len(table) > 1 for table in tables.values())


@pytest.mark.quick
@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("sweep/minrank.json", "report sweep"),
        ("sweep/runs/*/result.json", "report sweep"),
        ("search/search.json", "report search"),
        ("audit/audit.json", "report audit"),
        ("certificate/certificate.json", "verify certificate/certificate.json"),
    ],
)
def test_a_newer_format_is_refused(cli, file, command):
    path = next(Path().glob(file))
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    code, out, err = cli(*command.split())
    assert code != 0
    assert "upgrade minrank" in (out + err).lower()


@pytest.mark.quick
def test_a_newer_checkpoint_is_refused():
    path = next(Path("sweep").rglob("checkpoint.pt"))
    torch.save(torch.load(path, weights_only=True) | {"format": 99}, path)
    with pytest.raises(minrank.MinrankError, match="Upgrade minrank"):
        minrank.load_model(path)
