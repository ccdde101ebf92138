"""Times a forward pass at each answer and at its reference, side by side."""

from collections.abc import Sequence

from minrank.config.build import build_model, build_task
from minrank.launch.plan import PlannedRun
from minrank.store.out import OutFolder, read_times, write_times
from minrank.sweeps.results import SweepResults
from minrank.training.evaluation import forward_pass
from minrank.training.timing import least_seconds
from minrank.verdicts.statements import Saves


def time_answers(results: SweepResults, runs: Sequence[PlannedRun]) -> None:
    """Store the times that the verdicts on these runs lack. Each is measured once."""
    folder = results.folder
    specs = {run.spec.run_id: run.spec for run in runs if run.is_timed}
    for verdict in results.read().verdicts if specs else ():
        for saves in (s for s in verdict.statements if isinstance(s, Saves) and not s.seconds):
            if all(run_id in specs for run_id in saves.run_ids):
                passes = []
                for spec in map(specs.__getitem__, saves.run_ids):
                    task = build_task(spec.task)
                    passes.append(forward_pass(build_model(spec, task.signature), task, spec))
                _store(folder, saves.run_ids, least_seconds(passes))


def _store(folder: OutFolder, run_ids: Sequence[str], seconds: list[float]) -> None:
    write_times(folder, read_times(folder) | {" ".join(run_ids): seconds})
