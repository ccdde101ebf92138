"""The values of the searched key that a model can take."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import cast

from minrank.config.build import model_class
from minrank.config.catalog import CONFIG
from minrank.config.run_settings import RunSettings
from minrank.errors import MinrankError, UnsupportedRank
from minrank.launch.plan import tried_model
from minrank.models.backbone import Backbone
from minrank.models.base import Model
from minrank.models.pretraining import Transformers
from minrank.models.user import UserModel
from minrank.search.study import Changes
from minrank.tasks.base import Task
from minrank.training.own_batches import UnfitBatch, require_fit, require_size_matters, with_size

_LARGEST_RANK, LARGEST_REFERENCE = 256, 64
_LARGEST = {"model.heads": 16, "model.layers": 8, "model.width": 256}


@dataclass(frozen=True)
class Sizes:
    """`changes` set other keys of the model."""

    spec: RunSettings
    task: Task
    key: str
    most: int | None
    """The largest to try. None suits it to the model."""
    rejected: dict[int, MinrankError] = field(default_factory=dict)
    """Why, for each size that the model did not take."""

    @cached_property
    def some_model(self) -> Model:
        if self.is_users:
            return self._users_module()
        for size in range(1, 16 * _LARGEST_RANK if self.key == "rank" else _LARGEST_RANK):
            if model := self._model(size, ()):
                return model
        return tried_model(self.spec, self.task)

    @property
    def is_users(self) -> bool:
        return model_class(self.spec.model.target)[0] is UserModel

    def _users_module(self) -> Model:
        """Return the largest, having checked it against the data."""
        most = self.most or self._largest(1, ())
        for size in range(most, 0, -1):
            if model := self._model(size, ()):
                require_fit(model, self.task)
                require_size_matters(with_size(self.spec, {self.key: size}), self.task, self.key)
                return model
        error = max(self.rejected.values(), key=lambda error: isinstance(error, UnfitBatch))
        raise MinrankError(f"Every {self.key} from 1 to {most} is rejected. {error}") from error

    def between(self, proven: int | None, changes: Changes = ()) -> list[int]:
        """Return them from a proven lower bound up."""
        least = proven or 1
        most = self.most or self._largest(least, changes)
        if sizes := [size for size in range(least, most + 1) if self._model(size, changes)]:
            return sizes
        why = f"a proof excludes those under {least}" if least > most else "the model takes none"
        raise MinrankError(
            f"No {self.key} up to {most} is left to try: {why}. Raise find.max_rank."
        )

    def _largest(self, least: int, changes: Changes) -> int:
        if self.is_users:
            return LARGEST_REFERENCE if self.key == "rank" else int(self.spec.flat[self.key])
        model = self.some_model
        # A reference is trained many times, and so must be affordable.
        usual = LARGEST_REFERENCE if self.task.criterion.target is None else _LARGEST_RANK
        if self.key == "rank" and isinstance(model, Transformers) and model.usual_rank:
            return max(model.usual_rank, least)
        if self.key == "rank":
            full_rank = (self._model(model.rank, changes) or model).full_rank
            return full_rank or max(usual, 2 * least)
        if self.key.startswith(CONFIG):
            config = cast(Transformers, tried_model(self.spec, self.task)).network.config
            usual = getattr(config, self.key.removeprefix(CONFIG), None) or usual
        if self.key == "model.window":
            return self.task.signature.seq_len
        if self.key == "model.value_size":
            return model.encoder.size if isinstance(model, Backbone) else _LARGEST_RANK
        return _LARGEST.get(self.key) or self.spec.flat.get(self.key) or usual

    def _model(self, size: int, changes: Changes) -> Model | None:
        """Return the model, or None if it cannot take this size."""
        try:
            return tried_model(with_size(self.spec, {self.key: size, **dict(changes)}), self.task)
        except MinrankError as error:
            if not isinstance(error, UnsupportedRank) and (self.key == "rank" or self.is_users):
                raise
            self.rejected[size] = error.with_traceback(None)
            error.__cause__ = error.__context__ = None  # Their frames hold a model.
            return None
