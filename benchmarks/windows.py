"""What `find` says of shuffled, overlapping windows: `python benchmarks/windows.py OUT`.

Where the labels are noise, no rank may be confirmed. Where they follow a planted head, its rank
should be among the plausible ones. The same OUT goes on where it stopped.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/support"))
from windowed import is_confirmed, is_plausible, noise_verdict, planted_verdict

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sets", type=int, default=20)
    parser.add_argument("--first", type=int, default=0, help="the first set's seed")
    flags = parser.parse_args()
    seeds, confirmed, covered, closed = range(flags.first, flags.first + flags.sets), 0, 0, 0
    for seed in seeds:
        noise = noise_verdict(seed, flags.out / f"noise_{seed}")
        rank, planted = planted_verdict(seed, flags.out / f"planted_{seed}")
        confirmed += is_confirmed(noise)
        covered += is_plausible(rank, planted)
        closed += is_confirmed(planted)
        best = max(row.estimate or 0 for row in noise.ranks)
        print(
            f"{seed}: noise has accuracy {best:.2f} and answer {noise.smallest_solving_rank}; "
            f"rank {rank} is planted, and {planted.plausible_ranks} are plausible",
            flush=True,
        )
    print(f"noise: a rank is confirmed in {confirmed} of {flags.sets}")
    print(f"planted: its rank is plausible in {covered} of {flags.sets}; {closed} confirm a rank")
