from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import attention_data, sweep
from torch import nn

import minrank
from minrank.models.base import predict
from minrank.models.mixers.attention import FUSED_FROM
from minrank.training.evaluation import narrowed


def overfitting_run(name, third_scale=1.0):
    x, y = attention_data(2, size=140, length=3, dim=6, outputs=2, noise=1.0)
    parts = {"X": x[:20], "Y": y[:20], "X_val": x[20:80], "Y_val": y[20:80]}
    np.savez(f"{name}.npz", **parts, X_test=x[80:], Y_test=third_scale * y[80:])
    settings = {"trainer.eval_every": 5}
    found = sweep(name, 150, settings, model="block", data=f"{name}.npz", rank=4)
    return found, x[80:], y[80:]


def test_a_run_is_judged_and_kept_at_the_step_that_the_second_part_chose():
    found, x, y = overfitting_run("a")
    (run,) = found.runs
    best = min(run.history(), key=lambda row: row["loss"])
    assert run.best_step == best["step"] < run.steps
    error = minrank.load_model(run)(x).detach().numpy() - y
    assert np.square(error).mean() == pytest.approx(run.loss, rel=1e-4)
    assert "overfits" in found.verdicts[0].sentence

    (other,) = overfitting_run("b", third_scale=-1.0)[0].runs
    assert (other.best_step, other.steps) == (run.best_step, run.steps)
    assert other.loss != run.loss


class Convolved(minrank.Model):
    accepts = ("tokens",)

    def __init__(self, *, signature, rank, looks_ahead: int = 0):
        super().__init__(signature=signature, rank=rank)
        self.looks_ahead, self.embed = looks_ahead, nn.Embedding(signature.input_size, rank)
        self.conv = nn.Conv1d(rank, signature.output_size, 3)
        nn.init.zeros_(self.conv.weight)

    def forward(self, x):
        padding = (2 - self.looks_ahead, self.looks_ahead)
        return self.conv(nn.functional.pad(self.embed(x).mT, padding)).mT


def test_a_model_that_sees_later_tokens_is_refused_on_a_causal_task():
    arguments = {"model": Convolved, "task": "text", "rank": 2, "steps": 1}
    settings = {"task.corpus": "markov_4", "seq_len": 8}
    assert sweep(settings=settings, **arguments).runs[0].status == "ok"
    with pytest.raises(minrank.MinrankError, match="is not causal"):
        sweep(settings=settings | {"model.looks_ahead": 1}, **arguments)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rank", [3, 12])
def test_fused_attention_and_chosen_positions_give_the_plain_logits(causal, rank):
    torch.manual_seed(0)
    signature = minrank.Signature(
        seq_len=FUSED_FROM,
        input_size=9,
        output_size=9,
        inputs="tokens",
        outputs="labels",
        causal=causal,
    )
    model = minrank.SoftmaxAttention(signature=signature, rank=rank, width=8, heads=2)
    (mixer,), h = model.mixers, torch.randn(2, FUSED_FROM, 8)
    plain = mixer.matrix(h, None) @ mixer.split_heads(mixer.value(h))
    torch.testing.assert_close(mixer.attend(h, None), plain)
    x, at = torch.randint(9, (2, FUSED_FROM)), torch.randint(FUSED_FROM, (2, 5))
    torch.testing.assert_close(model(x, at), model(x)[torch.arange(2)[:, None], at])


class ReadsEveryPosition(minrank.Witness):
    def loss(self, prediction, batch):
        return super().loss(prediction, batch) + prediction[:, 1].square().mean()


@pytest.mark.parametrize(
    ("make", "causal", "positions"),
    [
        (minrank.Witness, False, 1),
        (minrank.Witness, True, 1),
        (minrank.MinIp, False, 3),
        (minrank.MinIp, True, 1),
        (ReadsEveryPosition, False, 3),
    ],
)
def test_a_task_that_scores_one_query_gets_only_that_prediction(make, causal, positions):
    task = make(bits=4, causal=causal)
    model = minrank.KernelAttention(signature=task.signature, rank=3, init_scale=0.5)
    whole = task.splits[1]
    part = narrowed(whole, model, task)
    prediction = predict(model, part)
    assert prediction.shape[1] == positions
    torch.testing.assert_close(task.loss(prediction, part), task.loss(model(whole["x"]), whole))


def test_held_out_text_is_grouped_by_the_stretch_that_it_is_from():
    text = "".join(f"{number:05} " for number in range(3000))
    Path("text.txt").write_text(text)
    train, *others = minrank.Text(path="text.txt", seq_len=16).train_validation_test(0.1)
    assert "group" not in train
    for part in others:
        assert part["group"].dtype == torch.int64
        whole = torch.cat([part["x"], part["y"][:, -1:]], dim=1)
        for group in part["group"].unique():
            stretch = bytes(whole[part["group"] == group].flatten().tolist()).decode()
            assert (stretch in text, len(stretch)) == (True, 8 * 17)


def test_a_teacher_is_trained_with_a_validation_set():
    settings = {"trainer.validation": 0.2, "trainer.max_steps": 10}
    run = minrank.train(task="teacher", rank=2, settings=settings, logger="csv", progress=False)
    assert run.status == "ok", run.cause
    assert run.validation
