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
    from minrank.models.attention import Block, LinearAttention, SoftmaxAttention
    from minrank.models.base import Model
    from minrank.models.hybrid import Hybrid
    from minrank.models.kernel import KernelAttention, Sketch
    from minrank.models.lm import LanguageModel
    from minrank.models.mixers.additive import Gla, Mamba2, RetNet
    from minrank.models.mixers.base import Mixer, MixerShape
    from minrank.models.mixers.delta import DeltaNet, GatedDeltaNet, Kda
    from minrank.models.mixers.window import SlidingWindow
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
    from minrank.tasks.fixed_operator import FixedOperator
    from minrank.tasks.group import Group, Parity
    from minrank.tasks.min_ip import MinIp
    from minrank.tasks.mqar import Mqar
    from minrank.tasks.neighbour import Neighbour
    from minrank.tasks.recall import Recall
    from minrank.tasks.retrieval import Retrieval
    from minrank.tasks.selective_copy import SelectiveCopy
    from minrank.tasks.teacher import Teacher
    from minrank.tasks.text import Text
    from minrank.tasks.transcript import Transcript
    from minrank.tasks.witness import Witness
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
    "models.attention": ("Block", "LinearAttention", "SoftmaxAttention"),
    "models.base": ("Model",),
    "models.hybrid": ("Hybrid",),
    "models.kernel": ("KernelAttention", "Sketch"),
    "models.lm": ("LanguageModel",),
    "models.mixers.additive": ("Gla", "Mamba2", "RetNet"),
    "models.mixers.base": ("Mixer", "MixerShape"),
    "models.mixers.delta": ("DeltaNet", "GatedDeltaNet", "Kda"),
    "models.mixers.window": ("SlidingWindow",),
    "models.surrogate": ("Surrogate",),
    "signature": ("Bound", "Signature", "Traits"),
    "store.run": ("Run",),
    "tasks.base": ("Criterion", "Task"),
    "tasks.file": ("FileTask",),
    "tasks.fixed_operator": ("FixedOperator",),
    "tasks.group": ("Group", "Parity"),
    "tasks.min_ip": ("MinIp",),
    "tasks.mqar": ("Mqar",),
    "tasks.neighbour": ("Neighbour",),
    "tasks.recall": ("Recall",),
    "tasks.retrieval": ("Retrieval",),
    "tasks.selective_copy": ("SelectiveCopy",),
    "tasks.teacher": ("Teacher",),
    "tasks.text": ("Text",),
    "tasks.transcript": ("Transcript",),
    "tasks.witness": ("Witness",),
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
