"""One long series, or several, cut into windows."""

import re
import shlex
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ONE_STACK, run_settings, summary, sweep
from numpy.lib.stride_tricks import sliding_window_view

import minrank
from minrank import FileTask, MinrankError
from minrank.tasks.base import loaded
from minrank.tasks.forecasts import linear_forecast

START = datetime(2021, 1, 4)
RNG = np.random.default_rng(0)
WALK = RNG.normal(size=600).cumsum().round(3)


def hours(count):
    return [START + timedelta(hours=step) for step in range(count)]


def saved(name="data.csv", separator=",", **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("\n".join(separator.join(map(str, row)) for row in rows))
    return name


def forecast(path="data.csv", **keys):
    return FileTask(path=path, **{"target_columns": "v", "seq_len": 8, "horizon": 3} | keys)


def windows(task, fraction=0.2):
    """Return each set's inputs and targets, for a series whose values are whole numbers."""
    units = task.units
    return [
        (
            (part["x"][..., 0] / units.x_map[0, 0] + units.x_mean[0]).round(),
            units.decode_y(part["y"]).round(),
        )
        for part in map(loaded, task.train_validation_test(fraction))
    ]


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(4))
def test_windows_are_those_that_a_plain_loop_finds(seed):
    """Each value is 10,000 times its series plus its hour. Some hours are lost, and rows are shuffled."""
    rng = np.random.default_rng(seed)
    length, horizon, fraction = int(rng.integers(1, 9)), int(rng.integers(1, 5)), 0.1 * (seed + 2)
    values = rng.permutation([10_000 * s + t for s in (0, 1) for t in range(300)])[5:]
    dates, shops = [hours(300)[v % 10_000] for v in values], [f"s{v // 10_000}" for v in values]
    saved(when=dates, shop=shops, v=values)
    times = np.sort(values % 10_000)
    test = times[round(0.8 * len(times))]
    validation = times[round((1 - fraction) * (times < test).sum())]
    expected, present = [[], [], []], set(values)
    for first in sorted(values):
        rows = range(first, first + length + horizon)
        sets = {sum(v % 10_000 >= edge for edge in (validation, test)) for v in rows[length:]}
        if present.issuperset(rows) and len(sets) == 1:
            expected[sets.pop()].append(list(rows))
    task = forecast(seq_len=length, horizon=horizon)
    assert [torch.cat(part, 1).tolist() for part in windows(task, fraction)] == expected
    gaps = sum(1 < step < 1000 for step in np.diff(sorted(values)))
    assert f"The times have {gaps} gaps" in task.describe()


@pytest.mark.quick
def test_a_split_column_holds_and_training_never_sees_its_test_rows():
    split = ["train"] * 100 + ["test"] * 50 + ["train"] * 100 + ["validation"] * 50
    saved(v=range(300), split=split)
    (train_x, train_y), (_, validation_y), (test_x, test_y) = windows(forecast())
    assert {split[int(v)] for v in torch.cat([train_x, train_y], 1).flatten()} == {"train"}
    assert validation_y.unique().tolist() == list(range(250, 300))
    assert (test_y.unique().tolist(), test_x.min()) == (list(range(100, 150)), 92)


@pytest.mark.quick
@pytest.mark.parametrize(
    "form", ["%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%Y-%m-%dT%H:%M:%SZ", "%s", "%d %b %Y %H:%M"]
)
def test_dates_read_the_same_however_they_are_written(form):
    kept = np.arange(600) != 200
    dates = np.array(hours(600))[kept]
    saved("clean.csv", date=dates, v=WALK[kept])
    commas = [str(value).replace(".", ",") for value in WALK[kept]]
    saved(separator=";", Time=[date.strftime(form) for date in dates][::-1], v=commas[::-1])
    torch.testing.assert_close(windows(forecast()), windows(forecast("clean.csv")))
    assert "1 gap, " in forecast().describe()


@pytest.mark.quick
def test_a_date_and_a_time_in_two_columns_are_one_series():
    dates = hours(600)
    saved(Date=[date.date() for date in dates], Time=[date.time() for date in dates], v=WALK)
    clean = forecast(saved("clean.csv", date=dates, v=WALK))
    torch.testing.assert_close(windows(forecast()), windows(clean))


MONTHS = [(1990 + month // 12, month % 12 + 1) for month in range(300)]
WORKING_DAYS = np.busday_offset("2021-01-04", np.arange(300))


@pytest.mark.quick
@pytest.mark.parametrize(
    "dates",
    [
        [f"{year}-{month:02}" for year, month in MONTHS],
        [f"01/{month:02}/{year}" for year, month in MONTHS],
        [f"{month:02}/01/{year}" for year, month in MONTHS],
        [f"{1900 + step // 4}Q{step % 4 + 1}" for step in range(300)],
        WORKING_DAYS,
        [str(day).replace("-", "") for day in WORKING_DAYS],
    ],
)
def test_months_and_weekends_are_no_gaps(dates):
    saved(date=dates, v=range(300))
    assert sum(len(x) for x, _ in windows(forecast())) == 300 - 8 - 3 * 2


@pytest.mark.quick
def test_missing_values_are_filled_marked_and_not_scored():
    values, steady = WALK.astype(object), RNG.normal(3, 1, 600)
    values[[50, 590]], steady[60] = ["NA", ""], np.nan
    saved(date=hours(600), v=values, other=steady)
    task = forecast()
    assert "3 inputs are missing" in task.describe()
    assert "2 targets are missing" in task.describe()
    train, _, test = map(loaded, task.train_validation_test(0.2))
    assert (~test["scored"]).sum() == 3
    assert train["x"][43, -1].tolist()[::2] == [train["x"][43, -2, 0], 1]
    assert train["x"][53, -1].tolist()[1::2] == [0, 1]
    assert task.units.x_fill[1] == pytest.approx(np.nanmean(steady[:384]))
    wrong = test["y"].where(test["scored"], 1e6)
    assert task.loss(wrong, test) == 0
    values[7] = "broken"
    with pytest.raises(MinrankError, match="row 9 of column v holds 'broken'"):
        forecast(saved("bad.csv", date=hours(600), v=values)).describe()


@pytest.mark.quick
def test_the_linear_fit_recovers_a_known_process_and_takes_a_column_that_helps():
    cause, noise = RNG.normal(size=(2, 3000))
    v = np.append([0, 0], 2 * cause[:-2]) + 0.1 * noise
    task = forecast(saved(cause=cause, v=v), horizon=2)
    test = loaded(task.splits[1])
    errors = task.units.y_scale * (linear_forecast(task, 0.2)(test["x"]) - test["y"])
    assert errors.square().mean() == pytest.approx(0.01, rel=0.15)


@pytest.mark.quick
def test_a_short_series_says_how_many_rows_would_do():
    with pytest.raises(MinrankError, match="and it has 30") as error:
        forecast(saved(v=WALK[:30]), seq_len=24, horizon=6).describe()
    needed = int(re.search(r"a series of (\d+) rows", str(error.value))[1])
    forecast(saved(v=WALK[:needed]), seq_len=24, horizon=6).describe()
    with pytest.raises(MinrankError, match="too short"):
        forecast(saved(v=WALK[: needed - 12]), seq_len=24, horizon=6).describe()


@pytest.mark.quick
def test_the_command_that_is_suggested_for_a_missing_horizon_works():
    saved(date=hours(600), load=WALK[::-1], OT=WALK)
    for keys in ({}, {"target_columns": "OT", "seq_len": 12}):
        with pytest.raises(MinrankError, match=r"no task\.horizon") as error:
            FileTask(path="data.csv", **keys).describe()
    flat = run_settings(*shlex.split(str(error.value).split("`")[1])[2:]).flat
    assert (flat["task.target_columns"], flat["task.horizon"]) == ("OT", 3)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("columns", "keys", "cause"),
    [
        ({"date": hours(300) * 2}, {}, "row 302 of column date repeats an earlier time"),
        ({"date": np.delete(hours(700), np.s_[::7])}, {}, "task.max_gap"),
        ({}, {"max_gap": 2}, "task.max_gap needs dates"),
        ({}, {"tokenizer": "bpe"}, "task.tokenizer is not read by task=file for a forecast"),
        ({"v": [1] * 600}, {}, "is constant"),
    ],
)
def test_a_bad_series_gets_its_cause(columns, keys, cause):
    with pytest.raises(MinrankError, match=cause):
        forecast(saved(**{"v": WALK} | columns), **keys).describe()
    if "max_gap" in cause and not keys:
        assert "gap" not in forecast(max_gap=2).describe()


def test_a_forecast_is_judged_beside_its_baselines_in_the_datas_units():
    values = np.column_stack([100 + 5 * WALK, RNG.normal(size=600), np.sin(np.arange(600) / 3)])
    saved(date=hours(600), v=values[:, 0], other=values[:, 1], w=values[:, 2])
    settings = {"task.target_columns": ["w", "v"], "seq_len": 8, "task.horizon": 3} | ONE_STACK
    found = sweep(data="data.csv", rank=[1, 2], steps=10, settings=settings)
    both = sliding_window_view(values[472:], 11, axis=0).transpose(0, 2, 1)
    x, y = both[:, :8], both[:, 8:, [2, 0]]
    baselines = summary()["baselines"]
    assert baselines["last_value"] == pytest.approx(np.mean((y - x[:, -1:, [2, 0]]) ** 2), rel=1e-4)
    constant = values[:384].mean(0)[[2, 0]]
    assert baselines["constant"] == pytest.approx(np.mean((y - constant) ** 2), rel=1e-4)
    assert summary()["reference_loss"] == pytest.approx(baselines["linear"], rel=0.05)
    assert "in 12 groups" in str(found)
    model = minrank.load_model(found.runs[0])
    assert np.mean((model.predict(x) - y) ** 2) == pytest.approx(found.runs[0].loss, rel=1e-4)
    with pytest.raises(MinrankError, match="8 steps x 3 input columns"):
        model.predict(x[..., :2])
    assert f'"value": {round(y[0, 0, 0], 3)}'[:-1] in Path("out/report.html").read_text()


def test_on_a_random_walk_the_search_ends_once_attention_adds_nothing():
    settings = {"task.target_columns": "v", "seq_len": 4, "task.horizon": 1, "find.max_rank": 2}
    settings |= {"trainer.max_steps": 10, "optimizer.lr": 1e-4} | ONE_STACK
    found = minrank.find(data=saved(v=WALK), settings=settings, out="out", logger="csv")
    assert (summary()["attention_helps"], found.smallest_solving_rank) == (False, 1)
    assert max(run.seed for run in found.runs) == 3
    assert all(run.settings["trainer.start_from"] for run in found.runs if run.rank == 1)
    x = sliding_window_view(WALK, 4)[..., None]
    assert abs(minrank.load_model(summary()["checkpoint"]).predict(x) - x[:, -1:]).max() < 0.5


def test_attention_helps_where_the_next_value_must_be_looked_up():
    rng = np.random.default_rng(0)
    keys, tables = rng.integers(3, size=3000), rng.normal(size=(60, 3))
    saved(key=keys[1:], v=tables[np.arange(2999) // 50, keys[:-1]])
    settings = {"task.target_columns": "v", "seq_len": 12, "task.horizon": 1} | ONE_STACK
    sweep(data="data.csv", rank=[1, 8], steps=300, settings=settings)
    assert summary()["attention_helps"] is True
    assert summary()["reference_loss"] < 0.6 * summary()["baselines"]["linear"]


def test_a_value_is_looked_up_by_a_key_in_another_column():
    rng = np.random.default_rng(0)
    (key, asked), stored = rng.integers(3, size=(2, 3000)), rng.normal(size=3000)
    v, memory = np.zeros(3000), np.zeros(3)
    for row in range(2999):
        v[row + 1], memory[key[row]] = memory[asked[row]], stored[row]
    saved(key=key, asked=asked, stored=stored, v=v)
    settings = {"task.target_columns": "v", "seq_len": 12, "task.horizon": 1} | ONE_STACK
    found = sweep(data="data.csv", rank=[32], seed=range(4), steps=1000, settings=settings)
    assert min(run.loss for run in found.runs) < 0.3 * np.var(v)
