"""results.csv and summary.json."""

from dataclasses import asdict
from typing import Any

from minrank.store.files import csv_text, json_text
from minrank.store.out import OutFolder
from minrank.store.owned import write_derived
from minrank.store.provenance import provenance
from minrank.sweeps.record import Sweep, shared_settings
from minrank.verdicts.verdict import Verdict

COLUMNS = (
    "run_id",
    "model",
    "task",
    "rank",
    "seq_len",
    "bits",
    "seed",
    "status",
    "solved",
    "steps",
    "loss",
)


def write_tables(sweep: Sweep, kind: str, has_comparison: bool) -> None:
    folder = OutFolder(sweep.out)
    only = sweep.verdicts[0] if len(sweep.verdicts) == 1 else None
    summary = {
        "kind": kind,
        "complete": sweep.complete,
        "smallest_solving_rank": only and only.smallest_solving_rank,
        "plausible_ranks": only and only.plausible_ranks,
        "from_scratch": only and asdict(only)["from_scratch"],
        "largest_failing_rank": only and only.largest_failing_rank,
        "proven_lower_bound": only and only.proven_lower_bound,
        "constructed_rank": only and only.constructed_rank,
        "predicted_rank": only and only.predicted_rank,
        "checkpoint": only and only.checkpoint and str(sweep.out / only.checkpoint),
        "smallest_from_scratch": only and only.smallest_from_scratch,
        "baselines": only and only.baselines,
        "reference_loss": only and only.reference_loss,
        "attention_helps": only and only.attention_helps,
        "beats_a_proven_bound": [run.run_id for run in sweep.runs if run.beats_its_bound],
        "runs": len(sweep.runs),
        "swept": sweep._labels.swept,
        "verdicts": [_stored(verdict) for verdict in sweep.verdicts],
        "has_comparison": has_comparison,
        "frontiers": [
            {"designs": list(map(asdict, own.designs)), "verdict": _stored(own.verdict)}
            for own in sweep.frontiers
        ],
        "unsuccessful": [
            {"run_id": run.run_id, "status": run.status, "cause": run.cause}
            for run in sweep.runs
            if run.status != "ok"
        ],
        "pending": [asdict(run) for run in sweep.pending],
        "superseded": [
            {
                "run_id": old.run.run_id,
                "reason": old.reason,
                **{key: old.run.settings[key] for key in ("model", "task", "rank", "seed")},
                "loss": old.run.result and old.run.result.loss,
            }
            for old in sweep._superseded
        ],
        "damaged": sweep.damaged,
        "settings": shared_settings(sweep),
        **provenance(),
    }
    write_derived(folder.summary, json_text(summary))
    write_derived(folder.table, csv_text(sweep.rows(), first=COLUMNS))


def _stored(verdict: Verdict) -> dict[str, Any]:
    statements = [
        {"statement": type(s).__name__, "basis": s.basis} | asdict(s) for s in verdict.statements
    ]
    return asdict(verdict) | {"statements": statements}
