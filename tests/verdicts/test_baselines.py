import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import attention_data, summary, sweep
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

import minrank
from minrank.training.baselines import fit_baselines


def find(**arguments):
    return minrank.find(out="out", logger="csv", progress=False, **arguments)


def save(x, y, name="data.npz"):
    """Return a file with the user's own three parts, and their rows."""
    parts = dict(zip(("", "_val", "_test"), np.split(np.arange(len(x)), [-300, -150]), strict=True))
    np.savez(
        name, **{f"{k}{p}": a[rows] for p, rows in parts.items() for k, a in (("X", x), ("Y", y))}
    )
    return name, parts[""], parts["_test"]


@pytest.mark.quick
def test_the_constant_and_the_linear_fit_are_scikit_learns_in_the_datas_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 5, 3))
    flat = x.reshape(len(x), -1)
    y = 100 + 30 * flat @ rng.normal(size=(15, 2)) + 20 * rng.normal(size=(len(x), 2))
    path, train, test = save(x, y)
    fits = fit_baselines(minrank.FileTask(path=path), 0.2)
    guess = LinearRegression().fit(flat[train], y[train]).predict(flat[test])
    assert fits["linear"]["loss"] == pytest.approx(np.square(guess - y[test]).mean(), rel=0.03)
    expected = np.square(y[train].mean(0) - y[test]).mean()
    assert fits["constant"]["loss"] == pytest.approx(expected, rel=1e-3)

    labels = (flat @ rng.normal(size=(15, 3)) / 2 + rng.gumbel(size=(len(x), 3))).argmax(-1)
    path, train, test = save(x, labels, "labels.npz")
    guess = LogisticRegression().fit(flat[train], labels[train]).predict_proba(flat[test])
    found = fit_baselines(minrank.FileTask(path=path), 0.2)["linear"]["loss"]
    assert found == pytest.approx(log_loss(labels[test], guess), rel=0.05)


def test_a_sweep_stores_its_baselines_beside_its_own_runs():
    x, y = attention_data(1, size=900, length=3, dim=3, outputs=2)
    path, _, test = save(x, y)
    found = sweep(data=path, rank=[1, 2], steps=300)
    stored = summary()
    assert len(found.runs) == 2
    assert stored["attention_helps"] is True
    assert stored["reference_loss"] == found.runs[-1].loss
    assert stored["reference_loss"] < 0.2 * stored["baselines"]["linear"]
    (control,) = Path("out/baselines/runs").iterdir()
    with torch.no_grad():
        guess = minrank.load_model(control)(x[test]).numpy()
    assert stored["baselines"]["no_attention"] == pytest.approx(
        np.square(guess - y[test]).mean(), rel=1e-3
    )
    assert minrank.load_sweep("out").verdicts == found.verdicts

    (fits,) = Path("out/baselines").glob("*.json")
    fits.write_text(json.dumps({"fits": 3}))
    assert minrank.load_sweep("out").damaged
    assert sweep(data=path, rank=[1, 2], steps=300).verdicts == found.verdicts


def test_no_rank_is_called_while_the_reference_is_far_worse_than_a_linear_fit():
    """The target is the last step, which a model with no positions cannot tell from the others."""
    x = np.random.default_rng(0).normal(size=(800, 3, 2))
    path, _, _ = save(x, x[:, -1])
    (verdict,) = sweep(model="block", data=path, rank=[1, 2], steps=100).verdicts
    assert (verdict.smallest_solving_rank, verdict.attention_helps) == (None, None)
    assert verdict.sentence.startswith("There is no verdict")
    assert "worse than a linear fit" in verdict.sentence


def test_find_gives_its_reference_positions_where_numbers_depend_on_order():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(800, 3, 2))
    path, _, _ = save(x, x[:, -1] + 0.5 * rng.normal(size=(800, 2)))
    found = find(
        model="block",
        data=path,
        settings={"trainer.max_steps": 200, "find.seeds": 1, "find.max_rank": 2},
    )
    assert "model.positions=learned" in found.verdicts[0].sentence
    assert summary()["reference_loss"] < 1.2 * summary()["baselines"]["linear"]


def test_where_attention_adds_nothing_that_comes_first_and_a_checkpoint_is_named():
    x, _ = attention_data(1, size=300, length=3, dim=2)
    y = x @ [[1.0, 2], [3, -1]]
    found = find(
        data=(x, y), settings={"trainer.max_steps": 200, "find.seeds": 2, "find.max_rank": 2}
    )
    assert found.verdicts[0].sentence.startswith("Attention adds nothing to this model")
    assert summary()["attention_helps"] is False
    with torch.no_grad():
        assert np.square(minrank.load_model(summary()["checkpoint"])(x).numpy() - y).mean() < 0.01
