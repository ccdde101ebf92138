"""Judges finished runs on a fresh draw, once their held-out data have been used to choose among them."""

from collections.abc import Iterable

import torch

from minrank.config.build import build_task
from minrank.config.run_settings import RunSettings
from minrank.limits import at_most_threads
from minrank.signature import Split
from minrank.store.out import OutFolder
from minrank.training.parts import narrowed, parts_of
from minrank.training.scores import score, score_parts
from minrank.training.trained import load_trained

# More sequences than were chosen on, so that a model that just met the target can be confirmed.
_TIMES_HELD_OUT = 8
_MOST_NUMBERS = 2**20
_CPU = torch.device("cpu")


def confirm(folder: OutFolder, run_ids: Iterable[str]) -> None:
    """Store scores on fresh sequences, for each sound run that has none and whose task draws them."""
    draws: dict[str, Split | None] = {}
    for files in map(folder.run, run_ids):
        run = files.read_result()
        # The file alone may be from a command that was killed before the result could vouch for it.
        if run is None or run.status != "ok" or files.scores.name in run.checksums:
            continue
        spec = RunSettings.from_flat(run.settings)
        task = build_task(spec.task)
        if spec.task_key not in draws:
            held_out = task.splits[1]["x"]
            size = min(_TIMES_HELD_OUT * len(held_out), _MOST_NUMBERS // held_out[0].numel())
            draws[spec.task_key] = task.fresh_draw(max(size, len(held_out)))
        if (fresh := draws[spec.task_key]) is not None:
            model = load_trained(files.checkpoint).model
            with at_most_threads(1):
                files.write_scores(
                    score(model, task, narrowed(fresh, model, task), _CPU, "test")[1]
                )


def score_again(folder: OutFolder, specs: Iterable[RunSettings]) -> None:
    """Format 2 stored no groups and no resamples. Add them, from the checkpoint, where a task needs them."""
    for spec in specs:
        files = folder.run(spec.run_id)
        run = files.read_result_alone()
        stored = files.read_scores() if run and run.validation else None
        if run is None or stored is None or "test_groups" in stored:
            continue
        task = build_task(spec.task)
        if not stored or "group" in task.splits[1]:
            model = load_trained(files.checkpoint).model
            parts = parts_of(task, model, spec.trainer.validation)
            files.write_scores(score_parts(model, task, parts, _CPU)[2])
