"""Sequences that depend on each other stay on one side of each split, and count as one."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from windowed import is_confirmed, is_plausible, noise_verdict, planted_verdict

import minrank
from minrank.errors import MinrankError

rng = np.random.default_rng


def starts(steps, length, stride, recordings=1):
    """Where each window begins, in a shuffled order."""
    own = np.arange(0, steps - length + 1, stride)
    return rng(0).permutation((steps * np.arange(recordings)[:, None] + own).ravel())


def cut(series, first, length):
    return series[first[:, None] + np.arange(length)]


def task_of(name="data.npz", keys=(), **arrays):
    np.savez(name, **arrays)
    return minrank.FileTask(path=name, **dict(keys))


def numbered(x, **arrays):
    """Return each part's sequences by their index, which is their target, and the parts and task."""
    task = task_of(X=x, Y=np.arange(len(x)) + 0.5, **arrays)
    parts = task.train_validation_test(0.2)
    return [task.units.decode_y(part["y"])[:, 0].long().numpy() for part in parts], parts, task


def assert_apart(*parts):
    steps = [set(np.ravel(part).tolist()) for part in parts]
    assert all(steps) and len(set.union(*steps)) == sum(map(len, steps))


def normalised(x):
    return ((x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)).astype(np.float32)


def with_places(x):
    return np.concatenate([x, np.broadcast_to(np.sin(np.arange(16))[:, None], (len(x), 16, 1))], 2)


def noise(*shape):
    return rng(1).standard_normal(shape)


RECORDINGS = {
    "noise": (noise(1200, 6), np.asarray),
    "one channel": (noise(1200, 1), np.asarray),
    "rounded": (noise(1200, 3).round(1), np.asarray),
    "tokens": (rng(1).integers(50, size=1200), np.asarray),
    "normalised": (noise(1200, 4), normalised),
    "less the last row": (noise(1200, 4).cumsum(0), lambda x: x - x[:, -1:]),
    "with a column of places": (noise(1200, 3), with_places),
}


@pytest.mark.quick
@pytest.mark.parametrize("stride", [1, 3, 8])
@pytest.mark.parametrize("kind", RECORDINGS)
def test_the_windows_of_a_recording_stay_together_and_count_as_one(kind, stride):
    (series, change), first = RECORDINGS[kind], starts(60, 16, stride, recordings=20)
    rows, parts, task = numbered(change(cut(series, first, 16)))
    assert_apart(*(first[own] // 60 for own in rows))
    assert sum(map(len, rows)) == len(first) and "groups" in task.revision
    for own, part in zip(rows[1:], parts[1:], strict=True):
        pairs = set(zip(first[own] // 60, part["group"].tolist(), strict=True))
        assert len(pairs) == len(part["group"].unique()) == len(set(first[own] // 60))


def test_windows_at_random_places_and_of_unequal_lengths_share_no_step():
    first = rng(0).choice(6000, 800, replace=False)
    mask = np.arange(16) < rng(0).choice([15, 16], (800, 1))
    rows, _, _ = numbered(cut(noise(6016, 2), first, 16) * mask[..., None], attention_mask=mask)
    assert_apart(*(cut(np.arange(6016), first[own], 16)[mask[own]] for own in rows))


def test_the_growing_starts_of_a_sentence_stay_together():
    sentences, lengths = rng(0).integers(1, 500, (100, 16)), np.tile(np.arange(8, 17), 100)
    mask = np.arange(16) < lengths[:, None]
    rows, _, _ = numbered(sentences.repeat(9, axis=0) * mask, attention_mask=mask)
    assert_apart(*(own // 9 for own in rows))


def test_large_data_are_sampled_and_their_windows_still_found(monkeypatch):
    monkeypatch.setattr("minrank.data.windows._MOST_NUMBERS", 0)
    first = starts(216, 16, 1, recordings=50)
    rows, _, _ = numbered(normalised(cut(noise(216 * 50, 2), first, 16)))
    assert_apart(*(first[own] // 216 for own in rows))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("horizon", "columns", "stride"), [(6, 1, 1), (6, 1, 8), (40, 1, 2), (40, 2, 2), (16, 2, 1)]
)
def test_a_long_series_is_split_by_time_with_no_input_or_target_shared(horizon, columns, stride):
    series = np.column_stack([np.arange(8000), noise(8000)])
    first = starts(8000, 16 + horizon, stride)
    y = cut(series[:, :columns], first + 16, horizon)
    task = task_of(X=cut(series, first, 16), Y=y if horizon == 16 else y.reshape(len(y), -1))
    parts, times = task.train_validation_test(0.2), []
    for part in parts:
        times.append(task.units.decode_y(part["y"]).flatten(1)[:, 0].round().long().numpy() - 16)
        assert set(np.diff(np.sort(times[-1]))) == {stride}
    assert_apart(*(cut(np.arange(8000), own, 16 + horizon) for own in times))
    assert times[0].max() < times[1].min() < times[1].max() < times[2].min()
    assert sum(map(len, times)) >= len(first) - 2 * (16 + horizon) / stride
    blocks = parts[2]["group"].numpy()[times[2].argsort()]
    assert 1 + np.count_nonzero(np.diff(blocks)) == len(set(blocks)) >= 10
    assert np.bincount(blocks).min() * stride >= 2 * max(16, horizon)


def test_a_series_that_stands_still_is_one_series():
    series, first = noise(3000, 2), starts(3000, 16, 1)
    for stop in range(200, 3000, 400):
        series[stop : stop + 24] = series[stop]
    rows, _, _ = numbered(cut(series, first, 16))
    assert_apart(*(cut(np.arange(3000), first[own], 16) for own in rows))
    assert sum(map(len, rows)) > 0.9 * len(first)


def test_recordings_with_one_label_each_are_never_split_by_time():
    first = starts(200, 16, 2, recordings=6)
    task = task_of(X=cut(noise(1200, 3), first, 16), Y=first // 200)
    assert_apart(*(part["y"] for part in task.train_validation_test(0.2)))


def test_one_short_series_is_refused():
    with pytest.raises(MinrankError, match="too few are independent"):
        numbered(cut(noise(60, 3), starts(60, 16, 1), 16))


def independent_data():
    lengths = rng(0).integers(2, 17, (1500, 1))
    right = np.arange(16) < lengths
    either = np.where(rng(1).random((1500, 1)) < 0.5, right, right[:, ::-1])
    text = np.frombuffer(Path(json.decoder.__file__).read_bytes(), np.uint8)
    waves = np.sin(0.7 * np.arange(32) + rng(0).uniform(0, 7, (1500, 1)))
    return {
        "padded": {"X": noise(1500, 16, 3) * right[..., None], "attention_mask": right},
        "padded on either side, unmasked": {"X": noise(1500, 16, 3) * either[..., None]},
        "padded tokens": {"X": rng(2).integers(1, 6, (1500, 16)) * either},
        "bits": {"X": rng(2).integers(2, size=(1500, 10))},
        "zipf": {"X": rng(2).zipf(2, (1500, 12)) % 20},
        "text": {"X": np.unique(text[:12000], return_inverse=True)[1].reshape(-1, 16)},
        "spikes": {"X": (rng(2).random((3000, 32, 2)) < 0.03) * 1.0},
        "waves": {"X": waves[..., None]},
        "embedded tokens": {"X": noise(300, 4)[rng(2).zipf(1.5, (1500, 10)) % 300]},
        "copies": {"X": noise(300, 8, 2).repeat(3, axis=0)},
    }


@pytest.mark.parametrize("kind", independent_data())
def test_independent_data_keep_their_split_and_their_ids(kind):
    arrays = independent_data()[kind]
    x = arrays.pop("X")
    rows, _, task = numbered(x, **arrays)
    places = {}
    place = np.array([places.setdefault((row + 0).tobytes(), len(places)) for row in x])
    held = rng(0).permutation(len(places))[place] < round(0.2 * len(places))
    assert rows[2].tolist() == np.flatnonzero(held).tolist()
    assert sum(map(len, rows)) == len(x) and task.revision is None


@pytest.mark.quick
def test_copies_count_as_one():
    rows, parts, _ = numbered(noise(100, 8, 2).repeat(3, axis=0))
    assert parts[2]["group"].tolist() == np.unique(rows[2] // 3, return_inverse=True)[1].tolist()
    assert "group" not in numbered(noise(100, 8, 2))[1][2]


@pytest.mark.quick
def test_groups_come_from_an_array_or_a_column():
    x, subjects = noise(200, 2, 1), rng(0).integers(30, size=200)
    rows, parts, _ = numbered(x, groups=np.char.add("s", subjects.astype(str)))
    assert_apart(*(subjects[own] for own in rows))
    assert len(parts[2]["group"].unique()) == len(set(subjects[rows[2]]))
    lines = [f"{i},{subjects[i]},{value},{i + 0.5}" for i in range(200) for value in x[i, :, 0]]
    Path("data.csv").write_text("\n".join(["sequence,subject,speed,y", *lines]))
    table = minrank.FileTask(path="data.csv", group_column="subject")
    torch.testing.assert_close(table.train_validation_test(0.2), parts)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"groups": np.arange(49)}, "one value for each"),
        ({"groups": np.full(50, np.nan)}, "groups in data.npz"),
        ({"groups": np.zeros(50)}, "too few are independent"),
        ({"groups": np.arange(50) % 2}, "too few are independent"),
        (
            {"groups": np.arange(50), "X_test": -noise(9, 4, 2), "Y_test": noise(9)},
            "no groups_test",
        ),
        ({"groups_test": np.arange(9)}, "no X_test"),
    ],
)
def test_bad_groups_are_refused(arrays, message):
    with pytest.raises(MinrankError, match=message):
        numbered(noise(50, 4, 2), **arrays)


def test_a_given_split_by_time_loses_the_windows_on_its_border():
    x, y = cut(noise(1000, 2), np.arange(900), 16), np.arange(900) + 0.5
    task = task_of(X=x[:700], Y=y[:700], X_test=x[700:], Y_test=y[700:])
    train, test = (task.units.decode_y(part["y"]).long() for part in task.splits)
    assert (train.max(), test.min(), len(test)) == (683, 700, 200)
    assert "Set aside 16 training sequences" in task.describe() and "groups" in task.revision


def test_a_given_split_loses_its_copies_and_keeps_inputs_that_recur_by_chance():
    x, bits, y = noise(120, 6, 2), rng(0).integers(2, size=(120, 4)), noise(120)
    x[-3:] = x[:3]
    for inputs, size in ((x, 97), (bits, 100)):
        task = task_of(X=inputs[:100], Y=y[:100], X_test=inputs[100:], Y_test=y[100:])
        assert (task.size, bool(task.revision)) == (size, size < 100)


@pytest.mark.parametrize("by", ["rows", "a group or rows"])
def test_a_given_split_at_random_is_refused(by):
    first = starts(45, 16, 1, recordings=20)
    arrays = {"X": cut(noise(900, 6), first, 16), "Y": first // 45 % 2}
    if by != "rows":
        arrays |= {"X": noise(600, 4, 2), "groups": first // 45}
    parts = {name: own[:500] for name, own in arrays.items()}
    parts |= {f"{name}_test": own[500:] for name, own in arrays.items()}
    with pytest.raises(MinrankError, match=f"100 of the 100 test sequences share {by} with"):
        task_of(**parts).describe()


def test_no_rank_is_confirmed_on_windows_of_noise():
    """20 recordings of 45 steps and 6 channels give 600 windows of 16."""
    verdict = noise_verdict(0, "out")
    assert not is_confirmed(verdict) and verdict.smallest_solving_rank is None


def test_a_head_that_labels_the_windows_of_one_series_is_found():
    rank, verdict = planted_verdict(1, "out")
    assert is_plausible(rank, verdict) and is_confirmed(verdict)


class Recordings(minrank.Task):
    validation_fraction = 0.2

    def __init__(self, *, held_out: str = "whole", named: bool = False):
        super().__init__()
        self.held_out, self.named = held_out, named

    def generate(self):
        first = np.sort(starts(45, 16, 1, recordings=20))
        data = {"x": cut(noise(900, 6), first, 16).astype(np.float32), "y": first // 45}
        if self.named:
            data |= {"x": noise(600, 4, 2).astype(np.float32), "group": first // 45}
        held = {"whole": first >= 720, "end": first >= 730, "random": first % 5 == 0}[self.held_out]
        return tuple({k: torch.tensor(v[own]) for k, v in data.items()} for own in (~held, held))


@pytest.mark.parametrize("named", [False, True])
def test_a_users_own_task_is_split_by_its_recordings(named):
    parts = Recordings(named=named).train_validation_test(0.2)
    assert_apart(*(part["y"] for part in parts))
    assert [len(part["group"].unique()) for part in parts[1:]] == [3, 4]
    with pytest.raises(MinrankError, match="could pass by memory"):
        Recordings(named=named, held_out="random").train_validation_test(0.2)


def test_a_users_own_task_is_told_what_was_set_aside(capsys):
    minrank.sweep(
        task=Recordings,
        model="block",
        rank=2,
        logger="csv",
        settings={"task.held_out": "end", "trainer.max_steps": 2},
    )
    assert "Set aside 10 training sequences" in "".join(capsys.readouterr())


def test_a_users_own_task_may_declare_its_sequences_independent():
    class Independent(Recordings):
        may_overlap = False

    parts = Independent(held_out="random").train_validation_test(0.2)
    assert [len(part["x"]) for part in parts] == [384, 96, 120]
