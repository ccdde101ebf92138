"""Several heads, what a real layer has, and the engine that fits them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import summary

import minrank
from minrank.config.compose import compose_points
from minrank.prediction import layer as layer_module
from minrank.prediction.api import estimate
from minrank.prediction.heads import Head
from minrank.prediction.layer import Fit, Layer, with_one
from minrank.prediction.problem import standardised
from minrank.prediction.selection import direction_threshold
from minrank.prediction.spectrum import detectable_spike
from minrank.search.keys import SearchKeys
from minrank.search.state import SearchState
from minrank.theory.attention import MIXERS

SMALL = {"dim": 8, "seq_len": 6, "train_size": 300, "noise": 0.05}


def _teacher(ranks, **options):
    return minrank.Teacher(true_rank=ranks, **SMALL | options).observations()


@pytest.mark.quick
@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("in_chunks", [False, True])
def test_the_fit_matches_least_squares_and_autograd(mixer, causal, in_chunks, monkeypatch):
    if in_chunks:
        monkeypatch.setattr(layer_module, "_SCORES_AT_ONCE", 200)
        monkeypatch.setattr(layer_module, "_SCORES_KEPT", 400)
    torch.manual_seed(0)
    problem = standardised(
        torch.randn(20, 4, 3).double(), torch.randn(20, 4, 5).double(), None, None
    )
    layer = Layer(x=problem.x, y=problem.y, mixer=mixer, causal=causal)
    kernels = torch.randn(2, *layer.shape, dtype=torch.float64, requires_grad=True)
    fit = Fit(layer, [Head.full(kernel.detach()) for kernel in kernels])

    x, y, keys = with_one(layer.x.double()), layer.y.double().flatten(0, 1), layer.keys.double()
    mixed = [MIXERS[mixer](x @ kernel @ keys.mT, causal) @ keys for kernel in kernels]
    features = torch.cat([*mixed, x], -1).flatten(0, 1)
    hat = features @ torch.linalg.pinv(features)
    loss = (y - hat @ y).square().sum()
    loss.backward()
    assert fit.loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(torch.stack(fit.descents), -kernels.grad / 2, atol=0.02, rtol=0.01)
    within = torch.block_diag(*torch.ones(20, 4, 4)) - torch.eye(80)
    assert fit.shared_leverage() == pytest.approx((hat * within).sum().item(), abs=0.01)


@pytest.mark.quick
def test_the_threshold_keeps_its_level_and_its_stated_power_in_gaussian_noise():
    torch.manual_seed(0)
    layer = Layer(x=torch.zeros(1, 2, 12), y=torch.zeros(1, 2, 1), mixer="softmax", causal=False)
    threshold, noise = direction_threshold(layer, 2), torch.randn(3000, 11, 10)
    assert (torch.linalg.matrix_norm(noise, ord=2) ** 2 > threshold).sum() <= 3
    noise[:, 0, 0] += detectable_spike(threshold, 11, 10)
    assert 0.85 < (torch.linalg.matrix_norm(noise, ord=2) ** 2 > threshold).float().mean() < 0.95


def test_a_direction_of_the_stated_strength_is_found_and_a_far_weaker_one_is_not():
    task = minrank.Teacher(true_rank=2, **SMALL)
    x, y = task.observations()
    weakest = minrank.predict((x, y)).weakest_detectable
    u, _, vh = torch.linalg.svd(task.kernel())
    for times, rank in ((1.5, 3), (0.3, 2)):
        kernel = task.kernel() + times * weakest * u[:, 5:6] @ vh[5:6]
        changed = y - task.targets(x) + (x @ kernel @ x.mT).softmax(-1) @ x @ task.value()
        assert estimate(x, changed).head_ranks == [rank]


def test_a_head_of_the_stated_strength_is_found():
    x, y = _teacher(2)
    other = minrank.Teacher(true_rank=1, **SMALL | {"seed": 9}).targets(x)
    weakest = estimate(x, y).weakest_head
    found = estimate(x, y + other * (3 * weakest * y.var() / other.var()).sqrt())
    assert found.head_ranks == [2, 1]


@pytest.mark.parametrize(
    ("ranks", "causal", "path", "noise"),
    [([1, 3], False, False, 0), ([4, 2, 2], True, False, 0.1), ([5, 1, 3], False, True, 0.05)],
)
def test_it_counts_the_heads_and_gives_each_ones_rank(ranks, causal, path, noise):
    task = minrank.Teacher(true_rank=ranks, causal=causal, **SMALL | {"noise": noise})
    x, y = task.observations()
    found = minrank.predict((x + 3, y + path * x.roll(1, -1) - 7))
    assert (found.head_ranks, found.predicted_rank) == (sorted(ranks)[::-1], max(ranks))
    assert (found.mixer, found.causal, found.linear_path) == ("softmax", causal, path)
    for head in found.heads:
        planted = torch.linalg.svdvals(task.kernel(ranks.index(head.rank))).tolist()
        assert head.singular_values == pytest.approx(planted, abs=3 * head.noise_level)


def test_torchs_own_layer_after_a_layer_norm():
    torch.manual_seed(0)
    attention = torch.nn.MultiheadAttention(9, 3, batch_first=True)
    torch.nn.init.normal_(attention.in_proj_bias)
    torch.nn.init.normal_(attention.in_proj_weight, std=0.4)
    x = torch.nn.functional.layer_norm(torch.randn(300, 6, 9), [9]) * torch.rand(9).add(0.5) + 1
    later = torch.ones(6, 6, dtype=torch.bool).triu(1)
    found = minrank.predict((x, x + attention(x, x, x, attn_mask=later)[0].detach()))
    assert (found.head_ranks, found.causal, found.linear_path) == ([3, 3, 3], True, True)


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_kernel_too_large_for_the_data_is_fitted_in_factors(mixer):
    x, y = _teacher(3, mixer=mixer, dim=48, seq_len=4, train_size=300)
    found = estimate(x, y)
    assert (found.mixer, found.head_ranks) == (mixer, [3])


def test_it_refuses_what_does_not_determine_heads_and_ranks():
    x, y = _teacher([2, 3], mixer="linear_qk")
    assert minrank.predict((x, y)).head_ranks is None
    assert "sum of linear heads" in minrank.predict((x, y), mixer="linear_qk").sentence
    for seed in range(3):
        x, y = _teacher([2, 3, 5], dim=16, seq_len=8, train_size=25, seed=seed)
        assert estimate(x, y).head_ranks is None


def test_noise_that_is_seen_many_times_is_not_taken_for_rank():
    x, y = _teacher(2, train_size=100)
    found = minrank.predict((x.repeat(20, 1, 1), y.repeat(20, 1, 1)))
    assert found.head_ranks == [2]
    assert "1900 of 2000 sequences repeat or overlap" in found.sentence

    torch.manual_seed(0)
    x, noise = (torch.randn(1200, 8).unfold(0, 6, 1).mT for _ in range(2))
    found = minrank.predict((x, minrank.Teacher(true_rank=2, **SMALL).targets(x) + 0.05 * noise))
    assert found.head_ranks == [2]
    assert "995 of 1195 sequences repeat or overlap" in found.sentence


def test_groups_that_each_have_their_own_kernel_give_no_rank():
    task = minrank.Teacher(true_rank=2, **SMALL)
    x, y = task.observations()
    groups = np.arange(len(x)) % 10
    np.savez("alike.npz", X=x, Y=y, groups=groups)
    assert minrank.predict("alike.npz").head_ranks == [2]
    torch.manual_seed(0)
    kernels = task.kernel() + 0.008 * torch.randn(10, 8, 8)[groups]
    y = y - task.targets(x) + (x @ kernels @ x.mT).softmax(-1) @ x @ task.value()
    np.savez("unlike.npz", X=x, Y=y, groups=groups)
    found = minrank.predict("unlike.npz")
    assert found.head_ranks is None
    assert "a group's sequences share residuals" in found.sentence


def test_the_command_stores_and_draws_each_head(cli):
    small = ["task.dim=8", "task.train_size=300", "task.true_rank=[1,3]"]
    code, out, _ = cli("predict", *small, "out=out")
    assert (code, summary()["head_ranks"], summary()["predicted_rank"]) == (0, [3, 1], 3)
    assert "Predicted ranks: 3 and 1, for 2 softmax heads." in out
    page = Path("out/report.html").read_text()
    assert all(words in page for words in ("neither proved nor confirmed", "Head 2, of rank 1"))
    code, _, err = cli("predict", *small, "task.heads=3")
    assert (code, "lists 2 heads" in err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "key", "predicted"),
    [
        (["model.heads=2"], "rank", 3),
        (["rank=3"], "model.heads", 2),
        ([], "rank", None),
        (["rank=2"], "model.heads", None),
    ],
)
def test_find_starts_from_the_prediction_where_the_model_can_hold_it(arguments, key, predicted):
    task = ["task.dim=6", "task.train_size=200", "task.true_rank=[1,3]"]
    (point,) = compose_points(["model=softmax", *task, *arguments], False, [])
    state = SearchState(point, SearchKeys(key=key), 2**32, {}, [])
    assert state.predicted == predicted
    assert not predicted or {trial.rank for trial in state.next()} == {predicted}
