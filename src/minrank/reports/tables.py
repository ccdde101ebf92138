"""results.csv and summary.json."""

from dataclasses import asdict

from minrank.config.catalog import Settings
from minrank.reports.sweep import Sweep
from minrank.results.files import write_csv, write_json
from minrank.results.out import OutFolder
from minrank.results.provenance import provenance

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


def shared_settings(sweep: Sweep) -> Settings:
    first = sweep.runs[0].settings if sweep.runs else {}
    return {
        key: value
        for key, value in first.items()
        if all(key in run.settings and run.settings[key] == value for run in sweep.runs)
    }


def write_tables(sweep: Sweep) -> None:
    folder = OutFolder(sweep.out)
    only = sweep.verdicts[0] if len(sweep.verdicts) == 1 else None
    write_json(
        folder.summary,
        {
            "kind": "search" if folder.search.exists() else "sweep",
            "complete": sweep.complete,
            "smallest_solving_rank": only and only.smallest_solving_rank,
            "largest_failing_rank": only and only.largest_failing_rank,
            "proven_lower_bound": only and only.proven_lower_bound,
            "constructed_rank": only and only.constructed_rank,
            "predicted_rank": only and only.predicted_rank,
            "checkpoint": only and only.checkpoint and str(sweep.out / only.checkpoint),
            "beats_a_proven_bound": [run.run_id for run in sweep.runs if run.beats_its_bound],
            "runs": len(sweep.runs),
            "swept": sweep._labels.swept,
            "verdicts": [asdict(verdict) for verdict in sweep.verdicts],
            "unsuccessful": [
                {"run_id": run.run_id, "status": run.status, "cause": run.cause}
                for run in sweep.runs
                if run.status != "ok"
            ],
            "pending": [asdict(run) for run in sweep.pending],
            "damaged": sweep.damaged,
            "settings": shared_settings(sweep),
            **provenance(),
        },
    )
    write_csv(folder.table, sweep.rows(), first=COLUMNS)
