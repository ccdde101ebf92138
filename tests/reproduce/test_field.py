from collections import Counter

import numpy as np
import pytest
import torch
from helpers import attention_data, sweep

import minrank


@pytest.mark.parametrize("seed", range(6))
def test_no_low_rank_model_is_under_the_retrieval_floor(seed):
    torch.manual_seed(seed)
    task, rank = minrank.Retrieval(num_keys=9, seed=seed), 1 + seed
    cls = (minrank.KernelAttention, minrank.LinearAttention)[seed % 2]
    model = cls(signature=task.signature, rank=rank, init_scale=1.0)
    prediction = model(task.splits[1]["x"])
    assert torch.linalg.matrix_rank(prediction, rtol=1e-4).max() <= rank
    assert task.loss(prediction, task.splits[1]) >= task.bound(model.traits).limit
    for outside in ({"heads": 2}, {"bias": True}, {"causal": True}):
        assert task.bound(cls(signature=task.signature, rank=rank, **outside).traits) is None


def test_training_meets_the_retrieval_floor():
    settings = {"model.features": "elu", "task.num_keys": 20}
    (run,) = sweep(model="kernel", task="retrieval", rank=8, settings=settings).runs
    assert run.loss == pytest.approx((1 - 8 / 20) / 2, abs=0.005)
    assert not run.beats_its_bound


def test_mqar_follows_its_definition():
    train = minrank.Mqar(seq_len=20, vocab_size=24, pairs=3, train_size=3000).splits[0]
    first_slots = Counter()
    for x, y in zip(train["x"].tolist(), train["y"].tolist(), strict=True):
        pairs = dict(zip(x[:6:2], x[1:6:2], strict=True))
        assert len(pairs) == len(set(pairs.values())) == 3
        assert all(1 <= key < 12 <= value < 24 for key, value in pairs.items())
        assert y == [-100] * 6 + [pairs.get(token, -100) for token in x[6:]]
        assert sorted(token for token in x[6:] if token in pairs) == sorted(pairs)
        first_slots[x.index(x[0], 1)] += 1
    weights = np.arange(1, 8) ** -0.99
    assert [first_slots[6 + 2 * g] / 3000 for g in range(7)] == pytest.approx(
        weights / weights.sum(), abs=0.025
    )


def test_softmax_solves_a_small_mqar_only_with_its_convolution():
    settings = {"seq_len": 12, "task.pairs": 3, "task.vocab_size": 32}
    result = sweep(steps=400, task="mqar", rank=8, settings=settings, grid={"model.conv": [0, 3]})
    assert [run.solved for run in result.runs] == [False, True]


@pytest.mark.parametrize("target", ["farthest", "nearest"])
def test_neighbours_by_distance(target):
    split = minrank.Neighbour(seq_len=5, dim=3, target=target).splits[1]
    points, queries = split["x"][:, :5, :3], split["x"][:, -5:, :3]
    distances = torch.cdist(queries, points)
    best = distances.amax(-1) if target == "farthest" else distances.amin(-1)
    torch.testing.assert_close((split["y"][:, -5:] - queries).norm(dim=-1), best)


def test_neighbour_needs_full_rank():
    below, full = sweep(task="neighbour", rank=[3, 4], settings={"task.dim": 4}).runs
    assert full.loss < min(0.05, below.loss / 5)


def train_file(steps=300, rank=4, settings=(), **arrays):
    np.savez("d.npz", **arrays)
    (run,) = sweep(steps=steps, data="d.npz", rank=rank, settings=settings).runs
    assert run.status == "ok"
    return run


RNG = np.random.default_rng(0)
TOKENS = RNG.integers(1, 7, (500, 6))
LENGTHS = np.arange(6) < RNG.integers(2, 7, (500, 1))


def test_token_ids_with_a_label_at_each_position():
    y = TOKENS[:, :1].repeat(6, 1)
    y[:, 0] = -100
    run = train_file(X=TOKENS.astype("f4"), Y=y)
    assert run.metrics["accuracy"] > 0.99
    assert (
        minrank.load_model(run)(TOKENS).argmax(-1)[:, 1:].eq(torch.tensor(y[:, 1:])).float().mean()
        > 0.99
    )


def test_a_label_for_each_padded_sequence():
    y = ((TOKENS == 3) & LENGTHS).any(1)
    run = train_file(X=TOKENS, Y=y, mask=LENGTHS, settings={"model.layers": 2, "model.width": 8})
    assert run.metrics["accuracy"] > 0.98
    model = minrank.load_model(run)
    torch.testing.assert_close(model(TOKENS, LENGTHS), model(np.where(LENGTHS, TOKENS, 3), LENGTHS))


def test_padding_is_neither_seen_nor_scored():
    x = attention_data(2, size=500)[0]
    scores = np.where(LENGTHS[:, None], np.exp(x[..., :2] @ x[..., 2:4].transpose(0, 2, 1)), 0)
    y = scores / scores.sum(-1, keepdims=True) @ x
    x, y = (np.where(LENGTHS[..., None], array, np.nan) for array in (x, y))
    assert train_file(X=x, Y=y, mask=LENGTHS, rank=2).metrics["relative_loss"] < 1e-3


def test_a_mask_may_mark_only_the_scored_positions():
    x, y = attention_data(2, size=500, noise=0)
    last = np.broadcast_to(np.arange(6) == 5, (500, 6))
    run = train_file(X=x, Y=np.where(last[..., None], y, 99), mask=last, rank=2, steps=600)
    assert run.metrics["relative_loss"] < 1e-3


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((500,), (True, 1)), ((500, 4), (True, 4)), ((500, 6), (False, 1)), ((500, 6, 2), (False, 2))],
)
def test_the_shape_of_y_says_what_a_target_is(shape, expected):
    rng = np.random.default_rng(1)
    run = train_file(steps=2, X=rng.standard_normal((500, 6, 3)), Y=rng.standard_normal(shape))
    assert (run.signature["per_sequence"], run.signature["output_size"]) == expected
    assert minrank.load_model(run)(np.ones((7, 6, 3))).shape[0] == 7
