"""Tables as spreadsheets save them and as people type them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from minrank import FileTask, MinrankError

pytestmark = pytest.mark.quick

X = np.random.default_rng(0).normal(size=(20, 3, 2)).round(2)
LABELS = np.array(["marché", "sit"] * 10)
HEADER = "sequence,speed,load,label"
ROWS = [f"{i},{a},{b},{LABELS[i]}" for i, sequence in enumerate(X) for a, b in sequence]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


def table(text, name="data.csv", **keys):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return FileTask(path=name, **keys)


def with_column(name, cell):
    return "\n".join([f"{name},{HEADER}", *(f"{cell(i)},{row}" for i, row in enumerate(ROWS))])


def with_cell(row, column, value):
    """Rows count from 1, as in a spreadsheet."""
    cells = [line.split(",") for line in CLEAN.splitlines()]
    cells[row - 1][column] = value
    return "\n".join(map(",".join, cells))


def assert_clean(task):
    np.savez("clean.npz", X=X, Y=LABELS)
    torch.testing.assert_close(task.splits, FileTask(path="clean.npz").splits, rtol=0, atol=0)
    assert task.units.label_names == ["marché", "sit"]


SAME = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "Windows-1252": EUROPEAN.replace("\n", "\r\n").encode("cp1252"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "title": "Walking trial\n\n" + CLEAN,
    "title with separators": "Run 3, May; north site\n" + EUROPEAN,
    "title filled out": "Walking trial;;;\n;;;\n" + EUROPEAN,
    "comments": "# Exported: 2024-01-31\n# Unit: m/s\n" + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n3,", "\n\n,,,\n3,") + ",,,\n \n",
    "letter case": CLEAN.replace(HEADER, "Sequence ID, SPEED ,Load,LABEL"),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "minus signs": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "pandas index": with_column("", lambda i: i),
    "dates": with_column("time", lambda i: f"2024-01-{9 + i % 3:02}"),
    "times of day": with_column("time", lambda i: f"{9 + i % 3}:00:00"),
    "notes": with_column("notes", lambda i: '"a, b\nc"' if i % 2 else ""),
}


@pytest.mark.parametrize("name", SAME)
def test_a_table_as_people_save_it_gives_the_clean_data(name):
    assert_clean(table(SAME[name], "it's [a] *.csv"))


def test_keys_name_the_columns_and_the_rest_are_listed():
    text = with_column("age", lambda i: i % 7).replace(HEADER, 'walk,"in ""a"");--",in b,Kind')
    task = table(text, sequence_column="walk", input_columns="in*", target_columns=["kind"])
    assert_clean(task)
    assert "Not used: age." in task.describe()


def test_a_list_in_a_row_is_a_vector_where_rows_share_a_sequence():
    rows = [
        {"series_id": i, "embedding": vector, "label": LABELS[i]}
        for i, sequence in enumerate(X.tolist())
        for vector in sequence
    ]
    assert_clean(table("\n".join(map(json.dumps, rows)), "data.jsonl"))


@pytest.mark.parametrize("label", ["x² ± ε", "63 ℃", "λ→β", "走る"])
def test_utf8_labels_keep_their_spelling(label):
    assert label in table(CLEAN.replace("marché", label)).units.label_names


def test_y_beside_z_is_a_coordinate():
    text = with_column("x", lambda i: i % 7)
    assert table(text.replace("speed,load", "y,z")).signature.input_size == 3
    with pytest.raises(MinrankError, match=r"task\.target_columns"):
        table(text.replace("speed,load,label", "y,z,activity")).describe()


def test_what_may_be_a_slip_is_pointed_out():
    assert "'Sit' and 'sit' are" in table(CLEAN.replace("sit", "Sit", 3)).describe()
    assert "lie apart" in table("\n".join([HEADER, *ROWS[1:], ROWS[0]])).describe()


def test_rare_events_are_labels_for_each_position():
    text = with_cell(3, 3, "fall").replace("marché", "sit")
    assert not table(text + "\n20,1,1,fall\n20,2,2,sit").signature.per_sequence


WHOLE = re.sub(r"\.\d+", "", CLEAN).replace(",", ";")
BAD = [
    ("Title\n\n" + with_cell(7, 2, "high"), "row 9 of column load holds 'high'"),
    (with_cell(4, 1, "-inf"), "row 4 of column speed holds '-inf'"),
    (with_cell(4, 0, "n/a"), "row 4 of column sequence holds 'n/a'"),
    (with_cell(6, 3, "Sit"), "row 6 of column label differs from row 5"),
    (with_cell(30, 3, "sit,4"), "row 30 has a cell in a column with no name"),
    (CLEAN + "19,1,1", "row 62 of column label is empty"),
    (with_cell(4, 1, '"1,5"'), "one decimal mark"),
    (WHOLE + "19;1.234;1;sit", "1.234 in column speed may mark decimals or thousands"),
    (WHOLE.replace(";", ",") + '19,"1,234",1,sit', "may mark decimals or thousands"),
    (with_column("time", lambda i: f"0{1 + i % 3}/0{3 - i % 3}/2024"), "write dates as 2024-01-31"),
    (with_column("step", lambda i: i % 2), "row 4 of column step repeats a position"),
    (with_column("split", lambda i: "tarin"), "Write train, validation or test"),
    (CLEAN.replace("load", "speed"), "two columns named speed"),
    (CLEAN.replace("sequence", "walk"), "task.sequence_column"),
    (CLEAN.replace("label", "kind"), "task.target_columns"),
    (
        WHOLE.partition("\n")[2].replace("marché", "0").replace("sit", "1"),
        "Give the table a header",
    ),
    (HEADER, "no rows"),
    ("Only some words\nand some more\n", "nor a table"),
    (b"PAR1 and no more", "truncated or damaged"),
]


@pytest.mark.parametrize(("text", "cause"), BAD, ids=[cause for _, cause in BAD])
def test_a_bad_table_gets_its_cause(text, cause):
    with pytest.raises(MinrankError, match=re.escape(cause)):
        table(text).describe()


def lines(last):
    rows = [{"input_ids": [i, 1], "labels": [0, 1], "meta": {"tags": ["a"]}} for i in range(20)]
    return "\n".join(map(json.dumps, rows)) + "\n\n" + last


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ('{"input_ids": [1, null], "labels": [0, 1]}', "row 22 of column input_ids has an empty"),
        ('{"input_ids": [1, 2]}', "row 22 of column labels is empty"),
        ('{"input_ids": [1, 2], "labels": [0]}', "row 22 of column labels has 1 value"),
        ('{"input_ids": [1, "x"], "labels": [0, 1]}', "row 22 of column input_ids holds 'x'"),
        ('{"input_ids": 1, "labels": [0, 1]}', "row 22 of column input_ids"),
        ('{"input_ids": [1, 2], "lab', "Malformed JSON .* near line 2[123]"),
    ],
)
def test_a_bad_json_line_is_named(last, cause):
    assert "Not used: meta." in table(lines(""), "data.jsonl").describe()
    with pytest.raises(MinrankError, match=cause):
        table(lines(last), "data.jsonl").describe()


def test_a_column_key_that_cannot_apply_is_refused():
    np.savez("data.npz", X=X, Y=LABELS)
    with pytest.raises(MinrankError, match="is for tables"):
        FileTask(path="data.npz", sequence_column="id").describe()
    with pytest.raises(MinrankError, match=r"no column sped\. Did you mean speed"):
        table(CLEAN, input_columns=["sped"]).describe()


@pytest.mark.parametrize("count", [3, 6, 10])
def test_one_mistyped_label_among_few_sequences_is_named_by_row(count):
    text = "\n".join(with_cell(6, 3, "Sit").splitlines()[: 1 + 3 * count])
    with pytest.raises(MinrankError, match=r"row 6 of column label differs from row 5.*=false"):
        table(text).describe()
    if count == 10:
        assert not table(text, per_sequence=False).signature.per_sequence


def test_the_reading_names_the_validation_set_as_the_file_does():
    three = with_column("Split", lambda i: "train" if i < 36 else "dev" if i < 48 else "test")
    assert "Another 4, whose Split is dev, are the validation set." in table(three).describe()
    two = table(three.replace("test", "train")).describe()
    assert "Those whose Split is dev are the test set" in two and "X_val" not in two
    np.savez("own.npz", x=X[:12], y=LABELS[:12], x_valid=X[12:], y_valid=LABELS[12:])
    assert "Those from x_valid are the test set" in FileTask(path="own.npz").describe()
