"""minrank certify [key=value ...]

Prove how many features one nonnegative kernel head needs, construct a head that is enough, and
write both to certificate.json.

keys:
  task=min_ip       min_ip (all inputs) or witness
  bits=24           bits in a token, up to 4096
  seq_len=3         sequence length
  tolerance=0.5     an answer is right when its error is under this; at most 3 decimals
  kind=best         for min_ip: listed (a code, up to 256 bits), existence, or the best of the two
  candidates=16384  for min_ip: random words that the greedy search picks from, up to 40000
  seed=0            the random words, and the search for the witness's head
  out=null          folder for the results; null makes a new one under outputs/

example:
  minrank certify task=min_ip bits=32 seq_len=3
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field

from minrank.certify.results import CertificateResults, describe_certificate
from minrank.config.arguments import Flags, read_keys
from minrank.errors import MinrankError
from minrank.limits import Seed
from minrank.store.out import OutFolder, nearby, out_path
from minrank.theory import certificates
from minrank.theory.certificates import CANDIDATES, MOST_LISTED_BITS, MOST_WORDS, Kind
from minrank.theory.checker import MOST_BITS


@dataclass(frozen=True, kw_only=True)
class CertifyKeys:
    task: Literal["min_ip", "witness"] = "min_ip"
    bits: Annotated[int, Field(ge=1, le=MOST_BITS)] = 24
    seq_len: Annotated[int, Field(ge=1, le=10**9)] = 3
    tolerance: Annotated[float, Field(ge=0.001, le=MOST_BITS)] = 0.5
    kind: Kind = "best"
    candidates: Annotated[int, Field(ge=1, le=MOST_WORDS)] = CANDIDATES
    seed: Seed = 0
    out: str | None = None

    def __post_init__(self) -> None:
        if round(self.tolerance, 3) != self.tolerance:
            raise MinrankError(f"tolerance={self.tolerance} has over 3 decimals. Round it.")
        if self.task == "witness" and (self.kind == "existence" or self.candidates != CANDIDATES):
            raise MinrankError("The witness has one listed code. Remove kind and candidates.")
        if self.kind == "listed" and self.bits > MOST_LISTED_BITS:
            raise MinrankError(
                f"A listed code has at most {MOST_LISTED_BITS} bits. Use kind=existence."
            )


def main(arguments: Sequence[str]) -> int:
    flags = Flags("certify", __doc__).read(arguments)
    keys = read_keys(flags.arguments, CertifyKeys)
    out = out_path(keys.out)
    certificate = _search(keys)
    folder = OutFolder.create(out, f"certify_{keys.task}", "certificate", ["certificate.json"])
    results = CertificateResults(folder)
    with folder.locked(print):
        results.store(certificate, {k: v for k, v in vars(keys).items() if k != "out"})
    print(describe_certificate(certificate, nearby(results.file)))
    return 0


def _search(keys: CertifyKeys) -> dict[str, Any]:
    tolerance = Fraction(str(keys.tolerance))
    if keys.task == "witness":
        return certificates.witness_certificate(keys.bits, keys.seq_len, tolerance, keys.seed)
    code = certificates.best_code(
        keys.bits,
        keys.seq_len,
        tolerance,
        kind=keys.kind,
        candidates=keys.candidates,
        seed=keys.seed,
    )
    return certificates.all_inputs_certificate(code, keys.bits, tolerance)
