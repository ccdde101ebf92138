"""A word that training never saw gets a token that training has met."""

import numpy as np
import pytest
import torch
from helpers import sweep

import minrank
from minrank.store.checkpoint import read_checkpoint, write_checkpoint

FILLERS = ["the", "a", "film", "was", "plot", "is", "so", "very"]


def reviews(count=600):
    """One word decides the label, and "awful" is the rarest of all."""
    rng = np.random.default_rng(0)
    x = rng.choice(FILLERS, (count, 5)).astype("U8")
    x[:, 2] = rng.choice(["good", "bad", "awful"], count, p=[0.7, 0.2, 0.1])
    return x, np.where(x[:, 2] == "good", "liked", "disliked")


def test_a_new_word_is_not_taken_for_the_rarest():
    (run,) = sweep(steps=200, model="block", data=reviews(), rank=2).runs
    model = minrank.load_model(run)

    def liked(word):
        x = reviews()[0]
        x[:, 2] = word
        return model(x).softmax(-1)[:, 1].mean().item()

    assert liked("awful") < 0.01 and liked("good") > 0.99 and run.metrics["accuracy"] == 1
    with pytest.warns(UserWarning, match="has no token .*, and reads it as unknown"):
        # With the deciding word unknown, seven reviews in ten are liked.
        assert liked("great") == liked("odd") == pytest.approx(0.7, abs=0.25)


@pytest.mark.parametrize("kind", ["closed", "words", "a tokenizer's ids"])
def test_training_meets_every_token_of_the_other_parts(kind):
    rng = np.random.default_rng(0)
    ids = rng.integers(20, size=(400, 8)) if kind == "closed" else rng.zipf(1.3, (400, 8)) % 30000
    x, mask = ids if "ids" in kind else ids.astype(str), np.arange(8) < rng.integers(4, 9, (400, 1))
    np.savez("data.npz", X=x, Y=np.arange(400) + 0.5, attention_mask=mask)
    task = minrank.FileTask(path="data.npz")
    train, _, test = parts = task.train_validation_test(0.2)
    unknown = task.signature.input_size - 1
    assert train["x"].unique().tolist() == list(range(-1, unknown + 1))
    assert (train["x"] == unknown).any(1).float().mean() > 0.09
    rows = [task.units.decode_y(part["y"])[:, 0].long().numpy() for part in parts]
    assert all(
        np.array_equal(part["x"] >= 0, mask[own]) for part, own in zip(parts, rows, strict=True)
    )
    seen, counts = np.unique(x[rows[0]][mask[rows[0]]], return_counts=True)
    is_new = mask[rows[2]] & ~np.isin(x[rows[2]], seen[counts > 1])
    assert np.array_equal(test["x"] == unknown, is_new) and "unknown_token" in task.revision


def test_a_closed_set_of_ids_trains_as_it_did_and_a_new_one_may_be_any_of_them():
    x = np.random.default_rng(0).choice([10, 20, 30], (400, 4), p=[0.1, 0.2, 0.7])
    (run,) = sweep(steps=60, model="block", data=(x, x // 10), rank=2).runs
    assert "task.revision" not in run.settings
    with pytest.warns(UserWarning, match="no token 15"):
        chances = minrank.load_model(run)([[15, 20, 30, 10]]).softmax(-1)[0, :2, 1:]
    np.testing.assert_allclose(chances.detach(), [[0.1, 0.2, 0.7], [0, 1, 0]], atol=0.06)

    stored = read_checkpoint(run.folder / "checkpoint.pt")
    del stored["units"]["unknown_token"], stored["units"]["stand_ins"]
    write_checkpoint(
        run.folder / "old.pt", stored | {"units": stored["units"] | {"rarest_token": 0}}
    )
    old = minrank.load_model(run.folder / "old.pt")
    with pytest.warns(UserWarning, match="the rarest one, 10"):
        torch.testing.assert_close(old([[15, *x[0, 1:]]]), old([[10, *x[0, 1:]]]))
