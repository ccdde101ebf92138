"""What is the smallest attention rank that solves my task?

`__all__` is the public surface. Its names load on first use, since torch and Lightning take
seconds to import and `minrank --help` needs neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minrank.api import find, load_model, load_sweep, predict, sweep, train
    from minrank.audit.cut import apply_cut
    from minrank.errors import MinrankError, UnsupportedRank
    from minrank.estimators.predict import Prediction
    from minrank.models.attention import Block, LinearAttention, SoftmaxAttention
    from minrank.models.base import Model
    from minrank.models.kernel import KernelAttention
    from minrank.models.lm import LanguageModel
    from minrank.models.sketch import Sketch
    from minrank.models.surrogate import Surrogate
    from minrank.reports.sweep import Sweep
    from minrank.reports.verdict import Verdict
    from minrank.results.run import Run
    from minrank.studies.audit import audit_model
    from minrank.sweeps.local import Basic, Stacked
    from minrank.sweeps.slurm import Slurm
    from minrank.tasks.base import Criterion, Signature, Task
    from minrank.tasks.bounds import Bound, Traits
    from minrank.tasks.file import FileTask
    from minrank.tasks.fixed_operator import FixedOperator
    from minrank.tasks.min_ip import MinIp
    from minrank.tasks.mqar import Mqar
    from minrank.tasks.neighbour import Neighbour
    from minrank.tasks.retrieval import Retrieval
    from minrank.tasks.teacher import Teacher
    from minrank.tasks.text import Text
    from minrank.tasks.transcript import Transcript
    from minrank.tasks.witness import Witness
    from minrank.tracking.loggers import CsvLogger, WandbLogger

__all__ = [
    "Basic",
    "Block",
    "Bound",
    "Criterion",
    "CsvLogger",
    "FileTask",
    "FixedOperator",
    "KernelAttention",
    "LanguageModel",
    "LinearAttention",
    "MinIp",
    "MinrankError",
    "Model",
    "Mqar",
    "Neighbour",
    "Prediction",
    "Retrieval",
    "Run",
    "Signature",
    "Sketch",
    "Slurm",
    "SoftmaxAttention",
    "Stacked",
    "Surrogate",
    "Sweep",
    "Task",
    "Teacher",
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
    "load_sweep",
    "predict",
    "sweep",
    "train",
]

_HOMES = {
    "api": ("find", "load_model", "load_sweep", "predict", "sweep", "train"),
    "audit.cut": ("apply_cut",),
    "errors": ("MinrankError", "UnsupportedRank"),
    "estimators.predict": ("Prediction",),
    "models.attention": ("Block", "LinearAttention", "SoftmaxAttention"),
    "models.base": ("Model",),
    "models.kernel": ("KernelAttention",),
    "models.lm": ("LanguageModel",),
    "models.sketch": ("Sketch",),
    "models.surrogate": ("Surrogate",),
    "reports.sweep": ("Sweep",),
    "reports.verdict": ("Verdict",),
    "results.run": ("Run",),
    "studies.audit": ("audit_model",),
    "sweeps.local": ("Basic", "Stacked"),
    "sweeps.slurm": ("Slurm",),
    "tasks.base": ("Criterion", "Signature", "Task"),
    "tasks.bounds": ("Bound", "Traits"),
    "tasks.file": ("FileTask",),
    "tasks.fixed_operator": ("FixedOperator",),
    "tasks.min_ip": ("MinIp",),
    "tasks.mqar": ("Mqar",),
    "tasks.neighbour": ("Neighbour",),
    "tasks.retrieval": ("Retrieval",),
    "tasks.teacher": ("Teacher",),
    "tasks.text": ("Text",),
    "tasks.transcript": ("Transcript",),
    "tasks.witness": ("Witness",),
    "tracking.loggers": ("CsvLogger", "WandbLogger"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"minrank.{module}"), name)
    raise AttributeError(f"module 'minrank' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
