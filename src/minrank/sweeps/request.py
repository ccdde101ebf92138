"""Separates the keys of a whole command from those of its runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from minrank.config.catalog import LAUNCHER, PLUGIN, Settings, prefix
from minrank.config.schema import build_section, check_value
from minrank.errors import MinrankError
from minrank.launch.launcher import Launcher
from minrank.launch.plugin import ThroughPlugin
from minrank.store.out import OutFolder, new_folder_name, out_path
from minrank.tracking.loggers import CsvLogger, WandbLogger
from minrank.verdicts.comparison import Axis, Comparison


@dataclass(frozen=True)
class Request:
    points: list[Settings]
    out: Path | None
    logger: WandbLogger | CsvLogger
    launcher: Launcher
    comparison: Comparison

    @classmethod
    def of(cls, points: Sequence[Settings]) -> "Request":
        if not points:
            raise MinrankError("The sweep is empty. Give each swept key at least one value.")
        shared = {key: value for key, value in points[0].items() if _is_shared(key)}
        for point in points:
            for key, value in shared.items():
                if point.get(key) != value:
                    raise MinrankError(f"{key} is one for a whole sweep. Give it a single value.")
        out = out_path(check_value("out", shared.get("out"), str | None))
        logger = build_section(shared, "logger")
        if PLUGIN in shared:
            launcher = ThroughPlugin(shared[LAUNCHER], shared[PLUGIN])
        else:
            launcher = build_section(shared, LAUNCHER)
        if not isinstance(logger, WandbLogger | CsvLogger):
            raise MinrankError(
                f"logger={shared['logger']} is not supported. Use wandb, tensorboard or csv."
            )
        if not isinstance(launcher, Launcher):
            raise MinrankError(
                f"{LAUNCHER}={shared[LAUNCHER]} is neither ours nor a Hydra plugin. Check its _target_."
            )
        own = [
            {k: v for k, v in point.items() if not _is_shared(k) and k != "trainer"}
            for point in points
        ]
        comparison = Comparison(
            tune=check_value("tune", shared.get("tune"), str | None),
            against=check_value("against", shared.get("against"), Axis | None),
        )
        return cls(own, out, logger, launcher, comparison)

    def folder(self, create: bool = True, kind: str = "sweep") -> OutFolder:
        name = re.sub(r"\W", "_", f"{self.points[0]['model']}_{self.points[0]['task']}")
        return (
            OutFolder.create(self.out, name, kind)
            if create
            else OutFolder(self.out or new_folder_name(name))
        )


def _is_shared(key: str) -> bool:
    return key in ("out", "tune", "against", "logger", LAUNCHER) or key.startswith(
        ("logger.", prefix(LAUNCHER))
    )
