"""Sentences and forecasts: `python benchmarks/series.py OUT PART`, where PART is one of

ett FILE                  ETTh1.csv with its usual parts, against the linear fit
sst FILE --release DIR    a table of text, label and split, against a release on its words
lookups, walks            how often attention is found to help, on generated series
reading                   time and memory, at 20,000 and at 200,000 rows

A part that is started again with the same OUT goes on where it was.
"""

import argparse
import csv
import json
import statistics
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
from release import HERE, timed

import minrank

ROWS, LENGTH = 4000, 24
ONE_PROCESS = "hydra.launcher.workers=1"


def save(path: Path, **columns: np.ndarray) -> Path:
    rows = len(next(iter(columns.values())))
    dates = np.datetime64("2020-01-01T00:00:00") + 3600 * np.arange(rows)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(
            [["date", *columns], *zip(dates, *columns.values(), strict=True)]
        )
    return path


def ett(out: Path, file: Path) -> None:
    header, *lines = file.read_text().splitlines()
    parts = np.repeat(["train", "validation", "test"], [8640, 2880, 2880])
    rows = (f"{line},{part}" for line, part in zip(lines, parts, strict=False))
    (out / "ett.csv").write_text("\n".join([f"{header},split", *rows]))
    keys = ["task=file", f"task.path={out}/ett.csv", "task.target_columns=OT", "seq_len=96"]
    keys += ["task.horizon=24", ONE_PROCESS]
    found = timed(["find", *keys], out / "ett")
    print(f"{found.summary['verdicts'][0]['sentence']}\nThe answer took {found}.")
    # The difference leaves out starting Python and reading the file.
    one, two = (
        timed(["train", "-m", *keys, "rank=32", f"seed=range({count})"], out / f"ett_{count}")
        for count in (1, 2)
    )
    print(f"One run took {one}, and two {two}. The answer costs, by CPU time,")
    print(f"{found.cpu_seconds / one.cpu_seconds:.1f} commands that train the reference, or")
    print(f"{found.cpu_seconds / (two.cpu_seconds - one.cpu_seconds):.1f} runs of it alone.")


def sst(out: Path, file: Path, release: Path | None) -> None:
    with file.open(newline="") as source, (out / "words.jsonl").open("w") as words:
        for row in csv.DictReader(source):
            print(json.dumps({"tokens": row.pop("text").split()} | row), file=words)
    for name, path, checkout in (("sst", file, HERE), ("words", out / "words.jsonl", release)):
        if checkout:
            found = timed(
                ["find", "task=file", f"task.path={path}", ONE_PROCESS], out / name, checkout
            )
            (verdict,) = found.summary["verdicts"]
            runs = [json.loads(own.read_text()) for own in (out / name).glob("runs/*/result.json")]
            # The reference's runs are those that were fine-tuned at the largest rank.
            accuracy = statistics.fmean(
                run["metrics"]["accuracy"]
                for run in runs
                if run["settings"]["rank"] == verdict["ranks"][-1]["rank"]
                and run["settings"]["trainer.start_from"]
                and run["settings"]["model.attention"] is None
            )
            print(
                f"{name}: {verdict['sentence']}\nThe reference has {accuracy:.1%}. It took {found}."
            )


def lookup(rng: np.random.Generator, kind: int) -> dict[str, np.ndarray]:
    """Four ways in which the next value is one that the window's content points to."""
    value, keys = np.zeros(ROWS), rng.integers(5, size=ROWS)
    if kind == 0:  # A pattern of random length repeats for a while.
        patterns = (np.tile(rng.normal(size=rng.integers(4, 12)), 5) for _ in range(ROWS // 20))
        return {"value": np.concatenate(list(patterns))[:ROWS]}
    if kind == 1:  # A key is followed by its value, which changes now and then.
        tables = rng.normal(size=(ROWS, 5))
        value[1:] = tables[np.arange(ROWS - 1) // 80, keys[:-1]]
        return {"key": keys, "value": value}
    # Each row stores a number under a key. It also asks for the latest under that key, or another.
    stored, asked, memory = rng.normal(size=ROWS), rng.integers(5, size=ROWS), np.zeros(5)
    for row in range(ROWS - 1):
        value[row + 1] = memory[(keys if kind == 2 else asked)[row]]
        memory[keys[row]] = stored[row]
    return {"key": keys, "stored": stored, "value": value} | ({"asked": asked} if kind == 3 else {})


def generated(out: Path, part: str, seeds: range, max_runs: int) -> None:
    answers = []
    for seed in seeds:
        rng, folder = np.random.default_rng([seed, len(part)]), out / f"{part}_{seed}"
        columns = (
            lookup(rng, seed % 4)
            if part == "lookups"
            else {"value": rng.normal(size=ROWS).cumsum()}
        )
        columns["value"] += 0.05 * rng.normal(size=ROWS)
        settings = {"task.target_columns": "value", "seq_len": LENGTH, "task.horizon": 1}
        settings |= {"seed": 100 * seed, "find.max_runs": max_runs, "hydra.launcher.workers": 1}
        started = time.process_time()
        (verdict,) = minrank.find(
            data=save(out / f"{part}_{seed}.csv", **columns),
            settings=settings,
            out=folder,
            logger="csv",
            progress=False,
        ).verdicts
        answers.append(verdict.attention_helps)
        losses = {"reference": verdict.reference_loss} | (verdict.baselines or {})
        told = " ".join(f"{name}={loss:.3g}" for name, loss in losses.items())
        print(f"{seed}: {answers[-1]} {told} ({time.process_time() - started:.0f} s)", flush=True)
    print(f"attention_helps, of {len(seeds)}: {dict(Counter(answers))}")


def reading(out: Path) -> None:
    def read(path: Path, **keys: object) -> float:
        started = time.process_time()
        task = minrank.FileTask(path=str(path), **keys)
        _ = task.train_validation_test(0.2), task.describe()
        return time.process_time() - started

    rng, seconds = np.random.default_rng(0), {"series": [], "sentences": []}
    words = np.array(["".join(rng.choice(list("abcdefghij"), 6)) for _ in range(20_000)])
    for rows in (2_000, 20_000, 200_000):  # The first warms up.
        series = save(
            out / "series.csv", **{f"c{i}": rng.normal(size=rows).cumsum() for i in range(7)}
        )
        texts = (" ".join(own) for own in words[rng.zipf(1.3, (rows, 15)) % len(words)])
        lines = (f"{text},{index % 2}" for index, text in enumerate(texts))
        (out / "texts.csv").write_text("\n".join(["text,label", *lines]))
        seconds["series"].append(read(series, target_columns="c0", seq_len=96, horizon=24))
        seconds["sentences"].append(read(out / "texts.csv"))
    for name, (_, few, many) in seconds.items():
        print(f"{name}: {few:.2f} and {many:.2f} s of CPU, which is {many / few:.1f} times as long")
    for length in (96, 960):
        tracemalloc.start()
        task = minrank.FileTask(path=str(series), target_columns="c0", seq_len=length, horizon=24)
        parts = task.train_validation_test(0.2)
        held, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        held += sum(array.nbytes for part in parts for array in part.values())
        copied = sum(4 * part["x"].shape.numel() for part in parts)
        print(
            f"seq_len={length}: holds {held / 1e6:.0f} MB, after a peak of {peak / 1e6:.0f} in Python "
            f"and numpy. Its windows would take {copied / 1e6:,.0f} MB."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("part", choices=["ett", "sst", "lookups", "walks", "reading"])
    parser.add_argument("file", type=Path, nargs="?")
    parser.add_argument("--release", type=Path, help="a checkout of the release")
    parser.add_argument("--count", type=int, default=20, help="how many series to generate")
    parser.add_argument("--seed", type=int, default=0, help="that of the first series")
    parser.add_argument("--max-runs", type=int, default=120, help="the budget of each search")
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    if given.part == "ett":
        ett(given.out.absolute(), given.file)
    elif given.part == "sst":
        sst(given.out.absolute(), given.file.absolute(), given.release)
    elif given.part == "reading":
        reading(given.out)
    else:
        generated(
            given.out, given.part, range(given.seed, given.seed + given.count), given.max_runs
        )
