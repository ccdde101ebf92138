"""How often `find` gives a fresh teacher's rank: `python benchmarks/find.py`."""

import argparse
import random
import tempfile

import minrank

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng, exact = random.Random(flags.seed), {"own": 0, "wrong": 0}
    for _ in range(flags.cases):
        mixer, rank = rng.choice(["softmax", "linear_qk"]), rng.randint(1, 12)
        teacher = {
            "task.mixer": mixer,
            "task.true_rank": rank,
            "task.spectrum": rng.choice(["flat", "decay"]),
            "task.seed": rng.randrange(2**32),
        }
        wrong = {"find.predicted_rank": rng.choice([r for r in range(1, 17) if r != rank])}
        with tempfile.TemporaryDirectory() as out:
            for name, told in (("own", {}), ("wrong", wrong)):
                settings = teacher | told
                found = minrank.find(
                    model=mixer,
                    settings=settings,
                    out=f"{out}/{name}",
                    logger="csv",
                    progress=False,
                )
                exact[name] += found.smallest_solving_rank == rank
                print(
                    settings,
                    "->",
                    found.smallest_solving_rank,
                    f"in {len(found.runs)} runs",
                    flush=True,
                )
    print(f"Exact of {flags.cases}: {exact['own']}, and {exact['wrong']} from a wrong prediction.")
