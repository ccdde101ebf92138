"""How right and how fast `find` is: `python benchmarks/find.py teachers|sizes|speed`."""

import argparse
import random
import statistics
import tempfile
from pathlib import Path
from typing import Any

from release import timed

import minrank

STARTS = ("own", "none", "wrong")
MQAR = ["task=mqar", "model=kernel"]
TIMED = {
    "teacher": ["task=teacher"],
    "witness": ["task=witness", "model=kernel"],
    "mqar_12": [*MQAR, "task.vocab_size=12", "task.pairs=2", "seq_len=8"],
    "mqar_20": [*MQAR, "task.vocab_size=20", "task.pairs=3", "seq_len=12"],
    "mqar_32": MQAR,
}


def answer(model: str, settings: dict[str, Any]) -> int | None:
    with tempfile.TemporaryDirectory() as out:
        found = minrank.find(model=model, settings=settings, out=out, logger="csv", progress=False)
    print(settings, "->", found.plausible_ranks, f"in {len(found.runs)} runs", flush=True)
    return found.smallest_solving_rank


def teachers(rng: random.Random, cases: int, starts: list[str]) -> None:
    """Fresh teachers, searched from our own prediction, from none, and from a wrong one."""
    exact = dict.fromkeys(starts, 0)
    for _ in range(cases):
        mixer, rank = rng.choice(["softmax", "linear_qk"]), rng.randint(1, 12)
        teacher = {
            "task.mixer": mixer,
            "task.true_rank": rank,
            "task.spectrum": rng.choice(["flat", "decay"]),
            "task.seed": rng.randrange(2**32),
        }
        wrong = {"find.predicted_rank": rng.choice([r for r in range(1, 17) if r != rank])}
        told = {"own": {}, "none": {"find.predict": False}, "wrong": wrong}
        for start in starts:
            exact[start] += answer(mixer, teacher | told[start]) == rank
    print(f"Exact of {cases}, by the prediction that it starts from: {exact}")


def sizes(rng: random.Random, cases: int) -> None:
    """Fresh teachers with a planted value size or number of heads."""
    for name, most in (("value_size", 12), ("heads", 4)):
        exact = 0
        for _ in range(cases):
            planted = rng.randint(1, most)
            teacher = {f"task.{name}": planted, "task.seed": rng.randrange(2**32)}
            exact += answer("softmax", teacher | {"find.key": f"model.{name}"}) == planted
        print(f"find.key=model.{name}: exact in {exact} of {cases}")


def speed(out: Path, tasks: list[str], seeds: int, bracket: bool) -> None:
    """Whole commands. The bracket, which trains every rank from scratch, runs the first seed only."""
    out.mkdir(parents=True, exist_ok=True)
    for task in tasks:
        command, times = ["find", *TIMED[task]], []
        for seed in range(seeds):
            found = timed([*command, f"seed={100 * seed}"], out / f"{task}_{seed}")
            times.append(found.seconds)
            print(
                f"{task}, seed {100 * seed}: {found.summary['plausible_ranks']} in {found}",
                flush=True,
            )
        if bracket:
            other = timed([*command, "find.method=bracket"], out / f"{task}_bracket")
            ratio = other.seconds / statistics.median(times)
            print(f"  bracket: {other.summary['plausible_ranks']} in {other}; {ratio:.2f}x as long")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "what", nargs="?", choices=["teachers", "sizes", "speed"], default="teachers"
    )
    parser.add_argument("--cases", type=int, help="by default 20 teachers, 10 sizes or 5 seeds")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--starts", nargs="+", choices=STARTS, default=list(STARTS))
    parser.add_argument("--tasks", nargs="+", choices=TIMED, default=list(TIMED))
    parser.add_argument("--bracket", action="store_true", help="also time find.method=bracket")
    parser.add_argument("--out", type=Path, default=Path("outputs/find_speed"))
    flags = parser.parse_args()
    if flags.what == "teachers":
        teachers(random.Random(flags.seed), flags.cases or 20, flags.starts)
    elif flags.what == "sizes":
        sizes(random.Random(flags.seed), flags.cases or 10)
    else:
        speed(flags.out.absolute(), flags.tasks, flags.cases or 5, flags.bracket)
