"""The sizes that a search may try."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from minrank.config.run_settings import RunSettings
from minrank.errors import MinrankError, UnsupportedRank
from minrank.launch.plan import meta_model
from minrank.models.backbone import Backbone
from minrank.models.base import Model
from minrank.search.course import Changes
from minrank.signature import Signature

_LARGEST_RANK, _LARGEST_REFERENCE = 256, 64
_LARGEST = {"model.heads": 16, "model.layers": 8, "model.width": 256}


@dataclass(frozen=True)
class Sizes:
    """The values of `key` that a model can take. `changes` set other keys of the model."""

    spec: RunSettings
    signature: Signature
    key: str
    has_reference: bool
    """Whether the largest size is trained many times, and so must be affordable."""

    @cached_property
    def smallest_model(self) -> Model:
        for size in range(1, 16 * _LARGEST_RANK if self.key == "rank" else _LARGEST_RANK):
            if model := self._model(size, ()):
                return model
        return meta_model(self.spec, self.signature)

    def between(self, proven: int | None, most: int | None, changes: Changes = ()) -> list[int]:
        """Return them from a proven lower bound up to `most`, which by default suits the model."""
        least = proven or 1
        most = most or self._largest(least, changes)
        if sizes := [size for size in range(least, most + 1) if self._model(size, changes)]:
            return sizes
        why = f"a proof excludes those under {least}" if least > most else "the model takes none"
        raise MinrankError(
            f"No {self.key} up to {most} is left to try: {why}. Raise find.max_rank."
        )

    def _largest(self, least: int, changes: Changes) -> int:
        model = self.smallest_model
        if self.key == "model.window":
            return self.signature.seq_len
        if self.key == "model.value_size":
            return model.encoder.size if isinstance(model, Backbone) else _LARGEST_RANK
        if self.key != "rank":
            return _LARGEST[self.key]
        full_rank = (self._model(model.rank, changes) or model).full_rank
        usual = _LARGEST_REFERENCE if self.has_reference else _LARGEST_RANK
        return full_rank or max(usual, 2 * least)

    def _model(self, size: int, changes: Changes) -> Model | None:
        """Return the model without its weights, or None if it cannot take this size."""
        given = {key.removeprefix("model."): value for key, value in ((self.key, size), *changes)}
        rank = given.pop("rank", self.spec.rank)
        model = replace(self.spec.model, arguments=self.spec.model.arguments | given)
        with suppress(UnsupportedRank if self.key == "rank" else MinrankError):
            return meta_model(replace(self.spec, rank=rank, model=model), self.signature)
        return None
