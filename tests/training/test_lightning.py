"""Models and tasks behave as Lightning's manual says, under the command and under a plain Trainer."""

import math
import os
from pathlib import Path

import lightning_habits as habits
import numpy as np
import pytest
import torch
import unusual
from helpers import ONE_STACK, QUICK, ROOT, assert_same_runs, log, rows, run_settings, sweep
from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader, TensorDataset

import minrank
from minrank.config.build import learning_rate
from minrank.training import devices

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
EVERY_TEN = {"trainer.eval_every": 10}
RECIPES = ["train", "--config-dir", ROOT / "docs/examples/recipes", "logger=csv", "out=out"]
CALLBACKS = "lightning.pytorch.callbacks"


def start(cls, task, rank, **arguments):
    torch.manual_seed(0)
    return cls(signature=task.signature, rank=rank, **arguments)


def only_run():
    (run,) = minrank.load_sweep("out").runs
    return run


@pytest.mark.parametrize(
    ("task", "cls", "name", "rank", "size"),
    [
        (minrank.Retrieval, minrank.LinearAttention, "linear_qk", 16, {"task.num_keys": 16}),
        (minrank.Witness, minrank.KernelAttention, "kernel", 16, {"bits": 8}),
    ],
)
def test_a_plain_fit_reaches_the_commands_verdict(task, cls, name, rank, size, monkeypatch):
    monkeypatch.setattr(task, "max_steps", task.max_steps // 4)
    (run,) = sweep(model=name, task=task.__name__.lower(), rank=rank, settings=size).runs
    task = task(**{key.removeprefix("task."): value for key, value in size.items()})
    model = start(cls, task, rank)
    # Validating after each short epoch would only take time.
    trainer = Trainer(**QUIET, enable_checkpointing=False, check_val_every_n_epoch=1000)
    trainer.fit(model, datamodule=task)
    (measured,) = trainer.validate(model, datamodule=task, verbose=False)
    assert (trainer.global_step, run.solved) == (task.max_steps, True)
    assert measured[f"val_{task.criterion.metric}"] <= task.criterion.target


@pytest.mark.quick
@pytest.mark.parametrize(
    ("task", "cls", "name"),
    [
        (minrank.Retrieval, minrank.LinearAttention, "linear_qk"),
        (minrank.Witness, minrank.KernelAttention, "kernel"),
    ],
)
def test_a_plain_fit_takes_the_commands_steps(task, cls, name):
    (run,) = sweep(steps=24, model=name, task=task.__name__.lower(), rank=6).runs
    task = task()
    model, trainer = start(cls, task, 6), Trainer(**QUIET, max_steps=24)
    trainer.fit(model, datamodule=task)
    expected = minrank.load_model(run).model.state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-2, atol=2e-3)
    metric = task.criterion.metric
    for measured in (trainer.validate(model, task), trainer.test(model, task)):
        (value,) = {v for k, v in measured[0].items() if k.endswith(f"_{metric}")}
        assert value == pytest.approx(run.metrics[metric], rel=1e-3)


@pytest.mark.parametrize("labels", [False, True])
def test_a_plain_dataloader_trains_and_the_checkpoint_loads(labels):
    x = torch.randn(64, 5, 4, generator=torch.Generator().manual_seed(0))
    y = (x.mean(1)[:, 0] > 0).long() if labels else x.mean(1, keepdim=True).expand_as(x)
    signature = minrank.Signature(
        seq_len=5,
        input_size=4,
        output_size=2 if labels else 4,
        outputs="labels" if labels else "vectors",
        per_sequence=labels,
    )
    model = minrank.SoftmaxAttention(signature=signature, rank=2, heads=2)
    loader, best = DataLoader(TensorDataset(x, y), 8), ModelCheckpoint(monitor="val_loss")
    trainer = Trainer(**QUIET, max_epochs=12, callbacks=[best, EarlyStopping("val_loss")])
    (before,) = trainer.validate(model, loader, verbose=False)
    trainer.fit(model, loader, loader)
    assert best.best_model_score < 0.6 * before["val_loss"]
    assert torch.load(best.best_model_path, weights_only=True)["hyper_parameters"]["heads"] == 2
    loaded = minrank.SoftmaxAttention.load_from_checkpoint(best.best_model_path)
    assert loaded.signature == signature
    torch.testing.assert_close(torch.cat(trainer.predict(loaded, loader)), model(x))


def test_a_model_that_saves_its_hyperparameters_loads_too():
    task = minrank.Teacher()
    model = start(habits.Gated, task, 2, start=2.0)
    trainer = Trainer(max_steps=2, enable_progress_bar=False)
    trainer.fit(model, task)
    trainer.save_checkpoint("model.ckpt")
    loaded = habits.Gated.load_from_checkpoint("model.ckpt")
    assert (loaded.hparams.start, loaded.gate) == (2.0, model.gate)


def test_a_runs_checkpoint_is_a_lightning_checkpoint_that_imports_nothing():
    (run,) = sweep(steps=2, model="hybrid", rank=2).runs
    x = minrank.Teacher().splits[1]["x"][:3]
    loaded = minrank.Hybrid.load_from_checkpoint(run.checkpoint)
    torch.testing.assert_close(loaded(x), minrank.load_model(run)(x))
    stored = torch.load(run.checkpoint, weights_only=True)
    stored["hyper_parameters"]["mixers"] = ["this.Zen"]
    torch.save(stored, "other.pt")
    with pytest.raises(minrank.MinrankError, match="Import this first"):
        minrank.Hybrid.load_from_checkpoint("other.pt")


def test_validation_step_and_logged_values_reach_the_history():
    (run,) = sweep(steps=25, model=habits.Logging, rank=2, settings=EVERY_TEN).runs
    (plain,) = sweep("plain", 25, rank=2, settings=EVERY_TEN).runs
    history = run.history()[1:]
    assert [row["last_step"] for row in history] == [9, 19, 24]
    assert [row["mean_step"] for row in history] == [4.5, 14.5, 22]
    for row, expected in zip(history, plain.history()[1:], strict=True):
        assert row["val_mse"] == pytest.approx(expected["loss"], rel=1e-4)
        assert (row["loss"], row["logged_loss"]) == (pytest.approx(expected["loss"], rel=1e-4), -1)
    assert float(rows()[0]["last_step"]) == 24


def test_a_value_logged_in_forward_is_not_lost_in_a_stack():
    runs = sweep(steps=20, model=habits.Gated, rank=2, seed=[0, 1], settings=ONE_STACK).runs
    assert "because it calls self.log" in log()
    for run in runs:
        gate = minrank.load_model(run).model.gate.item()
        assert run.history()[-1]["gate"] == pytest.approx(gate, abs=1e-3)


@pytest.mark.parametrize("monitor", ["loss", "val_relative_excess_risk"])
def test_callbacks_monitor_the_held_out_metrics(monitor):
    callbacks = {
        "stop": {"_target_": f"{CALLBACKS}.EarlyStopping", "monitor": monitor, "min_delta": 100},
        "best": {"_target_": f"{CALLBACKS}.ModelCheckpoint", "monitor": monitor},
    }
    (run,) = sweep(rank=2, settings=EVERY_TEN | {"trainer.callbacks": callbacks}).runs
    assert (run.status, run.steps, "callback" in run.cause) == ("ok", 40, True)
    assert "trainer.callbacks need a Trainer" in log()
    (file,) = (run.folder / "checkpoints").iterdir()
    model, held_out = (
        minrank.SoftmaxAttention.load_from_checkpoint(file),
        minrank.Teacher().splits[1],
    )
    loss = (model(held_out["x"]) - held_out["y"]).square().mean().item()
    assert loss == pytest.approx(min(row["loss"] for row in run.history()), rel=1e-4)


def test_a_callback_keeps_its_state_over_a_resume():
    callbacks = [{"_target_": "lightning_habits.Counting", "evaluations": 4}]
    arguments = {"steps": 60, "task": unusual.Interrupting, "rank": 2}
    arguments["settings"] = EVERY_TEN | {"trainer.callbacks": callbacks}
    unusual.Interrupting.armed = True
    with pytest.raises(KeyboardInterrupt):
        sweep(**arguments)
    (run,) = sweep(**arguments).runs
    assert (run.resumed_from, run.steps) == (22, 40)


def test_a_run_stopped_between_evaluations_is_judged_where_it_stopped():
    callbacks = [{"_target_": "lightning_habits.StopsAtSeven"}]
    (run,) = sweep(rank=2, settings={"trainer.callbacks": callbacks}).runs
    assert [row["step"] for row in run.history()] == [0, 7]
    assert "not plain data" in log()
    assert minrank.load_model(run).model.rank == 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("trainer.precision=8", "'bf16-mixed'"),
        ("trainer.accumulate_grad_batches=0", "greater than or equal to 1"),
        ("optimizer.warmup_steps=-1", "greater than or equal to 0"),
        ("optimizer.warmup_steps=5 model._target_=unusual.OwnStep", "would do nothing"),
        ("trainer.callbacks=early_stopping", "trainer/callbacks=early_stopping"),
        ("trainer.callbacks=[{_target_:absent.Class}]", "Cannot import absent.Class"),
        ("trainer.callbacks=[{_target_:minrank.Teacher}]", "must subclass lightning"),
        (
            f"trainer.callbacks=[{{_target_:{CALLBACKS}.EarlyStopping,monitor:loss,patiense:1}}]",
            "Did you mean patience?",
        ),
    ],
)
def test_bad_training_keys_get_one_line(cli, arguments, cause):
    code, _, err = cli("train", *arguments.split())
    assert (code, err.count("\n"), list(Path().iterdir())) == (2, 1, [])
    assert cause in err


@pytest.mark.parametrize(
    "settings",
    [
        {"trainer.accumulate_grad_batches": 3, "trainer.gradient_clip": 0.01},
        {"optimizer.warmup_steps": 7},
        {"trainer.precision": 64},
    ],
    ids=str,
)
def test_these_keys_stack_and_agree_with_lightning(settings):
    arguments = {"rank": 2, "seed": [0, 1]}
    stacked = sweep("out", 20, settings=settings | EVERY_TEN | ONE_STACK, **arguments)
    basic = sweep("basic", 20, settings=settings | EVERY_TEN, launcher="basic", **arguments)
    assert_same_runs(stacked.runs, basic.runs)
    assert "stack" not in log()


def test_accumulated_batches_are_one_large_batch():
    settings = {"trainer.batch_size": 8, "trainer.accumulate_grad_batches": 4}
    small, large = sweep("a", 20, rank=2, settings=settings), sweep("b", 20, rank=2)
    for name in ("loss", "train_loss"):
        assert small.runs[0].metrics[name] == pytest.approx(large.runs[0].metrics[name], rel=1e-4)


@pytest.mark.parametrize("launcher", ["stacked", "basic"])
@pytest.mark.parametrize(("labels", "batch", "batches"), [(True, 1, 8), (False, 7, 9)])
def test_accumulation_weighs_each_scored_position_alike(launcher, labels, batch, batches):
    """The second case asks for more sequences in a step than there are."""
    rng = np.random.default_rng(0)
    x = [rng.standard_normal((length, 3)) for length in [2, 20] * 31]
    y = [(row[:, 0] > (len(row) == 2)).astype(int) if labels else row.cumsum(0) for row in x]
    arguments = {"data": (x, y), "rank": 2, "seed": [0, 1], "launcher": launcher}
    common = {"trainer.eval_every": 4} | (ONE_STACK if launcher == "stacked" else {})
    small = {"trainer.batch_size": batch, "trainer.accumulate_grad_batches": batches}
    accumulated = sweep("out", 8, settings=common | small, **arguments).runs
    large = sweep(
        "large", 8, settings=common | {"trainer.batch_size": batch * batches}, **arguments
    )
    assert "one run at a time" not in log()
    for run, expected in zip(accumulated, large.runs, strict=True):
        for row, other in zip(run.history()[1:], expected.history()[1:], strict=True):
            for name in ("loss", "train_loss"):
                assert row[name] == pytest.approx(other[name], rel=1e-4)


@pytest.mark.parametrize(
    ("precision", "weights", "stacks"),
    [
        ("bf16", torch.float32, True),
        (16, torch.float32, False),
        ("bf16-true", torch.bfloat16, False),
    ],
)
def test_low_precision_rounds_and_is_judged_as_it_loads(precision, weights, stacks):
    settings = {"trainer.gradient_clip": 1.0}
    (exact,) = sweep("exact", 20, rank=2, settings=settings).runs
    (run,) = sweep("out", 20, rank=2, settings=settings | {"trainer.precision": precision}).runs
    assert run.loss != exact.loss
    assert run.loss == pytest.approx(exact.loss, rel=0.05)
    assert ("stack" not in log()) == stacks
    stored = torch.load(run.checkpoint, weights_only=True)["state_dict"]
    assert {tensor.dtype for tensor in stored.values()} == {weights}
    held_out = minrank.Teacher().splits[1]
    loss = (minrank.load_model(run)(held_out["x"]) - held_out["y"]).square().mean().item()
    assert loss == pytest.approx(run.loss, rel=1e-5)


def test_warm_up_is_a_line_and_then_the_schedule():
    spec = run_settings("optimizer.lr=1", "optimizer.warmup_steps=4", "trainer.max_steps=8")
    expected = [0.25, 0.5, 0.75, 1, 1, (1 + math.sqrt(0.5)) / 2, 0.5, (1 - math.sqrt(0.5)) / 2]
    assert [learning_rate(spec, step) for step in range(8)] == pytest.approx(expected)


def test_an_optimizer_with_its_own_warm_up_still_gets_the_key():
    own = ["optimizer=sgd", "optimizer._target_=lightning_habits.WarmsUpItself"]
    spec = run_settings(*own, "optimizer.warmup_steps=9", "optimizer.schedule=constant")
    assert (spec.optimizer.arguments["warmup_steps"], learning_rate(spec, 0)) == (9, 0.05)


def test_the_defaults_of_these_keys_keep_a_runs_id():
    defaults = ["trainer.precision=32", "trainer.accumulate_grad_batches=1"]
    defaults += ["optimizer.warmup_steps=0", "trainer.callbacks=[]"]
    assert run_settings(*defaults).run_id == run_settings().run_id == "6137e150f5398615"
    for other in ("trainer.precision=64", "optimizer.warmup_steps=1"):
        assert run_settings(other).run_id != run_settings().run_id


def test_tensorboard_gets_each_curve_once(cli):
    arguments = ["train", "-m", "rank=1,2", *QUICK, "trainer.eval_every=10", "out=out"]
    assert cli(*arguments, "rank=1")[0] == 0
    for _ in range(2):
        assert cli(*arguments, "logger=tensorboard")[0] == 0
    for run in minrank.load_sweep("out").runs:
        (folder,) = Path("out/tensorboard").glob(f"*{run.run_id}")
        curve = EventAccumulator(str(folder)).Reload().Scalars("loss")
        assert [(point.step, point.value) for point in curve] == [
            (row["step"], pytest.approx(row["loss"])) for row in run.history()
        ]


@pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs a machine without a GPU")
def test_a_gpu_that_cannot_be_used_is_passed_over(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(
        devices.torch.cuda, "device_count", lambda: len(os.environ["CUDA_VISIBLE_DEVICES"])
    )
    code, _, err = cli("train", *QUICK, "trainer.accelerator=gpu")
    assert (code, "Update the driver" in err) == (2, True)
    code, _, err = cli("train", *QUICK, "out=out")
    assert (code, only_run().device, err.count("Training on the CPU, because")) == (0, "cpu", 1)


def test_the_example_model_takes_masks_and_a_label_for_each_sequence(cli):
    rng = np.random.default_rng(0)
    mask = np.arange(8) < rng.integers(3, 9, (600, 1))
    x = rng.standard_normal((600, 8, 3))
    np.savez("padded.npz", X=x, Y=(x[..., 0] * mask).sum(1) > 0, mask=mask)
    arguments = ["model=scaled", "task=file", "task.path=padded.npz", "trainer.max_steps=200"]
    folder = ROOT / "docs/examples/own_model"
    assert cli("train", "-cd", folder, *arguments, "logger=csv", "out=out")[0] == 0
    assert only_run().metrics["accuracy"] > 0.9
    model = minrank.load_model(only_run())
    torch.testing.assert_close(model(x, mask), model(x + 9 * ~mask[..., None], mask))


def test_recipe_fresh_data_at_every_step(cli):
    assert cli(*RECIPES, "task=fresh", "rank=3")[0] == 0
    run = only_run()
    # The 32 sequences of `generate` alone would be overfitted, with a far lower training loss.
    assert run.solved
    assert run.history()[2]["train_loss"] > run.history()[2]["loss"]


def test_recipe_your_own_schedule(cli):
    monitor = f"trainer.callbacks=[{{_target_:{CALLBACKS}.LearningRateMonitor}}]"
    arguments = ["model=halving", "model.halve_every=10", "trainer.eval_every=10", monitor]
    assert cli(*RECIPES, *arguments, "trainer.max_steps=30", "optimizer.lr=0.04")[0] == 0
    rates = [row["lr-Adam"] for row in only_run().history()[1:]]
    assert rates == pytest.approx([0.04, 0.02, 0.01])
