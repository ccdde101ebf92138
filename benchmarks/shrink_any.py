"""What narrowing the heads of a trained model costs. It needs `pip install torch-pruning`.

python benchmarks/shrink_any.py classifier sst2.csv   accuracy and speed, beside Torch-Pruning
                                                      (add `ours` or `pruning` for one of them)
python benchmarks/shrink_any.py embeddings sst2.csv   the cosine to the original's embeddings
python benchmarks/shrink_any.py speed sst2.csv        the classifier's speed alone
python benchmarks/shrink_any.py memory                peak memory against the size of the data

The table has the columns text, label (negative or positive) and split. Every truncation is fitted on
512 training sentences without their labels, and measured on the validation sentences.
"""

import copy
import csv
import random
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import minrank
from minrank.data.metrics import Metric
from minrank.pretrained.job import StageBar
from minrank.shrink.fit import Stages
from minrank.shrink.modules.batches import BatchSet
from minrank.shrink.modules.fit import HeadFit
from minrank.shrink.modules.measure import Truncations
from minrank.shrink.modules.model import TrainedModule, weights_of
from minrank.shrink.modules.scores import Scorer

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
Batch = dict[str, Tensor]


def batches(name: str, table: str, split: str, most: int | None = None) -> list[Batch]:
    from transformers import AutoTokenizer

    with Path(table).open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == split]
    rows = sorted(random.Random(0).sample(rows, most or len(rows)), key=lambda r: len(r["text"]))
    tokenizer, found = AutoTokenizer.from_pretrained(name), []
    for start in range(0, len(rows), 16):
        own = rows[start : start + 16]
        batch = tokenizer([row["text"] for row in own], padding=True, return_tensors="pt")
        labels = torch.tensor([int(row["label"] == "positive") for row in own])
        found.append(
            {key: batch[key] for key in ("input_ids", "attention_mask")} | {"labels": labels}
        )
    return found


def unlabelled(batch: Batch) -> Batch:
    return {key: x for key, x in batch.items() if key != "labels"}


def prepared(
    module: nn.Module, train: list[Batch], test: list[Batch], metric: Metric | None, folder: Path
) -> tuple[Truncations, BatchSet]:
    """Return what `shrink_model` works with, so that every size shares one fit."""
    model, store = TrainedModule(module.eval(), train[0], "model"), TemporaryFile()  # noqa: SIM115
    model.check([model.read(train[0])[0]])
    sets = BatchSet("train", store), BatchSet("test", store)
    for split, own in zip(sets, (map(unlabelled, train), test), strict=True):
        for batch in own:
            split.add(*model.read(batch))
    stages, bar, has_logits = Stages(folder, print), StageBar(False), metric is not None
    fit = HeadFit(model, sets[0], has_logits, 0, stages, bar)
    return Truncations(fit, Scorer(model, has_logits, metric, stages, bar), sets[0]), sets[1]


def speedup(original: Callable[..., Any], saved: Callable[..., Any], test: list[Batch]) -> float:
    """Return the ratio of CPU times on three batches, each at its quickest of three turns."""
    totals = [0.0, 0.0]
    for batch in map(unlabelled, (test[len(test) * at // 4] for at in (1, 2, 3))):
        times: list[list[float]] = [[], []]
        for _ in range(3):
            for forward, own in zip((original, saved), times, strict=True):
                started = time.process_time()
                forward(**batch)
                own.append(time.process_time() - started)
        totals = [total + min(own) for total, own in zip(totals, times, strict=True)]
    return totals[0] / totals[1]


def show(name: str, row: dict[str, Any], *more: object) -> None:
    keys = ("original", "value", "increase", "standard_error", "moved", "agreement", "cosine")
    print(name, *(f"{key}={row[key]:.4f}" for key in keys if key in row), *more, flush=True)


def sizes_of(
    module: nn.Module,
    train: list[Batch],
    test: list[Batch],
    metric: Metric | None,
    sizes: list[int],
) -> None:
    """Measure one size for all, saved and read back, and then as many weights shared by layer."""
    with TemporaryDirectory() as folder:
        own, split = prepared(module, train, test, metric, Path(folder))
        for size in sizes:
            saved: Any = own.model.exported.save(
                own.build(own.uniform(size)), Path(folder, "m.pt2")
            )  # type: ignore[arg-type]
            row = own.scorer.row(size, lambda saved=saved: saved, split)  # type: ignore[misc]
            speed = speedup(module, saved.model, test)
            show(
                f"size {size}", row, f"weights={weights_of(saved)['parameters']} speed={speed:.2f}"
            )
        for size in sizes:
            allotted = own.allotted(size * len(own.full))
            weights = weights_of(own.build(allotted))["parameters"]
            show(f"by layer {allotted}", own.row(allotted, split), f"weights={weights}")


def pruned(model: Any, size: int, criterion: str, example: Batch) -> Any:
    """Return a copy with each head's least important channels removed. The scores keep their scale."""
    import torch_pruning as tp

    small = copy.deepcopy(model)
    for weight, own in zip(small.parameters(), model.parameters(), strict=True):
        weight.grad = own.grad
    layers = [layer.attention for layer in small.distilbert.transformer.layer]
    inner = [part for own in layers for part in (own.q_lin, own.k_lin, own.v_lin)]
    kind = {
        "magnitude": tp.importance.GroupMagnitudeImportance,
        "taylor": tp.importance.GroupTaylorImportance,
    }
    with torch.enable_grad():
        tp.pruner.BasePruner(
            small,
            unlabelled(example),
            importance=kind[criterion](),
            pruning_ratio=0,
            pruning_ratio_dict=dict.fromkeys(inner, 1 - size / 64),
            num_heads=dict.fromkeys(inner, 12),
            prune_head_dims=True,
            prune_num_heads=False,
            output_transform=lambda output: output.logits.sum(),
        ).step()
    for own in layers:
        own.attention_head_size = size
    return small


@torch.no_grad()
def classifier(table: str) -> None:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    train, test = batches(CLASSIFIER, table, "train", 512), batches(CLASSIFIER, table, "validation")
    print(f"original weights={model.num_parameters()}")
    if "pruning" not in sys.argv:
        sizes_of(model, train, test, Metric.of("accuracy"), [16, 8])
    if "ours" in sys.argv:
        return
    with torch.enable_grad():
        for batch in train:
            model(**batch).loss.backward()
    for size in (16, 8):
        for criterion in ("magnitude", "taylor"):
            small = pruned(model, size, criterion, train[0])
            right = torch.cat(
                [small(**unlabelled(b)).logits.argmax(-1) == b["labels"] for b in test]
            )
            accuracy, weights = right.double().mean(), small.num_parameters()
            print(
                f"Torch-Pruning {criterion} {size} value={accuracy:.4f} weights={weights}",
                flush=True,
            )


@torch.no_grad()
def speed(table: str) -> None:
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(CLASSIFIER)
    train, test = batches(CLASSIFIER, table, "train", 32), batches(CLASSIFIER, table, "validation")
    with TemporaryDirectory() as folder:
        own, _ = prepared(model, train, [], Metric.of("accuracy"), Path(folder))
        for size in (16, 8):
            saved: Any = own.model.exported.save(
                own.build(own.uniform(size)), Path(folder, "m.pt2")
            )  # type: ignore[arg-type]
            print(f"size {size} speed={speedup(model, saved.model, test):.2f}")


class Embedder(nn.Module):
    """The mean over real tokens, normalised, as sentence-transformers computes it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
        return nn.functional.normalize((tokens * attention_mask[..., None]).sum(1))


@torch.no_grad()
def embeddings(table: str) -> None:
    from transformers import AutoModel

    model = Embedder(AutoModel.from_pretrained(EMBEDDER, add_pooling_layer=False))
    train, test = batches(EMBEDDER, table, "train", 512), batches(EMBEDDER, table, "validation")
    print(f"original weights={weights_of(model)['parameters']}")
    sizes_of(model, train, test, None, [16, 8])


class Noise(Dataset[Tensor]):
    """Each example takes 256 kB."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Tensor:
        return torch.randn(16, 4096, generator=torch.Generator().manual_seed(index))


def memory(count: str = "") -> None:
    """Fit and test on every example, with no limit on their number."""
    if not count:
        for own in (2000, 8000):
            subprocess.run([sys.executable, __file__, "memory", str(own)], check=True)
        return
    layer = nn.TransformerEncoderLayer(32, 4, 32, batch_first=True)
    module, loader = nn.Sequential(nn.Linear(4096, 32), layer), DataLoader(Noise(int(count)), 64)
    with TemporaryDirectory() as out:
        options: dict[str, Any] = {
            "train_examples": None,
            "test_examples": None,
            "curve": [],
            "progress": False,
        }
        minrank.shrink_model(module, data=loader, rank=4, out=out, logger="csv", **options)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{int(count) / 4:,.0f} MB of data: peak {peak:,.0f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    commands = {own.__name__: own for own in (classifier, embeddings, speed, memory)}
    commands[sys.argv[1]](*sys.argv[2:3])  # type: ignore[operator]
