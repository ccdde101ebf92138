"""What every model provides."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Float
from lightning import LightningModule
from lightning.fabric.utilities import AttributeDict
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from minrank.constructors import is_at_hand, mixer_name
from minrank.errors import MinrankError
from minrank.signature import IGNORED, Objective, Signature, Split, Traits
from minrank.theory.spectra import RANK_MEASURES

_DEFAULT_RATE = 0.01

AnyBatch = Split | Sequence[Tensor]
"""A task's batch, or the pair (x, y) that a plain DataLoader gives."""


def rank_measures(spectra: Float[Tensor, "inputs heads k"], prefix: str = "") -> dict[str, float]:
    """Return each measure of rank: the mean over inputs, of the head where that is largest."""
    return {
        prefix + name: measure(spectra).double().mean(0).max().item()
        for name, measure in RANK_MEASURES.items()
    }


def predict(model: Callable[..., Tensor], batch: Split) -> Tensor:
    """A batch that lists its scored positions as `at` gets predictions only there."""
    return model(batch["x"], batch["at"]) if "at" in batch else model(batch["x"])


def as_split(batch: AnyBatch) -> Split:
    return batch if isinstance(batch, Mapping) else dict(zip("xy", batch, strict=False))


def cosine(progress: float) -> float:
    """Return the fraction of the learning rate that is left when `progress` of the budget is spent."""
    return (1 + math.cos(math.pi * progress)) / 2


class _PlainData:
    """Stands in for the task when a Trainer is given a DataLoader, or a datamodule of another kind."""

    lr, streams = _DEFAULT_RATE, False

    def loss(self, prediction: Tensor, batch: Split) -> Tensor:
        y = batch["y"]
        if y.is_floating_point():
            return torch.nn.functional.mse_loss(prediction, y.view_as(prediction))
        return torch.nn.functional.cross_entropy(
            prediction.flatten(0, -2), y.flatten().long(), ignore_index=IGNORED
        )

    def objective(self, prediction: Tensor, batch: Split, progress: float) -> Tensor:
        return self.loss(prediction, batch)

    def metrics(self, prediction: Tensor, batch: Split) -> dict[str, float]:
        y = batch["y"]
        if y.is_floating_point():
            return {}
        return {"accuracy": (prediction.argmax(-1) == y)[y != IGNORED].float().mean().item()}

    metrics.is_position_mean = True  # type: ignore[attr-defined]


class Model(LightningModule):
    """Subclass this and write `forward`.

    The constructor takes `signature` and `rank` by keyword; its other arguments are the `model.*`
    keys. It raises UnsupportedRank for a rank that it cannot take. A model that
    overrides a Lightning hook, such as `training_step`, trains outside stacks.
    """

    accepts: ClassVar[tuple[str, ...]] = ("vectors",)
    """The kinds of input that the model can read."""

    is_timed: ClassVar[bool] = False
    """Whether a verdict gives the measured time of a forward pass, which differs from call to call."""

    skips_rejected_sizes: ClassVar[bool] = False
    """Whether a sweep goes on without a rank that raises UnsupportedRank. A search always does."""

    given_arguments: dict[str, Any]

    def __new__(cls, *unnamed: Any, **arguments: Any) -> Self:
        """Only here are a subclass's arguments seen as they were given. A checkpoint needs them."""
        model = super().__new__(cls)
        vars(model)["given_arguments"] = arguments
        return model

    def __init__(self, *, signature: Signature, rank: int) -> None:
        super().__init__()
        self.signature, self.rank = signature, rank
        self.hparams.update(as_plain({"signature": signature, "rank": rank} | self.given_arguments))
        self.make_optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer] | None = None
        """minrank sets this when it trains the model as a run."""
        self.log_is_muted = self.tried_to_log = False
        self._progress: float | None = None
        self._predicted: list[tuple[Tensor, Split]] = []

    @property
    def task(self) -> Objective:
        task: Objective | None = self.trainer.datamodule  # type: ignore[attr-defined]
        return task if task is not None and hasattr(task, "objective") else _PlainData()

    @property
    def progress(self) -> float:
        """The fraction of the budget that is spent."""
        if self._progress is not None:
            return self._progress
        if not _has_trainer(self) or self.trainer.state.fn != TrainerFn.FITTING:
            return 0.0
        return self.global_step / max(1, self.trainer.estimated_stepping_batches)

    @progress.setter
    def progress(self, fraction: float) -> None:
        self._progress = fraction

    @property
    def traits(self) -> Traits:
        """The classes of models that this one belongs to, for a task's proofs."""
        return Traits(rank=self.rank)

    @property
    def full_rank(self) -> int | None:
        """The rank past which the model can express nothing more, if there is one."""
        return None

    def activations(self) -> int:
        """Return about how many numbers training on one sequence holds at once."""
        n, widths = self.signature.seq_len, self.signature.input_size + self.signature.output_size
        return 4 * n * (n + self.rank + widths)

    def count_state(self) -> int | None:
        """Return how many numbers must be kept about one sequence in order to go on, if known."""
        return None

    def built_arguments(self) -> dict[str, Any]:
        """Return the value that each argument stands for when it is left null."""
        return {}

    def describe_architecture(self) -> str:
        """Return what was built, in a line that holds for every rank."""
        return type(self).__name__

    def spectrum(self) -> Float[Tensor, "heads k"] | None:
        """Return the singular values of each head's kernel, if the model has one."""
        return None

    def diagnostics(self, x: Tensor) -> dict[str, float]:
        """Return measurements of the model itself, given a few held-out inputs."""
        spectrum = self.spectrum()
        return {} if spectrum is None else rank_measures(spectrum[None])

    def training_step(self, batch: AnyBatch, batch_idx: int) -> Tensor:
        batch = as_split(batch)
        prediction = predict(self, batch)
        if self.dtype == torch.float16:
            # A sum of losses, or a power of an error, soon passes its largest number, 65,504.
            prediction = prediction.float()
            batch = {k: v.float() if v.is_floating_point() else v for k, v in batch.items()}
        return self.task.objective(prediction, batch, self.progress)

    def validation_step(self, batch: AnyBatch, batch_idx: int) -> None:
        """Log the loss and the task's metrics, each as NAME and as val_NAME."""
        # A run is measured by minrank itself, and in the data's own units.
        if self.make_optimizer is None:
            self._measure(as_split(batch), batch_idx, ("", "val_"))

    def on_validation_epoch_end(self) -> None:
        self._log_whole(("", "val_"))

    def test_step(self, batch: AnyBatch, batch_idx: int) -> None:
        """Log the loss and the task's metrics, each as test_NAME."""
        self._measure(as_split(batch), batch_idx, ("test_",))

    def on_test_epoch_end(self) -> None:
        self._log_whole(("test_",))

    def predict_step(self, batch: AnyBatch | Tensor, batch_idx: int = 0) -> Tensor:
        return predict(self, {"x": batch} if isinstance(batch, Tensor) else as_split(batch))

    def _measure(self, batch: Split, batch_idx: int, prefixes: Sequence[str]) -> None:
        prediction, task = predict(self, batch), self.task
        measured: dict[str, Any] = {"loss": task.loss(prediction, batch)}
        if hasattr(task.metrics, "is_position_mean"):
            measured |= task.metrics(prediction, batch)
        else:
            # A metric such as the largest error is no mean over batches.
            if batch_idx == 0:
                self._predicted.clear()
            self._predicted.append((prediction.cpu(), {k: v.cpu() for k, v in batch.items()}))
        named = {prefix + name: value for prefix in prefixes for name, value in measured.items()}
        self.log_dict(named, batch_size=len(batch["x"]))

    def _log_whole(self, prefixes: Sequence[str]) -> None:
        if self._predicted:
            predictions, batches = zip(*self._predicted, strict=True)
            self._predicted.clear()
            whole = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
            measured = self.task.metrics(torch.cat(predictions), whole)
            self.log_dict({p + name: value for p in prefixes for name, value in measured.items()})

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Under a Trainer of your own, this is Adam at the task's rate, with a cosine schedule."""
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if self.make_optimizer is not None:
            return self.make_optimizer(weights)
        rate = self.task.lr if _has_trainer(self) else _DEFAULT_RATE
        optimizer = torch.optim.Adam(weights, lr=rate)
        # A subclass that calls this wants the optimizer, and brings its own schedule.
        is_called_by_subclass = type(self).configure_optimizers is not Model.configure_optimizers
        if not _has_trainer(self) or is_called_by_subclass or not self.automatic_optimization:
            return optimizer
        steps = max(1, self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: cosine(step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def log(self, *arguments: Any, **options: Any) -> None:
        """As in Lightning. `forward` may call it too, though it also runs where nothing can be logged."""
        if self.log_is_muted or (self.fabric is None and not _has_trainer(self)):
            self.tried_to_log = True
        else:
            super().log(*arguments, **options)

    def save_hyperparameters(self, *arguments: Any, frame: Any = None, **options: Any) -> None:
        """As in Lightning, but the signature is kept as plain data."""
        super().save_hyperparameters(*arguments, frame=frame or sys._getframe(1), **options)
        self.hparams.update(as_plain({"signature": self.signature, "rank": self.rank}))

    @property
    def hparams_initial(self) -> AttributeDict:
        """What loggers are given, also as plain data."""
        return AttributeDict(as_plain(super().hparams_initial))

    @classmethod
    def load_from_checkpoint(
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **arguments: Any,
    ) -> Self:
        """As in Lightning. It takes a Trainer's checkpoint, or a run's checkpoint.pt.

        Args:
            checkpoint_path: a path or an open file.
            map_location: where the weights go.
            hparams_file: a file whose arguments replace the stored ones.
            strict: whether every weight must be matched.
            weights_only: false lets the file run code.
            arguments: they replace the stored arguments of the constructor.
        """
        if "signature" not in arguments:
            if hasattr(checkpoint_path, "seek"):
                stored = torch.load(checkpoint_path, "cpu", weights_only=weights_only)
                checkpoint_path.seek(0)
            else:
                reader = TorchCheckpointIO()
                stored = reader.load_checkpoint(checkpoint_path, weights_only=weights_only)
            arguments["signature"] = _stored_signature(stored)
        return super().load_from_checkpoint(
            checkpoint_path, map_location, hparams_file, strict, weights_only, **arguments
        )


def _has_trainer(model: LightningModule) -> bool:
    try:
        return model.fabric is None and model.trainer is not None
    except RuntimeError:  # Lightning's only public way to say that none is attached.
        return False


def as_plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments as plain data, which a `weights_only` checkpoint can hold."""
    plain = dict(arguments)
    if isinstance(plain.get("signature"), Signature):
        plain["signature"] = asdict(plain["signature"])
    if isinstance(plain.get("mixers"), list | tuple):
        plain["mixers"] = [
            mixer_name(mixer) if isinstance(mixer, str | type) else mixer
            for mixer in plain["mixers"]
        ]
    return plain


def _stored_signature(checkpoint: Mapping[str, Any]) -> Signature:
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
