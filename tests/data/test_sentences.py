"""Tables with a column of sentences."""

import csv
import json
import random
import re
import shlex
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from helpers import run_settings, summary, sweep

import minrank
from minrank import FileTask, MinrankError
from minrank.data.sentences import read_sentences
from minrank.data.tokenizer import Tokenizer

WORDS = {"good": ["fine", "superbe", "хороший", "良い"], "bad": ["dull", "raté", "плохой", "悪い"]}
FILLERS = ["a", "film,", 'the "cast"', "is", "so", "plot;", "naïve", "rather", "story"]
SPLITS = ["train"] * 3 + ["validation", "test"]


def examples(count=300):
    rng = random.Random(0)
    for index in range(count):
        label = rng.choice(list(WORDS))
        words = [*rng.choices(FILLERS, k=rng.randint(3, 7)), rng.choice(WORDS[label])]
        rng.shuffle(words)
        yield {"text": " ".join(words), "label": label, "split": SPLITS[index % 5]}


ROWS = list(examples())


def saved(rows=ROWS, name="data.csv", encoding="utf-8", **dialect):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    elif name.endswith(".parquet"):
        duckdb.sql(f"COPY (FROM read_json('{saved(rows, '.rows.jsonl')}')) TO '{name}'")
    else:
        with Path(name).open("w", newline="", encoding=encoding) as file:
            writer = csv.DictWriter(file, list(rows[0]), **dialect)
            writer.writeheader()
            writer.writerows(rows)
    return name


def without(column, rows=ROWS):
    return [{key: value for key, value in row.items() if key != column} for row in rows]


def sets(path, **keys):
    return FileTask(path=path, **keys).train_validation_test(0.2)


def test_a_model_of_sentences_is_judged_and_predicts_from_strings():
    settings = {"trainer.eval_every": 20, "optimizer.lr": 0.02, "hydra.launcher.workers": 1}
    found = sweep(data=saved(), rank=[1, 4], steps=40, settings=settings)
    assert re.search(r"Accuracy: 100.0% for the reference, against .*% for a constant", str(found))
    Path("data.csv").unlink()
    model = minrank.load_model(summary()["checkpoint"])
    texts = [
        "a fine film",
        "a story is плохой",
        "rate\N{COMBINING ACUTE ACCENT}  story",
        "",
        "🙂 " * 99,
    ]
    assert model.predict(texts)[:3].tolist() == ["good", "bad", "bad"]
    torch.testing.assert_close(model(texts)[:1], model(texts[:1]))
    with pytest.raises(MinrankError, match="list of sentences"):
        model.predict("a fine film")


@pytest.mark.quick
@pytest.mark.parametrize("rows", [ROWS, without("split")], ids=["given", "drawn"])
def test_the_vocabulary_comes_from_the_training_set_alone(rows):
    rows = [
        row | {"text": f"{row['text']} " + f"{chr(0x4E00 + i)} " * 3} for i, row in enumerate(rows)
    ]
    task = FileTask(path=saved(rows))
    tokenizer, train = Tokenizer(task.units.tokenizer), task.train_validation_test(0.2)[0]
    is_one_token = [
        len(ids) == 1 for ids in tokenizer.encode([chr(0x4E00 + i) for i in range(300)])
    ]
    assert sum(is_one_token) == len(train["x"])
    if "split" in rows[0]:
        assert is_one_token == [row["split"] == "train" for row in rows]


@pytest.mark.quick
@pytest.mark.parametrize(
    "form",
    [
        {"name": "data.tsv", "delimiter": "\t"},
        {"encoding": "utf-16", "delimiter": ";"},
        {"encoding": "utf-8-sig", "quoting": csv.QUOTE_ALL},
        {"name": "data.jsonl"},
        {"name": "data.parquet"},
    ],
)
def test_every_form_gives_the_same_data(form):
    spaced = [row | {"text": row["text"].replace(" ", "\r\n", 1) + " "} for row in ROWS]
    torch.testing.assert_close(sets(saved(spaced, **form)), sets(saved(name="clean.csv")))


@pytest.mark.quick
@pytest.mark.parametrize("ending", ["parquet", "csv", "jsonl"])
def test_shards_are_one_table_and_their_names_give_the_split(ending):
    for split in set(SPLITS):
        rows = without("split", [row for row in ROWS if row["split"] == split])
        saved(rows[:25], f"hub/data/{split}-2.{ending}")
        saved([dict(reversed(row.items())) for row in rows[25:]], f"hub/data/{split}-10.{ending}")
    Path("hub/dataset_infos.json").write_text("{}")
    saved(name="hub/out/results.csv")
    Path("hub/out/minrank.json").touch()
    expected = sets(saved())
    for path in ("hub", f"hub/data/*.{ending}"):
        torch.testing.assert_close(sets(path), expected)
    before = run_settings("task=file", "task.path=hub").run_id
    saved([{"text": "a fine film", "score": 1}], f"hub/data/test-11.{ending}")
    with pytest.raises(MinrankError, match="not parts of one table: only one has the column label"):
        sets("hub")
    saved([{"text": "a fine film", "label": "good"}], f"hub/data/test-11.{ending}")
    assert run_settings("task=file", "task.path=hub").run_id != before


@pytest.mark.quick
def test_a_fault_in_a_shard_names_it():
    saved(ROWS[:100], "shards/0.csv")
    saved([ROWS[0], ROWS[1] | {"split": "exam"}], "shards/1.csv")
    with pytest.raises(MinrankError, match=r"1\.csv, row 3 of column split holds 'exam'"):
        sets("shards")
    with pytest.raises(MinrankError, match="No file matches"):
        sets("shards/*.parquet")


@pytest.mark.quick
def test_the_reading_counts_what_is_cut_and_missing():
    rows = [dict(row) for row in ROWS]
    rows[0]["text"], rows[1]["label"], rows[2]["label"] = "", "NA", ""
    task = FileTask(path=saved(rows), tokenizer="bytes", seq_len=30)
    cut = sum(len(row["text"].encode()) > 30 for row in rows[3:])
    assert f"{cut} texts are longer than seq_len=30" in task.describe()
    assert "1 text is missing" in task.describe()
    assert "2 targets are missing" in task.describe()
    assert (task.size, task.units.label_names) == (178, ["bad", "good"])


@pytest.mark.quick
def test_a_named_tokenizer_is_used_and_its_contents_enter_the_id(tmp_path):
    arguments, ids = ["task=file", f"task.path={saved()}", "task.tokenizer=words"], set()
    Path("words").mkdir()
    for size in (270, 280):
        tokenizer = Tokenizer.of("bpe", [row["text"] for row in ROWS], size)
        tokenizer.save(Path("words"))
        minrank.config.build.forget_tasks()
        ids.add(run_settings(*arguments).run_id)
        assert FileTask(path="data.csv", tokenizer="words").units.tokenizer == tokenizer.definition
    assert len(ids) == 2


@pytest.mark.quick
def test_the_command_that_is_suggested_for_a_missing_label_works():
    rows = [{"id": i, "Was gesagt": r["text"], "mood (é)": r["label"]} for i, r in enumerate(ROWS)]
    with pytest.raises(MinrankError, match="no column named label") as error:
        sets(saved(rows, "my data.csv"))
    meant = shlex.split(str(error.value).split("`")[1])
    assert meant[:2] == ["minrank", "find"]
    assert run_settings(*meant[2:]).flat["task.target_columns"] == "mood (é)"
    with pytest.raises(MinrankError, match="Add a column named label"):
        sets(saved(without("label", without("split"))))
    assert read_sentences(Path("data.csv")).texts == [row["text"] for row in ROWS]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"next_token": True}, "task.next_token is not read by task=file for sentences"),
        ({"tokenizer": "bytes", "vocab_size": 300}, "task.vocab_size is for task.tokenizer=bpe"),
        ({"text_column": "txt"}, "Did you mean text?"),
    ],
)
def test_keys_that_do_not_fit_are_refused(keys, cause):
    with pytest.raises(MinrankError, match=re.escape(cause)):
        sets(saved(), **keys)


@pytest.mark.quick
def test_a_row_for_each_word_is_still_a_sequence():
    rows = [{"sentence": f"s{i // 4}", "word": FILLERS[i % 9], "label": i % 3} for i in range(200)]
    task = FileTask(path=saved(rows))
    assert (task.signature.seq_len, task.signature.sentences, task.recipe) == (4, False, {})
    with pytest.raises(MinrankError, match="seq_len is not read by task=file"):
        sets("data.csv", seq_len=3)


@pytest.mark.quick
def test_missing_values_among_whole_sequences():
    x = np.random.default_rng(0).normal(5, 1, (40, 3, 2))
    y = x.sum(-1)
    x[[1, 2, 39], 0, 1], y[3, 2] = np.nan, np.nan
    rows = [
        {"sequence": i, "a": a, "b": "NA" if b != b else b, "y": "" if own != own else own}
        | {"split": "train" if i < 30 else "test"}
        for i in range(40)
        for (a, b), own in zip(x[i], y[i], strict=True)
    ]
    task = FileTask(path=saved(rows))
    assert "3 inputs are missing" in task.describe()
    assert "1 target is missing" in task.describe()
    assert (task.signature.input_size, task.units.x_marked.tolist()) == (3, [1])
    np.testing.assert_allclose(task.units.x_fill, np.nanmean(x[:30], (0, 1)))
    train = task.splits[0]
    assert (~train["scored"]).nonzero().tolist() == [[3, 2]]
    marks = (train["x"].double() @ task.units.x_map.inverse() + task.units.x_mean)[..., 2]
    assert marks.round().nonzero().tolist() == [[1, 0], [2, 0]]
    run = minrank.train(data="data.csv", rank=1, settings={"trainer.max_steps": 2}, logger="csv")
    assert np.isfinite(minrank.load_model(run).predict(x)).all()
