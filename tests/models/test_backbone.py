"""The frame around mixers: their sizes, their keys, and what a run records of them."""

import shutil
from pathlib import Path

import pytest
import torch
from helpers import QUICK, STORED, rows, summary, sweep
from hydra import compose, initialize
from torch import nn

import minrank

VECTORS = minrank.Signature(seq_len=5, input_size=6, output_size=4)


class Mean(minrank.Mixer):
    """It has no matrix and no spectrum."""

    def __init__(self, shape, *, gain: float = 1.0):
        super().__init__(shape)
        self.gain, self.map = gain, nn.Linear(shape.inputs, shape.outputs)

    def forward(self, x, mask):
        return self.gain * self.map(x).mean(1, keepdim=True).expand(-1, x.shape[1], -1)

    def state_size(self):
        return self.shape.outputs


@pytest.mark.quick
def test_narrow_values_match_their_definition():
    model = minrank.SoftmaxAttention(signature=VECTORS, rank=3, heads=2, value_size=2, init_scale=1)
    (mixer,), x = model.mixers, torch.randn(5, 6)
    heads = [
        (x @ q.T @ k @ x.T).softmax(-1) @ x @ v.T
        for q, k, v in zip(
            *(m.weight.chunk(2) for m in (mixer.query, mixer.key, mixer.value)), strict=True
        )
    ]
    torch.testing.assert_close(model(x[None])[0], torch.cat(heads, -1) @ mixer.projection.weight.T)


@pytest.mark.quick
@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize("value_size", [None, 3])
@pytest.mark.parametrize("readout", ["none", "linear", "query"])
def test_every_mixer_fits_every_frame_and_ignores_padding(blocks, value_size, readout):
    signature = minrank.Signature(
        seq_len=5, input_size=9, output_size=4, inputs="tokens", padded=True, per_sequence=True
    )
    mixers = ["softmax", "kernel", "sketch"]
    options = {"blocks": blocks, "value_size": value_size, "readout": readout}
    model = minrank.Hybrid(signature=signature, rank=2, heads=2, mixers=mixers, **options)
    torch.testing.assert_close(
        model(torch.tensor([[3, 1, 4, -1, -1]])), model(torch.tensor([[3, 1, 4]]))
    )


def test_a_run_records_its_sizes_and_what_its_nulls_became(cli):
    code, _, log = cli("train", "task=mqar", "rank=3", "model.heads=2", *QUICK, "out=out")
    (run,), (row,) = minrank.load_sweep("out").runs, rows()
    assert code == 0
    assert (
        "1 layer of SoftmaxMixer with 2 heads; width=32 value_size=32 conv=3 positions=none" in log
    )
    # Embedding and taps; queries, keys and values, where keys have no bias; the readout.
    weights = 32 * 32 + 3 * 32 + (33 * 6 + 32 * 6 + 33 * 64) + 97 * 32
    assert (int(row["parameters"]), int(row["state_size"])) == (weights, 16 * 2 * (3 + 32) + 2 * 32)
    assert run.settings["model.conv"] is None
    assert (
        run.built.items()
        >= {"model.conv": 3, "model.readout": "linear", "optimizer.lr": 0.01}.items()
    )


def test_a_hybrid_takes_the_keys_of_its_mixers_and_no_others(cli):
    arguments = ["model=hybrid", "model.features=elu", "model.layers=4", *QUICK, "out=out"]
    assert cli("train", "model.mixers=[kernel,softmax]", *arguments)[0] == 0
    model = minrank.load_model(minrank.load_sweep("out").runs[0]).model
    assert [type(m).__name__ for m in model.mixers] == ["KernelMixer", "SoftmaxMixer"] * 2
    assert type(model.mixers[0].feature_map).__name__ == "Elu"
    for mixers, message in {
        "[softmax]": "model.features is not read",
        "[kernel,sofmax]": "Did you mean softmax?",
        "[kernel,kernel,kernel]": "a multiple",
        "[kernel,os.system]": "not a mixer",
    }.items():
        code, _, error = cli("train", f"model.mixers={mixers}", *arguments)
        assert (code, message in error) == (2, True), error


def test_a_mixer_needs_no_matrix_and_earns_no_proof():
    (run,) = sweep(steps=5, rank=1, model=Mean, settings={"model.gain": 2.0}).runs
    assert (run.status, run.spectrum, run.state_size) == ("ok", None, 16)
    model = minrank.load_model(run).model
    assert (model.mixers[0].gain, model.traits.classes) == (2.0, frozenset())


def test_a_checkpoint_cannot_import_through_its_mixers():
    (run,) = sweep(steps=1, rank=1, model="hybrid").runs
    stored = torch.load(run.checkpoint, weights_only=True)
    stored["settings"]["model.mixers"] = ["this.Zen"]
    torch.save(stored, "other.pt")
    with pytest.raises(minrank.MinrankError, match="Import this first"):
        minrank.load_model("other.pt")


def test_dropout_acts_in_training_alone():
    plain, dropped = sweep(steps=20, rank=2, model="block", grid={"model.dropout": [0, 0.5]}).runs
    assert plain.history()[0]["loss"] == dropped.history()[0]["loss"]
    assert plain.loss != dropped.loss
    assert "dropout needs random draws" in Path("out/sweep.log").read_text()


def test_keys_that_follow_from_the_model_are_not_swept():
    result = sweep(
        steps=1, rank=1, task="mqar", grid={"model": ["softmax", "lm"], "model.conv": [0, 2]}
    )
    assert summary()["swept"] == ["model", "model.conv"]
    assert result.verdicts[0].settings == {"model": "lm", "model.conv": 0}
    assert {row["model.heads"] for row in rows()} == {"1", "2"}


@pytest.mark.parametrize(
    ("key", "value"), [("model.dropout", 0.1), ("model.value_size", 2), ("model.dropout", 0)]
)
def test_old_runs_are_judged_with_new_ones_only_at_the_defaults(key, value):
    old = minrank.load_sweep(STORED / "1/search").runs[0]
    shutil.copytree(old.folder, f"out/runs/{old.run_id}")
    shutil.copy(STORED / "1/sweep/minrank.json", "out")
    settings = {k: v for k, v in old.settings.items() if "." in k or k == "seq_len"}
    new = sweep(rank=1, seed=99, settings=settings | {key: value})
    assert (len(new.runs), len(new.verdicts)) == (2, 2 if value else 1)


def test_python_composes_inside_a_users_hydra_program_and_keeps_text():
    with initialize(version_base="1.3"):
        result = sweep("${x}", steps=1, rank=1)
        assert compose(overrides=["+a=1"]).a == 1
    assert result.out.name == "${x}"


def test_a_verdict_is_stored_as_statements():
    sweep(steps=1, rank=1, model="kernel", task="witness")
    statements = summary()["verdicts"][0]["statements"]
    assert [(s["statement"], s["basis"]) for s in statements][:2] == [
        ("Unsolved", "trained"),
        ("LowerBound", "proved"),
    ]
    assert statements[1]["size"] == 19


class OwnDropout(minrank.SoftmaxAttention):
    def __init__(self, *, dropout: float | None = None, **options):
        super().__init__(dropout=0.5 if dropout is None else dropout, **options)


def test_null_and_zero_are_two_runs_for_a_users_own_dropout_key():
    found = sweep(steps=1, rank=1, model=OwnDropout, grid={"model.dropout": [None, 0.0]})
    assert len(found.runs) == len(found.verdicts) == 2
