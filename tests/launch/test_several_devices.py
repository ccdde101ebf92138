"""One run over several processes gives what one process gives, and survives their ends."""

import ipaddress
import multiprocessing
import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from helpers import QUICK, assert_same_runs, sweep
from lightning import LightningModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import minrank
from minrank.errors import MinrankError
from minrank.training.devices import cores

pytestmark = pytest.mark.skipif(cores() < 2, reason="needs two cores")
SHORT = {"trainer.eval_every": 4, "trainer.early_stop": False, "trainer.accelerator": "cpu"}
TWO = {"trainer.devices": 2}


def runs(out, settings=(), **arguments):
    return sweep(out, 8, SHORT | dict(settings), **{"rank": [4]} | arguments).runs


def files(run):
    return sorted(str(path.relative_to(run.folder)) for path in run.folder.rglob("*"))


class Tagger(nn.Module):
    def __init__(self, rank, batch_first=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 2 * rank), nn.Linear(2 * rank, 3)
        self.attention = nn.MultiheadAttention(2 * rank, 2, batch_first=batch_first)
        self.unused = nn.Linear(2, 2)

    def forward(self, input_ids):
        h = self.embed(input_ids)
        return self.head(h + self.attention(h, h, h)[0])


class OwnSteps(LightningModule):
    def __init__(self, rank):
        super().__init__()
        self.net = Tagger(rank)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]).transpose(1, 2), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


def tagged(sizes=(25, 20, 20), collate=None):
    """Sequences with few and with many labels. The last training batch has one, or as `sizes` say."""
    draws = torch.Generator().manual_seed(0)
    x = torch.randint(9, (sum(sizes), 6), generator=draws)
    is_scored = torch.arange(6) <= torch.randint(6, (len(x), 1), generator=draws)
    parts = zip(x.split(sizes), (x % 3).where(is_scored, -100).split(sizes), strict=True)
    loaders = [DataLoader(TensorDataset(*own), 8, collate_fn=collate) for own in parts]
    return dict(zip(("train", "validation", "test"), loaders, strict=True))


def as_dict(rows):
    x, y = torch.utils.data.default_collate(rows)
    return {"input_ids": x, "labels": y}


def by_class(prediction, target):
    weights = torch.tensor([1.0, 5.0, 0.2])
    return nn.functional.cross_entropy(prediction.flatten(0, 1), target.flatten(), weights)


SGD = {"optimizer": "sgd"}  # Adam would hide a wrong scale of the gradients.
CASES = {
    "accumulated, with a test set": lambda: {
        "model": "gla",
        "task": "mqar",
        "settings": SGD | {"trainer.accumulate_grad_batches": 2, "trainer.validation": 0.2},
    },
    "an objective that is no mean": lambda: {
        "model": "kernel",
        "task": "min_ip",
        "settings": SGD | {"optimizer.lr": 0.01},
    },
    "a module on dicts": lambda: {
        "model": Tagger,
        "data": tagged(collate=as_dict),
        "settings": SGD,
    },
    "a loss that is no mean": lambda: {
        "model": Tagger,
        "data": tagged((27, 20, 20)),
        "loss": by_class,
        "settings": SGD,
    },
    "a LightningModule": lambda: {"model": OwnSteps, "data": tagged((27, 20, 20))},
    "transformers": lambda: {
        "model": "transformers",
        "task": "text",
        "settings": {"task.path": __file__, "seq_len": 8, "model.config.num_hidden_layers": 1},
    },
}


@pytest.mark.parametrize("case", CASES)
def test_two_processes_train_as_one(case, capfd):
    arguments = CASES[case]()
    settings = arguments.pop("settings", {})
    (one,), (two,) = runs("one", settings, **arguments), runs("two", settings | TWO, **arguments)
    assert_same_runs([one], [two])
    assert (one.device, two.device, files(one)) == ("cpu", "2 x cpu", files(two))
    assert two.metrics == pytest.approx(one.metrics, rel=1e-3)
    scores = [minrank.store.run.RunFolder(run.folder).read_scores() for run in (one, two)]
    torch.testing.assert_close(*scores, rtol=1e-3, atol=1e-4)
    assert "Warning" not in capfd.readouterr().err


class Mishap(minrank.SoftmaxAttention):
    """At step 5, the process that $MISHAP names does as it says."""

    def on_train_batch_start(self, batch, index):
        what, _, rank = os.environ.get("MISHAP", "").partition(" ")
        if self.global_step != 5 or rank != str(self.global_rank):
            return
        if what == "raise":
            raise ValueError("a bad batch")
        if what == "listen":
            sockets = psutil.Process().net_connections()
            Path("addresses").write_text(" ".join(own.laddr.ip for own in sockets))
        else:
            os.kill(os.getpid(), signal.Signals[what])


@pytest.mark.parametrize(
    ("mishap", "cause", "then"),
    [
        ("SIGKILL 1", "its process 2 of 2 was killed by SIGKILL", TWO),
        ("SIGKILL 0", "its process 1 of 2 was killed by SIGKILL", {}),
        ("raise 1", "ValueError: a bad batch", {}),
        ("SIGTERM 1", None, {}),
    ],
)
def test_a_run_resumes_after_one_process_ends(monkeypatch, mishap, cause, then):
    often = {"trainer.checkpoint_seconds": 0 if cause else 1000}
    monkeypatch.setenv("MISHAP", mishap)
    ended = runs("out", often | TWO, model=Mishap)
    assert [run.cause[: len(cause)] for run in ended] == ([cause] if cause else [])
    assert not [own for own in multiprocessing.active_children() if own.name.startswith("Fork")]
    monkeypatch.delenv("MISHAP")
    resumed = runs("out", then, model=Mishap)
    assert resumed[0].resumed_from in (4, 5, 6)
    assert_same_runs(resumed, runs("one", model=Mishap))


def test_the_processes_listen_on_loopback_only(monkeypatch):
    monkeypatch.setenv("MISHAP", "listen 0")
    runs("out", TWO, model=Mishap)
    addresses = Path("addresses").read_text().split()
    assert addresses
    assert all(ipaddress.ip_address(own).is_loopback for own in addresses)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trainer.devices=2", "trainer.batch_size=7"], "does not divide over 2 devices"),
        (["trainer.devices=4096"], "cores here"),
        (["trainer.devices=[0,1]", "trainer=cpu"], "names CUDA GPUs"),
        (["trainer.devices=0"], "trainer.devices=0 is not valid"),
        (["trainer.num_nodes=2"], "hydra/launcher=slurm"),
        (["trainer.strategy=fsdp"], "'ddp'"),
        (["trainer.devices=2", "trainer.precision=16-true"], "one device only"),
        (["-m", "trainer.devices=1,2"], "are the same run"),
    ],
)
def test_what_cannot_work_is_refused_before_training(cli, arguments, message):
    code, _, err = cli("train", *arguments, *QUICK, "trainer.accelerator=cpu", "out=out")
    assert (code, message in err, Path("out").exists()) == (2, True, False), err


def test_batches_that_cannot_be_divided_are_refused():
    with pytest.raises(MinrankError, match="the model mixes the rows"):
        runs("out", TWO, model=lambda rank: Tagger(rank, batch_first=False), data=tagged())

    def with_a_shared_mask(rows):
        return as_dict(rows) | {"mask": torch.ones(6, 6)}

    class Masked(Tagger):
        def forward(self, input_ids, mask):
            return super().forward(input_ids)

    with pytest.raises(MinrankError, match="its arrays have 6 and 8 rows"):
        runs("out", TWO, model=Masked, data=tagged(collate=with_a_shared_mask))
    assert not Path("out").exists()
