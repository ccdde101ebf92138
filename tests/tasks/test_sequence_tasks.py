"""The generated token tasks, against their definitions."""

import hashlib
import itertools
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import QUICK

import minrank
from minrank.signature import IGNORED
from minrank.tasks.group import multiplication_table

TASKS = [minrank.Parity, minrank.Group, minrank.Recall, minrank.SelectiveCopy, minrank.Mqar]


def sequences(task):
    for split in task.splits:
        yield from zip(split["x"].tolist(), split["y"].tolist(), strict=True)


@pytest.mark.quick
def test_parity_counts_ones():
    for split in minrank.Parity(test_seq_len=40).splits:
        assert torch.equal(split["y"], split["x"].cumsum(1) % 2)
        assert split["x"].float().mean() == pytest.approx(0.5, abs=0.02)


@pytest.mark.quick
@pytest.mark.parametrize("n", [3, 4, 5])
def test_a_label_is_where_the_permutations_leave_things(n):
    elements = list(itertools.permutations(range(n)))
    for x, y in sequences(minrank.Group(group=f"S{n}", train_size=20, held_out_size=5)):
        places = range(n)
        for token, label in zip(x, y, strict=True):
            places = tuple(elements[token][place] for place in places)
            assert places == elements[label]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "order", "abelian"), [("Z7", 7, True), ("a3", 3, True), ("A_5", 60, False)]
)
def test_tables_are_groups(name, order, abelian):
    table = multiplication_table(name)
    assert (np.sort(table) == np.arange(order)).all()
    assert (table[table] == table[:, table]).all()
    assert (table == table.T).all() == abelian


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["plain", "noisy", "fuzzy"])
@pytest.mark.parametrize("length", [9, 40])
def test_recall_scores_just_the_values_of_keys_seen_before(kind, length):
    task = minrank.Recall(kind=kind, seq_len=length, vocab_size=10, train_size=300)
    sizes = set()
    for x, y in sequences(task):
        known, expected = {}, []
        runs = [(part, tuple(run)) for part, run in itertools.groupby(x, lambda t: min(t // 5, 2))]
        for (part, key), (_, value) in zip([(None, ()), *runs], runs, strict=False):
            if part == 0 and key in known:
                assert known[key][: len(value)] == value
                assert known[key] == value or len(expected) + len(value) == length
                expected += value
            else:
                expected += [IGNORED] * len(value)
            if part == 0:
                known.setdefault(key, value)
                sizes |= {len(key), len(value)}
        assert y[:-1] == expected[1:]
    assert sizes == ({1, 2, 3} if kind == "fuzzy" else {1})
    noise = (task.splits[0]["x"] >= 10).float().mean()
    assert noise == pytest.approx(0.2 if kind == "noisy" else 0, abs=0.03)
    assert task.signature.input_size == task.splits[0]["x"].max() + 1


@pytest.mark.quick
def test_selective_copy_asks_for_the_tokens_in_order():
    task = minrank.SelectiveCopy(copies=4, test_seq_len=9, train_size=300)
    for x, y in sequences(task):
        assert x[-5:] == [1, 0, 0, 0, 0]
        assert y == [IGNORED] * (len(x) - 4) + [token for token in x[:-5] if token]
    assert (task.splits[0]["x"][:, :-5] > 1).float().mean(0) == pytest.approx(4 / 11, abs=0.1)


@pytest.mark.parametrize("cls", TASKS)
def test_only_training_is_at_the_training_length(cls):
    task, plain = cls(seq_len=16, test_seq_len=65), cls(seq_len=16)
    parts = [*task.train_validation_test(0.1), task.fresh_draw(500)]
    assert [part["x"].shape[1] for part in parts] == [16, 65, 65, 65]
    assert len({tuple(part["x"][0].tolist()) for part in parts}) == 4
    assert torch.equal(task.fresh_draw(500)["y"], parts[3]["y"])
    assert torch.equal(task.splits[0]["x"], plain.splits[0]["x"])
    assert (task.signature.test_seq_len, plain.signature.test_seq_len) == (65, None)


@pytest.mark.parametrize(
    ("cls", "sizes"),
    [
        (minrank.Mqar, {"vocab_size": 8192, "pairs": 16}),
        (minrank.Recall, {"kind": "noisy"}),
        (minrank.Recall, {"kind": "fuzzy", "vocab_size": 512}),
        (minrank.SelectiveCopy, {}),
        (minrank.Parity, {}),
    ],
)
def test_drawing_takes_about_the_memory_that_is_stated(cls, sizes):
    task = cls(seq_len=256, train_size=1000, held_out_size=100, **sizes)
    tracemalloc.start()
    task.generate()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 1 <= task.memory() / peak <= 2.5


def test_mqar_draws_what_release_6b0d0fe_drew():
    splits = minrank.Mqar(vocab_size=1001, train_size=2500, seed=3).splits
    data = b"".join(split[key].numpy().tobytes() for split in splits for key in "xy")
    assert hashlib.sha256(data).hexdigest()[:16] == "e567eaa80499c339"


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("task=group task.group=S9", "S2 to S6"),
        ("task=recall task.noise=0.5", "set task.kind=noisy"),
        ("task=recall task.test_seq_len=2", "task.test_seq_len=2"),
        ("task=selective_copy task.copies=8", "17 or more"),
        ("task=mqar task.test_seq_len=8", "16 or more"),
        ("task=parity task.test_seq_len=64", "Set model.positions=none"),
        ("task=parity task.test_seq_len=10000000000", "GB of memory"),
    ],
)
def test_bad_sizes_name_their_key(cli, arguments, cause):
    code, _, error = cli("train", *arguments.split(), *QUICK)
    assert (code, cause in error) == (2, True), error
