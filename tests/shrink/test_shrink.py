"""Shrunk models, against the originals, closed forms and planted ranks."""

import copy
import itertools
import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import pytest
import tiny_models as tiny
import torch
import transformers
from tiny_models import CAUSAL, HEADS, SIZE, WIDTH

import minrank
from minrank.data.textfile import TextFile
from minrank.pretrained.attention import fit_projections
from minrank.pretrained.loading import load
from minrank.pretrained.losses import cache_of
from minrank.pretrained.windows import TextWindows
from minrank.shrink import refining
from minrank.shrink.directions import Activations, best_directions
from minrank.shrink.refining import KeyTruncation
from minrank.shrink.texts import split_texts
from minrank.theory.spectra import allot

CUTS = {
    "layer": {"cache": 0.375},
    "head": {"cache": 0.5, "share": "head"},
    "layer keys": {"cache": 0.75, "parts": "keys"},
}
CASES = [*itertools.product(CAUSAL, ["layer", "head"])]
CASES += [(kind, "layer keys") for kind in ("gpt2", "llama", "qwen3")]
IDS = torch.randint(4, 260, (2, 30), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", autouse=True)
def brief():
    """Pages and timings have tests of their own, and a few refining steps take the same path as many."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("minrank.render.page.Page.standalone", lambda _: "")
        patch.setattr("minrank.shrink.refining.KEY_STEPS", 10)
        patch.setattr("minrank.shrink.refining.LATENT_STEPS", 10)
        patch.setattr("minrank.shrink.measure.seconds_a_step", lambda *_: [1, 1])
        yield


@pytest.fixture(scope="module")
def shrunk(tmp_path_factory):
    """Return a family's original model, a shrunk one loaded afresh, and the shrink's result."""
    home, done = tmp_path_factory.mktemp("shrunk"), {}
    (home / "text.txt").write_text(tiny.prose(), encoding="utf-8")

    def get(kind, **options):
        if not (home / kind).exists():
            tiny.save(tiny.build(kind), home / kind)
        key = f"{kind}{sorted(options.items())}"
        if key not in done:
            result = tiny.shrink(home / kind, home / "text.txt", home / f"out {kind}", **options)
            done[key] = result.folder.rename(home / str(len(done))), result
        folder, result = done[key]
        return tiny.build(kind), minrank.load_pretrained(folder), result

    return get


def cache_bytes(model, ids):
    cache = cache_of(model(ids, use_cache=True))
    return sum(x.nbytes for layer in cache.layers for x in (layer.keys, layer.values))


def dealt(checkpoint, text, stack, context=16, tokens=256):
    audited, tokenizer = load(str(checkpoint), "cpu", "float32")

    def read(file, context, tokens):
        store = stack.enter_context(TemporaryFile())  # noqa: SIM115
        return TextWindows(file, audited, tokenizer, store, context=context, tokens=tokens, seed=0)

    files = {"text": TextFile.open(Path(text))}
    return split_texts(files, {}, read, context=context, longest=66, tokens=tokens)


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-3, rtol=0)


@pytest.mark.quick
@pytest.mark.parametrize("share", ["layer", "head"])
@pytest.mark.parametrize("kind", CAUSAL)
@torch.no_grad()
def test_the_whole_cache_gives_the_models_own_logits(shrunk, kind, share):
    original, model, _ = shrunk(kind, cache=1, share=share)
    close(model(IDS).logits, original(IDS).logits)


@pytest.mark.parametrize(("kind", "cut"), CASES)
@torch.no_grad()
def test_the_cache_holds_its_share_and_decodes_like_a_full_pass(shrunk, kind, cut):
    original, model, result = shrunk(kind, **CUTS[cut])
    for ids in (IDS[:, :5], IDS):
        assert cache_bytes(model, ids) / cache_bytes(original, ids) == CUTS[cut]["cache"]
    assert result.findings.cache == CUTS[cut]["cache"]
    state, logits = {}, []
    for piece in IDS.split([7, 1, 1, 6, 1, 4, *[1] * 10], 1):
        output = model(piece, use_cache=True, **state)
        state = {name: value for name, value in output.items() if value is cache_of(output)}
        logits.append(output.logits)
    close(torch.cat(logits, 1), model(IDS).logits)
    assert (model(IDS).logits - original(IDS).logits).abs().max() > 0.01


@pytest.mark.parametrize(("kind", "cut"), CASES)
@torch.no_grad()
def test_it_generates_with_padding_beams_and_sampling(shrunk, kind, cut):
    _, model, _ = shrunk(kind, **CUTS[cut])
    ids, mask = IDS[:, :8], torch.tensor([[1] * 8, [0] * 3 + [1] * 5])
    options = {"max_new_tokens": 8, "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def logits(ids=ids, mask=mask, **more):
        torch.manual_seed(0)
        return torch.stack(model.generate(ids, attention_mask=mask, **options, **more).logits, 1)

    padded = logits()
    close(padded[1:], logits(ids[1:, 3:], mask[1:, 3:]))
    close(padded, logits(cache_implementation="static"))
    for more in ({"num_beams": 2}, {"do_sample": True}):
        close(logits(**more), logits(use_cache=False, **more))
    model.set_attn_implementation("eager")
    close(padded, logits())


@pytest.mark.parametrize(
    ("kind", "cut"), [*itertools.product(["gpt2", "qwen3"], ["layer", "head"])]
)
def test_it_is_fine_tuned_and_saved_again(shrunk, kind, cut):
    _, model, _ = shrunk(kind, **CUTS[cut])
    before = model(IDS, labels=IDS).loss.item()
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        optimizer.step()
    assert all(weight.grad is not None for weight in model.parameters())
    assert model.eval()(IDS, labels=IDS).loss.item() < before - 0.5
    copy.deepcopy(model).save_pretrained("again")
    assert Path("again/modeling_shrunk.py").is_file()
    close(minrank.load_pretrained("again")(IDS).logits, model(IDS).logits)


def test_transformers_alone_loads_it_and_saves_it_again(shrunk, tmp_path, monkeypatch):
    models = [shrunk(kind, **CUTS[cut])[1] for kind, cut in [("gpt2", "head"), ("llama", "layer")]]
    script = f"""
import json, sys
sys.modules["minrank"] = None
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
for index, folder in enumerate(sys.argv[1:]):
    AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    model.save_pretrained(str(index))
    print(json.dumps(model(torch.tensor({IDS.tolist()})).logits.tolist()))
"""
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    folders = [model.name_or_path for model in models]
    said = subprocess.check_output([sys.executable, "-c", script, *folders], text=True)
    for index, (model, line) in enumerate(zip(models, said.splitlines(), strict=True)):
        close(torch.tensor(json.loads(line)), model(IDS).logits)
        close(minrank.load_pretrained(str(index))(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("cut", ["layer", "head"])
@torch.no_grad()
def test_reported_losses_are_those_of_the_saved_model(shrunk, cut):
    original, model, result = shrunk("llama", **CUTS[cut])
    with ExitStack() as stack:
        texts = dealt(result.model["checkpoint"], result.texts[0]["path"], stack)
        windows = [part.batch(range(len(part))).inputs for _, part in texts.tests]
    assert [row["context"] for row in result.findings.losses] == [16, 64]
    for row, ids in zip(result.findings.losses, windows, strict=True):
        expected = [own(ids, labels=ids).loss.item() for own in (original, model)]
        assert [row["original_loss"], row["loss"]] == pytest.approx(expected, abs=1e-4)


def test_no_test_window_is_fitted_chosen_or_distilled_on():
    Path("a.txt").write_text(" ".join(f"{n:04}" for n in range(1000)))
    tokenizer = tiny.tokenizer(True)

    def numbers(part):
        rows = part.batch(range(len(part))).inputs
        words = ("".join(tokenizer.convert_ids_to_tokens(row[1:])).split("Ġ") for row in rows)
        return {word for row in words for word in row if len(word) == 4}

    with ExitStack() as stack:
        texts = dealt(tiny.save(tiny.build("gpt2"), "model"), "a.txt", stack)
        short, long = (numbers(part) for _, part in texts.tests)
        fit, choose, distil = map(numbers, (texts.train, texts.validation, texts.distil))
    assert min(map(len, (short, long, fit, choose, distil))) > 5
    assert not (short | long) & (fit | choose | distil)
    assert not choose & (fit | distil)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_the_kept_directions_have_the_least_weighted_error(seed):
    torch.manual_seed(seed)
    x = torch.randn(300, 6).double() @ torch.randn(6, 6).double()
    halves = torch.randn(2, 3, 3).double()
    found = best_directions(x.T @ x, halves @ halves.mT)
    weighted = x @ torch.block_diag(*halves)
    for rank in (1, 3, 5):
        down, up = found.narrow(rank)
        error = ((x - x @ down.T @ up.T) @ torch.block_diag(*halves)).square().sum().item()
        least = torch.linalg.svdvals(weighted)[rank:].square().sum().item()
        assert [error, found.gains[rank:].sum().item()] == pytest.approx([least] * 2, abs=0.05)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_allotted_ranks_gain_the_most_that_any_could(seed):
    torch.manual_seed(seed)
    gains = (torch.rand(3, 4) * torch.rand(3, 1)).sort(descending=True).values

    def gained(ranks):
        return sum(own[:rank].sum().item() for own, rank in zip(gains, ranks, strict=True))

    for total in range(3, 13):
        splits = (r for r in itertools.product(range(1, 5), repeat=3) if sum(r) == total)
        assert gained(allot(gains, total)) == pytest.approx(max(map(gained, splits)))


@torch.no_grad()
def test_each_heads_planted_sizes_are_found():
    model, keys, values = tiny.build("gpt2"), [2, 5, 3, 6], [4, 1, 7, 4]
    for block in model.transformer.h:
        for head in range(HEADS):
            # The keys and values themselves keep full rank: what reads them does not.
            unread = slice(head * SIZE + keys[head], (head + 1) * SIZE)
            block.attn.c_attn.weight[:, unread] = block.attn.c_attn.bias[unread] = 0
            block.attn.c_proj.weight[head * SIZE + values[head] : (head + 1) * SIZE] = 0
    result = tiny.shrink(tiny.save(model, "model"), share="head", loss_budget=1e-5, tokens=1024)
    found = [(row["key_size"], row["value_size"]) for row in result.findings.sizes]
    assert found == 2 * [*zip(keys, values, strict=True)]
    assert (result.findings.cache, result.findings.confirmed) == (0.5, True)
    assert result.findings.after["parameters"] < result.findings.before["parameters"]
    close(minrank.load_pretrained("out")(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_each_layers_planted_latent_is_found_under_rotation():
    model, ranks = tiny.build("llama"), [5, 11]
    for layer, rank in zip(model.model.layers, ranks, strict=True):
        shared = torch.randn(rank, WIDTH) / 10
        for part in (layer.self_attn.k_proj, layer.self_attn.v_proj):
            part.weight.copy_(torch.randn(len(part.weight), rank) @ shared)
    result = tiny.shrink(tiny.save(model, "model"), loss_budget=1e-5, tokens=1024)
    assert [row["latent_size"] for row in result.findings.sizes] == ranks
    close(minrank.load_pretrained("out")(IDS).logits, model(IDS).logits)


@torch.no_grad()
def test_the_baselines_are_the_svd_of_the_weights_and_the_audits_cut(shrunk):
    original, _, result = shrunk("gpt2", cache=0.75, curve=[0.25])
    losses = {(row["method"], row["cache"]): row["loss"] for row in result.findings.curve}
    assert losses["saved", 0.75] == result.findings.losses[0]["loss"]
    assert ("audit", 0.75) in losses
    with ExitStack() as stack:
        part = dealt(result.model["checkpoint"], result.texts[0]["path"], stack).tests[0][1]
        ids = part.batch(range(len(part))).inputs
    for key, end in [(("plain_keys", 0.75), 2 * WIDTH), (("plain_both", 0.25), 3 * WIDTH)]:
        model = copy.deepcopy(original)
        for block in model.transformer.h:
            weight = block.attn.c_attn.weight[:, WIDTH:end]
            left, values, right = torch.linalg.svd(weight, full_matrices=False)
            weight.copy_(left[:, :16] * values[:16] @ right[:16])
        assert losses[key] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


@torch.no_grad()
def test_distillation_brings_the_predictions_nearer_the_originals():
    ids = torch.tensor(tiny.tokenizer(True)(tiny.prose(seed=5))["input_ids"][:320]).view(-1, 16)
    original = tiny.trained("qwen3")
    tiny.save(original, "model")

    def divergence(**options):
        model = minrank.load_pretrained(tiny.shrink("model", cache=0.125, **options).folder)
        wanted, got = (own(ids).logits.log_softmax(-1) for own in (original, model))
        return (wanted.exp() * (wanted - got)).sum(-1).mean().item()

    assert divergence(distill_steps=60, distill_lr=0.02) < 0.9 * divergence()


@torch.no_grad()
def test_learned_positions_beyond_the_fitted_context_are_kept():
    model = tiny.build("gpt2")
    tokens, positions = model.transformer.wte.weight, model.transformer.wpe.weight
    # Tokens and early positions span 8 directions, and later positions 4 more. No layer adds any.
    tokens[:, 8:] = positions[:16, 8:] = positions[:, 12:] = 0
    for part in (model.transformer.h[0].attn.c_proj, model.transformer.h[0].mlp.c_proj):
        part.weight[:, 8:] = part.bias[8:] = 0
    result = tiny.shrink(tiny.save(model, "model"), cache=12 / 64)
    close(minrank.load_pretrained(result.folder)(IDS).logits, model(IDS).logits)


def test_refining_keys_lowers_their_error_on_other_windows():
    torch.manual_seed(0)
    q, k = torch.randn(2, 64, 2, 32, SIZE) @ torch.randn(2, 1, 2, SIZE, SIZE) / 4
    # The values follow one direction of the keys, which the scores alone do not single out.
    v = k @ torch.randn(2, SIZE, 1).expand(-1, -1, SIZE)
    moments = ((x.mT @ x).mean(0)[None] / 32 for x in (q, k))
    fitted = fit_projections(*moments, torch.zeros(1, 2, SIZE), units=2)
    joint = torch.cat([k, v], 1).transpose(1, 2).flatten(2)
    windows = [Activations(queries=q[:32], keys=k[:32], joint=joint[:32])]
    cut = KeyTruncation(fitted, 0, torch.eye(SIZE).expand(2, -1, -1), windows, torch.device("cpu"))

    def error(queries, keys):
        scores = q[32:] @ queries[..., :3] @ (k[32:] @ keys[..., :3]).mT
        return ((scores.softmax(-1) - (q[32:] @ k[32:].mT).softmax(-1)) @ v[32:]).square().sum()

    refined = cut.refine(torch.tensor([3, 3]))
    assert error(*refined) < 0.95 * error(fitted.queries[0], fitted.keys[0])


def test_refining_a_latent_lowers_its_error_on_other_windows(monkeypatch):
    monkeypatch.setattr(refining, "LATENT_STEPS", 100)
    monkeypatch.setattr(refining, "_LATENT_RATE", 0.01)
    torch.manual_seed(0)
    q, joint = torch.randn(24, 4, 1, 32, SIZE), torch.randn(24, 4, 32, 16) @ torch.randn(16, 16) / 4
    # A metric that misjudges the values leaves something to gain.
    metric = torch.stack([torch.eye(SIZE), torch.eye(SIZE) / 100])
    start = best_directions(joint.flatten(0, 2).T.cov(), metric)
    windows = [Activations(queries=q[i], keys=q[i], joint=joint[i]) for i in range(16)]

    def outputs(x):
        return (q[16:, :, 0] @ x[..., :SIZE].mT).softmax(-1) @ x[..., SIZE:]

    def error(down, up):
        return (outputs(joint[16:] @ (up @ down).T.float()) - outputs(joint[16:])).square().sum()

    with torch.no_grad():
        refined = refining.refine_latent(
            start, 6, torch.zeros(16), torch.eye(SIZE)[None], windows, "cpu"
        )
    assert error(*refined) < 0.95 * error(*start.narrow(6))


@torch.no_grad()
def test_half_precision_is_kept(shrunk):
    original, model, result = shrunk("llama", cache=1, dtype="bfloat16")
    assert (model.dtype, result.findings.after["cache_bytes_per_token"]) == (torch.bfloat16, 128)
    expected = original(IDS, labels=IDS).loss.item()
    assert model(IDS, labels=IDS).loss.item() == pytest.approx(expected, abs=0.05)


@torch.no_grad()
def test_gemma_3_with_an_image_encoder_gives_its_language_model():
    text = tiny.build("gemma3_text").config.to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.save_pretrained("model")
    tiny.tokenizer(True).save_pretrained("model")
    result = tiny.shrink("model", cache=1)
    close(minrank.load_pretrained(result.folder)(IDS).logits, model(IDS).logits)
