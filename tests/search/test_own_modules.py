"""A user's own module, loaders, loss and metric, through the public functions."""

import functools
import json
import runpy
import sys
import types
from pathlib import Path

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
import torchmetrics
from own_modules import Classifier, Head, labelled, planted
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import minrank
from minrank import MinrankError

QUIET = {"logger": "csv", "progress": False}
BRIEF = {"trainer.max_steps": 12, "trainer.eval_every": 4}


def train(model=Classifier, data=None, settings=None, **options):
    data, settings = labelled() if data is None else data, BRIEF | (settings or {})
    run = minrank.train(
        model=model, data=data, settings=settings, **({"rank": 2} | QUIET | options)
    )
    assert run.status == "ok", run.cause
    return run


def three(make=labelled):
    return {name: make(seed=seed) for seed, name in enumerate(["train", "validation", "test"])}


def test_find_gives_the_planted_rank_and_what_it_saves():
    def model(size):
        assert size != 3
        return Head(size)

    found = minrank.find(
        model=model,
        data=DataLoader(planted(), 32, shuffle=True),
        settings={
            "find.max_rank": 4,
            "find.seeds": 2,
            "optimizer.lr": 0.05,
            "trainer.max_steps": 120,
        },
        launcher="basic",
        **QUIET,
    )
    (verdict,) = found.verdicts
    assert (found.plausible_ranks, verdict.skipped_ranks) == ([2, 2], [3])
    assert verdict.reference_loss < verdict.baselines["linear"] < verdict.baselines["constant"]
    # 5 positions, with keys of 2 or 4 and values of 6.
    assert "(60 against 84) and 20% of the state (40 against 50)" in verdict.sentence
    assert "A forward pass of one batch takes" in verdict.sentence
    assert str(minrank.load_sweep(found.out)) == str(found)


def test_the_budget_doubles_while_the_reference_improves(monkeypatch):
    monkeypatch.setattr(minrank.Loaders, "max_steps", 20)
    settings = {"find.max_rank": 1, "find.seeds": 1, "optimizer.lr": 0.05}
    found = minrank.find(
        model=Head, data=planted(1), target=1e-3, settings=settings, launcher="basic", **QUIET
    )
    first = min(found.runs, key=lambda run: run.settings["trainer.max_steps"])
    assert (first.steps, first.solved) == (20, False)
    assert found.smallest_solving_rank == 1
    assert "still improving" not in str(found)


def test_a_reference_that_improves_to_the_last_doubling_gets_a_caution(monkeypatch):
    monkeypatch.setattr(minrank.Loaders, "max_steps", 10)
    monkeypatch.setattr("minrank.search.recipe.LONGEST", 2)
    settings = {"find.max_rank": 1, "find.seeds": 1, "optimizer.lr": 0.05}
    found = minrank.find(
        model=Head, data=planted(1), target=1e-9, settings=settings, launcher="basic", **QUIET
    )
    assert "still improving at 20 steps" in str(found)


@pytest.mark.parametrize(
    "metric",
    [
        torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        lambda prediction, y: f1_score(y, prediction.argmax(1), average="macro"),
    ],
)
def test_the_metric_is_that_of_the_loaded_module_on_the_test_part(metric):
    data = three()
    run = train(data=data, metric=metric, loss=lambda p, y: 2 * functional.cross_entropy(p, y))
    module, (x, y) = minrank.load_model(run), data["test"].tensors
    assert type(module) is Classifier and run.criterion["maximize"]
    expected = f1_score(y, module(x).argmax(1), average="macro")
    assert run.metrics[run.criterion["metric"]] == pytest.approx(expected)
    assert run.loss == pytest.approx(2 * functional.cross_entropy(module(x), y).item(), rel=1e-5)


def test_dicts_of_unequal_lengths_go_by_name_and_repeated_tokens_are_shifted():
    class Net(nn.Module):
        def __init__(self, rank):
            super().__init__()
            self.embed, self.out = nn.Embedding(9, rank), nn.Linear(rank, 9)

        def forward(self, attention_mask, input_ids):
            return types.SimpleNamespace(logits=self.out(self.embed(input_ids)))

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.where(ids > 0, -100)}

    def sentences(seed):
        rng = np.random.default_rng(seed)
        rows = [torch.tensor(rng.integers(1, 9, rng.integers(6, 20))) for _ in range(40)]
        return DataLoader(rows, 4, collate_fn=collate)

    data = three(sentences)
    run = train(Net, data, metric=lambda p, y: functional.cross_entropy(p.movedim(-1, 1), y))
    whole = collate(data["test"].dataset)
    logits = minrank.load_model(run)(None, whole["input_ids"]).logits
    expected = functional.cross_entropy(logits[:, :-1].mT, whole["labels"][:, 1:]).item()
    assert [run.loss, run.metrics["metric"]] == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_a_lightning_module_trains_as_in_its_own_trainer(package):
    class Module(package.LightningModule):
        def __init__(self, rank):
            super().__init__()
            self.net = Head(rank)

        def forward(self, x):
            return self.net(x)

        def training_step(self, batch, batch_idx):
            self.log("own", loss := functional.l1_loss(self(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.5, momentum=0.9)
            decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
            return [optimizer], [decay]

    loader = DataLoader(planted(count=96), 32)
    data = {"train": loader, "test": planted(count=50, seed=1)}
    data["validation"] = TensorDataset(*(own + 1e-3 for own in loader.dataset.tensors))
    settings = {"trainer.max_steps": None, "trainer.max_epochs": 5, "trainer.eval_every": 2}
    run = train(Module, data, settings)
    torch.manual_seed(0)
    expected = Module(2)
    package.Trainer(
        max_epochs=5, logger=False, enable_checkpointing=False, enable_progress_bar=False
    ).fit(expected, loader)
    assert (run.steps, run.best_step) == (15, 15) and "own" in run.history()[-1]
    torch.testing.assert_close(minrank.load_model(run).state_dict(), expected.state_dict())
    with pytest.raises(MinrankError, match="own configure_optimizers"):
        train(Module, data, {"optimizer.lr": 0.1})


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield (x := torch.randn(5, 6)), x.flip(0)


@pytest.mark.parametrize("part", [Endless(), DataLoader(planted(count=100), 32, shuffle=True)])
def test_an_interrupted_run_ends_as_a_whole_one(part, monkeypatch):
    from minrank.training.run_state import RunState

    monkeypatch.setattr("minrank.data.loaders._SURVEYED_EXAMPLES", 200)
    model, data = functools.partial(Head, dropout=0.2), three(planted) | {"train": part}
    settings, count = {"trainer.checkpoint_seconds": 0}, RunState.count_steps
    whole = train(model, data, settings, out="whole")

    def dying(run, *arguments):
        if run.step == 6:
            raise KeyboardInterrupt
        count(run, *arguments)

    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        patch.setattr(RunState, "count_steps", dying)
        train(model, data, settings, out="resumed")
    resumed = train(model, data, settings, out="resumed")
    assert resumed.resumed_from == 6 and resumed.history() == whole.history()


def test_a_plain_module_trains_alike_with_a_trainer_and_without():
    model, settings = functools.partial(Head, dropout=0.2), {"trainer.gradient_clip": 0.01}
    hooked = {"trainer.callbacks": [{"_target_": "lightning.pytorch.Callback"}]}
    without, under = (train(model, planted(), settings | more) for more in ({}, hooked))
    assert without.history() == under.history()


def test_a_changed_label_or_module_makes_a_new_run():
    data = labelled()
    first = train(lambda rank: Classifier(rank), data, out="out")
    assert train(lambda rank: Classifier(rank), labelled(), out="out").run_id == first.run_id
    data.tensors[1][7] = (data.tensors[1][7] + 1) % 3
    second = train(lambda rank: Classifier(rank), data, out="out")
    assert "because the data have changed" in str(minrank.load_sweep("out"))
    third = train(lambda rank: Classifier(rank, 4), data, out="out")
    assert [run.run_id for run in minrank.load_sweep("out").runs] == [third.run_id]
    with pytest.raises(MinrankError, match="has changed"):
        minrank.load_model(second)
    assert minrank.load_model(second, model=Classifier).out.out_features == 3


def test_a_checkpoint_cannot_have_a_librarys_function_called():
    run = train()
    stored = torch.load(run.checkpoint)
    stored["settings"] |= {"model._target_": "torch.manual_seed", "model._code_": None}
    torch.save(stored, "other.pt")
    with pytest.raises(MinrankError, match="if you trust it"):
        minrank.load_model("other.pt")


def test_the_command_line_names_them_all_and_skips_rejected_ranks(cli, monkeypatch):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/even.yaml").write_text("_target_: even_heads.make\nclasses: 3\n")
    Path("mine/even_heads.py").write_text(
        "from own_modules import Classifier\n"
        "def make(size, classes):\n    assert size % 2 == 0\n    return Classifier(size, classes)\n"
    )
    monkeypatch.setattr("sys.path", [*sys.path])
    keys = ["model=even", "task=loaders", "task.data=own_modules.labelled", "task.metric=auroc"]
    keys += ["rank=1,2,3,4", "trainer.max_epochs=3", "logger=csv", "out=out"]
    code, out, err = cli("train", "-m", "--config-dir", "mine", *keys)
    assert code == 0, err
    assert "Skipped: the model does not take ranks 1 and 3." in out and "vmap" not in err
    assert json.loads(Path("out/summary.json").read_text())["runs"] == 2


def test_any_argument_can_be_searched_with_arrays_that_stay_as_they_are():
    def model(hidden=3):
        return nn.Sequential(nn.Flatten(), nn.Linear(4, hidden), nn.Linear(hidden, 4))

    x = np.random.default_rng(0).normal(size=(400, 1, 2, 2))
    y = x.reshape(400, 4) * [1, 1, 0, 0]
    settings = {"find.key": "model.hidden", "find.seeds": 2, "optimizer.lr": 0.05}
    settings["trainer.max_steps"] = 100
    found = minrank.find(model=model, data=(x, y), settings=settings, launcher="basic", **QUIET)
    assert found.plausible_ranks == [2, 2]


def test_own_modules_and_built_in_ones_take_each_others_data():
    on_teacher = minrank.train(
        model=functools.partial(Head, width=16), rank=2, settings=BRIEF, **QUIET
    )
    assert on_teacher.status == "ok" and type(minrank.load_model(on_teacher)) is Head
    data = three()
    run, (x, y) = train("softmax", data, metric="accuracy"), data["test"].tensors
    expected = (minrank.load_model(run).predict(x) == y.numpy()).mean()
    assert run.metrics["accuracy"] == pytest.approx(expected)


SHARED = Classifier(2)


def never(rank):
    assert rank < 0, "no such size"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model": never}, r"Every rank from 1 to 4 is rejected.*no such size"),
        ({"model": lambda rank: Classifier(2)}, "ignores the size"),
        ({"model": lambda rank: SHARED}, "same weights each time"),
        ({"model": SHARED}, "a module of one size"),
        (
            {"model": lambda rank: Head(rank, 7)},
            r"float32\[32, 5, 6\].*own_modules.py:\d+: scores =",
        ),
        ({"model": Head}, r"float32\[32, 5, 6\], does not fit the target, int64\[32\]"),
        ({"metric": lambda p, y: p @ y}, r"metric cannot take.*int64\[.*test_own_modules.py:\d+"),
        ({"metric": lambda p, y: float("nan")}, "is NaN"),
        ({"loss": lambda p, y: (p.argmax(1) != y).float().mean()}, "no gradient"),
        ({"data": TensorDataset(torch.randn(50, 5, 6))}, "no tensor of targets"),
        (
            {"data": DataLoader(labelled(), 8), "settings": {"trainer.batch_size": 4}},
            "batches of 8",
        ),
        ({"settings": {"model.clases": 3}}, "Unknown key model.clases"),
        ({"launcher": "slurm"}, "cannot import"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(given, message):
    settings = {"find.max_rank": 4} | given.get("settings", {})
    arguments = {"model": Classifier, "data": labelled(), "out": "out"} | given
    with pytest.raises(MinrankError, match=message):
        minrank.find(**(arguments | QUIET | {"settings": settings}))
    assert not Path("out").exists()


@pytest.mark.parametrize("name", ["encoder", "vit", "nanogpt"])
def test_the_examples_of_the_docs_run(name, monkeypatch):
    def brief(settings=None, **given):
        settings = {"find.max_rank": 8 if settings else 2} | (settings or {})
        settings |= {"find.seeds": 1, "trainer.max_steps": 6}
        return find(settings=settings, launcher="basic", **given, **QUIET)

    find, file = minrank.find, Path(__file__).parents[2] / f"docs/examples/own_module/{name}.py"
    monkeypatch.setattr(minrank, "find", brief)
    monkeypatch.setattr("minrank.training.baselines._ROUNDS", 1)
    found = runpy.run_path(str(file), run_name="__main__")["found"]
    assert found.complete and {run.status for run in found.runs} == {"ok"}
    assert found.verdicts[0].baselines["constant"] and found.runs[0].state_size
    assert found.verdicts[0].skipped_ranks == ([1, 2, 3, 5, 6, 7] if name == "nanogpt" else [])


def test_a_module_is_searched_on_a_built_in_task_with_a_target():
    settings = {"task.dim": 6, "task.true_rank": 1, "find.max_rank": 2, "find.seeds": 1}
    settings |= {"optimizer.lr": 0.05, "trainer.max_steps": 200}
    found = minrank.find(model=Head, settings=settings, launcher="basic", **QUIET)
    assert found.smallest_solving_rank == 1
