"""What the settings, the results and the folders of an audit and a shrink have in common."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field

from minrank.errors import MinrankError
from minrank.limits import Count, Seed
from minrank.store.files import FORMAT, write_atomic
from minrank.store.out import OutFolder

if TYPE_CHECKING:
    from torch import Tensor

Row = dict[str, Any]
TensorsByName = dict[str, "Tensor"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


@dataclass(frozen=True, kw_only=True)
class PretrainedSettings:
    """A null follows from the model, except that null `tokens` means all of the text."""

    context: Annotated[int, Field(ge=8, le=10**6)] | None = None
    tokens: Count | None = 8192
    device: str = "auto"
    dtype: Dtype = "float32"
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True, repr=False)
class PretrainedRecord:
    """Which model was measured, how, and by which code."""

    out: Path
    model: Row
    settings: Row
    versions: dict[str, str]
    commit: str | None


class PretrainedFolder(OutFolder):
    kind: ClassVar[str]
    """The command that writes it."""
    contents: ClassVar[tuple[str, ...]]
    """The names that it takes, besides those of every `out` folder."""

    @classmethod
    def open(cls, out: Path, follow_links: bool = True) -> Self:
        if (kind := OutFolder.open(out, follow_links).read_manifest()["kind"]) != cls.kind:
            raise MinrankError(f"{out} holds a {kind}. Give the out of `minrank {cls.kind}`.")
        return cls(out, follow_links)


def identify(*deciding: object) -> str:
    """Name a result by all that decides it."""
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:16]


def write_tensors(path: Path, tensors: TensorsByName, **metadata: str) -> None:
    from safetensors.torch import save

    write_atomic(path, save(tensors, {"format": str(FORMAT), **metadata}))
