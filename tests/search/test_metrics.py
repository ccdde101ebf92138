"""Files that are judged by a metric."""

import numpy as np
import pytest
from sklearn import metrics

import minrank

QUIET = {"logger": "csv", "progress": False, "launcher": "basic"}


def saved(y_of):
    x = np.random.default_rng(0).normal(size=(400, 4, 3)).astype("float32")
    y = y_of(x)
    np.savez("data.npz", X=x[:300], Y=y[:300], X_test=x[300:], Y_test=y[300:])
    return x[300:], y[300:]


@pytest.mark.parametrize(
    ("metric", "y_of", "expected"),
    [
        ("f1", lambda x: x.mean(1).argmax(1), lambda *a: metrics.f1_score(*a, average="macro")),
        ("mae", lambda x: 100 + 50 * x.mean(1)[:, :1], metrics.mean_absolute_error),
    ],
)
def test_a_files_metric_is_scikit_learns_on_the_test_set(metric, y_of, expected):
    x, y = saved(y_of)
    settings = {"task.metric": metric, "trainer.max_steps": 20}
    (run,) = minrank.sweep(data="data.npz", rank=2, settings=settings, **QUIET).runs
    assert run.criterion["metric"] == metric
    assert run.criterion["maximize"] == (metric == "f1")
    found = expected(y, minrank.load_model(run).predict(x))
    assert run.metrics[metric] == pytest.approx(found, rel=1e-4)


def test_an_f1_that_guessing_reaches_gives_no_verdict():
    saved(lambda x: np.random.default_rng(1).integers(3, size=len(x)))
    settings = {"task.metric": "f1", "trainer.max_steps": 20, "model.attention": False}
    sweep = minrank.sweep(data="data.npz", rank=[1, 2], settings=settings, **QUIET)
    assert sweep.smallest_solving_rank is None
    assert "of guessing" in str(sweep)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task.metric": "mae"}, "does not suit Y"),
        ({"task.metric": "f2"}, "choices are accuracy, f1"),
        ({"task.target_metric": 0.5}, "need a task.metric"),
        ({"find.key": "model.dropout"}, "no whole number"),
        ({"find.key": "model.haeds"}, "Did you mean model.heads"),
    ],
)
def test_bad_metrics_and_keys_are_refused(settings, message):
    saved(lambda x: x.mean(1).argmax(1))
    with pytest.raises(minrank.MinrankError, match=message):
        minrank.find(data="data.npz", settings=settings, **QUIET)
