"""Users' datasets and loaders as parts, their batches, and metrics."""

from itertools import islice

import lightning
import numpy as np
import pytest
import torch
import torchmetrics
from sklearn import metrics as sklearn
from torch import nn
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
    WeightedRandomSampler,
    random_split,
)

from minrank import MinrankError
from minrank.data.batches import call, logits
from minrank.data.loaders import Part, given_parts, three_parts
from minrank.data.metrics import Metric, joined, usual_losses

pytestmark = pytest.mark.quick


def numbered(count, start=0):
    return TensorDataset(
        torch.arange(start, start + count)[:, None].float(), torch.arange(count) % 2
    )


def seen(batches):
    return [int(number) for x, _ in batches for number in x[:, 0]]


class Noise(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ((torch.randn(3), np.random.randint(2)) for _ in range(self.count))


def test_carved_parts_hold_each_row_once_and_keep_the_collate_function():
    def collate(examples):
        return -torch.stack([x for x, _ in examples]), torch.stack([y for _, y in examples])

    parts = three_parts(given_parts(DataLoader(numbered(100), 6, True, collate_fn=collate)))
    assert sorted(number for part in parts for number in seen(part)) == list(range(-99, 1))
    assert [part.examples for part in parts] == [64, 16, 20]


def test_sliding_windows_share_no_position_across_parts():
    series = torch.randn(1000, generator=torch.Generator().manual_seed(0))
    windows = series.unfold(0, 12, 2)
    parts = three_parts(given_parts(TensorDataset(windows[:, :-1], windows[:, -1])))
    values = [{v for x, y in part for v in [*x.flatten().tolist(), *y.tolist()]} for part in parts]
    assert len(set.union(*values)) == sum(map(len, values))
    assert parts[2].groups(99).max() < 20


@pytest.mark.parametrize(
    "make",
    [
        lambda: numbered(20),
        lambda: Noise(20),
        lambda: DataLoader(numbered(20), 8, True, generator=torch.Generator()),
        lambda: DataLoader(numbered(20), 8, sampler=WeightedRandomSampler(torch.ones(20), 20)),
    ],
)
def test_batches_depend_only_on_the_seed_and_their_place(make):
    part, before = Part.of(make(), batch_size=8), torch.get_rng_state()

    def drawn(seed, start):
        return torch.cat([x for x, _ in islice(part.endless(seed, start), 9 - start)][-4:])

    assert torch.equal(drawn(0, 0), drawn(0, 5))
    assert not torch.equal(drawn(0, 0), drawn(1, 0))
    assert torch.equal(before, torch.get_rng_state())


def test_a_datamodules_unseeded_split_is_always_the_same():
    class Data(lightning.LightningDataModule):
        def setup(self, stage):
            self.parts = random_split(numbered(50), [30, 20])

        def train_dataloader(self):
            return DataLoader(self.parts[0], 4)

        def test_dataloader(self):
            return DataLoader(self.parts[1], 4)

    first, second = ([seen(part) for part in three_parts(given_parts(Data()))] for _ in range(2))
    assert first == second
    assert sorted(sum(first, [])) == list(range(50))  # noqa: RUF017


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train": numbered(50), "test": numbered(50)}, "test part is the training part"),
        ({"train": numbered(50), "test": numbered(10, 20)}, "test part is the training part"),
        ({"train": DataLoader(numbered(3), 8, drop_last=True)}, "train part is empty"),
        ({"train": numbered(50), "test": numbered(0)}, "test part is empty"),
        ({"train": numbered(50), "tset": numbered(5)}, "has the parts train, tset"),
        (Noise(50), "none can be carved"),
        (iter([]), "only once"),
    ],
)
def test_unusable_data_are_refused(data, message):
    with pytest.raises(MinrankError, match=message):
        three_parts(given_parts(data))


def test_a_dict_goes_to_the_model_by_name():
    class Net(nn.Module):
        def forward(self, b, a, labels=None):
            return {"logits": a - b if labels is None else labels}

    batch = {"a": torch.tensor([3]), "b": torch.tensor([1]), "labels": torch.tensor([7])}
    assert logits(call(Net(), batch)) == 2
    assert logits(call(Net(), batch, with_target=True)) == 7


def scored(count=300):
    generator = torch.Generator().manual_seed(0)
    y = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 3, generator=generator) + nn.functional.one_hot(y), y


def test_named_metrics_agree_with_scikit_learn():
    prediction, y = scored()
    expected = {
        "accuracy": sklearn.accuracy_score(y, prediction.argmax(1)),
        "f1": sklearn.f1_score(y, prediction.argmax(1), average="macro"),
        "auroc": sklearn.roc_auc_score(y, prediction.double().softmax(1), multi_class="ovr"),
    }
    for name, value in expected.items():
        assert Metric.of(name)(prediction, y) == pytest.approx(value, abs=1e-6)
    own = Metric.of(torchmetrics.F1Score("multiclass", num_classes=3, average="macro"))
    assert own.higher_is_better
    assert own(prediction.view(30, 10, 3), y.view(30, 10)) == pytest.approx(expected["f1"])


@pytest.mark.parametrize("padding", [0, 5000])
def test_resamples_have_the_binomial_spread(padding):
    prediction, y = scored(1000)
    prediction = nn.functional.pad(prediction, (0, padding), value=-99)
    metric = Metric.of(lambda own, y: (own[:, :3].argmax(1) == y).float().mean())
    value = metric(prediction, y)
    expected = (value * (1 - value) / 1000) ** 0.5
    assert metric.resamples(prediction, y).std() == pytest.approx(expected, rel=0.15)


def test_a_functions_direction_is_found_out():
    prediction, y = scored()
    right = Metric.of(lambda own, y: (own.argmax(1) == y).float().mean())
    assert right.directed(prediction, y).higher_is_better is True
    assert Metric.of(nn.functional.cross_entropy).directed(prediction, y).higher_is_better is False
    with pytest.raises(MinrankError, match="higher_is_better"):
        Metric.of(lambda own, y: 1.0).directed(prediction, y)


def test_the_usual_loss_never_broadcasts():
    y = torch.arange(4.0)
    assert usual_losses(y[:, None], y).sum() == 0
    with pytest.raises(MinrankError, match=r"float32\[4, 4\]"):
        usual_losses(y.expand(4, 4), y)


def test_batches_of_unequal_length_are_joined_without_padding():
    pairs = [(torch.zeros(2, n, 5), torch.zeros(2, n).long()) for n in (1, 3)]
    prediction, y, examples = joined(pairs)
    assert (prediction.shape, y.shape) == ((8, 1, 5), (8, 1))
    assert examples.tolist() == [0, 1, 2, 2, 2, 3, 3, 3]


def test_one_edit_to_a_large_tensor_dataset_changes_its_digest(monkeypatch):
    monkeypatch.setattr("minrank.data.loaders._SURVEYED_EXAMPLES", 32)
    x, y = torch.arange(400.0).view(200, 2), torch.zeros(200)
    digests = set()
    for row in (0, 1, 2, 3, 3):
        part = Part.of(
            torch.utils.data.Subset(
                TensorDataset(x, y.index_fill(0, torch.tensor(row), 1)), range(150)
            )
        )
        assert part.is_hashed_whole and not part.survey.is_whole
        digests.add(part.digest)
    assert len(digests) == 4
