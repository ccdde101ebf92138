"""Caches of 8 and 4 bits, against llama.cpp's bytes and real decoding, and the advice from them."""

import html
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny_models as tiny
import torch
from dashboard_client import dashboard
from helpers import rows, summary
from transformers import DynamicCache

import minrank
from minrank.shrink import refining
from minrank.shrink.choice import advice, choose
from minrank.shrink.quantised import QuantisedCache, round_blocks, stored

IDS = torch.randint(4, 260, (2, 20), generator=torch.Generator().manual_seed(0))
BLOCK = (np.sin(np.arange(32, dtype="f4") ** 2) * 3).round(2)
# BLOCK, as llama.cpp's own package (gguf 0.19.0) stores it: a float16 scale, and the integers.
Q8_0 = bytes.fromhex("0c26006ba034dcef828775b0c07fc2b3778a81fdcd24947519778f16bd1383997fd7")
Q4_0 = bytes.fromhex("00b6f881be65fa196f1ff17dcc70fced00bf")


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(refining, "KEY_STEPS", 2)
    monkeypatch.setattr(refining, "LATENT_STEPS", 2)
    monkeypatch.setattr("minrank.shrink.measure.seconds_a_step", lambda *_: [1, 2])


@pytest.mark.quick
def test_a_block_is_read_back_as_llama_cpp_stores_it():
    nibbles = np.frombuffer(Q4_0[2:], "u1").astype(int)
    integers = {8: np.frombuffer(Q8_0[2:], "i1"), 4: np.r_[nibbles % 16, nibbles // 16] - 8}
    for bits, block in ((8, Q8_0), (4, Q4_0)):
        scale = np.frombuffer(block[:2], "f2").astype("f4")
        assert round_blocks(torch.tensor(BLOCK), bits).tolist() == (scale * integers[bits]).tolist()
        assert not round_blocks(torch.zeros(32), bits).any()


@pytest.mark.quick
def test_the_rotation_is_undone_and_keeps_an_outlier_from_drowning_its_block():
    keys = torch.randn(2, 3, 50, 64, generator=torch.Generator().manual_seed(0))
    keys[..., 5] += 20
    plain, turned = ((stored(keys, 4, turn) - keys).square().mean() for turn in (1, 64))
    assert turned < 0.6 * plain
    assert torch.allclose(stored(keys[..., :13], 8, 32), keys[..., :13], atol=0.15)


@torch.no_grad()
def decoded(quantised):
    """Decode token by token, from a real cache that holds what was rounded."""

    class Rounding(DynamicCache):
        def update(self, keys, values, *others, **options):
            pair = zip((keys, values), quantised.turns, strict=True)
            return super().update(*(stored(x, 4, turn) for x, turn in pair), *others, **options)

    state = {quantised.keyword: Rounding(config=quantised.model.config), "use_cache": True}
    return torch.cat([quantised.model(token, **state).logits for token in IDS.split(1, 1)], 1)


def assert_it_decodes_so(model, head_size):
    quantised = QuantisedCache(model, 4, head_size)
    logits = quantised(IDS, use_cache=False).logits
    # A number on the edge between two integers may fall either way.
    apart = (logits - decoded(quantised)).abs().median()
    assert apart < 0.01 * (logits - model(IDS).logits).abs().median()


@pytest.mark.parametrize("kind", tiny.CAUSAL)
def test_one_pass_gives_what_decoding_from_a_rounded_cache_gives(kind):
    assert_it_decodes_so(tiny.build(kind), tiny.SIZE)


@pytest.mark.parametrize(("kind", "share"), [("llama", "layer"), ("gpt2", "head")])
def test_both_models_are_measured_on_the_same_windows_with_their_scales(kind, share):
    original = tiny.build(kind)
    found = tiny.shrink(tiny.save(original, "model"), cache=0.5, share=share).findings
    shrunk = minrank.load_pretrained("out")
    assert_it_decodes_so(shrunk, None)
    by_name = {(row["model"], row["bits"]): row for row in found.bits}
    assert by_name["shrunk", 16]["increase"] == found.losses[0]["increase"]
    assert (by_name["original", 16]["increase"], by_name["shrunk", 16]["of_16_bit"]) == (0, 0.5)
    # Each of two layers has a block of keys and one of values, even if they do not fill it.
    sizes = [by_name["original", bits]["bytes_per_token"] for bits in (8, 4)]
    assert sizes == [4 * len(Q8_0), 4 * len(Q4_0)]
    for name in ("original", "shrunk"):
        whole, eight, four = (by_name[name, bits]["increase"] for bits in (16, 8, 4))
        assert 0 < abs(eight - whole) < abs(four - whole)
    for row in found.bits:
        over = row["increase"] - found.losses[0]["increase"]
        assert row["over_shrunk_low"] <= over <= row["over_shrunk_high"]


def measured(kept, original, shrunk, margin=0.005, budget=None, missed=False):
    """`original` has the nats added at 8 and 4 bits, and `shrunk` those at 16, 8 and 4."""
    bits = [
        {"model": model, "bits": count, "of_16_bit": size * factor, "standard_error": None}
        | {"increase": added, "upper_limit": added + margin}
        | {"over_shrunk_low": added - shrunk[0] - margin}
        | {"over_shrunk_high": added - shrunk[0] + margin}
        for model, size, losses in (("original", 1, (0, *original)), ("shrunk", kept, shrunk))
        for count, factor, added in zip((16, 8, 4), (1, 17 / 32, 9 / 32), losses, strict=True)
    ]
    return SimpleNamespace(
        findings=SimpleNamespace(bits=bits, losses=[{"text": "a.txt", "context": 256}]),
        settings={"loss_budget": budget},
        model={"head_size": 64},
        missed_budget=missed,
    )


GOOD, POOR, SMALL = (0.001, 0.013), (0.001, 0.2), (0.014, 0.015, 0.03)
CHOICES = [
    (measured(0.5, GOOD, SMALL), "original 4", "-ctk q4_0"),
    (measured(0.5, POOR, SMALL), "original 8", "the shrunk model at 8 bits takes 27%"),
    (measured(0.25, POOR, SMALL), "shrunk 16", "Choose the shrunk model: "),
    (measured(0.25, GOOD, SMALL, margin=0.1), "original 4", "may lose up to 0.099 nat more"),
    (measured(0.25, POOR, SMALL, margin=0.5), None, "too small to tell"),
    (measured(0.1, GOOD, (1, 1, 1)), "shrunk 16", "only if the cache must be under 28%"),
    (measured(0.5, (0.001, 0.04), SMALL, budget=0.05), "original 4", "within the budget on a.txt"),
    (measured(0.5, (0.001, 0.048), SMALL, budget=0.05), "original 8", "within the budget"),
    (measured(0.1, GOOD, SMALL, budget=0.05), "shrunk 16", "not in llama.cpp"),
    (measured(0.1, POOR, SMALL, budget=0.05, missed=True), "original 8", "within the budget"),
    (measured(0.1, POOR, SMALL, budget=0.001, missed=True), "original 16", "Keep the original"),
]


@pytest.mark.quick
@pytest.mark.parametrize(("shrink", "expected", "said"), CHOICES)
def test_the_choice_follows_from_bytes_and_losses(shrink, expected, said):
    row, text = choose(shrink)[0], " ".join(advice(shrink))
    assert (row and f"{row['model']} {row['bits']}") == expected
    assert said in text
    assert not (shrink.missed_budget and "shrunk model at 8" in text)


def test_the_page_says_what_the_report_says_and_its_snippet_runs(cli, monkeypatch):
    out = Path("it's <out>").absolute()
    tiny.shrink(tiny.save(tiny.build("gpt2"), "model"), out=out, cache=0.25)
    said = cli("report", str(out))[1].split("\n\n")[-2].splitlines()
    assert summary(out)["choice_sentence"] in "\n".join(said)
    assert len(rows(out, "bits.csv")) == len(summary(out)["bits"]) == 6

    def pages():
        shown = dashboard().get("/results", query_string={"in": out.name}).text
        return [html.unescape(page) for page in (shown, (out / "report.html").read_text())]

    for page, folder in zip(pages(), (Path.cwd(), out), strict=True):
        assert all(line in page for line in said[:-1])
        assert all(own in page for own in ("is free", "Decoding got slower", "original, 4 bits"))
        assert 'class="problems"' not in page
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            exec(re.search(r'id="loading">(.*?)</pre>', page, re.DOTALL)[1], names := {})
        assert names["ids"].shape[1] > 1

    shutil.rmtree(out / "model")
    assert "has problems" in dashboard().get("/").text
    assert cli("report", str(out))[0] == 1
    assert all("is no longer the model that was measured" in page for page in pages())
