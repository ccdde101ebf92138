"""`model=transformers`, held against the library itself."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import summary, sweep

import minrank
from minrank import MinrankError, Signature, Transformers, UnsupportedRank
from minrank.render.results import open_results
from minrank.store.out import OutFolder
from minrank.tasks.corpora import read_corpus

SIGNATURE = Signature(
    seq_len=12, input_size=50, output_size=50, inputs="tokens", outputs="labels", causal=True
)
TEXT = {"task.path": "train.txt", "task.test_path": "test.txt", "seq_len": 16}
BPE = TEXT | {"task.tokenizer": "bpe", "task.vocab_size": 300}
TINY = {"model.config.hidden_size": 16, "model.config.num_hidden_layers": 1}


@pytest.fixture(scope="module")
def prose():
    return read_corpus("python_docs", 0).decode(errors="ignore")


@pytest.fixture(autouse=True)
def texts(prose, in_empty_folder):
    Path("train.txt").write_text(prose[:30_000], encoding="utf-8")
    Path("test.txt").write_text(prose[30_000:36_000] + " déjà vu 1234567", encoding="utf-8")


def built(rank=8, **arguments):
    return Transformers(signature=SIGNATURE, rank=rank, **arguments)


def arguments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


@torch.no_grad()
def stock_loss(folder, span=17, loader=transformers.AutoTokenizer):
    """Return the test file's loss and bits per byte, by transformers alone."""
    tokenizer = loader.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    text = Path("test.txt").read_text(encoding="utf-8")
    ids = torch.tensor(tokenizer(text).input_ids)
    rows = ids[: len(ids) // span * span].view(-1, span)
    loss = model(rows, labels=rows).loss.item()
    return loss, loss / math.log(2) * len(ids) / len(text.encode())


@pytest.mark.parametrize(
    ("family", "key", "more"),
    [
        ("llama", "head_dim", {}),
        ("qwen3", "head_dim", {}),
        ("deepseek_v3", "kv_lora_rank", {"model.config.num_hidden_layers": 2}),
        ("mamba2", "state_size", {}),
    ],
)
def test_a_search_leaves_a_stock_checkpoint_with_the_reported_loss(cli, family, key, more):
    settings = BPE | TINY | more | {"model.family": family, "model.rank_key": key}
    settings |= {"trainer.max_steps": 4, "optimizer.lr": 0.01, "find.seeds": 1, "find.max_rank": 4}
    given = ["model=transformers", "task=text", "out=out", "logger=csv", "hydra/launcher=basic"]
    code, said, errors = cli("find", *given, *arguments(settings))
    assert code == 0, errors
    runs = minrank.load_sweep("out").runs
    assert {run.settings["rank"] for run in runs} == ({2, 4} if key == "head_dim" else {1, 2, 4})
    assert ("does not take ranks 1 and 3" in said) == (key == "head_dim")
    assert summary()["baselines"]["no_attention"] is not None
    for run in (run for run in runs if run.settings["model.attention"] is None):
        loss, bits = stock_loss(run.folder / "hf")
        assert run.loss == pytest.approx(loss, abs=1e-5)
        assert not (run.folder / "hf/README.md").exists()
        assert run.metrics["bits_per_byte"] == pytest.approx(bits, rel=0.005)
        assert json.loads((run.folder / "hf/config.json").read_text())[key] == run.settings["rank"]
    assert f"transformers loads it from runs/{Path(summary()['checkpoint']).parent.name}/hf" in said


def test_a_family_whose_tokenizer_the_library_replaces_says_how_to_load_it():
    settings = BPE | TINY | {"model.family": "qwen2"}
    (run,) = sweep(model="transformers", task="text", rank=4, steps=2, settings=settings).runs
    assert "PreTrainedTokenizerFast" in (run.folder / "hf/README.md").read_text()
    loss, _ = stock_loss(run.folder / "hf", loader=transformers.PreTrainedTokenizerFast)
    assert run.loss == pytest.approx(loss, abs=1e-5)


def test_a_run_goes_into_audit_and_shrink(cli):
    (run,) = sweep(model="transformers", task="text", rank=8, steps=2, settings=TEXT | TINY).runs
    given = [f"checkpoint={run.folder / 'hf'}", "text=train.txt", "logger=csv"]
    for command in (["audit", "tokens=512"], ["shrink", "cache=0.5", "tokens=512"]):
        code, _, errors = cli(*command, *given, f"out={command[0]}")
        assert code == 0, errors


def test_the_state_is_the_real_cache():
    layers, groups, tokens = 2, 2, 12
    assert built(6).count_state() == 2 * layers * groups * 6 * tokens
    assert built(attention=False).count_state() == 0
    small, large = (built(n, family="mamba2", rank_key="state_size").count_state() for n in (2, 3))
    # Each of 128 channels has one more number, and so have B and C at each of the 4 taps.
    assert large - small == layers * (128 + 2 * 4)


def test_the_control_is_the_same_model_shown_each_token_alone():
    whole, alone = built().eval(), built(attention=False).eval()
    alone.load_state_dict(whole.state_dict())
    x = torch.randint(50, (3, 12))
    torch.testing.assert_close(alone(x)[:, 7], whole(x[:, 7:8])[:, 0])
    assert not torch.allclose(alone(x)[:, 7], whole(x)[:, 7])


def test_a_mixture_of_experts_trains_on_the_librarys_loss(monkeypatch):
    model = built(family="mixtral", config={"output_router_logits": True})
    monkeypatch.setattr(Transformers, "task", minrank.Task())
    x, y = torch.randint(50, (2, 3, 12))
    output = model.network(x, labels=y, shift_labels=y)
    torch.testing.assert_close(model.training_step({"x": x, "y": y}, 0), output.loss)


def test_like_takes_a_checkpoints_sizes_and_runs_none_of_its_code():
    config = transformers.Qwen3Config(
        hidden_size=24, intermediate_size=40, num_hidden_layers=1, head_dim=6
    ).to_dict() | {"num_attention_heads": 3, "num_key_value_heads": 1}
    config |= {"auto_map": {"AutoModelForCausalLM": "own.Model"}, "dtype": "bfloat16"}
    Path("big").mkdir()
    Path("big/own.py").write_text("open('ran', 'w')")
    Path("big/config.json").write_text(json.dumps(config | {"attn_implementation": "a/kernel"}))
    given = {"model": "transformers", "task": "text", "rank": 4, "steps": 1}
    (run,) = sweep(**given, settings=TEXT | {"model.like": "big"}).runs
    saved = json.loads((run.folder / "hf/config.json").read_text())
    sizes = [saved[key] for key in ("model_type", "hidden_size", "head_dim", "vocab_size")]
    assert sizes == ["qwen3", 24, 4, 256]
    assert "auto_map" not in saved
    assert built(like="big").usual_rank == 6

    Path("big/config.json").write_text(json.dumps(config | {"intermediate_size": 8}))
    assert len(sweep(**given, settings=TEXT | {"model.like": "big"}).runs) == 2
    Path("big/config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(MinrankError, match="own code is never run"):
        built(like="big")
    shutil.rmtree("big")
    assert minrank.load_model(run)(torch.zeros(1, 4, dtype=torch.long)).shape == (1, 4, 256)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"family": "lama"}, "Did you mean llama"),
        ({"family": "vit"}, "no causal language model"),
        ({"config": {"hiden_size": 32}}, "Did you mean hidden_size"),
        ({"config": {"hidden_size": 30}}, "not a multiple"),
        ({"config": {"head_dim": 8}}, "gets rank"),
        ({"config": {"vocab_size": 40}}, "has 50 tokens"),
        ({"config": {"attn_implementation": "a/kernel"}}, "not part of an architecture"),
        ({"family": "gpt2"}, "changes neither"),
        ({"family": "gpt2", "config": {"head_dim": 4}, "rank_key": "n_layer"}, "not a field"),
        ({"family": "deepseek_v3", "rank_key": "kv_lora_rnak"}, "Did you mean kv_lora_rank"),
        ({"family": "mamba2"}, "cannot vary.*state_size"),
        ({"like": "./nowhere/at/all"}, "no config.json"),
    ],
)
def test_what_cannot_be_built_is_refused(given, cause):
    with pytest.raises(MinrankError, match=cause) as caught:
        built(**given)
    assert not isinstance(caught.value, UnsupportedRank)


def test_fields_that_a_config_reads_and_does_not_declare_are_taken():
    config = built(config={"rope_theta": 50.0}).network.config
    assert config.rope_parameters["rope_theta"] == 50
    assert built(family="qwen2", rank=6).network.model.layers[0].self_attn.head_dim == 6


def test_the_rank_needed_is_charted_against_a_swept_field(cli):
    given = ["-m", "model=transformers", "task=text", "model.config.hidden_size=16,24", "rank=2"]
    given += ["model.config.num_hidden_layers=1", "task.target_loss=9", "trainer.max_steps=1"]
    given += ["out=out", "logger=csv", "hydra/launcher=basic", *arguments(TEXT)]
    assert cli("train", *given)[0] == 0
    charts = open_results(OutFolder.open(Path("out"))).exhibits()[0]
    points = charts["rank_needed_by_model_config_hidden_size"]()["datasets"]["points"]
    assert [(point["x"], point["y"]) for point in points] == [(16, 2), (24, 2)]
    # The Python API names the same runs.
    config = {"hidden_size": 16, "num_hidden_layers": 1}
    settings = TEXT | {"model.config": config, "task.target_loss": 9}
    assert (
        len(sweep(model="transformers", task="text", rank=2, steps=1, settings=settings).runs) == 2
    )
