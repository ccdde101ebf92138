"""The values of the searched key that a model can take."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from minrank.config.run_settings import RunSettings
from minrank.errors import MinrankError, UnsupportedRank
from minrank.launch.plan import meta_model
from minrank.models.backbone import Backbone
from minrank.models.base import Model
from minrank.models.pretraining import Transformers
from minrank.search.study import Changes
from minrank.tasks.base import Task

_LARGEST_RANK, _LARGEST_REFERENCE = 256, 64
_LARGEST = {"model.heads": 16, "model.layers": 8, "model.width": 256}


@dataclass(frozen=True)
class Sizes:
    """`changes` set other keys of the model."""

    spec: RunSettings
    task: Task
    key: str
    rejected: dict[int, str] = field(default_factory=dict)
    """Why, for each size that the model did not take."""

    @cached_property
    def smallest_model(self) -> Model:
        for size in range(1, 16 * _LARGEST_RANK if self.key == "rank" else _LARGEST_RANK):
            if model := self._model(size, ()):
                return model
        return meta_model(self.spec, self.task.signature)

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
        # A reference is trained many times, and so must be affordable.
        usual = _LARGEST_REFERENCE if self.task.criterion.target is None else _LARGEST_RANK
        if self.key == "rank" and isinstance(model, Transformers) and model.usual_rank:
            return max(model.usual_rank, least)
        if self.key == "rank":
            full_rank = (self._model(model.rank, changes) or model).full_rank
            return full_rank or max(usual, 2 * least)
        if self.key == "model.window":
            return self.task.signature.seq_len
        if self.key == "model.value_size":
            return model.encoder.size if isinstance(model, Backbone) else _LARGEST_RANK
        return _LARGEST.get(self.key) or self.spec.flat.get(self.key) or usual

    def _model(self, size: int, changes: Changes) -> Model | None:
        """Return the model without its weights, or None if it cannot take this size."""
        given = {key.removeprefix("model."): value for key, value in ((self.key, size), *changes)}
        rank = given.pop("rank", self.spec.rank)
        model = replace(self.spec.model, arguments=self.spec.model.arguments | given)
        try:
            return meta_model(replace(self.spec, rank=rank, model=model), self.task.signature)
        except UnsupportedRank if self.key == "rank" else MinrankError as error:  # noqa: B030
            self.rejected[size] = str(error)
            return None
