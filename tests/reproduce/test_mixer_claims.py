"""The claims about mixers follow their runs, whichever way those fall."""

from types import SimpleNamespace

import pytest

from minrank.config.build import build_model, build_task
from minrank.config.complete import complete
from minrank.config.compose import compose_points
from minrank.render.charts import figure
from minrank.reproduce.claims.field import CLAIMS

pytestmark = pytest.mark.quick

ADDITIVE, DELTA_RULES = ["retnet", "gla", "mamba2"], ["deltanet", "gated_deltanet", "kda"]


def run(settings, accuracy=None, chosen_on=None, error=None):
    return SimpleNamespace(
        settings=settings,
        metrics={"accuracy": accuracy, "max_error": error},
        validation={"accuracy": chosen_on},
        solved=(accuracy or 0) >= 0.99 or (error or 1) < 0.5,
        rank=18,
        seed=0,
        state_size=200,
    )


def verdict(name, runs):
    sweep = SimpleNamespace(runs=runs, rows=lambda: [r.settings | r.metrics for r in runs])
    (claim,) = (claim for claim in CLAIMS if claim.name == name)
    finding = claim.measure(SimpleNamespace(sweep=lambda *_: sweep))
    assert figure(finding.figure, finding.rows)["datasets"]["points"]
    return finding.verdict


@pytest.mark.parametrize(
    ("name", "key", "accuracies", "expected"),
    [
        ("parity", "model.negative_eigenvalues", {False: [0.6], True: [1] * 4 + [None]}, "holds"),
        ("parity", "model.negative_eigenvalues", {False: [0.6], True: [1, 1, 1, 0.98]}, "differs"),
        ("parity", "model.negative_eigenvalues", {False: [1], True: [1] * 5}, "differs"),
        ("two_writes", "model.writes", {1: [0.5], 2: [0.5, 1]}, "holds"),
        ("two_writes", "model.writes", {1: [1], 2: [1]}, "differs"),
        ("two_writes", "model.writes", {1: [0.5], 2: [0.98]}, "differs"),
    ],
)
def test_state_tracking_needs_both_sides(name, key, accuracies, expected):
    runs = [run({key: value}, one) for value, own in accuracies.items() for one in own]
    assert verdict(name, runs) == expected


@pytest.mark.parametrize(("chosen_on", "expected"), [(0.7, "holds"), (0.9, "differs")])
def test_the_rate_is_not_chosen_on_the_reported_accuracy(chosen_on, expected):
    runs = [run({"model": name, "optimizer.lr": 0.01}, 0.8, 0.8) for name in ADDITIVE]
    runs += [run({"model": name, "optimizer.lr": 0.01}, 0.9, 0.9) for name in DELTA_RULES]
    runs += [run({"model": "gla", "optimizer.lr": 0.1}, 0.95, chosen_on)]
    assert verdict("delta_rule", runs) == expected


@pytest.mark.parametrize(("error", "expected"), [(0.4, "holds"), (0.6, "inconclusive")])
def test_failing_the_witness_proves_nothing(error, expected):
    runs = [run({"model": "gla"}, error=error), run({"model": "kda"})]
    assert verdict("escape_recurrent", runs) == expected


@pytest.mark.parametrize("name", ADDITIVE + DELTA_RULES)
def test_the_compared_mixers_have_one_state_size(name):
    (point,) = compose_points(
        ["+experiment=delta_rule", f"model={name}", "optimizer.lr=0.01", "seed=0"], True, []
    )
    spec = complete(point, {})
    model = build_model(spec, build_task(spec.task).signature)
    assert model.count_state() == 4 * 16 + 3 * (4 + 4 + 16)
