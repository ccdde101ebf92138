"""What is the smallest attention rank that solves my task?

`__all__` is the public surface. Its names load on first use, since torch and Lightning take
seconds to import and `minrank --help` needs neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minrank.audit.api import audit_model
    from minrank.audit.cut import apply_cut
    from minrank.errors import MinrankError, UnsupportedRank
    from minrank.launch.local import Basic, Stacked
    from minrank.launch.slurm import Slurm
    from minrank.models.attention import (
        Block,
        KernelAttention,
        LinearAttention,
        Sketch,
        SoftmaxAttention,
    )
    from minrank.models.base import Model
    from minrank.models.hybrid import Hybrid, LanguageModel
    from minrank.models.mixers.attention import SlidingWindow
    from minrank.models.mixers.base import Mixer, MixerShape
    from minrank.models.mixers.rules import DeltaNet, GatedDeltaNet, Gla, Kda, Mamba2, RetNet
    from minrank.models.surrogate import Surrogate
    from minrank.prediction.api import Prediction, predict
    from minrank.search.api import find
    from minrank.shrink.api import shrink_model
    from minrank.shrink.layers import load_pretrained
    from minrank.signature import Bound, Signature, Traits
    from minrank.store.run import Run
    from minrank.sweeps.api import load_sweep, sweep, train
    from minrank.sweeps.record import Sweep
    from minrank.tasks.base import Criterion, Task
    from minrank.tasks.file import FileTask
    from minrank.tasks.group import Group, Parity
    from minrank.tasks.min_ip import MinIp, Transcript, Witness
    from minrank.tasks.planted import FixedOperator, Teacher
    from minrank.tasks.recall import Mqar, Recall, SelectiveCopy
    from minrank.tasks.retrieval import Neighbour, Retrieval
    from minrank.tasks.text import Text
    from minrank.tracking.loggers import CsvLogger, TensorBoardLogger, WandbLogger
    from minrank.training.trained import load_model
    from minrank.verdicts.verdict import Verdict

__all__ = [
    "Basic",
    "Block",
    "Bound",
    "Criterion",
    "CsvLogger",
    "DeltaNet",
    "FileTask",
    "FixedOperator",
    "GatedDeltaNet",
    "Gla",
    "Group",
    "Hybrid",
    "Kda",
    "KernelAttention",
    "LanguageModel",
    "LinearAttention",
    "Mamba2",
    "MinIp",
    "MinrankError",
    "Mixer",
    "MixerShape",
    "Model",
    "Mqar",
    "Neighbour",
    "Parity",
    "Prediction",
    "Recall",
    "RetNet",
    "Retrieval",
    "Run",
    "SelectiveCopy",
    "Signature",
    "Sketch",
    "SlidingWindow",
    "Slurm",
    "SoftmaxAttention",
    "Stacked",
    "Surrogate",
    "Sweep",
    "Task",
    "Teacher",
    "TensorBoardLogger",
    "Text",
    "Traits",
    "Transcript",
    "UnsupportedRank",
    "Verdict",
    "WandbLogger",
    "Witness",
    "apply_cut",
    "audit_model",
    "find",
    "load_model",
    "load_pretrained",
    "load_sweep",
    "predict",
    "shrink_model",
    "sweep",
    "train",
]

_HOMES = {
    "errors": ("MinrankError", "UnsupportedRank"),
    "audit.api": ("audit_model",),
    "audit.cut": ("apply_cut",),
    "shrink.api": ("shrink_model",),
    "shrink.pretrained": ("load_pretrained",),
    "prediction.api": ("Prediction", "predict"),
    "search.api": ("find",),
    "sweeps.api": ("load_sweep", "sweep", "train"),
    "sweeps.record": ("Sweep",),
    "launch.local": ("Basic", "Stacked"),
    "launch.slurm": ("Slurm",),
    "models.attention": ("Block", "KernelAttention", "LinearAttention", "Sketch", "SoftmaxAttention"),
    "models.base": ("Model",),
    "models.hybrid": ("Hybrid", "LanguageModel"),
    "models.mixers.rules": ("DeltaNet", "GatedDeltaNet", "Gla", "Kda", "Mamba2", "RetNet"),
    "models.mixers.base": ("Mixer", "MixerShape"),
    "models.mixers.attention": ("SlidingWindow",),
    "models.surrogate": ("Surrogate",),
    "signature": ("Bound", "Signature", "Traits"),
    "store.run": ("Run",),
    "tasks.base": ("Criterion", "Task"),
    "tasks.file": ("FileTask",),
    "tasks.group": ("Group", "Parity"),
    "tasks.min_ip": ("MinIp", "Transcript", "Witness"),
    "tasks.recall": ("Mqar", "Recall", "SelectiveCopy"),
    "tasks.retrieval": ("Neighbour", "Retrieval"),
    "tasks.planted": ("FixedOperator", "Teacher"),
    "tasks.text": ("Text",),
    "tracking.loggers": ("CsvLogger", "TensorBoardLogger", "WandbLogger"),
    "training.trained": ("load_model",),
    "verdicts.verdict": ("Verdict",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"minrank.{module}"), name)
    raise AttributeError(f"module 'minrank' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
