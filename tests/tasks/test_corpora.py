"""A corpus gives the same tokens in every form, and its test set is never trained on."""

import gzip
import json
import os
import random
from pathlib import Path

import duckdb
import numpy as np
import pytest
import tokenizers
import torch
from helpers import sweep

from minrank import MinrankError, Text
from minrank.data import corpus
from minrank.data.tokenizer import Tokenizer
from minrank.tasks import text as text_task
from minrank.tasks.base import take

pytestmark = pytest.mark.quick


def documents(count=400, seed=0):
    """No word occurs twice, so a word tells where a sequence came from."""
    rng, words = random.Random(seed), iter(range(10**5 * seed, 10**6))
    return [
        " ".join(f"é{next(words):06}" for _ in range(rng.randint(1, 120))) for _ in range(count)
    ]


def write(name, docs):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".parquet" in name:
        duckdb.execute(f"COPY (SELECT 1 AS id, unnest(?) AS text) TO '{name}'", [docs])
        return name
    lines = [json.dumps({"text": doc}) for doc in docs] if ".jsonl" in name else docs
    data = "".join(f"{line}\n" for line in lines).encode()
    path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    return name


def ids(task):
    return task._corpus.ids[:].tolist()


def words(task, split):
    rows = split["x"][:].tolist()
    return {w for row in rows for w in task.tokenizer.decode(row).split() if w[1:][5:].isdigit()}


@pytest.mark.parametrize("ending", ["txt", "txt.gz", "jsonl", "jsonl.gz", "parquet"])
def test_shards_in_a_folder_or_a_pattern_are_one_text(ending):
    docs = documents()
    whole = Text(path=write("whole.txt", docs))
    for number, start in ((2, 0), (10, 200)):
        write(f"shards/part-{number}.{ending}", docs[start : start + 200])
    Path("shards/about.json").write_text("{}")
    assert "Not used: about.json" in Text(path="shards").describe()
    Path("shards/README.md").write_text("About these data")
    for path in ("shards", "shards/part-*"):
        task = Text(path=path)
        assert bytes(ids(task)) == Path("whole.txt").read_bytes()
        assert torch.equal(task.splits[1]["x"], whole.splits[1]["x"])


def test_tokens_are_those_of_the_whole_text_with_an_end_after_each_record():
    docs = documents(60)
    task = Text(path=write("a.jsonl", docs), tokenizer="bpe", vocab_size=300)
    assert [ids(task)] == task.tokenizer.encode(["".join(f"{d}\n<|endoftext|>" for d in docs)])


def test_a_record_may_hold_control_characters_as_those_from_the_web_do():
    task = Text(path=write("a.jsonl", ["a\0b\x01", *documents(20)]))
    assert task.text.startswith(b"a\0b\x01\n")


def test_a_tokenizer_that_starts_each_text_with_a_space_gains_no_tokens():
    text = Path(write("a.txt", [" ".join(documents(30))])).read_text()
    library = tokenizers.Tokenizer(tokenizers.models.BPE())
    library.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    library.pre_tokenizer = tokenizers.pre_tokenizers.Split("▁", "merged_with_next")
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=80, show_progress=False)
    library.train_from_iterator([text, "a the"], trainer)
    library.save("tokenizer.json")
    assert ids(Text(path="a.txt", tokenizer=".")) == library.encode(text).ids


def test_neither_the_model_nor_the_bpe_meets_held_out_text(monkeypatch):
    seen, of = [], Tokenizer.of
    monkeypatch.setattr(
        Tokenizer, "of", lambda name, texts=(), *size: seen.extend(texts) or of(name, texts, *size)
    )
    monkeypatch.setattr(text_task, "_ENOUGH_SEQUENCES", 1)
    task = Text(path=write("a.txt", documents(seed=1)), tokenizer="bpe", vocab_size=300)
    train, validation, test = (words(task, part) for part in task.train_validation_test(0.1))
    assert min(len(validation), len(test)) > 1000
    assert not validation & test
    assert not (train | set("".join(seen).split())) & (validation | test)
    # Another tokenizer is tested on the same blocks, but for the ends of their sequences.
    other = Text(path="a.txt")
    assert len(words(other, other.splits[1]) & test) > 0.85 * len(test)
    assert not words(other, other.splits[1]) & train


def test_the_test_set_grows_as_the_tolerance_shrinks():
    write("a.txt", documents(4000))
    usual, strict, chosen = (
        Text(path="a.txt", held_out=0.5, **keys).splits[1]["y"].numel()
        for keys in ({}, {"tolerance": 0.016}, {"test_characters": 50_000})
    )
    assert 500_000 < usual < 600_000
    assert strict / usual == pytest.approx((0.02 / 0.016) ** 2, rel=0.05)
    assert 45_000 < chosen < 60_000


def test_a_corpus_too_large_to_load_gives_the_same_sequences(monkeypatch):
    keys = {"path": write("a.txt", documents()), "tokenizer": "bpe", "vocab_size": 300}
    loaded = Text(**keys).splits[0]
    monkeypatch.setattr(text_task, "_MOST_LOADED_TOKENS", 0)
    mapped, rows = Text(**keys).splits[0], torch.tensor([0, 777, len(loaded["x"]) - 1])
    assert not isinstance(mapped["x"], torch.Tensor)
    assert mapped["x"].shape == loaded["x"].shape
    torch.testing.assert_close(take(mapped, rows), take(loaded, rows))
    settings = {f"task.{key}": value for key, value in keys.items()} | {
        "model.width": 8,
        "task.target_loss": 1,
    }
    (run,) = sweep(model="lm", task="text", rank=2, steps=2, settings=settings).runs
    assert run.status == "ok"


def test_it_is_tokenised_once_and_again_only_if_the_text_or_the_cache_changes(monkeypatch):
    calls, encode = [], corpus._encode
    monkeypatch.setattr(corpus, "_encode", lambda *given: calls.append(1) or encode(*given))
    keys = {"path": write("a.txt", documents(50, seed=2)), "tokenizer": "bpe"}
    first = ids(task := Text(**keys))
    assert (ids(Text(**keys)), len(calls)) == (first, 1)
    os.truncate(task._corpus.ids.path, 100)
    assert (ids(Text(**keys)), len(calls)) == (first, 2)
    write("a.txt", documents(50, seed=3))
    assert ids(Text(**keys)) != first


def test_a_nanogpt_folder_trains_on_train_and_tests_on_val():
    train, test = np.random.default_rng(0).integers(1000, size=(2, 6500), dtype=np.uint16)
    write("data/input.txt", ["not read"])
    train.tofile("data/train.bin")
    test.tofile("data/val.bin")
    task = Text(path="data", vocab_size=1024)
    assert (ids(task), task.signature.input_size) == (train.tolist(), 1024)
    assert task.splits[1]["y"].tolist() == test.reshape(100, 65)[:, 1:].tolist()
    header = np.array([20240520, 1, len(train), *[0] * 253], "<i4")
    Path("shard.bin").write_bytes(header.tobytes() + train.tobytes())
    assert ids(Text(path="shard.bin")) == train.tolist()


def test_a_test_file_inside_the_folder_is_not_trained_on():
    docs = documents(60)
    write("all/a.txt", docs[:30])
    task = Text(path="all", test_path=write("all/b.txt", docs[30:]))
    assert bytes(ids(task)) == Path("all/a.txt").read_bytes()


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"path": "a.bin", "vocab_size": 900}, "token 999, which is past the vocabulary of 900"),
        ({"path": "a.bin", "tokenizer": "bytes"}, "past the vocabulary of 256"),
        ({"path": "a.bin", "tokenizer": "bpe"}, "trains on text"),
        ({"path": "a.bin", "test_path": "a.txt"}, "needs the task.tokenizer"),
        ({"path": "wide.bin"}, "16-bit"),
        ({"path": "a.*"}, "both .bin files and texts"),
        ({"path": "a.txt", "test_path": "a.txt"}, "the text that is trained on"),
        ({"path": "a.txt", "test_path": "a.jsonl"}, "the text that is trained on"),
        ({"path": "a.txt", "test_path": "short.txt"}, "short.txt is too short"),
        ({"path": "a.txt", "test_path": "short.txt", "held_out": 0.2}, "does nothing"),
        ({"path": "a.txt", "vocab_size": 300}, "is for task.tokenizer=bpe"),
        ({"path": "a.parquet", "text_column": "body"}, "columns of text: text"),
        ({"path": "empty"}, "no .txt"),
    ],
)
def test_bad_corpora_are_refused(keys, cause):
    for ending in ("txt", "jsonl", "parquet"):
        write(f"a.{ending}", documents(20))
    write("short.txt", ["a few words"])
    np.arange(1000, dtype=np.uint16).tofile("a.bin")
    np.arange(1000, dtype=np.uint32).tofile("wide.bin")
    Path("empty").mkdir()
    with pytest.raises(MinrankError, match=cause):
        _ = Text(**keys).signature
