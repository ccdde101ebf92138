"""When a run stops does not depend on the units of Y's columns."""

import numpy as np
import pytest
from helpers import attention_data, sweep


@pytest.mark.parametrize("large", [0, 1], ids=["learnable", "noise"])
def test_a_run_stops_at_the_same_step_in_any_units(large):
    x, noise = attention_data(2, size=40, outputs=3, noise=100)
    y = np.concatenate([x[..., :1], noise / noise.std()], axis=-1)
    units = np.where(np.arange(4) == large, 1024.0, 1.0)
    arguments = {"steps": 200, "model": "block", "rank": 4, "settings": {"trainer.eval_every": 10}}
    (plain,) = sweep("plain", data=(x, y), **arguments).runs
    (scaled,) = sweep("scaled", data=(x, y * units), **arguments).runs
    assert plain.steps < 200
    assert (scaled.steps, scaled.best_step) == (plain.steps, plain.best_step)
