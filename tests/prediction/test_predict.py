import itertools

import numpy as np
import pytest
import torch
from helpers import attention_data, summary, sweep

import minrank
from minrank.theory.attention import MIXERS
from minrank.theory.spectra import equivariant_floor

SMALL = {"dim": 8, "seq_len": 6, "train_size": 300, "spectrum": "decay"}


@pytest.mark.quick
@pytest.mark.parametrize("family", ["softmax", "linear_qk", "fixed_operator"])
@pytest.mark.parametrize(("rank", "noise"), [(1, 0.1), (3, 0), (6, 0.01)])
def test_it_picks_the_family_and_the_rank(family, rank, noise):
    options = SMALL | {"true_rank": rank, "noise": noise, "seed": rank}
    fixed = family == "fixed_operator"
    task = (
        minrank.FixedOperator(operator="generic", **options)
        if fixed
        else minrank.Teacher(mixer=family, **options)
    )
    found = minrank.predict(task.observations())
    assert (found.mixer, found.predicted_rank) == (family, rank)
    if family == "softmax":
        assert found.singular_values == pytest.approx(
            torch.linalg.svdvals(task.kernel()).tolist(), abs=2 * found.noise_level
        )


@pytest.mark.parametrize("mixer", MIXERS)
def test_masks_known_values_and_units(mixer):
    x, y = minrank.Teacher(mixer=mixer, causal=True, values="identity", **SMALL).observations()
    found = minrank.predict((x, y))
    assert (found.predicted_rank, found.causal) == (4, True)
    assert minrank.predict((x, y), causal=False).predicted_rank is None
    assert minrank.predict((x, y), value=torch.eye(8)).predicted_rank == 4
    assert minrank.predict((x, y), value=torch.eye(8).roll(1, 0)).predicted_rank is None
    scales = torch.logspace(-4, 4, 8, dtype=torch.float64)
    assert minrank.predict((x * scales + 40, (y * scales - 3)[..., :5])).predicted_rank == 4


@pytest.mark.parametrize("mixer", MIXERS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "noise"), [(2, 0.1), (3, 0.5), (6, 1.5)])
def test_a_mask_is_found_where_another_family_would_pass(mixer, causal, length, noise):
    for seed in range(3):
        x, y = minrank.Teacher(
            mixer=mixer, causal=causal, dim=4, seq_len=length, true_rank=2, noise=noise, seed=seed
        ).observations()
        found = minrank.predict((x, y[..., :2]))
        assert (found.mixer, found.causal) == (mixer, causal)


@pytest.mark.parametrize(
    ("seed", "noise"), [(3054335403, 0.1), (3497417239, 0), (2638713003, 0), (68683955, 0)]
)
def test_a_linear_head_is_found_from_near_a_saddle(seed, noise):
    task = minrank.Teacher(
        mixer="linear_qk", true_rank=12, spectrum="decay", noise=noise, seed=seed
    )
    assert minrank.predict(task.observations()).head_ranks == [12]


@pytest.mark.quick
def test_the_closed_form_is_exact_without_noise():
    task = minrank.Teacher(noise=0, true_rank=5, **SMALL)
    assert minrank.predict(task, method="closed_form").predicted_rank == 5
    long = minrank.Teacher(**SMALL | {"seq_len": 9})
    assert "needs" in minrank.predict(long, method="closed_form").sentence


X, Y = attention_data(3, size=400, outputs=10)
REFUSED = {
    "tanh of attention": (X, np.tanh(3 * Y / Y.std()), "minrank find"),
    "no attention": (X, np.tanh(X), "no supported model"),
    "noise": (X, Y[::-1], "chance"),
    "few": (X[:8], Y[:8], "too few"),
    "repeated": (X[:4].repeat(50, 0), Y[:4].repeat(50, 0), "too few"),
    "one token": (X[:, :1], Y[:, :1], "degenerate"),
    "copied column": (np.concatenate([X, X[..., :1]], -1), Y, "degenerate"),
    "constant": (X, 0 * Y, "degenerate"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_gives_no_rank_and_says_why(name):
    x, y, cause = REFUSED[name]
    found = minrank.predict((x, y))
    assert found.predicted_rank is None
    assert cause in found.sentence


def test_the_command(cli):
    np.savez("d.npz", X=X, Y=Y)
    code, out, _ = cli("predict", "task=file", "task.path=d.npz", "out=out")
    assert (code, summary()["predicted_rank"], summary()["mixer"]) == (0, 3, "softmax")
    assert all(words in out for words in ("noise level", "could have been missed", "energy_rank"))
    assert summary()["head_ranks"] == [3]
    assert cli("predict", "task=file", "task.path=d.npz", "mixer=linear_qk", "out=out")[0] == 0
    assert (summary()["predicted_rank"], summary()["head_ranks"]) == (None, None)
    for arguments, cause in (
        ("task.dim=1025", "at most 1024"),
        ("bits=3", "not read"),
        ("mixr=a", "mixer"),
    ):
        code, _, err = cli("predict", arguments)
        assert code == 2
        assert cause in err


def test_the_equivariant_floor_is_the_distance_to_the_average_over_permutations():
    operator = minrank.FixedOperator(seq_len=4, true_rank=2).matrix()
    orders = [list(order) for order in itertools.permutations(range(4))]
    average = torch.stack([operator[order][:, order] for order in orders]).mean(0)
    expected = (operator - average).square().sum() / operator.square().sum()
    assert equivariant_floor(operator) == pytest.approx(expected.item(), rel=1e-5)


def test_the_surrogate_meets_the_tail_floor():
    result = sweep(
        model="surrogate", task="fixed_operator", rank=[1, 3, 4], settings={"task.seed": 8}
    )
    floors = [3.5 / 7.5, 0.25 / 7.5]
    assert [run.bound["limit"] for run in result.runs] == pytest.approx([*floors, 0], rel=1e-5)
    assert [run.metrics["relative_excess_risk"] for run in result.runs[:2]] == pytest.approx(
        floors, rel=0.02
    )
    assert result.smallest_solving_rank == 4
    assert "tail floor" in str(result)


def test_positions_lift_the_equivariant_floor():
    result = sweep(
        model="linear_qk", task="fixed_operator", rank=4, grid={"model.positions": [False, True]}
    )
    blind, told = result.runs
    assert blind.metrics["relative_excess_risk"] > blind.bound["limit"] > 0.1
    assert (told.solved, told.bound) == (True, None)
    assert told.history()[-1]["rank_99"] == 4


@pytest.mark.parametrize(
    "model", [minrank.LinearAttention, minrank.SoftmaxAttention, minrank.Block]
)
@pytest.mark.parametrize(
    "options", [{}, {"layers": 2}, {"causal": True}, {"positions": "learned"}, {"conv": 2}]
)
def test_a_model_claims_equivariance_just_when_it_has_it(model, options):
    torch.manual_seed(0)
    built = model(
        signature=minrank.Signature(seq_len=5, input_size=4, output_size=3),
        rank=2,
        init_scale=0.5,
        **options,
    )
    x, order = torch.randn(2, 5, 4), [2, 0, 4, 1, 3]
    equivariant = torch.allclose(built(x[:, order]), built(x)[:, order], atol=1e-4)
    assert equivariant == ("equivariant" in built.traits.classes)
