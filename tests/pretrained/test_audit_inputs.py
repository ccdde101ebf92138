"""Texts and checkpoints as users have them."""

import json
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import sentencepiece
import tiny_models as tiny
import torch
from helpers import ROOT, summary
from safetensors.torch import load_file, save_file

import minrank
from minrank.audit.results import charts_of
from minrank.data.textfile import TextFile
from minrank.pretrained.loading import load

SMALL = ["checkpoint=model", "context=32", "tokens=128", "ranks=4", "logger=csv"]
LINES = ["A naïve café — “quoted”.", 'Braces {"stay"} in text,\nover two lines.', "Ünd so on."]
RECORDS = [{"url": f"page/{n}", "text": line} for n, line in enumerate(LINES)]
RUSSIAN = "Привет, мир. Это обычный текст.\n"
COLOURED_LOG = "\x1b[32mINFO\x1b[0m \x1b[1mcafé\x1b[0m \x1b[31mfailed\x1b[0m\n" * 50


def json_lines(records, between="\n", **options):
    return between.join(json.dumps(record, **options) for record in records)


def read(data, name="a.txt", **options):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return "".join(TextFile.open(Path(name), **options).pieces())


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tiny.save(tiny.build("llama"), tmp_path_factory.mktemp("llama") / "model")
    (text := folder.with_name("a.txt")).write_text(tiny.prose(), encoding="utf-8")
    return folder, tiny.audit(folder, text, folder.with_name("out"), loss_budget=5)


@pytest.fixture
def audit(saved, in_empty_folder):
    """The audit of the checkpoint `model`, which is copied here."""
    shutil.copytree(saved[0], "model")
    return saved[1]


ORDINARY = {
    "prose": "\n".join(topics.values())[:20000].encode("ascii", "ignore").decode() + " café",
    "code": "# -*- coding: latin-1 -*-\nprint({'é': [x**2 for x in range(9)]})\n" * 20,
    "prices": "Café €3,50; crème brûlée £4.20; ½ litre ¥300; 20 °C ±2\n" * 20,
    "one word": "hi",
    "numbers": "0.1,22,-3e4\n" * 100,
}


@pytest.mark.quick
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_text_needs_no_encoding_named(kind, encoding):
    assert read(ORDINARY[kind].encode(encoding)) == ORDINARY[kind]


@pytest.mark.quick
@pytest.mark.parametrize(
    "text", [RUSSIAN, "注意力的秩。" * 9, "∀ε>0 ∃δ: ‖x‖≤δ ⇒ ∑ 🙂", COLOURED_LOG]
)
def test_any_script_is_read_in_utf_8(text):
    assert read(text) == text


def test_prose_with_a_few_signs_is_not_taken_for_windows_1252():
    for page in (ROOT / "docs").rglob("*.md"):
        assert TextFile.open(page).encoding == "utf-8"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(RUSSIAN * 9, "cp1251"), ("注意力的秩是多少。" * 30, "GBK"), (COLOURED_LOG, "windows-1252")],
)
def test_a_named_encoding_settles_the_rest(text, encoding):
    assert read(text.encode(encoding), encoding=encoding) == text


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-9", "not a text encoding"), ("zip", "not a text encoding"), ("utf-8", "Line 2 of")],
)
def test_a_wrong_encoding_is_named(encoding, cause):
    with pytest.raises(minrank.MinrankError, match=cause):
        read("a\né\n".encode("cp1252"), encoding=encoding)


SAVED_RECORDS = {
    "a.jsonl": json_lines(RECORDS),
    "blank lines.JSONL": "\r\n" + json_lines(RECORDS, "\r\n\r\n", ensure_ascii=False),
    "marked.ndjson": json_lines(RECORDS, ensure_ascii=False).encode("utf-16"),
    "misnamed.txt": json_lines(RECORDS).encode("utf-8-sig"),
    "capital.jsonl": json_lines([{"Text": line} for line in [*LINES, None]]),
    "strings.jsonl": json_lines(LINES),
    "list.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", SAVED_RECORDS)
def test_json_records_give_their_text(name):
    assert read(SAVED_RECORDS[name], name) == "\n".join(LINES) + "\n"


@pytest.mark.parametrize("text", ["[1] A footnote.", '{"debug": true}\n', "[section]\nkey = 1\n"])
def test_other_text_with_brackets_stays_whole(text):
    assert read(text) == text


@pytest.mark.quick
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ('{"text": "a"}\n{"body": "b"}', "Line 2 .* fields: body.*text_field="),
        ('{"text": "a"}\n\n{"text": "b', "line 3 is not valid JSON"),
        ('{"text": ["a"]}\n{"text": ["b"]}', "has no text"),
    ],
)
def test_a_bad_record_is_named(data, cause):
    with pytest.raises(minrank.MinrankError, match=cause):
        read(data, "a.json")


def test_the_encoding_and_the_field_reach_the_audit_and_the_task(cli, audit):
    records = json_lines([{"body": f"{n} {RUSSIAN}"} for n in range(40)], ensure_ascii=False)
    Path("a.jsonl").write_text(records, encoding="cp1251")
    Path("a.txt").write_text("".join(f"{n} {RUSSIAN}" for n in range(40)), encoding="utf-8")
    keys = {"encoding": "cp1251", "text_field": "body"}
    assert cli("audit", *SMALL, "text=a.txt", "out=plain")[0] == 0
    said = cli("audit", *SMALL, "text=a.jsonl", "out=out", *map("=".join, keys.items()))[1]
    assert "read as cp1251, from each record's `body`" in said
    assert summary()["texts"][0]["truncation"] == summary("plain")["texts"][0]["truncation"]
    assert minrank.Text(path="a.jsonl", **keys).text == Path("a.txt").read_bytes()


@pytest.mark.parametrize("with_base", [True, False])
def test_an_adapter_is_not_passed_over(audit, with_base):
    folder = Path("model" if with_base else "adapter")
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(minrank.MinrankError, match="merge_and_unload"):
        tiny.audit(folder)


def rename_weights(old, new):
    weights = load_file("model/model.safetensors")
    renamed = {name.replace(old, new, 1): weight.clone() for name, weight in weights.items()}
    del weights
    save_file(renamed, "model/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module._orig_mod."),
        ("", "_orig_mod.module."),
        ("mlp.", "mlp._orig_mod."),
    ],
)
def test_the_weights_of_a_compiled_model_load(audit, old, new):
    rename_weights(old, new)
    assert load("model", "cpu", "float32")[0].digest() == audit.model["sha256"]


@pytest.mark.parametrize("step", ["_config", "_language_model"])
def test_a_bug_of_ours_is_not_blamed_on_the_checkpoint(audit, monkeypatch, step):
    monkeypatch.setattr(f"minrank.pretrained.loading.{step}", None)
    with pytest.raises(TypeError):
        load("model", "cpu", "float32")


def test_a_lack_of_memory_is_not_blamed_on_the_checkpoint(audit, monkeypatch):
    def allocate(*_, **__):
        raise MemoryError

    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_pretrained", allocate)
    with pytest.raises(minrank.MinrankError, match="ran out of memory"):
        tiny.audit("model")


def test_another_prefix_is_named(audit):
    rename_weights("", "policy.net.")
    with pytest.raises(minrank.MinrankError, match=r"begin with `policy\.net\.`"):
        tiny.audit("model")


def test_a_sentencepiece_file_alone_is_a_tokenizer(audit):
    for path in Path("model").glob("tokenizer*"):
        path.unlink()
    with Path("model/tokenizer.model").open("wb") as file:
        sentences = iter(tiny.prose().split("\n"))
        options = {"vocab_size": 60, "model_type": "bpe", "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences, model_writer=file, **options
        )
    own = sentencepiece.SentencePieceProcessor(model_file="model/tokenizer.model")
    tokenizer = load("model", "cpu", "float32")[1]
    assert tokenizer("the rank is low", add_special_tokens=False)["input_ids"] == own.encode(
        "the rank is low"
    )
    assert tiny.audit("model").complete
    Path("model/tokenizer.model").write_bytes(b"cut short")
    with pytest.raises(minrank.MinrankError, match="SentencePiece"):
        tiny.audit("model")


def test_float64_weights_are_audited_and_shrunk_as_they_are(audit):
    tiny.save(tiny.build("llama").double(), "model")
    double = tiny.audit("model", dtype="auto", loss_budget=5)
    assert double.settings["dtype"] == "float64"
    for own, single in zip(double.truncation, audit.truncation, strict=True):
        assert own["loss"] == pytest.approx(single["loss"], abs=1e-3)
    shrink = tiny.shrink("model", out="shrunk", dtype="auto", cache=0.5)
    assert minrank.load_pretrained(shrink.folder).dtype == torch.float64


@pytest.mark.parametrize("made_by", ["audit", "shrink"])
@torch.no_grad()
def test_a_static_cache_is_filled_in_chunks(audit, made_by):
    if made_by == "audit":
        model = minrank.apply_cut(tiny.build("llama"), audit, rank=4, method="allotted")
    else:
        model = minrank.load_pretrained(tiny.shrink("model", cache=0.5).folder)
    ids = torch.arange(4, 24).view(2, 10)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    chunked = model.generate(ids, cache_implementation="static", prefill_chunk_size=4, **options)
    torch.testing.assert_close(
        chunked.logits, model.generate(ids, **options).logits, atol=1e-3, rtol=0
    )


def test_error_bars_and_the_budget_lie_within_the_chart(audit):
    spec = charts_of(audit)[0].spec
    bottom, top = spec["layer"][0]["encoding"]["y"]["scale"]["domain"]
    ends = [point[end] for point in spec["data"]["values"] for end in ("low", "high")]
    assert bottom <= min(ends) < max(ends) < 5 <= top


def test_changed_projections_are_noticed_and_fitted_again(cli, audit):
    tiny.audit("model")
    (path,) = Path("out/texts").glob("*.safetensors")
    whole = path.read_bytes()
    path.write_bytes(whole[:-600] + bytes(512) + whole[-88:])
    assert cli("report", "out")[0] == 1
    with pytest.raises(minrank.MinrankError, match="damaged"):
        minrank.apply_cut(tiny.build("llama"), "out", rank=4)
    tiny.audit("model")
    assert path.read_bytes() == whole
