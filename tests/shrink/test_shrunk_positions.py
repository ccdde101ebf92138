"""A rotary model that caches latents must decode as the original does, at any positions."""

import copy
import pickle
from inspect import signature
from pathlib import Path

import pytest
import tiny_models as tiny
import torch
import transformers

from minrank.pretrained.loading import quietly
from minrank.pretrained.model import LoadedModel
from minrank.shrink.layers import fold_latent, load_pretrained, save_shrunk, swapped

IDS = torch.randint(4, 260, (2, 24), generator=torch.Generator().manual_seed(0))
GAPPED = torch.tensor([[*range(6), *range(30, 48)], [*range(3, 12), *range(20, 50, 2)]])
LONGROPE = {"short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 9.0, 27.0], "factor": 4.0}
CHANGING = {
    "dynamic": {"factor": 4.0},
    "longrope": LONGROPE | {"original_max_position_embeddings": 12},
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad(), quietly():
        yield


def whole(original):
    """Shrink by layer with nothing cut, and read the model back."""
    audited = LoadedModel.of(original, "model")
    same = torch.eye(2 * audited.key_heads * audited.head_size, dtype=torch.float64)
    layers = [fold_latent(audited, index, same, same, 0 * same[0]) for index in range(2)]
    with swapped(audited, layers):
        save_shrunk(original, layers, tiny.tokenizer(True), Path("shrunk"))
    return load_pretrained("shrunk")


def step(model, cache, start, end, positions=GAPPED, rows=(0, 1)):
    ids, positions = (x[list(rows), start:end] for x in (IDS, positions))
    mask = torch.ones(len(rows), end, dtype=torch.long)
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
    return model(ids, mask, position_ids=positions, use_cache=True, **{keyword: cache}).logits


def decode(model, cache, positions=GAPPED):
    ends = [6, 12, 13, 14, 18, *range(19, 25)]
    pieces = zip([0, *ends], ends, strict=False)
    return torch.cat([step(model, cache, *piece, positions) for piece in pieces], 1)


def close(a, b):
    torch.testing.assert_close(a, b, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox", "mistral", "qwen3", "gemma3_text"])
def test_gaps_in_the_positions_give_the_originals_logits(kind):
    original = tiny.build(kind)
    model, config = whole(original), original.config
    expected = step(original, None, 0, 24)
    close(decode(model, transformers.DynamicCache(config=config)), expected)
    close(decode(model, transformers.DynamicCache()), expected)
    static = transformers.StaticCache(config, 24)
    for _ in range(2):
        close(decode(model, static), expected)
        static.reset()


@pytest.mark.parametrize("rope", CHANGING)
def test_a_rotation_that_changes_with_the_length_gives_the_originals_logits(rope):
    plain = tiny.build("llama")
    config = copy.deepcopy(plain.config)
    config.max_position_embeddings = 12 if rope == "dynamic" else 48
    config.rope_parameters |= {"rope_type": rope} | CHANGING[rope]
    original = type(plain)(config).eval()
    original.load_state_dict(plain.state_dict())
    model, positions = whole(original), torch.arange(24).expand(2, -1)
    expected = decode(original, transformers.DynamicCache(), positions)
    assert (expected - step(original, None, 0, 24, positions)).abs().max() > 0.05
    close(decode(model, transformers.DynamicCache(), positions), expected)


def test_positions_follow_a_cache_that_is_copied_cut_and_reordered():
    original = tiny.build("llama")
    model, cache = whole(original), transformers.DynamicCache()
    step(model, cache, 0, 14)
    cache = pickle.loads(pickle.dumps(copy.deepcopy(cache)))
    cache.crop(-3)
    cache.reorder_cache(torch.tensor([1, 0]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([0, 2, 3]))
    expected = step(original, None, 0, 16, rows=(1, 0, 0))[:, 11:]
    close(step(model, cache, 11, 16, rows=(1, 0, 0)), expected)


def test_a_cache_that_was_rebuilt_or_cut_by_hand_is_refused():
    model, cache, rebuilt = whole(tiny.build("llama")), *(transformers.DynamicCache() for _ in "ab")
    step(model, cache, 0, 8)
    for index, layer in enumerate(cache.layers):
        layer.keys, layer.values = layer.keys[:, :, 2:], layer.values[:, :, 2:]
        rebuilt.update(layer.keys, layer.values, index)
    for own in (cache, rebuilt):
        with pytest.raises(ValueError, match="positions of its tokens are unknown"):
            step(model, own, 6, 7)
