"""The text reader, `model=lm task=text`, and the appendix's verdicts."""

import codecs
import math
import unicodedata
from collections import Counter
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import rows, sweep

import minrank
from minrank.data.textfile import TextFile
from minrank.reproduce.claims.appendix import CLAIMS
from minrank.tasks.corpora import markov_text, read_corpus
from minrank.tasks.text import complexity

TEXT = "A naïve café — “quoted”, for €5.\nÉté, Straße.\n\n" * 40
SAVED = {
    "bom": codecs.BOM_UTF8 + TEXT.encode(),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "decomposed": unicodedata.normalize("NFD", TEXT).encode(),
    "big-endian bom": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    **{
        name: TEXT.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
}
UNREADABLE = {
    "empty": (b"", "is empty"),
    "blank": (codecs.BOM_UTF8 + b" \r\n", "is empty"),
    "binary": (bytes(range(256)) * 8, "binary"),
    "late NUL": (b"text " * 20000 + b"\0", "binary"),
    "pdf": (b"%PDF-1.7 text", "a PDF"),
    "mixed": (TEXT.encode() + TEXT.encode("cp1252"), "line 121"),
    "cut short": (TEXT.encode("utf-16")[:-1], "cut short"),
}


def read(data, size=100):
    Path("a.txt").write_bytes(data)
    return list(TextFile.open(Path("a.txt")).pieces(size))


@pytest.mark.parametrize("form", SAVED)
def test_text_reads_the_same_however_it_was_saved(form):
    assert "".join(read(SAVED[form])) == TEXT
    # A long text is sampled by piece, so the pieces must agree too.
    assert read(SAVED[form]) == read(TEXT.encode())


@pytest.mark.parametrize("form", UNREADABLE)
def test_what_is_not_text_is_named(form):
    data, cause = UNREADABLE[form]
    with pytest.raises(minrank.MinrankError, match=cause):
        read(data)


def entropy(counts):
    total = sum(counts.values())
    return -sum(count / total * math.log(count / total) for count in counts.values())


def test_generated_text_has_the_entropy_that_it_claims():
    measured = []
    for choices in (2, 4, 8):
        text = markov_text(choices, 100_000, seed=3)
        one, two, three = (
            entropy(Counter(text[i : i + n] for i in range(len(text) - 3))) for n in (1, 2, 3)
        )
        assert three - two == pytest.approx(math.log(choices), abs=0.02)
        assert two - one == pytest.approx(math.log(16), abs=0.02)
        measured.append(complexity(text))
        assert math.log(choices) < measured[-1] < math.log(choices) + 0.25
    assert all(a < b for a, b in pairwise(measured))


def test_the_python_corpora_are_prose_and_code():
    docs, source = (read_corpus(name, 0) for name in ("python_docs", "python_source"))
    assert docs.count(b"self.") * 5 < source.count(b"self.")


def test_no_held_out_text_is_trained_on():
    Path("a.txt").write_text(" ".join(f"{n:05}" for n in range(3000)))
    train, held_out = minrank.Text(path="a.txt", seq_len=23).splits

    def numbers(split):
        return {w for row in split["x"].tolist() for w in bytes(row).split() if len(w) == 5}

    assert len(numbers(held_out)) > 200
    assert not numbers(train) & numbers(held_out)
    assert torch.equal(train["x"][:, 1:], train["y"][:, :-1])


def test_a_language_model_learns_to_look_back_and_never_ahead():
    settings = {"task.corpus": "markov_2", "seq_len": 8, "model.layers": 1, "model.width": 48}
    settings |= {"optimizer.lr": 0.01, "trainer.eval_every": 250, "trainer.batch_size": 32}
    (run,) = sweep(model="lm", task="text", rank=8, steps=500, settings=settings).runs
    # The first position has one letter to go on, which says nothing. The rest have two.
    floor = (math.log(16) + 7 * math.log(2)) / 8
    assert floor - 0.01 < run.loss < floor + 0.5
    model, x = minrank.load_model(run), torch.randint(97, 113, (2, 8))
    x[1, :5] = x[0, :5]
    torch.testing.assert_close(*model(x)[:, :5])


def test_language_models_stack_and_agree_with_training_alone(cli, monkeypatch):
    from minrank.training import stack

    sizes, update = [], stack.OptimizerGroup.hand_back_optimizer_state
    monkeypatch.setattr(
        stack.OptimizerGroup,
        "hand_back_optimizer_state",
        lambda lane: (update(lane), sizes.append(len(lane.runs))),
    )
    Path("a.txt").write_text(TEXT, encoding="utf-16")
    grid = ["-m", "model=lm", "task=text", "task.path=a.txt", "seq_len=16", "seed=0,1"]
    # A larger step would be faster alone, and would not be stacked.
    grid += ["model.width=16", "trainer.batch_size=4", "trainer.max_steps=10", "logger=csv"]
    assert cli("train", *grid, "out=stacked", "hydra.launcher.workers=1")[0] == 0
    assert sizes == [2]
    assert cli("train", *grid, "out=alone", "hydra/launcher=basic")[0] == 0
    stacked, alone = ([float(row["loss"]) for row in rows(out)] for out in ("stacked", "alone"))
    assert stacked == pytest.approx(alone, abs=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("task=text", "exactly one"),
        ("task=text task.path=a.txt", "too short"),
        ("task=text task.corpus=novels", "python_docs"),
        ("task=text task.corpus=markov_2 model.causal=false", "must predict"),
        ("task=teacher", "reads tokens"),
    ],
)
def test_bad_settings_get_one_line(cli, arguments, cause):
    Path("a.txt").write_text("Too short.")
    code, _, err = cli("train", "model=lm", *arguments.split())
    assert (code, err.count("\n")) == (2, 1)
    assert cause in err


def invented_lab(rank, content, frequency_loss=9.0):
    """Runs whose kernel rank is a given function of their loss and their corpus's complexity."""

    def run(hardness, seed):
        shares = {"sink_share": 0, "local_share": 1 - content, "position_share": 0}
        history = [
            {"step": step, "loss": hardness + 3 / (1 + step), "complexity": hardness}
            | shares
            | {"content_share": content, "frequency_loss": frequency_loss, "mean_rank_99": 9}
            for step in range(8)
        ]
        history = [row | {"mean_energy_rank": rank(row) + seed / 100} for row in history]
        settings = {"task.corpus": f"corpus {hardness}"}
        return SimpleNamespace(
            settings=settings, seed=seed, status="ok", metrics=history[-1], history=lambda: history
        )

    runs = [run(hardness, seed) for hardness in (1.0, 1.2, 1.4) for seed in (0, 1)]
    return SimpleNamespace(sweep=lambda _: SimpleNamespace(runs=runs))


@pytest.mark.parametrize(
    ("lab", "verdicts"),
    [
        (invented_lab(lambda row: 9 - row["loss"], 0.2), ["holds"] * 3),
        (invented_lab(lambda row: row["complexity"], 0.8), ["differs"] * 3),
        (invented_lab(lambda row: 5, 0.2), ["inconclusive", "differs", "holds"]),
        (invented_lab(lambda row: 9 - row["loss"], 0.2, 1.5), ["inconclusive"] * 3),
    ],
)
def test_the_appendixs_verdicts_follow_the_measurements(lab, verdicts):
    assert [claim.measure(lab).verdict for claim in CLAIMS] == verdicts
