"""minrank verify FILE

Check a certificate in exact rationals. The exit code is 0 only if all that it states holds.
FILE may be the folder that `minrank certify` wrote.

example:
  minrank certify task=witness out=proof && minrank verify proof/certificate.json
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minrank.config.arguments import Flags
from minrank.errors import MinrankError
from minrank.theory.checker import Certificate, Refused, check, read_certificate
from minrank.theory.rounding import exact


def main(arguments: Sequence[str]) -> int:
    flags = Flags("verify", __doc__).read(arguments)
    if len(flags.arguments) != 1:
        raise MinrankError("Give one file: minrank verify FILE")
    path = Path(flags.arguments[0])
    path = path / "certificate.json" if path.is_dir() else path
    try:
        certificate = read_certificate(path)
        constructed = check(certificate)
    except OSError as error:
        raise MinrankError(
            f"Cannot read {path}: {error.strerror}. Give a file that `minrank certify` wrote."
        ) from error
    except Refused as error:
        raise MinrankError(
            f"{path} is refused: {error}. `minrank certify` writes a new one."
        ) from error
    print(f"{path} holds.\n{_statement(certificate, constructed)}")
    return 0


def _statement(c: Certificate, constructed: int) -> str:
    inputs = "the witness" if c.family == "witness" else "all inputs"
    source = f"{len(c.codewords):,} listed words" if c.codewords else "a code that exists, unlisted"
    lines = [
        f"Proved, from {source}: on {inputs} at bits={c.bits} seq_len={c.seq_len}, one nonnegative "
        f"kernel head needs rank >= {c.lower_bound} to keep every error under "
        f"{exact(c.tolerance)}."
    ]
    if c.error_floors:
        lines.append(f"Proved: {len(c.error_floors)} error floors.")
    if c.head or c.polynomials:
        lines.append(
            f"Constructed: its head of rank {constructed} is right on every input.{signs(dict(c))}"
        )
    return "\n".join(lines)


def signs(c: dict[str, Any]) -> str:
    """The theorem asks only that the kernel be nonnegative, and a reader may assume more."""
    if c.get("polynomials"):
        return " Its kernel is positive, and its features are signed."
    if head := dict(c.get("head") or {}):
        least = min(map(min, [*head["query_features"], *head["key_features"]]))
        return " Its kernel is nonnegative, and its features are signed." if least < 0 else ""
    return ""
