"""`key=value` arguments for the commands that have no config groups."""

from collections.abc import Sequence
from typing import TypeVar, cast

from hydra.core.override_parser.overrides_parser import OverridesParser

from minrank.commands.overrides import parse
from minrank.config.schema import check_value, parameters, show
from minrank.errors import MinrankError, did_you_mean

Keys = TypeVar("Keys")


def read_keys(arguments: Sequence[str], cls: type[Keys], prefix: str = "") -> Keys:
    """Return `cls`, a dataclass whose typed fields are the keys. `a_b` may be written `a.b`."""
    known = parameters(cast(type, cls))
    given = {}
    for key, values in parse(arguments, OverridesParser.create()).items():
        name = key.removeprefix(prefix).replace(".", "_")
        if name not in known:
            raise MinrankError(
                f"Unknown key {key}.{did_you_mean(key, [prefix + k for k in known])} --help lists the keys."
            )
        if len(values) != 1:
            raise MinrankError(f"{key} takes one value, or a list written {key}={show(values)}.")
        given[name] = key, values[0]
    return cls(
        **{
            name: check_value(*given.get(name, (name, default)), hint)
            for name, (hint, default) in known.items()
        }
    )
