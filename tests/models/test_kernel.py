import math
from typing import get_args

import pytest
import torch
from helpers import sweep
from torch.func import functional_call, stack_module_state, vmap
from torch.utils._python_dispatch import TorchDispatchMode

from minrank import KernelAttention, Signature
from minrank.errors import UnsupportedRank
from minrank.models.mixers.feature_maps import FeatureName
from minrank.signature import EQUIVARIANT, LOW_RANK_OUTPUT, NONNEGATIVE_KERNEL
from minrank.theory.attention import pairwise_means

MAPS = get_args(FeatureName)
RANK = 6


def build(features="learned", *, n=5, rank=RANK, seed=0, signature=(), **options):
    torch.manual_seed(seed)
    sizes = {"seq_len": n, "input_size": 8, "output_size": 8} | dict(signature)
    options = {"init_scale": 0.4} | options
    return KernelAttention(signature=Signature(**sizes), rank=rank, features=features, **options)


def kernel_by_definition(name, q, k, feature_map):
    n, d = q.shape[-2:]

    def same(phi):
        return phi(q) @ phi(k).mT

    def performer(x):
        u = x / d**0.25
        return (u @ feature_map.directions - u.square().sum(-1, True) / 2).exp() / RANK**0.5

    def dpfp(x):
        z = torch.cat([x.relu(), (-x).relu()], -1)
        return z * z[..., torch.arange(2 * d) - 1]

    s, places = q @ k.mT / d**0.5, torch.arange(n, dtype=q.dtype)
    return {
        "learned": lambda: q.softmax(-1) @ k.exp().mT,
        "elu": lambda: same(lambda x: torch.nn.functional.elu(x) + 1),
        "relu": lambda: same(torch.relu),
        "performer": lambda: same(performer),
        "cosformer": lambda: (
            same(torch.relu) * (math.pi * (places[:, None] - places) / 2 / n).cos()
        ),
        "taylor": lambda: 1 + s + s**2 / 2,
        "hedgehog": lambda: same(lambda x: torch.cat([x, -x], -1).softmax(-1)),
        "dpfp": lambda: same(dpfp),
        "signed": lambda: q @ k.mT,
        "signed_normalised": lambda: (1 + q) @ (1 + k).mT / d,
    }[name]()


@pytest.mark.quick
@pytest.mark.parametrize("n", [3, 70])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MAPS)
def test_the_sketch_equals_the_quadratic_form_and_so_do_its_gradients(name, causal, n):
    mixer = build(name, n=n, heads=2, causal=causal, bias=True).double().mixers[0]
    x = torch.randn(4, n, 8, dtype=torch.double, requires_grad=True)
    mask = torch.rand(4, n) > 0.3
    mask[0] = False
    q, k, v = (mixer.split_heads(layer(x)) for layer in (mixer.query, mixer.key, mixer.value))
    kernel = kernel_by_definition(name, q, k, mixer.feature_map) * mask[:, None, None, :]
    kernel = kernel.tril() if causal else kernel
    total = kernel.sum(-1, keepdim=True)
    if name == "signed":
        weights = kernel / n
    elif name == "signed_normalised":
        weights = kernel * total / (total**2 + 1e-6)
    else:
        weights = kernel / (total + (1e-100 if mixer.feature_map.logarithmic else 1e-6))
    expected, got = weights @ v, mixer.attend(x, mask)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(mixer.matrix(x, mask), weights)
    torch.testing.assert_close(*(torch.autograd.grad(o.sin().sum(), x) for o in (got, expected)))
    assert mixer.features(x, None)[0].shape[-1] == RANK


@pytest.mark.parametrize("n", [2, 3, 20])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MAPS)
def test_asking_at_a_few_positions_gives_their_predictions_and_gradients(name, causal, padded, n):
    options = {"heads": 2, "layers": 2, "readout": "query", "causal": causal, "bias": True}
    model = build(name, n=n, signature={"padded": padded}, **options).double()
    x, at = torch.randn(4, n, 8 + padded, dtype=torch.double), torch.randint(n, (4, 2))
    got, expected = model(x, at), model(x)[torch.arange(4)[:, None], at]
    torch.testing.assert_close(got, expected)
    weights = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(o.sin().sum(), weights) for o in (got, expected))
    )


@pytest.mark.parametrize("spread", [1, 1000])
def test_the_pairwise_form_is_the_weighted_mean_however_far_apart_the_logarithms_are(spread):
    torch.manual_seed(0)
    q, k, v = spread * torch.randn(9, 2, 6), spread * torch.randn(9, 4, 6), torch.randn(9, 4, 5)
    log_kernel = (q.double()[:, :, None] + k.double()[:, None]).logsumexp(-1)
    expected = (log_kernel.softmax(-1) @ v.double()).float()
    torch.testing.assert_close(pairwise_means(q, k, v), expected, atol=1e-4, rtol=0)


def test_performer_features_estimate_the_softmax_kernel():
    mixer = build("performer", rank=40_000, init_scale=0.15).mixers[0]
    x = torch.randn(1, 5, 8)
    q, k = mixer.features(x, None)
    expected = (mixer.query(x) @ mixer.key(x).mT / 8**0.5).exp()
    torch.testing.assert_close((q.exp() @ k.exp().mT)[0], expected, rtol=0.05, atol=0)


class NumbersMade(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.total += result.numel() if isinstance(result, torch.Tensor) else 0
        return result


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["learned", "taylor"])
def test_training_makes_a_number_of_numbers_linear_in_the_length(name, causal):
    made = []
    for n in (128, 512):
        model = build(name, n=n, causal=causal)
        with NumbersMade() as counter:
            model(torch.randn(1, n, 8)).sum().backward()
        made.append(counter.total)
    assert made[1] < 4.2 * made[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MAPS[:-2])
def test_large_and_vanishing_features_give_an_average_of_values(name, causal, dtype):
    mixer = build(name, n=20, causal=causal).to(dtype).mixers[0]
    x = (200 * torch.randn(3, 20, 8)).to(dtype)
    x[0] = 0
    o = mixer(x, None)
    assert o.dtype == dtype
    assert o.abs().max() <= 1.02 * mixer.value(x).abs().max()
    if mixer.feature_map.logarithmic:
        assert (mixer.matrix(x, None).float().sum(-1) - 1).abs().max() < 0.02


def test_a_huge_later_key_leaves_earlier_outputs_alone():
    model = build(n=12, causal=True)
    x = torch.randn(2, 12, 8)
    changed = x.clone()
    changed[:, 5:] *= 1e4
    torch.testing.assert_close(model(changed)[:, :5], model(x)[:, :5])


@pytest.mark.parametrize("name", ["elu", "taylor"])
def test_a_long_sum_survives_autocast(name):
    model = build(name, n=2000, causal=True)
    x = torch.randn(1, 2000, 8) + 1
    with torch.autocast("cpu", torch.bfloat16):
        rough = model(x)
    assert (rough.float() - model(x)).abs().max() < 0.05


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "options", "ranks"),
    [
        ("taylor", {}, [3, 6, 10, 15]),
        ("hedgehog", {}, range(2, 17, 2)),
        ("cosformer", {}, range(2, 17, 2)),
        ("dpfp", {"rolls": 2}, [8, 12, 16]),
        ("performer", {}, range(1, 17)),
    ],
)
def test_a_map_takes_just_the_ranks_that_it_can_give(name, options, ranks):
    for rank in range(1, max(ranks) + 1):
        if rank in ranks:
            mixer = build(name, rank=rank, **options).mixers[0]
            assert mixer.features(torch.randn(1, 5, 8), None)[1].shape[-1] == rank
        else:
            with pytest.raises(UnsupportedRank, match=f"rank={min(r for r in ranks if r > rank)}"):
                build(name, rank=rank, **options)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ({}, {EQUIVARIANT, LOW_RANK_OUTPUT, NONNEGATIVE_KERNEL}),
        ({"features": "cosformer"}, {LOW_RANK_OUTPUT, NONNEGATIVE_KERNEL}),
        ({"features": "signed"}, {EQUIVARIANT, LOW_RANK_OUTPUT}),
        ({"causal": True}, {NONNEGATIVE_KERNEL}),
        ({"bias": True}, {EQUIVARIANT, NONNEGATIVE_KERNEL}),
        ({"readout": "query", "positions": True}, {NONNEGATIVE_KERNEL}),
        ({"readout": "mlp"}, {EQUIVARIANT}),
        ({"heads": 2}, {EQUIVARIANT}),
        ({"layers": 2}, {EQUIVARIANT}),
        ({"conv": 2}, set()),
        ({"signature": {"per_sequence": True}}, {EQUIVARIANT}),
    ],
)
def test_traits(options, classes):
    model = build(n=12, rank=2, **options).double()
    assert model.traits.classes == classes
    if LOW_RANK_OUTPUT in classes:
        y = model(torch.randn(3, 12, 8, dtype=torch.double))
        assert torch.linalg.matrix_rank(y).max() == 2


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", MAPS)
def test_models_on_padded_tokens_stack(name, causal):
    signature = {"inputs": "tokens", "outputs": "labels", "padded": True, "causal": causal}
    models = [build(name, n=10, seed=seed, signature=signature) for seed in range(2)]
    x = torch.randint(-1, 8, (2, 3, 10))
    stacked = vmap(lambda state, x: functional_call(models[0], state, (x,)))
    got = stacked(stack_module_state(models), x)
    torch.testing.assert_close(got[1], models[1](x[1]), rtol=1e-3, atol=1e-3)


def test_stacked_and_single_runs_agree():
    arguments = {"model": "kernel", "rank": 6, "seed": [0, 1], "steps": 10}
    settings = {"model.features": "performer", "task.causal": True, "task.train_size": 64}
    stacked, alone = (
        sweep(launcher, launcher=launcher, settings=settings, **arguments)
        for launcher in ("stacked", "basic")
    )
    assert [r.loss for r in stacked.runs] == pytest.approx([r.loss for r in alone.runs], rel=1e-4)
