import errno
import json
import os
import signal
from pathlib import Path

import psutil
import pytest
import unusual
from helpers import QUICK, has_ended, rows, stamps, start, summary, sweep, wait_for

import minrank
from minrank.store.files import read_json, write_json

LONG = ["train", "-m", "rank=2,4", "seed=0,1,2", "logger=csv", "trainer.early_stop=false"]
LONG += ["trainer.max_steps=500", "trainer.checkpoint_seconds=0.1", "hydra.launcher.stack_size=2"]


@pytest.mark.quick
def test_the_same_out_skips_adds_and_never_mixes_settings():
    sweep(steps=20, rank=[1, 2])
    before = stamps("*")
    assert [run.rank for run in sweep(steps=20, rank=[2, 3]).runs] == [1, 2, 3]
    assert before.items() < stamps("*").items()
    result = sweep(steps=30, rank=1)
    assert [verdict.settings for verdict in result.verdicts] == [
        {"trainer.max_steps": n} for n in (20, 30)
    ]
    assert (result.runs[-1].steps, result.runs[-1].resumed_from) == (30, 0)


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        ("softmax", "stacked", "stacked"),
        ("softmax", "stacked", "basic"),
        ("softmax", "basic", "stacked"),
        (unusual.OwnStep, "basic", "basic"),
        (unusual.Dropout, "basic", "basic"),
    ],
)
def test_an_interrupted_run_goes_on_as_if_left_alone(model, first, second, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    arguments = {"steps": 60, "model": model, "task": unusual.Interrupting, "rank": 2}
    expected = sweep("whole", seed=[0, 1], **arguments)
    unusual.Interrupting.armed = True
    with pytest.raises(KeyboardInterrupt):
        sweep(seed=0, launcher=first, **arguments)
    assert not summary()["complete"]
    resumed = sweep(seed=[0, 1], launcher=second, **arguments)
    assert [run.resumed_from for run in resumed.runs] == [22, 0]
    for run, whole in zip(resumed.runs, expected.runs, strict=True):
        assert run.history()[1:] == [pytest.approx(row, rel=1e-4) for row in whole.history()[1:]]


def test_a_sweep_killed_at_several_moments_ends_like_one_left_alone(cli):
    cli(*LONG, "out=whole")
    for pattern in ("config.yaml", "checkpoint.pt", "result.json"):
        process = start(*LONG, "out=out")
        wait_for(lambda pattern=pattern: stamps(pattern))
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.communicate()
        wait_for(lambda family=family: all(map(has_ended, family)))
        assert not Path("out/summary.json").exists()
    finished = stamps("result.json")
    assert cli(*LONG, "out=out")[0] == 0
    assert finished.items() < stamps("result.json").items()
    assert any(run.resumed_from for run in minrank.load_sweep("out").runs)
    for row, whole in zip(rows(), rows("whole"), strict=True):
        assert (row["run_id"], row["solved"]) == (whole["run_id"], whole["solved"])
        assert float(row["loss"]) == pytest.approx(float(whole["loss"]), rel=1e-4)


@pytest.mark.parametrize("launcher", ["stacked", "basic"])
@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_does_not_pass_for_success(cli, launcher, signum):
    process = start(
        *LONG[:-1],
        "trainer.max_steps=10000000",
        f"hydra/launcher={launcher}",
        "out=out",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: stamps("checkpoint.pt"))
    (os.killpg if signum == signal.SIGINT else os.kill)(process.pid, signum)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 128 + signum
    assert "out=out" in output
    assert "Traceback" not in output
    code, out, _ = cli("report", "out")
    assert code == 1
    assert "6 of 6 runs are pending" in out


@pytest.mark.parametrize("name", ["checkpoint.pt", "result.json", "report.html"])
def test_a_full_disk_loses_nothing_and_does_not_pass_for_success(cli, monkeypatch, name):
    arguments = ["train", "-m", "out=out", *QUICK]
    cli(*arguments, "rank=1")
    before, replace = stamps("*"), Path.replace

    def replace_on_a_full_disk(path, target):
        if target.name == name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_on_a_full_disk)
        code, _, err = cli(*arguments, "rank=1,2,3")
    assert code == 2
    assert "No space left" in err
    assert cli(*arguments, "rank=1,2,3")[0] == 0
    assert before.items() < stamps("*").items()
    assert [row["status"] for row in rows()] == ["ok"] * 3
    assert not list(Path("out").rglob("*.tmp"))


def test_a_kill_between_a_runs_fresh_scores_and_its_result_is_made_good():
    def tuned():
        sweep(
            steps=20, rank=1, grid={"optimizer.lr": [0.01, 0.02]}, settings={"tune": "optimizer.lr"}
        )

    tuned()
    path = min(Path("out/runs").glob("*/result.json"))
    whole = read_json(path)
    unvouched = {name: sums for name, sums in whole["checksums"].items() if "scores" not in name}
    write_json(path, whole | {"checksums": unvouched}, sealed=True)
    path.with_name(".result.json.0123abcd.tmp").write_text("{")
    tuned()
    assert read_json(path) == whole
    assert not list(Path("out").rglob("*.tmp"))


def test_two_commands_on_one_out_train_each_run_once():
    processes = [start(*LONG, f"rank={ranks}", "seed=0", "out=out") for ranks in ("1,2", "2,3")]
    output = "".join(process.communicate(timeout=120)[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert [row["rank"] for row in rows()] == ["1", "2", "3"]
    assert output.count("] rank=2") == 1


def test_damaged_files_are_flagged_and_mended(cli):
    first, second = sweep(steps=20, rank=[1, 2]).runs
    (first.folder / "result.json").write_text('{"format": 1, "run')
    first.checkpoint.write_bytes(b"junk")
    code, out, _ = cli("report", "out")
    assert (code, [row["rank"] for row in rows()]) == (1, ["2"])
    assert "is damaged" in out
    assert sweep(steps=20, rank=[1, 2]).runs == [first, second]


@pytest.mark.quick
def test_a_newer_format_is_refused_and_left_alone():
    (run,) = sweep(steps=1, rank=1).runs
    (run.folder / "result.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(minrank.MinrankError, match="Upgrade minrank"):
        sweep(steps=1, rank=1)
    assert json.loads((run.folder / "result.json").read_text()) == {"format": 99}
