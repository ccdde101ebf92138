"""A model's constructor arguments as plain data, which a `weights_only` checkpoint can hold."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from minrank.constructors import is_at_hand, mixer_name
from minrank.errors import MinrankError
from minrank.signature import Signature


def as_plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    plain = dict(arguments)
    if isinstance(plain.get("signature"), Signature):
        plain["signature"] = asdict(plain["signature"])
    if isinstance(plain.get("mixers"), list | tuple):
        plain["mixers"] = [
            mixer_name(mixer) if isinstance(mixer, str | type) else mixer
            for mixer in plain["mixers"]
        ]
    return plain


def stored_signature(checkpoint: Mapping[str, Any]) -> Signature:
    """Return the signature in a checkpoint, having checked that its arguments import nothing."""
    stored = checkpoint.get("hyper_parameters", {})
    if "signature" not in stored:
        raise MinrankError(
            "This checkpoint does not hold its model's arguments. Give signature= and rank=, or "
            "for a run of an earlier minrank, use minrank.load_model."
        )
    for name in (mixer_name(str(mixer)) for mixer in stored.get("mixers") or []):
        module = name.rpartition(".")[0]
        if ":" in name or (module and not is_at_hand(name)):
            raise MinrankError(
                f"This checkpoint holds a {name}. Import {module} first, if you trust it."
            )
    return Signature(**stored["signature"])
