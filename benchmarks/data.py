"""What a user's data cost in memory: `python benchmarks/data.py memory` or `mapped`. Linux only.

`memory` reads a file of each kind in a new process, and sets its peak beside `FileTask.memory()`.
`mapped` trains on a folder of 4 GB under `prlimit --data` of 2 GB. Both delete their files.
"""

import argparse
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import duckdb
import numpy as np
import safetensors.numpy

import minrank

RNG = np.random.default_rng(0)
LENGTH, WIDTH = 32, 16


def vectors(count: int, dtype: type = np.float32) -> dict[str, np.ndarray]:
    x = RNG.integers(256, size=(count, LENGTH, WIDTH), dtype=np.uint8)
    return {"X": x.astype(dtype), "Y": x[:, ::-1].astype(dtype)}


def tokens(count: int) -> dict[str, np.ndarray]:
    x = RNG.integers(200, size=(count, 8 * LENGTH), dtype=np.uint8)
    return {"X": x, "Y": x % 7}


def save_folder(path: Path, arrays: dict[str, np.ndarray]) -> None:
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / name, array)


def positions(path: Path, count: int, cell: str) -> None:
    cells = ", ".join(f"{cell} AS x{index}" for index in range(WIDTH))
    rows = f"range // {LENGTH} AS sequence, {cells}, sequence % 3 AS label"
    duckdb.execute(f"COPY (SELECT {rows} FROM range({count * LENGTH})) TO '{path}'")


def lists(path: Path, count: int) -> None:
    ids = "[hash(range, i) % 30000 FOR i IN range((8 + hash(range) % 120)::INT)]"
    rows = f"{ids} AS input_ids, [id % 9 FOR id IN input_ids] AS labels"
    duckdb.execute(f"COPY (SELECT {rows} FROM range({count})) TO '{path}'")


FILES: dict[str, Callable[[Path], None]] = {
    "float32.npz": lambda path: np.savez(path, **vectors(12_000)),
    "uint8.npz": lambda path: np.savez(path, **vectors(49_000, np.uint8)),
    "uint8-tokens.npz": lambda path: np.savez(path, **tokens(98_000)),
    "float64.safetensors": lambda path: safetensors.numpy.save_file(vectors(12_000, float), path),
    "folder": lambda path: save_folder(path, vectors(12_000)),
    "digits.csv": lambda path: positions(path, 6_000, "(random() * 9)::INT"),
    "decimals.csv": lambda path: positions(path, 6_000, "random()"),
    "positions.parquet": lambda path: positions(path, 6_000, "random()"),
    "lists.jsonl": lambda path: lists(path, 20_000),
    "lists.parquet": lambda path: lists(path, 20_000),
}


def status(field: str) -> int:
    """Return one of this process's sizes, in bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def in_new_process(function: Callable[[Path], None], path: Path) -> None:
    process = multiprocessing.get_context("fork").Process(target=function, args=(path,))
    process.start()
    process.join()


def report_memory(path: Path) -> None:
    before, started = status("VmRSS"), time.process_time()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    files_before = status("RssFile")
    task = minrank.FileTask(path=str(path))
    estimate = task.memory()
    task.train_validation_test(0.2), task.criterion, task.describe()
    # Pages of mapped files and of libraries are dropped when memory is short, so they do not count.
    peak = status("VmHWM") - before - (status("RssFile") - files_before)
    size = sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))
    print(
        f"| {path.name} | {size / 1e6:.0f} | {estimate / 1e6:.0f} | {peak / 1e6:.0f} "
        f"| {peak / estimate:.2f} | {time.process_time() - started:.1f} |",
        flush=True,
    )


def memory(folder: Path) -> None:
    _ = minrank.FileTask  # Imported once, before the processes start.
    print("| file | MB | estimate | peak | peak / estimate | CPU seconds |", flush=True)
    for name, save in FILES.items():
        in_new_process(save, folder / name)
        in_new_process(report_memory, folder / name)


def mapped(folder: Path, gigabytes: float) -> None:
    def block() -> dict[str, np.ndarray]:
        x = vectors(1024)["X"]
        return {"X": x, "Y": x + x.mean(1, keepdims=True)}

    blocks = int(np.ceil(gigabytes * 1e9 / sum(array.nbytes for array in block().values())))
    files = {
        name: np.lib.format.open_memmap(
            folder / f"{name}.npy", "w+", array.dtype, (1024 * blocks, *array.shape[1:])
        )
        for name, array in block().items()
    }
    for start in range(0, 1024 * blocks, 1024):
        for name, array in block().items():
            files[name][start : start + 1024] = array
    size = sum(file.nbytes for file in files.values())
    limit = ["prlimit", "--data=2000000000", sys.executable, "-m", "minrank"]
    keys = ["task=file", f"task.path={folder}", "trainer.max_steps=100", f"out={folder / 'out'}"]
    started = time.monotonic()
    subprocess.run([*limit, "train", "model=block", "logger=csv", *keys], check=True)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"Trained on {size / 1e9:.2f} GB under a limit of 2 GB, in {time.monotonic() - started:.0f} s "
        f"({used.ru_utime + used.ru_stime:.0f} s of CPU)."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "mapped"])
    parser.add_argument("--gigabytes", type=float, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if arguments.what == "memory":
            memory(Path(name))
        else:
            mapped(Path(name), arguments.gigabytes)
