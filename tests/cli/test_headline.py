import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, rows, summary, sweep

import minrank


def assert_threshold_at_four(out):
    risks = {int(row["rank"]): float(row["relative_excess_risk"]) for row in rows(out)}
    assert min(risks[1], risks[2]) > 0.1
    assert max(risks[4], risks[8]) < 1e-3
    assert [row["solved"] for row in rows(out)] == ["false", "false", "true", "true"]
    assert summary(out)["smallest_solving_rank"] == 4


def test_the_headline_command():
    command = [
        sys.executable,
        ROOT / "run.py",
        "-m",
        "model=softmax",
        "task=teacher",
        "rank=1,2,4,8",
    ]
    done = subprocess.run(
        command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=True
    )
    (out,) = Path("outputs").iterdir()
    assert_threshold_at_four(out)
    assert "Rank 3 was not tried" in done.stdout
    assert "Warning" not in done.stderr
    assert len(list(out.glob("wandb/offline-run-*"))) == 5
    for row in rows(out):
        folder = out / "runs" / row["run_id"]
        assert {f.name for f in folder.iterdir()} == {
            "config.yaml",
            "history.csv",
            "result.json",
            "checkpoint.pt",
        }
        assert torch.load(folder / "checkpoint.pt", weights_only=True)["format"] == 3
        result = json.loads((folder / "result.json").read_text())
        # A wheel's metadata may lack the build, as in 2.14.1 for 2.14.1+cu130.
        assert result["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
        assert result["settings"]["rank"] == int(row["rank"])


def test_the_linear_headline(cli):
    assert cli("train", "+experiment=linear", "logger=csv", "out=out")[0] == 0
    assert {row["model"] for row in rows()} == {"linear_qk"}
    assert_threshold_at_four("out")


@pytest.mark.parametrize("mixer", ["softmax", "linear_qk"])
@pytest.mark.parametrize(("true_rank", "causal"), [(2, True), (7, False)])
def test_the_threshold_follows_the_teacher(mixer, true_rank, causal):
    settings = {
        "task.mixer": mixer,
        "task.true_rank": true_rank,
        "task.causal": causal,
        "task.seed": true_rank,
    }
    result = sweep(model=mixer, rank=[true_rank - 1, true_rank], seed=11, settings=settings)
    assert result.smallest_solving_rank == true_rank


def test_the_same_seed_gives_the_same_numbers():
    first = sweep("a", 60, rank=2, seed=[0, 1])
    torch.manual_seed(123)
    state = torch.get_rng_state()
    second = sweep("b", 60, rank=2, seed=[0, 1], settings={"hydra.launcher.workers": 1})
    assert [run.history() for run in first.runs] == [run.history() for run in second.runs]
    assert first.runs[0].loss != first.runs[1].loss
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.quick
def test_python_and_the_command_line_describe_the_same_run(cli):
    cli(
        "train",
        "rank=3",
        "task.noise=0",
        "seq_len=8",
        "trainer.max_steps=20",
        "logger=csv",
        "out=a",
    )
    settings = {"task.noise": 0.0, "trainer.max_steps": 20}
    run = minrank.train(rank=3, settings=settings, logger="csv", out="b", progress=False)
    assert (run.run_id, run.loss) == (rows("a")[0]["run_id"], float(rows("a")[0]["loss"]))
    assert minrank.load_sweep("b").runs == [run]


@pytest.mark.quick
def test_a_loaded_model_has_the_stored_loss():
    (run,) = sweep(steps=60, rank=2, settings={"model.heads": 2}).runs
    held_out = minrank.Teacher().splits[1]
    loss = (minrank.load_model(run)(held_out["x"]) - held_out["y"]).square().mean()
    assert loss.item() == pytest.approx(run.loss, rel=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize("target", ["this.Zen", "pathlib.Path"])
def test_a_checkpoint_cannot_choose_what_runs(target):
    (run,) = sweep(steps=1, rank=1).runs
    stored = torch.load(run.checkpoint, weights_only=True)
    stored["settings"]["model._target_"] = target
    torch.save(stored, "other.pt")
    with pytest.raises(minrank.MinrankError, match=target):
        minrank.load_model("other.pt")
    assert "this" not in sys.modules


def test_python_needs_no_hydra_and_help_needs_no_torch():
    for code, absent in (
        ("import minrank; [getattr(minrank, name) for name in minrank.__all__]", "hydra"),
        ("from minrank.cli.main import main; main(['--help'])", "hydra"),
        (
            "from minrank.cli.main import main; main(['train', '-h']); main(['report', '-h'])",
            "torch",
        ),
    ):
        script = f"{code}; import sys; assert {absent!r} not in sys.modules"
        subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
