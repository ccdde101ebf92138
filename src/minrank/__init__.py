"""What is the smallest attention rank that solves my task?

`__all__` is the public surface. Its names load on first use, since torch and Lightning take
seconds to import and `minrank --help` needs neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minrank.api import load_model, load_sweep, sweep, train
    from minrank.audit.cut import apply_cut
    from minrank.errors import MinrankError
    from minrank.models.attention import Block, LinearAttention, SoftmaxAttention
    from minrank.models.base import Model
    from minrank.models.lm import LanguageModel
    from minrank.reports.sweep import Sweep
    from minrank.reports.verdict import Verdict
    from minrank.results.run import Run
    from minrank.studies.audit import audit_model
    from minrank.sweeps.local import Basic, Stacked
    from minrank.sweeps.slurm import Slurm
    from minrank.tasks.base import Criterion, Signature, Task
    from minrank.tasks.file import FileTask
    from minrank.tasks.teacher import Teacher
    from minrank.tasks.text import Text
    from minrank.tracking.loggers import CsvLogger, WandbLogger

__all__ = [
    "Basic",
    "Block",
    "Criterion",
    "CsvLogger",
    "FileTask",
    "LanguageModel",
    "LinearAttention",
    "MinrankError",
    "Model",
    "Run",
    "Signature",
    "Slurm",
    "SoftmaxAttention",
    "Stacked",
    "Sweep",
    "Task",
    "Teacher",
    "Text",
    "Verdict",
    "WandbLogger",
    "apply_cut",
    "audit_model",
    "load_model",
    "load_sweep",
    "sweep",
    "train",
]

_HOMES = {
    "api": ("load_model", "load_sweep", "sweep", "train"),
    "audit.cut": ("apply_cut",),
    "errors": ("MinrankError",),
    "models.attention": ("Block", "LinearAttention", "SoftmaxAttention"),
    "models.base": ("Model",),
    "models.lm": ("LanguageModel",),
    "reports.sweep": ("Sweep",),
    "reports.verdict": ("Verdict",),
    "results.run": ("Run",),
    "studies.audit": ("audit_model",),
    "sweeps.local": ("Basic", "Stacked"),
    "sweeps.slurm": ("Slurm",),
    "tasks.base": ("Criterion", "Signature", "Task"),
    "tasks.file": ("FileTask",),
    "tasks.teacher": ("Teacher",),
    "tasks.text": ("Text",),
    "tracking.loggers": ("CsvLogger", "WandbLogger"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"minrank.{module}"), name)
    raise AttributeError(f"module 'minrank' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
