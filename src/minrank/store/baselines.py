"""`out/baselines`: what a relative verdict compares its reference with."""

import hashlib
import json
from pathlib import Path

from pydantic import TypeAdapter

from minrank.config.catalog import Settings
from minrank.config.run_settings import TASK_SIZES, identifying
from minrank.store.files import DamagedFile, read_json, write_json
from minrank.store.out import OutFolder

Fits = dict[str, dict[str, float]]
"""For `constant` and `linear`: the metric on the `validation` and `test` part, and the test `loss`."""

_FITS = TypeAdapter(Fits)


def baselines_folder(out: OutFolder) -> OutFolder:
    """Its runs are the controls of a sweep, which are no part of the grid that was asked for."""
    out.refuse_links(out.path, ["baselines"])
    return OutFolder(out.path / "baselines", out.follow_links)


def fits_file(out: OutFolder, settings: Settings) -> Path:
    """Runs that meet the same parts of the same data share one."""
    data = {
        key: value
        for key, value in identifying(settings).items()
        if key.startswith("task.") or key in (*TASK_SIZES, "trainer.validation")
    }
    name = hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]
    return baselines_folder(out).path / f"{name}.json"


def write_fits(out: OutFolder, settings: Settings, fits: Fits) -> None:
    write_json(fits_file(out, settings), {"fits": fits}, sealed=True)


def read_fits(out: OutFolder, settings: Settings) -> Fits | None:
    file = fits_file(out, settings)
    if not file.exists():
        return None
    out.refuse_links(file.parent, [file.name])
    try:
        return _FITS.validate_python(read_json(file).get("fits"))
    except ValueError as error:
        raise DamagedFile(file, "it does not list its baselines") from error
