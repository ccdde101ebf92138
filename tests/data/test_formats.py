"""The same data, kept in each of the ways that people keep them."""

import gzip
import json
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
from helpers import QUICK, attention_data, run_settings, sweep

import minrank
from minrank import FileTask, MinrankError
from minrank.config.build import forget_tasks
from minrank.data import standardise
from minrank.data.arrays import given_arrays, pack

RNG = np.random.default_rng(0)
LENGTHS = RNG.integers(2, 6, 40)
VECTORS = [RNG.standard_normal((length, 3)) for length in LENGTHS]
TOKENS = [RNG.choice([3, 17, 500, 9_000_000], length) for length in LENGTHS]
WORDS = np.array(["cat", "dog", "émeu, grand"])
DATA = {
    "vectors to vectors": [list(array) for array in attention_data(2, size=40, dim=3, outputs=2)],
    "unequal vectors to a word": [VECTORS, list(RNG.choice(WORDS, 40))],
    "unequal vectors to vectors": [VECTORS, [x[::-1, :2] for x in VECTORS]],
    "unequal tokens to labels with gaps": [TOKENS, [x % 7 * 10 for x in TOKENS]],
    "words to a number": [list(RNG.choice(WORDS, (40, 5))), list(RNG.standard_normal(40))],
}


def arrays(xs, ys):
    longest = max(map(len, xs))

    def pad(rows):
        return np.array(
            [np.pad(r, [(0, longest - len(r))] + [(0, 0)] * (r.ndim - 1)) for r in rows]
        )

    mask = np.array([np.arange(longest) < len(x) for x in xs])
    return {"X": pad(xs), "Y": pad(ys) if np.ndim(ys[0]) else np.array(ys), "mask": mask}


def position_rows(xs, ys):
    def cells(name, value):
        if np.ndim(value):
            return {f"{name}{index}": number for index, number in enumerate(value.tolist())}
        return {name: value.item()}

    return [
        {"sequence": index, **cells("x", x[place]), **cells("y", y[place] if np.ndim(y) else y)}
        for index, (x, y) in enumerate(zip(xs, ys, strict=True))
        for place in range(len(x))
    ]


def list_rows(xs, ys):
    return [{"input_ids": x.tolist(), "labels": y.tolist()} for x, y in zip(xs, ys, strict=True)]


def padded_list_rows(xs, ys):
    x, y, mask = (array.tolist() for array in arrays(xs, ys).values())
    return [
        {"input_ids": a, "labels": b, "attention_mask": list(map(int, c))}
        for a, b, c in zip(x, y, mask, strict=True)
    ]


def jsonl(rows, name="data.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def converted(rows, name):
    with duckdb.connect() as database:
        database.execute(f"COPY (FROM '{jsonl(rows, 'rows.jsonl')}') TO '{name}'")
    return name


def npz(**named):
    np.savez("data.npz", **named)
    return "data.npz"


def folder(**named):
    Path("folder").mkdir(exist_ok=True)
    for name, array in named.items():
        np.save(f"folder/{name}.npy", array)
    return "folder"


def shuffled(rows):
    numbered = [{"position": place} | row for place, row in enumerate(rows)]
    return [numbered[index] for index in np.random.default_rng(0).permutation(len(rows))]


FORMATS = {
    "folder": lambda *data: folder(**arrays(*data)),
    "csv": lambda *data: converted(position_rows(*data), "data.csv"),
    "shuffled csv": lambda *data: converted(shuffled(position_rows(*data)), "shuffled.csv"),
    "gzipped tsv": lambda *data: converted(position_rows(*data), "data.tsv.gz"),
    "parquet": lambda *data: converted(position_rows(*data), "data.parquet"),
    "jsonl of positions": lambda *data: jsonl(position_rows(*data), "positions.jsonl"),
    "jsonl of lists": lambda *data: jsonl(list_rows(*data)),
    "jsonl with padding": lambda *data: jsonl(padded_list_rows(*data), "padded.jsonl"),
    "parquet of lists": lambda *data: converted(list_rows(*data), "lists.parquet"),
}


def train(data, out="out", steps=5, **arguments):
    (run,) = sweep(out=out, steps=steps, data=data, rank=2, **arguments).runs
    return run


def assert_same(task, expected):
    assert task.signature == expected.signature
    torch.testing.assert_close(
        task.train_validation_test(0.2), expected.train_validation_test(0.2), rtol=0, atol=0
    )
    assert task.criterion == expected.criterion


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", DATA)
def test_every_format_gives_the_same_data(name, kind):
    expected = FileTask(path=npz(**arrays(*DATA[name])))
    assert_same(FileTask(path=FORMATS[kind](*DATA[name])), expected)


@pytest.mark.quick
@pytest.mark.parametrize("name", DATA)
def test_lists_from_python_give_the_same_data(name):
    xs, ys = DATA[name]
    for given in (xs, ys), {"input_ids": [x.tolist() for x in xs], "labels": ys}:
        file, contents = pack(given)
        Path(file).write_bytes(contents)
        assert_same(FileTask(path=file), FileTask(path=npz(**arrays(xs, ys))))


def test_every_kind_of_source_gives_the_same_run():
    xs, ys = DATA["unequal vectors to a word"]
    kinds = ("folder", "csv", "parquet of lists")
    sources = [npz(**arrays(xs, ys)), (xs, ys), *(FORMATS[kind](xs, ys) for kind in kinds)]
    runs = [train(source, out=f"out{index}") for index, source in enumerate(sources)]
    assert runs[0].status == "ok"
    assert all(run.metrics == runs[0].metrics for run in runs)
    model = minrank.load_model(runs[2])
    assert model.classes == sorted(WORDS)
    assert model.predict(xs).tolist() == [model.classes[i] for i in model(xs).argmax(-1)]
    torch.testing.assert_close(model(xs)[:1], model(xs[:1]))


@pytest.mark.parametrize("kind", ["folder", "csv", "jsonl of lists"])
def test_predict_reads_the_same_files(kind):
    x, y = attention_data(2, size=150, length=4, dim=4, outputs=3)
    assert minrank.predict(FORMATS[kind](x, y), mixer="softmax").predicted_rank == 2


def test_keras_names_give_the_same_parts():
    x, y = map(np.array, DATA["vectors to vectors"])
    other = folder(x_train=x[:30], y_train=y[:30], x_test=x[30:], y_test=y[30:], weights=y)
    Path(other, "README").touch()
    task = FileTask(path=other)
    assert_same(task, FileTask(path=npz(X=x[:30], Y=y[:30], X_test=x[30:], Y_test=y[30:])))
    assert "Not used: README, weights." in task.describe()


def test_a_folders_run_follows_its_arrays_alone():
    x, y = map(np.array, DATA["vectors to vectors"])
    arguments = "task=file", f"task.path={folder(X=x, Y=y)}"
    first = run_settings(*arguments).run_id
    Path("folder/notes.txt").touch()
    assert run_settings(*arguments).run_id == first
    folder(Y=-y)
    assert run_settings(*arguments).run_id != first


@pytest.mark.parametrize(
    "name", ["unequal vectors to vectors", "unequal tokens to labels with gaps"]
)
@pytest.mark.parametrize("launcher", ["stacked", "basic"])
def test_large_arrays_are_read_a_batch_at_a_time(monkeypatch, name, launcher):
    xs, ys = DATA[name]
    path = folder(**arrays(xs, ys))
    settings = {"trainer.batch_size": 4}
    options = {"steps": 5, "data": path, "rank": 2, "launcher": launcher, "settings": settings}
    (loaded,) = sweep(out="loaded", **options).runs
    forget_tasks()
    load = standardise.LazyRows.__getitem__

    def load_a_few(lazy, index):
        rows = load(lazy, index)
        assert len(rows) <= 8, "the training set was loaded"
        return rows

    monkeypatch.setattr(standardise, "MOST_LOADED_BYTES", 0)
    monkeypatch.setattr(standardise.LazyRows, "__getitem__", load_a_few)
    assert isinstance(FileTask(path=path).splits[0]["x"], standardise.LazyRows)
    (mapped,) = sweep(out="mapped", **options).runs
    assert mapped.metrics == pytest.approx(loaded.metrics, rel=1e-6)


class OwnLoss(FileTask):
    def loss(self, prediction, batch):
        assert all(isinstance(array, torch.Tensor) for array in batch.values())
        return (prediction - batch["y"]).abs().mean()


class OwnData(FileTask):
    def generate(self):
        return tuple(split | {"y": -split["y"]} for split in super().generate())


@pytest.mark.parametrize("task", [OwnLoss, OwnData])
def test_a_subclass_gets_tensors_of_a_large_file(monkeypatch, task):
    monkeypatch.setattr(standardise, "MOST_LOADED_BYTES", 0)
    settings = {"task.path": str(folder(**arrays(*DATA["vectors to vectors"])))}
    (run,) = sweep(task=task, rank=2, steps=2, settings=settings).runs
    assert run.status == "ok"


def test_chunks_change_nothing(monkeypatch):
    path = npz(**arrays(*DATA["unequal vectors to vectors"]))
    whole = FileTask(path=path)
    parts, criterion = whole.train_validation_test(0.2), whole.criterion
    monkeypatch.setattr("minrank.data.arrays.CHUNK_NUMBERS", 70)
    chunked = FileTask(path=path)
    torch.testing.assert_close(chunked.train_validation_test(0.2), parts)
    assert chunked.criterion.baseline == pytest.approx(criterion.baseline)


def test_the_estimate_counts_loaded_arrays_and_not_mapped_ones():
    named = arrays(*DATA["vectors to vectors"])
    loaded, mapped = FileTask(path=npz(**named)), FileTask(path=folder(**named))
    assert loaded.memory() - mapped.memory() == sum(array.nbytes for array in named.values())
    assert mapped.memory() > sum(
        a.nbytes for part in mapped.train_validation_test(0.2) for a in part.values()
    )


@pytest.mark.parametrize("name", ["data.npz", "data.csv.gz"])
def test_a_small_file_that_expands_past_the_memory_names_memory(monkeypatch, name):
    np.savez_compressed("data.npz", X=np.zeros((1000, 100, 10)), Y=np.zeros(1000))
    Path("data.csv.gz").write_bytes(gzip.compress(b"sequence,x,y\n" + b"0,0,0\n" * 10**6))
    monkeypatch.setattr("minrank.data.files.available_memory", lambda: 2 * 10**7)
    with pytest.raises(MinrankError, match=r"memory.*X\.npy"):
        FileTask(path=name).describe()


def test_labels_with_gaps_are_the_same_task_as_labels_without():
    x, flips = np.array(DATA["vectors to vectors"][0]), np.arange(40) % 2
    plain = FileTask(path=folder(X=x, Y=flips))
    assert_same(FileTask(path=npz(X=x, Y=9999 * flips)), plain)
    assert_same(FileTask(path=npz(X=x, Y=2 * flips - 1), targets="labels"), plain)
    run = train("data.npz", settings={"task.targets": "labels"})
    assert minrank.load_model(run).classes == [-1, 1]


def test_a_loaded_model_takes_and_returns_the_users_own_ids():
    ids, labels = np.array([5, 70, 123_456, 9_000_000]), np.array([9999, 0, 40, 7])
    places = np.random.default_rng(0).integers(4, size=(100, 4))
    x, y = ids[places], labels[places]
    run = train((x, y), steps=60, model="block")
    assert (run.signature["input_size"], run.signature["output_size"]) == (4, 4)
    model = minrank.load_model(run)
    np.testing.assert_array_equal(model(torch.tensor(x)).argmax(-1), y)
    np.testing.assert_array_equal(model.predict(x), y)
    with pytest.warns(UserWarning, match="no token 6"):
        model([[5, 6, 70, 5]])


def test_hugging_face_labels_that_repeat_the_tokens_can_be_shifted():
    path = jsonl(list_rows(TOKENS, TOKENS))
    assert "task.next_token=true" in FileTask(path=path).describe()
    task = FileTask(path=path, next_token=True)
    x, y = task.splits[0]["x"], task.splits[0]["y"]
    assert task.signature.causal
    assert y[:, :-1].equal(x[:, 1:].where(x[:, 1:] >= 0, -100))


def test_held_out_data_may_be_longer(cli):
    x, y = attention_data(2, size=40, length=4, dim=3)
    long_x, long_y = attention_data(2, size=10, length=9, dim=3)
    expected = FileTask(path=npz(X=x, Y=y, X_test=long_x, Y_test=long_y))
    assert (expected.signature.seq_len, expected.signature.test_seq_len) == (4, 9)
    rows = [row | {"split": "Train"} for row in position_rows(x, y)]
    rows += [row | {"split": "test"} for row in position_rows(long_x, long_y)]
    assert_same(FileTask(path=converted(rows, "data.csv")), expected)
    run = train("data.csv")
    errors = minrank.load_model(run).predict(long_x) - long_y
    assert run.metrics["loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    arguments = "task=file", "task.path=data.npz", "model=block", "model.positions=learned"
    code, _, err = cli("train", *arguments, *QUICK)
    assert (code, "model.positions" in err) == (2, True)


def test_a_held_out_sequence_that_is_longest_by_chance_sets_the_length():
    xs, ys = DATA["unequal vectors to a word"]
    longest = [np.ones((7, 3)), *xs[31:]]
    arrays = given_arrays({"X": xs[:30], "Y": ys[:30], "X_test": longest, "Y_test": ys[30:]})
    assert FileTask(path=npz(**arrays)).signature.seq_len == 7


X, Y = map(np.array, DATA["vectors to vectors"])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((X * [1, 1e-200, 1], Y), "X in .* column 1. Rescale"),
        ({"X": X, "Y": Y, "X_val": X * [1, 1, 1e60], "Y_val": Y}, "X_val in .* column 2"),
        ({"X": X, "Y": Y, "X_test": -X, "Y_test": Y + 1e60}, "Y_test in"),
        ((X[:4], Y[:4]), "too few for a training, a validation and a test set"),
        ((X[:7], Y[:7]), "too few sequences: . for training"),
        (([*VECTORS, np.ones((2, 4))], np.arange(41) % 2), r"X\[40\] has shape"),
        (([*VECTORS, []], np.arange(41) % 2), r"X\[40\] is empty"),
        ((VECTORS, VECTORS[::-1]), "lengths must match"),
        ((VECTORS, ["a", None] * 20), "missing values"),
        ((VECTORS, ["a", "b"] * 19), "must match"),
        (X, "pair of arrays"),
    ],
)
def test_bad_arrays_get_their_cause(data, cause):
    with pytest.raises(MinrankError, match=cause):
        train(data)
    assert not list(Path().glob("out/runs/*"))


class OnMps(torch.Tensor):
    """A tensor on the CPU that says it is on an Apple GPU, and refuses float64 as those do."""

    device = torch.device("mps")

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        assert getattr(result, "dtype", None) != torch.float64
        return result


class MovingToMps(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to and args[1:] == (OnMps.device,):
            assert args[0].dtype != torch.float64
            return args[0].as_subclass(OnMps)
        return func(*args, **(kwargs or {}))


def test_a_model_with_units_needs_no_float64_on_an_apple_gpu():
    model = minrank.load_model(train((X, Y)))
    with MovingToMps(), torch.no_grad():
        weights = {name: w.to(OnMps.device) for name, w in model.state_dict().items()}
        y = torch.func.functional_call(model, weights, torch.tensor(X).float().to(OnMps.device))
    assert y.device.type == "mps"
    np.testing.assert_allclose(y.cpu(), model.predict(X), atol=1e-5)
