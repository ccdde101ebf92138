from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import QUICK, attention_data, rows, summary, sweep

import minrank

X, Y = (np.round(4 * array) for array in attention_data(2, size=30))


@pytest.mark.parametrize(("mixer", "rank"), [("softmax", 3), ("linear_qk", 5)])
def test_a_sweep_finds_the_rank_of_a_file_in_any_units(cli, mixer, rank):
    x, y = attention_data(rank, mixer=mixer, seed=rank)
    x, y = x * np.logspace(-4, 5, x.shape[-1]) + 273.15, 1e-5 * y + 7
    np.savez("mes données, v=2.npz", X=x, Y=y)
    code, out, _ = cli(
        *("train", "-m", f"model={mixer}", "task=file", "task.path=mes données, v=2.npz"),
        *(f"rank={rank - 1},{rank},8", "logger=csv", "out=out"),
    )
    assert (code, summary()["smallest_solving_rank"]) == (0, rank)
    assert "relative" in out
    assert {(row["solved"], row["seq_len"]) for row in rows()} == {("", "6")}
    noise = 0.05**2 * y.var()
    assert float(rows()[1]["loss"]) == pytest.approx(noise, rel=0.15)
    prediction = minrank.load_model(Path("out/runs", rows()[1]["run_id"]))(x)
    assert np.mean((prediction.detach().numpy() - y) ** 2) == pytest.approx(noise, rel=0.15)


def test_a_target_loss_is_in_the_units_of_y():
    x, y = attention_data(2)
    target = 3 * 0.05**2 * (100 * y).var()
    result = sweep(steps=400, data=(x, 100 * y), rank=[1, 2], settings={"task.target_loss": target})
    assert [run.solved for run in result.runs] == [False, True]


def test_pure_noise_gets_no_verdict():
    rng = np.random.default_rng(0)
    result = sweep(steps=100, data=tuple(rng.standard_normal((2, 200, 4, 5))), rank=[1, 2])
    assert result.smallest_solving_rank is None
    assert "no verdict" in result.verdicts[0].sentence


def tensors(dtype=torch.float32):
    return {"X": torch.tensor(X, dtype=dtype), "Y": torch.tensor(Y, dtype=dtype)}


def npz(**arrays):
    return lambda file: np.savez(file, **arrays)


SAME = {
    "lower case": npz(x=X, y=Y),
    **{
        kind: npz(X=X.astype(kind), Y=Y.astype(kind))
        for kind in ("f2", "f4", "i1", "i8", ">f8", ">i4")
    },
    "fortran": npz(X=np.asfortranarray(X), Y=np.asfortranarray(Y)),
    "compressed": lambda file: np.savez_compressed(file, X=X, Y=Y),
    "other arrays": npz(X=X, Y=Y, notes=np.array([{}]), mask=np.ones(X.shape[:2], bool)),
    "pt": lambda file: torch.save({k: v.requires_grad_() for k, v in tensors().items()}, file),
    "old pt": lambda file: torch.save(tensors(), file, _use_new_zipfile_serialization=False),
    "safetensors": lambda file: file.write(safetensors.torch.save(tensors(torch.bfloat16))),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_give_the_same_data(name):
    np.savez("clean.npz", X=X, Y=Y)
    with Path("é a.dat").open("wb") as file:
        SAME[name](file)
    clean, other = minrank.FileTask(path="clean.npz"), minrank.FileTask(path="é a.dat")
    torch.testing.assert_close(other.splits, clean.splits, rtol=0, atol=0)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def truncated(save):
    def write(file):
        save(file)
        file.truncate(file.tell() // 2)

    return write


BAD = [
    (npz(X=np.where(X == 0, np.nan, X), Y=Y), "NaN"),
    (npz(X=X, Y=np.where(Y == 0, np.inf, Y)), "infinite"),
    (npz(X=X, Y=Y[:-1]), "must match"),
    (npz(X=X, Y=Y[:, :-1]), "must match"),
    (npz(X=X[..., None], Y=Y), "sequences x length x width"),
    (npz(X=X[..., 0] / 3, Y=Y), "read as token ids"),
    (npz(X=X, Y=np.sign(Y[:, 0, 0])), "task.targets=vectors"),
    (npz(X=X[:0], Y=Y[:0]), "empty"),
    (npz(X=X[:2], Y=Y[:2]), "too few"),
    (npz(X=X, Y=0 * Y), "constant"),
    (npz(X=X, Y=1e200 * Y), "Rescale"),
    (npz(X=X), "no array named Y"),
    (npz(X=X, x=X, Y=Y), "both X and x"),
    (npz(X=X, Y=Y, X_val=X), "no Y_val"),
    (npz(X=X, Y=Y, X_val=X[:, 1:], Y_val=Y[:, 1:]), "lengths and widths"),
    (npz(X=X, Y=Y, mask=X[..., 0]), "mask"),
    (npz(X=X.astype(str), Y=Y), "real numbers"),
    (npz(X=1j * X, Y=Y), "real numbers"),
    (npz(X=np.array([Trap()]), Y=Y), "pickled"),
    (lambda file: torch.save({"X": Trap(), "Y": Trap()}, file), "pickled"),
    (lambda file: torch.save(torch.ones(3), file), "not named arrays"),
    (lambda file: np.save(file, X), "one unnamed array"),
    (lambda file: file.write(b"a,b\n1,2\n"), "not a .npz"),
    (lambda file: None, "empty"),
    *((truncated(SAME[name]), "truncated") for name in ("f4", "pt", "safetensors")),
]


@pytest.mark.parametrize(("save", "cause"), BAD)
def test_a_bad_file_gets_its_cause(cli, save, cause):
    with Path("data.npz").open("wb") as file:
        save(file)
    code, _, err = cli("train", "task=file", "task.path=data.npz", *QUICK)
    assert code == 2
    assert cause in err
    assert [path.name for path in Path().iterdir()] == ["data.npz"]


def test_repeated_sequences_stay_on_one_side():
    np.savez("data.npz", X=np.tile(X, (3, 1, 1)), Y=np.tile(Y, (3, 1, 1)))
    train, held_out = minrank.FileTask(path="data.npz").splits
    assert (len(train["x"]), len(held_out["x"])) == (72, 18)
    assert torch.cdist(train["x"].flatten(1), held_out["x"].flatten(1)).min() > 1


def test_a_files_own_validation_split_is_used():
    np.savez("data.npz", X=X[:19], Y=Y[:19], X_val=X[19:], Y_val=Y[19:])
    task = minrank.FileTask(path="data.npz")
    np.testing.assert_allclose(task.units.decode_y(task.splits[1]["y"]), Y[19:], atol=1e-5)


def test_constant_and_repeated_columns_do_no_harm():
    x, y = attention_data(2)
    x = np.concatenate([x, np.full_like(x[..., :1], 0.1), 3 * x[..., :1]], axis=-1)
    assert sweep(steps=400, data=(x, y), rank=[1, 2, 3]).smallest_solving_rank == 2


def test_a_run_follows_the_contents_of_its_file_and_not_its_place():
    np.savez("a.npz", X=X, Y=Y)
    (first,) = sweep(steps=5, data="a.npz", rank=1).runs
    Path("a.npz").rename("b.npz")
    assert sweep(steps=5, data="b.npz", rank=1).runs == [first]
    np.savez("a.npz", X=X, Y=-Y)
    result = sweep(steps=5, data="a.npz", rank=1)
    assert len({verdict.settings["task.path"] for verdict in result.verdicts}) == 2


def test_a_files_own_three_sets_are_used():
    own = {"X_val": X[15:22], "Y_val": Y[15:22], "X_test": X[22:], "Y_test": Y[22:]}
    np.savez("data.npz", X=X[:15], Y=Y[:15], **own)
    task = minrank.FileTask(path="data.npz")
    for part, y in zip(task.train_validation_test(0.2), np.split(Y, [15, 22]), strict=True):
        np.testing.assert_allclose(task.units.decode_y(part["y"]), y, atol=1e-5)
    assert len(task.splits[1]["x"]) == 8


def columns_data(units):
    x, y = attention_data(2, size=200, length=4, dim=5, outputs=3)
    return x, np.concatenate([x[..., :1], y, np.full_like(y[..., :1], 0.1)], axis=-1) * units


def test_the_units_of_each_column_of_y_change_no_relative_result():
    units = [1000, 1, 1e-3, 7, 1e6]
    plain, scaled = (
        sweep(out, 60, model="block", data=columns_data(own), rank=[1, 2]).runs
        for out, own in (("plain", 1), ("scaled", units))
    )
    for one, other in zip(plain, scaled, strict=True):
        assert one.criterion == other.criterion
        assert other.metrics[other.criterion["metric"]] == pytest.approx(
            one.metrics["relative_loss"], rel=1e-3
        )


@pytest.mark.parametrize("target", [None, 0.5])
def test_the_loss_is_the_mean_squared_error_in_the_units_of_each_column(target):
    x, y = columns_data([1000, 1, 1e-3, 7, 1e6])
    y[-1, :, -1] += 50  # Constant in training alone.
    mask = np.arange(4) < np.random.default_rng(0).integers(2, 5, (200, 1))
    test = {"X_test": x[150:], "Y_test": y[150:], "mask_test": mask[150:]}
    data = {"X": x[:150], "Y": y[:150], "mask": mask[:150]} | test
    (run,) = sweep(steps=20, data=data, rank=2, settings={"task.target_loss": target}).runs
    errors = (minrank.load_model(run).predict(x[150:], mask[150:]) - y[150:])[mask[150:]]
    assert run.loss == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert run.criterion["metric"] == ("loss" if target else "relative_loss")


def test_relative_loss_is_one_for_the_constant_guess_and_ignores_rounding():
    x, y = columns_data([1000, 1, 1e-3, 7, 1])
    y[..., -1] = (y[..., -1] + x[..., 0]) - x[..., 0]
    np.savez("data.npz", X=x, Y=y + np.array([0, 0, 0, 0, 1]))
    task = minrank.FileTask(path="data.npz")
    test = task.splits[1]
    scores, weights = task.sequence_scores(torch.zeros_like(test["y"]), test, "relative_loss")
    assert (scores @ weights / weights.sum()).item() == pytest.approx(task.criterion.baseline)
    np.testing.assert_allclose(test["y"].std((0, 1)), [1, 1, 1, 1, 0], atol=0.25)
    assert task.revision
    assert minrank.FileTask(path="data.npz", target_loss=1.0).revision is None
