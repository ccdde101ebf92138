"""How often the upper limit on an added loss is under the truth, in simulated texts."""

import numpy as np
import pytest
import torch

from minrank.pretrained.losses import Loss
from minrank.shrink.measure import _loss_row
from minrank.shrink.texts import WindowSet, _places


def texts(windows, per_article, shared=0.25, trials=1500):
    """Draw skewed losses of mean 0, with a share of their variance from the article."""
    rng = np.random.default_rng(windows)
    articles = rng.normal(size=(trials, windows // per_article)).repeat(per_article, 1)
    normal = shared**0.5 * articles + (1 - shared) ** 0.5 * rng.normal(size=(trials, windows))
    return torch.tensor(np.exp(0.35 * normal) - np.exp(0.35**2 / 2))


@pytest.mark.parametrize(("windows", "per_article"), [(4, 1), (8, 1), (16, 1), (64, 8), (256, 16)])
def test_at_most_about_5_in_100_pass_with_the_truth_on_the_budget(windows, per_article):
    drawn = texts(windows, per_article)
    losses = [Loss.of(added, 0 * added) for added in drawn]
    assert np.mean([loss.safely_within(0) for loss in losses]) < 0.065
    # A limit that is always far above the truth would pass that too.
    far = (7 if windows < 8 else 6) * drawn.mean(1).std().item()
    assert np.mean([loss.safely_within(far) for loss in losses]) > 0.9


@pytest.mark.parametrize("tail", ["lognormal", "rare"])
def test_the_training_set_shows_the_rare_losses_that_validation_lacks(tail):
    rng, shape = np.random.default_rng(0), (1000, 300)
    if tail == "lognormal":
        drawn = rng.lognormal(0, 2, shape) - np.exp(2)
    else:
        drawn = 100 * (rng.random(shape) < 0.01) - 1 + rng.normal(0, 0.1, shape)
    losses = [Loss.of(own[:100], 0 * own[:100], own[100:]) for own in torch.tensor(drawn)]
    assert np.mean([loss.safely_within(0) for loss in losses]) < 0.065


def test_equal_losses_have_no_margin_and_one_that_is_not_finite_has_no_limit():
    same = torch.ones(8, dtype=torch.float64)
    assert Loss.of(same, 0 * same, same).upper_limit == 1
    assert not Loss.of(same, same, torch.tensor([0, torch.nan])).safely_within(1)


def test_the_windows_of_a_shrink_are_put_back_in_the_order_of_their_text():
    text = type("Windows", (), {"context": 32})()
    part = WindowSet(_places(text, [3, 7], 16, None), 16)
    assert [part.places[i][1:] for i in part.text_order()] == [(3, 0), (3, 1), (7, 0), (7, 1)]


def test_another_text_is_within_the_budget_only_if_its_limit_is():
    close = Loss(loss=3, increase=0.04, standard_error=0.02, upper_limit=0.08)
    judged = [
        _loss_row("a", WindowSet([], 16), close, 0.05, own)["within_budget"]
        for own in (True, False)
    ]
    assert judged == [True, False]
