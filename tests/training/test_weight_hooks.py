"""Hooks that change the weights do so, and every reported figure is that of the saved model."""

import lightning_habits as habits
import numpy as np
import pytest
import torch
import unusual
from helpers import attention_data, sweep

import minrank

CALLBACKS = "lightning.pytorch.callbacks"
EMA = {"_target_": f"{CALLBACKS}.EMAWeightAveraging", "decay": 0.9}
SWA = {
    "_target_": f"{CALLBACKS}.StochasticWeightAveraging",
    "swa_lrs": 0.003,
    "swa_epoch_start": 0.5,
    "annealing_epochs": 1,
}
PRUNING = {
    "_target_": f"{CALLBACKS}.ModelPruning",
    "pruning_fn": "l1_unstructured",
    "amount": 0.2,
    "use_lottery_ticket_hypothesis": False,
}
RECORDING = {"_target_": "lightning_habits.Recording"}
X, Y = attention_data(2, size=60, noise=0.5)
DATA = {"X": X[:40], "Y": Y[:40], "X_test": X[40:], "Y_test": Y[40:]}
SOURCES = pytest.mark.parametrize("source", [{}, {"data": DATA}], ids=["teacher", "file"])


def train(*callbacks, out="out", **arguments):
    settings = {"trainer.eval_every": 5, "trainer.callbacks": list(callbacks)}
    (run,) = sweep(out, 30, rank=2, settings=settings, **arguments).runs
    return run


def saved_weights(run):
    """Return them, having checked that the run's loss is theirs."""
    assert run.status == "ok", run.cause
    model, held_out = minrank.load_model(run), minrank.Teacher().splits[1]
    x, y = (X[40:], Y[40:]) if run.settings["task"] == "file" else (held_out["x"], held_out["y"])
    assert np.square(model.predict(x) - np.asarray(y)).mean() == pytest.approx(run.loss, rel=1e-4)
    return {name: weight.detach() for name, weight in model.model.named_parameters()}


@SOURCES
def test_the_moving_average_is_what_is_measured_and_saved(source):
    run = train(RECORDING, EMA, **source)
    average, *later = habits.Recording.weights[: run.best_step]
    for weights in later:
        average = {name: 0.9 * average[name] + 0.1 * weights[name] for name in weights}
    torch.testing.assert_close(saved_weights(run), average)


@SOURCES
def test_stochastic_averaging_saves_its_mean_and_sets_its_rate(source):
    run = train(RECORDING, SWA, **source)
    # Six epochs, and the weights at the start of the third and of each later one.
    taken = [habits.Recording.weights[step - 1] for step in (10, 15, 20, 25)]
    mean = {name: sum(weights[name] for weights in taken) / 4 for name in taken[0]}
    torch.testing.assert_close(saved_weights(run), mean)
    assert habits.Recording.rates[16:29] == pytest.approx([0.003] * 13)


def test_batch_norms_are_fitted_to_the_averaged_weights():
    run = train(SWA, model=habits.Normed, grid={"trainer.batch_size": [50]})
    saved_weights(run)
    model = minrank.load_model(run).model
    mean = model.first(minrank.Teacher().splits[0]["x"]).mean((0, 2))
    torch.testing.assert_close(model.norm.running_mean, mean, atol=1e-6, rtol=0)


def test_averaging_that_would_never_start_is_an_error():
    run = train(SWA | {"swa_epoch_start": 7})
    assert (run.status, "the run has 6 epochs" in run.cause) == ("failed", True)


@SOURCES
@pytest.mark.parametrize("permanent", [True, False])
def test_a_pruned_model_loads_with_its_zeros(source, permanent):
    pruning = PRUNING | {"parameter_names": ["weight"], "make_pruning_permanent": permanent}
    weights = saved_weights(train(pruning, model=habits.Normed, **source))
    pruned = torch.cat([w.flatten() for name, w in weights.items() if name.endswith("weight")])
    assert (pruned == 0).float().mean() == pytest.approx(1 - 0.8**6, abs=0.02)


@SOURCES
def test_a_change_at_the_end_of_the_fit_is_saved_and_measured(source):
    weights = saved_weights(train(model=habits.RoundsAtTheEnd, **source))
    assert all(torch.equal(4 * weight, (4 * weight).round()) for weight in weights.values())


@pytest.mark.parametrize("callback", [EMA, SWA, PRUNING], ids=["ema", "swa", "pruning"])
def test_a_resumed_run_ends_with_the_same_weights(callback):
    arguments = {"task": unusual.Interrupting, "model": habits.Normed}
    whole = train(callback, out="whole", **arguments)
    unusual.Interrupting.armed = True
    with pytest.raises(KeyboardInterrupt):
        train(callback, **arguments)
    resumed = train(callback, **arguments)
    assert resumed.resumed_from == 12
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole))
    assert resumed.loss == pytest.approx(whole.loss, rel=1e-5)
