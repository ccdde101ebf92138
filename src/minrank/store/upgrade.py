"""The one door through which what earlier releases stored comes to look like today's.

A reader passes what it has read through here, and no code past it knows a format's number. A key
that was only added needs no step, since its field has a default. docs/ lists those by format.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from minrank.config.catalog import Settings, with_public_names
from minrank.errors import MinrankError

_FORMAT_2_PARTS = {"second": "validation", "third": "test"}
_CHART_IN_REPORT = (
    r'(?s)<h2 id="(\w+)">(?:(?!<h2).)*?<script type="application/json">(.*?)</script>'
)


def upgrade_record(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 named a class given from Python by its module, and classes have moved since.

    >>> upgrade_record({"settings": {"task._target_": "minrank.tasks.mqar.Mqar"}})
    {'settings': {'task._target_': 'minrank.Mqar'}}
    """
    if isinstance(settings := stored.get("settings"), dict):
        return {**stored, "settings": with_public_names(settings)}
    return dict(stored)


def upgrade_checkpoint(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A model of format 2 reads a new token as its rarest, and one of format 1 as its first."""
    import torch  # Reports read the other files without it.

    checkpoint = upgrade_record(stored)
    if isinstance(units := checkpoint.get("units"), dict):
        rarest = units.pop("rarest_token", 0)
        reads_tokens = units.get("token_ids") is not None or units.get("token_names")
        if reads_tokens and units.get("unknown_token") is None and units.get("stand_ins") is None:
            units["stand_ins"] = torch.tensor([rarest])
    return checkpoint


def upgrade_scores(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Format 2 numbered the parts of the data."""
    return {_FORMAT_2_PARTS.get(name, name): scores for name, scores in stored.items()}


def upgrade_search_settings(
    stored: Settings | None, run_ids: list[str], settings_of: Callable[[str], Settings]
) -> Settings | None:
    """Format 1 has no settings in search.json. Those of any of the search's runs serve."""
    if stored:
        return with_public_names(stored)
    for run_id in filter(str.isalnum, run_ids):
        with suppress(MinrankError):
            return settings_of(run_id)
    return None


def charts_in_report(report: Path) -> dict[str, Any]:
    """A reproduction of format 1 or 2 may have its charts only in report.html."""
    page = report.read_text("utf-8") if report.exists() else ""
    return {name: json.loads(spec) for name, spec in re.findall(_CHART_IN_REPORT, page)}
