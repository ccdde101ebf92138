"""Tables and texts that are easily misread: quotes, times, spellings, encodings and sizes."""

import csv
import gzip
import io
import json
import os
import random
import re
import unicodedata
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import pytest
from helpers import QUICK, run_settings

import minrank
from minrank import FileTask, MinrankError
from minrank.data import arrays, files, table, textfile
from minrank.data.arrays import pack
from minrank.data.columns import table_arrays
from minrank.data.files import format_of
from minrank.data.roles import ColumnKeys

X = np.random.default_rng(0).normal(size=(40, 3, 2)).round(2)
COMPOSED, DECOMPOSED = "café", unicodedata.normalize("NFD", "café")


def save(data, name="data.csv"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return name


def bare(rows, separator=","):
    """As a script writes a table, with no thought for quotes."""
    lines = [rows[0], *(row.values() for row in rows)]
    return "".join(separator.join(map(str, line)) + "\n" for line in lines)


def saved_as(kind, rows):
    if kind == "csv":
        return save(bare(rows))
    name = save("".join(json.dumps(row) + "\n" for row in rows), "data.jsonl")
    if kind == "parquet":
        with duckdb.connect() as database:
            database.execute("COPY (FROM 'data.jsonl') TO 'data.parquet'")
        return "data.parquet"
    return name


def read(name, targets="auto", **keys):
    with table.open_table(Path(name), format_of(Path(name))) as opened:
        return table_arrays(
            opened, ColumnKeys(**keys), targets=targets, per_sequence=None, next_token=False
        )


def labelled(labels):
    return [
        {"sequence": i, "a": a, "b": b, "label": labels[i % len(labels)]}
        for i, sequence in enumerate(X.tolist())
        for a, b in sequence
    ]


def sentences(words):
    return [
        {"sentence": i // 5, "word": words.get(i, f"w{i % 7}"), "label": "NV"[i % 2]}
        for i in range(200)
    ]


@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "words",
    [
        {52: '"', 152: '"'},
        {52: '"', 53: '"'},
        {0: '"', 199: '"'},
        {52: '"'},
        {52: '"big', 152: '5"'},
        dict.fromkeys(range(1, 200, 3), '"'),
    ],
    ids=["apart", "neighbours", "ends", "one", "within words", "many"],
)
def test_a_quote_that_is_a_word_joins_no_rows(words, separator):
    rows = sentences(words)
    found = read(save(bare(rows, separator))).arrays
    assert found["X"].shape == (40, 5)
    assert found["X"].ravel().tolist() == [row["word"] for row in rows]


@pytest.mark.parametrize("first", [True, False])
def test_stray_quotes_in_an_unused_column_lose_no_rows(first):
    notes = [{"note": {30: '"big', 90: 'disk 5"'}.get(i, "fine")} for i in range(120)]
    pairs = zip(notes, labelled(["u", "v"]), strict=True)
    found = read(save(bare([note | row if first else row | note for note, row in pairs])))
    np.testing.assert_array_equal(found.arrays["X"], X)
    assert "A quote in row 32 is taken as text" in found.notes[0]
    assert found.revisions == ["quotes"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("separator", ["\t", ",", ";"])
def test_what_pythons_csv_writes_is_read_back(separator, quoting):
    rng = random.Random(0)
    pieces = ["so", "it is", '"', '"so"', ",", ", ", ";", "\t", "\n", "\n\n", "5", "'"]
    words = {i: f"a{''.join(rng.choices(pieces, k=5))}z" for i in range(0, 200, 2)}
    rows, file = sentences(words | {1: '"', 3: ",", 5: '""'}), io.StringIO()
    writer = csv.DictWriter(file, rows[0], delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    found = read(save(file.getvalue()))
    assert found.arrays["X"].ravel().tolist() == [row["word"] for row in rows]


def test_quotes_in_neighbouring_rows_are_words_far_into_a_file():
    rng = random.Random(0)
    names = ["".join(rng.choices("abcdefgh", k=12)) for _ in range(2000)]
    rows = [
        {"sentence": names[i // 5], "word": '"' if i in (9004, 9005) else "a", "label": "NV"[i % 2]}
        for i in range(10000)
    ]
    assert (read(save(bare(rows, "\t"))).arrays["X"] == '"').sum() == 2


def test_a_letter_on_two_lines_with_a_comma_in_each_is_one_cell():
    rows = sentences({8: '"Dear Ann, hello\n5, Main Street"'})
    assert read(save(bare(rows))).arrays["X"][1, 3] == "Dear Ann, hello\n5, Main Street"


@pytest.mark.parametrize(
    "cells", [{(9, "word"): '"', (9, "tag"): '"'}, {(9, "word"): '"', (10, "tag"): '"'}]
)
def test_stray_quotes_in_different_columns_move_no_cells(cells):
    rows = [{"tag": "x"} | row for row in sentences({})]
    rows = [
        {name: cells.get((i, name), row[name]) for name in ("sentence", "word", "tag", "label")}
        for i, row in enumerate(rows)
    ]
    found = read(save(bare(rows, "\t")), input_columns="word").arrays
    assert found["X"].ravel().tolist() == [row["word"] for row in rows]


def timed(times):
    """The rows are out of order, and `a` holds the place that each should get."""
    rows = [
        {"sequence": i, "time": time, "a": place + 0.5, "label": i % 2}
        for i in range(4)
        for place, time in enumerate(times)
    ]
    return random.Random(0).sample(rows, len(rows))


CHANGE = [
    (datetime(2024, 10, 27, tzinfo=UTC) + timedelta(minutes=m)).astimezone(
        ZoneInfo("Europe/Prague")
    )
    for m in (10, 40, 80, 110)
]
DAYS = [datetime(2023, 12, 30), datetime(2024, 3, 11), datetime(2024, 3, 13), datetime(2024, 4, 2)]
DAY_FORMS = ["%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d %b %Y", "%B %d %Y", "%d-%b-%y", "%Y/%m/%d"]
IN_ORDER = {
    "clock change": [time.isoformat() for time in CHANGE],
    "clock change in minutes": [time.isoformat(" ", "minutes") for time in CHANGE],
    "clock change with no date": ["02:10+02:00", "02:40+02:00", "02:20+01:00", "02:50+01:00"],
    "clock change in seconds": [time.timetz().isoformat() + f"{time:%z}" for time in CHANGE],
    "named zones": [f"{time:%Y-%m-%d %H:%M:%S %Z}" for time in CHANGE],
    "epoch nanoseconds": [1_710_000_000_000_000_000 + 100 * i for i in range(4)],
    "epoch seconds to nine places": [f"1710000000.00000000{i}" for i in range(4)],
    "ISO nanoseconds": [f"2024-03-11T10:00:00.000000{i}00" for i in range(4)],
    "ISO microseconds": [f"2024-03-11 10:00:00.00000{i}" for i in range(4)],
    "noon": ["12:30 AM", "9:00 AM", "12:15 PM", "1:00 PM"],
    "durations": ["9 seconds", "1 minute", "2 hours", "1 day"],
    "one order either way": ["09.03.2024", "10.03.2024", "11.03.2024", "12.03.2024"],
} | {form: [day.strftime(form) for day in DAYS] for form in DAY_FORMS}


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize("name", IN_ORDER)
def test_positions_are_ordered_as_time_passes(name, kind):
    found = read(saved_as(kind, timed(IN_ORDER[name])))
    assert found.arrays["X"][..., 0].tolist() == [[0.5, 1.5, 2.5, 3.5]] * 4
    if name in ("clock change", "clock change in seconds", "ISO microseconds"):
        assert found.revisions == ([] if name.startswith("ISO") else ["offsets"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("clock change", "TIMESTAMPTZ"),
        ("clock change in seconds", "TIMETZ"),
        ("ISO nanoseconds", "TIMESTAMP_NS"),
        ("epoch nanoseconds", "BIGINT"),
    ],
)
def test_parquets_own_times_are_ordered_too(name, kind):
    save(bare(timed(IN_ORDER[name])))
    with duckdb.connect() as database:
        database.execute(
            f"COPY (FROM read_csv('data.csv', types={{time: '{kind}'}})) TO 'a.parquet'"
        )
    assert read("a.parquet").arrays["X"][..., 0].tolist() == [[0.5, 1.5, 2.5, 3.5]] * 4


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (["01.03.2024", "02.01.2024"], "the day or the month first"),
        (["13/01/2024", "01/14/2024"], "is no date or time"),
        (["2024-02-28", "2024-02-30"], "is no date or time"),
        (["2024-03-11 10:00:00+02:00", "2024-03-11 09:00:00"], "lacks an offset"),
    ],
)
def test_unclear_dates_are_refused_as_dates(times, cause, kind):
    with pytest.raises(MinrankError, match=rf"row \d+ of column time .*{cause}.*write dates"):
        read(saved_as(kind, timed(times)))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "npz", "python"])
def test_labels_with_more_digits_than_float64_stay_apart(kind):
    labels = [2**60 + i for i in range(4)]
    if kind == "npz":
        np.savez(path := "data.npz", X=X, Y=labels * 10)
    elif kind == "python":
        path, contents = pack((X, labels * 10))
        save(contents, path)
    else:
        path = saved_as(kind, labelled(labels))
    assert FileTask(path=path, targets="labels").units.label_names == labels
    with pytest.raises(MinrankError, match=r"task\.targets=labels"):
        FileTask(path=path).describe()


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    ("labels", "targets"),
    [
        (["1_11", "11_1", "2_1", "1_2"], "auto"),
        (["1_11", "11_1", "2_1", "1_2"], "labels"),
        (["01", "001", "1", "2"], "labels"),
        (["01", "001", "1", "2"], "auto"),
        (["1.1", "1.10"], "labels"),
        (["1e2", "100"], "labels"),
    ],
)
def test_each_spelling_is_a_class(labels, targets, kind):
    task = FileTask(path=saved_as(kind, labelled(labels)), targets=targets)
    assert task.units.label_names == sorted(labels)
    assert task.revision == "labels"


def test_each_spelling_is_a_token():
    words = {i: ["7", "07", "007", "8"][i % 4] for i in range(200)}
    assert read(save(bare(sentences(words)))).arrays["X"].ravel().tolist() == [*words.values()]


@pytest.mark.parametrize("gap", ["NA", "n/a", "null", "-", "?", "#N/A", "nan", "not measured"])
@pytest.mark.parametrize("form", ["{:.2f}", "{:.0f}"])
def test_numbers_with_gaps_are_never_classes(gap, form):
    rows = labelled([0])
    for i, row in enumerate(rows):
        row["label"] = gap if i % 3 else form.format(1.37 * i)
    task = FileTask(path=saved_as("csv", rows), per_sequence=False)
    if gap == "not measured":
        with pytest.raises(MinrankError, match=f"row 3 of column label holds {gap!r}"):
            task.describe()
    else:
        assert task.units.label_names is None
        assert "80 targets are missing" in task.describe()
    np.savez("data.npz", X=X, Y=np.reshape([row["label"] for row in rows], (40, 3)))
    with pytest.raises(MinrankError, match=re.escape(f"{gap!r} among numbers, at [0, 1]")):
        FileTask(path="data.npz").describe()


@pytest.mark.parametrize("labels", [["NA", "EU", "AS"], ["other", "other", "1"]])
def test_words_that_are_classes_stay_classes(labels):
    task = FileTask(path=saved_as("csv", labelled(labels)))
    assert (task.units.label_names, task.revision) == (sorted(set(labels)), None)


@pytest.mark.parametrize(
    ("labels", "encoding"),
    [
        (["koń", "żółw", "gęś"], "cp1250"),
        (["koń", "pies"], "cp1250"),
        (["kůň", "řeka", "žába"], "cp1250"),
        (["кошка", "собака"], "cp1251"),
        (["marché", "arrêt"], "cp1252"),
        (["groß", "müde"], "cp1252"),
        (["niño", "año"], "cp1252"),
    ],
)
def test_a_code_page_is_found_and_printed(labels, encoding):
    path = save(bare(labelled(labels)).encode(encoding))
    task = FileTask(path=path)
    assert task.units.label_names == sorted(labels)
    assert re.search(r"was read as cp125\d\. .* task\.encoding", task.describe())
    assert task.revision == (None if encoding == "cp1252" else "encoding")
    text = minrank.Text(path=path, seq_len=8)
    assert text.text.decode() == bare(labelled(labels))
    assert (text.revision, "was read as cp125" in text.describe()) == (task.revision, True)


def test_a_named_encoding_is_used_and_utf_8_goes_unmentioned():
    labels = ["γάτα", "σκύλος"]
    for encoding, named in ("cp1253", "cp1253"), ("utf-8-sig", None):
        task = FileTask(path=save(bare(labelled(labels)).encode(encoding)), encoding=named)
        assert task.units.label_names == labels
        assert "encoding" not in task.describe()
    with pytest.raises(MinrankError, match=r"Line 2 of data\.csv is not ascii.*task\.encoding"):
        FileTask(path=save(bare(labelled(labels))), encoding="ascii").describe()


@pytest.mark.parametrize("task", ["task=file", "task=text"])
def test_the_command_prints_its_choice_and_takes_another(cli, task):
    save(bare(labelled(["marché", "arrêt"])).encode("cp1252"))
    arguments = "train", task, "task.path=data.csv", "model=block", "rank=1", *QUICK
    code, *said = cli(*arguments, "out=guessed")
    assert (code, "was read as cp125" in "".join(said)) == (0, True)
    code, *said = cli(*arguments, "task.encoding=utf-8", "out=named")
    assert (code, "Line 2 of" in "".join(said)) == (2, True)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz"])
def test_gzipped_text_reads(name):
    text = "A naïve café.\n" * 100
    data = json.dumps({"text": text}) if "json" in name else text
    assert minrank.Text(path=save(gzip.compress(data.encode()), name)).text.decode() == text
    with pytest.raises(MinrankError, match="truncated or damaged"):
        _ = minrank.Text(path=save(gzip.compress(data.encode())[:-20], name)).text


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "npz", "python"])
def test_composed_and_decomposed_accents_are_one(kind):
    x = np.random.default_rng(0).choice([COMPOSED, DECOMPOSED, "tea", "milk"], (40, 5))
    y = np.where(np.char.startswith(x, "caf"), x, "other")
    if kind == "npz":
        np.savez(path := "data.npz", X=x, Y=y)
    elif kind == "python":
        path, contents = pack((x.tolist(), y.tolist()))
        save(contents, path)
    else:
        cells = enumerate(zip(x.flat, y.flat, strict=True))
        path = saved_as(kind, [{"id": i // 5, "word": a, "label": b} for i, (a, b) in cells])
    task = FileTask(path=path)
    assert task.units.token_names == [COMPOSED, "milk", "tea"]
    assert task.units.label_names == [COMPOSED, "other"]
    assert kind == "python" or "unicode" in task.revision


def test_a_model_takes_either_form_whichever_it_stored():
    x = np.random.default_rng(0).choice([COMPOSED, "cafz", "tea"], (40, 3))
    run = minrank.train(
        data=(x, x), model="block", rank=1, logger="csv", settings={"trainer.max_steps": 2}
    )
    model = minrank.load_model(run)
    assert model([[DECOMPOSED] * 3]).equal(model([[COMPOSED] * 3]))
    # Runs of format 2 stored names as they were written, and sorted those.
    old = replace(model.units, token_names=[DECOMPOSED, "cafz", "tea"])
    for word in COMPOSED, DECOMPOSED:
        tokens = arrays.as_array("x", [[word, "cafz", "tea"]])
        assert old.encode_tokens(tokens, None).tolist() == [[0, 1, 2]]


def test_only_a_file_that_is_now_read_differently_gets_new_runs():
    for name, labels in ("same.csv", [COMPOSED, "tea"]), ("new.csv", [DECOMPOSED, "tea"]):
        path = save(bare(labelled(labels)), name)
        settings = run_settings("task=file", f"task.path={path}").flat
        assert ("task.revision" in settings) == (name == "new.csv")


@pytest.mark.parametrize("sparse", [False, True])
def test_json_lines_may_have_hundreds_of_fields(sparse):
    x = np.random.default_rng(0).normal(size=(120, 250)).round(2)
    rows = [
        {"sequence": i // 3, "label": i % 2}
        | {f"x{j}": value for j, value in enumerate(row)}
        | ({f"tag{i}_{j}": "a" for j in range(30)} if sparse else {})
        for i, row in enumerate(x.tolist())
    ]
    found = read(saved_as("jsonl", rows), input_columns="x*")
    np.testing.assert_array_equal(found.arrays["X"], x.reshape(40, 3, 250))


@pytest.mark.parametrize("task", [FileTask, minrank.Text])
def test_a_gzip_whose_stored_size_is_too_small_is_refused_unread(monkeypatch, task):
    """Each member stores its own size, so this one says 6 bytes and unpacks to over 4 GiB."""
    member = gzip.compress(b"0,0,0\n" * 2**20)
    path = save(gzip.compress(b"id,x,y\n") + member * 700 + gzip.compress(b"0,0,0\n"), "a.csv.gz")
    for module in files, textfile:
        monkeypatch.setattr(module, "available_memory", lambda: 10**8)
    monkeypatch.setattr(files.Decoder, "of", None)
    with pytest.raises(MinrankError, match="memory"):
        _ = task(path=path).signature


@pytest.mark.parametrize("error", [ValueError, duckdb.BinderException])
@pytest.mark.parametrize(
    ("kind", "ours"),
    [
        ("csv", "minrank.data.columns.assign_roles"),
        ("csv", "minrank.data.table.FileTable._keep"),
        ("parquet", "minrank.data.table.FileTable._keep"),
        ("npz", "minrank.data.arrays.keys_for"),
        ("npz", "minrank.data.arrays.composed"),
        ("npz", "minrank.data.layout._number_labels"),
        ("text", "minrank.data.textfile._tidy"),
    ],
)
def test_a_bug_of_ours_is_not_blamed_on_the_file(monkeypatch, cli, kind, ours, error):
    def bug(*_):
        raise error("our bug")

    np.savez("data.npz", X=X, Y=X)
    path = "data.npz" if kind == "npz" else saved_as(kind, labelled(["u", "v"]))
    monkeypatch.setattr(ours, bug)
    with pytest.raises(error, match=r"(?s)our bug.*This is a bug in minrank"):
        cli("train", "task=text" if kind == "text" else "task=file", f"task.path={path}", *QUICK)


@pytest.mark.parametrize("name", ["a.parquet", "it's [a].parquet", "a*.parquet", "a?.gz", "{a,b}"])
def test_parquet_needs_no_link_and_its_name_is_no_pattern(monkeypatch, name):
    def refuse(*_, **__):
        raise OSError(1314, "A required privilege is not held by the client")

    for link in ("symlink", "link"):
        monkeypatch.setattr(os, link, refuse)
    Path(saved_as("parquet", labelled(["u", "v"]))).rename(name)
    for neighbour in ("ab.parquet", "it's a.parquet", "ab.gz", "a", "b"):
        save("PAR1 and no more", neighbour)
    np.testing.assert_array_equal(read(name).arrays["X"], X)
