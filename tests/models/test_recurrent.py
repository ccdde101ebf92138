"""The recurrent mixers and the sliding window, against loops that take a token at a time."""

import copy
from collections import deque
from pathlib import Path

import pytest
import torch
from helpers import QUICK, sweep
from torch.nn.functional import logsigmoid, normalize, silu, softplus

import minrank
from minrank.models.hybrid import MIXERS
from minrank.models.mixers.recurrence import recurrence
from minrank.verdicts.statements import BuiltDifferently

ADDITIVE, DELTA_RULES = ["retnet", "gla", "mamba2"], ["deltanet", "gated_deltanet", "kda"]
NEW = [*ADDITIVE, *DELTA_RULES, "window"]
REFLECTING = {"negative_eigenvalues": True, "writes": 2}
VARIANTS = [
    *((name, {}) for name in NEW),
    *((name, REFLECTING) for name in DELTA_RULES),
    ("mamba2", {"taps": 0}),
    ("gla", {"taps": 3}),
    ("deltanet", {"taps": 2, "writes": 3}),
    ("window", {"window": 1}),
    ("window", {"window": 5}),
    ("window", {"window": 99}),
]


def make(name, *, rank=5, length=37, seed=0, **options):
    torch.manual_seed(seed)
    signature = minrank.Signature(seq_len=length, input_size=6, output_size=6)
    sizes = {"rank": rank, "heads": 2, "value_size": 4, "init_scale": 0.5}
    return minrank.Hybrid(signature=signature, mixers=[name], **sizes, **options).mixers[0]


def assert_close(ours, exact):
    assert (ours - exact).abs().max() <= 1e-5 * max(1, exact.abs().max())


def assert_same_with_gradients(ours, our_inputs, exact, exact_inputs):
    assert_close(ours, exact)
    direction = torch.randn_like(exact)
    for own, wanted in zip(
        torch.autograd.grad(ours, our_inputs, direction.float()),
        torch.autograd.grad(exact, exact_inputs, direction),
        strict=True,
    ):
        assert_close(own, wanted)


def write(state, k, v, beta, delta_rule):
    held = (state * k[..., None]).sum(-2) if delta_rule else 0
    return state + k[..., None] * (beta * (v - held))[..., None, :]


def draw(length, channels, strongest=0.3):
    q, k, v = (torch.randn(2, 2, length, size) for size in (6, 6, 3))
    # Cubed, so that weak decay stands beside strong.
    g = -strongest * torch.rand(2, 2, length, channels) ** 3
    return q, normalize(k, dim=-1), v, g, 2 * torch.rand(2, 2, length, 1)


@pytest.mark.quick
@pytest.mark.parametrize("delta_rule", [False, True])
@pytest.mark.parametrize("channels", [1, 6])
@pytest.mark.parametrize(
    ("length", "strongest"), [(1, 1), (7, 30), (45, 30), (45, 1e4), (139, 0.3)]
)
def test_chunks_match_the_recurrence(length, strongest, channels, delta_rule):
    torch.manual_seed(length)
    ours = [x.requires_grad_() for x in draw(length, channels, strongest)]
    exact = [x.detach().double().requires_grad_() for x in ours]
    state, outputs = torch.zeros(2, 2, 6, 3), []
    for q, k, v, g, beta in zip(*(x.unbind(2) for x in exact), strict=True):
        state = write(g.exp()[..., None] * state, k, v, beta, delta_rule)
        outputs.append((state * q[..., None]).sum(-2))
    assert_same_with_gradients(recurrence(*ours, delta_rule), ours, torch.stack(outputs, 2), exact)


def test_the_recurrence_matches_transformers():
    pytest.importorskip("transformers", minversion="5.27")
    from transformers.models.kimi_linear.modeling_kimi_linear import recurrent_kimi_delta_attention
    from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_recurrent_gated_delta_rule

    torch.manual_seed(0)
    for channels, oracle in (
        (1, torch_recurrent_gated_delta_rule),
        (6, recurrent_kimi_delta_attention),
    ):
        q, k, v, g, beta = inputs = draw(45, channels, 3)
        theirs, _ = oracle(*(x.transpose(1, 2).squeeze(-1) for x in inputs), None, False)
        assert_close(recurrence(q * 6**-0.5, k, v, g, beta, True), theirs.transpose(1, 2))
    q, k, rate = q[:, :1], k[:, :1], -torch.rand(2)
    values, step, keys, queries = (x.transpose(1, 2).squeeze(-1) for x in (v, beta, k, q))
    theirs = mamba2_chunk_scan(values, step, rate, keys, queries, chunk_size=8)
    assert_close(
        recurrence(q, k, v, rate[:, None, None] * beta, beta, False), theirs.transpose(1, 2)
    )


def decode(name, mixer, tokens, negative_eigenvalues=False, writes=1, taps=None, window=16):
    """Return the outputs for one sequence, and how many numbers are kept at its end."""
    heads, rank, values = mixer.shape.heads, mixer.shape.rank, mixer.shape.value_size
    if name == "window":
        return decode_window(mixer, tokens, window)
    convolved = bool(taps) or name not in ("retnet", "gla")
    taps = 4 if taps is None else taps
    state, earlier, outputs = torch.zeros(heads, rank, values), {}, []

    def project(part, x):
        y = torch.nn.functional.linear(x, part.weight, part.bias)
        if convolved and taps:
            recent = torch.cat([earlier.get(part, y.new_zeros(taps - 1, len(y))), y[None]])
            y, earlier[part] = (recent * part.taps.T).sum(0), recent[1:]
        return silu(y) if convolved else y

    def norm(o):
        return o / (o.square().mean(-1, keepdim=True) + 1e-5).sqrt() * mixer.norm.weight

    def turn(x, place):
        pairs = rank // 2
        angles = place * 1e4 ** -(torch.arange(pairs).double() / pairs)
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    for place, x in enumerate(tokens):
        q = project(mixer.query, x).view(-1, rank)
        k = project(mixer.key, x).view(writes, -1, rank)
        v = project(mixer.value, x).view(writes, heads, values)
        g, beta = torch.zeros(heads, 1), [1]
        if name == "retnet":
            q, k = turn(q, place), turn(k, place)
            g = (1 - 2 ** (-5 - torch.arange(heads).double())).log()[:, None]
        elif name == "gla":
            g = logsigmoid(mixer.decay(x)).view(heads, rank) / 16
        elif name != "deltanet":
            step = softplus(mixer.timescale.project(x) + mixer.timescale.bias).view(heads, -1)
            g, beta = -mixer.timescale.log_rate.view(heads, 1).exp() * step, [step]
        if name in DELTA_RULES:
            q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
            beta = mixer.strength(x).sigmoid().view(writes, heads, 1)
            beta = 2 * beta if negative_eigenvalues else beta
        state = g.exp()[..., None] * state
        for one in zip(k, v, beta, strict=True):
            state = write(state, *one, name in DELTA_RULES)
        o = (state * q[..., None]).sum(-2)
        if name == "mamba2":
            o = norm((o + mixer.skip.view(heads, 1) * v[0]).flatten() * silu(mixer.gate(x)))
        else:
            o = norm(o / rank**0.5).flatten()
            if name != "deltanet":
                o = o * (mixer.gate(x).sigmoid() if name == "kda" else silu(mixer.gate(x)))
        outputs.append(mixer.projection(o))
    return torch.stack(outputs), state.numel() + sum(kept.numel() for kept in earlier.values())


def decode_window(mixer, tokens, window):
    cache, outputs = deque(maxlen=window - 1), []
    for x in tokens:
        q, k, v = (part(x).view(2, -1) for part in (mixer.query, mixer.key, mixer.value))
        keys, values = map(torch.stack, zip(*cache, (k, v), strict=True))
        weights = (keys * q).sum(-1, keepdim=True).softmax(0)
        outputs.append(mixer.projection((weights * values).sum(0).flatten()))
        cache.append((k, v))
    return torch.stack(outputs), sum(k.numel() + v.numel() for k, v in cache)


@pytest.mark.quick
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_a_mixer_matches_decoding_and_keeps_as_much(name, options):
    mixer, x = make(name, **options), torch.randn(2, 37, 6, requires_grad=True)
    exact, exact_x = copy.deepcopy(mixer).double(), x.detach().double().requires_grad_()
    mask = torch.rand(2, 37) < 0.7
    mask[0], mask[1, 0], mask[1, -1] = True, False, False
    (whole, kept), (padded, _) = (
        decode(name, exact, row[real], **options) for row, real in zip(exact_x, mask, strict=True)
    )
    assert_same_with_gradients(
        mixer(x.where(mask[..., None], torch.nan), mask)[mask],
        [x, *mixer.parameters()],
        torch.cat([whole, padded]),
        [exact_x, *exact.parameters()],
    )
    assert_close(mixer(x, None)[0], whole)
    assert mixer.state_size() == kept


@pytest.mark.parametrize("name", NEW)
def test_the_matrix_gives_what_a_head_reads(name):
    mixer, x = make(name), torch.randn(1, 37, 6)
    mask = torch.rand(1, 37) < 0.7
    real = x[:, mask[0]]
    matrix, v = mixer.matrix(real, None), mixer.split_heads(mixer.value(real))
    o = matrix @ v if name == "window" else mixer.output(real, matrix @ v, v)
    torch.testing.assert_close(mixer.join_heads(o), mixer(real, None), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(mixer.matrix(x, mask)[:, :, mask[0]][..., mask[0]], matrix)


@pytest.mark.parametrize("name", NEW)
def test_half_precision_stays_near(name):
    mixer, x = make(name), torch.randn(2, 37, 6)
    with torch.autocast("cpu", torch.bfloat16):
        y = mixer(x, None)
    y.sum().backward()
    assert (y - mixer(x, None)).norm() < 0.1 * y.norm()


@pytest.mark.parametrize(
    ("name", "options"), [("gla", {}), ("mamba2", {}), ("deltanet", {}), ("kda", REFLECTING)]
)
@torch.no_grad()
def test_a_cut_finds_the_channels_that_do_nothing(name, options):
    mixer, smaller = make(name, **options), make(name, rank=2, seed=1, **options)
    for weight in (*mixer.query.parameters(), *mixer.key.parameters()):
        channels = weight.view(-1, mixer.key_heads, 5, weight[0].numel())
        channels[:, :1, [0, 2, 3]] = channels[:, 1:, [1, 2, 4]] = 0
    # The norm then undoes the scale of queries, which follows the rank.
    mixer.value.weight *= 1e4
    for key, weight in smaller.named_parameters():
        if weight.shape == mixer.get_parameter(key).shape:
            weight.copy_(mixer.get_parameter(key))
    x = torch.randn(4, 37, 6)
    y = mixer(x, None)
    mixer.cut_into(smaller, x, None, lambda: (mixer(x, None) - y).square().mean().item())
    assert torch.equal(mixer(x, None), y)
    assert (smaller(x, None) - y).norm() < 0.02 * y.norm()


def test_stacked_runs_train_as_single_ones():
    settings = {"model.mixers": NEW, "model.window": 4, "model.width": 8, "seq_len": 19}
    settings |= {"task.held_out_size": 20, "trainer.batch_size": 4, "optimizer.lr": 0.001}
    stacked, single = (
        sweep(out, 3, settings | more, model="hybrid", task="parity", rank=3, seed=[0, 1]).runs
        for out, more in (("stacked", {}), ("single", {"hydra/launcher": "basic"}))
    )
    assert "one run at a time" not in Path("stacked/sweep.log").read_text()
    assert [run.loss for run in stacked] == pytest.approx([run.loss for run in single], rel=1e-3)
    assert minrank.load_model(stacked[0])(torch.ones(1, 50, dtype=torch.long)).shape == (1, 50, 2)


def test_a_run_starts_from_a_cut_of_a_larger_one():
    settings = {"model.mixers": ["kda", "gla", "window"], "model.width": 8, "task.train_size": 64}
    shared = {"model": "hybrid", "task": "recall", "out": "out"}
    (larger,) = sweep(steps=20, settings=settings, rank=4, **shared).runs
    cut = settings | {"trainer.start_from": larger.run_id, "trainer.max_steps": 0}
    (smaller,) = (run for run in sweep(settings=cut, rank=3, **shared).runs if run.rank == 3)
    assert smaller.state_size < larger.state_size
    x = minrank.Recall(train_size=64).splits[0]["x"]
    before, after = (minrank.load_model(run)(x) for run in (larger, smaller))
    assert (after - before).norm() < 0.25 * before.norm()


def test_a_language_model_of_them_sees_neither_later_tokens_nor_padding():
    torch.manual_seed(0)
    sizes = {"seq_len": 40, "input_size": 9, "output_size": 9}
    signature = minrank.Signature(**sizes, inputs="tokens", outputs="labels", padded=True)
    model = minrank.LanguageModel(signature=signature, rank=3, mixers=NEW, layers=7, width=8)
    x, real = torch.randint(9, (2, 40)), torch.rand(40) < 0.8
    y = model(x[:, real])
    torch.testing.assert_close(model(x.where(real, -1))[:, real], y, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model(x[:, real][:, :21]), y[:, :21], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NEW)
def test_the_estimate_of_memory_follows_what_backward_keeps(name):
    signature = minrank.Signature(seq_len=512, input_size=32, output_size=32)
    model = minrank.Hybrid(signature=signature, rank=16, heads=2, mixers=[name])
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        assert model(torch.randn(1, 512, 32)).requires_grad
    assert 1 <= 4 * model.activations() / sum(kept.values()) <= 4


@pytest.mark.parametrize(
    ("mixers", "options", "conv"),
    [
        (["kda", "mamba2"], {}, 0),
        (["gla"], {"taps": 2}, 0),
        (["kda"], {"taps": 0}, 3),
        (["kda"], {"conv": 2}, 2),
        (["kda", "gla"], {}, 3),
        (["kda", "softmax"], {}, 3),
    ],
)
def test_the_encoder_convolves_only_for_mixers_that_do_not(mixers, options, conv):
    model = minrank.Hybrid(signature=minrank.Mqar().signature, rank=2, mixers=mixers, **options)
    assert model.built_arguments()["conv"] == conv


def test_gated_deltanet_solves_recall():
    (run,) = sweep(model="gated_deltanet", task="mqar", rank=8).runs
    assert run.solved


def test_padding_works_under_vmap():
    mixers, x, mask = (
        [make(name) for name in NEW],
        torch.randn(2, 1, 37, 6),
        torch.rand(2, 1, 37) < 0.7,
    )
    for mixer in mixers:
        torch.testing.assert_close(torch.vmap(mixer)(x, mask)[:, 0], mixer(x[:, 0], mask[:, 0]))


def test_only_bilinear_scores_have_a_full_rank():
    signature = minrank.Mqar().signature
    for name in MIXERS:
        model = minrank.LanguageModel(signature=signature, rank=4, mixers=[name])
        assert model.full_rank == (64 if name in ("softmax", "linear_qk", "window") else None)


@pytest.mark.parametrize("name", NEW)
def test_no_bound_is_claimed(name):
    task = minrank.Witness(causal=True)
    model = minrank.Hybrid(signature=task.signature, rank=2, mixers=[name], blocks=False)
    assert task.bound(model.traits) is None
    assert model(task.splits[0]["x"][:2]).shape == (2, 3, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("model=gla model.writes=2", "model.writes is not read by model=gla"),
        ("model=kda model.writes=0", "greater than or equal to 1"),
        ("model=kda model.causal=false", "only looks back"),
        ("model=mamba2 task=retrieval model.blocks=false", "supplies the values"),
        ("model=window task=parity task.test_seq_len=64", "Set model.positions=none"),
        ("model=kda task=parity task.test_seq_len=64 model.positions=true", "model.positions"),
        ("model=kda model.writes=1000000000", "GB of memory"),
    ],
)
def test_what_cannot_work_is_refused(cli, arguments, cause):
    code, _, error = cli("train", *arguments.split(), *QUICK)
    assert (code, cause in error) == (2, True), error


def test_parity_at_a_longer_length_needs_negative_eigenvalues():
    without, reflecting = sweep(
        steps=300,
        model="deltanet",
        task="parity",
        rank=4,
        settings={"task.test_seq_len": 64, "task.held_out_size": 100},
        grid={"model.negative_eigenvalues": [False, True]},
    ).runs
    assert without.metrics["accuracy"] < 0.8 < 0.99 <= reflecting.metrics["accuracy"]


def test_a_comparison_lists_what_was_built_differently():
    small = {"task.vocab_size": 24, "task.pairs": 3, "seq_len": 12, "against": "state_size"}
    arguments = {"steps": 1, "grid": {"model": ["gla", "deltanet"]}, "task": "mqar", "rank": 2}
    found = sweep(settings=small, **arguments)
    (said,) = (s for s in found.frontiers[0].verdict.statements if isinstance(s, BuiltDifferently))
    assert said.values == {
        "model.conv": {"model=gla": [3], "model=deltanet": [0]},
        "model.taps": {"model=gla": [0], "model=deltanet": [4]},
    }
    for text in (repr(found), (found.out / "report.html").read_text()):
        assert "model.taps is 4 for model=deltanet, 0 for model=gla" in text
    alike = sweep("alike", settings=small | {"model.conv": 0, "model.taps": 4}, **arguments)
    assert "Built differently" not in repr(alike)
