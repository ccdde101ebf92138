"""`minrank shrink` as people use it: its files, its messages, resuming and W&B."""

import json
import shutil
from pathlib import Path

import pytest
import tiny_models as tiny
import torch
from dashboard_client import dashboard
from helpers import rows, summary
from shell import in_terminal, run_as_printed
from wandb_server import Server

import minrank
from minrank.pretrained.losses import Loss
from minrank.shrink import distillation, fit, refining
from minrank.shrink.measure import ShrinkScorer

SMALL = ["checkpoint=model", "text=a.txt", "context=16", "tokens=256", "cache=0.5", "curve=[]"]
SMALL += ["out=out", "logger=csv"]
WEIGHTS = "model/model.safetensors"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tiny.trained("llama"), tmp_path_factory.mktemp("llama"))


@pytest.fixture(autouse=True)
def files(saved, in_empty_folder, monkeypatch):
    monkeypatch.setattr(refining, "KEY_STEPS", 5)
    monkeypatch.setattr(refining, "LATENT_STEPS", 5)
    monkeypatch.setattr(fit, "STORED_TOKENS", 48)
    shutil.copytree(saved, "model")
    Path("a.txt").write_text(tiny.prose(), encoding="utf-8")


def shrink(cli, *arguments):
    given = {argument.partition("=")[0] for argument in arguments}
    return cli("shrink", *(a for a in SMALL if a.partition("=")[0] not in given), *arguments)


def refusal(cli, *arguments):
    code, out, err = shrink(cli, *arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert not Path("out").exists()
    return err


@pytest.mark.parametrize(("share", "chart"), [("layer", "latent_size"), ("head", "key_size")])
def test_the_report_has_losses_baselines_sizes_and_speeds(cli, share, chart):
    name = "=1+1 <img src=x>, é.txt"
    Path(name).write_text(tiny.prose(seed=1), encoding="utf-8")
    code, out, _ = shrink(cli, f"test_text={name}", "curve=0.25,0.75", f"share={share}")
    assert code == 0
    result, scores, saving, *_, step = out.split("\n\n")[-2].splitlines()
    assert "keeps 50% of its cache" in result and "plain SVD of keys and values adds" in scores
    assert "128 bytes a token instead of 256" in saving and "load_pretrained('out/model')" in step
    assert [(row["text"], row["context"]) for row in rows(name="losses.csv")] == [
        (text, context) for text in ("a.txt (held out)", f"'{name}") for context in ("16", "64")
    ]
    methods = {row["method"] for row in rows(name="curve.csv")}
    assert methods == {"saved", "fitted", "plain_keys", "plain_both", "audit"}
    sizes = [
        row[key]
        for row in rows(name="sizes.csv")
        for key in row
        if key.endswith("_size") and key != "full_size"
    ]
    assert 4 * sum(map(int, sizes)) == summary()["after"]["cache_bytes_per_token"] == 128
    assert [row["batch"] for row in rows(name="speed.csv")] == ["1", "16"]
    assert "<img src=x>" not in Path("out/report.html").read_text()

    shutil.rmtree("model")
    derived = [Path("out", name) for name in ("losses.csv", "summary.json", "report.html")]
    before = [path.read_bytes() for path in derived]
    for path in derived:
        path.unlink()
    assert cli("report", "out", "export=svg,tex")[0] == 0
    assert [path.read_bytes() for path in derived] == before
    assert {path.stem for path in Path("out/figures").iterdir()} >= {"loss", chart}
    client = dashboard()
    for page in ("/", "/results?in=out"):
        assert "keeps 50% of its cache" in client.get(page).text


@pytest.mark.parametrize(("after", "slower"), [(2.0, True), (0.5, False)])
def test_slower_decoding_is_pointed_out(cli, monkeypatch, after, slower):
    timer = "minrank.shrink.measure.seconds_a_step"
    monkeypatch.setattr(timer, lambda *_: [1.0, after])
    assert ("Decoding got slower: 2.00x at batch 1" in shrink(cli)[1]) == slower


def test_an_encoding_that_was_guessed_is_printed(cli):
    Path("b.txt").write_text(tiny.prose(seed=1), encoding="utf-16")
    assert "b.txt is not UTF-8, and was read as utf-16" in shrink(cli, "test_text=b.txt")[1]


def test_the_free_half_of_an_ungrouped_cache_is_pointed_out(cli):
    assert "is free" not in shrink(cli)[1]
    tiny.save(tiny.build("gpt2"), "model")
    assert "is free" in shrink(cli)[1]
    assert summary()["losses"][0]["increase"] == pytest.approx(0, abs=1e-4)


def test_another_budget_reuses_the_fit_and_gives_what_a_new_out_would(cli, monkeypatch):
    shrink(cli)
    shrink(cli, "cache=0.25", "share=head", "out=fresh")
    monkeypatch.setattr(fit, "add_batch", None)
    monkeypatch.setattr(refining.KeyTruncation, "costs_by_rank", None)
    assert shrink(cli, "cache=0.25", "share=head")[0] == 0
    assert Path("out", WEIGHTS).read_bytes() == Path("fresh", WEIGHTS).read_bytes()
    assert "already shrunk" in shrink(cli, "cache=0.25", "share=head")[2]
    tiny.save(tiny.build("llama", seed=1), "other")
    assert "holds a shrink of model" in shrink(cli, "checkpoint=other")[2]


def test_it_resumes_in_every_stage_and_ends_as_if_left_alone(cli, monkeypatch):
    arguments = ["share=head", "tokens=2048", "distill_steps=4", "distill_lr=0.001"]
    Path("a.txt").write_text(tiny.prose(3000), encoding="utf-8")
    monkeypatch.setattr(fit, "SECONDS_BETWEEN_SAVES", 0)
    shrink(cli, *arguments, "out=alone")

    def interrupt_second_call(owner, name):
        calls, right = [], getattr(owner, name)

        def counted(*given):
            calls.append(name)
            if len(calls) == 2:
                raise KeyboardInterrupt
            return right(*given)

        monkeypatch.setattr(owner, name, counted)
        return calls

    steps = [(fit, "add_batch"), (refining.KeyTruncation, "refine"), (distillation, "_gradients")]
    calls = [interrupt_second_call(*step) for step in steps]
    for _ in steps:
        assert shrink(cli, *arguments)[0] == 130
        assert (cli("report", "out")[0], Path("out/model").exists()) == (1, False)
    assert shrink(cli, *arguments)[0] == 0
    # Two batches, two layers and four steps, each with the one call that was interrupted.
    assert list(map(len, calls)) == [3, 3, 5]
    assert Path("out", WEIGHTS).read_bytes() == Path("alone", WEIGHTS).read_bytes()
    assert summary()["distillation"] == summary("alone")["distillation"]


def test_damage_is_noticed_and_mended(cli):
    shrink(cli)
    whole = Path("out", WEIGHTS).read_bytes()
    for path in [Path("out", WEIGHTS), *Path("out/fit").glob("*/*")]:
        path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    code, out, _ = cli("report", "out")
    assert (code, "model.safetensors differs" in out) == (1, True)
    # Damage cannot be told from fine-tuning.
    assert shrink(cli)[0] == 2
    Path("out", WEIGHTS).unlink()
    assert shrink(cli)[0] == 0
    assert Path("out", WEIGHTS).read_bytes() == whole
    Path("out/shrink.json").write_text("{")
    assert (cli("report", "out")[0], shrink(cli)[0], cli("report", "out")[0]) == (2, 0, 0)


def test_a_budget_that_nothing_meets_keeps_the_earlier_model(cli, monkeypatch):
    monkeypatch.setattr(
        ShrinkScorer, "of_fraction", lambda *_, **__: Loss(loss=1, increase=0.1, standard_error=0)
    )
    shrink(cli)
    whole = Path("out", WEIGHTS).read_bytes()
    code, _, err = shrink(cli, "cache=null", "loss_budget=0.01")
    assert code == 2
    assert "No smaller cache stays within loss_budget=0.01" in err.splitlines()[-1]
    assert (Path("out", WEIGHTS).read_bytes(), cli("report", "out")[0]) == (whole, 0)


def test_a_budget_must_also_hold_at_the_longer_context(cli, monkeypatch):
    def made_up(self, share, part, elsewhere):
        enough = share >= (0.25 if part.context == 16 else 0.75)
        return Loss(loss=0, increase=0 if enough else 9, standard_error=None)

    monkeypatch.setattr(ShrinkScorer, "of_fraction", made_up)
    assert shrink(cli, "cache=null", "loss_budget=1")[0] == 0
    assert (summary()["cache"], summary()["confirmed"]) == (0.75, True)


def test_a_budget_missed_on_a_test_text_exits_with_1(cli):
    # Two letters span few directions, and prose needs the rest.
    Path("narrow.txt").write_text("".join(f"{n:b}" for n in range(400)))
    arguments = ["text=narrow.txt", "test_text=a.txt", "cache=null", "loss_budget=0.1"]
    code, out, _ = shrink(cli, *arguments)
    assert code == 1
    assert "NOT confirmed" in out
    assert "on a.txt in windows of" in summary()["sentence"]
    assert summary()["losses"][0]["within_budget"]
    assert (shrink(cli, *arguments)[0], cli("report", "out")[0]) == (1, 1)
    assert summary()["choice"]["model"] == "original"
    page = dashboard().get("/results?in=out").text
    assert ("has problems" in page, 'class="verdict"' in page) == (True, False)
    worst = max(row["increase"] for row in summary()["losses"])
    run_as_printed(in_terminal(out))
    assert [text["key"] for text in summary()["texts"]] == ["text", "text"]
    assert max(row["increase"] for row in summary()["losses"]) < worst / 2


def test_distillation_that_harms_is_dropped(cli):
    shrink(cli, "cache=0.9", "out=plain")
    assert "was dropped" in shrink(cli, "cache=0.9", "distill_steps=5", "distill_lr=3")[1]
    assert Path("out", WEIGHTS).read_bytes() == Path("plain", WEIGHTS).read_bytes()


def test_stored_activations_do_not_grow_with_the_text(cli, monkeypatch):
    stored, store = [], fit.store_activations
    monkeypatch.setattr(
        fit, "store_activations", lambda a, part, c: stored.append(len(part)) or store(a, part, c)
    )
    shrink(cli, "tokens=null")
    assert (stored, summary()["tokens"]["fit"] > 900) == ([3], True)


def test_a_short_text_or_model_says_where_it_was_not_tested(cli):
    Path("short.txt").write_text(tiny.prose(25), encoding="utf-8")
    assert "too short to test at 64 tokens" in shrink(cli, "text=short.txt")[1]
    assert "no longer context" in shrink(cli, "context=40")[1]


BAD = {
    "cache=0": "greater than 0",
    "cache=1.5": "less than or equal to 1",
    "cache=25%": "valid number",
    "cache=0.01": "must keep",
    "cache=null": "exactly one",
    "loss_budget=0.1": "exactly one",
    "cache=null loss_budget=0": "greater than 0",
    "parts=keys": "the values are half of it",
    "curve=0.01": "must keep",
    "share=group": "'layer' or 'head'",
    "distill_lr=0.1": "without distill_steps",
    "cash=0.5": "Did you mean cache?",
    "text=short.txt": "too short",
    "test_text=short.txt": "too short to test on",
    "test_text=absent.txt": "No such file",
    "test_text=": "test_text is empty",
    "encoding=utf-9": "not a text encoding",
    "text_field=body": "is for JSON records",
    "context=100": "66 positions",
    "out=.": "in place of model",
}


@pytest.mark.parametrize("arguments", BAD)
def test_bad_input_gets_one_line_and_writes_nothing(cli, arguments):
    Path("short.txt").write_text("Too short.")
    assert BAD[arguments] in refusal(cli, *arguments.split())


def test_an_encoder_and_a_huge_model_are_refused_before_their_weights_are_read(cli):
    tiny.build("bert").config.save_pretrained("encoder")
    assert "is an encoder" in refusal(cli, "checkpoint=encoder")
    config = tiny.build("llama").config
    config.intermediate_size = 10**11
    config.save_pretrained("huge")
    assert "GB of memory" in refusal(cli, "checkpoint=huge")


def test_loading_runs_nothing_from_the_folder_and_names_what_is_wrong(cli):
    shrink(cli)
    Path("out/model/modeling_shrunk.py").write_text("raise SystemExit('it ran')")
    assert minrank.load_pretrained("out", dtype=torch.bfloat16).dtype == torch.bfloat16
    assert "already shrunk" in shrink(cli, "checkpoint=out/model", "out=again")[2]
    config = json.loads(Path("out/model/config.json").read_text())
    for name, changes in {"newer": {"shrunk_format": 99}, "other": {"shrunk_layers": []}}.items():
        shutil.copytree("out/model", name)
        Path(name, "config.json").write_text(json.dumps(config | changes))
    causes = {
        "absent": "not a folder",
        "model": "AutoModelForCausalLM",
        "newer": "Upgrade",
        "other": "Cannot load",
    }
    for folder, cause in causes.items():
        with pytest.raises(minrank.MinrankError, match=cause):
            minrank.load_pretrained(folder)


def test_wandb_gets_the_tables_the_charts_and_the_summary(cli, monkeypatch):
    server = Server()
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "a" * 40)
    try:
        assert shrink(cli, "logger=wandb", "curve=0.75", f"checkpoint={Path.cwd()}/model")[0] == 0
    finally:
        server.stop()
    (run,) = server.runs.values()
    assert run["displayName"] == "shrink model"
    assert str(Path.cwd()) not in f"{run} {server.uploads}"
    tables = [json.loads(body) for path, body in server.uploads if path.endswith(".table.json")]
    (sizes,) = {json.dumps(table["data"]) for table in tables if "latent_size" in table["columns"]}
    assert json.loads(sizes) == [list(row.values()) for row in summary()["sizes"]]
    assert sum(b"<svg" in body for path, body in server.uploads if "charts" in path) == 3
    (final,) = (json.loads(body) for path, body in server.uploads if "wandb-summary" in path)
    assert (final["cache_kept"], final["verdict"]) == (0.5, summary()["sentence"])


def test_a_budget_needs_more_than_one_window_to_choose_on(cli):
    assert "eight windows" in refusal(cli, "cache=null", "loss_budget=0.1", "tokens=64")


def test_settings_of_how_a_model_is_called_change_nothing(cli):
    shrink(cli, "out=plain")
    expected = tiny.audit("model", out="plain audit").truncation
    calls = {"return_dict": False, "output_attentions": True, "output_hidden_states": True}
    calls |= {"use_cache": False, "torchscript": True, "chunk_size_feed_forward": 5}
    config = Path("model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | calls))
    Path("model/generation_config.json").write_text('{"max_new_tokens": -3}')
    code, out, _ = shrink(cli)
    assert (code, "generation settings are invalid" in out) == (0, True)
    assert Path("out", WEIGHTS).read_bytes() == Path("plain", WEIGHTS).read_bytes()
    assert (
        minrank.load_pretrained("out").generate(torch.tensor([[4, 5]]), max_new_tokens=1).numel()
        == 3
    )
    assert tiny.audit("model", out="audit").truncation == expected


def test_no_window_that_was_fitted_on_is_tested_on(cli):
    out = shrink(cli, "test_text=a.txt", "tokens=null")[1]
    tokens = summary()["tokens"]
    tested = next(row["tokens"] for row in summary()["losses"] if row["text"] == "a.txt")
    assert (tested, "left out as repeats" in out) == (tokens["test"], True)
