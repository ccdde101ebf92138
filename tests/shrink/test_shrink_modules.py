"""`shrink_model(module, data=)` and `minrank shrink data=`, as people use them."""

import copy
import json
import re
from functools import partial
from pathlib import Path

import any_modules as modules
import numpy as np
import pytest
import tiny_models as tiny
import torch
import transformers as hf
from any_modules import WIDTH, Attention, Planted
from dashboard_client import dashboard
from helpers import ROOT, rows, summary
from shell import in_report, on_page, run_as_printed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import minrank
from minrank.errors import MinrankError
from minrank.pretrained.job import StageBar
from minrank.shrink import fit
from minrank.shrink.modules.batches import BatchSet
from minrank.shrink.modules.exporting import evaluating
from minrank.shrink.modules.fit import HeadFit
from minrank.shrink.modules.model import TrainedModule
from minrank.shrink.modules.scores import Scorer
from minrank.training import timing


def inputs(count, seed=0, length=6):
    return torch.randn(count, length, WIDTH, generator=torch.Generator().manual_seed(seed))


BATCHES = list(inputs(40).split(8))


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    monkeypatch.setattr(timing, "_SECONDS", 0)


def shrink(module, data, **options):
    options = {"curve": [], "out": "out", "logger": "csv", "progress": False} | options
    return minrank.shrink_model(module, data=data, **options)


def loaded(path="out/model/model.pt2"):
    return torch.export.load(path).module()


def test_a_tolerance_finds_each_layers_planted_size_and_the_record_gives_the_export_again():
    module = Planted((2, 5))
    before = copy.deepcopy(module.state_dict())
    found = shrink(module, DataLoader(inputs(200), 20), tolerance=1e-3)
    assert [row["size"] for row in found.findings.sizes] == [2, 5]
    assert found.findings.confirmed and not found.missed_budget
    assert found.findings.examples == {"train": 128, "validation": 32, "test": 40}

    small, x = loaded(found.folder / "model.pt2"), inputs(1, seed=1, length=13)
    torch.testing.assert_close(small(x), module(x), atol=1e-3, rtol=1e-3)
    assert sum(w.numel() for w in small.parameters()) == found.findings.after["parameters"]
    small(x).sum().backward()
    assert all(weight.grad is not None for weight in small.parameters())
    assert module.training and all(weight.grad is None for weight in module.parameters())
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert not torch.export.load(found.folder / "model.pt2").example_inputs[0][0].any()

    minrank.export_shrunk(module, found.folder, x, "again.pt2")
    torch.testing.assert_close(loaded("again.pt2")(x), small(x), atol=0, rtol=0)
    with pytest.raises(MinrankError, match="fitted to other weights"):
        minrank.export_shrunk(Planted(seed=1), found.folder, x, "other.pt2")


def test_a_test_set_that_misses_the_tolerance_is_not_confirmed(cli):
    """The training and validation inputs lie in a subspace, and the test inputs do not."""
    module, flat = Planted((8,)), torch.randn(2, WIDTH)
    x = {"train": inputs(64)[..., :2] @ flat, "validation": inputs(200, 1)[..., :2] @ flat}
    x["test"] = inputs(200, 2)
    with torch.no_grad():
        data = {name: TensorDataset(own, module(own).argmax(-1)) for name, own in x.items()}

    def right(prediction, target):
        return (prediction.argmax(-1) == target).double().mean()

    found = shrink(module, data, tolerance=0.05, metric=right)
    test = found.findings.losses[0]
    assert test["original"] == 1 and test["value"] == right(
        loaded()(x["test"]), data["test"].tensors[1]
    )
    assert 0.05 < test["lower_limit"] < test["increase"] < test["upper_limit"]
    assert found.missed_budget and "the tolerance of 0.05 is missed" in summary()["sentence"]
    code, out, _ = cli("report", "out")
    assert code == 1 and "tolerance=0.025" in out
    # No error among 200 examples still allows three.
    with pytest.raises(MinrankError, match=r"on 200 validation examples.* may lose 0.015"):
        shrink(module, data, tolerance=0.01)
    assert summary()["settings"]["tolerance"] == 0.05


def test_a_kill_loses_only_the_step_in_hand(monkeypatch):
    module, data = Planted((8,)), BATCHES
    shrink(module, data, rank=3, out="whole")
    monkeypatch.setattr(fit, "SECONDS_BETWEEN_SAVES", 0)
    add, calls = HeadFit._add_batch, []

    def killed_once(*arguments):
        calls.append(arguments)
        if len(calls) == 3:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(HeadFit, "_add_batch", killed_once)
    with pytest.raises(KeyboardInterrupt):
        shrink(module, data, rank=3)
    assert not summary()["complete"] and module.training
    shrink(module, data, rank=3)
    assert len(calls) == 4 + 1
    assert summary()["losses"] == json.loads(Path("whole/summary.json").read_text())["losses"]


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 48, batch_first=True)

    def forward(self, x, padding):
        return self.layer(x, src_key_padding_mask=padding)


def test_padding_stays_out_of_the_fit_and_the_measure(tmp_path):
    torch.manual_seed(0)
    module, x = Padded(), inputs(16)
    padding = torch.arange(6) >= torch.randint(2, 7, (16, 1))
    found = []
    with evaluating(module), (tmp_path / "store").open("w+b") as store:
        model = TrainedModule(module, (x, padding), "Padded")
        for name, own in {"clean": x, "noisy": x + 50 * padding[..., None] * inputs(16, 1)}.items():
            split, stages = BatchSet("train", store), fit.Stages(tmp_path / name, print)
            split.add(*model.read((own, padding)))
            small = model.truncated(
                HeadFit(model, split, False, 0, stages, StageBar(False)).maps([3])
            )
            row = Scorer(model, False, None, stages, StageBar(False)).row(
                "", lambda s=small: s, split
            )
            found.append((small(x, padding)[0], row["moved"]))
        own = module(x, padding)
    torch.testing.assert_close(found[0], found[1], atol=1e-3, rtol=1e-3)
    errors, sizes = (
        torch.stack([y[~hidden].square().mean() for y, hidden in zip(ys, padding, strict=True)])
        for ys in (found[0][0] - own, own)
    )
    assert found[0][1] == pytest.approx((errors.sqrt().mean() / sizes.mean().sqrt()).item(), 1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one of rank="),
        ({"rank": 0}, "rank"),
        ({"rank": 9}, "larger than the heads of Attention, of size 8"),
        ({"rank": 2, "cache": 0.5}, "cache does nothing with data"),
        ({"rank": 2, "dtype": "float16"}, "Remove dtype"),
        ({"rank": 2, "metric": "f1"}, "A metric needs targets"),
        ({"rank": 2, "data": None}, "needs its batches"),
        (
            {"tolerance": 0.1, "data": {"train": BATCHES, "test": BATCHES}},
            "is the training",
        ),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message):
    with pytest.raises(MinrankError, match=message):
        shrink(Attention("fused"), **{"data": DataLoader(inputs(20), 10)} | options)
    assert not Path("out").exists()


@pytest.fixture
def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 4, "num_hidden_layers": 1}
    labels = {"id2label": {0: "NO", 1: "YES"}, "initializer_range": 0.3, "pad_token_id": 1}
    model = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=264, intermediate_size=48, **sizes, **labels)
    )
    tiny.save(model, "model")
    texts = [tiny.prose(3 + seed % 4, seed).replace("\n", " ").strip() for seed in range(60)]
    lines = [
        f"{text},{'yes' if at % 3 else 'no'},{'test' if at < 20 else 'train'}"
        for at, text in enumerate(texts)
    ]
    Path("a.csv").write_text("\n".join(["text,label,split", *lines]), encoding="utf-8")
    return texts[:20], torch.tensor([int(at % 3 > 0) for at in range(20)])


def test_the_command_shrinks_a_classifier_on_a_table(cli, classifier, monkeypatch, server, log_in):
    log_in()
    code, out, _ = cli("shrink", "checkpoint=model", "data=a.csv", "rank=4", "curve=2", "out=out")
    assert code == 0 and "With heads of size 4, from 8" in out and "model.pt2" in out
    batch = hf.AutoTokenizer.from_pretrained("model")(
        classifier[0], padding=True, return_tensors="pt"
    )
    output = loaded()(attention_mask=batch.attention_mask, input_ids=batch.input_ids)
    assert type(output) is tuple
    accuracy = (output[0].argmax(-1) == classifier[1]).double().mean().item()
    assert summary()["losses"][0]["value"] == pytest.approx(accuracy)
    assert [(row["method"], float(row["head_size"])) for row in rows(name="curve.csv")] == [
        ("saved", 4),
        *((method, size) for size in (2, 4) for method in ("fitted", "weights", "channels")),
    ]
    (final,) = (json.loads(body) for path, body in server.uploads if "wandb-summary" in path)
    assert final["head_size"] == 4 and final["parameters_after"] < final["parameters_before"]
    assert {"curve", "sizes", "charts/loss", "charts/head_size"} <= set(final)

    before = Path("out/report.html").read_bytes()
    Path("out/report.html").unlink()
    assert cli("report", "out", "export=svg,csv")[0] == 0
    assert Path("out/report.html").read_bytes() == before
    page = dashboard().get("/results?in=out").text
    assert "With heads of size 4" in page and "input_ids=input_ids" in page


def test_a_stopped_command_is_resumed_as_its_page_says(cli, classifier, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("minrank.shrink.modules.measure._curve", interrupt)
        assert cli("shrink", "checkpoint=model", "data=a.csv", "rank=4", "logger=csv", "out=out")[0]
    assert run_as_printed(on_page(dashboard().get("/results?in=out").text)) == 0
    assert (summary()["head_size"], in_report()) == (4, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["data=a.csv", "cache=0.5"], "cache does nothing with data"),
        (["text=a.csv", "rank=4"], "rank does nothing without data"),
        (["data=b.csv", "rank=4"], "b.csv"),
        (["data=a.csv", "rank=4", "text_column=txt"], "Set text_column to"),
        (["data=a.csv", "tolerance=0.1", "target_columns=split"], "classes are NO"),
        (["text=a.csv", "cache=0.5"], "data="),
    ],
)
def test_the_command_refuses_bad_input(cli, classifier, arguments, message):
    code, out, err = cli("shrink", "checkpoint=model", "out=out", "logger=csv", *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1) and message in err
    assert not Path("out").exists()


def recipe(heading):
    page = (ROOT / "docs/how-to/shrink-any-model.md").read_text(encoding="utf-8")
    return re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]


def test_the_recipes_for_an_encoder_and_for_onnx(monkeypatch):
    monkeypatch.setattr(
        minrank, "shrink_model", partial(minrank.shrink_model, curve=[], logger="csv")
    )
    model, batch = modules.family("t5")
    with torch.no_grad():
        for name, weight in model.encoder.named_parameters():
            if name.endswith((".q.weight", ".v.weight")):
                weight.view(4, 8, WIDTH)[:, 4:] = 0
    batch = modules.tokens(5, 9)
    expected = model.eval().generate(
        **batch, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    before = model.num_parameters()
    names = {"minrank": minrank, "torch": torch, "model": model, "batch": batch}
    exec(
        recipe("An encoder that generates").replace("rank=16", "rank=4"),
        names | {"loader": [modules.tokens(8, 7) for _ in range(3)]},
    )
    found = model.eval().generate(
        **batch, max_new_tokens=5, output_logits=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert model.num_parameters() < before

    exec(recipe("ONNX"), names)
    other = modules.tokens(1, 14)
    found = names["session"].run(None, {name: x.numpy() for name, x in other.items()})[0]
    np.testing.assert_allclose(
        found, loaded("outputs/small/model/model.pt2")(**other)[0].detach(), atol=1e-4
    )
