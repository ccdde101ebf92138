"""Half precision trains as float32 does, to within its rounding."""

import pytest
import torch
import unusual
from helpers import sweep

from minrank.config.catalog import choices

RECALL = {"task.vocab_size": 24, "task.pairs": 3, "seq_len": 12, "trainer.batch_size": 16}
HALF = ["bf16-true", "16-true"]


def assert_trains_alike(steps=20, **arguments):
    found = sweep(steps=steps, rank=4, grid={"trainer.precision": ["32-true", *HALF]}, **arguments)
    runs = {run.settings["trainer.precision"]: run for run in found.runs}
    gain = runs["32-true"].history()[0]["loss"] - runs["32-true"].loss
    for precision in HALF:
        assert runs[precision].status == "ok", runs[precision].cause
        assert runs[precision].loss != runs["32-true"].loss
        assert abs(runs[precision].loss - runs["32-true"].loss) < gain / 5


@pytest.mark.parametrize("model", choices("model"))
def test_every_model(model):
    task = {} if model == "surrogate" else {"task": "mqar", "settings": RECALL}
    assert_trains_alike(model=model, **task)


def test_an_objective_that_is_too_large_for_float16():
    assert_trains_alike(task="witness")


def test_a_resumed_float16_run_ends_with_the_same_weights():
    arguments = {"task": unusual.Interrupting, "settings": {"trainer.precision": "16-true"}}
    (whole,) = sweep("whole", 30, rank=2, **arguments).runs
    unusual.Interrupting.armed = True
    with pytest.raises(KeyboardInterrupt):
        sweep("out", 30, rank=2, **arguments)
    (resumed,) = sweep("out", 30, rank=2, **arguments).runs
    assert resumed.resumed_from == 12
    weights = [torch.load(run.checkpoint)["state_dict"] for run in (whole, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert {weight.dtype for weight in weights[0].values()} == {torch.float16}
