"""The verdict of a search, which keeps proved, trained, constructed and predicted apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minrank.errors import counted
from minrank.reports.verdict import Verdict, known_ranks, metric_name
from minrank.results.files import DamagedFile, read_json
from minrank.results.out import OutFolder
from minrank.results.run import Run

EFFORT = ("optimizer.lr", "trainer.max_steps")
"""The keys that a search varies while asking one question."""


def read_questions(folder: OutFolder) -> list[dict[str, Any]] | None:
    """Return what a search stored beyond its runs, or None if the folder holds no search."""
    if not folder.search.exists():
        return None
    questions = read_json(folder.search).get("questions")
    if not isinstance(questions, list):
        raise DamagedFile(folder.search, "it lists no questions")
    return questions


def answer(verdict: Verdict, runs: Sequence[Run], questions: Sequence[dict[str, Any]]) -> Verdict:
    ids = {run.run_id for run in runs}
    facts = next((question for question in questions if ids & set(question["run_ids"])), None)
    if facts is None:
        return verdict
    verdict = replace(
        verdict,
        predicted_rank=facts["predicted_rank"],
        untested_ranks=sorted(set(verdict.untested_ranks) & set(facts["ranks"])),
        settled=not facts["stopped"],
    )
    parts = [_trained(verdict, runs, facts)]
    if facts["stopped"]:
        parts.insert(0, f"The search is not finished: {facts['stopped']}. The same out resumes it.")
    lower, top = verdict.proven_lower_bound or 1, verdict.ranks[-1]
    if lower <= 1 and top.limit is not None and not verdict.meets(top.limit):
        parts.append(f"Proved: at rank {top.rank} the {verdict.bound_name} is {top.limit:.3g}.")
    parts += known_ranks(lower, verdict.constructed_rank)
    if verdict.predicted_rank:
        parts.append(f"Predicted: rank {verdict.predicted_rank}.")
    if verdict.checkpoint:
        parts.append(f"Checkpoint: {verdict.checkpoint}")
    return replace(verdict, sentence=" ".join(parts))


def _trained(verdict: Verdict, runs: Sequence[Run], facts: dict[str, Any]) -> str:
    rows = {row.rank: row for row in verdict.ranks}
    solving, failing = verdict.smallest_solving_rank, verdict.largest_failing_rank
    if verdict.target is None or (solving is None and failing is None):
        return verdict.sentence
    effort = ""
    if failing:
        own = [run for run in runs if run.rank == failing]
        rates = len({run.settings["optimizer.lr"] for run in own})
        steps = max(run.settings["trainer.max_steps"] for run in own)
        effort = (
            f"fell short in {counted(len(own), 'run')}, with {counted(rates, 'learning rate')} "
            f"and up to {steps} steps"
        )
    if solving is None:
        assert failing
        if facts["stopped"]:
            return f"Trained: no rank so far solves the task; rank {failing} {effort}."
        if failing >= (facts["full_rank"] or failing + 1):
            missing = "That is full rank, so rank is not what is missing: look to the model, the data or the training."
        else:
            missing = (
                "That is the largest rank searched. Unless the curve is still improving, rank is "
                "not what is missing; if it is, raise find.max_rank."
            )
        return f"Trained: no rank solves the task; rank {failing} {effort}. {missing}"
    goal = "solves the task"
    if verdict.relative:
        goal = (
            f"comes within the tolerance of the best run (a relative verdict: {metric_name(verdict.metric)} "
            f"{verdict.target:.4g}, with a reference at rank {max(rows)})"
        )
    text = f"Trained: rank {solving} {goal} in {rows[solving].solved} of {rows[solving].runs} runs"
    if failing:
        text += f"; rank {failing} {effort}"
    if verdict.untested_ranks:
        text += f"; {counted(len(verdict.untested_ranks), 'smaller rank')} went untested"
    return f"{text}."
