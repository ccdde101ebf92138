"""The audit's numbers, against the models' own outputs and planted ranks."""

import copy
import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryFile

import numpy as np
import pytest
import tiny_models as tiny
import torch
from tiny_models import CAUSAL, CONTEXT, ENCODERS, PLANTED, SIZE

import minrank
from minrank.audit.cut import remove_cut
from minrank.audit.measure import choose_rank
from minrank.data.textfile import TextFile
from minrank.pretrained import attention
from minrank.pretrained.attention import fit_projections
from minrank.pretrained.loading import load
from minrank.pretrained.losses import Loss
from minrank.pretrained.model import FAMILIES
from minrank.pretrained.windows import TextWindows
from minrank.theory.attention import split_attention


@pytest.fixture(scope="module")
def audited(tmp_path_factory):
    """Return a family's model, loaded afresh, and its audit, which is made once."""
    home, done = tmp_path_factory.mktemp("audited"), {}
    (home / "text.txt").write_text(tiny.prose(), encoding="utf-8")

    def get(kind, **options):
        key = f"{kind}{sorted(options.values())}"
        if key not in done:
            tiny.save(tiny.build(kind), home / kind)
            done[key] = tiny.audit(home / kind, home / "text.txt", home / f"out {key}", **options)
        return tiny.auto(kind).from_pretrained(home / kind), done[key]

    return get


def windows_of(audit, store, **options):
    audited, tokenizer = load(audit.model["checkpoint"], "cpu", "float32")
    options = {key: audit.settings[key] for key in ("context", "tokens", "seed")} | options
    return TextWindows(TextFile.open(Path(audit.text().path)), audited, tokenizer, store, **options)


def batch_of(audit, role):
    with TemporaryFile() as store:
        windows = windows_of(audit, store)
        return windows.batch(windows.rows[role])


def losses(audit):
    return {(row["method"], row["rank"]): row["loss"] for row in audit.truncation}


@pytest.mark.quick
@pytest.mark.parametrize("kind", CAUSAL + ENCODERS)
def test_the_planted_head_and_rank_are_found(audited, kind):
    _, audit = audited(kind)
    low = [(h["layer"], h["head"], h["static_numerical_rank"]) for h in audit.heads]
    assert [head for head in low if head[2] < SIZE] == [tuple(PLANTED.values())]


@pytest.mark.quick
@pytest.mark.parametrize("kind", CAUSAL + ENCODERS)
@torch.no_grad()
def test_reported_losses_are_the_models_own(audited, kind):
    model, audit = audited(kind)
    batch, reported = batch_of(audit, "test"), losses(audit)

    def own():
        return pytest.approx(model(batch.inputs, labels=batch.labels).loss.item(), abs=1e-4)

    assert reported["none", SIZE] == own()
    assert reported["whitened", SIZE] == own()
    for method in ("plain", "whitened", "allotted"):
        minrank.apply_cut(model, audit.out, rank=4, method=method)
        assert reported[method, 4] == own()
        assert reported["none", SIZE] != own()
    remove_cut(model)
    assert reported["none", SIZE] == own()


@pytest.mark.parametrize("kind", ["gpt_neox", "mistral", "qwen3", "bert"])
@torch.no_grad()
def test_attention_measures_match_the_models_own_weights(audited, kind):
    model, audit = audited(kind)
    model.set_attn_implementation("eager")
    own = model(batch_of(audit, "fit").inputs, output_attentions=True).attentions
    near = np.abs(np.subtract.outer(range(CONTEXT), range(CONTEXT))) <= 2
    sinks = np.isin(range(CONTEXT), [0] if kind in CAUSAL else [0, CONTEXT - 1]) & ~near
    for head in audit.heads:
        weights = own[head["layer"]][:, head["head"]].double().numpy()
        energy = np.linalg.svd(weights, compute_uv=False) ** 2
        expected = {
            "attention_energy_rank": (energy.sum(1) ** 2 / (energy**2).sum(1)).mean(),
            "local_share": (weights * near).sum(-1).mean(),
            "sink_share": (weights * sinks).sum(-1).mean(),
        }
        assert {key: head[key] for key in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.quick
@torch.no_grad()
def test_the_whitened_kernel_has_the_spectrum_of_all_scores(audited):
    model, audit = audited("gpt2")
    seen = []
    model.transformer.h[0].attn.c_attn.register_forward_hook(lambda *call: seen.append(call[-1]))
    model(batch_of(audit, "fit").inputs)
    q, k = (seen[0][..., start : start + SIZE].double() for start in (0, tiny.WIDTH))

    def energy_rank(q, k):
        energy = torch.linalg.svdvals(q @ (k - k.mean(-2, keepdim=True)).mT) ** 2
        return pytest.approx((energy.sum(-1) ** 2 / (energy**2).sum(-1)).mean().item(), rel=1e-4)

    assert audit.heads[0]["whitened_energy_rank"] == energy_rank(q.flatten(0, 1), k.flatten(0, 1))
    assert audit.heads[0]["scores_energy_rank"] == energy_rank(q, k)


@torch.no_grad()
def test_the_plain_cut_is_the_svd_of_the_weights():
    model = tiny.build("bert")
    heads = [layer.attention.self for layer in model.bert.encoder.layer]
    for own in heads:
        own.query.bias.zero_()
    audit = tiny.audit(tiny.save(model, "model"))
    for own in heads:
        for q, k in zip(own.query.weight.split(SIZE), own.key.weight.split(SIZE), strict=True):
            left, values, right = torch.linalg.svd(q.T @ k)
            q.copy_((left[:, :SIZE] * values[:SIZE]).T * (torch.arange(SIZE) < 4)[:, None])
            k.copy_(right[:SIZE])
    batch = batch_of(audit, "test")
    expected = model(batch.inputs, labels=batch.labels).loss.item()
    assert losses(audit)["plain", 4] == pytest.approx(expected, abs=1e-4)


def test_a_shared_projection_has_the_least_error_that_its_rank_allows():
    torch.manual_seed(0)
    q = torch.randn(3, 200, 6).double() @ torch.randn(3, 6, 6).double() + 1
    k = torch.randn(200, 6).double() @ torch.randn(6, 6).double()
    k -= k.mean(0)
    fitted = fit_projections((q.mT @ q)[None], (k.T @ k)[None, None], torch.zeros(1, 1, 6), units=1)
    scores = q.flatten(0, 1) @ k.T
    cut = (
        q.flatten(0, 1).float()
        @ fitted.queries[0, 0, :, :2]
        @ (k.float() @ fitted.keys[0, 0, :, :2]).T
    )
    tail = torch.linalg.svdvals(scores)[2:].square().sum().item()
    assert (scores - cut).square().sum().item() == pytest.approx(tail, rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "method"),
    # Gemma's layers hold different numbers of tokens, so with unequal ranks its share varies.
    sorted({*product(CAUSAL, ["whitened", "allotted"])} - {("gemma3_text", "allotted")}),
)
@torch.no_grad()
def test_a_cut_model_generates_from_narrower_keys(audited, kind, method):
    model, audit = audited(kind)
    ids = batch_of(audit, "test").inputs[:2, :6]
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {"attention_mask": mask, "max_new_tokens": 10, "min_new_tokens": 10}
    options |= {"output_logits": True, "return_dict_in_generate": True}

    def sizes(output):
        (cache,) = (value for value in output.values() if hasattr(value, "layers"))
        return [sum(getattr(c, part).numel() for c in cache.layers) for part in ("keys", "values")]

    keys, values = sizes(model.generate(ids, **options))
    minrank.apply_cut(model, audit, rank=4, method=method)
    cached, uncached = (model.generate(ids, use_cache=use, **options) for use in (True, False))
    static = model.generate(ids, cache_implementation="static", **options)
    for other in (uncached, static):
        torch.testing.assert_close(cached.logits, other.logits, atol=1e-3, rtol=0)
    (row,) = (r for r in audit.truncation if (r["method"], r["rank"]) == (method, 4))
    share = row["key_bytes_per_token"] / audit.truncation[0]["key_bytes_per_token"]
    assert sizes(cached) == [keys * share, values]
    assert share == 0.5 if method == "whitened" else 0.5 <= share <= 0.6


@pytest.mark.parametrize(("rank", "share"), [(2, 0.5), (6, 1.0)])
@torch.no_grad()
def test_a_projection_for_each_query_head_never_widens_the_cache(audited, rank, share):
    model, audit = audited("llama", share="head")
    ids = batch_of(audit, "test").inputs[:1, :6]
    minrank.apply_cut(model, audit, rank=rank)
    options = {"max_new_tokens": 5, "num_beams": 2, "return_dict_in_generate": True}
    cached, uncached = (model.generate(ids, use_cache=use, **options) for use in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    (cache,) = (value for value in cached.values() if hasattr(value, "layers"))
    assert cache.layers[0].keys.numel() == share * cache.layers[0].values.numel()


@torch.no_grad()
def test_a_cut_survives_a_copy_and_half_precision(audited):
    model, audit = audited("llama")
    batch = batch_of(audit, "test")
    copied = copy.deepcopy(minrank.apply_cut(model, audit, rank=4)).bfloat16()
    remove_cut(model)
    loss = copied(batch.inputs, labels=batch.labels).loss.item()
    assert loss == pytest.approx(losses(audit)["whitened", 4], abs=0.02)
    assert tiny.audit(audit.model["checkpoint"], dtype="bfloat16").settings["dtype"] == "bfloat16"


def test_a_cut_is_refused_where_it_does_not_belong(audited):
    model, audit = audited("gpt2")
    for target, options, cause in [
        (tiny.build("gpt2", seed=1), {"rank": 4}, "other weights"),
        (tiny.build("llama"), {"rank": 4}, "other weights"),
        (model, {"rank": 9}, "from 1 to 8"),
        (model, {}, "loss_budget"),
        (model, {"rank": 4, "text": "other.txt"}, "text.txt"),
    ]:
        with pytest.raises(minrank.MinrankError, match=cause):
            minrank.apply_cut(target, audit, **options)


def test_a_budget_finds_a_rank_that_every_head_has():
    model = tiny.build("gpt2")
    with torch.no_grad():
        for block in model.transformer.h:
            unused = torch.arange(tiny.WIDTH) % SIZE >= 2
            block.attn.c_attn.weight[:, : tiny.WIDTH] *= 4 * ~unused
            block.attn.c_attn.bias[: tiny.WIDTH] *= ~unused
    audit = tiny.audit(tiny.save(model, "model"), loss_budget=1e-4)
    budget = audit.text().budget
    assert (budget["rank"], budget["confirmed"]) == (2, True)
    assert {head["chosen_rank"] for head in audit.heads} == {2}
    ids = batch_of(audit, "test").inputs
    before = model(ids).logits
    torch.testing.assert_close(
        minrank.apply_cut(model, "out")(ids).logits, before, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("allotted", "uniform", "expected"),
    [
        (2.0, 4.0, ("allotted", 20)),
        (4.0, 2.0, ("whitened", 20)),
        (1.99, 1.95, ("whitened", 20)),
        (1.95, 1.99, ("allotted", 20)),
        (0.01, 0.02, ("allotted", 1)),
        (99.0, 99.0, ("whitened", 64)),
    ],
)
def test_the_better_of_allotted_and_uniform_is_taken(allotted, uniform, expected):
    def score(method, rank, with_training):
        added = (allotted if method == "allotted" else uniform) / rank
        return Loss(loss=3 + added, increase=added, standard_error=None)

    chosen = choose_rank(score, 64, 0.1)
    assert (chosen["method"], chosen["rank"]) == expected


def test_a_rare_loss_in_the_training_set_raises_the_rank():
    def score(method, rank, with_training):
        limit = (4 if with_training else 2) / rank
        return Loss(loss=3, increase=1 / rank, standard_error=0.01, upper_limit=limit)

    assert choose_rank(score, 64, 0.1)["rank"] == 40


def test_a_choice_that_fails_on_the_test_text_is_not_confirmed(audited, monkeypatch):
    model, audit = audited("gpt2")
    worst = max(audit.truncation, key=lambda row: row["increase"])
    choice = {"method": worst["method"], "rank": worst["rank"]}
    monkeypatch.setattr("minrank.audit.measure.choose_rank", lambda *_: choice)
    failed = tiny.audit(audit.model["checkpoint"], loss_budget=worst["increase"] / 2)
    assert json.loads(Path("out/summary.json").read_text())["sentence"].startswith("NOT confirmed")
    with pytest.raises(minrank.MinrankError, match="over its budget"):
        minrank.apply_cut(model, failed)


@pytest.mark.parametrize("tokens", [None, 4 * CONTEXT])
def test_the_parts_are_disjoint_and_span_the_text(audited, tokens):
    _, audit = audited("gpt2")
    Path("long.txt").write_text(" ".join(f"{n:05}" for n in range(6000)))
    audit = replace(audit, texts=[replace(audit.text(), path="long.txt")])
    with TemporaryFile() as store:
        windows = windows_of(audit, store, tokens=tokens)
        ids = [row[1:] for rows in windows.rows.values() for row in windows.batch(rows).inputs]
    words = ["".join(windows.tokenizer.convert_ids_to_tokens(row)).split("Ġ") for row in ids]
    numbers = [int(word) for row in words for word in row if len(word) == 5]
    assert len(numbers) == len(set(numbers))
    assert min(numbers) < 1500 and max(numbers) > 4000
    assert len(ids) == (4 if tokens else 35999 // (CONTEXT - 1))


def test_a_wrong_split_of_fused_weights_is_caught(audited, monkeypatch):
    _, audit = audited("gpt_neox")

    def as_if_not_interleaved(module):
        fused = module.query_key_value
        weight, bias = (x.view(3, tiny.HEADS, SIZE, -1) for x in (fused.weight, fused.bias))
        return (weight[0], bias[0, ..., 0]), (weight[1], bias[1, ..., 0])

    wrong = replace(FAMILIES["gpt_neox"], weights=as_if_not_interleaved)
    monkeypatch.setitem(FAMILIES, "gpt_neox", wrong)
    with pytest.raises(minrank.MinrankError, match="do not give its queries and keys"):
        tiny.audit(audit.model["checkpoint"])


def test_attention_that_differs_from_the_models_is_caught(audited, monkeypatch):
    _, audit = audited("gpt2")
    right = attention._attend
    monkeypatch.setattr(attention, "_attend", lambda *given, **_: right(*given, scaling=None))
    with pytest.raises(minrank.MinrankError, match="cannot reproduce"):
        tiny.audit(audit.model["checkpoint"])
    assert len(Path("out/truncation.csv").read_text().splitlines()) == 1


@pytest.mark.parametrize("part", ["sink", "local", "position", "content"])
def test_pure_patterns_fall_in_their_own_part(part):
    n, rows = 64, torch.arange(64).expand(4, -1)
    moving = (rows + 8 * torch.arange(1, 5)[:, None]) % n
    keys = {"sink": 0 * rows, "local": (rows - 1).clamp(min=0), "position": (rows + 9) % n}
    shares, content = split_attention(torch.eye(n)[keys.get(part, moving)][:, None])
    assert shares[part].min() >= 61 / 64
    assert torch.allclose(sum(shares.values()), torch.ones(4, 1))
    assert torch.linalg.matrix_rank(content[0, 0]) == (n - 1 if part == "content" else 0)


def test_distilgpt2():
    Path("docs.txt").write_text("\n".join(topics.values()), encoding="utf-8")
    audit = tiny.audit("distilbert/distilgpt2", "docs.txt", ranks=[32], context=128, tokens=2048)
    loss = losses(audit)
    assert loss["whitened", 64] == pytest.approx(loss["none", 64], abs=1e-3)
    assert loss["none", 64] < loss["allotted", 32] < loss["whitened", 32] < loss["plain", 32] - 0.5
