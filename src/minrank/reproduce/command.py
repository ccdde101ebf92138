"""minrank reproduce [claim=NAME] [paper=NAME] [key=value ...]

Measure published claims, and write claims.csv, report.html and figures/NAME.pdf and .csv.

keys:
  claim=null      one claim, or several as a,b; `claim=list` prints them all
  paper=null      entropic_bound, entropic_appendix, three_token or field
  seed=0          added to every seed, to try other draws
  out=null        folder for the results; the same one resumes
  logger=csv      logger.*, hydra/launcher, hydra.launcher.* and trainer.accelerator, as for train

example:
  minrank reproduce paper=entropic_bound
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minrank.config.arguments import Flags, read_keys, split_keys
from minrank.config.compose import compose_points
from minrank.limits import ListOf, Seed
from minrank.store.out import OutFolder, nearby


@dataclass(frozen=True, kw_only=True)
class ReproduceKeys:
    claim: ListOf[str] = ()
    paper: ListOf[str] = ()
    seed: Seed = 0
    out: str | None = None


def main(arguments: Sequence[str]) -> int:
    flags = Flags("reproduce", __doc__).read(arguments)
    passed, own = split_keys(flags.arguments, "logger", "hydra", "trainer.accelerator=")
    keys = read_keys(own, ReproduceKeys)
    from minrank.reproduce.api import all_claims, choose, reproduce
    from minrank.reproduce.claims import Lab
    from minrank.sweeps.execution import Request

    if keys.claim == ["list"]:
        print("\n".join(f"{c.name} ({c.paper}): {c.statement}" for c in all_claims()))
        return 0
    claims = choose([*keys.claim], [*keys.paper])
    Request.of(compose_points(["logger=csv", *passed], False, []))
    folder = OutFolder.create(
        Path(keys.out) if keys.out else None,
        "reproduce",
        "reproduction",
        ["claims.csv", "charts.json"],
    )
    lab = Lab(
        compose=lambda own: compose_points([*own, "logger=csv", *passed], True, []),
        out=folder.path,
        seed=keys.seed,
    )
    measured = reproduce(claims, lab, folder, print)
    print(f"\nReport: {nearby(folder.report)}")
    return 0 if measured else 1
