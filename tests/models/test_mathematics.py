import lightning
import numpy as np
import pytest
import torch

import minrank
from minrank.tasks.base import BatchOrder
from minrank.theory.spectra import energy_rank, factored_singular_values, rank_99


@pytest.mark.quick
@pytest.mark.parametrize("cls", [minrank.SoftmaxAttention, minrank.LinearAttention])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_attention_matches_its_definition(cls, causal, seed):
    torch.manual_seed(seed)
    n, d, e, rank, heads = (3, 9, 17, 1)[seed], *torch.randint(1, 6, (4,)).tolist()
    signature = minrank.Signature(seq_len=n, input_size=d, output_size=e)
    model = cls(signature=signature, rank=rank, heads=heads, causal=causal, init_scale=0.7).double()
    (mixer,) = model.mixers
    x = torch.randn(2, n, d, dtype=torch.float64)
    expected = torch.zeros(2, n, e, dtype=torch.float64)
    for query, key, value in zip(
        *(m.weight.chunk(heads) for m in (mixer.query, mixer.key, mixer.value)), strict=True
    ):
        for b, i in np.ndindex(2, n):
            seen = x[b, : i + 1] if causal else x[b]
            scores = seen @ key.T @ query @ x[b, i]
            weights = (
                scores / n if cls is minrank.LinearAttention else scores.exp() / scores.exp().sum()
            )
            expected[b, i] += value @ (weights @ seen)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.quick
@pytest.mark.parametrize(("spectrum", "expected"), [("flat", 4.0), ("decay", 1.54)])
def test_the_teacher_has_the_stated_kernel_and_noise(spectrum, expected):
    task = minrank.Teacher(spectrum=spectrum, seed=5)
    values = torch.linalg.svdvals(task.kernel())
    assert values.norm().item() == pytest.approx(1.5, rel=1e-5)
    assert energy_rank(values).item() == pytest.approx(expected, abs=0.01)
    train, held_out = task.splits
    assert (held_out["y"] - held_out["noise_free"]).std().item() == pytest.approx(0.1, rel=0.02)
    assert train.keys() == {"x", "y"}
    assert torch.cdist(train["x"].flatten(1), held_out["x"].flatten(1)).min() > 1


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(5))
def test_singular_values_from_factors(seed):
    torch.manual_seed(seed)
    left, right = torch.randn(2, 6, 2 * seed + 1, dtype=torch.float64)
    values = factored_singular_values(left, right)
    torch.testing.assert_close(values, torch.linalg.svdvals(left @ right.T)[: len(values)])
    energy = values.square() / values.square().sum()
    assert rank_99(values) == next(k for k in range(1, 7) if energy[:k].sum() >= 0.99)


@pytest.mark.quick
@pytest.mark.parametrize("start", [0, 2, 3, 7])
def test_a_step_gets_the_same_rows_from_any_start(start):
    whole = torch.stack(list(BatchOrder(size=14, batch_size=4, seed=0, steps=12)))
    part = torch.stack(list(BatchOrder(size=14, batch_size=4, seed=0, start=start, steps=5)))
    assert torch.equal(part, whole[start : start + 5])
    assert len(whole[3:6].unique()) == 12
    assert not torch.equal(whole[:3], whole[3:6])


@pytest.mark.filterwarnings("ignore")
def test_models_and_tasks_work_in_a_plain_lightning_trainer():
    task = minrank.Teacher()
    model = minrank.SoftmaxAttention(signature=task.signature, rank=4)
    trainer = lightning.Trainer(
        max_epochs=6, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(model, datamodule=task)
    assert trainer.callback_metrics["loss"] < 2 * task.noise**2
