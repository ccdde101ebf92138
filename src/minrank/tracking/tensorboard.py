"""Copies the runs' histories to TensorBoard's event files, under `out`/tensorboard."""

import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.loggers import TensorBoardLogger

from minrank.config.run_settings import RunSettings
from minrank.config.schema import show
from minrank.errors import naming
from minrank.store.files import DamagedFile, remove
from minrank.store.out import OutFolder
from minrank.store.sharing import for_sharing
from minrank.training.events import Event, Finished, Stepped

_SECONDS_BETWEEN_COPIES = 30.0
_WHOLE = ".whole"


class EventFiles:
    """It reads what training has stored, so it serves every launcher, and stacks too."""

    def __init__(self, folder: OutFolder) -> None:
        self.folder = folder
        self.rows_copied: dict[str, int] = {}
        self.copied_at: dict[str, float] = {}

    def follow(self, event: Event) -> None:
        if isinstance(event, Finished):
            self.copy([event.run_id])
        elif isinstance(event, Stepped):
            since = self.copied_at.setdefault(event.run_id, time.monotonic())
            if time.monotonic() - since > _SECONDS_BETWEEN_COPIES:
                self.copy([event.run_id])

    def copy(self, run_ids: Iterable[str]) -> None:
        for run_id in run_ids:
            self.copied_at[run_id] = time.monotonic()
            # The report names a damaged run.
            with suppress(DamagedFile), naming(self.folder.path / "tensorboard"):
                self._copy(run_id)

    def _copy(self, run_id: str) -> None:
        files = self.folder.run(run_id)
        spec = files.read_settings()
        place = self.folder.path / "tensorboard" / f"rank={spec.rank},seed={spec.seed},{run_id}"
        if (place / _WHOLE).exists():
            return
        result, history = files.read_result(), files.read_history()
        if run_id not in self.rows_copied:
            for stale in [*place.glob("events.out.tfevents.*"), place / "hparams.yaml"]:
                remove(stale)
        rows = history[self.rows_copied.get(run_id, 0) :]
        self.rows_copied[run_id] = len(history)
        if rows or result:
            _write(place, rows, spec, result.metrics if result else None)
        if result and result.status != "failed":
            (place / _WHOLE).touch()


def _write(
    place: Path,
    rows: list[dict[str, float]],
    spec: RunSettings,
    final: dict[str, float | None] | None,
) -> None:
    """The writer has a thread, and workers are forked, so it is not kept open."""
    logger = TensorBoardLogger(place.parent, name="", version=place.name, default_hp_metric=False)
    for row in rows:
        logger.log_metrics({k: v for k, v in row.items() if k != "step"}, step=int(row["step"]))
    if final:
        shared = for_sharing(spec.flat)
        settings = {k: v if isinstance(v, int | float) else show(v) for k, v in shared.items()}
        logger.log_hyperparams(
            settings, {f"final/{k}": v for k, v in final.items() if v is not None}
        )
    logger.experiment.close()
